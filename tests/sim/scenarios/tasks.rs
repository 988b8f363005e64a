//! `drain`, `undrain`, `remove` and `wait`.

use std::pin::pin;

use fanfs_control::reports::{Health, NodeState};
use fanfs_control::snapshot::{SnapshotQuery, SnapshotReport};
use fanfs_control::{Query, Task};
use tokio::time::timeout;

use super::admin::{attempt, drives_of, run, wait};
use super::*;

fn remove(node: Host, lose_data: bool) -> Task {
    Task::Remove { drives: drives_of(node), lose_data }
}

#[test]
fn a_drain_empties_a_node_and_holds_until_undrain() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        let (paths, node) = (site.fill("", 6).await, site.nodes()[0]);
        run(Task::Drain(drives_of(node))).await;
        site.restart(Host::METADATA);
        site.restart(node);
        site.machine.make_directory("/later").await;
        site.fill("/later", 6).await;
        site.assert_sound(2).await;
        assert_eq!((site.object_count(node), site.status().nodes[0].state), (0, NodeState::Draining));
        run(Task::Undrain(drives_of(node))).await;
        sleep(5 * SECOND).await;
        assert!(site.object_count(node) >= 6);
        site.assert_intact(&paths).await;
    });
}

#[test]
fn a_drain_moves_a_file_that_is_being_written() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        let (file, data) = (site.machine.open("/file").await, contents("/file"));
        file.write(0, &data[..100], Stability::Unstable).await;
        let head = holders("/file").await[0];
        run(Task::Drain(drives_of(head))).await;
        site.lose(head).await;
        file.write(100, &data[100..], Stability::Unstable).await;
        file.close().await;
        assert_eq!((site.read("/file").await, holders("/file").await.len()), (Ok(()), 2));
    });
}

#[test]
fn a_drain_with_nowhere_to_go_fails_and_drops_nothing() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        site.fill("", 3).await;
        let report = attempt(Task::Drain(drives_of(site.nodes()[0]))).await.unwrap();
        assert!(
            !report.succeeded && report.findings[0].starts_with("3 segments cannot be moved"),
            "{report:?}"
        );
        site.add_node(1, |_| {});
        sleep(5 * SECOND).await;
        assert_eq!(site.nodes().into_iter().map(|it| site.object_count(it)).collect::<Vec<_>>(), [0, 3, 3]);
    });
}

#[test]
fn a_node_in_service_cannot_be_removed() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        assert!(attempt(remove(site.nodes()[0], true)).await.unwrap_err().contains("still in service"));
    });
}

#[test]
fn removing_a_dead_node_rebuilds_its_copies_at_once() {
    scenario(async || {
        let mut cluster = Cluster::new(rule("/", 2, 1));
        cluster.config.get_mut().healing.rebuild_after = 3600 * SECOND;
        let site = Site::around(cluster, 3).await;
        let (paths, node) = (site.fill("", 6).await, site.nodes()[0]);
        site.destroy(node);
        sleep(2 * SECOND).await;
        run(remove(node, false)).await;
        assert_eq!((site.status().health, site.status().nodes.len()), (Health::Ok, 2));
        site.assert_sound(2).await;
        site.assert_intact(&paths).await;
    });
}

#[test]
fn last_copies_are_given_up_only_with_lose_data() {
    scenario(async || {
        let site = Site::start(2, rule("/", 1, 1)).await;
        let path = &site.fill("", 1).await[0];
        let node = holders(path).await[0];
        site.lose(node).await;
        assert!(
            attempt(remove(node, false)).await.unwrap_err().contains("1 of its segments have no other copy")
        );
        assert!(!attempt(remove(node, true)).await.unwrap().succeeded);
        assert_eq!(site.read(path).await, Err(Status::Io));
        site.machine.remove(path).await;
        site.destroy(node);
        site.assert_empty().await;
        site.until_healthy().await;
    });
}

#[test]
fn a_removed_node_that_returns_serves_nothing() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        let (paths, node) = (site.fill("", 6).await, site.nodes()[0]);
        site.lose(node).await;
        run(remove(node, false)).await;
        site.cluster.start(node);
        sleep(5 * SECOND).await;
        assert_eq!(site.status().nodes.len(), 2);
        site.assert_intact(&paths).await;
        assert!(
            network().delivered_bytes(|from, to| (from, to) == (node.ip(), site.machine.host.ip())) < 4096
        );
    });
}

