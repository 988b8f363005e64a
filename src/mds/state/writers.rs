//! The clients that hold write layouts, and when their files are in doubt.
//!
//! The handles of a write layout name its [`Writer`], and data servers redirect their calls for as long as that
//! exists. Linux returns a layout only once it has finished or given up every call under it. So a call that comes later
//! is one that it has given up, whose bytes must not land.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fanfs_layout::{DriveId, Epoch, FileId, WriterId};
use fanfs_xdr::nfs4::ClientId;
use tokio::time::Instant;

use super::State;
use super::holdings::{Entry, Holding, Serial};
use super::layouts::Layout;
use crate::cluster::NodeId;
use crate::core::Core;
use crate::error::FsError;

pub struct Writer {
    pub id: WriterId,
    as_root: bool,
    /// Those that its writes may have reached.
    drives: BTreeSet<DriveId>,
    /// The last restart of one of them.
    lost_at: Epoch,
    /// Calls may be on their way that the client has cancelled or given up.
    has_strays: bool,
}

/// What a writer's calls may do.
#[derive(Clone, Copy)]
pub struct WriterRights {
    pub client: ClientId,
    pub address: IpAddr,
    pub as_root: bool,
    /// A write layout also serves reads, and outlives the last open for writing.
    pub may_write: bool,
    pub lost_at: Epoch,
}

impl State {
    fn layout(&self, client: ClientId, file: FileId) -> Option<&Layout> {
        match self.holding(self.layout_of(client, file)?)? {
            Holding::Layout(layout) => Some(layout),
            _ => None,
        }
    }

    fn writer_mut(&mut self, client: ClientId, file: FileId) -> Option<&mut Writer> {
        match self.holding_mut(self.layout_of(client, file)?)? {
            Holding::Layout(layout) => layout.writer.as_mut(),
            _ => None,
        }
    }

    /// The writer of the client's layout, which is about to write along `chain`.
    pub fn admit_writer(
        &mut self,
        (client, file): (ClientId, FileId),
        as_root: bool,
        chain: impl Iterator<Item = DriveId>,
    ) -> Option<WriterId> {
        let serial = self.layout_of(client, file)?;
        if self.writer_mut(client, file).is_none() {
            self.last_writer = WriterId(self.last_writer.0.checked_add(1).unwrap_or(1));
            let id = self.last_writer;
            let Holding::Layout(layout) = self.holding_mut(serial)? else { return None };
            layout.writer = Some(Writer {
                id,
                as_root,
                drives: BTreeSet::new(),
                lost_at: Epoch::default(),
                has_strays: false,
            });
            self.count_nodes(serial);
        }
        let writer = self.writer_mut(client, file)?;
        writer.as_root &= as_root;
        writer.drives.extend(chain);
        Some(writer.id)
    }

    /// Brings the file's writers up to date with a layout that has new nodes, or has been recalled.
    pub(super) fn count_nodes(&mut self, serial: Serial) {
        if let Some(Entry { file, holding: Holding::Layout(layout), .. }) = self.entries.get(&serial)
            && let Some((writer, state)) = layout.writer.as_ref().zip(self.files.get_mut(file))
        {
            state.writers.note_calling(writer.id, serial, &layout.nodes);
            if layout.is_recalled() {
                state.writers.note_recalled(writer.id);
            }
        }
    }

    /// `None` once its layout has been returned, or its client has lost the file.
    pub fn writer_rights(&self, file: FileId, id: WriterId) -> Option<WriterRights> {
        let entry = self.entries.get(&self.files.get(&file)?.writers.layout_of(id)?)?;
        let Holding::Layout(Layout { writer: Some(writer), .. }) = &entry.holding else { return None };
        let client = self.clients.get(&entry.client).filter(|client| client.expulsion.is_none())?;
        Some(WriterRights {
            client: entry.client,
            address: client.address,
            as_root: writer.as_root,
            may_write: self.client_writes(entry.client, file)?,
            lost_at: writer.lost_at,
        })
    }

    /// From now on its handles are refused wherever they are fenced.
    pub(super) fn take_writer(&mut self, serial: Serial) -> Option<Writer> {
        let entry = self.entries.get_mut(&serial)?;
        let Holding::Layout(layout) = &mut entry.holding else { return None };
        let writer = layout.writer.take()?;
        self.files.get_mut(&entry.file)?.writers.remove(writer.id);
        Some(writer)
    }

    /// The client's pages may have been made dirty again. Only one that may write the file can have any.
    pub fn raise_doubt(&mut self, client: ClientId, file: FileId, now: Instant) {
        if self.client_writes(client, file) == Some(true) {
            self.doubts.raise(file, client, now);
        }
    }

    /// For a fault whose victim is not known.
    pub fn doubt_every_writer(&mut self, file: FileId, now: Instant) {
        let Some(state) = self.files.get(&file) else { return };
        let holders = state.opens.keys().map(|owner| owner.client).chain(state.delegations.keys().copied());
        for client in BTreeSet::from_iter(holders) {
            self.raise_doubt(client, file, now);
        }
    }

    /// Calls under the client's write layout may have failed, or been cancelled, with their outcome unknown.
    pub fn note_interrupted(&mut self, client: ClientId, file: FileId, now: Instant) {
        if let Some(writer) = self.writer_mut(client, file) {
            writer.has_strays = true;
        }
        if self.layout(client, file).is_some_and(|layout| layout.writes) {
            self.raise_doubt(client, file, now);
        }
    }

