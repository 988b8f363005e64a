//! Reads and commits. They block their thread for as long as the database is away.
//!
//! Reads run on several connections beside the commits. Each consults the journal first and the rows afterwards, and
//! the journal forgets a change only once every connection sees it in the rows. So a read shows at least the commits
//! that had returned when it began.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use foldhash::HashMap;
use tokio_postgres::types::{FromSql, ToSql};

use super::THREAD;
use super::channel::{Channel, Claim, Purpose};
use super::connection::Fault;
use super::journal::{Columns, Plan};
use crate::engine::{Change, Distance, Engine, Generation, KEY_BYTES_MAX, Key, Row, Space};
use crate::{LeaderLease, StoreError};

const GET: &str = "SELECT key, value FROM fanfs_rows WHERE key = ANY ($1)";
const SCAN: &str = "SELECT key, value FROM fanfs_rows WHERE key >= $1 AND key < $2 ORDER BY key LIMIT $3";
const TAKE_GENERATION: &str = "UPDATE fanfs_head SET epoch = epoch + 1 WHERE owner = $1 RETURNING epoch";

/// The start of a statement that makes commit number $3, with `turn` empty if it may not.
///
/// It locks the head without changing it, and applies while its predecessor's row is there, which is until the next
/// checkpoint. So one whose answer was lost is simply sent again, and a stray attempt either writes what is already
/// there or does nothing. Only looking whether it had arrived would not do: it can be visible before the synchronous
/// replica has it. For the same reason a repeat writes its row again, and so waits for the replica.
macro_rules! commit {
    ($rest:literal) => {
        concat!(
            "WITH turn AS (
                SELECT FROM fanfs_head, fanfs_journal WHERE owner = $1 AND epoch = $2 AND number = $3::bigint - 1
                FOR UPDATE
            )",
            $rest,
            " ON CONFLICT (number) DO UPDATE SET is_checkpoint = excluded.is_checkpoint RETURNING 1"
        )
    };
}
const APPEND: &str =
    commit!("INSERT INTO fanfs_journal SELECT $3, false, $4::bytea[], $5::bytea[], $6::bytea[] FROM turn");
/// $7 is the checkpoint before. That bound keeps the search away from rows that are deleted but not yet vacuumed.
const CHECKPOINT: &str = commit!(
    ", deleted AS (
        DELETE FROM fanfs_rows WHERE key = ANY ($4) AND EXISTS (SELECT FROM turn)
    ), put AS (
        INSERT INTO fanfs_rows SELECT * FROM unnest($5::bytea[], $6::bytea[]) WHERE EXISTS (SELECT FROM turn)
        ON CONFLICT (key) DO UPDATE SET value = excluded.value
    ), trimmed AS (
        DELETE FROM fanfs_journal WHERE number BETWEEN $7::bigint - 1 AND $3 - 2 AND EXISTS (SELECT FROM turn)
    )
    INSERT INTO fanfs_journal SELECT $3, true FROM turn"
);

type Parameter = Box<dyn ToSql + Send + Sync>;

pub struct Postgres {
    claim: Arc<Claim>,
    reader: Arc<Channel>,
    writer: Arc<Channel>,
}

impl Postgres {
    pub fn new(claim: Arc<Claim>) -> Self {
        let channel = |purpose| Arc::new(Channel::new(claim.clone(), purpose));
        Self { reader: channel(Purpose::Reads), writer: channel(Purpose::Commits), claim }
    }

    /// Reads those of `keys` that are in `fanfs_rows`, with one statement.
    fn read_rows(&self, keys: Vec<Vec<u8>>) -> Result<HashMap<Key, Bytes>, StoreError> {
        if keys.is_empty() {
            return Ok(HashMap::default());
        }
        query(&self.reader, GET, vec![Box::new(keys)])?.iter().map(key_and_value).collect()
    }
}

fn query(
    channel: &Arc<Channel>,
    sql: &'static str,
    parameters: Vec<Parameter>,
) -> Result<Vec<tokio_postgres::Row>, StoreError> {
    let (channel, (sender, receiver)) = (channel.clone(), mpsc::sync_channel(1));
    THREAD.spawn(async move {
        let parameters: Vec<_> = parameters.iter().map(|parameter| &**parameter as _).collect();
        sender.send(channel.query(sql, &parameters).await)
    });
    receiver.recv().map_err(|error| StoreError::failed("use its database", error))?
}

