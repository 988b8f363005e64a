//! NFSv3 for clients: checks the lease and the handle, and decides where a READ ends.
//!
//! The Linux client answers most errors by fetching a new layout, which is what they are chosen for. It
//! retries NFS3ERR_PERM at the same server for ever and NFS3ERR_JUKEBOX after 5 s, so a request that cannot
//! be served yet is held. Only one that has waited long for a remote copy gets JUKEBOX, to free its slot.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::chain::{Hops, RangeLocks, combined};
use super::disk::{Disk, Payload};
use super::drive::{Drive, DriveError, Found, Persistence, Ticket};
use super::metrics::{Calls, Metrics};
use super::remote::{Miss, Reading};
use super::session::{LeaseKeeper, Session};
use crate::control::usage::Tab;
use crate::control::{FileEnd, FindEnd};
use crate::layout::{DataHandle, Rights};
use crate::rpc::{Call, LogLimit, Piped, Rejection, Service};
use crate::xdr::Encoder;
use crate::xdr::nfs3::{
    self, Attributes, CommitArgs, CommitOk, Procedure, ReadArgs, ReadOk, Reply, Results, Stability, Status,
    Time, Wcc, WriteArgs, WriteOk,
};

pub const TRANSFER_BYTES_MAX: usize = 1 << 20;
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(200);
const REGULAR_FILE: u32 = 1;

pub struct Nfs3Service<D: Disk> {
    lease: Arc<LeaseKeeper<D>>,
    /// Unstable bytes are lost only with the process, or with a drive that then serves nothing until the
    /// next start. So one verifier for each start is an honest one.
    verifier: [u8; 8],
    pub hops: Arc<Hops>,
    writing: RangeLocks,
    metrics: Metrics,
    complaints: LogLimit,
}

/// A handle that is good under the present lease.
pub struct Access<D: Disk> {
    pub session: Arc<Session<D>>,
    pub handle: DataHandle,
}

impl<D: Disk> Access<D> {
    /// `None` for a hole.
    fn object(&self) -> Result<Option<(&Drive<D>, Ticket)>, Status> {
        let DataHandle { object: Some(object), drive, epoch, stored_length, .. } = self.handle else {
            return Ok(None);
        };
        let drive = self.session.drives.get(&drive).ok_or(Status::Stale)?;
        let is_reserved = self.handle.rights.contains(Rights::RESERVED);
        Ok(Some((drive, Ticket { object, epoch, stored_length, is_reserved })))
    }

    /// The handle's ticket, unless its drive refuses that.
    fn readable(&self) -> Result<Ticket, Status> {
        let (drive, ticket) = self.object()?.ok_or(Status::Access)?;
        match drive.check_readable(ticket) {
            Ok(()) => Ok(ticket),
            Err(DriveError::Fenced) => Err(Status::Stale),
            Err(_) => Err(Status::Io),
        }
    }

    fn is_direct(&self) -> bool {
        !self.handle.rights.intersects(Rights::PROXY | Rights::FORWARDED)
    }

    /// Only a client's own calls are charged to it.
    fn tab(&self, call: &Call) -> Tab {
        match self.is_direct() {
            true => self.session.recorder.open(call.connection.peer(), Some(self.handle.file)),
            false => Tab::default(),
        }
    }

    /// Whether the handle can no longer write here.
    pub fn is_fenced(&self) -> bool {
        let is_refused = |(drive, ticket): (&Drive<D>, Ticket)| drive.refuses_writes(ticket);
        self.session.floor.refuses(self.handle.epoch) || self.object().ok().flatten().is_none_or(is_refused)
    }
}

/// The file offsets that a READ covers.
///
/// An O_DIRECT read ends where a reply says that the file does, even in the middle of it, and is not
/// clamped to the size that the client knows. So a hole must be padded, and the true end must not be.
struct Span {
    segment: Range<u64>,
    offset: u64,
    /// As far as one reply can go.
    end: u64,
    asked_end: u64,
}

impl Span {
    fn new(handle: &DataHandle, offset: u64, count: u32) -> Option<Self> {
        let segment = Some(handle.range()).filter(|segment| segment.contains(&offset))?;
        let asked_end = offset.saturating_add(count.into());
        let end = asked_end.min(offset + TRANSFER_BYTES_MAX as u64).min(segment.end);
        Some(Self { segment, offset, end, asked_end })
    }

    /// The file's size, from what the metadata server has answered.
    fn size(&self, answer: u64, object_end: u64) -> u64 {
        if object_end > self.segment.start { answer.max(object_end) } else { answer }
    }

