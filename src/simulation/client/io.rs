//! Reads as with O_DIRECT, and writes that are kept until they are known to be stable.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::layouts::Segment;
use super::{File, Machine};
use crate::control::call_nfs3;
use crate::mds::harness::{limits, writing};
use crate::rpc::{Connection, NoService};
use crate::simulation::network;
use crate::xdr::nfs3::{self, Procedure, Reply};
use crate::xdr::nfs4::{ReadArgs, Stability, Status};
use crate::xdr::{Encoder, Opaque, Xdr};

/// `dataserver_timeo`.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// Linux tries again at once, which on a paused clock would be for ever.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Bytes within one segment that are not known to be stable.
pub struct Page {
    offset: u64,
    data: Vec<u8>,
    /// The layout under which they were written, and the verifier.
    written: Option<(Arc<Segment>, [u8; 8])>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Failure {
    /// No connection can be made, so the metadata server is to carry the data.
    Refused,
    Interrupted,
    Status(nfs3::Status),
}

impl Machine {
    async fn data_server(&self, address: SocketAddr) -> Result<Connection, Failure> {
        if let Some(open) = self.data_servers.lock().get(&address).filter(|open| !open.is_closed()) {
            return Ok(open.clone());
        }
        let stream = network().dial(self.host.at(0), address).await.map_err(|_| Failure::Refused)?;
        let connection = Connection::start(stream, NoService.into(), limits());
        self.data_servers.lock().insert(address, connection.clone());
        Ok(connection)
    }

    /// A recall ends the call, and with it the connection that other files share.
    async fn call_mirror<T: nfs3::Results>(
        &self,
        (segment, address): (&Segment, SocketAddr),
        procedure: Procedure,
        arguments: Encoder,
    ) -> Result<T, Failure> {
        let mut used = None;
        let call = async {
            let connection = used.insert(self.data_server(address).await?);
            let mut results =
                call_nfs3(connection, procedure, arguments).await.ok_or(Failure::Interrupted)?;
            results.get::<Reply<T>>().unwrap().0.map_err(Failure::Status)
        };
        let outcome = timeout(CALL_TIMEOUT, segment.recalled.run_until_cancelled(call)).await;
        outcome.ok().flatten().unwrap_or_else(|| {
            used.inspect(Connection::close);
            Err(Failure::Interrupted)
        })
    }
}

impl File {
    /// Tries each mirror. If all fail, the layouts are returned.
    async fn call_segment<A: Xdr, T: nfs3::Results>(
        &self,
        segment: &Segment,
        procedure: Procedure,
        arguments: impl Fn(Opaque<64>) -> A,
    ) -> Result<T, Failure> {
        let mut failure = Failure::Interrupted;
        for (address, handle) in &segment.mirrors {
            let arguments = Encoder::of(&arguments(handle.clone()));
            let outcome = self.machine.call_mirror((segment, *address), procedure, arguments).await;
            let (host, start) = (self.machine.host, segment.range.start);
            debug!(
                "{host:?}: {procedure:?} of segment {start:#x} at {address}: {:?}",
                outcome.as_ref().err()
            );
            match outcome {
                Ok(results) => return Ok(results),
                Err(cause) => failure = cause,
            }
        }
        let status = if let Failure::Status(status) = failure { status as u32 } else { Status::NxIo as u32 };
        self.return_layouts((!segment.recalled.is_cancelled()).then_some((segment.range.start, status)))
            .await;
        sleep(RETRY_PAUSE).await;
        Err(failure)
    }

    /// The range lies within one segment. Fewer bytes mean that a server has said that the file ends.
    pub async fn read(&self, start: u64, length: usize) -> Result<Vec<u8>, Status> {
        let mut data = Vec::new();
        while data.len() < length {
            let (offset, count) = (start + data.len() as u64, (length - data.len()) as u32);
            let mut direct = Err(Failure::Refused);
            if let Some(segment) = self.segment(offset, false).await? {
                let arguments = |handle| nfs3::ReadArgs { handle, offset, count };
                direct = self.call_segment::<_, nfs3::ReadOk>(&segment, Procedure::Read, arguments).await;
            }
            let (more, eof) = match direct {
                Ok(read) => (read.data, read.eof),
                Err(Failure::Refused) => self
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

    /// The range lies within one segment.
    pub async fn write(&self, offset: u64, data: &[u8], stable: Stability) {
        // There is one page cache, so writing older pages again must not bring older bytes back.
        for page in self.pages.lock().iter_mut() {
            let start = offset.max(page.offset);
            let count =
                (offset + data.len() as u64).min(page.offset + page.data.len() as u64).saturating_sub(start);
            if count > 0 {
                page.data[(start - page.offset) as usize..][..count as usize]
                    .copy_from_slice(&data[(start - offset) as usize..][..count as usize]);
            }
        }
        self.write_page(Page { offset, data: data.to_vec(), written: None }, stable).await;
    }

    async fn write_page(&self, mut page: Page, stable: Stability) {
        let (offset, count, data) = (page.offset, page.data.len() as u32, Bytes::copy_from_slice(&page.data));
        while let Some(segment) = self.segment(offset, true).await.expect("a layout for writing") {
            let arguments = |handle| nfs3::WriteArgs { handle, offset, count, stable, data: data.clone() };
            match self.call_segment::<_, nfs3::WriteOk>(&segment, Procedure::Write, arguments).await {
                Ok(written) => {
                    assert!(written.count == count && written.committed >= stable);
                    page.written = Some((segment, written.verifier));
                    return self
                        .pages
                        .lock()
                        .extend((written.committed == Stability::Unstable).then_some(page));
                }
                Err(Failure::Refused) => break,
                Err(_) => {}
            }
        }
        let written = self.call(|stateid| writing(stateid, offset, &data)).await.unwrap();
        assert_eq!((written.count, written.committed), (count, Stability::FileSync));
    }

    pub fn has_pages_in(&self, offset: u64, length: u64) -> bool {
        self.pages
            .lock()
            .iter()
            .any(|it| it.offset < offset + length && offset < it.offset + it.data.len() as u64)
    }

    /// fdatasync, which tells the metadata server nothing.
    pub async fn sync_data(&self) {
        loop {
            let Some((segment, _)) = self.pages.lock().first().and_then(|page| page.written.clone()) else {
                return;
            };
            let mut verifier = None;
            if self.layouts.lock().holds(&segment) {
                let arguments = |handle| nfs3::CommitArgs { handle, offset: 0, count: 0 };
                let committed =
                    self.call_segment::<_, nfs3::CommitOk>(&segment, Procedure::Commit, arguments).await;
                verifier = committed.ok().map(|committed| committed.verifier);
            }
            let is_covered =
                |page: &mut Page| page.written.as_ref().is_some_and(|(it, _)| Arc::ptr_eq(it, &segment));
            let covered: Vec<_> = self.pages.lock().extract_if(.., is_covered).collect();
            for page in covered.into_iter().filter(|page| page.written.as_ref().map(|it| it.1) != verifier) {
                debug!("{:?} writes {:#x} again", self.machine.host, page.offset);
                self.write_page(page, Stability::Unstable).await;
            }
        }
    }

    /// fsync.
    pub async fn sync(&self) {
        let has_pages = !self.pages.lock().is_empty();
        self.sync_data().await;
        if has_pages {
            self.commit_layouts().await;
        }
    }
}
