//! Who holds layouts (RFC 8881 section 12.5).
//!
//! The table keeps no ranges. A layout is recalled only when its client must turn to another server or has lost its
//! right, since Linux then cancels the file's WRITEs and lets `close` succeed without them: see [`super::writers`].

use std::net::IpAddr;
use std::time::Duration;

use fanfs_layout::FileId;
use fanfs_xdr::nfs4::{
    CbLayoutRecallArgs, ClientId, FileHandle, IoMode, LENGTH_ALL, LayoutRecall, LayoutType, StateId, Status,
};
use tokio::time::Instant;

use super::holdings::{Entry, Holding, Kind, Serial};
use super::writers::Writer;
use super::{CallId, Callback, State};
use crate::cluster::NodeId;
use crate::core::Core;
use crate::error::FsError;
use crate::exports::ExportId;

/// Before Linux 6.1 a recall cancels nothing, so the layout comes back once its calls have timed out after 60 s.
const WRITER_RETURN_TIME: Duration = Duration::from_secs(75);
/// Exports tell only root from the other users, so a few stand for all.
const WRITING_USERS_MAX: usize = 4;

#[derive(Clone, Copy)]
struct Recall {
    stateid: StateId,
    at: Instant,
}

pub struct Layout {
    pub(super) handle: FileHandle,
    reads: bool,
    pub writes: bool,
    /// `None` also if it writes, but its handles are no longer honoured.
    pub writer: Option<Writer>,
    /// Who last asked for it.
    pub user: Option<u32>,
    /// Who asked for it in order to write. A client's users share it.
    writing_users: Vec<Option<u32>>,
    /// Those that the client calls.
    pub nodes: Vec<NodeId>,
    pub granted_by: CallId,
    granted_at: Instant,
    recall: Option<Recall>,
}

/// A LAYOUTGET that is about to succeed.
pub struct Granting<'a> {
    pub handle: &'a FileHandle,
    pub writes: bool,
    pub user: Option<u32>,
    pub call: CallId,
}

impl Layout {
    pub fn is_recalled(&self) -> bool {
        self.recall.is_some()
    }

    pub fn recall_arguments(&self) -> Option<CbLayoutRecallArgs> {
        let what = LayoutRecall::File {
            handle: self.handle.clone(),
            offset: 0,
            length: LENGTH_ALL,
            stateid: self.recall?.stateid,
        };
        // `changed` tells the client not to bother flushing to the server that has gone.
        Some(CbLayoutRecallArgs {
            layout_type: LayoutType::FLEX_FILES,
            io_mode: IoMode::Any,
            changed: true,
            what,
        })
    }
}

impl State {
    pub(super) fn layout_of(&self, client: ClientId, file: FileId) -> Option<Serial> {
        self.files.get(&file)?.layouts.get(&client).copied()
    }

    /// An older seqid is accepted, since a client sends several LAYOUTGETs at once (section 12.5.5.2.1).
    pub fn check_layout_stateid(
        &self,
        client: ClientId,
        file: FileId,
        stateid: StateId,
    ) -> Result<(), Status> {
        match self.find(client, file, stateid) {
            Err(Status::OldStateId) if self.identify(client, stateid)?.1.file == file => Ok(()),
            found => found.map(drop),
        }
    }

    pub fn check_layout_get(
        &self,
        client: ClientId,
        file: FileId,
        stateid: StateId,
        writes: bool,
    ) -> Result<(), Status> {
        self.check_layout_stateid(client, file, stateid)?;
        match self.client_writes(client, file) {
            None => return Err(Status::BadStateId),
            Some(false) if writes => return Err(Status::BadIoMode),
            Some(_) if self.is_being_revoked(file) => return Err(Status::RecallConflict),
            Some(_) => {}
        }
        match self.layout_of(client, file).and_then(|serial| self.holding(serial)) {
            Some(Holding::Layout(Layout { recall: Some(_), .. })) => Err(Status::RecallConflict),
            None if !self.has_room(client, Kind::Layout) => Err(Status::LayoutUnavailable),
            _ => Ok(()),
        }
    }

