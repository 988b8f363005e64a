//! Calls to data servers, which unlike those to the metadata server can fail, be cancelled or be given up.

use std::net::SocketAddr;
use std::time::Duration;

use fanfs_control::call_nfs3;
use fanfs_mds::harness::limits;
use fanfs_rpc::{Connection, NoService};
use fanfs_xdr::nfs3::{self, Procedure, Reply};
use fanfs_xdr::nfs4::{ReadArgs, Status};
use fanfs_xdr::{Encoder, Opaque, Xdr};
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::layouts::Segment;
use super::{File, Machine};
use crate::network;

/// Linux's `dataserver_timeo`.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const JUKEBOX_PAUSE: Duration = Duration::from_secs(5);
/// The pause before a retry. Linux tries again at once, which on a paused clock would be for ever.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The first connection to that server cannot be made, so the metadata server is to carry the data.
    NeverConnected,
    /// A later connection cannot be made.
    Unreachable,
    /// The call's layout is being returned.
    Cancelled,
    /// The call has timed out. Nobody is told of this, and it may still be carried out.
    GivenUp,
    Status(nfs3::Status),
}

impl Failure {
    /// The status that the metadata server is told.
    fn report(self) -> Option<u32> {
        match self {
            Self::NeverConnected | Self::Unreachable => Some(Status::NxIo as u32),
            Self::Status(status) => Some(status as u32),
            Self::Cancelled | Self::GivenUp => None,
        }
    }
}

impl Machine {
    async fn connect_to(&self, address: SocketAddr) -> Option<Connection> {
        let open = || self.data_servers.lock().get(&address).filter(|it| !it.is_closed()).cloned();
        if open().is_none() {
            let stream = network().dial(self.host.at(0), address).await.ok()?;
            if open().is_none() {
                let connection = Connection::start(stream, NoService.into(), limits());
                self.data_servers.lock().insert(address, connection);
            }
        }
        self.data_servers.lock().get(&address).cloned()
    }

    /// Makes the first connection to a data server. No recall ends this wait.
    async fn connect_first(&self, address: SocketAddr) -> Result<(), Failure> {
        if self.data_servers.lock().contains_key(&address) {
            return Ok(());
        }
        let began = tokio::time::Instant::now();
        let connection = timeout(CALL_TIMEOUT, self.connect_to(address)).await;
        *self.stuck_time.lock() += began.elapsed();
        connection.ok().flatten().map(drop).ok_or(Failure::NeverConnected)
    }

    /// Makes one call, which is sent again if its connection breaks. Cancelling it ends the connection that other files
    /// share.
    async fn transmit<T: nfs3::Results>(
        &self,
        (segment, address): (&Segment, SocketAddr),
        procedure: Procedure,
        arguments: impl Fn() -> Encoder,
    ) -> Result<T, Failure> {
        let mut used = None;
        let call = async {
            loop {
                let connection = used.insert(self.connect_to(address).await.ok_or(Failure::Unreachable)?);
                if let Some(mut results) = call_nfs3(connection, procedure, arguments()).await {
                    return results.get::<Reply<T>>().unwrap().0.map_err(Failure::Status);
                }
                used = None;
                sleep(RETRY_PAUSE).await;
            }
        };
        let cancelled = segment.cancellation();
        match timeout(CALL_TIMEOUT, cancelled.run_until_cancelled(call)).await {
            Ok(Some(outcome)) => outcome,
            Ok(None) => {
                if let Some(used) = used {
                    used.close();
                }
                Err(Failure::Cancelled)
            }
            Err(_) if used.is_some() => Err(Failure::GivenUp),
            Err(_) => Err(Failure::Unreachable),
        }
    }

