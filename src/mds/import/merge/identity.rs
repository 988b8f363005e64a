//! Whether a name in the source still has the file whose bytes were moved in.
//!
//! Size and mtime prove nothing: whoever may write to the folder can put another file there with both. Nor does the
//! inode number alone, which ext4 and XFS give to the next file that is made.

use fanfs_control::Source;
use fanfs_control::import::{Item, Scanned};
use fanfs_xdr::Encoder;

use super::stamps::short_digest;
use super::{Merge, Place};
use crate::error::FsError;
use crate::import::ledger::{Identity, Record};
use crate::namespace::Inode;

impl Merge<'_> {
    /// Only a folder's file with bytes in it has one.
    fn identity(&self, Scanned { item, stamp, born, .. }: &Scanned) -> Option<Identity> {
        let has_one = matches!(self.job.source, Source::Directory(_)) && item.size() > 0;
        let identity = stamp.0.slice_ref(stamp.identity().filter(|_| has_one)?);
        Some(Identity { digest: short_digest(Encoder::of(&identity)), born: *born })
    }

    /// For a name whose record describes the file as it is now.
    pub(super) fn note_identity(&mut self, place: &Place, scanned: &Scanned) -> Result<(), FsError> {
        let Some(identity) = self.identity(scanned) else { return Ok(()) };
        let key = self.ledger().identity_key(place.origin, &scanned.name);
        if place.is_new || self.core.tables.get(&key)? != Some(identity) {
            self.core.tables.put(&key, &identity);
        }
        Ok(())
    }

    /// Whether `inode` is sure to stand for the scanned file, and can read all that it has left in the source.
    pub(super) fn is_same_file(
        &mut self,
        (place, record): (&Place, &Record),
        inode: &Inode,
        scanned: &Scanned,
    ) -> Result<bool, FsError> {
        // If the attributes here give the old print, the ctime or the ETag is as it was.
        let item = Item { xattrs: self.core.xattrs_of(inode)?, ..inode.as_item() };
        if self.print(&Scanned { item, ..scanned.clone() }) == record.print {
            return Ok(true);
        }
        // Another of its names may have been found to be the same already.
        if self.is_twin(&Record { print: self.print(scanned), ..record.clone() })? {
            return Ok(true);
        }
        let Some(now) = self.identity(scanned) else { return Ok(false) };
        let segments = self.core.tables.segments(inode)?;
        let originals = Vec::from_iter(segments.iter().filter_map(|segment| segment.object.original()));
        if originals.iter().any(|original| original.stamp.bare() != scanned.stamp) {
            return Ok(false);
        }
        let noted: Option<Identity> =
            self.core.tables.get(&self.ledger().identity_key(place.origin, &scanned.name))?;
        let has_number = noted.map_or(!originals.is_empty(), |then| then.digest == now.digest);
        Ok(has_number
            && match noted.and_then(|then| then.born).zip(now.born) {
                Some((then, now)) => then == now,
                // Only root can make a file that is another user's.
                None => scanned.item.owner.uid == inode.uid,
            })
    }
}
