//! Staging, caching and eviction.

use fanfs_control::{StageTarget, Task};
use fanfs_mds::harness::bytes;

use super::*;

const HOUR: u64 = 3600;
const PLAIN: &str = "default default";
const CACHED: &str = "default default gpu+";

fn to_gpus(path: &str, seconds: u64) -> Task {
    admin::stage(path, StageTarget::Tier(tier(GPU)), seconds)
}

#[test]
fn staged_copies_are_spread_and_go_at_the_later_of_two_expiries() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[]).await;
        let (other, paths) = (site.add_gpu_node(Host::client(1)), site.fill("", 8).await);
        site.until_healthy().await;
        admin::run(to_gpus("/", 60)).await;
        admin::run(to_gpus("/", 1)).await;
        site.restart(Host::METADATA);
        sleep(40 * SECOND).await;
        let counts = [gpu, other].map(|node| site.object_count(node));
        assert!(counts[0] + counts[1] == 8 && counts[0].min(counts[1]) >= 3, "{counts:?}");
        sleep(25 * SECOND).await;
        assert_eq!([gpu, other].map(|node| site.object_count(node)), [0, 0]);
        site.assert_intact(&paths).await;
    });
}

#[test]
fn stage_counts_no_copy_on_a_node_that_has_just_died() {
    scenario(async || {
        let (site, dead) = Site::with_gpu(&[]).await;
        site.fill("", 2).await;
        admin::run(to_gpus("/", HOUR)).await;
        let other = site.add_gpu_node(Host::client(1));
        site.until_healthy().await;
        site.set_frozen(dead, true);
        let on_dead = admin::stage("/", StageTarget::Nodes([dead.name()].into_iter().collect()), HOUR);
        assert!(admin::attempt(on_dead).await.is_err());
        admin::run(to_gpus("/", HOUR)).await;
        assert_eq!(site.object_count(other), 2);
    });
}

#[test]
fn each_named_node_gets_a_whole_copy_until_it_is_unstaged() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[]).await;
        let nodes = [gpu, site.add_gpu_node(Host::client(1))];
        site.fill("", 4).await;
        site.until_healthy().await;
        admin::run(admin::stage("/", StageTarget::Nodes(nodes.iter().map(|it| it.name()).collect()), HOUR))
            .await;
        assert_eq!(nodes.map(|node| site.object_count(node)), [4, 4]);
        admin::run(Task::Unstage { path: bytes("/") }).await;
        site.assert_sound(2).await;
    });
}

#[test]
fn a_writer_that_is_slow_to_ask_again_does_not_find_the_cached_copy_back() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[cache_on_gpus()]).await;
        let file = Machine::mount(Host::client(1), Route::Proxy).open("/file").await;
        file.write(0, b"first", Stability::FileSync).await;
        // Without a node to spare, the cached copy would become a durable one.
        site.add_node(1, |_| {});
        sleep(SECOND).await;
        // While its call to the head hangs, the metadata server asks for another chain only twice a second.
        site.set_frozen(holders("/file").await[0], true);
        let written = tokio::time::timeout(10 * SECOND, file.write(0, b"later", Stability::FileSync));
        written.await.expect("the writer got its turn");
    });
}

#[test]
fn a_write_leaves_no_cached_copy_stale_and_is_cached_again() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[]).await;
        site.fill("", 1).await;
        admin::run(to_gpus("/0", HOUR)).await;
        let reader = site.machine.open("/0").await;
        assert_eq!(reader.read(0, 3).await.unwrap(), contents("/0")[..3]);
        let writer = Machine::mount(Host::client(1), Route::Layouts).open("/0").await;
        writer.write(0, b"new", Stability::FileSync).await;
        assert_eq!((reader.read(0, 3).await.unwrap(), tiers("/0").await), (b"new".into(), PLAIN.into()));
        writer.close().await;
        reader.close().await;
        until_in("/0", CACHED).await;
        assert_eq!(site.machine.open("/0").await.read(0, 3).await.unwrap(), b"new");
    });
}

#[test]
fn the_least_recently_read_copy_is_evicted_and_a_read_brings_it_back() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[cache_on_gpus()]).await;
        site.limit_room(gpu, 3);
        for path in ["/a", "/b", "/c"] {
            site.write(path).await;
            admin::run(admin::wait(path)).await;
            sleep(3 * SECOND).await;
        }
        site.assert_intact(&["/a".into()]).await;
        sleep(3 * SECOND).await;
        site.write("/d").await;
        admin::run(admin::wait("/")).await;
        sleep(20 * SECOND).await;
        assert_eq!(
            [tiers("/a").await, tiers("/b").await, tiers("/c").await, tiers("/d").await],
            [CACHED, PLAIN, CACHED, CACHED]
        );
        site.assert_intact(&["/b".into()]).await;
        until_in("/b", CACHED).await;
        assert_eq!(tiers("/c").await, PLAIN);
    });
}

#[test]
fn what_does_not_fit_is_refused_before_anything_is_evicted() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[]).await;
        site.limit_room(gpu, 3);
        site.fill("", 5).await;
        sleep(SECOND).await;
        admin::run(to_gpus("/0", HOUR)).await;
        sleep(2 * SECOND).await;
        let refusal = admin::attempt(to_gpus("/", HOUR)).await.unwrap_err();
        assert!(refusal.starts_with("it needs 160.00 KiB on tier \"gpu\""), "{refusal}");
        let refusal =
            admin::attempt(admin::stage("/", StageTarget::Tier(tier("nvme")), HOUR)).await.unwrap_err();
        assert!(refusal.starts_with("there is no tier \"nvme\""), "{refusal}");
        assert_eq!((tiers("/0").await, site.object_count(gpu)), (CACHED.into(), 1));
    });
}

#[test]
fn neither_a_durable_copy_nor_the_last_one_is_evicted() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[cache_on_gpus()]).await;
        let paths = site.fill("", 2).await;
        for node in site.nodes().into_iter().filter(|&node| node != gpu) {
            site.destroy(node);
        }
        sleep(LEASE + SECOND).await;
        site.disks(gpu)[0].state().available_bytes = 0;
        site.follow(&[]);
        sleep(3 * REBUILD_AFTER).await;
        site.assert_intact(&paths).await;
        for _ in 0..2 {
            site.add_node(1, |_| {});
        }
        until_in("/0", PLAIN).await;
    });
}

#[test]
fn a_rule_that_goes_takes_its_cached_copies_along() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[cache_on_gpus()]).await;
        site.fill("", 3).await;
        assert_eq!(site.object_count(gpu), 3);
        site.follow(&[]);
        site.assert_sound(2).await;
    });
}

#[test]
fn staging_a_set_again_evicts_none_of_it() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[]).await;
        site.limit_room(gpu, 3);
        site.machine.make_directory("/set").await;
        for path in ["/set/a", "/set/b", "/other", "/set/c"] {
            site.write(path).await;
            sleep(3 * SECOND).await;
            admin::run(to_gpus(if path == "/other" { path } else { "/set" }, HOUR)).await;
        }
        assert_eq!([tiers("/set/a").await, tiers("/other").await], [CACHED, PLAIN]);
    });
}
