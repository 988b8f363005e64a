//! The task that owns a connection's socket.
//!
//! Each round starts the calls that one read brought, sends every reply that is ready in one write, and
//! reads again. A call's future is polled once in place and gets a task only if it has to wait, so a call
//! that is answered from memory costs no wake-up.
//!
//! Back-pressure is not reading. The exception is while we await a reply, which may lie behind calls that
//! cannot start until it arrives: then calls are read into a backlog, as far as the connection's share of
//! the budget goes. If the reply lies beyond even that, the connection times out, which fails our call.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use fanfs_rt::task;
use fanfs_xdr::rpc::{Acceptance, Denial, Direction, Envelope, HeaderError, ReplyHeader};
use fanfs_xdr::{Decoder, Encoder, Xdr, XdrError};
use futures_util::future::BoxFuture;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, Sleep, sleep};

use super::budget::{Account, Charge};
use super::connection::CloseOnDrop;
use super::fairness::{Client, LinkShare, Quantum};
use super::limits::{
    CALL_OVERHEAD_BYTES, CALLS_IN_FLIGHT_MAX, CONTENDED_STALL_TICKS_MAX, STALL_TICKS_MAX, TICK,
    UNRESERVED_REPLY_BYTES_MAX,
};
use super::mac::Mac;
use super::net::{Duplex, Usage};
use super::reader::{Next, Reader, RecordError};
use super::service::{Enclosures, SharedEnclosures};
use super::watchdog::Watchdog;
use super::writer::{Message, Writer};
use super::{Call, Connection, Limits, RecordKeys, Rejection, Service, Target};

/// The most rounds in one poll. After them the thread's other tasks run.
const ROUNDS_PER_POLL_MAX: usize = 8;
/// How many bytes of replies are gathered across the connection's quanta before a write, which costs more than a call.
const GATHERED_BYTES_MAX: usize = 16 * 1024;

#[derive(Debug, thiserror::Error)]
enum Ending {
    #[error("this end closed it")]
    Closed,
    #[error("the peer closed it")]
    PeerClosed,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Record(#[from] RecordError),
    #[error("a record is not an RPC message: {0}")]
    Malformed(#[from] XdrError),
    #[error("a record has a wrong tag")]
    WrongTag,
    #[error("the peer stopped in the middle of a record")]
    ReadStalled,
    #[error("the peer does not read")]
    WriteStalled,
    #[error("a reply is stuck behind calls that there is no room for")]
    ReplyStuck,
}

impl Ending {
    fn is_silence(&self) -> bool {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        match self {
            Self::Io(error) => matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable),
            other => matches!(other, Self::ReadStalled | Self::WriteStalled),
        }
    }
}

/// A call that has been read, less its envelope.
struct Request {
    xid: u32,
    rest: Decoder,
    record_bytes: usize,
}

/// What a charge is for.
enum Purchase {
    Call(Request),
    LargeRecord { bytes_max: usize },
}

/// Why no further record can be taken in.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Input,
    Budget,
    /// Calls must finish, replies be sent, or the connection's next quantum begin.
    Room,
}

pub struct Driver<Socket, S> {
    connection: CloseOnDrop,
    socket: Socket,
    usage: Usage,
    /// Whether `usage` has been told that a call is in flight.
    is_busy: bool,
    service: Arc<S>,
    reader: Reader,
    mac: Option<Mac>,
    client: Arc<Client>,
    quantum: Quantum,
    link: LinkShare,
    requests: Account,
    unpaid: Option<(Purchase, BoxFuture<'static, Charge>)>,
    /// The charge for the large record that is being read.
    prepaid: Option<Charge>,
    backlog: VecDeque<(Request, Charge)>,
    /// An upper bound on the mailbox's count of running calls, which other tasks only lower.
    running_calls: usize,
    writer: Writer,
    /// The messages taken from the mailbox. It is swapped with the mailbox's list, to keep both allocations.
    collected: Vec<Message>,
    has_yielded: bool,
    need: Need,
    read_watchdog: Watchdog,
    reply_watchdog: Watchdog,
    timer: Pin<Box<Sleep>>,
    is_ticking: bool,
}

impl<Socket: Duplex, S: Service> Driver<Socket, S> {
    pub fn new(
        connection: Connection,
        socket: Socket,
        service: Arc<S>,
        (limits, client): (&Limits, Arc<Client>),
        keys: Option<RecordKeys>,
    ) -> Self {
        Self {
            connection: connection.close_on_drop(),
            usage: socket.usage(),
            is_busy: false,
            socket,
            service,
            reader: Reader::new(limits.record_bytes_max),
            mac: keys.as_ref().map(|keys| Mac::new(keys.receive)),
            quantum: client.quantum(),
            link: LinkShare::new(client.clone()),
            requests: limits.request_account(&client),
            client,
            unpaid: None,
            prepaid: None,
            backlog: VecDeque::new(),
            running_calls: 0,
            writer: Writer::new(keys.map(|keys| Mac::new(keys.send))),
            collected: Vec::new(),
            has_yielded: false,
            need: Need::Input,
            read_watchdog: Watchdog::default(),
            reply_watchdog: Watchdog::default(),
            timer: Box::pin(sleep(TICK)),
            is_ticking: true,
        }
    }

