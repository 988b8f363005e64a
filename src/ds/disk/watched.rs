//! A disk that cannot take its node down with it.
//!
//! It limits the operations in progress, since threads and rings are shared with the other drives. It
//! notices when they stop completing. And once it is given up, nobody waits for it any more.

use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::Sought;
use fanfs_rpc::Piped;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{Disk, DiskSpace, Durability, FileStatus, IfMissing, Pending};

const OPERATIONS_MAX: u32 = 128;
/// The journal's own operations in flight: a frame and a snapshot, which must not queue behind clients.
const JOURNAL_OPERATIONS_MAX: u32 = 2;
/// The unit in which time is counted, so that a process that was itself suspended does not blame its disk.
const TICK: Duration = Duration::from_millis(250);
const TICKS_TO_PULSE: u32 = 8;
/// By then the pulse has waited for 2 s.
const TICKS_TO_STALL: u32 = 16;
/// How long a disk counts as slow after a stall, which is two minutes.
const SLOW_TICKS: u32 = 480;
const TICKS_TO_HANG: u32 = 32;
const PULSE: &str = "pulse";
static PULSE_DATA: [u8; 4096] = [0; 4096];

/// The error of every operation on a disk that has been given up.
#[derive(Debug, thiserror::Error)]
#[error("the disk has been given up")]
pub struct GivenUp;

#[derive(Clone)]
struct Lane {
    permits: Arc<Semaphore>,
    size: u32,
}

impl Lane {
    fn new(size: u32) -> Self {
        Self { permits: Arc::new(Semaphore::new(size as usize)), size }
    }
}

#[derive(Clone, Copy)]
enum Traffic {
    Objects,
    Journal,
}

struct Watch {
    /// The lane for each kind of [`Traffic`].
    lanes: [Lane; 2],
    /// Whether something has reached the medium since the last tick. What the page cache answers proves nothing.
    has_progressed: AtomicBool,
    has_lost_writes: AtomicBool,
    /// For how many more ticks the disk counts as slow.
    slow_ticks: AtomicU32,
    given_up: CancellationToken,
}

#[derive(Clone)]
pub struct Watched<D> {
    disk: D,
    traffic: Traffic,
    watch: Arc<Watch>,
}

/// A change that the kernel may be working on. If the disk is given up, it runs on and keeps its permit.
struct Underway<'a, T: Send + 'static> {
    change: Option<Pin<Box<dyn Future<Output = T> + Send>>>,
    given_up: &'a CancellationToken,
}

impl<T: Send + 'static> Underway<'_, T> {
    async fn finish(mut self) -> Option<T> {
        let outcome = self.change.as_mut()?.await;
        self.change = None;
        Some(outcome)
    }
}

impl<T: Send + 'static> Drop for Underway<'_, T> {
    fn drop(&mut self) {
        if let Some(change) = self.change.take()
            && self.given_up.is_cancelled()
            && let Ok(runtime) = Handle::try_current()
        {
            fanfs_rt::task::spawn_on(&runtime, change);
        }
    }
}

impl<D: Disk> Watched<D> {
    pub fn new(disk: D) -> Self {
        let watch = Watch {
            lanes: [OPERATIONS_MAX, JOURNAL_OPERATIONS_MAX].map(Lane::new),
            has_progressed: AtomicBool::new(false),
            has_lost_writes: AtomicBool::new(false),
            slow_ticks: AtomicU32::new(0),
            given_up: CancellationToken::new(),
        };
        Self { disk, traffic: Traffic::Objects, watch: Arc::new(watch) }
    }

    pub fn for_journal(&self) -> Self {
        Self { traffic: Traffic::Journal, ..self.clone() }
    }

    pub fn unwatched(&self) -> &D {
        &self.disk
    }

