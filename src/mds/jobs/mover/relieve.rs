//! Moving data off a drive that is full or nearly so, while others of its tier have room.

use fanfs_layout::{DriveId, ObjectId};

use super::rebalance::{Balancer, Move, holdings};
use crate::cluster::{ClusterView, Room, Zone};
use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::objects::JOBS_MAX;
use crate::schema::AdminState;

/// The crowded drive whose objects are being looked through, and the last of those.
#[derive(Default)]
pub(super) struct Relief(Option<(DriveId, ObjectId)>);

/// Gives moves for the donor's next objects, and the last of those objects if there may be more.
fn moves_off(tx: &mut Tx, donor: DriveId, after: ObjectId) -> Result<(Vec<Move>, Option<ObjectId>), FsError> {
    let (cluster, mut moves) = (tx.cluster(), Vec::new());
    let Some(zone) =
        cluster.tier_of(donor).map(Zone::Tier).filter(|&zone| cluster.space().room_bytes(zone) > 0)
    else {
        return Ok((moves, None));
    };
    let (held, last) = holdings(tx, donor, after, JOBS_MAX)?;
    let (placer, mut wanted_bytes) = (cluster.placer(), cluster.space().shortfall_bytes(donor));
    for object in held
        .iter()
        .filter(|it| it.is_sealed() && it.priority.is_none() && it.durable_drives().contains(&donor))
    {
        let others = object.drives_where(|it| it.drive != donor && it.is_durable());
        let will_do = |drive| object.replica(drive).is_none() && placer.fits(drive, &others);
        let room = placer.find_room(zone, None, will_do, object.spot(), object.copy_bytes_max());
        if let Some(Room::On(target)) = room.filter(|_| wanted_bytes > 0) {
            wanted_bytes = wanted_bytes.saturating_sub(object.allocated_bytes);
            moves.push((object.id, target));
        }
    }
    Ok((moves, last))
}

fn crowded_drive_from(cluster: &ClusterView, first: DriveId) -> Option<DriveId> {
    let drives = cluster.drives_with(|state| matches!(state, AdminState::Active | AdminState::Filling));
    drives.into_iter().find(|&drive| drive >= first && cluster.space().is_crowded(drive))
}

impl Balancer for Relief {
    /// Goes through the crowded drives in the order of their ids, a page of objects at a time.
    async fn next_moves(&mut self, fs: &FileSystem) -> Result<Option<Vec<Move>>, FsError> {
        let (first, after) = self.0.take().unwrap_or((DriveId(0), ObjectId::default()));
        let Some(donor) = crowded_drive_from(&fs.cluster().view(), first) else { return Ok(None) };
        let after = if donor == first { after } else { ObjectId::default() };
        let (moves, last) = fs.commit(|tx| moves_off(tx, donor, after)).await?;
        self.0 = Some(last.map_or((DriveId(donor.0 + 1), ObjectId::default()), |last| (donor, last)));
        Ok(Some(moves))
    }
}
