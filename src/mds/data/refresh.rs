//! Asking the data servers about a file that may have been written.
//!
//! LAYOUTCOMMIT is no substitute: fdatasync sends none, and a late one can follow a truncate. So its
//! figures are never used, and it only prompts the question.

use std::collections::BTreeMap;

use fanfs_control::{BATCH_MAX, DriveReply, FileEnd, FindEnd, LEASE, Link, ObjectState, Probe};
use fanfs_layout::{DriveId, FileId};
use futures_util::future::try_join_all;

use super::activity::Moment;
use super::{Object, Segment};
use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;

/// Some of a file's objects, as one drive has them.
struct Question {
    link: Link,
    drive: DriveId,
    objects: Vec<Object>,
}

impl Question {
    async fn ask(&self) -> Result<Vec<(DriveId, &Object, ObjectState)>, FsError> {
        let drive = self.drive;
        let probe =
            Probe { drive, objects: self.objects.iter().map(|object| object.target(drive)).collect() };
        match tokio::time::timeout(LEASE, self.link.call(&probe)).await {
            Ok(Ok(DriveReply::Objects(states))) if states.len() == self.objects.len() => {
                Ok(self.objects.iter().zip(states.0).map(|(object, state)| (drive, object, state)).collect())
            }
            _ => Err(FsError::Wait),
        }
    }
}

impl Core {
    /// Whether the inode's size and times include every write that a client has finished.
    pub fn is_current(&self, inode: &Inode) -> bool {
        !inode.file().is_ok_and(|body| body.unsealed_segments > 0)
            || !self.state.may_be_written(inode.id) && self.activities.asked_since_written(inode.id)
    }

    fn questions(&mut self, copies: Vec<(DriveId, Object)>) -> Result<Vec<Question>, FsError> {
        let mut by_drive = BTreeMap::<DriveId, Vec<Object>>::new();
        copies.into_iter().for_each(|(drive, object)| by_drive.entry(drive).or_default().push(object));
        let mut questions = Vec::new();
        for (drive, objects) in by_drive {
            let link = self.cluster.link_to(drive, self.now)?;
            let batches = objects.chunks(BATCH_MAX);
            questions.extend(batches.map(|batch| Question {
                link: link.clone(),
                drive,
                objects: batch.to_vec(),
            }));
        }
        Ok(questions)
    }

    /// Also gives the moment up to which the answers will be complete, unless a segment is lost.
    fn questions_for_heads(&mut self, inode: &Inode) -> Result<(Vec<Question>, Option<Moment>), FsError> {
        let (mut heads, mut moment) = (Vec::new(), Some(self.activities.moment()));
        let mut unusable = Vec::new();
        for Segment { object, .. } in self.tables.segments(inode)? {
            match self.serving_copies(&object).first() {
                _ if object.is_sealed() => {}
                Some(&head) => heads.push((head, object)),
                // If nobody will ever know more, the file must still be listed and removed. Reading it fails.
                None if self.is_lost(&object) => moment = None,
                None => unusable.push(object),
            }
        }
        if !unusable.is_empty() {
            // All at once, so that their round trips overlap.
            unusable.into_iter().try_for_each(|object| self.recover(object).or_else(FsError::unless_wait))?;
            return Err(FsError::Wait);
        }
        Ok((self.questions(heads)?, moment))
    }

    fn take_answers(
        &mut self,
        file: FileId,
        answers: &[(DriveId, &Object, ObjectState)],
    ) -> Result<(), FsError> {
        let before = self.tables.inode(file)?;
        let mut inode = before.clone();
        let (mut outdated, mut lost) = (false, Vec::new());
        for &(drive, asked, state) in answers {
            let Some(mut object) = self.tables.object(asked.id)? else { continue };
            match state {
                // An answer from before a cut would bring the old length back.
                _ if !object.is_unchanged_since(asked) => outdated |= !object.is_sealed(),
                ObjectState::Lost => lost.push((object.id, drive)),
                // Only the head's stamps count, or one write would change the file's times twice.
                ObjectState::Present(contents)
                    if !object.is_sealed() && object.replicas[0].drive == drive =>
                {
                    self.learn(&mut inode, &mut object, drive, &contents)?;
                    self.put_owned(&mut inode, &mut object)?;
                }
                ObjectState::Present(_) | ObjectState::Absent => {}
            }
        }
        if inode != before {
            self.tables.put_inode(&inode);
        }
        lost.iter().try_for_each(|&(object, drive)| self.condemn(object, drive))?;
        if outdated || !lost.is_empty() { Err(FsError::Wait) } else { Ok(()) }
    }

    fn file_end(&mut self, request: &FindEnd) -> Result<u64, FsError> {
        let inode = self.tables.inode(request.file)?;
        let object = self.tables.segment(&inode, request.segment)?.map(|segment| segment.object.id);
        if object == request.object { Ok(inode.size()) } else { Err(FsError::Stale) }
    }
}

impl MetadataServer {
    async fn probe(
        &self,
        file: FileId,
        questions: &[Question],
        began: Option<Moment>,
    ) -> Result<(), FsError> {
        let answers = try_join_all(questions.iter().map(Question::ask)).await?.concat();
        let take = |core: &mut Core| {
            core.take_answers(file, &answers)?;
            began.into_iter().for_each(|began| core.activities.note_asked(file, began));
            Ok(())
        };
        // Whoever reads the inode next waits for this commit.
        self.transact(take).0
    }

    async fn refresh_once(&self, file: FileId) -> Result<(), FsError> {
        let plan = |core: &mut Core| {
            let inode = core.tables.inode(file)?;
            if core.is_current(&inode) {
                return Ok::<_, FsError>(None);
            }
            core.questions_for_heads(&inode).map(Some)
        };
        match self.transact(plan).0? {
            Some((questions, began)) => self.probe(file, &questions, began).await,
            None => Ok(()),
        }
    }

    /// Brings the file's stored size and times up to every write that was answered before this call.
    pub async fn refresh(&self, file: FileId) -> Result<(), FsError> {
        self.insist(|| self.refresh_once(file)).await
    }

    /// Looks for lost objects in a part of a file about which a client has complained. The complaint
    /// alone proves nothing, but the client retries until LAYOUTGET fails.
    pub async fn investigate(&self, file: FileId, offset: u64, length: u64) {
        let plan = |core: &mut Core| {
            let inode = core.tables.inode(file)?;
            let stripe = inode.file()?.stripe;
            let named = stripe.segment_at(offset)
                ..=stripe.segment_at(offset.saturating_add(length.saturating_sub(1)));
            let mut copies = Vec::new();
            for Segment { index, object } in core.tables.segments(&inode)? {
                let drives = core.serving_copies(&object).into_iter().filter(|_| named.contains(&index));
                copies.extend(drives.map(|drive| (drive, object.clone())));
            }
            core.questions(copies)
        };
        if let Ok(questions) = self.transact(plan).0 {
            // If this fails, the client complains again.
            let _ = self.probe(file, &questions, None).await;
        }
    }

    pub async fn find_end(&self, request: &FindEnd) -> FileEnd {
        let size = async {
            match self.transact(|core| core.file_end(request)).0? {
                size if size > request.read_end => return Ok(size),
                _ => self.refresh(request.file).await?,
            }
            self.transact(|core| core.file_end(request)).0
        };
        match size.await {
            Ok(size) => FileEnd::Size(size),
            Err(FsError::Wait) => FileEnd::Unknown,
            Err(_) => FileEnd::Stale,
        }
    }
}
