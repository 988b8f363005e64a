//! The writers of one file, with the sums that each open and lock of it needs, however many they are.

use std::collections::{BTreeMap, BTreeSet};

use fanfs_layout::WriterId;

use super::holdings::Serial;
use crate::cluster::NodeId;

struct Member {
    layout: Serial,
    /// Those that it calls. None once it is recalled.
    nodes: BTreeSet<NodeId>,
}

#[derive(Default)]
pub struct FileWriters {
    members: BTreeMap<WriterId, Member>,
    /// How many members call each node.
    callers: BTreeMap<NodeId, u32>,
    recalled: BTreeSet<Serial>,
}

impl FileWriters {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn layout_of(&self, id: WriterId) -> Option<Serial> {
        Some(self.members.get(&id)?.layout)
    }

    /// Adds a writer, or further nodes to one.
    pub fn note_calling(&mut self, id: WriterId, layout: Serial, nodes: &[NodeId]) {
        let member = self.members.entry(id).or_insert(Member { layout, nodes: BTreeSet::new() });
        if self.recalled.contains(&layout) {
            return;
        }
        for &node in nodes {
            if member.nodes.insert(node) {
                *self.callers.entry(node).or_default() += 1;
            }
        }
    }

    pub fn note_recalled(&mut self, id: WriterId) {
        let Some(member) = self.members.get_mut(&id) else { return };
        self.recalled.insert(member.layout);
        for node in std::mem::take(&mut member.nodes) {
            match self.callers.get_mut(&node) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.callers.remove(&node),
            }
        }
    }

    pub fn remove(&mut self, id: WriterId) {
        self.note_recalled(id);
        if let Some(member) = self.members.remove(&id) {
            self.recalled.remove(&member.layout);
        }
    }

    /// The layouts that are recalled and not back yet.
    pub fn recalled(&self) -> impl Iterator<Item = Serial> {
        self.recalled.iter().copied()
    }

    /// The nodes that any writer but `except` calls.
    pub fn nodes(&self, except: Option<WriterId>) -> Vec<NodeId> {
        let own = except.and_then(|id| self.members.get(&id));
        let own_count = |node| u32::from(own.is_some_and(|member| member.nodes.contains(node)));
        self.callers.iter().filter(|&(node, &count)| count > own_count(node)).map(|(&node, _)| node).collect()
    }
}
