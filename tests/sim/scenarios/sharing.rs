//! Snapshots and clones of data that is not on the drives, and across a restore.

use fanfs_control::import::{ImportQuery, Outside, TransferReport};
use fanfs_control::quota::{DirectoryReport, Limits, QuotaList, QuotaQuery};
use fanfs_control::snapshot::{SnapshotList, SnapshotQuery, SnapshotReport};
use fanfs_control::{Backup, BackupPage, BackupReply, Bucket, Query, Source, Task};
use fanfs_ds::simulated::Condition;
use fanfs_mds::OfflineStore;
use fanfs_mds::harness::{bytes, cloning, deleting, taking};
use object_store::ObjectStoreExt;

use super::*;

async fn snapshot(query: SnapshotQuery) {
    admin::ask::<SnapshotReport>(Query::Snapshot(query)).await.unwrap();
}

/// Imports `s3://old/data` to `/old`.
async fn import() -> TransferReport {
    let location = Source::Prefix(Bucket::at("s3://old/data"));
    let (source, path) = (Outside { location, default_endpoint: None }, bytes("/old"));
    let query = ImportQuery {
        source,
        path,
        owner: None,
        mode: None,
        accepts_empty: true,
        restores: false,
        trusts_mtime: false,
        takes_snapshots: false,
    };
    let report: TransferReport = admin::ask(Query::Import(query)).await.unwrap();
    assert_eq!(report.failed, 0, "{report:?}");
    report
}

fn move_in() -> Rule {
    Rule { path: rule("/old", 2, 1).path, ..keep_in("default") }
}

impl Site {
    /// Starts a site in which each of `names` is in `/old`, with the contents of its name.
    async fn imported(names: &[&str]) -> Self {
        let site = Self::start(2, rule("/", 2, 1)).await;
        for name in names {
            site.put_in_source(name, contents(name)).await;
        }
        import().await;
        site
    }

    async fn put_in_source(&self, name: &str, data: Vec<u8>) {
        self.bucket.contents.put(&format!("data/{name}").into(), data.into()).await.unwrap();
    }

    async fn clear_source(&self) {
        for key in self.bucket.keys().await {
            self.bucket.contents.delete(&key).await.unwrap();
        }
    }

    /// Whether `path` has the contents that go with `original`.
    async fn read_as(&self, path: &str, original: &str) -> Result<(), Status> {
        let file = self.machine.open_to_read(path).await;
        let read = file.read(0, 2 * FILE_BYTES).await;
        file.close().await;
        read.map(|data| assert!(data == contents(original), "{path} has other bytes than {original}"))
    }

    async fn scribble_on(&self, path: &str) {
        let file = self.machine.open(path).await;
        file.write(0, b"new", Stability::FileSync).await;
        file.close().await;
    }

    async fn back_up(&self) -> Vec<BackupPage> {
        self.go_on_backing_up(Vec::new(), usize::MAX).await
    }

    /// Adds to a backup's `pages` until it ends, or has `count_max` of them.
    async fn go_on_backing_up(&self, mut pages: Vec<BackupPage>, count_max: usize) -> Vec<BackupPage> {
        while pages.len() < count_max && pages.last().is_none_or(|page| !page.is_last) {
            match self.metadata().backup_page(Backup { id: 1, is_first: pages.is_empty() }).await {
                BackupReply::Page(page) => pages.push(page),
                BackupReply::Failed { reason } => panic!("{reason}"),
            }
        }
        pages
    }

    /// Restores a backup into a new store. The client mounts anew.
    async fn restore(mut self, pages: Vec<BackupPage>) -> Self {
        self.crash(Host::METADATA);
        self.cluster.store = Default::default();
        let mut pages = pages.into_iter();
        OfflineStore::of(self.store.open()).restore(|| Ok(pages.next().unwrap())).await.unwrap();
        self.cluster.start(Host::METADATA);
        self.until_healthy().await;
        Self { machine: Machine::mount(Host::client(1), Route::Layouts), ..self }
    }

    async fn remove_all(&self, paths: &[&str]) {
        for path in paths {
            self.machine.remove(path).await;
        }
    }
}

/// Gives the findings of an `fsck` that has nothing to correct in the store.
async fn check_store() -> String {
    let findings = admin::attempt(admin::FSCK).await.unwrap().findings.join(" ");
    assert!(findings.contains("found 0 faults") && !findings.contains("Corrected"), "{findings}");
    findings
}

