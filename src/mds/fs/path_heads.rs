//! How the paths of directories begin, which decides the export that holds a file.
//!
//! Every use of a handle asks, so the answer is remembered for each directory, and depth costs a call nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use fanfs_layout::FileId;

use super::transaction::Tx;
use crate::error::FsError;
use crate::namespace::AncestorMemo;

/// `.snapshot` and the snapshot's name.
const SNAPSHOT_NAMES: usize = 2;

/// The first names of a directory's path. The default is the root's.
#[derive(Clone, Default)]
pub struct PathHead {
    pub names: Vec<Bytes>,
    /// How many of them lead to a directory that is in no snapshot, if the whole path leads into one.
    pub live_depth: Option<usize>,
}

impl PathHead {
    /// The head of the path of the directory that a snapshot has copied to here.
    pub fn original(&self) -> Vec<Bytes> {
        let (live, copied) = self.names.split_at(self.live_depth.unwrap_or(self.names.len()));
        live.iter().chain(copied.iter().skip(SNAPSHOT_NAMES)).cloned().collect()
    }
}

/// The heads, each with how many names it was cut to. Directories that lie deeper share one value.
#[derive(Default)]
pub(super) struct PathHeads {
    by_directory: AncestorMemo<Arc<PathHead>>,
    depth: AtomicUsize,
}

impl Tx<'_, '_> {
    /// Has the heads keep at least `depth` names from now on.
    pub fn keep_path_heads_to(&mut self, depth: usize) -> Result<(), FsError> {
        let heads = &self.fs.path_heads;
        self.reshape_tree()?;
        self.on_commit(move || {
            heads.depth.fetch_max(depth, Ordering::AcqRel);
        });
        Ok(())
    }

    /// Gives the first names of the path of `directory`, and of its original. There are none if it has been removed,
    /// or hangs nowhere.
    pub fn path_head(&mut self, directory: FileId) -> Result<Option<Arc<PathHead>>, FsError> {
        let heads = &self.fs.path_heads;
        heads.by_directory.of(self.txn, directory, |mut head, inode| {
            let Some(link) = &inode.link else { return head };
            if inode.is_read_only && head.live_depth.is_none() {
                Arc::make_mut(&mut head).live_depth = Some(head.names.len());
            }
            if head.names.len() < heads.depth.load(Ordering::Acquire) + SNAPSHOT_NAMES {
                // A copy does not keep the store's buffer alive.
                Arc::make_mut(&mut head).names.push(Bytes::copy_from_slice(&link.name));
            }
            head
        })
    }
}
