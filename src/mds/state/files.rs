//! The table of every file's state, and how a transaction reads and changes it.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use crossbeam_utils::CachePadded;
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use fanfs_xdr::nfs4::Status;
use futures_util::stream::BoxStream;
use hashlink::LruCache;
use smallvec::SmallVec;
use tokio::time::Instant;
use tracing::warn;

use super::State;
use super::callbacks::Callback;
use super::client::{Client, Kind};
use super::clients::{Clients, shrink};
use super::file_state::{Consequence, Event, FileState};
use crate::error::FsError;
use crate::queue::Queue;
use crate::sharded::{SHARDS, Sharded};
use crate::txn::{Lock, Mode};

const CONTENDED_FILES_MAX: usize = 65_536;

static NO_STATE: LazyLock<FileState> = LazyLock::new(FileState::default);

struct Shard {
    states: HashMap<FileId, Arc<FileState>>,
    /// The files whose state the passing of time can change.
    to_sweep: BTreeSet<FileId>,
    /// When each file's delegation was last recalled.
    contended: LruCache<FileId, Instant>,
}

impl Default for Shard {
    fn default() -> Self {
        Self {
            states: HashMap::default(),
            to_sweep: BTreeSet::new(),
            contended: LruCache::new(CONTENDED_FILES_MAX / SHARDS),
        }
    }
}

#[derive(Default)]
pub struct FileStates {
    shards: Sharded<Shard>,
    /// A callback is queued at most once for each entry or waiter.
    callbacks: Queue<(FileId, Callback)>,
    pub(super) last_writer: CachePadded<AtomicU32>,
    pub(super) waiter_count: AtomicUsize,
}

/// A file's state as it was at one moment.
#[derive(Clone)]
pub struct FileRef(Option<Arc<FileState>>);

impl Deref for FileRef {
    type Target = FileState;

    fn deref(&self) -> &FileState {
        self.0.as_deref().unwrap_or(&NO_STATE)
    }
}

/// The states that one transaction has changed, which are those of a few files at most.
#[derive(Default)]
pub struct ChangedFiles {
    states: SmallVec<[(FileId, Arc<FileState>); 2]>,
    /// The state that was last read under its file's lock.
    last_read: Option<(FileId, FileRef)>,
}

impl ChangedFiles {
    pub fn is_empty(&self) -> bool {
        self.states.is_empty()
    }

    fn position(&self, file: FileId) -> Option<usize> {
        self.states.iter().position(|&(changed, _)| changed == file)
    }

    /// Takes what has to be done to the files' data.
    pub fn take_consequences(&mut self) -> SmallVec<[(FileId, Consequence); 4]> {
        let mut all = SmallVec::new();
        for (file, state) in self.states.iter_mut().filter(|(_, state)| !state.consequences.is_empty()) {
            all.extend(Arc::make_mut(state).consequences.drain(..).map(|it| (*file, it)));
        }
        all
    }
}

impl FileStates {
    /// Gives a file's state without its lock, so that it may have changed by the time that it is used.
    pub fn peek(&self, file: FileId) -> FileRef {
        FileRef(self.shards.of(&file).states.get(&file).cloned())
    }

    /// Gives the files whose state is `wanted`, without their locks. That looks at every file with any state.
    pub fn select(&self, wanted: impl Fn(&FileState) -> bool) -> Vec<FileId> {
        let mut files = Vec::new();
        for shard in self.shards.each() {
            let states: Vec<_> = shard.states.iter().map(|(&file, state)| (file, state.clone())).collect();
            drop(shard);
            files.extend(states.into_iter().filter(|(_, state)| wanted(state)).map(|(file, _)| file));
        }
        files.sort_unstable();
        files
    }

    /// Gives the files with a doubt, a recalled delegation or someone who waits for a lock.
    pub fn to_sweep(&self) -> Vec<FileId> {
        self.shards.each().flat_map(|shard| Vec::from_iter(shard.to_sweep.iter().copied())).collect()
    }

    pub fn shrink(&self) {
        for mut shard in self.shards.each() {
            shrink(&mut shard.states);
        }
    }

    /// Gives the callbacks to make, as they come.
    pub fn callbacks(&self) -> BoxStream<'_, (FileId, Callback)> {
        self.callbacks.stream()
    }

    pub(super) fn contended_at(&self, file: FileId) -> Option<Instant> {
        self.shards.of(&file).contended.peek(&file).copied()
    }

    fn publish(&self, clients: &Clients, file: FileId, mut state: Arc<FileState>, now: Instant) {
        let events = std::mem::take(&mut Arc::make_mut(&mut state).events);
        let waiters = |state: &FileState| state.waiters.as_ref().map_or(0, |waiters| waiters.len());
        let (is_used, has_waiters) =
            (!state.entries.is_empty(), if state.entries.is_empty() { 0 } else { waiters(&state) });
        let mut shard = self.shards.of(&file);
        if is_used && state.needs_sweeping() {
            shard.to_sweep.insert(file);
        } else {
            shard.to_sweep.remove(&file);
        }
        let old = if is_used { shard.states.insert(file, state) } else { shard.states.remove(&file) };
        drop(shard);
        let had_waiters = old.as_deref().map_or(0, waiters);
        if has_waiters != had_waiters {
            self.waiter_count.fetch_add(has_waiters.wrapping_sub(had_waiters), Ordering::Relaxed);
        }
        for event in events {
            match event {
                Event::Added(client, serial, kind) => {
                    let mut status = client.status();
                    status.entries.insert(serial, file);
                    clients.recount(&mut status, kind, 0, 1);
                }
                Event::Removed { client, serial, kind, was_revoked } => {
                    let mut status = client.status();
                    status.entries.remove(&serial);
                    status.revoked -= usize::from(was_revoked);
                    clients.recount(&mut status, kind, 1, 0);
                }
                Event::RangesChanged { client, before, after } => {
                    clients.recount(&mut client.status(), Kind::LockRange, before, after)
                }
                Event::Revoked(client) => {
                    warn!(client = %client.address, inode = file.0, "revoked a delegation that was not returned in time");
                    let mut status = client.status();
                    status.revoked += 1;
                    status.told_of_loss_at = None;
                }
                Event::Contended => {
                    self.shards.of(&file).contended.insert(file, now);
                }
                Event::Callback(callback) => self.callbacks.push((file, callback)),
            }
        }
    }
}

