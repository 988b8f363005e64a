//! What is still to happen to an object, and what keeps that from happening, in words for `info` and `status`.

use fanfs_layout::Destination;

use super::plan::{room_for_cached, room_for_durable};
use crate::cluster::{ClusterView, Zone};
use crate::fs::Tx;
use crate::objects::{Goal, serving_replicas, unmet_requests, zone_of};
use crate::schema::{CacheRequest, Object, Priority, Site};

/// Gives what is still to happen to the object.
pub fn pending(tx: &Tx, object: &Object) -> Vec<String> {
    let goal = Goal::of(object);
    let target = match &object.wanted.destination {
        Destination::Bucket(bucket) if object.is_sealed() => format!("bucket {bucket}"),
        destination => Zone::for_writing(destination).to_string(),
    };
    let durable = match object.priority {
        Some(Priority::OneCopy | Priority::TwoCopies | Priority::ThreeCopies) => {
            Some(format!("make up {} copies", goal.copies))
        }
        Some(Priority::Undrained) => Some(format!("drain to {target}")),
        Some(Priority::Misplaced) if goal.copies == 0 => Some("drop copies".to_owned()),
        Some(Priority::Misplaced) => Some(format!("settle in {target}")),
        Some(Priority::Uncached | Priority::Unstaged | Priority::Lost) | None => None,
    };
    let cached = unmet_requests(object, &tx.cluster())
        .into_iter()
        .map(|request| format!("cache on {}", zone_of(&request.target)));
    let obstacle = placing_obstacle(tx, object).map(|obstacle| format!("blocked: {obstacle}"));
    durable.into_iter().chain(cached).chain(obstacle).collect()
}

/// Says why no drive of `zone` can take a copy.
pub fn lack_in(cluster: &ClusterView, zone: Zone) -> String {
    if cluster.has_drives_in(zone) {
        format!("{zone} has no drive that serves, has room and would add a copy")
    } else {
        format!("there is no {zone}")
    }
}

fn site_obstacle(tx: &Tx, site: &Site) -> Option<String> {
    let remotes = tx.fs().objects().remotes();
    if matches!(site, Site::Bucket { name, .. } if !remotes.buckets().contains_key(name)) {
        return Some(format!("{site} is not in the configuration"));
    }
    let name = site.to_string();
    remotes.troubles(tx.now()).any(|(other, _)| other == name).then(|| format!("{site} does not answer"))
}

fn source_obstacle(tx: &Tx, object: &Object) -> Option<String> {
    let is_refused = || tx.fs().objects().remotes().refusal(object.id, tx.now()).is_some();
    match object.sound_site() {
        _ if object.priority == Some(Priority::Lost) => Some("no good copy is left".to_owned()),
        _ if !serving_replicas(object, &tx.cluster()).is_empty() => None,
        Some(site) if is_refused() => Some(format!("{site} refuses its key, which may have to be restored")),
        Some(site) => site_obstacle(tx, site),
        None => object.is_sealed().then(|| "no drive with a copy serves".to_owned()),
    }
}

/// Says what keeps a cache request from being met.
pub fn obstacle_to(tx: &Tx, object: &Object, request: &CacheRequest) -> Option<String> {
    source_obstacle(tx, object).or_else(|| {
        let (cluster, is_arriving) = (tx.cluster(), tx.fs().objects().claims().is_busy(object.id));
        (!is_arriving && room_for_cached(&cluster, object, request).is_none())
            .then(|| lack_in(&cluster, zone_of(&request.target)))
    })
}

/// Says what keeps the object from being placed as policy asks. It leaves out the lack of a failure domain for a
/// missing copy, which has a warning of its own.
pub fn placing_obstacle(tx: &Tx, object: &Object) -> Option<String> {
    let (priority, goal, cluster) = (object.priority?, Goal::of(object), tx.cluster());
    let bucket_obstacle = || site_obstacle(tx, &Site::bucket(goal.upload?));
    if let Some(obstacle) = source_obstacle(tx, object).or_else(bucket_obstacle) {
        return Some(obstacle);
    }
    let mut settled = object.durable_drives();
    settled.retain(|&drive| cluster.keeps(drive) && cluster.lies_in(drive, goal.zone));
    let zone = Zone::for_writing(&object.wanted.destination);
    let is_moving =
        matches!(priority, Priority::Undrained | Priority::Misplaced) && settled.len() < goal.copies;
    let is_uploading = goal.upload.is_some() && !settled.is_empty();
    if is_moving && !is_uploading && room_for_durable(&cluster, object, zone, &settled).is_none() {
        return Some(lack_in(&cluster, zone));
    }
    unmet_requests(object, &cluster).into_iter().find_map(|request| obstacle_to(tx, object, request))
}
