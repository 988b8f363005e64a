//! Answers data servers and commands on the control link.

use std::convert::Infallible;
use std::sync::Arc;

use crate::control::{Handler, Heartbeat, Join, JoinReply, Lease, Link, Procedure, RaiseFloor};
use crate::layout::Epoch;
use crate::mds::MetadataServer;
use crate::mds::error::FsError;
use crate::rpc::Rejection;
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
            Procedure::FindEnd => Encoder::of(&self.find_end(&arguments.get()?).await),
            Procedure::Query => Encoder::of(&self.query(arguments.get()?).await),
            _ => return Err(Rejection::ProcedureUnavailable),
        })
    }
}

impl MetadataServer {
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
                tokio::spawn(self.clone().carry_intents(drive, link.clone()));
            }
            let floor = *floor;
            tokio::spawn(async move {
                tokio::select! {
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
        }
        lease
    }
}
