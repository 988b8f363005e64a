//! One run of a transaction on the file system, and what follows from its changes.

use std::ops::{Deref, DerefMut};

use fanfs_layout::FileId;

use super::FileSystem;
use crate::cluster::ClusterView;
use crate::error::FsError;
use crate::objects::{Objects, update_indexes};
use crate::state::{ChangedFiles, Consequence, FileRef, FileState, State};
use crate::txn::Txn;

pub struct Tx<'t, 'a> {
    pub(super) fs: &'a FileSystem,
    pub(super) txn: &'t mut Txn<'a>,
    files: ChangedFiles,
}

impl<'a> Deref for Tx<'_, 'a> {
    type Target = Txn<'a>;

    fn deref(&self) -> &Txn<'a> {
        self.txn
    }
}

impl<'a> DerefMut for Tx<'_, 'a> {
    fn deref_mut(&mut self) -> &mut Txn<'a> {
        self.txn
    }
}

impl<'t, 'a> Tx<'t, 'a> {
    pub(super) fn new(fs: &'a FileSystem, txn: &'t mut Txn<'a>) -> Self {
        Self { fs, txn, files: ChangedFiles::default() }
    }

    pub fn fs(&self) -> &'a FileSystem {
        self.fs
    }

    pub fn cluster(&self) -> ClusterView<'a> {
        self.fs.cluster.view_at(self.now())
    }

    pub fn objects(&mut self) -> Objects<'_, 'a> {
        Objects::new(self.txn, &self.fs.cluster, &self.fs.objects, &self.fs.snapshots)
    }

    pub fn state(&mut self) -> State<'_, 'a> {
        self.fs.state.within(self.txn, &mut self.files, &self.fs.cluster)
    }

    pub fn file_state(&mut self, file: FileId) -> Result<FileRef, FsError> {
        self.state().file(file)
    }

    pub fn file_state_mut(&mut self, file: FileId) -> Result<&mut FileState, FsError> {
        self.state().into_file_mut(file)
    }

    /// As [`Txn::discard_changes`], with the changes of clients' state.
    pub fn discard_changes(&mut self) {
        self.files = ChangedFiles::default();
        self.txn.discard_changes();
    }

    /// Brings in line whatever follows from the body's changes, each subject after those that it depends on.
    ///
    /// A client must be able to give back a file whose records are damaged. So if the file's data cannot be seen to,
    /// `is_data_damaged` is set, and the next run leaves that out.
    pub(super) fn settle(&mut self, is_data_damaged: &mut bool) -> Result<(), FsError> {
        if self.files.is_empty() && !self.has_changes() {
            return Ok(());
        }
        for (file, consequence) in self.files.take_consequences() {
            match self.act_on(file, consequence, *is_data_damaged) {
                Err(FsError::Io) if !self.has_failed_read() => {
                    *is_data_damaged = true;
                    return Err(self.restart());
                }
                outcome => outcome?,
            }
        }
        for file in self.take_reviews() {
            self.review(file, false)?;
        }
        if self.has_changes() {
            let fs = self.fs;
            fs.policies.update_schedule(self.txn);
            fs.quotas.account_for_changes(self.txn)?;
            update_indexes(self.txn)?;
            fs.snapshots.keep_pre_images(self.txn);
        }
        self.state().publish_on_commit();
        Ok(())
    }

    fn act_on(
        &mut self,
        file: FileId,
        consequence: Consequence,
        is_data_damaged: bool,
    ) -> Result<(), FsError> {
        let (activities, now) = (self.fs.objects.activities(), self.now());
        match consequence {
            Consequence::WriterLeft => self.on_commit(move || activities.note_written(file, now)),
            Consequence::Returned => self.note_progress(),
            _ if is_data_damaged => {}
            Consequence::FenceWriters => {
                self.objects().seal(file)?;
            }
            Consequence::FenceForRevocation => {
                let fences = self.objects().seal(file)?;
                self.file_state_mut(file)?.note_revocation_fences(fences);
            }
            Consequence::Closed => self.reap(file)?,
        }
        Ok(())
    }
}
