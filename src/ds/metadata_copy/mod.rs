//! What a drive keeps for the metadata server: copies of its store, and its latest notice about them.
//!
//! None of this needs the node's lease or its join, since both of those wait for commits, which wait for the copy.

mod file;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use fanfs_control::{
    AppendEntry, AppendReply, COPIES_PER_DRIVE_MAX, CopyNotice, DriveUuid, EntriesReply, HeldMetadata,
    ReadEntries, Serial,
};
use fanfs_layout::Term;
use fanfs_rt::task;
use fanfs_xdr::{Encoder, Xdr};
use futures_util::future::join_all;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tracing::warn;

use self::file::CopyFile;
use super::disk::{Disk, Durability, IfMissing};
use super::journal::{BLOCK_BYTES, Framing, Mark};

const DIRECTORY: &str = "metadata";
/// The file of the notice. It is one frame, whose body fits in a sector, so a power cut leaves the old notice or the
/// new.
const NOTICE: &str = "metadata/notice";
/// How long to wait for a drive to store a notice. A disk that hangs must not hold up the node's join or the server's
/// commits. The other drives are witnesses too.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(1);

fn copy_name(id: Serial) -> String {
    format!("{DIRECTORY}/{}-{}.log", id.term.0, id.count)
}

fn parse_copy_name(name: &str) -> Option<Serial> {
    let (term, count) = name.strip_suffix(".log")?.split_once('-')?;
    Some(Serial { term: Term(term.parse().ok()?), count: count.parse().ok()? })
}

/// Whether a copy's image is incomplete. Nobody can go on with an image whose stream has ended.
fn is_unfinished<D: Disk>(_: Serial, copy: Option<&CopyFile<D>>) -> bool {
    copy.is_some_and(|copy| copy.image().is_none())
}

/// A drive's copies. One that could not be opened is `None`, and stays until a notice makes it needless.
type Copies<D> = BTreeMap<Serial, Option<CopyFile<D>>>;

/// One drive's directory of metadata.
pub struct MetadataDirectory<D: Disk> {
    disk: D,
    drive: DriveUuid,
    path: String,
    copies: Mutex<Copies<D>>,
    posting: Mutex<()>,
    /// What the drive holds, kept here so that it can be read while the disk hangs.
    held: parking_lot::Mutex<HeldMetadata>,
}

impl<D: Disk> MetadataDirectory<D> {
    /// Reads the directory. What cannot be read is logged and not offered, since the drive's objects do not depend on
    /// it.
    pub async fn open(disk: D, drive: DriveUuid, path: &str) -> Arc<Self> {
        let (copies, posting, held) = Default::default();
        let directory = Self { disk, drive, path: path.to_owned(), copies, posting, held };
        if let Err(error) = directory.load().await {
            warn!("drive {path:?}: cannot read its directory `{DIRECTORY}`: {error}");
        }
        Arc::new(directory)
    }

