//! The locks of transactions: a fixed number of stripes, to which files, objects and rows are hashed.
//!
//! A transaction waits without limit only for a stripe above all that it holds, so there is no deadlock. If it cannot
//! have another one at once, it starts again and takes all that it has wanted so far in their order. No holder waits
//! for a disk or a peer, so a wait may block its thread. But a transaction that holds nothing yet joins the stripe's
//! queue instead, so that the calls for one busy directory leave the threads to other calls.

use std::fmt::Debug;
use std::hash::BuildHasher;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use fanfs_layout::{FileId, ObjectId};
use foldhash::fast::FixedState;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::schema::{Guard, Row};
use crate::sharded::{SHARDS, shard_of_this_thread};

/// Every transaction shares one gate, which its thread has to itself. One that runs alone takes them all.
const GATES: usize = SHARDS;
const SINGLE_LOCKS: usize = 2;
/// How many stripes there are for each of files, objects and rows.
const STRIPES: usize = 1024;
/// How long a transaction waits for a stripe that is out of order. Most holders are done by then.
const OUT_OF_ORDER_WAIT: Duration = Duration::from_micros(200);
/// How long a transaction stays in a queue. One that is woken ahead of it may never take the stripe and wake the next,
/// as when its future is no longer polled.
const QUEUE_TIME_MAX: Duration = Duration::from_millis(5);
/// How often a transaction joins a queue before it blocks. Newcomers pass the queue, so this keeps it from starving.
const QUEUEINGS_MAX: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    /// Guards the names and parents of all directories, for walks towards the root.
    Tree,
    /// Guards the passing of totals from directories to their parents.
    Settling,
    /// Guards a file's inode, its rows and what clients hold of it.
    File(FileId),
    Object(ObjectId),
    /// Guards the rows whose keys have this hash.
    Row(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Shared,
    Exclusive,
}

impl Lock {
    /// Gives the lock that guards `row`. Its key may be a mere prefix, which has one only if it has an id.
    pub fn of<V>(row: &Row<V>) -> Option<Self> {
        match row.spec().guard {
            Guard::File => row.number(0).map(|id| Self::File(FileId(id))),
            Guard::Object => row.number(0).map(|id| Self::Object(ObjectId(id))),
            Guard::Row => Some(Self::Row(FixedState::default().hash_one(row.key()))),
            Guard::Derived => None,
        }
    }

    /// The order is that in which most transactions come to the locks.
    fn stripe(self) -> usize {
        let striped = |class: usize, number: u64| SINGLE_LOCKS + class * STRIPES + number as usize % STRIPES;
        GATES
            + match self {
                Self::Tree => 0,
                Self::Settling => 1,
                Self::File(file) => striped(0, file.0),
                Self::Object(object) => striped(1, object.0),
                Self::Row(hash) => striped(2, hash),
            }
    }
}

#[derive(Default)]
struct Stripe {
    /// The lock, which counts how often it has been held exclusively.
    lock: RwLock<u64>,
    queue: Queue,
}

/// The transactions that wait for a stripe without their threads. Each release wakes one.
#[derive(Default)]
struct Queue {
    length: AtomicUsize,
    released: Notify,
}

/// Wakes the next in a queue when it is dropped.
struct WakeNext<'a>(&'a Queue);

/// Counts in a queue's length until it is dropped.
struct Queued<'a>(&'a Queue);

pub(super) struct Locks {
    stripes: Box<[CachePadded<Stripe>]>,
    /// A test's scheduler, which is called in place of blocking and wherever threads could be interleaved.
    scheduler: Option<fn()>,
}

/// What the earlier runs of a transaction have learnt about its locks.
#[derive(Default)]
pub(super) struct Wanted {
    /// The stripes that it takes before its body runs.
    stripes: Stripes,
    /// The stripe for which it is to queue first.
    busy: Option<usize>,
    queueings: u32,
}

