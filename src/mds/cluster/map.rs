//! The nodes and drives, with the tables that placement looks them up in.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fmt::Debug;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use fanfs_control::DriveUuid;
use fanfs_layout::{Destination, DriveId, Epoch, Tier};
use fanfs_rt::rng::{HashMap, HashSet};
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::status::{DriveStatus, NodeStatus};
use crate::schema::{AdminState, DriveRecord};

/// The most drives that placement weighs against each other. A larger zone is dealt into groups of this size.
const GROUP_DRIVES_MAX: usize = 64;

/// A node's place in the [`ClusterMap`]. It holds for one term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub u32);

/// Some of the drives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone<'a> {
    /// Every drive, if no node has that tier.
    Default,
    Tier(&'a Tier),
    Node(&'a str),
    Anywhere,
}

impl<'a> Zone<'a> {
    pub fn of_tier(tier: &'a Tier) -> Self {
        if tier.is_default() { Self::Default } else { Self::Tier(tier) }
    }

    /// Gives the zone that takes writes for a destination. Data for a bucket is written to the default tier first.
    pub fn for_writing(destination: &'a Destination) -> Self {
        match destination {
            Destination::Drives(tier) => Self::of_tier(tier),
            Destination::Unset | Destination::Bucket(_) => Self::Default,
        }
    }
}

impl fmt::Display for Zone<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default | Self::Anywhere => write!(out, "tier {}", Tier::default()),
            Self::Tier(tier) => write!(out, "tier {tier}"),
            Self::Node(node) => write!(out, "node {node:?}"),
        }
    }
}

#[derive(Clone)]
pub(super) struct Node {
    pub name: String,
    /// The drives that have not been removed.
    pub drives: Vec<DriveId>,
    /// The clients that run on this node.
    pub local_clients: Vec<IpNet>,
    /// The node has had a drive in use during this term.
    pub was_in_use: bool,
    pub status: Arc<Mutex<NodeStatus>>,
}

#[derive(Clone)]
pub(super) struct Drive {
    pub record: DriveRecord,
    pub node: NodeId,
    pub status: Arc<Mutex<DriveStatus>>,
    pub intents_queued: Arc<Notify>,
}

/// The drives of one zone, with those of each node together.
#[derive(Clone, Default)]
pub(super) struct ZoneTable {
    drives: Vec<DriveId>,
    failure_domains: usize,
}

#[derive(Clone, Default)]
pub(super) struct ClusterMap {
    pub nodes: Vec<Arc<Node>>,
    pub drives: BTreeMap<DriveId, Arc<Drive>>,
    nodes_by_name: HashMap<String, NodeId>,
    drives_by_uuid: HashMap<[u8; 16], DriveId>,
    /// The nodes by the networks of their local clients, and those by the length of their prefix.
    nodes_by_client: BTreeMap<u8, HashMap<IpNet, Vec<NodeId>>>,
    tiers: BTreeMap<Tier, ZoneTable>,
    everywhere: ZoneTable,
    has_default_tier: bool,
}

impl ZoneTable {
    /// Gives the drives in groups, each of which has its share of every node. The first is the one for `turn`.
    pub fn groups(&self, turn: u64) -> impl Iterator<Item = impl Iterator<Item = DriveId>> {
        let count = self.drives.len().div_ceil(GROUP_DRIVES_MAX);
        (0..count).map(move |group| {
            self.drives.iter().copied().skip((turn as usize % count + group) % count).step_by(count)
        })
    }

    pub fn drives(&self) -> &[DriveId] {
        &self.drives
    }

    pub fn failure_domains(&self) -> usize {
        self.failure_domains
    }
}