    async fn call_mirror<T: nfs3::Results>(
        &self,
        (segment, address): (&Segment, SocketAddr),
        procedure: Procedure,
        arguments: impl Fn() -> Encoder,
    ) -> Result<T, Failure> {
        self.connect_first(address).await?;
        loop {
            // What was written under a layout is still committed under it while that is being returned.
            if procedure != Procedure::Commit && !segment.is_valid() {
                return Err(Failure::Cancelled);
            }
            let (began, is_past_recall) = (tokio::time::Instant::now(), !segment.is_valid());
            let outcome = self.transmit((segment, address), procedure, &arguments).await;
            if is_past_recall && began.elapsed() > JUKEBOX_PAUSE {
                *self.stuck_time.lock() += began.elapsed();
            }
            match outcome {
                Err(Failure::Status(nfs3::Status::Jukebox)) => {
                    let cancelled = segment.cancellation();
                    cancelled.run_until_cancelled(sleep(JUKEBOX_PAUSE)).await.ok_or(Failure::Cancelled)?
                }
                outcome => return outcome,
            }
        }
    }
}

impl File {
    /// Tries each mirror. An error from the last has the layouts returned, which cancels the calls that use them.
    pub(super) async fn call_segment<A: Xdr, T: nfs3::Results>(
        &self,
        segment: &Segment,
        procedure: Procedure,
        arguments: impl Fn(Opaque<64>) -> A,
    ) -> Result<T, Failure> {
        let mut failure = Failure::Cancelled;
        for (device, handle) in &segment.mirrors {
            let (address, arguments) =
                (self.machine.device(*device).await, || Encoder::of(&arguments(handle.clone())));
            let outcome = match address {
                Some(address) => self.machine.call_mirror((segment, address), procedure, arguments).await,
                None => Err(Failure::NeverConnected),
            };
            let (host, start, cause) = (self.machine.host, segment.range.start, outcome.as_ref().err());
            debug!("{host:?}: {procedure:?} of segment {start:#x} at {address:?}: {cause:?}");
            match outcome {
                Ok(results) => return Ok(results),
                Err(cause) => failure = cause,
            }
        }
        if procedure != Procedure::Read && matches!(failure, Failure::Status(_)) {
            *self.machine.refusal_count.lock() += 1;
        }
        if let Some(status) = failure.report() {
            self.note_failure(segment, procedure, status);
        }
        sleep(RETRY_PAUSE).await;
        Err(failure)
    }

    /// Gives a way to read the file's first byte with its present layout, as a client would that ignores every recall.
    pub async fn keep_layout(&self) -> impl AsyncFn() -> Result<(), nfs3::Status> + use<> {
        let (device, handle) = self.segment(0, false).await.unwrap().unwrap().mirrors[0].clone();
        let address = self.machine.device(device).await.unwrap();
        async move || {
            let arguments = Encoder::of(&nfs3::ReadArgs { handle: handle.clone(), offset: 0, count: 1 });
            let reply: Option<nfs3::Reply<nfs3::ReadOk>> =
                fanfs_control::Peers::new(JUKEBOX_PAUSE).call(address, Procedure::Read, arguments).await;
            reply.unwrap().0.map(drop)
        }
    }

    /// Reads within one segment, as with O_DIRECT. Fewer bytes mean that a server has said that the file ends.
    pub async fn read(&self, start: u64, length: usize) -> Result<Vec<u8>, Status> {
        let mut data = Vec::new();
        while data.len() < length {
            let (offset, count) = (start + data.len() as u64, (length - data.len()) as u32);
            let mut direct = Err(Failure::NeverConnected);
            if let Some(segment) = self.segment(offset, false).await? {
                let arguments = |handle| nfs3::ReadArgs { handle, offset, count };
                direct = self.call_segment::<_, nfs3::ReadOk>(&segment, Procedure::Read, arguments).await;
            }
            let (more, eof) = match direct {
                Ok(read) => (read.data, read.eof),
                Err(Failure::NeverConnected) => self
                    .call(|stateid| ReadArgs { stateid, offset, count })
                    .await
                    .map(|it| (it.data, it.eof))?,
                Err(_) => continue,
            };
            data.extend_from_slice(&more);
            if eof {
                break;
            }
            assert!(!more.is_empty(), "a read that is not at the end makes progress");
        }
        Ok(data)
    }
}
