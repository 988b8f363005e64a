//! A volume in memory, and the rules of extended attributes.

use bytes::Bytes;
use fanfs_layout::{Settings, Timestamp};

use super::xattrs::{TOTAL_BYTES_MAX, VALUE_BYTES_MAX};
use super::*;
use crate::error::FsError;
use crate::schema::{Body, Inode, ROOT, XATTR_NAMES, XATTRS_MAX};
use crate::txn::Db;

pub const NOW: Timestamp = Timestamp { seconds: 1, nanoseconds: 0 };

pub fn user(uid: u32) -> Caller {
    Caller { uid, gid: uid, groups: Vec::new() }
}

pub fn file() -> Body {
    Body::empty_file(Settings::default(), None)
}

pub fn directory() -> Body {
    Body::empty_directory(ROOT)
}

/// Gives a store in which user 1 has made `body` in `parent`, or else in the root.
fn made(parent: Option<&Inode>, body: Body, wanted: Changes) -> Result<Subject, FsError> {
    let (db, name) = (Db::in_memory(None), Name::new("new".into())?);
    let inode = db.run_at_once(|txn| {
        make_root(txn, NOW)?;
        if let Some(parent) = parent {
            *txn.inode_mut(ROOT)? = Inode { id: ROOT, ..parent.clone() };
        }
        check_new_name(txn, &user(1), ROOT, &name, matches!(body, Body::Directory(_)))?;
        let (file, _) = create(
            txn,
            &user(1),
            ROOT,
            NewFile { name: &name, body: body.clone(), attributes: &wanted },
            NOW,
        )?;
        Ok(Inode::clone(&*txn.inode(file)?))
    })?;
    Ok(Subject(db, inode))
}

pub fn make(parent: Option<&Inode>, body: Body, wanted: Changes) -> Result<Inode, FsError> {
    made(parent, body, wanted).map(|subject| subject.1)
}

pub fn with_mode(mode: u32) -> Changes {
    Changes { mode: Some(mode), ..Changes::default() }
}

struct Subject(Db, Inode);

fn name(text: &str) -> XattrName {
    XattrName::new(text.to_owned().into()).unwrap()
}

impl Subject {
    fn new(body: Body, mode: u32) -> Self {
        made(None, body, with_mode(mode)).unwrap()
    }

    fn set(&mut self, uid: u32, text: &str, bytes: usize, expect: Expect) -> Result<(), FsError> {
        self.1 = self.0.run_at_once(|txn| {
            set_xattr(txn, &user(uid), self.1.id, &name(text), &vec![7; bytes].into(), expect, NOW)?;
            Ok(Inode::clone(&*txn.inode(self.1.id)?))
        })?;
        Ok(())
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
    let Subject(db, inode) = subject;
    assert_eq!(db.run_at_once(|txn| xattr(txn, &user(2), &inode, &name("a"))), Ok(vec![7; 2].into()));
    assert!(
        inode.version > before.version && inode.changed > before.changed && inode.modified == before.modified
    );

    let mut listed = db.run_at_once(|txn| xattr_names(txn, &inode)).unwrap();
    assert!(listed.is_sorted_by(|first, second| first.cookie.0 < second.cookie.0));
    db.run_at_once(|txn| remove_xattr(txn, &user(1), inode.id, &name("a"), NOW)).unwrap();
    assert_eq!(db.run_at_once(|txn| xattr_names(txn, &inode)).unwrap(), listed.split_off(1));
    db.run_at_once(|txn| delete(txn, inode.id)).unwrap();
    assert_eq!(db.run_at_once(|txn| txn.scan_values(&XATTR_NAMES.all(), 1)).unwrap().len(), 0);
}

#[test]
fn xattrs_follow_the_rules_of_linux() {
    let set = |body, mode, uid| Subject::new(body, mode).set(uid, "a", 1, Expect::Anything);
    assert_eq!(set(file(), 0o444, 1), Err(FsError::Denied));
    assert_eq!(set(file(), 0o666, 2), Ok(()));
    assert_eq!(set(directory(), 0o777, 2), Ok(()));
    assert_eq!(set(directory(), 0o1777, 2), Err(FsError::NotPermitted));
    assert_eq!(set(directory(), 0o1777, 1), Ok(()));
    assert_eq!(set(Body::Fifo, 0o666, 0), Err(FsError::NotPermitted));
    let Subject(db, inode) = Subject::new(file(), 0o600);
    assert_eq!(db.run_at_once(|txn| xattr(txn, &user(2), &inode, &name("a"))), Err(FsError::Denied));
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
