//! Giving out the handles to a segment, for a layout or for I/O by proxy.

use std::net::IpAddr;

use fanfs_layout::{DataHandle, DriveId, FILE_SIZE_MAX, Followers, Rights, SegmentIndex};

use super::{Object, Phase, Segment};
use crate::cluster::{Address, NodeId, Zone};
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;

/// An object may be staged on hundreds of nodes. A reader whose mirrors all fail asks again.
const MIRRORS_MAX: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read { client: Option<IpAddr> },
    Write { as_root: bool, client: Option<IpAddr> },
}

impl Access {
    /// By a server, which is near no copy.
    pub const READ: Self = Self::Read { client: None };

    /// For a client, by a server.
    pub fn write(as_root: bool) -> Self {
        Self::Write { as_root, client: None }
    }

    pub fn writes(self) -> bool {
        matches!(self, Self::Write { .. })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub handle: DataHandle,
    pub node: NodeId,
    pub address: Address,
}

/// For reading, the copies to choose from, best first. For writing, the chain. Never empty.
#[derive(Clone, Debug)]
pub struct Grant(Vec<Route>);

impl Grant {
    pub fn add_rights(&mut self, rights: Rights) {
        self.0.iter_mut().for_each(|route| route.handle.rights |= rights);
    }

    pub fn first(&self) -> Route {
        self.0[0]
    }

    pub fn routes(&self) -> &[Route] {
        &self.0
    }

    pub fn drives(&self) -> impl Iterator<Item = DriveId> {
        self.0.iter().map(|route| route.handle.drive)
    }
}

impl Core {
    /// Handles to the segment that holds `offset`. No data server is called: its object appears with the
    /// first WRITE.
    pub fn grant(&mut self, mut inode: Inode, offset: u64, access: Access) -> Result<Grant, FsError> {
        let stripe = inode.file()?.stripe;
        let index = stripe.segment_at(offset);
        if access.writes() {
            self.note_writing(&mut inode)?;
        }
        let segment = self.tables.segment(&inode, index)?;
        let mut rights = Rights::empty();
        let (object, drives) = match (access, segment) {
            (Access::Write { .. }, _) if offset >= FILE_SIZE_MAX => return Err(FsError::TooLarge),
            (Access::Write { as_root, client }, segment) => {
                let reservation = segment.as_ref().map_or(0, |segment| segment.object.reservation());
                rights = Rights::WRITE;
                rights.set(Rights::RESERVED, offset - stripe.range(index).start < reservation);
                let object =
                    self.open_segment(&mut inode, index, segment, client, rights.contains(Rights::RESERVED))?;
                self.activities.note_writer(inode.id, as_root);
                self.activities.note_written(inode.id, self.now);
                let chain = object.drives_where(|_| true);
                (Some(object), chain)
            }
            (Access::Read { client }, Some(Segment { mut object, .. })) => {
                let mut drives = self.copies_to_read(&object, client);
                if drives.is_empty() && !self.may_read_remote(&object) {
                    return self.recover(object);
                } else if drives.is_empty() {
                    rights = Rights::REMOTE;
                    drives.push(self.open_window(&mut object)?);
                }
                (Some(object), drives)
            }
            (Access::Read { .. }, None) => {
                (None, vec![self.cluster.any_drive(Zone::Default, (inode.id, index), self.now)?])
            }
        };
        self.routes(&inode, index, object.as_ref(), &drives, rights)
    }

    /// With the right to write, `drives` form a chain.
    pub(super) fn routes(
        &self,
        inode: &Inode,
        index: SegmentIndex,
        object: Option<&Object>,
        drives: &[DriveId],
        mut rights: Rights,
    ) -> Result<Grant, FsError> {
        let (body, is_chain) = (inode.file()?, rights.contains(Rights::WRITE));
        // A window is not told when the file outgrows the object, and stores nothing.
        let stored = object.filter(|_| !rights.contains(Rights::REMOTE));
        let reaches_end = stored.is_some_and(|object| object.length >= body.size);
        rights.set(Rights::ENDS_FILE, index == SegmentIndex::FIRST && !body.outgrown && reaches_end);
        let routes = drives.iter().enumerate().map(|(position, &drive)| {
            let (node, address) = self.cluster.server_of(drive, self.now)?;
            let handle = DataHandle {
                file: inode.id,
                segment: index,
                stripe: body.stripe,
                object: object.map(|object| object.id),
                drive,
                followers: Followers::new(drives[position + 1..].iter().copied().filter(|_| is_chain)),
                epoch: self.cluster.epoch(),
                rights,
                stored_length: stored.map_or(0, |object| object.target(drive).stored_length),
                writer: None,
            };
            Ok(Route { handle, node, address })
        });
        routes.collect::<Result<_, _>>().map(Grant)
    }

    /// Whether a layout for this chain is unlikely to meet a full tier, which only this server can report as such.
    pub fn reserve_room_for_layout(&mut self, grant: &Grant) -> Result<bool, FsError> {
        let (handle, chain) = (grant.first().handle, Vec::from_iter(grant.drives()));
        let object = handle.object.map(|id| self.tables.referenced_object(id)).ok_or(FsError::Io)??;
        let bytes = handle.range().end - handle.range().start;
        if handle.rights.contains(Rights::RESERVED) {
            return Ok(true);
        } else if !self.cluster.has_room_for_layout(&chain, &object.wanted, bytes, self.now) {
            return Ok(false);
        }
        // Most files end early in their first segment.
        if handle.segment != SegmentIndex::FIRST {
            self.cluster.expect(&chain, bytes.saturating_sub(object.allocated_bytes));
        }
        Ok(true)
    }

    fn copies_to_read(&self, object: &Object, client: Option<IpAddr>) -> Vec<DriveId> {
        let mut drives = self.serving_copies(object);
        match object.phase {
            // Writes in flight reach the copies at different times, and a reader must not go back.
            Phase::Open => drives.truncate(1),
            Phase::Sealing | Phase::Sealed => self.cluster.sort_for_reader(&mut drives, object, client),
        }
        drives.truncate(MIRRORS_MAX);
        drives
    }
}