#[test]
fn a_snapshot_of_imported_files_has_their_bytes_or_an_error() {
    scenario(async || {
        let site = Site::imported(&["written", "removed", "changed", "gone"]).await;
        snapshot(taking("/old", "v1")).await;
        snapshot(cloning("/old", "v1", "/clone")).await;
        site.scribble_on("/old/written").await;
        site.machine.remove("/old/removed").await;
        site.put_in_source("changed", contents("other")).await;
        site.bucket.contents.delete(&"data/gone".into()).await.unwrap();
        import().await;
        assert_eq!(site.read_as("/old/changed", "other").await, Ok(()));
        for top in ["/old/.snapshot/v1", "/clone"] {
            let lost = Err(Status::Io);
            for (name, wanted) in
                [("written", Ok(())), ("removed", Ok(())), ("changed", lost), ("gone", lost)]
            {
                assert_eq!(site.read_as(&format!("{top}/{name}"), name).await, wanted, "{top}/{name}");
            }
        }
        snapshot(deleting("/old", "v1")).await;
        site.remove_all(&["/clone/written", "/clone/removed", "/clone/changed", "/clone/gone"]).await;
        site.assert_sound(2).await;
        assert_eq!(site.bucket.keys().await.len(), 3, "nothing is deleted from a source");
    });
}

#[test]
fn what_only_a_snapshot_holds_is_moved_in_with_its_directory() {
    scenario(async || {
        let site = Site::imported(&["f"]).await;
        snapshot(taking("/", "v1")).await;
        site.machine.remove("/old/f").await;
        site.follow(&[move_in()]);
        admin::run(admin::wait("/")).await;
        site.clear_source().await;
        assert_eq!(site.read_as("/.snapshot/v1/old/f", "f").await, Ok(()));
    });
}

#[test]
fn a_clone_in_a_directory_without_a_tier_does_not_keep_its_original_in_the_source() {
    scenario(async || {
        let site = Site::imported(&["f"]).await;
        site.bucket.set(Condition::Hung);
        site.follow(&[move_in()]);
        sleep(SECOND).await;
        snapshot(taking("/old", "v1")).await;
        snapshot(cloning("/old", "v1", "/clone")).await;
        sleep(SECOND).await;
        site.bucket.set(Condition::Healthy);
        admin::run(admin::wait("/old")).await;
        sleep(5 * SECOND).await;
        site.clear_source().await;
        assert_eq!(tiers("/old/f").await, "default default");
        assert_eq!(site.read_as("/old/f", "f").await, Ok(()));
    });
}

#[test]
fn a_key_stays_in_its_bucket_until_the_last_snapshot_lets_go() {
    scenario(async || {
        let (site, _) = Site::with_gpu(&[archive_after(None)]).await;
        site.machine.make_directory("/set").await;
        site.fill("/set", 2).await;
        assert_eq!(tiers("/set/0").await, "archive");
        snapshot(taking("/set", "v1")).await;
        snapshot(cloning("/set", "v1", "/clone")).await;
        site.scribble_on("/set/0").await;
        site.scribble_on("/clone/1").await;
        site.remove_all(&["/set/1", "/clone/0"]).await;
        admin::run(admin::wait("/")).await;
        site.restart(Host::METADATA);
        site.until_healthy().await;
        assert_eq!(site.bucket.keys().await.len(), 4);
        for name in ["0", "1"] {
            let path = format!("/set/.snapshot/v1/{name}");
            assert_eq!(site.read_as(&path, &format!("/set/{name}")).await, Ok(()));
        }
        snapshot(deleting("/set", "v1")).await;
        site.remove_all(&["/set/0", "/set", "/clone/1", "/clone"]).await;
        site.assert_empty().await;
    });
}

#[test]
fn a_restore_brings_back_snapshots_clones_and_quotas() {
    scenario(async || {
        let site = Site::start(2, rule("/", 2, 1)).await;
        for directory in ["/set", "/gone"] {
            site.machine.make_directory(directory).await;
            site.fill(directory, 1).await;
            snapshot(taking(directory, "v1")).await;
        }
        snapshot(cloning("/set", "v1", "/clone")).await;
        let limits = Limits { bytes: Some(1 << 20), files: Some(1) };
        let set = QuotaQuery::Set { path: bytes("/clone"), limits };
        admin::ask::<DirectoryReport>(Query::Quota(set)).await.unwrap();
        let backup = site.back_up().await;

        snapshot(taking("/set", "v2")).await;
        snapshot(deleting("/gone", "v1")).await;
        site.scribble_on("/gone/0").await;
        site.scribble_on("/set/0").await;
        site.machine.remove("/clone/0").await;
        site.assert_sound(2).await;
        let site = site.restore(backup).await;
        assert!(check_store().await.contains("Kept 4 orphans"));
        for path in ["/set/0", "/set/.snapshot/v1/0", "/clone/0"] {
            assert_eq!(site.read_as(path, "/set/0").await, Ok(()), "{path}");
        }
        assert_eq!(site.read_as("/gone/.snapshot/v1/0", "/gone/0").await, Err(Status::Io));

        let list: SnapshotList = admin::ask(Query::Snapshot(SnapshotQuery::List(None))).await.unwrap();
        let listed = Vec::from_iter(list.snapshots.iter().map(|it| (&it.path[..], &it.name[..])));
        assert_eq!(listed, [("/gone", "v1"), ("/set", "v1")]);
        let list: QuotaList = admin::ask(Query::Quota(QuotaQuery::List)).await.unwrap();
        let listed = Vec::from_iter(list.quotas.iter().map(|it| (&it.path[..], it.bytes, it.files_limit)));
        assert_eq!(listed, [("/clone", FILE_BYTES as u64, Some(1))]);
        let refused = admin::ask::<SnapshotReport>(Query::Snapshot(cloning("/set", "v1", "/clone/c"))).await;
        assert!(refused.unwrap_err().contains("quota"));

        site.scribble_on("/clone/0").await;
        assert_eq!(site.read_as("/set/.snapshot/v1/0", "/set/0").await, Ok(()));
        snapshot(deleting("/set", "v1")).await;
        snapshot(deleting("/gone", "v1")).await;
        site.remove_all(&["/set/0", "/set", "/gone/0", "/gone", "/clone/0", "/clone"]).await;
        admin::attempt(Task::Check { discard_newer: true }).await.unwrap();
        site.assert_empty().await;
    });
}

