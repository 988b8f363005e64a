//! Where copies go, and what writers and readers do when one is out of reach.

use std::pin::pin;

use fanfs_control::Task;
use fanfs_control::reports::Health;
use fanfs_ds::simulated::Stall;
use fanfs_mds::harness::SEGMENT_BYTES;
use tokio::time::{Instant, timeout};

use super::*;
use crate::faults::PAUSE_MAX;

#[test]
fn copies_go_to_different_failure_domains() {
    scenario(async || {
        let site = Site::start(1, rule("/", 2, 1)).await;
        let lone = site.nodes()[0];
        for _ in 0..3 {
            _ = site.add_node(2, |config| config.failure_domain = Some("rack".into()));
        }
        site.until_healthy().await;
        for path in site.fill("", 12).await {
            let holders = holders(&path).await;
            assert!(
                holders.len() == 2 && holders.iter().filter(|&&node| node == lone).count() == 1,
                "{holders:?}"
            );
        }
    });
}

#[test]
fn one_failure_domain_gets_one_copy_and_the_cluster_is_degraded() {
    scenario(async || {
        let site = Site::start(1, rule("/", 2, 1)).await;
        let domain = site.nodes()[0].name();
        site.add_node(1, |config| config.failure_domain = Some(domain));
        site.until_healthy().await;
        site.write("/file").await;
        sleep(30 * SECOND).await;
        assert_eq!(holders("/file").await.len(), 1);
        assert_eq!((site.status().health, site.status().segments.short_of_copies), (Health::Degraded, 1));
    });
}

#[test]
fn writes_wait_for_min_copies_and_reads_do_not() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 2)).await;
        let (old, node) = (site.fill("", 2).await, site.nodes()[0]);
        site.lose(node).await;
        let mut writes = pin!(async { tokio::join!(biased; site.write("/new"), site.write(&old[0])) });
        assert!(timeout(60 * SECOND, writes.as_mut()).await.is_err());
        assert_eq!((site.read(&old[1]).await, site.object_count(site.nodes()[1])), (Ok(()), 2));
        site.cluster.start(node);
        writes.await;
        assert_eq!(holders("/new").await.len(), 2);
    });
}

#[test]
fn a_writer_below_min_copies_gets_a_new_copy_at_once() {
    scenario(async || {
        let mut cluster = Cluster::new(rule("/", 2, 2));
        cluster.config.get_mut().healing.rebuild_after = 3600 * SECOND;
        let site = Site::around(cluster, 3).await;
        let path = &site.fill("", 1).await[0];
        let (lost, began) = (holders(path).await[0], Instant::now());
        site.lose(lost).await;
        site.write(path).await;
        assert!(began.elapsed() < PAUSE_MAX);
        let holders = holders(path).await;
        assert!(holders.len() == 2 && !holders.contains(&lost), "{holders:?}");
    });
}

#[test]
fn a_returning_node_gets_only_what_changed() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        let (paths, nodes) = (site.fill("", 10).await, site.nodes());
        site.lose(nodes[0]).await;
        let file = site.machine.open(&paths[3]).await;
        file.write(0, b"changed", Stability::Unstable).await;
        file.close().await;
        sleep(2 * REBUILD_AFTER).await;
        let before = site.files_sent();
        site.cluster.start(nodes[0]);
        site.assert_sound(2).await;
        assert_eq!(site.files_sent() - before, 1);
        site.lose(nodes[1]).await;
        assert_eq!(site.machine.open(&paths[3]).await.read(0, 7).await.unwrap(), b"changed");
    });
}

#[test]
fn a_client_reads_the_copy_on_its_own_node() {
    scenario(async || {
        let site = Site::start(2, rule("/", 3, 1)).await;
        let client = site.machine.host.ip();
        let own = site.add_node(1, |config| config.local_clients = vec![client.into()]);
        site.until_healthy().await;
        let paths = site.fill("", 8).await;
        site.assert_intact(&paths).await;
        assert_eq!(
            network().delivered_bytes(|from, to| (from, to) == (own.ip(), client)) as usize / FILE_BYTES,
            8
        );
    });
}

#[test]
fn other_clients_spread_their_reads() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        site.assert_intact(&site.fill("", 16).await).await;
        for node in site.nodes() {
            let read =
                network().delivered_bytes(|from, to| (from, to) == (node.ip(), site.machine.host.ip()));
            assert!(read as usize >= 3 * FILE_BYTES, "{read}");
        }
    });
}

