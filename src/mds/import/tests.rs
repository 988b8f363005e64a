//! Imports from a source in memory, with real clients making the changes here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::ensure;
use bytes::Bytes;
use fanfs_control::import::*;
use fanfs_control::{Source, Stamp};
use fanfs_layout::{Destination, DriveId, FileId, NamespacePath, Rule, Tier, Timestamp};
use fanfs_xdr::List;
use fanfs_xdr::nfs4::{FileHandle, ShareAccess, Status};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::run::scanner::Scanner;
use crate::core::Core;
use crate::data::{Replica, Site, Standing};
use crate::error::FsError;
use crate::harness::*;
use crate::namespace::{Cookie, Inode};
use crate::tables::Table;
use crate::tasks::Meter;

const NAMES_PER_PAGE: usize = 3;
const THEN: Timestamp = Timestamp { seconds: 1_000_000_000, nanoseconds: 123_456_789 };
const OWNER: Owner = Owner { uid: 1000, gid: 500 };
/// As a size, it stands for a symbolic link.
const SYMLINK: Option<u64> = Some(777);

/// By path: a file's size, or `None` for a folder. Files of one size are hard links to each other.
type Tree = BTreeMap<String, Option<u64>>;

#[derive(Default)]
struct Nas {
    tree: Mutex<Tree>,
    mount_points: Mutex<BTreeSet<String>>,
    /// It is there, but listings miss it.
    hidden: Mutex<Option<String>>,
    lists_in_circles: bool,
    top_inode: AtomicU64,
    /// The folder above it.
    parent: Mutex<Option<Item>>,
    /// Whether it lets everyone read.
    is_public: bool,
    /// Counts down to the data server's failure, unless it is zero.
    calls_left: AtomicU64,
    /// What all its files are like, for a test of one.
    version: Option<Version>,
}

/// A file at one moment. Its size and mtime never change.
#[derive(Clone, Copy)]
struct Version {
    inode: u64,
    born: Option<i64>,
    ctime: u32,
    uid: u32,
    mode: u32,
}

impl Version {
    const FIRST: Self = Self { inode: 1, born: Some(1), ctime: 1, uid: OWNER.uid, mode: 0o640 };

    fn of_file(self, size: u64) -> Nas {
        Nas { version: Some(self), ..Nas::with(&[("f", Some(size))]) }
    }

