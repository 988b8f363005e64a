//! READ, from a drive or a remote copy, and where it ends.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::{FileEnd, FindEnd, Purpose, TRANSFER_BYTES_MAX};
use fanfs_layout::{DataHandle, Rights};
use fanfs_rpc::{Call, Piped};
use fanfs_xdr::nfs3::{Attributes, Procedure, ReadArgs, ReadOk, Status, Time};
use fanfs_xdr::{Encoder, Opaque};

use super::redirect::{Redirectable, Served};
use super::{Access, Caller, Nfs3Service};
use crate::disk::Disk;
use crate::drive::Found;
use crate::remote::{Miss, Reading};
use crate::session::Session;

const ASK_AGAIN_AFTER: Duration = Duration::from_millis(200);
const REGULAR_FILE: u32 = 1;
/// The smallest READ that is piped. Below this, a copy costs less than the system calls that would spare it.
const PIPED_BYTES_MIN: usize = 32 << 10;

/// The file offsets that a READ covers.
///
/// An O_DIRECT read ends where a reply says that the file does, even in the middle of it, and is not
/// clamped to the size that the client knows. So a hole must be padded, and the true end must not be.
struct Span {
    segment: Range<u64>,
    offset: u64,
    /// The end of the READ, as far as one reply can go.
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

/// A READ's results. Their bytes may lie in a pipe instead.
pub(super) struct Read {
    pub results: ReadOk,
    pub piped: Option<Piped>,
}

impl From<ReadOk> for Read {
    fn from(results: ReadOk) -> Self {
        Self { results, piped: None }
    }
}

struct ReadCall<'a> {
    call: &'a Call,
    offset: u64,
    count: u32,
}

impl<D: Disk> Redirectable<D> for ReadCall<'_> {
    const PROCEDURE: Procedure = Procedure::Read;
    type Results = ReadOk;
    type Outcome = Read;

    fn purpose(&self) -> Purpose {
        Purpose::Read
    }

    fn arguments(&self, handle: Opaque<64>) -> Encoder {
        Encoder::of(&ReadArgs { handle, offset: self.offset, count: self.count })
    }

    async fn run(
        &self,
        service: &Nfs3Service<D>,
        caller: &Caller,
        access: Access<D>,
    ) -> Result<Read, Status> {
        let span = Span::new(&access.handle, self.offset, self.count).ok_or(Status::Access)?;
        if access.handle.rights.contains(Rights::REMOTE) {
            return Box::pin(service.read_remote(self.call, caller, access, span)).await.map(Read::from);
        }
        service.read_drive(self.call, caller, access, span).await
    }

    async fn make_room_for(&self, results: &ReadOk) {
        self.call.reserve_reply(results.data.len()).await;
    }
}

impl<D: Disk> Nfs3Service<D> {
    async fn find(&self, access: &Access<D>) -> Result<Option<Found<D::File>>, Status> {
        let Some((drive, ticket)) = access.object()? else { return Ok(None) };
        match drive.find(ticket).await {
            Ok(found) => Ok(Some(found)),
            Err(error) => Err(self.status(access, ticket, error).await),
        }
    }

    pub(super) async fn read(
        &self,
        call: &Call,
        caller: &Caller,
        arguments: ReadArgs,
    ) -> Result<Read, Status> {
        let ReadArgs { handle: signed, offset, count } = arguments;
        let access = self.authorise(caller, &signed).await?;
        if access.session.floor.delays_reads(&access.handle) {
            return Err(Status::Jukebox);
        }
        let (mut sample, is_direct) = (access.sample(caller), access.is_direct());
        let Served::Run(read, _) = self.serve(&ReadCall { call, offset, count }, caller, access).await?
        else {
            return Err(Status::Io);
        };
        if is_direct {
            self.metrics.io_bytes.read.inc_by(read.results.count.into());
            sample.read(read.results.count.into());
        }
        Ok(read)
    }