#[test]
fn a_cut_between_two_data_servers_only_pauses_a_writer() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 2)).await;
        sleep(LEASE).await;
        let file = site.machine.open("/file").await;
        file.write(0, &contents("/file")[..100], Stability::Unstable).await;
        let (chain, began) = (holders("/file").await, Instant::now());
        network().set_cut(chain[0].ip(), chain[1].ip(), true);
        file.write(0, &contents("/file"), Stability::Unstable).await;
        file.close().await;
        assert!(began.elapsed() < PAUSE_MAX, "{:?}", began.elapsed());
        assert!(site.status().warnings.concat().contains("cannot reach each other"));
        assert_eq!(site.read("/file").await, Ok(()));
        site.assert_sound(2).await;
    });
}

#[test]
fn a_drive_that_fails_during_an_allocation_does_not_fail_it() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        let file = site.machine.open("/file").await;
        site.disks(site.nodes()[0])[0].state().stall = Stall::Everything;
        file.allocate(0, 100).await;
        assert_eq!(file.read(0, 200).await, Ok(vec![0; 100]));
    });
}

#[test]
fn new_files_avoid_a_drive_that_has_stalled_unless_most_have() {
    scenario(async || {
        let site = Site::start(3, rule("/", 1, 1)).await;
        let (nodes, old) = (site.nodes(), site.fill("", 6).await);
        let stall = async |nodes: &[Host]| {
            let set = |stall| nodes.iter().for_each(|&node| site.disks(node)[0].state().stall = stall);
            set(Stall::Everything);
            sleep(5 * SECOND).await;
            set(Stall::Nothing);
            sleep(SECOND).await;
        };
        let gets_files = async |directory: &str| {
            let before = site.object_count(nodes[0]);
            site.machine.make_directory(directory).await;
            site.fill(directory, old.len()).await;
            site.object_count(nodes[0]) > before
        };

        stall(&nodes[..1]).await;
        site.until_warned(&format!("of node {:?} has lately stalled", nodes[0].name())).await;
        assert!(!gets_files("/one").await);
        stall(&nodes[..2]).await;
        assert!(gets_files("/two").await);
        sleep(130 * SECOND).await;
        assert_eq!(site.status().warnings, [""; 0]);
    });
}

#[test]
fn an_expired_client_cannot_write_once_its_lock_has_passed_on() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        let expiring = Machine::mount(Host::client(1), Route::Layouts).open("/file").await;
        expiring.try_lock().await.unwrap();
        expiring.write(0, b"old", Stability::FileSync).await;
        network().set_cut(Host::client(1).ip(), Host::METADATA.ip(), true);
        let (heir, head) = (site.machine.open("/file").await, holders("/file").await[0]);
        assert_eq!(heir.try_lock().await, Err(Status::Denied));
        sleep(crate::cluster::LEASE).await;
        // The head misses the fence.
        site.lose(head).await;
        heir.try_lock().await.unwrap();
        site.cluster.start(head);
        assert!(timeout(5 * SECOND, expiring.write(0, b"bad", Stability::FileSync)).await.is_err());
        assert_eq!(heir.read(0, 3).await.unwrap(), b"old");
        assert!(site.objects().values().flatten().all(|(_, replica)| replica.bytes() == b"old"));
    });
}

#[test]
fn with_layouts_no_file_data_crosses_the_metadata_server() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        let (source, target) = (site.machine.open("/source").await, site.machine.open("/target").await);
        let data = vec![7; 1 << 20];
        source.write(0, &data, Stability::FileSync).await;
        target.copy(1, &source, 0, data.len() as u64).await;
        site.lose(holders("/target").await[0]).await;
        assert!(target.read(1, data.len()).await.unwrap() == data);
        sleep(REBUILD_AFTER).await;
        site.until_short_of_copies(|count| count == 0).await;
        let crossed = network().delivered_bytes(|from, to| [from, to].contains(&Host::METADATA.ip()));
        assert!(crossed < data.len() as u64 / 8, "{crossed}");
    });
}

#[test]
fn a_node_that_reaches_no_other_holds_up_no_new_segment() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 2)).await;
        sleep(LEASE).await;
        let nodes = site.nodes();
        for other in nodes[1..].iter() {
            network().set_cut(nodes[0].ip(), other.ip(), true);
        }
        let (file, began) = (site.machine.open("/file").await, Instant::now());
        for segment in 0..12 {
            file.write(segment * SEGMENT_BYTES, b"data", Stability::FileSync).await;
        }
        file.close().await;
        assert!(began.elapsed() < 2 * PAUSE_MAX, "{:?}", began.elapsed());
        assert!(admin::run(Task::Check { discard_newer: false }).await.contains("found 0 faults"));
    });
}
