//! Walks from a directory towards the root, and what they remember.

use std::sync::Arc;

use bytes::Bytes;
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;

use crate::error::FsError;
use crate::limits::{ANCESTORS_MAX, DEPTH_MAX};
use crate::schema::{Inode, LINKS, ROOT};
use crate::sharded::{SHARDS, Sharded};
use crate::txn::{Lock, Mode, Txn};

/// How many directories a memo holds. It forgets a part of them when it is full.
const REMEMBERED_MAX: usize = 1 << 18;

/// A file with this many further names is taken to have one in every tree.
pub const LINKS_SEARCHED_MAX: usize = 64;

/// A walk towards the root, which gives a directory and then each one above it.
pub struct Ancestors {
    next: Option<FileId>,
    steps: usize,
}

impl Ancestors {
    pub fn from(directory: Option<FileId>) -> Self {
        Self { next: directory, steps: 0 }
    }

    /// Gives the next directory. The last is the root, unless one has been removed or hangs nowhere.
    pub fn next(&mut self, txn: &mut Txn) -> Result<Option<Arc<Inode>>, FsError> {
        let Some(id) = self.next.take() else { return Ok(None) };
        self.steps += 1;
        if self.steps > ANCESTORS_MAX {
            return Err(FsError::TooDeep);
        }
        let directory = txn.ancestor(id)?;
        self.next = directory.as_ref().and_then(|directory| directory.parent());
        Ok(directory)
    }
}

/// A value for each directory that follows from its parent's, remembered until the tree changes its shape. So depth
/// costs most calls nothing.
pub struct AncestorMemo<V> {
    values: Sharded<HashMap<FileId, (u64, V)>>,
    /// A longer walk fails with [`FsError::TooDeep`].
    steps_max: usize,
}

impl<V> Default for AncestorMemo<V> {
    fn default() -> Self {
        Self { values: Sharded::default(), steps_max: ANCESTORS_MAX }
    }
}

impl<V: Clone + Default> AncestorMemo<V> {
    /// Gives the value of `directory`, or `None` if that does not hang below the root. `derive` makes a directory's
    /// value from that of its parent, which for the root is the default.
    pub fn of(
        &self,
        txn: &mut Txn,
        directory: FileId,
        derive: impl Fn(V, &Inode) -> V,
    ) -> Result<Option<V>, FsError> {
        let known = |id, version| {
            Some(self.values.of(&id).get(&id).filter(|(of, _)| Some(*of) == version)?.1.clone())
        };
        if let Some(value) = known(directory, txn.tree_version()) {
            return Ok(Some(value));
        }
        txn.lock(Lock::Tree, Mode::Shared)?;
        let (version, mut ancestors, mut chain) =
            (txn.tree_version(), Ancestors::from(Some(directory)), Vec::new());
        let mut value = loop {
            let Some(inode) = ancestors.next(txn)? else { return Ok(None) };
            let above = if inode.id == ROOT {
                Some(V::default())
            } else {
                inode.parent().and_then(|parent| known(parent, version))
            };
            chain.push(inode);
            if chain.len() > self.steps_max {
                return Err(FsError::TooDeep);
            }
            if let Some(above) = above {
                break above;
            }
        };
        for inode in chain.iter().rev() {
            value = derive(value, inode);
            self.remember(txn, inode.id, &value);
        }
        Ok(Some(value))
    }

    /// Keeps a value that has been found under the tree's lock.
    fn remember(&self, txn: &Txn, directory: FileId, value: &V) {
        let Some(version) = txn.tree_version() else { return };
        let mut shard = self.values.of(&directory);
        if shard.len() >= REMEMBERED_MAX / SHARDS {
            shard.clear();
        }
        shard.insert(directory, (version, value.clone()));
    }
}

/// How deep each directory lies.
pub struct Depths(AncestorMemo<usize>);

impl Default for Depths {
    fn default() -> Self {
        Self(AncestorMemo { steps_max: DEPTH_MAX, ..AncestorMemo::default() })
    }
}

impl Depths {
    /// Fails if a directory in `parent` would lie deeper than [`DEPTH_MAX`].
    pub fn check_room_below(&self, txn: &mut Txn, parent: FileId) -> Result<(), FsError> {
        // The root counts as one.
        match self.0.of(txn, parent, |above, _| above + 1) {
            Ok(Some(levels)) if levels > DEPTH_MAX => Err(FsError::TooDeep),
            Err(FsError::TooDeep) => {
                // Otherwise every call that is refused would walk all the way again.
                self.0.remember(txn, parent, &(DEPTH_MAX + 1));
                Err(FsError::TooDeep)
            }
            found => found.map(drop),
        }
    }
}

/// Says whether `directory` is `top` or lies below it.
pub fn descends_from(txn: &mut Txn, directory: FileId, top: FileId) -> Result<bool, FsError> {
    if top == ROOT {
        return Ok(true);
    }
    let mut ancestors = Ancestors::from(Some(directory));
    while let Some(ancestor) = ancestors.next(txn)? {
        if ancestor.id == top {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Says whether any name of `inode` lies at or below `top`. A file that lies too deep to tell, or has too many names, is
/// taken to.
pub fn lies_within(txn: &mut Txn, inode: &Inode, top: FileId) -> Result<bool, FsError> {
    let Some(parent) = inode.parent().filter(|_| inode.id != top) else { return Ok(inode.id == top) };
    let is_below = |txn: &mut Txn, directory| match descends_from(txn, directory, top) {
        Err(FsError::TooDeep) => Ok(true),
        found => found,
    };
    if is_below(txn, parent)? {
        return Ok(true);
    }
    if inode.is_directory() || inode.links == 1 {
        return Ok(false);
    }
    let links = txn.scan(&LINKS.under(inode.id), LINKS_SEARCHED_MAX)?;
    for link in &links {
        if is_below(txn, link.directory)? {
            return Ok(true);
        }
    }
    Ok(links.len() == LINKS_SEARCHED_MAX)
}

/// Gives the path of a file's newest name, or `None` if it has no name. The root's is empty.
pub fn path_of(txn: &mut Txn, file: FileId) -> Result<Option<Vec<u8>>, FsError> {
    let (mut names, mut next) = (Vec::new(), txn.find_inode(file)?);
    let mut ancestors = Ancestors::from(next.as_ref().and_then(|inode| inode.parent()));
    while let Some(inode) = next {
        if inode.id == ROOT {
            return Ok(Some(
                names.iter().rev().flat_map(|name: &Bytes| [&b"/"[..], name].concat()).collect(),
            ));
        }
        names.extend(inode.link.as_ref().map(|link| link.name.clone()));
        next = ancestors.next(txn)?;
    }
    Ok(None)
}

/// Gives a file's path for a report. What has no name is shown as `/`, and what lies too deep by its inode.
pub fn shown_path(txn: &mut Txn, file: FileId) -> Result<String, FsError> {
    let path = match path_of(txn, file) {
        Err(FsError::TooDeep) => return Ok(format!("inode {}", file.0)),
        path => path?.filter(|path| !path.is_empty()),
    };
    Ok(String::from_utf8_lossy(path.as_deref().unwrap_or(b"/")).into_owned())
}