    fn length(&self, size: Option<u64>) -> usize {
        self.end.min(size.unwrap_or(u64::MAX)).saturating_sub(self.offset) as usize
    }

    fn ends_file(&self, size: Option<u64>) -> bool {
        let reply_end = self.offset + self.length(size) as u64;
        // Beyond the segment, the next one's handle has the say.
        let leaves_segment = reply_end == self.segment.end && self.asked_end > self.segment.end;
        size.is_some_and(|size| size <= reply_end) && !leaves_segment
    }
}

impl From<Miss> for Status {
    fn from(miss: Miss) -> Self {
        match miss {
            Miss::Stale => Self::Stale,
            Miss::Bad => Self::Io,
            Miss::Later => Self::Jukebox,
        }
    }
}

impl<D: Disk> Service for Nfs3Service<D> {
    async fn call(self: Arc<Self>, mut call: Call) -> Result<Encoder, Rejection> {
        if call.program != nfs3::PROGRAM {
            return Err(Rejection::ProgramUnavailable);
        }
        if call.version != nfs3::VERSION {
            return Err(Rejection::VersionMismatch { low: nfs3::VERSION, high: nfs3::VERSION });
        }
        Ok(match Procedure::from_number(call.procedure).ok_or(Rejection::ProcedureUnavailable)? {
            Procedure::Null => Encoder::new(),
            Procedure::Read => {
                let (arguments, _timer) = (call.arguments.get()?, self.metrics.reads.time());
                match self.read(&call, arguments).await {
                    Ok((read, Some(piped))) => {
                        let count = read.count;
                        let mut reply = reply(&self.metrics.reads, Ok(read));
                        reply.fill(reply.last_word(), count);
                        call.end_reply_with(piped);
                        self.metrics.piped_bytes.inc_by(count.into());
                        reply
                    }
                    read => reply(&self.metrics.reads, read.map(|(read, _)| read)),
                }
            }
            // Boxed, so that their state does not enlarge the future of every READ.
            Procedure::Write => {
                let (arguments, _timer) = (call.arguments.get()?, self.metrics.writes.time());
                reply(&self.metrics.writes, Box::pin(self.write(&call, arguments)).await)
            }
            Procedure::Commit => {
                let (arguments, _timer) = (call.arguments.get()?, self.metrics.commits.time());
                reply(&self.metrics.commits, Box::pin(self.commit(&call, arguments)).await)
            }
        })
    }
}

fn reply<T: Results>(calls: &Calls, results: Result<T, Status>) -> Encoder {
    calls.count(results.as_ref().err().copied());
    Encoder::of(&Reply(results))
}

/// Waits while the client's connection lives. After that nobody sees the error.
async fn hold<T>(call: &Call, until: impl Future<Output = T>) -> Result<T, Status> {
    tokio::select! {
        biased;
        () = call.connection.closed() => Err(Status::Io),
        outcome = until => Ok(outcome),
    }
}

impl<D: Disk> Nfs3Service<D> {
    pub fn new(lease: Arc<LeaseKeeper<D>>, hops: Arc<Hops>, metrics: Metrics) -> Self {
        Self {
            lease,
            verifier: rand::random(),
            hops,
            writing: RangeLocks::default(),
            metrics,
            complaints: LogLimit::default(),
        }
    }

    async fn authorise(&self, call: &Call, signed: &[u8]) -> Result<Access<D>, Status> {
        let session = match self.lease.current() {
            Some(session) => session,
            None => Box::pin(hold(call, self.lease.wait())).await?,
        };
        let handle = DataHandle::verify(signed, &session.key).ok_or(Status::BadHandle)?;
        if session.floor.refuses(handle.epoch) {
            return Err(Status::Stale);
        }
        Ok(Access { session, handle })
    }

    async fn status(&self, access: &Access<D>, ticket: Ticket, error: DriveError) -> Status {
        Box::pin(access.session.report(access.handle.drive, ticket.object, &error)).await;
        match error {
            DriveError::Fenced => Status::Stale,
            DriveError::Full => Status::NoSpc,
            DriveError::Failed => Status::Io,
            DriveError::Lost | DriveError::Damaged | DriveError::Io(_) => {
                if self.complaints.allows() {
                    tracing::error!("object {}: {error}", ticket.object);
                }
                Status::Io
            }
        }
    }

    async fn find(&self, access: &Access<D>) -> Result<Option<Found<D::File>>, Status> {
        let Some((drive, ticket)) = access.object()? else { return Ok(None) };
        match drive.find(ticket).await {
            Ok(found) => Ok(Some(found)),
            Err(error) => Err(self.status(access, ticket, error).await),
        }
    }

