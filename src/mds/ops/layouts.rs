//! Flexible-files layouts (RFC 8435): one segment, on NFSv3 data servers.
//!
//! A reader gets each copy as a mirror. A writer gets only the head of the chain: Linux corrupts data when it
//! mirrors the writes of a segmented file itself.

use std::net::IpAddr;

use bytes::{Buf, BufMut};
use fanfs_layout::{DataHandle, FileId, Rights, WriterId};
use fanfs_xdr::nfs4::*;
use fanfs_xdr::{List, Opaque, Xdr};
use tokio::time::Instant;
use tracing::debug;

use super::compound::Compound;
use crate::IO_BYTES_MAX;
use crate::cluster::{Address, NodeId};
use crate::core::Core;
use crate::data::{Access, Grant, Route};
use crate::error::FsError;
use crate::namespace::Inode;
use crate::quota::Admission;
use crate::state::{Fallback, Granting};

/// The data servers go by the handle alone. These differ only because RFC 8435 section 2.2.2 has a
/// reader lack the owner's uid.
const WRITER_UID: &str = "1";
const READER_UID: &str = "2";
const GID: &str = "1";
/// Of the errors in one report, which are much alike.
const ERRORS_INVESTIGATED_MAX: usize = 8;

/// A client caches devices by id for ever, so the id changes with the address.
fn device_id(node: NodeId, address: Address, reached: IpAddr) -> DeviceId {
    let mut hasher = blake3::Hasher::new();
    let address = address.for_client(reached);
    match address.ip() {
        IpAddr::V4(ip) => hasher.update(&ip.octets()),
        IpAddr::V6(ip) => hasher.update(&ip.octets()),
    };
    let mut id = [0; 16];
    (&mut id[..4]).put_u32(node.0);
    hasher.update(&address.port().to_be_bytes()).finalize_xof().fill(&mut id[4..]);
    DeviceId(id)
}

fn node_of(device: DeviceId) -> NodeId {
    NodeId((&device.0[..]).get_u32())
}

fn flex_body(body: &impl Xdr) -> LayoutBody {
    LayoutBody { layout_type: LayoutType::FLEX_FILES, body: body.to_bytes() }
}

fn check_type(layout_type: LayoutType) -> Result<(), Status> {
    if layout_type == LayoutType::FLEX_FILES { Ok(()) } else { Err(Status::UnknownLayoutType) }
}

fn overflows(offset: u64, length: u64) -> bool {
    length != LENGTH_ALL && offset.checked_add(length).is_none()
}

impl Core {
    /// The segment's routes, or BADLAYOUT, which Linux takes to send just the request at hand to this server.
    fn grant_for_layout(
        &mut self,
        (client, file): (ClientId, FileId),
        offset: u64,
        access: Access,
    ) -> Result<Grant, Status> {
        let inode = self.tables.inode(file)?;
        if !access.writes() {
            return self.grant(inode, offset, access).map_err(|error| match error {
                // Linux drops an error here when it resends an O_DIRECT read, which then ends short or
                // with bytes unread. The error of a READ does arrive.
                FsError::Io => Status::BadLayout,
                other => other.into(),
            });
        }
        if self.state.fallback_of(client) == Fallback::LeavesPage {
            return self.grant_without_fallback(client, inode, offset, access);
        }
        if self.admit_write(&inode, offset..offset.saturating_add(1))? == Admission::ThroughServer {
            return Err(Status::BadLayout);
        }
        let grant = self.grant(inode, offset, access)?;
        if self.state.cannot_reach(client, grant.first().node, self.now)
            || !self.reserve_room_for_layout(&grant)?
        {
            // The write that follows needs the segment as it is now.
            self.tables.keep();
            return Err(Status::BadLayout);
        }
        Ok(grant)
    }

