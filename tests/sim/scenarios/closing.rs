//! A `close` that succeeds is true, whatever the cluster does meanwhile.

use fanfs_control::Task;
use fanfs_control::reports::DriveState;
use fanfs_ds::simulated::Tables;
use futures_util::future::join_all;

use super::*;
use crate::client::File;
use crate::versions::take_snapshot;

/// Free space that is beyond a drive's reserve, but within the margin that is kept from layouts.
const NEARLY_FULL_BYTES: u64 = 56 << 20;

pub(super) fn other_machine() -> Arc<Machine> {
    Machine::mount(Host::client(1), Route::Layouts)
}

pub(super) async fn read_all(machine: &Arc<Machine>, path: &str) -> Vec<u8> {
    let file = machine.open_to_read(path).await;
    let data = file.read(0, 2 * FILE_BYTES).await.unwrap();
    file.close().await;
    data
}

impl Site {
    /// Opens a file with a layout, and with some bytes that are written but not committed.
    pub(super) async fn begin_writing(&self, path: &str) -> Arc<File> {
        let file = self.machine.open_to_write(path).await;
        file.write(0, b"first ", Stability::Unstable).await;
        file
    }

    /// Finishes a file. Nothing may be left for later, or have been recalled.
    async fn finish_undisturbed(&self, file: &Arc<File>) {
        file.buffer(6, b"second").await;
        file.close().await;
        assert!(file.is_clean(), "close has left pages dirty");
        assert_eq!(self.machine.recall_count(), 0);
    }

    fn set_room(&self, node: Host, available_bytes: u64) {
        self.disks(node)[0].state().available_bytes = available_bytes;
    }
}

#[test]
fn another_clients_loss_of_its_export_ends_its_reads_and_disturbs_no_writer() {
    scenario(async || {
        let (site, other) = (Site::start(3, rule("/", 2, 1)).await, other_machine());
        site.write("/old").await;
        let (kept, lost) = (site.machine.open_to_read("/old").await, other.open_to_write("/old").await);
        lost.write(0, b"old", Stability::FileSync).await;
        assert!(take_snapshot("/", "s").await);
        // That copies the shared object, so the data server now reads for this handle by a route that it remembers.
        lost.write(0, b"new", Stability::FileSync).await;
        let reading = other.open_to_read("/.snapshot/s/old").await;
        let (old, layouts) =
            (kept.read(0, 9).await.unwrap(), [lost.keep_layout().await, reading.keep_layout().await]);
        let outcomes = async || join_all(layouts.iter().map(|read| read())).await;
        assert_eq!(outcomes().await, [Ok(()); 2]);
        let file = site.begin_writing("/f").await;

        let mut config = site.config.borrow().clone();
        config.exports[0].clients = vec![Host::client(0).ip().into()];
        site.metadata().reconfigure(&config).await.unwrap();
        sleep(SECOND).await;
        assert_eq!(outcomes().await, [Err(fanfs_xdr::nfs3::Status::Stale); 2]);
        assert_eq!(kept.read(0, 9).await.unwrap(), old);
        site.finish_undisturbed(&file).await;
        assert_eq!(site.machine.refusal_count(), 0);
        assert_eq!(read_all(&site.machine, "/f").await, b"first second");
    });
}

#[test]
fn a_client_that_leaves_its_files_empty_gets_objects_only_by_writing() {
    scenario(async || {
        let (site, reader) = (Site::start(3, rule("/", 2, 1)).await, other_machine());
        let objects =
            || site.at_once(site.metadata().leftovers()).into_iter().find(|it| it.0 == "stored objects");
        let is_placed_at_open = async |path: &str| {
            let before = objects();
            let file = site.machine.open_to_write(path).await;
            let is_placed = objects() > before;
            file.close().await;
            is_placed
        };
        for number in 0..2 * site.limits.empty_files_min {
            assert_eq!(is_placed_at_open(&format!("/{number}")).await, number < site.limits.empty_files_min);
        }

        let file = site.machine.open_to_write("/f").await;
        assert_eq!(file.read(0, 99).await.unwrap(), b"");
        assert!(take_snapshot("/", "s").await);
        file.write(0, b"first ", Stability::Unstable).await;
        assert_eq!(file.read(0, 99).await.unwrap(), b"first ");
        assert_eq!(holders("/f").await.len(), 2);
        site.finish_undisturbed(&file).await;
        assert_eq!(site.machine.refusal_count(), 0);
        assert_eq!(read_all(&reader, "/f").await, b"first second");
        assert_eq!(read_all(&reader, "/.snapshot/s/f").await, b"");
        assert!(is_placed_at_open("/next").await);
    });
}

