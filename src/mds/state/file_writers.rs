//! The writers of one file, with the sums that each open and lock of it needs, however many they are.

use fanfs_layout::WriterId;

use super::SharedSet;
use super::file_state::Serial;
use crate::cluster::NodeId;
use crate::txn::{SmallMap, SmallSet};

#[derive(Clone)]
struct Member {
    layout: Serial,
    /// The nodes that the writer calls. There are none once its layout is recalled.
    nodes: SmallSet<NodeId>,
}

#[derive(Clone, Default)]
pub(super) struct FileWriters {
    members: SmallMap<WriterId, Member>,
    /// How many members call each node.
    callers: SmallMap<NodeId, u32>,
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
    pub fn note_calling(&mut self, id: WriterId, layout: Serial, nodes: &SmallSet<NodeId>) {
        let mut member =
            self.members.get(&id).cloned().unwrap_or(Member { layout, nodes: SmallSet::default() });
        if !self.recalled.contains(&layout) {
            for &node in nodes.iter().filter(|node| !member.nodes.contains(node)) {
                self.callers.insert(node, self.callers.get(&node).unwrap_or(&0) + 1);
            }
            member.nodes = nodes.clone();
        }
        self.members.insert(id, member);
    }

    pub fn note_recalled(&mut self, id: WriterId) {
        let Some(member) = self.members.get_mut(&id) else { return };
        self.recalled.insert_mut(member.layout);
        let nodes = std::mem::take(&mut member.nodes);
        self.uncount(&nodes);
    }

    fn uncount(&mut self, nodes: &SmallSet<NodeId>) {
        for node in nodes.iter() {
            match self.callers.get_mut(node) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.callers.remove(node),
            }
        }
    }

    pub fn remove(&mut self, id: WriterId) {
        let Some(member) = self.members.remove(&id) else { return };
        self.recalled.remove_mut(&member.layout);
        self.uncount(&member.nodes);
    }
}
