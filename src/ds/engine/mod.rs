//! Where calls run, and how they reach the kernel.
//!
//! There is one worker thread for each core, with its own single-threaded runtime and io_uring. A
//! connection stays on one worker, so a cached READ never changes threads. A thread without a ring hands
//! its file I/O to a pool of threads instead: that is the whole of the fallback engine, and it is also
//! how control messages, which arrive outside the workers, reach the disk.

mod operation;
mod ring;

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::Context;
use fanfs_config::Engine;
use tokio::runtime::{self, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::operation::{Durability, Operation, read_from_cache};
use self::ring::Ring;

/// How many operations of one worker may wait for the disk at once. Well above what one drive may
/// have in progress, so that a drive that hangs leaves threads for the others.
const BLOCKED_THREADS_MAX: u32 = 512;

/// Carries out `operation`, and returns it with the count of bytes that it moved.
pub async fn perform(mut operation: Operation) -> io::Result<(Operation, usize)> {
    match ring::of_this_thread() {
        Some(ring) => ring.perform(operation).await,
        None => blocking(move || operation.run().map(|bytes| (operation, bytes))).await,
    }
}

/// Runs a system call that may wait for the disk, and is too rare to be worth a place in the ring.
pub async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(call).await?
}

struct Worker {
    runtime: Handle,
    /// A token that each task on this worker clones, so that its reference count tells how busy the worker is.
    load: Arc<()>,
    /// The worker's thread, or `None` if the runtime is borrowed.
    thread: Option<JoinHandle<()>>,
}

/// The threads that serve clients. Dropping this ends them and every task on them.
pub struct Workers {
    workers: Vec<Worker>,
    uses_rings: bool,
    stop: DropGuard,
}

impl Workers {
    pub fn start(engine: Engine) -> anyhow::Result<Self> {
        let count = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let mut rings = rings_for(engine, count, Ring::new)?;
        let uses_rings = !rings.is_empty();
        let stop = CancellationToken::new();
        let guard = stop.clone().drop_guard();
        let workers = (0..count)
            .map(|index| Worker::start(index, rings.pop(), stop.clone()))
            .collect::<io::Result<_>>()
            .context("cannot start the data server's threads")?;
        Ok(Self { workers, uses_rings, stop: guard })
    }

    /// Makes workers without threads: every task runs on the caller's runtime, whose clock may be paused.
    #[cfg(any(test, feature = "sim"))]
    pub fn on_this_runtime() -> Self {
        let worker = Worker { runtime: Handle::current(), load: Arc::new(()), thread: None };
        Self { workers: vec![worker], uses_rings: false, stop: CancellationToken::new().drop_guard() }
    }

    /// The engine's name, as the configuration spells it.
    pub fn engine_name(&self) -> &'static str {
        if self.uses_rings { "io_uring" } else { "threads" }
    }

    pub fn runtimes(&self) -> Vec<Handle> {
        self.workers.iter().map(|worker| worker.runtime.clone()).collect()
    }

    /// Runs a long-lived task on the worker that has the fewest.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(worker) = self.workers.iter().min_by_key(|worker| Arc::strong_count(&worker.load)) {
            let (load, stop) = (worker.load.clone(), self.stop.token().clone());
            fanfs_rt::task::spawn_on(&worker.runtime, async move {
                stop.run_until_cancelled(task).await;
                drop(load);
            });
        }
    }

    /// Stops the workers, and returns once none touches a file any more.
    pub async fn stop(self) -> io::Result<()> {
        drop(self.stop);
        for thread in self.workers.into_iter().filter_map(|worker| worker.thread) {
            blocking(move || thread.join().map_err(|_| io::Error::other("a worker panicked"))).await?;
        }
        Ok(())
    }
}

/// Creates an io_uring for each worker, or none at all if threads are to do the I/O.
fn rings_for(
    engine: Engine,
    count: usize,
    new_ring: impl Fn() -> io::Result<Ring>,
) -> anyhow::Result<Vec<Ring>> {
    let rings = || (0..count).map(|_| new_ring()).collect::<io::Result<Vec<_>>>();
    match engine {
        Engine::Threads => Ok(Vec::new()),
        Engine::IoUring => rings().context("io_uring is not available here; set `engine: threads`"),
        Engine::Auto => Ok(rings().unwrap_or_else(|error| {
            tracing::warn!(
                "io_uring is not available ({error}), so file I/O falls back to threads; \
                 the usual causes are a container's seccomp profile and kernel.io_uring_disabled"
            );
            Vec::new()
        })),
    }
}

impl Worker {
    fn start(index: usize, ring: Option<Ring>, stop: CancellationToken) -> io::Result<Self> {
        let (started, start) = std::sync::mpsc::channel();
        let thread = thread::Builder::new().name(format!("ds-worker-{index}")).spawn(move || {
            let runtime = Self::runtime(ring);
            match runtime {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    runtime.block_on(stop.cancelled());
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        let runtime = start.recv().map_err(io::Error::other)??;
        Ok(Self { runtime, load: Arc::new(()), thread: Some(thread) })
    }

    fn runtime(ring: Option<Ring>) -> io::Result<runtime::Runtime> {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("ds-disk")
            .max_blocking_threads(BLOCKED_THREADS_MAX as usize)
            .build()?;
        if let Some(ring) = ring {
            let _context = runtime.enter();
            ring.serve_this_thread()?;
        }
        Ok(runtime)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_auto_falls_back_when_io_uring_is_forbidden() {
        let forbidden = || Err(io::ErrorKind::PermissionDenied.into());
        assert!(rings_for(Engine::Auto, 2, forbidden).unwrap().is_empty());
        let error = rings_for(Engine::IoUring, 2, forbidden).err().unwrap();
        assert!(format!("{error:#}").contains("permission denied"), "{error:#}");
    }
}
