//! Winning, keeping and giving up the lease.
//!
//! The holder raises a counter, the beat. A rival that has seen it stand still beyond the lease's duration takes
//! the lease, if it still stands. Each measures on its own clock, so clocks need agree only in their rate.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use prometheus::Registry;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::channel::{Channel, Claim, Instance, Purpose};
use super::connection::{Connection, Dialer, Fault, RETRY_PAUSE};
use super::engine::Postgres;
use super::journal::Journal;
use super::{Member, THREAD, make_tables};
use crate::leader_lease::{LEASE_DURATION, RENEWAL_INTERVAL};
use crate::{Driver, FORMAT_VERSION, LeaderLease, READABLE_VERSIONS, Store, StoreError, for_caches};

const SILENCE_BEFORE_TAKEOVER: Duration = LEASE_DURATION.saturating_add(Duration::from_millis(300));
/// After a slower answer a rival counts afresh: the holder was probably kept waiting too.
const PROMPT_ANSWER: Duration = Duration::from_secs(1);
/// A holder that is cut off cannot learn of a successor. After this it lets its clients go.
const OUTAGE_MAX: Duration = Duration::from_secs(120);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

const OBSERVE: &str = "SELECT beat, lease.owner, name, format FROM fanfs_lease AS lease, fanfs_head";
/// Taking the lease raises the format, so that the servers of an older release refuse the database from then on.
/// The first holder begins the journal at `commits`, which is the last commit of a database that had none.
const TAKE: &str = "
    WITH lease AS (
        UPDATE fanfs_lease SET owner = $1, beat = beat + 1, name = $3, admin = $4, renewed_at = now()
        WHERE beat = $2 RETURNING 1
    ), head AS (
        UPDATE fanfs_head SET owner = $1, format = $5 WHERE EXISTS (SELECT FROM lease) RETURNING identity, commits
    ), begun AS (
        INSERT INTO fanfs_journal SELECT commits, true FROM head WHERE (SELECT max(number) FROM fanfs_journal) IS NULL
    )
    SELECT identity, pg_postmaster_start_time() FROM head";
const RENEW: &str = "UPDATE fanfs_lease SET beat = beat + 1, renewed_at = now() WHERE owner = $1 RETURNING 1";
const RELEASE: &str = "UPDATE fanfs_lease SET owner = NULL, beat = beat + 1 WHERE owner = $1";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rival {
    /// Waits for the database, and for the holder to go.
    Standby,
    /// Fails if either would take waiting.
    Command,
}

/// A lease renews itself until it is lost or dropped.
pub struct Lease(Arc<Claim>);

struct Campaign {
    dialer: Arc<Dialer>,
    member: Member,
    rival: Rival,
    owner: i64,
    last_news: String,
}

pub async fn campaign(dialer: Arc<Dialer>, member: Member, rival: Rival) -> Result<Lease, StoreError> {
    let mut campaign = Campaign { dialer, member, rival, owner: rand::random(), last_news: String::new() };
    loop {
        match campaign.on_one_connection().await {
            Ok(outcome) => return outcome,
            Err(fault) if fault.is_lasting || rival == Rival::Command => return Err(fault.into()),
            Err(fault) => campaign.tell(format!("waiting for the database: {fault}")),
        }
        sleep(RETRY_PAUSE).await;
    }
}

impl Campaign {
    fn tell(&mut self, news: String) {
        if news != self.last_news && self.rival == Rival::Standby {
            tracing::info!("{news}");
            self.last_news = news;
        }
    }

