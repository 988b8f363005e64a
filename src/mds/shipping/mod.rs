//! The copy of an embedded store on a drive in another failure domain.
//!
//! This is log shipping from one writer. A [`stream`] sends an image of the store and then every commit to one drive,
//! and the [`shipper`] decides which stream's answers count. There is no election: `fanfs recover` reads the copy back,
//! and the notices on all drives tell it which copy is complete.

mod shipper;
mod state;
mod stream;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use fanfs_control::reports::MetadataCopyReport;
use fanfs_control::{
    CommitNumber, CopyNotice, HeldCopy, HeldMetadata, Join, JoiningDrive, Lineage, Link, LogPosition,
    PostNotice, Serial,
};
use fanfs_layout::{DriveId, Term};
use fanfs_store::CommitLog;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::shipper::Shipper;
use self::state::{CopyState, Offer};
use crate::cluster::ClusterView;
use crate::error::FsError;
use crate::fs::FileSystem;
use crate::schema::{ORIGIN, Origin};
use crate::txn::Txn;

const TICK: Duration = Duration::from_millis(250);
/// How long an entry may go unanswered before a replica is begun on another node.
const LAG_MAX: Duration = Duration::from_secs(1);
const NOTICE_TIMEOUT: Duration = Duration::from_millis(1500);

/// Gives the store a new lineage.
pub fn begin_lineage(txn: &mut Txn, knows_until: Serial) -> Origin {
    let origin = Origin { lineage: Lineage(rand::random()), knows_until };
    txn.put(&ORIGIN.at(()), &origin);
    origin
}

/// Takes the notice from the drives of a node that joins. It stands in for [`Shipping::pass_notice_on`] where the store
/// is in a database, and so has no copy.
pub async fn withdraw_notice(link: &Link) {
    let _ = timeout(NOTICE_TIMEOUT, link.call(&PostNotice(None))).await;
}

/// Turns this term's commit numbers into positions, and back.
#[derive(Clone, Copy)]
struct Positions {
    term: Term,
    lineage: Lineage,
    /// The last commit of the term before.
    start: CommitNumber,
}

impl Positions {
    fn of(self, commit: CommitNumber) -> LogPosition {
        let term = if commit > self.start { self.term } else { Term(self.term.0 - 1) };
        LogPosition { term, commit, lineage: self.lineage }
    }

    /// Gives `None` unless this store has made that very commit.
    fn commit_at(self, position: LogPosition) -> Option<CommitNumber> {
        (position == self.of(position.commit)).then_some(position.commit)
    }
}

/// The copy of the store, as joins, `status` and the shipper share it.
pub struct Shipping {
    fs: Arc<FileSystem>,
    log: CommitLog,
    origin: Origin,
    positions: Positions,
    state: Mutex<CopyState>,
    wake: Arc<Notify>,
}

impl Shipping {
    /// Reads the store's origin, or gives it one. `start` is the last commit before this term.
    pub async fn load(
        fs: Arc<FileSystem>,
        (log, start): (CommitLog, CommitNumber),
        failure_domain: &str,
    ) -> Result<Self, FsError> {
        let term = fs.volume().term;
        let first_serial = Serial { term, count: 0 };
        let origin = fs
            .attempt(|tx| match tx.get_for_update(&ORIGIN.at(()))? {
                Some(origin) => Ok(origin),
                None => Ok(begin_lineage(tx, first_serial)),
            })
            .await?;
        Ok(Self {
            fs,
            log,
            origin,
            positions: Positions { term, lineage: origin.lineage, start },
            state: CopyState::new(origin.lineage, first_serial, failure_domain).into(),
            wake: Arc::default(),
        })
    }

    /// Runs `body` on the state and the cluster. The view is taken under the lock, so it is never older than the one
    /// by which the state was last changed.
    fn with<T>(&self, body: impl FnOnce(&mut CopyState, &ClusterView) -> T) -> T {
        let mut state = self.state.lock();
        body(&mut state, &self.fs.cluster().view())
    }

