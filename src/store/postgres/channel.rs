//! The lease holder's way to the database: it outlasts restarts and failovers, and checks what it finds after one.
//!
//! The channel that renews the lease chooses the database server, and the others follow it. A former primary
//! can go on answering reads, with old rows, or hang until each channel's own time limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_postgres::Row;

use super::connection::{Connection, Dialer, Fault, Parameters, RETRY_PAUSE};
use super::journal::Journal;
use crate::hold::HOLD_KEY;
use crate::{Hold, StoreError, Tenure};

const HEAD: &str = "
    SELECT identity, owner, coalesce((SELECT max(number) FROM fanfs_journal), commits), pg_postmaster_start_time()
    FROM fanfs_head";
const CHANGED: &str = "its server has changed";
/// It writes even if there is a hold, since only a statement that writes waits for the synchronous replica.
const HOLD: &str =
    "INSERT INTO fanfs_rows VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET value = fanfs_rows.value";

/// One run of a database server, known by when it began.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Instance(pub SystemTime);

/// One holding of the lease.
pub struct Claim {
    pub dialer: Arc<Dialer>,
    /// The store's, drawn when its tables were made.
    pub identity: i64,
    /// Drawn for this holding.
    pub owner: i64,
    /// The number of the last commit that is known to be durable.
    pub commits: AtomicI64,
    pub journal: Mutex<Journal>,
    /// Where the lease was last renewed.
    pub primary: watch::Sender<Instance>,
    pub tenure: Tenure,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Lease,
    Rows,
}

pub struct Channel {
    claim: Arc<Claim>,
    purpose: Purpose,
    connection: Option<(Connection, Instance)>,
}

impl Channel {
    pub fn new(claim: Arc<Claim>, purpose: Purpose) -> Self {
        Self { claim, purpose, connection: None }
    }

    /// Repeats the statement until it is answered or the tenure ends. It may take effect more than once.
    pub async fn query(
        &mut self,
        sql: &'static str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<Row>, StoreError> {
        let tenure = self.claim.tenure.clone();
        tokio::select! {
            biased;
            cause = tenure.ended() => Err(cause),
            outcome = self.persist(sql, parameters) => outcome,
        }
    }

    async fn persist(
        &mut self,
        sql: &'static str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<Row>, StoreError> {
        let mut last_complaint = String::new();
        loop {
            match self.attempt(sql, parameters).await {
                Ok(rows) => return Ok(rows),
                Err(fault) if fault.is_lasting => return Err(fault.into()),
                Err(fault) if fault.to_string() != last_complaint && self.claim.tenure.ending().is_none() => {
                    tracing::warn!("waiting for the database: {fault}");
                    last_complaint = fault.to_string();
                }
                Err(_) => {}
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn attempt(&mut self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>, Fault> {
        let (mut connection, instance) = match self.connection.take() {
            Some(kept) => kept,
            None => self.claim.connect(self.purpose).await?,
        };
        let mut primary = self.claim.primary.subscribe();
        let rows = tokio::select! {
            biased;
            _ = primary.wait_for(|&primary| primary != instance), if self.purpose == Purpose::Rows => {
                return Err(Fault::passing(CHANGED));
            }
            rows = connection.query(sql, parameters) => rows?,
        };
        if self.purpose == Purpose::Lease {
            self.claim.primary.send_if_modified(|primary| std::mem::replace(primary, instance) != instance);
        }
        self.connection = Some((connection, instance));
        Ok(rows)
    }
}

impl Claim {
    /// Ends the tenure if the database is no longer as this holder left it.
    async fn connect(&self, purpose: Purpose) -> Result<(Connection, Instance), Fault> {
        let mut connection = self.dialer.connect().await?;
        let acknowledged = self.commits.load(Ordering::Acquire);
        let rows = connection.query(HEAD, &[]).await?;
        let Some(head) = rows.first().filter(|head| head.try_get(0).ok() == Some(self.identity)) else {
            return Err(Fault::passing("the database that answers holds another store"));
        };
        let instance = Instance(head.try_get(3)?);
        if purpose == Purpose::Rows && instance != *self.primary.borrow() {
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
        self.tenure.end(cause.clone());
        Err(Fault::passing(cause.to_string()))
    }
}
