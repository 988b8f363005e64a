//! The copy of the metadata, and `recover` after the metadata server's disk is destroyed.

use fanfs_control::Task;
use fanfs_control::reports::MetadataCopyState;
use fanfs_ds::simulated::Stall;
use tokio::time::Instant;

use super::admin::{FSCK, drives_of, run};
use super::*;

impl Site {
    /// The node that has the current copy, once one has.
    async fn copy_holder(&self) -> Host {
        until(|| {
            Some(self.copy_state()).filter(|&state| state != MetadataCopyState::Current).map_or(Ok(()), Err)
        })
        .await;
        Host(self.status().metadata_copy.unwrap().node.unwrap().parse().unwrap())
    }

    fn copy_state(&self) -> MetadataCopyState {
        self.status().metadata_copy.unwrap().state
    }

    /// The copies' files on all drives.
    fn copy_files(&self) -> Vec<(Host, String)> {
        let on = |node| self.disks(node)[0].names_in("metadata/").into_iter().map(move |name| (node, name));
        self.nodes().into_iter().flat_map(on).filter(|(_, name)| name.ends_with(".log")).collect()
    }

    async fn lose_and_recover_the_store(&self) {
        self.destroy_store();
        assert_eq!(self.recover(false).await.unwrap().shortfall, None);
        self.cluster.start(Host::METADATA);
    }
}

#[test]
fn after_recover_handles_and_locks_are_good() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        let (paths, held) = (site.fill("", 3).await, site.machine.open("/held").await);
        held.try_lock().await.unwrap();
        held.write(0, &contents("/last"), Stability::FileSync).await;
        site.machine.rename("/held", "/last").await;
        // The second time the copy is one that the recovered store has made.
        for _ in 0..2 {
            site.lose_and_recover_the_store().await;
            assert_eq!(held.read(0, FILE_BYTES).await.unwrap(), contents("/last"));
            site.until_healthy().await;
            let other = Machine::mount(Host::client(1), Route::Layouts).open("/last").await;
            assert_eq!(other.try_lock().await, Err(Status::Denied));
            other.close().await;
            site.assert_intact(&paths).await;
        }
        assert!(run(FSCK).await.ends_with("found 0 faults."));
    });
}

#[test]
fn a_restart_of_either_side_goes_on_with_the_same_copy() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        let (node, before) = (site.copy_holder().await, site.copy_files());
        for (number, host) in [Host::METADATA, node, Host::METADATA].into_iter().enumerate() {
            site.machine.make_directory(&format!("/{number}")).await;
            site.cut_power(host);
            sleep(20 * SECOND).await;
            site.cluster.start(host);
            site.until_healthy().await;
            assert_eq!(site.copy_files(), before);
        }
        site.lose_and_recover_the_store().await;
        for number in 0..3 {
            site.machine.remove(&format!("/{number}")).await;
        }
    });
}

#[test]
fn the_copy_leaves_a_node_that_dies_hangs_or_is_drained_before_anything_is_acknowledged_without_it() {
    for fault in 0..3 {
        scenario(async || {
            let site = Site::start(3, rule("/", 2, 1)).await;
            let first = site.copy_holder().await;
            match fault {
                0 => site.cut_power(first),
                1 => site.disks(first)[0].state().stall = Stall::SyncedWrites,
                _ => _ = run(Task::Drain(drives_of(first))).await,
            }
            let began = Instant::now();
            if fault < 2 {
                site.machine.make_directory("/after").await;
            }
            assert!(began.elapsed() < 3 * SECOND, "{:?}", began.elapsed());
            site.destroy(first);
            site.lose_and_recover_the_store().await;
            if fault < 2 {
                site.machine.remove("/after").await;
            }
        });
    }
}

#[test]
fn a_long_log_is_replaced_by_an_image() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        let (paths, before) = (site.fill("", 2).await, site.copy_files());
        // Each commit takes a block of 4 KiB.
        for _ in 0..8300 {
            site.machine.make_directory("/passing").await;
            site.machine.remove("/passing").await;
        }
        sleep(SECOND).await;
        assert!(matches!(&site.copy_files()[..], [only] if *only != before[0]));
        site.lose_and_recover_the_store().await;
        site.assert_intact(&paths).await;
    });
}

