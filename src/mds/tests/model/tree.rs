//! A plain POSIX file system in memory.
//!
//! A `check_` method lists every reason to refuse an operation. POSIX leaves open which one is given.

use std::collections::BTreeMap;

use fanfs_xdr::nfs4::{FileHandle, FileType, Status};

use crate::harness::Stat;

pub type NodeId = usize;
pub type Refusals = Vec<Status>;

pub const ROOT: NodeId = 0;
pub const MAY_READ: u32 = 4;
pub const MAY_WRITE: u32 = 2;
const MAY_SEARCH: u32 = 1;
const STICKY: u32 = 0o1000;

pub fn refuse_if(condition: bool, status: Status) -> Refusals {
    condition.then_some(status).into_iter().collect()
}

pub struct Node {
    pub handle: FileHandle,
    pub kind: FileType,
    pub uid: u32,
    pub mode: u32,
    pub entries: BTreeMap<&'static str, NodeId>,
    pub size: u64,
    /// By offset; the rest are zero.
    pub bytes: BTreeMap<u64, u8>,
    /// What the server said last, and whether the node has changed since.
    pub reported: Option<Stat>,
    pub changed: bool,
}

/// Nodes stay when they are deleted, so that their handles can be tried.
#[derive(Default)]
pub struct Tree {
    pub nodes: Vec<Node>,
}

impl Tree {
    pub fn add(&mut self, handle: FileHandle, kind: FileType, uid: u32, mode: u32) -> NodeId {
        assert!(self.nodes.iter().all(|node| node.handle != handle), "a handle is never used again");
        let (entries, bytes) = Default::default();
        self.nodes.push(Node {
            handle,
            kind,
            uid,
            mode,
            entries,
            size: 0,
            bytes,
            reported: None,
            changed: false,
        });
        self.nodes.len() - 1
    }

    pub fn is_directory(&self, node: NodeId) -> bool {
        self.nodes[node].kind == FileType::Directory
    }

    pub fn entry(&self, directory: NodeId, name: &str) -> Option<NodeId> {
        self.nodes[directory].entries.get(name).copied()
    }

    pub fn names(&self, node: NodeId) -> usize {
        self.nodes
            .iter()
            .flat_map(|directory| directory.entries.values())
            .filter(|&&child| child == node)
            .count()
    }

    pub fn links(&self, node: NodeId) -> usize {
        let subdirectories = self.nodes[node].entries.values().filter(|&&child| self.is_directory(child));
        if self.is_directory(node) { 2 + subdirectories.count() } else { self.names(node) }
    }

    fn contains(&self, top: NodeId, node: NodeId) -> bool {
        top == node || self.nodes[top].entries.values().any(|&child| self.contains(child, node))
    }

    /// Gives a name to `node`, or takes it away.
    pub fn bind(&mut self, directory: NodeId, name: &'static str, node: Option<NodeId>) {
        let entries = &mut self.nodes[directory].entries;
        let former = entries.remove(name);
        entries.extend(node.map(|node| (name, node)));
        [Some(directory), former, node]
            .into_iter()
            .flatten()
            .for_each(|node| self.nodes[node].changed = true);
    }

    pub fn write(&mut self, file: NodeId, offset: u64, data: &[u8]) {
        let file = &mut self.nodes[file];
        file.bytes.extend((offset..).zip(data.iter().copied()));
        (file.size, file.changed) = (file.size.max(offset + data.len() as u64), true);
    }

    pub fn truncate(&mut self, file: NodeId, size: u64) {
        let file = &mut self.nodes[file];
        file.bytes.split_off(&size);
        (file.size, file.changed) = (size, true);
    }

    pub fn read(&self, file: NodeId, offset: u64, count: usize) -> Vec<u8> {
        let file = &self.nodes[file];
        (offset..file.size).take(count).map(|at| file.bytes.get(&at).copied().unwrap_or(0)).collect()
    }

    pub fn check_mode(&self, uid: u32, node: NodeId, wanted: u32) -> Refusals {
        let node = &self.nodes[node];
        let shift = match () {
            () if uid == node.uid => 6,
            () if uid / 2 == node.uid / 2 => 3,
            () => 0,
        };
        refuse_if(uid != 0 && node.mode >> shift & wanted != wanted, Status::Access)
    }

    pub fn check_owner(&self, uid: u32, node: NodeId) -> Refusals {
        refuse_if(uid != 0 && uid != self.nodes[node].uid, Status::Perm)
    }

    pub fn check_find(&self, uid: u32, directory: NodeId, name: &str) -> Refusals {
        [
            self.check_mode(uid, directory, MAY_SEARCH),
            refuse_if(self.entry(directory, name).is_none(), Status::NoEnt),
        ]
        .concat()
    }

    pub fn check_add(&self, uid: u32, directory: NodeId, name: &str) -> Refusals {
        let taken = self.entry(directory, name).is_some();
        [self.check_mode(uid, directory, MAY_WRITE | MAY_SEARCH), refuse_if(taken, Status::Exist)].concat()
    }

    fn check_detach(&self, uid: u32, directory: NodeId, node: NodeId) -> Refusals {
        let protected = self.nodes[directory].mode & STICKY != 0 && uid != self.nodes[directory].uid;
        let sticky = if protected { self.check_owner(uid, node) } else { Vec::new() };
        [self.check_mode(uid, directory, MAY_WRITE | MAY_SEARCH), sticky].concat()
    }

    pub fn check_remove(&self, uid: u32, directory: NodeId, name: &str) -> Refusals {
        let Some(node) = self.entry(directory, name) else { return self.check_find(uid, directory, name) };
        [
            self.check_detach(uid, directory, node),
            refuse_if(!self.nodes[node].entries.is_empty(), Status::NotEmpty),
        ]
        .concat()
    }

    pub fn check_rename(&self, uid: u32, (from, old): (NodeId, &str), (to, new): (NodeId, &str)) -> Refusals {
        let mut refusals = [self.check_find(uid, from, old), self.check_mode(uid, to, MAY_SEARCH)].concat();
        let replaced = self.entry(to, new);
        let Some(moved) = self.entry(from, old).filter(|&moved| Some(moved) != replaced) else {
            return refusals;
        };
        refusals.extend(self.check_detach(uid, from, moved));
        refusals.extend(self.check_mode(uid, to, MAY_WRITE));
        if self.is_directory(moved) && from != to {
            refusals.extend(self.check_mode(uid, moved, MAY_WRITE));
            refusals.extend(refuse_if(self.contains(moved, to), Status::Inval));
        }
        if let Some(replaced) = replaced {
            refusals.extend(self.check_remove(uid, to, new));
            let mismatch = if self.is_directory(moved) { Status::NotDir } else { Status::IsDir };
            // RFC 8881 section 18.26.3 has one status for all that is wrong with the target.
            if self.is_directory(moved) != self.is_directory(replaced) || refusals.contains(&Status::NotEmpty)
            {
                refusals.push(Status::Exist);
            }
            refusals.extend(refuse_if(self.is_directory(moved) != self.is_directory(replaced), mismatch));
        }
        refusals
    }
}
