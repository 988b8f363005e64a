//! Which data servers a client cannot reach. Its calls to those would time out without a word to anyone.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use fanfs_xdr::nfs4::ClientId;
use hashlink::LruCache;
use tokio::time::Instant;

use super::State;
use super::holdings::Holding;
use crate::cluster::NodeId;

/// How long a client that could not reach a node writes through this server instead. Linux shuns a device for as long.
const UNREACHABLE_TIME: Duration = Duration::from_secs(120);
/// Beyond this, the oldest is forgotten.
const ALIASES_MAX: usize = 262_144;

/// Pairs of an address from which a machine calls data servers, and the other one that this server sees. They are not
/// kept by client, since a machine that mounts again is a new one.
pub struct Aliases(LruCache<(IpAddr, IpAddr), ()>);

impl Default for Aliases {
    fn default() -> Self {
        Self(LruCache::new(ALIASES_MAX))
    }
}

/// The nodes that one client could not reach, and until when it is given no write layouts on each.
#[derive(Default)]
pub struct Unreachable(BTreeMap<NodeId, Instant>);

impl Unreachable {
    pub fn has_any(&self, now: Instant) -> bool {
        self.0.values().any(|&until| now < until)
    }
}

impl State {
    pub fn note_alias(&mut self, alias: IpAddr, address: IpAddr) {
        if alias != address {
            self.aliases.0.insert((alias, address), ());
        }
    }

    pub fn note_unreachable(&mut self, client: ClientId, node: NodeId, now: Instant) {
        if let Some(client) = self.clients.get_mut(&client) {
            client.unreachable.0.retain(|_, &mut until| now < until);
            client.unreachable.0.insert(node, now + UNREACHABLE_TIME);
        }
    }

    /// Whether writes that the client sent to `node` would probably fail, and be left dirty.
    pub fn cannot_reach(&self, client: ClientId, node: NodeId, now: Instant) -> bool {
        let until = self.clients.get(&client).and_then(|client| client.unreachable.0.get(&node));
        until.is_some_and(|&until| now < until)
    }

    /// `node` has lost touch with the machine at `address`.
    pub fn note_cut_off(&mut self, address: IpAddr, node: NodeId, now: Instant) {
        let there = self
            .clients
            .iter()
            .filter(|(_, it)| it.address == address || self.aliases.0.contains_key(&(address, it.address)));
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
