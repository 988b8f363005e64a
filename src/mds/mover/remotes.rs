//! Calling on buckets and imported sources, through data servers, and what has lately gone wrong with them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fanfs_control::{Bucket, Location, RemoteCopy, RemoteFault, RemoteOutcome, RemoteTask, Source};
use fanfs_layout::{ClusterId, DataHandle, Epoch, FileId, ObjectId, SegmentIndex, Tier};
use fanfs_rt::rng::HashMap;
use hashlink::LinkedHashMap;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tracing::warn;

use super::sources::Outages;
use crate::MetadataServer;
use crate::cluster::Zone;
use crate::core::Core;
use crate::data::{Object, Site};
use crate::error::{FsError, quoted};

/// For each bucket or source, so that one that hangs leaves the others their turn.
const ERRANDS_PER_SITE: usize = 32;
/// The mover leaves one that has failed alone for this long.
const REST: Duration = Duration::from_secs(5);
/// And `status` names it for this long, unless it answers.
const TROUBLE_KEPT: Duration = Duration::from_secs(120);
/// Long enough for the client that met a bad copy to come for its error.
const FAILURE_KEPT: Duration = Duration::from_secs(10);
/// The mover leaves a key that was refused alone for this long, and longer for each other one: requests are billed.
const REFUSED_REST: Duration = Duration::from_secs(10);
const REST_PER_REFUSAL: Duration = Duration::from_millis(50);
const FAILURES_MAX: usize = 65_536;
/// An errand that any node can run is tried on this many that lack its source.
const NODES_TRIED_MAX: usize = 16;

pub struct Remotes {
    cluster: ClusterId,
    pub buckets: BTreeMap<Tier, Bucket>,
    /// By the site's name.
    troubles: BTreeMap<String, (Instant, String)>,
    pub outages: Outages,
    turns: BTreeMap<String, Arc<Semaphore>>,
    failures: LinkedHashMap<ObjectId, Instant>,
    /// The objects whose keys were refused, oldest first, and why.
    refusals: LinkedHashMap<ObjectId, (Instant, String)>,
    pub(super) uploading: HashMap<ObjectId, Epoch>,
    /// The keys of failed uploads that have been erased once, and when they will be again.
    pub(super) erased_once: HashMap<(ObjectId, Epoch), Instant>,
}

impl fmt::Display for Site {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bucket { name, .. } => write!(out, "bucket {name}"),
            Self::Source(original) => match &original.source {
                Source::Directory(path) => write!(out, "source {}", quoted(path)),
                Source::Prefix(bucket) => write!(out, "source {:?}", bucket.url),
            },
        }
    }
}

impl Site {
    /// Stands for a whole bucket.
    pub fn bucket(name: &Tier) -> Self {
        Self::Bucket { name: name.clone(), epoch: Epoch::default() }
    }
}

impl Remotes {
    pub fn new(cluster: ClusterId, buckets: BTreeMap<Tier, Bucket>) -> Self {
        let (troubles, outages, turns, failures, refusals, uploading, erased_once) = Default::default();
        Self { cluster, buckets, troubles, outages, turns, failures, refusals, uploading, erased_once }
    }

