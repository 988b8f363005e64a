//! The writers of one file, with the sums that each open and lock of it needs, however many they are.

use fanfs_layout::WriterId;

use super::file_state::Serial;
use super::{SharedMap, SharedSet};
use crate::cluster::NodeId;

#[derive(Clone)]
struct Member {
    layout: Serial,
    /// The nodes that the writer calls. There are none once its layout is recalled.
    nodes: SharedSet<NodeId>,
}

#[derive(Clone, Default)]
pub(super) struct FileWriters {
    members: SharedMap<WriterId, Member>,
    /// How many members call each node.
    callers: SharedMap<NodeId, u32>,
    recalled: SharedSet<Serial>,
}

impl FileWriters {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn layout_of(&self, id: WriterId) -> Option<Serial> {
        Some(self.members.get(&id)?.layout)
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

    /// Adds a writer, or further nodes to one.
    pub fn note_calling(&mut self, id: WriterId, layout: Serial, nodes: &SharedSet<NodeId>) {
        let mut member =
            self.members.get(&id).cloned().unwrap_or(Member { layout, nodes: SharedSet::default() });
        if !self.recalled.contains(&layout) {
            for &node in nodes.iter().filter(|node| !member.nodes.contains(node)) {
                self.callers.insert_mut(node, self.callers.get(&node).unwrap_or(&0) + 1);
            }
            member.nodes = nodes.clone();
        }
        self.members.insert_mut(id, member);
    }

    pub fn note_recalled(&mut self, id: WriterId) {
        let Some(member) = self.members.get_mut(&id) else { return };
        self.recalled.insert_mut(member.layout);
        for node in &std::mem::take(&mut member.nodes) {
            match self.callers.get_mut(node) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.callers.remove_mut(node),
            }
        }
    }

    pub fn remove(&mut self, id: WriterId) {
        self.note_recalled(id);
        if let Some(layout) = self.layout_of(id) {
            self.recalled.remove_mut(&layout);
        }
        self.members.remove_mut(&id);
    }
}