    async fn read(&self, call: &Call, arguments: ReadArgs) -> Result<(ReadOk, Option<Piped>), Status> {
        let ReadArgs { handle: signed, offset, count } = arguments;
        let mut access = self.authorise(call, &signed).await?;
        let mut tab = access.tab(call);
        let span = Span::new(&access.handle, offset, count).ok_or(Status::Access)?;
        if access.handle.rights.contains(Rights::REMOTE) {
            let read = Box::pin(self.read_remote(call, &signed, access, span)).await?;
            tab.read(read.count.into());
            return Ok((read, None));
        }
        let start = span.segment.start;
        let object_end =
            |found: &Option<Found<D::File>>| start + found.as_ref().map_or(0, |found| found.length);

        let mut found = self.find(&access).await?;
        let ends_file = access.handle.rights.contains(Rights::ENDS_FILE)
            && found.as_ref().is_some_and(|found| !found.is_outgrown());
        let mut size = ends_file.then(|| object_end(&found));
        if size.is_none() && (found.is_none() || span.end > object_end(&found)) {
            let answer = Box::pin(self.ask_for_end(call, &signed, span.end)).await?;
            // Only now: a write below the answer's size may have landed since the first look.
            access = self.authorise(call, &signed).await?;
            found = self.find(&access).await?;
            size = Some(span.size(answer, object_end(&found)));
        }

        let length = span.length(size);
        call.reserve_reply(length).await;
        let (data, piped) =
            match self.payload(call, &access, found.as_ref(), (offset - start, length)).await? {
                Payload::Copied(data) => (data.into(), None),
                Payload::Piped(piped) => (Bytes::new(), Some(piped)),
            };
        let attributes = attributes(&access.handle, size.unwrap_or(object_end(&found)), found.as_ref());
        tab.read(length as u64);
        Ok((self.answer(&access, &span, size, attributes, data), piped))
    }

    async fn read_remote(
        &self,
        call: &Call,
        signed: &[u8],
        access: Access<D>,
        span: Span,
    ) -> Result<ReadOk, Status> {
        let (Session { gateway, link, .. }, start) = (&*access.session, span.segment.start);
        let reading = Reading { gateway, link, caller: call.connection.peer(), ticket: access.readable()? };
        let object_end = start.saturating_add(hold(call, reading.object_length()).await??);
        let mut size = None;
        if span.end > object_end {
            size = Some(span.size(self.ask_for_end(call, signed, span.end).await?, object_end));
        }
        let (offset, length) = (span.offset - start, span.length(size));
        let piece = hold(call, reading.read(offset..offset + length as u64)).await?;
        if piece.is_ok() {
            call.reserve_reply(length).await;
        }
        // The object may have changed meanwhile, or have been free to because the lease ran out.
        self.authorise(call, signed).await?.readable()?;
        let mut data = Vec::from(piece?.data);
        data.resize(length, 0);
        let attributes = attributes::<D::File>(&access.handle, size.unwrap_or(object_end), None);
        Ok(self.answer(&access, &span, size, attributes, data.into()))
    }

    /// `size` is the file's, if that matters.
    fn answer(
        &self,
        access: &Access<D>,
        span: &Span,
        size: Option<u64>,
        attributes: Attributes,
        data: Bytes,
    ) -> ReadOk {
        let length = span.length(size);
        access.session.reads.note(&access.handle);
        if access.is_direct() {
            self.metrics.io_bytes.read.inc_by(length as u64);
        }
        ReadOk { attributes: Some(attributes), count: length as u32, eof: span.ends_file(size), data }
    }

    async fn payload(
        &self,
        call: &Call,
        access: &Access<D>,
        found: Option<&Found<D::File>>,
        (offset, length): (u64, usize),
    ) -> Result<Payload, Status> {
        let mut data = Vec::new();
        if let Some(((drive, ticket), found)) = access.object()?.zip(found) {
            if let Some(payload) =
                drive.trusted(ticket, found, offset..offset + length as u64, call.takes_pipes())
            {
                return Ok(payload);
            }
            // Boxed, so that its state does not enlarge the future of a read from the cache.
            data = match Box::pin(drive.read(ticket, found, offset, length)).await {
                Ok(data) => data,
                Err(error) => return Err(self.status(access, ticket, error).await),
            };
        }
        data.resize(length, 0);
        Ok(Payload::Copied(data))
    }

