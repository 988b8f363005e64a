//! A disk in memory that loses what was never synced, for tests of a drive.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::Sought;
use parking_lot::{Mutex, MutexGuard};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rustix::io::Errno;
use tokio::sync::Notify;

use super::{Disk, DiskSpace, Durability, FileStatus, IfMissing, zero_data};

const SECTOR_BYTES: usize = 512;
const STALL_POLL: Duration = Duration::from_millis(100);

/// Which operations wait. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stall {
    Nothing,
    /// Syncs wait, as on a disk with much to write.
    Syncs,
    /// Synced writes wait too, as on a dead disk whose pages are all cached.
    SyncedWrites,
    Everything,
}

#[derive(Clone, PartialEq)]
enum Change {
    Write(usize, Bytes),
    Resize(usize),
}

impl Change {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Resize(length) => {
                bytes.truncate(*length);
                lengthen(bytes, *length);
            }
            Self::Write(offset, data) => {
                lengthen(bytes, offset + data.len());
                bytes[*offset..][..data.len()].copy_from_slice(data);
            }
        }
    }
}

/// Appends zeros up to `length`. Without optimisation, `resize` is slow for a long hole.
pub fn lengthen(bytes: &mut Vec<u8>, length: usize) {
    bytes.extend_from_slice(&vec![0; length.saturating_sub(bytes.len())]);
}

#[derive(Default)]
struct Inode {
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
    /// A byte whose reads fail, until it is written or truncated away.
    unreadable: Option<usize>,
}

impl Inode {
    fn change(&mut self, change: Change) {
        change.apply(&mut self.cached);
        self.unreadable = self.unreadable.filter(|at| match &change {
            Change::Write(offset, data) => !(*offset..offset + data.len()).contains(at),
            Change::Resize(length) => at < length,
        });
        self.unsynced.push(change);
    }

    fn read(&self, bytes: &[u8], offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let rest = bytes.get(offset as usize..).unwrap_or_default();
        let data = &rest[..length.min(rest.len())];
        let is_hit = |at| (offset as usize..offset as usize + data.len()).contains(&at);
        if self.unreadable.is_some_and(is_hit) { Err(Errno::IO.into()) } else { Ok(data.to_vec()) }
    }

    fn sync(&mut self) {
        for change in self.unsynced.drain(..) {
            change.apply(&mut self.durable);
        }
    }
}

pub struct State {
    inodes: Vec<Inode>,
    names: BTreeMap<String, usize>,
    durable_names: BTreeMap<String, usize>,
    random: StdRng,
    /// The operations left before every one hangs until the next restart.
    steps_left: u64,
    /// Counts the calls of [`MemoryDisk::detach_all`].
    generation: u64,
    pub available_bytes: u64,
    /// Whether writes that would lengthen a file fail, whatever `available_bytes` says.
    pub refuses_growth: bool,
    /// Whether the next sync of a file drops its unsynced changes and says so, once.
    pub fails_a_sync: bool,
    pub stall: Stall,
    pub medium_writes: usize,
}

#[derive(Clone)]
pub struct MemoryDisk {
    state: Arc<Mutex<State>>,
    halt: Arc<Notify>,
    /// The generation in which this handle works, or `None` for all.
    attached_in: Option<u64>,
}

impl MemoryDisk {
    pub fn new(seed: u64) -> Self {
        let state = State {
            inodes: Vec::new(),
            names: BTreeMap::new(),
            durable_names: BTreeMap::new(),
            random: StdRng::seed_from_u64(seed),
            steps_left: u64::MAX,
            generation: 0,
            available_bytes: 1 << 30,
            refuses_growth: false,
            fails_a_sync: false,
            stall: Stall::Nothing,
            medium_writes: 0,
        };
        Self { state: Arc::new(Mutex::new(state)), halt: Arc::default(), attached_in: None }
    }

    /// A handle to this disk for one run of a server. It works until the next [`Self::detach_all`].
    pub fn attach(&self) -> Self {
        Self { attached_in: Some(self.state().generation), ..self.clone() }
    }

