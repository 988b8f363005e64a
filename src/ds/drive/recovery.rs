//! From a directory to a serving drive: read the journal, then redo what a crash may have undone.

use std::collections::BTreeMap;
use std::io;
use std::sync::OnceLock;

use anyhow::Context;
use bytes::Bytes;
use fanfs_control::DriveIdentity;
use fanfs_layout::ObjectId;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::bundles::{BundleSteps, Bundles};
use super::descriptors::Descriptors;
pub use super::identity::format;
use super::identity::{self, JOURNAL, NEW_JOURNAL, object_name, sums_name};
use super::sums::Packs;
use super::table::Table;
use super::{Drive, DriveError, PARALLEL_OBJECTS_MAX, Setting, TableLimits};
use crate::disk::{Disk, Durability, IfMissing, Watched};
use crate::journal::{self, End, Journal, Record, Redo, Shape};

/// How many objects may be open for each pack that is, and for each bundle.
const OBJECTS_PER_SHARED_FILE: usize = 16;

/// What a crash may have undone.
#[derive(Default)]
pub(super) struct Plan {
    files: BTreeMap<ObjectId, Vec<Redo>>,
    bundles: BundleSteps,
}

impl Plan {
    /// Adds a record's step, and makes the change to the table that goes with it.
    pub(super) fn add(&mut self, table: &mut Table, object: ObjectId, redo: Redo) {
        self.bundles.note(&redo);
        // Checksums are copied, so as not to keep the whole ring in memory.
        let step = match redo {
            Redo::Nothing => return,
            Redo::Bundle { extent, inline, .. } => {
                table.extend_bundles(extent.end());
                table.set_inline_sums(object, Bytes::copy_from_slice(&inline));
                Redo::Nothing
            }
            Redo::Unbundle { inline, .. } if !inline.is_empty() => {
                table.set_inline_sums(object, Bytes::copy_from_slice(&inline));
                Redo::Synced
            }
            Redo::Unbundle { .. } | Redo::Remove => {
                table.set_inline_sums(object, Bytes::new());
                Redo::Remove
            }
            step => step,
        };
        add_step(self.files.entry(object).or_default(), step);
    }
}

/// A drive that has been read and not yet changed.
pub struct Loaded<D: Disk> {
    disk: D,
    pub(super) identity: DriveIdentity,
    shape: Shape,
    journal_name: &'static str,
    journal_file: D::File,
    end: End,
    pub(super) table: Table,
    plan: Plan,
}

impl<D: Disk> Loaded<D> {
    /// Reads a drive, or returns `None` if its directory is blank.
    pub async fn read(disk: D) -> anyhow::Result<Option<Self>> {
        let Some((identity, shape)) = identity::read(&disk).await? else { return Ok(None) };
        let is_new = !disk.exists(JOURNAL).await? && disk.exists(NEW_JOURNAL).await?;
        let journal_name = if is_new { NEW_JOURNAL } else { JOURNAL };
        let journal_file =
            disk.open(journal_name, IfMissing::Fail).await.context("cannot open its journal")?;
        let (records, end) = journal::load(&disk, &journal_file, shape)
            .await
            .context("its journal cannot be trusted; take it out of `drives` to start without it")?;
        let (mut table, mut plan) = (Table::default(), Plan::default());
        for record in records {
            match record {
                Record::Floor(floor) => table.raise_floor(floor),
                Record::BundlesEnd(end) => table.extend_bundles(end),
                // A copy, so as not to keep the whole ring in memory.
                Record::InlineSums { object, inline } => {
                    table.set_inline_sums(object, Bytes::copy_from_slice(&inline))
                }
                Record::Object { object, entry, redo } => {
                    table.update(object, |known| *known = entry);
                    plan.add(&mut table, object, redo);
                }
            }
        }
        Ok(Some(Self { disk, identity, shape, journal_name, journal_file, end, table, plan }))
    }

    /// Redoes the journal. If that fails, so does the drive, and the server's other drives go on.
    pub async fn recover(mut self, setting: Setting) -> Drive<D> {
        let (journal_name, plan) = (self.journal_name, std::mem::take(&mut self.plan));
        let drive = self.into_drive(setting);
        drive.prepare(drive.restore(journal_name, plan)).await;
        drive
    }

