//! Keeps overlapping writes in one order on every copy: the later waits until the earlier has been passed on.

use std::ops::Range;
use std::pin::pin;

use fanfs_layout::ObjectId;
use fanfs_rt::rng::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Locks on ranges of objects. It is as large as the number of calls in flight.
#[derive(Default)]
pub struct RangeLocks {
    held: Mutex<HashMap<ObjectId, Vec<Range<u64>>>>,
    released: Notify,
}

pub struct RangeGuard<'a> {
    locks: &'a RangeLocks,
    object: ObjectId,
    range: Range<u64>,
}

impl RangeLocks {
    fn try_lock(&self, object: ObjectId, range: &Range<u64>) -> bool {
        let mut held = self.held.lock();
        let ranges = held.entry(object).or_default();
        let is_free = !ranges.iter().any(|other| other.start < range.end && range.start < other.end);
        if is_free {
            ranges.push(range.clone());
        }
        is_free
    }

    pub async fn lock(&self, object: ObjectId, range: Range<u64>) -> RangeGuard<'_> {
        if !self.try_lock(object, &range) {
            let mut released = pin!(self.released.notified());
            while !self.try_lock(object, &range) {
                released.as_mut().await;
                released.set(self.released.notified());
            }
        }
        RangeGuard { locks: self, object, range }
    }
}

impl Drop for RangeGuard<'_> {
    fn drop(&mut self) {
        let mut held = self.locks.held.lock();
        if let Some(ranges) = held.get_mut(&self.object) {
            ranges.iter().position(|range| *range == self.range).map(|index| ranges.swap_remove(index));
            if ranges.is_empty() {
                held.remove(&self.object);
            }
        }
        drop(held);
        self.locks.released.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn only_an_overlap_in_one_object_waits() {
        let locks = RangeLocks::default();
        let first = locks.lock(ObjectId(1), 10..20).await;
        assert!(locks.lock(ObjectId(1), 20..30).now_or_never().is_some());
        assert!(locks.lock(ObjectId(2), 10..20).now_or_never().is_some());
        let mut second = pin!(locks.lock(ObjectId(1), 19..21));
        assert!(second.as_mut().now_or_never().is_none());
        drop(first);
        drop(second.await);
        assert!(locks.held.lock().is_empty());
    }
}
