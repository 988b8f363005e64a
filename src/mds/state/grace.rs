//! Reclaiming state after a restart (RFC 8881 section 8.4.2).
//!
//! The store names the clients that hold state, or did or mounted a moment ago. Only they may reclaim, and
//! grace ends as soon as all of them have. A client loses its record before its state passes to another,
//! and when it misses a grace period, which closes both edge conditions of section 8.4.3.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use fanfs_layout::Term;
use fanfs_rt::rng::HashSet;
use fanfs_store::SequenceCell;
use fanfs_xdr::nfs4::Status;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::info;

use super::State;
use super::client::Client;
use crate::error::FsError;
use crate::schema::{CLIENTS, VOLUME, Volume};
use crate::txn::{Mode, Txn};

/// Grace does not run out within this of the last reclaim, unless it has lasted two leases.
const QUIET_BEFORE_END: Duration = Duration::from_secs(2);

struct Period {
    /// The owners that may still reclaim.
    awaited: HashSet<Bytes>,
    /// The owners that have missed their chance, and whose records go before grace ends.
    missing: Vec<Bytes>,
    ends_at: Instant,
    ends_at_latest: Instant,
}

pub struct Grace {
    /// Grace ends in a transaction that runs alone, so this does not change during any other.
    lasts: AtomicBool,
    period: Mutex<Period>,
    /// The commit that last took a client's right to reclaim.
    last_forfeit: SequenceCell,
}

impl Grace {
    pub(super) fn begin(txn: &mut Txn, volume: &Volume) -> Result<Self, FsError> {
        let awaited: HashSet<Bytes> = txn.scan_all(&CLIENTS.all())?.into_iter().collect();
        let (lease, clients) = (Duration::from_secs(volume.lease_seconds.into()), awaited.len());
        if clients > 0 {
            txn.on_commit(move || {
                info!(clients, "waiting up to {lease:?} for clients to reclaim their state")
            });
        }
        let period = Period {
            awaited,
            missing: Vec::new(),
            ends_at: txn.now() + lease,
            ends_at_latest: txn.now() + 2 * lease,
        };
        Ok(Self {
            lasts: (volume.term > Term(1)).into(),
            period: period.into(),
            last_forfeit: SequenceCell::default(),
        })
    }

    pub fn lasts(&self) -> bool {
        self.lasts.load(Ordering::Acquire)
    }

    /// Guards anything that could conflict with state that has yet to be reclaimed.
    pub fn check_over(&self) -> Result<(), FsError> {
        if !self.lasts() {
            return Ok(());
        }
        // If only the data servers are still waited for, that is over soon enough to hold the call.
        Err(if self.period.lock().awaited.is_empty() { FsError::Wait } else { FsError::Grace })
    }

    /// Says whether grace lasts, and no client is worth waiting for any more.
    pub fn is_due(&self, now: Instant) -> bool {
        self.lasts() && {
            let period = self.period.lock();
            period.awaited.is_empty() || now >= period.ends_at
        }
    }

    /// Refuses all further reclaims, and gives the owners that have not finished theirs.
    pub fn close(&self) -> Vec<Bytes> {
        let Period { awaited, missing, .. } = &mut *self.period.lock();
        missing.extend(awaited.drain());
        missing.sort();
        missing.clone()
    }
}