    pub(super) fn into_drive(mut self, setting: Setting) -> Drive<D> {
        let limits = TableLimits::new(self.shape, &setting);
        self.table.shrink(limits.closed_max);
        for object in self.table.dirty_objects() {
            self.table.suspect(object);
        }
        let (disk, syncs) = (Watched::new(self.disk), setting.metrics.journal_syncs.clone());
        let shared_max = setting.descriptors_max.div_ceil(OBJECTS_PER_SHARED_FILE);
        Drive {
            journal: Journal::resume(disk.for_journal(), self.journal_file, self.shape, self.end, syncs),
            packs: Packs::new(disk.clone(), shared_max),
            bundles: Bundles::new(disk.clone(), shared_max, limits.moves_max),
            disk,
            identity: self.identity,
            limits,
            table: Mutex::new(self.table),
            descriptors: Mutex::new(Descriptors::new(setting.descriptors_max)),
            setting,
            changes: Mutex::default(),
            space: Mutex::default(),
            failure: OnceLock::new(),
            intents: Semaphore::new(PARALLEL_OBJECTS_MAX),
            checkpointing: tokio::sync::Mutex::new(()),
            checkpoint_wanted: Notify::new(),
        }
    }
}

/// Adds a record to the steps that an object's file needs.
fn add_step(steps: &mut Vec<Redo>, redo: Redo) {
    match redo {
        Redo::Synced => return steps.clear(),
        Redo::Remove => steps.clear(),
        Redo::Truncate { length } => {
            // The truncation may have reached the disk, and then a short file is not a lost one.
            for step in steps.iter_mut() {
                if let Redo::Write { length_before, .. } = step {
                    *length_before = length.min(*length_before);
                }
            }
        }
        Redo::Write { .. } => {}
        Redo::Nothing | Redo::Bundle { .. } | Redo::Unbundle { .. } => return,
    }
    steps.push(redo);
}

impl<D: Disk> Drive<D> {
    pub(super) async fn prepare(&self, recovery: impl Future<Output = Result<(), DriveError>>) {
        tokio::select! {
            biased;
            _ = self.fail_on_hang() => {}
            recovered = recovery => drop(recovered.map_err(|error| self.fail("cannot recover", error))),
        }
    }

    pub(super) async fn restore(&self, journal_name: &str, plan: Plan) -> Result<(), DriveError> {
        if journal_name != JOURNAL {
            self.disk.rename(journal_name, JOURNAL).await?;
        }
        identity::upgrade(&self.disk).await?;
        self.disk.make_directories(identity::directory_names()).await?;
        // A killed server's last records may be in the cache only, and must not be lost once acted on.
        self.disk.sync(&self.disk.open(JOURNAL, IfMissing::Fail).await?).await?;
        self.free_bundles_again(&plan.bundles).await?;
        let mut plans = Vec::from_iter(plan.files);
        // On a full disk the writes need the space that the others free.
        plans.sort_by_key(|(_, steps)| matches!(steps.last(), Some(Redo::Write { .. })));
        for (object, steps) in plans {
            let has_writes = steps.iter().any(|step| matches!(step, Redo::Write { .. }));
            for step in steps {
                self.redo(object, step).await?;
            }
            self.table.lock().finish(object);
            if has_writes && !self.table.lock().is_suspect(object) {
                self.sum_redone_writes(object).await?;
            }
        }
        self.write_bundles_again(plan.bundles).await?;
        self.disk.prepare_pulse().await;
        // This also syncs what a killed server left unstable, so that a file's length can be trusted.
        self.checkpoint().await?;
        self.look_at_space()
    }

    /// Removes an object's files. The data goes last, since a checksum file is not listed.
    pub(super) async fn remove_files(&self, object: ObjectId) -> io::Result<()> {
        self.disk.remove(&sums_name(object)).await?;
        self.disk.remove(&object_name(object)).await
    }

    async fn redo(&self, object: ObjectId, step: Redo) -> io::Result<()> {
        let if_missing = match step {
            Redo::Nothing | Redo::Synced | Redo::Bundle { .. } | Redo::Unbundle { .. } => return Ok(()),
            Redo::Remove => return self.remove_files(object).await,
            Redo::Write { length_before: 0, .. } => IfMissing::Create,
            Redo::Write { .. } | Redo::Truncate { .. } => IfMissing::Fail,
        };
        let file = match self.disk.open(&object_name(object), if_missing).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound && if_missing == IfMissing::Fail => {
                return Ok(());
            }
            file => file?,
        };
        let found = self.disk.status(&file)?.length;
        match step {
            Redo::Write { offset, length_before, data } if found >= length_before => {
                self.disk.write(&file, offset, vec![data], Durability::Cached).await
            }
            Redo::Truncate { length } if found > length => self.disk.truncate(&file, length).await,
            _ => Ok(()),
        }
    }
}