fn column<'a, T: FromSql<'a>>(row: &'a tokio_postgres::Row, index: usize) -> Result<T, StoreError> {
    Ok(row.try_get(index).map_err(Fault::from)?)
}

fn key_and_value(row: &tokio_postgres::Row) -> Result<Row, StoreError> {
    Ok((column::<&[u8]>(row, 0)?.into(), Bytes::copy_from_slice(column(row, 1)?)))
}

/// Gives a key above all that have `prefix`, and not above any later one.
fn end_of(prefix: &[u8]) -> Vec<u8> {
    match prefix.iter().rposition(|&byte| byte < u8::MAX) {
        Some(last) => [&prefix[..last], &[prefix[last] + 1]].concat(),
        None => vec![u8::MAX; KEY_BYTES_MAX + 1],
    }
}

impl Engine for Postgres {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.get_many(&[key.into()]).pop().expect("each key is answered")
    }

    fn get_many(&self, keys: &[Key]) -> Vec<Result<Option<Bytes>, StoreError>> {
        let journaled: Vec<_> = keys.iter().map(|key| self.claim.journal.lock().get(key)).collect();
        let others = keys.iter().zip(&journaled).filter(|(_, value)| value.is_none());
        let rows = self.read_rows(others.map(|(key, _)| key.to_vec()).collect());
        let answer = |(key, journaled)| match (journaled, &rows) {
            (Some(value), _) => Ok(value),
            (None, Ok(rows)) => Ok(rows.get(key).cloned()),
            (None, Err(error)) => Err(error.clone()),
        };
        keys.iter().zip(journaled).map(answer).collect()
    }

    fn scan(&self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<Row>, StoreError> {
        let overlay = self.claim.journal.lock().range(prefix, from, limit);
        let count = i64::try_from(limit.saturating_add(overlay.deletions())).unwrap_or(i64::MAX);
        let rows = query(
            &self.reader,
            SCAN,
            vec![Box::new(from.to_vec()), Box::new(end_of(prefix)), Box::new(count)],
        )?;
        let rows = rows.iter().map(key_and_value);
        Ok(overlay.lay_over(rows.collect::<Result<_, StoreError>>()?, limit))
    }

    fn distance(&self) -> Distance {
        Distance::Remote
    }

    fn take_generation(&self) -> Result<Generation, StoreError> {
        let rows = query(&self.writer, TAKE_GENERATION, vec![Box::new(self.claim.owner)])?;
        Ok(Generation(column::<i64>(rows.first().ok_or(StoreError::Fenced)?, 0)? as u64))
    }

    fn commit(&self, generation: Generation, changes: &[&Change]) -> Result<(), StoreError> {
        let number = self.claim.commits.load(Ordering::Acquire) + 1;
        let (sql, Columns { deleted, keys, contents }, previous) =
            match self.claim.journal.lock().plan(number, changes) {
                Plan::Append(columns) => (APPEND, columns, None),
                Plan::Checkpoint { columns, previous } => (CHECKPOINT, columns, Some(previous)),
            };
        let mut parameters: Vec<Parameter> = vec![
            Box::new(self.claim.owner),
            Box::new(generation.0 as i64),
            Box::new(number),
            Box::new(deleted),
            Box::new(keys),
            Box::new(contents),
        ];
        parameters.extend(previous.map(|previous| Box::new(previous) as Parameter));
        if query(&self.writer, sql, parameters)?.is_empty() {
            return Err(StoreError::Fenced);
        }
        match previous {
            None => self.claim.journal.lock().note_appended(changes),
            Some(_) => self.claim.journal.lock().note_checkpoint(number),
        }
        self.claim.commits.store(number, Ordering::Release);
        Ok(())
    }

    /// Reports unlimited space, since SQL does not tell. A commit waits while the database's disk is full.
    fn space(&self) -> Result<Space, StoreError> {
        Ok(Space { free_bytes: u64::MAX, is_low: false })
    }

    fn maintain(&self) -> Result<(), StoreError> {
        self.claim.leader_lease.ending().map_or(Ok(()), Err)
    }

    fn leader_lease(&self) -> LeaderLease {
        self.claim.leader_lease.clone()
    }
}
