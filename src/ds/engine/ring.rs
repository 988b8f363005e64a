//! One worker's io_uring.
//!
//! A task on the worker drives it. That task runs after the calls that were ready in the same turn, so one
//! system call submits all their operations. Those that complete inside that system call are reaped straight
//! after it; only operations that wait for the disk wake the worker through the ring's descriptor.
#![allow(unsafe_code)]

use std::cell::OnceCell;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, Probe, opcode, squeue};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, oneshot};

use super::BLOCKED_THREADS_MAX;
use super::operation::{CHUNKS_MAX, FILE_MODE, Operation};

/// The most operations in a ring. It is also the size of the submission queue, so neither queue can overflow. It is
/// small enough for a ring on each of many cores within an ordinary user's locked-memory limit.
const IN_FLIGHT_MAX: usize = 256;
const SUBMIT_RETRY: Duration = Duration::from_millis(1);

thread_local! {
    static SUBMITTER: OnceCell<Submitter> = const { OnceCell::new() };
}

pub fn of_this_thread() -> Option<Submitter> {
    SUBMITTER.with(|submitter| submitter.get().cloned())
}

/// Sends operations to a ring. Its queue holds one for each call in progress, and those are bounded.
#[derive(Clone)]
pub struct Submitter(mpsc::UnboundedSender<Submission>);

impl Submitter {
    pub async fn perform(self, operation: Operation) -> io::Result<(Operation, usize)> {
        let (done, outcome) = oneshot::channel();
        // If the ring is gone, `done` is dropped, which the wait below reports.
        let _ = self.0.send(Submission { operation, vectors: Vectors(Vec::new()), done });
        outcome.await.map_err(|_| io::Error::other("the worker has stopped"))?
    }
}

struct Vectors(Vec<libc::iovec>);

// SAFETY: the pointers lead into the immutable chunks of the same submission, and only the kernel follows them.
unsafe impl Send for Vectors {}

struct Submission {
    operation: Operation,
    vectors: Vectors,
    done: oneshot::Sender<io::Result<(Operation, usize)>>,
}

impl Submission {
    /// The submission's queue entry. Every pointer in it leads to the heap, so it stays valid when `self` is moved.
    fn entry(&mut self) -> squeue::Entry {
        match &mut self.operation {
            Operation::Read { file, offset, buffer } => {
                let spare = buffer.spare_capacity_mut();
                let length = u32::try_from(spare.len()).unwrap_or(u32::MAX);
                opcode::Read::new(Fd(file.as_raw_fd()), spare.as_mut_ptr().cast(), length)
                    .offset(*offset)
                    .build()
            }
            Operation::Write { file, offset, chunks, durability } => {
                let vectors = &mut self.vectors.0;
                vectors.extend(chunks.iter().take(CHUNKS_MAX).map(|chunk| libc::iovec {
                    iov_base: chunk.as_ptr().cast_mut().cast(),
                    iov_len: chunk.len(),
                }));
                opcode::Writev::new(Fd(file.as_raw_fd()), vectors.as_ptr(), vectors.len() as u32)
                    .offset(*offset)
                    .rw_flags(durability.flags().bits() as _)
                    .build()
            }
            Operation::Sync { file } => {
                opcode::Fsync::new(Fd(file.as_raw_fd())).flags(FsyncFlags::DATASYNC).build()
            }
            Operation::Open { directory, name, flags, .. } => {
                opcode::OpenAt::new(Fd(directory.as_raw_fd()), name.as_ptr())
                    .flags(flags.bits() as i32)
                    .mode(FILE_MODE.bits())
                    .build()
            }
        }
    }

    /// # Safety
    /// `result` must be the kernel's answer to this submission's entry.
    unsafe fn complete(mut self, result: i32) {
        let outcome = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        match (&mut self.operation, &outcome) {
            // SAFETY: the kernel has filled this many bytes of the spare capacity.
            (Operation::Read { buffer, .. }, Ok(bytes)) => unsafe { buffer.set_len(buffer.len() + bytes) },
            (Operation::Open { opened, .. }, Ok(_)) => {
                // SAFETY: the result of an open is a new descriptor that nobody else owns.
                *opened = Some(unsafe { OwnedFd::from_raw_fd(result) });
            }
            _ => {}
        }
        let _ = self.done.send(outcome.map(|bytes| (self.operation, bytes)));
    }
}

