//! Holding writers to a limit on bytes, though they write straight to the data servers.
//!
//! A layout lets its client fill a segment unseen. To set that much aside would refuse small files long before a quota
//! is full. So a layout is given while there is any room, and three rules bound what can go beyond:
//!
//! - A file whose latest layouts could fill the room gets the next only once those have been measured.
//! - While open segments could fill the room, their files are measured twice a second.
//! - At the limit, a file that still grows loses its layouts. Its writes then go through this server, which
//!   lets only overwrites pass.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::Totals;
use super::limits::{Covering, Quota};
use crate::layout::{FileId, SegmentIndex};
use crate::mds::MetadataServer;
use crate::mds::core::Core;
use crate::mds::data::Transfer;
use crate::mds::error::FsError;
use crate::mds::mover::OBJECTS_PER_TURN;
use crate::mds::namespace::Inode;
use crate::mds::tables::{Table, Tables};

const ROUND_INTERVAL: Duration = Duration::from_millis(500);
/// For a file that waits for a layout, or whose layouts are being recalled.
const URGENT_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Direct,
    /// Each write has to be checked.
    ThroughServer,
}

struct Writer {
    /// Segments that may be filling. They are forgotten a round after the last, as a sparse file never fills them.
    recent: BTreeSet<SegmentIndex>,
    granted_at: Instant,
    /// At the last look.
    allocated_bytes: u64,
}

/// Its state in memory, as a part of the core. It has at most one entry for each file with an open segment.
#[derive(Default)]
pub struct QuotaState {
    writers: BTreeMap<FileId, Writer>,
    to_measure: BTreeSet<FileId>,
    to_stop: BTreeSet<FileId>,
    /// By quota: what the allocations and copies that are under way may add.
    pledged: BTreeMap<FileId, u64>,
}

/// Room that is set aside until this is dropped.
pub struct Pledge<'a> {
    server: &'a MetadataServer,
    quotas: Covering,
    bytes: u64,
}

impl Drop for Pledge<'_> {
    fn drop(&mut self) {
        for quota in &self.quotas {
            let core = &mut *self.server.lock();
            let left = core.quota.pledged.remove(&quota.folder).unwrap_or(0).saturating_sub(self.bytes);
            core.quota.pledged.extend((left > 0).then_some((quota.folder, left)));
            core.note_progress();
        }
    }
}

impl Tables {
    /// At least and at most how many bytes of `range` take space. Where an object's holes lie is not known here.
    fn stored_within(&mut self, inode: &Inode, range: Range<u64>) -> Result<(u64, u64), FsError> {
        let (body, mut least, mut most) = (inode.file()?, 0, 0);
        let last = body.stripe.segment_at(range.end.saturating_sub(1)).0;
        for index in
            (body.stripe.segment_at(range.start).0..body.segment_limit.min(last + 1)).map(SegmentIndex)
        {
            let Some(segment) = self.segment(inode, index)? else { continue };
            let (start, object) = (body.stripe.range(index).start, segment.object);
            let overlap = range.end.min(start + object.length).saturating_sub(range.start.max(start));
            least += overlap.saturating_sub(object.length.saturating_sub(object.allocated_bytes));
            most += overlap.min(object.allocated_bytes);
        }
        Ok((least, most))
    }

    /// At most how much writing all of `range` adds.
    fn growth(&mut self, inode: &Inode, range: Range<u64>) -> Result<u64, FsError> {
        Ok((range.end - range.start).saturating_sub(self.stored_within(inode, range)?.0))
    }

    /// The least that `quotas` leave: exactly, if it is below `enough`.
    fn byte_room(&mut self, quotas: &[Quota], enough: u64) -> Result<u64, FsError> {
        let mut rooms = quotas.iter().map(|quota| self.room(quota, Totals::of_bytes(enough)));
        rooms.try_fold(u64::MAX, |least, room| Ok(least.min(room?.bytes)))
    }
}

impl Core {
    fn watch(&mut self, inode: &Inode) -> Result<&mut Writer, FsError> {
        let allocated_bytes = inode.file()?.allocated_bytes;
        let writer = Writer { recent: BTreeSet::new(), granted_at: self.now, allocated_bytes };
        Ok(self.quota.writers.entry(inode.id).or_insert(writer))
    }

    /// Before a write layout is given for the segment of `range`.
    pub fn admit_write(&mut self, inode: &Inode, range: Range<u64>) -> Result<Admission, FsError> {
        match self.check_write_fits(inode, range) {
            // Linux 6.12 drops this error when it resends an O_DIRECT write after a recall, and `write` returns 0.
            // That of a WRITE does arrive.
            Err(FsError::OverQuota) if inode.file()?.allocated_bytes > 0 => Ok(Admission::ThroughServer),
            outcome => outcome,
        }
    }

