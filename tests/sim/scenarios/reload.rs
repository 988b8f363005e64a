//! New settings for servers that run.

use fanfs_control::Task;
use fanfs_ds::simulated::Condition;

use super::*;

const OTHER_URL: &str = "s3://cold/other";

#[test]
fn a_bucket_that_is_added_takes_data() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[]).await;
        site.set_archive(None);
        let paths = site.fill("", 1).await;
        site.set_archive(Some(ARCHIVE_URL));
        site.follow(&[archive_after(None)]);
        until_in("/0", "archive").await;
        site.assert_intact(&paths).await;
    });
}

#[test]
fn reads_follow_a_url_that_is_corrected() {
    scenario(async || {
        let (site, paths) = Site::archived(1).await;
        site.set_archive(Some(OTHER_URL));
        assert_eq!(site.read("/0").await, Err(Status::Io));
        site.set_archive(Some(ARCHIVE_URL));
        site.assert_intact(&paths).await;
        admin::run(Task::Scrub).await;
    });
}

#[test]
fn an_upload_to_a_url_that_changes_meanwhile_does_not_count() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[]).await;
        let paths = site.fill("", 1).await;
        site.bucket.set(Condition::Hung);
        site.follow(&[archive_after(None)]);
        sleep(2 * SECOND).await;
        site.set_archive(Some(OTHER_URL));
        site.bucket.set(Condition::Healthy);
        site.until_drives_are_empty().await;
        site.assert_intact(&paths).await;
    });
}

#[test]
fn data_leaves_a_node_that_changes_its_tier() {
    scenario(async || {
        let site = Site::start(3, rule("/", 2, 1)).await;
        let (paths, node) = (site.fill("", 6).await, site.nodes()[0]);
        assert!(site.object_count(node) > 0);
        site.reload(node, |config| config.tier = tier(GPU));
        sleep(SECOND).await;
        site.assert_sound(2).await;
        assert_eq!((site.object_count(node), &site.status().nodes[0].tier[..]), (0, GPU));
        site.assert_intact(&paths).await;
    });
}

#[test]
fn local_writes_follow_new_local_clients() {
    scenario(async || {
        let (site, gpu) = Site::with_gpu(&[write_locally()]).await;
        let (open, data) = (site.machine.open("/open").await, contents("/open"));
        open.write(0, &data[..100], Stability::Unstable).await;
        site.reload(gpu, |config| config.local_clients = vec![Host::client(1).ip().into()]);
        sleep(SECOND).await;
        open.write(100, &data[100..], Stability::Unstable).await;
        open.close().await;
        site.write("/far").await;
        let near = Machine::mount(Host::client(1), Route::Layouts).open("/near").await;
        near.write(0, b"x", Stability::FileSync).await;
        assert_eq!([tiers("/far").await, tiers("/near").await], ["default default", "gpu"]);
        assert_eq!(site.read("/open").await, Ok(()));
    });
}
