//! Advisory byte-range locks, which is also how Linux sends flock (RFC 8881 section 9).
//!
//! A blocked client polls only every 30 s, so waiters are told when their lock may be free.

use std::time::Duration;

use fanfs_layout::FileId;
use fanfs_xdr::Opaque;
use fanfs_xdr::nfs4::{
    CbNotifyLockArgs, ClientId, FileHandle, LockDenied, LockType, Locker, StateId, StateOwner, Status,
};
use tokio::time::Instant;

use super::holdings::{Holding, Kind, Owner, Serial};
use super::ranges::{Ranges, Span};
use super::{Callback, State, Use};
use crate::core::Core;
use crate::error::FsError;

/// Beyond these a waiter is not told, and finds out by polling.
const WAITERS_PER_FILE_MAX: usize = 16_384;
const WAITERS_MAX: usize = 1 << 18;
/// How many ranges one waking may look at. The waiters beyond that poll.
const WAKING_RANGES_MAX: usize = 1 << 20;
/// Two of Linux's polls.
const WAITER_LIFETIME: Duration = Duration::from_secs(65);

pub struct Lock {
    pub owner: Owner,
    pub open: Serial,
    pub ranges: Ranges,
}

pub struct Waiter {
    owner: Owner,
    span: Span,
    handle: FileHandle,
    asked_at: Instant,
}

fn wire_owner(owner: &Owner) -> StateOwner {
    StateOwner { client: owner.client, owner: Opaque(owner.name.clone()) }
}

impl State {
    fn lock_at(&self, serial: Serial) -> Option<&Lock> {
        match self.holding(serial)? {
            Holding::Lock(lock) => Some(lock),
            _ => None,
        }
    }

    fn clashes(&self, file: FileId, owner: &Owner, wanted: Span) -> impl Iterator<Item = (&Owner, Span)> {
        let locks = self.files.get(&file).into_iter().flat_map(|state| state.locks.values());
        let others =
            locks.filter_map(|&serial| self.lock_at(serial)).filter(move |lock| lock.owner != *owner);
        others.filter_map(move |lock| Some((&lock.owner, lock.ranges.clash(wanted)?)))
    }

    fn change_ranges(&mut self, serial: Serial, change: impl FnOnce(&mut Ranges)) -> StateId {
        if let Some(Holding::Lock(lock)) = self.holding_mut(serial) {
            let (client, before) = (lock.owner.client, lock.ranges.len());
            change(&mut lock.ranges);
            let after = lock.ranges.len();
            self.recount(client, Kind::LockRange, before, after);
        }
        self.advance(serial)
    }

    /// The lock-owner, and the open that it locks through.
    fn locker(&self, client: ClientId, file: FileId, locker: &Locker) -> Result<(Owner, Serial), Status> {
        match locker {
            Locker::New { open_stateid, owner, .. } => {
                Ok((Owner::new(client, &owner.owner), self.find_open(client, file, *open_stateid)?.0))
            }
            Locker::Existing { stateid, .. } => match self.find(client, file, *stateid)?.1 {
                Holding::Lock(lock) => Ok((lock.owner.clone(), lock.open)),
                _ => Err(Status::BadStateId),
            },
        }
    }

    fn add_waiter(&mut self, file: FileId, waiter: Waiter) {
        let waiters = &mut self.files.entry(file).or_default().waiters;
        if let Some(known) = waiters.iter_mut().find(|known| known.owner == waiter.owner) {
            *known = waiter;
        } else if waiters.len() < WAITERS_PER_FILE_MAX && self.waiter_count < WAITERS_MAX {
            waiters.push(waiter);
            self.waiter_count += 1;
        }
        self.awaited.insert(file);
    }

    /// Tells the oldest waiters that could all have their locks. If one has gone away, the sweep tells the next.
    pub(super) fn wake_lock_waiters(&mut self, file: FileId, now: Instant) {
        let Some(state) = self.files.get_mut(&file).filter(|state| !state.waiters.is_empty()) else { return };
        let mut waiters = std::mem::take(&mut state.waiters);
        let locks = self.files.get(&file).into_iter().flat_map(|state| state.locks.values());
        let held: usize = locks.filter_map(|&serial| Some(1 + self.lock_at(serial)?.ranges.len())).sum();
        let (mut promised, mut looked_at) = (Ranges::default(), 0);
        waiters.retain(|Waiter { owner, span, handle, asked_at }| {
            if now > *asked_at + WAITER_LIFETIME || self.is_silent(owner.client, now) {
                return false;
            }
            let is_too_late = looked_at > WAKING_RANGES_MAX;
            looked_at += held + promised.len();
            let blocked = is_too_late
                || promised.clash(*span).is_some()
                || self.clashes(file, owner, *span).any(|(holder, _)| !self.is_silent(holder.client, now));
            if !blocked {
                promised.lock(*span);
                self.queue(Callback::NotifyLock(CbNotifyLockArgs {
                    handle: handle.clone(),
                    owner: wire_owner(owner),
                }));
            }
            blocked
        });
        self.files.entry(file).and_modify(|state| state.waiters = waiters);
    }