    /// Finds out whether a copy is wanted, and has commits wait for it from the moment that it is.
    fn review_domains(&self) -> bool {
        self.with(|state, cluster| {
            let was_wanted = state.is_wanted;
            state.is_wanted = cluster.has_drive_outside(&state.failure_domain);
            if state.is_wanted && !was_wanted {
                self.log.require_copy();
            }
            state.is_wanted
        })
    }

    /// Must come once the term is stored here, and before anything is served.
    pub fn begin(&self) {
        if !self.review_domains() {
            self.state.lock().issue_notice(None);
        }
    }

    /// Keeps the copy up to date. It must go on until the term's last commit has been acknowledged.
    pub async fn run(self: Arc<Self>) -> Infallible {
        let mut shipper = Shipper::new(&self);
        loop {
            shipper.round().await;
            let _ = timeout(TICK, self.wake.notified()).await;
        }
    }

    pub fn set_failure_domain(&self, failure_domain: &str) {
        failure_domain.clone_into(&mut self.state.lock().failure_domain);
    }

    /// Makes a commit, and returns once the copy has that or has been given up. The copy then has this term, which a
    /// recovered store could otherwise use again.
    pub async fn copy_term(&self) {
        let _ = self
            .fs
            .commit(|tx| {
                tx.put(&ORIGIN.at(()), &self.origin);
                Ok(())
            })
            .await;
    }

    /// Returns once the copy has kept one commit waiting for long. A server that stops then closes the store, which
    /// commits the rest; nobody has been told of those.
    pub async fn await_held_commit(&self) {
        loop {
            let before = self.log.held();
            sleep(LAG_MAX).await;
            if before.is_some() && before == self.log.held() {
                return;
            }
        }
    }

    /// Gives a node that joins the latest notice, before its drives act on any commit.
    pub async fn pass_notice_on(&self, link: &Link) {
        // The first node of a second failure domain is ready only once it has the copy. Its join may have been
        // committed just before that made a copy required, so another commit waits in its place.
        let lacks_copy = self.log.is_copy_required() && self.state.lock().current.is_none();
        if lacks_copy {
            self.copy_term().await;
        }
        let notice = self.state.lock().notice.clone();
        if notice.is_some() {
            let _ = timeout(NOTICE_TIMEOUT, link.call(&PostNotice(notice))).await;
        }
    }

    /// Waits for the copy to leave drives that are being drained. Gives false if it has nowhere to go.
    pub async fn await_copy_off(&self, drives: &[DriveId]) -> bool {
        let mut has_had_a_round = false;
        loop {
            let (current, upcoming) = self.with(|state, _| (state.current, state.upcoming));
            if current.is_none_or(|drive| !drives.contains(&drive)) {
                return true;
            }
            if has_had_a_round && upcoming == current {
                return false;
            }
            sleep(2 * TICK).await;
            has_had_a_round = true;
        }
    }

    /// Says whether a drive shows that commits were made which this store lacks.
    pub fn is_behind(&self, held: &HeldMetadata) -> bool {
        let Origin { lineage, knows_until } = self.origin;
        let Positions { term, start, .. } = self.positions;
        let last_serial = self.state.lock().last_serial;
        // A copy may have the one commit that the store was making as it crashed.
        let is_ahead = |HeldCopy { end, .. }: &HeldCopy| {
            end.lineage == lineage && end.term < term && end.commit.0 > start.0.saturating_add(1)
        };
        let is_unknown = |notice: &CopyNotice| {
            notice.issued > if notice.lineage == lineage { last_serial } else { knows_until }
        };
        held.copies.iter().any(is_ahead) || held.notice.as_ref().is_some_and(is_unknown)
    }

    /// Notes the drives of a node that has been admitted, once the cluster's map has them. `drives` are the ids of those
    /// in `join`.
    pub fn note_join(&self, join: &Join, drives: &[DriveId], link: &Link) {
        let offer =
            |drive: &JoiningDrive| Offer { link: link.clone(), copies: drive.metadata.copies.to_vec() };
        self.state.lock().offers.extend(drives.iter().copied().zip(join.drives.iter().map(offer)));
        self.review_domains();
        self.wake.notify_one();
    }

    pub fn report(&self) -> MetadataCopyReport {
        self.with(|state, cluster| state.report(cluster))
    }
}
