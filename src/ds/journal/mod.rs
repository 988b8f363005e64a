//! A drive's write-ahead log: one preallocated file, so it works on a full disk.
//!
//! Appending never waits. One task writes everything that is queued as one frame with one sync, and
//! callers wait for that with [`Journal::flush`], which is also what bounds the queue. A snapshot of the
//! drive's table frees the ring up to the [`Mark`] at which it was taken.

mod frame;
mod load;
mod record;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use fanfs_rt::watch;
use fanfs_xdr::Encoder;
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::sync::Notify;

use self::frame::{Area, frame_bytes};
pub use self::frame::{BLOCK_BYTES, Framing, HEADER_BYTES, Header, Mark, Shape};
pub use self::load::{End, load};
pub use self::record::{Blocks, Entry, Extent, PLAIN_RECORD_BYTES_MAX, Place, Record, Redo};
use super::disk::{Disk, Durability};

/// The largest write that is journalled. Up to here, one sync of the journal is quicker than one of the file and
/// another of the journal.
const DATA_BYTES_MAX: u64 = 128 << 10;
/// The most bytes in a frame. It bounds how long a fence waits behind clients' data.
const BATCH_BYTES_MAX: u64 = 4 << 20;
/// The idle time after which an empty frame is written, since damage to the last frame looks like a torn write.
const CONFIRM_AFTER: Duration = Duration::from_millis(500);
const ZERO_FILL_BYTES: usize = 64 << 10;

/// The journal takes no more records, and those not yet durable never will be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closed;

struct Queue {
    records: VecDeque<Encoder>,
    bytes: u64,
    /// The mark of the next frame.
    head: Mark,
    /// The durable snapshot. The ring is needed from its mark on.
    snapshot: (Mark, Area),
}

impl Queue {
    fn appended(&self) -> u64 {
        self.head.sequence + self.records.len() as u64
    }

    fn used_bytes(&self) -> u64 {
        self.head.position - self.snapshot.0.position
    }
}

pub struct Journal<D: Disk> {
    disk: D,
    file: D::File,
    shape: Shape,
    queue: Mutex<Queue>,
    /// How many records are durable.
    durable: watch::Sender<Result<u64, Closed>>,
    /// Is notified when there is a new record, or new room.
    writable: Notify,
    crowded: Notify,
    syncs: IntCounter,
}

/// Makes an empty journal of `file`, durably.
pub async fn format<D: Disk>(disk: &D, file: &D::File, shape: Shape) -> io::Result<()> {
    disk.truncate(file, 0).await?;
    disk.allocate(file, 0..shape.file_bytes()).await?;
    // The first write to a block that is merely allocated costs a commit of the file system's own journal.
    let zeros = Bytes::from(vec![0; ZERO_FILL_BYTES]);
    for offset in (0..shape.ring_bytes()).step_by(ZERO_FILL_BYTES) {
        let chunk = zeros.slice(..ZERO_FILL_BYTES.min((shape.ring_bytes() - offset) as usize));
        disk.write(file, offset, vec![chunk], Durability::Cached).await?;
    }
    let snapshot = shape.framing.frame(Mark::default(), Encoder::new());
    disk.write(file, shape.area_offset(Area::First), snapshot, Durability::Cached).await?;
    disk.sync(file).await
}

impl<D: Disk> Journal<D> {
    /// Goes on with a loaded journal. The caller takes a snapshot before anything else: what was loaded may have been
    /// in the cache only.
    pub fn resume(disk: D, file: D::File, shape: Shape, end: End, syncs: IntCounter) -> Self {
        Self {
            disk,
            file,
            shape,
            queue: Mutex::new(Queue {
                records: VecDeque::new(),
                bytes: 0,
                head: end.next,
                snapshot: end.snapshot,
            }),
            durable: watch::Sender::new(Ok(end.next.sequence)),
            writable: Notify::new(),
            crowded: Notify::new(),
            syncs,
        }
    }

    pub fn append(&self, record: &Record) {
        let record = Encoder::of(record);
        let mut queue = self.queue.lock();
        queue.bytes += record.len() as u64;
        queue.records.push_back(record);
        drop(queue);
        self.writable.notify_one();
    }

    /// Waits until every record appended so far is durable.
    pub async fn flush(&self) -> Result<(), Closed> {
        let appended = self.queue.lock().appended();
        let mut durable = self.durable.subscribe();
        let reached = durable.wait_for(|durable| !matches!(durable, Ok(count) if *count < appended)).await;
        reached.map_or(Err(Closed), |durable| durable.map(drop))
    }

