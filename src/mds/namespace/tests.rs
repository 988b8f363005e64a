//! A volume in memory, and the rules of extended attributes.

use bytes::Bytes;
use fanfs_layout::{Settings, Timestamp};
use fanfs_store::MemoryDisk;

use super::xattrs::{TOTAL_BYTES_MAX, VALUE_BYTES_MAX, XATTRS_MAX};
use super::*;
use crate::error::FsError;
use crate::tables::{Table, Tables};
use crate::volume::ROOT;

pub const NOW: Timestamp = Timestamp { seconds: 1, nanoseconds: 0 };

pub fn user(uid: u32) -> Caller {
    Caller { uid, gid: uid, groups: Vec::new() }
}

pub fn file() -> Body {
    Body::empty_file(Settings::default(), None)
}

pub fn folder() -> Body {
    Body::empty_folder(ROOT)
}

/// What user 1 gets by creating `body` in `parent`, or else in the root.
pub fn make(parent: Option<&Inode>, body: Body, wanted: Changes) -> Result<Inode, FsError> {
    let mut tables = Tables::new(MemoryDisk::default().open());
    make_root(&mut tables, NOW)?;
    let parent = parent.cloned().unwrap_or(tables.inode(ROOT)?);
    Ok(create(&mut tables, &user(1), parent, &Name::new("new".into())?, body, &wanted, NOW)?.0)
}

pub fn with_mode(mode: u32) -> Changes {
    Changes { mode: Some(mode), ..Changes::default() }
}

struct Subject(Tables, Inode);

fn name(text: &str) -> XattrName {
    XattrName::new(text.to_owned().into()).unwrap()
}

impl Subject {
    fn new(body: Body, mode: u32) -> Self {
        Self(Tables::new(MemoryDisk::default().open()), make(None, body, with_mode(mode)).unwrap())
    }

    fn set(&mut self, uid: u32, text: &str, bytes: usize, expect: Expect) -> Result<(), FsError> {
        self.0.set_xattr(&user(uid), &mut self.1, (&name(text), &vec![7; bytes].into()), expect, NOW)
    }
}

#[test]
fn xattrs_change_the_inode_and_go_with_it() {
    let mut subject = Subject::new(file(), 0o644);
    let before = subject.1.clone();
    assert_eq!(subject.set(1, "a", 1, Expect::Present), Err(FsError::NoXattr));
    for text in ["a", "b", "c"] {
        subject.set(1, text, 1, Expect::Absent).unwrap();
    }
    assert_eq!(subject.set(1, "a", 1, Expect::Absent), Err(FsError::Exists));
    subject.set(1, "a", 2, Expect::Present).unwrap();
    let Subject(mut tables, mut inode) = subject;
    assert_eq!(tables.xattr(&user(2), &inode, &name("a")), Ok(vec![7; 2].into()));
    assert!(
        inode.version > before.version && inode.changed > before.changed && inode.modified == before.modified
    );

    let mut listed = tables.xattr_names(&inode).unwrap();
    assert!(listed.is_sorted_by(|first, second| first.cookie.0 < second.cookie.0));
    tables.remove_xattr(&user(1), &mut inode, &name("a"), NOW).unwrap();
    assert_eq!(tables.xattr_names(&inode).unwrap(), listed.split_off(1));
    tables.delete_inode(&inode).unwrap();
    assert_eq!(tables.all::<()>(&Table::Xattr.key()), Ok(Vec::new()));
}

#[test]
fn xattrs_follow_the_rules_of_linux() {
    let set = |body, mode, uid| Subject::new(body, mode).set(uid, "a", 1, Expect::Anything);
    assert_eq!(set(file(), 0o444, 1), Err(FsError::Denied));
    assert_eq!(set(file(), 0o666, 2), Ok(()));
    assert_eq!(set(folder(), 0o777, 2), Ok(()));
    assert_eq!(set(folder(), 0o1777, 2), Err(FsError::NotPermitted));
    assert_eq!(set(folder(), 0o1777, 1), Ok(()));
    assert_eq!(set(Body::Fifo, 0o666, 0), Err(FsError::NotPermitted));
    let Subject(mut tables, inode) = Subject::new(file(), 0o600);
    assert_eq!(tables.xattr(&user(2), &inode, &name("a")), Err(FsError::Denied));
}

#[test]
fn xattrs_have_limits() {
    assert_eq!(
        [0, 250, 251].map(|bytes| XattrName::new(Bytes::from(vec![b'n'; bytes])).is_ok()),
        [false, true, false]
    );
    for (count, bytes) in [(XATTRS_MAX, 0), (TOTAL_BYTES_MAX / VALUE_BYTES_MAX, VALUE_BYTES_MAX)] {
        let mut subject = Subject::new(file(), 0o644);
        assert_eq!(subject.set(1, "a", VALUE_BYTES_MAX + 1, Expect::Anything), Err(FsError::XattrTooLarge));
        for index in (0..count).chain([0]) {
            subject.set(1, &format!("{index:0250}"), bytes, Expect::Anything).unwrap();
        }
        assert_eq!(subject.set(1, "a", 1, Expect::Anything), Err(FsError::NoSpace));
    }
}
