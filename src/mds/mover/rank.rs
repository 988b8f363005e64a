//! How urgently an object needs the mover, and the index of those that do.

use crate::control::reports::Backlog;
use crate::layout::{DriveId, ObjectId};
use crate::mds::cluster::Cluster;
use crate::mds::data::{Object, Standing};
use crate::mds::error::FsError;
use crate::mds::tables::{Key, Table, Tables};
use crate::xdr::{xdr_enum, xdr_struct};

xdr_enum! {
    /// In the order in which the mover works. The first three have fewer copies than policy asks for.
    #[derive(PartialOrd, Ord)]
    pub enum Rank {
        OneCopy = 0,
        TwoCopies = 1,
        ThreeCopies = 2,
        Misplaced = 3,
        Lost = 4,
    }
}

xdr_struct! {
    #[derive(Copy)]
    pub struct Chore {
        pub rank: Rank,
        pub object: ObjectId,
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
        let (current, copies) = (object.drives(Standing::Current), object.wanted.copies as usize);
        let good = one_per_domain(cluster, current.iter().copied().filter(|&drive| cluster.counts(drive)));
        let is_held =
            || object.replicas.iter().any(|it| it.has_acknowledged_bytes() && cluster.counts(it.drive));
        Some(match good.len() {
            _ if object.references == 0 => Self::Misplaced,
            0 if !is_held() => Self::Lost,
            count if count >= copies => {
                let is_in_place =
                    object.replicas.len() == copies && good.iter().all(|&drive| cluster.keeps(drive));
                return (!is_in_place).then_some(Self::Misplaced);
            }
            0 | 1 => Self::OneCopy,
            2 => Self::TwoCopies,
            _ => Self::ThreeCopies,
        })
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

    fn chore_count(&mut self, rank: Rank) -> Result<u64, FsError> {
        Ok(self.get(&Table::Backlog.key().number(rank as u32))?.unwrap_or(0))
    }

    pub fn index_chore(
        &mut self,
        object: ObjectId,
        old: Option<Rank>,
        new: Option<Rank>,
    ) -> Result<(), FsError> {
        for (rank, change) in [(old, -1), (new, 1)].into_iter().filter(|_| old != new) {
            let Some(rank) = rank else { continue };
            let (chore, count) =
                (Chore { rank, object }, self.chore_count(rank)?.saturating_add_signed(change));
            self.put(&Table::Backlog.key().number(rank as u32), &count);
            if change > 0 { self.put(&chore.key(), &chore) } else { self.delete(&chore.key()) }
        }
        Ok(())
    }

    pub fn backlog(&mut self) -> Result<Backlog, FsError> {
        let short = [Rank::OneCopy, Rank::TwoCopies, Rank::ThreeCopies].map(|rank| self.chore_count(rank));
        Ok(Backlog {
            short_of_copies: short.into_iter().sum::<Result<_, _>>()?,
            misplaced: self.chore_count(Rank::Misplaced)?,
            lost: self.chore_count(Rank::Lost)?,
        })
    }
}