    async fn read_drive(
        &self,
        call: &Call,
        caller: &Caller,
        mut access: Access<D>,
        span: Span,
    ) -> Result<Read, Status> {
        let start = span.segment.start;
        let object_end =
            |found: &Option<Found<D::File>>| start + found.as_ref().map_or(0, |found| found.length);

        let mut found = self.find(&access).await?;
        let ends_file = access.handle.rights.contains(Rights::ENDS_FILE)
            && found.as_ref().is_some_and(|found| !found.is_marked_not_last());
        let mut size = ends_file.then(|| object_end(&found));
        if size.is_none() && (found.is_none() || span.end > object_end(&found)) {
            let answer = Box::pin(self.ask_for_end(caller, access.handle, span.end)).await?;
            // Only now: a write below the answer's size may have landed since the first look.
            access.session = self.session(caller).await?;
            found = self.find(&access).await?;
            size = Some(span.size(answer, object_end(&found)));
        }

        let length = span.length(size);
        call.reserve_reply(length).await;
        let (data, piped) =
            self.payload(call, &access, found.as_ref(), (span.offset - start, length)).await?;
        let attributes = attributes(&access.handle, size.unwrap_or(object_end(&found)), found.as_ref());
        Ok(Read { results: answer(&access, &span, size, attributes, data), piped })
    }

    async fn read_remote(
        &self,
        call: &Call,
        caller: &Caller,
        access: Access<D>,
        span: Span,
    ) -> Result<ReadOk, Status> {
        let (Session { gateway, link, .. }, start) = (&*access.session, span.segment.start);
        let reading = Reading { gateway, link, caller: call.connection.peer(), ticket: access.readable()? };
        let object_end = start.saturating_add(caller.hold(reading.object_length()).await??);
        let mut size = None;
        if span.end > object_end {
            size = Some(span.size(self.ask_for_end(caller, access.handle, span.end).await?, object_end));
        }
        let (offset, length) = (span.offset - start, span.length(size));
        let piece = caller.hold(reading.read(offset..offset + length as u64)).await?;
        if piece.is_ok() {
            call.reserve_reply(length).await;
        }
        // The object may have changed meanwhile, or have been free to because the lease ran out.
        Access { session: self.session(caller).await?, handle: access.handle }.readable()?;
        let mut data = Vec::from(piece?.data);
        data.resize(length, 0);
        let attributes = attributes::<D::File>(&access.handle, size.unwrap_or(object_end), None);
        Ok(answer(&access, &span, size, attributes, data.into()))
    }

    /// The bytes, or else a pipe that holds them.
    async fn payload(
        &self,
        call: &Call,
        access: &Access<D>,
        found: Option<&Found<D::File>>,
        (offset, length): (u64, usize),
    ) -> Result<(Bytes, Option<Piped>), Status> {
        let mut data = Vec::new();
        if let Some(((drive, ticket), found)) = access.object()?.zip(found) {
            // Boxed, so that its state does not enlarge the future of every call.
            if length >= PIPED_BYTES_MIN
                && call.takes_pipes()
                && let Some(piped) = Box::pin(drive.pipe(ticket, found, offset..offset + length as u64)).await
            {
                return Ok((Bytes::new(), Some(piped)));
            }
            data = match drive.read(ticket, found, offset, length).await {
                Ok(data) => data,
                Err(error) => return Err(self.status(access, ticket, error).await),
            };
        }
        data.resize(length, 0);
        Ok((data.into(), None))
    }

    /// The file's size, or a value between `read_end` and that.
    async fn ask_for_end(&self, caller: &Caller, handle: DataHandle, read_end: u64) -> Result<u64, Status> {
        let question =
            FindEnd { file: handle.file, segment: handle.segment, object: handle.object, read_end };
        loop {
            let session = self.session(caller).await?;
            self.metrics.end_questions.inc();
            match caller.hold(session.ask(&question)).await? {
                Some(FileEnd::Size(size)) => return Ok(size),
                Some(FileEnd::Stale) => return Err(Status::Stale),
                Some(FileEnd::Unknown) | None => caller.hold(tokio::time::sleep(ASK_AGAIN_AFTER)).await?,
            }
        }
    }
}

/// Builds a READ's results. `size` is the file's, if that matters.
fn answer<D: Disk>(
    access: &Access<D>,
    span: &Span,
    size: Option<u64>,
    attributes: Attributes,
    data: Bytes,
) -> ReadOk {
    access.session.reads.note(&access.handle);
    ReadOk { attributes: Some(attributes), count: span.length(size) as u32, eof: span.ends_file(size), data }
}

/// The attributes in a READ's reply. Linux ignores them, but lays out its receive buffer for them, and has to move the
/// data if they are missing.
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