#[test]
fn a_snapshot_does_not_disturb_a_writer() {
    scenario(async || {
        let (site, reader) = (Site::start(3, rule("/", 2, 1)).await, other_machine());
        let file = site.begin_writing("/f").await;
        assert!(take_snapshot("/", "s").await);
        file.write(12, b"!", Stability::Unstable).await;
        assert_eq!(file.read(0, 99).await.unwrap(), b"first \0\0\0\0\0\0!");
        site.finish_undisturbed(&file).await;
        assert_eq!(read_all(&reader, "/f").await, b"first second!");
        assert_eq!(read_all(&reader, "/.snapshot/s/f").await, b"first ");
    });
}

#[test]
fn a_drained_node_passes_its_writers_calls_on() {
    scenario(async || {
        let site = Site::start(3, rule("/", 1, 1)).await;
        let file = site.begin_writing("/f").await;
        let first = holders("/f").await[0];
        admin::run(Task::Drain(admin::drives_of(first))).await;
        file.write(12, b"!", Stability::Unstable).await;
        assert_eq!(file.read(0, 6).await.unwrap(), b"first ");
        site.finish_undisturbed(&file).await;
        assert_eq!(read_all(&other_machine(), "/f").await, b"first second!");
        assert_eq!(site.object_count(first), 0);
    });
}

#[test]
fn a_second_rank_that_truncates_does_not_disturb_the_first() {
    scenario(async || {
        let (site, rank) = (Site::start(2, rule("/", 2, 1)).await, other_machine());
        let file = site.begin_writing("/f").await;
        let other = rank.open_emptied("/f").await;
        site.finish_undisturbed(&file).await;
        other.close().await;
        assert_eq!(read_all(&rank, "/f").await, b"\0\0\0\0\0\0second");
    });
}

#[test]
fn a_layout_outlasts_the_floor_of_its_drive() {
    scenario(async || {
        let mut cluster = Cluster::new(rule("/", 1, 1));
        cluster.tables.closed_max = 2;
        let site = Site::around(cluster, 1).await;
        let file = site.machine.open_to_write("/f").await;
        site.fill("", 8).await;
        file.buffer(0, b"first ").await;
        site.finish_undisturbed(&file).await;
        assert_eq!(read_all(&other_machine(), "/f").await, b"first second");
    });
}

#[test]
fn the_loss_of_a_later_copy_does_not_disturb_a_writer() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        let file = site.begin_writing("/f").await;
        site.cut_power(holders("/f").await[1]);
        site.finish_undisturbed(&file).await;
        assert_eq!(read_all(&other_machine(), "/f").await, b"first second");
    });
}

#[test]
fn a_copy_that_missed_a_commit_never_stands_in() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        let file = site.begin_writing("/f").await;
        let [head, tail] = holders("/f").await[..] else { panic!() };
        site.cut_power(tail);
        file.close().await;
        assert!(file.is_clean());
        assert_eq!(holders("/f").await, [head]);
    });
}

#[test]
fn a_restart_of_a_later_copy_has_uncommitted_pages_written_again_before_others_read() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        let file = site.begin_writing("/f").await;
        let tail = holders("/f").await[1];
        site.cut_power(tail);
        site.start(tail);
        // Long after any doubt that began with the restart.
        sleep(100 * SECOND).await;
        file.close().await;
        assert!(!file.is_clean());
        assert_eq!(read_all(&other_machine(), "/f").await, b"first ");
        assert!(file.is_clean());
        site.assert_sound(2).await;
    });
}

