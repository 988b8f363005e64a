//! Imports from a source in memory, with real clients making the changes here.

mod batches;
mod moved_in;
mod nas;
mod runs;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use bytes::Bytes;
use fanfs_control::import::*;
use fanfs_control::{Meter, Source};
use fanfs_xdr::nfs4::FileHandle;

use self::nas::*;
use super::Imports;
use crate::error::FsError;
use crate::harness::*;
use crate::namespace::resolve;
use crate::objects::{Segment, segments};
use crate::schema::{Inode, LISTINGS, Object, Site};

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
    fn imports(&self) -> &Imports {
        &self.server().jobs().imports
    }

    async fn try_import(&self, nas: &Nas, query: ImportQuery) -> Result<TransferReport, String> {
        self.imports().groups.assume(OWNER.uid, &[OWNER.gid]);
        let outcome = self.imports().import(query, std::slice::from_ref(nas), &Meter::default()).await;
        outcome.map_err(|error| format!("{error:#}"))
    }

    /// Gives what a run has added, updated, removed, kept, and found in conflict.
    async fn import(&self, nas: &Nas) -> [u64; 5] {
        let report = self.try_import(nas, query()).await.unwrap();
        assert_eq!(report.failed, 0, "{report:?}");
        [report.added, report.updated, report.removed, report.kept, report.conflicts]
    }

    /// Gives all below `/old`, by path.
    async fn imported(&self) -> BTreeMap<String, Inode> {
        let top = self.transact(|tx| resolve(tx, &["old".into()])).await;
        let (mut ahead, mut found) = (Vec::from_iter(top.map(|top| (Bytes::new(), top))), BTreeMap::new());
        while let Some((path, directory)) = ahead.pop() {
            for entry in self.transact(|tx| tx.scan_all(&LISTINGS.under(directory))).await {
                let (path, inode) =
                    (below(&path, &entry.name), self.transact(|tx| tx.inode(entry.file)).await);
                if inode.is_directory() {
                    ahead.push((path.clone(), inode.id));
                }
                found.insert(String::from_utf8(path.to_vec()).unwrap(), Inode::clone(&inode));
            }
        }
        found
    }

    async fn imported_segments(&self, file: &Inode) -> Vec<Segment> {
        self.transact(|tx| segments(tx, file)).await
    }

    async fn change_first_object(&self, path: &str, change: impl Fn(&mut Object)) {
        let object = self.imported_segments(&self.imported().await[path]).await[0].object.id;
        self.fs().commit(|tx| tx.objects().update(object, |it| change(it.object))).await.unwrap();
    }

    /// Moves in the file's first segment.
    async fn move_in(&self, path: &str) {
        self.change_first_object(path, |object| object.remote = None).await;
    }

    async fn tree(&self) -> Tree {
        let found = self.imported().await.into_iter();
        found.map(|(path, inode)| (path, inode.file().ok().map(|body| body.size))).collect()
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
        let (directory, name) = split(path);
        self.remove(&self.find(directory).await, name).await.unwrap();
    }
}