    /// Catches the holders that have fallen silent, too.
    pub fn wake_all_lock_waiters(&mut self, now: Instant) {
        self.waiter_count = 0;
        for file in std::mem::take(&mut self.awaited) {
            self.wake_lock_waiters(file, now);
            if let Some(state) = self.files.get(&file).filter(|state| !state.waiters.is_empty()) {
                self.waiter_count += state.waiters.len();
                self.awaited.insert(file);
            }
        }
    }

    pub fn unlock(
        &mut self,
        client: ClientId,
        file: FileId,
        stateid: StateId,
        span: Span,
        now: Instant,
    ) -> Result<StateId, Status> {
        let (serial, Holding::Lock(lock)) = self.find(client, file, stateid)? else {
            return Err(Status::BadStateId);
        };
        let splits = lock
            .ranges
            .clash(Span { exclusive: true, ..span })
            .is_some_and(|held| held.first < span.first && span.last < held.last);
        if splits && !self.has_room(client, Kind::LockRange) {
            return Err(Status::LockRange);
        }
        let stateid = self.change_ranges(serial, |ranges| ranges.unlock(span));
        self.wake_lock_waiters(file, now);
        Ok(stateid)
    }
}

impl Core {
    fn obstacle(&mut self, file: FileId, owner: &Owner, span: Span) -> Result<Option<LockDenied>, Status> {
        // A delegation's holder keeps its locks to itself.
        self.clear_delegations(
            Some(owner.client),
            file,
            if span.exclusive { Use::Change } else { Use::Read },
        )?;
        let mut silent = Vec::new();
        for (holder, held) in self.state.clashes(file, owner, span) {
            if !self.state.is_silent(holder.client, self.now) {
                let kind = if held.exclusive { LockType::Write } else { LockType::Read };
                return Ok(Some(LockDenied {
                    offset: held.first,
                    length: held.length(),
                    kind,
                    owner: wire_owner(holder),
                }));
            }
            silent.push(holder.client);
        }
        self.expel_if_silent(&silent)?;
        Ok(None)
    }

    pub fn test_lock(
        &mut self,
        client: ClientId,
        file: FileId,
        owner: &[u8],
        span: Span,
    ) -> Result<Option<LockDenied>, Status> {
        self.state.check_not_in_grace()?;
        self.obstacle(file, &Owner::new(client, owner), span)
    }

    /// `waits_on` is the handle by which a client that will wait knows the file. `check_free` runs once nothing
    /// stands in the way of the lock, and may still hold it up.
    pub fn lock(
        &mut self,
        (client, file): (ClientId, FileId),
        locker: &Locker,
        span: Span,
        waits_on: Option<&FileHandle>,
        check_free: impl FnOnce(&mut Self) -> Result<(), FsError>,
    ) -> Result<Result<StateId, LockDenied>, Status> {
        let (owner, open) = self.state.locker(client, file, locker)?;
        if span.exclusive && !self.state.holding(open).is_some_and(Holding::writes) {
            return Err(Status::OpenMode);
        }
        if let Some(denied) = self.obstacle(file, &owner, span)? {
            if let Some(handle) = waits_on {
                self.state
                    .add_waiter(file, Waiter { owner, span, handle: handle.clone(), asked_at: self.now });
            }
            return Ok(Err(denied));
        }
        check_free(self)?;
        self.record(client)?;
        let state = &mut self.state;
        let known = state.files.get(&file).and_then(|file| file.locks.get(&owner)).copied();
        if !state.has_room(client, Kind::LockRange)
            || known.is_none() && !state.has_room(client, Kind::LockOwner)
        {
            // LOCK has no status for a full table (RFC 8881 section 15.2).
            return Err(Status::Delay);
        }
        let serial = known.unwrap_or_else(|| {
            let serial = state.insert(
                client,
                file,
                Holding::Lock(Lock { owner: owner.clone(), open, ranges: Ranges::default() }),
            );
            if let Some(Holding::Open(open)) = state.holding_mut(open) {
                open.locks.insert(serial);
            }
            serial
        });
        let file_state = state.files.entry(file).or_default();
        file_state.waiters.retain(|waiter| waiter.owner != owner);
        file_state.locks.insert(owner, serial);
        let stateid = state.change_ranges(serial, |ranges| ranges.lock(span));
        if !span.exclusive {
            // It may have been a write lock until now.
            state.wake_lock_waiters(file, self.now);
        }
        Ok(Ok(stateid))
    }
}
