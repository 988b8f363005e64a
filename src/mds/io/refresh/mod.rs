//! Asking the data servers about a file that may have been written.
//!
//! LAYOUTCOMMIT is no substitute: fdatasync sends none, and a late one can follow a truncate. So its
//! figures are never used, and it only prompts the question.

mod batches;
mod changes;
mod probes;
mod rounds;
#[cfg(test)]
mod tests;

use fanfs_control::{FileEnd, FindEnd};
use fanfs_layout::{FILE_SIZE_MAX, FileId};

pub(super) use self::batches::Batches;
use self::changes::refresh_changed;
use self::probes::{Plan, plan_all, probe, questions};
pub(super) use self::rounds::Rounds;
use super::DataPath;
use crate::error::FsError;
use crate::fs::Tx;
use crate::objects::{Moment, Segment, UNWATCHED_SEGMENTS_MAX, segment, segments_between, serving_replicas};

/// What it takes to bring a file's attributes up to date.
enum Need {
    Nothing,
    /// The file is small, and the answers will be complete up to that moment.
    ProbeAll(Plan, Moment),
    ProbeChanged,
}

fn need_of(tx: &mut Tx, file: FileId) -> Result<Need, FsError> {
    let inode = tx.inode(file)?;
    if tx.is_current(&inode)? {
        Ok(Need::Nothing)
    } else if inode.segment_limit() > UNWATCHED_SEGMENTS_MAX {
        Ok(Need::ProbeChanged)
    } else {
        let began = tx.fs().objects().activities().moment(file);
        Ok(Need::ProbeAll(plan_all(tx, file)?, began))
    }
}

fn file_end(tx: &mut Tx, request: &FindEnd) -> Result<u64, FsError> {
    let inode = tx.inode(request.file)?;
    let object = segment(tx, &inode, request.segment)?.map(|segment| segment.object.id);
    if object == request.object { Ok(inode.size()) } else { Err(FsError::Stale) }
}

impl DataPath {
    async fn refresh_once(&self, file: FileId) -> Result<(), FsError> {
        match self.fs.attempt(|tx| need_of(tx, file)).await? {
            Need::Nothing => Ok(()),
            Need::ProbeAll(plan, began) => {
                probe(self, file, &plan.questions).await?;
                if plan.is_complete {
                    self.fs.objects().activities().note_asked(file, began);
                }
                Ok(())
            }
            // Boxed, so that its state does not enlarge the future of every call.
            Need::ProbeChanged => Box::pin(self.rounds.share(file, refresh_changed(self, file))).await,
        }
    }

    /// Brings the file's stored size and times up to every write that was answered before this call.
    pub async fn refresh(&self, file: FileId) -> Result<(), FsError> {
        self.insist(|| self.refresh_once(file)).await
    }

    /// Looks for lost objects in a part of a file about which a client has complained. The complaint alone proves
    /// nothing, but the client retries until LAYOUTGET fails.
    pub async fn investigate(&self, file: FileId, offset: u64, length: u64) {
        let plan = self.fs.attempt(|tx| {
            let (inode, cluster, mut replicas) = (tx.inode(file)?, tx.cluster(), Vec::new());
            let offset = offset.min(FILE_SIZE_MAX);
            for Segment { object, .. } in
                segments_between(tx, &inode, offset..offset + length.clamp(1, FILE_SIZE_MAX), usize::MAX)?
            {
                replicas.extend(
                    serving_replicas(&object, &cluster).into_iter().map(|drive| (drive, object.clone())),
                );
            }
            questions(&cluster, replicas)
        });
        if let Ok(questions) = plan.await {
            // If this fails, the client complains again.
            let _ = probe(self, file, &questions).await;
        }
    }

    pub async fn find_end(&self, request: &FindEnd) -> FileEnd {
        let size = async {
            match self.fs.attempt(|tx| file_end(tx, request)).await? {
                size if size > request.read_end => return Ok(size),
                _ => self.refresh(request.file).await?,
            }
            self.fs.attempt(|tx| file_end(tx, request)).await
        };
        match size.await {
            Ok(size) => FileEnd::Size(size),
            Err(FsError::Wait) => FileEnd::Unknown,
            Err(_) => FileEnd::Stale,
        }
    }
}
