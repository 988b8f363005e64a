//! The writes of a large file go past the page cache, where allocating and filling pages would be half of their cost.
//!
//! Each then waits for the medium, and ext4 lets only one at a time lengthen a file. So whoever gets the object's lock
//! takes along the writes that wait for it and go on from its own.

use fanfs_layout::Epoch;
use parking_lot::Mutex;
use tokio::sync::{MutexGuard, oneshot};

use super::descriptors::Slot;
use super::integrity::Summed;
use super::sums::BLOCK_BYTES;
use super::{DriveError, Ticket};

/// How much of an object is cached all the same, since a small file is likely to be read soon.
const CACHED_BYTES: u64 = 4 << 20;
const WRITE_BYTES_MIN: u64 = 256 << 10;
/// The most writes that one takes along. It bounds how long it holds the lock.
const FOLLOWERS_MAX: usize = 15;

/// Whether a write is large enough, and far enough into its object, to be part of a stream.
pub fn is_streamed(offset: u64, bytes: u64) -> bool {
    offset >= CACHED_BYTES && bytes >= WRITE_BYTES_MIN && (offset | bytes).is_multiple_of(BLOCK_BYTES)
}

/// A streamed write that waits for its object's lock.
pub struct Follower {
    epoch: Epoch,
    offset: u64,
    pub summed: Summed,
    written: oneshot::Sender<()>,
}

impl Follower {
    /// Lets its call return. One that is dropped instead goes on waiting, and tries for itself.
    pub fn release(self) {
        let _ = self.written.send(());
    }
}

/// An object's streamed writes that are waiting. There is one for each call in flight at most.
#[derive(Default)]
pub struct Followers(Mutex<Vec<Follower>>);

impl Followers {
    /// Takes the run of writes with handles of `epoch` that begins at `offset`.
    pub fn take(&self, epoch: Epoch, mut offset: u64) -> Vec<Follower> {
        let (mut waiting, mut run) = (self.0.lock(), Vec::new());
        while run.len() < FOLLOWERS_MAX
            && let Some(index) = waiting
                .iter()
                .position(|it| (it.epoch, it.offset) == (epoch, offset) && !it.written.is_closed())
        {
            let follower = waiting.swap_remove(index);
            offset += follower.summed.data.len() as u64;
            run.push(follower);
        }
        run
    }
}

impl Ticket {
    /// Waits for the object's lock, or returns `None` once another write has taken this one along.
    pub(super) async fn lock_or_follow<'a, F>(
        self,
        slot: &'a Slot<F>,
        offset: u64,
        summed: &Summed,
    ) -> Result<Option<MutexGuard<'a, ()>>, DriveError> {
        let (written, mut is_written) = oneshot::channel();
        slot.followers.0.lock().push(Follower { epoch: self.epoch, offset, summed: summed.clone(), written });
        let outcome = tokio::select! {
            biased;
            Ok(()) = &mut is_written => Ok(None),
            guard = self.lock_object(slot) => guard.map(Some),
        };
        // Another thread may have written it between the two polls.
        let outcome = if is_written.try_recv().is_ok() { Ok(None) } else { outcome };
        drop(is_written);
        slot.followers.0.lock().retain(|it| !it.written.is_closed());
        outcome
    }
}
