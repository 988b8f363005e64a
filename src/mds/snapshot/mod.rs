//! What every transaction has to do while a snapshot is being made.
//!
//! First the tree is *paused*, so that all its data can be sealed: whoever would write there, or move something in,
//! waits. From then on the [`pre_images`] keep the tree as it was, while clients go on and a job copies it.

mod pre_images;

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use fanfs_layout::FileId;

pub use self::pre_images::{PastPage, PreImages};
use crate::error::FsError;
use crate::namespace::lies_within;
use crate::objects::Retention;
use crate::schema::{SEGMENTS, SegmentRow};
use crate::txn::{Db, Txn};

#[derive(Default)]
pub struct Snapshots {
    /// The top of the tree whose writers wait.
    paused: ArcSwapOption<FileId>,
    pre_images: ArcSwapOption<PreImages>,
}

impl Snapshots {
    /// Pauses the tree below `top`. No transaction that has not seen that is under way after the commit.
    pub fn pause<'a>(&'a self, txn: &mut Txn<'a>, top: FileId) -> Result<(), FsError> {
        txn.run_alone()?;
        txn.on_commit(move || self.paused.store(Some(top.into())));
        Ok(())
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load().is_some()
    }

    /// Guards a file that is about to be written, or a directory that is about to get an existing file.
    pub fn check_not_paused(&self, txn: &mut Txn, file: FileId) -> Result<(), FsError> {
        let Some(top) = self.paused.load().as_deref().copied() else { return Ok(()) };
        let inode = txn.inode(file)?;
        if lies_within(txn, &inode, top)? { Err(FsError::Wait) } else { Ok(()) }
    }

    /// Ends any pause, and keeps the tree below `top` as it is at this transaction's commit.
    pub fn begin_copy<'a>(&'a self, txn: &mut Txn<'a>, top: FileId) -> Result<Arc<PreImages>, FsError> {
        txn.run_alone()?;
        let pre_images = Arc::new(PreImages::new(top, txn.db().ids().last_file()));
        let kept = pre_images.clone();
        txn.on_commit(|| {
            self.pre_images.store(Some(kept));
            self.paused.store(None);
        });
        txn.note_progress();
        Ok(pre_images)
    }

    /// Ends the pause or the copy, whether or not that has succeeded.
    pub fn end(&self, db: &Db) {
        self.paused.store(None);
        self.pre_images.store(None);
        db.note_progress();
    }

    /// Keeps the old values of the rows that the transaction has changed. It is called last before the commit.
    pub fn keep_pre_images(&self, txn: &mut Txn) {
        if let Some(pre_images) = &*self.pre_images.load() {
            pre_images.keep_changed(txn);
        }
    }
}

impl Retention for Snapshots {
    fn needs(&self, txn: &mut Txn, segment: &SegmentRow) -> Result<bool, FsError> {
        let Some(pre_images) = &*self.pre_images.load() else { return Ok(false) };
        Ok(pre_images.member(txn, segment.file)?.is_some()
            && pre_images
                .get(txn, &SEGMENTS.at((segment.file, segment.index)))?
                .is_some_and(|then| then.object == segment.object))
    }
}
