//! Copying the metadata of a tree, as [`past`](super::past) shows it, a few files to a transaction.
//!
//! The copy hangs nowhere and is listed as trash until it is complete. After every transaction it is a sound tree.

use std::collections::BTreeSet;

use bytes::Buf;
use fanfs_layout::{FileId, ObjectId, SegmentIndex};
use fanfs_rt::rng::HashMap;
use fanfs_xdr::Xdr;

use crate::core::Core;
use crate::data::{SegmentRow, Standing, segment_key};
use crate::error::FsError;
use crate::namespace::{Body, Cookie, Entry, FileBody, Inode, NOWHERE, Name, inode_key, listing_key};
use crate::tables::{Table, decode};

/// A file, a segment and this many bytes of attributes each count as one row.
const BYTES_PER_ROW: usize = 1024;
/// Holds the lock for a few milliseconds. Tests get many turns out of small trees.
const ROWS_PER_TURN: usize = if cfg!(test) { 4 } else { 512 };
/// With imported objects' long records, these and the largest file still fit one unit of the store.
const ROWS_PER_UNIT: usize = 64;
const ENTRIES_PER_PAGE: usize = ROWS_PER_TURN / 2;

/// A folder whose entries have yet to be copied.
#[derive(Clone, Copy)]
struct Unfinished {
    original: FileId,
    copy: FileId,
    after: Cookie,
    last: Cookie,
}

pub struct Copier {
    is_frozen: bool,
    ahead: Vec<Unfinished>,
    /// The copies of files with several names.
    linked: HashMap<FileId, FileId>,
    rows_in_turn: usize,
    pub entries_done: u64,
    /// The objects whose copies differ, because a write was under way when they were sealed.
    pub with_spares: Vec<ObjectId>,
    /// The imported sources that hold some of the data.
    pub sources: BTreeSet<String>,
}

impl Copier {
    /// Also gives the top of the copy.
    pub fn begin(core: &mut Core, top: FileId, is_frozen: bool) -> Result<(Self, FileId), FsError> {
        let (ahead, linked, with_spares, sources) = Default::default();
        let mut copier =
            Self { is_frozen, ahead, linked, rows_in_turn: 0, entries_done: 0, with_spares, sources };
        // It may have been removed, or put in the trash, since it was looked up.
        if core.tables.inode(top)?.folder()?.parent == NOWHERE {
            return Err(FsError::Stale);
        }
        core.tables.begin_past(top)?;
        let copy = copier.copy_inode(core, top, NOWHERE)?;
        core.tables.put_new_inode(&copy);
        core.tables.put_in_trash(copy.id);
        Ok((copier, copy.id))
    }

    /// Says whether there is more. After an error the copier is of no use.
    pub fn turn(&mut self, core: &mut Core) -> Result<bool, FsError> {
        core.tables.check_room()?;
        self.rows_in_turn = 0;
        while self.rows_in_turn < ROWS_PER_TURN
            && let Some(folder) = self.ahead.pop()
        {
            self.copy_page(core, folder)?;
        }
        Ok(!self.ahead.is_empty())
    }

    fn copy_page(&mut self, core: &mut Core, folder: Unfinished) -> Result<(), FsError> {
        let prefix = Table::Listing.key().number(folder.original.0);
        let from = listing_key(folder.original, Cookie(folder.after.0 + 1));
        let page = core.tables.scan_then(&prefix, &from, ENTRIES_PER_PAGE)?;
        let (mut copy, position) = (core.tables.inode(folder.copy)?, self.ahead.len());
        let mut reached = page.next.map_or(folder.last, |next| Cookie((&next[prefix.len()..]).get_u64()));
        self.rows_in_turn += 1;
        for (key, value) in page.rows {
            let entry: Entry = decode(&key, value)?;
            if entry.cookie.0 > folder.last.0 {
                break;
            }
            let unit = self.rows_in_turn / ROWS_PER_UNIT;
            self.copy_entry(core, &mut copy, &entry)?;
            if self.rows_in_turn / ROWS_PER_UNIT > unit {
                core.tables.put_inode(&copy);
                core.tables.keep();
            }
            if self.rows_in_turn >= ROWS_PER_TURN {
                reached = entry.cookie;
                break;
            }
        }
        // Below its subfolders, so that the stack holds at most a page for each level.
        if reached.0 < folder.last.0 {
            self.ahead.insert(position, Unfinished { after: reached, ..folder });
        }
        core.tables.put_inode(&copy);
        core.tables.keep();
        Ok(())
    }

