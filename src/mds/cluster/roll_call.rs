//! Finding out whether nodes are alive now. A heartbeat only says that one was a moment ago.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fmt::Debug;
use std::sync::atomic::Ordering;

use fanfs_control::{Link, Ping};
use fanfs_layout::DriveId;

use super::Cluster;
use super::map::NodeId;
use super::view::ClusterView;
use crate::schema::AdminState;
use crate::txn::Db;

/// A point in time. A node that has answered one was alive after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RollCall(u64);

impl Cluster {
    pub fn begin_roll_call(&self) -> RollCall {
        RollCall(self.last_roll_call.fetch_add(1, Ordering::AcqRel) + 1)
    }

    /// Gives those of `drives` that serve on a node that was alive after this call began. When it returns, the others
    /// are known to be out of reach.
    pub async fn living_among(&self, db: &Db, drives: &BTreeSet<DriveId>) -> BTreeSet<DriveId> {
        let (roll_call, mut budget) = (self.begin_roll_call(), db.retry_budget());
        let known = || {
            let view = self.view();
            let living: BTreeSet<_> =
                drives.iter().copied().filter(|&drive| !view.liveness(drive).is_gone()).collect();
            let nodes = living.iter().filter_map(|&drive| view.node_of(drive));
            (view.have_answered(nodes, roll_call) && living.iter().all(|&drive| view.serves(drive)))
                .then_some(living)
        };
        loop {
            if let Some(living) = known() {
                return living;
            }
            budget.wait().await;
        }
    }

    /// As [`Self::living_among`], for all drives.
    pub async fn living_drives(&self, db: &Db) -> BTreeSet<DriveId> {
        let drives = self.view().drives_with(|state| state != AdminState::Removed);
        self.living_among(db, &BTreeSet::from_iter(drives)).await
    }

    /// Puts roll calls to the node on `link`. One ping answers all that came before it. Ends only if that fails.
    pub async fn call_roll(&self, db: &Db, link: &Link) -> Option<Infallible> {
        let node = self.node_on(link)?;
        let status = self.map.load().node(node).status.clone();
        let (mut asked, mut answered) = (status.lock().asked.subscribe(), RollCall::default());
        loop {
            answered = *asked.wait_for(|&asked| asked > answered).await.ok()?;
            link.call(&Ping(())).await.ok()?;
            let mut status = status.lock();
            status.answered = status.answered.max(answered);
            db.note_progress();
        }
    }
}

impl ClusterView<'_> {
    /// Says whether all of `nodes` serve and have answered. Those that have not are asked.
    pub fn have_answered(&self, nodes: impl IntoIterator<Item = NodeId>, roll_call: RollCall) -> bool {
        let mut have_all = true;
        for id in nodes {
            let node = self.map.node(id).status.lock();
            if *node.asked.borrow() < roll_call {
                node.asked.send_replace(roll_call);
            }
            have_all &=
                node.answered >= roll_call && node.is_up(self.now) && node.losses == node.losses_handled;
        }
        have_all
    }
}
