//! Going through many files for a command, in short transactions.

use anyhow::Context;
use fanfs_layout::{FileId, NamespacePath};

use crate::MetadataServer;
use crate::core::Core;
use crate::error::{FsError, quoted};
use crate::mover::OBJECTS_PER_TURN;
use crate::namespace::{Inode, Walk};

/// It is asked about a file again for as long as it gives `Wait`, and the later files wait their turn.
pub(super) trait Visitor: FnMut(&mut Core, &Inode) -> Result<(), FsError> {}

impl<F: FnMut(&mut Core, &Inode) -> Result<(), FsError>> Visitor for F {}

impl MetadataServer {
    /// What an admin's path names.
    pub async fn named(&self, path: &[u8]) -> anyhow::Result<Inode> {
        let find = |core: &mut Core| {
            let path = NamespacePath::parse(path).ok_or(FsError::BadName)?;
            let file = core.tables.resolve(path.names())?.ok_or(FsError::NotFound)?;
            core.tables.inode(file)
        };
        self.durably(find).await.with_context(|| quoted(path))
    }

    /// A regular file or a folder. A symbolic link must not pass for an empty tree.
    pub(super) async fn tree_named(&self, path: &[u8]) -> anyhow::Result<Inode> {
        let top = self.named(path).await?;
        if !top.is_directory() {
            top.file().with_context(|| quoted(path))?;
        }
        Ok(top)
    }

    pub async fn unsealed_files(&self) -> Result<Vec<FileId>, FsError> {
        let (mut files, mut after) = (Vec::new(), Some(FileId(0)));
        while let Some(last) = after {
            let page;
            (page, after) = self.in_turn(|core| core.tables.unsealed_after(last)).await?;
            files.extend(page);
        }
        Ok(files)
    }

    /// Leaves out those that have been deleted.
    pub(super) async fn visit_files(
        &self,
        mut files: &[FileId],
        visit: &mut impl Visitor,
    ) -> Result<(), FsError> {
        while !files.is_empty() {
            let turn = |core: &mut Core| {
                let mut work = 0;
                while let [file, rest @ ..] = files
                    && work < OBJECTS_PER_TURN
                {
                    if let Some(inode) = core.surviving(*file)? {
                        visit(core, &inode)?;
                        core.tables.keep();
                        work += inode.file()?.segment_limit as usize;
                    }
                    (files, work) = (rest, work + 1);
                }
                Ok(())
            };
            self.in_turn(turn).await.or_else(FsError::unless_wait)?;
        }
        Ok(())
    }

    /// The regular files at or below `top`.
    pub(super) async fn visit_tree(&self, top: &Inode, visit: impl Visitor) -> Result<(), FsError> {
        self.visit_walk(top, Walk::below(top.id), visit).await
    }

    /// `top` if it is a regular file, or else those that `walk` finds.
    pub(super) async fn visit_walk(
        &self,
        top: &Inode,
        mut walk: Walk,
        mut visit: impl Visitor,
    ) -> Result<(), FsError> {
        if top.file().is_ok() {
            return self.visit_files(&[top.id], &mut visit).await;
        }
        while let Some(page) = self.in_turn(|core| walk.next_page(&mut core.tables)).await? {
            self.visit_files(&Vec::from_iter(page.iter().map(|(_, inode)| inode.id)), &mut visit).await?;
        }
        Ok(())
    }
}