#[test]
fn wait_returns_once_the_files_below_its_path_have_their_copies() {
    scenario(async || {
        let site = Site::slow(1, &[rule("/one", 1, 1)]).await;
        site.machine.make_directory("/one").await;
        site.write("/one/file").await;
        site.write("/file").await;
        run(wait("/one")).await;
        for path in ["/", "/file"] {
            assert!(timeout(20 * SECOND, attempt(wait(path))).await.is_err(), "{path}");
        }
        site.add_node(1, |_| {});
        run(wait("/")).await;
        assert_eq!(holders("/file").await.len(), 2);
    });
}

#[test]
fn wait_holds_out_for_the_copies_of_an_open_file_and_lets_its_writer_go_on() {
    for path in ["/", "/file"] {
        scenario(async || {
            let site = Site::start(1, rule("/", 2, 1)).await;
            let file = site.machine.open("/file").await;
            file.write(0, b"busy", Stability::FileSync).await;
            let mut waiting = pin!(run(wait(path)));
            assert!(timeout(20 * SECOND, waiting.as_mut()).await.is_err());
            timeout(SECOND, file.write(4, b"still", Stability::FileSync)).await.unwrap();
            site.add_node(1, |_| {});
            waiting.await;
            assert_eq!(holders("/file").await.len(), 2);
        });
    }
}

#[test]
fn wait_drains_a_checkpoint_under_a_writer_that_never_rests() {
    for (path, copies, stride) in
        [("/", 2, 0), ("/f", 2, 0), ("/f", 1, 0), ("/", 2, 1 << 20), ("/f", 2, 1 << 20)]
    {
        scenario(async || {
            let (site, gpu) = Site::with_gpu(&[write_locally(), rule("/", copies, 1)]).await;
            let (file, data) = (site.machine.open("/f").await, contents("/f"));
            file.write(0, &data, Stability::FileSync).await;
            let writing = async {
                for turn in 0.. {
                    file.write(turn * stride, &data[..100], Stability::FileSync).await;
                    sleep(SECOND / 500).await;
                }
            };
            tokio::select! {
                biased;
                () = writing => unreachable!(),
                waited = timeout(30 * SECOND, run(wait(path))) => drop(waited.expect("the wait has an end")),
            }
            let holders = holders("/f").await;
            assert!(holders.len() == copies as usize && !holders.contains(&gpu), "{path}: {holders:?}");
        });
    }
}

#[test]
fn wait_covers_the_snapshots_below_its_path() {
    scenario(async || {
        let site = Site::start(1, rule("/", 2, 1)).await;
        site.machine.make_directory("/top").await;
        site.machine.make_directory("/top/inner").await;
        site.write("/top/inner/f").await;
        let create = SnapshotQuery::Create { path: "/top/inner".into(), name: "v1".into() };
        admin::ask::<SnapshotReport>(Query::Snapshot(create)).await.unwrap();
        site.machine.remove("/top/inner/f").await;
        for path in ["/top", "/top/inner"] {
            assert!(timeout(20 * SECOND, attempt(wait(path))).await.is_err(), "{path}");
        }
        site.add_node(1, |_| {});
        run(wait("/top")).await;
        assert_eq!(holders("/top/inner/.snapshot/v1/f").await.len(), 2);
    });
}

#[test]
fn wait_counts_no_copy_on_a_node_that_has_died_since_its_last_heartbeat() {
    for path in ["/", "/0"] {
        scenario(async || {
            let site = Site::start(3, rule("/", 2, 1)).await;
            site.fill("", 1).await;
            let dead = holders("/0").await[0];
            site.set_frozen(dead, true);
            run(wait(path)).await;
            let holders = holders("/0").await;
            assert!(holders.len() == 2 && !holders.contains(&dead), "{path}: {holders:?}");
        });
    }
}

#[test]
fn a_copy_out_of_reach_does_not_make_another_dispensable() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        site.fill("", 1).await;
        for node in site.nodes() {
            site.lose(node).await;
        }
        assert!(attempt(remove(site.nodes()[0], false)).await.unwrap_err().contains("--lose-data"));
    });
}