    fn apply(self, scanned: Scanned) -> Scanned {
        let (size, inode) = (scanned.item.size().to_be_bytes(), self.inode.to_be_bytes());
        Scanned {
            stamp: Stamp([&size[..], &inode, &[0; 20], &self.ctime.to_be_bytes()].concat().into()),
            born: self.born.map(|seconds| Timestamp { seconds, nanoseconds: 0 }),
            item: Item { mode: self.mode, owner: Owner { uid: self.uid, ..OWNER }, ..scanned.item },
            ..scanned
        }
    }
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

fn is_within(path: &str, top: &str) -> bool {
    path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn item(tree: &Tree, size: Option<u64>) -> Item {
    Item {
        kind: match size {
            None => Kind::Directory,
            SYMLINK => Kind::Symlink("/elsewhere".into()),
            Some(size) => Kind::File { size },
        },
        mode: if size.is_some() { 0o640 } else { 0o2750 },
        acl: None,
        owner: OWNER,
        links: tree.values().filter(|&&other| other == size).count() as u32,
        accessed: THEN,
        modified: THEN,
        xattrs: List::default(),
    }
}

impl Nas {
    fn with(entries: &[(&str, Option<u64>)]) -> Self {
        let nas = Self::default();
        entries.iter().for_each(|&(path, size)| nas.put(path, size));
        nas
    }

    fn put(&self, path: &str, size: Option<u64>) {
        self.remove(path);
        let mut tree = self.tree.lock();
        tree.extend(path.match_indices('/').map(|(at, _)| (path[..at].to_owned(), None)));
        tree.insert(path.to_owned(), size);
    }

    fn remove(&self, top: &str) {
        self.tree.lock().retain(|path, _| !is_within(path, top));
    }

    fn item(&self, tree: &Tree, size: Option<u64>) -> Item {
        let item = item(tree, size);
        Item { mode: item.mode | if self.is_public { item.mode >> 3 & 7 } else { 0 }, ..item }
    }

    fn mount_identity(&self, path: &str) -> MountIdentity {
        MountIdentity {
            device: 1,
            inode: self.top_inode.load(Ordering::Relaxed),
            is_mount_point: self.mount_points.lock().contains(path),
        }
    }
}

impl Scanner for Nas {
    fn name(&self) -> &str {
        "ds"
    }

    async fn scan(&self, Scan { source, question }: Scan) -> anyhow::Result<ScanReply> {
        let left =
            self.calls_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1));
        ensure!(left != Ok(1), "lost the data server");
        let (tree, text) = (self.tree.lock(), |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap());
        Ok(match question {
            Question::Check => ScanReply::Checked { source, top: self.item(&tree, None), warning: None },
            Question::Gates => ScanReply::Gates(self.parent.lock().iter().filter_map(Gate::of).collect()),
            Question::Probe { .. } => ScanReply::Refused(List::default()),
            Question::List { path, cursor } => {
                let (folder, hidden) = (text(&path), self.hidden.lock().clone());
                let is_listed = |path: &String| split(path).0 == folder && Some(path) != hidden.as_ref();
                let cursor = if self.lists_in_circles { Cursor::Start } else { cursor };
                let skipped = if let Cursor::Offset(offset) = cursor { offset as usize } else { 0 };
                let page = tree.iter().filter(|(path, _)| is_listed(path)).skip(skipped).take(NAMES_PER_PAGE);
                let scanned = |(path, &size): (&String, _)| {
                    let item = self.item(&tree, size);
                    // A link or an unlink changes a file's ctime.
                    let stamp = Stamp(item.links.to_string().into());
                    let scanned = Scanned::new(bytes(split(path).1), item, stamp);
                    self.version.map_or(scanned.clone(), |version| version.apply(scanned))
                };
                let entries: List<_, _> = page.map(scanned).collect();
                let next = (entries.len() == NAMES_PER_PAGE)
                    .then(|| Cursor::Offset((skipped + NAMES_PER_PAGE) as u64));
                ScanReply::Page(SourcePage {
                    mount_identity: self.mount_identity(&folder),
                    entries,
                    skipped: List::default(),
                    next,
                })
            }
            Question::Lacks { path, children } => {
                let lacks = |child: &Child| {
                    tree.get(&text(&below(&path, &child.name)))
                        .is_none_or(|size| size.is_none() != child.is_directory)
                };
                ScanReply::Lacking {
                    mount_identity: self.mount_identity(&text(&path)),
                    is_lacking: children.iter().map(lacks).collect(),
                }
            }
        })
    }
}

fn query() -> ImportQuery {
    let source = Outside { location: Source::Directory("/nas".into()), default_endpoint: None };
    ImportQuery {
        source,
        path: "/old".into(),
        owner: None,
        mode: None,
        accepts_empty: false,
        restores: false,
        trusts_mtime: false,
        takes_snapshots: false,
    }
}

impl Cluster {
    async fn try_import(&self, nas: &Nas, query: ImportQuery) -> Result<TransferReport, String> {
        self.server().groups.assume(OWNER.uid, &[OWNER.gid]);
        let outcome = self.server().import(query, std::slice::from_ref(nas), &Meter::default()).await;
        outcome.map_err(|error| format!("{error:#}"))
    }

    /// What it has added, updated, removed, kept, and found in conflict.
    async fn import(&self, nas: &Nas) -> [u64; 5] {
        let report = self.try_import(nas, query()).await.unwrap();
        assert_eq!(report.failed, 0, "{report:?}");
        [report.added, report.updated, report.removed, report.kept, report.conflicts]
    }

