//! What an admin may see of clients and their state, and may take from them.

use std::net::IpAddr;

use fanfs_control::activity::{ClientReport, ClientState, HoldingKind, HoldingReport, HoldingsReport};
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use fanfs_xdr::nfs4::ClientId;
use tokio::time::Instant;
use tracing::warn;

use super::State;
use super::clients::Client;
use super::holdings::{Holding, Kind, Serial};
use crate::core::Core;
use crate::error::FsError;

const NAME_CHARACTERS_MAX: usize = 64;

/// Linux calls itself `Linux NFSv4.2 HOST`, or `Linux NFSv4.2 UNIQUE_ID/HOST`.
fn host_name(owner: &[u8]) -> String {
    let owner = String::from_utf8_lossy(owner);
    let host = owner.strip_prefix("Linux NFSv").and_then(|rest| rest.rsplit([' ', '/']).next());
    host.unwrap_or(&owner).chars().take(NAME_CHARACTERS_MAX).collect()
}

/// Entries that are to be described, a few at a time.
pub struct Listing(Vec<Serial>);

impl State {
    fn confirmed(&self) -> impl Iterator<Item = (ClientId, &Client)> {
        self.clients.iter().filter(|(_, client)| client.confirmed).map(|(&id, client)| (id, client))
    }

    pub fn client_reports(&self, now: Instant) -> Vec<(ClientId, ClientReport)> {
        let report = |id: ClientId, client: &Client| ClientReport {
            id: format!("{:x}", id.0),
            name: host_name(&client.owner),
            address: client.address,
            state: if self.is_silent(id, now) { ClientState::Silent } else { ClientState::Active },
            idle_seconds: now.saturating_duration_since(client.renewed_at).as_secs(),
            opens: client.tally.count(Kind::Open),
            locks: client.tally.count(Kind::LockRange),
            delegations: client.tally.count(Kind::Delegation),
            layouts: client.tally.count(Kind::Layout),
            proxied_bytes: client.proxied_bytes,
        };
        self.confirmed().map(|(id, client)| (id, report(id, client))).collect()
    }

    /// One machine has a client id for each minor version that it mounts with.
    pub fn clients_by_address(&self) -> HashMap<IpAddr, Vec<ClientId>> {
        let mut clients = HashMap::<_, Vec<_>>::default();
        self.confirmed().for_each(|(id, client)| clients.entry(client.address).or_default().push(id));
        clients
    }

    pub fn host_name(&self, client: ClientId) -> Option<String> {
        self.clients.get(&client).map(|client| host_name(&client.owner))
    }

    pub fn note_proxied(&mut self, client: ClientId, bytes: u64) {
        self.clients.entry(client).and_modify(|client| client.proxied_bytes += bytes);
    }

    pub fn proxied_bytes(&self, address: IpAddr) -> u64 {
        let there = self.clients.values().filter(|client| client.address == address);
        there.map(|client| client.proxied_bytes).sum()
    }

    /// Who last asked for this client's layout.
    pub fn layout_user(&self, client: ClientId, file: FileId) -> Option<u32> {
        match self.holding(self.layout_of(client, file)?)? {
            Holding::Layout(layout) => layout.user,
            _ => None,
        }
    }

    pub fn held_by(&self, client: ClientId) -> Listing {
        Listing(self.entries_of(client).collect())
    }

    pub fn holders_of(&self, file: FileId) -> Listing {
        let serials = self.files.get(&file).into_iter().flat_map(|state| {
            state.locks.values().chain(state.opens.values()).chain(state.delegations.values())
        });
        Listing(serials.copied().collect())
    }

    /// About `count` more, without their paths, or `None` at the end.
    pub fn describe(&self, listing: &mut Listing, count: usize) -> Option<HoldingsReport> {
        let page = listing.0.split_off(listing.0.len().saturating_sub(count));
        let (mut reports, mut locks) = (Vec::new(), 0);
        for entry in page.iter().filter_map(|serial| self.entries.get(serial)) {
            let Some(client) = self.clients.get(&entry.client) else { continue };
            let report = |kind, write, range| HoldingReport {
                kind,
                write,
                range,
                inode: entry.file.0,
                path: None,
                client: host_name(&client.owner),
                address: client.address,
            };
            match &entry.holding {
                Holding::Open(_) => reports.push(report(HoldingKind::Open, entry.holding.writes(), None)),
                Holding::Delegation(held) => {
                    reports.push(report(HoldingKind::Delegation, held.kind.write, None))
                }
                Holding::Lock(lock) => {
                    for span in lock.ranges.iter().take(count.saturating_sub(locks)) {
                        reports.push(report(
                            HoldingKind::Lock,
                            span.exclusive,
                            Some((span.first, span.last)),
                        ));
                    }
                    locks += lock.ranges.len();
                }
                Holding::Layout(_) | Holding::Revoked => {}
            }
        }
        (!page.is_empty())
            .then_some(HoldingsReport { holdings: reports, omitted: locks.saturating_sub(count) })
    }
}

impl Core {
    /// As if its lease had run out and another needed all that it holds.
    pub fn evict_client(&mut self, id: ClientId) -> Result<(), FsError> {
        if let Some(client) = self.state.clients.get(&id).filter(|client| client.expulsion.is_none()) {
            warn!(client = %client.address, name = ?host_name(&client.owner), "an admin evicts a client");
        }
        self.expel(id)?;
        self.note_progress();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_host_name_is_found_in_what_linux_calls_itself() {
        let owners = [&b"Linux NFSv4.2 gpu-07"[..], b"Linux NFSv4.1 9f2c/gpu-08", b"other\xff client"];
        assert_eq!(owners.map(super::host_name), ["gpu-07", "gpu-08", "other\u{fffd} client"]);
    }
}
