//! A store that is restored from a backup, and meets drives and a bucket that have moved on.

use fanfs_control::Task;

use super::admin::{FSCK, attempt, drives_of, run};
use super::*;

const DISCARD_NEWER: Task = Task::Check { discard_newer: true };

impl Site {
    /// Takes a backup of the store, lets `change` happen, and restores that. The client mounts anew.
    async fn restored_after(self, change: impl AsyncFnOnce(&Self)) -> Self {
        self.status();
        let restore = self.store.snapshot();
        change(&self).await;
        self.crash(Host::METADATA);
        restore();
        self.cluster.start(Host::METADATA);
        self.at_once(self.metadata().pretend_restored());
        self.restart(Host::METADATA);
        sleep(SECOND * 100).await;
        Self { machine: Machine::mount(Host::client(1), Route::Layouts), ..self }
    }
}

#[test]
fn after_a_restore_fsck_finds_what_was_archived_since_the_backup() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[]).await;
        let paths = site.fill("", 2).await;
        let archive = async |site: &Site| {
            site.follow(&[archive_after(None)]);
            site.until_drives_are_empty().await;
        };
        let site = site.restored_after(archive).await;
        assert!(run(FSCK).await.contains("2 lost segments were found in buckets."));
        site.assert_intact(&paths).await;
    });
}

#[test]
fn after_a_restore_fsck_discards_nothing_that_came_back_from_the_bucket() {
    scenario(async || {
        let (site, paths) = Site::archived(2).await;
        let recall = async |site: &Site| {
            site.follow(&[]);
            site.until_keys(0).await;
        };
        let site = site.restored_after(recall).await;
        run(DISCARD_NEWER).await;
        site.assert_intact(&paths).await;
    });
}

#[test]
fn after_a_restore_an_overwritten_file_is_archived_as_it_is() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[]).await;
        site.fill("", 1).await;
        let overwrite = async |site: &Site| {
            let file = site.machine.open("/0").await;
            file.write(0, b"new", Stability::FileSync).await;
            file.close().await;
        };
        let site = site.restored_after(overwrite).await;
        run(FSCK).await;
        site.follow(&[archive_after(None)]);
        until_in("/0", "archive").await;
        site.follow(&[]);
        until_in("/0", "default default").await;
        assert_eq!(site.machine.open("/0").await.read(0, 3).await.unwrap(), b"new");
    });
}

#[test]
fn after_a_restore_no_copy_is_dropped_until_fsck_has_run() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        site.fill("", 3).await;
        let copies = || site.nodes().into_iter().map(|node| site.object_count(node)).sum::<usize>();
        site.at_once(site.metadata().pretend_restored());
        site.config.borrow_mut().policies = vec![rule("/", 1, 1)];
        site.restart(Host::METADATA);
        sleep(20 * SECOND).await;
        assert_eq!(copies(), 6);
        run(FSCK).await;
        sleep(5 * SECOND).await;
        assert_eq!(copies(), 3);
    });
}

#[test]
fn after_a_restore_fsck_discards_nothing_while_the_node_that_it_was_moved_from_is_away() {
    scenario(async || {
        let mut cluster = Cluster::new(rule("/", 1, 1));
        cluster.config.get_mut().healing.rebuild_after = 3600 * SECOND;
        let site = Site::around(cluster, 1).await;
        let (paths, retired) = (site.fill("", 2).await, site.nodes()[0]);
        let retire = async |site: &Site| {
            site.add_node(1, |_| {});
            site.until_healthy().await;
            run(Task::Drain(drives_of(retired))).await;
            site.destroy(retired);
        };
        let site = site.restored_after(retire).await;
        assert!(!attempt(DISCARD_NEWER).await.unwrap().succeeded);
        assert_eq!(site.objects().len(), 2);
        attempt(Task::Remove { drives: drives_of(retired), lose_data: true }).await.unwrap();
        assert!(run(DISCARD_NEWER).await.contains("2 lost segments were found on other drives."));
        site.assert_intact(&paths).await;
    });
}

#[test]
fn after_a_restore_fsck_discards_nothing_while_a_bucket_is_not_in_the_configuration() {
    scenario(async || {
        let (site, paths) = Site::archived(2).await;
        let retire = async |site: &Site| {
            site.follow(&[]);
            site.until_keys(0).await;
            site.set_archive(None);
        };
        let site = site.restored_after(retire).await;
        let report = attempt(DISCARD_NEWER).await.unwrap();
        assert_eq!((report.succeeded, site.objects().len()), (false, 2));
        site.set_archive(Some(ARCHIVE_URL));
        run(DISCARD_NEWER).await;
        site.assert_intact(&paths).await;
    });
}
