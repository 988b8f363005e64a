//! What follows from a replica that is damaged or out of reach.

use fanfs_layout::{DriveId, FileId, ObjectId, Rights, SegmentIndex};
use fanfs_rt::clock;
use tracing::{error, warn};

use super::Objects;
use super::grant::Grant;
use super::replicas::{is_lost, serving_replicas};
use super::segments::{Segment, segment, segments_in};
use crate::error::FsError;
use crate::schema::{Answer, Inode, Object, Phase, Replica};

impl Objects<'_, '_> {
    /// Takes a replica out of use that has been found missing, short or unreadable.
    pub fn mark_corrupt(&mut self, id: ObjectId, drive: DriveId) -> Result<(), FsError> {
        if self.txn.find_object(id)?.is_none() || !self.update(id, |it| it.mark_corrupt(drive))? {
            return Ok(());
        }
        let (object, copy) = (self.txn.object(id)?, self.cluster.describe(drive));
        let (inode, left) = (object.owner.file.0, object.drives_where(Replica::has_acknowledged_bytes).len());
        if left == 0 && object.sound_site().is_none() {
            self.txn.on_commit(move || error!(inode, object = %id, "data is lost: the last copy, on {copy}, is missing or damaged"));
            self.extend_into(&object)?;
        } else {
            self.txn.on_commit(
                move || warn!(inode, object = %id, left, "the copy on {copy} is missing or damaged"),
            );
        }
        self.wake_mover();
        self.txn.note_progress();
        self.finish_seal(id)
    }

    /// Makes a file reach into a lost object, which had bytes of which this server may never have heard. If the file
    /// ended before it, a reader would take the rest for the whole.
    fn extend_into(&mut self, object: &Object) -> Result<(), FsError> {
        let file = object.owner.file;
        if !object.is_sealed()
            && self.txn.find_inode(file)?.is_some_and(|inode| object.lies_beyond(inode.size()))
        {
            let inode = self.txn.inode_mut(file)?;
            inode.file_mut()?.size = object.start() + 1;
            inode.note_change(clock::now());
        }
        Ok(())
    }

    /// Fails while the file may go on in an open segment whose drives have all failed.
    pub fn check_end_is_known(&mut self, inode: &Inode) -> Result<(), FsError> {
        let last = inode.file()?.stripe.segment_at(inode.size()).0;
        let hides_end = |object: &Object| {
            !object.is_sealed() && object.lies_beyond(inode.size()) && is_lost(object, &self.cluster)
        };
        if segments_in(self.txn, inode, last..u32::MAX, usize::MAX)?.iter().any(|it| hides_end(&it.object)) {
            Err(FsError::Io)
        } else {
            Ok(())
        }
    }

    /// Sets going whatever helps an object that cannot be used as it is. The error says whether waiting is of use.
    pub fn recover<T>(&mut self, id: ObjectId) -> Result<T, FsError> {
        let object = self.txn.object(id)?;
        if is_lost(&object, &self.cluster) {
            return Err(FsError::Io);
        }
        match object.phase {
            Phase::Open => self.update(id, |it| it.seal_if_broken())?,
            Phase::Sealing
                if object.replicas.iter().any(|replica| matches!(replica.answer, Answer::Heard(_))) =>
            {
                self.finish_seal(id)?
            }
            Phase::Sealing | Phase::Sealed => self.update(id, |it| it.fall_back())?,
        }
        Err(self.txn.commit_then_retry())
    }

    /// Makes sure that a sealed object has no replica that could lack what a COMMIT is about to vouch for, and yet
    /// stand in for the others one day.
    fn drop_unconfirmed_replicas(&mut self, object: &Object) -> Result<(), FsError> {
        let unconfirmed =
            object.drives_where(|it| it.has_acknowledged_bytes() && it.answer != Answer::Verified);
        if unconfirmed.is_empty() {
            return Ok(());
        }
        let confirmed = object.drives_where(|it| it.is_confirmed() && it.is_durable());
        if confirmed.is_empty() || !unconfirmed.iter().all(|&drive| self.cluster.liveness(drive).is_gone()) {
            return self.recover(object.id);
        }
        if confirmed.len() < object.wanted.min_copies as usize {
            let has_partner = self
                .cluster
                .placer()
                .place(&object.wanted, &confirmed, object.spot(), object.copy_bytes_max())
                .is_ok();
            return Err(if has_partner { self.hurry(object.id) } else { FsError::Wait });
        }
        self.update(object.id, |it| it.drop_replicas(&unconfirmed))
    }

    /// Gives the chain that a COMMIT has to reach. There is none unless the segment is open, since a seal syncs.
    pub fn chain_to_commit(&mut self, file: FileId, index: SegmentIndex) -> Result<Option<Grant>, FsError> {
        let inode = self.txn.inode(file)?;
        let Some(Segment { object, .. }) = segment(self.txn, &inode, index)? else { return Ok(None) };
        let chain = serving_replicas(&object, &self.cluster);
        match object.phase {
            Phase::Sealed => self.drop_unconfirmed_replicas(&object).map(|()| None),
            Phase::Open if chain.len() == object.replicas.len() => {
                self.routes(&inode, index, Some(&object), &chain, Rights::WRITE).map(Some)
            }
            Phase::Open | Phase::Sealing => self.recover(object.id),
        }
    }
}
