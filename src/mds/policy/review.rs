//! Applying policies to files that exist: all of them when the rules have changed, and those that are renamed.

use std::time::Duration;

use bytes::Bytes;

use crate::layout::{FileId, Rule};
use crate::mds::MetadataServer;
use crate::mds::core::Core;
use crate::mds::data::Segment;
use crate::mds::error::FsError;
use crate::mds::mover::OBJECTS_PER_TURN;
use crate::mds::namespace::{Cookie, Inode, Unlinked};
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

    fn note_policies(&mut self, rules: &[Rule]) -> Result<(), FsError> {
        let mut text = Encoder::new();
        for rule in rules.iter().filter(|rule| rule.sets_placement()) {
            text.put(&Bytes::from(rule.path.names().join(&b'/'))).put(&rule.copies).put(&rule.min_copies);
            text.put(&rule.destination).put(&rule.cache).put(&rule.writes_locally);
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
    /// At a start, or while serving. If the rules differ from those in force, every file is reviewed.
    pub fn set_policies(&mut self, rules: &[Rule]) -> Result<(), FsError> {
        self.tables.note_policies(rules)?;
        self.policy.rules = rules.to_vec();
        Ok(())
    }

    /// For a file that has a name and is not yet in use. Says whether the caller must store the inode.
    pub fn review_new_file(&mut self, inode: &mut Inode) -> Result<bool, FsError> {
        let Some(home) = &inode.home else { return Ok(false) };
        let settings = self.tables.settings(&self.policy.rules, home);
        let file = inode.file_mut()?;
        let stripe = if file.segment_limit == 0 { settings.stripe } else { file.stripe };
        let differs = (stripe, &settings.placement) != (file.stripe, &file.placement);
        (file.stripe, file.placement) = (stripe, settings.placement);
        Ok(differs)
    }

    /// Writing has begun or ended, or the size has been set. It may store the file's objects, so the caller
    /// must hold none. The caller stores the inode.
    pub fn note_file_changed(&mut self, inode: &mut Inode) -> Result<(), FsError> {
        let changed = inode.changed;
        let file = inode.file_mut()?;
        file.used = file.used.max(changed);
        self.apply_rules(inode).map(drop)
    }

    fn apply_rules(&mut self, inode: &mut Inode) -> Result<bool, FsError> {
        let Some(home) = &inode.home else { return Ok(false) };
        let wanted = self.tables.settings(&self.policy.rules, home).placement;
        if std::mem::replace(&mut inode.file_mut()?.placement, wanted.clone()) == wanted {
            return Ok(false);
        }
        for Segment { mut object, .. } in self.tables.segments(inode)? {
            self.want(&mut object, &wanted)?;
        }
        Ok(true)
    }

    fn review_file(&mut self, mut inode: Inode) -> Result<(), FsError> {
        if inode.file().is_ok() && self.apply_rules(&mut inode)? {
            self.tables.put_inode(&inode);
        }
        Ok(())
    }

    pub fn review(&mut self, file: FileId) -> Result<(), FsError> {
        let inode = self.tables.inode(file)?;
        self.review_file(inode)
    }

    /// If the file has other names, one of those now decides.
    pub fn dispose_and_review(&mut self, unlinked: Unlinked) -> Result<(), FsError> {
        let survivor = (unlinked.0.links > 0).then_some(unlinked.0.id);
        self.dispose(unlinked)?;
        survivor.map_or(Ok(()), |file| self.review(file))
    }

    pub fn review_renamed(&mut self, inode: Inode) -> Result<(), FsError> {
        let path_matters =
            self.policy.rules.iter().any(|rule| rule.sets_placement() && !rule.path.names().is_empty());
        if inode.is_folder() && (path_matters || self.tables.is_reviewing()?) {
            self.tables.queue_review(inode.id);
        }
        self.review_file(inode)
    }

    /// Says whether there was anything to do.
    fn review_page(&mut self) -> Result<bool, FsError> {
        let Some(Review { folder, after }) = self.tables.next_review()? else { return Ok(false) };
        let entries = self.tables.list(folder, after, OBJECTS_PER_TURN)?;
        for entry in &entries {
            let inode = self.tables.inode(entry.file)?;
            if inode.is_folder() {
                self.tables.queue_review(inode.id);
            } else if inode.file().is_ok() {
                self.review_file(inode)?;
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
    pub(in crate::mds) async fn review_policies(&self) {
        loop {
            if self.in_turn(|core| core.review_page()).await != Ok(true) {
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
        }
    }
}
