//! A URL with two hosts, of which the replica is promoted.

use futures_util::FutureExt;

use super::*;

/// The replica comes first, and must be passed over.
fn pair() -> (Database, Database, String) {
    let (primary, replica) = (Database::new(), Database::blank());
    let copy =
        ["-D", "data", "--no-sync", "--checkpoint=fast", "--write-recovery-conf", "-d", &primary.url()];
    replica.run("pg_basebackup", &copy);
    replica.start();
    let url = format!("postgresql://fanfs@{},{}/postgres", replica.address, primary.address);
    (primary, replica, url)
}

fn await_replay(primary: &Database, replica: &Database) {
    let written = primary.sql("SELECT pg_current_wal_flush_lsn()");
    until("the replica has it", || {
        replica.sql(&format!("SELECT pg_last_wal_replay_lsn() >= '{written}'")) == "t"
    });
}

#[test]
fn nothing_is_read_from_a_former_primary_that_still_answers() {
    let (primary, replica, url) = pair();
    let (_lease, store) = lead(&url);
    checkpoint(&store, "a", "old").unwrap();
    assert_eq!(store.scan_now(b"a", b"a", 1)[0].1, "old");
    primary.sql("ALTER SYSTEM SET default_transaction_read_only = on");
    primary.run("pg_ctl", &["reload"]);
    until("it takes no writes", || primary.sql("SHOW transaction_read_only") == "on");
    await_replay(&primary, &replica);
    replica.run("pg_ctl", &["promote"]);
    checkpoint(&store, "a", "new").unwrap();
    assert_eq!(store.scan_now(b"a", b"a", 1)[0].1, "new");
    assert_eq!(primary.rows(), "a=old");
}

#[test]
fn a_failover_to_a_synchronous_replica_only_delays_reads_and_commits() {
    let (primary, replica, url) = pair();
    primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'");
    primary.run("pg_ctl", &["reload"]);
    until("it is synchronous", || primary.sql("SELECT sync_state FROM pg_stat_replication") == "sync");
    let (lease, store) = lead(&url);
    checkpoint(&store, "a", "before").unwrap();

    primary.crash();
    stage(&store, "b", "during");
    let reader = std::thread::spawn(move || (store.get_now(b"a"), store));
    wait(lease.leader_lease().lapsed());
    replica.run("pg_ctl", &["promote"]);
    let (value, store) = reader.join().unwrap();
    assert_eq!(value.unwrap(), "before");
    commit(&store, "c", "after").unwrap();
    assert_eq!(replica.contents(), "a=before b=during c=after");
}

#[test]
fn a_commit_whose_wait_for_the_replica_is_cut_short_waits_again() {
    let (primary, replica, url) = pair();
    primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'");
    primary.run("pg_ctl", &["reload"]);
    until("it is synchronous", || primary.sql("SELECT sync_state FROM pg_stat_replication") == "sync");
    let (_lease, store) = lead(&url);
    replica.crash();
    stage(&store, "a", "value");
    let waiter = |other_than: &str| {
        let sql = format!(
            "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query LIKE 'WITH turn%'
            AND pid <> {other_than}"
        );
        let mut pid = String::new();
        until("the commit waits for the replica", || {
            pid = primary.sql(&sql);
            !pid.is_empty()
        });
        pid
    };
    let mut pid = waiter("0");
    for function in ["pg_cancel_backend", "pg_terminate_backend", "pg_cancel_backend"] {
        primary.sql(&format!("SELECT {function}({pid})"));
        pid = waiter(&pid);
        assert_eq!(primary.contents(), "a=value");
        assert!(store.commits().flush().now_or_never().is_none(), "the replica lacks it");
    }
    replica.start();
    wait(store.commits().flush()).unwrap();
    primary.crash();
    replica.run("pg_ctl", &["promote"]);
    assert_eq!(replica.contents(), "a=value");
}

#[test]
fn a_failover_that_loses_commits_is_noticed_and_marks_the_store() {
    let (primary, replica, url) = pair();
    let (lease, store) = lead(&url);
    commit(&store, "a", "kept").unwrap();
    await_replay(&primary, &replica);
    let watcher = shared(&url);
    let warned = async {
        while !watcher.roster().warnings.concat().contains("none is synchronous") {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    wait(async {
        tokio::select! { () = warned => {}, never = watcher.attend() => match never {} }
    });

    replica.crash();
    commit(&store, "b", "lost").unwrap();
    primary.crash();
    replica.start();
    replica.run("pg_ctl", &["promote"]);
    assert!(matches!(commit(&store, "c", "refused"), Err(StoreError::Behind)));
    wait(lease.release());
    let (_lease, store) = lead(&url);
    assert_eq!(wait(store.hold()).unwrap(), Some(crate::Hold::Behind));
    assert_eq!(store.get_now(b"c"), None);
}

#[test]
fn a_loss_of_commits_is_noticed_under_a_later_lease_too() {
    let database = Database::new();
    let server = shared(&database.url());
    let lease = wait(server.campaign(Rival::Standby)).unwrap();
    commit(&lease.opener(0)(&Registry::new()).unwrap(), "a", "lost").unwrap();
    wait(lease.release());
    database.sql("DELETE FROM fanfs_journal WHERE NOT is_checkpoint");
    let lease = wait(server.campaign(Rival::Standby)).unwrap();
    assert!(matches!(wait(lease.leader_lease().ended()), StoreError::Behind));
    wait(lease.release());
    assert_eq!(wait(lead(&database.url()).1.hold()).unwrap(), Some(crate::Hold::Behind));
}