impl ClusterMap {
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }

    pub fn node_mut(&mut self, id: NodeId) -> &mut Node {
        Arc::make_mut(&mut self.nodes[id.0 as usize])
    }

    pub fn node_named(&self, name: &str) -> Option<NodeId> {
        self.nodes_by_name.get(name).copied()
    }

    pub fn drive_with(&self, uuid: DriveUuid) -> Option<&Drive> {
        Some(&self.drives[self.drives_by_uuid.get(&uuid.0)?])
    }

    pub fn record(&self, drive: DriveId) -> Option<&DriveRecord> {
        Some(&self.drives.get(&drive)?.record)
    }

    pub fn has_default_tier(&self) -> bool {
        self.has_default_tier
    }

    /// Gives the nodes on which `client` runs.
    pub fn nodes_of_client(&self, client: IpAddr) -> BTreeSet<NodeId> {
        let networks = self
            .nodes_by_client
            .iter()
            .filter_map(|(&length, nodes)| nodes.get(&IpNet::new(client, length).ok()?.trunc()));
        networks.flatten().copied().collect()
    }

    pub fn lies_in(&self, drive: DriveId, zone: Zone) -> bool {
        self.record(drive).is_some_and(|record| match zone {
            Zone::Default => !self.has_default_tier || record.tier.is_default(),
            Zone::Tier(tier) => record.tier == *tier,
            Zone::Node(name) => record.node == name,
            Zone::Anywhere => true,
        })
    }

    pub fn table_of(&self, zone: Zone) -> Cow<'_, ZoneTable> {
        let of_tier = |tier: &Tier| self.tiers.get(tier).map_or_else(Cow::default, Cow::Borrowed);
        match zone {
            Zone::Default if self.has_default_tier => of_tier(&Tier::default()),
            Zone::Default | Zone::Anywhere => Cow::Borrowed(&self.everywhere),
            Zone::Tier(tier) => of_tier(tier),
            Zone::Node(name) => {
                Cow::Owned(self.table(
                    self.node_named(name).map_or_else(Vec::new, |node| self.node(node).drives.clone()),
                ))
            }
        }
    }

    fn table(&self, drives: Vec<DriveId>) -> ZoneTable {
        let domains: HashSet<_> =
            drives.iter().map(|drive| &self.drives[drive].record.failure_domain).collect();
        ZoneTable { failure_domains: domains.len(), drives }
    }

    /// Adds a drive, or moves a known one to the node that `record` names. [`Self::reindex`] must follow.
    pub fn add_drive(&mut self, record: DriveRecord, term_start: Epoch, now: Instant) {
        let (id, is_in_use) = (record.id, record.admin_state != AdminState::Removed);
        let node = *self.nodes_by_name.entry(record.node.clone()).or_insert_with(|| {
            let status = Arc::new(Mutex::new(NodeStatus::new(now)));
            self.nodes.push(Arc::new(Node {
                name: record.node.clone(),
                drives: Vec::new(),
                local_clients: Vec::new(),
                was_in_use: false,
                status,
            }));
            NodeId(self.nodes.len() as u32 - 1)
        });
        self.drives_by_uuid.insert(record.uuid.0, id);
        let drive = match self.drives.remove(&id) {
            Some(old) => {
                self.node_mut(old.node).drives.retain(|&drive| drive != id);
                // The sender on the former link may still run, and must not take a wake-up.
                Drive { record, node, intents_queued: Arc::default(), ..Arc::unwrap_or_clone(old) }
            }
            None => Drive {
                record,
                node,
                status: Arc::new(Mutex::new(DriveStatus::new(term_start, now))),
                intents_queued: Arc::default(),
            },
        };
        if is_in_use {
            let node = self.node_mut(node);
            node.was_in_use = true;
            node.drives.push(id);
        }
        self.drives.insert(id, drive.into());
    }

    /// Makes the tables anew from the nodes and drives.
    pub fn reindex(&mut self) {
        let in_use: Vec<_> = self.nodes.iter().flat_map(|node| &node.drives).copied().collect();
        let mut tiers = BTreeMap::<&Tier, Vec<_>>::new();
        for drive in &in_use {
            tiers.entry(&self.drives[drive].record.tier).or_default().push(*drive);
        }
        self.tiers = tiers.into_iter().map(|(tier, drives)| (tier.clone(), self.table(drives))).collect();
        self.has_default_tier = self.tiers.contains_key(&Tier::default());
        self.everywhere = self.table(in_use);
        self.nodes_by_client.clear();
        for (id, node) in (0..).zip(&self.nodes) {
            for network in &node.local_clients {
                self.nodes_by_client
                    .entry(network.prefix_len())
                    .or_default()
                    .entry(network.trunc())
                    .or_default()
                    .push(NodeId(id));
            }
        }
    }
}
