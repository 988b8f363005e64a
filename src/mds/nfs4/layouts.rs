//! Flexible-files layouts (RFC 8435): one segment, on NFSv3 data servers.
//!
//! A reader gets each copy as a mirror. A writer gets only the head of the chain: Linux corrupts data when it
//! mirrors the writes of a segmented file itself.

use std::net::IpAddr;

use bytes::Buf;
use fanfs_layout::{DataHandle, FileId, Rights, SegmentIndex, WriterId};
use fanfs_xdr::nfs4::{IoMode, LENGTH_ALL, LayoutType, Opcode, StateId, Status, *};
use fanfs_xdr::{List, Opaque, Xdr};
use tokio::time::Instant;
use tracing::debug;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::compound::Compound;
use super::sighting::Sighting;
use crate::cluster::{Address, NodeId};
use crate::error::FsError;
use crate::fs::Tx;
use crate::limits::IO_BYTES_MAX;
use crate::objects::{Access, Grant, Room, Route};
use crate::quota::Admission;
use crate::state::{Client, Fallback, FileState, Granting};

/// The data servers go by the handle alone. These differ only because RFC 8435 section 2.2.2 has a
/// reader lack the owner's uid.
const WRITER_UID: &str = "1";
const READER_UID: &str = "2";
const GID: &str = "1";
/// How many of the errors in one report are looked into. They are much alike.
const ERRORS_INVESTIGATED_MAX: usize = 8;

