//! Moving data off a drive that is full or nearly so, while others of its tier have room.

use fanfs_layout::{DriveId, ObjectId};

use super::JOBS_MAX;
use super::rebalance::{Move, Moves};
use crate::cluster::{Duty, Room, Zone};
use crate::core::Core;
use crate::error::FsError;

/// The crowded drive whose objects are being looked through, and the last of those.
#[derive(Default)]
pub struct Relief(Option<(DriveId, ObjectId)>);

impl Core {
    /// Moves for the donor's next objects, and the last of those objects if there may be more.
    fn moves_off(
        &mut self,
        donor: DriveId,
        after: ObjectId,
    ) -> Result<(Vec<Move>, Option<ObjectId>), FsError> {
        let Some(tier) = self.cluster.tier_of(donor).cloned() else { return Ok((Vec::new(), None)) };
        let (zone, mut moves) = (Zone::Tier(&tier), Vec::new());
        if self.cluster.room_bytes(zone, self.now) == 0 {
            return Ok((moves, None));
        }
        let (held, last) = self.tables.holdings(donor, after, JOBS_MAX)?;
        let mut wanted_bytes = self.cluster.shortfall_bytes(donor);
        for object in held
            .iter()
            .filter(|it| it.is_sealed() && it.rank.is_none() && it.durable_drives().contains(&donor))
        {
            let others = object.drives_where(|it| it.drive != donor && it.is_durable());
            let will_do =
                |drive| object.replica(drive).is_none() && self.cluster.fits(drive, &others, self.now);
            let room = self.cluster.find_room(
                (zone, None),
                will_do,
                (object.spot(), object.copy_bytes_max()),
                self.now,
            );
            if let Some(Room::On(target)) = room.filter(|_| wanted_bytes > 0) {
                wanted_bytes = wanted_bytes.saturating_sub(object.allocated_bytes);
                moves.push((object.id, target));
            }
        }
        Ok((moves, last))
    }

    /// Goes through the crowded drives in the order of their ids, a page of objects at a time.
    pub(super) fn next_relief(&mut self) -> Result<Moves, FsError> {
        let (first, after) = self.mover.relief.0.take().unwrap_or((DriveId(0), ObjectId::default()));
        let mut drives =
            self.cluster.drives_with(|duty| matches!(duty, Duty::Active | Duty::Filling)).into_iter();
        let Some(donor) = drives.find(|&drive| drive >= first && self.cluster.is_crowded(drive, self.now))
        else {
            return Ok((Vec::new(), false));
        };
        let (moves, last) =
            self.moves_off(donor, if donor == first { after } else { ObjectId::default() })?;
        self.mover.relief.0 =
            Some(last.map_or((DriveId(donor.0 + 1), ObjectId::default()), |last| (donor, last)));
        Ok((moves, true))
    }
}
