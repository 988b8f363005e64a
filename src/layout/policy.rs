//! Policy rules: settings that apply to the files below a path. For each setting, the last matching rule wins.

use super::{Destination, NamespacePath, Placement, Stripe, Tier};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub path: NamespacePath,
    pub stripe: Option<Stripe>,
    pub copies: Option<u32>,
    pub min_copies: Option<u32>,
    pub destination: Option<Destination>,
    pub cache: Option<Tier>,
    pub writes_locally: Option<bool>,
}

impl Rule {
    pub fn sets_placement(&self) -> bool {
        self.copies.or(self.min_copies).is_some()
            || self.destination.is_some()
            || self.cache.is_some()
            || self.writes_locally.is_some()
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

/// `matches` tells whether the file lies at or below a path.
pub fn settings_for(rules: &[Rule], mut matches: impl FnMut(&NamespacePath) -> bool) -> Settings {
    let (mut stripe, mut placement) = (Stripe::DEFAULT, Placement::default());
    for rule in rules.iter().filter(|rule| matches(&rule.path)) {
        stripe = rule.stripe.unwrap_or(stripe);
        placement = Placement {
            copies: rule.copies.unwrap_or(placement.copies),
            min_copies: rule.min_copies.unwrap_or(placement.min_copies),
            destination: rule.destination.clone().unwrap_or(placement.destination),
            cache: rule.cache.clone().or(placement.cache),
            writes_locally: rule.writes_locally.unwrap_or(placement.writes_locally),
        };
    }
    placement.min_copies = placement.min_copies.min(placement.copies);
    Settings { stripe, placement }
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
        let rule = |at, copies, min_copies| Rule { path: path(at), copies, min_copies, ..Rule::default() };
        let rules = [rule("/a", Some(3), Some(2)), rule("/a/scratch", Some(1), None)];
        let counts =
            |file| Some(settings(&rules, file).placement).map(|it| (it.copies, it.min_copies)).unwrap();
        assert_eq!(["/f", "/a/f", "/a/scratch/f"].map(counts), [(2, 1), (3, 2), (1, 1)]);
    }
}
