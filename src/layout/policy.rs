//! Policy rules: settings that apply to the files below a path. For each setting, the last matching rule wins.

use super::{NamespacePath, Stripe};
use crate::xdr::xdr_struct;

/// A handle has room for this many drives.
pub const COPIES_MAX: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub path: NamespacePath,
    pub stripe: Option<Stripe>,
    pub copies: Option<u32>,
    pub min_copies: Option<u32>,
}

impl Rule {
    pub fn sets_redundancy(&self) -> bool {
        self.copies.or(self.min_copies).is_some()
    }
}

xdr_struct! {
    #[derive(Copy)]
    pub struct Redundancy {
        pub copies: u32,
        /// With fewer copies within reach, writes wait. Never above `copies`.
        pub min_copies: u32,
    }
}

impl Redundancy {
    const DEFAULT: Self = Self { copies: 2, min_copies: 1 };

    /// What satisfies two files that share an object.
    pub fn for_both(self, other: Self) -> Self {
        Self { copies: self.copies.max(other.copies), min_copies: self.min_copies.max(other.min_copies) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub stripe: Stripe,
    pub redundancy: Redundancy,
}

/// `matches` tells whether the file lies at or below a path.
pub fn settings_for(rules: &[Rule], mut matches: impl FnMut(&NamespacePath) -> bool) -> Settings {
    let (mut stripe, Redundancy { mut copies, mut min_copies }) = (Stripe::DEFAULT, Redundancy::DEFAULT);
    for rule in rules.iter().filter(|rule| matches(&rule.path)) {
        stripe = rule.stripe.unwrap_or(stripe);
        copies = rule.copies.unwrap_or(copies);
        min_copies = rule.min_copies.unwrap_or(min_copies);
    }
    Settings { stripe, redundancy: Redundancy { copies, min_copies: min_copies.min(copies) } }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> NamespacePath {
        NamespacePath::parse(text.as_bytes()).unwrap()
    }

    fn settings(rules: &[Rule], file: &str) -> Settings {
        settings_for(rules, |at| path(file).names().starts_with(at.names()))
    }

    #[test]
    fn the_last_matching_rule_that_sets_a_stripe_wins() {
        let rule = |at, mebibytes: u64| Rule {
            path: path(at),
            stripe: Stripe::from_bytes(mebibytes << 20),
            ..Rule::default()
        };
        let rules = [rule("/a/b", 8), rule("/a", 4), rule("/a/c", 2), rule("/a/c/unset", 0)];
        let mebibytes = |file| settings(&rules, file).stripe.bytes() >> 20;
        assert_eq!(["/a/b/f", "/a/c/f", "/a/c/unset/f", "/ab/f"].map(mebibytes), [4, 2, 2, 64]);
    }

    #[test]
    fn an_inherited_minimum_never_exceeds_the_copies() {
        let rule = |at, copies, min_copies| Rule { path: path(at), stripe: None, copies, min_copies };
        let rules = [rule("/a", Some(3), Some(2)), rule("/a/scratch", Some(1), None)];
        let counts =
            |file| Some(settings(&rules, file).redundancy).map(|it| (it.copies, it.min_copies)).unwrap();
        assert_eq!(["/f", "/a/f", "/a/scratch/f"].map(counts), [(2, 1), (3, 2), (1, 1)]);
    }
}
