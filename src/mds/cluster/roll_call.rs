//! Finding out whether nodes are alive now. A heartbeat only says that one was a moment ago.

use std::collections::BTreeSet;
use std::convert::Infallible;

use fanfs_control::{Link, Ping};
use fanfs_layout::DriveId;
use tokio::time::Instant;

use super::{Cluster, Duty, NodeId, Reach};
use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;

/// A point in time. A node that has answered one was alive after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RollCall(u64);

impl Cluster {
    pub fn begin_roll_call(&mut self) -> RollCall {
        self.last_roll_call.0 += 1;
        self.last_roll_call
    }

    /// Whether all of `nodes` serve and have answered. Those that have not are asked.
    pub fn have_answered(
        &self,
        nodes: impl IntoIterator<Item = NodeId>,
        roll_call: RollCall,
        now: Instant,
    ) -> bool {
        let mut have_all = true;
        for node in nodes.into_iter().map(|id| self.node(id)) {
            if *node.asked.borrow() < roll_call {
                node.asked.send_replace(roll_call);
            }
            have_all &= node.answered >= roll_call && node.is_up(now) && !node.is_lost;
        }
        have_all
    }
}

impl MetadataServer {
    /// Those of `drives` that serve on a node that was alive after this call began. When it returns, the others are
    /// known to be out of reach.
    pub(crate) async fn living_among(
        &self,
        drives: &BTreeSet<DriveId>,
    ) -> Result<BTreeSet<DriveId>, FsError> {
        let roll_call = self.lock().cluster.begin_roll_call();
        self.eventually(|Core { cluster, now, .. }| {
            let living =
                BTreeSet::from_iter(drives.iter().copied().filter(|&it| !cluster.reach(it, *now).is_gone()));
            let nodes = living.iter().filter_map(|&drive| Some(cluster.drive(drive).ok()?.node));
            let are_known = cluster.have_answered(nodes, roll_call, *now)
                && living.iter().all(|&drive| cluster.reach(drive, *now) == Reach::Serving);
            if are_known { Ok(living) } else { Err(FsError::Wait) }
        })
        .await
    }

    /// As [`Self::living_among`], for all drives.
    pub(crate) async fn living_drives(&self) -> Result<BTreeSet<DriveId>, FsError> {
        let drives = self.lock().cluster.drives_with(|duty| duty != Duty::Removed);
        self.living_among(&BTreeSet::from_iter(drives)).await
    }

    /// Puts roll calls to the node on `link`. One ping answers all that came before it. Ends only if that fails.
    pub(super) async fn call_roll(&self, link: &Link) -> Option<Infallible> {
        let (node, mut asked) = {
            let cluster = &self.lock().cluster;
            let node = cluster.node_on(link)?;
            (node, cluster.node(node).asked.subscribe())
        };
        let mut answered = RollCall::default();
        loop {
            answered = *asked.wait_for(|&asked| asked > answered).await.ok()?;
            link.call(&Ping(())).await.ok()?;
            let core = &mut *self.lock();
            let node = core.cluster.node_mut(node);
            node.answered = node.answered.max(answered);
            core.note_progress();
        }
    }
}
