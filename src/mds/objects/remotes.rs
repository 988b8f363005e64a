//! The buckets and imported sources, and what has lately gone wrong with them.

use std::collections::BTreeMap;
use std::time::Duration;

use fanfs_control::{Bucket, Location, RemoteCopy};
use fanfs_layout::{ClusterId, ObjectId, Tier};
use hashlink::LinkedHashMap;
use tokio::time::Instant;
use tracing::warn;

use super::outages::{Mount, Outage};
use crate::schema::{Object, Site};

/// The mover leaves a site that has failed alone for this long.
const REST: Duration = Duration::from_secs(5);

/// `status` names a site that has failed for this long, unless it answers.
const TROUBLE_KEPT: Duration = Duration::from_secs(120);

/// How long a failure is kept, which is long enough for the client that met a bad copy to come for its error.
const FAILURE_KEPT: Duration = Duration::from_secs(10);

/// The mover leaves a key that was refused alone for this long, and longer for each other one: requests are billed.
const REFUSED_REST: Duration = Duration::from_secs(10);

const REST_PER_REFUSAL: Duration = Duration::from_millis(50);

const FAILURES_MAX: usize = 65_536;

pub struct Remotes {
    cluster: ClusterId,
    buckets: BTreeMap<Tier, Bucket>,
    /// Why each site has not answered, by its name.
    troubles: BTreeMap<String, (Instant, String)>,
    pub(super) outages: BTreeMap<Mount, Outage>,
    failures: LinkedHashMap<ObjectId, Instant>,
    /// The objects whose keys were refused, oldest first, and why.
    refusals: LinkedHashMap<ObjectId, (Instant, String)>,
}

impl Remotes {
    pub fn new(cluster: ClusterId, buckets: BTreeMap<Tier, Bucket>) -> Self {
        Self {
            cluster,
            buckets,
            troubles: BTreeMap::new(),
            outages: BTreeMap::new(),
            failures: LinkedHashMap::new(),
            refusals: LinkedHashMap::new(),
        }
    }

    pub fn buckets(&self) -> &BTreeMap<Tier, Bucket> {
        &self.buckets
    }

    /// Takes new buckets, and forgets the failures, which may have been due to a wrong `url`.
    pub fn set_buckets(&mut self, buckets: BTreeMap<Tier, Bucket>) {
        self.buckets = buckets;
        self.failures.clear();
    }

    pub fn copy_of(&self, object: &Object) -> Option<RemoteCopy> {
        Some(RemoteCopy::at(self.locate(&object.remote.as_ref()?.site, object.id)?, object.length))
    }

    /// Says whether the mover should leave the site alone for now.
    pub fn is_resting(&self, site: &Site, now: Instant) -> bool {
        matches!(site, Site::Bucket { name, .. } if !self.buckets.contains_key(name))
            || !self.troubles.is_empty()
                && self.troubles.get(&site.to_string()).is_some_and(|(at, _)| now < *at + REST)
    }

    pub fn forget_refusal(&mut self, object: ObjectId) {
        self.refusals.remove(&object);
    }

    /// Gives where a remote replica lies, or `None` if its bucket is not in the configuration. Clusters can share a
    /// prefix.
    pub fn locate(&self, site: &Site, object: ObjectId) -> Option<Location> {
        Some(match site {
            Site::Bucket { name, epoch } => Location::Archived {
                bucket: self.buckets.get(name)?.clone(),
                key: format!("{:032x}/{object}-{:016x}", u128::from_be_bytes(self.cluster.0), epoch.0),
            },
            Site::Source(original) => Location::Imported(original.clone()),
        })
    }

    pub fn note_away(&mut self, site: &Site, reason: &str, now: Instant) {
        self.troubles.retain(|_, (at, _)| now < *at + TROUBLE_KEPT);
        if self.troubles.insert(site.to_string(), (now, reason.to_owned())).is_none() {
            warn!("cannot use {site}: {reason:?}");
        }
    }

    pub fn note_answered(&mut self, site: &Site) {
        self.troubles.remove(&site.to_string());
    }

    /// The sites that do not answer, and why.
    pub fn troubles(&self, now: Instant) -> impl Iterator<Item = (&str, &str)> {
        let recent = self.troubles.iter().filter(move |(_, (at, _))| now < *at + TROUBLE_KEPT);
        recent.map(|(site, (_, reason))| (&site[..], &reason[..]))
    }

    pub fn note_failed(&mut self, object: ObjectId, now: Instant) {
        self.failures.insert(object, now);
        while self.failures.len() > FAILURES_MAX
            || self.failures.front().is_some_and(|(_, &at)| now > at + FAILURE_KEPT)
        {
            self.failures.pop_front();
        }
    }

    /// Notes that a bucket has refused the object's key. Nothing is lost, and the rest of the bucket is in order, so
    /// neither the object nor its site is marked.
    pub fn note_refused(&mut self, object: ObjectId, reason: &str, now: Instant) {
        self.note_failed(object, now);
        if self.refusals(now).next().is_none() {
            warn!("cannot read {reason:?}");
        }
        self.refusals.insert(object, (now, reason.to_owned()));
        while self.refusals.len() > FAILURES_MAX
            || self.refusals.front().is_some_and(|(_, it)| !self.is_recent(it.0, now))
        {
            self.refusals.pop_front();
        }
    }

    fn refused_rest(&self) -> Duration {
        REFUSED_REST + REST_PER_REFUSAL * self.refusals.len() as u32
    }

    fn is_recent(&self, refused_at: Instant, now: Instant) -> bool {
        now < refused_at + self.refused_rest() + TROUBLE_KEPT
    }

    /// Gives why objects have lately been refused, the latest first.
    pub fn refusals(&self, now: Instant) -> impl Iterator<Item = &str> {
        let recent = self.refusals.values().rev().take_while(move |(at, _)| self.is_recent(*at, now));
        recent.map(|(_, reason)| &reason[..])
    }

    /// Gives why the object's key was refused when it was last asked for.
    pub fn refusal(&self, object: ObjectId, now: Instant) -> Option<&str> {
        self.refusals.get(&object).filter(|(at, _)| self.is_recent(*at, now)).map(|(_, reason)| &reason[..])
    }

    /// Whether the mover should leave the object's key alone for now.
    pub fn was_just_refused(&self, object: ObjectId, now: Instant) -> bool {
        self.refusals.get(&object).is_some_and(|(at, _)| now < *at + self.refused_rest())
    }

    pub fn forget_failure(&mut self, object: ObjectId) {
        self.failures.remove(&object);
        self.refusals.remove(&object);
    }

    pub fn has_just_failed(&self, object: ObjectId, now: Instant) -> bool {
        self.failures.get(&object).is_some_and(|&at| now < at + FAILURE_KEPT)
    }
}