    pub async fn run(mut self) {
        let ending = poll_fn(|context| self.work(context).err().map_or(Poll::Pending, Poll::Ready)).await;
        self.connection.0.has_fallen_silent.store(ending.is_silence(), Ordering::Release);
        tracing::debug!(peer = %self.connection.peer(), "connection ended: {ending}");
    }

    /// Does what can be done now, and arranges to be woken for the rest.
    fn work(&mut self, context: &mut Context) -> Result<(), Ending> {
        self.connection.0.driver.register(context.waker());
        self.has_yielded = !self.has_yielded && self.expects_more_messages();
        if self.has_yielded {
            context.waker().wake_by_ref();
            return Ok(());
        }
        let is_contended = self.client.note_busy();
        self.quantum.begin(is_contended);
        self.link.begin(is_contended);
        let mut rounds = 0;
        while self.round(context)? {
            rounds += 1;
            if rounds == ROUNDS_PER_POLL_MAX {
                context.waker().wake_by_ref();
                break;
            }
        }
        self.quantum.end(context);
        if self.has_call_in_flight() {
            self.mark_busy()?;
        } else if std::mem::take(&mut self.is_busy) {
            self.usage.mark_idle();
        }
        self.watch(context)
    }

    /// Whether a call of either end has begun and is not answered in full. A part of a record is no call yet.
    fn has_call_in_flight(&self) -> bool {
        self.running_calls > 0
            || !self.backlog.is_empty()
            || self.unpaid.is_some()
            || !self.writer.is_empty()
            || self.awaits_reply()
    }

    /// Keeps the listener from evicting the connection, or fails if it has.
    fn mark_busy(&mut self) -> io::Result<()> {
        if !self.is_busy {
            self.usage.mark_busy()?;
            self.is_busy = true;
        }
        Ok(())
    }

    /// Whether more messages are likely to be queued at once. Calls tend to finish together, after one commit or one
    /// ring completion, but tokio runs the task that was woken last first. Going to the back of its queue once lets
    /// their messages share a write.
    fn expects_more_messages(&self) -> bool {
        let mailbox = self.connection.0.mailbox.lock();
        !mailbox.messages.is_empty()
            && (mailbox.running_calls > 0 || mailbox.awaited.len() > mailbox.messages.len())
    }

    /// Starts calls, sends and reads once. Returns whether another round would find work.
    fn round(&mut self, context: &mut Context) -> Result<bool, Ending> {
        if self.connection.is_closed() {
            return Err(Ending::Closed);
        }
        self.collect_messages();
        let need = self.take_records(context);
        // Calls before a bad record still get the replies that are ready.
        if need.is_err() || !self.quantum.was_denied() || self.writer.unsent_bytes() >= GATHERED_BYTES_MAX {
            self.send(context)?;
        }
        self.need = need?;
        let has_read = self.need == Need::Input && self.read(context)?;
        Ok(has_read || self.can_start_call(context))
    }

    fn send(&mut self, context: &mut Context) -> io::Result<()> {
        loop {
            // One that its peer does not read would keep the link from the client's others.
            let is_stalled = self.writer.watchdog.ticks() > 1;
            let bulk_bytes = if is_stalled { 0 } else { self.writer.unsent_bytes() };
            if !self.link.may_send(context, &self.socket, bulk_bytes) {
                return Ok(());
            }
            let (record_count, unsent_bytes) = (self.writer.record_count(), self.writer.unsent_bytes());
            let _ = self.writer.poll_send(context, &mut self.socket)?;
            self.link.note_sent(unsent_bytes - self.writer.unsent_bytes());
            if self.writer.record_count() == record_count || !self.link.pass_turn() {
                return Ok(());
            }
        }
    }