    /// Has the operations of every handle that was attached so far hang from now on.
    pub fn detach_all(&self) {
        self.state().generation += 1;
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Runs `work` until it ends, or until the disk has taken `steps` steps.
    pub async fn run_for<T>(&self, steps: u64, work: impl Future<Output = T>) -> Option<T> {
        self.state().steps_left = steps;
        let outcome = tokio::select! {
            biased;
            () = self.halt.notified() => None,
            outcome = work => Some(outcome),
        };
        self.state().steps_left = u64::MAX;
        outcome
    }

    /// Simulates a power cut. Each sector, length and name that was not synced either reached the disk or did not.
    pub fn cut_power(&self) {
        let State { inodes, names, durable_names, random, .. } = &mut *self.state();
        let luck = [0.0, 0.5, 0.9][random.random_range(0..3)];
        for inode in inodes {
            for change in inode.unsynced.drain(..) {
                let parts = match change {
                    Change::Resize(_) => vec![change],
                    Change::Write(offset, data) => (0..data.len())
                        .step_by(SECTOR_BYTES)
                        .map(|at| {
                            Change::Write(offset + at, data.slice(at..data.len().min(at + SECTOR_BYTES)))
                        })
                        .collect(),
                };
                parts
                    .iter()
                    .filter(|_| random.random_bool(luck))
                    .for_each(|part| part.apply(&mut inode.durable));
            }
            inode.cached.clone_from(&inode.durable);
        }
        durable_names.retain(|name, _| names.contains_key(name) || !random.random_bool(luck));
        durable_names.extend(names.clone().into_iter().filter(|_| random.random_bool(luck)));
        names.clone_from(durable_names);
    }

    pub fn contents(&self, name: &str) -> Option<Vec<u8>> {
        let state = self.state();
        state.names.get(name).map(|&inode| state.inodes[inode].cached.clone())
    }

    pub fn length(&self, name: &str) -> Option<usize> {
        let state = self.state();
        state.names.get(name).map(|&inode| state.inodes[inode].cached.len())
    }

    /// The names of the objects' own files.
    pub fn objects(&self) -> Vec<String> {
        self.names_in("objects/")
    }

    pub fn are_bundles_empty(&self) -> bool {
        let is_hole = |bytes: Vec<u8>| bytes == vec![0; bytes.len()];
        self.names_in("bundles/").iter().filter_map(|name| self.contents(name)).all(is_hole)
    }

    pub fn names_in(&self, directory: &str) -> Vec<String> {
        self.state().names.keys().filter(|name| name.starts_with(directory)).cloned().collect()
    }

    /// Makes a file behind the drive's back.
    pub fn plant(&self, name: &str, bytes: &[u8]) {
        let state = &mut *self.state();
        state.names.insert(name.to_owned(), state.inodes.len());
        state.durable_names.insert(name.to_owned(), state.inodes.len());
        state.inodes.push(Inode { cached: bytes.to_vec(), durable: bytes.to_vec(), ..Inode::default() });
    }

    /// Removes a file behind the drive's back.
    pub fn unlink(&self, name: &str) {
        let state = &mut *self.state();
        state.names.remove(name);
        state.durable_names.remove(name);
    }

    /// Changes a file behind the drive's back.
    pub fn tamper(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let state = &mut *self.state();
        let inode = &mut state.inodes[state.names[name]];
        inode.sync();
        change(&mut inode.cached);
        inode.durable.clone_from(&inode.cached);
    }

    /// Flips a bit on the medium. The cache keeps the right one until the next power cut.
    pub fn rot(&self, name: &str, at: usize) {
        let state = &mut *self.state();
        let inode = &mut state.inodes[state.names[name]];
        inode.sync();
        inode.durable[at] ^= 1;
    }

    pub fn make_unreadable(&self, name: &str, at: usize) {
        let state = &mut *self.state();
        state.inodes[state.names[name]].unreadable = Some(at);
    }

    async fn wait_out(&self, stall: Stall) {
        while self.state().stall >= stall {
            tokio::time::sleep(STALL_POLL).await;
        }
    }

    /// Lets other work overtake this operation.
    async fn step(&self) {
        let turns = self.state().random.random_range(0..4);
        for _ in 0..turns {
            tokio::task::yield_now().await;
        }
        self.wait_out(Stall::Everything).await;
        if self.attached_in.is_some_and(|generation| generation != self.state().generation) {
            return std::future::pending().await;
        }
        let steps_left = self.state().steps_left.checked_sub(1);
        match steps_left {
            Some(steps_left) => self.state().steps_left = steps_left,
            None => {
                self.halt.notify_waiters();
                std::future::pending().await
            }
        }
    }

    async fn operate<T>(&self, operation: impl FnOnce(&mut State) -> io::Result<T>) -> io::Result<T> {
        self.step().await;
        let outcome = operation(&mut self.state());
        self.step().await;
        outcome
    }
}

impl Disk for MemoryDisk {
    type File = usize;

    async fn open(&self, name: &str, if_missing: IfMissing) -> io::Result<usize> {
        self.operate(|state| {
            if if_missing == IfMissing::Create && !state.names.contains_key(name) {
                state.names.insert(name.to_owned(), state.inodes.len());
                state.inodes.push(Inode::default());
            }
            state.names.get(name).copied().ok_or(Errno::NOENT.into())
        })
        .await
    }

    async fn read(&self, &file: &usize, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        self.operate(|state| state.inodes[file].read(&state.inodes[file].cached, offset, length)).await
    }

    async fn read_medium(&self, name: &str, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        self.operate(|state| {
            let inode = &state.inodes[*state.names.get(name).ok_or(Errno::NOENT)?];
            // Dirty pages are written first, but only as far as the disk's own cache.
            let mut medium = inode.durable.clone();
            for change in inode.unsynced.iter() {
                change.apply(&mut medium);
            }
            inode.read(&medium, offset, length)
        })
        .await
    }