    /// Also notes that the file is being written.
    pub fn check_write_fits(&mut self, inode: &Inode, range: Range<u64>) -> Result<Admission, FsError> {
        let quotas = self.tables.byte_quotas_over(inode)?;
        if quotas.is_empty() {
            return Ok(Admission::Direct);
        }
        let (stripe, now) = (inode.file()?.stripe, self.now);
        let index = stripe.segment_at(range.start);
        let writer = self.watch(inode)?;
        let mut recent = std::mem::take(&mut writer.recent);
        if now >= writer.granted_at + ROUND_INTERVAL {
            recent.clear();
        }
        let mut unfilled = 0;
        for other in std::mem::take(&mut recent) {
            let growth = self.tables.growth(inode, stripe.range(other))?;
            unfilled += growth;
            recent.extend((growth > 0).then_some(other));
        }
        let is_new = !recent.contains(&index);
        self.watch(inode)?.recent = recent;
        let room = self.tables.byte_room(&quotas, unfilled + 1)?;
        if room > unfilled || room > 0 && !is_new {
            let writer = self.watch(inode)?;
            if writer.recent.insert(index) {
                writer.granted_at = now;
            }
            Ok(Admission::Direct)
        } else if self.tables.growth(inode, stripe.range(index))? == 0 && range.end <= stripe.range(index).end
        {
            Ok(Admission::Direct)
        } else if room > 0 {
            self.quota.to_measure.insert(inode.id);
            Err(FsError::Wait)
        } else if self.tables.growth(inode, range)? == 0 {
            Ok(Admission::ThroughServer)
        } else {
            Err(FsError::OverQuota)
        }
    }

    fn pledge(&mut self, inode: &Inode, bytes: u64) -> Result<Covering, FsError> {
        let quotas = self.tables.byte_quotas_over(inode)?;
        for quota in &quotas {
            let with_others =
                bytes.saturating_add(self.quota.pledged.get(&quota.folder).copied().unwrap_or(0));
            match self.tables.byte_room(&[*quota], with_others)? {
                room if room < bytes => return Err(FsError::OverQuota),
                room if room < with_others && bytes > 0 => return Err(FsError::Wait),
                _ => {}
            }
        }
        for quota in &quotas {
            let pledged = self.quota.pledged.entry(quota.folder).or_default();
            *pledged = pledged.saturating_add(bytes);
        }
        Ok(quotas)
    }

    /// Watches `file` if it is under a quota and may be growing. Then gives it, with its quotas.
    fn look_at(&mut self, file: FileId) -> Result<Option<(Inode, Covering)>, FsError> {
        if let Some(inode) =
            self.surviving(file)?.filter(|it| it.file().is_ok_and(|body| body.unsealed_segments > 0))
            && (!self.is_current(&inode) || self.state.has_write_layout(file))
        {
            let quotas = self.tables.byte_quotas_over(&inode)?;
            if !quotas.is_empty() {
                self.watch(&inode)?;
                return Ok(Some((inode, quotas)));
            }
        }
        self.quota.writers.remove(&file);
        Ok(None)
    }

    /// Adds what `files` could still take to the `exposure` of their quotas.
    fn survey(&mut self, files: &[FileId], exposure: &mut BTreeMap<FileId, Exposure>) -> Result<(), FsError> {
        for &file in files {
            let Some((inode, quotas)) = self.look_at(file)? else { continue };
            if !self.state.may_be_written(file) {
                self.quota.to_measure.insert(file);
            }
            let body = inode.file()?;
            let longest = body.stripe.range(SegmentIndex(body.segment_limit.saturating_sub(1)));
            let bytes = (longest.end - longest.start) * u64::from(body.unsealed_segments);
            for quota in quotas {
                let sum =
                    exposure.entry(quota.folder).or_insert(Exposure { quota, bytes: 0, files: Vec::new() });
                sum.bytes = sum.bytes.saturating_add(bytes);
                sum.files.push(file);
            }
        }
        Ok(())
    }

    /// For files that have just been measured.
    fn judge_writers(&mut self, files: &[FileId]) -> Result<(), FsError> {
        let mut is_full = BTreeMap::new();
        for &file in files {
            let Some((inode, quotas)) = self.look_at(file)? else { continue };
            let allocated_bytes = inode.file()?.allocated_bytes;
            let before = std::mem::replace(&mut self.watch(&inode)?.allocated_bytes, allocated_bytes);
            for quota in quotas.into_iter().filter(|_| allocated_bytes > before) {
                let full = match is_full.get(&quota.folder) {
                    Some(&full) => full,
                    None => self.tables.byte_room(&[quota], 1)? == 0,
                };
                is_full.insert(quota.folder, full);
                self.quota.to_stop.extend(full.then_some(file));
            }
        }
        self.note_progress();
        Ok(())
    }

    fn stop_writers(&mut self, files: &[FileId]) -> Result<(), FsError> {
        for &file in files {
            match self.recall_and_seal(file) {
                Err(FsError::Wait) => _ = self.quota.to_stop.insert(file),
                outcome => outcome?,
            }
            self.tables.keep();
        }
        Ok(())
    }
}

