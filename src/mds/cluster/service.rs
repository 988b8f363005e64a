//! Answers data servers and commands on the control link.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use fanfs_control::{
    Complaint, Describe, Handler, Heartbeat, Join, JoinReply, Link, Locate, Procedure, RaiseFloor,
    RemoteTrouble, Renewal,
};
use fanfs_layout::{Epoch, ObjectId};
use fanfs_rpc::Rejection;
use fanfs_rt::clock;
use fanfs_rt::task;
use fanfs_xdr::{Decoder, Encoder};

use crate::MetadataServer;
use crate::core::Core;
use crate::data::{Object, Phase};
use crate::error::FsError;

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
            Procedure::Redirect => Encoder::of(&self.redirect(arguments.get()?).await),
            Procedure::Locate => Encoder::of(&self.locate(arguments.get()?, &link)),
            Procedure::Complaint => {
                let complaint = arguments.get()?;
                self.durably(|core| core.hear(complaint, &link)).await.map_err(|_| Rejection::SystemError)?;
                Encoder::default()
            }
            Procedure::Reads => Encoder::of(&self.hear_reads(arguments.get()?).await),
            Procedure::Describe => {
                let Describe(id) = arguments.get()?;
                let copy = self
                    .transact(|core| core.tables.object(id)?.map_or(Ok(None), |it| core.reachable_copy(&it)));
                Encoder::of(&copy.0.map_err(|_| Rejection::SystemError)?)
            }
            Procedure::RemoteTrouble => {
                let RemoteTrouble { object, fault } = arguments.get()?;
                self.durably(|core| core.note_read_failed(object, &fault, &link))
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
    fn open_object(&mut self, id: Option<ObjectId>) -> Result<Option<Object>, FsError> {
        let object = id.map(|id| self.tables.object(id)).transpose()?.flatten();
        Ok(object.filter(|object| object.phase == Phase::Open))
    }

    /// `link` is that of the node that complains.
    fn hear(&mut self, complaint: Complaint, link: &Link) -> Result<(), FsError> {
        match complaint {
            Complaint::Damaged { object, drive } => self.condemn(object, drive)?,
            Complaint::Unreachable { object, from, to } => {
                if self.cluster.note_unreachable(from, to, self.now)
                    && let Some(object) = self.open_object(object)?
                    && object.replica(from).and(object.replica(to)).is_some()
                {
                    self.seal_object(object)?;
                }
            }
            Complaint::Stalled { object } => {
                if let Some(object) = self.open_object(Some(object))? {
                    self.seal_if_broken(object)?;
                }
            }
            Complaint::NewVerifier { file, writer, granted_at } => {
                self.doubt_writer(file, writer, granted_at)
            }
            Complaint::Introduction { file, writer, granted_at, from } => {
                if let Some(writer) = self.writer_of(file, writer, granted_at) {
                    self.state.note_alias(from.ip(), writer.address);
                    if let Some(node) = self.cluster.node_on(link) {
                        self.state.note_arrival(writer.client, file, node, self.now);
                    }
                }
            }
            Complaint::ClientLost(client) => {
                if let Some(node) = self.cluster.node_on(link) {
                    self.state.note_cut_off(client.ip(), node, self.now);
                }
            }
        }
        Ok(())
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
        let admit = |core: &mut Core| {
            // Formatting would make this a cluster of its own, and let clients in.
            let is_all_new = join.drives.iter().all(|drive| drive.identity.is_none());
            if join.is_beside_metadata && is_all_new && core.may_replace_a_lost_store()? {
                let reason = "its store is blank, and it waits to see whether other nodes have data".into();
                return Ok(JoinReply::Standby { reason });
            }
            let reply = core.cluster.join(
                &mut core.tables,
                (cluster, core.shipping.as_ref()),
                &join,
                &link,
                core.now,
            );
            if let (JoinReply::Accepted { drives, epoch, .. }, Some(node)) =
                (&reply, core.cluster.node_on(&link))
            {
                if let Some(shipping) = &mut core.shipping {
                    shipping.note_join(&core.cluster, &join, drives, &link);
                }
                let restarted =
                    drives.iter().zip(join.drives.iter()).filter(|(_, drive)| drive.has_restarted);
                let restarted: Vec<_> = restarted.map(|(&id, _)| id).collect();
                if !restarted.is_empty() {
                    core.state.note_restart(node, &restarted, *epoch, core.now);
                }
            }
            Ok(reply)
        };
        let reply = self.durably(admit).await.map_err(|_| Rejection::SystemError)?;
        if let JoinReply::Accepted { drives, floor, .. } = &reply {
            self.pass_notice_on(&link).await;
            for &drive in drives.iter() {
                task::spawn(self.clone().carry_intents(drive, link.clone()));
            }
            let floor = *floor;
            task::spawn(async move {
                tokio::select! {
                    biased;
                    () = link.connection().closed() => {}
                    _ = self.raise_floor(&link, floor) => link.connection().close(),
                    _ = self.call_roll(&link) => link.connection().close(),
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

    fn heartbeat(&self, heartbeat: &Heartbeat, link: &Link) -> Renewal {
        let core = &mut *self.lock();
        let (lease, changed) = core.cluster.heartbeat(heartbeat, link, core.now);
        if changed {
            core.note_progress();
            core.mover.wake();
        }
        Renewal { lease, now: clock::now(), revoked_below: core.cluster.revoked_below }
    }
}
