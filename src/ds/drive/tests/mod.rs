//! A drive on a disk in memory.

mod bundles;
mod changes;
mod damage;
mod hangs;
mod local;
mod model;
mod rules;
mod streams;

use std::sync::Arc;

use fanfs_control::{Action, Digest, Intent, ObjectRef, ObjectState};
use fanfs_layout::{ClusterId, FileId};
use prometheus::Registry;

use super::identity::object_name;
use super::*;
use crate::disk::memory::MemoryDisk;
use crate::metrics::Metrics;

/// A ring of eight blocks, which takes writes of up to one block.
const JOURNAL_BYTES: u64 = 64 << 10;
const JOURNALLED_BYTES_MAX: usize = 4096;
const DESCRIPTORS_MAX: usize = 4;
const CLOSED_ENTRIES_MAX: usize = 4;
/// Thresholds so low that writes which fit the journal both take it and bypass it.
const JOURNALLING: Journalling = Journalling { bulky_bytes_min: 2 << 10, busy_objects_min: 2 };

const BUNDLING: Bundling = Bundling { object_bytes_max: INLINE_COVERED_BYTES, bundle_bytes: 24 << 10 };

const FILE: FileId = FileId(1);

type TestDrive = Drive<MemoryDisk>;

async fn formatted(seed: u64) -> MemoryDisk {
    let disk = MemoryDisk::new(seed);
    format(&disk, ClusterId([1; 16]), JOURNAL_BYTES).await.unwrap();
    disk
}

/// Serves with a file for every object.
async fn serve<D: Disk, T>(disk: &D, work: impl AsyncFnOnce(&Drive<D>) -> T) -> T {
    serve_with(disk, Bundling { object_bytes_max: 0, ..BUNDLING }, work).await
}

async fn serve_bundling<D: Disk, T>(disk: &D, work: impl AsyncFnOnce(&Drive<D>) -> T) -> T {
    serve_with(disk, BUNDLING, work).await
}

/// Recovers the drive and runs it during `work`. Then the server is as good as killed.
async fn serve_with<D: Disk, T>(disk: &D, bundling: Bundling, work: impl AsyncFnOnce(&Drive<D>) -> T) -> T {
    let setting = Setting {
        path: "test".into(),
        descriptors_max: DESCRIPTORS_MAX,
        open_entries_max: usize::MAX,
        closed_entries_max: CLOSED_ENTRIES_MAX,
        journalling: JOURNALLING,
        bundling,
        changed: Arc::default(),
        clock: Arc::default(),
        metrics: Metrics::new(&Registry::new()).unwrap().for_drive("test"),
    };
    let drive = Loaded::read(disk.clone()).await.unwrap().unwrap().recover(setting).await;
    run_during(&drive, work(&drive)).await
}

async fn run_during<T>(drive: &Drive<impl Disk>, work: impl Future<Output = T>) -> T {
    let upkeep = async {
        drive.run().await;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        outcome = work => outcome,
        outcome = upkeep => outcome,
    }
}

fn digest_in(state: ObjectState) -> Option<Digest> {
    if let ObjectState::Present(contents) = state { contents.digest } else { None }
}

fn ticket(object: u64, epoch: u64) -> Ticket {
    Ticket {
        file: FILE,
        object: ObjectId(object),
        epoch: Epoch(epoch),
        stored_length: 0,
        is_reserved: false,
        deadline: None,
    }
}

impl<D: Disk> Drive<D> {
    async fn put(
        &self,
        ticket: Ticket,
        offset: u64,
        data: &[u8],
        asked: Persistence,
    ) -> Result<Persistence, DriveError> {
        self.write(ticket, offset, data.to_vec().into(), asked).await
    }

    async fn state(&self, ticket: Ticket) -> ObjectState {
        self.probe(&[ObjectRef { object: ticket.object, stored_length: ticket.stored_length }]).await.unwrap()
            [0]
    }

    async fn read_all(&self, ticket: Ticket) -> Result<Vec<u8>, DriveError> {
        self.read(ticket, &self.find(ticket).await?, 0, usize::MAX).await
    }

    async fn scrub(&self, ticket: Ticket) -> ObjectState {
        self.verify(ticket.target(), 0..u64::MAX).await.unwrap()
    }

    async fn order(&self, ticket: Ticket, action: Action) -> ObjectState {
        let target = ObjectRef { object: ticket.object, stored_length: ticket.stored_length };
        self.apply(&[Intent { epoch: ticket.epoch, target, action }]).await.unwrap()[0]
    }
}
