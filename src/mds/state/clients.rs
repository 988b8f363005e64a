//! Client ids (RFC 8881 section 18.35). An owner, which is one machine, has a new client id each time it boots.

use std::net::IpAddr;

use bytes::Bytes;
use fanfs_layout::FileId;
use fanfs_rt::rng::HashSet;
use fanfs_xdr::nfs4::{ClientId, CreateSessionOk, SessionId, Status, Verifier};
use hashlink::LruCache;
use tokio::time::Instant;
use tracing::warn;

use super::holdings::{Kind, Serial, Tally};
use super::implementation::Fallback;
use super::reach::Unreachable;
use super::{CLIENTS_MAX, State};
use crate::cluster::Fence;
use crate::core::Core;

pub const SERVER_NAME: &str = concat!("fanfs ", env!("CARGO_PKG_VERSION"));
/// Just under the 5,000 delegations beyond which Linux returns one with every close.
const RECENT_OPENS_MAX: usize = 4096;

/// Who set a client id up: the uid, if the call had one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Principal(pub Option<u32>);

#[derive(Clone, Copy, Default)]
pub struct Incarnations {
    pub confirmed: Option<ClientId>,
    pub unconfirmed: Option<ClientId>,
}

pub struct Client {
    pub owner: Bytes,
    verifier: Verifier,
    pub principal: Principal,
    pub address: IpAddr,
    pub confirmed: bool,
    pub renewed_at: Instant,
    /// The sequence id of its last CREATE_SESSION, and the reply to that.
    pub create_sequence: u32,
    pub create_reply: Option<CreateSessionOk>,
    pub sessions: Vec<SessionId>,
    pub reclaim_complete: bool,
    /// When it last took state, as long as the store has its name.
    pub recorded_at: Option<Instant>,
    pub entries: HashSet<Serial>,
    pub tally: Tally,
    /// File data that it has sent through this server.
    pub proxied_bytes: u64,
    /// How many of its entries are revoked delegations, and when SEQUENCE first told it of the latest.
    pub revoked: usize,
    pub told_of_loss_at: Option<Instant>,
    pub recently_opened: LruCache<FileId, ()>,
    pub unreachable: Unreachable,
    pub fallback: Fallback,
    /// It has lost its sessions, and loses its state once these are in force.
    pub expulsion: Option<Vec<Fence>>,
}

pub struct Exchanged {
    pub client: ClientId,
    pub sequence: u32,
    pub confirmed: bool,
}

impl State {
    pub(super) fn client(&mut self, id: ClientId) -> Result<&mut Client, Status> {
        self.clients.get_mut(&id).filter(|client| client.expulsion.is_none()).ok_or(Status::StaleClientId)
    }

    pub fn owner_of(&mut self, id: ClientId) -> Result<&[u8], Status> {
        Ok(&self.client(id)?.owner)
    }

    pub fn note_fallback(&mut self, id: ClientId, fallback: Fallback) {
        self.clients.entry(id).and_modify(|client| client.fallback = fallback);
    }

    pub fn fallback_of(&self, id: ClientId) -> Fallback {
        self.clients.get(&id).map(|client| client.fallback).unwrap_or_default()
    }

    /// A call that is held counts as a renewal (RFC 8881 section 8.3).
    pub fn renew(&mut self, id: ClientId, now: Instant) {
        self.clients.entry(id).and_modify(|client| client.renewed_at = now);
    }

    pub(super) fn is_silent(&self, id: ClientId, now: Instant) -> bool {
        self.clients
            .get(&id)
            .is_some_and(|client| client.expulsion.is_some() || now > client.renewed_at + self.lease)
    }

    fn add_client(
        &mut self,
        owner: &[u8],
        verifier: Verifier,
        principal: Principal,
        address: IpAddr,
        now: Instant,
    ) -> ClientId {
        // A client only compares its id with others, so a 24-bit term leaves room enough for the serial.
        let id = ClientId(u64::from(self.term.0) << 40 ^ self.next_serial());
        let owner = Bytes::copy_from_slice(owner);
        self.owners.entry(owner.clone()).or_default().unconfirmed = Some(id);
        let client = Client {
            owner,
            verifier,
            principal,
            address,
            confirmed: false,
            renewed_at: now,
            create_sequence: 0,
            create_reply: None,
            sessions: Vec::new(),
            reclaim_complete: false,
            recorded_at: None,
            entries: HashSet::default(),
            tally: Tally::default(),
            proxied_bytes: 0,
            revoked: 0,
            told_of_loss_at: None,
            recently_opened: LruCache::new(RECENT_OPENS_MAX),
            unreachable: Unreachable::default(),
            fallback: Fallback::default(),
            expulsion: None,
        };
        self.clients.insert(id, client);
        id
    }

    fn warn_of_clash(&self, known: &Client, address: IpAddr) {
        if known.address != address && self.clash_warning.allows() {
            warn!(
                "the clients at {} and {address} both call themselves \"{}\" and will destroy each other's opens and locks: \
                 give each its own host name, or its own nfs.nfs4_unique_id",
                known.address,
                known.owner.escape_ascii()
            );
        }
    }
}

impl Core {
    /// The cases are those of RFC 8881 section 18.35.4.
    pub fn exchange_id(
        &mut self,
        (owner, verifier): (&[u8], Verifier),
        principal: Principal,
        address: IpAddr,
        update: bool,
    ) -> Result<Exchanged, Status> {
        let incarnations = self.state.owners.get(owner).copied().unwrap_or_default();
        if let Some(id) = incarnations.confirmed {
            let (known, silent) = (&self.state.clients[&id], self.state.is_silent(id, self.now));
            // With the same verifier it is one machine, at another of its addresses.
            if !silent && known.verifier != verifier {
                self.state.warn_of_clash(known, address);
            }
            match (known.principal == principal, known.verifier == verifier) {
                _ if known.expulsion.is_some() => self.expel(id)?,
                (true, true) => {
                    return Ok(Exchanged {
                        client: id,
                        sequence: known.create_sequence.wrapping_add(1),
                        confirmed: true,
                    });
                }
                (false, _) if update => return Err(Status::Perm),
                (true, false) if update => return Err(Status::NotSame),
                // It has rebooted. The old incarnation goes when the new one is confirmed.
                (true, false) => {}
                (false, _) if silent || known.sessions.is_empty() && known.entries.is_empty() => {
                    self.expel(id)?
                }
                (false, _) => return Err(Status::ClientIdInUse),
            }
        }
        if update {
            return Err(Status::NoEnt);
        }
        if let Some(unconfirmed) = incarnations.unconfirmed {
            self.forget_client(unconfirmed)?;
        }
        if self.state.clients.len() >= CLIENTS_MAX {
            self.expel_longest_silent()?;
            return Err(Status::Delay);
        }
        let client = self.state.add_client(owner, verifier, principal, address, self.now);
        Ok(Exchanged { client, sequence: 1, confirmed: false })
    }

    pub fn destroy_client(&mut self, id: ClientId) -> Result<(), Status> {
        let client = self.state.client(id)?;
        // Linux forgets unused layouts without a word, so those alone do not make it busy.
        let holds_state = client.entries.len() > client.tally.count(Kind::Layout);
        if !client.sessions.is_empty() || holds_state {
            return Err(Status::ClientIdBusy);
        }
        Ok(self.forget_client(id)?)
    }
}
