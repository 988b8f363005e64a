//! From the paths that admins give to files, and walks over what lies below or over a table.

use std::sync::Arc;

use anyhow::Context;
use fanfs_layout::{FileId, NamespacePath};
use fanfs_xdr::Xdr;

use super::FileSystem;
use crate::error::{FsError, quoted};
use crate::namespace::{DirectoryPage, Walk, resolve};
use crate::schema::Inode;
use crate::txn::{Pager, Scanned};

impl FileSystem {
    pub async fn named(&self, path: &[u8]) -> anyhow::Result<Arc<Inode>> {
        let find = self.commit(|tx| {
            let path = NamespacePath::parse(path).ok_or(FsError::BadName)?;
            let file = resolve(tx, path.names())?.ok_or(FsError::NotFound)?;
            tx.inode(file)
        });
        find.await.with_context(|| quoted(path))
    }

    pub async fn directory_at(&self, path: &[u8]) -> anyhow::Result<FileId> {
        let inode = self.named(path).await?;
        inode.directory().map(|_| inode.id).with_context(|| quoted(path))
    }

    /// Reads the walk's next page, or gives `None` at its end.
    pub async fn next_page(&self, walk: &mut Walk) -> Result<Option<DirectoryPage>, FsError> {
        let Some(bookmark) = walk.take_next() else { return Ok(None) };
        let page = self.commit(|tx| DirectoryPage::read(tx, bookmark)).await?;
        walk.descend(&page);
        Ok(Some(page))
    }

    /// Reads the pager's next page, whose records may be damaged, or gives `None` at its end.
    pub async fn next_rows<V: Xdr>(&self, pager: &mut Pager<V>) -> Result<Option<Vec<Scanned<V>>>, FsError> {
        if pager.has_ended() {
            return Ok(None);
        }
        let (page, rest) = self.commit(|tx| pager.scan_each(tx)).await?;
        *pager = rest;
        Ok(Some(page))
    }

    /// As [`Self::next_rows`], with only the records.
    pub async fn next_records<V: Xdr>(&self, pager: &mut Pager<V>) -> Result<Option<Vec<V>>, FsError> {
        let page = self.next_rows(pager).await?;
        page.map(|page| page.into_iter().map(|(_, record)| record).collect()).transpose()
    }
}
