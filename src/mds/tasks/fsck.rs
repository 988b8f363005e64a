//! `fsck`: the namespace, the counts of references, the folders' totals and the drives, checked while
//! clients work.
//!
//! What one transaction can see is checked there. Counts are added up over many, so they are compared only
//! for the inodes, objects and folders that have not changed since the start.

use anyhow::ensure;
use bytes::Buf;
use fanfs_control::reports::TaskReport;
use fanfs_layout::{FileId, ObjectId};
use fanfs_rt::rng::{HashMap, HashSet};
use fanfs_xdr::Xdr;

use super::Meter;
use crate::MetadataServer;
use crate::core::Core;
use crate::damage::describe;
use crate::data::{Object, SegmentRow, object_key};
use crate::error::{FsError, quoted};
use crate::mover::OBJECTS_PER_TURN;
use crate::namespace::{Cookie, Inode, inode_key};
use crate::quota::{Account, Totals, account_key};
use crate::tables::{Key, Table};
use crate::volume::ROOT;

const FAULTS_SHOWN_MAX: usize = 100;

#[derive(Default)]
struct Audit {
    /// The entries that name each inode.
    names: HashMap<FileId, u32>,
    references: HashMap<ObjectId, u64>,
    /// What each folder's own files and subfolders add up to.
    gathered: HashMap<FileId, Totals>,
    /// The rows that are damaged, or need one that is.
    unchecked: HashSet<Key>,
    inodes: u64,
    faults: Vec<String>,
    fault_count: usize,
    repair_count: usize,
    recount_count: usize,
}

/// Stops the recording of changes, also if the command goes away.
struct Recording<'a>(&'a MetadataServer);

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        self.0.lock().tables.changed = None;
    }
}

impl Audit {
    fn fault(&mut self, fault: String) {
        self.fault_count += 1;
        self.faults.extend((self.faults.len() < FAULTS_SHOWN_MAX).then_some(fault));
    }

    /// `why` completes a sentence about the record.
    fn pass_over(&mut self, key: &Key, why: &str) {
        if self.unchecked.insert(key.clone()) {
            self.fault(format!("The record of {} {why}.", describe(key)));
        }
    }
}

impl Core {
    fn has_changed(&self, key: &Key) -> bool {
        self.tables.changed.as_ref().is_some_and(|changed| changed.contains(key))
    }

    /// In the trash, or below other damage, a folder has no path and is shown by its number.
    fn path_for_fault(&mut self, folder: FileId, name: &[u8]) -> String {
        let above = self.tables.path_of(folder).ok().flatten();
        let above = above.unwrap_or_else(|| format!("(inode {})", folder.0).into_bytes());
        quoted(&[&above[..], name].join(&b'/'))
    }

    /// Gives the count of entries and of folders among them, and the last cookie.
    fn audit_entries(
        &mut self,
        audit: &mut Audit,
        folder: FileId,
        after: Cookie,
    ) -> Result<(u64, u32, Option<Cookie>), FsError> {
        let (entries, mut folders) = (self.tables.list_each(folder, after, OBJECTS_PER_TURN)?, 0);
        for (_, entry) in &entries {
            let Some(entry) = entry else {
                let path = self.path_for_fault(folder, b"");
                audit.fault(format!("Folder {path} has an entry whose record is damaged."));
                continue;
            };
            let place = || format!("Entry \"{}\" of folder {}", entry.name.escape_ascii(), folder.0);
            *audit.names.entry(entry.file).or_default() += 1;
            if self.tables.entry(folder, &entry.name) != Ok(Some(entry.clone())) {
                audit.fault(format!("{} is listed but cannot be looked up.", place()));
            }
            let Ok(inode) = self.surviving(entry.file) else {
                let path = self.path_for_fault(folder, &entry.name);
                audit.fault(format!("Entry {path} names inode {}, whose record is damaged.", entry.file.0));
                continue;
            };
            match inode.map(|inode| inode.folder()) {
                None => audit.fault(format!("{} names the missing inode {}.", place(), entry.file.0)),
                Some(Ok(child)) if child.parent != folder => {
                    audit.fault(format!("{} has another parent.", place()))
                }
                Some(Ok(_)) => folders += 1,
                Some(Err(_)) => {}
            }
        }
        Ok((entries.len() as u64, folders, entries.last().map(|&(cookie, _)| cookie)))
    }

    fn audit_file(&mut self, audit: &mut Audit, inode: &Inode) -> Result<(), FsError> {
        let (file, Ok(body)) = (inode.id, inode.file()) else { return Ok(()) };
        // A missing or damaged object is reported with its segment.
        let Ok(segments) = self.tables.segments(inode) else { return Ok(()) };
        let unsealed = segments.iter().filter(|segment| !segment.object.is_sealed()).count();
        let is_marked = self.tables.get::<FileId>(&Table::Unsealed.key().number(file.0))?.is_some();
        if unsealed != body.unsealed_segments as usize || is_marked != (unsealed > 0) {
            audit.fault(format!("Inode {} miscounts its open segments.", file.0));
        }
        if segments.iter().map(|segment| segment.object.allocated_bytes).sum::<u64>() != body.allocated_bytes
            && !self.tables.is_recounting_files()?
        {
            audit.fault(format!("Inode {} lacks a segment, or miscounts its space.", file.0));
        }
        Ok(())
    }