    /// Whether a write of this size belongs in the journal now. The ring's last quarter is kept for fences.
    pub fn takes_data(&self, bytes: u64) -> bool {
        let (queue, ring_bytes) = (self.queue.lock(), self.shape.ring_bytes());
        bytes <= DATA_BYTES_MAX.min(ring_bytes / 8)
            && queue.used_bytes() + queue.bytes + bytes <= ring_bytes / 4 * 3
    }

    pub fn has_backlog(&self) -> bool {
        self.queue.lock().bytes >= 2 * DATA_BYTES_MAX
    }

    pub fn close(&self) {
        let _ = self.durable.send_replace(Err(Closed));
    }

    pub async fn closed(&self) -> Closed {
        let _ = self.durable.subscribe().wait_for(Result::is_err).await;
        Closed
    }

    /// Writes frames until that fails.
    pub async fn write_frames(&self) -> io::Error {
        let mut is_confirmed = true;
        let mut is_idle = false;
        loop {
            let Some((mark, count, body)) = self.take_batch(is_idle && !is_confirmed) else {
                if is_confirmed {
                    self.writable.notified().await;
                } else {
                    is_idle = tokio::time::timeout(CONFIRM_AFTER, self.writable.notified()).await.is_err();
                }
                continue;
            };
            if let Err(error) = self.write_frame(mark, body).await {
                return error;
            }
            self.syncs.inc();
            self.durable.send_modify(|durable| *durable = durable.map(|_| mark.sequence + count));
            is_confirmed = count == 0;
            is_idle = false;
        }
    }

    /// The next frame's mark, its count of records and its body, if there is something to write and room.
    fn take_batch(&self, even_if_empty: bool) -> Option<(Mark, u64, Encoder)> {
        let mut queue = self.queue.lock();
        let room = self.shape.ring_bytes().saturating_sub(queue.used_bytes()).min(BATCH_BYTES_MAX);
        let (mark, mut count, mut body) = (queue.head, 0, Encoder::new());
        while let Some(record) =
            queue.records.pop_front_if(|record| frame_bytes((body.len() + record.len()) as u64) <= room)
        {
            body.append(record);
            count += 1;
        }
        let is_due = count > 0 || (even_if_empty && room >= BLOCK_BYTES);
        if is_due {
            queue.bytes -= body.len() as u64;
            queue.head.position += frame_bytes(body.len() as u64);
            queue.head.sequence += count;
        }
        if self.is_crowded(&queue) {
            self.crowded.notify_one();
        }
        is_due.then_some((mark, count, body))
    }

    async fn write_frame(&self, mark: Mark, body: Encoder) -> io::Result<()> {
        let offset = mark.position % self.shape.ring_bytes();
        let mut room = (self.shape.ring_bytes() - offset) as usize;
        let (mut chunks, mut wrapped) = (self.shape.framing.frame(mark, body), Vec::new());
        for chunk in &mut chunks {
            if chunk.len() > room {
                wrapped.push(chunk.split_off(room));
            }
            room -= chunk.len();
        }
        self.disk.write(&self.file, offset, chunks, Durability::Synced).await?;
        self.disk.write(&self.file, 0, wrapped, Durability::Synced).await
    }

    fn is_crowded(&self, queue: &Queue) -> bool {
        queue.used_bytes() > self.shape.ring_bytes() / 3
    }

    /// Returns when it is time for a snapshot, early enough that the ring lasts while it is taken.
    pub async fn crowded(&self) {
        while !self.is_crowded(&self.queue.lock()) {
            self.crowded.notified().await;
        }
    }

    pub fn has_records_since_snapshot(&self) -> bool {
        let queue = self.queue.lock();
        queue.appended() > queue.snapshot.0.sequence
    }

    /// The mark for a snapshot that covers every record appended so far.
    pub fn mark(&self) -> Mark {
        let queue = self.queue.lock();
        Mark { position: queue.head.position, sequence: queue.appended() }
    }

    /// Replaces everything before `mark` with `records`. Only one snapshot may be written at a time.
    pub async fn write_snapshot(&self, mark: Mark, records: Vec<Record>) -> io::Result<()> {
        let mut body = Encoder::new();
        for record in records {
            body.put(&record);
        }
        if frame_bytes(body.len() as u64) > self.shape.area_bytes() {
            return Err(io::Error::other("the table of objects does not fit its snapshot"));
        }
        let area = self.queue.lock().snapshot.1.other();
        let frame = self.shape.framing.frame(mark, body);
        self.disk.write(&self.file, self.shape.area_offset(area), frame, Durability::Synced).await?;
        self.queue.lock().snapshot = (mark, area);
        self.writable.notify_one();
        Ok(())
    }
}
