//! The lease holder's way to the database: it outlasts restarts and failovers, and checks what it finds after one.
//!
//! The channel that renews the lease chooses the database server, and the others follow it. A former primary
//! can go on answering reads, with old rows, or hang until each channel's own time limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;
use tokio_postgres::Row;

use super::connection::{Connection, Dialer, Fault, Parameters, RETRY_PAUSE};
use super::journal::Journal;
use crate::engine::READERS_MAX;
use crate::hold::HOLD_KEY;
use crate::{Hold, LeaderLease, StoreError};

const HEAD: &str = "
    SELECT identity, owner, coalesce((SELECT max(number) FROM fanfs_journal), commits), pg_postmaster_start_time()
    FROM fanfs_head";
const CHANGED: &str = "its server has changed";
/// The statement that takes a hold. It writes even if there is one, since only a statement that writes waits for the
/// synchronous replica.
const HOLD: &str =
    "INSERT INTO fanfs_rows VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET value = fanfs_rows.value";

/// One run of a database server, known by when it began.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Instance(pub SystemTime);

/// One holding of the lease.
pub struct Claim {
    pub dialer: Arc<Dialer>,
    /// The store's identity, drawn when its tables were made.
    pub identity: i64,
    /// The number that was drawn for this holding.
    pub owner: i64,
    /// The number of the last commit that is known to be durable.
    pub commits: AtomicI64,
    pub journal: Mutex<Journal>,
    /// Where the lease was last renewed.
    pub primary: watch::Sender<Instance>,
    pub leader_lease: LeaderLease,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Lease,
    Reads,
    Commits,
}

/// A channel runs each statement on a connection to itself, and makes connections as they are needed.
pub struct Channel {
    claim: Arc<Claim>,
    purpose: Purpose,
    /// One permit for each connection that the channel may have.
    permits: Semaphore,
    idle: Mutex<Vec<(Connection, Instance)>>,
}

impl Channel {
    pub fn new(claim: Arc<Claim>, purpose: Purpose) -> Self {
        let connections_max = if purpose == Purpose::Reads { READERS_MAX } else { 1 };
        Self { claim, purpose, permits: Semaphore::new(connections_max), idle: Mutex::default() }
    }

    /// Repeats the statement until it is answered or the leader lease ends. It may take effect more than once.
    pub async fn query(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>, StoreError> {
        let leader_lease = self.claim.leader_lease.clone();
        tokio::select! {
            biased;
            cause = leader_lease.ended() => Err(cause),
            outcome = self.retry(sql, parameters) => outcome,
        }
    }

    async fn retry(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>, StoreError> {
        let _permit = self.permits.acquire().await;
        let mut last_complaint = String::new();
        loop {
            match self.attempt(sql, parameters).await {
                Ok(rows) => return Ok(rows),
                Err(fault) if fault.is_lasting => return Err(fault.into()),
                Err(fault)
                    if fault.to_string() != last_complaint && self.claim.leader_lease.ending().is_none() =>
                {
                    tracing::warn!("waiting for the database: {fault}");
                    last_complaint = fault.to_string();
                }
                Err(_) => {}
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn attempt(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>, Fault> {
        // Each attempt looks again, so a read that is refused a further connection gets one that has become idle.
        let idle = self.idle.lock().pop();
        let (mut connection, instance) = match idle {
            Some(kept) => kept,
            None => self.claim.connect(self.purpose).await?,
        };
        let mut primary = self.claim.primary.subscribe();
        let outcome = tokio::select! {
            biased;
            _ = primary.wait_for(|&primary| primary != instance), if self.purpose != Purpose::Lease => {
                Err(Fault::passing(CHANGED))
            }
            outcome = connection.query(sql, parameters) => outcome,
        };
        if outcome.is_err() {
            // The idle connections have probably been lost too, and finding that out can take a time limit for each.
            self.idle.lock().clear();
        }
        let rows = outcome?;
        if self.purpose == Purpose::Lease {
            self.claim.primary.send_if_modified(|primary| std::mem::replace(primary, instance) != instance);
        }
        self.idle.lock().push((connection, instance));
        Ok(rows)
    }
}

impl Claim {
    /// Ends the leader lease if the database is no longer as this holder left it.
    async fn connect(&self, purpose: Purpose) -> Result<(Connection, Instance), Fault> {
        let mut connection = self.dialer.connect().await?;
        let acknowledged = self.commits.load(Ordering::Acquire);
        let rows = connection.query(HEAD, &[]).await?;
        let Some(head) = rows.first().filter(|head| head.try_get(0).ok() == Some(self.identity)) else {
            return Err(Fault::passing("the database that answers holds another store"));
        };
        let instance = Instance(head.try_get(3)?);
        if purpose != Purpose::Lease && instance != *self.primary.borrow() {
            return Err(Fault::passing(CHANGED));
        }
        let cause = if head.try_get::<_, i64>(2)? < acknowledged {
            // Ids that it has forgotten would be issued again, so no successor may serve it either.
            connection.query(HOLD, &[&HOLD_KEY, &&[Hold::Behind as u8][..]]).await?;
            StoreError::Behind
        } else if head.try_get::<_, i64>(1)? != self.owner {
            StoreError::Fenced
        } else {
            return Ok((connection, instance));
        };
        self.leader_lease.end(cause.clone());
        Err(Fault::passing(cause.to_string()))
    }
}