    /// All below `/old`.
    fn imported(&self) -> BTreeMap<String, Inode> {
        let (tables, mut found) = (&mut self.server().lock().tables, BTreeMap::new());
        let mut ahead =
            Vec::from_iter(tables.resolve(&["old".into()]).unwrap().map(|top| (Bytes::new(), top)));
        while let Some((path, folder)) = ahead.pop() {
            for entry in tables.list(folder, Cookie::default(), usize::MAX).unwrap() {
                let (path, inode) = (below(&path, &entry.name), tables.inode(entry.file).unwrap());
                ahead.extend(inode.is_directory().then(|| (path.clone(), inode.id)));
                found.insert(String::from_utf8(path.to_vec()).unwrap(), inode);
            }
        }
        found
    }

    /// Moves in the file's first segment.
    async fn move_in(&self, path: &str) {
        let file = self.imported()[path].clone();
        let move_in = |core: &mut Core| {
            let mut object = core.tables.segments(&file)?.remove(0).object;
            object.remote = None;
            core.put_object(&mut object).map(drop)
        };
        self.server().durably(move_in).await.unwrap();
    }

    fn tree(&self) -> Tree {
        self.imported()
            .into_iter()
            .map(|(path, inode)| (path, inode.file().ok().map(|body| body.size)))
            .collect()
    }
}

impl Client {
    async fn find(&self, path: &str) -> FileHandle {
        let mut handle = self.root().await;
        for name in ["old"].into_iter().chain(path.split('/').filter(|name| !name.is_empty())) {
            handle = self.lookup(&handle, name).await.unwrap();
        }
        handle
    }

    async fn delete(&self, path: &str) {
        let (folder, name) = split(path);
        self.remove(&self.find(folder).await, name).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_keeps_its_attributes_and_each_segment_points_into_the_source() {
    let (cluster, nas) =
        (Cluster::start().await, Nas::with(&[("d/f", Some(2 * SEGMENT_BYTES + 5)), ("empty", Some(0))]));
    assert_eq!(cluster.import(&nas).await, [3, 0, 0, 0, 0]);
    let found = cluster.imported();
    for (inode, mode) in [(&found["d"], 0o2750), (&found["d/f"], 0o640)] {
        assert_eq!(
            (inode.uid, inode.gid, inode.mode, inode.modified, inode.accessed),
            (1000, 500, mode, THEN, THEN)
        );
    }
    let segments = cluster.server().lock().tables.segments(&found["d/f"]).unwrap();
    let parts = segments.iter().map(|segment| match &segment.object.remote.as_ref().unwrap().site {
        Site::Source(original) if original.path == "d/f" => (original.offset, segment.object.length),
        other => panic!("{other:?}"),
    });
    assert_eq!(
        Vec::from_iter(parts),
        [(0, SEGMENT_BYTES), (SEGMENT_BYTES, SEGMENT_BYTES), (2 * SEGMENT_BYTES, 5)]
    );
    assert_eq!((cluster.import(&nas).await, cluster.imported()), ([0; 5], found));
}

#[tokio::test(start_paused = true)]
async fn what_was_changed_here_stays_and_is_a_conflict_only_if_the_source_has_changed_too() {
    let names = ["deleted", "chmod", "truncated", "renamed", "open"];
    let (cluster, client, nas) = (Cluster::start().await, Client::mount("a").await, Nas::default());
    names.iter().zip(1..).for_each(|(name, size)| nas.put(name, Some(size)));
    cluster.import(&nas).await;
    let top = client.find("").await;
    client.delete("deleted").await;
    client.chmod(&client.find("chmod").await, 0o600).await.unwrap();
    let file = client.open(&top, opening("truncated", BOTH)).await.unwrap();
    client.truncate(&file, 0).await.and(client.close(&file).await).unwrap();
    client.rename((&top, "renamed"), (&top, "moved")).await.unwrap();
    client.open(&top, opening("open", BOTH)).await.unwrap();
    let edited = cluster.imported();
    assert_eq!(cluster.import(&nas).await, [0; 5]);

    names.iter().zip(11..).for_each(|(name, size)| nas.put(name, Some(size)));
    nas.put("moved", Some(20));
    assert_eq!((cluster.import(&nas).await, cluster.imported()), ([0, 0, 0, 0, 6], edited.clone()));
    let restored = cluster.try_import(&nas, ImportQuery { restores: true, ..query() }).await.unwrap();
    assert_eq!(
        (restored.added, cluster.tree()["deleted"], cluster.tree()["renamed"]),
        (2, Some(11), Some(14))
    );

    names.iter().for_each(|name| nas.remove(name));
    assert_eq!((cluster.import(&nas).await, cluster.imported()), ([0, 0, 2, 0, 4], edited));
}

#[tokio::test(start_paused = true)]
async fn a_changed_file_is_a_new_one_to_clients_once_their_delegations_are_back() {
    let (cluster, client, nas) =
        (Cluster::start().await, Client::mount("a").await, Nas::with(&[("f", Some(1))]));
    cluster.import(&nas).await;
    let top = client.find("").await;
    let file =
        client.open(&top, opening("f", ShareAccess::READ | ShareAccess::WANT_READ_DELEG)).await.unwrap();
    client.close(&file).await.unwrap();
    let before = client.stat(&top).await.unwrap();
    assert!(file.delegation.is_some());

    nas.put("f", Some(2));
    assert_eq!(cluster.import(&nas).await, [0, 1, 0, 0, 0]);
    assert!(matches!(client.next_callback().await, Callback::Recall(_)));
    assert_eq!(client.stat(&file.handle).await, Err(Status::Stale));
    let after = client.stat(&top).await.unwrap();
    assert!(after.change > before.change && after.modified == before.modified);
}

#[tokio::test(start_paused = true)]
async fn a_nas_that_is_not_mounted_removes_nothing() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("f", Some(1)), ("inner/g", Some(2))]));
    nas.mount_points.lock().extend(["".into(), "inner".into()]);
    cluster.import(&nas).await;
    let whole = cluster.imported();

    nas.put("inner", None);
    nas.mount_points.lock().remove("inner");
    let report = cluster.try_import(&nas, query()).await.unwrap();
    assert!(report.failed == 1 && report.problems[0].reason.contains("mount point"), "{report:?}");
    nas.tree.lock().clear();
    assert!(cluster.try_import(&nas, query()).await.unwrap_err().contains("has become empty"));
    nas.mount_points.lock().clear();
    nas.put("stray", Some(3));
    assert!(cluster.try_import(&nas, query()).await.unwrap_err().contains("no longer a mount point"));
    assert_eq!(cluster.imported(), whole);

    let report = cluster.try_import(&nas, ImportQuery { accepts_empty: true, ..query() }).await.unwrap();
    assert_eq!((report.removed, cluster.tree()), (3, nas.tree.lock().clone()));
}