    /// Returns once operations have been pending for 8 s, and nothing has reached the medium.
    pub async fn hang(&self) {
        let pulse_wanted = Notify::new();
        let count_ticks = async {
            let mut ticks = 0;
            while ticks < TICKS_TO_HANG {
                sleep(TICK).await;
                let is_in_use = |lane: &Lane| lane.permits.available_permits() < lane.size as usize;
                let has_progressed = self.watch.has_progressed.swap(false, Ordering::Relaxed);
                ticks = if has_progressed || !self.watch.lanes.iter().any(is_in_use) { 0 } else { ticks + 1 };
                let slow_ticks = self.watch.slow_ticks.load(Ordering::Relaxed).saturating_sub(1);
                self.watch
                    .slow_ticks
                    .store(if ticks >= TICKS_TO_STALL { SLOW_TICKS } else { slow_ticks }, Ordering::Relaxed);
                if ticks == TICKS_TO_PULSE {
                    pulse_wanted.notify_one();
                }
            }
        };
        // One sync of much data can take minutes. A disk that is merely busy takes a small write meanwhile.
        let take_pulses = async {
            loop {
                pulse_wanted.notified().await;
                write_pulse(&self.disk, Durability::Synced).await;
                self.watch.has_progressed.store(true, Ordering::Relaxed);
            }
        };
        tokio::select! {
            biased;
            () = take_pulses => {}
            () = count_ticks => {}
        }
    }

    /// Says whether a pulse has had to wait, now or lately. Only [`Self::hang`] keeps this up to date.
    pub fn is_slow(&self) -> bool {
        self.watch.slow_ticks.load(Ordering::Relaxed) > 0
    }

    /// Gives the pulse its block beforehand, so that it need not wait for the file system's own journal.
    pub async fn prepare_pulse(&self) {
        write_pulse(self, Durability::Cached).await;
    }

    pub fn give_up(&self) {
        self.watch.given_up.cancel();
    }

    /// Waits for the changes that were underway when the disk was given up. Returns false if a sync has failed.
    pub async fn drain(&self) -> bool {
        for lane in &self.watch.lanes {
            drop(lane.permits.acquire_many(lane.size).await);
        }
        !self.watch.has_lost_writes.load(Ordering::SeqCst)
    }

    fn permits(&self) -> &Arc<Semaphore> {
        &self.watch.lanes[self.traffic as usize].permits
    }

    async fn unless_given_up<T>(&self, work: impl Future<Output = Option<io::Result<T>>>) -> io::Result<T> {
        let outcome = self.watch.given_up.run_until_cancelled(work).await;
        outcome.flatten().unwrap_or_else(|| Err(io::Error::other(GivenUp)))
    }

    /// Runs an operation that changes nothing, and so can be dropped.
    async fn ask<T>(&self, question: impl Pending<T>) -> io::Result<T> {
        self.unless_given_up(async {
            let _permit = self.permits().acquire().await.ok()?;
            Some(question.await)
        })
        .await
    }

    async fn change<T: Send + 'static, F: Pending<T> + 'static>(
        &self,
        durability: Durability,
        change: impl FnOnce(D) -> F + Send,
    ) -> io::Result<T> {
        self.unless_given_up(async {
            let permit = self.permits().clone().acquire_owned().await.ok()?;
            // The permit may have come free only because its holder was sent away.
            if self.watch.given_up.is_cancelled() {
                return None;
            }
            let (change, watch) = (change(self.disk.clone()), self.watch.clone());
            let change = Box::pin(async move {
                let outcome = change.await;
                if durability == Durability::Synced {
                    let flag = if outcome.is_ok() { &watch.has_progressed } else { &watch.has_lost_writes };
                    flag.store(true, Ordering::SeqCst);
                }
                drop(permit);
                outcome
            });
            Underway { change: Some(change), given_up: &self.watch.given_up }.finish().await
        })
        .await
    }
}

/// Writes to the disk to see that it answers. A refusal is an answer too.
async fn write_pulse(disk: &impl Disk, durability: Durability) {
    if let Ok(file) = disk.open(PULSE, IfMissing::Create).await {
        let _ = disk.write(&file, 0, vec![Bytes::from_static(&PULSE_DATA)], durability).await;
    }
}

impl<D: Disk> Disk for Watched<D> {
    type File = D::File;

    async fn open(&self, name: &str, if_missing: IfMissing) -> io::Result<D::File> {
        let name = name.to_owned();
        self.change(Durability::Cached, |disk| async move { disk.open(&name, if_missing).await }).await
    }

