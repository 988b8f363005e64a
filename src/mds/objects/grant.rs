//! Giving out the handles to a segment, for a layout or for I/O by proxy.

use std::fmt::Debug;
use std::net::IpAddr;

use fanfs_layout::{DataHandle, DriveId, FILE_SIZE_MAX, FileId, Followers, Rights, SegmentIndex};

use super::Objects;
use super::replicas::serving_replicas;
use super::segments::{Segment, segment};
use super::writing::Chain;
use crate::cluster::{Address, NodeId, Zone};
use crate::error::FsError;
use crate::schema::{Inode, Object, Phase};

/// The most replicas that a reader is given. An object may be staged on hundreds of nodes. A reader whose mirrors all fail asks again.
const MIRRORS_MAX: usize = 6;

/// The most that a segment of a sparse file holds. One WRITE of a program that fills its file brings more.
const SPARSE_BYTES_MAX: u64 = 64 << 10;

/// Whether the drives have room for what a write layout will bring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Enough,
    Lacking,
    /// That depends on what the data servers have got of the file so far.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read { client: Option<IpAddr> },
    Write { as_root: bool, client: Option<IpAddr> },
}

impl Access {
    /// The access of a server, which is near no copy.
    pub const READ: Self = Self::Read { client: None };

    /// Gives the access of a server that writes for a client.
    pub fn write(as_root: bool) -> Self {
        Self::Write { as_root, client: None }
    }

