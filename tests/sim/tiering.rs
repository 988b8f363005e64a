//! Rules that keep data on the move between drives, caches and the bucket, for the random runs.

use fanfs_layout::{Destination, Filter, Rule};
use fanfs_rt::rng::{one_in, pick};

use super::cluster::{ARCHIVE, GPU, tier};

pub fn archive_after(idle_seconds: Option<u64>) -> Rule {
    let filter = Filter { idle_seconds, ..Filter::default() };
    Rule { filter, destination: Some(Destination::Bucket(tier(ARCHIVE))), ..Rule::default() }
}

pub fn cache_on_gpus() -> Rule {
    Rule { cache: Some(Some(tier(GPU))), ..Rule::default() }
}

pub fn keep_in(name: &str) -> Rule {
    Rule { destination: Some(Destination::Drives(tier(name))), ..Rule::default() }
}

pub fn write_locally() -> Rule {
    Rule { writes_locally: Some(true), ..Rule::default() }
}

/// What a run may add to its first rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tiering {
    None,
    /// Nothing that weakens the promises.
    Durable,
    /// Rules with `write: local`, so no node may be lost for good.
    Local,
}

impl Tiering {
    /// Draws rules. There is one GPU node, so it can be the durable tier only for one copy.
    pub fn any_rules(self, first: &Rule) -> Vec<Rule> {
        let mut rules = vec![first.clone()];
        if self != Self::None {
            if first.copies == Some(1) && one_in(3) {
                rules.push(keep_in(GPU));
            }
            if one_in(2) {
                rules.push(cache_on_gpus());
            }
            if !one_in(4) {
                rules.push(archive_after(pick(&[None, Some(1), Some(4)])));
            }
            if self == Self::Local {
                rules.push(write_locally());
            }
        }
        rules
    }
}