    /// Gives the client's one layout of a file to one of the file's handles, and to a writer's before a reader's.
    /// Linux keeps an inode for each handle, and the return of one's layout would end the other's.
    pub fn claim_layout(
        &mut self,
        (client, file): (ClientId, FileId),
        granting: &Granting,
        now: Instant,
    ) -> Result<(), Status> {
        let export = ExportId::in_handle(granting.handle);
        let holder = self.layout_of(client, file).and_then(|serial| self.holding(serial)?.export());
        if holder == Some(export) || holder.is_none() && granting.writes {
            return Ok(());
        }
        let has_other_writer = self.held_through_others((client, file), export).any(Holding::writes);
        if holder.is_none() && !has_other_writer {
            return Ok(());
        }
        if has_other_writer || !granting.writes {
            return Err(Status::LayoutUnavailable);
        }
        self.recall_layout_of(client, file, now);
        Err(Status::RecallConflict)
    }

    pub fn add_layout(
        &mut self,
        (client, file): (ClientId, FileId),
        &Granting { handle, writes, user, call }: &Granting,
        nodes: impl Iterator<Item = NodeId>,
        now: Instant,
    ) -> StateId {
        let serial = self.layout_of(client, file).unwrap_or_else(|| {
            let layout = Layout {
                handle: handle.clone(),
                reads: false,
                writes: false,
                writer: None,
                user,
                writing_users: Vec::new(),
                nodes: Vec::new(),
                granted_by: call,
                granted_at: now,
                recall: None,
            };
            let serial = self.insert(client, file, Holding::Layout(layout));
            self.files.entry(file).or_default().layouts.insert(client, serial);
            serial
        });
        if let Some(Holding::Layout(layout)) = self.holding_mut(serial) {
            layout.reads |= !writes;
            layout.writes |= writes;
            if writes
                && !layout.writing_users.contains(&user)
                && layout.writing_users.len() < WRITING_USERS_MAX
            {
                layout.writing_users.push(user);
            }
            (layout.user, layout.granted_by, layout.granted_at) = (user, call, now);
            for node in nodes {
                if !layout.nodes.contains(&node) {
                    layout.nodes.push(node);
                }
            }
        }
        self.count_nodes(serial);
        self.advance(serial)
    }

    fn layouts_where(&self, wanted: impl Fn(ClientId, FileId, &Layout) -> bool) -> Vec<Serial> {
        let chosen = self.entries.iter().filter(|(_, entry)| match &entry.holding {
            Holding::Layout(layout) => wanted(entry.client, entry.file, layout),
            _ => false,
        });
        chosen.map(|(&serial, _)| serial).collect()
    }

    /// Does nothing to one that has been recalled already.
    pub(super) fn recall_layout(&mut self, serial: Serial, now: Instant) {
        let Some(Entry { client, file, holding: Holding::Layout(Layout { recall: None, .. }), .. }) =
            self.entries.get(&serial)
        else {
            return;
        };
        self.note_interrupted(*client, *file, now);
        let stateid = self.advance(serial);
        if let Some(Holding::Layout(layout)) = self.holding_mut(serial) {
            layout.recall = Some(Recall { stateid, at: now });
        }
        self.count_nodes(serial);
        self.queue(Callback::Recall(serial));
    }

    fn recall_layouts_where(&mut self, wanted: impl Fn(ClientId, FileId, &Layout) -> bool, now: Instant) {
        for serial in self.layouts_where(wanted) {
            self.recall_layout(serial, now);
        }
    }

    pub fn recall_layout_of(&mut self, client: ClientId, file: FileId, now: Instant) {
        if let Some(serial) = self.layout_of(client, file) {
            self.recall_layout(serial, now);
        }
    }

