//! The end of a client. A silent one keeps its state until someone needs it, and its writes are fenced
//! on the data servers before anything passes on.

use std::time::Duration;

use fanfs_xdr::nfs4::ClientId;
use tracing::info;

use super::clients::Incarnations;
use super::holdings::Holding;
use crate::core::Core;
use crate::error::FsError;

/// A silent client's opens keep deleted files' space and stop sealing, so courtesy has an end.
const COURTESY: Duration = Duration::from_secs(24 * 3600);
/// A client that has held nothing for this long is not waited for after a restart. An idle Linux client
/// would take up to two thirds of a lease to notice one.
const STATELESS_BEFORE_UNRECORDED: Duration = Duration::from_secs(5);

impl Core {
    /// Drops a client and all that it holds.
    pub(super) fn forget_client(&mut self, id: ClientId) -> Result<(), FsError> {
        let Some(client) = self.state.clients.get(&id) else { return Ok(()) };
        let (sessions, entries) = (client.sessions.clone(), client.entries.clone());
        // First, so that it cannot reclaim what another has held since (RFC 8881 section 8.4.3).
        self.forfeit(id);
        sessions.into_iter().for_each(|session| self.state.remove_session(session));
        entries.into_iter().try_for_each(|serial| self.release(serial))?;
        let Some(client) = self.state.clients.remove(&id) else { return Ok(()) };
        let other = |incarnation: Option<ClientId>| incarnation.filter(|&other| other != id);
        if let Some(Incarnations { confirmed, unconfirmed }) = self.state.owners.remove(&client.owner) {
            let rest = Incarnations { confirmed: other(confirmed), unconfirmed: other(unconfirmed) };
            if rest.confirmed.or(rest.unconfirmed).is_some() {
                self.state.owners.insert(client.owner, rest);
            }
        }
        Ok(())
    }

    /// Takes a client's state away against its will. Waits until its writes are fenced.
    pub(super) fn expel(&mut self, id: ClientId) -> Result<(), FsError> {
        let Some(client) = self.state.clients.get(&id) else { return Ok(()) };
        let fences = match client.expulsion.clone() {
            Some(fences) => fences,
            None => {
                if !client.entries.is_empty() {
                    info!(client = %client.address, "taking the state of a client that is gone");
                }
                let entries = client.entries.iter().filter_map(|serial| self.state.entries.get(serial));
                let written = entries.filter(|entry| {
                    entry.holding.writes()
                        || matches!(&entry.holding, Holding::Layout(layout) if layout.writes)
                });
                let (files, sessions): (Vec<_>, _) =
                    (written.map(|entry| entry.file).collect(), client.sessions.clone());
                let mut fences = Vec::new();
                for file in files {
                    fences.extend(self.seal(file)?);
                    self.tables.keep();
                }
                sessions.into_iter().for_each(|session| self.state.remove_session(session));
                self.state.clients.entry(id).and_modify(|client| client.expulsion = Some(fences.clone()));
                fences
            }
        };
        self.await_fences(&fences)?;
        self.forget_client(id)
    }

    /// `holders` stand in someone's way. If all are silent they are expelled, and the operation starts
    /// again: what it has read may have gone with them, such as a file that only they had open.
    pub(super) fn expel_if_silent(&mut self, holders: &[ClientId]) -> Result<(), FsError> {
        if holders.is_empty() || !holders.iter().all(|&holder| self.state.is_silent(holder, self.now)) {
            return Ok(());
        }
        // Not stopping at the first that has to wait gets all their fences under way together.
        let outcomes: Vec<_> = holders.iter().map(|&holder| self.expel(holder)).collect();
        outcomes.into_iter().collect::<Result<(), _>>()?;
        self.note_progress();
        Err(FsError::Wait)
    }

    pub(super) fn expel_longest_silent(&mut self) -> Result<(), FsError> {
        let oldest = self.state.clients.iter().min_by_key(|(_, client)| client.renewed_at).map(|(&id, _)| id);
        self.expel_if_silent(oldest.as_slice())
    }

    pub fn sweep_clients(&mut self) -> Result<(), FsError> {
        let (lease, crowded) = (self.state.lease, self.state.is_crowded());
        // While clients are still arriving a job is starting, and the first are about to open files.
        let arriving =
            self.state.in_grace() || self.now < self.state.last_mount_at + STATELESS_BEFORE_UNRECORDED;
        let idle_allowance = if arriving { lease } else { STATELESS_BEFORE_UNRECORDED };
        let (mut gone, mut idle, mut heedless) = (Vec::new(), Vec::new(), Vec::new());
        for (&id, client) in &self.state.clients {
            let silence = self.now.saturating_duration_since(client.renewed_at);
            let stateless = client.entries.is_empty();
            if client.expulsion.is_some() || silence > if stateless || crowded { lease } else { COURTESY } {
                gone.push(id);
            } else if stateless && client.recorded_at.is_some_and(|at| self.now > at + idle_allowance) {
                idle.push(id);
            } else if client.revoked > 0
                && client.told_of_loss_at.is_some_and(|at| client.renewed_at > at + lease)
            {
                heedless.push(id);
            }
        }
        idle.into_iter().for_each(|id| self.unrecord(id));
        heedless.into_iter().try_for_each(|id| self.free_revoked(id))?;
        for id in gone {
            self.despite_damage(|core| core.expel(id).or_else(FsError::unless_wait))?;
        }
        self.state.shrink();
        Ok(())
    }
}
