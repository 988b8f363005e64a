//! `fsck`: the namespace, the counts of references, the directories' totals and the drives, checked while
//! clients work.
//!
//! What one transaction can see is checked there. Counts are added up over many, so they are compared only
//! for the inodes, objects and directories that have not changed since the start.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use anyhow::ensure;
use fanfs_control::Meter;
use fanfs_control::reports::TaskReport;
use fanfs_layout::FileId;
use fanfs_xdr::Xdr;

use super::Tasks;
use super::audit::{Audit, Notes};
use super::checks::{
    check_entries, check_inode, check_links, check_object, check_segment, count_pin, miscounts_entries,
};
use crate::error::FsError;
use crate::fs::Tx;
use crate::limits::PAGE_ROWS;
use crate::schema::{ACCOUNTS, Account, Cookie, INODES, OBJECTS, PINS, Row, SEGMENTS};
use crate::txn::Pager;

/// How many rows one transaction checks. It locks their files and objects, so clients may have to wait for it.
const ROWS_PER_CHECK: usize = 64;

type Check<V> = fn(&mut Tx, &Row<V>, &Audit, &mut Notes) -> Result<(), FsError>;

/// The right to watch for changes. Dropping it ends the watch, also if the command goes away.
struct Watch<'a>(&'a Tasks);

impl<'a> Watch<'a> {
    async fn begin(tasks: &'a Tasks) -> anyhow::Result<Self> {
        ensure!(!tasks.is_auditing.swap(true, Ordering::AcqRel), "another fsck is running");
        let watch = Self(tasks);
        let begin = tasks.fs.attempt(|tx| {
            // A transaction that is under way could change a row unnoticed.
            tx.run_alone()?;
            let db = tx.db();
            tx.on_commit(|| db.watch_changes(true));
            Ok(())
        });
        begin.await?;
        Ok(watch)
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.0.fs.db().watch_changes(false);
        self.0.is_auditing.store(false, Ordering::Release);
    }
}

/// Replaces an account if it is damaged.
fn reset_if_damaged(tx: &mut Tx, row: &Row<Account>) -> Result<(), FsError> {
    match tx.get_for_update(row) {
        Err(FsError::Io) if !tx.has_failed_read() => {
            tx.fs().quotas().unsettled().reset_account(tx, row.file())
        }
        read => read.map(drop),
    }
}

impl Tasks {
    /// Checks `rows` in one transaction, and adds what it finds to the audit. If a single row fails, what was
    /// counted of it still counts, since a reference that is missed could cost an object.
    async fn check_together<V>(
        &self,
        rows: &[Row<V>],
        check: Check<V>,
        audit: &mut Audit,
    ) -> Result<(), FsError> {
        let mut notes = Notes::default();
        let checked = self.fs.commit(|tx| {
            notes = Notes::default();
            // Going on after a row that is not in memory has all such rows fetched together.
            let mut outcome = Ok(());
            for row in rows {
                outcome = outcome.and(check(tx, row, audit, &mut notes));
            }
            outcome
        });
        let outcome = checked.await;
        if outcome.is_ok() {
            audit.add(notes);
        } else if rows.len() == 1 {
            audit.add(Notes { corrected_objects: 0, corrected_directories: 0, ..notes });
        }
        outcome
    }

    /// Runs `check` on each of `rows`, and goes on past damaged records. `show` is called after each page.
    async fn check_rows<V: Xdr>(
        &self,
        mut rows: Pager<V>,
        check: Check<V>,
        audit: &mut Audit,
        show: impl Fn(&Audit),
    ) -> Result<(), FsError> {
        while let Some(page) = self.fs.next_rows(&mut rows).await? {
            let mut sound = Vec::new();
            for (row, record) in page {
                match record {
                    Ok(_) => sound.push(row),
                    Err(_) => audit.pass_over(row.key(), "is damaged"),
                }
            }
            for batch in sound.chunks(ROWS_PER_CHECK) {
                if batch.len() > 1 && self.check_together(batch, check, audit).await.is_ok() {
                    continue;
                }
                for row in batch {
                    match self.check_together(std::slice::from_ref(row), check, audit).await {
                        Err(FsError::Io) => audit.pass_over(row.key(), "needs one that is damaged"),
                        outcome => outcome?,
                    }
                }
            }
            show(audit);
        }
        Ok(())
    }