#[test]
fn wait_takes_nothing_for_lost_whose_node_has_just_come_back() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        let (paths, node) = (site.fill("", 1).await, site.nodes()[0]);
        site.lose(node).await;
        sleep(REBUILD_AFTER).await;
        site.cluster.start(node);
        site.assert_intact(&paths).await;
        run(wait("/")).await;
    });
}

#[test]
fn wait_fails_on_lost_data_instead_of_waiting_for_it() {
    scenario(async || {
        let site = Site::start(2, rule("/", 1, 1)).await;
        let path = &site.fill("", 1).await[0];
        site.lose(holders(path).await[0]).await;
        sleep(REBUILD_AFTER).await;
        for path in ["/", path] {
            assert!(!attempt(wait(path)).await.unwrap().succeeded, "{path}");
        }
    });
}

#[test]
fn wait_outlasts_the_rebuild_of_a_copy_whose_node_has_just_died() {
    for path in ["/", "/0"] {
        scenario(async || {
            let site = Site::start(3, rule("/", 2, 1)).await;
            site.fill("", 1).await;
            let dead = holders("/0").await[0];
            site.lose(dead).await;
            run(wait(path)).await;
            let holders = holders("/0").await;
            assert!(holders.len() == 2 && !holders.contains(&dead), "{path}: {holders:?}");
        });
    }
}

#[test]
fn wait_goes_on_when_the_node_that_it_waits_for_is_removed() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        site.fill("", 1).await;
        let dead = site.nodes()[0];
        site.lose(dead).await;
        let mut waiting = pin!(run(wait("/")));
        assert!(timeout(SECOND, waiting.as_mut()).await.is_err());
        assert_eq!(attempt(remove(dead, false)).await.unwrap().findings[0], "It is removed.");
        assert!(timeout(20 * SECOND, waiting.as_mut()).await.is_err(), "one copy is not enough");
        site.add_node(1, |_| {});
        waiting.await;
        assert_eq!(holders("/0").await.len(), 2);
    });
}

#[test]
fn wait_for_a_last_copy_on_a_node_that_is_away_succeeds_only_if_that_returns() {
    for (path, returns) in [("/", true), ("/", false), ("/0", true), ("/0", false)] {
        scenario(async || {
            let site = Site::start(1, rule("/", 1, 1)).await;
            let node = site.nodes()[0];
            site.fill("", 1).await;
            site.lose(node).await;
            let mut waiting = pin!(attempt(wait(path)));
            assert!(timeout(2 * SECOND, waiting.as_mut()).await.is_err(), "{path}");
            if returns {
                site.cluster.start(node);
            }
            assert_eq!(waiting.await.unwrap().succeeded, returns, "{path}");
        });
    }
}

#[test]
fn wait_needs_no_node_that_has_only_cached_copies() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[cache_on_gpus()]).await;
        site.fill("", 1).await;
        site.lose(gpu).await;
        for path in ["/", "/0"] {
            timeout(SECOND, run(wait(path))).await.unwrap();
        }
    });
}

#[test]
fn wait_refuses_a_symbolic_link() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        site.machine.make_directory("/run").await;
        site.machine.make_symlink("/latest", "run").await;
        assert_eq!(attempt(wait("/latest")).await.unwrap_err(), "\"/latest\": is a symbolic link");
    });
}

#[test]
fn remove_counts_no_copy_on_a_node_that_has_died_since_its_last_heartbeat() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        site.fill("", 1).await;
        site.lose(site.nodes()[0]).await;
        site.set_frozen(site.nodes()[1], true);
        assert!(attempt(remove(site.nodes()[0], false)).await.unwrap_err().contains("--lose-data"));
    });
}

#[test]
fn a_drain_fails_if_a_node_that_took_its_data_has_died() {
    scenario(async || {
        let site = Site::slow(3, &[rule("/", 1, 1)]).await;
        site.fill("", 18).await;
        let mut draining = pin!(attempt(Task::Drain(drives_of(site.nodes()[0]))));
        assert!(timeout(2 * SECOND, draining.as_mut()).await.is_err());
        site.cut_power(site.nodes()[1]);
        let report = draining.await.unwrap();
        assert!(!report.succeeded && report.findings[0].contains("has gone away meanwhile"), "{report:?}");
    });
}
