//! The routes that the metadata server has given for writers' handles that are out of date.

use std::sync::Arc;

use fanfs_control::Purpose;
use fanfs_layout::{DataHandle, Epoch};
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::chain::RangeLocks;

/// The most detours that are remembered, of a few hundred bytes each. One that is forgotten costs one more question.
const DETOURS_MAX: usize = 65_536;

/// Where a call goes in place of its own handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub handle: DataHandle,
    /// The last restart that may have lost unstable data, as in [`fanfs_control::Route`].
    pub lost_at: Epoch,
}

#[derive(Default)]
struct Known {
    for_reads: Option<Target>,
    for_writes: Option<Target>,
    /// The `lost_at` that the metadata server knows the client to have seen in a COMMIT's verifier.
    announced: Epoch,
}

/// What is known about one handle.
#[derive(Default)]
pub struct Detour {
    known: Mutex<Known>,
    /// A lock that is held while a question is out, so that one serves all the calls that wait.
    pub asking: tokio::sync::Mutex<()>,
    /// The ranges being written. They keep a write that is tried again and again from landing on a later one.
    pub writing: RangeLocks,
    /// Whether a target that gives no answer has been replaced, and when that was asked. One question serves all calls.
    pub last_check: tokio::sync::Mutex<Option<(DataHandle, Instant, bool)>>,
}

impl Detour {
    pub fn target(&self, purpose: Purpose) -> Option<Target> {
        let known = self.known.lock();
        if purpose == Purpose::Read { known.for_reads } else { known.for_writes }
    }

    pub fn remember(&self, purpose: Purpose, target: Target) {
        let known = &mut *self.known.lock();
        *if purpose == Purpose::Read { &mut known.for_reads } else { &mut known.for_writes } = Some(target);
    }

    pub fn is_announced(&self, lost_at: Epoch) -> bool {
        self.known.lock().announced == lost_at
    }

    pub fn note_announced(&self, lost_at: Epoch) {
        self.known.lock().announced = lost_at;
    }
}

pub struct Detours(Mutex<LruCache<DataHandle, Arc<Detour>>>);

impl Default for Detours {
    fn default() -> Self {
        Self(LruCache::new(DETOURS_MAX).into())
    }
}

impl Detours {
    pub fn has(&self, handle: &DataHandle) -> bool {
        let detours = self.0.lock();
        !detours.is_empty() && detours.contains_key(handle)
    }

    pub fn of(&self, handle: &DataHandle) -> Arc<Detour> {
        let detours = &mut *self.0.lock();
        let detour = detours.get(handle).cloned().unwrap_or_default();
        detours.insert(*handle, detour.clone());
        detour
    }
}
