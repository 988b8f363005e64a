//! Reclaiming state after a restart (RFC 8881 section 8.4.2).
//!
//! The store names exactly the clients that hold state. Only they may reclaim, and grace ends as soon as
//! all of them have. A client loses its record before its state passes to another, and when it misses
//! a grace period, which closes both edge conditions of section 8.4.3.

use std::time::Duration;

use bytes::Bytes;
use foldhash::HashSet;
use tokio::time::Instant;
use tracing::info;

use super::State;
use crate::layout::{FileId, Term};
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::mds::tables::{Key, Table, Tables};
use crate::mds::volume::Volume;
use crate::xdr::nfs4::{ClientId, Status};

/// Grace does not end within this of the last reclaim, unless it has lasted two leases.
const QUIET_BEFORE_END: Duration = Duration::from_secs(2);

pub struct Grace {
    awaited: HashSet<Bytes>,
    ends_at: Instant,
    ends_at_latest: Instant,
}

fn client_key(owner: &[u8]) -> Key {
    Table::Client.key().bytes(owner)
}

impl Grace {
    pub(super) fn begin(tables: &mut Tables, volume: &Volume, now: Instant) -> Result<Option<Self>, FsError> {
        let awaited: HashSet<Bytes> = tables.all(&Table::Client.key())?.into_iter().collect();
        let lease = Duration::from_secs(volume.lease_seconds.into());
        if !awaited.is_empty() {
            info!(clients = awaited.len(), "waiting up to {lease:?} for clients to reclaim their state");
        }
        Ok((volume.term > Term(1)).then(|| Self {
            awaited,
            ends_at: now + lease,
            ends_at_latest: now + 2 * lease,
        }))
    }
}

impl State {
    pub fn in_grace(&self) -> bool {
        self.grace.is_some()
    }

    /// For anything that could conflict with state that has yet to be reclaimed.
    pub fn check_not_in_grace(&self) -> Result<(), Status> {
        if self.in_grace() { Err(Status::Grace) } else { Ok(()) }
    }

    /// Whether the client may take new state now, or reclaim old.
    pub fn check_claim(&mut self, id: ClientId, reclaim: bool, now: Instant) -> Result<(), Status> {
        let client =
            self.clients.get(&id).filter(|client| client.expulsion.is_none()).ok_or(Status::BadSession)?;
        match &mut self.grace {
            None if !reclaim && client.reclaim_complete => Ok(()),
            _ if !reclaim => Err(Status::Grace),
            Some(grace) if !client.reclaim_complete && grace.awaited.contains(&client.owner) => {
                grace.ends_at = grace.ends_at.max(now + QUIET_BEFORE_END).min(grace.ends_at_latest);
                Ok(())
            }
            _ => Err(Status::NoGrace),
        }
    }
}

impl Core {
    /// The client is about to take state. Reading the record makes the reply wait for its commit.
    pub(super) fn record(&mut self, id: ClientId) -> Result<(), Status> {
        let client = self.state.client(id)?;
        if client.revoked > 0 {
            return Ok(());
        }
        client.recorded_at = Some(self.now);
        let key = client_key(&client.owner);
        if self.tables.get::<Bytes>(&key)?.is_none() {
            self.tables.put(&key, &client.owner);
        }
        Ok(())
    }

    /// The client has acknowledged a loss, after which it may reclaim what it still has.
    pub(super) fn record_again(&mut self, id: ClientId) -> Result<(), Status> {
        if self.state.client(id)?.entries.is_empty() { Ok(()) } else { self.record(id) }
    }

    pub(super) fn unrecord(&mut self, id: ClientId) {
        if let Some(client) = self.state.clients.get_mut(&id)
            && client.recorded_at.take().is_some()
        {
            self.tables.delete(&client_key(&client.owner));
            self.tables.keep();
        }
    }

    pub fn complete_reclaim(&mut self, id: ClientId) -> Result<(), Status> {
        let client = self.state.clients.get_mut(&id).ok_or(Status::BadSession)?;
        if std::mem::replace(&mut client.reclaim_complete, true) {
            return Err(Status::CompleteAlready);
        }
        if self.state.grace.as_mut().is_some_and(|grace| grace.awaited.remove(&client.owner)) {
            // From here on the record is this incarnation's, to drop if it holds nothing.
            client.recorded_at = Some(self.now);
        }
        self.record_again(id)?;
        Ok(self.end_grace_if_due()?)
    }

    pub fn end_grace_if_due(&mut self) -> Result<(), FsError> {
        let due = |grace: &mut Grace| {
            (grace.awaited.is_empty() || self.now >= grace.ends_at)
                && self.cluster.earlier_terms_are_fenced(self.now)
        };
        let Some(grace) = self.state.grace.take_if(due) else { return Ok(()) };
        info!(clients_missing = grace.awaited.len(), "grace has ended");
        for owner in &grace.awaited {
            // One that reclaimed only a part could otherwise reclaim the rest after the next restart.
            let unfinished = self.state.owners.get(owner).and_then(|incarnations| incarnations.confirmed);
            if let Some(client) = unfinished.and_then(|id| self.state.clients.get_mut(&id)) {
                client.recorded_at = None;
            }
            self.tables.delete(&client_key(owner));
            self.tables.keep();
        }
        Volume::settle_lease(&mut self.tables, self.state.lease.as_secs() as u32)?;
        self.note_progress();
        for orphan in self.tables.all::<FileId>(&Table::Orphan.key())? {
            self.reap(orphan)?;
            self.tables.keep();
        }
        Ok(())
    }
}
