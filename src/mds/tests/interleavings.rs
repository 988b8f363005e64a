//! The file system's operations on several threads, in the interleavings that `shuttle` chooses.

use std::collections::BTreeSet;
use std::sync::Arc;

use fanfs_control::quota::Limits;
use fanfs_layout::FileId;
use fanfs_xdr::nfs4::ClientId;
use shuttle::thread;

use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::harness::config;
use crate::limits::ServerLimits;
use crate::namespace::{Caller, Changes, Name, NameIn, NewFile};
use crate::schema::{Body, ROOT};
use crate::server::at_once;
use crate::txn::Db;
use crate::txn::tests::explore;

const NOBODY: ClientId = ClientId(0);

#[derive(Clone)]
struct Tree(Arc<FileSystem>);

fn name(text: &str) -> Name {
    Name::new(text.to_owned().into()).unwrap()
}

impl Tree {
    fn new() -> Self {
        Self(
            at_once(FileSystem::open(Db::in_memory(Some(thread::yield_now)), &config(), ServerLimits::SMALL))
                .unwrap()
                .into(),
        )
    }

    fn run<'a, T>(&'a self, body: impl FnMut(&mut Tx<'_, 'a>) -> Result<T, FsError>) -> Result<T, FsError> {
        at_once(self.0.attempt(body))
    }

    fn make(&self, directory: FileId, text: &str, is_directory: bool) -> Result<FileId, FsError> {
        self.run(|tx| {
            let body = if is_directory { Body::empty_directory(directory) } else { tx.empty_file(None) };
            Ok(tx
                .create(
                    &Caller::default(),
                    directory,
                    NewFile { name: &name(text), body, attributes: &Changes::default() },
                )?
                .0)
        })
    }

    fn rename(&self, from: FileId, text: &str, to: FileId) -> Result<(), FsError> {
        let name = &name(text);
        self.run(|tx| {
            tx.rename(
                &Caller::default(),
                NOBODY,
                NameIn { directory: from, name },
                NameIn { directory: to, name },
            )
            .map(drop)
        })
    }

    fn settle(&self) -> Result<(), FsError> {
        self.run(|tx| self.0.quotas().unsettled().settle_some(tx, &BTreeSet::new()).map(drop))
    }

    fn files_below(&self, top: FileId) -> u64 {
        self.run(|tx| self.0.quotas().unsettled().totals(tx, top)).unwrap().files
    }

    /// Runs each step on a thread of its own, and says which have succeeded.
    fn race<const N: usize>(
        &self,
        step: impl Fn(&Self, usize) -> Result<(), FsError> + Copy + Send + 'static,
    ) -> [bool; N] {
        let threads: [_; N] = std::array::from_fn(|number| {
            let tree = self.clone();
            thread::spawn(move || step(&tree, number).is_ok())
        });
        threads.map(|thread| thread.join().unwrap())
    }
}

#[test]
fn directories_that_are_moved_into_each_other_form_no_circle() {
    explore(100, || {
        let tree = Tree::new();
        let parents = ["p", "q"].map(|text| tree.make(ROOT, text, true).unwrap());
        let tops = [0, 1].map(|side| tree.make(parents[side], &side.to_string(), true).unwrap());
        let inner = tops.map(|top| tree.make(tree.make(top, "in", true).unwrap(), "in", true).unwrap());
        let moved =
            tree.race::<2>(move |tree, side| tree.rename(parents[side], &side.to_string(), inner[1 - side]));
        assert!(moved[0] != moved[1]);
        assert_eq!(tree.files_below(ROOT), 8);
    });
}

#[test]
fn a_quota_on_names_is_exact_among_creates_in_different_directories() {
    explore(100, || {
        let tree = Tree::new();
        let top = tree.make(ROOT, "top", true).unwrap();
        let directories = ["a", "b", "c"].map(|text| tree.make(top, text, true).unwrap());
        tree.run(|tx| tree.0.quotas().set_limits(tx, top, Limits { bytes: None, files: Some(5) })).unwrap();
        let made = tree.race::<4>(move |tree, number| match directories.get(number) {
            Some(&directory) => tree.make(directory, "file", false).map(drop),
            None => tree.settle(),
        });
        assert_eq!(made[..3].iter().filter(|&&is_made| is_made).count(), 2);
        assert_eq!(tree.files_below(top), 5);
    });
}

#[test]
fn totals_hold_while_a_tree_is_filled_moved_and_settled() {
    explore(100, || {
        let tree = Tree::new();
        let [from, to] = ["from", "to"].map(|text| tree.make(ROOT, text, true).unwrap());
        let moved = tree.make(from, "moved", true).unwrap();
        tree.make(moved, "old", false).unwrap();
        let done = tree.race::<4>(move |tree, number| match number {
            0 => tree.make(moved, "new", false).map(drop),
            1 => tree.rename(from, "moved", to),
            2 => tree.settle(),
            _ => {
                assert!((4..=5).contains(&tree.files_below(ROOT)));
                Ok(())
            }
        });
        assert_eq!((done, [from, to, ROOT].map(|top| tree.files_below(top))), ([true; 4], [0, 3, 5]));
    });
}

#[test]
fn nothing_is_made_in_a_directory_that_is_removed() {
    explore(100, || {
        let tree = Tree::new();
        let directory = tree.make(ROOT, "d", true).unwrap();
        let [is_made, is_removed] = tree.race(move |tree, number| match number {
            0 => tree.make(directory, "file", false).map(drop),
            _ => tree.run(|tx| tx.remove(&Caller::default(), NOBODY, ROOT, &name("d")).map(drop)),
        });
        assert!(is_made != is_removed);
        assert_eq!(tree.0.db().ids().counters().files, if is_made { 3 } else { 1 });
    });
}

#[test]
fn a_move_within_a_tree_never_shows_in_its_totals() {
    explore(300, || {
        let tree = Tree::new();
        let top = tree.make(ROOT, "top", true).unwrap();
        let [from, to] = ["a", "b"].map(|text| tree.make(top, text, true).unwrap());
        tree.settle().unwrap();
        tree.make(from, "file", false).unwrap();
        let done = tree.race::<2>(move |tree, number| {
            if number == 0 {
                return tree.rename(from, "file", to);
            }
            assert_eq!(tree.files_below(top), 3);
            Ok(())
        });
        assert_eq!(done, [true; 2]);
    });
}
