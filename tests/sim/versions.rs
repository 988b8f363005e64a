//! A job that takes snapshots of a directory while it writes there, and checks them.
//!
//! It numbers its writes and makes each stable before the next, taking its files in turn. So a snapshot is of one
//! moment exactly if its files hold consecutive numbers.

use std::cell::Cell;
use std::sync::Arc;

use fanfs_control::Query;
use fanfs_control::snapshot::{SnapshotList, SnapshotQuery, SnapshotReport};
use fanfs_mds::harness::{SECOND, bytes, deleting, taking};
use fanfs_xdr::nfs4::Stability;
use tokio::time::sleep;
use tracing::{debug, info};

use super::admin::ask;
use super::client::Machine;
use super::sleep_up_to;

const DIRECTORY: &str = "/versions";
const FILES: u64 = 6;

pub struct Versions {
    machine: Arc<Machine>,
    /// The last number that is stable.
    written: Cell<u64>,
}

/// A snapshot, and the last number in it.
pub struct Version(String, u64);

async fn exists(directory: &str, name: &str) -> bool {
    loop {
        match ask::<SnapshotList>(Query::Snapshot(SnapshotQuery::List(Some(bytes(directory))))).await {
            Ok(list) => return list.snapshots.iter().any(|snapshot| snapshot.name == name),
            Err(_) => sleep(SECOND).await,
        }
    }
}

/// Takes a snapshot, and says whether it exists. Under faults the command may fail, and then there is a whole snapshot
/// or none.
pub async fn take_snapshot(directory: &str, name: &str) -> bool {
    let outcome = ask::<SnapshotReport>(Query::Snapshot(taking(directory, name))).await;
    info!("the snapshot {name} of {directory} ends with {:?}", outcome.as_ref().map(drop));
    let exists = exists(directory, name).await;
    assert!(exists || outcome.is_err(), "{name} was acknowledged, and is gone");
    exists
}

pub async fn delete_snapshot(directory: &str, name: &str) {
    while exists(directory, name).await {
        let _ = ask::<SnapshotReport>(Query::Snapshot(deleting(directory, name))).await;
    }
}

impl Versions {
    pub async fn new(machine: Arc<Machine>) -> Self {
        machine.make_directory(DIRECTORY).await;
        let versions = Self { machine, written: Cell::new(0) };
        versions.write_until(|| versions.written.get() == FILES).await;
        versions
    }

    async fn write_until(&self, is_over: impl Fn() -> bool) {
        let mut files = Vec::new();
        for number in 0..FILES {
            files.push(self.machine.open(&format!("{DIRECTORY}/{number}")).await);
        }
        while !is_over() {
            let number = self.written.get() + 1;
            debug!("{DIRECTORY} gets {number}");
            let file = &files[(number % FILES) as usize];
            file.write(0, &number.to_be_bytes(), Stability::Unstable).await;
            file.sync_data().await;
            self.written.set(number);
            sleep_up_to(SECOND / 100).await;
        }
        for file in files {
            file.close().await;
        }
    }

    async fn last_number_in(&self, name: &str) -> u64 {
        let mut numbers = Vec::new();
        for number in 0..FILES {
            let file = self.machine.open_to_read(&format!("{DIRECTORY}/.snapshot/{name}/{number}")).await;
            numbers.push(u64::from_be_bytes(file.read(0, 16).await.unwrap().try_into().unwrap()));
            file.close().await;
        }
        info!("{name} holds {numbers:?}");
        numbers.sort_unstable();
        assert!(
            numbers.windows(2).all(|pair| pair[0] + 1 == pair[1]),
            "{name} is of no one moment: {numbers:?}"
        );
        numbers[FILES as usize - 1]
    }

    pub async fn take(&self, name: &str) -> Option<Version> {
        let is_over = Cell::new(false);
        let command = async {
            sleep_up_to(SECOND / 4).await;
            let before = self.written.get();
            let exists = take_snapshot(DIRECTORY, name).await;
            is_over.set(true);
            (before, exists)
        };
        let ((before, exists), ()) = tokio::join!(biased; command, self.write_until(|| is_over.get()));
        if !exists {
            return None;
        }
        let last = self.last_number_in(name).await;
        assert!((before..=self.written.get()).contains(&last), "{name} has {last}, and {before} was stable");
        Some(Version(name.to_owned(), last))
    }

    /// Checks that each snapshot is still as it was, and then removes everything.
    pub async fn check_and_remove(&self, versions: Vec<Version>) {
        for number in 0..FILES {
            self.machine.remove(&format!("{DIRECTORY}/{number}")).await;
        }
        for Version(name, last) in versions {
            assert_eq!(self.last_number_in(&name).await, last, "{name} has changed");
            delete_snapshot(DIRECTORY, &name).await;
        }
        self.machine.remove(DIRECTORY).await;
    }
}
