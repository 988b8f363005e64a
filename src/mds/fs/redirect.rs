//! Telling a data server where a writer's call goes now that its handle is out of date.

use fanfs_control::Purpose;
use fanfs_layout::{DataHandle, Epoch, FileId, WriterId};

use super::transaction::Tx;
use crate::error::FsError;
use crate::objects::{Access, Segment, segment};
use crate::quota::Admission;
use crate::schema::Phase;
use crate::state::WriterRights;
use crate::txn::{Lock, Mode};

/// [`fanfs_control::Directions`] before they are signed.
pub enum Redirection {
    Follow { handle: DataHandle, is_reusable: bool, lost_at: Epoch },
    Stable { lost_at: Epoch },
    Failed,
    Refused,
}

impl Tx<'_, '_> {
    fn redirect_writer(
        &mut self,
        handle: &DataHandle,
        writer: WriterRights,
        purpose: Purpose,
    ) -> Result<Redirection, FsError> {
        let (file, client) = (handle.file, Some(writer.address));
        let lost_at = if writer.lost_at > handle.epoch { writer.lost_at } else { Epoch::default() };
        let (grant, is_reusable) = match purpose {
            Purpose::Read => (self.grant(file, handle.range().start, Access::Read { client })?, true),
            Purpose::Commit => match self.objects().chain_to_commit(file, handle.segment)? {
                Some(chain) => (chain, false),
                None => return Ok(Redirection::Stable { lost_at }),
            },
            Purpose::Write { .. } if !writer.may_write => return Ok(Redirection::Refused),
            Purpose::Write { offset, count } => {
                let inode = self.inode_for_update(file)?;
                let admission = self.fs.quotas.admit_write(
                    self.txn,
                    &inode,
                    offset..offset.saturating_add(count.into()),
                )?;
                let grant = self.grant(file, offset, Access::Write { as_root: writer.as_root, client })?;
                self.state().admit_writer(writer.client, file, writer.as_root, grant.drives())?;
                (grant, admission == Admission::Direct)
            }
        };
        let (choices, cluster, now) = (
            if purpose == Purpose::Read { grant.routes() } else { &grant.routes()[..1] },
            self.cluster(),
            self.now(),
        );
        if let Some(route) =
            choices.iter().find(|route| cluster.are_connected(handle.drive, route.handle.drive))
        {
            return Ok(Redirection::Follow { handle: route.handle, is_reusable, lost_at });
        }
        // Only the client can get there.
        self.file_state_mut(file)?.recall_layout_of(writer.client, now);
        Err(self.commit_then_retry())
    }

    /// Redirects a handle from before this server's start, whose writer is not known. While clients may not have
    /// noticed the restart, it does what its drives would let it do if they had not restarted too.
    fn redirect_survivor(&mut self, handle: &DataHandle) -> Result<Redirection, FsError> {
        let inode = self.inode(handle.file)?;
        let is_unfenced = |Segment { object, .. }: Segment| {
            Some(object.id) == handle.object && object.phase == Phase::Open && object.epoch <= handle.epoch
        };
        if !self.fs.state.grace().lasts()
            || !segment(self.txn, &inode, handle.segment)?.is_some_and(is_unfenced)
        {
            return Ok(Redirection::Refused);
        }
        let chain = self.objects().chain_to_commit(handle.file, handle.segment)?.ok_or(FsError::Wait)?;
        // Any drive may have restarted since the last answer.
        Ok(Redirection::Follow {
            handle: chain.first().handle,
            is_reusable: true,
            lost_at: self.db().epochs().current(),
        })
    }

    /// Gives the writer that a handle of this epoch names, if it still is one.
    pub fn writer_of(
        &mut self,
        file: FileId,
        id: WriterId,
        granted_at: Epoch,
    ) -> Result<Option<WriterRights>, FsError> {
        Ok(self.file_state(file)?.writer_rights(id).filter(|_| self.fs.cluster.is_of_this_term(granted_at)))
    }

    /// Notes that a call with a handle of this writer and epoch is about to leave pages dirty.
    pub fn doubt_writer(&mut self, file: FileId, writer: WriterId, granted_at: Epoch) -> Result<(), FsError> {
        let now = self.now();
        if !self.fs.cluster.is_of_this_term(granted_at) {
            self.file_state_mut(file)?.doubt_every_writer(now);
        } else if let Some(writer) = self.writer_of(file, writer, granted_at)? {
            self.file_state_mut(file)?.raise_doubt(writer.client, now);
        }
        Ok(())
    }

    pub fn redirect(
        &mut self,
        handle: &DataHandle,
        id: WriterId,
        purpose: Purpose,
    ) -> Result<Redirection, FsError> {
        self.lock(Lock::File(handle.file), Mode::Exclusive)?;
        let (writer, now) = (self.writer_of(handle.file, id, handle.epoch)?, self.now());
        let outcome = match writer {
            Some(writer) => self.redirect_writer(handle, writer, purpose),
            None if self.fs.cluster.is_of_this_term(handle.epoch) => Ok(Redirection::Refused),
            None => self.redirect_survivor(handle),
        };
        let redirection = match outcome {
            Err(FsError::Wait | FsError::Restart) => return outcome,
            Err(error) => {
                self.discard_changes();
                if error == FsError::Stale { Redirection::Refused } else { Redirection::Failed }
            }
            Ok(redirection) => redirection,
        };
        if let Some(writer) = writer.filter(|_| purpose != Purpose::Read) {
            self.file_state_mut(handle.file)?.note_writing(writer.client, now);
        }
        // A WRITE fails aloud. Any other error has Linux return the layout, and cancel the file's WRITEs.
        let is_silent_failure =
            matches!(redirection, Redirection::Failed) && !matches!(purpose, Purpose::Write { .. });
        if is_silent_failure || matches!(redirection, Redirection::Refused) {
            self.doubt_writer(handle.file, id, handle.epoch)?;
        }
        Ok(redirection)
    }
}