#[tokio::test(start_paused = true)]
async fn neither_strays_below_a_mount_point_nor_an_automounter_remove_anything() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("f", Some(1)), ("d/auto/g", Some(2))]));
    nas.mount_points.lock().insert("d/auto".into());
    cluster.import(&nas).await;
    let whole = cluster.imported();

    nas.remove("d");
    let report = cluster.try_import(&nas, query()).await.unwrap();
    assert!(report.failed == 1 && report.problems[0].reason.contains("mount point"), "{report:?}");
    let bare = Nas { top_inode: 7.into(), ..Nas::with(&[("d/stray", Some(3)), ("log", Some(4))]) };
    assert!(cluster.try_import(&bare, query()).await.unwrap_err().contains("another folder than before"));
    assert_eq!(cluster.imported(), whole);
}

#[tokio::test(start_paused = true)]
async fn a_store_without_the_index_of_dependents_gets_it() {
    let (mut cluster, nas) = (Cluster::start().await, Nas::default());
    (1..=600).for_each(|size| nas.put(&format!("{}/{size}", size % 20), Some(size)));
    nas.put("large", Some(2 * SEGMENT_BYTES));
    cluster.import(&nas).await;
    let forget = |core: &mut Core| {
        for table in [Table::Dependent, Table::Source] {
            core.tables.delete_page(&table.key(), &table.key(), usize::MAX)?;
        }
        Ok(())
    };
    cluster.server().durably(forget).await.unwrap();
    cluster.move_in("1/1").await;
    cluster.restart().await;
    cluster.move_in("0/600").await;
    let listed = cluster.server().list_sources(&Meter::default()).await.unwrap().remove(0);
    assert_eq!((listed.files_left, listed.bytes_left), (599, (2..600).sum::<u64>() + 2 * SEGMENT_BYTES));
}