    /// Empties the damaged accounts. Totals follow from other rows, so they can be counted again.
    async fn reset_damaged_accounts(&self) -> Result<(), FsError> {
        let (mut rows, mut has_more) = (Pager::by_file(self.fs.db(), ACCOUNTS.all()), false);
        while let Some(page) = self.fs.next_rows(&mut rows).await? {
            for (row, account) in page {
                if account.is_err() {
                    self.fs.commit(|tx| reset_if_damaged(tx, &row)).await?;
                    has_more = true;
                }
            }
        }
        // The audit corrects no account that changes while it runs, so the settling must not be left until then.
        let (unsettled, mut stuck) = (self.fs.quotas().unsettled(), BTreeSet::new());
        while has_more {
            let step = self.fs.commit(|tx| unsettled.settle_some(tx, &stuck)).await?;
            has_more = step.has_more;
            stuck.extend(step.stuck);
        }
        Ok(())
    }

    async fn audit_directory(&self, directory: FileId, audit: &mut Audit) -> Result<(), FsError> {
        let (mut entries, mut subdirectories, mut after) = (0, 0, Some(Cookie::default()));
        while let Some(last) = after {
            let page = self.fs.commit(|tx| check_entries(tx, directory, last)).await?;
            entries += page.entries;
            subdirectories += page.subdirectories;
            after = page.last.filter(|_| page.entries == PAGE_ROWS as u64);
            audit.add(page.notes);
        }
        if self.fs.attempt(|tx| miscounts_entries(tx, directory, entries, subdirectories)).await? {
            audit.add_fault(format!("Directory {} miscounts its entries.", directory.0));
        }
        Ok(())
    }

    async fn audit_store(&self, meter: &Meter) -> Result<Audit, FsError> {
        let db = self.fs.db();
        let (mut audit, total) = (Audit::default(), db.ids().counters().files);
        let show = |audit: &Audit| meter.set("checking inodes", audit.inodes().min(total), total);
        self.check_rows(Pager::by_file(db, INODES.all()), check_inode, &mut audit, show).await?;
        let directories = audit.take_directories();
        for (done, &directory) in directories.iter().enumerate() {
            meter.set("checking directories", done as u64, directories.len() as u64);
            self.audit_directory(directory, &mut audit).await?;
        }
        meter.set("checking links and references", 0, 0);
        self.check_rows(Pager::by_file(db, INODES.all()), check_links, &mut audit, |_| ()).await?;
        self.check_rows(Pager::by_file(db, SEGMENTS.all()), check_segment, &mut audit, |_| ()).await?;
        self.check_rows(Pager::by_object(db, PINS.all()), count_pin, &mut audit, |_| ()).await?;
        self.check_rows(Pager::by_object(db, OBJECTS.all()), check_object, &mut audit, |_| ()).await?;
        for key in db.damage().keys() {
            audit.pass_over(&key, "is damaged");
        }
        Ok(audit)
    }

    pub(super) async fn fsck(&self, discard_newer: bool, meter: &Meter) -> anyhow::Result<TaskReport> {
        self.reset_damaged_accounts().await?;
        let watch = Watch::begin(self).await?;
        self.fs.db().damage().forget_unreadable();
        self.fs.quotas().request_recheck();
        let audit = self.audit_store(meter).await?;
        drop(watch);
        let (is_faultless, mut findings) = (audit.is_faultless(), audit.into_findings());
        // With a store that is at fault, an orphan may be all that is left of a file.
        let drives = self.check_drives(is_faultless, discard_newer, meter).await?;
        findings.extend(drives.findings);
        self.conclude_repairs(findings, is_faultless && drives.succeeded, meter).await
    }
}
