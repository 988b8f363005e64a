//! Advisory byte-range locks, which is also how Linux sends flock (RFC 8881 section 9).
//!
//! A blocked client polls only every 30 s, so waiters are told when their lock may be free.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use fanfs_layout::FileId;
use fanfs_xdr::Opaque;
use fanfs_xdr::nfs4::{
    CbNotifyLockArgs, ClientId, FileHandle, LockDenied, LockType, Locker, StateId, StateOwner, Status,
};
use tokio::time::Instant;

use super::State;
use super::callbacks::Callback;
use super::client::{Client, Kind};
use super::delegations::Use;
use super::file_state::{Event, FileState, Holding, Owner, Serial, StateEntry};
use super::ranges::{Ranges, Span};
use crate::error::FsError;

/// Beyond these a waiter is not told, and finds out by polling.
const WAITERS_PER_FILE_MAX: usize = 16_384;

const WAITERS_MAX: usize = 1 << 18;

/// How many ranges one waking may look at. The waiters beyond that poll.
const WAKING_RANGES_MAX: usize = 1 << 20;

/// How long a waiter is kept, which is two of Linux's polls.
const WAITER_LIFETIME: Duration = Duration::from_secs(65);

fn wire_owner(owner: &Owner) -> StateOwner {
    StateOwner { client: owner.client, owner: Opaque(owner.name.to_vec().into()) }
}

/// The ranges that one lock-owner holds.
#[derive(Clone)]
pub(super) struct ByteLock {
    pub owner: Owner,
    pub open: Serial,
    pub ranges: Ranges,
}

#[derive(Clone)]
pub(super) struct Waiter {
    client: Arc<Client>,
    owner: Owner,
    span: Span,
    handle: FileHandle,
    asked_at: Instant,
}

/// A lock that nothing stands in the way of.
pub struct FreeLock {
    owner: Owner,
    open: Serial,
    span: Span,
}

impl FileState {
    fn byte_locks(&self) -> impl Iterator<Item = (&Arc<Client>, &ByteLock)> {
        self.locks.values().filter_map(|serial| match self.entries.get(serial)? {
            StateEntry { client, holding: Holding::Lock(lock), .. } => Some((client, lock)),
            _ => None,
        })
    }

    fn clashes(&self, owner: &Owner, wanted: Span) -> impl Iterator<Item = (&Arc<Client>, &Owner, Span)> {
        let others = self.byte_locks().filter(move |(_, lock)| lock.owner != *owner);
        others.filter_map(move |(client, lock)| Some((client, &lock.owner, lock.ranges.clash(wanted)?)))
    }

    fn change_ranges(&mut self, serial: Serial, change: impl FnOnce(&mut Ranges)) {
        if let Some(StateEntry { client, holding: Holding::Lock(lock), .. }) = self.entries.get_mut(&serial) {
            let before = lock.ranges.len();
            change(&mut lock.ranges);
            self.events.push(Event::RangesChanged {
                client: client.clone(),
                before,
                after: lock.ranges.len(),
            });
        }
    }

    fn change_waiters(&mut self, change: impl FnOnce(&mut Self, &mut Vec<Waiter>)) {
        let mut waiters = self.waiters.take().map(Arc::unwrap_or_clone).unwrap_or_default();
        change(self, &mut waiters);
        self.waiters = (!waiters.is_empty()).then(|| waiters.into());
    }

    /// Tells the oldest waiters that could all have their locks. If one has gone away, the sweep tells the next.
    pub(super) fn wake_lock_waiters(&mut self, now: Instant) {
        if self.waiters.is_none() {
            return;
        }
        let held: usize = self.byte_locks().map(|(_, lock)| 1 + lock.ranges.len()).sum();
        let (mut promised, mut looked_at) = (Ranges::default(), 0);
        self.change_waiters(|state, waiters| {
            waiters.retain(|Waiter { client, owner, span, handle, asked_at }| {
                if now > *asked_at + WAITER_LIFETIME || client.is_silent(now) {
                    return false;
                }
                let is_too_late = looked_at > WAKING_RANGES_MAX;
                looked_at += held + promised.len();
                let is_blocked = is_too_late
                    || promised.clash(*span).is_some()
                    || state.clashes(owner, *span).any(|(holder, ..)| !holder.is_silent(now));
                if !is_blocked {
                    promised.lock(*span);
                    let notice = CbNotifyLockArgs { handle: handle.clone(), owner: wire_owner(owner) };
                    state.events.push(Event::Callback(Callback::NotifyLock(client.clone(), notice)));
                }
                is_blocked
            });
        });
    }
}

