use bytes::Bytes;
use fanfs_xdr::List;

use super::*;

fn path(text: impl AsRef<[u8]>) -> NamespacePath {
    NamespacePath::parse(text.as_ref()).unwrap()
}

fn ruling(rules: &[Rule], file: &str, idle_seconds: u64) -> Ruling {
    let facts = FileFacts { idle_seconds, ..FileFacts::default() };
    Ruling::of(rules, &Subject { path: path(file).names(), tags: &[], file: Some(facts) })
}

#[test]
fn the_last_matching_rule_that_sets_a_stripe_wins() {
    let rule = |at, mebibytes: u64| Rule {
        path: path(at),
        stripe: Stripe::from_bytes(mebibytes << 20),
        ..Rule::default()
    };
    let rules = [rule("/a/b", 8), rule("/a", 4), rule("/a/c", 2), rule("/a/c/unset", 0)];
    let mebibytes = |file| ruling(&rules, file, 0).settings.stripe.bytes() >> 20;
    assert_eq!(["/a/b/f", "/a/c/f", "/a/c/unset/f", "/ab/f"].map(mebibytes), [4, 2, 2, 64]);
}

#[test]
fn an_inherited_minimum_never_exceeds_the_copies() {
    let rule = |at, copies, min_copies| Rule { path: path(at), copies, min_copies, ..Rule::default() };
    let rules = [rule("/a", Some(3), Some(2)), rule("/a/scratch", Some(1), None)];
    let counts = |file| {
        let Placement { copies, min_copies, .. } = ruling(&rules, file, 0).settings.placement;
        (copies, min_copies)
    };
    assert_eq!(["/f", "/a/f", "/a/scratch/f"].map(counts), [(2, 1), (3, 2), (1, 1)]);
}

#[test]
fn every_condition_must_hold_and_any_item_of_a_list() {
    let filter = Filter {
        names: Patterns::new(List(vec!["*.pt".into(), "shard-[0-9]*".into()])).unwrap(),
        min_size: Some(10),
        max_size: Some(20),
        owners: List(vec![1, 2]),
        groups: List(vec![3]),
        tags: List(vec!["hot".into(), "warm".into()]),
        idle_seconds: None,
    };
    let rule = Rule { filter, ..Rule::default() };
    let matches = |file: &[u8], tags: &'static str, (size, uid, gid)| {
        let tags: Vec<_> = split_tags(&Bytes::from(tags)).collect();
        let facts = FileFacts { size, uid, gid, idle_seconds: 0 };
        rule.matches(&Subject { path: path(file).names(), tags: &tags, file: Some(facts) })
    };
    assert!(
        matches(b"/a/model.pt", "hot", (10, 1, 3)) && matches(b"/shard-7\xff\n", "big, warm\n", (20, 2, 3))
    );
    assert!(!matches(b"/a.pt/model", "hot", (10, 1, 3)) && !matches(b"/model.PT", "hot", (10, 1, 3)));
    assert!(!matches(b"/model.pt", "hotter,shot", (10, 1, 3)));
    for facts in [(9, 1, 3), (21, 1, 3), (10, 3, 3), (10, 1, 1)] {
        assert!(!matches(b"/model.pt", "hot", facts), "{facts:?}");
    }
}

#[test]
fn a_ruling_says_when_it_may_change_and_what_archived_the_file() {
    let rule = |at, seconds, destination| Rule {
        path: path(at),
        filter: Filter { idle_seconds: Some(seconds), ..Filter::default() },
        destination: Some(destination),
        ..Rule::default()
    };
    let (bulk, cold) = (Destination::Drives(Tier("bulk".into())), Destination::Bucket(Tier("cold".into())));
    let rules =
        [rule("/", 10, bulk.clone()), rule("/", 30, cold.clone()), rule("/elsewhere", 5, cold.clone())];
    let at = |seconds| {
        let Ruling { settings, next_idle_seconds, archived_idle_seconds } = ruling(&rules, "/f", seconds);
        (settings.placement.destination, next_idle_seconds, archived_idle_seconds)
    };
    assert_eq!(
        [9, 10, 99].map(at),
        [(Destination::Unset, Some(10), 0), (bulk, Some(30), 0), (cold, None, 30)]
    );
}
