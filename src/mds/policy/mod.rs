//! Decides what each file wants, and keeps that true. The mover then makes it so.
//!
//! [`lineage`] finds the path and tags that rules look at. [`review`] applies the rules to a file whenever one
//! of its facts changes, and [`sweep`] to whole folders. [`idle`] counts reads, and finds the files whose time
//! has come. [`atime`] shows reads to users. [`explain`] and [`check`] answer commands.

mod atime;
mod check;
mod explain;
mod idle;
mod lineage;
mod review;
mod sweep;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::policy::PolicyQuery;
use fanfs_layout::{FileId, Rule, Ruling, Settings, Subject, Timestamp};
use fanfs_xdr::Encoder;

use self::atime::AccessTimes;
use super::MetadataServer;
use super::core::Core;
use super::error::FsError;
use super::namespace::FileBody;
use super::queries::json;
use super::tables::Table;
use super::tasks::Meter;
use super::volume::ROOT;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How many files and segments one transaction reviews. It finishes the file that it has begun.
const WORK_PER_TURN: usize = 256;

/// Rules, and what follows from them for every file.
#[derive(Default)]
struct RuleSet {
    rules: Vec<Rule>,
    /// The settings of a file that only the rules without conditions match.
    defaults: Settings,
    /// No rule has a condition, so nothing need be looked up.
    is_uniform: bool,
    has_paths: bool,
    has_tags: bool,
    shortest_idle_seconds: Option<u64>,
}

impl RuleSet {
    fn new(rules: &[Rule]) -> Self {
        Self {
            rules: rules.to_vec(),
            defaults: Ruling::of(rules, &Subject { path: &[], tags: &[], file: None }).settings,
            is_uniform: rules.iter().all(Rule::holds_for_all),
            has_paths: rules.iter().any(|rule| !rule.path.names().is_empty()),
            has_tags: rules.iter().any(|rule| !rule.filter.tags.is_empty()),
            shortest_idle_seconds: rules.iter().filter_map(|rule| rule.filter.idle_seconds).min(),
        }
    }

    /// Whether a review is known to change nothing, with no look at another row.
    fn leaves_alone(&self, file: &FileBody, is_new: bool) -> bool {
        self.is_uniform
            && file.placement == self.defaults.placement
            && file.archived_idle_seconds == 0
            && (!is_new || file.stripe == self.defaults.stripe)
    }

    /// Of what bears on files that exist.
    fn digest(&self) -> [u8; 32] {
        let mut text = Encoder::new();
        for rule in self.rules.iter().filter(|rule| rule.sets_placement()) {
            text.put(&Rule { stripe: None, ..rule.clone() });
        }
        *blake3::hash(&text.into_bytes()).as_bytes()
    }
}

/// The two queues are read from where the last turn ended, since a scan is slow to pass deleted rows.
pub struct PolicyState {
    in_force: Arc<RuleSet>,
    /// Where to look for the next folder to review. `None` if none is queued.
    sweep_from: Option<FileId>,
    /// No file is due before this. `None` if none ever is.
    due_from: Option<Timestamp>,
    access_times: AccessTimes,
}

impl Default for PolicyState {
    fn default() -> Self {
        Self {
            in_force: Arc::default(),
            sweep_from: Some(FileId(0)),
            due_from: Some(Timestamp::default()),
            access_times: AccessTimes::default(),
        }
    }
}

impl PolicyState {
    pub fn rules(&self) -> &[Rule] {
        &self.in_force.rules
    }

    /// What a new file starts with, until [`Core::review_new_file`].
    pub fn defaults(&self) -> Settings {
        self.in_force.defaults.clone()
    }
}

impl Core {
    /// At a start, or while serving. If the rules differ from those in force, every file is reviewed.
    pub fn set_policies(&mut self, rules: &[Rule]) -> Result<(), FsError> {
        let rules = RuleSet::new(rules);
        if self.tables.get(&Table::Policies.key())?.is_some_and(|known: [u8; 32]| known != rules.digest()) {
            self.queue_review(ROOT);
        }
        self.tables.put(&Table::Policies.key(), &rules.digest());
        self.policy.in_force = rules.into();
        Ok(())
    }
}

impl MetadataServer {
    /// Runs for as long as the server does.
    pub(super) async fn review_policies(&self) {
        loop {
            let has_swept = self.in_turn(Core::sweep_folders).await == Ok(true);
            if self.in_turn(Core::review_due).await != Ok(true) && !has_swept {
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
        }
    }

    pub(super) async fn answer_policy(&self, query: PolicyQuery, meter: &Meter) -> anyhow::Result<Bytes> {
        let PolicyQuery::Check(rules) = query;
        json(&self.check_policies(&RuleSet::new(&rules), meter).await?)
    }
}
