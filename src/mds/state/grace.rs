//! Reclaiming state after a restart (RFC 8881 section 8.4.2).
//!
//! The store names the clients that hold state, or did or mounted a moment ago. Only they may reclaim, and
//! grace ends as soon as all of them have. A client loses its record before its state passes to another,
//! and when it misses a grace period, which closes both edge conditions of section 8.4.3.

use std::time::Duration;

use bytes::Bytes;
use fanfs_layout::{FileId, Term};
use fanfs_rt::rng::HashSet;
use fanfs_xdr::nfs4::{ClientId, Status};
use tokio::time::Instant;
use tracing::info;

use super::State;
use super::clients::Client;
use crate::core::Core;
use crate::error::FsError;
use crate::tables::{Key, Table, Tables};
use crate::volume::Volume;

/// Grace does not run out within this of the last reclaim, unless it has lasted two leases.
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
        match &self.grace {
            None => Ok(()),
            // Only the data servers are still waited for, which is over soon enough to hold the call.
            Some(grace) if grace.awaited.is_empty() => Err(Status::Delay),
            Some(_) => Err(Status::Grace),
        }
    }

    /// Whether the client may take new state now, or reclaim old.
    pub fn check_claim(&mut self, id: ClientId, reclaim: bool, now: Instant) -> Result<(), Status> {
        let client =
            self.clients.get(&id).filter(|client| client.expulsion.is_none()).ok_or(Status::BadSession)?;
        if !reclaim {
            return if client.reclaim_complete { self.check_not_in_grace() } else { Err(Status::Grace) };
        }
        match &mut self.grace {
            Some(grace) if !client.reclaim_complete && grace.awaited.contains(&client.owner) => {
                grace.ends_at = grace.ends_at.max(now + QUIET_BEFORE_END).min(grace.ends_at_latest);
                Ok(())
            }
            _ => Err(Status::NoGrace),
        }
    }
}

impl Core {
    /// The client is about to take state. The reply waits until its record is durable, and until that of
    /// whoever held the state before is gone.
    pub(super) fn record(&mut self, id: ClientId) -> Result<(), FsError> {
        self.tables.depend_on(self.state.last_forfeit);
        let in_grace = self.state.in_grace();
        let may_reclaim = |client: &&mut Client| client.revoked == 0 && (client.reclaim_complete || in_grace);
        let Some(client) = self.state.clients.get_mut(&id).filter(may_reclaim) else { return Ok(()) };
        client.recorded_at = Some(self.now);
        let key = client_key(&client.owner);
        if self.tables.get::<Bytes>(&key)?.is_none() {
            self.tables.put(&key, &client.owner);
        }
        Ok(())
    }

    pub(super) fn unrecord(&mut self, id: ClientId) {
        if let Some(client) = self.state.clients.get_mut(&id)
            && client.recorded_at.take().is_some()
        {
            self.tables.delete(&client_key(&client.owner));
            self.tables.keep();
        }
    }

    /// The client's state is about to pass to others, so it must not be able to reclaim it.
    pub(super) fn forfeit(&mut self, id: ClientId) {
        self.unrecord(id);
        self.note_forfeit();
    }

    fn note_forfeit(&mut self) {
        self.state.last_forfeit = self.state.last_forfeit.max(self.tables.dependency());
    }

    /// A client that has just mounted is recorded too, which saves its first OPEN a commit.
    pub fn complete_reclaim(&mut self, id: ClientId) -> Result<(), Status> {
        let client = self.state.client(id).map_err(|_| Status::BadSession)?;
        if std::mem::replace(&mut client.reclaim_complete, true) {
            return Err(Status::CompleteAlready);
        }
        let owner = client.owner.clone();
        if let Some(grace) = &mut self.state.grace {
            grace.awaited.remove(&owner);
        }
        self.state.last_mount_at = self.now;
        self.record(id)?;
        Ok(self.end_grace_if_due()?)
    }

    pub fn end_grace_if_due(&mut self) -> Result<(), FsError> {
        let due = |grace: &mut Grace| {
            (grace.awaited.is_empty() || self.now >= grace.ends_at)
                && self.cluster.fence_earlier_terms(self.now)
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
        self.note_forfeit();
        Volume::settle_lease(&mut self.tables, self.state.lease.as_secs() as u32)?;
        self.note_progress();
        for orphan in self.tables.all::<FileId>(&Table::Orphan.key())? {
            self.despite_damage(|core| core.reap(orphan))?;
        }
        Ok(())
    }
}