#[tokio::test(start_paused = true)]
async fn a_source_whose_import_was_cut_short_or_failed_cannot_be_retired() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("a/empty", Some(0)), ("b/empty", Some(0))]));
    nas.calls_left.store(4, Ordering::Relaxed);
    assert!(cluster.try_import(&nas, query()).await.is_err());
    let retire = async || cluster.server().retire(b"/old", false, &Meter::default()).await;
    assert!(retire().await.unwrap_err().to_string().contains("cut short"));
    cluster.import(&nas).await;
    assert!(retire().await.unwrap().succeeded);

    nas.put(&"n".repeat(256), Some(0));
    assert_eq!(cluster.try_import(&nas, query()).await.unwrap().failed, 1);
    assert!(retire().await.unwrap_err().to_string().contains("had failures"));
    assert!(cluster.server().retire(b"/old", true, &Meter::default()).await.unwrap().succeeded);
}

#[tokio::test(start_paused = true)]
async fn a_name_that_a_listing_misses_is_not_removed() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("f", Some(1)), ("g", Some(2))]));
    cluster.import(&nas).await;
    *nas.hidden.lock() = Some("g".into());
    assert_eq!((cluster.import(&nas).await, cluster.tree().len()), ([0; 5], 2));
}

#[tokio::test(start_paused = true)]
async fn a_listing_that_never_ends_is_given_up() {
    let files = ["a", "b", "c", "d"].map(|name| (name, Some(0)));
    let (cluster, nas) = (Cluster::start().await, Nas { lists_in_circles: true, ..Nas::with(&files) });
    let report = cluster.try_import(&nas, query()).await.unwrap();
    assert!(report.failed == 1 && report.problems[0].reason.contains("in circles"), "{report:?}");
}

#[tokio::test(start_paused = true)]
async fn what_has_been_moved_in_outlives_its_source() {
    let mut cluster = Cluster::start().await;
    let nas =
        Nas::with(&[("d/moved", Some(1)), ("d/left", Some(2)), ("e/empty", Some(0)), ("other", Some(3))]);
    cluster.import(&nas).await;
    let path = NamespacePath::parse(b"/old/e").unwrap();
    cluster.config.policies.push(Rule {
        path,
        destination: Some(Destination::Drives(Tier::default())),
        ..Rule::default()
    });
    cluster.restart().await;
    cluster.move_in("d/moved").await;

    ["d", "e"].iter().for_each(|folder| nas.remove(folder));
    assert_eq!(cluster.import(&nas).await, [0, 0, 1, 2, 0]);
    assert_eq!(Vec::from_iter(cluster.tree().into_keys()), ["d", "d/moved", "e", "e/empty", "other"]);
}

#[tokio::test(start_paused = true)]
async fn what_has_been_moved_in_outlives_a_symbolic_link_in_its_place() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("moved", Some(1)), ("left", Some(2))]));
    cluster.import(&nas).await;
    cluster.move_in("moved").await;
    ["moved", "left"].iter().for_each(|name| nas.put(name, SYMLINK));
    assert_eq!(cluster.import(&nas).await, [0, 1, 0, 1, 0]);
    assert_eq!(cluster.tree(), Tree::from([("moved".into(), Some(1)), ("left".into(), None)]));
}

#[tokio::test(start_paused = true)]
async fn one_copy_on_a_drive_outlives_a_new_stamp_and_the_source() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("f", Some(1)), ("other", Some(2))]));
    cluster.import(&nas).await;
    let file = cluster.imported()["f"].clone();
    let begin_move = |core: &mut Core| {
        let mut object = core.tables.segments(&file)?.remove(0).object;
        object.replicas.0.push(Replica::new(DriveId(1), Standing::Current));
        (object.wanted.destination, object.wanted.copies) = (Destination::Drives(Tier("absent".into())), 4);
        core.put_object(&mut object).map(drop)
    };
    cluster.server().durably(begin_move).await.unwrap();
    nas.put("link", Some(1));
    cluster.import(&nas).await;
    nas.remove("f");
    cluster.import(&nas).await;
    assert_eq!(cluster.imported()["f"].id, file.id);
}

