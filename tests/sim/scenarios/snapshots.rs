//! Snapshots under writers and crashes.

use fanfs_control::Query;
use fanfs_control::snapshot::SnapshotReport;
use fanfs_mds::harness::{deleting, taking};
use fanfs_rt::rng::pick;

use super::*;
use crate::sleep_up_to;
use crate::versions::Versions;

#[test]
fn a_snapshot_is_of_one_moment_and_a_crash_leaves_all_of_it_or_nothing() {
    let (mut whole, mut absent) = (0, 0);
    for seed in 0..6 {
        simulate(seed, async {
            let mut cluster = Cluster::new(rule("/", 2, 1));
            cluster.commit_ms_max = 20;
            let site = Site::around(cluster, 3).await;
            let (versions, mut taken) = (Versions::new(site.machine.clone()).await, Vec::new());
            for round in 0..6 {
                let crash = async {
                    sleep_up_to(SECOND / 2).await;
                    if let Some(host) = pick(&[None, Some(Host::METADATA), Some(site.nodes()[0])]) {
                        site.restart(host);
                    }
                };
                let name = format!("v{round}");
                let (version, ()) = tokio::join!(biased; versions.take(&name), crash);
                *(if version.is_some() { &mut whole } else { &mut absent }) += 1;
                taken.extend(version);
            }
            site.until_healthy().await;
            sleep(SECOND).await;
            site.assert_sound(2).await;
            versions.check_and_remove(taken).await;
            site.restart(Host::METADATA);
            site.assert_empty().await;
        });
    }
    assert!(whole > 0 && absent > 0, "{whole} snapshots were made, and {absent} were not");
}

#[test]
fn what_only_a_snapshot_holds_follows_changed_policies() {
    scenario(async || {
        let site = Site::start(3, rule("/", 1, 1)).await;
        site.machine.make_directory("/set").await;
        site.write("/set/file").await;
        admin::ask::<SnapshotReport>(Query::Snapshot(taking("/", "v1"))).await.unwrap();
        site.machine.remove("/set/file").await;
        for copies in [3, 2] {
            site.config.borrow_mut().policies.push(rule("/set", copies, 1));
            site.restart(Host::METADATA);
            sleep(SECOND).await;
            site.until_healthy().await;
            admin::run(admin::wait("/.snapshot/v1")).await;
            assert_eq!(holders("/.snapshot/v1/set/file").await.len(), copies as usize);
        }
    });
}

#[test]
fn what_only_a_snapshot_holds_is_healed_and_named_when_lost() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        site.write("/file").await;
        admin::ask::<SnapshotReport>(Query::Snapshot(taking("/", "v1"))).await.unwrap();
        site.machine.remove("/file").await;
        site.destroy(holders("/.snapshot/v1/file").await[0]);
        sleep(LEASE + REBUILD_AFTER + 5 * SECOND).await;
        let holders = holders("/.snapshot/v1/file").await;
        assert_eq!(holders.len(), 2);
        for node in holders {
            site.destroy(node);
        }
        until(|| {
            Some(site.status().lost_files).filter(|it| it != &["/.snapshot/v1/file"]).map_or(Ok(()), Err)
        })
        .await;
        admin::ask::<SnapshotReport>(Query::Snapshot(deleting("/", "v1"))).await.unwrap();
        until(|| Some(site.status().segments.lost).filter(|&lost| lost > 0).map_or(Ok(()), Err)).await;
    });
}
