//! Queues records and sends many of them in one vectored write.
//!
//! Small records are packed into one buffer, which costs less than a slice for each. Payloads are not copied.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use fanfs_xdr::rpc::{Direction, Envelope, ReplyHeader, Target};
use fanfs_xdr::{Encoder, padding};
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use tokio::io::Interest;

use super::Piped;
use super::budget::Charge;
use super::mac::Mac;
use super::net::Duplex;
use super::reader::{LAST_FRAGMENT, MARK_BYTES};
use super::service::Enclosures;
use super::watchdog::Watchdog;

const SLICES_PER_WRITE_MAX: usize = 128;
/// The size of a READ's reply without its data.
const USUAL_HEAD_BYTES: usize = 160;
const KEPT_BUFFER_BYTES_MAX: usize = 32 << 10;

#[derive(Debug)]
enum Head {
    Call(Target),
    Reply(ReplyHeader),
}

/// A message on its way to the socket.
#[derive(Debug)]
pub struct Message {
    xid: u32,
    head: Head,
    body: Encoder,
    enclosures: Enclosures,
}

impl Message {
    pub fn call(xid: u32, target: &Target, body: Encoder) -> Self {
        Self { xid, head: Head::Call(target.clone()), body, enclosures: Enclosures::default() }
    }

    pub fn reply(xid: u32, header: ReplyHeader, body: Encoder, enclosures: Enclosures) -> Self {
        Self { xid, head: Head::Reply(header), body, enclosures }
    }
}

impl Head {
    fn encode(&self, xid: u32, out: &mut Encoder) {
        match self {
            Self::Call(target) => target.encode(out.put(&Envelope { xid, direction: Direction::Call })),
            Self::Reply(header) => _ = out.put(&Envelope { xid, direction: Direction::Reply }).put(header),
        }
    }
}

/// What a record holds until its last byte is sent.
struct Held {
    unsent_bytes: usize,
    unreserved_bytes: usize,
    _charge: Option<Charge>,
}

enum Chunk {
    Bytes(Bytes),
    Piped(Piped),
}

#[derive(Default)]
pub struct Writer {
    chunks: VecDeque<Chunk>,
    /// What follows `chunks`: the records pushed since the last write.
    packed: Encoder,
    records: VecDeque<Held>,
    unsent_bytes: usize,
    unreserved_bytes: usize,
    mac: Option<Mac>,
    pub watchdog: Watchdog,
}

