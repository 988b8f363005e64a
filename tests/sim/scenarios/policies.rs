//! Rules on size and idle time, and checking new rules.

use fanfs_control::Query;
use fanfs_control::policy::{Amount, Change, ChangeKind, CheckReport, PolicyQuery, PolicyReport};
use fanfs_control::reports::InfoReport;
use fanfs_control::snapshot::{SnapshotQuery, SnapshotReport};
use fanfs_layout::{Destination, Filter, Tier};
use fanfs_mds::harness::bytes;
use fanfs_xdr::List;
use tokio::time::sleep;

use super::*;

const IDLE_SECONDS: u32 = 20;

fn when_idle(rule: Rule) -> Rule {
    Rule { filter: Filter { idle_seconds: Some(IDLE_SECONDS.into()), ..Filter::default() }, ..rule }
}

async fn policy(path: &str) -> PolicyReport {
    admin::ask::<InfoReport>(Query::Info { path: bytes(path) }).await.unwrap().policy.unwrap()
}

async fn check(rules: Vec<Rule>) -> CheckReport {
    admin::ask(Query::Policy(PolicyQuery::Check(List(rules)))).await.unwrap()
}

async fn copies<const N: usize>(paths: [&str; N]) -> [usize; N] {
    admin::run(admin::wait("/")).await;
    let mut counts = [0; N];
    for (count, path) in counts.iter_mut().zip(paths) {
        *count = holders(path).await.len();
    }
    counts
}

#[test]
fn a_rule_on_size_applies_once_a_file_is_sealed_or_truncated() {
    scenario(async || {
        let filter = Filter { min_size: Some(FILE_BYTES as u64), ..Filter::default() };
        let site = Site::slow(3, &[Rule { filter, copies: Some(3), ..Rule::default() }]).await;
        site.write("/f").await;
        assert_eq!(copies(["/f"]).await, [3]);
        let file = site.machine.open("/f").await;
        file.truncate(FILE_BYTES as u64 - 1).await;
        file.close().await;
        assert_eq!(copies(["/f"]).await, [2]);
    });
}

#[test]
fn reads_by_any_route_keep_a_file_from_idling_and_a_scrub_does_not() {
    scenario(async || {
        let site = Site::slow(3, &[when_idle(rule("/", 1, 1))]).await;
        site.fill("", 3).await;
        let proxied = Machine::mount(Host::client(1), Route::Proxy);
        let files = [site.machine.open("/0").await, proxied.open("/1").await];
        let before = files[0].stat().await;
        for _ in 0..IDLE_SECONDS {
            for file in &files {
                file.read(0, 1).await.unwrap();
            }
            sleep(2 * SECOND).await;
        }
        assert_eq!(files[0].stat().await, before);
        for file in files {
            file.close().await;
        }
        admin::run(fanfs_control::Task::Scrub).await;
        assert_eq!(copies(["/0", "/1", "/2"]).await, [2, 2, 1]);

        site.read("/2").await.unwrap();
        sleep(SECOND).await;
        assert_eq!(copies(["/2"]).await, [2]);
    });
}

#[test]
fn idle_time_runs_on_over_a_restart_and_a_removed_file_leaves_no_row() {
    scenario(async || {
        let site = Site::slow(3, &[when_idle(rule("/", 1, 1))]).await;
        site.fill("", 2).await;
        site.machine.remove("/1").await;
        assert!(site.at_once(site.metadata().leftovers()).contains(&("stored due times", 1)));
        sleep(IDLE_SECONDS / 2 * SECOND).await;
        site.restart(Host::METADATA);
        sleep((IDLE_SECONDS / 2 + 1) * SECOND).await;
        assert!(
            !site.at_once(site.metadata().leftovers()).iter().any(|(name, _)| *name == "stored due times")
        );
        assert_eq!(copies(["/0"]).await, [1]);
    });
}

#[test]
fn only_a_write_calls_a_file_back_from_a_bucket() {
    scenario(async || {
        let destination = Some(Destination::Bucket(Tier("cold".into())));
        let site = Site::slow(2, &[when_idle(Rule { destination, ..Rule::default() })]).await;
        site.fill("", 1).await;
        sleep((IDLE_SECONDS + 1) * SECOND).await;
        site.read("/0").await.unwrap();
        sleep(SECOND).await;
        let report = policy("/0").await;
        assert!(report.tier_is_bucket && report.idle_seconds <= Some(1), "{report:?}");
        site.write("/0").await;
        assert_eq!(policy("/0").await.tier, None);
    });
}

#[test]
fn a_file_and_its_clone_idle_together() {
    scenario(async || {
        let destination = Some(Destination::Drives(Tier::default()));
        let site = Site::slow(2, &[when_idle(Rule { destination, ..Rule::default() })]).await;
        site.fill("", 1).await;
        let (source, clone) = (site.machine.open("/0").await, site.machine.open("/clone").await);
        clone.clone_whole(&source).await;
        for (read, other) in [(&source, "/clone"), (&clone, "/0")] {
            for _ in 0..IDLE_SECONDS {
                read.read(0, 1).await.unwrap();
                sleep(2 * SECOND).await;
                assert_eq!(policy(other).await.tier, None);
            }
        }
        sleep((IDLE_SECONDS + 1) * SECOND).await;
        assert!(policy("/0").await.tier.is_some() && policy("/clone").await.tier.is_some());
    });
}

#[test]
fn a_file_in_a_snapshot_follows_the_rules_of_its_original_path() {
    scenario(async || {
        let site = Site::slow(3, &[]).await;
        site.machine.make_directory("/deep").await;
        site.fill("/deep", 1).await;
        let take = SnapshotQuery::Create { path: bytes("/"), name: bytes("v1") };
        admin::ask::<SnapshotReport>(Query::Snapshot(take)).await.unwrap();
        let rules = vec![rule("/", 2, 1), rule("/deep", 3, 1)];
        assert_eq!(check(rules.clone()).await.changed.files, 1);
        site.machine.remove("/deep/0").await;
        assert_eq!(check(rules.clone()).await.changed.files, 1);
        site.config.borrow_mut().policies = rules;
        site.restart(Host::METADATA);
        sleep(SECOND).await;
        assert_eq!(copies(["/.snapshot/v1/deep/0"]).await, [3]);
    });
}

#[test]
fn a_check_counts_what_new_rules_would_move_and_moves_nothing() {
    scenario(async || {
        let site = Site::slow(3, &[]).await;
        site.machine.make_directory("/deep").await;
        site.fill("/deep", 2).await;
        site.fill("", 1).await;
        let destination = Some(Destination::Drives(Tier("bulk".into())));
        let report = check(vec![Rule { destination, ..rule("/deep", 3, 1) }]).await;
        let files = |files| Amount { files, bytes: files * FILE_BYTES as u64 };
        let change =
            |kind, from: &str, to: &str| Change { kind, from: from.into(), to: to.into(), amount: files(2) };
        assert_eq!((report.examined, report.changed), (files(3), files(2)));
        assert_eq!(
            report.changes,
            [change(ChangeKind::Tier, "default", "bulk"), change(ChangeKind::Copies, "2", "3")]
        );
        assert!(report.warnings.concat().contains("\"bulk\""), "{report:?}");
        assert_eq!(copies(["/deep/0"]).await, [2]);
    });
}
