//! A list of rules, and what follows from it for every file.

use fanfs_layout::{FileFacts, Rule, Ruling, Settings, Subject, Timestamp};
use fanfs_rt::clock;
use fanfs_xdr::Encoder;

use super::idle::{idle_seconds, shared_last_use};
use super::lineage::Lineage;
use crate::error::FsError;
use crate::schema::{FileBody, Inode};
use crate::txn::Txn;

#[derive(Default)]
pub struct RuleSet {
    rules: Vec<Rule>,
    /// The settings of a file that only the rules without conditions match.
    pub(super) defaults: Settings,
    /// No rule has a condition, so nothing need be looked up.
    pub(super) is_uniform: bool,
    pub(super) has_paths: bool,
    pub(super) has_tags: bool,
    pub(super) shortest_idle_seconds: Option<u64>,
}

impl RuleSet {
    pub fn new(rules: &[Rule]) -> Self {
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
    pub fn leaves_alone(&self, file: &FileBody, is_new: bool) -> bool {
        self.is_uniform
            && file.placement == self.defaults.placement
            && file.archived_idle_seconds == 0
            && (!is_new || file.stripe == self.defaults.stripe)
    }

    /// Gives a digest of what bears on files that exist.
    pub fn digest(&self) -> [u8; 32] {
        let mut text = Encoder::new();
        for rule in self.rules.iter().filter(|rule| rule.sets_placement()) {
            text.put(&Rule { stripe: None, ..rule.clone() });
        }
        *blake3::hash(&text.into_bytes()).as_bytes()
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Gives what a new file starts with, until its first review.
    pub fn defaults(&self) -> Settings {
        self.defaults.clone()
    }

    /// Gives the ruling on a file, and its time of last use, which a file that shares its objects may bring forward.
    /// There is none for a file without a path, which stays as it is.
    pub fn rule_on(&self, txn: &mut Txn, inode: &Inode) -> Result<Option<(Ruling, Timestamp)>, FsError> {
        let (Some(link), file) = (&inode.link, inode.file()?) else { return Ok(None) };
        if self.is_uniform {
            return Ok(Some((Ruling { settings: self.defaults.clone(), ..Ruling::default() }, file.used)));
        }
        let lineage = if self.has_paths || self.has_tags {
            Lineage::of(txn, inode, self.has_tags)?
        } else {
            Some(Lineage::of_name(link.name.clone()))
        };
        let Some(lineage) = lineage else { return Ok(None) };
        let now = clock::paced_now();
        let ruling_if_used =
            |used| Ruling::of(&self.rules, &lineage.subject(Some(facts(inode, file, used, now))));
        let ruling = ruling_if_used(file.used);
        let is_idle = self
            .shortest_idle_seconds
            .is_some_and(|shortest| facts(inode, file, file.used, now).idle_seconds >= shortest);
        let used = if is_idle && ruling.settings.placement != file.placement {
            shared_last_use(txn, inode)?
        } else {
            file.used
        };
        Ok(Some((if used > file.used { ruling_if_used(used) } else { ruling }, used)))
    }
}

/// Gives what rules look at in a file that was last used at `used`.
pub(super) fn facts(inode: &Inode, file: &FileBody, used: Timestamp, now: Timestamp) -> FileFacts {
    FileFacts {
        size: file.size,
        uid: inode.uid,
        gid: inode.gid,
        idle_seconds: idle_seconds(file, used, now).max(file.archived_idle_seconds),
    }
}
