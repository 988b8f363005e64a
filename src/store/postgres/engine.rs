//! Reads and commits. They block their thread for as long as the database is away: an operation that is half
//! done can neither fail nor be put aside.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use tokio::sync::Mutex;
use tokio_postgres::types::{FromSql, ToSql};

use super::THREAD;
use super::channel::{Channel, Claim, Purpose};
use super::connection::Fault;
use crate::store::engine::{Change, Engine, Epoch, KEY_BYTES_MAX, Row, Space};
use crate::store::{StoreError, Tenure};

const GET: &str = "SELECT value FROM fanfs_rows WHERE key = $1";
const SCAN: &str = "SELECT key, value FROM fanfs_rows WHERE key >= $1 AND key < $2 ORDER BY key LIMIT $3";
const TAKE_EPOCH: &str = "UPDATE fanfs_head SET epoch = epoch + 1 WHERE owner = $1 RETURNING epoch";
/// Commit number $3 applies on top of its predecessor, or of itself. So one whose answer was lost is
/// simply sent again, and a stray attempt that arrives after its successor does nothing. Only looking
/// whether it had arrived would not do: it can be visible before the synchronous replica has it.
const COMMIT: &str = "
    WITH head AS (
        UPDATE fanfs_head SET commits = $3
        WHERE owner = $1 AND epoch = $2 AND commits IN ($3::bigint - 1, $3) RETURNING 1
    ), deleted AS (
        DELETE FROM fanfs_rows WHERE key = ANY ($4) AND EXISTS (SELECT FROM head)
    ), put AS (
        INSERT INTO fanfs_rows SELECT * FROM unnest($5::bytea[], $6::bytea[]) WHERE EXISTS (SELECT FROM head)
        ON CONFLICT (key) DO UPDATE SET value = excluded.value
    )
    SELECT FROM head";

type Parameter = Box<dyn ToSql + Send + Sync>;

pub struct Postgres {
    claim: Arc<Claim>,
    reader: Arc<Mutex<Channel>>,
    writer: Arc<Mutex<Channel>>,
}

impl Postgres {
    pub fn new(claim: Arc<Claim>) -> Self {
        let channel = || Arc::new(Mutex::new(Channel::new(claim.clone(), Purpose::Rows)));
        Self { reader: channel(), writer: channel(), claim }
    }
}

fn query(
    channel: &Arc<Mutex<Channel>>,
    sql: &'static str,
    parameters: Vec<Parameter>,
) -> Result<Vec<tokio_postgres::Row>, StoreError> {
    let (channel, (sender, receiver)) = (channel.clone(), mpsc::sync_channel(1));
    THREAD.spawn(async move {
        let parameters: Vec<_> = parameters.iter().map(|parameter| &**parameter as _).collect();
        sender.send(channel.lock().await.query(sql, &parameters).await)
    });
    receiver.recv().map_err(|error| StoreError::failed("use its database", error))?
}

fn column<'a, T: FromSql<'a>>(row: &'a tokio_postgres::Row, index: usize) -> Result<T, StoreError> {
    Ok(row.try_get(index).map_err(Fault::from)?)
}

fn bytes(row: &tokio_postgres::Row, index: usize) -> Result<Bytes, StoreError> {
    column(row, index).map(Bytes::copy_from_slice)
}

/// A key above all that have `prefix`, and not above any later one.
fn end_of(prefix: &[u8]) -> Vec<u8> {
    match prefix.iter().rposition(|&byte| byte < u8::MAX) {
        Some(last) => [&prefix[..last], &[prefix[last] + 1]].concat(),
        None => vec![u8::MAX; KEY_BYTES_MAX + 1],
    }
}

impl Engine for Postgres {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        query(&self.reader, GET, vec![Box::new(key.to_vec())])?.first().map(|row| bytes(row, 0)).transpose()
    }

    fn scan(&self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<Row>, StoreError> {
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        let rows = query(
            &self.reader,
            SCAN,
            vec![Box::new(from.to_vec()), Box::new(end_of(prefix)), Box::new(limit)],
        )?;
        rows.iter().map(|row| Ok((column::<&[u8]>(row, 0)?.into(), bytes(row, 1)?))).collect()
    }

    fn take_epoch(&self) -> Result<Epoch, StoreError> {
        let rows = query(&self.writer, TAKE_EPOCH, vec![Box::new(self.claim.owner)])?;
        Ok(Epoch(column::<i64>(rows.first().ok_or(StoreError::Fenced)?, 0)? as u64))
    }

    fn commit(&self, epoch: Epoch, changes: &[&Change]) -> Result<(), StoreError> {
        let (mut deleted, mut keys, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for Change { key, value } in changes {
            match value {
                Some(value) => {
                    keys.push(key.to_vec());
                    values.push(value.to_vec());
                }
                None => deleted.push(key.to_vec()),
            }
        }
        let number = self.claim.commits.load(Ordering::Acquire) + 1;
        let parameters: Vec<Parameter> = vec![
            Box::new(self.claim.owner),
            Box::new(epoch.0 as i64),
            Box::new(number),
            Box::new(deleted),
            Box::new(keys),
            Box::new(values),
        ];
        if query(&self.writer, COMMIT, parameters)?.is_empty() {
            return Err(StoreError::Fenced);
        }
        self.claim.commits.store(number, Ordering::Release);
        Ok(())
    }

    /// SQL does not tell. A commit waits while the database's disk is full.
    fn space(&self) -> Result<Space, StoreError> {
        Ok(Space { free_bytes: u64::MAX, is_low: false })
    }

    fn maintain(&self) -> Result<(), StoreError> {
        self.claim.tenure.ending().map_or(Ok(()), Err)
    }

    fn tenure(&self) -> Tenure {
        self.claim.tenure.clone()
    }
}
