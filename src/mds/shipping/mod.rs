//! The copy of an embedded store on a drive in another failure domain.
//!
//! This is log shipping from one writer. A [`stream`] sends an image of the store and then every commit to one drive,
//! and the [`shipper`] decides which stream's answers count. There is no election: `fanfs recover` reads the copy back,
//! and the notices on all drives tell it which copy is complete.

mod shipper;
mod stream;

use std::collections::BTreeMap;
use std::sync::Arc;

use fanfs_control::reports::{MetadataCopyReport, MetadataCopyState};
use fanfs_control::{
    CommitNumber, CopyNotice, CurrentCopy, HeldCopy, HeldMetadata, Join, Lineage, Link, LogPosition, Serial,
};
use fanfs_layout::{DriveId, Term};
use fanfs_store::CommitLog;
use fanfs_xdr::xdr_struct;
use tokio::sync::Notify;

use super::cluster::Cluster;
use super::error::FsError;
use super::tables::{Table, Tables};

xdr_struct! {
    /// Where a store comes from. `restore` drops this row, and `recover` writes it anew.
    #[derive(Copy)]
    pub struct Origin {
        lineage: Lineage,
        /// A drive with a later notice of another lineage has served a store of which this one knows nothing.
        knows_until: Serial,
    }
}

impl Origin {
    pub fn begin(tables: &mut Tables, knows_until: Serial) -> Self {
        let origin = Self { lineage: Lineage(rand::random()), knows_until };
        origin.store(tables);
        origin
    }

    fn store(&self, tables: &mut Tables) {
        tables.put(&Table::Origin.key(), self);
    }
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

    /// `None` unless this store has made that very commit.
    fn commit_at(self, position: LogPosition) -> Option<CommitNumber> {
        (position == self.of(position.commit)).then_some(position.commit)
    }
}

/// A drive that has joined on a link.
struct Offer {
    link: Link,
    /// The whole copies that it had then, until one of them is taken up.
    copies: Vec<HeldCopy>,
}

/// What joins, `status` and the shipper share.
pub struct Shipping {
    log: CommitLog,
    origin: Origin,
    positions: Positions,
    failure_domain: String,
    /// Whether any drive is in another failure domain.
    is_wanted: bool,
    last_serial: Serial,
    /// `None` until this term has either a copy or has given up waiting for one. No join is answered before.
    notice: Option<CopyNotice>,
    offers: BTreeMap<DriveId, Offer>,
    /// The drive whose copy commits wait for.
    current: Option<DriveId>,
    /// The drive that a copy is being made on, or is catching up on.
    upcoming: Option<DriveId>,
    wake: Arc<Notify>,
}

impl Shipping {
    /// `start` is the last commit before `term`.
    pub fn load(
        tables: &mut Tables,
        (log, start): (CommitLog, CommitNumber),
        term: Term,
        failure_domain: &str,
    ) -> Result<Self, FsError> {
        let last_serial = Serial { term, count: 0 };
        let origin = tables.get(&Table::Origin.key())?.unwrap_or_else(|| Origin::begin(tables, last_serial));
        Ok(Self {
            log,
            origin,
            positions: Positions { term, lineage: origin.lineage, start },
            failure_domain: failure_domain.to_owned(),
            is_wanted: false,
            last_serial,
            notice: None,
            offers: BTreeMap::new(),
            current: None,
            upcoming: None,
            wake: Arc::default(),
        })
    }

    fn begin(&mut self, cluster: &Cluster) {
        self.review_domains(cluster);
        if !self.is_wanted {
            self.issue_notice(None);
        }
    }

    pub fn set_failure_domain(&mut self, failure_domain: &str) {
        failure_domain.clone_into(&mut self.failure_domain);
    }

    fn review_domains(&mut self, cluster: &Cluster) {
        let was_wanted =
            std::mem::replace(&mut self.is_wanted, cluster.has_drive_outside(&self.failure_domain));
        // So the first node of a second failure domain is ready only once it has the copy.
        if self.is_wanted && !was_wanted {
            self.log.require_copy();
        }
    }

    fn next_serial(&mut self) -> Serial {
        self.last_serial.count += 1;
        self.last_serial
    }

    fn issue_notice(&mut self, current: Option<CurrentCopy>) -> CopyNotice {
        let notice = CopyNotice { issued: self.next_serial(), lineage: self.origin.lineage, current };
        self.notice.insert(notice).clone()
    }

    /// Whether a drive shows that commits were made which this store lacks.
    pub fn is_behind(&self, held: &HeldMetadata) -> bool {
        let Origin { lineage, knows_until } = self.origin;
        let Positions { term, start, .. } = self.positions;
        // A copy may have the one commit that the store was making as it crashed.
        let is_ahead = |HeldCopy { end, .. }: &HeldCopy| {
            end.lineage == lineage && end.term < term && end.commit.0 > start.0.saturating_add(1)
        };
        let is_unknown = |notice: &CopyNotice| {
            notice.issued > if notice.lineage == lineage { self.last_serial } else { knows_until }
        };
        held.copies.iter().any(is_ahead) || held.notice.as_ref().is_some_and(is_unknown)
    }

    /// `drives` are the ids of those in `join`.
    pub fn note_join(&mut self, cluster: &Cluster, join: &Join, drives: &[DriveId], link: &Link) {
        for (&id, drive) in drives.iter().zip(join.drives.iter()) {
            self.offers.insert(id, Offer { link: link.clone(), copies: drive.metadata.copies.to_vec() });
        }
        self.review_domains(cluster);
        self.wake.notify_one();
    }

    pub fn report(&self, cluster: &Cluster) -> MetadataCopyReport {
        let state = match (self.current, self.upcoming) {
            (Some(_), _) => MetadataCopyState::Current,
            (None, Some(_)) => MetadataCopyState::Copying,
            (None, None) if self.is_wanted => MetadataCopyState::Missing,
            (None, None) => MetadataCopyState::OneDomain,
        };
        let (node, drive) = self.current.or(self.upcoming).and_then(|drive| cluster.place_of(drive)).unzip();
        MetadataCopyReport { state, node, drive }
    }
}