/// The open files under a quota, and at most how much they can add.
struct Exposure {
    quota: Quota,
    bytes: u64,
    files: Vec<FileId>,
}

impl MetadataServer {
    async fn pledge(
        &self,
        file: FileId,
        growth: impl Fn(&mut Tables, &Inode) -> Result<u64, FsError>,
    ) -> Result<Pledge<'_>, FsError> {
        let pledge = |core: &mut Core| {
            let inode = core.tables.inode(file)?;
            let is_limited = !core.tables.byte_quotas_over(&inode)?.is_empty();
            let bytes = if is_limited { growth(&mut core.tables, &inode)? } else { 0 };
            Ok(Pledge { server: self, quotas: core.pledge(&inode, bytes)?, bytes })
        };
        self.persist(pledge).await.0
    }

    pub fn pledge_allocation(
        &self,
        file: FileId,
        range: Range<u64>,
    ) -> impl Future<Output = Result<Pledge<'_>, FsError>> {
        self.pledge(file, move |tables, inode| tables.growth(inode, range.clone()))
    }

    pub fn pledge_transfer(&self, transfer: Transfer) -> impl Future<Output = Result<Pledge<'_>, FsError>> {
        let Transfer { source, source_offset: from, target_offset: to, length, .. } = transfer;
        self.pledge(transfer.target, move |tables, target| {
            let source = tables.inode(source)?;
            let (_, brought) = tables.stored_within(&source, from..from + length)?;
            Ok(brought.saturating_sub(tables.stored_within(target, to..to + length)?.0))
        })
    }

    /// One step of the watch, which tells nobody anything and so waits for no commit.
    async fn watch_step<T>(&self, body: impl FnOnce(&mut Core) -> Result<T, FsError>) -> Result<T, FsError> {
        let outcome = self.transact(body).0;
        tokio::task::yield_now().await;
        outcome
    }

    /// Finds the files that were being written before they came under a quota, or before this server started.
    async fn find_arrivals(&self) -> Result<(), FsError> {
        let (known, has_unknown) = {
            let quotas = &mut self.lock().tables.quotas;
            (std::mem::take(&mut quotas.arrivals), std::mem::take(&mut quotas.has_unknown_arrivals))
        };
        let look =
            |core: &mut Core, files: &[FileId]| files.iter().try_for_each(|&it| core.look_at(it).map(drop));
        for files in known.chunks(OBJECTS_PER_TURN) {
            self.watch_step(|core| look(core, files)).await?;
        }
        let prefix = Table::Unsealed.key();
        let mut from = has_unknown.then(|| prefix.clone());
        while let Some(first) = from {
            let page = |core: &mut Core| {
                let files: Vec<FileId> = core.tables.scan(&prefix, &first, OBJECTS_PER_TURN)?;
                look(core, &files).map(|()| files.last().map(|last| prefix.clone().number(last.0 + 1)))
            };
            from = self.watch_step(page).await?;
        }
        Ok(())
    }

    /// Has those files measured that could take a quota beyond its limit.
    async fn survey_writers(&self) -> Result<(), FsError> {
        self.find_arrivals().await?;
        let (files, mut exposure) =
            (Vec::from_iter(self.lock().quota.writers.keys().copied()), BTreeMap::new());
        for files in files.chunks(OBJECTS_PER_TURN) {
            self.watch_step(|core| core.survey(files, &mut exposure)).await?;
        }
        for Exposure { quota, bytes, files } in exposure.into_values() {
            let choose = |core: &mut Core| {
                if core.tables.byte_room(&[quota], bytes)? < bytes {
                    core.quota.to_measure.extend(files);
                }
                Ok(())
            };
            // Its folder may have been removed.
            let _ = self.watch_step(choose).await;
        }
        Ok(())
    }

    async fn measure_writers(&self) -> Result<(), FsError> {
        let files = Vec::from_iter(std::mem::take(&mut self.lock().quota.to_measure));
        for files in files.chunks(OBJECTS_PER_TURN) {
            // A data server that does not answer takes no writes either.
            join_all(
                files.iter().map(|&file| timeout(ROUND_INTERVAL, self.refresh(file))).collect::<Vec<_>>(),
            )
            .await;
            self.watch_step(|core| core.judge_writers(files)).await?;
        }
        let files = Vec::from_iter(std::mem::take(&mut self.lock().quota.to_stop));
        for files in files.chunks(OBJECTS_PER_TURN) {
            self.watch_step(|core| core.stop_writers(files)).await?;
        }
        Ok(())
    }

    /// Runs for as long as the server does. A step that fails has logged why, and comes round again.
    pub(super) async fn watch_writers(&self) {
        let mut next_round = Instant::now();
        loop {
            if Instant::now() >= next_round {
                next_round = Instant::now() + ROUND_INTERVAL;
                let _ = self.survey_writers().await;
            }
            let _ = self.measure_writers().await;
            let has_quotas = self.lock().tables.quota_count() > 0;
            sleep(if has_quotas { URGENT_INTERVAL } else { ROUND_INTERVAL }).await;
        }
    }
}