impl Writer {
    pub fn new(mac: Option<Mac>) -> Self {
        Self { mac, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn record_count(&self) -> usize {
        self.records.len()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    /// The bytes of queued replies that no budget covers.
    pub fn unreserved_bytes(&self) -> usize {
        self.unreserved_bytes
    }

    pub fn push(&mut self, Message { xid, head, body, enclosures }: Message) {
        let Enclosures { charge, piped } = enclosures;
        let tag = self.mac.as_mut().map(|mac| {
            let (mut hasher, mut start) = (mac.begin(), Encoder::new());
            head.encode(xid, &mut start);
            for slice in start.slices().chain(body.slices()) {
                hasher.update(slice);
            }
            *hasher.finalize().as_bytes()
        });
        // A shared payload takes the buffer along, and a new one would grow by steps.
        self.packed.reserve(USUAL_HEAD_BYTES);
        let (mark, start) = (self.packed.blank_word(), self.packed.len());
        head.encode(xid, &mut self.packed);
        self.packed.append(body);
        if let Some(tag) = &tag {
            self.packed.put(tag);
        }
        let piped_bytes = piped.as_ref().map_or(0, Piped::remaining);
        let length = self.packed.len() - start + piped_bytes + padding(piped_bytes);
        self.packed.fill(mark, LAST_FRAGMENT | length as u32);
        if let Some(piped) = piped {
            self.unpack();
            self.chunks.push_back(Chunk::Piped(piped));
            self.packed.pad(piped_bytes);
        }

        let unreserved_bytes = match head {
            Head::Call(_) => 0,
            Head::Reply(_) => length.saturating_sub(charge.as_ref().map_or(0, Charge::bytes)),
        };
        self.unsent_bytes += MARK_BYTES + length;
        self.unreserved_bytes += unreserved_bytes;
        self.records.push_back(Held { unsent_bytes: MARK_BYTES + length, unreserved_bytes, _charge: charge });
    }

    fn unpack(&mut self) {
        match self.packed.as_slice() {
            Some([]) => {}
            // A copy costs less than growing a new buffer to this size.
            Some(small) if small.len() <= KEPT_BUFFER_BYTES_MAX => {
                self.chunks.push_back(Chunk::Bytes(Bytes::copy_from_slice(small)));
                self.packed.clear();
            }
            _ => self.chunks.extend(std::mem::take(&mut self.packed).into_chunks().map(Chunk::Bytes)),
        }
    }

    /// Writes queued records to the socket, and is ready once the queue is empty.
    pub fn poll_send(&mut self, context: &mut Context, socket: &mut impl Duplex) -> Poll<io::Result<()>> {
        self.unpack();
        while let Some(first) = self.chunks.front_mut() {
            let sent_bytes = ready!(match first {
                Chunk::Piped(piped) => poll_on_tcp(context, socket, |socket| piped.send(socket)),
                Chunk::Bytes(_) => self.poll_send_bytes(context, socket),
            })?;
            if sent_bytes == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.chunks.pop_front_if(|chunk| matches!(chunk, Chunk::Piped(piped) if piped.remaining() == 0));
            self.release_records(sent_bytes);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_send_bytes(
        &mut self,
        context: &mut Context,
        socket: &mut impl Duplex,
    ) -> Poll<io::Result<usize>> {
        let (mut slices, mut count) = ([IoSlice::new(&[]); SLICES_PER_WRITE_MAX], 0);
        while let (Some(slice), Some(Chunk::Bytes(chunk))) = (slices.get_mut(count), self.chunks.get(count)) {
            *slice = IoSlice::new(chunk);
            count += 1;
        }
        let slices = &slices[..count];
        let sent_bytes = ready!(match self.chunks.get(count) {
            // A header must not become a packet of its own.
            Some(Chunk::Piped(_)) => poll_on_tcp(context, socket, |socket| {
                Ok(sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), SendFlags::MORE)?)
            }),
            _ => Pin::new(socket).poll_write_vectored(context, slices),
        })?;
        let mut rest = sent_bytes;
        while let Some(Chunk::Bytes(chunk)) = self.chunks.front_mut().filter(|_| rest > 0) {
            let taken = rest.min(chunk.len());
            chunk.advance(taken);
            rest -= taken;
            if chunk.is_empty() {
                self.chunks.pop_front();
            }
        }
        Poll::Ready(Ok(sent_bytes))
    }

    fn release_records(&mut self, mut bytes: usize) {
        self.watchdog.moved(bytes);
        self.unsent_bytes -= bytes;
        while let Some(record) = self.records.pop_front_if(|record| record.unsent_bytes <= bytes) {
            bytes -= record.unsent_bytes;
            self.unreserved_bytes -= record.unreserved_bytes;
            self.watchdog.reset();
        }
        if let Some(record) = self.records.front_mut() {
            record.unsent_bytes -= bytes;
        }
    }

    pub fn shrink(&mut self) {
        self.unpack();
        self.packed = Encoder::default();
        self.chunks.shrink_to_fit();
        self.records.shrink_to_fit();
    }
}

fn poll_on_tcp(
    context: &mut Context,
    socket: &impl Duplex,
    mut send: impl FnMut(BorrowedFd) -> io::Result<usize>,
) -> Poll<io::Result<usize>> {
    let socket = socket.tcp().ok_or(io::ErrorKind::Unsupported)?;
    loop {
        ready!(socket.poll_write_ready(context))?;
        match socket.try_io(Interest::WRITABLE, || send(socket.as_fd())) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            sent => return Poll::Ready(sent),
        }
    }
}
