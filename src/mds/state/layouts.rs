//! Who holds layouts (RFC 8881 section 12.5).
//!
//! The table keeps no ranges. A layout is recalled only when its client must turn to another server or has lost its
//! right, since Linux then cancels the file's WRITEs and lets `close` succeed without them: see [`super::writers`].

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::FileId;
use fanfs_xdr::nfs4::{
    CbLayoutRecallArgs, ClientId, FileHandle, IoMode, LENGTH_ALL, LayoutRecall, LayoutType, StateId, Status,
};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::State;
use super::callbacks::Callback;
use super::client::{Client, Kind};
use super::file_state::{Consequence, Event, FileState, Holding, StateEntry};
use super::sessions::CallId;
use super::writers::Writer;
use crate::cluster::NodeId;
use crate::error::FsError;
use crate::export_id::ExportId;
use crate::txn::SmallSet;

/// Before Linux 6.1 a recall cancels nothing, so the layout comes back once its calls have timed out after 60 s.
const WRITER_RETURN_TIME: Duration = Duration::from_secs(75);

/// Exports tell only root from the other users, so a few stand for all.
const WRITING_USERS_MAX: usize = 4;

#[derive(Clone, Copy)]
struct Recall {
    stateid: StateId,
    at: Instant,
}

#[derive(Clone)]
pub(super) struct Layout {
    pub handle: FileHandle,
    reads: bool,
    pub writes: bool,
    /// There is no writer either if the layout writes, but its handles are no longer honoured.
    pub writer: Option<Writer>,
    /// The user who last asked for the layout.
    user: Option<u32>,
    /// The users who asked for the layout in order to write. A client's users share it.
    writing_users: SmallVec<[Option<u32>; WRITING_USERS_MAX]>,
    /// The nodes that the client calls.
    pub nodes: SmallSet<NodeId>,
    pub granted_by: CallId,
    granted_at: Instant,
    recall: Option<Recall>,
}

/// A LAYOUTGET that is about to succeed.
pub struct Granting<'a> {
    pub client: &'a Arc<Client>,
    pub file: FileId,
    pub handle: &'a FileHandle,
    pub writes: bool,
    pub user: Option<u32>,
    pub call: CallId,
}

/// The terms on which a write layout was granted.
pub struct LayoutTerms {
    pub client: ClientId,
    pub address: IpAddr,
    pub users: Vec<Option<u32>>,
    pub handle: FileHandle,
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

impl FileState {
    pub(super) fn layout(&self, client: ClientId) -> Option<&Layout> {
        match self.holding(*self.layouts.get(&client)?)? {
            Holding::Layout(layout) => Some(layout),
            _ => None,
        }
    }

    pub(super) fn layout_mut(&mut self, client: ClientId) -> Option<&mut Layout> {
        match self.holding_mut(*self.layouts.get(&client)?)? {
            Holding::Layout(layout) => Some(layout),
            _ => None,
        }
    }

    /// Gives the clients whose layouts are `wanted`.
    pub(super) fn layouts_where(&self, wanted: impl Fn(ClientId, &Layout) -> bool) -> Vec<ClientId> {
        self.layouts
            .keys()
            .copied()
            .filter(|&client| self.layout(client).is_some_and(|layout| wanted(client, layout)))
            .collect()
    }

    /// Gives the clients whose layouts name `node`.
    pub fn callers_of(&self, node: NodeId) -> Vec<ClientId> {
        self.layouts_where(|_, layout| layout.nodes.contains(&node))
    }

    /// Gives the clients whose layouts write, or those whose layouts do not.
    pub fn layout_holders(&self, writes: bool) -> Vec<ClientId> {
        self.layouts_where(|_, layout| layout.writes == writes)
    }

    /// Gives the user who last asked for this client's layout.
    pub fn layout_user(&self, client: ClientId) -> Option<u32> {
        self.layout(client)?.user
    }

    pub fn write_layout_terms(&self) -> Vec<LayoutTerms> {
        let entries = self.layouts.values().filter_map(|serial| self.entries.get(serial));
        entries
            .filter_map(|StateEntry { client, holding, .. }| match holding {
                Holding::Layout(layout) if layout.writes => Some(LayoutTerms {
                    client: client.id,
                    address: client.address,
                    users: layout.writing_users.to_vec(),
                    handle: layout.handle.clone(),
                }),
                _ => None,
            })
            .collect()
    }

    /// Checks a layout's stateid. An older seqid is accepted, since a client sends several LAYOUTGETs at once (section
    /// 12.5.5.2.1).
    pub fn check_layout_stateid(&self, client: &Client, stateid: StateId) -> Result<(), Status> {
        match self.find(client, stateid) {
            Err(Status::OldStateId) => Ok(()),
            found => found.map(drop),
        }
    }

    /// Recalls the client's layout, unless it has none or that has been recalled already.
    pub fn recall_layout_of(&mut self, client: ClientId, now: Instant) {
        let Some(&serial) =
            self.layouts.get(&client).filter(|_| self.layout(client).is_some_and(|it| !it.is_recalled()))
        else {
            return;
        };
        self.note_interrupted(client, now);
        let stateid = self.advance(serial);
        if let Some(layout) = self.layout_mut(client) {
            layout.recall = Some(Recall { stateid, at: now });
        }
        self.count_nodes(client);
        self.events.push(Event::Callback(Callback::Recall(serial)));
    }

