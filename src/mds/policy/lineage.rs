//! The path and the tags of a file, which come from the directories above it.

use std::sync::Arc;

use bytes::Bytes;
use fanfs_layout::{FileFacts, Subject, split_tags};

use crate::error::FsError;
use crate::namespace::Ancestors;
use crate::schema::{Inode, ROOT, XATTR_VALUES};
use crate::txn::Txn;

/// The name of the attribute that holds the tags, without Linux's `user.`.
pub const TAGS_NAME: &[u8] = b"fanfs.tags";

pub const TAGS_BYTES_MAX: usize = 1024;

#[derive(Default)]
pub struct Lineage {
    path: Vec<Bytes>,
    pub tags: Vec<Bytes>,
}

impl Lineage {
    /// Gives a lineage of only a name, which is enough for rules that look at neither paths nor tags.
    pub fn of_name(name: Bytes) -> Self {
        Self { path: vec![name], tags: Vec::new() }
    }

    pub fn subject(&self, file: Option<FileFacts>) -> Subject<'_> {
        Subject { path: &self.path, tags: &self.tags, file }
    }

    /// Gives the lineage of the newest name, or `None` if that does not lead to the root or lies too deep.
    pub fn of(txn: &mut Txn, inode: &Inode, with_tags: bool) -> Result<Option<Self>, FsError> {
        let (mut lineage, mut ancestors) = (Self::default(), Ancestors::from(inode.parent()));
        let (mut above, mut below_is_read_only) = (None::<Arc<Inode>>, false);
        loop {
            let inode = above.as_deref().unwrap_or(inode);
            // A file in a snapshot goes by the path of its original, without `.snapshot/NAME`.
            if std::mem::replace(&mut below_is_read_only, inode.is_read_only) && !inode.is_read_only {
                lineage.path.truncate(lineage.path.len().saturating_sub(2));
            }
            if with_tags {
                // Only an import can have brought a longer one.
                let value = Some(tags_attribute(txn, inode)?).filter(|value| value.len() <= TAGS_BYTES_MAX);
                lineage.tags.extend(value.iter().flat_map(split_tags));
            }
            let Some(link) = &inode.link else {
                lineage.path.reverse();
                return Ok((inode.id == ROOT).then_some(lineage));
            };
            lineage.path.push(link.name.clone());
            above = match ancestors.next(txn) {
                Ok(None) | Err(FsError::TooDeep) => return Ok(None),
                directory => directory?,
            };
        }
    }
}

pub(super) fn tags_attribute(txn: &mut Txn, inode: &Inode) -> Result<Bytes, FsError> {
    Ok(if inode.has_xattrs {
        txn.get(&XATTR_VALUES.at((inode.id, TAGS_NAME)))?.unwrap_or_default()
    } else {
        Bytes::new()
    })
}
