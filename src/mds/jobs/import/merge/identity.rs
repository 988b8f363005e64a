//! Whether a name in the source still has the file whose bytes were moved in.
//!
//! Size and mtime prove nothing: whoever may write to the directory can put another file there with both. Nor does the
//! inode number alone, which ext4 and XFS give to the next file that is made.

use fanfs_control::Source;
use fanfs_control::import::Scanned;
use fanfs_xdr::Encoder;

use super::{Merge, Place, short_digest};
use crate::error::FsError;
use crate::jobs::import::items::item_of;
use crate::objects::segments;
use crate::schema::{Inode, NameRecord, SourceIdentity};

impl Merge<'_, '_, '_> {
    /// Says whether a name has an identity, as only a directory's file with bytes in it does.
    pub(super) fn has_identity(&self, scanned: &Scanned) -> bool {
        matches!(self.job.source, Source::Directory(_)) && scanned.item.size() > 0
    }

    fn identity(&self, scanned @ Scanned { stamp, born, .. }: &Scanned) -> Option<SourceIdentity> {
        let identity = stamp.0.slice_ref(stamp.identity().filter(|_| self.has_identity(scanned))?);
        Some(SourceIdentity { digest: short_digest(Encoder::of(&identity)), born: *born })
    }

    /// Notes the identity of a name whose record describes the file as it is now.
    pub(super) fn note_identity(&mut self, place: &Place, scanned: &Scanned) -> Result<(), FsError> {
        let Some(identity) = self.identity(scanned) else { return Ok(()) };
        let row = self.ledger.identity(place.origin, &scanned.name);
        if place.is_new || self.tx.get(&row)? != Some(identity) {
            self.tx.put(&row, &identity);
        }
        Ok(())
    }

    /// Says whether `inode` is sure to stand for the scanned file, and can read all that it has left in the source.
    pub(super) fn is_same_file(
        &mut self,
        (place, record): (&Place, &NameRecord),
        inode: &Inode,
        scanned: &Scanned,
    ) -> Result<bool, FsError> {
        // If the attributes here give the old print, the ctime or the ETag is as it was.
        let item = item_of(self.tx, inode)?;
        if self.print(&Scanned { item, ..scanned.clone() }) == record.print {
            return Ok(true);
        }
        // Another of its names may have been found to be the same already.
        if self.is_twin(&NameRecord { print: self.print(scanned), ..record.clone() })? {
            return Ok(true);
        }
        let Some(now) = self.identity(scanned) else { return Ok(false) };
        let segments = segments(self.tx, inode)?;
        let originals = Vec::from_iter(segments.iter().filter_map(|segment| segment.object.original()));
        if originals.iter().any(|original| original.stamp.bare() != scanned.stamp) {
            return Ok(false);
        }
        let noted = self.tx.get(&self.ledger.identity(place.origin, &scanned.name))?;
        let has_number = noted.map_or(!originals.is_empty(), |then| then.digest == now.digest);
        Ok(has_number
            && match noted.and_then(|then| then.born).zip(now.born) {
                Some((then, now)) => then == now,
                // Only root can make a file that is another user's.
                None => scanned.item.owner.uid == inode.uid,
            })
    }
}
