//! What a join grants, and the lease under which it may be used.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fanfs_control::usage::Recorder;
use fanfs_control::{Complaint, Link, Request};
use fanfs_layout::{DataHandle, DriveId, Epoch, HandleKey, ObjectId, Term};
use fanfs_rt::rng::HashMap;
use fanfs_rt::watch;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::disk::Disk;
use super::drive::{Drive, DriveError};
use super::pacing::Pacing;
use super::reads::ReadLog;
use super::remote::Gateway;

/// The most questions in flight: half of the calls that a link carries at a time, so that heartbeats always get
/// through.
const QUESTIONS_MAX: usize = 256;
/// The time after which a writer's address is reported again, since it may pass to another machine.
const INTRODUCTION_INTERVAL: Duration = Duration::from_secs(600);

/// The calls to the metadata server that clients' calls give rise to.
pub struct Questions(Semaphore);

impl Default for Questions {
    fn default() -> Self {
        Self(Semaphore::new(QUESTIONS_MAX))
    }
}

/// The addresses whose writers the metadata server has lately been told of.
pub struct Introductions(Pacing<(IpAddr, Term)>);

impl Default for Introductions {
    fn default() -> Self {
        Self(Pacing::new(INTRODUCTION_INTERVAL))
    }
}

impl Introductions {
    /// Whether the metadata server is to be told of this address now. A handle of an earlier term names no writer that
    /// the metadata server knows, so it does not count for this one.
    pub fn is_due(&self, address: IpAddr, granted_at: Epoch) -> bool {
        self.0.is_due((address, granted_at.term()))
    }
}

/// What the node serves under. It lasts as long as one link to the metadata server.
pub struct Session<D: Disk> {
    pub link: Link,
    pub questions: Questions,
    pub introductions: Introductions,
    pub key: HandleKey,
    pub floor: Floor,
    /// For each drive, the epoch of its last restart. A writer with an older handle is redirected, and so hears of it.
    pub write_floors: HashMap<DriveId, Epoch>,
    pub recorder: Arc<Recorder>,
    pub gateway: Arc<Gateway>,
    pub reads: ReadLog,
    pub drives: HashMap<DriveId, Arc<Drive<D>>>,
}

impl<D: Disk> Session<D> {
    /// Asks the metadata server, and returns `None` if the link is lost.
    pub async fn ask<R: Request>(&self, request: &R) -> Option<R::Reply> {
        let _permit = self.questions.0.acquire().await;
        self.link.call(request).await.ok()
    }

    /// Sends a complaint. If the link is lost, the client's retry brings the matter up again.
    pub async fn complain(&self, complaint: Complaint) {
        self.ask(&complaint).await;
    }

    /// Tells the metadata server if `error` shows that this copy is bad.
    pub async fn report(&self, drive: DriveId, object: ObjectId, error: &DriveError) {
        if error.is_damage() {
            self.complain(Complaint::Damaged { object, drive }).await;
        }
    }
}

/// The epochs below which this node refuses handles, whatever their objects.
pub struct Floor {
    /// The epoch below which handles are from a term whose clients have had their time to notice that it is over.
    term: AtomicU64,
    /// The epoch below which a client's handle may belong to an export that the client has lost. The metadata server
    /// decides, when a reader asks for a new layout or a writer is redirected.
    revoked: AtomicU64,
}

impl Floor {
    pub fn new(epoch: Epoch) -> Self {
        Self { term: epoch.0.into(), revoked: 0.into() }
    }

    pub fn raise(&self, epoch: Epoch) {
        self.term.fetch_max(epoch.0, Ordering::SeqCst);
    }

    pub fn revoke_below(&self, epoch: Epoch) {
        self.revoked.fetch_max(epoch.0, Ordering::SeqCst);
    }

    pub fn refuses(&self, epoch: Epoch) -> bool {
        epoch.0 < self.term.load(Ordering::SeqCst)
    }

    /// Whether what a client was given at `granted_at` under `handle` needs asking for again. The writers of an earlier
    /// term are left to that term's end, since the metadata server could not tell the healthy ones.
    pub fn has_revoked(&self, handle: &DataHandle, granted_at: Epoch) -> bool {
        let revoked = Epoch(self.revoked.load(Ordering::SeqCst));
        granted_at < revoked && (handle.writer.is_none() || handle.epoch.term() == revoked.term())
    }

    /// Whether the READs of an earlier term's writer have to wait for that term's end. A refusal would cancel its
    /// WRITEs.
    pub fn delays_reads(&self, handle: &DataHandle) -> bool {
        let revoked = Epoch(self.revoked.load(Ordering::SeqCst));
        handle.writer.is_some() && handle.epoch.term().0 < revoked.term().0 && !self.refuses(handle.epoch)
    }
}

struct Grant<D: Disk> {
    session: Arc<Session<D>>,
    until: Instant,
}

pub struct LeaseKeeper<D: Disk>(watch::Sender<Option<Grant<D>>>);

impl<D: Disk> Default for LeaseKeeper<D> {
    fn default() -> Self {
        Self(watch::Sender::default())
    }
}

impl<D: Disk> LeaseKeeper<D> {
    pub fn grant(&self, session: Arc<Session<D>>, until: Instant) {
        self.0.send_replace(Some(Grant { session, until }));
    }

    pub fn revoke(&self) {
        self.0.send_replace(None);
    }

    pub fn current(&self) -> Option<Arc<Session<D>>> {
        self.0
            .borrow()
            .as_ref()
            .filter(|grant| Instant::now() < grant.until)
            .map(|grant| grant.session.clone())
    }

    pub async fn wait(&self) -> Arc<Session<D>> {
        let mut grants = self.0.subscribe();
        loop {
            if let Some(session) = self.current() {
                return session;
            }
            // The sender is `self`, so this cannot fail.
            let _ = grants.changed().await;
        }
    }
}
