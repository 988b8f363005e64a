//! The part of `fanfs info` that says which rules match, and what follows from them.

use std::collections::BTreeSet;

use fanfs_control::policy::{MatchedRule, PolicyReport};
use fanfs_layout::{Destination, Placement, Ruling};
use fanfs_rt::clock;

use super::idle::idle_seconds;
use super::review::facts;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;

impl Core {
    /// `None` unless it is a file or a folder.
    pub fn explain_policy(&mut self, inode: &Inode) -> Result<Option<PolicyReport>, FsError> {
        let (now, is_subject) = (clock::paced_now(), inode.is_directory() || inode.file().is_ok());
        let Some(lineage) = self.tables.lineage(inode, true)?.filter(|_| is_subject) else { return Ok(None) };
        let (rules, subject) = (self.policy.rules(), lineage.subject(facts(inode, now).ok()));
        let Ruling { settings, next_idle_seconds, .. } = Ruling::of(rules, &subject);
        let Placement { copies, min_copies, destination, cache, writes_locally } = settings.placement;
        let matched = (1..).zip(rules).filter(|(_, rule)| rule.matches(&subject));
        let idle_seconds = inode.file().ok().map(|file| idle_seconds(file, now));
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
}