impl<'a> State<'_, 'a> {
    /// Checks that the client may take new state now, or reclaim old.
    pub fn check_claim(&mut self, client: &Client, is_reclaim: bool) -> Result<(), Status> {
        if client.is_expelled() {
            return Err(Status::BadSession);
        }
        let has_reclaimed = client.reclaimed_at().is_some();
        if !is_reclaim {
            return if has_reclaimed { Ok(self.grace.check_over()?) } else { Err(Status::Grace) };
        }
        let mut period = self.grace.period.lock();
        if has_reclaimed || !self.grace.lasts() || !period.awaited.contains(&client.owner) {
            return Err(Status::NoGrace);
        }
        period.ends_at = period.ends_at.max(self.txn.now() + QUIET_BEFORE_END).min(period.ends_at_latest);
        Ok(())
    }

    /// Records a client that is about to take state, unless it has yet to acknowledge a loss. The reply waits until its
    /// record is durable, and until that of whoever held the state before is gone.
    pub fn record(&mut self, client: &Arc<Client>) -> Result<(), FsError> {
        let has_reclaimed = client.reclaimed_at().is_some();
        let may_reclaim = has_reclaimed || self.grace.period.lock().awaited.contains(&client.owner);
        if may_reclaim { self.write_record(client) } else { Ok(()) }
    }

    fn write_record(&mut self, client: &Arc<Client>) -> Result<(), FsError> {
        let is_recorded = self.txn.get(&client.row)?.is_some();
        self.txn.depend_on(self.grace.last_forfeit.get());
        if client.is_expelled() || client.status().revoked > 0 {
            return Ok(());
        }
        if !is_recorded {
            self.txn.put(&client.row, &client.owner);
        }
        let (client, now) = (client.clone(), self.txn.now());
        self.txn.on_commit(move || client.status().recorded_at = Some(now));
        Ok(())
    }

    fn unrecord(&mut self, client: &Arc<Client>) -> Result<(), FsError> {
        self.txn.lock_row(&client.row, Mode::Exclusive)?;
        if client.status().recorded_at.is_some() {
            self.txn.delete(&client.row);
            let client = client.clone();
            self.txn.on_commit(move || client.status().recorded_at = None);
        } else {
            // The deletion may not be durable yet, and reading the row makes this transaction depend on it.
            self.txn.get(&client.row)?;
        }
        Ok(())
    }

    /// Drops the record of a client that holds nothing.
    pub fn unrecord_idle(&mut self, client: &Arc<Client>) -> Result<(), FsError> {
        self.txn.lock_row(&client.row, Mode::Exclusive)?;
        let is_idle = client.status().entries.is_empty();
        if is_idle { self.unrecord(client) } else { Ok(()) }
    }

    fn note_forfeit(&mut self) {
        let grace = self.grace;
        self.txn.on_commit_with(|sequence| grace.last_forfeit.raise(sequence));
    }

    /// Keeps a client from reclaiming state that is about to pass to others (RFC 8881 section 8.4.3).
    pub fn forfeit(&mut self, client: &Arc<Client>) -> Result<(), FsError> {
        self.unrecord(client)?;
        self.note_forfeit();
        Ok(())
    }

    /// Waits for the transactions that are giving an expelled client state. After this there are no more.
    pub fn shut_out(&mut self, client: &Client) -> Result<(), FsError> {
        self.txn.lock_row(&client.row, Mode::Exclusive)
    }

    /// Answers RECLAIM_COMPLETE. A client that has just mounted is recorded too, which saves its first OPEN a commit.
    pub fn complete_reclaim(&mut self, client: &Arc<Client>) -> Result<(), Status> {
        self.shut_out(client)?;
        self.check_present(client)?;
        if client.reclaimed_at().is_some() {
            return Err(Status::CompleteAlready);
        }
        self.write_record(client)?;
        let (client, clients, grace, now) = (client.clone(), self.clients, self.grace, self.txn.now());
        self.txn.on_commit(move || {
            client.reclaimed_at.get_or_init(|| now);
            grace.period.lock().awaited.remove(&client.owner);
            clients.registry.lock().last_mount_at = now;
        });
        Ok(())
    }

    /// Drops the record of an owner that has missed grace. If it reclaimed only a part, it could otherwise reclaim the
    /// rest after the next restart.
    pub fn forfeit_missing(&mut self, owner: &Bytes) -> Result<(), FsError> {
        self.txn.run_alone()?;
        let client = self.clients.registry.lock().by_owner.get(owner).and_then(|it| it.confirmed.clone());
        // Its RECLAIM_COMPLETE can still come after grace has been closed.
        if client.as_ref().is_some_and(|client| client.reclaimed_at().is_some()) {
            return Ok(());
        }
        self.txn.delete(&CLIENTS.at(owner));
        if let Some(client) = client {
            self.txn.on_commit(move || client.status().recorded_at = None);
        }
        self.note_forfeit();
        Ok(())
    }

    /// Ends grace. Every client has learnt this term's lease by now.
    pub fn end_grace(&mut self) -> Result<(), FsError> {
        self.txn.run_alone()?;
        let (volume, grace) = (self.txn.get(&VOLUME.at(()))?.ok_or(FsError::Io)?, self.grace);
        self.txn
            .put(&VOLUME.at(()), &Volume { lease_seconds: self.clients.lease().as_secs() as u32, ..volume });
        self.txn.on_commit(|| {
            grace.lasts.store(false, Ordering::Release);
            info!(
                clients_missing = std::mem::take(&mut grace.period.lock().missing).len(),
                "grace has ended"
            );
        });
        self.txn.note_progress();
        Ok(())
    }
}
