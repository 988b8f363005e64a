//! The page cache: written bytes are kept until they are known to be stable.
//!
//! A flush sends each dirty page once, and commits once. A page whose WRITE or COMMIT has failed is dirty again, and
//! rests for 30 s. Only fsync looks back and flushes again (Linux's `nfs_file_fsync`, and `nfs_wb_all` for the rest).

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fanfs_mds::harness::writing;
use fanfs_xdr::nfs3::{self, Procedure};
use fanfs_xdr::nfs4::{Stability, Status};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::data_servers::Failure;
use super::layouts::Segment;
use super::{File, Machine};

/// Linux's `vm.dirty_expire_centisecs`.
const DIRTY_EXPIRY: Duration = Duration::from_secs(30);
/// Linux's `vm.dirty_writeback_centisecs`.
const WRITE_BACK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone)]
enum State {
    Dirty(Instant),
    /// The page's WRITE or COMMIT is under way.
    Busy,
    /// The page awaits a COMMIT. This has the layout under which it was written, and the verifier.
    Unstable(Arc<Segment>, [u8; 8]),
}

/// Bytes within one segment.
#[derive(Clone)]
struct Page {
    offset: u64,
    data: Bytes,
    state: State,
}

/// A file's page cache, in which no two pages overlap.
#[derive(Default)]
pub struct Pages {
    list: Mutex<Vec<Page>>,
    changed: Notify,
    /// Why a page was dropped unwritten, until a flush reports it.
    error: Mutex<Option<Status>>,
}

impl Page {
    fn overlaps(&self, range: &Range<u64>) -> bool {
        self.offset < range.end && range.start < self.offset + self.data.len() as u64
    }

    fn is_busy(&self) -> bool {
        matches!(self.state, State::Busy)
    }

    /// The page's parts before and after `range`.
    fn without(&self, range: &Range<u64>) -> impl Iterator<Item = Self> + use<> {
        let within = |offset: u64| offset.saturating_sub(self.offset).min(self.data.len() as u64) as usize;
        let part = |bytes: Range<usize>| Self {
            offset: self.offset + bytes.start as u64,
            data: self.data.slice(bytes),
            state: self.state.clone(),
        };
        [part(0..within(range.start)), part(within(range.end)..self.data.len())]
            .into_iter()
            .filter(|part| !part.data.is_empty())
    }
}

impl Pages {
    async fn until_none(&self, is_in_the_way: impl Fn(&Page) -> bool) {
        loop {
            let changed = pin!(self.changed.notified());
            if !self.list.lock().iter().any(&is_in_the_way) {
                return;
            }
            changed.await;
        }
    }

    pub async fn until_clean(&self) {
        self.until_none(|_| true).await;
    }

    pub fn is_clean(&self) -> bool {
        self.list.lock().is_empty()
    }

    /// Makes some pages busy, and gives them as they were.
    fn take(&self, is_wanted: impl Fn(&State) -> bool) -> Vec<Page> {
        let list = &mut *self.list.lock();
        let wanted = list.iter_mut().filter(|page| is_wanted(&page.state));
        wanted.map(|page| std::mem::replace(page, Page { state: State::Busy, ..page.clone() })).collect()
    }

    /// Ends a busy page's call. Without a state it leaves the cache.
    fn settle(&self, offset: u64, state: Option<State>) {
        let list = &mut *self.list.lock();
        let index = list.iter().position(|page| page.offset == offset).unwrap();
        match state {
            Some(state) => list[index].state = state,
            None => drop(list.remove(index)),
        }
        self.changed.notify_waiters();
    }

    /// Has what is uncommitted written again, as after a restart of the metadata server.
    pub fn forget_verifiers(&self) {
        for page in self.take(|state| matches!(state, State::Unstable(..))) {
            self.settle(page.offset, Some(State::Dirty(Instant::now())));
        }
    }

    fn are_due(&self) -> bool {
        self.list.lock().iter().any(|page| match page.state {
            State::Dirty(since) => since.elapsed() >= DIRTY_EXPIRY,
            State::Unstable(..) | State::Busy => false,
        })
    }
}

impl File {
    /// Writes to the page cache within one segment, as write(2) does, and sends nothing.
    pub async fn buffer(&self, offset: u64, data: &[u8]) {
        let range = offset..offset + data.len() as u64;
        self.pages.until_none(|page| page.is_busy() && page.overlaps(&range)).await;
        let list = &mut *self.pages.list.lock();
        *list = list.iter().flat_map(|page| page.without(&range)).collect();
        list.push(Page { offset, data: Bytes::copy_from_slice(data), state: State::Dirty(Instant::now()) });
    }

    /// Writes and sends `data`. An unstable write is sent at once, as under memory pressure, and may be dirty again
    /// afterwards. A stable one is as with O_SYNC.
    pub async fn write(&self, offset: u64, data: &[u8], stable: Stability) {
        self.buffer(offset, data).await;
        self.write_dirty(stable).await;
        if stable != Stability::Unstable {
            self.sync_data().await;
        }
    }

