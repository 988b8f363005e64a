//! Misses, fetches and retries.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::engine::Key;
use crate::uncommitted::Uncommitted;
use crate::{Caching, MemoryDisk, ReadError, Sequence, Store, Version};

const DELAY: Duration = Duration::from_millis(2);

fn uncached() -> (MemoryDisk, Store) {
    let disk = MemoryDisk::default();
    disk.set_cache_bytes(0);
    let store = disk.open();
    (disk, store)
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_a_commit_has_overtaken_is_not_believed() {
    let (disk, store) = uncached();
    disk.set_read_delay(DELAY);
    store.put_now(b"a", "old".into());
    let (mut transaction, began) = (store.begin(), Instant::now());
    assert!(matches!(transaction.get(b"a"), Err(ReadError::Miss)));
    assert!(matches!(transaction.scan(b"", b"", 9), Err(ReadError::Miss)));
    let overtake = async {
        sleep(DELAY / 2).await;
        store.put_now(b"a", "new".into());
    };
    tokio::join!(transaction.fetch(), overtake);
    assert_eq!(began.elapsed(), DELAY, "both misses share one fetch");
    assert_eq!(transaction.get(b"a").unwrap().unwrap(), "new");
    assert_eq!(transaction.scan(b"", b"", 9).unwrap(), [(Key::from("a"), "new".into())]);

    drop(transaction);
    assert!(matches!(store.begin().get(b"a"), Err(ReadError::Miss)), "the change is no longer kept");
}

#[tokio::test]
async fn a_failed_read_fails_only_its_own_key_and_transaction() {
    let disk = MemoryDisk::default();
    let store = disk.open();
    disk.set_unreadable(Some(b'a'));
    let mut transaction = store.begin();
    assert!(transaction.get(b"a").is_err() && transaction.get(b"b").is_err());
    transaction.fetch().await;
    assert!(matches!(transaction.get(b"a"), Err(ReadError::Failed(_))));
    assert_eq!(transaction.get(b"b").unwrap(), None);
    disk.set_unreadable(None);
    assert_eq!(store.get(b"a").await.unwrap(), None);
}

#[test]
fn a_key_is_unused_only_for_the_attempt_that_said_so() {
    let (_, store) = uncached();
    let mut transaction = store.begin();
    transaction.note_unused(b"a");
    assert_eq!(transaction.get(b"a").unwrap(), None);
    transaction.put(b"a", "value".into(), Caching::Keep);
    transaction.commit();
    assert_eq!(transaction.read_now(&store, |transaction| transaction.get(b"a")).unwrap(), "value");
}

#[test]
fn a_change_that_is_published_late_hides_no_later_one() {
    let version = |number| Version { value: None, sequence: Sequence(number) };
    let latest = |uncommitted: &mut Uncommitted, horizon| {
        uncommitted.since(Sequence(horizon)).get(&b"shared"[..]).map(|version| version.sequence.0)
    };
    let mut uncommitted = Uncommitted::default();
    uncommitted.push("shared".into(), version(3));
    uncommitted.push("other".into(), version(4));
    assert_eq!(latest(&mut uncommitted, 0), Some(3));
    uncommitted.push("shared".into(), version(2));
    assert_eq!(latest(&mut uncommitted, 0), Some(3));
    assert_eq!(latest(&mut uncommitted, 3), None);
    // A new pin can set the horizon back.
    uncommitted.push("shared".into(), version(1));
    assert_eq!(latest(&mut uncommitted, 0), None);
}

#[test]
fn a_store_and_its_futures_can_move_between_threads() {
    fn assert_send(_: impl Send) {}
    let store = Store::in_memory();
    assert_send((store.hold(), store.clear(), store.import(&[]), store.export_page(0, true)));
    assert_send(store.begin().fetch());
    assert_send(store);
}
