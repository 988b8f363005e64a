//! Applying policies to files that exist: all of them when the rules have changed, and those that are renamed.

use std::time::Duration;

use bytes::Bytes;

use super::OBJECTS_PER_TURN;
use crate::layout::{FileId, Rule};
use crate::mds::MetadataServer;
use crate::mds::core::Core;
use crate::mds::data::Segment;
use crate::mds::error::FsError;
use crate::mds::namespace::{Cookie, Inode, Name};
use crate::mds::tables::{Key, Table, Tables};
use crate::mds::volume::ROOT;
use crate::xdr::{Encoder, xdr_struct};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

xdr_struct! {
    struct Review {
        folder: FileId,
        after: Cookie,
    }
}

fn review_key(folder: FileId) -> Key {
    Table::Review.key().number(folder.0)
}

impl Tables {
    fn queue_review(&mut self, folder: FileId) {
        self.put(&review_key(folder), &Review { folder, after: Cookie::default() });
    }

    fn next_review(&mut self) -> Result<Option<Review>, FsError> {
        Ok(self.scan(&Table::Review.key(), &Table::Review.key(), 1)?.pop())
    }

    pub fn is_reviewing(&mut self) -> Result<bool, FsError> {
        Ok(self.next_review()?.is_some())
    }

    /// At a start.
    pub fn note_policies(&mut self, rules: &[Rule]) -> Result<(), FsError> {
        let mut text = Encoder::new();
        for rule in rules.iter().filter(|rule| rule.sets_placement()) {
            text.put(&Bytes::from(rule.path.names().join(&b'/'))).put(&rule.copies).put(&rule.min_copies);
        }
        let digest = *blake3::hash(&text.into_bytes()).as_bytes();
        if self.get::<[u8; 32]>(&Table::Policies.key())?.is_some_and(|known| known != digest) {
            self.queue_review(ROOT);
        }
        self.put(&Table::Policies.key(), &digest);
        Ok(())
    }
}

impl Core {
    /// Of a file's several names, the one reviewed last decides.
    fn review_file(
        &mut self,
        rules: &[Rule],
        (folder, name): (FileId, &Name),
        mut inode: Inode,
    ) -> Result<(), FsError> {
        let wanted = self.tables.settings(rules, folder, name).placement;
        if std::mem::replace(&mut inode.file_mut()?.placement, wanted.clone()) == wanted {
            return Ok(());
        }
        self.tables.put_inode(&inode);
        for Segment { mut object, .. } in self.tables.segments(&inode)? {
            self.want(&mut object, &wanted)?;
        }
        Ok(())
    }

    pub fn review_renamed(
        &mut self,
        rules: &[Rule],
        at: (FileId, &Name),
        inode: Inode,
    ) -> Result<(), FsError> {
        let path_matters = rules.iter().any(|rule| rule.sets_placement() && !rule.path.names().is_empty());
        if inode.file().is_ok() {
            self.review_file(rules, at, inode)?;
        } else if inode.is_folder() && (path_matters || self.tables.is_reviewing()?) {
            self.tables.queue_review(inode.id);
        }
        Ok(())
    }

    /// Says whether there was anything to do.
    fn review_page(&mut self, rules: &[Rule]) -> Result<bool, FsError> {
        let Some(Review { folder, after }) = self.tables.next_review()? else { return Ok(false) };
        let entries = self.tables.list(folder, after, OBJECTS_PER_TURN)?;
        for entry in &entries {
            let inode = self.tables.inode(entry.file)?;
            if inode.is_folder() {
                self.tables.queue_review(inode.id);
            } else if inode.file().is_ok() {
                self.review_file(rules, (folder, &Name::new(entry.name.clone())?), inode)?;
                self.tables.keep();
            }
        }
        match entries.get(OBJECTS_PER_TURN - 1) {
            Some(last) => self.tables.put(&review_key(folder), &Review { folder, after: last.cookie }),
            None => self.tables.delete(&review_key(folder)),
        }
        Ok(true)
    }
}

impl MetadataServer {
    /// Runs for as long as the server does.
    pub(super) async fn review_policies(&self) {
        loop {
            if self.in_turn(|core| core.review_page(&self.policies)).await != Ok(true) {
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
        }
    }
}