    fn copy_entry(&mut self, core: &mut Core, folder: &mut Inode, entry: &Entry) -> Result<(), FsError> {
        let name = Name::new(entry.name.clone())?;
        self.entries_done += 1;
        if let Some(&known) = self.linked.get(&entry.file) {
            let mut copy = core.tables.inode(known)?;
            copy.links += 1;
            core.tables.attach(folder, &name, &mut copy, None)?;
            core.tables.put_inode(&copy);
            self.count_rows(&copy);
        } else {
            let mut copy = self.copy_inode(core, entry.file, folder.id)?;
            core.tables.attach(folder, &name, &mut copy, None)?;
            core.tables.put_new_inode(&copy);
        }
        Ok(())
    }

    fn count_rows(&mut self, inode: &Inode) {
        self.rows_in_turn += 1 + inode.acl.as_ref().map_or(0, |acl| acl.to_bytes().len() / BYTES_PER_ROW);
    }

    /// With its segments and extended attributes. The caller names and stores it.
    fn copy_inode(&mut self, core: &mut Core, file: FileId, parent: FileId) -> Result<Inode, FsError> {
        let original: Inode = core.tables.get_then(&inode_key(file))?.ok_or(FsError::Stale)?;
        let (id, has_other_names) = (core.tables.new_file_id()?, original.links > 1);
        let mut copy = Inode { id, links: 1, home: None, is_frozen: self.is_frozen, ..original };
        self.count_rows(&copy);
        match &mut copy.body {
            Body::Folder(body) => {
                if body.entries > 0 {
                    let (after, last) = (Cookie::default(), Cookie(body.last_cookie));
                    self.ahead.push(Unfinished { original: file, copy: id, after, last });
                }
                (copy.body, copy.links) = (Body::empty_folder(parent), 2);
            }
            Body::File(body) => {
                let rows = segments_then(core, file, body)?;
                (body.allocated_bytes, body.due, body.create_verifier) = (0, None, None);
                // Its objects take this on, so the old one would undo a review that has come since.
                if core.tables.may_have_changed(&inode_key(file))
                    && let Some(now) = core.surviving(file)?
                {
                    body.placement = now.file()?.placement.clone();
                }
                self.rows_in_turn += rows.len();
                for row in &rows {
                    let object = core.duplicate_segment(&mut copy, row)?;
                    if !object.drives(Standing::Spare).is_empty() {
                        self.with_spares.push(object.id);
                    }
                    if let Some(original) = object.original() {
                        self.sources.insert(String::from_utf8_lossy(original.source.address()).into_owned());
                    }
                }
            }
            _ => {}
        }
        if has_other_names && !copy.is_directory() {
            self.linked.insert(file, id);
        }
        if copy.has_xattrs {
            let prefix = Table::Xattr.key().number(file.0);
            for (key, value) in core.tables.all_then(&prefix)? {
                self.rows_in_turn += 1 + value.len() / BYTES_PER_ROW;
                core.tables.store().put(&Table::Xattr.key().number(id.0).bytes(&key[prefix.len()..]), value);
            }
        }
        Ok(copy)
    }
}

fn segments_then(core: &mut Core, file: FileId, body: &FileBody) -> Result<Vec<SegmentRow>, FsError> {
    match body.segment_limit {
        0 => Ok(Vec::new()),
        1 => Ok(Vec::from_iter(core.tables.get_then(&segment_key(file, SegmentIndex::FIRST))?)),
        _ => {
            let rows = core.tables.all_then(&Table::Segment.key().number(file.0))?;
            rows.into_iter().map(|(key, value)| decode(&key, value)).collect()
        }
    }
}