    fn audit_share(&mut self, audit: &mut Audit, inode: &Inode) -> Result<(), FsError> {
        let share = match inode.charge() {
            Some((folder, bytes)) => Some((folder, Totals::of_bytes(bytes))),
            // A missing parent is reported with its entries.
            None if inode.is_directory() => self
                .tables
                .counting_parent(inode)
                .unwrap_or(None)
                .zip(Some(self.tables.account(inode.id)?.passed)),
            None => None,
        };
        if let Some((folder, share)) = share {
            let sum = audit.gathered.entry(folder).or_default();
            *sum = sum.plus(share);
        }
        Ok(())
    }

    /// A correction reaches the folders above as any other change does.
    fn audit_account(&mut self, audit: &mut Audit, folder: &Inode) -> Result<(), FsError> {
        let account = self.tables.account(folder.id)?;
        let gathered = match self.has_changed(&account_key(folder.id)) {
            true => account.gathered,
            false => audit.gathered.get(&folder.id).copied().unwrap_or_default(),
        };
        let is_passed_on = account.totals(folder) == account.passed || self.tables.is_unsettled(folder.id);
        if gathered != account.gathered || !is_passed_on {
            audit.recount_count += 1;
            self.tables.correct_account(folder.id, gathered)?;
        }
        Ok(())
    }

    fn audit_links(&mut self, audit: &mut Audit, inode: &Inode) -> Result<(), FsError> {
        let (file, names) = (inode.id, audit.names.get(&inode.id).copied().unwrap_or(0));
        let is_top = file == ROOT || inode.is_directory() && names == 0 && self.tables.is_in_trash(file)?;
        let expected = if inode.is_directory() { u32::from(!is_top) } else { inode.links };
        let is_kept =
            names > 0 || is_top || self.tables.get::<FileId>(&Table::Orphan.key().number(file.0))?.is_some();
        if (names != expected || !is_kept) && !self.has_changed(&inode_key(file)) {
            audit.fault(format!("Inode {} has {names} names, and a link count of {}.", file.0, inode.links));
        }
        if inode.is_directory() { self.audit_account(audit, inode) } else { Ok(()) }
    }

    fn audit_segment(&mut self, audit: &mut Audit, row: &SegmentRow) -> Result<(), FsError> {
        *audit.references.entry(row.object).or_default() += 1;
        let limit = self.surviving(row.file)?.and_then(|inode| Some(inode.file().ok()?.segment_limit));
        if limit.is_none_or(|limit| row.index.0 >= limit) || self.tables.object(row.object)?.is_none() {
            audit.fault(format!(
                "Segment {} of inode {} lacks its file or its object.",
                row.index.0, row.file.0
            ));
        }
        Ok(())
    }

    fn audit_object(&mut self, audit: &mut Audit, mut object: Object) -> Result<(), FsError> {
        let references = audit.references.get(&object.id).copied().unwrap_or(0);
        for replica in object.replicas.iter() {
            if !self.tables.lists_holding(replica.drive, object.id)? {
                audit.fault(format!(
                    "Object {} is missing from the index of drive {}.",
                    object.id, replica.drive.0
                ));
            }
        }
        // In a store that is at fault, a segment's row may be what is missing. Its object must outlive that.
        let is_safe =
            references > object.references || references < object.references && audit.fault_count == 0;
        if is_safe && !self.has_changed(&object_key(object.id)) {
            audit.repair_count += 1;
            (object.references, object.was_shared) = (references, object.was_shared || references > 1);
        }
        self.put_object(&mut object).map(drop)
    }
}

impl MetadataServer {
    /// Runs `check` on each row of a table, a page to a transaction. It goes on past damaged records.
    async fn for_each_row<T: Xdr>(
        &self,
        table: Table,
        audit: &mut Audit,
        mut check: impl FnMut(&mut Core, &mut Audit, T) -> Result<(), FsError>,
    ) -> Result<(), FsError> {
        let mut from = Some(table.key());
        while let Some(first) = from {
            let page = |core: &mut Core| {
                let rows = core.tables.scan_each(&table.key(), &first, OBJECTS_PER_TURN)?;
                let next = rows.last().map(|(last, _)| last.clone().bytes(&[0]));
                for (key, row) in rows {
                    match row.map(|row| check(core, audit, row)) {
                        Err(_) => audit.pass_over(&key, "is damaged"),
                        Ok(Err(FsError::Io)) => {
                            core.tables.undo();
                            audit.pass_over(&key, "needs one that is damaged");
                        }
                        Ok(outcome) => outcome.map(|()| core.tables.keep())?,
                    }
                }
                Ok(next)
            };
            from = self.in_turn(page).await?;
        }
        Ok(())
    }

