//! NFSv3 for clients: checks the lease and the handle, and hands each call to `read` or `write`.
//!
//! A reader answers an error by trying another copy or fetching a new layout. A writer must never meet one, so its
//! calls [`redirect`]. Linux retries NFS3ERR_JUKEBOX only after 5 s, so a call that cannot be served yet is held, within
//! the limits of [`holds`].

mod access;
mod detours;
mod holds;
mod read;
mod redirect;
mod write;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use fanfs_control::{Complaint, LEASE};
use fanfs_layout::{DataHandle, Rights};
use fanfs_rpc::net::Stream;
use fanfs_rpc::{Call, LogLimit, Rejection, Service};
use fanfs_rt::task;
use fanfs_xdr::Encoder;
use fanfs_xdr::nfs3::{self, Procedure, Reply, Results, Status};
use tokio::time::{timeout, timeout_at};

pub use self::access::Access;
use self::detours::Detours;
pub use self::holds::Caller;
use self::holds::Holds;
use self::read::Read;
use super::chain::{Hops, RangeLocks};
use super::disk::Disk;
use super::drive::{DriveError, Ticket};
use super::metrics::{Calls, Metrics};
use super::pacing::Pacing;
use super::session::{LeaseKeeper, Session};

/// How long a client may be silent before it is reported, which is well before it gives up a call without telling
/// anyone.
const CLIENT_SILENCE_MAX: Duration = Duration::from_secs(20);
/// The time between reports of the writes with one awaited handle. The metadata server may have given it out more than
/// once.
const ARRIVAL_INTERVAL: Duration = Duration::from_secs(20);

pub struct Nfs3Service<D: Disk> {
    lease: Arc<LeaseKeeper<D>>,
    /// The write verifier, which is drawn at each start.
    verifier: u64,
    hops: Arc<Hops>,
    pub holds: Arc<Holds>,
    detours: Detours,
    arrivals: Pacing<DataHandle>,
    writing: RangeLocks,
    metrics: Metrics,
    complaints: LogLimit,
}

impl<D: Disk> Service for Nfs3Service<D> {
    async fn call(self: Arc<Self>, mut call: Call) -> Result<Encoder, Rejection> {
        if call.program != nfs3::PROGRAM {
            return Err(Rejection::ProgramUnavailable);
        }
        if call.version != nfs3::VERSION {
            return Err(Rejection::VersionMismatch { low: nfs3::VERSION, high: nfs3::VERSION });
        }
        let caller = Caller::new(&call.connection, &self.holds);
        Ok(match Procedure::from_number(call.procedure).ok_or(Rejection::ProcedureUnavailable)? {
            Procedure::Null => Encoder::new(),
            Procedure::Read => {
                let (arguments, _timer) = (call.arguments.get()?, self.metrics.reads.time());
                match self.read(&call, &caller, arguments).await {
                    Ok(Read { results: read, piped: Some(piped) }) => {
                        let count = read.count;
                        let mut reply = reply(&self.metrics.reads, Ok(read));
                        reply.fill(reply.last_word(), count);
                        call.end_reply_with(piped);
                        self.metrics.piped_bytes.inc_by(count.into());
                        reply
                    }
                    read => reply(&self.metrics.reads, read.map(|read| read.results)),
                }
            }
            Procedure::Write => {
                let (arguments, _timer) = (call.arguments.get()?, self.metrics.writes.time());
                reply(
                    &self.metrics.writes,
                    in_time(&caller, self.clone().write(caller.clone(), arguments)).await,
                )
            }
            Procedure::Commit => {
                let (arguments, _timer) = (call.arguments.get()?, self.metrics.commits.time());
                reply(
                    &self.metrics.commits,
                    in_time(&caller, self.clone().commit(caller.clone(), arguments)).await,
                )
            }
        })
    }
}

fn reply<T: Results>(calls: &Calls, results: Result<T, Status>) -> Encoder {
    calls.count(results.as_ref().err().copied());
    Encoder::of(&Reply(results))
}

/// Answers by the caller's deadline. Work that has begun by then runs on, and the client's retry queues behind it.
fn in_time<T: Send + 'static>(
    caller: &Caller,
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> impl Future<Output = Result<T, Status>> {
    // Boxed also so that its state does not enlarge the future of every READ.
    let mut work = Box::pin(work);
    async move {
        timeout_at(caller.deadline, &mut work).await.unwrap_or_else(|_| {
            task::spawn(work);
            Err(caller.turn_away())
        })
    }
}

impl<D: Disk> Nfs3Service<D> {
    pub fn new(lease: Arc<LeaseKeeper<D>>, hops: Arc<Hops>, metrics: Metrics) -> Self {
        Self {
            lease,
            verifier: rand::random(),
            hops,
            holds: Arc::default(),
            detours: Detours::default(),
            arrivals: Pacing::new(ARRIVAL_INTERVAL),
            writing: RangeLocks::default(),
            metrics,
            complaints: LogLimit::default(),
        }
    }

    /// Serves a connection until it ends. Dropping the future ends it.
    pub async fn serve_connection(self: Arc<Self>, mut stream: Stream) -> io::Result<()> {
        stream.limit_silence(CLIENT_SILENCE_MAX)?;
        let Some(connection) = self.hops.admit(stream, self.clone()).await else { return Ok(()) };
        let connection = connection.close_on_drop();
        connection.closed().await;
        // If no lease comes, the metadata server takes this node for lost, which does more than the complaint.
        if connection.has_fallen_silent()
            && let Ok(session) = timeout(2 * LEASE, self.lease.wait()).await
        {
            session.complain(Complaint::ClientLost(connection.peer())).await;
        }
        Ok(())
    }

    /// Tells the metadata server whose address this is, so that it knows whom [`Complaint::ClientLost`] would mean,
    /// and that an awaited write has come. It does so before the write is answered, after which the writer may be gone.
    async fn introduce(&self, caller: &Caller, Access { session, handle }: &Access<D>) -> Result<(), Status> {
        let (from, granted_at) = (caller.connection.peer(), handle.epoch);
        let is_awaited = || handle.rights.contains(Rights::AWAITED) && self.arrivals.is_due(*handle);
        match handle.writer {
            Some(writer) if is_awaited() || session.introductions.is_due(from.ip(), granted_at) => {
                let introduction = Complaint::Introduction { file: handle.file, writer, granted_at, from };
                Box::pin(caller.hold(session.complain(introduction))).await
            }
            _ => Ok(()),
        }
    }

    /// The session, once there is a lease.
    async fn session(&self, caller: &Caller) -> Result<Arc<Session<D>>, Status> {
        match self.lease.current() {
            Some(session) => Ok(session),
            None => Box::pin(caller.hold(self.lease.wait())).await,
        }
    }

    async fn authorise(&self, caller: &Caller, signed: &[u8]) -> Result<Access<D>, Status> {
        let session = self.session(caller).await?;
        let handle = DataHandle::verify(signed, &session.key).ok_or(Status::BadHandle)?;
        Ok(Access { session, handle })
    }

    async fn status(&self, access: &Access<D>, ticket: Ticket, error: DriveError) -> Status {
        Box::pin(access.session.report(access.handle.drive, ticket.object, &error)).await;
        match error {
            DriveError::Fenced => Status::Stale,
            DriveError::Full => Status::NoSpc,
            DriveError::Saturated | DriveError::Late => Status::Jukebox,
            DriveError::Failed => Status::Io,
            DriveError::Lost | DriveError::Damaged | DriveError::Io(_) => {
                if self.complaints.allows() {
                    tracing::error!("object {}: {error}", ticket.object);
                }
                Status::Io
            }
        }
    }
}
