//! Answers the metadata server's requests on one link.

use std::sync::Arc;

use tokio::sync::{RwLock, watch};

use super::disk::LocalDisk;
use super::drive::{Drive, DriveError};
use super::session::Session;
use crate::control::{Apply, DriveReply, Handler, Link, ObjectState, Peers, Probe, Procedure, RaiseFloor};
use crate::layout::DriveId;
use crate::rpc::Rejection;
use crate::xdr::{Decoder, Encoder, List};

#[derive(Default)]
pub struct Orders {
    /// A request can overtake the reply to the join, which names the drives.
    session: watch::Sender<Option<Arc<Session>>>,
    /// Read by each request at work.
    working: RwLock<()>,
    peers: Peers,
}

impl Orders {
    pub fn begin(&self, session: Arc<Session>) {
        self.session.send_replace(Some(session));
    }

    /// Waits for the requests at work. Once the link is closed, no other begins.
    pub async fn finish(&self) {
        self.session.send_replace(None);
        drop(self.working.write().await);
    }

    /// `None` if the link closes first.
    async fn joined(&self, link: &Link) -> Option<Arc<Session>> {
        let mut session = self.session.subscribe();
        tokio::select! {
            biased;
            () = link.connection().closed() => None,
            session = session.wait_for(Option::is_some) => session.ok()?.clone(),
        }
    }

    async fn drive(&self, link: &Link, id: DriveId) -> Result<Arc<Drive<LocalDisk>>, String> {
        let session = self.joined(link).await.ok_or("the link is closed")?;
        session.drives.get(&id).cloned().ok_or_else(|| format!("this node has no drive {}", id.0))
    }
}

impl Handler for Orders {
    async fn handle(
        self: Arc<Self>,
        link: Link,
        procedure: Procedure,
        mut arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        let _working = self.working.read().await;
        let states = match procedure {
            Procedure::Apply => {
                let Apply { drive, intents } = arguments.get()?;
                match self.drive(&link, drive).await {
                    Ok(drive) => explain(&drive, drive.apply(&intents).await),
                    Err(reason) => Err(reason),
                }
            }
            Procedure::Probe => {
                let Probe { drive, objects } = arguments.get()?;
                match self.drive(&link, drive).await {
                    Ok(drive) => explain(&drive, drive.probe(&objects).await),
                    Err(reason) => Err(reason),
                }
            }
            Procedure::RaiseFloor => {
                let RaiseFloor(floor) = arguments.get()?;
                self.joined(&link).await.ok_or(Rejection::SystemError)?.floor.raise(floor);
                return Ok(Encoder::default());
            }
            Procedure::Errand => {
                let session = self.joined(&link).await.ok_or(Rejection::SystemError)?;
                let (Ok(outcome) | Err(outcome)) = session.run_errand(&self.peers, arguments.get()?).await;
                return Ok(Encoder::of(&outcome));
            }
            _ => return Err(Rejection::ProcedureUnavailable),
        };
        Ok(Encoder::of(&match states {
            Ok(states) => DriveReply::Objects(List(states)),
            Err(reason) => DriveReply::Failed { reason },
        }))
    }
}

fn explain(
    drive: &Drive<LocalDisk>,
    states: Result<Vec<ObjectState>, DriveError>,
) -> Result<Vec<ObjectState>, String> {
    states.map_err(|error| drive.failure().map_or_else(|| error.to_string(), str::to_owned))
}
