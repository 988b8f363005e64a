//! Reviewing everything below a folder, in the background. The queue is stored, so a restart resumes it.

use super::WORK_PER_TURN;
use crate::layout::FileId;
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::mds::namespace::{Cookie, Entry, Inode};
use crate::mds::tables::{Key, Table, Tables};
use crate::xdr::xdr_struct;

xdr_struct! {
    /// A folder, and how far it has been listed.
    pub struct Bookmark {
        pub folder: FileId,
        pub after: Cookie,
    }
}

fn review_key(folder: FileId) -> Key {
    Table::Review.key().number(folder.0)
}

impl Bookmark {
    pub fn start_of(folder: FileId) -> Self {
        Self { folder, after: Cookie::default() }
    }
}

impl Inode {
    /// A file with hard links is dealt with under one of its names.
    pub(super) fn is_file_at_home(&self, folder: FileId, entry: &Entry) -> bool {
        self.file().is_ok()
            && self.home.as_ref().is_some_and(|home| home.folder == folder && home.name == entry.name)
    }

    pub(super) fn segment_limit(&self) -> usize {
        self.file().map_or(0, |file| file.segment_limit as usize)
    }
}

impl Tables {
    fn next_review(&mut self, from: FileId) -> Result<Option<Bookmark>, FsError> {
        Ok(self.scan(&Table::Review.key(), &review_key(from), 1)?.pop())
    }

    pub fn is_reviewing(&mut self) -> Result<bool, FsError> {
        Ok(self.next_review(FileId(0))?.is_some())
    }
}

impl Core {
    pub fn queue_review(&mut self, folder: FileId) {
        self.tables.put(&review_key(folder), &Bookmark::start_of(folder));
        self.policy.sweep_from.get_or_insert(folder);
    }

    /// One turn. Says whether there may be more to do.
    pub(super) fn sweep_folders(&mut self) -> Result<bool, FsError> {
        let mut work = 0;
        while let Some(from) = self.policy.sweep_from.filter(|_| work < WORK_PER_TURN) {
            match self.tables.next_review(from)? {
                Some(bookmark) => {
                    self.policy.sweep_from = Some(bookmark.folder);
                    self.sweep_page(bookmark, &mut work)?;
                }
                None => self.policy.sweep_from = (from != FileId(0)).then_some(FileId(0)),
            }
        }
        if work > 0 {
            self.note_progress();
        }
        Ok(self.policy.sweep_from.is_some())
    }

    fn sweep_page(&mut self, Bookmark { folder, after }: Bookmark, work: &mut usize) -> Result<(), FsError> {
        *work += 1;
        for entry in self.tables.list(folder, after, WORK_PER_TURN)? {
            self.keep_or_skip(|core| {
                let inode = core.tables.inode(entry.file)?;
                *work += inode.segment_limit();
                if inode.is_folder() {
                    core.queue_review(inode.id);
                }
                if inode.is_file_at_home(folder, &entry) { core.review_inode(inode) } else { Ok(()) }
            });
            *work += 1;
            if *work >= WORK_PER_TURN {
                self.tables.put(&review_key(folder), &Bookmark { folder, after: entry.cookie });
                self.tables.keep();
                return Ok(());
            }
        }
        self.tables.delete(&review_key(folder));
        self.tables.keep();
        Ok(())
    }

    /// One damaged record must not hold up every other file.
    pub(super) fn keep_or_skip(&mut self, step: impl FnOnce(&mut Self) -> Result<(), FsError>) {
        self.tables.keep();
        match step(self) {
            Ok(()) => self.tables.keep(),
            Err(error) => {
                self.tables.undo();
                tracing::warn!("cannot apply the policies to a file: {error}; run `fanfs fsck`");
            }
        }
    }
}
