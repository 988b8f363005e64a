//! How urgently an object needs the mover.

use fanfs_layout::{Destination, DriveId};

use super::caching::{unmet_requests, unrequested_copies};
use super::goal::Goal;
use crate::cluster::ClusterView;
use crate::schema::{Cause, Object, Priority, ReplicaState};

/// Gives the first of `drives` in each failure domain.
pub fn one_per_domain(cluster: &ClusterView, drives: impl IntoIterator<Item = DriveId>) -> Vec<DriveId> {
    let mut chosen = Vec::new();
    for drive in drives {
        if !chosen.iter().any(|&other| cluster.share_a_domain(drive, other)) {
            chosen.push(drive);
        }
    }
    chosen
}

/// Gives `None` if the object is as it should be.
pub fn priority_of(object: &Object, cluster: &ClusterView) -> Option<Priority> {
    let (goal, is_remote) = (Goal::of(object), object.sound_site().is_some());
    let good =
        one_per_domain(cluster, object.durable_drives().into_iter().filter(|&drive| cluster.counts(drive)));
    let is_held = || object.replicas.iter().any(|it| it.has_acknowledged_bytes() && cluster.counts(it.drive));
    let is_in_place = || {
        (good.len(), object.replicas.iter().filter(|it| it.is_durable()).count())
            == (goal.copies, goal.copies)
            && good.iter().all(|&drive| cluster.keeps(drive) && cluster.lies_in(drive, goal.zone))
            && goal.upload.is_none()
            && !goal.leaves_remote
    };
    Some(match good.len() {
        _ if object.references == 0 => Priority::Misplaced,
        0 if !is_remote && !is_held() => Priority::Lost,
        _ if is_in_place() => return priority_of_caches(object, cluster),
        _ if object.is_undrained && !is_remote => Priority::Undrained,
        count if count >= goal.copies || is_remote => Priority::Misplaced,
        0 | 1 => Priority::OneCopy,
        2 => Priority::TwoCopies,
        _ => Priority::ThreeCopies,
    })
}

fn priority_of_caches(object: &Object, cluster: &ClusterView) -> Option<Priority> {
    let lacking = unmet_requests(object, cluster).into_iter();
    let priority = lacking
        .map(|request| if request.cause == Cause::Policy { Priority::Uncached } else { Priority::Unstaged })
        .min();
    let is_stray =
        |&drive: &DriveId| object.replica(drive).is_some_and(|it| it.state == ReplicaState::Current);
    match unrequested_copies(object, cluster) {
        copies if copies.iter().any(is_stray) => Some(Priority::Misplaced),
        // One that is arriving keeps the object listed, in case of a crash.
        copies => priority.or((!copies.is_empty()).then_some(Priority::Unstaged)),
    }
}

/// Whether the object has all that policy gives one that is being written. That is no cached copy, and for a bucket
/// it is the copies on drives from which the upload will be made.
pub fn has_durable_copies(object: &Object, cluster: &ClusterView) -> bool {
    let kept = object.durable_drives().into_iter().filter(|&drive| cluster.counts(drive));
    matches!(object.priority, None | Some(Priority::Uncached | Priority::Unstaged))
        || matches!(object.wanted.destination, Destination::Bucket(_))
            && one_per_domain(cluster, kept).len() >= Goal::of(object).copies
}
