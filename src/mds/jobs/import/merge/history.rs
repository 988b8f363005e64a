//! What has happened to a file since it was imported: whether it was edited or moved in, and what its hard links are.

use fanfs_control::import::{Kind, Scanned};
use fanfs_layout::FileId;

use super::{Merge, Outcome, Place, has_bytes};
use crate::error::FsError;
use crate::jobs::import::ledger::is_retired;
use crate::namespace::{descends_from, resolve};
use crate::objects::{Segment, segments};
use crate::schema::{Inode, NameRecord, Print, Shape, Site, Twin};
use crate::state::Use;

impl Merge<'_, '_, '_> {
    /// Says whether any of the file lives here by now. What has no bytes does if the source was retired, or a rule gives
    /// the files around it a tier: such a tree must not lose its links and empty files when the source is cleared.
    pub(super) fn is_moved_in(&mut self, place: &Place, inode: &Inode) -> Result<bool, FsError> {
        if has_bytes(inode) {
            let is_in_source = |Segment { object, .. }: &Segment| {
                object.replicas.is_empty()
                    && object.remote.as_ref().is_some_and(|remote| matches!(remote.site, Site::Source(_)))
            };
            return Ok(!segments(self.tx, inode)?.iter().all(is_in_source));
        }
        if is_retired(self.tx, self.job.top)? {
            return Ok(true);
        }
        let in_force = self.tx.fs().policies().in_force();
        for rule in in_force.rules().iter().filter(|rule| rule.destination.is_some()) {
            if let Some(top) = resolve(self.tx, rule.path.names())?
                && descends_from(self.tx, place.directory, top)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Says why a file whose bytes live here stays, although its name in the source shows a change.
    pub(super) fn outlasts(
        &mut self,
        place: &Place,
        file: FileId,
        scanned: &Scanned,
    ) -> Result<Option<Outcome>, FsError> {
        let (inode, item) = (self.tx.inode(file)?, &scanned.item);
        let outcome = match item.kind {
            // A new hard link on the NAS must not send what is safe here back to a source that may be about to go.
            Kind::File { size } if (size, item.modified) == (inode.size(), inode.modified) => {
                Outcome::Conflict(
                    "it was moved in, and the source's has its size and mtime, but may be another file",
                )
            }
            Kind::File { .. } => return Ok(None),
            // Such as a link to its new home, which must not take the place of the only copy.
            _ => Outcome::Kept("it is no longer a file in the source, but has been moved in"),
        };
        Ok((has_bytes(&inode) && self.is_moved_in(place, &inode)?).then_some(outcome))
    }

    pub(super) fn is_twin(&mut self, record: &NameRecord) -> Result<bool, FsError> {
        let twin = self.tx.get(&self.ledger.twin(record.print))?;
        Ok(twin.is_some_and(|twin| twin.file == record.file))
    }

    pub(super) fn forget_twin(&mut self, record: &NameRecord) -> Result<(), FsError> {
        if record.shape == Shape::Linked && self.is_twin(record)? {
            self.tx.delete(&self.ledger.twin(record.print));
        }
        Ok(())
    }

    /// Says whether the file has lost a hard link to a rename of a directory in the source, which changes no stamp.
    pub(super) fn is_stranded(&mut self, place: &Place, record: &NameRecord) -> Result<bool, FsError> {
        if record.shape != Shape::Linked || self.is_twin(record)? {
            return Ok(false);
        }
        let inode = self.tx.inode(record.file)?;
        let reads_source = has_bytes(&inode) && !self.is_moved_in(place, &inode)?;
        Ok(reads_source && !self.is_edited(record.file, record.baseline)?)
    }

    /// Says whether what is no directory has changed here. If it has not, no client holds a delegation of it either.
    pub(super) fn is_edited(&mut self, file: FileId, baseline: u64) -> Result<bool, FsError> {
        let (inode, ledger) = (self.tx.inode(file)?, self.ledger);
        if inode.version != baseline && self.tx.get(&ledger.excuse(file))? != Some(inode.version) {
            return Ok(true);
        }
        let Ok(body) = inode.file() else { return Ok(false) };
        if self.tx.fs().state().grace().lasts() {
            return Err(FsError::Wait);
        }
        self.tx.state().clear_delegations(None, file, Use::Change)?;
        // The data servers may know of writes that the version does not show yet.
        Ok(body.unsealed_segments > 0 || self.tx.state().may_be_written(file)?)
    }

    /// Gives the file that another of the source's names for it has been imported as, if that is still the same.
    pub(super) fn twin(&mut self, scanned: &Scanned, print: Print) -> Result<Option<Twin>, FsError> {
        if scanned.item.links < 2 || scanned.item.is_directory() {
            return Ok(None);
        }
        let Some(twin) = self.tx.get(&self.ledger.twin(print))? else {
            return Ok(None);
        };
        let has_name = self.tx.find_inode(twin.file)?.is_some_and(|inode| inode.links > 0);
        Ok((has_name && !self.is_edited(twin.file, twin.baseline)?).then_some(twin))
    }
}