#[test]
fn a_segment_on_a_full_drive_moves_and_the_drive_is_relieved() {
    for copies in [1, 2] {
        scenario(async || {
            let site = Site::start(3, rule("/", copies, 1)).await;
            let (paths, file) = (site.fill("", 6).await, site.begin_writing("/f").await);
            let full = *holders("/f").await.last().unwrap();
            site.set_room(full, 0);
            sleep(SECOND / 2).await;
            site.finish_undisturbed(&file).await;
            assert_eq!(read_all(&other_machine(), "/f").await, b"first second");
            assert_eq!(holders("/f").await.len(), copies as usize);
            until(|| Some(site.object_count(full)).filter(|&left| left > 0).map_or(Ok(()), Err)).await;
            site.assert_intact(&paths).await;
        });
    }
}

#[test]
fn a_full_tier_fails_the_close() {
    scenario(async || {
        let site = Site::start(1, rule("/", 1, 1)).await;
        let (node, early) = (site.nodes()[0], site.begin_writing("/early").await);
        site.set_room(node, NEARLY_FULL_BYTES);
        sleep(SECOND).await;
        site.write("/fits").await;
        let late = site.begin_writing("/late").await;
        site.set_room(node, 0);
        sleep(SECOND).await;
        for (file, error) in [(early, Status::Io), (late, Status::NoSpc)] {
            file.buffer(6, b"second").await;
            assert_eq!(file.try_close().await, Err(error));
        }
        assert_eq!(read_all(&other_machine(), "/fits").await, contents("/fits"));
    });
}

#[test]
fn a_drive_at_its_limit_of_open_objects_is_not_full_and_takes_every_write() {
    scenario(async || {
        let mut cluster = Cluster::new(rule("/", 1, 1));
        cluster.tables = Tables { open_max: 2, ..Tables::default() };
        let (site, mut files) = (Site::around(cluster, 1).await, Vec::new());
        for number in 0..6 {
            files.push(site.begin_writing(&format!("/{number}")).await);
            let drive = &site.status().nodes[0].drives[0];
            assert!(drive.state == DriveState::Up && drive.free_bytes > 0);
        }
        join_all(files.iter().map(|file| site.finish_undisturbed(file))).await;
        assert_eq!(read_all(&other_machine(), "/0").await, b"first second");
    });
}

#[test]
fn space_is_set_aside_on_another_drive_than_one_that_has_just_filled() {
    scenario(async || {
        let site = Site::start(2, rule("/", 1, 1)).await;
        let file = site.begin_writing("/f").await;
        file.allocate(0, 4096).await;
        site.set_room(holders("/f").await[0], 0);
        file.allocate(0, 8192).await;
        site.finish_undisturbed(&file).await;
        assert_eq!(read_all(&other_machine(), "/f").await[..12], *b"first second");
    });
}

#[test]
fn no_write_lands_after_its_client_has_given_it_up() {
    let stop_metadata =
        |site: &Site, is_on| if is_on { site.crash(Host::METADATA) } else { site.start(Host::METADATA) };
    let freeze_all = |site: &Site, is_on| {
        for host in site.nodes().into_iter().chain([Host::METADATA]) {
            site.set_frozen(host, is_on);
        }
    };
    let cut_client =
        |site: &Site, is_on| network().set_cut(site.nodes()[0].ip(), site.machine.host.ip(), is_on);
    let faults: [fn(&Site, bool); 3] = [stop_metadata, freeze_all, cut_client];
    for fault in faults {
        scenario(async || {
            let site = Site::start(1, rule("/", 1, 1)).await;
            let file = site.begin_writing("/f").await;
            let outage = async {
                fault(&site, true);
                sleep(200 * SECOND).await;
                fault(&site, false);
            };
            let overwrite = async {
                sleep(5 * SECOND).await;
                for round in 1..=4 {
                    let data = [round];
                    join_all((0..6).map(|block| file.write(block, &data, Stability::Unstable))).await;
                }
                file.close().await;
            };
            tokio::join!(biased; outage, overwrite);
            assert_eq!(read_all(&other_machine(), "/f").await, [4; 6]);
            sleep(60 * SECOND).await;
            assert_eq!(read_all(&site.machine, "/f").await, [4; 6]);
        });
    }
}
