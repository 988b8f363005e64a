//! A bucket as the cold tier.

use fanfs_control::Task;
use fanfs_ds::simulated::Condition;
use object_store::ObjectStoreExt;
use tokio::time::{Instant, timeout};

use super::*;

impl Site {
    /// Starts a site with files that only the bucket holds.
    pub(super) async fn archived(count: usize) -> (Self, Vec<String>) {
        let (site, _) = Self::with_gpu(&[archive_after(None)]).await;
        let paths = site.fill("", count).await;
        site.until_drives_are_empty().await;
        assert_eq!(site.bucket.keys().await.len(), count);
        (site, paths)
    }

    pub(super) async fn until_keys(&self, count: usize) {
        let began = Instant::now();
        while let keys = self.bucket.keys().await
            && keys.len() != count
        {
            assert!(began.elapsed() < 120 * SECOND, "the bucket has {keys:?}");
            sleep(SECOND).await;
        }
    }
}

#[test]
fn an_archived_file_reads_as_before_and_is_then_cached() {
    scenario(async || {
        let (site, paths) = Site::archived(1).await;
        assert_eq!(tiers("/0").await, "archive");
        site.assert_intact(&paths).await;
        until_in("/0", "archive default+").await;
        site.bucket.set(Condition::Absent);
        site.assert_intact(&paths).await;
    });
}

#[test]
fn a_write_reaches_a_reader_of_the_bucket_and_replaces_the_key() {
    scenario(async || {
        let (site, _) = Site::archived(1).await;
        let (old_keys, reader) = (site.bucket.keys().await, site.machine.open("/0").await);
        assert_eq!(reader.read(0, 5).await.unwrap(), contents("/0")[..5]);
        let writer = Machine::mount(Host::client(1), Route::Layouts).open("/0").await;
        writer.write(0, b"new", Stability::FileSync).await;
        assert_eq!(reader.read(0, 5).await.unwrap(), [b"new", &contents("/0")[3..5]].concat());
        writer.close().await;
        reader.close().await;
        admin::run(admin::wait("/")).await;
        site.until_keys(1).await;
        assert_ne!(site.bucket.keys().await, old_keys);
    });
}

#[test]
fn removing_a_file_deletes_its_key_even_if_the_bucket_is_away_at_first() {
    scenario(async || {
        let (site, _) = Site::archived(1).await;
        site.bucket.set(Condition::Throttling);
        site.machine.remove("/0").await;
        sleep(5 * SECOND).await;
        site.restart(Host::METADATA);
        site.bucket.set(Condition::Healthy);
        site.assert_empty().await;
    });
}

#[test]
fn the_drives_keep_their_copies_until_an_upload_is_verified() {
    for condition in [Condition::Corrupting, Condition::LosingReplies, Condition::Absent] {
        scenario(async || {
            let (site, _) = Site::with_gpu(&[archive_after(None)]).await;
            site.bucket.set(condition);
            site.write("/f").await;
            site.until_warned("cannot use bucket \"archive\"").await;
            assert_eq!(tiers("/f").await, "default default", "{condition:?}");
            site.bucket.set(Condition::Healthy);
            until_in("/f", "archive").await;
            site.until_keys(1).await;
            assert_eq!(site.read("/f").await, Ok(()));
        });
    }
}

#[test]
fn a_put_that_lands_after_its_upload_has_failed_leaves_no_key() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[archive_after(None)]).await;
        site.bucket.set(Condition::Corrupting);
        site.write("/f").await;
        site.until_keys(1).await;
        let failed = site.bucket.keys().await.remove(0);
        site.bucket.set(Condition::Healthy);
        until_in("/f", "archive").await;
        sleep(10 * SECOND).await;
        assert!(!site.bucket.keys().await.contains(&failed));
        site.bucket.contents.put(&failed, "late".into()).await.unwrap();
        site.until_keys(1).await;
        assert_eq!(site.read("/f").await, Ok(()));
    });
}

