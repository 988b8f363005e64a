//! One end of a connection in memory.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use fanfs_rt::rng;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::{Network, Path};

const WINDOW_BYTES: usize = 256 << 10;

/// One direction of a connection.
#[derive(Default)]
pub(super) struct Flow {
    bytes: BytesMut,
    has_ended: bool,
    is_unread: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
    /// The delay of the next delivery, once it has been drawn.
    delay: Option<Pin<Box<Sleep>>>,
}

impl Flow {
    pub fn wake(&mut self) {
        [self.reader.take(), self.writer.take()].into_iter().flatten().for_each(Waker::wake);
    }

    pub fn reset(&mut self) {
        self.bytes = BytesMut::new();
        self.has_ended = true;
        self.is_unread = true;
        self.wake();
    }
}

pub struct Pipe {
    network: Network,
    /// The path of what this end sends.
    path: Path,
    incoming: Arc<Mutex<Flow>>,
    outgoing: Arc<Mutex<Flow>>,
    silence_max: Option<Duration>,
    /// The timer that runs while packets are dropped.
    silence: Option<Pin<Box<Sleep>>>,
}

impl fmt::Debug for Pipe {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(out)
    }
}

impl Pipe {
    pub(super) fn pair(network: &Network, (from, to): Path) -> (Self, Self) {
        let (there, back) = (Arc::default(), Arc::default());
        let flows = &mut network.0.lock().flows;
        flows.retain(|(_, flow)| flow.strong_count() > 0);
        flows.extend([((from, to), Arc::downgrade(&there)), ((to, from), Arc::downgrade(&back))]);
        let end = |path, incoming, outgoing| Self {
            network: network.clone(),
            path,
            incoming,
            outgoing,
            silence_max: None,
            silence: None,
        };
        (end((from, to), back.clone(), there.clone()), end((to, from), there, back))
    }

    pub fn limit_silence(&mut self, silence_max: Duration) {
        self.silence_max = Some(silence_max);
    }

    /// Whether the peer has been silent for too long, as TCP's keep-alive probes would find.
    fn has_timed_out(&mut self, context: &mut Context) -> bool {
        let Some(silence_max) = self.silence_max.filter(|_| self.network.0.lock().drops(self.path)) else {
            self.silence = None;
            return false;
        };
        self.silence.get_or_insert_with(|| Box::pin(sleep(silence_max))).as_mut().poll(context).is_ready()
    }

    /// Polls for bytes to read, or for the end of the stream.
    fn poll_arrival(&self, context: &mut Context) -> Poll<()> {
        let (network, flow) = (self.network.0.lock(), &mut *self.incoming.lock());
        if flow.bytes.is_empty() && !flow.has_ended || network.drops(self.path) {
            flow.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        if flow.delay.is_none() && network.delay_ms_max > 0 && rng::one_in(2) {
            flow.delay = Some(Box::pin(sleep(Duration::from_millis(rng::within(1..=network.delay_ms_max)))));
        }
        flow.delay.as_mut().map_or(Poll::Ready(()), |delay| delay.as_mut().poll(context))
    }

    pub async fn peek(&self) -> io::Result<Option<u8>> {
        poll_fn(|context| self.poll_arrival(context)).await;
        Ok(self.incoming.lock().bytes.first().copied())
    }

    fn end_sending(&self) {
        let flow = &mut *self.outgoing.lock();
        flow.has_ended = true;
        flow.wake();
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.end_sending();
        self.incoming.lock().reset();
    }
}

impl AsyncRead for Pipe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.has_timed_out(context) {
            return Poll::Ready(Err(ErrorKind::TimedOut.into()));
        }
        ready!(self.poll_arrival(context));
        let (network, flow) = (&mut *self.network.0.lock(), &mut *self.incoming.lock());
        let count = flow.bytes.len().min(buffer.remaining());
        buffer.put_slice(&flow.bytes[..count]);
        flow.bytes.advance(count);
        flow.delay = None;
        if let Some(writer) = flow.writer.take() {
            writer.wake();
        }
        *network.delivered_bytes.entry((self.path.1, self.path.0)).or_default() += count as u64;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        let (is_dropped, flow) = (self.network.0.lock().drops(self.path), &mut *self.outgoing.lock());
        if flow.is_unread {
            let count = slices.iter().map(|slice| slice.len()).sum();
            return Poll::Ready(if is_dropped { Ok(count) } else { Err(ErrorKind::BrokenPipe.into()) });
        }
        let before = flow.bytes.len();
        if before == WINDOW_BYTES {
            flow.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        for slice in slices {
            flow.bytes.extend_from_slice(&slice[..slice.len().min(WINDOW_BYTES - flow.bytes.len())]);
        }
        if let Some(reader) = flow.reader.take() {
            reader.wake();
        }
        Poll::Ready(Ok(flow.bytes.len() - before))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.end_sending();
        Poll::Ready(Ok(()))
    }
}