pub struct Ring {
    ring: IoUring,
    /// The submissions, indexed by an entry's user data. Each stays here until the kernel is done with it.
    slots: Vec<Option<Submission>>,
    free_slots: Vec<usize>,
}

impl AsRawFd for Ring {
    fn as_raw_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::new(IN_FLIGHT_MAX as u32)?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        let needed = [opcode::Read::CODE, opcode::Writev::CODE, opcode::Fsync::CODE, opcode::OpenAt::CODE];
        if !needed.into_iter().all(|code| probe.is_supported(code)) {
            return Err(io::Error::other("this kernel's io_uring lacks file operations"));
        }
        let slots = (0..IN_FLIGHT_MAX).map(|_| None).collect();
        Ok(Self { ring, slots, free_slots: (0..IN_FLIGHT_MAX).collect() })
    }

    /// Has this ring serve the current thread. It must be called within the thread's runtime.
    pub fn serve_this_thread(self) -> io::Result<()> {
        // The default of four kernel threads for each core lets a few syncs hold up every write. Kernels
        // before 5.15 cannot raise it, and work all the same.
        let _ = self.ring.submitter().register_iowq_max_workers(&mut [BLOCKED_THREADS_MAX, 0]);
        // SAFETY: the ring owns its descriptor, never replaces it, and closes it only when it is dropped.
        let ring = unsafe { AsyncFd::register_with_interest(self, Interest::READABLE) }?;
        let (submitter, submissions) = mpsc::unbounded_channel();
        SUBMITTER.with(|cell| drop(cell.set(Submitter(submitter))));
        tokio::spawn(drive(ring, submissions));
        Ok(())
    }

    fn push(&mut self, mut submission: Submission) {
        let slot = self.free_slots.pop().expect("no more submissions are received than slots are free");
        let entry = submission.entry().user_data(slot as u64);
        self.slots[slot] = Some(submission);
        // SAFETY: the submission owns all that the entry points to. It leaves its slot only with its
        // completion, and dropping the ring waits for that.
        unsafe { self.ring.submission().push(&entry) }.expect("the queue has a place for every slot");
    }

    fn reap(&mut self) {
        for completion in self.ring.completion() {
            let slot = completion.user_data() as usize;
            if let Some(submission) = self.slots[slot].take() {
                self.free_slots.push(slot);
                // SAFETY: the user data names the slot whose entry this completion answers.
                unsafe { submission.complete(completion.result()) };
            }
        }
    }
}

async fn drive(mut ring: AsyncFd<Ring>, mut submissions: mpsc::UnboundedReceiver<Submission>) {
    let mut batch = Vec::with_capacity(IN_FLIGHT_MAX);
    loop {
        let room = ring.get_ref().free_slots.len();
        tokio::select! {
            biased;
            _ = submissions.recv_many(&mut batch, room), if room > 0 => {}
            ready = ring.readable_mut() => match ready {
                Ok(mut ready) => ready.clear_ready(),
                Err(_) => return,
            },
        }
        let ring = ring.get_mut();
        for submission in batch.drain(..) {
            ring.push(submission);
        }
        while !ring.ring.submission().is_empty() {
            // The kernel refuses a batch only while it is short of memory.
            if let Err(error) = ring.ring.submit() {
                tracing::debug!("io_uring did not take a batch: {error}");
                ring.reap();
                tokio::time::sleep(SUBMIT_RETRY).await;
            }
        }
        ring.reap();
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        while self.free_slots.len() < IN_FLIGHT_MAX {
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    // The kernel may still use these buffers, so they must never be freed.
                    return std::mem::forget(std::mem::take(&mut self.slots));
                }
                _ => self.reap(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use super::*;

    /// Reads through the ring itself. Other tests read what they have just written, which the page cache answers
    /// without the ring.
    #[tokio::test]
    async fn a_read_appends_to_its_buffer_and_stops_at_the_end_of_the_file() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"0123456789").unwrap();
        Ring::new().unwrap().serve_this_thread().unwrap();

        let mut buffer = Vec::with_capacity(64);
        buffer.extend(b"ab");
        let read = Operation::Read { file: Arc::new(file.into()), offset: 7, buffer };
        let (Operation::Read { buffer, .. }, bytes) = of_this_thread().unwrap().perform(read).await.unwrap()
        else {
            panic!("an operation keeps its kind")
        };
        assert_eq!((&buffer[..], bytes), (&b"ab789"[..], 3));
    }
}