    /// Recalls a write layout, whose calls are fenced and redirected no more.
    pub fn revoke_layout_of(&mut self, client: ClientId, now: Instant) {
        self.take_writer_of(client);
        self.recall_layout_of(client, now);
        self.cause(Consequence::FenceWriters);
    }

    /// Gives the stateid of what remains. Only the return of a `whole` file is known to leave nothing.
    pub fn return_layout(
        &mut self,
        client: &Client,
        stateid: StateId,
        mode: IoMode,
        whole: bool,
        now: Instant,
    ) -> Result<Option<StateId>, Status> {
        let (serial, _) = self.find(client, stateid)?;
        let Some(Holding::Layout(layout)) = self.holding_mut(serial) else { return Err(Status::BadStateId) };
        if whole {
            layout.reads &= mode == IoMode::ReadWrite;
            layout.writes &= mode == IoMode::Read;
        }
        let (reads, writes) = (layout.reads, layout.writes);
        if !writes {
            layout.writing_users.clear();
            self.end_writer(serial, now);
        }
        if reads || writes {
            return Ok(Some(self.advance(serial)));
        }
        self.remove(serial, now);
        Ok(None)
    }

    /// Returns the client's layout as a LAYOUTRETURN of all files does.
    pub fn return_layout_of(&mut self, client: &Client, mode: IoMode, now: Instant) -> Result<(), Status> {
        let Some(&serial) = self.layouts.get(&client.id) else { return Ok(()) };
        self.return_layout(client, self.stateid(serial), mode, true, now).map(drop)
    }

    /// Gives the layouts that have not come back. Linux drops unused ones without a word, and a client may ignore a recall.
    pub fn stale_layouts(&self, lease: Duration, now: Instant) -> Vec<ClientId> {
        self.layouts_where(|client, layout| match layout.recall {
            Some(recall) if layout.writer.is_some() => now > recall.at + lease.max(WRITER_RETURN_TIME),
            Some(recall) => now > recall.at + lease,
            None => now > layout.granted_at + lease && self.client_writes(client).is_none(),
        })
    }

    pub fn forget_layout_of(&mut self, client: ClientId, now: Instant) {
        if let Some(&serial) = self.layouts.get(&client) {
            self.remove(serial, now);
        }
    }
}

impl State<'_, '_> {
    /// Checks a LAYOUTGET, and says whether the client must first return the layout that it has, which is recalled then.
    ///
    /// The client's one layout of a file goes to one of the file's handles, and to a writer's before a reader's. Linux
    /// keeps an inode for each handle, and the return of one's layout would end the other's.
    pub fn check_layout_get(
        &mut self,
        &Granting { client, file, handle, writes, .. }: &Granting,
        stateid: StateId,
    ) -> Result<bool, Status> {
        let (state, export) = (self.file(file)?, ExportId::in_handle(handle));
        self.check_present(client)?;
        state.check_layout_stateid(client, stateid)?;
        match state.client_writes(client.id) {
            None => return Err(Status::BadStateId),
            Some(false) if writes => return Err(Status::BadIoMode),
            Some(_) if state.is_being_revoked() => return Err(Status::RecallConflict),
            Some(_) => {}
        }
        let held_through = match state.layout(client.id) {
            Some(layout) if layout.is_recalled() => return Err(Status::RecallConflict),
            None if !self.clients.has_room(client, Kind::Layout) => return Err(Status::LayoutUnavailable),
            layout => layout.map(|layout| ExportId::in_handle(&layout.handle)),
        };
        let has_other_writer = || state.writes_through_others(client.id, export) == Some(true);
        match held_through {
            Some(held) if held == export => Ok(false),
            None if writes || !has_other_writer() => Ok(false),
            Some(_) if writes && !has_other_writer() => {
                let now = self.txn.now();
                self.file_mut(file)?.recall_layout_of(client.id, now);
                Ok(true)
            }
            _ => Err(Status::LayoutUnavailable),
        }
    }

    pub fn add_layout(
        &mut self,
        &Granting { client, file, handle, writes, user, call }: &Granting,
        nodes: impl Iterator<Item = NodeId>,
    ) -> Result<StateId, FsError> {
        let (clients, now) = (self.clients, self.txn.now());
        let state = self.file_mut(file)?;
        let stateid = match state.layouts.get(&client.id) {
            Some(&serial) => state.advance(serial),
            None => {
                let serial = clients.next_serial();
                let layout = Layout {
                    handle: handle.clone(),
                    reads: false,
                    writes: false,
                    writer: None,
                    user,
                    writing_users: SmallVec::new(),
                    nodes: SmallSet::default(),
                    granted_by: call,
                    granted_at: now,
                    recall: None,
                };
                state.layouts.insert(client.id, serial);
                state.insert(serial, client, Holding::Layout(layout))
            }
        };
        if let Some(layout) = state.layout_mut(client.id) {
            layout.reads |= !writes;
            layout.writes |= writes;
            if writes
                && !layout.writing_users.contains(&user)
                && layout.writing_users.len() < WRITING_USERS_MAX
            {
                layout.writing_users.push(user);
            }
            layout.user = user;
            layout.granted_by = call;
            layout.granted_at = now;
            for node in nodes {
                layout.nodes.insert(node);
            }
        }
        state.count_nodes(client.id);
        Ok(stateid)
    }
}
