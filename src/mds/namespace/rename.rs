//! Moving a name, perhaps over another, in one step.

use fanfs_layout::Timestamp;

use super::remove::unlink;
use super::{Body, Caller, FolderBody, FolderChange, Inode, Name, Permission, Unlinked};
use crate::error::FsError;
use crate::tables::Tables;

pub struct Renamed {
    pub source: FolderChange,
    pub target: FolderChange,
    pub moved: Option<Inode>,
    pub replaced: Option<Unlinked>,
}

pub fn rename(
    tables: &mut Tables,
    caller: &Caller,
    (mut source, old_name): (Inode, &Name),
    (mut target, new_name): (Inode, &Name),
    now: Timestamp,
) -> Result<Renamed, FsError> {
    target.folder()?;
    let entry = tables.look_up(caller, &source, old_name)?.ok_or(FsError::NotFound)?;
    let existing = tables.look_up(caller, &target, new_name)?;
    if existing.as_ref().is_some_and(|existing| existing.file == entry.file) {
        return Ok(Renamed {
            source: FolderChange::none(&source),
            target: FolderChange::none(&target),
            moved: None,
            replaced: None,
        });
    }
    let mut moved = tables.inode(entry.file)?;
    let same_folder = source.id == target.id;
    caller.check_remove_from(&source, &moved)?;
    caller.check_add_to(&target, moved.is_directory())?;
    if let Body::Folder(body) = moved.body
        && !same_folder
    {
        if tables.descends_from(target.id, moved.id)? {
            return Err(FsError::Invalid);
        }
        // Its `..` changes.
        caller.check(&moved, Permission::WRITE)?;
        moved.body = Body::Folder(FolderBody { parent: target.id, ..body });
    }

    if !same_folder {
        tables.check_not_paused(&target)?;
    }
    let victim = existing.as_ref().map(|existing| tables.inode(existing.file)).transpose()?;
    victim.iter().try_for_each(|victim| caller.check_remove_from(&target, victim))?;
    tables.check_arrival(&moved, Some(source.id), target.id, victim.as_ref())?;

    let mut replaced = None;
    if let Some((existing, victim)) = existing.as_ref().zip(victim) {
        match (moved.is_directory(), victim.is_directory()) {
            (true, false) => return Err(FsError::NotFolder),
            (false, true) => return Err(FsError::IsFolder),
            _ => replaced = Some(unlink(tables, &mut target, existing, victim, now)?),
        }
    }
    tables.detach(if same_folder { &mut target } else { &mut source }, &entry, &mut moved)?;
    // With a fresh cookie, a program that renames each entry as it lists them would never finish.
    let cookie = existing.map(|existing| existing.cookie).or(same_folder.then_some(entry.cookie));
    tables.attach(&mut target, new_name, &mut moved, cookie)?;
    moved.note_change(now);
    tables.put_inode(&moved);

    let target = tables.put_folder(&mut target, now);
    let source = if same_folder { target } else { tables.put_folder(&mut source, now) };
    Ok(Renamed { source, target, moved: Some(moved), replaced })
}
