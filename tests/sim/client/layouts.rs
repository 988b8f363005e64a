//! Getting layouts, keeping them, and giving them back after an error or a recall.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fanfs_mds::harness::{Request, committing_layout, getting_layout, returning_layout};
use fanfs_xdr::nfs3::Procedure;
use fanfs_xdr::nfs4::*;
use fanfs_xdr::{List, Opaque, Xdr};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{File, Machine, Route};

/// Linux asks for the page at hand, except with an OPEN.
const ASKED_BYTES: u64 = 4096;
const CONFLICT_PAUSE: Duration = Duration::from_millis(100);
const DRAIN_PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Validity {
    Held,
    Returning,
    /// The metadata server no longer knows the layout.
    Forgotten,
}

pub struct Segment {
    pub range: Range<u64>,
    io_mode: IoMode,
    /// The mirrors, best first.
    pub mirrors: Vec<(DeviceId, Opaque<64>)>,
    validity: Mutex<Validity>,
    in_flight: Mutex<CancellationToken>,
}

impl Segment {
    pub fn is_valid(&self) -> bool {
        *self.validity.lock() == Validity::Held
    }

    pub fn is_forgotten(&self) -> bool {
        *self.validity.lock() == Validity::Forgotten
    }

    /// A token that ends a call that begins now, if the layout is recalled or fails meanwhile.
    pub fn cancellation(&self) -> CancellationToken {
        self.in_flight.lock().clone()
    }
}

#[derive(Default)]
pub struct Layouts {
    stateid: Option<StateId>,
    segments: Vec<Arc<Segment>>,
    /// What is to be returned, once nothing uses those in `draining`.
    returning: Option<IoMode>,
    draining: Vec<Weak<Segment>>,
    errors: Vec<(u64, DeviceError)>,
    wants_commit: bool,
}

impl Layouts {
    /// Forgets the layouts. Calls in flight go on.
    pub fn forget(&mut self) {
        for segment in std::mem::take(self).segments {
            *segment.validity.lock() = Validity::Forgotten;
        }
    }

    fn mark_for_return(&mut self, io_mode: IoMode) {
        let io_mode =
            if self.returning.is_none_or(|earlier| earlier == io_mode) { io_mode } else { IoMode::Any };
        self.returning = Some(io_mode);
        for segment in self.segments.extract_if(.., |it| io_mode == IoMode::Any || it.io_mode == io_mode) {
            *segment.validity.lock() = Validity::Returning;
            std::mem::take(&mut *segment.in_flight.lock()).cancel();
            self.draining.push(Arc::downgrade(&segment));
        }
    }

    /// Answers a recall as Linux's `pnfs_check_callback_stateid` does. A layout that is still on its way is not known
    /// here.
    pub fn recall(&mut self, stateid: StateId, has_referring_calls: bool) -> Status {
        match self.stateid {
            None => Status::NoMatchingLayout,
            Some(held) if held.other != stateid.other => Status::BadStateId,
            Some(held) if stateid.seqid > held.seqid + 1 && !has_referring_calls => Status::Delay,
            Some(_) => {
                self.stateid = Some(stateid);
                self.mark_for_return(IoMode::Any);
                Status::Ok
            }
        }
    }

    fn install(&mut self, LayoutGetOk { stateid, layouts, .. }: LayoutGetOk) {
        match self.stateid {
            Some(held) if held.other != stateid.other => self.forget(),
            // A recall has overtaken it.
            Some(held) if held.seqid > stateid.seqid => return,
            _ => {}
        }
        self.stateid = Some(stateid);
        let Layout { offset, length, io_mode, content } = layouts[0].clone();
        let FlexLayout { mirrors, flags, .. } = FlexLayout::from_bytes(content.body).unwrap();
        self.wants_commit |= io_mode == IoMode::ReadWrite && !flags.contains(FlexFlags::NO_LAYOUTCOMMIT);
        let mirrors = mirrors.0.into_iter();
        let mirrors: Vec<_> =
            mirrors.map(|FlexMirror(it)| (it[0].device, Opaque(it[0].handles[0].0.clone()))).collect();
        assert!(mirrors.len() == 1 || io_mode == IoMode::Read);
        let (range, validity) = (offset..offset + length, Validity::Held.into());
        self.segments.push(Arc::new(Segment {
            range,
            io_mode,
            mirrors,
            validity,
            in_flight: Mutex::default(),
        }));
        if let Some(io_mode) = self.returning {
            self.mark_for_return(io_mode);
        }
    }

    fn request_to_return(&self, stateid: StateId, io_mode: IoMode) -> LayoutReturnArgs {
        let report = |(offset, error): &(u64, DeviceError)| LayoutErrorArgs {
            offset: *offset,
            length: 1,
            stateid,
            errors: List(vec![error.clone()]),
        };
        let body = FlexReturn { errors: self.errors.iter().map(report).collect() }.to_bytes();
        let what = LayoutReturn::File { offset: 0, length: LENGTH_ALL, stateid, body };
        LayoutReturnArgs { what, io_mode, ..returning_layout(stateid) }
    }
}

impl Machine {
    pub(super) async fn device(self: &Arc<Self>, device: DeviceId) -> Option<SocketAddr> {
        if let Some(&known) = self.devices.lock().get(&device) {
            return Some(known);
        }
        let (layout_type, notifications) = (LayoutType::FLEX_FILES, NOTIFY_DEVICE_CHANGE_AND_DELETE);
        let question =
            || Request::of(GetDeviceInfoArgs { device, layout_type, reply_bytes_max: 4096, notifications });
        let body = Machine::call(self, question).await.take::<GetDeviceInfoArgs>().ok()?.address.body;
        let address = FlexDevice::from_bytes(body).unwrap().addresses[0].to_socket_address().unwrap();
        self.devices.lock().insert(device, address);
        Some(address)
    }
}

