//! The clients that hold write layouts, and when their files are in doubt.
//!
//! The handles of a write layout name its [`Writer`], and data servers redirect their calls for as long as that
//! exists. Linux returns a layout only once it has finished or given up every call under it. So a call that comes later
//! is one that it has given up, whose bytes must not land.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::atomic::Ordering;

use fanfs_layout::{DriveId, Epoch, FileId, WriterId};
use fanfs_xdr::nfs4::ClientId;
use tokio::time::Instant;

use super::State;
use super::file_state::{Consequence, FileState, Holding, Serial, StateEntry};
use super::layouts::Layout;
use crate::cluster::NodeId;
use crate::error::FsError;
use crate::txn::SmallSet;

#[derive(Clone)]
pub(super) struct Writer {
    id: WriterId,
    as_root: bool,
    /// The drives that the writes may have reached.
    drives: SmallSet<DriveId>,
    /// The last restart of one of those.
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

impl State<'_, '_> {
    /// Gives the writer of the client's layout, which is about to write along `chain`.
    pub fn admit_writer(
        &mut self,
        client: ClientId,
        file: FileId,
        as_root: bool,
        chain: impl Iterator<Item = DriveId>,
    ) -> Result<Option<WriterId>, FsError> {
        let last_writer = &self.files.last_writer;
        let state = self.file_mut(file)?;
        let Some(layout) = state.layout_mut(client) else { return Ok(None) };
        let writer = layout.writer.get_or_insert_with(|| {
            let id = WriterId(last_writer.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1);
            Writer { id, as_root, drives: SmallSet::default(), lost_at: Epoch::default(), has_strays: false }
        });
        writer.as_root &= as_root;
        for drive in chain {
            writer.drives.insert(drive);
        }
        let id = writer.id;
        state.count_nodes(client);
        Ok(Some(id))
    }
}

impl FileState {
    fn writer_mut(&mut self, client: ClientId) -> Option<&mut Writer> {
        self.layout_mut(client)?.writer.as_mut()
    }

    /// Brings the file's writers up to date with a layout that has new nodes, or has been recalled.
    pub(super) fn count_nodes(&mut self, client: ClientId) {
        if let Some(&serial) = self.layouts.get(&client)
            && let Some(StateEntry { holding: Holding::Layout(layout), .. }) = self.entries.get(&serial)
            && let Some(writer) = &layout.writer
        {
            self.writers.note_calling(writer.id, serial, &layout.nodes);
            if layout.is_recalled() {
                self.writers.note_recalled(writer.id);
            }
        }
    }

    pub fn has_write_layout(&self) -> bool {
        !self.writers.is_empty()
    }

    pub fn has_doubts(&self) -> bool {
        !self.doubts.is_empty()
    }

    /// Says whether the client may have writes on their way.
    pub fn is_written_by(&self, client: ClientId) -> bool {
        self.client_writes(client) == Some(true) || self.layout(client).is_some_and(|layout| layout.writes)
    }

    /// Gives `None` once the writer's layout has been returned, or its client has lost the file.
    pub fn writer_rights(&self, id: WriterId) -> Option<WriterRights> {
        let StateEntry { client, holding: Holding::Layout(Layout { writer: Some(writer), .. }), .. } =
            self.entries.get(&self.writers.layout_of(id)?)?
        else {
            return None;
        };
        let may_write = self.client_writes(client.id).filter(|_| !client.is_expelled())?;
        Some(WriterRights {
            client: client.id,
            address: client.address,
            as_root: writer.as_root,
            may_write,
            lost_at: writer.lost_at,
        })
    }

    /// Has the handles of the client's write layout refused from now on, wherever they are fenced.
    pub(super) fn take_writer_of(&mut self, client: ClientId) -> Option<Writer> {
        let writer = self.layout_mut(client)?.writer.take()?;
        self.writers.remove(writer.id);
        self.cause(Consequence::WriterLeft);
        Some(writer)
    }

    /// Ends the writer of a layout that is returned or taken away. Calls that its client has given up must not outlive it.
    pub(super) fn end_writer(&mut self, serial: Serial, now: Instant) {
        let Some(StateEntry { client, holding: Holding::Layout(_), .. }) = self.entries.get(&serial) else {
            return;
        };
        let client = client.id;
        if self.take_writer_of(client).is_some_and(|writer| writer.has_strays) {
            self.fence_strays(client, now);
        }
    }

    /// The client is about to write pages again, and earlier calls with the same pages may still be on their way.
    fn fence_strays(&mut self, client: ClientId, now: Instant) {
        self.raise_doubt(client, now);
        self.cause(Consequence::FenceWriters);
    }

