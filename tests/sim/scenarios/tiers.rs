//! Tiers of drives, and writing to the writer's own node.

use fanfs_control::reports::Health;
use fanfs_layout::Filter;

use super::*;

#[test]
fn data_without_a_tier_stays_off_other_tiers_and_follows_a_new_rule() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[]).await;
        let paths = site.fill("", 8).await;
        assert_eq!(site.object_count(gpu), 0);
        site.add_gpu_node(Host::client(1));
        site.follow(&[keep_in(GPU)]);
        admin::run(admin::wait("/")).await;
        for path in &paths {
            assert_eq!(tiers(path).await, "gpu gpu");
        }
        site.assert_intact(&paths).await;
        site.assert_sound(2).await;
    });
}

#[test]
fn data_leaves_other_tiers_once_there_is_a_default_one() {
    scenario(async || {
        let cluster = Cluster::new(rule("/", 1, 1));
        cluster.add_gpu_node(Host::client(0));
        let site = Site::around(cluster, 0).await;
        site.fill("", 1).await;
        assert_eq!(tiers("/0").await, "gpu");
        site.add_node(1, |_| {});
        until_in("/0", "default").await;
    });
}

#[test]
fn a_rule_that_cannot_be_met_costs_no_copy_and_says_why() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[keep_in("nvme")]).await;
        site.write("/f").await;
        site.until_warned("Rule 2 cannot be met: no node has the tier \"nvme\"").await;
        assert_eq!(tiers("/f").await, "default default");

        site.follow(&[keep_in(GPU)]);
        until_in("/f", "default gpu").await;
        site.until_warned("1 segment cannot be placed as policy asks: tier \"gpu\" has no drive").await;
        assert!(
            admin::info("/f").await.segments[0].pending.last().unwrap().starts_with("blocked: tier \"gpu\"")
        );
        assert_eq!((site.status().health, site.read("/f").await), (Health::Ok, Ok(())));
    });
}

#[test]
fn a_local_write_stays_on_its_node_until_it_is_closed_and_then_drains() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[write_locally()]).await;
        let file = site.machine.open("/f").await;
        file.write(0, &contents("/f"), Stability::FileSync).await;
        sleep(20 * SECOND).await;
        assert_eq!((holders("/f").await, site.files_sent()), (vec![gpu], 0));
        let status = admin::status().await;
        assert_eq!((status.health, status.segments.undrained), (Health::Ok, 1));
        assert_eq!((status.undrained_bytes, status.undrained_files), (FILE_BYTES as u64, vec!["/f".into()]));
        file.close().await;
        admin::run(admin::wait("/f")).await;
        site.destroy(gpu);
        assert_eq!((tiers("/f").await, site.status().undrained_bytes), ("default default".into(), 0));
        assert_eq!(site.read("/f").await, Ok(()));
    });
}

#[test]
fn a_drain_sends_each_byte_over_the_link_of_the_writer_once() {
    for copies in [2, 3] {
        scenario(async || {
            let (site, gpu) = Site::with_gpu(&[write_locally(), rule("/", copies, 1)]).await;
            site.add_node(1, |_| {});
            site.until_healthy().await;
            let paths = site.fill("", 8).await;
            let left = network().delivered_bytes(|from, to| from == gpu.ip() && is_node(to));
            assert_eq!((left as usize / FILE_BYTES, site.files_sent()), (8, 8 * copies as usize));
            site.assert_intact(&paths).await;
        });
    }
}

#[test]
fn a_writer_without_drives_or_room_of_its_own_writes_to_the_durable_tier() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[write_locally()]).await;
        let stranger = Machine::mount(Host::client(1), Route::Layouts).open("/far").await;
        stranger.write(0, b"x", Stability::FileSync).await;
        site.limit_room(gpu, 0);
        sleep(3 * SECOND).await;
        site.write("/near").await;
        assert_eq!([tiers("/far").await, tiers("/near").await], ["default default"; 2]);
    });
}

#[test]
fn a_segment_spills_if_the_local_drive_fills_under_its_writer() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[write_locally()]).await;
        let (file, data) = (site.machine.open("/f").await, contents("/f"));
        file.write(0, &data[..100], Stability::FileSync).await;
        site.disks(gpu)[0].state().available_bytes = 0;
        sleep(3 * SECOND).await;
        file.write(100, &data[100..], Stability::FileSync).await;
        assert_eq!(tiers("/f").await, "default default");
        file.close().await;
        assert_eq!(site.read("/f").await, Ok(()));
    });
}

#[test]
fn a_drained_checkpoint_leaves_its_local_copy_as_the_cached_one() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[write_locally(), cache_on_gpus()]).await;
        site.fill("", 1).await;
        assert_eq!((tiers("/0").await, site.files_sent()), ("default default gpu+".into(), 2));
    });
}

#[test]
fn a_spill_to_a_tier_with_too_few_nodes_does_not_stop_the_writer() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[write_locally()]).await;
        site.lose(site.nodes()[1]).await;
        let (file, data) = (site.machine.open("/f").await, contents("/f"));
        file.write(0, &data[..100], Stability::FileSync).await;
        site.disks(gpu)[0].state().available_bytes = 0;
        sleep(3 * SECOND).await;
        file.write(100, &data[100..], Stability::FileSync).await;
        assert_eq!(file.read(0, FILE_BYTES).await, Ok(data));
        assert_eq!(tiers("/f").await, "default");
    });
}

#[test]
fn moving_an_idle_file_is_no_use_of_it() {
    scenario(async || {
        let filter = Filter { idle_seconds: Some(20), ..Filter::default() };
        let (site, _) = Site::with_gpu(&[Rule { filter, ..keep_in(GPU) }]).await;
        site.add_gpu_node(Host::client(1));
        site.fill("", 1).await;
        sleep(200 * SECOND).await;
        assert_eq!((tiers("/0").await, site.files_sent()), ("gpu gpu".into(), 3));
    });
}