#[tokio::test(start_paused = true)]
async fn hard_links_follow_a_folder_that_is_renamed_in_the_source() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("a/f", Some(1)), ("z/f", Some(1))]));
    cluster.import(&nas).await;
    for (old, new) in [("a", "b"), ("z", "y")] {
        nas.remove(old);
        nas.put(&format!("{new}/f"), Some(1));
        cluster.import(&nas).await;
        cluster.import(&nas).await;
        for inode in cluster.imported().values().filter(|inode| !inode.is_directory()) {
            let object = cluster.server().lock().tables.segments(inode).unwrap().remove(0).object;
            let Some(Site::Source(original)) = object.sound_site() else { panic!("it has left its source") };
            assert!(nas.tree.lock().contains_key(str::from_utf8(&original.path).unwrap()), "{original:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_held_is_reported_and_the_rest_is_imported() {
    let (long, deep) = ("n".repeat(256), vec!["d".repeat(255); 17].join("/"));
    let nas = Nas::with(&[(&long, Some(1)), (&deep, None), ("huge", Some(u64::MAX)), ("fine", Some(2))]);
    let cluster = Cluster::start().await;
    let report = cluster.try_import(&nas, query()).await.unwrap();
    assert_eq!((report.failed, report.added, cluster.tree().len()), (3, 17, 17), "{report:?}");
}

#[tokio::test(start_paused = true)]
async fn a_folder_has_one_source_and_its_ledger_goes_after_it() {
    let (cluster, client, nas) =
        (Cluster::start().await, Client::mount("a").await, Nas::with(&[("f", Some(1))]));
    cluster.import(&nas).await;
    let other = ImportQuery {
        source: Outside { location: Source::Directory("/other".into()), default_endpoint: None },
        ..query()
    };
    assert!(
        cluster.try_import(&nas, other.clone()).await.unwrap_err().contains("was imported from \"/nas\"")
    );
    let into_file = cluster.try_import(&nas, ImportQuery { path: "/old/f/g".into(), ..query() }).await;
    assert!(into_file.unwrap_err().contains(&FsError::NotFolder.to_string()));

    client.delete("f").await;
    client.remove(&client.root().await, "old").await.unwrap();
    cluster.try_import(&nas, other).await.unwrap();
    assert_eq!(
        cluster.server().lock().tables.row_count(Table::Import),
        5,
        "two jobs, and the rows of the second"
    );
}

#[tokio::test(start_paused = true)]
async fn the_top_keeps_out_whom_the_sources_parent_does_or_else_each_entry_does() {
    let (cluster, client) = (Cluster::start().await, Client::mount("a").await);
    let nas = Nas { is_public: true, ..Nas::with(&[("d/f", Some(1)), ("g", Some(2))]) };
    let modes = || {
        let found = cluster.imported();
        let tables = &mut cluster.server().lock().tables;
        let top = tables.resolve(&["old".into()]).unwrap().unwrap();
        [&tables.inode(top).unwrap(), &found["d"], &found["d/f"], &found["g"]].map(|inode| inode.mode & 0o777)
    };
    let parent = |mode| Some(Item { mode, ..item(&Tree::new(), None) });
    for (above, top) in [(0o700, 0o700), (0o711, 0o755), (0o710, 0o750)] {
        *nas.parent.lock() = parent(above);
        cluster.import(&nas).await;
        assert_eq!(modes(), [top, 0o755, 0o644, 0o644]);
    }

    client.chmod(&client.find("").await, 0o775).await.unwrap();
    assert_eq!(cluster.import(&nas).await, [0; 5], "whoever opens it up here means to");
    *nas.parent.lock() = parent(0o700);
    assert_eq!(cluster.import(&nas).await, [0, 2, 0, 0, 1]);
    assert_eq!(modes(), [0o775, 0o700, 0o644, 0o600]);
}

#[tokio::test(start_paused = true)]
async fn what_has_been_moved_in_follows_the_sources_permissions_in_place() {
    let (cluster, files) =
        (Cluster::start().await, [("single", Some(1)), ("one", Some(2)), ("two", Some(2))]);
    cluster.import(&Nas { is_public: true, ..Nas::with(&files) }).await;
    cluster.move_in("single").await;
    cluster.move_in("one").await;
    let before = cluster.imported();
    for (is_public, mode) in [(false, 0o640), (true, 0o644)] {
        let nas = Nas { is_public, ..Nas::with(&files) };
        assert_eq!([cluster.import(&nas).await, cluster.import(&nas).await], [[0, 3, 0, 0, 0], [0; 5]]);
        for (path, inode) in cluster.imported() {
            assert_eq!((inode.id, inode.mode, inode.modified), (before[&path].id, mode, THEN));
        }
    }
}

#[test]
fn what_has_been_moved_in_is_given_to_nobody_for_a_file_that_may_be_another() {
    let (first, bob) = (Version::FIRST, OWNER.uid + 1);
    let (given, on_nfs) =
        (Version { ctime: 2, uid: bob, mode: 0o606, ..first }, Version { born: None, ..first });
    let (followed, conflict) = ([0, 1, 0, 0, 0], [0, 0, 0, 0, 1]);
    let cases = [
        (first, given, followed, (bob, 0o606)),
        (first, Version { inode: 2, born: Some(2), ..given }, conflict, (OWNER.uid, 0o600)),
        (first, Version { born: Some(2), ..given }, conflict, (OWNER.uid, 0o600)),
        (on_nfs, Version { born: None, ..given }, conflict, (OWNER.uid, 0o600)),
        (on_nfs, Version { ctime: 2, mode: 0o644, ..on_nfs }, followed, (OWNER.uid, 0o644)),
        (on_nfs, Version { ctime: 2, mode: 0o644, inode: 2, ..on_nfs }, conflict, (OWNER.uid, 0o640)),
    ];
    for (before, after, counts, wanted) in cases {
        for_each_seed(1, async |_| {
            let cluster = Cluster::start().await;
            cluster.import(&before.of_file(1)).await;
            cluster.move_in("f").await;
            let id = cluster.imported()["f"].id;
            assert_eq!(cluster.import(&after.of_file(1)).await, counts);
            let file = cluster.imported()["f"].clone();
            assert_eq!((file.id, (file.uid, file.mode)), (id, wanted));
            assert_eq!(cluster.import(&after.of_file(1)).await, [0, 0, 0, 0, counts[4]]);
            assert_eq!(cluster.imported()["f"], file);

            cluster.import(&Version { ctime: 3, mode: 0o600, ..after }.of_file(1)).await;
            assert_eq!(cluster.imported()["f"].mode, 0o600, "narrowing is no edit");
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_is_partly_moved_in_follows_only_while_it_can_read_the_rest() {
    let (cluster, size) = (Cluster::start().await, SEGMENT_BYTES + 1);
    let run =
        async |ctime, mode| cluster.import(&Version { ctime, mode, ..Version::FIRST }.of_file(size)).await;
    let rest = || {
        let file = cluster.imported()["f"].clone();
        let object = cluster.server().lock().tables.segments(&file).unwrap().remove(1).object;
        (*object.original().unwrap().stamp.bare().0.last().unwrap(), file.mode)
    };
    run(1, 0o640).await;
    cluster.move_in("f").await;
    assert_eq!((run(2, 0o644).await, rest()), ([0, 1, 0, 0, 0], (2, 0o644)));
    let newcomer = Version { born: Some(2), ctime: 9, mode: 0o666, ..Version::FIRST };
    assert_eq!((cluster.import(&newcomer.of_file(size)).await, rest()), ([0, 0, 0, 0, 1], (2, 0o644)));
    // Nothing explains the third ctime, so no later chmod vouches for the bytes.
    assert_eq!((run(3, 0o644).await, rest()), ([0, 0, 0, 0, 1], (2, 0o644)));
    assert_eq!((run(4, 0o660).await, rest()), ([0, 0, 0, 0, 1], (2, 0o640)));
}

#[tokio::test(start_paused = true)]
async fn the_snapshots_of_a_nas_are_left_out_unless_they_are_asked_for() {
    let nas = Nas::with(&[(".zfs/f", Some(1)), ("d/.snapshot/f", Some(2)), ("e/.snapshot", Some(3))]);
    let cluster = Cluster::start().await;
    assert_eq!(cluster.try_import(&nas, query()).await.unwrap().warnings, 2);
    assert_eq!(Vec::from_iter(cluster.tree().into_keys()), ["d", "e", "e/.snapshot"]);
    cluster.try_import(&nas, ImportQuery { takes_snapshots: true, ..query() }).await.unwrap();
    assert_eq!((cluster.import(&nas).await, cluster.tree()), ([0; 5], nas.tree.lock().clone()));
}

#[test]
fn runs_follow_the_source_and_spare_every_edit_whenever_they_are_cut_short() {
    for_each_seed(20, async |seed| {
        let (mut random, mut cluster) =
            (StdRng::seed_from_u64(seed), Cluster::committing(Commits::Periodic).await);
        let (client, nas) = (Client::mount("a").await, Nas::with(&[("anchor", Some(1000))]));
        // Files that were given another mode here; names that were deleted here; all that either may affect.
        let (mut edited, mut deleted, mut touched) =
            (BTreeMap::new(), BTreeSet::<String>::new(), BTreeSet::new());
        for _ in 0..12 {
            for _ in 0..random.random_range(1..6) {
                let names =
                    (0..random.random_range(1..=3)).map(|_| ["a", "b", "c", "d"][random.random_range(0..4)]);
                let path = Vec::from_iter(names).join("/");
                match random.random_range(0..6) {
                    0 => nas.remove(&path),
                    1 => nas.put(&path, None),
                    _ => nas.put(&path, Some(random.random_range(1..12))),
                }
                deleted.retain(|path| nas.tree.lock().get(path).is_some_and(Option::is_some));
            }
            if random.random_ratio(1, 3) {
                nas.calls_left.store(random.random_range(1..8), Ordering::Relaxed);
                let _ = cluster.try_import(&nas, query()).await;
                nas.calls_left.store(0, Ordering::Relaxed);
                cluster.restart().await;
                client.remount().await;
            }
            cluster.try_import(&nas, query()).await.unwrap();

            let (found, tree, source) = (cluster.imported(), cluster.tree(), nas.tree.lock().clone());
            let is_free = |path: &&String| {
                !touched.iter().any(|it: &String| is_within(it, path) || is_within(path, it))
            };
            let mut files = BTreeMap::<u64, FileId>::new();
            for path in tree.keys().chain(source.keys()).filter(is_free) {
                assert_eq!(tree.get(path), source.get(path), "{path}");
                if let Some(size) = tree[path].filter(|_| touched.is_empty()) {
                    assert_eq!(
                        *files.entry(size).or_insert(found[path].id),
                        found[path].id,
                        "the links of {path}"
                    );
                }
            }
            assert!(edited.iter().all(|(path, &file)| (found[path].id, found[path].mode) == (file, 0o600)));
            assert!(deleted.iter().all(|path| !found.contains_key(path)));
            cluster.try_import(&nas, query()).await.unwrap();
            assert_eq!(cluster.imported(), found, "a second run");

            let files: Vec<_> =
                found.iter().filter(|(path, inode)| !inode.is_directory() && *path != "anchor").collect();
            if seed % 2 == 1 && !files.is_empty() {
                let (path, inode) = files[random.random_range(0..files.len())];
                touched.extend(
                    files.iter().filter(|(_, other)| other.id == inode.id).map(|(path, _)| (*path).clone()),
                );
                if random.random_ratio(1, 2) {
                    client.chmod(&client.find(path).await, 0o600).await.unwrap();
                    edited.insert(path.clone(), inode.id);
                } else {
                    client.delete(path).await;
                    edited.remove(path);
                    deleted.extend(source.get(path).is_some_and(Option::is_some).then(|| path.clone()));
                }
            }
        }
    });
}