    /// The file's size, or a value between `read_end` and that.
    async fn ask_for_end(&self, call: &Call, signed: &[u8], read_end: u64) -> Result<u64, Status> {
        loop {
            let Access { session, handle } = self.authorise(call, signed).await?;
            let question =
                FindEnd { file: handle.file, segment: handle.segment, object: handle.object, read_end };
            self.metrics.end_questions.inc();
            match hold(call, session.link.call(&question)).await? {
                Ok(FileEnd::Size(size)) => return Ok(size),
                Ok(FileEnd::Stale) => return Err(Status::Stale),
                Ok(FileEnd::Unknown) | Err(_) => hold(call, tokio::time::sleep(ASK_AGAIN_AFTER)).await?,
            }
        }
    }

    async fn write(&self, call: &Call, arguments: WriteArgs) -> Result<WriteOk, Status> {
        let WriteArgs { handle, offset, count, stable, data } = arguments;
        let access = self.authorise(call, &handle).await?;
        let mut tab = access.tab(call);
        let range = access.handle.range();
        if data.len() != count as usize || data.len() > TRANSFER_BYTES_MAX {
            return Err(Status::Inval);
        }
        let is_inside = range.contains(&offset) && u64::from(count) <= range.end - offset;
        let may_write = is_inside && access.handle.rights.contains(Rights::WRITE);
        let (drive, ticket) = access.object()?.filter(|_| may_write).ok_or(Status::Access)?;
        let asked = if stable == Stability::Unstable { Persistence::Unstable } else { Persistence::Stable };
        let is_forwarded = access.handle.rights.contains(Rights::FORWARDED);
        let mut turn = None;
        if is_forwarded || access.handle.forwarded().is_some() {
            turn = Some(self.writing.lock(ticket.object, offset..offset + u64::from(count)).await);
            // Its sender may have gone on to later writes, and what this drive refuses no other should take.
            if call.connection.is_closed() || access.is_fenced() {
                return Err(Status::Stale);
            }
        }
        let arguments =
            |handle| Encoder::of(&WriteArgs { handle, offset, count, stable, data: data.clone() });
        let (forwarded, written) = tokio::join!(
            self.hops.forward::<D, WriteOk>((&call.connection, &access), Procedure::Write, arguments),
            drive.write(ticket, offset - range.start, data.clone(), asked),
        );
        drop(turn);
        let mut committed = match written {
            Ok(Persistence::Unstable) => Stability::Unstable,
            Ok(Persistence::Stable) => Stability::FileSync,
            Err(error) => return Err(self.status(&access, ticket, error).await),
        };
        let mut verifier = self.verifier;
        if let Some(next) = forwarded? {
            committed = if next.committed == Stability::Unstable { next.committed } else { committed };
            verifier = combined(verifier, next.verifier);
        }
        if is_forwarded {
            drive.metrics().copied_bytes.inc_by(count.into());
        } else if access.is_direct() {
            self.metrics.io_bytes.write.inc_by(count.into());
            tab.wrote(count.into());
        }
        Ok(WriteOk { wcc: Wcc::default(), count, committed, verifier })
    }

    /// Commits the whole object, whatever range is named: Linux always names all of it.
    async fn commit(&self, call: &Call, arguments: CommitArgs) -> Result<CommitOk, Status> {
        let access = self.authorise(call, &arguments.handle).await?;
        let _tab = access.tab(call);
        let (drive, ticket) = access.object()?.ok_or(Status::Access)?;
        let arguments = |handle| Encoder::of(&CommitArgs { handle, offset: 0, count: 0 });
        let (forwarded, committed) = tokio::join!(
            self.hops.forward::<D, CommitOk>((&call.connection, &access), Procedure::Commit, arguments),
            drive.commit(ticket),
        );
        if let Err(error) = committed {
            return Err(self.status(&access, ticket, error).await);
        }
        let verifier = forwarded?.map_or(self.verifier, |next| combined(self.verifier, next.verifier));
        Ok(CommitOk { wcc: Wcc::default(), verifier })
    }
}

/// Linux ignores these, but lays out its receive buffer for them, and has to move the data if they are missing.
fn attributes<F>(handle: &DataHandle, size: u64, found: Option<&Found<F>>) -> Attributes {
    let written_at = found.map(Found::written_at).unwrap_or_default();
    let time = Time { seconds: written_at.seconds as u32, nanoseconds: written_at.nanoseconds };
    Attributes {
        kind: REGULAR_FILE,
        mode: 0o600,
        links: 1,
        size,
        used: found.map_or(0, |found| found.allocated_bytes),
        file_id: handle.file.0,
        atime: time,
        mtime: time,
        ctime: time,
        ..Attributes::default()
    }
}