/// Some stripes, in their order.
#[derive(Default)]
struct Stripes(Vec<(usize, Mode)>);

/// How long a run waits for a stripe.
#[derive(Clone, Copy)]
enum Wait {
    Never,
    Briefly,
    Forever,
}

enum LockGuard<'a> {
    Shared(RwLockReadGuard<'a, u64>),
    Exclusive { _guard: RwLockWriteGuard<'a, u64> },
}

/// One stripe that is held. The fields are dropped in their order.
struct Hold<'a> {
    stripe: usize,
    guard: LockGuard<'a>,
    _wake: Option<WakeNext<'a>>,
}

/// The stripes that one run of a transaction holds.
pub(super) struct Held<'a> {
    locks: &'a Locks,
    /// The holds are sorted by stripe.
    holds: SmallVec<[Hold<'a>; 8]>,
    is_alone: bool,
    may_queue: bool,
    /// The run's first stripe, if that was taken.
    busy: Option<usize>,
    /// The stripes that the run could not have.
    refused: Stripes,
}

impl Drop for WakeNext<'_> {
    fn drop(&mut self) {
        // This is a write, so either it sees one who has just joined, or that one sees that the stripe is free.
        if self.0.length.fetch_add(0, Ordering::AcqRel) > 0 {
            self.0.released.notify_one();
        }
    }
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.0.length.fetch_sub(1, Ordering::AcqRel);
    }
}

impl Stripes {
    fn add(&mut self, stripe: usize, mode: Mode) {
        match self.0.binary_search_by_key(&stripe, |&(known, _)| known) {
            Ok(position) => self.0[position].1 = mode.max(self.0[position].1),
            Err(position) => self.0.insert(position, (stripe, mode)),
        }
    }

    fn is_alone(&self) -> bool {
        matches!(self.0.first(), Some((0, _)))
    }
}

impl Hold<'_> {
    fn mode(&self) -> Mode {
        match self.guard {
            LockGuard::Shared(_) => Mode::Shared,
            LockGuard::Exclusive { .. } => Mode::Exclusive,
        }
    }
}

impl Locks {
    pub fn new(scheduler: Option<fn()>) -> Self {
        Self {
            stripes: (0..GATES + SINGLE_LOCKS + 3 * STRIPES).map(|_| CachePadded::default()).collect(),
            scheduler,
        }
    }

    /// Lets a test's scheduler run another thread.
    pub fn interleave(&self) {
        if let Some(scheduler) = self.scheduler {
            scheduler();
        }
    }

    /// Gives the hold, and how often the stripe had been held exclusively before.
    fn try_take(&self, stripe: usize, mode: Mode, wait: Wait) -> Option<(Hold<'_>, u64)> {
        let Stripe { lock, queue } = &*self.stripes[stripe];
        let wake = || (stripe >= GATES).then(|| WakeNext(queue));
        if mode == Mode::Shared {
            let guard = match wait {
                Wait::Never => lock.try_read()?,
                Wait::Briefly => lock.try_read_for(OUT_OF_ORDER_WAIT)?,
                Wait::Forever => lock.read(),
            };
            let count = *guard;
            return Some((Hold { stripe, guard: LockGuard::Shared(guard), _wake: wake() }, count));
        }

        let mut guard = match wait {
            Wait::Never => lock.try_write()?,
            Wait::Briefly => lock.try_write_for(OUT_OF_ORDER_WAIT)?,
            Wait::Forever => lock.write(),
        };
        let count = *guard;
        *guard += 1;
        Some((Hold { stripe, guard: LockGuard::Exclusive { _guard: guard }, _wake: wake() }, count))
    }

    fn take(&self, stripe: usize, mode: Mode, wait: Wait) -> Option<(Hold<'_>, u64)> {
        let Some(scheduler) = self.scheduler else { return self.try_take(stripe, mode, wait) };
        loop {
            scheduler();
            let taken = self.try_take(stripe, mode, Wait::Never);
            if taken.is_some() || !matches!(wait, Wait::Forever) {
                return taken;
            }
        }
    }

