//! Policy rules: settings that apply to the files below a path. For each setting, the last matching rule wins.

use super::{NamespacePath, Stripe};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub path: NamespacePath,
    pub stripe: Option<Stripe>,
}

/// The stripe of a new file. `matches` tells whether the file lies at or below a path.
pub fn stripe_for(rules: &[Rule], mut matches: impl FnMut(&NamespacePath) -> bool) -> Stripe {
    rules.iter().rev().find_map(|rule| rule.stripe.filter(|_| matches(&rule.path))).unwrap_or(Stripe::DEFAULT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> NamespacePath {
        NamespacePath::parse(text.as_bytes()).unwrap()
    }

    #[test]
    fn the_last_matching_rule_that_sets_a_stripe_wins() {
        let rule = |at, mebibytes: u64| Rule { path: path(at), stripe: Stripe::from_bytes(mebibytes << 20) };
        let rules = [rule("/a/b", 8), rule("/a", 4), rule("/a/c", 2), rule("/a/c/unset", 0)];
        let mebibytes =
            |file| stripe_for(&rules, |at| path(file).names().starts_with(at.names())).bytes() >> 20;
        assert_eq!(["/a/b/f", "/a/c/f", "/a/c/unset/f", "/ab/f"].map(mebibytes), [4, 2, 2, 64]);
    }
}
