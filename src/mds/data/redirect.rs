//! Telling a data server where a writer's call goes now that its handle is out of date.

use fanfs_control::{Directions, Purpose, Redirect, Route};
use fanfs_layout::{DataHandle, Epoch, FileId, Rights, WriterId};

use super::{Access, Answer, Grant, Object, Phase, Segment};
use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;
use crate::quota::Admission;
use crate::state::WriterRights;

/// [`Directions`] before they are signed.
enum Verdict {
    Follow { handle: DataHandle, is_reusable: bool, lost_at: Epoch },
    Stable { lost_at: Epoch },
    Failed,
    Refused,
}

impl Core {
    /// Makes sure that a sealed object has no copy that could lack what a COMMIT is about to vouch for, and yet
    /// stand in for the others one day.
    fn drop_unconfirmed_copies(&mut self, mut object: Object) -> Result<(), FsError> {
        let unconfirmed =
            object.drives_where(|it| it.has_acknowledged_bytes() && it.answer != Answer::Judged);
        if unconfirmed.is_empty() {
            return Ok(());
        }
        let confirmed = object.drives_where(|it| it.is_confirmed() && it.is_durable());
        if confirmed.is_empty()
            || !unconfirmed.iter().all(|&drive| self.cluster.reach(drive, self.now).is_gone())
        {
            return self.recover(object);
        } else if confirmed.len() < object.wanted.min_copies as usize {
            let place = self.cluster.place(
                (&object.wanted, &confirmed),
                object.spot(),
                object.copy_bytes_max(),
                self.now,
            );
            if place.is_ok() {
                self.mover.hurry(object.id);
            }
            return Err(FsError::Wait);
        }
        self.drop_copies(&mut object, &unconfirmed);
        self.put_object(&mut object).map(drop)
    }

    /// The chain that a COMMIT has to reach. There is none unless the segment is open, since a seal syncs.
    fn chain_to_commit(&mut self, handle: &DataHandle) -> Result<Option<Grant>, FsError> {
        let inode = self.tables.inode(handle.file)?;
        let Some(Segment { index, object }) = self.tables.segment(&inode, handle.segment)? else {
            return Ok(None);
        };
        let chain = self.serving_copies(&object);
        match object.phase {
            Phase::Sealed => self.drop_unconfirmed_copies(object).map(|()| None),
            Phase::Open if chain.len() == object.replicas.len() => {
                self.routes(&inode, index, Some(&object), &chain, Rights::WRITE).map(Some)
            }
            Phase::Open | Phase::Sealing => self.recover(object),
        }
    }

    fn redirect_writer(
        &mut self,
        handle: &DataHandle,
        writer: WriterRights,
        purpose: Purpose,
    ) -> Result<Verdict, FsError> {
        let (file, client) = (handle.file, Some(writer.address));
        let lost_at = if writer.lost_at > handle.epoch { writer.lost_at } else { Epoch::default() };
        let (grant, is_reusable) = match purpose {
            Purpose::Read => (self.grant_at(file, handle.range().start, Access::Read { client })?, true),
            Purpose::Commit => match self.chain_to_commit(handle)? {
                Some(chain) => (chain, false),
                None => return Ok(Verdict::Stable { lost_at }),
            },
            Purpose::Write { .. } if !writer.may_write => return Ok(Verdict::Refused),
            Purpose::Write { offset, count } => {
                let inode = self.tables.inode(file)?;
                let admission = self.check_write_fits(&inode, offset..offset.saturating_add(count.into()))?;
                let grant = self.grant(inode, offset, Access::Write { as_root: writer.as_root, client })?;
                self.state.admit_writer((writer.client, file), writer.as_root, grant.drives());
                (grant, admission == Admission::Direct)
            }
        };
        let choices = if purpose == Purpose::Read { grant.routes() } else { &grant.routes()[..1] };
        match choices
            .iter()
            .find(|route| self.cluster.are_connected(handle.drive, route.handle.drive, self.now))
        {
            Some(route) => Ok(Verdict::Follow { handle: route.handle, is_reusable, lost_at }),
            // Only the client can get there.
            None => {
                self.state.recall_layout_of(writer.client, file, self.now);
                Err(FsError::Wait)
            }
        }
    }

