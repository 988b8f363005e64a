//! The objects that the mover is working on, and those for which a writer waits.
//!
//! A writer looks here under the object's exclusive lock, and the mover claims an object before the transaction that
//! plans its step. So either the writer sees the claim, or the mover sees the object open.

use std::fmt::Debug;
use std::time::Duration;

use fanfs_layout::ObjectId;
use fanfs_rt::rng::{HashMap, HashSet};
use futures_util::stream::BoxStream;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::queue::Queue;

/// How many objects the mover works on in the background. Twice as many may hold up writers.
pub const JOBS_MAX: usize = 64;
/// How long an object is left without cached copies for a writer, which is longer than a client backs off after NFS4ERR_DELAY.
const WRITER_AWAITED: Duration = Duration::from_secs(20);
const AWAITED_WRITERS_MAX: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Haste {
    Paced,
    /// A writer is waiting.
    Urgent,
}

struct Claimed {
    /// Nobody may begin to write to these.
    busy: HashMap<ObjectId, Haste>,
    /// The busy objects whose jobs take every step, although a writer waits.
    thorough: HashSet<ObjectId>,
    /// Until when each object is left without cached copies, for a writer who has had them dropped.
    awaited_writers: LruCache<ObjectId, Instant>,
}

pub struct Claims {
    claimed: Mutex<Claimed>,
    urgent: Queue<ObjectId>,
    mover_woken: Notify,
}

impl Default for Claims {
    fn default() -> Self {
        let claimed = Claimed {
            busy: HashMap::default(),
            thorough: HashSet::default(),
            awaited_writers: LruCache::new(AWAITED_WRITERS_MAX),
        };
        Self { claimed: claimed.into(), urgent: Queue::default(), mover_woken: Notify::new() }
    }
}

impl Claims {
    /// Tells the mover that work which could not be done may be possible now.
    pub fn wake_mover(&self) {
        self.mover_woken.notify_one();
    }

    pub async fn mover_woken(&self) {
        self.mover_woken.notified().await;
    }

    /// Gives the objects that have been claimed for the mover to take up at once, as they come.
    pub fn urgent(&self) -> BoxStream<'_, ObjectId> {
        self.urgent.stream()
    }

    /// Says whether the object is claimed. If it is, its job learns that a writer waits.
    pub(super) fn hurry_if_busy(&self, object: ObjectId) -> bool {
        let mut claimed = self.claimed.lock();
        let Some(haste) = claimed.busy.get_mut(&object) else { return false };
        *haste = Haste::Urgent;
        true
    }

    /// Has an object repaired for a writer, who asks again until it is.
    pub(super) fn hurry(&self, object: ObjectId) {
        let busy = &mut self.claimed.lock().busy;
        let has_room = busy.values().filter(|&&haste| haste == Haste::Urgent).count() < 2 * JOBS_MAX;
        if (has_room || busy.contains_key(&object)) && busy.insert(object, Haste::Urgent).is_none() {
            self.urgent.push(object);
        }
    }

    /// Notes that a writer must ask again. If it found a new cached copy each time, it would never get to write.
    pub(super) fn await_writer(&self, object: ObjectId, now: Instant) {
        self.claimed.lock().awaited_writers.insert(object, now + WRITER_AWAITED);
    }

    pub(super) fn note_writer_came(&self, object: ObjectId) {
        self.claimed.lock().awaited_writers.remove(&object);
    }

    pub fn awaits_writer(&self, object: ObjectId, now: Instant) -> bool {
        self.claimed.lock().awaited_writers.peek(&object).is_some_and(|&until| now < until)
    }

    pub(super) fn claim_urgently(&self, object: ObjectId) {
        self.claimed.lock().busy.insert(object, Haste::Urgent);
    }

    /// Claims an object for a job in the background, and says whether it was free.
    pub fn claim(&self, object: ObjectId) -> bool {
        let busy = &mut self.claimed.lock().busy;
        !busy.contains_key(&object) && busy.insert(object, Haste::Paced).is_none()
    }

    /// Claims an object for a job that takes every step although a writer may come to wait, and says whether it could.
    /// [`Self::start`] or [`Self::release`] must follow.
    pub fn claim_thoroughly(&self, object: ObjectId) -> bool {
        let claimed = &mut *self.claimed.lock();
        if claimed.busy.contains_key(&object) || claimed.thorough.len() >= JOBS_MAX {
            return false;
        }
        claimed.busy.insert(object, Haste::Paced);
        claimed.thorough.insert(object)
    }

    /// Has the mover take up a claimed object at once.
    pub fn start(&self, object: ObjectId) {
        self.urgent.push(object);
    }

    pub fn release(&self, object: ObjectId) {
        let mut claimed = self.claimed.lock();
        claimed.busy.remove(&object);
        claimed.thorough.remove(&object);
    }

    pub fn is_busy(&self, object: ObjectId) -> bool {
        self.claimed.lock().busy.contains_key(&object)
    }

    pub fn is_thorough(&self, object: ObjectId) -> bool {
        self.claimed.lock().thorough.contains(&object)
    }

    pub fn holds_up_writer(&self, object: ObjectId) -> bool {
        self.claimed.lock().busy.get(&object) == Some(&Haste::Urgent)
    }

    /// Says whether the object's job does only what a writer needs to go on.
    pub fn is_urgent(&self, object: ObjectId) -> bool {
        self.holds_up_writer(object) && !self.claimed.lock().thorough.contains(&object)
    }
}
