//! The batches that have been queued since an export last looked, in their order.

use parking_lot::Mutex;

use crate::engine::WriteBatch;

/// An export that falls this far behind the changes, or is abandoned, is dropped.
pub const EXPORT_BACKLOG_BYTES_MAX: usize = 64 << 20;
/// What a kept row costs beside its key and value.
pub const ROW_OVERHEAD_BYTES: usize = 64;

/// A tap holds `None` once it is closed, since it has missed a batch then.
pub struct Tap(Mutex<Option<Kept>>);

#[derive(Default)]
struct Kept {
    batches: Vec<WriteBatch>,
    bytes: usize,
}

impl Tap {
    pub fn new() -> Self {
        Self(Mutex::new(Some(Kept::default())))
    }

    /// Keeps the batch. If that is too much, the tap closes and gives back all that it held.
    pub fn push(&self, batch: &WriteBatch) -> Vec<WriteBatch> {
        let mut state = self.0.lock();
        let Some(kept) = &mut *state else { return Vec::new() };
        kept.batches.push(batch.clone());
        kept.bytes += batch.bytes + batch.changes.len() * ROW_OVERHEAD_BYTES;
        if kept.bytes <= EXPORT_BACKLOG_BYTES_MAX {
            return Vec::new();
        }
        let overflow = std::mem::take(&mut kept.batches);
        *state = None;
        overflow
    }

    /// Takes the batches since the last call. A closed tap gives `None`.
    pub fn drain(&self) -> Option<Vec<WriteBatch>> {
        Some(std::mem::take(self.0.lock().as_mut()?).batches)
    }

    pub fn close(&self) {
        // The batches are freed outside the lock, for which a commit may be waiting.
        let kept = self.0.lock().take();
        drop(kept);
    }

    pub fn is_open(&self) -> bool {
        self.0.lock().is_some()
    }
}
