//! The journal: what reads see of it, what it spares the rows, and a database from before it.

use std::collections::BTreeMap;

use bytes::Bytes;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::engine::{Change, Key};
use crate::hold::HOLD_KEY;
use crate::postgres::journal::COMMITS_MAX;

#[test]
fn reads_are_exact_over_checkpoints_and_takeovers() {
    let (open, mut model) = (opener(Database::new()), BTreeMap::<Key, Bytes>::new());
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..8 {
        let engine = open();
        let generation = engine.take_generation().unwrap();
        for step in 0..100_u8 {
            let mut any_key = || Key::from(vec![random.random_range(1..3), random.random_range(0..16)]);
            let (key, from) = (any_key(), any_key());
            let limit = random.random_range(1..6);
            let expected =
                model.range(from.clone()..).take_while(|(other, _)| other[0] == from[0]).take(limit);
            let rows = engine.scan(&from[..1], &from, limit).unwrap();
            assert!(rows.iter().map(|(key, value)| (key, value)).eq(expected), "step {step}");
            assert_eq!(engine.get(&from).unwrap().as_ref(), model.get(&from));

            let value = random.random_bool(0.5).then(|| Bytes::from(vec![step]));
            match &value {
                Some(value) => model.insert(key.clone(), value.clone()),
                None => model.remove(&key),
            };
            let changes = [&Change { key, value }, &Change { key: HOLD_KEY.into(), value: None }];
            engine.commit(generation, &changes[..if random.random_bool(0.04) { 2 } else { 1 }]).unwrap();
        }
    }
}

#[test]
fn commits_to_one_key_leave_hardly_any_row_versions_for_an_old_snapshot_to_keep() {
    let database = Database::new();
    let (lease, store) = lead(&database.url());
    for count in 1..=2 * COMMITS_MAX + 12 {
        commit(&store, "counter", &count.to_string()).unwrap();
    }
    assert_eq!(database.rows(), format!("counter={}", 2 * COMMITS_MAX + 2));
    assert_eq!(database.sql("SELECT count(*) FROM fanfs_journal"), "12");
    drop(store);
    wait(lease.release());
    // A session reports its counts as it ends.
    until("the server's sessions have ended", || {
        database.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'fanfs'") == "0"
    });
    let updates =
        "SELECT string_agg(relname || '=' || n_tup_upd, ' ' ORDER BY relname) FROM pg_stat_user_tables
        WHERE relname IN ('fanfs_head', 'fanfs_journal', 'fanfs_rows')";
    assert_eq!(database.sql(updates), "fanfs_head=2 fanfs_journal=0 fanfs_rows=1");
}

/// A database as version 0.1.0 has left it, with one row.
fn released_database() -> Database {
    let database = Database::new();
    let single = "single boolean PRIMARY KEY DEFAULT true CHECK (single)";
    database.sql(&format!(
        "CREATE TABLE fanfs_rows (key bytea PRIMARY KEY, value bytea NOT NULL) WITH (fillfactor = 80);
        CREATE TABLE fanfs_head (format integer NOT NULL, identity bigint NOT NULL,
            owner bigint NOT NULL, epoch bigint NOT NULL, commits bigint NOT NULL, {single});
        CREATE TABLE fanfs_lease (beat bigint NOT NULL, owner bigint, name text NOT NULL,
            admin text NOT NULL, renewed_at timestamptz NOT NULL, {single});
        CREATE TABLE fanfs_servers (name text, admin text, policies text NOT NULL,
            exports text NOT NULL, seen_at timestamptz NOT NULL, PRIMARY KEY (name, admin));
        INSERT INTO fanfs_head VALUES (2, 77, 5, 3, 40);
        INSERT INTO fanfs_lease VALUES (9, 5, 'old', '', now());
        INSERT INTO fanfs_rows VALUES ('a', 'old')"
    ));
    database
}

#[test]
fn a_conversion_adds_the_journal_beside_the_store_and_names_the_right_that_it_lacks() {
    let database = released_database();
    database.sql(
        "CREATE ROLE \"Mds\" LOGIN; CREATE SCHEMA \"Mds\" AUTHORIZATION \"Mds\";
        REVOKE CREATE ON SCHEMA public FROM PUBLIC; GRANT ALL ON ALL TABLES IN SCHEMA public TO \"Mds\";
        UPDATE fanfs_lease SET owner = NULL",
    );
    let (url, grant) = (database.url().replace("fanfs@", "Mds@"), "GRANT CREATE ON SCHEMA public TO \"Mds\"");
    let refusal = anyhow::Error::from(campaign(&url, Rival::Standby).err().unwrap());
    assert!(format!("{refusal:#}").contains(grant), "{refusal:#}");

    database.sql(grant);
    let (_lease, store) = lead(&url);
    commit(&store, "b", "new").unwrap();
    assert_eq!(database.contents(), "a=old b=new");
    assert_eq!(database.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'Mds'"), "0");
}

#[test]
fn a_database_of_version_0_1_0_is_converted_only_by_the_holder_of_its_lease() {
    let database = released_database();
    // The old server goes on committing beside a new standby.
    wait(async { make_tables(&mut shared(&database.url()).dialer.connect().await.unwrap()).await }).unwrap();
    database.sql("UPDATE fanfs_head SET commits = 41; INSERT INTO fanfs_rows VALUES ('b', 'late')");
    assert_eq!(database.sql("SELECT format FROM fanfs_head"), "2");

    let (lease, store) = lead(&database.url());
    commit(&store, "a", "new").unwrap();
    assert_eq!(
        database.sql("SELECT format, (SELECT max(number) FROM fanfs_journal) FROM fanfs_head"),
        "5|42"
    );
    wait(lease.release());
    let (_lease, store) = lead(&database.url());
    let values = store.scan_now(b"", b"", 9).into_iter().map(|(_, value)| value);
    assert_eq!(Vec::from_iter(values), ["new", "late"]);
}

#[test]
fn a_database_of_format_3_keeps_its_journal_and_is_raised_by_the_holder_of_its_lease() {
    let database = Database::new();
    let (lease, store) = lead(&database.url());
    checkpoint(&store, "a", "in the rows").unwrap();
    commit(&store, "b", "in the journal").unwrap();
    database.sql("UPDATE fanfs_head SET format = 3");
    assert!(matches!(campaign(&database.url(), Rival::Command), Err(StoreError::Leased { .. })));
    assert_eq!(database.sql("SELECT format FROM fanfs_head"), "3");

    wait(lease.release());
    let (_lease, store) = lead(&database.url());
    assert_eq!(database.sql("SELECT format FROM fanfs_head"), "5");
    let values = store.all_rows().into_iter().map(|(_, value)| value);
    assert_eq!(Vec::from_iter(values), ["in the rows", "in the journal"]);
}

#[test]
fn a_journal_with_a_gap_is_refused() {
    let database = Database::new();
    let (lease, store) = lead(&database.url());
    ["a", "b"].into_iter().for_each(|key| commit(&store, key, "value").unwrap());
    wait(lease.release());
    database.sql("DELETE FROM fanfs_journal WHERE number = 1");
    let error = campaign(&database.url(), Rival::Standby).err().unwrap();
    assert!(error.to_string().contains("lacks a commit"), "{error}");
}
