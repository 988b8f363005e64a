//! The cached copies that an object should have.
//!
//! A wish stays for as long as its reason does, and any current copy in its place meets it. A cached copy that meets
//! no wish is dropped. So a write only has to drop the copies, and eviction takes the wishes with them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fanfs_control::STAGE_NODES_MAX;
use fanfs_layout::{Destination, DriveId, ObjectId, Placement, Tier, Timestamp};
use fanfs_rt::clock;
use fanfs_xdr::{xdr_struct, xdr_union};

use super::{Object, Remote, Replica, Site, Standing};
use crate::cluster::{Cluster, Zone};
use crate::core::Core;
use crate::error::FsError;

/// A drive's order of use is kept so coarsely that it costs at most this many writes a second.
const READS_NOTED_PER_SECOND: u64 = 1000;

xdr_union! {
    #[derive(PartialOrd, Ord)]
    pub enum Place {
        Tier(Tier) = 0,
        Node(String) = 1,
    }

    #[derive(Copy)]
    pub enum Cause {
        Policy = 0,
        /// A client has read it from a bucket.
        Read = 1,
        Staged { until: Timestamp } = 2,
    }
}

xdr_struct! {
    pub struct Wish {
        pub place: Place,
        pub cause: Cause,
    }
}

impl Place {
    pub fn zone(&self) -> Zone<'_> {
        match self {
            Self::Tier(tier) => Zone::of_tier(tier),
            Self::Node(name) => Zone::Node(name),
        }
    }
}

impl Wish {
    pub fn is_met_by(&self, replica: &Replica, cluster: &Cluster) -> bool {
        replica.standing == Standing::Current
            && cluster.lies_in(replica.drive, self.place.zone())
            && cluster.keeps(replica.drive)
    }

    pub fn expiry(&self) -> Option<Timestamp> {
        if let Cause::Staged { until } = self.cause { Some(until) } else { None }
    }
}

/// The places that some copies are in. With hundreds of wishes, it spares comparing each with each.
pub struct Coverage<'a> {
    nodes: BTreeSet<&'a str>,
    /// One of the drives for each tier.
    tiers: BTreeMap<Option<&'a Tier>, DriveId>,
    cluster: &'a Cluster,
}

impl<'a> Coverage<'a> {
    pub fn of(object: &Object, cluster: &'a Cluster) -> Self {
        Self::of_drives(object.drives(Standing::Current), cluster)
    }

    pub fn of_drives(mut drives: Vec<DriveId>, cluster: &'a Cluster) -> Self {
        drives.retain(|&drive| cluster.keeps(drive));
        let nodes = drives.iter().filter_map(|&drive| cluster.node_name_of(drive)).collect();
        Self { nodes, tiers: drives.iter().map(|&drive| (cluster.tier_of(drive), drive)).collect(), cluster }
    }

    pub fn meets(&self, wish: &Wish) -> bool {
        match &wish.place {
            Place::Node(name) => self.nodes.contains(&name[..]),
            Place::Tier(_) => {
                self.tiers.values().any(|&drive| self.cluster.lies_in(drive, wish.place.zone()))
            }
        }
    }
}

impl Object {
    /// None while it may still change.
    pub fn unmet_wishes(&self, cluster: &Cluster) -> Vec<&Wish> {
        if self.wishes.is_empty() || !self.is_sealed() {
            return Vec::new();
        }
        let coverage = Coverage::of(self, cluster);
        self.wishes.iter().filter(|wish| !coverage.meets(wish)).collect()
    }

    pub fn unwished_copies(&self, cluster: &Cluster) -> Vec<DriveId> {
        let (mut nodes, mut tiers) = (BTreeMap::new(), Vec::new());
        for wish in self.wishes.iter() {
            match &wish.place {
                Place::Node(name) => _ = nodes.insert(&name[..], wish),
                Place::Tier(_) => tiers.push(wish),
            }
        }
        self.drives_where(|replica| {
            let own = || cluster.node_name_of(replica.drive).and_then(|name| nodes.get(name));
            !replica.is_durable()
                && !own().into_iter().chain(&tiers).any(|wish| wish.is_met_by(replica, cluster))
        })
    }

