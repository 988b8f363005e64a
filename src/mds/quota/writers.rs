//! Holding writers to a limit on bytes, though they write straight to the data servers.
//!
//! A layout lets its client fill a segment unseen. To set that much aside would refuse small files long before a quota
//! is full. So each file gets layouts while its own could not fill the room, and otherwise writes through this server,
//! which lets only overwrites pass at the limit. An older Linux keeps its layouts, and has those writes redirected.
//! Two rules bound what many files together can take beyond it:
//!
//! - While open segments could fill the room, the [`watch`](super::watch) measures their files twice a second.
//! - At the limit, a file that still grows is sealed. Each of its writes is then redirected, and checked.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use fanfs_layout::SegmentIndex;
use tokio::time::Instant;

use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;
use crate::tables::Tables;

pub const ROUND_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Direct,
    /// Each write has to be checked.
    ThroughServer,
}

pub struct Writer {
    /// Segments that may be filling. They are forgotten once the file has rested for a round, as a sparse file never
    /// fills them.
    recent: BTreeSet<SegmentIndex>,
    /// When it last got a new segment, or was seen to grow.
    active_at: Instant,
    /// At the last look.
    allocated_bytes: u64,
}

impl Writer {
    /// Says whether the file has grown.
    pub(super) fn note_measured(&mut self, allocated_bytes: u64, now: Instant) -> bool {
        let has_grown = allocated_bytes > std::mem::replace(&mut self.allocated_bytes, allocated_bytes);
        if has_grown {
            self.active_at = now;
        }
        has_grown
    }
}

impl Tables {
    /// At least and at most how many bytes of `range` take space. Where an object's holes lie is not known here.
    pub(super) fn stored_within(&mut self, inode: &Inode, range: Range<u64>) -> Result<(u64, u64), FsError> {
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
    pub(super) fn growth(&mut self, inode: &Inode, range: Range<u64>) -> Result<u64, FsError> {
        Ok((range.end - range.start).saturating_sub(self.stored_within(inode, range)?.0))
    }
}

impl Core {
    pub(super) fn watch(&mut self, inode: &Inode) -> Result<&mut Writer, FsError> {
        let allocated_bytes = inode.file()?.allocated_bytes;
        let writer = Writer { recent: BTreeSet::new(), active_at: self.now, allocated_bytes };
        Ok(self.quota.writers.entry(inode.id).or_insert(writer))
    }

    /// Before a write layout is given for the segment of `range`.
    pub fn admit_write(&mut self, inode: &Inode, range: Range<u64>) -> Result<Admission, FsError> {
        match self.check_write_fits(inode, range) {
            // Linux 6.12 drops this error when it resends an O_DIRECT write after a recall, and `write` returns 0.
            // That of a WRITE does arrive.
            Err(FsError::OverQuota) if inode.file()?.allocated_bytes > 0 => Ok(Admission::ThroughServer),
            // A data server could only answer EIO at the limit, where this server answers EDQUOT.
            Ok(Admission::Direct) if self.could_overshoot(inode)? => Ok(Admission::ThroughServer),
            outcome => outcome,
        }
    }

    /// Whether the file's latest segments could take more than its quotas leave.
    fn could_overshoot(&mut self, inode: &Inode) -> Result<bool, FsError> {
        let Some(recent) = self.quota.writers.get(&inode.id).map(|writer| writer.recent.clone()) else {
            return Ok(false);
        };
        let mut unfilled = 0;
        for index in recent {
            unfilled += self.tables.growth(inode, inode.file()?.stripe.range(index))?;
        }
        let quotas = self.tables.byte_quotas_over(inode)?;
        Ok(self.tables.byte_room(&quotas, unfilled)? < unfilled)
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
        if now >= writer.active_at + ROUND_INTERVAL {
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
                writer.active_at = now;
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
}
