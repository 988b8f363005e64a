//! Damage, `scrub` and `fsck`.

use fanfs_control::Task;
use fanfs_control::reports::Health;
use fanfs_ds::simulated::{MemoryDisk, Stall, replicas};

use super::admin::{FSCK, attempt, run};
use super::*;

const ORPHAN: &str = "objects/01/0000000000000040";

impl Site {
    /// The disk of `node`, and the name of the file with the oldest object there.
    fn first_object(&self, node: Host) -> (MemoryDisk, String) {
        let disk = self.disks(node).remove(0);
        let (_, oldest) = replicas(&disk).pop_first().unwrap();
        (disk, oldest.file)
    }

    fn flip_a_bit(&self, node: Host) {
        let (disk, name) = self.first_object(node);
        disk.tamper(&name, |bytes| bytes[5000] ^= 1);
    }
}

#[test]
fn a_scrub_ends_although_files_are_made_faster_than_it_reads() {
    scenario(async || {
        let site = Site::slow(2, &[]).await;
        site.fill("", 4).await;
        let make_files = async {
            for number in 4..100 {
                site.write(&format!("/{number}")).await;
                sleep(SECOND / 4).await;
            }
        };
        tokio::select! {
            biased;
            () = make_files => panic!("the scrub has not ended"),
            findings = admin::run(Task::Scrub) => assert!(findings.contains("0 were damaged"), "{findings}"),
        }
    });
}

#[test]
fn a_reader_gets_past_a_damaged_copy_which_is_then_replaced() {
    scenario(async || {
        let site = Site::start(1, rule("/", 2, 1)).await;
        let nearest = site.add_node(1, |config| config.local_clients = vec![site.machine.host.ip().into()]);
        site.until_healthy().await;
        let paths = site.fill("", 1).await;
        site.flip_a_bit(nearest);
        site.assert_intact(&paths).await;
        site.assert_sound(2).await;
    });
}

#[test]
fn scrub_repairs_rot_that_the_page_cache_hides() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        let (paths, nodes) = (site.fill("", 3).await, site.nodes());
        let (disk, name) = site.first_object(nodes[0]);
        disk.rot(&name, 5000);
        assert_eq!(run(Task::Scrub).await, "Verified 6 copies, of which 1 were damaged.");
        site.cut_power(nodes[0]);
        site.cluster.start(nodes[0]);
        site.lose(nodes[1]).await;
        site.assert_intact(&paths).await;
    });
}

#[test]
fn scrub_finds_damage_in_an_object_that_is_opened_for_writing_meanwhile() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        site.fill("", 1).await;
        let (node, file) = (site.nodes()[0], site.machine.open("/0").await);
        site.flip_a_bit(node);
        let disk = site.disks(node).remove(0);
        disk.state().stall = Stall::Everything;
        let reopen = async {
            sleep(SECOND / 2).await;
            let resume = async {
                sleep(SECOND / 2).await;
                disk.state().stall = Stall::Nothing;
            };
            tokio::join!(biased; file.write(0, &[1; 4096], Stability::FileSync), resume);
        };
        let (findings, ()) = tokio::join!(biased; run(Task::Scrub), reopen);
        assert!(findings.contains("of which 1 were damaged"), "{findings}");
    });
}

#[test]
fn the_background_scrub_finds_damage_within_its_period() {
    scenario(async || {
        let mut cluster = Cluster::new(rule("/", 2, 1));
        cluster.config.get_mut().healing.scrub_every = Some(30 * SECOND);
        let site = Site::around(cluster, 2).await;
        site.fill("", 3).await;
        site.flip_a_bit(site.nodes()[0]);
        sleep(35 * SECOND).await;
        let (disk, name) = site.first_object(site.nodes()[0]);
        assert!(disk.contents(&name) == Some(contents("/0")));
    });
}

#[test]
fn a_file_without_a_good_copy_gives_an_error_and_status_names_it() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        site.machine.make_directory("/directory").await;
        let (paths, nodes) = (site.fill("/directory", 2).await, site.nodes());
        site.flip_a_bit(nodes[0]);
        let (disk, name) = site.first_object(nodes[1]);
        disk.unlink(&name);
        assert_eq!((site.read(&paths[0]).await, site.read(&paths[1]).await), (Err(Status::Io), Ok(())));
        assert!(!attempt(Task::Scrub).await.unwrap().succeeded);
        sleep(SECOND).await;
        assert_eq!((site.status().health, &site.status().lost_files[..]), (Health::Degraded, &paths[..1]));
        site.machine.remove(&paths[0]).await;
        site.assert_sound(2).await;
    });
}

#[test]
fn fsck_replaces_a_missing_copy() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        site.fill("", 2).await;
        let (disk, name) = site.first_object(site.nodes()[0]);
        disk.unlink(&name);
        assert!(run(FSCK).await.contains("1 copies were missing"));
        assert!(disk.contents(&name) == Some(contents("/0")));
    });
}

#[test]
fn fsck_deletes_orphans_and_nothing_else() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        let paths = site.fill("", 2).await;
        site.disks(site.nodes()[0])[0].plant(ORPHAN, b"stray");
        assert!(run(FSCK).await.contains("Deleted 1 orphans of 5 bytes"));
        site.assert_sound(2).await;
        site.assert_intact(&paths).await;
    });
}

#[test]
fn fsck_corrects_counts_of_references() {
    for wrong in [1, 3] {
        scenario(async || {
            let site = Site::start(2, rule("/", 2, 1)).await;
            site.fill("", 1).await;
            let (source, clone) = (site.machine.open("/0").await, site.machine.open("/clone").await);
            clone.clone_whole(&source).await;
            source.close().await;
            site.at_once(site.metadata().miscount_references(wrong));
            assert!(run(FSCK).await.contains("Corrected the count of references of 1 objects"));
            site.machine.remove("/0").await;
            assert!(clone.read(0, FILE_BYTES).await == Ok(contents("/0")));
            clone.close().await;
            site.machine.remove("/clone").await;
            site.assert_empty().await;
        });
    }
}

#[test]
fn fsck_keeps_an_object_that_a_faulty_store_has_lost_track_of() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        site.fill("", 1).await;
        site.at_once(site.metadata().lose_a_segment_row("0"));
        assert!(!attempt(FSCK).await.unwrap().succeeded);
        sleep(5 * SECOND).await;
        assert_eq!(site.object_count(site.nodes()[0]), 1);
    });
}

#[test]
fn a_file_whose_open_segment_is_lost_does_not_just_look_shorter() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        let (file, node) = (site.machine.open("/file").await, site.nodes()[0]);
        file.write(0, &contents("/file"), Stability::FileSync).await;
        let (disk, name) = site.first_object(node);
        disk.unlink(&name);
        assert_eq!(file.stat().await.1, 1);
        assert_eq!(file.read(0, FILE_BYTES).await, Err(Status::Io));
    });
}

#[test]
fn an_old_copy_of_the_store_gets_no_drive_whose_ids_it_would_issue_again() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        let go_back = site.store.snapshot();
        site.fill("", 2).await;
        site.crash(Host::METADATA);
        go_back();
        site.cluster.start(Host::METADATA);
        sleep(10 * SECOND).await;
        assert_eq!((site.status().health, site.object_count(site.nodes()[0])), (Health::Down, 2));
    });
}

#[test]
fn fsck_fails_while_a_drive_with_data_is_away() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        site.fill("", 1).await;
        site.lose(site.nodes()[0]).await;
        assert!(!attempt(FSCK).await.unwrap().succeeded);
    });
}