    async fn read(&self, file: &D::File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        match self.disk.read_cached(file, offset, length) {
            Some(data) => Ok(data),
            // Boxed, so that its state does not enlarge the future of every read.
            None => Box::pin(self.ask(self.disk.read(file, offset, length))).await,
        }
    }

    async fn read_medium(&self, name: &str, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        Box::pin(self.ask(self.disk.read_medium(name, offset, length))).await
    }

    fn pipe(
        &self,
        file: &D::File,
        bytes: Range<u64>,
        checked: Range<u64>,
        is_sound: impl FnMut(&[u8]) -> bool,
    ) -> Option<Piped> {
        self.disk.pipe(file, bytes, checked, is_sound)
    }

    async fn write(
        &self,
        file: &D::File,
        offset: u64,
        chunks: Vec<Bytes>,
        durability: Durability,
    ) -> io::Result<()> {
        let file = file.clone();
        self.change(durability, |disk| async move { disk.write(&file, offset, chunks, durability).await })
            .await
    }

    async fn write_medium(&self, name: &str, offset: u64, chunks: Vec<Bytes>) -> io::Result<bool> {
        let name = name.to_owned();
        self.change(Durability::Cached, |disk| async move { disk.write_medium(&name, offset, chunks).await })
            .await
    }

    async fn truncate(&self, file: &D::File, length: u64) -> io::Result<()> {
        let file = file.clone();
        self.change(Durability::Cached, |disk| async move { disk.truncate(&file, length).await }).await
    }

    async fn allocate(&self, file: &D::File, range: Range<u64>) -> io::Result<()> {
        let file = file.clone();
        self.change(Durability::Cached, |disk| async move { disk.allocate(&file, range).await }).await
    }

    async fn punch(&self, file: &D::File, range: Range<u64>) -> io::Result<()> {
        let file = file.clone();
        self.change(Durability::Cached, |disk| async move { disk.punch(&file, range).await }).await
    }

    fn speculates(&self, allocated_bytes: u64) -> bool {
        self.disk.speculates(allocated_bytes)
    }

    async fn trim(&self, file: &D::File) -> io::Result<()> {
        let file = file.clone();
        self.change(Durability::Cached, |disk| async move { disk.trim(&file).await }).await
    }

    async fn seek(&self, file: &D::File, offset: u64, sought: Sought) -> io::Result<Option<u64>> {
        self.ask(self.disk.seek(file, offset, sought)).await
    }

    async fn sync(&self, file: &D::File) -> io::Result<()> {
        let file = file.clone();
        self.change(Durability::Synced, |disk| async move { disk.sync(&file).await }).await
    }

    async fn write_behind(&self, file: &D::File) -> io::Result<()> {
        self.ask(self.disk.write_behind(file)).await
    }

    fn status(&self, file: &D::File) -> io::Result<FileStatus> {
        self.disk.status(file)
    }

    async fn exists(&self, name: &str) -> io::Result<bool> {
        self.ask(self.disk.exists(name)).await
    }

    async fn names(&self, directory: &str) -> io::Result<Vec<String>> {
        self.ask(self.disk.names(directory)).await
    }

    async fn allocated_bytes(&self, names: Vec<String>) -> io::Result<Vec<Option<u64>>> {
        self.ask(self.disk.allocated_bytes(names)).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        let name = name.to_owned();
        self.change(Durability::Cached, |disk| async move { disk.remove(&name).await }).await
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let (from, to) = (from.to_owned(), to.to_owned());
        self.change(Durability::Synced, |disk| async move { disk.rename(&from, &to).await }).await
    }

    async fn make_directories(&self, names: Vec<String>) -> io::Result<()> {
        self.change(Durability::Cached, |disk| async move { disk.make_directories(names).await }).await
    }

    async fn sync_all(&self) -> io::Result<()> {
        self.change(Durability::Synced, |disk| async move { disk.sync_all().await }).await
    }

    fn space(&self) -> io::Result<DiskSpace> {
        self.disk.space()
    }
}
