//! The layout of one open file: its segments, and I/O on them.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use fanfs_rpc::Credential;
use fanfs_xdr::nfs4::*;
use fanfs_xdr::{Encoder, Opaque, Xdr, nfs3};
use parking_lot::Mutex;

use super::device::Device;
use super::session::credential;
use super::{Client, Error};

/// The size of a page. Linux asks for a page of the file and has a page for the reply.
pub const PAGE_BYTES: u64 = 4096;

pub fn get_arguments(io_mode: IoMode, offset: u64, length: u64, stateid: StateId) -> LayoutGetArgs {
    LayoutGetArgs {
        signal_available: false,
        layout_type: LayoutType::FLEX_FILES,
        io_mode,
        offset,
        length,
        length_min: PAGE_BYTES,
        stateid,
        reply_bytes_max: PAGE_BYTES as u32,
    }
}

pub fn return_arguments(what: LayoutReturn) -> LayoutReturnArgs {
    LayoutReturnArgs { reclaim: false, layout_type: LayoutType::FLEX_FILES, io_mode: IoMode::Any, what }
}

/// The verifier of the writes that await a COMMIT. If it changes, the server has lost them.
#[derive(Default)]
pub struct Unstable(Mutex<Option<Verifier>>);

impl Unstable {
    const LOST: Error =
        Error::Protocol("the write verifier changed: a server restarted and may have lost data");

    pub fn is_pending(&self) -> bool {
        self.0.lock().is_some()
    }

    pub fn written(&self, committed: Stability, verifier: Verifier) -> Result<(), Error> {
        if committed == Stability::Unstable && *self.0.lock().get_or_insert(verifier) != verifier {
            return Err(Self::LOST);
        }
        Ok(())
    }

    pub fn committed(&self, verifier: Verifier) -> Result<(), Error> {
        if self.0.lock().take().is_some_and(|written| written != verifier) {
            return Err(Self::LOST);
        }
        Ok(())
    }
}

/// A range of the file on one data server.
pub struct Segment {
    range: Range<u64>,
    device: Arc<Device>,
    handle: Opaque<64>,
    credential: Credential,
    unstable: Unstable,
    pub wants_layout_commit: bool,
}

impl Segment {
    /// The segment that a reply grants. Like Linux, this takes only the first, and reads from the best mirror.
    pub async fn granted(client: &Client, io_mode: IoMode, reply: &LayoutGetOk) -> Result<Self, Error> {
        let layout = reply.layouts.first().ok_or(Error::Protocol("LAYOUTGET succeeded without a layout"))?;
        let FlexLayout { mirrors, flags, .. } = FlexLayout::from_bytes(layout.content.body.clone())?;
        if mirrors.iter().any(|mirror| mirror.0.len() != 1) || (io_mode != IoMode::Read && mirrors.len() != 1)
        {
            return Err(Error::Protocol("a layout asks the client to stripe or mirror; try --no-layouts"));
        }
        let best = mirrors.iter().rev().map(|mirror| &mirror.0[0]).max_by_key(|server| server.efficiency);
        let parts = best.and_then(|server| {
            let owner = credential(server.user.parse().ok()?, server.group.parse().ok()?);
            Some((server.device, server.handles.first()?, owner))
        });
        let (device, handle, credential) =
            parts.ok_or(Error::Protocol("a layout lacks a file handle or a numeric owner"))?;
        Ok(Self {
            range: layout.offset..layout.offset.saturating_add(layout.length),
            device: client.devices.get(&client.session, device).await?,
            handle: Opaque(handle.0.clone()),
            credential,
            unstable: Unstable::default(),
            wants_layout_commit: !flags.contains(FlexFlags::NO_LAYOUTCOMMIT),
        })
    }

    pub fn contains(&self, offset: u64) -> bool {
        self.range.contains(&offset)
    }

    fn clip(&self, offset: u64, count: u32) -> u32 {
        (self.range.end - offset).min(count.into()) as u32
    }

    pub async fn read(&self, offset: u64, count: u32) -> Result<Bytes, Error> {
        let count = self.clip(offset, count.min(self.device.read_bytes_max));
        let arguments = nfs3::ReadArgs { handle: self.handle.clone(), offset, count };
        let reply: nfs3::ReadOk =
            self.device.call(nfs3::Procedure::Read, &self.credential, &arguments).await?;
        Ok(reply.data)
    }

    pub async fn write(&self, offset: u64, data: &Bytes, stable: Stability) -> Result<WriteOk, Error> {
        let count = self.clip(offset, data.len().min(self.device.write_bytes_max as usize) as u32);
        let data = data.slice(..count as usize);
        let arguments = nfs3::WriteArgs { handle: self.handle.clone(), offset, count, stable, data };
        let reply: nfs3::WriteOk =
            self.device.call(nfs3::Procedure::Write, &self.credential, &arguments).await?;
        let verifier = Verifier(reply.verifier);
        self.unstable.written(reply.committed, verifier)?;
        Ok(WriteOk { count: reply.count, committed: reply.committed, verifier })
    }

    pub async fn commit(&self) -> Result<(), Error> {
        if !self.unstable.is_pending() {
            return Ok(());
        }
        let arguments = nfs3::CommitArgs { handle: self.handle.clone(), offset: 0, count: 0 };
        let reply: nfs3::CommitOk =
            self.device.call(nfs3::Procedure::Commit, &self.credential, &arguments).await?;
        self.unstable.committed(Verifier(reply.verifier))
    }
}

/// The layout that the server has granted for a file. The default is no layout.
#[derive(Default)]
pub struct Held {
    pub stateid: Option<StateId>,
    pub segments: Vec<Arc<Segment>>,
    pub return_on_close: bool,
    /// Whether the layout is recalled or fenced. It then starts no more I/O, and must be returned.
    pub withdrawn: bool,
    /// Whether the server gives no layout for this file.
    pub unavailable: bool,
    /// The last byte written since the last LAYOUTCOMMIT.
    pub last_written: Option<u64>,
}

impl Held {
    pub fn find(&self, offset: u64) -> Option<Arc<Segment>> {
        self.segments.iter().rev().find(|segment| segment.contains(offset)).cloned()
    }

    /// Takes a newer stateid. A recall and a reply can cross, so the higher seqid wins.
    pub fn advance(&mut self, stateid: StateId) {
        if !self.stateid.is_some_and(|held| held.other == stateid.other && held.seqid > stateid.seqid) {
            self.stateid = Some(stateid);
        }
    }

    /// Notes a recall, and returns whether there is anything to return.
    pub fn recall(&mut self, stateid: Option<StateId>) -> bool {
        let Some(held) = self.stateid else { return false };
        self.advance(stateid.unwrap_or(held));
        self.withdrawn = true;
        true
    }

    pub fn return_arguments(&self) -> Option<LayoutReturnArgs> {
        // `ff_layoutreturn4` with no errors and no statistics.
        let mut body = Encoder::of(&FlexReturn { errors: Default::default() });
        body.put(&0u32);
        let (stateid, body) = (self.stateid?, body.into_bytes());
        Some(return_arguments(LayoutReturn::File { offset: 0, length: LENGTH_ALL, stateid, body }))
    }
}