    fn collect_messages(&mut self) {
        let mut mailbox = self.connection.0.mailbox.lock();
        std::mem::swap(&mut mailbox.messages, &mut self.collected);
        self.running_calls = mailbox.running_calls;
        drop(mailbox);
        for message in self.collected.drain(..) {
            self.writer.push(message);
        }
    }

    fn read(&mut self, context: &mut Context) -> Result<bool, Ending> {
        if self.prepaid.is_some() {
            self.link.pace_sender(&self.socket);
        }
        let result = pin!(self.socket.read_buf(&mut self.reader.space())).poll(context)?;
        match result {
            Poll::Pending => Ok(false),
            Poll::Ready(0) => Err(Ending::PeerClosed),
            Poll::Ready(bytes) => {
                if self.prepaid.is_some() {
                    self.link.note_received(bytes);
                }
                self.reader.filled(bytes);
                self.read_watchdog.moved(bytes);
                Ok(true)
            }
        }
    }

    fn can_start_call(&mut self, context: &mut Context) -> bool {
        !self.backlog.is_empty()
            && self.running_calls < CALLS_IN_FLIGHT_MAX
            && self.writer.unreserved_bytes() < UNRESERVED_REPLY_BYTES_MAX
            && self.quantum.may_start_call(context)
    }

    fn awaits_reply(&self) -> bool {
        !self.connection.0.mailbox.lock().awaited.is_empty()
    }

    fn take_records(&mut self, context: &mut Context) -> Result<Need, Ending> {
        loop {
            while self.can_start_call(context)
                && let Some((request, charge)) = self.backlog.pop_front()
            {
                let (call_bytes, unsent_bytes) = (request.record_bytes, self.writer.unsent_bytes());
                self.start_call(request, charge)?;
                self.quantum.note_call(call_bytes + self.writer.unsent_bytes() - unsent_bytes);
            }
            if let Some((purchase, mut payment)) = self.unpaid.take() {
                let Poll::Ready(charge) = payment.as_mut().poll(context) else {
                    self.unpaid = Some((purchase, payment));
                    return Ok(Need::Budget);
                };
                self.reply_watchdog.reset();
                self.paid(purchase, charge);
                continue;
            }
            // A record that is paid for is read to its end, or it would hold its budget for nothing.
            if !self.backlog.is_empty() && self.prepaid.is_none() && !self.awaits_reply() {
                return Ok(Need::Room);
            }
            match self.reader.next()? {
                Next::Incomplete => return Ok(Need::Input),
                Next::Record(record) => self.take_record(record)?,
                // Our own calls bound the memory for their replies, which must never wait for the peer's.
                Next::Large { bytes_max, start } if self.is_awaited(start) => self.reader.admit(bytes_max),
                Next::Large { bytes_max, .. } => self.buy(Purchase::LargeRecord { bytes_max }, bytes_max),
            }
        }
    }

    fn is_awaited(&self, start: [u8; 8]) -> bool {
        matches!(
            Envelope::from_bytes(Bytes::copy_from_slice(&start)),
            Ok(Envelope { xid, direction: Direction::Reply })
                if self.connection.0.mailbox.lock().awaited.contains_key(&xid)
        )
    }

    fn take_record(&mut self, mut record: Bytes) -> Result<(), Ending> {
        self.mark_busy()?;
        self.read_watchdog.reset();
        if let Some(mac) = &mut self.mac {
            record = mac.verify(record).ok_or(Ending::WrongTag)?;
        }
        let record_bytes = record.len();
        let mut rest = Decoder::new(record);
        let Envelope { xid, direction } = rest.get()?;
        match (direction, self.prepaid.take()) {
            (Direction::Call, Some(charge)) => {
                self.backlog.push_back((Request { xid, rest, record_bytes }, charge))
            }
            (Direction::Call, None) => {
                self.buy(Purchase::Call(Request { xid, rest, record_bytes }), record_bytes)
            }
            (Direction::Reply, _) => {
                let caller = self.connection.0.mailbox.lock().awaited.remove(&xid);
                // The caller may have stopped waiting, before or since.
                if let Some(caller) = caller {
                    let _ = caller.send(rest);
                }
            }
        }
        Ok(())
    }