    pub fn is_staged_in(&self, place: &Place) -> bool {
        self.wishes.iter().any(|wish| wish.expiry().is_some() && wish.place == *place)
    }

    pub fn first_expiry(&self) -> Option<Timestamp> {
        self.wishes.iter().filter_map(Wish::expiry).min()
    }

    /// Takes on the policy of one of its files.
    pub fn want(&mut self, wanted: &Placement) {
        let mut wanted = if self.is_shared() { self.wanted.for_both(wanted) } else { wanted.clone() };
        // A clone must not call off a move out of an imported source, which may be switched off after that.
        let is_imported = matches!(self.remote, Some(Remote { site: Site::Source(_), .. }));
        if is_imported && self.is_shared() && wanted.destination == Destination::Unset {
            wanted.destination = self.wanted.destination.clone();
        }
        if std::mem::replace(&mut self.wanted, wanted).cache != self.wanted.cache {
            self.renew_policy_wish();
        }
    }

    /// After an eviction, only a use brings it back.
    pub(super) fn renew_policy_wish(&mut self) {
        let wish =
            self.wanted.cache.clone().map(|tier| Wish { place: Place::Tier(tier), cause: Cause::Policy });
        if wish.as_ref().is_none_or(|wish| !self.wishes.contains(wish)) {
            self.wishes.0.retain(|wish| wish.cause != Cause::Policy);
            self.wishes.0.extend(wish);
        }
    }

    /// Of two expiries the later holds, since two jobs may need the same data. False if that is too many places.
    pub fn stage(&mut self, wishes: &[Wish], cluster: &Cluster) -> bool {
        let mut staged: BTreeMap<&Place, &Wish> = BTreeMap::new();
        for wish in self.wishes.iter().chain(wishes).filter(|wish| wish.expiry().is_some()) {
            let latest = staged.entry(&wish.place).or_insert(wish);
            *latest = if wish.expiry() > latest.expiry() { wish } else { latest };
        }
        if staged.len() > STAGE_NODES_MAX {
            return false;
        }
        let others = self.wishes.iter().filter(|wish| wish.expiry().is_none());
        self.wishes = others.chain(staged.into_values()).cloned().collect();
        // Or the rest of a data set would evict the part that is there already.
        let asked = Object { wishes: wishes.iter().cloned().collect(), ..self.clone() };
        let unasked = asked.unwished_copies(cluster);
        for replica in
            self.replicas.0.iter_mut().filter(|it| !it.is_durable() && !unasked.contains(&it.drive))
        {
            replica.cached = Some(clock::paced_now());
        }
        true
    }
}

impl Core {
    /// A client has read the object through `drive`.
    pub fn note_read(&mut self, id: ObjectId, drive: DriveId) -> Result<(), FsError> {
        let Some(mut object) = self.tables.object(id)? else { return Ok(()) };
        let is_in_bucket = matches!(object.remote.as_ref().map(|it| &it.site), Some(Site::Bucket { .. }));
        if object.wanted.cache.is_none() && object.wishes.is_empty() && !is_in_bucket {
            return Ok(());
        }
        let before = object.clone();
        object.renew_policy_wish();
        if is_in_bucket && object.wishes.is_empty() && object.replicas.is_empty() {
            let node = self.cluster.node_name_of(drive).map(|name| Place::Node(name.to_owned()));
            object.wishes.0.extend(node.map(|place| Wish { place, cause: Cause::Read }));
        }
        let grain =
            Duration::from_millis(self.tables.drive_usage(drive)?.objects * 1000 / READS_NOTED_PER_SECOND);
        let now: std::time::SystemTime = clock::paced_now();
        if let Some(read_at) = object.replica_mut(drive).and_then(|replica| replica.cached.as_mut())
            && *read_at < (now - grain.max(Duration::from_secs(1))).into()
        {
            *read_at = now.into();
        }
        if object == before { Ok(()) } else { self.put_object(&mut object).map(drop) }
    }
}
