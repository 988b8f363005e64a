//! Which snapshots there are, and where a finished copy may get a name.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::anyhow;
use fanfs_control::snapshot::SnapshotReport;
use fanfs_layout::{FileId, Timestamp};
use fanfs_rt::clock;
use fanfs_xdr::xdr_struct;

use super::trash::trash_key;
use crate::error::{FsError, quoted};
use crate::namespace::{Cookie, Entry, Inode, Name};
use crate::tables::{Key, Table, Tables};

const SNAPSHOTS_PER_FOLDER_MAX: u64 = 10_000;
/// The report on each can cost a look at every unsettled folder.
const SNAPSHOTS_PER_PAGE: usize = 64;

xdr_struct! {
    #[derive(Copy)]
    pub struct Snapshot {
        pub top: FileId,
        pub taken_at: Timestamp,
    }
}

fn snapshot_key(top: FileId) -> Key {
    Table::Snapshot.key().number(top.0)
}

impl Tables {
    pub(super) fn snapshot_entry(
        &mut self,
        folder: FileId,
        name: &Name,
    ) -> Result<Option<(Inode, Entry)>, FsError> {
        let Some(shelf) = self.inode(folder)?.shelf() else { return Ok(None) };
        self.entry(shelf, name.bytes())?.map(|entry| Ok((self.inode(shelf)?, entry))).transpose()
    }

    /// `None` if it has been deleted.
    pub(super) fn snapshot_report(&mut self, top: FileId) -> Result<Option<SnapshotReport>, FsError> {
        let Some(Snapshot { taken_at, .. }) = self.get(&snapshot_key(top))? else { return Ok(None) };
        let home = self.inode(top)?.home.ok_or(FsError::Io)?;
        let folder = self.inode(home.folder)?.folder()?.parent;
        let (path, totals) = (self.shown_path(folder)?, self.totals(top)?);
        let taken_at = UNIX_EPOCH + Duration::from_secs(taken_at.seconds.max(0) as u64);
        Ok(Some(SnapshotReport {
            path,
            name: String::from_utf8_lossy(&home.name).into_owned(),
            taken_at: humantime::format_rfc3339_seconds(taken_at).to_string(),
            bytes: totals.bytes,
            files: totals.files,
            sources: Vec::new(),
        }))
    }

    /// Takes a finished copy out of the trash and gives it a name.
    fn publish(&mut self, folder: &mut Inode, name: &Name, top: FileId) -> Result<(), FsError> {
        let mut top = self.inode(top)?;
        self.delete(&trash_key(top.id));
        top.set_parent(folder.id)?;
        self.attach(folder, name, &mut top, None)?;
        self.put_inode(&top);
        self.put_folder(folder, clock::now());
        Ok(())
    }

    /// The shelf on which a snapshot can go under `name`. The caller stores it.
    pub(super) fn shelf_for(
        &mut self,
        folder: FileId,
        name: &Name,
    ) -> Result<anyhow::Result<Inode>, FsError> {
        let mut folder = self.inode(folder)?;
        let shelf = match folder.shelf() {
            _ if folder.is_frozen => return Ok(Err(anyhow!("it is part of a snapshot"))),
            Some(shelf) => self.inode(shelf)?,
            None => match self.add_shelf(&mut folder, clock::now()) {
                Err(FsError::Exists) => {
                    return Ok(Err(anyhow!("it has an entry named .snapshot; rename that")));
                }
                shelf => shelf?,
            },
        };
        Ok(if self.entry(shelf.id, name.bytes())?.is_some() {
            Err(anyhow!("it has a snapshot named {}", quoted(name.bytes())))
        } else if shelf.folder()?.entries >= SNAPSHOTS_PER_FOLDER_MAX {
            Err(anyhow!("it has {SNAPSHOTS_PER_FOLDER_MAX} snapshots, which is the most"))
        } else {
            Ok(shelf)
        })
    }

    /// The folder in which a clone of `top` can go under `name`.
    pub(super) fn folder_for_clone(
        &mut self,
        folder: FileId,
        name: &Name,
        top: FileId,
    ) -> Result<Inode, FsError> {
        let folder = self.inode(folder)?;
        if folder.is_frozen {
            return Err(FsError::ReadOnly);
        } else if self.entry(folder.id, name.bytes())?.is_some() {
            return Err(FsError::Exists);
        }
        let top = self.inode(top)?;
        self.check_arrival(&top, None, folder.id, None).map(|()| folder)
    }

    pub(super) fn add_snapshot(
        &mut self,
        folder: FileId,
        name: &Name,
        snapshot: Snapshot,
    ) -> Result<anyhow::Result<()>, FsError> {
        let mut shelf = match self.shelf_for(folder, name)? {
            Ok(shelf) => shelf,
            Err(refusal) => return Ok(Err(refusal)),
        };
        self.put(&snapshot_key(snapshot.top), &snapshot);
        self.publish(&mut shelf, name, snapshot.top).map(Ok)
    }

    pub(super) fn add_clone(&mut self, folder: FileId, name: &Name, top: FileId) -> Result<(), FsError> {
        let mut folder = self.folder_for_clone(folder, name, top)?;
        self.publish(&mut folder, name, top)
    }

    /// Puts it in the trash.
    pub(super) fn remove_snapshot(&mut self, folder: FileId, name: &Name) -> Result<(), FsError> {
        let (mut shelf, entry) = self.snapshot_entry(folder, name)?.ok_or(FsError::NotFound)?;
        let (mut top, now) = (self.inode(entry.file)?, clock::now());
        self.detach(&mut shelf, &entry, &mut top)?;
        self.delete(&snapshot_key(top.id));
        self.discard_folder(top)?;
        self.put_folder(&mut shelf, now);
        if shelf.folder()?.entries == 0 { self.remove_shelf(&shelf, now) } else { Ok(()) }
    }

    /// The tops of some snapshots, of one folder or of all, each with its position in that list.
    pub(super) fn snapshots_after(
        &mut self,
        folder: Option<FileId>,
        position: u64,
    ) -> Result<Vec<(u64, FileId)>, FsError> {
        let Some(folder) = folder else {
            let from = snapshot_key(FileId(position + 1));
            let rows: Vec<Snapshot> = self.scan(&Table::Snapshot.key(), &from, SNAPSHOTS_PER_PAGE)?;
            return Ok(rows.iter().map(|row| (row.top.0, row.top)).collect());
        };
        let Some(shelf) = self.inode(folder)?.shelf() else { return Ok(Vec::new()) };
        let entries = self.list(shelf, Cookie(position), SNAPSHOTS_PER_PAGE)?;
        Ok(entries.iter().map(|entry| (entry.cookie.0, entry.file)).collect())
    }
}