    /// `None` if the bucket is not in the configuration. Clusters can share a prefix.
    pub(super) fn locate(&self, site: &Site, object: ObjectId) -> Option<Location> {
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

    pub(super) fn note_answered(&mut self, site: &Site) {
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

    /// Nothing is lost, and the rest of the bucket is in order, so neither the object nor its site is marked.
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

    /// Why objects have lately been refused, the latest first.
    pub fn refusals(&self, now: Instant) -> impl Iterator<Item = &str> {
        let recent = self.refusals.values().rev().take_while(move |(at, _)| self.is_recent(*at, now));
        recent.map(|(_, reason)| &reason[..])
    }

    /// Why the object's key was refused when it was last asked for.
    pub fn refusal(&self, object: ObjectId, now: Instant) -> Option<&str> {
        self.refusals.get(&object).filter(|(at, _)| self.is_recent(*at, now)).map(|(_, reason)| &reason[..])
    }

    /// Whether the mover should leave the object's key alone for now.
    pub(super) fn was_just_refused(&self, object: ObjectId, now: Instant) -> bool {
        self.refusals.get(&object).is_some_and(|(at, _)| now < *at + self.refused_rest())
    }

    pub fn forget_failure(&mut self, object: ObjectId) {
        self.failures.remove(&object);
        self.refusals.remove(&object);
    }

    pub fn has_just_failed(&self, object: ObjectId, now: Instant) -> bool {
        self.failures.get(&object).is_some_and(|&at| now < at + FAILURE_KEPT)
    }

    pub(super) fn is_uploading(&self, object: ObjectId) -> bool {
        self.uploading.contains_key(&object)
    }
}

impl Core {
    pub fn set_buckets(&mut self, buckets: BTreeMap<Tier, Bucket>) {
        self.mover.remotes.buckets = buckets;
        // They may have been due to a wrong `url`.
        self.mover.remotes.failures.clear();
        self.mover.wake();
    }

    pub fn remote_copy(&self, object: &Object) -> Option<RemoteCopy> {
        let location = self.mover.remotes.locate(&object.remote.as_ref()?.site, object.id)?;
        Some(RemoteCopy::at(location, object.length))
    }

    /// Whether the mover should leave it alone for now.
    pub(super) fn is_resting(&self, site: &Site) -> bool {
        let Remotes { buckets, troubles, .. } = &self.mover.remotes;
        matches!(site, Site::Bucket { name, .. } if !buckets.contains_key(name))
            || !troubles.is_empty()
                && troubles.get(&site.to_string()).is_some_and(|(at, _)| self.now < *at + REST)
    }

    pub(super) fn takes_uploads(&self, bucket: &Tier) -> bool {
        !self.is_resting(&Site::bucket(bucket))
    }
}

/// Who runs an errand.
#[derive(Clone, Copy)]
pub(super) enum Runner {
    Holder(DataHandle),
    /// Any node will do. This spreads them.
    Any(ObjectId),
}

impl MetadataServer {
    /// The inner error is that the site's copy is bad or refused. If the site is away, the outer one is `Wait`.
    pub(super) async fn send_remote(
        &self,
        site: &Site,
        runner: Runner,
        errand: &RemoteTask,
    ) -> Result<Result<(), RemoteFault>, FsError> {
        let new_turns = || Arc::new(Semaphore::new(ERRANDS_PER_SITE));
        let turns = self.lock().mover.remotes.turns.entry(site.to_string()).or_insert_with(new_turns).clone();
        let _turn = turns.acquire().await;
        let link = |core: &mut Core| {
            let drive = match runner {
                _ if core.is_resting(site) => return Err(FsError::Wait),
                Runner::Holder(handle) => handle.drive,
                Runner::Any(object) => {
                    let spot = (FileId(object.0), SegmentIndex::FIRST);
                    let any = || core.cluster.any_drive(Zone::Default, spot, core.now);
                    core.drive_with_site(site, Zone::Default, spot).map_or_else(any, Ok)?
                }
            };
            core.cluster.link_to(drive, core.now)
        };
        let mut nodes_tried = 0;
        let outcome = loop {
            let link = self.transact(link).0?;
            let outcome = link.call(errand).await.map_err(|_| FsError::Wait)?;
            let RemoteOutcome::Remote(RemoteFault::Away { reason }) = &outcome else { break outcome };
            let has_other_node = self.lock().note_site_away(site, &link, reason);
            nodes_tried += 1;
            if !has_other_node || matches!(runner, Runner::Holder(_)) || nodes_tried == NODES_TRIED_MAX {
                break outcome;
            }
        };
        match (outcome, runner) {
            (RemoteOutcome::Done, _) => {
                self.lock().mover.remotes.note_answered(site);
                Ok(Ok(()))
            }
            (RemoteOutcome::Remote(RemoteFault::Away { .. }), _) => Err(FsError::Wait),
            (RemoteOutcome::Remote(fault), _) => Ok(Err(fault)),
            (RemoteOutcome::Local(outcome), Runner::Holder(handle)) => {
                self.heed(&[handle], outcome).await.and(Err(FsError::Wait))
            }
            (RemoteOutcome::Local(_), Runner::Any(_)) => Err(FsError::Wait),
        }
    }

    /// Has an object's remote copy read or checked, and records what that shows. The error is `Io` if it is bad
    /// or refused.
    pub(super) async fn consult_remote(
        &self,
        object: &Object,
        runner: Runner,
        errand: impl FnOnce(RemoteCopy) -> RemoteTask,
    ) -> Result<(), FsError> {
        let remote = object.remote.as_ref().ok_or(FsError::Io)?;
        // Nothing can be learnt about a bucket that is not in the configuration.
        let errand = errand(self.transact(|core| core.reachable_copy(object)).0?.ok_or(FsError::Wait)?);
        let Err(fault) = self.send_remote(&remote.site, runner, &errand).await? else {
            self.lock().mover.remotes.refusals.remove(&object.id);
            return Ok(());
        };
        let note = |core: &mut Core| match core.tables.object(object.id)?.and_then(|it| it.remote) {
            Some(now) if now.site == remote.site => core.note_remote_fault(object.id, &fault),
            _ => Err(FsError::Stale),
        };
        self.durably(note).await.and(Err(FsError::Io))
    }
}
