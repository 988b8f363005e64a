//! From the paths that admins give to folders, and from files to the paths that reports show.

use anyhow::Context;
use fanfs_layout::FileId;

use super::MetadataServer;
use super::error::{FsError, quoted};
use super::tables::Tables;

impl Tables {
    /// What has no name is shown as `/`.
    pub(super) fn shown_path(&mut self, file: FileId) -> Result<String, FsError> {
        let path = self.path_of(file)?.filter(|path| !path.is_empty());
        Ok(String::from_utf8_lossy(path.as_deref().unwrap_or(b"/")).into_owned())
    }
}

impl MetadataServer {
    pub(super) async fn folder_at(&self, path: &[u8]) -> anyhow::Result<FileId> {
        let inode = self.named(path).await?;
        inode.folder().map(|_| inode.id).with_context(|| quoted(path))
    }
}
