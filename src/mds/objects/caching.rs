//! The cached copies that an object should have.
//!
//! A cache request stays for as long as its reason does, and any current replica in its target meets it. A cached copy
//! that meets no request is dropped. So a write only has to drop the copies, and eviction takes the requests with them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fanfs_control::STAGE_NODES_MAX;
use fanfs_layout::{Destination, DriveId, ObjectId, Placement, Tier};
use fanfs_rt::clock;

use super::Objects;
use super::indexes::drive_usage;
use crate::cluster::{ClusterView, Zone};
use crate::error::FsError;
use crate::schema::{CacheRequest, CacheTarget, Cause, Object, Remote, Replica, ReplicaState, Site};

/// A drive's order of use is kept so coarsely that it costs at most this many writes a second.
const READS_NOTED_PER_SECOND: u64 = 1000;

pub fn zone_of(target: &CacheTarget) -> Zone<'_> {
    match target {
        CacheTarget::Tier(tier) => Zone::of_tier(tier),
        CacheTarget::Node(name) => Zone::Node(name),
    }
}

/// Says whether `replica` meets `request`.
pub fn meets_request(replica: &Replica, request: &CacheRequest, cluster: &ClusterView) -> bool {
    replica.state == ReplicaState::Current
        && cluster.lies_in(replica.drive, zone_of(&request.target))
        && cluster.keeps(replica.drive)
}

/// The places that some copies are in. With hundreds of requests, it spares comparing each with each.
pub struct Coverage<'a> {
    nodes: BTreeSet<&'a str>,
    /// One of the drives for each tier.
    tiers: BTreeMap<Option<&'a Tier>, DriveId>,
    cluster: &'a ClusterView<'a>,
}

impl<'a> Coverage<'a> {
    pub fn of(object: &Object, cluster: &'a ClusterView<'a>) -> Self {
        Self::of_drives(object.drives(ReplicaState::Current), cluster)
    }

    pub fn of_drives(mut drives: Vec<DriveId>, cluster: &'a ClusterView<'a>) -> Self {
        drives.retain(|&drive| cluster.keeps(drive));
        let nodes = drives.iter().filter_map(|&drive| cluster.node_name_of(drive)).collect();
        Self { nodes, tiers: drives.iter().map(|&drive| (cluster.tier_of(drive), drive)).collect(), cluster }
    }

    pub fn meets(&self, request: &CacheRequest) -> bool {
        match &request.target {
            CacheTarget::Node(name) => self.nodes.contains(&name[..]),
            CacheTarget::Tier(_) => {
                self.tiers.values().any(|&drive| self.cluster.lies_in(drive, zone_of(&request.target)))
            }
        }
    }
}

/// Gives the requests that no replica meets. There are none while the object may still change.
pub fn unmet_requests<'o>(object: &'o Object, cluster: &ClusterView) -> Vec<&'o CacheRequest> {
    if object.cache_requests.is_empty() || !object.is_sealed() {
        return Vec::new();
    }
    let coverage = Coverage::of(object, cluster);
    object.cache_requests.iter().filter(|request| !coverage.meets(request)).collect()
}

pub fn unrequested_copies(object: &Object, cluster: &ClusterView) -> Vec<DriveId> {
    let (mut nodes, mut tiers) = (BTreeMap::new(), Vec::new());
    for request in object.cache_requests.iter() {
        match &request.target {
            CacheTarget::Node(name) => _ = nodes.insert(&name[..], request),
            CacheTarget::Tier(_) => tiers.push(request),
        }
    }
    object.drives_where(|replica| {
        let own = || cluster.node_name_of(replica.drive).and_then(|name| nodes.get(name));
        !replica.is_durable()
            && !own().into_iter().chain(&tiers).any(|request| meets_request(replica, request, cluster))
    })
}

/// Has the object take on the policy of one of its files.
pub fn take_on_policy(object: &mut Object, wanted: &Placement) {
    let mut wanted = if object.is_shared() { object.wanted.for_both(wanted) } else { wanted.clone() };
    // A clone must not call off a move out of an imported source, which may be switched off after that.
    let is_imported = matches!(object.remote, Some(Remote { site: Site::Source(_), .. }));
    if is_imported && object.is_shared() && wanted.destination == Destination::Unset {
        wanted.destination = object.wanted.destination.clone();
    }
    if std::mem::replace(&mut object.wanted, wanted).cache != object.wanted.cache {
        renew_policy_request(object);
    }
}

/// Brings the request of the object's policy back, which after an eviction only a use does.
pub fn renew_policy_request(object: &mut Object) {
    let request = object
        .wanted
        .cache
        .clone()
        .map(|tier| CacheRequest { target: CacheTarget::Tier(tier), cause: Cause::Policy });
    if request.as_ref().is_none_or(|request| !object.cache_requests.contains(request)) {
        object.cache_requests.0.retain(|request| request.cause != Cause::Policy);
        object.cache_requests.0.extend(request);
    }
}

/// Adds requests for staging, and says whether the object can have so many. Of two expiries the later holds, since
/// two jobs may need the same data.
pub fn stage(object: &mut Object, requests: &[CacheRequest], cluster: &ClusterView) -> bool {
    let mut staged: BTreeMap<&CacheTarget, &CacheRequest> = BTreeMap::new();
    for request in object.cache_requests.iter().chain(requests).filter(|request| request.expiry().is_some()) {
        let latest = staged.entry(&request.target).or_insert(request);
        *latest = if request.expiry() > latest.expiry() { request } else { latest };
    }
    if staged.len() > STAGE_NODES_MAX {
        return false;
    }
    let others = object.cache_requests.iter().filter(|request| request.expiry().is_none());
    object.cache_requests = others.chain(staged.into_values()).cloned().collect();
    // Or the rest of a data set would evict the part that is there already.
    let asked = Object { cache_requests: requests.iter().cloned().collect(), ..object.clone() };
    let unasked = unrequested_copies(&asked, cluster);
    for replica in object.replicas.0.iter_mut().filter(|it| !it.is_durable() && !unasked.contains(&it.drive))
    {
        replica.cached = Some(clock::paced_now());
    }
    true
}

impl Objects<'_, '_> {
    /// Notes that a client has read the object through `drive`.
    pub fn note_read(&mut self, id: ObjectId, drive: DriveId) -> Result<(), FsError> {
        let Some(before) = self.txn.find_object(id)? else { return Ok(()) };
        let is_in_bucket = matches!(before.remote.as_ref().map(|it| &it.site), Some(Site::Bucket { .. }));
        if before.wanted.cache.is_none() && before.cache_requests.is_empty() && !is_in_bucket {
            return Ok(());
        }
        let mut object = Object::clone(&before);
        renew_policy_request(&mut object);
        if is_in_bucket
            && object.cache_requests.is_empty()
            && object.replicas.is_empty()
            && let Some(node) = self.cluster.node_name_of(drive)
        {
            object
                .cache_requests
                .0
                .push(CacheRequest { target: CacheTarget::Node(node.to_owned()), cause: Cause::Read });
        }
        let grain =
            Duration::from_millis(drive_usage(self.txn, drive)?.objects * 1000 / READS_NOTED_PER_SECOND);
        let now: std::time::SystemTime = clock::paced_now();
        if let Some(read_at) = object.replica_mut(drive).and_then(|replica| replica.cached.as_mut())
            && *read_at < (now - grain.max(Duration::from_secs(1))).into()
        {
            *read_at = now.into();
        }
        if object == *before { Ok(()) } else { self.store(object) }
    }
}
