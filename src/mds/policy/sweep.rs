//! Reviewing everything below a folder, in the background. The queue is stored, so a restart resumes it.

use fanfs_layout::FileId;
use fanfs_xdr::xdr_struct;

use super::WORK_PER_TURN;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::{Cookie, Inode, inode_key};
use crate::tables::{Key, Table, Tables};

xdr_struct! {
    /// A folder, and how far it has been listed.
    pub struct Bookmark {
        pub folder: FileId,
        pub after: Cookie,
    }
}

/// A part of a folder.
pub struct Page {
    /// With its `.snapshot`.
    pub folders: Vec<FileId>,
    /// One with hard links comes up under only one of its names.
    pub files: Vec<Inode>,
    pub rest: Option<Bookmark>,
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
    pub(super) fn segment_limit(&self) -> usize {
        self.file().map_or(0, |file| file.segment_limit as usize)
    }
}

impl Tables {
    /// Fails only if the store has, which is worth another try.
    fn unless_damaged<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, FsError>,
    ) -> Result<Option<T>, FsError> {
        let failed_reads = self.failed_reads();
        match read(self) {
            Err(error) if self.failed_reads() > failed_reads => Err(error),
            outcome => Ok(outcome.ok()),
        }
    }

    /// As much as is left of this turn's `work`. It passes over damaged records, which `fsck` reports.
    pub(super) fn page_from(
        &mut self,
        Bookmark { folder, after }: Bookmark,
        work: &mut usize,
    ) -> Result<Page, FsError> {
        let mut page = Page { folders: Vec::new(), files: Vec::new(), rest: None };
        *work += 1;
        if after == Cookie::default()
            && let Some(Some(inode)) =
                self.unless_damaged(|tables| tables.get::<Inode>(&inode_key(folder)))?
        {
            page.folders.extend(inode.shelf());
        }
        for (cookie, entry) in self.list_each(folder, after, WORK_PER_TURN)? {
            *work += 1;
            if let Some(entry) = entry
                && let Some(inode) = self.unless_damaged(|tables| tables.inode(entry.file))?
            {
                let is_at_home =
                    inode.home.as_ref().is_some_and(|home| home.folder == folder && home.name == entry.name);
                if inode.is_directory() {
                    page.folders.push(inode.id);
                } else if is_at_home && inode.file().is_ok() {
                    *work += inode.segment_limit();
                    page.files.push(inode);
                }
            }
            if *work >= WORK_PER_TURN {
                page.rest = Some(Bookmark { folder, after: cookie });
                break;
            }
        }
        Ok(page)
    }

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
                    // A folder that fails stays queued, and comes up again after the others.
                    let folder = bookmark.folder;
                    self.policy.sweep_from = Some(FileId(folder.0 + 1));
                    self.sweep_page(bookmark, &mut work)?;
                    self.policy.sweep_from = Some(folder);
                }
                None => self.policy.sweep_from = (from != FileId(0)).then_some(FileId(0)),
            }
        }
        if work > 0 {
            self.note_progress();
        }
        Ok(self.policy.sweep_from.is_some())
    }

    fn sweep_page(&mut self, bookmark: Bookmark, work: &mut usize) -> Result<(), FsError> {
        let key = review_key(bookmark.folder);
        let Page { folders, files, rest } = self.tables.page_from(bookmark, work)?;
        files.into_iter().try_for_each(|inode| self.keep_or_skip(|core| core.review_inode(inode)))?;
        folders.into_iter().for_each(|folder| self.queue_review(folder));
        match rest {
            Some(rest) => self.tables.put(&key, &rest),
            None => self.tables.delete(&key),
        }
        self.tables.keep();
        Ok(())
    }

    /// One damaged record must not hold up every other file. It fails if the store has, and is then to be tried again.
    pub fn keep_or_skip(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<(), FsError>,
    ) -> Result<(), FsError> {
        self.tables.keep();
        let failed_reads = self.tables.failed_reads();
        match step(self) {
            Ok(()) => self.tables.keep(),
            Err(error) => {
                self.tables.undo();
                if self.tables.failed_reads() > failed_reads {
                    return Err(error);
                }
                tracing::warn!("cannot apply the policies to a file: {error}; run `fanfs fsck`");
            }
        }
        Ok(())
    }
}