/// Gives a node's device id. A client caches devices by id for ever, so the id changes with the addresses.
fn device_id(node: NodeId, address: Address, reached: IpAddr) -> DeviceId {
    let reachable = address.for_client(reached);
    let ip = match reachable.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let seed = address.others_digest ^ u64::from(reachable.port());
    let mut id = xxh3_128_with_seed(&ip.octets(), seed).to_be_bytes();
    id[..4].copy_from_slice(&node.0.to_be_bytes());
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

/// What a LAYOUTGET asks for.
#[derive(Clone, Copy)]
struct Asked {
    offset: u64,
    access: Access,
    /// No I/O need follow. Linux asks for the whole file with an OPEN, and otherwise for the page at hand.
    is_speculative: bool,
}

/// A layout that has been granted, with the writer that its handles name.
struct Granted {
    grant: Grant,
    stateid: StateId,
    writer: Option<WriterId>,
    flags: FlexFlags,
}

/// Gives the routes of a write layout. There are none if the client is to send the write at hand to this server, for
/// which the segment stays as it is now.
fn grant_writing(
    tx: &mut Tx,
    client: &Client,
    file: FileId,
    Asked { offset, access, is_speculative }: Asked,
    room: &mut Room,
) -> Result<Option<Grant>, FsError> {
    let (inode, quotas) = (tx.inode(file)?, tx.fs().quotas());
    // A client that cannot fall back gets a layout up to the very limit of a tier or quota, where a data server then
    // fails the write.
    let can_fall_back = client.fallback() == Fallback::Whole;
    let admission = if can_fall_back {
        quotas.admit_layout(tx, &inode, offset)?
    } else {
        quotas.admit_write(tx, &inode, offset..offset.saturating_add(1))?
    };
    if can_fall_back && admission == Admission::ThroughServer {
        return Ok(None);
    }
    let may_stay_empty = is_speculative && client.empty_files() >= tx.fs().limits().empty_files_min;
    let unplaced = if may_stay_empty { tx.objects().grant_unplaced(file, access.client())? } else { None };
    let is_placed = unplaced.is_none();
    let mut grant = match unplaced {
        Some(grant) => grant,
        None => tx.grant(file, offset, access)?,
    };
    if client.cannot_reach(grant.first().node, tx.now()) {
        return Ok(None);
    }
    if can_fall_back && is_placed {
        *room = tx.objects().reserve_room_for_layout(&grant)?;
        if *room != Room::Enough {
            return Ok(None);
        }
    }
    if admission == Admission::ThroughServer {
        grant.add_rights(Rights::CHECKED);
    }
    Ok(Some(grant))
}

/// The inner error is a refusal whose transaction commits. Linux takes BADLAYOUT to send just the request at hand to this server.
fn grant_layout(
    tx: &mut Tx,
    granting: &Granting,
    stateid: StateId,
    asked @ Asked { offset, access, .. }: Asked,
    room: &mut Room,
) -> Result<Result<Granted, Status>, Status> {
    let (&Granting { client, file, .. }, now) = (granting, tx.now());
    tx.inode_for_update(file)?.file().map_err(|_| Status::WrongType)?;
    if tx.state().check_layout_get(granting, stateid)? {
        return Ok(Err(Status::RecallConflict));
    }
    let Access::Write { as_root, .. } = access else {
        // Linux drops an error here when it resends an O_DIRECT read, which then ends short or with bytes unread. The
        // error of a READ does arrive.
        let grant = tx
            .grant(file, offset, access)
            .map_err(|error| if error == FsError::Io { Status::BadLayout } else { error.into() })?;
        let stateid = tx.state().add_layout(granting, grant.routes().iter().map(|it| it.node))?;
        return Ok(Ok(Granted { grant, stateid, writer: None, flags: FlexFlags::empty() }));
    };
    tx.file_state_mut(file)?.note_writing(client.id, now);
    let Some(mut grant) = grant_writing(tx, client, file, asked, room)? else {
        return Ok(Err(Status::BadLayout));
    };
    if tx.file_state_mut(file)?.await_arrival(client.id, grant.first().node, now) {
        grant.add_rights(Rights::AWAITED);
    }
    let stateid = tx.state().add_layout(granting, [grant.first().node].into_iter())?;
    let writer = tx.state().admit_writer(client.id, file, as_root, grant.drives())?;
    // LAYOUTCOMMIT only prompts a probe, which keeps the totals of open files up to date. That is not worth two calls for a
    // small file that no quota counts.
    let inode = tx.inode(file)?;
    let is_small = grant.first().handle.segment == SegmentIndex::FIRST && inode.segment_limit() <= 1;
    let mut flags = FlexFlags::empty();
    flags.set(
        FlexFlags::NO_LAYOUTCOMMIT,
        is_small && tx.fs().quotas().byte_quotas_over(tx, &inode)?.is_empty(),
    );
    Ok(Ok(Granted { grant, stateid, writer, flags }))
}

/// Notes that a LAYOUTGET for writing has failed with `status`.
fn note_refused(state: &mut FileState, client: &Client, status: Status, now: Instant) {
    match status {
        Status::Delay => state.note_delayed(client.id, now),
        Status::BadLayout | Status::LayoutUnavailable if client.fallback() == Fallback::LeavesPage => {
            state.raise_doubt(client.id, now)
        }
        _ => {}
    }
}

impl Compound<'_> {
    fn layout(
        &self,
        Granted { grant, writer, flags, .. }: Granted,
        io_mode: IoMode,
        mirrors_max: u32,
    ) -> Layout {
        let mirror = |(&Route { handle, node, address }, efficiency)| {
            FlexMirror(List(vec![FlexDataServer {
                device: device_id(node, address, self.call.connection.local().ip()),
                efficiency,
                stateid: StateId::ANONYMOUS,
                handles: List(vec![Opaque(DataHandle { writer, ..handle }.sign(self.server.io.key()))]),
                user: if io_mode == IoMode::Read { READER_UID } else { WRITER_UID }.to_owned(),
                group: GID.to_owned(),
            }]))
        };
        let count = if io_mode == IoMode::Read { mirrors_max.min(grant.routes().len() as u32) } else { 1 };
        let mirrors = grant.routes().iter().zip((1..=count).rev()).map(mirror).collect();
        let content = flex_body(&FlexLayout { stripe_unit: 0, mirrors, flags, stats_interval_seconds: 0 });
        let range = grant.first().handle.range();
        Layout { offset: range.start, length: range.end - range.start, io_mode, content }
    }

    /// Always the segment that holds the offset, whatever the lengths asked for: Linux asks for a page,
    /// or with OPEN for everything, and reads only the first segment of a reply.
    pub async fn layout_get(&mut self, arguments: LayoutGetArgs) -> Result<LayoutGetOk, Status> {
        /// More than a reply with one mirror ever takes.
        const REPLY_BYTES: u32 = 224;
        let LayoutGetArgs { io_mode, offset, length, length_min, .. } = arguments;
        let (resolved, client, stateid) =
            (self.resolved()?, self.client()?, self.resolve(arguments.stateid)?);
        check_type(arguments.layout_type)?;
        let peer = Some(self.call.connection.peer().ip());
        let access = match io_mode {
            IoMode::Read => Access::Read { client: peer },
            IoMode::ReadWrite => {
                Access::Write { as_root: self.caller(resolved.writable()?).is_root(), client: peer }
            }
            IoMode::Any => return Err(Status::BadIoMode),
        };
        if length == 0 || length < length_min || overflows(offset, length) || overflows(offset, length_min) {
            return Err(Status::Inval);
        }
        if arguments.reply_bytes_max < REPLY_BYTES {
            return Err(Status::TooSmall);
        }
        let handle = self.exports.handle(resolved);
        let granting = Granting {
            client,
            file: resolved.file,
            handle: &handle,
            writes: access.writes(),
            user: self.uid(),
            call: self.slot()?.call_id(),
        };
        if granting.writes && self.peek_state(resolved.file).has_doubts() {
            // A try that has to wait is rolled back, and the doubt must not end during that wait.
            Box::pin(
                self.server
                    .fs
                    .change_states([resolved.file], |state, now| state.note_writing(client.id, now)),
            )
            .await?;
        }
        let asked = Asked { offset, access, is_speculative: offset == 0 && length == LENGTH_ALL };
        let (mut room, mut has_asked) = (Room::Enough, false);
        let granted = loop {
            let granted =
                self.run(|tx| grant_layout(tx, &granting, stateid, asked, &mut room)).await.flatten();
            let is_worth_asking =
                room == Room::Unknown && matches!(granted, Err(Status::BadLayout)) && !has_asked;
            if !is_worth_asking || Box::pin(self.server.io.refresh(resolved.file)).await.is_err() {
                break granted;
            }
            has_asked = true;
        };
        if let Err(status) = granted
            && granting.writes
        {
            Box::pin(
                self.server
                    .fs
                    .change_states([resolved.file], |state, now| note_refused(state, client, status, now)),
            )
            .await?;
        }
        let granted = granted?;
        // Returning on close rides along with CLOSE. Otherwise Linux would keep layouts without limit.
        Ok(LayoutGetOk {
            return_on_close: true,
            stateid: self.adopt(granted.stateid),
            layouts: List(vec![self.layout(granted, io_mode, arguments.reply_bytes_max / REPLY_BYTES)]),
        })
    }

    pub async fn get_device_info(&mut self, arguments: GetDeviceInfoArgs) -> Result<GetDeviceInfoOk, Status> {
        check_type(arguments.layout_type)?;
        let (node, reached) = (node_of(arguments.device), self.call.connection.local().ip());
        let addresses = self.server.fs.cluster().view().next_addresses(node, reached);
        let (_, addresses) = addresses
            .filter(|&(address, _)| device_id(node, address, reached) == arguments.device)
            .ok_or(Status::NoEnt)?;
        let version = FlexDeviceVersion {
            version: 3,
            minor_version: 0,
            read_bytes_max: IO_BYTES_MAX,
            write_bytes_max: IO_BYTES_MAX,
            tightly_coupled: false,
        };
        let address = flex_body(&FlexDevice {
            addresses: addresses.into_iter().map(Into::into).collect(),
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
        let (file, client, stateid) =
            (self.resolved()?.file, self.client()?.clone(), self.resolve(arguments.stateid)?);
        check_type(arguments.update.layout_type)?;
        let before = self
            .run(|tx| {
                let size = tx.inode(file)?.file().map_err(|_| Status::WrongType)?.size;
                match arguments.reclaim {
                    true => tx.state().check_claim(&client, true)?,
                    // Linux takes this status calmly, and nothing is lost: the data servers know it all.
                    false => tx
                        .file_state(file)?
                        .check_layout_stateid(&client, stateid)
                        .map_err(|_| Status::BadLayout)?,
                }
                Ok(size)
            })
            .await?;
        // If a data server is away, the GETATTR that follows fails; the fsync need not wait for that.
        if self.server.io.refresh(file).await.is_ok() {
            self.refreshed = Some(file);
        }
        let after = self.run(|tx| Ok(tx.inode(file)?.size())).await?;
        Ok(LayoutCommitOk { new_size: (after != before).then_some(after) })
    }

    /// Takes a client's reports of what data servers did to its calls. `ends_writes` if it returns a write layout for that.
    async fn investigate(&self, reports: &[LayoutErrorArgs], ends_writes: bool) -> Result<(), Status> {
        let (client, file) = (self.client()?, self.held_file()?);
        let (fs, errors) = (&self.server.fs, || reports.iter().flat_map(|report| report.errors.iter()));
        for node in
            errors().filter(|error| error.status == Status::NxIo as u32).map(|error| node_of(error.device))
        {
            if fs.cluster().view().is_steady(node) {
                client.note_unreachable(node, fs.db().now());
            }
        }
        if errors().any(|error| ends_writes || error.opcode != Opcode::Read as u32) {
            fs.change_states([file], |state, now| state.note_interrupted(client.id, now)).await?;
        }
        for LayoutErrorArgs { offset, length, errors, .. } in reports.iter().take(ERRORS_INVESTIGATED_MAX) {
            debug!(client = %self.call.connection.peer(), inode = file.0, offset, ?errors, "a data server failed a client");
            // A fence at work is no fault.
            if errors.iter().any(|error| error.status != Status::Stale as u32) {
                self.server.metrics.layout_errors.inc();
                Box::pin(self.server.io.investigate(file, *offset, *length)).await;
            }
        }
        Ok(())
    }

    pub async fn layout_return(&mut self, arguments: LayoutReturnArgs) -> Result<LayoutReturnOk, Status> {
        let client = self.client()?;
        check_type(arguments.layout_type)?;
        let LayoutReturn::File { offset, length, stateid, body } = arguments.what else {
            for file in client.files() {
                self.change_state(file, |state, now| state.return_layout_of(client, arguments.io_mode, now))
                    .await?;
            }
            return Ok(LayoutReturnOk(None));
        };
        let (file, stateid) = (self.held_file()?, self.resolve(stateid)?);
        if length == 0 || overflows(offset, length) {
            return Err(Status::Inval);
        }
        if let Ok(FlexReturn { errors }) = FlexReturn::from_bytes(body)
            && !errors.is_empty()
        {
            Box::pin(self.investigate(&errors, arguments.io_mode != IoMode::Read)).await?;
        }
        // After a restart a client only has errors to report (RFC 9737).
        if arguments.reclaim || stateid == StateId::ANONYMOUS {
            return if self.server.fs.state().grace().lasts() {
                Ok(LayoutReturnOk(None))
            } else {
                Err(Status::NoGrace)
            };
        }
        let whole = offset == 0 && length == LENGTH_ALL;
        self.server.activity.before_layout_return(client.id, self.call.connection.peer().ip(), file);
        let give_back = self.run(|tx| {
            let now = tx.now();
            let state = tx.file_state_mut(file)?;
            let had_writer = state.has_write_layout();
            let rest = state.return_layout(client, stateid, arguments.io_mode, whole, now)?;
            // The layout of a file whose inode is damaged can be returned too.
            let mut sighting = Sighting::of(tx, file, client.id).ok();
            // That a writer has left is noted only at the commit.
            if let Some(sighting) = sighting.as_mut().filter(|it| had_writer && it.inode.is_unsealed()) {
                sighting.is_current = false;
            }
            Ok((rest, sighting))
        });
        let (rest, sighting) = give_back.await?;
        self.sighting = sighting;
        Ok(LayoutReturnOk(rest.map(|stateid| self.adopt(stateid))))
    }

    fn check_layout_held(&self, stateid: StateId) -> Result<(), Status> {
        self.peek_state(self.resolved()?.file).check_layout_stateid(self.client()?, self.resolve(stateid)?)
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