    fn buy(&mut self, purchase: Purchase, record_bytes: usize) {
        let bytes = record_bytes + CALL_OVERHEAD_BYTES;
        match self.requests.try_charge(bytes) {
            Some(charge) => self.paid(purchase, charge),
            None => {
                let account = self.requests.clone();
                self.unpaid = Some((purchase, Box::pin(async move { account.charge(bytes).await })));
            }
        }
    }

    fn paid(&mut self, purchase: Purchase, charge: Charge) {
        match purchase {
            Purchase::Call(request) => self.backlog.push_back((request, charge)),
            Purchase::LargeRecord { bytes_max } => {
                self.reader.admit(bytes_max);
                self.prepaid = Some(charge);
            }
        }
    }

    fn start_call(
        &mut self,
        Request { xid, mut rest, record_bytes }: Request,
        charge: Charge,
    ) -> Result<(), Ending> {
        let Target { program, version, procedure, credential } = match Target::decode(&mut rest) {
            Ok(target) => target,
            Err(HeaderError::Malformed(error)) => return Err(error.into()),
            Err(HeaderError::Denied(denial)) => {
                if matches!(denial, Denial::Auth(_)) {
                    self.service.note_bad_credential(&self.connection);
                }
                self.writer.push(Message::reply(
                    xid,
                    ReplyHeader::Denied(denial),
                    Encoder::default(),
                    Enclosures::default(),
                ));
                return Ok(());
            }
        };
        let enclosures = SharedEnclosures::default();
        let mut call = Box::pin(self.service.clone().call(Call {
            connection: self.connection.clone(),
            program,
            version,
            procedure,
            credential,
            arguments: rest,
            record_bytes,
            enclosures: enclosures.clone(),
        }));
        // A new task is polled at once, and that replaces the waker given here.
        if let Poll::Ready(outcome) = call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            self.writer.push(reply(xid, outcome, &enclosures));
            return Ok(());
        }
        self.running_calls += 1;
        self.connection.0.mailbox.lock().running_calls += 1;
        let connection = self.connection.clone();
        task::spawn(async move {
            let outcome = call.await;
            drop(charge);
            connection.finish_call(reply(xid, outcome, &enclosures));
        });
        Ok(())
    }

    /// Runs the watchdogs' timer from any activity until nothing is under way, so that an idle connection has no timer.
    fn watch(&mut self, context: &mut Context) -> Result<(), Ending> {
        if !self.is_ticking {
            self.timer.as_mut().reset(Instant::now() + TICK);
            self.is_ticking = true;
        }
        while self.is_ticking && self.timer.as_mut().poll(context).is_ready() {
            self.is_ticking = self.tick()?;
            if self.is_ticking {
                self.timer.as_mut().reset(Instant::now() + TICK);
            }
        }
        Ok(())
    }

    /// Fails if a transfer has stalled, and frees spare buffers. Returns whether anything is left to watch.
    fn tick(&mut self) -> Result<bool, Ending> {
        let is_contended = self.requests.is_contended() || self.connection.0.replies.is_contended();
        let ticks_max = if is_contended { CONTENDED_STALL_TICKS_MAX } else { STALL_TICKS_MAX };
        let read_ticks = self.read_watchdog.tick(self.need == Need::Input && self.reader.is_inside_record());
        let write_ticks = self.writer.watchdog.tick(!self.writer.is_empty() && !self.link.awaits_turn());
        let reply_ticks = self.reply_watchdog.tick(self.need == Need::Budget && self.awaits_reply());
        if read_ticks > ticks_max {
            return Err(Ending::ReadStalled);
        }
        if write_ticks > ticks_max {
            return Err(Ending::WriteStalled);
        }
        if reply_ticks > STALL_TICKS_MAX {
            return Err(Ending::ReplyStuck);
        }
        self.reader.shrink();
        self.writer.shrink();
        self.backlog.shrink_to_fit();
        self.collected.shrink_to_fit();
        self.connection.0.mailbox.lock().messages.shrink_to_fit();
        Ok(self.link.tick(&self.socket) || read_ticks + write_ticks + reply_ticks > 0)
    }
}

fn reply(xid: u32, outcome: Result<Encoder, Rejection>, enclosures: &SharedEnclosures) -> Message {
    let (header, results) = match outcome {
        Ok(results) => (ReplyHeader::accepted(Acceptance::Success), results),
        Err(rejection) => (rejection.into(), Encoder::default()),
    };
    Message::reply(xid, header, results, std::mem::take(&mut enclosures.lock()))
}