impl<'t> State<'t, '_> {
    /// Gives a file's state as it is now. Later changes by this transaction do not show in it.
    pub fn file(&mut self, file: FileId) -> Result<FileRef, FsError> {
        if let Some(position) = self.changed.position(file) {
            return Ok(FileRef(Some(self.changed.states[position].1.clone())));
        }
        if let Some((_, state)) = self.changed.last_read.as_ref().filter(|(read, _)| *read == file) {
            return Ok(state.clone());
        }
        self.txn.lock(Lock::File(file), Mode::Shared)?;
        let state = self.files.peek(file);
        self.changed.last_read = Some((file, state.clone()));
        Ok(state)
    }

    /// Gives the position of the file among the changed states, to which it is added if need be.
    fn track(&mut self, file: FileId) -> Result<usize, FsError> {
        if let Some(position) = self.changed.position(file) {
            return Ok(position);
        }
        self.txn.lock(Lock::File(file), Mode::Exclusive)?;
        let read = self.changed.last_read.take_if(|(read, _)| *read == file);
        let FileRef(state) = read.map_or_else(|| self.files.peek(file), |(_, state)| state);
        self.changed.states.push((file, state.unwrap_or_default()));
        Ok(self.changed.states.len() - 1)
    }

    pub fn file_mut(&mut self, file: FileId) -> Result<&mut FileState, FsError> {
        let position = self.track(file)?;
        Ok(Arc::make_mut(&mut self.changed.states[position].1))
    }

    /// As [`Self::file_mut`], for a caller that needs nothing else.
    pub fn into_file_mut(mut self, file: FileId) -> Result<&'t mut FileState, FsError> {
        let position = self.track(file)?;
        Ok(Arc::make_mut(&mut self.changed.states[position].1))
    }

    /// Has the changed states take the place of the present ones when the transaction commits.
    pub fn publish_on_commit(self) {
        if !self.changed.is_empty() {
            let (changed, files, clients, now) =
                (std::mem::take(&mut self.changed.states), self.files, self.clients, self.txn.now());
            self.txn.on_commit(move || {
                for (file, state) in changed {
                    files.publish(clients, file, state, now);
                }
            });
        }
    }

    /// Says whether anyone may have the file open. In grace nobody knows yet.
    pub fn may_be_open(&mut self, file: FileId) -> Result<bool, FsError> {
        Ok(self.file(file)?.is_open() || self.grace.lasts())
    }

    pub fn may_be_written(&mut self, file: FileId) -> Result<bool, FsError> {
        Ok(self.file(file)?.has_writer() || self.grace.lasts())
    }

    /// Must come before a client gets a new stateid. Whoever ends the client waits for this transaction, and so finds that.
    pub(super) fn check_present(&mut self, client: &Client) -> Result<(), Status> {
        self.txn.lock_row(&client.row, Mode::Shared)?;
        if client.is_expelled() { Err(Status::BadSession) } else { Ok(()) }
    }

    /// Expels `holders`, who stand in someone's way, if all are silent. The operation then waits until they are gone.
    pub(super) fn expel_if_silent(&mut self, holders: Vec<Arc<Client>>) -> Result<(), FsError> {
        let (clients, now) = (self.clients, self.txn.now());
        if holders.is_empty() || !holders.iter().all(|holder| holder.is_silent(now)) {
            return Ok(());
        }
        self.txn.on_commit(move || {
            for holder in &holders {
                clients.expel_silent(holder, now);
            }
        });
        Err(self.txn.commit_then_retry())
    }

    /// Does to one file what the passing of time asks for.
    pub fn sweep(&mut self, file: FileId, has_absent_node: bool) -> Result<(), FsError> {
        let (clients, now) = (self.clients, self.txn.now());
        let state = self.file_mut(file)?;
        state.wake_lock_waiters(now);
        // No recall can end a call under a layout from before the restart. So while a node is out of a writer's reach,
        // such a call may yet be given up.
        state.doubts.review(
            |writer| has_absent_node || clients.get(writer).is_some_and(|it| it.cannot_reach_some(now)),
            now,
        );
        // A recall runs its course even if whoever caused it has given up.
        for &serial in &state.recalled_delegations.clone() {
            self.take_back(file, serial).or_else(FsError::unless_wait)?;
        }
        Ok(())
    }
}
