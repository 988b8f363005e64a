//! Policy rules: settings for the files that they match. For each setting, the last matching rule wins.

mod filter;
#[cfg(test)]
mod tests;
mod text;

use fanfs_xdr::xdr_struct;

pub use self::filter::{CHOICES_MAX, FileFacts, Filter, Patterns, Subject, split_tags};
use super::{Destination, NamespacePath, Placement, Stripe, Tier};

/// The most rules in a configuration. Every review of a file tries each.
pub const RULES_MAX: usize = 1024;

xdr_struct! {
    #[derive(Default)]
    pub struct Rule {
        pub path: NamespacePath,
        pub filter: Filter,
        pub stripe: Option<Stripe>,
        pub copies: Option<u32>,
        pub min_copies: Option<u32>,
        pub destination: Option<Destination>,
        /// The tier that caches the file. `Some(None)` undoes an earlier rule's.
        pub cache: Option<Option<Tier>>,
        pub writes_locally: Option<bool>,
    }
}

impl Rule {
    pub fn sets_placement(&self) -> bool {
        self.copies.or(self.min_copies).is_some()
            || self.destination.is_some()
            || self.cache.is_some()
            || self.writes_locally.is_some()
    }

    pub fn holds_for_all(&self) -> bool {
        self.path.names().is_empty() && self.filter.is_empty()
    }

    pub fn matches(&self, subject: &Subject) -> bool {
        self.is_reached(subject) && self.matches_in_time(subject)
    }

    fn matches_in_time(&self, subject: &Subject) -> bool {
        subject.path.starts_with(self.path.names()) && self.filter.holds_in_time(subject)
    }

    fn is_reached(&self, subject: &Subject) -> bool {
        self.filter.idle_seconds.unwrap_or(0) <= subject.file.map_or(0, |file| file.idle_seconds)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub stripe: Stripe,
    pub placement: Placement,
}

impl Default for Settings {
    fn default() -> Self {
        Self { stripe: Stripe::DEFAULT, placement: Placement::default() }
    }
}

/// What the rules say of one file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ruling {
    pub settings: Settings,
    /// The idle time at which another rule will match.
    pub next_idle_seconds: Option<u64>,
    /// The idle time that has sent the file to a bucket, or else zero.
    pub archived_idle_seconds: u64,
}

impl Ruling {
    pub fn of(rules: &[Rule], subject: &Subject) -> Self {
        let mut ruling = Self::default();
        for rule in rules.iter().filter(|rule| rule.matches_in_time(subject)) {
            if rule.is_reached(subject) {
                ruling.apply(rule);
            } else {
                ruling.next_idle_seconds =
                    ruling.next_idle_seconds.into_iter().chain(rule.filter.idle_seconds).min();
            }
        }
        let placement = &mut ruling.settings.placement;
        placement.min_copies = placement.min_copies.min(placement.copies);
        ruling
    }

    fn apply(&mut self, rule: &Rule) {
        let Settings { stripe, placement } = &mut self.settings;
        *stripe = rule.stripe.unwrap_or(*stripe);
        placement.copies = rule.copies.unwrap_or(placement.copies);
        placement.min_copies = rule.min_copies.unwrap_or(placement.min_copies);
        placement.writes_locally = rule.writes_locally.unwrap_or(placement.writes_locally);
        if let Some(cache) = &rule.cache {
            placement.cache = cache.clone();
        }
        if let Some(destination) = &rule.destination {
            placement.destination = destination.clone();
            let is_bucket = matches!(destination, Destination::Bucket(_));
            self.archived_idle_seconds = rule.filter.idle_seconds.filter(|_| is_bucket).unwrap_or(0);
        }
    }
}
