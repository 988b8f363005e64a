//! The volume's identity, and the counters from which its ids come.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, ensure};
use fanfs_layout::{ClusterId, DriveId, FileId, ObjectId, Term, Timestamp, VolumeId};
use fanfs_xdr::xdr_struct;

use super::data::object_key;
use super::error::FsError;
use super::namespace;
use super::tables::{Table, Tables};

pub const ROOT: FileId = VolumeId::ROOT.file(1);

/// A restore sets each counter by the time since the start of 2024, at a rate that no volume keeps up. So it
/// passes whatever a lost store has issued, even one that was itself restored. The rates last until 2092.
const ORIGIN: Duration = Duration::from_secs(1_704_067_200);
const SERIALS_PER_MILLISECOND: u64 = 131;
const SECONDS_PER_TERM: u64 = 128;
const AGE_MAX: Duration =
    Duration::from_secs(SECONDS_PER_TERM << 24).saturating_sub(Duration::from_secs(1 << 25));
/// A server that keeps failing at its start does outrun the rate of terms. For the rest see `backup::reunion`.
const TERMS_SKIPPED_MIN: u32 = 1024;

xdr_struct! {
    /// While this is in the store, the drives may hold objects that are the only copy of data from after a
    /// backup, and that no row names. Nothing may collect those unless the admin asks.
    pub struct Restored {
        pub backup_taken_at: Timestamp,
        pub restored_at: Timestamp,
        /// Objects that have not changed since an earlier term may differ from their records.
        pub term: Term,
        /// Until `fsck` has compared the records with the drives, the mover leaves those objects alone: a copy
        /// that it would drop or overwrite may have become the only one.
        pub is_checked: bool,
        /// Until an admin has had them deleted.
        pub keeps_orphans: bool,
        pub first_drive: DriveId,
    }

    pub struct Volume {
        pub cluster: ClusterId,
        /// Signs file handles. It is not the cluster secret, so that handles outlive a change of that.
        pub handle_key: [u8; 32],
        pub term: Term,
        /// The longest lease that a client with state may still be counting on.
        pub lease_seconds: u32,
    }

    #[derive(Default)]
    pub struct Counters {
        last_file: u64,
        last_object: u64,
        pub files: u64,
    }
}

impl Volume {
    /// Begins a new term, in a new volume if the store is empty.
    pub fn begin_term(tables: &mut Tables, lease_seconds: u32, now: Timestamp) -> Result<Self, FsError> {
        let volume = match tables.volume()? {
            Some(known) => Self {
                term: Term(known.term.0 + 1),
                lease_seconds: lease_seconds.max(known.lease_seconds),
                ..known
            },
            None => {
                namespace::make_root(tables, now)?;
                Self {
                    cluster: ClusterId(rand::random()),
                    handle_key: rand::random(),
                    term: Term(1),
                    lease_seconds,
                }
            }
        };
        tables.put(&Table::Volume.key(), &volume);
        Ok(volume)
    }

    /// Grace is over, so every client has learnt this term's lease.
    pub fn settle_lease(tables: &mut Tables, lease_seconds: u32) -> Result<(), FsError> {
        let volume = tables.volume()?.ok_or(FsError::Io)?;
        tables.put(&Table::Volume.key(), &Self { lease_seconds, ..volume });
        Ok(())
    }
}

impl Tables {
    pub fn volume(&mut self) -> Result<Option<Volume>, FsError> {
        self.get(&Table::Volume.key())
    }

    pub fn restored(&mut self) -> Result<Option<Restored>, FsError> {
        self.get(&Table::Restored.key())
    }

    /// Whether orphans may be all that is left of data from after a backup.
    pub fn is_restored(&mut self) -> Result<bool, FsError> {
        Ok(self.restored()?.is_some_and(|restored| restored.keeps_orphans))
    }

    pub fn note_checked(&mut self, orphans_are_gone: bool) -> Result<(), FsError> {
        if let Some(restored) = self.restored()? {
            let keeps_orphans = restored.keeps_orphans && !orphans_are_gone;
            self.put(&Table::Restored.key(), &Restored { is_checked: true, keeps_orphans, ..restored });
        }
        Ok(())
    }

    /// Whether no file has ever been made.
    pub fn is_unused(&mut self) -> Result<bool, FsError> {
        Ok(self.last_file_id()? <= ROOT)
    }

    /// Takes the ids of files and objects past all that a lost store can have issued. Gives the time since [`ORIGIN`].
    pub fn skip_ids(&mut self, now: SystemTime) -> anyhow::Result<Duration> {
        let (counters, age) = (self.counters()?, now.duration_since(UNIX_EPOCH + ORIGIN).unwrap_or_default());
        let serial = age.as_millis() as u64 * SERIALS_PER_MILLISECOND;
        ensure!(
            age < AGE_MAX && serial > counters.last_file.max(counters.last_object),
            "they are derived from this machine's clock, which is wrong"
        );
        self.put(&Table::Counters.key(), &Counters { last_file: serial, last_object: serial, ..counters });
        Ok(age)
    }

    /// Takes a volume from a backup past all ids that can have been issued since, and marks it as restored.
    pub fn leap(&mut self, backup_taken_at: Timestamp, now: SystemTime) -> anyhow::Result<()> {
        let volume = self.volume()?.context("the backup holds no volume")?;
        let age = self.skip_ids(now)?;
        let term = Term((volume.term.0 + TERMS_SKIPPED_MIN).max((age.as_secs() / SECONDS_PER_TERM) as u32));
        // A new key makes clients mount again: what they have cached may be newer than what they would find.
        self.put(&Table::Volume.key(), &Volume { term, handle_key: rand::random(), ..volume });

        self.delete(&Table::Origin.key());

        let first_drive = DriveId((age.as_secs() / SECONDS_PER_TERM) as u32);
        let restored = Restored {
            backup_taken_at,
            restored_at: now.into(),
            term,
            is_checked: false,
            keeps_orphans: true,
            first_drive,
        };
        self.put(&Table::Restored.key(), &restored);
        Ok(())
    }

    pub fn counters(&mut self) -> Result<Counters, FsError> {
        Ok(self.get(&Table::Counters.key())?.unwrap_or_default())
    }

    fn count(&mut self, change: impl FnOnce(&mut Counters)) -> Result<Counters, FsError> {
        let mut counters = self.counters()?;
        change(&mut counters);
        self.put(&Table::Counters.key(), &counters);
        Ok(counters)
    }

    pub fn new_file_id(&mut self) -> Result<FileId, FsError> {
        let counters = self.count(|counters| {
            counters.last_file += 1;
            counters.files += 1;
        })?;
        Ok(VolumeId::ROOT.file(counters.last_file))
    }

    pub fn last_file_id(&mut self) -> Result<FileId, FsError> {
        Ok(VolumeId::ROOT.file(self.counters()?.last_file))
    }

    pub fn retire_file_id(&mut self) -> Result<(), FsError> {
        self.count(|counters| counters.files = counters.files.saturating_sub(1)).map(drop)
    }

    pub fn last_object_id(&mut self) -> Result<ObjectId, FsError> {
        Ok(VolumeId::ROOT.object(self.counters()?.last_object))
    }

    pub fn new_object_id(&mut self) -> Result<ObjectId, FsError> {
        let id = VolumeId::ROOT.object(self.count(|counters| counters.last_object += 1)?.last_object);
        self.note_unused(&object_key(id));
        Ok(id)
    }
}
