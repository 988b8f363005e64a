//! The path and the tags of a file, which come from the folders above it.

use bytes::Bytes;
use fanfs_layout::{FileFacts, Subject, split_tags};

use crate::error::FsError;
use crate::namespace::{Caller, Inode, XattrName};
use crate::tables::Tables;
use crate::volume::ROOT;

/// Without Linux's `user.`.
pub const TAGS_NAME: &[u8] = b"fanfs.tags";
pub const TAGS_BYTES_MAX: usize = 1024;
/// Any user can nest folders without end, and a review goes up through them under the lock. No path that Linux
/// takes has more than half as many names.
pub const DEPTH_MAX: usize = if cfg!(test) { 64 } else { 4096 };

#[derive(Default)]
pub struct Lineage {
    path: Vec<Bytes>,
    pub tags: Vec<Bytes>,
}

impl Lineage {
    /// Enough for rules that look at neither paths nor tags.
    pub fn of_name(name: Bytes) -> Self {
        Self { path: vec![name], tags: Vec::new() }
    }

    pub fn subject(&self, file: Option<FileFacts>) -> Subject<'_> {
        Subject { path: &self.path, tags: &self.tags, file }
    }
}

impl Tables {
    pub(super) fn tags_attribute(&mut self, inode: &Inode) -> Result<Bytes, FsError> {
        if !inode.has_xattrs {
            return Ok(Bytes::new());
        }
        match self.xattr(&Caller::default(), inode, &XattrName::new(Bytes::from_static(TAGS_NAME))?) {
            Err(FsError::NoXattr) => Ok(Bytes::new()),
            value => value,
        }
    }

    /// By its newest name. `None` if that does not lead to the root within [`DEPTH_MAX`] steps.
    pub(super) fn lineage(&mut self, inode: &Inode, with_tags: bool) -> Result<Option<Lineage>, FsError> {
        let (mut lineage, mut above, mut below_is_frozen) = (Lineage::default(), None, false);
        for _ in 0..=DEPTH_MAX {
            let inode = above.as_ref().unwrap_or(inode);
            // A file in a snapshot goes by the path of its original, without `.snapshot/NAME`.
            if std::mem::replace(&mut below_is_frozen, inode.is_frozen) && !inode.is_frozen {
                lineage.path.truncate(lineage.path.len().saturating_sub(2));
            }
            if with_tags {
                // Only an import can have brought a longer one.
                let value = Some(self.tags_attribute(inode)?).filter(|value| value.len() <= TAGS_BYTES_MAX);
                lineage.tags.extend(value.iter().flat_map(split_tags));
            }
            let Some(home) = &inode.home else {
                lineage.path.reverse();
                return Ok((inode.id == ROOT).then_some(lineage));
            };
            lineage.path.push(home.name.clone());
            above = match self.inode(home.folder) {
                Err(FsError::Stale) => return Ok(None),
                folder => Some(folder?),
            };
        }
        Ok(None)
    }
}
