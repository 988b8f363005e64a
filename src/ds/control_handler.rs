//! Answers the metadata server's requests on one link.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fanfs_control::{
    Apply, ChangesReply, DriveReply, Handler, Link, ListChanges, ListObjects, ListReply, PULL_BYTES_MAX,
    Peers, PostNotice, Probe, Procedure, RaiseFloor, Trim, Verify,
};
use fanfs_layout::DriveId;
use fanfs_rpc::Rejection;
use fanfs_rt::watch;
use fanfs_xdr::{Decoder, Encoder, List};
use tokio::sync::RwLock;

use super::disk::Disk;
use super::drive::{Drive, DriveError};
use super::metadata_copy::MetadataDirectories;
use super::session::Session;

/// The timeout of a pull's READ. A pull cannot be given up by the metadata server, and a client may be waiting for it.
const PULL_READ_TIMEOUT: Duration = Duration::from_secs(10);

pub struct ControlHandler<D: Disk> {
    /// The session, once there is one. A request can overtake the reply to the join, which names the drives.
    session: watch::Sender<Option<Arc<Session<D>>>>,
    /// A lock that each request holds for reading while it is at work.
    working: RwLock<()>,
    peers: Peers,
    /// The drives' directories of metadata, which are set before the join is sent.
    metadata: OnceLock<MetadataDirectories<D>>,
}

impl<D: Disk> Default for ControlHandler<D> {
    fn default() -> Self {
        Self {
            session: watch::Sender::default(),
            working: RwLock::default(),
            peers: Peers::new(PULL_READ_TIMEOUT),
            metadata: OnceLock::new(),
        }
    }
}

impl<D: Disk> ControlHandler<D> {
    pub fn set_metadata(&self, directories: MetadataDirectories<D>) {
        self.metadata.get_or_init(|| directories);
    }

    fn metadata(&self) -> Result<&MetadataDirectories<D>, Rejection> {
        self.metadata.get().ok_or(Rejection::SystemError)
    }

    pub fn begin(&self, session: Arc<Session<D>>) {
        self.session.send_replace(Some(session));
    }

    /// Waits for the requests at work. Once the link is closed, no other begins.
    pub async fn finish(&self) {
        self.session.send_replace(None);
        drop(self.working.write().await);
    }

    /// Waits for the session. Returns `None` if the link closes first.
    async fn joined(&self, link: &Link) -> Option<Arc<Session<D>>> {
        let mut session = self.session.subscribe();
        tokio::select! {
            biased;
            () = link.connection().closed() => None,
            session = session.wait_for(Option::is_some) => session.ok()?.clone(),
        }
    }

    /// Runs a request on one drive. The error is the reason to give.
    async fn on_drive<T, F: Future<Output = Result<T, DriveError>>>(
        &self,
        link: &Link,
        id: DriveId,
        work: impl FnOnce(Arc<Drive<D>>) -> F,
    ) -> Result<T, String> {
        let session = self.joined(link).await.ok_or("the link is closed")?;
        let drive = session.drives.get(&id).ok_or_else(|| format!("this node has no drive {}", id.0))?;
        work(drive.clone())
            .await
            .map_err(|error| drive.failure().map_or_else(|| error.to_string(), str::to_owned))
    }
}

impl<D: Disk> Handler for ControlHandler<D> {
    async fn handle(
        self: Arc<Self>,
        link: Link,
        procedure: Procedure,
        mut arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        // These come before the join is answered, and a disk that hangs under one must not hold up the next join.
        match procedure {
            Procedure::AppendEntry => {
                let is_wanted = || !link.connection().is_closed();
                return Ok(Encoder::of(&self.metadata()?.append(arguments.get()?, is_wanted).await));
            }
            Procedure::ReadEntries => return Ok(Encoder::of(&self.metadata()?.read(arguments.get()?).await)),
            Procedure::PostNotice => {
                let PostNotice(notice) = arguments.get()?;
                self.metadata()?.post(notice).await;
                return Ok(Encoder::default());
            }
            _ => {}
        }
        let _working = self.working.read().await;
        let states = match procedure {
            Procedure::Apply => {
                let Apply { drive, intents } = arguments.get()?;
                self.on_drive(&link, drive, |drive| async move { drive.apply(&intents).await }).await
            }
            Procedure::Probe => {
                let Probe { drive, objects } = arguments.get()?;
                self.on_drive(&link, drive, |drive| async move { drive.probe(&objects).await }).await
            }
            Procedure::Trim => {
                let Trim(Probe { drive, objects }) = arguments.get()?;
                self.on_drive(&link, drive, |drive| async move { drive.trim_all(&objects).await }).await
            }
            Procedure::Verify => {
                let Verify { drive, target, offset, length } = arguments.get()?;
                let verify = |drive: Arc<Drive<D>>| async move {
                    Ok(vec![drive.verify(target, offset..offset.saturating_add(length)).await?])
                };
                if length > PULL_BYTES_MAX {
                    Err("too long a range to verify".into())
                } else {
                    self.on_drive(&link, drive, verify).await
                }
            }
            Procedure::ListObjects => {
                let ListObjects { drive, cursor } = arguments.get()?;
                let page = self.on_drive(&link, drive, |drive| async move { drive.list(cursor).await }).await;
                return Ok(Encoder::of(
                    &page.map_or_else(|reason| ListReply::Failed { reason }, ListReply::Page),
                ));
            }
            Procedure::ListChanges => {
                let ListChanges { drive, file, since } = arguments.get()?;
                let changes =
                    self.on_drive(&link, drive, |drive| async move { drive.list_changes(file, since) }).await;
                return Ok(Encoder::of(
                    &changes.map_or_else(|reason| ChangesReply::Failed { reason }, ChangesReply::Changes),
                ));
            }
            Procedure::CollectUsage => {
                let session = self.joined(&link).await.ok_or(Rejection::SystemError)?;
                return Ok(Encoder::of(&session.recorder.collect(arguments.get()?)));
            }
            Procedure::Ping => return Ok(Encoder::default()),
            Procedure::RaiseFloor => {
                let RaiseFloor(floor) = arguments.get()?;
                self.joined(&link).await.ok_or(Rejection::SystemError)?.floor.raise(floor);
                return Ok(Encoder::default());
            }
            Procedure::DsTask => {
                let session = self.joined(&link).await.ok_or(Rejection::SystemError)?;
                let (Ok(outcome) | Err(outcome)) = session.run_task(&self.peers, arguments.get()?).await;
                return Ok(Encoder::of(&outcome));
            }
            Procedure::RemoteTask => {
                let session = self.joined(&link).await.ok_or(Rejection::SystemError)?;
                return Ok(Encoder::of(&Box::pin(session.run_remote_task(arguments.get()?)).await));
            }
            Procedure::Scan => {
                let session = self.joined(&link).await.ok_or(Rejection::SystemError)?;
                let drives = session.drives.values().map(|drive| drive.path().to_owned()).collect();
                // A NAS that hangs must not keep this node from joining again.
                return tokio::select! {
                    biased;
                    () = link.connection().closed() => Err(Rejection::SystemError),
                    reply = Box::pin(session.gateway.remotes.scan(arguments.get()?, drives)) => Ok(Encoder::of(&reply)),
                };
            }
            _ => return Err(Rejection::ProcedureUnavailable),
        };
        Ok(Encoder::of(&match states {
            Ok(states) => DriveReply::Objects(List(states)),
            Err(reason) => DriveReply::Failed { reason },
        }))
    }
}
