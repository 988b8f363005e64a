//! How the paths of folders begin, which decides the export that holds a file.
//!
//! Every use of a handle asks, so the answer is remembered for each folder, and depth costs a call nothing.

use std::sync::Arc;

use bytes::Bytes;
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;

use super::Inode;
use crate::error::FsError;
use crate::tables::Tables;
use crate::volume::ROOT;

const REMEMBERED_FOLDERS_MAX: usize = 1 << 16;
/// `.snapshot` and the snapshot's name.
const SNAPSHOT_NAMES: usize = 2;

/// The first names of a folder's path. The default is the root's.
#[derive(Clone, Default)]
pub struct PathHead {
    pub names: Vec<Bytes>,
    /// How many of them lead to a folder that is in no snapshot, if the whole path leads into one.
    pub live_depth: Option<usize>,
}

impl PathHead {
    /// The head of the path of the folder that a snapshot has copied to here.
    pub fn original(&self) -> Vec<Bytes> {
        let (live, frozen) = self.names.split_at(self.live_depth.unwrap_or(self.names.len()));
        live.iter().chain(frozen.iter().skip(SNAPSHOT_NAMES)).cloned().collect()
    }
}

#[derive(Default)]
pub struct PathHeads {
    /// Folders that lie deeper than `depth` share one value.
    by_folder: HashMap<FileId, Arc<PathHead>>,
    depth: usize,
}

impl PathHeads {
    /// `inode` is about to lose a name.
    pub(super) fn note_detached(&mut self, inode: &Inode) {
        match inode.folder() {
            Ok(body) if body.entries > 0 || body.shelf.is_some() => self.by_folder.clear(),
            Ok(_) => _ = self.by_folder.remove(&inode.id),
            Err(_) => {}
        }
    }
}

impl Tables {
    /// At least `depth` names of the path of `folder`, and of its original. `None` if it has been removed, or hangs
    /// nowhere. The transaction must not have moved a folder, since an undo would not reach what this remembers.
    pub fn path_head(&mut self, folder: FileId, depth: usize) -> Result<Option<Arc<PathHead>>, FsError> {
        let heads = &mut self.path_heads;
        if heads.depth < depth || heads.by_folder.len() >= REMEMBERED_FOLDERS_MAX {
            heads.by_folder.clear();
            heads.depth = heads.depth.max(depth);
        }
        let (mut chain, mut at) = (Vec::new(), folder);
        let mut head = loop {
            if let Some(known) = self.path_heads.by_folder.get(&at) {
                break known.clone();
            }
            if at == ROOT {
                break self.path_heads.by_folder.entry(ROOT).or_default().clone();
            }
            let inode = match self.view_inode(at) {
                Err(FsError::Stale) => return Ok(None),
                inode => inode?,
            };
            let Some(home) = &inode.home else { return Ok(None) };
            // A copy does not keep the store's buffer alive.
            chain.push((at, Bytes::copy_from_slice(&home.name), inode.is_frozen));
            at = home.folder;
        };
        let heads = &mut self.path_heads;
        for (folder, name, is_frozen) in chain.into_iter().rev() {
            if is_frozen && head.live_depth.is_none() {
                Arc::make_mut(&mut head).live_depth = Some(head.names.len());
            }
            if head.names.len() < heads.depth + SNAPSHOT_NAMES {
                Arc::make_mut(&mut head).names.push(name);
            }
            heads.by_folder.insert(folder, head.clone());
        }
        Ok(Some(head))
    }
}