    /// Notes that a client has reclaimed an open for writing. Linux has dropped its layouts, and whatever it had not committed.
    pub fn note_write_reclaimed(&mut self, client: ClientId, now: Instant) {
        self.fence_strays(client, now);
        self.doubts.note_reclaimed(client, now);
    }

    /// Notes that the client's pages may have been made dirty again. Only one that may write the file can have any.
    pub fn raise_doubt(&mut self, client: ClientId, now: Instant) {
        if self.client_writes(client) == Some(true) {
            self.doubts.raise(client, now);
        }
    }

    /// Raises the doubts for a fault whose victim is not known.
    pub fn doubt_every_writer(&mut self, now: Instant) {
        let holders: BTreeSet<_> =
            self.opens.keys().map(|owner| owner.client).chain(self.delegations.keys().copied()).collect();
        for client in holders {
            self.raise_doubt(client, now);
        }
    }

    /// Notes that calls under the client's write layout may have failed, or been cancelled, with their outcome unknown.
    pub fn note_interrupted(&mut self, client: ClientId, now: Instant) {
        if let Some(writer) = self.writer_mut(client) {
            writer.has_strays = true;
        }
        if self.layout(client).is_some_and(|layout| layout.writes) {
            self.raise_doubt(client, now);
        }
    }

    /// Notes that the client has let go of a right to write the file. The last one ends any doubt about it.
    ///
    /// Linux returns its layout and asks for the attributes just before it closes. That probe has seen all its writes,
    /// so a CLOSE calls for another only if the layout is still out.
    pub(super) fn note_write_right_ended(&mut self, client: ClientId) {
        if self.client_writes(client) != Some(true) {
            self.doubts.clear(client);
        }
        if self.layout(client).is_some_and(|layout| layout.writes) {
            self.cause(Consequence::WriterLeft);
        }
    }

    /// Gives the clients whose writes may have reached one of `drives`.
    pub fn writers_to(&self, drives: &[DriveId]) -> Vec<ClientId> {
        self.layouts_where(|_, layout| {
            layout
                .writer
                .as_ref()
                .is_some_and(|writer| drives.iter().any(|drive| writer.drives.contains(drive)))
        })
    }

    /// Notes that `node` has joined at `epoch` with `drives` that may have lost unstable data.
    pub fn note_restart(&mut self, node: NodeId, drives: &[DriveId], epoch: Epoch, now: Instant) {
        for client in self.writers_to(drives) {
            if let Some(writer) = self.writer_mut(client) {
                writer.lost_at = writer.lost_at.max(epoch);
            }
            if self.layout(client).is_some_and(|layout| layout.nodes.contains(&node)) {
                self.note_interrupted(client, now);
            }
        }
    }

    /// Says whether a writer other than `asker` may have closed the file with pages unwritten.
    pub fn is_in_doubt(&self, asker: Option<ClientId>, now: Instant) -> bool {
        // Until a recalled layout is back, its calls may be cancelled or time out at any moment.
        let is_returning = |serial| {
            self.entries.get(&serial).is_some_and(|StateEntry { client, .. }| {
                Some(client.id) != asker
                    && !client.is_silent(now)
                    && self.client_writes(client.id) == Some(true)
            })
        };
        self.doubts.writers(now).any(|writer| Some(writer) != asker)
            || self.writers.recalled().any(is_returning)
    }

    /// Says whether the client itself may have pages of the file to write again.
    pub fn is_doubted(&self, client: ClientId, now: Instant) -> bool {
        self.doubts.covers(client, now)
    }

    /// Gives the nodes to which writers other than `asker` send the file's writes.
    pub fn nodes_written_to(&self, asker: Option<ClientId>) -> Vec<NodeId> {
        self.writers.nodes(asker.and_then(|client| Some(self.layout(client)?.writer.as_ref()?.id)))
    }

    /// Notes that the client gets a write layout on `node`. Says whether that is to report the first write, for a file in doubt.
    pub fn await_arrival(&mut self, client: ClientId, node: NodeId, now: Instant) -> bool {
        self.doubts.await_arrival(client, node, now)
    }

    pub fn note_arrival(&mut self, client: ClientId, node: NodeId, now: Instant) {
        self.doubts.note_arrival(client, node, now);
    }

    /// Keeps a doubt alive while its writer tries to write back.
    pub fn note_writing(&mut self, client: ClientId, now: Instant) {
        self.doubts.note_writing(client, now);
    }

    /// Keeps a doubt alive while its writer is told to wait.
    pub fn note_delayed(&mut self, client: ClientId, now: Instant) {
        self.doubts.note_delayed(client, now);
    }
}