    async fn write(
        &self,
        &file: &usize,
        offset: u64,
        chunks: Vec<Bytes>,
        durability: Durability,
    ) -> io::Result<()> {
        if durability == Durability::Synced {
            self.wait_out(Stall::SyncedWrites).await;
        }
        let data = Bytes::from(chunks.concat());
        let (end, change) = (offset as usize + data.len(), Change::Write(offset as usize, data));
        self.operate(|state| {
            if state.refuses_growth && end > state.inodes[file].cached.len() {
                return Err(Errno::NOSPC.into());
            }
            state.inodes[file].change(change.clone());
            Ok(())
        })
        .await?;
        if durability == Durability::Synced {
            let inode = &mut self.state().inodes[file];
            inode.unsynced.retain(|other| *other != change);
            change.apply(&mut inode.durable);
        }
        Ok(())
    }

    async fn write_medium(&self, name: &str, offset: u64, chunks: Vec<Bytes>) -> io::Result<bool> {
        self.state().medium_writes += 1;
        let file = self.open(name, IfMissing::Fail).await?;
        self.write(&file, offset, chunks, Durability::Cached).await.map(|()| true)
    }

    async fn truncate(&self, &file: &usize, length: u64) -> io::Result<()> {
        self.operate(|state| {
            state.inodes[file].change(Change::Resize(length as usize));
            Ok(())
        })
        .await
    }

    async fn allocate(&self, file: &usize, range: Range<u64>) -> io::Result<()> {
        self.truncate(file, range.end.max(self.status(file)?.length)).await
    }

    async fn punch(&self, file: &usize, range: Range<u64>) -> io::Result<()> {
        zero_data(self, file, range).await
    }

    /// Finds data or a hole. Every zero counts as a hole.
    async fn seek(&self, &file: &usize, offset: u64, sought: Sought) -> io::Result<Option<u64>> {
        self.operate(|state| {
            let rest = state.inodes[file].cached.get(offset as usize..).unwrap_or_default();
            let found = rest.iter().position(|&byte| (byte == 0) == (sought == Sought::Hole));
            let end = (sought == Sought::Hole && !rest.is_empty()).then_some(rest.len());
            Ok(found.or(end).map(|distance| offset + distance as u64))
        })
        .await
    }

    async fn sync(&self, &file: &usize) -> io::Result<()> {
        self.wait_out(Stall::Syncs).await;
        self.operate(|state| {
            if std::mem::take(&mut state.fails_a_sync) {
                state.inodes[file].unsynced.clear();
                return Err(Errno::IO.into());
            }
            state.inodes[file].sync();
            state.durable_names.extend(state.names.clone().into_iter().filter(|(_, inode)| *inode == file));
            Ok(())
        })
        .await
    }

    fn status(&self, &file: &usize) -> io::Result<FileStatus> {
        let state = self.state();
        let length = state.inodes[file].cached.len() as u64;
        Ok(FileStatus {
            length,
            allocated_bytes: length,
            is_linked: state.names.values().any(|&inode| inode == file),
        })
    }

    async fn exists(&self, name: &str) -> io::Result<bool> {
        self.operate(|state| Ok(state.names.contains_key(name))).await
    }

    async fn names(&self, directory: &str) -> io::Result<Vec<String>> {
        let inside = |name: &String| Some(name.strip_prefix(directory)?.strip_prefix('/')?.to_owned());
        self.operate(|state| Ok(state.names.keys().filter_map(inside).collect())).await
    }

    async fn allocated_bytes(&self, names: Vec<String>) -> io::Result<Vec<Option<u64>>> {
        self.operate(|state| {
            let bytes = |name| Some(state.inodes[*state.names.get(name)?].cached.len() as u64);
            Ok(names.iter().map(bytes).collect())
        })
        .await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        self.operate(|state| Ok(state.names.remove(name))).await.map(drop)
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.operate(|state| {
            let inode = state.names.remove(from).ok_or(Errno::NOENT)?;
            state.names.insert(to.to_owned(), inode);
            state.durable_names.remove(from);
            state.durable_names.insert(to.to_owned(), inode);
            Ok(())
        })
        .await
    }

    async fn make_directories(&self, _: Vec<String>) -> io::Result<()> {
        self.operate(|_| Ok(())).await
    }

    async fn sync_all(&self) -> io::Result<()> {
        self.wait_out(Stall::Syncs).await;
        self.operate(|state| {
            state.inodes.iter_mut().for_each(Inode::sync);
            state.durable_names.clone_from(&state.names);
            Ok(())
        })
        .await?;
        // It is slow, and much is written meanwhile that it does not cover.
        for _ in 0..8 {
            self.step().await;
        }
        Ok(())
    }

    fn space(&self) -> io::Result<DiskSpace> {
        Ok(DiskSpace {
            total_bytes: 1 << 30,
            available_bytes: self.state().available_bytes,
            available_files: None,
        })
    }
}
