//! Answers data servers and commands on the control link.

use std::sync::Arc;

use crate::control::{Handler, Heartbeat, Join, JoinReply, Lease, Link, Procedure};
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
        if let JoinReply::Accepted { drives, .. } = &reply {
            for &drive in drives.iter() {
                tokio::spawn(self.clone().carry_intents(drive, link.clone()));
            }
            tokio::spawn(async move {
                link.connection().closed().await;
                self.lock().cluster.disconnect(&link);
            });
        }
        Ok(reply)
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
