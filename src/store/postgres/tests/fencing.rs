//! Rivals for the lease, and commits whose fate the network hides.

use futures_util::FutureExt;

use super::relay::Relay;
use super::*;
use crate::Sequence;

#[test]
fn a_commit_whose_answer_is_lost_is_settled_and_never_undoes_a_later_one() {
    let database = Database::new();
    let relay = Relay::to(&database);
    let (_lease, store) = lead(&relay.url);

    let caught = relay.catch("arrived");
    stage(&store, "a", "arrived");
    wait(wait(caught).unwrap().deliver());
    assert_eq!(database.contents(), "a=arrived");
    assert!(store.commits().flush().now_or_never().is_none(), "it cannot know yet");
    relay.set_stalled(false);
    wait(store.commits().flush()).unwrap();

    let caught = relay.catch("delayed");
    stage(&store, "b", "delayed");
    let stray = wait(caught).unwrap();
    relay.set_stalled(false);
    wait(store.commits().flush()).unwrap();
    assert_eq!(database.contents(), "a=arrived b=delayed");
    commit(&store, "b", "later").unwrap();
    wait(stray.deliver());
    assert_eq!(database.contents(), "a=arrived b=later");
    commit(&store, "c", "next").unwrap();
}

#[test]
fn a_stray_attempt_undoes_nothing_whichever_commits_are_checkpoints() {
    let database = Database::new();
    let relay = Relay::to(&database);
    let (_lease, store) = lead(&relay.url);
    for stage_stray in [stage, stage_checkpoint] {
        for commit_later in [commit, checkpoint] {
            let caught = relay.catch("delayed");
            stage_stray(&store, "a", "delayed");
            let stray = wait(caught).unwrap();
            relay.set_stalled(false);
            wait(store.commits().flush()).unwrap();
            commit_later(&store, "a", "later").unwrap();
            wait(stray.deliver());
            assert_eq!(database.contents(), "a=later");
            assert_eq!(store.scan_now(b"a", b"a", 1)[0].1, "later");
        }
    }
}

#[test]
fn a_holder_that_was_cut_off_has_stopped_answering_before_its_successor_begins() {
    let database = Database::new();
    let relay = Relay::to(&database);
    let (lease, store) = lead(&relay.url);
    commit(&store, "a", "old").unwrap();

    let caught = relay.catch("stale");
    stage(&store, "a", "stale");
    let stray = wait(caught).unwrap();
    let (_successor, new_store) = lead(&database.url());
    assert!(!lease.leader_lease().is_held());
    assert!(store.commits().durable(Sequence::default()).now_or_never().is_none(), "not even from memory");

    wait(stray.deliver());
    relay.set_stalled(false);
    assert!(matches!(wait(store.commits().flush()), Err(StoreError::Fenced)));
    assert!(matches!(wait(lease.leader_lease().ended()), StoreError::Fenced));
    commit(&new_store, "b", "new").unwrap();
    assert_eq!(database.contents(), "a=old b=new");
}