    /// Sends a page, and returns what has become of it.
    async fn send(
        &self,
        Page { offset, data, .. }: &Page,
        stable: Stability,
    ) -> Result<Option<State>, Status> {
        let (offset, count) = (*offset, data.len() as u32);
        if let Some(segment) = self.segment(offset, true).await? {
            let arguments = |handle| nfs3::WriteArgs { handle, offset, count, stable, data: data.clone() };
            match self.call_segment::<_, nfs3::WriteOk>(&segment, Procedure::Write, arguments).await {
                Ok(written) if written.count == 0 => return Err(Status::Io),
                Ok(written) => {
                    assert!(written.count == count && written.committed >= stable);
                    return Ok(match written.committed {
                        Stability::Unstable if segment.is_valid() => {
                            Some(State::Unstable(segment, written.verifier))
                        }
                        Stability::Unstable => Some(State::Dirty(Instant::now())),
                        Stability::DataSync | Stability::FileSync => None,
                    });
                }
                Err(Failure::NeverConnected) => {}
                Err(_) => return Ok(Some(State::Dirty(Instant::now()))),
            }
        }
        let written = self.call(|stateid| writing(stateid, offset, data)).await?;
        assert_eq!((written.count, written.committed), (count, Stability::FileSync));
        Ok(None)
    }

    async fn write_dirty(&self, stable: Stability) {
        let send = async |page: Page| {
            let state = self.send(&page, stable).await.unwrap_or_else(|error| {
                debug!("{:?} drops the page at {:#x}: {error:?}", self.machine.host, page.offset);
                *self.pages.error.lock() = Some(error);
                None
            });
            self.pages.settle(page.offset, state);
        };
        join_all(self.pages.take(|state| matches!(state, State::Dirty(_))).into_iter().map(send)).await;
    }

    async fn commit_segment(&self, segment: Arc<Segment>, pages: Vec<(u64, [u8; 8])>) {
        let mut verifier = None;
        if !segment.is_forgotten() {
            let arguments = |handle| nfs3::CommitArgs { handle, offset: 0, count: 0 };
            let committed =
                self.call_segment::<_, nfs3::CommitOk>(&segment, Procedure::Commit, arguments).await;
            verifier = committed.ok().map(|committed| committed.verifier);
        }
        for (offset, written_with) in pages {
            let is_lost = verifier != Some(written_with);
            if is_lost {
                debug!("{:?} will write {offset:#x} again", self.machine.host);
            }
            self.pages.settle(offset, is_lost.then(|| State::Dirty(Instant::now())));
        }
    }

    /// Sends one COMMIT for each segment that has unstable pages.
    pub(super) async fn commit(&self) {
        let mut by_segment: Vec<(Arc<Segment>, Vec<_>)> = Vec::new();
        for page in self.pages.take(|state| matches!(state, State::Unstable(..))) {
            let State::Unstable(segment, verifier) = page.state else { unreachable!() };
            match by_segment.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &segment)) {
                Some((_, pages)) => pages.push((page.offset, verifier)),
                None => by_segment.push((segment, vec![(page.offset, verifier)])),
            }
        }
        join_all(by_segment.into_iter().map(|(segment, pages)| self.commit_segment(segment, pages))).await;
    }

    async fn write_back(&self) {
        self.pages.until_none(Page::is_busy).await;
        let fits_one_call = self.pages.list.lock().len() == 1;
        self.write_dirty(if fits_one_call { Stability::FileSync } else { Stability::Unstable }).await;
        self.commit().await;
        self.pages.until_none(Page::is_busy).await;
    }

    /// Flushes as `close` and an unlock do. Pages may be dirty when it succeeds.
    pub(super) async fn flush(&self) -> Result<(), Status> {
        if !self.pages.is_clean() {
            self.write_back().await;
            self.commit_layouts().await;
        }
        self.pages.error.lock().take().map_or(Ok(()), Err)
    }

    pub fn is_clean(&self) -> bool {
        self.pages.is_clean()
    }

    pub fn has_pages_in(&self, offset: u64, length: u64) -> bool {
        self.pages.list.lock().iter().any(|page| page.overlaps(&(offset..offset + length)))
    }

    /// Does what fdatasync does, which tells the metadata server nothing.
    pub async fn sync_data(&self) {
        while !self.pages.is_clean() {
            self.write_back().await;
        }
        assert_eq!(self.pages.error.lock().take(), None, "fsync fails");
    }

    /// Does what fsync does.
    pub async fn sync(&self) {
        let has_pages = !self.pages.is_clean();
        self.sync_data().await;
        if has_pages {
            self.commit_layouts().await;
        }
    }
}

impl Machine {
    /// Syncs every file that it has open.
    pub async fn sync_all(&self) {
        let files: Vec<_> = self.open_files.lock().values().cloned().collect();
        join_all(files.iter().map(|file| file.sync_data())).await;
    }

    /// Syncs the file that it last opened by this path, if that is still open.
    pub async fn sync_path(&self, path: &str) {
        let file = self.open_files.lock().values().find(|file| *file.path.lock() == path).cloned();
        if let Some(file) = file {
            file.sync_data().await;
        }
    }

    /// The kernel's flusher thread.
    pub(super) async fn write_back_regularly(self: Arc<Self>) {
        loop {
            sleep(WRITE_BACK_INTERVAL).await;
            let due: Vec<_> =
                self.open_files.lock().values().filter(|it| it.pages.are_due()).cloned().collect();
            for file in due {
                fanfs_rt::task::spawn(async move { file.write_back().await });
            }
        }
    }
}