    /// A write layout up to the very limit of a tier or quota, where a data server then fails the write.
    fn grant_without_fallback(
        &mut self,
        client: ClientId,
        inode: Inode,
        offset: u64,
        access: Access,
    ) -> Result<Grant, Status> {
        let admission = self.check_write_fits(&inode, offset..offset.saturating_add(1))?;
        let mut grant = self.grant(inode, offset, access)?;
        if self.state.cannot_reach(client, grant.first().node, self.now) {
            self.tables.keep();
            return Err(Status::BadLayout);
        }
        if admission == Admission::ThroughServer {
            grant.add_rights(Rights::CHECKED);
        }
        Ok(grant)
    }

    /// A LAYOUTGET for writing has failed with `status`.
    fn note_layout_refused(&mut self, (client, file): (ClientId, FileId), status: Status) {
        let (leaves_page, now) = (self.state.fallback_of(client) == Fallback::LeavesPage, Instant::now());
        match status {
            Status::Delay => self.state.note_delayed(client, file, now),
            Status::BadLayout | Status::LayoutUnavailable if leaves_page => {
                self.state.raise_doubt(client, file, now)
            }
            _ => {}
        }
    }

    /// A client has reported what data servers did to its calls. `ends_writes` if it returns a write layout for that.
    fn note_layout_errors(
        &mut self,
        (client, file): (ClientId, FileId),
        reports: &[LayoutErrorArgs],
        ends_writes: bool,
    ) {
        for error in reports.iter().flat_map(|report| report.errors.iter()) {
            let node = node_of(error.device);
            if error.status == Status::NxIo as u32 && self.cluster.is_steady(node, self.now) {
                self.state.note_unreachable(client, node, self.now);
            }
            if ends_writes || error.opcode != Opcode::Read as u32 {
                self.state.note_interrupted(client, file, self.now);
            }
        }
    }
}

