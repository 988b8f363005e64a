//! What `fanfs info`, `status` and `policy check` say about the rules.

use std::collections::BTreeSet;

use fanfs_control::policy::{MatchedRule, PolicyReport};
use fanfs_layout::{Destination, Placement, Rule, Ruling};
use fanfs_rt::clock;

use super::idle::idle_seconds;
use super::lineage::Lineage;
use super::rules::{RuleSet, facts};
use crate::cluster::{ClusterView, Zone};
use crate::error::FsError;
use crate::namespace::resolve;
use crate::schema::Inode;
use crate::txn::Txn;

impl RuleSet {
    /// Says which rules match, and what follows from them. Gives `None` unless it is a file or a directory.
    pub fn explain(&self, txn: &mut Txn, inode: &Inode) -> Result<Option<PolicyReport>, FsError> {
        let (now, is_subject) = (clock::paced_now(), inode.is_directory() || inode.file().is_ok());
        let Some(lineage) = Lineage::of(txn, inode, true)?.filter(|_| is_subject) else { return Ok(None) };
        // Until its next review, a file does not know that one which shares its objects has been used.
        let use_of_file = match inode.file() {
            Ok(file) => Some((file, self.rule_on(txn, inode)?.map_or(file.used, |(_, used)| used))),
            Err(_) => None,
        };
        let (rules, subject) =
            (self.rules(), lineage.subject(use_of_file.map(|(file, used)| facts(inode, file, used, now))));
        let Ruling { settings, next_idle_seconds, .. } = Ruling::of(rules, &subject);
        let Placement { copies, min_copies, destination, cache, writes_locally } = settings.placement;
        let matched = (1..).zip(rules).filter(|(_, rule)| rule.matches(&subject));
        let idle_seconds = use_of_file.map(|(file, used)| idle_seconds(file, used, now));
        let tags: BTreeSet<_> =
            lineage.tags.iter().map(|tag| String::from_utf8_lossy(tag).into_owned()).collect();
        Ok(Some(PolicyReport {
            rules: matched.map(|(number, rule)| MatchedRule { number, text: rule.to_string() }).collect(),
            copies,
            min_copies,
            tier_is_bucket: matches!(destination, Destination::Bucket(_)),
            tier: match destination {
                Destination::Unset => None,
                Destination::Drives(tier) | Destination::Bucket(tier) => Some(tier.0),
            },
            cache: cache.map(|tier| tier.0),
            write: if writes_locally { "local" } else { "durable" }.to_owned(),
            tags: tags.into_iter().collect(),
            idle_seconds,
            next_rule_in_seconds: next_idle_seconds
                .zip(idle_seconds)
                .map(|(next, idle)| next.saturating_sub(idle)),
        }))
    }

    /// Gives a warning for each rule whose path leads nowhere, as after a slip or a rename.
    pub fn missing_paths(&self, txn: &mut Txn) -> Vec<String> {
        let mut warnings = Vec::new();
        for (number, Rule { path, .. }) in (1..).zip(self.rules()) {
            // `status` must answer although a record on the way is damaged.
            if resolve(txn, path.names()) == Ok(None) {
                warnings.push(format!("Rule {number} matches nothing: its path \"{path}\" does not exist."));
            }
        }
        warnings
    }

    /// Gives a warning for each rule that names a tier which no node has.
    pub fn missing_tiers(&self, cluster: &ClusterView) -> Vec<String> {
        let mut warnings = Vec::new();
        for (number, rule) in (1..).zip(self.rules()) {
            let durable =
                if let Some(Destination::Drives(tier)) = &rule.destination { Some(tier) } else { None };
            let tiers =
                durable.into_iter().chain(rule.cache.iter().flatten()).filter(|tier| !tier.is_default());
            warnings.extend(tiers.filter(|tier| !cluster.has_drives_in(Zone::Tier(tier))).map(|tier| {
                format!("Rule {number} cannot be met: no node has the tier {tier}. Set `ds.tier` on one.")
            }));
        }
        warnings
    }
}
