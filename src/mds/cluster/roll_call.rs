//! Finding out whether nodes are alive now. A heartbeat only says that one was a moment ago.

use std::convert::Infallible;

use tokio::time::Instant;

use super::{Cluster, NodeId};
use crate::control::{Link, Ping};
use crate::mds::MetadataServer;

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
