//! The lease holder's way to the database: it outlasts restarts and failovers, and checks what it finds after one.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use tokio::time::sleep;
use tokio_postgres::Row;

use super::connection::{Connection, Dialer, Fault, Parameters, RETRY_PAUSE};
use crate::store::hold::HOLD_KEY;
use crate::store::{Hold, StoreError, Tenure};

const HEAD: &str = "SELECT identity, owner, commits FROM fanfs_head";
const HOLD: &str = "INSERT INTO fanfs_rows VALUES ($1, $2) ON CONFLICT DO NOTHING";

/// One holding of the lease.
pub struct Claim {
    pub dialer: Arc<Dialer>,
    /// The store's, drawn when its tables were made.
    pub identity: i64,
    /// Drawn for this holding.
    pub owner: i64,
    /// The number of the last commit that is known to be durable.
    pub commits: AtomicI64,
    pub tenure: Tenure,
}

pub struct Channel {
    claim: Arc<Claim>,
    connection: Option<Connection>,
}

impl Channel {
    pub fn new(claim: Arc<Claim>) -> Self {
        Self { claim, connection: None }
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
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.claim.connect().await?,
        };
        let rows = connection.query(sql, parameters).await?;
        self.connection = Some(connection);
        Ok(rows)
    }
}

impl Claim {
    /// Ends the tenure if the database is no longer as this holder left it.
    async fn connect(&self) -> Result<Connection, Fault> {
        let mut connection = self.dialer.connect().await?;
        let acknowledged = self.commits.load(Ordering::Acquire);
        let rows = connection.query(HEAD, &[]).await?;
        let Some(head) = rows.first().filter(|head| head.try_get(0).ok() == Some(self.identity)) else {
            return Err(Fault::passing("the database that answers holds another store"));
        };
        let cause = if head.try_get::<_, i64>(2)? < acknowledged {
            // Ids that it has forgotten would be issued again, so no successor may serve it either.
            connection.query(HOLD, &[&HOLD_KEY, &&[Hold::Behind as u8][..]]).await?;
            StoreError::Behind
        } else if head.try_get::<_, i64>(1)? != self.owner {
            StoreError::Fenced
        } else {
            return Ok(connection);
        };
        self.tenure.end(cause.clone());
        Err(Fault::passing(cause.to_string()))
    }
}
