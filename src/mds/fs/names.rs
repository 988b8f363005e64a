//! Making, moving and removing names, with what quotas, policies, snapshots and delegations have to say to that.

use fanfs_layout::FileId;
use fanfs_rt::clock;
use fanfs_xdr::nfs4::ClientId;

use super::transaction::Tx;
use crate::error::FsError;
use crate::namespace;
use crate::namespace::{Caller, DirectoryChange, Name, NameIn, NewFile, Rename, check_new_name};
use crate::schema::{Body, Inode, ORPHANS};
use crate::state::Use;

impl Tx<'_, '_> {
    /// Applies the policies to a file now, where [`Txn::request_review`] does so before the commit.
    pub fn review(&mut self, file: FileId, is_new: bool) -> Result<(), FsError> {
        match self.fs.policies.review(self.txn, file, is_new)? {
            Some(wanted) => self.objects().set_placement(file, wanted),
            None => Ok(()),
        }
    }

    /// Gives the body of a regular file as it is before the rules have seen its name.
    pub fn empty_file(&self, create_verifier: Option<[u8; 8]>) -> Body {
        Body::empty_file(self.fs.policies.in_force().defaults(), create_verifier)
    }

    /// Fails if a directory in `parent` would lie too deep.
    pub fn check_depth(&mut self, parent: FileId) -> Result<(), FsError> {
        self.fs.depths.check_room_below(self.txn, parent)
    }

    pub fn create(
        &mut self,
        caller: &Caller,
        directory: FileId,
        new: NewFile,
    ) -> Result<(FileId, DirectoryChange), FsError> {
        let is_directory = matches!(new.body, Body::Directory(_));
        check_new_name(self.txn, caller, directory, new.name, is_directory)?;
        if is_directory {
            self.check_depth(directory)?;
        }
        self.fs.quotas.check_name_fits(self.txn, directory)?;
        let (file, change) = namespace::create(self.txn, caller, directory, new, clock::now())?;
        self.review(file, true).map(|()| (file, change))
    }

    pub fn link(
        &mut self,
        caller: &Caller,
        client: ClientId,
        directory: FileId,
        name: &Name,
        file: FileId,
    ) -> Result<DirectoryChange, FsError> {
        self.inode_for_update(directory)?;
        let inode = self.inode_for_update(file)?;
        if inode.is_directory() {
            return Err(FsError::IsDirectory);
        }
        check_new_name(self.txn, caller, directory, name, false)?;
        self.fs.snapshots.check_not_paused(self.txn, directory)?;
        self.fs.quotas.check_arrival(self.txn, &inode, None, directory, None)?;
        let change = namespace::link(self.txn, directory, name, file, clock::now())?;
        self.keep_promises(client, &[file])?;
        self.request_review(file);
        Ok(change)
    }

    pub fn remove(
        &mut self,
        caller: &Caller,
        client: ClientId,
        directory: FileId,
        name: &Name,
    ) -> Result<DirectoryChange, FsError> {
        let (file, change) = namespace::remove(self.txn, caller, directory, name, clock::now())?;
        self.keep_promises(client, &[file])?;
        self.dispose(file).map(|()| change)
    }

    /// Gives the changes of the source directory and of the target.
    pub fn rename(
        &mut self,
        caller: &Caller,
        client: ClientId,
        from: NameIn,
        to: NameIn,
    ) -> Result<[DirectoryChange; 2], FsError> {
        let Some(rename) = Rename::check(self.txn, &self.fs.depths, caller, from, to)? else {
            return Ok([
                DirectoryChange::none(&*self.inode(from.directory)?),
                DirectoryChange::none(&*self.inode(to.directory)?),
            ]);
        };
        if from.directory != to.directory {
            self.fs.snapshots.check_not_paused(self.txn, to.directory)?;
        }
        self.fs.quotas.check_arrival(
            self.txn,
            &rename.moved,
            Some(from.directory),
            to.directory,
            rename.replaced.as_deref(),
        )?;
        let (changes, replaced) =
            (rename.apply(self.txn, clock::now())?, rename.replaced.as_ref().map(|inode| inode.id));
        self.keep_promises(client, &Vec::from_iter(replaced.into_iter().chain([rename.moved.id])))?;
        if let Some(replaced) = replaced {
            self.dispose(replaced)?;
        }
        self.fs.policies.note_renamed(self.txn, &rename.moved);
        Ok(changes)
    }

    /// Recalls other clients' delegations, which promise that a file keeps its names (RFC 8881 section 10.4.4). The
    /// change has been made by now, which shows that the caller may make it. It is dropped if it has to wait.
    fn keep_promises(&mut self, client: ClientId, files: &[FileId]) -> Result<(), FsError> {
        let (grace, mut delegated) = (self.fs.state.grace(), Vec::new());
        for &file in files {
            if self.inode(file)?.file().is_ok()
                && (grace.lasts() || self.file_state(file)?.is_delegated_to_another(Some(client)))
            {
                delegated.push(file);
            }
        }
        if delegated.is_empty() {
            return Ok(());
        }
        self.discard_changes();
        grace.check_over()?;
        for file in delegated {
            self.state().clear_delegations(Some(client), file, Use::Change).or_else(FsError::unless_wait)?;
        }
        Err(self.commit_then_retry())
    }

    /// Sees to a file that has lost a name. Without another it is deleted, or kept as an orphan while it may be open.
    pub fn dispose(&mut self, file: FileId) -> Result<(), FsError> {
        let inode = self.inode(file)?;
        if inode.links > 0 {
            // One of its other names may decide now.
            self.request_review(file);
            Ok(())
        } else if inode.file().is_ok() && self.state().may_be_open(file)? {
            self.put(&ORPHANS.at(file), &file);
            self.fs.quotas.count_at_quota(self.txn, &inode)
        } else {
            self.destroy(&inode)
        }
    }

    /// Deletes `file` if it is an orphan that nobody has open any more.
    pub fn reap(&mut self, file: FileId) -> Result<(), FsError> {
        let Some(inode) = self.find_inode(file)?.filter(|inode| inode.links == 0) else { return Ok(()) };
        if self.state().may_be_open(file)? {
            return Ok(());
        }
        self.delete(&ORPHANS.at(file));
        self.destroy(&inode)
    }

    fn destroy(&mut self, inode: &Inode) -> Result<(), FsError> {
        if inode.segment_limit() > 0 {
            self.objects().truncate(inode, 0)?;
        }
        namespace::delete(self.txn, inode.id)
    }
}