    async fn load(&self) -> io::Result<()> {
        let names = match self.disk.names(DIRECTORY).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            names => names?,
        };
        let mut copies = self.copies.lock().await;
        for id in names.iter().filter_map(|name| parse_copy_name(name)) {
            let copy = CopyFile::open(&self.disk, &copy_name(id), self.drive, id).await;
            let complain =
                |cause: &_| warn!("drive {:?}: cannot use `{}`: {cause:#}", self.path, copy_name(id));
            copies.insert(id, copy.inspect_err(complain).ok());
        }
        self.list(&copies);
        if self.disk.exists(NOTICE).await? {
            let file = self.disk.open(NOTICE, IfMissing::Fail).await?;
            let frame = self.disk.read(&file, 0, BLOCK_BYTES as usize).await?;
            let body = Framing::new(&self.drive.0).body(&frame.into());
            self.held.lock().notice = body.and_then(|body| CopyNotice::from_bytes(body).ok());
        }
        Ok(())
    }

    fn list(&self, copies: &Copies<D>) {
        let whole = copies.values().rev().flatten().filter_map(CopyFile::held);
        self.held.lock().copies = whole.take(COPIES_PER_DRIVE_MAX).collect();
    }

    pub fn held(&self) -> HeldMetadata {
        self.held.lock().clone()
    }

    async fn append(
        &self,
        request: &AppendEntry,
        is_wanted: impl FnOnce() -> bool,
    ) -> anyhow::Result<AppendReply> {
        let mut copies = self.copies.lock().await;
        // An order from a former link could otherwise replace an entry that has been acknowledged since.
        ensure!(is_wanted(), "the link is closed");
        if request.after.is_none() {
            let unfinished = self.take(&mut copies, is_unfinished);
            self.remove(unfinished).await?;
            self.disk.make_directories(vec![DIRECTORY.into()]).await?;
            self.disk.remove(&copy_name(request.copy)).await?;
            let copy = CopyFile::open(&self.disk, &copy_name(request.copy), self.drive, request.copy).await?;
            copies.insert(request.copy, Some(copy));
        }
        let copy = copies.get_mut(&request.copy).and_then(Option::as_mut).context("it has no such copy")?;
        if let Err(error) = copy.append(request.after, &request.entry).await {
            let failed = self.take(&mut copies, |id, copy| id == request.copy && is_unfinished(id, copy));
            drop(copies);
            self.remove(failed).await?;
            return Err(error);
        }
        let reply = AppendReply::Stored { bytes: copy.bytes(), image: copy.image() };
        self.list(&copies);
        Ok(reply)
    }

    /// Closes the copies that are needless, so that freeing their blocks falls to [`Self::remove`].
    fn take(
        &self,
        copies: &mut Copies<D>,
        is_needless: impl Fn(Serial, Option<&CopyFile<D>>) -> bool,
    ) -> Vec<Serial> {
        let needless =
            copies.extract_if(.., |&id, copy| is_needless(id, copy.as_ref())).map(|(id, _)| id).collect();
        self.list(copies);
        needless
    }

    async fn remove(&self, ids: Vec<Serial>) -> io::Result<()> {
        for id in ids {
            self.disk.remove(&copy_name(id)).await?;
        }
        Ok(())
    }

    /// Stores the notice, unless a later one is known. Says whether it did.
    async fn store_notice(&self, notice: Option<&CopyNotice>) -> io::Result<bool> {
        let _posting = self.posting.lock().await;
        match (self.held().notice, notice) {
            (Some(old), Some(new)) if old.lineage == new.lineage && old.issued >= new.issued => {
                return Ok(false);
            }
            (_, Some(new)) => {
                self.disk.make_directories(vec![DIRECTORY.into()]).await?;
                let file = self.disk.open(NOTICE, IfMissing::Create).await?;
                let frame = Framing::new(&self.drive.0).frame(Mark::default(), Encoder::of(new));
                let is_new = self.disk.status(&file)?.length == 0;
                self.disk.write(&file, 0, frame, Durability::Synced).await?;
                if is_new {
                    self.disk.sync(&file).await?;
                }
            }
            (Some(_), None) => self.disk.remove(NOTICE).await?,
            (None, None) => {}
        }
        self.held.lock().notice = notice.cloned();
        Ok(true)
    }

    /// Stores a notice, and returns once it is durable. The copies that it makes needless are removed afterwards.
    async fn post(self: Arc<Self>, notice: Option<CopyNotice>) {
        match self.store_notice(notice.as_ref()).await {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) => return warn!("drive {:?}: cannot write `{NOTICE}`: {error}", self.path),
        }
        let is_needless = move |id, copy: Option<&CopyFile<D>>| match &notice {
            Some(CopyNotice { issued, lineage, current: Some(current) }) => {
                // A restored store can have an earlier term than the one that it replaces.
                let is_foreign =
                    copy.and_then(CopyFile::held).is_some_and(|held| held.end.lineage != *lineage);
                is_foreign || id < *issued && id != current.id
            }
            // An old copy is better than none.
            Some(CopyNotice { current: None, .. }) => false,
            None => true,
        };
        task::spawn(async move {
            // Removing a large file takes long, and the current copy needs the lock for each commit.
            let needless = self.take(&mut *self.copies.lock().await, is_needless);
            if let Err(error) = self.remove(needless).await {
                warn!("drive {:?}: cannot remove an old copy of the metadata: {error}", self.path);
            }
        });
    }
}

/// The directories of a node's drives, as one link sees them.
pub struct MetadataDirectories<D: Disk>(Vec<Arc<MetadataDirectory<D>>>);

impl<D: Disk> FromIterator<Arc<MetadataDirectory<D>>> for MetadataDirectories<D> {
    fn from_iter<I: IntoIterator<Item = Arc<MetadataDirectory<D>>>>(directories: I) -> Self {
        Self(directories.into_iter().collect())
    }
}

impl<D: Disk> MetadataDirectories<D> {
    fn of(&self, drive: DriveUuid) -> anyhow::Result<&MetadataDirectory<D>> {
        Ok(self.0.iter().find(|directory| directory.drive == drive).context("this node has no such drive")?)
    }

    /// Appends an entry to its copy. `is_wanted` is asked once the earlier requests are done.
    pub async fn append(&self, request: AppendEntry, is_wanted: impl FnOnce() -> bool) -> AppendReply {
        let append = async { self.of(request.drive)?.append(&request, is_wanted).await };
        append.await.unwrap_or_else(|cause| AppendReply::Failed { reason: format!("{cause:#}") })
    }

    pub async fn read(&self, ReadEntries { drive, copy, offset }: ReadEntries) -> EntriesReply {
        let read = async {
            let copies = self.of(drive)?.copies.lock().await;
            let copy = copies.get(&copy).and_then(Option::as_ref).context("it has no such copy")?;
            anyhow::Ok(copy.read(offset).await)
        };
        read.await.unwrap_or_else(|cause| EntriesReply::Failed { reason: format!("{cause:#}") })
    }

    pub async fn post(&self, notice: Option<CopyNotice>) {
        let posts = self.0.iter().map(|directory| task::spawn(directory.clone().post(notice.clone())));
        let _ = timeout(NOTICE_TIMEOUT, join_all(posts)).await;
    }
}
