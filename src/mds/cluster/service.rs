//! Answers data servers and commands on the control link.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::control::{
    Complaint, Describe, Handler, Heartbeat, Join, JoinReply, Lease, Link, Locate, Procedure, RaiseFloor,
    RemoteTrouble,
};
use crate::layout::Epoch;
use crate::mds::MetadataServer;
use crate::mds::core::Core;
use crate::mds::data::Phase;
use crate::mds::error::FsError;
use crate::rpc::Rejection;
use crate::task;
use crate::xdr::{Decoder, Encoder};

impl Handler for MetadataServer {
    async fn handle(
        self: Arc<Self>,
        link: Link,
        procedure: Procedure,
        mut arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        Ok(match procedure {
            Procedure::Join => Encoder::of(&self.join(arguments.get()?, link).await?),
            Procedure::Heartbeat => Encoder::of(&self.heartbeat(&arguments.get()?, &link)),
            Procedure::Leave => {
                let core = &mut *self.lock();
                core.cluster.leave(&link, core.now);
                core.note_progress();
                Encoder::default()
            }
            Procedure::FindEnd => Encoder::of(&self.find_end(&arguments.get()?).await),
            Procedure::Locate => Encoder::of(&self.locate(arguments.get()?, &link)),
            Procedure::Complaint => {
                let complaint = arguments.get()?;
                self.durably(|core| core.hear(complaint)).await.map_err(|_| Rejection::SystemError)?;
                Encoder::default()
            }
            Procedure::Reads => Encoder::of(&self.hear_reads(arguments.get()?).await),
            Procedure::Describe => {
                let Describe(id) = arguments.get()?;
                let copy = self.transact(|core| {
                    Ok::<_, FsError>(core.tables.object(id)?.and_then(|it| core.remote_copy(&it)))
                });
                Encoder::of(&copy.0.map_err(|_| Rejection::SystemError)?)
            }
            Procedure::RemoteTrouble => {
                let RemoteTrouble { object, fault } = arguments.get()?;
                self.durably(|core| core.note_remote_fault(object, &fault))
                    .await
                    .map_err(|_| Rejection::SystemError)?;
                Encoder::default()
            }
            Procedure::Export => Encoder::of(&self.export(arguments.get()?, &link).await),
            Procedure::Query => Encoder::of(&self.query(arguments.get()?, &link).await),
            _ => return Err(Rejection::ProcedureUnavailable),
        })
    }
}

impl Core {
    fn hear(&mut self, complaint: Complaint) -> Result<(), FsError> {
        match complaint {
            Complaint::Damaged { object, drive } => self.condemn(object, drive),
            Complaint::Unreachable { object, from, to } => {
                let is_broken = self.cluster.note_unreachable(from, to, self.now);
                let object = self.tables.object(object)?.filter(|object| object.phase == Phase::Open);
                match object.filter(|object| object.replica(from).and(object.replica(to)).is_some()) {
                    Some(object) if is_broken => self.seal_object(object).map(drop),
                    // A writer that the recall has not reached is freed by the fence.
                    Some(object) if self.cluster.reach(to, self.now).is_gone() => {
                        self.recover(object).or_else(FsError::unless_wait)
                    }
                    _ => Ok(()),
                }
            }
        }
    }
}

impl MetadataServer {
    fn locate(&self, Locate(drive): Locate, link: &Link) -> Option<SocketAddr> {
        let core = self.lock();
        let (_, address) = core.cluster.server_of(drive, core.now).ok()?;
        Some(address.for_client(link.connection().local().ip()))
    }

    async fn join(self: Arc<Self>, join: Join, link: Link) -> Result<JoinReply, Rejection> {
        let cluster = self.volume.cluster;
        let reply = self
            .durably(|core| {
                Ok::<_, FsError>(core.cluster.join(&mut core.tables, cluster, &join, &link, core.now))
            })
            .await
            .map_err(|_| Rejection::SystemError)?;
        if let JoinReply::Accepted { drives, floor, .. } = &reply {
            for &drive in drives.iter() {
                task::spawn(self.clone().carry_intents(drive, link.clone()));
            }
            let floor = *floor;
            task::spawn(async move {
                tokio::select! {
                    biased;
                    () = link.connection().closed() => {}
                    _ = self.raise_floor(&link, floor) => link.connection().close(),
                }
                self.lock().cluster.disconnect(&link);
            });
        }
        Ok(reply)
    }

    /// Keeps a node's floor up with the cluster's. Ends only if that fails.
    async fn raise_floor(&self, link: &Link, mut known: Epoch) -> Option<Infallible> {
        let mut floor = self.lock().cluster.floor.subscribe();
        loop {
            let _ = self.transact(|core| {
                core.cluster.note_floor(link, known);
                core.end_grace_if_due()
            });
            known = *floor.wait_for(|&floor| floor > known).await.ok()?;
            link.call(&RaiseFloor(known)).await.ok()?;
        }
    }

    fn heartbeat(&self, heartbeat: &Heartbeat, link: &Link) -> Lease {
        let core = &mut *self.lock();
        let (lease, changed) = core.cluster.heartbeat(heartbeat, link, core.now);
        if changed {
            core.note_progress();
            core.mover.wake();
        }
        lease
    }
}