    /// For a handle from before this server's start, whose writer is not known. While clients may not have noticed
    /// the restart, it does what its drives would let it do if they had not restarted too.
    fn redirect_survivor(&mut self, handle: &DataHandle) -> Result<Verdict, FsError> {
        let inode = self.tables.inode(handle.file)?;
        let is_unfenced = |Segment { object, .. }: &Segment| {
            Some(object.id) == handle.object && object.phase == Phase::Open && object.epoch <= handle.epoch
        };
        if !self.state.in_grace()
            || !self.tables.segment(&inode, handle.segment)?.as_ref().is_some_and(is_unfenced)
        {
            return Ok(Verdict::Refused);
        }
        let chain = self.chain_to_commit(handle)?.ok_or(FsError::Wait)?;
        // Any drive may have restarted since the last answer.
        Ok(Verdict::Follow { handle: chain.first().handle, is_reusable: true, lost_at: self.cluster.epoch() })
    }

    /// The writer that a handle of this epoch names, if it still is one.
    pub fn writer_of(&self, file: FileId, id: WriterId, granted_at: Epoch) -> Option<WriterRights> {
        self.state.writer_rights(file, id).filter(|_| self.cluster.is_of_this_term(granted_at))
    }

    /// A call with a handle of this writer and epoch is about to leave pages dirty.
    pub fn doubt_writer(&mut self, file: FileId, writer: WriterId, granted_at: Epoch) {
        if !self.cluster.is_of_this_term(granted_at) {
            self.state.doubt_every_writer(file, self.now);
        } else if let Some(writer) = self.writer_of(file, writer, granted_at) {
            self.state.raise_doubt(writer.client, file, self.now);
        }
    }

    fn redirect(&mut self, handle: &DataHandle, id: WriterId, purpose: Purpose) -> Result<Verdict, FsError> {
        let writer = self.writer_of(handle.file, id, handle.epoch);
        let outcome = match writer {
            Some(writer) => self.redirect_writer(handle, writer, purpose),
            None if self.cluster.is_of_this_term(handle.epoch) => Ok(Verdict::Refused),
            None => self.redirect_survivor(handle),
        };
        if let Some(writer) = writer.filter(|_| purpose != Purpose::Read) {
            self.state.note_writing(writer.client, handle.file, self.now);
        }
        let verdict = match outcome {
            Err(FsError::Wait) => return outcome,
            Err(error) => {
                self.tables.undo();
                if error == FsError::Stale { Verdict::Refused } else { Verdict::Failed }
            }
            Ok(verdict) => verdict,
        };
        // A WRITE fails aloud. Any other error has Linux return the layout, and cancel the file's WRITEs.
        let is_silent_failure =
            matches!(verdict, Verdict::Failed) && !matches!(purpose, Purpose::Write { .. });
        if is_silent_failure || matches!(verdict, Verdict::Refused) {
            self.doubt_writer(handle.file, id, handle.epoch);
        }
        Ok(verdict)
    }
}

impl MetadataServer {
    pub(crate) async fn redirect(&self, Redirect { handle, purpose }: Redirect) -> Directions {
        let handle = DataHandle::verify(&handle, &self.data_key);
        let Some((handle, writer)) = handle.and_then(|handle| Some((handle, handle.writer?))) else {
            return Directions::Refused;
        };
        match self.durably(|core| core.redirect(&handle, writer, purpose)).await {
            Ok(Verdict::Follow { handle, is_reusable, lost_at }) => {
                Directions::Follow(Route { handle: self.position(handle, 0).handle, is_reusable, lost_at })
            }
            Ok(Verdict::Stable { lost_at }) => Directions::Stable { lost_at },
            Ok(Verdict::Failed) => Directions::Failed,
            Ok(Verdict::Refused) => Directions::Refused,
            Err(_) => {
                let core = &mut *self.lock();
                if let Some(writer) =
                    core.writer_of(handle.file, writer, handle.epoch).filter(|_| purpose != Purpose::Read)
                {
                    core.state.note_delayed(writer.client, handle.file, core.now);
                }
                Directions::Later
            }
        }
    }
}
