//! Getting layouts, keeping them, and giving them back after an error or a recall.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::{File, Machine, Route};
use crate::mds::harness::{Request, committing_layout, getting_layout, returning_layout};
use crate::rpc::{Call, Rejection, Service};
use crate::xdr::nfs4::*;
use crate::xdr::{Encoder, List, Opaque, Xdr};

const CONFLICT_PAUSE: Duration = Duration::from_millis(100);

pub struct Segment {
    pub range: Range<u64>,
    writes: bool,
    /// Best first.
    pub mirrors: Vec<(SocketAddr, Opaque<64>)>,
    /// Ends the calls in flight.
    pub recalled: CancellationToken,
}

#[derive(Default)]
pub struct Layouts {
    stateid: Option<StateId>,
    segments: Vec<Arc<Segment>>,
    is_recalled: bool,
    is_being_fetched: bool,
}

impl Layouts {
    /// Calls in flight go on.
    pub fn forget(&mut self) {
        *self = Self { is_being_fetched: self.is_being_fetched, ..Self::default() };
    }

    pub fn holds(&self, segment: &Arc<Segment>) -> bool {
        self.segments.iter().any(|held| Arc::ptr_eq(held, segment))
    }

    fn recall(&mut self, stateid: StateId) -> Status {
        match self.stateid {
            // The recall may have overtaken the grant.
            _ if self.is_being_fetched => Status::Delay,
            Some(held) if held.other == stateid.other => {
                (self.stateid, self.is_recalled) = (Some(stateid), true);
                self.segments.drain(..).for_each(|segment| segment.recalled.cancel());
                Status::Ok
            }
            _ => Status::NoMatchingLayout,
        }
    }
}

impl Machine {
    async fn device(self: &Arc<Self>, device: DeviceId) -> Option<SocketAddr> {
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
        if self.machine.route != Route::Layouts {
            return Ok(None);
        }
        loop {
            let suits = |held: &&Arc<Segment>| held.range.contains(&offset) && (held.writes || !writes);
            if let Some(held) = self.layouts.lock().segments.iter().find(suits) {
                return Ok(Some(held.clone()));
            }
            match Box::pin(self.fetch(offset, writes)).await {
                Ok(()) => {}
                Err(Status::BadLayout) => break,
                Err(Status::BadStateId) if self.layouts.lock().stateid.is_some() => {
                    self.layouts.lock().forget()
                }
                Err(Status::RecallConflict | Status::NoEnt) => sleep(CONFLICT_PAUSE).await,
                Err(status) => return Err(status),
            }
        }
        Ok(None)
    }

    async fn fetch(&self, offset: u64, writes: bool) -> Result<(), Status> {
        if self.layouts.lock().is_recalled {
            self.return_layouts(None).await;
        }
        let _turn = self.negotiating.lock().await;
        if self.layouts.lock().is_recalled {
            return Ok(());
        }
        let io_mode = if writes { IoMode::ReadWrite } else { IoMode::Read };
        let got = self.call(|open| {
            let layouts = &mut *self.layouts.lock();
            layouts.is_being_fetched = layouts.stateid.is_none();
            getting_layout(layouts.stateid.unwrap_or(open), io_mode, offset)
        });
        let got = got.await;
        self.layouts.lock().is_being_fetched = false;
        let LayoutGetOk { stateid, layouts, .. } = got?;
        if self.layouts.lock().is_recalled {
            return Ok(());
        }
        self.layouts.lock().stateid = Some(stateid);
        let Layout { offset: start, length, content, .. } = layouts[0].clone();
        let mut mirrors = Vec::new();
        for FlexMirror(servers) in FlexLayout::from_bytes(content.body).unwrap().mirrors.0 {
            let address = self.machine.device(servers[0].device).await.ok_or(Status::NoEnt)?;
            mirrors.push((address, Opaque(servers[0].handles[0].0.clone())));
        }
        let range = start..start + length;
        assert!(range.contains(&offset) && (mirrors.len() == 1 || !writes));
        let layouts = &mut *self.layouts.lock();
        if layouts.stateid == Some(stateid) {
            layouts.segments.push(Arc::new(Segment { range, writes, mirrors, recalled: Default::default() }));
        }
        Ok(())
    }

    /// All of them, with the report of a data server's error at some offset if there was one.
    pub(super) async fn return_layouts(&self, error: Option<(u64, u32)>) {
        let _turn = self.negotiating.lock().await;
        self.layouts.lock().segments.clear();
        let report = |stateid, (offset, status)| {
            let errors = List(vec![DeviceError { device: DeviceId([0; 16]), status, opcode: 0 }]);
            LayoutErrorArgs { offset, length: 1, stateid, errors }
        };
        loop {
            let Some(stateid) = self.layouts.lock().stateid else { return };
            let body = FlexReturn { errors: error.map(|error| report(stateid, error)).into_iter().collect() };
            let what = LayoutReturn::File { offset: 0, length: LENGTH_ALL, stateid, body: body.to_bytes() };
            let returned =
                self.call(|_| LayoutReturnArgs { what: what.clone(), ..returning_layout(stateid) }).await;
            if returned != Err(Status::OldStateId) {
                return self.layouts.lock().forget();
            }
            self.layouts.lock().stateid.iter_mut().for_each(|stateid| stateid.seqid = 0);
        }
    }

    /// The server may refuse, and Linux does not mind.
    pub(super) async fn commit_layouts(&self) {
        let Some(stateid) = self.layouts.lock().stateid else { return };
        _ = self.call(|_| committing_layout(stateid, 1)).await;
    }
}

/// The back channel. Delegations are declined and locks are polled for, so only recalls of layouts matter.
impl Service for Machine {
    async fn call(self: Arc<Self>, call: Call) -> Result<Encoder, Rejection> {
        let mut input = call.arguments;
        let CbCompoundArgs { tag, count, .. } = input.get()?;
        assert_eq!(input.get::<CbOpcode>()?, CbOpcode::Sequence);
        let CbSequenceArgs { session, sequence, slot, highest_slot, .. } = input.get()?;
        let (opcode, mut status) = ((count > 1).then(|| input.get::<CbOpcode>()).transpose()?, Status::Ok);
        if opcode == Some(CbOpcode::LayoutRecall) {
            let LayoutRecall::File { handle, stateid, .. } = input.get::<CbLayoutRecallArgs>()?.what else {
                panic!("a recall names no file")
            };
            let file = self.open_files.lock().get(&handle).cloned();
            status =
                file.as_ref().map_or(Status::NoMatchingLayout, |file| file.layouts.lock().recall(stateid));
            debug!("{:?} answers a recall with {status:?}", self.host);
            if let Some(file) = file.filter(|_| status == Status::Ok) {
                crate::task::spawn(async move { file.return_layouts(None).await });
            }
        }
        let mut reply = Encoder::of(&CompoundReply { status, tag, count });
        let sequenced = CbSequenceOk { session, sequence, slot, highest_slot, target_highest_slot: 0 };
        reply.put(&CbOpcode::Sequence).put(&Status::Ok).put(&sequenced);
        opcode.inspect(|opcode| _ = reply.put(opcode).put(&status));
        Ok(reply)
    }
}