    /// Ends the doubt about a client that has let go of its last right to write the file.
    pub(super) fn review_doubt(&mut self, client: ClientId, file: FileId) {
        if self.client_writes(client, file) != Some(true) {
            self.doubts.clear(file, client);
        }
    }

    /// A node has joined with `drives` that may have lost unstable data.
    pub fn note_restart(&mut self, node: NodeId, drives: &[DriveId], epoch: Epoch, now: Instant) {
        let mut interrupted = Vec::new();
        for entry in self.entries.values_mut() {
            if let Holding::Layout(Layout { writer: Some(writer), nodes, .. }) = &mut entry.holding
                && drives.iter().any(|drive| writer.drives.contains(drive))
            {
                writer.lost_at = epoch;
                if nodes.contains(&node) {
                    interrupted.push((entry.client, entry.file));
                }
            }
        }
        for (client, file) in interrupted {
            self.note_interrupted(client, file, now);
        }
    }

    /// Whether a writer other than `asker` may have closed the file with pages unwritten.
    pub fn is_in_doubt(&self, file: FileId, asker: Option<ClientId>, now: Instant) -> bool {
        // Until a recalled layout is back, its calls may be cancelled or time out at any moment.
        let is_returning = |serial| {
            let client = self.entries.get(&serial).map(|entry| entry.client);
            client != asker
                && client
                    .is_some_and(|it| !self.is_silent(it, now) && self.client_writes(it, file) == Some(true))
        };
        self.doubts.writers_of(file, now).any(|writer| Some(writer) != asker)
            || self.files.get(&file).is_some_and(|state| state.writers.recalled().any(is_returning))
    }

    /// Whether the client itself may have pages of the file to write again.
    pub fn is_doubted(&self, client: ClientId, file: FileId, now: Instant) -> bool {
        self.doubts.covers(file, client, now)
    }

    /// The nodes to which writers other than `asker` send the file's writes.
    pub fn nodes_written_to(&self, file: FileId, asker: Option<ClientId>) -> Vec<NodeId> {
        let Some(state) = self.files.get(&file).filter(|state| !state.writers.is_empty()) else {
            return Vec::new();
        };
        state.writers.nodes(asker.and_then(|client| Some(self.layout(client, file)?.writer.as_ref()?.id)))
    }

    /// The files that have write layouts or are in doubt.
    pub fn files_with_writers(&self) -> Vec<FileId> {
        let written = self.files.iter().filter(|(_, state)| !state.writers.is_empty()).map(|(&file, _)| file);
        BTreeSet::from_iter(written.chain(self.doubts.files())).into_iter().collect()
    }

    pub fn doubt_count(&self) -> usize {
        BTreeSet::from_iter(self.doubts.files()).len()
    }

    /// The client gets a write layout on `node`. Says whether that is to report the first write, for a file in doubt.
    pub fn await_arrival(&mut self, client: ClientId, file: FileId, node: NodeId, now: Instant) -> bool {
        self.doubts.await_arrival(file, client, node, now)
    }

    pub fn note_arrival(&mut self, client: ClientId, file: FileId, node: NodeId, now: Instant) {
        self.doubts.note_arrival(file, client, node, now);
    }

    /// Keeps a doubt alive while its writer tries to write back.
    pub fn note_writing(&mut self, client: ClientId, file: FileId, now: Instant) {
        self.doubts.note_writing(file, client, now);
    }

    /// Keeps a doubt alive while its writer is told to wait.
    pub fn note_delayed(&mut self, client: ClientId, file: FileId, now: Instant) {
        self.doubts.note_delayed(file, client, now);
    }
}

impl Core {
    /// A write layout is returned or taken away. Calls that its client has given up must not outlive it.
    pub(super) fn end_writer(&mut self, serial: Serial) -> Result<(), FsError> {
        let Some((client, file)) = self.state.entries.get(&serial).map(|entry| (entry.client, entry.file))
        else {
            return Ok(());
        };
        if self.state.take_writer(serial).is_some_and(|writer| writer.has_strays) {
            self.fence_strays(client, file)?;
        }
        Ok(())
    }

    /// A client has reclaimed an open for writing. Linux has dropped its layouts, and whatever it had not committed.
    pub fn note_write_reclaimed(&mut self, client: ClientId, file: FileId) -> Result<(), FsError> {
        self.fence_strays(client, file)?;
        self.state.doubts.note_reclaimed(file, client, self.now);
        Ok(())
    }

    /// No recall can end a call under a layout from before the restart. So while a node is out of a writer's reach,
    /// such a call may yet be given up.
    pub fn review_doubts(&mut self) {
        let (State { doubts, clients, .. }, now) = (&mut self.state, self.now);
        let has_absent_node = self.cluster.has_absent_node(now);
        let is_cut_off = |client| clients.get(&client).is_some_and(|client| client.unreachable.has_any(now));
        doubts.renew_for_unknown_calls(|client| has_absent_node || is_cut_off(client), now);
        doubts.forget_ended(now);
    }

    /// The client is about to write pages again, and earlier calls with the same pages may still be on their way.
    fn fence_strays(&mut self, client: ClientId, file: FileId) -> Result<(), FsError> {
        self.state.raise_doubt(client, file, self.now);
        self.seal(file)?;
        self.tables.keep();
        Ok(())
    }
}
