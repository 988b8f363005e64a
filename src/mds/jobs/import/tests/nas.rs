//! A source in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::ensure;
use fanfs_control::Stamp;
use fanfs_control::import::*;
use fanfs_layout::Timestamp;
use fanfs_xdr::List;
use parking_lot::Mutex;

use crate::harness::bytes;
use crate::jobs::import::scanner::Scanner;

const NAMES_PER_PAGE: usize = 3;
pub const THEN: Timestamp = Timestamp { seconds: 1_000_000_000, nanoseconds: 123_456_789 };
pub const OWNER: Owner = Owner { uid: 1000, gid: 500 };
/// As a size, it stands for a symbolic link.
pub const SYMLINK: Option<u64> = Some(777);

/// By path: a file's size, or `None` for a directory. Files of one size are hard links to each other.
pub type Tree = BTreeMap<String, Option<u64>>;

#[derive(Default)]
pub struct Nas {
    pub tree: Mutex<Tree>,
    pub mount_points: Mutex<BTreeSet<String>>,
    /// It is there, but listings miss it.
    pub hidden: Mutex<Option<String>>,
    pub lists_in_circles: bool,
    /// A page has this many names in place of the usual few.
    pub names_per_page: Option<usize>,
    pub top_inode: AtomicU64,
    /// The directory above it.
    pub parent: Mutex<Option<Item>>,
    /// Whether it lets everyone read.
    pub is_public: bool,
    /// Counts down to the data server's failure, unless it is zero.
    pub calls_left: AtomicU64,
    /// What all its files are like, for a test of one.
    pub version: Option<Version>,
}

/// A file at one moment. Its size and mtime never change.
#[derive(Clone, Copy)]
pub struct Version {
    pub inode: u64,
    pub born: Option<i64>,
    pub ctime: u32,
    pub uid: u32,
    pub mode: u32,
}

impl Version {
    pub const FIRST: Self = Self { inode: 1, born: Some(1), ctime: 1, uid: OWNER.uid, mode: 0o640 };

    pub fn of_file(self, size: u64) -> Nas {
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

pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub fn is_within(path: &str, top: &str) -> bool {
    path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn item(tree: &Tree, size: Option<u64>) -> Item {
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
    pub fn with(entries: &[(&str, Option<u64>)]) -> Self {
        let nas = Self::default();
        for &(path, size) in entries {
            nas.put(path, size);
        }
        nas
    }

    pub fn put(&self, path: &str, size: Option<u64>) {
        self.remove(path);
        let mut tree = self.tree.lock();
        tree.extend(path.match_indices('/').map(|(at, _)| (path[..at].to_owned(), None)));
        tree.insert(path.to_owned(), size);
    }

    pub fn remove(&self, top: &str) {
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
                let (directory, hidden) = (text(&path), self.hidden.lock().clone());
                let is_listed = |path: &String| split(path).0 == directory && Some(path) != hidden.as_ref();
                let cursor = if self.lists_in_circles { Cursor::Start } else { cursor };
                let skipped = if let Cursor::Offset(offset) = cursor { offset as usize } else { 0 };
                let page_names = self.names_per_page.unwrap_or(NAMES_PER_PAGE);
                let page = tree.iter().filter(|(path, _)| is_listed(path)).skip(skipped).take(page_names);
                let scanned = |(path, &size): (&String, _)| {
                    let item = self.item(&tree, size);
                    // A link or an unlink changes a file's ctime.
                    let stamp = Stamp(item.links.to_string().into());
                    let scanned = Scanned::new(bytes(split(path).1), item, stamp);
                    self.version.map_or(scanned.clone(), |version| version.apply(scanned))
                };
                let entries: List<_, _> = page.map(scanned).collect();
                let next =
                    (entries.len() == page_names).then(|| Cursor::Offset((skipped + page_names) as u64));
                ScanReply::Page(SourcePage {
                    mount_identity: self.mount_identity(&directory),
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
