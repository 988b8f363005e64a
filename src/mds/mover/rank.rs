//! How urgently an object needs the mover, and the index of those that do.

use fanfs_control::reports::Backlog;
use fanfs_layout::{Destination, DriveId, ObjectId};
use fanfs_xdr::{xdr_enum, xdr_struct};

use super::goal::Goal;
use crate::cluster::Cluster;
use crate::data::{Cause, Object, Standing};
use crate::error::FsError;
use crate::tables::{Key, Table, Tables};

xdr_enum! {
    /// In the order in which the mover works. The first three have fewer copies than policy asks for.
    #[derive(PartialOrd, Ord)]
    pub enum Rank {
        OneCopy = 0,
        TwoCopies = 1,
        ThreeCopies = 2,
        Undrained = 3,
        Misplaced = 4,
        /// It lacks the cached copy that policy asks for.
        Uncached = 5,
        /// It lacks one for which only `stage` waits.
        Unstaged = 6,
        Lost = 7,
    }
}

xdr_struct! {
    #[derive(Copy)]
    pub struct Chore {
        pub rank: Rank,
        pub object: ObjectId,
    }

    #[derive(Copy, Default)]
    pub struct Tally {
        pub objects: u64,
        pub bytes: u64,
    }
}

/// The first of `drives` in each failure domain.
pub fn one_per_domain(cluster: &Cluster, drives: impl IntoIterator<Item = DriveId>) -> Vec<DriveId> {
    let mut chosen = Vec::new();
    for drive in drives {
        if !chosen.iter().any(|&other| cluster.share_a_domain(drive, other)) {
            chosen.push(drive);
        }
    }
    chosen
}

impl Rank {
    pub fn of(object: &Object, cluster: &Cluster) -> Option<Self> {
        let (goal, is_remote) = (Goal::of(object), object.sound_site().is_some());
        let good = one_per_domain(
            cluster,
            object.durable_drives().into_iter().filter(|&drive| cluster.counts(drive)),
        );
        let is_held =
            || object.replicas.iter().any(|it| it.has_acknowledged_bytes() && cluster.counts(it.drive));
        let is_in_place = || {
            (good.len(), object.replicas.iter().filter(|it| it.is_durable()).count())
                == (goal.copies, goal.copies)
                && good.iter().all(|&drive| cluster.keeps(drive) && cluster.lies_in(drive, goal.zone))
                && goal.upload.is_none()
                && !goal.leaves_remote
        };
        Some(match good.len() {
            _ if object.references == 0 => Self::Misplaced,
            0 if !is_remote && !is_held() => Self::Lost,
            _ if is_in_place() => return Self::of_caches(object, cluster),
            _ if object.is_undrained && !is_remote => Self::Undrained,
            count if count >= goal.copies || is_remote => Self::Misplaced,
            0 | 1 => Self::OneCopy,
            2 => Self::TwoCopies,
            _ => Self::ThreeCopies,
        })
    }

    fn of_caches(object: &Object, cluster: &Cluster) -> Option<Self> {
        let lacking = object.unmet_wishes(cluster).into_iter();
        let rank = lacking
            .map(|wish| if wish.cause == Cause::Policy { Self::Uncached } else { Self::Unstaged })
            .min();
        let is_stray =
            |&drive: &DriveId| object.replica(drive).is_some_and(|it| it.standing == Standing::Current);
        match object.unwished_copies(cluster) {
            copies if copies.iter().any(is_stray) => Some(Self::Misplaced),
            // One that is arriving keeps the object listed, in case of a crash.
            copies => rank.or((!copies.is_empty()).then_some(Self::Unstaged)),
        }
    }

    /// Whether the object has all that policy gives one that is being written. That is no cached copy, and for a bucket
    /// it is the copies on drives from which the upload will be made.
    pub fn has_durable_copies(object: &Object, cluster: &Cluster) -> bool {
        let kept = object.durable_drives().into_iter().filter(|&drive| cluster.counts(drive));
        matches!(object.rank, None | Some(Self::Uncached | Self::Unstaged))
            || matches!(object.wanted.destination, Destination::Bucket(_))
                && one_per_domain(cluster, kept).len() >= Goal::of(object).copies
    }

    /// Whether it has fewer copies than policy asks for, other than by `write: local`.
    pub fn is_short(self) -> bool {
        self < Self::Undrained
    }

    /// Whether `wait` does.
    pub fn is_awaited(self) -> bool {
        self < Self::Unstaged
    }
}

impl Chore {
    fn key(self) -> Key {
        Table::Chore.key().number(self.rank as u32).number(self.object.0)
    }
}

impl Tables {
    pub fn chores(&mut self, after: Option<Chore>, limit: usize) -> Result<Vec<Chore>, FsError> {
        let from =
            after.map_or(Table::Chore.key(), |last| Chore { object: last.object.next(), ..last }.key());
        self.scan(&Table::Chore.key(), &from, limit)
    }

    pub fn tally(&mut self, rank: Rank) -> Result<Tally, FsError> {
        Ok(self.get(&Table::Backlog.key().number(rank as u32))?.unwrap_or_default())
    }

    pub fn index_chore(
        &mut self,
        object: ObjectId,
        old: Option<&Object>,
        new: Option<&Object>,
    ) -> Result<(), FsError> {
        let [old, new] = [old, new].map(|it| Some((it?.rank?, it?.allocated_bytes)));
        for (entry, change) in [(old, -1), (new, 1)].into_iter().filter(|_| old != new) {
            let Some((rank, bytes)) = entry else { continue };
            let (chore, tally) = (Chore { rank, object }, self.tally(rank)?);
            let tally = Tally {
                objects: tally.objects.saturating_add_signed(change),
                bytes: tally.bytes.saturating_add_signed(change * bytes as i64),
            };
            self.put(&Table::Backlog.key().number(rank as u32), &tally);
            if change > 0 { self.put(&chore.key(), &chore) } else { self.delete(&chore.key()) }
        }
        Ok(())
    }

    pub fn backlog(&mut self) -> Result<Backlog, FsError> {
        let mut count = |ranks: &[Rank]| {
            ranks.iter().map(|&rank| Ok(self.tally(rank)?.objects)).sum::<Result<_, FsError>>()
        };
        Ok(Backlog {
            short_of_copies: count(&[Rank::OneCopy, Rank::TwoCopies, Rank::ThreeCopies])?,
            undrained: count(&[Rank::Undrained])?,
            misplaced: count(&[Rank::Misplaced])?,
            uncached: count(&[Rank::Uncached, Rank::Unstaged])?,
            lost: count(&[Rank::Lost])?,
        })
    }
}
