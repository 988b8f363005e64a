//! A data server's join, its heartbeats, and what goes on for as long as its link lasts.

use std::convert::Infallible;

use fanfs_control::{Heartbeat, HeldMetadata, Join, JoinReply, Link, RaiseFloor, Renewal};
use fanfs_layout::Epoch;
use fanfs_rt::{clock, task};
use fanfs_store::Sequence;

use super::ControlServer;
use super::intent_sender::send_intents;
use crate::backup::may_replace_a_lost_store;
use crate::cluster::StoreFacts;
use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::schema::RESTORED;
use crate::shipping::withdraw_notice;
use crate::txn::Retry;

impl ControlServer {
    /// Renews a node's lease. That takes no transaction and never waits, so it may be called on any thread.
    pub fn heartbeat(&self, heartbeat: &Heartbeat, link: &Link) -> Renewal {
        let (lease, has_changed) = self.fs.cluster().heartbeat(heartbeat, link);
        if has_changed {
            self.fs.db().note_progress();
            self.fs.objects().claims().wake_mover();
        }
        Renewal { lease, now: clock::now(), revoked_below: self.fs.cluster().revoked_below() }
    }

    fn admit<'a>(
        &'a self,
        tx: &mut Tx<'_, 'a>,
        join: &'a Join,
        link: &'a Link,
    ) -> Result<JoinReply, FsError> {
        // Formatting would make this a cluster of its own, and let clients in.
        if join.is_beside_metadata
            && join.drives.iter().all(|drive| drive.identity.is_none())
            && may_replace_a_lost_store(&self.fs)
        {
            return Ok(JoinReply::Standby {
                reason: "its store is blank, and it waits to see whether other nodes have data".into(),
            });
        }
        // A restored store is known to be behind the drives until it has met them all.
        let is_settled = tx.get(&RESTORED.at(()))?.is_none_or(|restored| restored.is_checked);
        let lacks_commits = |held: &HeldMetadata| {
            is_settled && self.shipping.as_ref().is_some_and(|shipping| shipping.is_behind(held))
        };
        let store = StoreFacts { cluster: self.fs.volume().cluster, lacks_commits: &lacks_commits };
        let reply = self.fs.cluster().edit(tx, |edit| edit.join(&store, join, link))?;
        if let (JoinReply::Accepted { drives, .. }, Some(shipping)) = (&reply, &self.shipping) {
            let drives = drives.to_vec();
            tx.on_commit(move || shipping.note_join(join, &drives, link));
        }
        Ok(reply)
    }

    pub(super) async fn join(&self, join: Join, link: Link) -> Result<JoinReply, FsError> {
        let (fs, admitted) =
            (self.fs.clone(), self.fs.run(Retry::Never, |tx| self.admit(tx, &join, &link)).await);
        let mut dependency = Sequence::default();
        let reply = admitted.merge_into(&mut dependency)?;
        let JoinReply::Accepted { drives, floor, epoch, .. } = &reply else { return Ok(reply) };
        // The node serves only after this reply, so its writers have been told of their loss by then.
        let restarted: Vec<_> = drives
            .iter()
            .zip(join.drives.iter())
            .filter(|(_, drive)| drive.has_restarted)
            .map(|(&id, _)| id)
            .collect();
        if let Some(node) = fs.cluster().node_on(&link).filter(|_| !restarted.is_empty()) {
            let files = fs.state().files().select(|state| !state.writers_to(&restarted).is_empty());
            fs.change_states(files, |state, now| state.note_restart(node, &restarted, *epoch, now)).await?;
        }
        fs.db().commits().durable(dependency).await;
        match &self.shipping {
            Some(shipping) => shipping.pass_notice_on(&link).await,
            None => withdraw_notice(&link).await,
        }
        for &drive in drives.iter() {
            task::spawn(send_intents(fs.clone(), drive, link.clone()));
        }
        let floor = *floor;
        task::spawn(async move {
            tokio::select! {
                biased;
                () = link.connection().closed() => {}
                _ = raise_floor(&fs, &link, floor) => link.connection().close(),
                _ = fs.cluster().call_roll(fs.db(), &link) => link.connection().close(),
            }
            fs.cluster().disconnect(&link);
        });
        Ok(reply)
    }
}

/// Keeps a node's floor up with the cluster's. Ends only if that fails.
async fn raise_floor(fs: &FileSystem, link: &Link, mut known: Epoch) -> Option<Infallible> {
    let mut floor = fs.cluster().watch_floor();
    loop {
        fs.cluster().note_floor(link, known);
        // If this fails it has logged why, and the upkeep tries again.
        let _ = fs.end_grace_if_due().await;
        known = *floor.wait_for(|&floor| floor > known).await.ok()?;
        link.call(&RaiseFloor(known)).await.ok()?;
    }
}