    pub fn client(self) -> Option<IpAddr> {
        let (Self::Read { client } | Self::Write { client, .. }) = self;
        client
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

/// The routes to a segment, of which there is at least one: for reading the replicas to choose from, best first, and
/// for writing the chain.
#[derive(Clone, Debug)]
pub struct Grant(Vec<Route>);

impl Grant {
    pub fn add_rights(&mut self, rights: Rights) {
        for route in &mut self.0 {
            route.handle.rights |= rights;
        }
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

impl Objects<'_, '_> {
    /// Gives handles to the segment that holds `offset`. No data server is called: an object appears with its first WRITE.
    pub fn grant(&mut self, file: FileId, offset: u64, access: Access) -> Result<Grant, FsError> {
        match access {
            Access::Read { client } => self.grant_reading(file, offset, client),
            Access::Write { as_root, client } => self.grant_writing(file, offset, as_root, client),
        }
    }

    fn grant_reading(&mut self, file: FileId, offset: u64, client: Option<IpAddr>) -> Result<Grant, FsError> {
        let inode = self.txn.inode(file)?;
        let index = inode.file()?.stripe.segment_at(offset);
        let Some(Segment { object, .. }) = segment(self.txn, &inode, index)? else {
            let drive = self.cluster.placer().any_drive(Zone::Default, (file, index))?;
            return self.routes(&inode, index, None, &[drive], Rights::empty());
        };
        let mut drives = serving_replicas(&object, &self.cluster);
        match object.phase {
            _ if drives.is_empty() && !self.may_read_remote(&object) => return self.recover(object.id),
            _ if drives.is_empty() => {
                let drive = self.open_proxy_drive(&object)?;
                return self.routes(&inode, index, Some(&object), &[drive], Rights::REMOTE);
            }
            // Writes in flight reach the replicas at different times, and a reader must not go back.
            Phase::Open => drives.truncate(1),
            Phase::Sealing | Phase::Sealed => {
                self.cluster.placer().sort_for_reader(&mut drives, &object, client)
            }
        }
        drives.truncate(MIRRORS_MAX);
        self.routes(&inode, index, Some(&object), &drives, Rights::empty())
    }

    fn grant_writing(
        &mut self,
        file: FileId,
        offset: u64,
        as_root: bool,
        client: Option<IpAddr>,
    ) -> Result<Grant, FsError> {
        let inode = self.txn.inode_for_update(file)?;
        let stripe = inode.file()?.stripe;
        if offset >= FILE_SIZE_MAX {
            return Err(FsError::TooLarge);
        }
        let index = stripe.segment_at(offset);
        let segment = segment(self.txn, &inode, index)?;
        let is_reserved = segment
            .as_ref()
            .is_some_and(|segment| offset - stripe.range(index).start < segment.object.reservation());
        let object = self.open_segment(file, index, segment, client, is_reserved)?;
        let (activities, now) = (&self.ongoing.activities, self.txn.now());
        self.txn.on_commit(move || activities.note_writer(file, as_root, now));
        let (inode, object) = (self.txn.inode(file)?, self.txn.object(object)?);
        let rights = if is_reserved { Rights::WRITE | Rights::RESERVED } else { Rights::WRITE };
        self.routes(&inode, index, Some(&object), &object.drives_where(|_| true), rights)
    }

    /// Gives a write handle without an object, to a file that has no segment and is unlikely to get one. If it stays
    /// empty, it needs no probe and no seal. Otherwise its first WRITE is redirected, which places the segment.
    ///
    /// There is none if that might not succeed at once.
    pub fn grant_unplaced(&mut self, file: FileId, client: Option<IpAddr>) -> Result<Option<Grant>, FsError> {
        let inode = self.txn.inode(file)?;
        let body = inode.file()?;
        if body.segment_limit > 0 || self.txn.check_room().is_err() {
            return Ok(None);
        }
        let has_room = |chain: &Chain| {
            self.cluster.space().has_room_for_layout(&chain.drives, &body.placement, chain.bytes)
        };
        let Some(chain) = self.choose_chain(&inode, SegmentIndex::FIRST, client).ok().filter(has_room) else {
            return Ok(None);
        };
        // The likely head is named, so that a write will seldom have to be passed on.
        self.routes(&inode, SegmentIndex::FIRST, None, &chain.drives[..1], Rights::WRITE | Rights::CHECKED)
            .map(Some)
    }

    /// Gives the routes to a segment. With the right to write, `drives` form a chain.
    pub(super) fn routes(
        &self,
        inode: &Inode,
        index: SegmentIndex,
        object: Option<&Object>,
        drives: &[DriveId],
        mut rights: Rights,
    ) -> Result<Grant, FsError> {
        let (body, is_chain) = (inode.file()?, rights.contains(Rights::WRITE));
        // A proxy drive is not told when the file grows beyond the object, and stores nothing.
        let stored = object.filter(|_| !rights.contains(Rights::REMOTE));
        let reaches_end = stored.is_some_and(|object| object.length >= body.size);
        rights.set(Rights::ENDS_FILE, index == SegmentIndex::FIRST && !body.first_is_not_last && reaches_end);
        let routes = drives.iter().enumerate().map(|(position, &drive)| {
            let (node, address) = self.cluster.server_of(drive)?;
            let handle = DataHandle {
                file: inode.id,
                segment: index,
                stripe: body.stripe,
                object: object.map(|object| object.id),
                drive,
                followers: Followers::new(drives[position + 1..].iter().copied().filter(|_| is_chain)),
                epoch: self.txn.db().epochs().current(),
                rights,
                stored_length: stored.map_or(0, |object| object.target(drive).stored_length),
                writer: None,
            };
            Ok(Route { handle, node, address })
        });
        routes.collect::<Result<_, _>>().map(Grant)
    }

    /// Says whether a layout for this chain is unlikely to meet a full tier, which only this server can report as such.
    pub fn reserve_room_for_layout(&mut self, grant: &Grant) -> Result<Room, FsError> {
        let (handle, chain) = (grant.first().handle, Vec::from_iter(grant.drives()));
        let (object, space) = (self.txn.object(handle.object.ok_or(FsError::Io)?)?, self.cluster.space());
        let bytes = handle.range().end - handle.range().start;
        // The layout covers the whole segment, also beyond what has been set aside.
        if object.reservation() >= bytes {
            return Ok(Room::Enough);
        }
        if !space.has_room_for_layout(&chain, &object.wanted, bytes) {
            let is_roomy = chain.iter().all(|&drive| space.free_bytes(drive) >= space.total_bytes(drive) / 2);
            return if is_roomy { self.room_for_sparse_writer(&handle) } else { Ok(Room::Lacking) };
        }
        // Most files end early in their first segment.
        if handle.segment != SegmentIndex::FIRST {
            space.expect(self.txn, &chain, bytes.saturating_sub(object.allocated_bytes));
        }
        Ok(Room::Enough)
    }

    /// Judges a layout by the segment before it, if the drives are half empty and lack only the room that layouts are
    /// expected to take. A writer that has left that segment nearly empty will hardly fill this one.
    fn room_for_sparse_writer(&mut self, handle: &DataHandle) -> Result<Room, FsError> {
        let Some(index) = handle.segment.0.checked_sub(1) else { return Ok(Room::Lacking) };
        let inode = self.txn.inode(handle.file)?;
        let Some(Segment { object, .. }) = segment(self.txn, &inode, SegmentIndex(index))? else {
            return Ok(Room::Lacking);
        };
        Ok(match object.allocated_bytes {
            0 if object.phase == Phase::Open => Room::Unknown,
            1..=SPARSE_BYTES_MAX => Room::Enough,
            _ => Room::Lacking,
        })
    }
}