#[test]
fn a_backup_in_the_middle_of_a_snapshot_restores_without_it() {
    scenario(async || {
        let mut cluster = Cluster::new(rule("/", 2, 1));
        cluster.commit_ms_max = 20;
        let site = Site::around(cluster, 2).await;
        let paths = site.fill("", 12).await;
        // So many that copying them takes more commits than the end of the backup waits for.
        let padding = Vec::from_iter((0..3000).map(|number| format!("/empty{number}")));
        for path in &padding {
            site.machine.make_directory(path).await;
        }
        let all_but_one = site.back_up().await.len() - 1;
        let first_pages = site.go_on_backing_up(Vec::new(), all_but_one).await;
        let in_the_middle = async {
            let began = tokio::time::Instant::now();
            while !site.at_once(site.metadata().leftovers()).iter().any(|&(table, _)| table == "stored trash")
            {
                assert!(began.elapsed() < 2 * SECOND, "the snapshot was never seen half done");
                sleep(SECOND / 1000).await;
            }
            site.go_on_backing_up(first_pages, usize::MAX).await
        };
        let ((), backup) = tokio::join!(biased; snapshot(taking("/", "v1")), in_the_middle);
        let site = site.restore(backup).await;
        let list: SnapshotList = admin::ask(Query::Snapshot(SnapshotQuery::List(None))).await.unwrap();
        assert!(list.snapshots.is_empty());
        check_store().await;
        site.assert_intact(&paths).await;
        site.remove_all(&Vec::from_iter(paths.iter().chain(&padding).map(String::as_str))).await;
        site.assert_empty().await;
    });
}

#[test]
fn a_key_that_is_withheld_fails_its_own_readers_and_holds_up_nothing_else() {
    for code in ["InvalidObjectState", "AccessDenied"] {
        scenario(async || {
            let site = Site::start(2, rule("/", 2, 1)).await;
            let [cold, warm] =
                ["cold", "warm"].map(|kind| Vec::from_iter((0..70).map(|it| format!("{kind}{it}"))));
            for name in cold.iter().chain(&warm) {
                site.put_in_source(name, contents(name)).await;
            }
            site.bucket.withheld.lock().extend(cold.iter().map(|name| (format!("data/{name}").into(), code)));
            let report = import().await;
            assert_eq!((report.warnings, &report.problems[0].path[..]), (70, "cold0"));
            assert_eq!(site.read_as("/old/cold1", "cold1").await, Err(Status::Io));

            site.follow(&[move_in()]);
            sleep(10 * SECOND).await;
            for name in &warm {
                assert_eq!(tiers(&format!("/old/{name}")).await, "default default");
            }
            assert_eq!(site.status().segments.lost, 0);

            site.bucket.withheld.lock().clear();
            sleep(11 * SECOND).await;
            assert_eq!(site.read_as("/old/cold1", "cold1").await, Ok(()));
            admin::run(admin::wait("/")).await;
            site.clear_source().await;
            assert_eq!(site.read_as("/old/cold2", "cold2").await, Ok(()));
        });
    }
}

#[test]
fn a_bucket_that_denies_everything_is_waited_for() {
    scenario(async || {
        let site = Site::imported(&["f"]).await;
        site.bucket.set(Condition::Denying);
        let mend = async {
            site.until_warned("AccessDenied").await;
            site.bucket.set(Condition::Healthy);
        };
        assert_eq!(tokio::join!(biased; site.read_as("/old/f", "f"), mend).0, Ok(()));
    });
}

#[test]
fn an_empty_key_that_was_moved_in_makes_way_for_the_directory_that_it_marks() {
    scenario(async || {
        let site = Site::imported(&["other"]).await;
        site.follow(&[move_in()]);
        site.put_in_source("d", Vec::new()).await;
        import().await;
        site.put_in_source("d/f", contents("f")).await;
        import().await;
        assert_eq!(site.read_as("/old/d/f", "f").await, Ok(()));
    });
}
