//! What an admin may see of clients and their state.

use std::sync::Arc;
#[cfg(any(test, feature = "sim"))]
use std::sync::atomic::Ordering;

use fanfs_control::activity::{ClientReport, ClientState, HoldingKind, HoldingReport, HoldingsReport};
use fanfs_layout::FileId;
use fanfs_xdr::nfs4::ClientId;
use tokio::time::Instant;

use super::StateTables;
use super::client::{Client, Kind};
use super::clients::Clients;
use super::file_state::{FileState, Holding};

const NAME_CHARACTERS_MAX: usize = 64;

/// Gives the host's name in a client's owner. Linux calls itself `Linux NFSv4.2 HOST`, or `Linux NFSv4.2
/// UNIQUE_ID/HOST`.
fn host_name(owner: &[u8]) -> String {
    let owner = String::from_utf8_lossy(owner);
    let host = owner.strip_prefix("Linux NFSv").and_then(|rest| rest.rsplit([' ', '/']).next());
    host.unwrap_or(&owner).chars().take(NAME_CHARACTERS_MAX).collect()
}

impl Client {
    pub fn host_name(&self) -> String {
        host_name(&self.owner)
    }

    pub fn proxied_bytes(&self) -> u64 {
        self.status().proxied_bytes
    }

    pub fn report(&self, now: Instant) -> ClientReport {
        let (state, status) =
            (if self.is_silent(now) { ClientState::Silent } else { ClientState::Active }, self.status());
        let count = |kind: Kind| status.counts[kind as usize];
        ClientReport {
            id: format!("{:x}", self.id.0),
            name: self.host_name(),
            address: self.address,
            state,
            idle_seconds: now.saturating_duration_since(status.renewed_at).as_secs(),
            opens: count(Kind::Open),
            locks: count(Kind::LockRange),
            delegations: count(Kind::Delegation),
            layouts: count(Kind::Layout),
            proxied_bytes: status.proxied_bytes,
        }
    }
}

impl Clients {
    /// Gives the clients that have made a session. One machine has one for each minor version that it mounts with.
    pub fn confirmed(&self) -> Vec<Arc<Client>> {
        self.all().into_iter().filter(|client| client.status().is_confirmed).collect()
    }
}

impl FileState {
    /// Describes what `client` or else everybody holds, without paths, and with at most `locks_max` locked ranges.
    pub fn describe(&self, file: FileId, client: Option<ClientId>, locks_max: usize) -> HoldingsReport {
        let (mut holdings, mut locks) = (Vec::new(), 0);
        for entry in
            self.entries.values().filter(|entry| client.is_none_or(|client| entry.client.id == client))
        {
            let report = |kind, write, range| HoldingReport {
                kind,
                write,
                range,
                inode: file.0,
                path: None,
                client: entry.client.host_name(),
                address: entry.client.address,
            };
            match &entry.holding {
                Holding::Open(_) => holdings.push(report(HoldingKind::Open, entry.holding.writes(), None)),
                Holding::Delegation(held) => {
                    holdings.push(report(HoldingKind::Delegation, held.kind.write, None))
                }
                Holding::Lock(lock) => {
                    for span in lock.ranges.iter().take(locks_max.saturating_sub(locks)) {
                        holdings.push(report(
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
        HoldingsReport { holdings, omitted: locks.saturating_sub(locks_max) }
    }
}

impl StateTables {
    /// Gives how many files are in doubt.
    pub fn doubt_count(&self) -> usize {
        self.files.to_sweep().into_iter().filter(|&file| self.files.peek(file).has_doubts()).count()
    }

    /// Gives the size of every table, by name.
    pub fn census(&self) -> Vec<(&'static str, usize)> {
        let (clients, sessions) =
            (self.clients.all().len(), self.clients.sessions.each().map(|shard| shard.len()).sum());
        let held = Kind::NAMED.map(|(kind, name)| (name, self.clients.count(kind)));
        [("clients", clients), ("sessions", sessions), ("doubts", self.doubt_count())]
            .into_iter()
            .chain(held)
            .collect()
    }

    /// Gives the size of the indexes behind those tables.
    #[cfg(any(test, feature = "sim"))]
    pub fn index_census(&self) -> [(&'static str, usize); 5] {
        let owners = self.clients.registry.lock().by_owner.len();
        [
            ("owners", owners),
            ("slots", self.clients.slot_count.load(Ordering::Relaxed)),
            ("files", self.files.select(|_| true).len()),
            ("swept", self.files.to_sweep().len()),
            ("waiters", self.files.waiter_count.load(Ordering::Relaxed)),
        ]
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
