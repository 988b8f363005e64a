//! Queues records and sends many of them in one vectored write, without copying their bodies.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncWrite;

use super::budget::Charge;
use super::mac::{Mac, TAG_BYTES};
use super::reader::{LAST_FRAGMENT, MARK_BYTES};
use super::watchdog::Watchdog;
use crate::xdr::Encoder;
use crate::xdr::rpc::{Direction, Envelope, ReplyHeader, Target};

const SLICES_PER_WRITE_MAX: usize = 256;

/// A message on its way to the socket.
#[derive(Debug)]
pub struct Message {
    /// Room for the record mark, then the RPC header.
    head: Encoder,
    body: Encoder,
    direction: Direction,
    charge: Option<Charge>,
}

impl Message {
    fn new(xid: u32, direction: Direction, body: Encoder, charge: Option<Charge>) -> Self {
        let mut head = Encoder::of(&[0u8; MARK_BYTES]);
        head.put(&Envelope { xid, direction });
        Self { head, body, direction, charge }
    }

    pub fn call(xid: u32, target: &Target, arguments: Encoder) -> Self {
        let mut message = Self::new(xid, Direction::Call, arguments, None);
        target.encode(&mut message.head);
        message
    }

    pub fn reply(xid: u32, header: &ReplyHeader, results: Encoder, charge: Option<Charge>) -> Self {
        let mut message = Self::new(xid, Direction::Reply, results, charge);
        message.head.put(header);
        message
    }
}

/// What a record holds until its last byte is sent.
struct Held {
    unreserved_bytes: usize,
    _charge: Option<Charge>,
}

struct Chunk {
    bytes: Bytes,
    /// On the last chunk of each record.
    held: Option<Held>,
}

#[derive(Default)]
pub struct Writer {
    chunks: VecDeque<Chunk>,
    unreserved_bytes: usize,
    mac: Option<Mac>,
    pub watchdog: Watchdog,
}

impl Writer {
    pub fn new(mac: Option<Mac>) -> Self {
        Self { mac, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// The bytes of queued replies that no budget covers.
    pub fn unreserved_bytes(&self) -> usize {
        self.unreserved_bytes
    }

    pub fn push(&mut self, Message { head, body, direction, charge }: Message) {
        let tag_bytes = if self.mac.is_some() { TAG_BYTES } else { 0 };
        let length = head.len() - MARK_BYTES + body.len() + tag_bytes;
        let mut head = BytesMut::from(head.into_bytes());
        head[..MARK_BYTES].copy_from_slice(&(LAST_FRAGMENT | length as u32).to_be_bytes());

        let mut hasher = self.mac.as_mut().map(Mac::begin);
        if let Some(hasher) = &mut hasher {
            hasher.update(&head[MARK_BYTES..]);
        }
        let mut last = head.freeze();
        let mut append =
            |bytes| self.chunks.push_back(Chunk { bytes: std::mem::replace(&mut last, bytes), held: None });
        for bytes in body.into_chunks() {
            if let Some(hasher) = &mut hasher {
                hasher.update(&bytes);
            }
            append(bytes);
        }
        if let Some(hasher) = &hasher {
            append(Bytes::copy_from_slice(hasher.finalize().as_bytes()));
        }

        let unreserved_bytes = match direction {
            Direction::Call => 0,
            Direction::Reply => length.saturating_sub(charge.as_ref().map_or(0, Charge::bytes)),
        };
        self.unreserved_bytes += unreserved_bytes;
        self.chunks.push_back(Chunk { bytes: last, held: Some(Held { unreserved_bytes, _charge: charge }) });
    }

    /// Ready once the queue is empty.
    pub fn poll_send(
        &mut self,
        context: &mut Context,
        socket: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        while !self.chunks.is_empty() {
            let mut slices = [IoSlice::new(&[]); SLICES_PER_WRITE_MAX];
            let count = self.chunks.len().min(SLICES_PER_WRITE_MAX);
            slices
                .iter_mut()
                .zip(&self.chunks)
                .for_each(|(slice, chunk)| *slice = IoSlice::new(&chunk.bytes));
            match ready!(Pin::new(&mut *socket).poll_write_vectored(context, &slices[..count]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent_bytes => self.advance(sent_bytes),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn advance(&mut self, mut bytes: usize) {
        self.watchdog.moved(bytes);
        while let Some(chunk) = self.chunks.front_mut() {
            if bytes < chunk.bytes.len() {
                return chunk.bytes.advance(bytes);
            }
            bytes -= chunk.bytes.len();
            if let Some(held) = &chunk.held {
                self.unreserved_bytes -= held.unreserved_bytes;
                self.watchdog.reset();
            }
            self.chunks.pop_front();
        }
    }

    pub fn shrink(&mut self) {
        self.chunks.shrink_to_fit();
    }
}