#[test]
fn a_hung_bucket_holds_up_neither_a_writer_nor_a_rebuild() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[]).await;
        let paths = site.fill("", 80).await;
        site.add_node(1, |_| {});
        site.bucket.set(Condition::Hung);
        site.follow(&[archive_after(None)]);
        sleep(2 * SECOND).await;
        timeout(2 * SECOND, site.write(&paths[0])).await.unwrap();
        site.destroy(holders(&paths[1]).await[0]);
        sleep(REBUILD_AFTER + LEASE + 2 * SECOND).await;
        for path in &paths {
            assert_eq!(tiers(path).await, "default default", "{path}");
        }
        assert_eq!(site.objects().into_values().map(|holders| holders.len()).sum::<usize>(), 160);
        site.bucket.set(Condition::Healthy);
        admin::run(admin::wait("/")).await;
        site.until_keys(80).await;
        site.assert_intact(&paths).await;
    });
}

#[test]
fn a_missing_key_is_an_error_until_it_is_back_and_scrub_finds_both() {
    scenario(async || {
        let (site, _) = Site::archived(1).await;
        let (key, mut bytes) = (site.bucket.keys().await.remove(0), Vec::new());
        site.bucket.edit(&key, |stored| std::mem::swap(stored, &mut bytes)).await;
        assert!(!admin::attempt(Task::Scrub).await.unwrap().succeeded);
        assert_eq!(
            (site.read("/0").await, admin::status().await.lost_files),
            (Err(Status::Io), vec!["/0".into()])
        );
        site.bucket.edit(&key, |stored| *stored = bytes).await;
        admin::run(Task::Scrub).await;
        assert_eq!(site.read("/0").await, Ok(()));
    });
}

#[test]
fn data_comes_back_when_its_rule_goes() {
    scenario(async || {
        let (site, paths) = Site::archived(3).await;
        site.follow(&[]);
        site.assert_sound(2).await;
        site.until_keys(0).await;
        site.assert_intact(&paths).await;
    });
}

#[test]
fn a_bucket_that_leaves_the_configuration_gives_errors_and_a_warning() {
    scenario(async || {
        let (site, _) = Site::archived(1).await;
        site.set_archive(None);
        site.until_warned("Bucket \"archive\" holds data but is not in the configuration").await;
        assert_eq!(site.read("/0").await, Err(Status::Io));
        assert!(!admin::attempt(Task::Scrub).await.unwrap().succeeded);
        site.set_archive(Some(ARCHIVE_URL));
        assert_eq!(site.read("/0").await, Ok(()));
    });
}

#[test]
fn a_checkpoint_goes_from_its_node_straight_to_the_bucket() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[write_locally(), archive_after(None)]).await;
        site.fill("", 1).await;
        assert_eq!((tiers("/0").await, site.files_sent()), ("archive".into(), 0));
    });
}

#[test]
fn a_corrupt_key_stays_lost_after_a_scrub() {
    scenario(async || {
        let (site, _) = Site::archived(1).await;
        site.bucket.edit(&site.bucket.keys().await[0], |stored| stored[1000] ^= 1).await;
        assert_eq!(site.read("/0").await, Err(Status::Io));
        assert!(!admin::attempt(Task::Scrub).await.unwrap().succeeded);
    });
}

#[test]
fn the_background_scrub_checks_keys_even_if_the_drives_hold_nothing() {
    scenario(async || {
        let mut cluster = Cluster::new(rule("/", 2, 1));
        cluster.config.get_mut().policies.push(archive_after(None));
        cluster.config.get_mut().healing.scrub_every = Some(10 * SECOND);
        let site = Site::around(cluster, 2).await;
        site.fill("", 1).await;
        site.until_drives_are_empty().await;
        site.bucket.edit(&site.bucket.keys().await[0], Vec::clear).await;
        sleep(25 * SECOND).await;
        assert_eq!(site.status().lost_files, ["/0"]);
    });
}

#[test]
fn a_slow_bucket_does_not_fail_a_drain() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[]).await;
        site.fill("", 4).await;
        let leaving = holders("/0").await[0];
        site.add_node(1, |_| {});
        site.bucket.set(Condition::Slow(20 * SECOND));
        site.follow(&[archive_after(None)]);
        admin::run(Task::Drain(admin::drives_of(leaving))).await;
    });
}
