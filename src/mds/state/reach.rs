//! Which data servers a client cannot reach. Its calls to those would time out without a word to anyone.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::State;
use super::holdings::Holding;
use crate::mds::cluster::NodeId;
use crate::xdr::nfs4::ClientId;

/// How long a client that could not reach a node writes through this server instead. Linux shuns a device for as long.
const UNREACHABLE_TIME: Duration = Duration::from_secs(120);
/// Beyond this, the oldest of a client's other addresses is forgotten.
const ALIASES_MAX: usize = 32;

/// What is known of one client's ways to the data servers.
#[derive(Default)]
pub struct Ways {
    /// The addresses from which it calls them, other than the one that this server sees.
    aliases: VecDeque<IpAddr>,
    /// Until when it is given no write layouts on each of these nodes.
    unreachable: BTreeMap<NodeId, Instant>,
}

impl Ways {
    pub fn has_unreachable(&self, now: Instant) -> bool {
        self.unreachable.values().any(|&until| now < until)
    }
}

impl State {
    pub fn note_alias(&mut self, client: ClientId, address: IpAddr) {
        if let Some(client) = self.clients.get_mut(&client).filter(|client| client.address != address) {
            client.ways.aliases.retain(|&alias| alias != address);
            client.ways.aliases.push_front(address);
            client.ways.aliases.truncate(ALIASES_MAX);
        }
    }

    pub fn note_unreachable(&mut self, client: ClientId, node: NodeId, now: Instant) {
        if let Some(client) = self.clients.get_mut(&client) {
            client.ways.unreachable.retain(|_, &mut until| now < until);
            client.ways.unreachable.insert(node, now + UNREACHABLE_TIME);
        }
    }

    /// Whether writes that the client sent to `node` would probably fail, and be left dirty.
    pub fn cannot_reach(&self, client: ClientId, node: NodeId, now: Instant) -> bool {
        let until = self.clients.get(&client).and_then(|client| client.ways.unreachable.get(&node));
        until.is_some_and(|&until| now < until)
    }

    /// `node` has lost touch with the machine at `address`.
    pub fn note_cut_off(&mut self, address: IpAddr, node: NodeId, now: Instant) {
        let there =
            self.clients.iter().filter(|(_, it)| it.address == address || it.ways.aliases.contains(&address));
        for client in Vec::from_iter(there.map(|(&id, _)| id)) {
            self.note_unreachable(client, node, now);
            for serial in Vec::from_iter(self.entries_of(client)) {
                if matches!(self.holding(serial), Some(Holding::Layout(layout)) if layout.nodes.contains(&node))
                {
                    self.recall_layout(serial, now);
                }
            }
        }
    }
}