#[test]
fn with_no_copy_in_reach_commits_go_on_and_recover_knows_it() {
    scenario(async || {
        let site = Site::start(1, rule("/", 2, 1)).await;
        let (away, _) = (
            site.copy_holder().await,
            site.add_node(1, |ds| ds.failure_domain = Some(Host::METADATA.name())),
        );
        site.until_healthy().await;
        let paths = site.fill("", 1).await;
        site.lose(away).await;
        site.machine.make_directory("/unprotected").await;
        site.until_warned("The metadata has one copy").await;
        site.destroy_store();
        site.cluster.start(away);
        let shortfall = site.recover(false).await.unwrap().shortfall;
        assert_eq!(shortfall.as_deref(), Some("the metadata server went on without a copy"));
        site.cluster.start(Host::METADATA);
        let site = Site { machine: Machine::mount(Host::client(1), Route::Layouts), ..site };
        site.until_warned("The store was restored").await;
        site.assert_intact(&paths).await;
    });
}

#[test]
fn recover_does_not_pass_over_a_newer_copy_unless_it_is_told_to() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        let first = site.copy_holder().await;
        site.lose(first).await;
        site.machine.make_directory("/newer").await;
        let second = site.copy_holder().await;
        site.destroy_store();
        site.cut_power(second);
        site.cluster.start(first);
        let refusal = site.recover(false).await.err().unwrap().to_string();
        assert!(refusal.contains(&format!("the newest copy is on node {:?}", second.name())), "{refusal}");
        assert!(site.recover(true).await.unwrap().shortfall.is_some());
        site.cluster.start(second);
        site.lose_and_recover_the_store().await;
        site.machine.remove("/newer").await;
    });
}

#[test]
fn a_node_that_knows_more_than_the_recovered_store_is_refused_and_keeps_its_copy() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        let first = site.copy_holder().await;
        site.lose(first).await;
        site.machine.make_directory("/newer").await;
        let second = site.copy_holder().await;
        site.set_frozen(second, true);
        site.cluster.start(first);
        site.destroy_store();
        let recovery = site.recover(false).await.unwrap();
        assert_eq!((recovery.shortfall, recovery.absent_nodes), (None, vec![second.name()]));
        site.cluster.start(Host::METADATA);
        site.set_frozen(second, false);
        sleep(20 * SECOND).await;
        site.until_warned(&format!("Node {:?} is down", second.name())).await;
        assert!(site.copy_files().iter().any(|(node, _)| *node == second));
    });
}

#[test]
fn a_damaged_copy_is_used_as_far_as_it_goes() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        site.fill("", 5).await;
        site.destroy_store();
        let (node, name) = site.copy_files().remove(0);
        site.disks(node)[0].tamper(&name, |bytes| bytes[5 * 4096 + 40] ^= 1);
        assert!(site.recover(false).await.unwrap().shortfall.is_some_and(|cause| cause.contains("damaged")));
    });
}

#[test]
fn a_server_on_a_blank_store_names_recover_and_leaves_clients_waiting() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        let held = site.machine.open("/held").await;
        held.write(0, b"data", Stability::FileSync).await;
        site.destroy_store();
        site.cluster.start(Host::METADATA);
        let repair = async {
            site.until_warned("`fanfs recover`").await;
            sleep(30 * SECOND).await;
            site.crash(Host::METADATA);
            assert_eq!(site.recover(false).await.unwrap().shortfall, None);
            site.cluster.start(Host::METADATA);
        };
        let ((_, size), ()) = tokio::join!(biased; held.stat(), repair);
        assert_eq!(size, 4);
    });
}

#[test]
fn an_old_copy_of_the_store_is_refused_although_only_names_have_changed() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        let go_back = site.store.snapshot();
        site.machine.make_directory("/one").await;
        site.machine.make_directory("/two").await;
        site.crash(Host::METADATA);
        go_back();
        site.cluster.start(Host::METADATA);
        sleep(20 * SECOND).await;
        site.until_warned("is down").await;
        site.lose_and_recover_the_store().await;
        site.machine.remove("/two").await;
    });
}