impl Compound<'_> {
    /// `writer` goes into the handle of a layout for writing.
    fn layout(
        &self,
        grant: &Grant,
        (io_mode, writer): (IoMode, Option<WriterId>),
        mirrors_max: u32,
    ) -> Layout {
        let mirror = |(&Route { handle, node, address }, efficiency)| {
            FlexMirror(List(vec![FlexDataServer {
                device: device_id(node, address, self.call.connection.local().ip()),
                efficiency,
                stateid: StateId::ANONYMOUS,
                handles: List(vec![Opaque(DataHandle { writer, ..handle }.sign(&self.server.data_key))]),
                user: if io_mode == IoMode::Read { READER_UID } else { WRITER_UID }.to_owned(),
                group: GID.to_owned(),
            }]))
        };
        let count = if io_mode == IoMode::Read { mirrors_max.min(grant.routes().len() as u32) } else { 1 };
        let mirrors = grant.routes().iter().zip((1..=count).rev()).map(mirror).collect();
        let content = flex_body(&FlexLayout {
            stripe_unit: 0,
            mirrors,
            flags: FlexFlags::empty(),
            stats_interval_seconds: 0,
        });
        let range = grant.first().handle.range();
        Layout { offset: range.start, length: range.end - range.start, io_mode, content }
    }

    /// Always the segment that holds the offset, whatever the lengths asked for: Linux asks for a page,
    /// or with OPEN for everything, and reads only the first segment of a reply.
    pub async fn layout_get(&mut self, arguments: LayoutGetArgs) -> Result<LayoutGetOk, Status> {
        /// More than a reply with one mirror ever takes.
        const REPLY_BYTES: u32 = 224;
        let LayoutGetArgs { io_mode, offset, length, length_min, .. } = arguments;
        let (place, client, stateid) = (self.place()?, self.client()?, self.resolve(arguments.stateid)?);
        check_type(arguments.layout_type)?;
        let peer = Some(self.call.connection.peer().ip());
        let access = match io_mode {
            IoMode::Read => Access::Read { client: peer },
            IoMode::ReadWrite => {
                Access::Write { as_root: self.caller(place.writable()?).is_root(), client: peer }
            }
            IoMode::Any => return Err(Status::BadIoMode),
        };
        if length == 0 || length < length_min || overflows(offset, length) || overflows(offset, length_min) {
            return Err(Status::Inval);
        }
        if arguments.reply_bytes_max < REPLY_BYTES {
            return Err(Status::TooSmall);
        }
        let (handle, holder) = (self.exports.handle(place), (client, place.file));
        let granting = Granting {
            handle: &handle,
            writes: access.writes(),
            user: self.uid(),
            call: self.turn()?.call_id(),
        };
        let (grant, stateid, writer) = self
            .run(|core| {
                core.tables.view_inode(place.file)?.file().map_err(|_| Status::WrongType)?;
                core.state.check_layout_get(client, place.file, stateid, granting.writes)?;
                core.state.claim_layout(holder, &granting, core.now)?;
                let grant = core.grant_for_layout(holder, offset, access);
                let Access::Write { as_root, .. } = access else {
                    let grant = grant?;
                    let stateid = core.state.add_layout(
                        holder,
                        &granting,
                        grant.routes().iter().map(|it| it.node),
                        core.now,
                    );
                    return Ok((grant, stateid, None));
                };
                core.state.note_writing(client, place.file, core.now);
                let mut grant = grant?;
                if core.state.await_arrival(client, place.file, grant.first().node, core.now) {
                    grant.add_rights(Rights::AWAITED);
                }
                let stateid =
                    core.state.add_layout(holder, &granting, [grant.first().node].into_iter(), core.now);
                let writer = core.state.admit_writer(holder, as_root, grant.drives());
                Ok((grant, stateid, writer))
            })
            .await
            .inspect_err(|&status| {
                if granting.writes {
                    self.server.lock().note_layout_refused(holder, status);
                }
            })?;
        // Returning on close rides along with CLOSE. Otherwise Linux would keep layouts without limit.
        Ok(LayoutGetOk {
            return_on_close: true,
            stateid: self.adopt(stateid),
            layouts: List(vec![self.layout(
                &grant,
                (io_mode, writer),
                arguments.reply_bytes_max / REPLY_BYTES,
            )]),
        })
    }

    pub async fn get_device_info(&mut self, arguments: GetDeviceInfoArgs) -> Result<GetDeviceInfoOk, Status> {
        check_type(arguments.layout_type)?;
        let (node, reached) = (node_of(arguments.device), self.call.connection.local().ip());
        let address = self.server.lock().cluster.address(node);
        let address = address
            .filter(|&address| device_id(node, address, reached) == arguments.device)
            .ok_or(Status::NoEnt)?;
        let version = FlexDeviceVersion {
            version: 3,
            minor_version: 0,
            read_bytes_max: IO_BYTES_MAX,
            write_bytes_max: IO_BYTES_MAX,
            tightly_coupled: false,
        };
        let address = flex_body(&FlexDevice {
            addresses: List(vec![address.for_client(reached).into()]),
            versions: List(vec![version]),
        });
        let reply_bytes_min = address.to_bytes().len() as u32;
        if (1..reply_bytes_min).contains(&arguments.reply_bytes_max) {
            self.failure_body = Some(GetDeviceInfoTooSmall { reply_bytes_min }.to_bytes());
            return Err(Status::TooSmall);
        }
        // Without exactly these, Linux drops the device and its connections along with its last layout.
        // No notification is ever due, as an id never changes its meaning.
        Ok(GetDeviceInfoOk {
            address,
            notifications: arguments.notifications.intersection(NOTIFY_DEVICE_CHANGE_AND_DELETE),
        })
    }

    pub async fn layout_commit(&mut self, arguments: LayoutCommitArgs) -> Result<LayoutCommitOk, Status> {
        let (file, client, stateid) = (self.place()?.file, self.client()?, self.resolve(arguments.stateid)?);
        check_type(arguments.update.layout_type)?;
        let before = self
            .run(|core| {
                let size = core.tables.view_inode(file)?.file().map_err(|_| Status::WrongType)?.size;
                match arguments.reclaim {
                    true => core.state.check_claim(client, true, core.now)?,
                    // Linux takes this status calmly, and nothing is lost: the data servers know it all.
                    false => core
                        .state
                        .check_layout_stateid(client, file, stateid)
                        .map_err(|_| Status::BadLayout)?,
                }
                Ok(size)
            })
            .await?;
        // If a data server is away, the GETATTR that follows fails; the fsync need not wait for that.
        if self.server.refresh(file).await.is_ok() {
            self.refreshed = Some(file);
        }
        let after = self.run(|core| Ok(core.tables.view_inode(file)?.size())).await?;
        Ok(LayoutCommitOk { new_size: (after != before).then_some(after) })
    }

    async fn investigate(&mut self, reports: &[LayoutErrorArgs], ends_writes: bool) -> Result<(), Status> {
        let (client, file) = (self.client()?, self.held_file()?);
        if !reports.is_empty() {
            self.server.lock().note_layout_errors((client, file), reports, ends_writes);
        }
        for LayoutErrorArgs { offset, length, errors, .. } in reports.iter().take(ERRORS_INVESTIGATED_MAX) {
            debug!(client = %self.call.connection.peer(), inode = file.0, offset, ?errors, "a data server failed a client");
            // A fence at work is no fault.
            if errors.iter().any(|error| error.status != Status::Stale as u32) {
                self.server.metrics.layout_errors.inc();
                Box::pin(self.server.investigate(file, *offset, *length)).await;
            }
        }
        Ok(())
    }

    pub async fn layout_return(&mut self, arguments: LayoutReturnArgs) -> Result<LayoutReturnOk, Status> {
        let client = self.client()?;
        check_type(arguments.layout_type)?;
        let LayoutReturn::File { offset, length, stateid, body } = arguments.what else {
            self.run(|core| core.return_all_layouts(client, arguments.io_mode)).await?;
            return Ok(LayoutReturnOk(None));
        };
        let (file, stateid) = (self.held_file()?, self.resolve(stateid)?);
        if length == 0 || overflows(offset, length) {
            return Err(Status::Inval);
        }
        if let Ok(FlexReturn { errors }) = FlexReturn::from_bytes(body) {
            self.investigate(&errors, arguments.io_mode != IoMode::Read).await?;
        }
        // After a restart a client only has errors to report (RFC 9737).
        if arguments.reclaim || stateid == StateId::ANONYMOUS {
            return if self.server.lock().state.in_grace() {
                Ok(LayoutReturnOk(None))
            } else {
                Err(Status::NoGrace)
            };
        }
        let whole = offset == 0 && length == LENGTH_ALL;
        let (server, peer) = (self.server, self.call.connection.peer().ip());
        let rest = self
            .run(|core| {
                server.before_layout_return(core, (client, peer), file);
                core.return_layout((client, file), stateid, arguments.io_mode, whole)
            })
            .await?;
        Ok(LayoutReturnOk(rest.map(|stateid| self.adopt(stateid))))
    }

    fn check_layout_held(&self, stateid: StateId) -> Result<(), Status> {
        self.server.lock().state.check_layout_stateid(
            self.client()?,
            self.place()?.file,
            self.resolve(stateid)?,
        )
    }

    pub async fn layout_error(&mut self, arguments: LayoutErrorArgs) -> Result<(), Status> {
        self.check_layout_held(arguments.stateid)?;
        self.investigate(&[arguments], false).await
    }

    /// The figures are not used: the data servers count the same bytes themselves.
    pub async fn layout_stats(&mut self, arguments: LayoutStatsArgs) -> Result<(), Status> {
        self.check_layout_held(arguments.stateid)
    }
}
