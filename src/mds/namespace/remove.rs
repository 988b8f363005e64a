//! Taking a name away.

use fanfs_layout::Timestamp;

use super::{Caller, Entry, FolderChange, Inode, Name};
use crate::error::FsError;
use crate::tables::Tables;

/// An inode that has lost a name. If that was its last, it is still stored: someone may have it open.
#[must_use]
pub struct Unlinked(pub Inode);

pub(super) fn unlink(
    tables: &mut Tables,
    folder: &mut Inode,
    entry: &Entry,
    mut victim: Inode,
    now: Timestamp,
) -> Result<Unlinked, FsError> {
    if victim.folder().is_ok_and(|body| body.entries > 0 || body.shelf.is_some()) {
        return Err(FsError::NotEmpty);
    }
    tables.detach(folder, entry, &mut victim)?;
    victim.links = if victim.is_directory() { 0 } else { victim.links - 1 };
    victim.note_change(now);
    tables.put_inode(&victim);
    Ok(Unlinked(victim))
}

pub fn remove(
    tables: &mut Tables,
    caller: &Caller,
    mut folder: Inode,
    name: &Name,
    now: Timestamp,
) -> Result<(Unlinked, FolderChange), FsError> {
    let entry = tables.look_up(caller, &folder, name)?.ok_or(FsError::NotFound)?;
    let victim = tables.view_inode(entry.file)?;
    caller.check_remove_from(&folder, &victim)?;
    let unlinked = unlink(tables, &mut folder, &entry, Inode::clone(&victim), now)?;
    Ok((unlinked, tables.put_folder(&mut folder, now)))
}
