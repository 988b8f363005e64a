//! Against a real server.

mod failover;
mod fencing;
mod journal;
mod readers;
mod relay;
mod security;

use std::path::Path;
use std::time::{Duration, Instant};

use fanfs_testkit::Database;
use prometheus::Registry;

use super::*;
use crate::engine::Engine;
use crate::hold::HOLD_KEY;
use crate::{Caching, Store};

/// Only ends a hang.
const TIMEOUT: Duration = Duration::from_secs(60);

fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn wait<T>(work: impl Future<Output = T>) -> T {
    THREAD.block_on(async { tokio::time::timeout(TIMEOUT, work).await.expect("it never ended") })
}

fn shared(url: &str) -> SharedStore {
    let url = PostgresUrl::parse(url.split_once("://").unwrap().1, Path::new("/")).unwrap();
    SharedStore::new(&url, Member { name: "test".into(), ..Member::default() }).unwrap()
}

fn campaign(url: &str, rival: Rival) -> Result<Lease, StoreError> {
    wait(shared(url).campaign(rival))
}

/// Wins the lease and opens a store with no cache, so that reads show the database.
fn lead(url: &str) -> (Lease, Store) {
    let lease = campaign(url, Rival::Standby).unwrap();
    let store = lease.opener(0)(&Registry::new()).unwrap();
    (lease, store)
}

fn stage(store: &Store, key: &str, value: &str) {
    store.put_now(key.as_bytes(), value.to_owned().into());
}

fn commit(store: &Store, key: &str, value: &str) -> Result<(), StoreError> {
    stage(store, key, value);
    wait(store.commits().flush())
}

/// A change to the hold makes its commit a checkpoint.
fn stage_checkpoint(store: &Store, key: &str, value: &str) {
    let mut transaction = store.begin();
    transaction.delete(HOLD_KEY);
    transaction.put(key.as_bytes(), value.to_owned().into(), Caching::Keep);
    transaction.commit();
}

fn checkpoint(store: &Store, key: &str, value: &str) -> Result<(), StoreError> {
    stage_checkpoint(store, key, value);
    wait(store.commits().flush())
}

trait Rows {
    /// The table of rows as `key=value`, with spaces between.
    fn rows(&self) -> String;
    /// As `rows`, with what the journal has put since.
    fn contents(&self) -> String;
}

impl Rows for Database {
    fn rows(&self) -> String {
        self.sql("SELECT string_agg(encode(key, 'escape') || '=' || encode(value, 'escape'), ' ' ORDER BY key) FROM fanfs_rows")
    }

    fn contents(&self) -> String {
        self.sql(
            "SELECT string_agg(encode(key, 'escape') || '=' || encode(value, 'escape'), ' ' ORDER BY key) FROM (
                SELECT DISTINCT ON (key) key, value FROM (
                    SELECT 0 AS number, key, value FROM fanfs_rows
                    UNION ALL SELECT number, unnest(keys), unnest(contents) FROM fanfs_journal
                    WHERE number > (SELECT max(number) FROM fanfs_journal WHERE is_checkpoint)
                ) AS versions ORDER BY key, number DESC
            ) AS latest",
        )
    }
}

/// Each call gives the lease up and wins it again.
pub fn opener(database: Database) -> impl Fn() -> Arc<dyn Engine> {
    let held = Mutex::new(None::<Lease>);
    move || {
        let mut held = held.lock();
        held.take().into_iter().for_each(|lease| wait(lease.release()));
        Arc::new(held.insert(campaign(&database.url(), Rival::Standby).unwrap()).engine())
    }
}

#[test]
fn another_format_is_refused_by_name() {
    let database = Database::new();
    wait(campaign(&database.url(), Rival::Command).unwrap().release());
    for format in [1, 99] {
        database.sql(&format!("UPDATE fanfs_head SET format = {format}"));
        let outcome = campaign(&database.url(), Rival::Standby);
        assert!(matches!(outcome, Err(StoreError::OtherDatabase { version }) if version == format));
    }
}
