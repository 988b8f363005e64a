//! A test service, and a peer that writes its bytes by hand over a stream in memory.

mod bounds;
mod fairness;
mod idle;
mod nfsserve;
mod protocol;
mod records;
mod sockets;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use fanfs_xdr::{Encoder, Xdr};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio_util::sync::CancellationToken;

use super::net::Ends;
use super::reader::LAST_FRAGMENT;
use super::*;

const PROGRAM: u32 = 77;
const MIB: usize = 1 << 20;
const RECORD_BYTES_MAX: usize = MIB + 4096;
const PIPE_BYTES: usize = 64 * 1024;

/// Returns its opaque argument.
const ECHO: u32 = 1;
/// Echoes once the gate is open.
const WAIT: u32 = 2;
/// Has the caller echo the argument, over the back channel.
const CALL_BACK: u32 = 3;
/// Returns as many zeros as asked for.
const ZEROS: u32 = 4;
/// As `ZEROS`, after reserving them in two steps.
const RESERVED_ZEROS: u32 = 5;
const UID: u32 = 6;

#[derive(Default)]
struct TestService {
    gate: CancellationToken,
    started: AtomicUsize,
    finished: AtomicUsize,
}

impl TestService {
    fn started(&self) -> usize {
        self.started.load(Ordering::Relaxed)
    }

    fn finished(&self) -> usize {
        self.finished.load(Ordering::Relaxed)
    }
}

impl Service for TestService {
    async fn call(self: Arc<Self>, mut call: Call) -> Result<Encoder, Rejection> {
        self.started.fetch_add(1, Ordering::Relaxed);
        match (call.program, call.version) {
            (PROGRAM, 1) => {}
            (PROGRAM, _) => return Err(Rejection::VersionMismatch { low: 1, high: 1 }),
            _ => return Err(Rejection::ProgramUnavailable),
        }
        let data: Bytes = match call.procedure {
            ECHO => call.arguments.get()?,
            WAIT => {
                self.gate.cancelled().await;
                call.arguments.get()?
            }
            CALL_BACK => ask(&call.connection, ECHO, call.arguments.get()?)
                .await
                .map_err(|_| Rejection::SystemError)?,
            ZEROS | RESERVED_ZEROS => {
                let bytes = (call.arguments.get::<u32>()? as usize).min(MIB);
                if call.procedure == RESERVED_ZEROS {
                    call.reserve_reply(bytes / 2).await;
                    tokio::task::yield_now().await;
                    call.reserve_reply(bytes / 2).await;
                }
                vec![0; bytes].into()
            }
            UID => match &call.credential {
                Credential::Sys(identity) => identity.uid.to_bytes(),
                Credential::None => return Err(Rejection::AuthTooWeak),
            },
            _ => return Err(Rejection::ProcedureUnavailable),
        };
        self.finished.fetch_add(1, Ordering::Relaxed);
        Ok(Encoder::of(&data))
    }
}

fn target(procedure: u32) -> Target {
    Target { program: PROGRAM, version: 1, procedure, credential: Credential::None }
}

async fn ask(connection: &Connection, procedure: u32, data: Bytes) -> Result<Bytes, CallError> {
    Ok(connection.call(&target(procedure), Encoder::of(&data)).await?.get()?)
}

fn pattern(seed: usize, bytes: usize) -> Bytes {
    let mut data = vec![0; bytes];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut data);
    data.into()
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn fragment(bytes: &[u8], is_last: bool) -> Vec<u8> {
    [&words(&[bytes.len() as u32 | if is_last { LAST_FRAGMENT } else { 0 }]), bytes].concat()
}

fn call_message(xid: u32, procedure: u32, arguments: &impl Xdr) -> Vec<u8> {
    [&words(&[xid, 0, 2, PROGRAM, 1, procedure, 0, 0, 0, 0]), &arguments.to_bytes()[..]].concat()
}

fn call_record(xid: u32, procedure: u32, arguments: &impl Xdr) -> Vec<u8> {
    fragment(&call_message(xid, procedure, arguments), true)
}

fn success(xid: u32, data: &Bytes) -> Vec<u8> {
    [&words(&[xid, 1, 0, 0, 0, 0]), &data.to_bytes()[..]].concat()
}

/// Lets time pass. With a paused clock, this returns when every task has done all it can.
async fn pass(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}

impl super::net::Duplex for DuplexStream {}

struct Server {
    service: Arc<TestService>,
    limits: Limits,
}

impl Server {
    fn new(budget_bytes: usize) -> Self {
        Self { service: Arc::default(), limits: Limits::new(RECORD_BYTES_MAX, budget_bytes) }
    }

    fn start(&self, pipe: DuplexStream, keys: Option<RecordKeys>) -> Connection {
        let ends = Ends { local: ([127, 0, 0, 1], 1).into(), peer: ([127, 0, 0, 1], 2).into() };
        Connection::start_on(ends, pipe, self.service.clone(), self.limits.clone(), keys)
    }

    fn raw_peer(&self) -> RawPeer {
        let (pipe, far) = duplex(PIPE_BYTES);
        RawPeer { pipe, served: self.start(far, None) }
    }

    /// A connection to this server, from one that serves the same program.
    fn client(&self) -> Connection {
        Self::new(64 * MIB).start(self.raw_peer().pipe, None)
    }
}

struct RawPeer {
    pipe: DuplexStream,
    /// The server's end.
    served: Connection,
}

impl RawPeer {
    async fn send(&mut self, bytes: &[u8]) {
        self.pipe.write_all(bytes).await.unwrap();
    }

    /// The next record, or `None` once the server has closed the connection.
    async fn receive(&mut self) -> Option<Vec<u8>> {
        let mark = self.pipe.read_u32().await.ok()?;
        assert_ne!(mark & LAST_FRAGMENT, 0);
        let mut record = vec![0; (mark & !LAST_FRAGMENT) as usize];
        self.pipe.read_exact(&mut record).await.ok()?;
        Some(record)
    }
}