    /// Waits in the queue of the stripe that the last run has found taken, if there is one.
    pub async fn queue(&self, wanted: &mut Wanted) {
        let Some(stripe) = wanted.busy.take() else { return };
        wanted.queueings += 1;
        let Stripe { lock, queue } = &*self.stripes[stripe];
        let mut released = pin!(queue.released.notified());
        let is_woken = released.as_mut().enable();
        queue.length.fetch_add(1, Ordering::AcqRel);
        let _queued = Queued(queue);
        if !is_woken && lock.is_locked() {
            let _ = timeout(QUEUE_TIME_MAX, released).await;
        }
    }
}

impl<'a> Held<'a> {
    pub fn new(locks: &'a Locks) -> Self {
        let (holds, refused) = (SmallVec::new(), Stripes::default());
        Self { locks, holds, is_alone: false, may_queue: false, busy: None, refused }
    }

    /// Begins a run with the stripes that earlier ones have wanted.
    pub fn begin(&mut self, wanted: &Wanted) {
        self.is_alone = wanted.stripes.is_alone();
        self.may_queue = self.locks.scheduler.is_none() && wanted.queueings < QUEUEINGS_MAX;
        if self.is_alone {
            for gate in 0..GATES {
                self.take_stripe(gate, Mode::Exclusive);
            }
        } else {
            self.take_stripe(shard_of_this_thread(), Mode::Shared);
            for &(stripe, mode) in &wanted.stripes.0 {
                if !self.take_stripe(stripe, mode) {
                    break;
                }
            }
        }
    }

    /// Says whether the lock is held now. If it is not, the run must start again.
    pub fn take(&mut self, lock: Lock, mode: Mode) -> bool {
        self.is_alone || self.refused.0.is_empty() && self.take_stripe(lock.stripe(), mode)
    }

    /// Says whether the run is alone. If it is not, the next one will be.
    pub fn take_all(&mut self) -> bool {
        if !self.is_alone {
            self.refused.add(0, Mode::Exclusive);
        }
        self.is_alone
    }

    fn take_stripe(&mut self, stripe: usize, mode: Mode) -> bool {
        let (position, seen) = match self.holds.binary_search_by_key(&stripe, |hold| hold.stripe) {
            Err(position) => (position, None),
            Ok(position) => match &self.holds[position].guard {
                LockGuard::Shared(guard) if mode == Mode::Exclusive => {
                    let seen = **guard;
                    self.holds.remove(position);
                    (position, Some(seen))
                }
                _ => return true,
            },
        };
        let is_first = stripe >= GATES && self.holds.len() == 1 && seen.is_none();
        let wait = if is_first && self.may_queue {
            Wait::Never
        } else if position == self.holds.len() {
            Wait::Forever
        } else {
            Wait::Briefly
        };
        match self.locks.take(stripe, mode, wait) {
            // A shared hold is given up for the exclusive one, so what it guarded must not have changed in between.
            Some((hold, count)) if seen.is_none_or(|seen| seen == count) => {
                self.holds.insert(position, hold);
                true
            }
            _ => {
                self.busy = matches!(wait, Wait::Never).then_some(stripe);
                self.refused.add(stripe, mode);
                false
            }
        }
    }

    /// If a stripe was refused, adds it to `wanted` with all that are held.
    pub fn note_refusals(&mut self, wanted: &mut Wanted) {
        if !self.refused.0.is_empty() {
            let held =
                self.holds.iter().filter(|hold| hold.stripe >= GATES).map(|hold| (hold.stripe, hold.mode()));
            for (stripe, mode) in held.chain(std::mem::take(&mut self.refused.0)) {
                wanted.stripes.add(stripe, mode);
            }
            wanted.busy = self.busy;
        }
    }

    pub fn release(&mut self) {
        self.holds.clear();
    }
}