    /// Totals follow from other rows, so damaged ones can be counted again.
    async fn reset_damaged_accounts(&self) -> Result<(), FsError> {
        let mut from = Some(Table::Account.key());
        while let Some(first) = from {
            let page = |core: &mut Core| {
                let rows =
                    core.tables.scan_each::<Account>(&Table::Account.key(), &first, OBJECTS_PER_TURN)?;
                for (key, _) in rows.iter().filter(|(_, account)| account.is_err()) {
                    core.tables.reset_account(FileId((&key[1..]).get_u64()));
                }
                Ok(rows.last().map(|(last, _)| last.clone().bytes(&[0])))
            };
            from = self.in_turn(page).await?;
        }
        Ok(())
    }

    async fn audit_folder(&self, audit: &mut Audit, folder: &Inode) -> Result<(), FsError> {
        let (mut entries, mut folders, mut after) = (0, 0, Some(Cookie::default()));
        while let Some(last) = after {
            let page = self.in_turn(|core| core.audit_entries(audit, folder.id, last)).await?;
            (entries, folders, after) = (entries + page.0, folders + page.1, page.2);
        }
        let is_right = (folder.folder()?.entries, folder.links) == (entries, folders + 2);
        if !is_right && !self.lock().has_changed(&inode_key(folder.id)) {
            audit.fault(format!("Folder {} miscounts its entries.", folder.id.0));
        }
        Ok(())
    }

    async fn audit_store(&self, meter: &Meter) -> Result<Audit, FsError> {
        let (mut audit, mut folders) = (Audit::default(), Vec::new());
        let total = self.transact(|core| core.tables.counters()).0?.files;
        let first_look = |core: &mut Core, audit: &mut Audit, inode: Inode| {
            audit.inodes += 1;
            meter.set("checking inodes", audit.inodes.min(total), total);
            core.audit_share(audit, &inode)?;
            if let Some(shelf) = inode.shelf() {
                *audit.names.entry(shelf).or_default() += 1;
                if core.surviving(shelf)?.is_none() {
                    audit.fault(format!("Folder {} lacks its snapshots.", inode.id.0));
                }
            }
            if inode.is_directory() {
                folders.push(inode)
            } else {
                core.audit_file(audit, &inode)?
            }
            Ok(())
        };
        self.for_each_row(Table::Inode, &mut audit, first_look).await?;
        for (folder, done) in folders.iter().zip(0..) {
            meter.set("checking folders", done, folders.len() as u64);
            self.audit_folder(&mut audit, folder).await?;
        }
        meter.set("checking links and references", 0, 0);
        self.for_each_row(Table::Inode, &mut audit, |core, audit, inode| core.audit_links(audit, &inode))
            .await?;
        self.for_each_row(Table::Segment, &mut audit, |core, audit, row| core.audit_segment(audit, &row))
            .await?;
        let count_pin = |_: &mut Core, audit: &mut Audit, object: ObjectId| {
            *audit.references.entry(object).or_default() += 1;
            Ok(())
        };
        self.for_each_row(Table::Pin, &mut audit, count_pin).await?;
        self.for_each_row(Table::Object, &mut audit, Core::audit_object).await?;
        self.lock().tables.damage.keys().for_each(|key| audit.pass_over(key, "is damaged"));
        Ok(audit)
    }

    pub(super) async fn fsck(&self, discard_newer: bool, meter: &Meter) -> anyhow::Result<TaskReport> {
        self.reset_damaged_accounts().await?;
        let is_first = {
            let changed = &mut self.lock().tables.changed;
            changed.is_none() && changed.replace(HashSet::default()).is_none()
        };
        ensure!(is_first, "another fsck is running");
        let recording = Recording(self);
        self.lock().tables.damage.forget_unreadable();
        self.lock().tables.quotas.recheck.request();
        let Audit { inodes, faults, fault_count, repair_count, recount_count, .. } =
            self.audit_store(meter).await?;
        drop(recording);
        let mut findings = vec![format!("Checked {inodes} inodes, and found {fault_count} faults.")];
        findings.extend(faults);
        if repair_count > 0 {
            findings.push(format!("Corrected the count of references of {repair_count} objects."));
        }
        if recount_count > 0 {
            findings.push(format!("Corrected the totals of {recount_count} folders."));
        }
        // With a store that is at fault, an orphan may be all that is left of a file.
        let drives = self.check_drives(fault_count == 0, discard_newer, meter).await?;
        findings.extend(drives.findings);
        self.conclude_repairs(findings, fault_count == 0 && drives.succeeded, meter).await
    }
}