impl File {
    /// The layout of the segment that holds `offset`, or `None` if the metadata server is to carry the data.
    pub(super) async fn segment(&self, offset: u64, writes: bool) -> Result<Option<Arc<Segment>>, Status> {
        self.segment_asked_for(offset, ASKED_BYTES, writes).await
    }

    pub(super) async fn segment_asked_for(
        &self,
        offset: u64,
        length: u64,
        writes: bool,
    ) -> Result<Option<Arc<Segment>>, Status> {
        if self.machine.route != Route::Layouts {
            return Ok(None);
        }
        let io_mode = if writes { IoMode::ReadWrite } else { IoMode::Read };
        let suits = |it: &&Arc<Segment>| {
            it.range.contains(&offset) && [io_mode, IoMode::ReadWrite].contains(&it.io_mode)
        };
        let held = || self.layouts.lock().segments.iter().find(suits).cloned();
        let mut pause = super::session::Backoff::default();
        loop {
            if let Some(held) = held() {
                return Ok(Some(held));
            }
            Box::pin(self.return_marked()).await;
            let turn = self.negotiating.lock().await;
            if held().is_some() || self.layouts.lock().returning.is_some() {
                continue;
            }
            let asking = |open| LayoutGetArgs {
                length,
                ..getting_layout(self.layouts.lock().stateid.unwrap_or(open), io_mode, offset)
            };
            match Box::pin(self.call_once(asking)).await {
                Ok(granted) => self.layouts.lock().install(granted),
                Err(Status::BadLayout) => return Ok(None),
                Err(Status::BadStateId) if self.layouts.lock().stateid.is_some() => {
                    self.layouts.lock().forget()
                }
                Err(status @ (Status::RecallConflict | Status::Delay)) => {
                    drop(turn);
                    if status == Status::Delay { pause.wait().await } else { sleep(CONFLICT_PAUSE).await }
                }
                Err(status) => return Err(status),
            }
        }
    }

    /// Notes that a data server has failed a call. That is reported while the caller goes on, and again with the
    /// return.
    pub(super) fn note_failure(&self, segment: &Segment, procedure: Procedure, status: u32) {
        let opcode = match procedure {
            Procedure::Write => Opcode::Write,
            Procedure::Commit => Opcode::Commit,
            Procedure::Read | Procedure::Null => Opcode::Read,
        };
        if segment.is_valid() {
            let layouts = &mut *self.layouts.lock();
            let error = DeviceError { device: segment.mirrors[0].0, status, opcode: opcode as u32 };
            layouts.errors.push((segment.range.start, error.clone()));
            if let Some(stateid) = layouts.stateid {
                let report = LayoutErrorArgs {
                    offset: segment.range.start,
                    length: 1,
                    stateid,
                    errors: List(vec![error]),
                };
                let (machine, request) = (self.machine.clone(), Request::at(&self.handle).then(report));
                fanfs_rt::task::spawn(async move { machine.call_once(|| request.clone()).await });
            }
            layouts.mark_for_return(segment.io_mode);
            self.return_in_background();
        }
    }

    pub(super) fn return_in_background(&self) {
        let file = self.machine.open_files.lock().get(&self.handle).cloned();
        file.map(|file| fanfs_rt::task::spawn(async move { file.return_marked().await }));
    }

    /// Returns the layouts, as at the last close.
    pub(super) async fn return_layouts(&self) {
        self.layouts.lock().mark_for_return(IoMode::Any);
        self.return_marked().await;
    }

    async fn return_marked(&self) {
        let _turn = self.negotiating.lock().await;
        let mut is_seqid_old = false;
        while self.layouts.lock().returning.is_some() {
            if self.layouts.lock().draining.iter().any(|segment| segment.strong_count() > 0) {
                self.commit().await;
                sleep(DRAIN_PAUSE).await;
                continue;
            }
            let (Some(stateid), Some(io_mode)) =
                ({ self.layouts.lock().stateid }, { self.layouts.lock().returning })
            else {
                return self.layouts.lock().forget();
            };
            let stateid = StateId { seqid: if is_seqid_old { 0 } else { stateid.seqid }, ..stateid };
            let request = self.layouts.lock().request_to_return(stateid, io_mode);
            let returned = self.call(|_| request.clone()).await;
            let layouts = &mut *self.layouts.lock();
            match returned {
                Err(Status::OldStateId) => is_seqid_old = true,
                Ok(LayoutReturnOk(Some(rest))) if layouts.stateid.is_some() => {
                    layouts.stateid = layouts.stateid.filter(|held| held.seqid > rest.seqid).or(Some(rest));
                    layouts.returning = layouts.returning.filter(|&wanted| wanted != io_mode);
                    layouts.errors.clear();
                }
                Ok(_) | Err(_) => layouts.forget(),
            }
        }
    }

    /// Sends LAYOUTCOMMIT, if a layout asks for it. The server may refuse, and Linux does not mind.
    pub(super) async fn commit_layouts(&self) {
        let Some(stateid) = Some(self.layouts.lock()).filter(|it| it.wants_commit).and_then(|it| it.stateid)
        else {
            return;
        };
        _ = self.call(|_| committing_layout(stateid, 1)).await;
    }
}
