//! A payload that goes from the page cache to a socket without being copied.
//!
//! Unlike `sendfile`, a pipe takes hold of the pages before the reply is promised, so sending never comes up short
//! and never waits for a disk. They are still the file's pages: a change to them shows until they have arrived.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

/// The size of a pipe: the most that Linux allows without privileges.
const PIPE_BYTES: usize = 1 << 20;
const PIPES_MAX: usize = 256;
/// The most pipes for another user than root. Once such a user has 64 large pipes, all its new ones are tiny.
const UNPRIVILEGED_PIPES_MAX: usize = 48;
const IDLE_PIPES_MAX: usize = 32;

static IDLE: Mutex<Vec<Pipe>> = Mutex::new(Vec::new());
static PIPE_COUNT: AtomicUsize = AtomicUsize::new(0);
static PIPE_COUNT_MAX: LazyLock<usize> = LazyLock::new(|| {
    let count = if rustix::process::geteuid().is_root() { PIPES_MAX } else { UNPRIVILEGED_PIPES_MAX };
    // A pipe takes two descriptors, and all pipes together at most a sixteenth.
    count.min(crate::net::descriptor_limit() / 32)
});

#[derive(Debug)]
struct Pipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
}

impl Pipe {
    fn new() -> Option<Self> {
        if PIPE_COUNT.load(Ordering::Relaxed) >= *PIPE_COUNT_MAX {
            return None;
        }
        let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        fcntl_setpipe_size(&inlet, PIPE_BYTES).ok()?;
        PIPE_COUNT.fetch_add(1, Ordering::Relaxed);
        Some(Self { outlet, inlet })
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        PIPE_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}

#[derive(Debug)]
pub struct Piped {
    /// The pipe, which is `None` only while this is dropped.
    pipe: Option<Pipe>,
    bytes: usize,
}

impl Piped {
    /// Puts a range of a file in a pipe. Returns `None` if no pipe is to be had, or it cannot take all of the bytes.
    pub fn from_file(file: BorrowedFd, mut offset: u64, bytes: usize) -> Option<Self> {
        if offset as usize % rustix::param::page_size() + bytes > PIPE_BYTES {
            return None;
        }
        let idle = IDLE.lock().pop();
        let pipe = idle.or_else(Pipe::new)?;
        let taken = splice(file, Some(&mut offset), &pipe.inlet, None, bytes, SpliceFlags::NONBLOCK).ok()?;
        (taken == bytes).then_some(Self { pipe: Some(pipe), bytes })
    }

    pub fn remaining(&self) -> usize {
        self.bytes
    }

    /// Sends as much as the socket takes.
    pub fn send(&mut self, socket: BorrowedFd) -> io::Result<usize> {
        let pipe = self.pipe.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        let sent = splice(&pipe.outlet, None, socket, None, self.bytes, SpliceFlags::NONBLOCK)?;
        self.bytes -= sent;
        Ok(sent)
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        if let Some(empty) = self.pipe.take().filter(|_| self.bytes == 0) {
            let mut idle = IDLE.lock();
            if idle.len() < IDLE_PIPES_MAX {
                idle.push(empty);
            }
        }
    }
}