impl State<'_, '_> {
    fn obstacle(&mut self, file: FileId, owner: &Owner, span: Span) -> Result<Option<LockDenied>, FsError> {
        // A delegation's holder keeps its locks to itself.
        self.clear_delegations(
            Some(owner.client),
            file,
            if span.exclusive { Use::Change } else { Use::Read },
        )?;
        let mut silent = Vec::new();
        for (client, holder, held) in self.file(file)?.clashes(owner, span) {
            if !client.is_silent(self.txn.now()) {
                let kind = if held.exclusive { LockType::Write } else { LockType::Read };
                return Ok(Some(LockDenied {
                    offset: held.first,
                    length: held.length(),
                    kind,
                    owner: wire_owner(holder),
                }));
            }
            silent.push(client.clone());
        }
        self.expel_if_silent(silent).map(|()| None)
    }

    pub fn test_lock(
        &mut self,
        client: ClientId,
        file: FileId,
        owner: &[u8],
        span: Span,
    ) -> Result<Option<LockDenied>, FsError> {
        self.grace.check_over()?;
        self.obstacle(file, &Owner::new(client, owner), span)
    }

    /// Finds out whether a lock can be had. `waits_on` is the handle by which a client that will wait knows the file.
    pub fn check_lock(
        &mut self,
        client: &Arc<Client>,
        file: FileId,
        locker: &Locker,
        span: Span,
        waits_on: Option<&FileHandle>,
    ) -> Result<Result<FreeLock, LockDenied>, Status> {
        let state = self.file(file)?;
        let (owner, open) = match locker {
            Locker::New { open_stateid, owner, .. } => {
                (Owner::new(client.id, &owner.owner), state.find_open(client, *open_stateid)?.0)
            }
            Locker::Existing { stateid, .. } => match state.find(client, *stateid)?.1 {
                Holding::Lock(lock) => (lock.owner.clone(), lock.open),
                _ => return Err(Status::BadStateId),
            },
        };
        if span.exclusive && !state.holding(open).is_some_and(Holding::writes) {
            return Err(Status::OpenMode);
        }
        let Some(denied) = self.obstacle(file, &owner, span)? else {
            return Ok(Ok(FreeLock { owner, open, span }));
        };
        if let Some(handle) = waits_on {
            let waiter = Waiter {
                client: client.clone(),
                owner,
                span,
                handle: handle.clone(),
                asked_at: self.txn.now(),
            };
            let has_room = self.files.waiter_count.load(Ordering::Relaxed) < WAITERS_MAX;
            self.file_mut(file)?.change_waiters(|_, waiters| {
                if let Some(known) = waiters.iter_mut().find(|known| known.owner == waiter.owner) {
                    *known = waiter;
                } else if has_room && waiters.len() < WAITERS_PER_FILE_MAX {
                    waiters.push(waiter);
                }
            });
        }
        Ok(Err(denied))
    }

    pub fn add_lock(
        &mut self,
        client: &Arc<Client>,
        file: FileId,
        FreeLock { owner, open, span }: FreeLock,
    ) -> Result<StateId, Status> {
        self.check_present(client)?;
        self.record(client)?;
        let (clients, now) = (self.clients, self.txn.now());
        let state = self.file_mut(file)?;
        let known = state.locks.get(&owner).copied();
        if !clients.has_room(client, Kind::LockRange)
            || known.is_none() && !clients.has_room(client, Kind::LockOwner)
        {
            // LOCK has no status for a full table (RFC 8881 section 15.2).
            return Err(Status::Delay);
        }
        let serial = known.unwrap_or_else(|| clients.next_serial());
        if known.is_some() {
            state.advance(serial);
        } else {
            state.insert(
                serial,
                client,
                Holding::Lock(ByteLock { owner: owner.clone(), open, ranges: Ranges::default() }),
            );
            state.locks.insert_mut(owner.clone(), serial);
            if let Some(Holding::Open(open)) = state.holding_mut(open) {
                open.locks.insert_mut(serial);
            }
        }
        state.change_waiters(|_, waiters| waiters.retain(|waiter| waiter.owner != owner));
        state.change_ranges(serial, |ranges| ranges.lock(span));
        // It may have been a write lock until now.
        if !span.exclusive {
            state.wake_lock_waiters(now);
        }
        Ok(state.stateid(serial))
    }

    pub fn unlock(
        &mut self,
        client: &Client,
        file: FileId,
        stateid: StateId,
        span: Span,
    ) -> Result<StateId, Status> {
        let (clients, now) = (self.clients, self.txn.now());
        let state = self.file_mut(file)?;
        let (serial, Holding::Lock(lock)) = state.find(client, stateid)? else {
            return Err(Status::BadStateId);
        };
        let splits = lock
            .ranges
            .clash(Span { exclusive: true, ..span })
            .is_some_and(|held| held.first < span.first && span.last < held.last);
        if splits && !clients.has_room(client, Kind::LockRange) {
            return Err(Status::LockRange);
        }
        state.change_ranges(serial, |ranges| ranges.unlock(span));
        state.wake_lock_waiters(now);
        Ok(state.advance(serial))
    }
}
