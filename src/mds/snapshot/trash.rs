//! Deleting, in the background, the trees that hang nowhere: deleted snapshots, and copies that were never finished.

use std::time::Duration;

use bytes::Buf;
use fanfs_layout::{FileId, ObjectId};
use fanfs_xdr::xdr_struct;
use tracing::error;

use super::job::Workshop;
use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;
use crate::mover::OBJECTS_PER_TURN;
use crate::namespace::{Cookie, Entry, Inode, NOWHERE, Unlinked};
use crate::state::Use;
use crate::tables::{Key, Table, Tables};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// What was passed over is tried again this often, since a store's error may pass.
const DAMAGE_RETRY_INTERVAL: Duration = Duration::from_secs(60);

xdr_struct! {
    #[derive(Copy)]
    struct Trash {
        folder: FileId,
        /// Spares each page a search through the deleted rows before it.
        after: Cookie,
    }
}

impl Trash {
    fn whole(folder: FileId) -> Self {
        Self { folder, after: Cookie::default() }
    }
}

pub fn trash_key(folder: FileId) -> Key {
    Table::Trash.key().number(folder.0)
}

impl Tables {
    pub(super) fn put_in_trash(&mut self, folder: FileId) {
        self.put(&trash_key(folder), &Trash::whole(folder));
    }

    /// One that has just lost its name, with all below it.
    pub(super) fn discard_folder(&mut self, mut folder: Inode) -> Result<(), FsError> {
        folder.set_parent(NOWHERE)?;
        self.put_inode(&folder);
        self.put_in_trash(folder.id);
        Ok(())
    }

    pub fn is_in_trash(&mut self, folder: FileId) -> Result<bool, FsError> {
        Ok(self.get::<Trash>(&trash_key(folder))?.is_some())
    }
}

impl Core {
    /// Each of these takes a page at or after the key `from`, and gives the key at which to go on.
    fn drop_pins(&mut self, from: &Key) -> Result<Option<Key>, FsError> {
        let pins = self.tables.scan_each::<ObjectId>(&Table::Pin.key(), from, OBJECTS_PER_TURN)?;
        for &(_, pin) in &pins {
            self.despite_damage(|core| core.unpin(pin?))?;
        }
        Ok(pins.last().map(|(last, _)| last.clone().bytes(&[0])))
    }

    /// A copy's folders have higher ids than their parents, so one pass over the table finds them all.
    fn drop_trash(&mut self, from: &Key) -> Result<Option<Key>, FsError> {
        let (mut from, mut rows) = (from.clone(), 0);
        while rows < OBJECTS_PER_TURN {
            let Some((key, trash)) = self.tables.scan_each(&Table::Trash.key(), &from, 1)?.pop() else {
                return Ok(None);
            };
            let folder = FileId((&key[1..]).get_u64());
            rows += 1;
            let has_more = match self.drop_entries(trash.unwrap_or(Trash::whole(folder)), &mut rows) {
                Err(FsError::Io | FsError::Stale) => {
                    self.tables.undo();
                    false
                }
                outcome => outcome?,
            };
            self.tables.keep();
            from = if has_more { key } else { key.bytes(&[0]) };
        }
        Ok(Some(from))
    }

    /// Adds the files and segments that it dealt with to `rows`, and says whether the folder has more. A folder with a
    /// damaged entry stays in the trash with only that.
    fn drop_entries(
        &mut self,
        Trash { folder: id, after }: Trash,
        rows: &mut usize,
    ) -> Result<bool, FsError> {
        let entries = self.tables.list_each(id, after, OBJECTS_PER_TURN)?;
        for (cookie, entry) in &entries {
            *rows += 1;
            self.tables.put(&trash_key(id), &Trash { folder: id, after: *cookie });
            match entry.as_ref().ok_or(FsError::Io).and_then(|entry| self.drop_entry(id, entry)) {
                Err(error @ (FsError::Io | FsError::Stale)) => {
                    // A record that is there but damaged has been logged.
                    if error == FsError::Stale {
                        error!("folder {} in the trash refers to a missing record; run `fanfs fsck`", id.0);
                    }
                    self.tables.undo();
                    self.tables.put(&trash_key(id), &Trash { folder: id, after: *cookie });
                    self.tables.keep();
                }
                segments => *rows += segments?,
            }
            if *rows >= OBJECTS_PER_TURN {
                return Ok(true);
            }
        }
        if entries.len() == OBJECTS_PER_TURN {
            return Ok(true);
        }
        match self.tables.inode(id) {
            Ok(folder) if folder.folder()?.entries == 0 => {
                self.tables.delete(&trash_key(id));
                self.tables.delete_inode(&folder)?;
            }
            _ => self.tables.put_in_trash(id),
        }
        Ok(false)
    }

    /// Says how many segments it had.
    fn drop_entry(&mut self, folder: FileId, entry: &Entry) -> Result<usize, FsError> {
        let (mut folder, mut inode) = (self.tables.inode(folder)?, self.tables.inode(entry.file)?);
        let segments = inode.file().map_or(0, |body| body.segment_limit as usize);
        self.tables.detach(&mut folder, entry, &mut inode)?;
        self.tables.put_inode(&folder);
        if inode.is_directory() {
            self.tables.discard_folder(inode)?;
        } else {
            inode.links -= 1;
            self.tables.put_inode(&inode);
            self.dispose(Unlinked(inode))?;
        }
        self.tables.keep();
        // A delegation would keep the file for as long as its client likes.
        self.clear_delegations(None, entry.file, Use::Change).or_else(FsError::unless_wait)?;
        Ok(segments)
    }
}

impl MetadataServer {
    async fn drop_all(&self, workshop: &Workshop) -> Result<(), FsError> {
        type Step = fn(&mut Core, &Key) -> Result<Option<Key>, FsError>;
        for (table, step) in [(Table::Pin, Core::drop_pins as Step), (Table::Trash, Core::drop_trash)] {
            let mut from = Some(table.key());
            while let Some(first) = from {
                let _turn = workshop.bench.lock().await;
                // In grace every file may be open, and would be kept as an orphan.
                let step = |core: &mut Core| {
                    if core.state.in_grace() { Err(FsError::Wait) } else { step(core, &first) }
                };
                let (next, sequence) = self.transact(step);
                self.commits.durable(sequence).await;
                tokio::task::yield_now().await;
                from = next?;
            }
        }
        Ok(())
    }

    /// Runs for as long as the server does.
    pub(crate) async fn empty_trash(&self) {
        let workshop = self.lock().snapshot.workshop.clone();
        loop {
            let outcome = self.drop_all(&workshop).await;
            let is_sound = self.lock().tables.damage.keys().next().is_none();
            match outcome {
                Ok(()) if is_sound => workshop.has_trash.notified().await,
                Ok(()) => {
                    _ = tokio::time::timeout(DAMAGE_RETRY_INTERVAL, workshop.has_trash.notified()).await
                }
                // It has logged why.
                Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
    }
}