    /// Tries for the lease until the connection ends. Counting starts again with each connection, so the holder keeps
    /// the lease over an outage.
    async fn on_one_connection(&mut self) -> Result<Result<Lease, StoreError>, Fault> {
        let mut connection = self.dialer.connect().await?;
        make_tables(&mut connection).await?;
        let (mut last_beat, mut still_since) = (None, Instant::now());
        loop {
            let asked_at = Instant::now();
            let rows = connection.query(OBSERVE, &[]).await?;
            let row =
                rows.first().ok_or_else(|| Fault::passing("its table fanfs_lease or fanfs_head is empty"))?;
            let (beat, owner): (i64, Option<i64>) = (row.try_get(0)?, row.try_get(1)?);
            let (holder, version): (String, i32) = (row.try_get(2)?, row.try_get(3)?);
            if !READABLE_VERSIONS.contains(&(version as u32)) {
                return Ok(Err(StoreError::OtherDatabase { version: version as u32 }));
            }
            let earlier = last_beat.replace(beat);
            if earlier != Some(beat) || asked_at.elapsed() > PROMPT_ANSWER {
                still_since = Instant::now();
            }
            // It is ours already if the answer to an earlier attempt was lost.
            if owner.is_none_or(|owner| owner == self.owner)
                || still_since.elapsed() > SILENCE_BEFORE_TAKEOVER
            {
                if let Some(lease) = self.take(&mut connection, beat).await? {
                    return Ok(Ok(lease));
                }
            } else if self.rival == Rival::Command && earlier.is_some_and(|earlier| earlier != beat) {
                return Ok(Err(StoreError::Leased { holder }));
            } else {
                self.tell(format!("standing by: {holder:?} holds the lease"));
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn take(&self, connection: &mut Connection, beat: i64) -> Result<Option<Lease>, Fault> {
        let asked_at = Instant::now();
        let (Member { name, admin, .. }, format) = (&self.member, FORMAT_VERSION as i32);
        let rows = connection.query(TAKE, &[&self.owner, &beat, name, admin, &format]).await?;
        let Some(head) = rows.first() else { return Ok(None) };
        let identity: i64 = head.try_get(0)?;
        // This is a statement of its own, so that it sees a commit for which the one before had to wait.
        let (journal, commits) = Journal::load(connection).await?;
        // If the database has fewer than an earlier lease saw, the first connection under this one notices.
        let earlier = self.dialer.last_seen.lock().take().filter(|&(seen, _)| seen == identity);
        let claim = Arc::new(Claim {
            dialer: self.dialer.clone(),
            identity,
            owner: self.owner,
            commits: earlier.map_or(commits, |(_, seen)| seen.max(commits)).into(),
            journal: journal.into(),
            primary: watch::Sender::new(Instance(head.try_get(1)?)),
            leader_lease: LeaderLease::begin(asked_at),
        });
        THREAD.spawn(keep(claim.clone()));
        Ok(Some(Lease(claim)))
    }
}

async fn keep(claim: Arc<Claim>) {
    let channel = Channel::new(claim.clone(), Purpose::Lease);
    let cause = loop {
        let asked_at = Instant::now();
        match timeout(OUTAGE_MAX, channel.query(RENEW, &[&claim.owner])).await {
            Ok(Ok(rows)) if rows.is_empty() => break StoreError::Fenced,
            Ok(Ok(_)) => claim.leader_lease.renew(asked_at),
            Ok(Err(cause)) => break cause,
            Err(_) => break StoreError::CutOff(OUTAGE_MAX),
        }
        if asked_at.elapsed() > LEASE_DURATION {
            tracing::info!("the lease is renewed after a pause of {:.1?}", asked_at.elapsed());
        }
        sleep_until(asked_at + RENEWAL_INTERVAL).await;
    };
    claim.leader_lease.end(cause);
}

impl Lease {
    pub fn leader_lease(&self) -> &LeaderLease {
        &self.0.leader_lease
    }

    pub(crate) fn engine(&self) -> Postgres {
        Postgres::new(self.0.clone())
    }

    /// Opens the store. The result blocks while the database is away, and works until the lease is lost.
    pub fn opener(
        &self,
        memory_bytes: u64,
    ) -> impl FnOnce(&Registry) -> Result<Store, StoreError> + Send + use<> {
        let engine = Arc::new(self.engine());
        move |registry| Store::start(engine, for_caches(memory_bytes), registry, Driver::spawn)
    }

    /// Gives the lease up. Nothing is answered from now on, and whoever waits for the database gives up.
    pub fn resign(&self) {
        let Claim { dialer, identity, commits, leader_lease, .. } = &*self.0;
        if !matches!(leader_lease.ending(), Some(StoreError::Behind)) {
            *dialer.last_seen.lock() = Some((*identity, commits.load(Ordering::Acquire)));
        }
        self.0.leader_lease.end(StoreError::Closed);
    }

    /// Spares the successor its wait, if the database can be told.
    pub async fn release(self) {
        self.resign();
        let release = async { self.0.dialer.connect().await?.query(RELEASE, &[&self.0.owner]).await };
        let _ = timeout(RELEASE_TIMEOUT, release).await;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.resign();
    }
}
