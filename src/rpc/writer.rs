//! Queues records and sends many of them in one vectored write.
//!
//! Small records are packed into one buffer, which costs less than a slice for each. Payloads are not copied.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;

use super::budget::Charge;
use super::mac::{Mac, TAG_BYTES};
use super::reader::{LAST_FRAGMENT, MARK_BYTES};
use super::watchdog::Watchdog;
use crate::xdr::Encoder;
use crate::xdr::rpc::{Direction, Envelope, ReplyHeader, Target};

const SLICES_PER_WRITE_MAX: usize = 128;

/// A message on its way to the socket.
#[derive(Debug)]
pub struct Message {
    /// The RPC header.
    head: Encoder,
    body: Encoder,
    direction: Direction,
    charge: Option<Charge>,
}

impl Message {
    fn new(xid: u32, direction: Direction, body: Encoder, charge: Option<Charge>) -> Self {
        Self { head: Encoder::of(&Envelope { xid, direction }), body, direction, charge }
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
    unsent_bytes: usize,
    unreserved_bytes: usize,
    _charge: Option<Charge>,
}

#[derive(Default)]
pub struct Writer {
    chunks: VecDeque<Bytes>,
    /// What follows `chunks`: the records pushed since the last write.
    packed: Encoder,
    records: VecDeque<Held>,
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

    /// The bytes of queued replies that no budget covers.
    pub fn unreserved_bytes(&self) -> usize {
        self.unreserved_bytes
    }

    pub fn push(&mut self, Message { head, body, direction, charge }: Message) {
        let tag = self.mac.as_mut().map(|mac| {
            let mut hasher = mac.begin();
            for slice in head.slices().chain(body.slices()) {
                hasher.update(slice);
            }
            *hasher.finalize().as_bytes()
        });
        let length = head.len() + body.len() + tag.map_or(0, |_| TAG_BYTES);
        self.packed.put(&(LAST_FRAGMENT | length as u32));
        self.packed.append(head);
        self.packed.append(body);
        if let Some(tag) = &tag {
            self.packed.put(tag);
        }

        let unreserved_bytes = match direction {
            Direction::Call => 0,
            Direction::Reply => length.saturating_sub(charge.as_ref().map_or(0, Charge::bytes)),
        };
        self.unreserved_bytes += unreserved_bytes;
        self.records.push_back(Held { unsent_bytes: MARK_BYTES + length, unreserved_bytes, _charge: charge });
    }

    /// Ready once the queue is empty.
    pub fn poll_send(
        &mut self,
        context: &mut Context,
        socket: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        self.chunks.extend(std::mem::take(&mut self.packed).into_chunks());
        while !self.chunks.is_empty() {
            let mut slices = [IoSlice::new(&[]); SLICES_PER_WRITE_MAX];
            let count = self.chunks.len().min(SLICES_PER_WRITE_MAX);
            slices.iter_mut().zip(&self.chunks).for_each(|(slice, chunk)| *slice = IoSlice::new(chunk));
            match ready!(Pin::new(&mut *socket).poll_write_vectored(context, &slices[..count]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent_bytes => {
                    self.drop_chunks(sent_bytes);
                    self.release_records(sent_bytes);
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    fn drop_chunks(&mut self, mut bytes: usize) {
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.len() <= bytes) {
            bytes -= chunk.len();
        }
        if let Some(chunk) = self.chunks.front_mut() {
            chunk.advance(bytes);
        }
    }

    fn release_records(&mut self, mut bytes: usize) {
        self.watchdog.moved(bytes);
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
        self.chunks.shrink_to_fit();
        self.records.shrink_to_fit();
    }
}