    /// Frees the clients that may be waiting for a node that is lost.
    pub fn recall_layouts_on(&mut self, node: NodeId, now: Instant) {
        self.recall_layouts_where(|_, _, layout| layout.nodes.contains(&node), now);
    }

    /// Recalls all that do not write, and gives the client and file of each of the others.
    pub fn recall_read_layouts(&mut self, now: Instant) -> Vec<(ClientId, FileId)> {
        self.recall_layouts_where(|_, _, layout| !layout.writes, now);
        self.write_layouts()
    }

    pub fn write_layouts(&self) -> Vec<(ClientId, FileId)> {
        let writing = self.layouts_where(|_, _, layout| layout.writes);
        writing
            .iter()
            .filter_map(|serial| self.entries.get(serial))
            .map(|entry| (entry.client, entry.file))
            .collect()
    }

    /// The address, users and file handle for which this client's write layout was granted.
    pub fn layout_terms(
        &self,
        client: ClientId,
        file: FileId,
    ) -> Option<(IpAddr, Vec<Option<u32>>, FileHandle)> {
        match self.holding(self.layout_of(client, file)?)? {
            Holding::Layout(layout) if layout.writes => Some((
                self.clients.get(&client)?.address,
                layout.writing_users.clone(),
                layout.handle.clone(),
            )),
            _ => None,
        }
    }

    /// Recalls a write layout, whose calls are redirected no more. The caller seals the file.
    pub fn revoke_layout_of(&mut self, client: ClientId, file: FileId, now: Instant) {
        if let Some(serial) = self.layout_of(client, file) {
            self.take_writer(serial);
            self.recall_layout(serial, now);
        }
    }

    pub fn has_write_layout(&self, file: FileId) -> bool {
        self.files.get(&file).is_some_and(|state| !state.writers.is_empty())
    }
}

impl Core {
    /// Gives the stateid of what remains. Only the return of a `whole` file is known to leave nothing.
    pub fn return_layout(
        &mut self,
        (client, file): (ClientId, FileId),
        stateid: StateId,
        mode: IoMode,
        whole: bool,
    ) -> Result<Option<StateId>, Status> {
        let (serial, _) = self.state.find(client, file, stateid)?;
        let Some(Holding::Layout(layout)) = self.state.holding_mut(serial) else {
            return Err(Status::BadStateId);
        };
        if whole {
            layout.reads &= mode == IoMode::ReadWrite;
            layout.writes &= mode == IoMode::Read;
        }
        let (reads, writes) = (layout.reads, layout.writes);
        if !writes {
            layout.writing_users.clear();
            self.end_writer(serial)?;
        }
        if reads || writes {
            return Ok(Some(self.state.advance(serial)));
        }
        self.state.remove(serial);
        Ok(None)
    }

    pub fn return_all_layouts(&mut self, client: ClientId, mode: IoMode) -> Result<(), Status> {
        for serial in Vec::from_iter(self.state.entries_of(client)) {
            if let Some(&Entry { file, holding: Holding::Layout(_), .. }) = self.state.entries.get(&serial) {
                self.return_layout((client, file), self.state.stateid(serial), mode, true)?;
            }
        }
        Ok(())
    }

    /// Linux drops unused layouts without a word, and a client may ignore a recall.
    pub fn forget_stale_layouts(&mut self) -> Result<(), FsError> {
        let (state, now) = (&mut self.state, self.now);
        if now < state.layouts_swept_at + state.lease / 4 {
            return Ok(());
        }
        state.layouts_swept_at = now;
        let stale = state.layouts_where(|client, file, layout| match layout.recall {
            Some(recall) if layout.writer.is_some() => now > recall.at + state.lease.max(WRITER_RETURN_TIME),
            Some(recall) => now > recall.at + state.lease,
            None => now > layout.granted_at + state.lease && state.client_writes(client, file).is_none(),
        });
        for serial in stale {
            self.end_writer(serial)?;
            self.state.remove(serial);
        }
        Ok(())
    }
}
