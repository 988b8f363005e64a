//! Reads on several connections.

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::relay::Relay;
use super::*;
use crate::engine::READERS_MAX;

fn session_count(database: &Database) -> usize {
    database
        .sql("SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT key, value%'")
        .parse()
        .unwrap()
}

#[test]
fn a_slow_read_holds_up_no_other_read_and_no_commit() {
    let database = Database::new();
    let relay = Relay::to(&database);
    let (_lease, store) = lead(&relay.url);
    commit(&store, "slow", "old").unwrap();
    checkpoint(&store, "quick", "value").unwrap();

    let (delayed, mut slow) = (relay.delay("slow"), store.get(b"slow").boxed());
    let resume = wait(async {
        tokio::select! {
            resume = delayed => resume.unwrap(),
            _ = &mut slow => panic!("the read was not delayed"),
        }
    });
    assert_eq!(wait(store.get(b"quick")).unwrap().unwrap(), "value");
    checkpoint(&store, "slow", "new").unwrap();
    assert!((&mut slow).now_or_never().is_none());
    assert_eq!(session_count(&database), 2);
    drop(resume);
    assert_eq!(wait(slow).unwrap().unwrap(), "new");
}

#[test]
fn reads_make_connections_as_they_need_them_up_to_a_bound() {
    let database = Database::new();
    let (_lease, store) = lead(&database.url());
    for key in 0..9 {
        assert_eq!(wait(store.get(&[key])).unwrap(), None);
    }
    assert_eq!(session_count(&database), 1);
    let keys = Vec::from_iter((0..100).map(|key| [key]));
    assert!(wait(join_all(keys.iter().map(|key| store.get(key)))).iter().all(Result::is_ok));
    assert!(session_count(&database) <= READERS_MAX);
}

#[test]
fn reads_share_one_connection_if_the_database_refuses_more() {
    let database = Database::new();
    database.sql("CREATE ROLE limited LOGIN; GRANT ALL ON SCHEMA public TO limited");
    let (_lease, store) = lead(&database.url().replace("fanfs@", "limited@"));
    assert_eq!(wait(store.get(b"first")).unwrap(), None);
    until("the lease has its connection", || {
        database.sql("SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'UPDATE fanfs_lease%'") == "1"
    });
    database.sql("ALTER ROLE limited CONNECTION LIMIT 1");
    let keys = Vec::from_iter((0..100).map(|key| [key]));
    assert!(wait(join_all(keys.iter().map(|key| store.get(key)))).iter().all(Result::is_ok));
}
