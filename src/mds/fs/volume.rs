//! The volume's identity and terms, and what a restore does to them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::ensure;
use fanfs_layout::{ClusterId, DriveId, Term, Timestamp};
use fanfs_rt::clock;

use crate::error::FsError;
use crate::namespace::make_root;
use crate::schema::{ORIGIN, Object, RESTORED, Restored, VOLUME, Volume};
use crate::txn::{Db, Txn};

/// A restore sets each counter by the time since the start of 2024, at a rate that no volume keeps up. So it
/// passes whatever a lost store has issued, even one that was itself restored. The rates last until 2092.
const CLOCK_ORIGIN: Duration = Duration::from_secs(1_704_067_200);

const SERIALS_PER_MILLISECOND: u64 = 131;

const SECONDS_PER_TERM: u64 = 128;

const AGE_MAX: Duration =
    Duration::from_secs(SECONDS_PER_TERM << 24).saturating_sub(Duration::from_secs(1 << 25));

/// A server that keeps failing at its start does outrun the rate of terms. Its drives' joins see to the rest.
const TERMS_SKIPPED_MIN: u32 = 1024;

/// Begins a new term, in a new volume if the store is empty.
pub(super) fn begin_term(txn: &mut Txn, lease_seconds: u32) -> Result<Volume, FsError> {
    let volume = match txn.get_for_update(&VOLUME.at(()))? {
        Some(known) => Volume {
            term: Term(known.term.0 + 1),
            lease_seconds: lease_seconds.max(known.lease_seconds),
            ..known
        },
        None => {
            make_root(txn, clock::now())?;
            Volume {
                cluster: ClusterId(rand::random()),
                handle_key: rand::random(),
                term: Term(1),
                lease_seconds,
            }
        }
    };
    txn.put(&VOLUME.at(()), &volume);
    Ok(volume)
}

/// Says whether orphans may be all that is left of data from after a backup.
pub fn keeps_orphans(txn: &mut Txn) -> Result<bool, FsError> {
    Ok(txn.get(&RESTORED.at(()))?.is_some_and(|restored| restored.keeps_orphans))
}

/// Notes that `fsck` has compared a restored store with the drives.
pub fn note_checked(txn: &mut Txn, orphans_are_gone: bool) -> Result<(), FsError> {
    if let Some(restored) = txn.get_for_update(&RESTORED.at(()))? {
        txn.put(
            &RESTORED.at(()),
            &Restored {
                is_checked: true,
                keeps_orphans: restored.keeps_orphans && !orphans_are_gone,
                ..restored
            },
        );
    }
    Ok(())
}

/// Gives the restore that brought the object's record back, if it has not changed since. Its bytes may then be newer.
pub fn restore_after(txn: &mut Txn, object: &Object) -> Result<Option<Restored>, FsError> {
    Ok(txn.get(&RESTORED.at(()))?.filter(|it| object.epoch.term() < it.term))
}

/// A moment by which a restore sets the counters.
#[derive(Clone, Copy)]
pub struct RestoreTime {
    now: SystemTime,
    age: Duration,
}

impl RestoreTime {
    /// Fails unless the ids that follow from `now` lie beyond those of `db`.
    pub fn new(db: &Db, now: SystemTime) -> anyhow::Result<Self> {
        let (time, counters) = (
            Self { now, age: now.duration_since(UNIX_EPOCH + CLOCK_ORIGIN).unwrap_or_default() },
            db.ids().counters(),
        );
        ensure!(
            time.age < AGE_MAX && time.serial() > counters.last_file.max(counters.last_object),
            "they are derived from this machine's clock, which is wrong"
        );
        Ok(time)
    }

    fn serial(self) -> u64 {
        self.age.as_millis() as u64 * SERIALS_PER_MILLISECOND
    }

    /// Takes the ids of files and objects past all that a lost store can have issued.
    pub fn skip_ids(self, txn: &mut Txn) {
        txn.skip_ids_to(self.serial());
    }

    /// Takes a volume from a backup past all ids that can have been issued since, and marks it as restored.
    pub fn advance_after_restore(self, txn: &mut Txn, backup_taken_at: Timestamp) -> Result<(), FsError> {
        let (volume, by_time) = (
            txn.get_for_update(&VOLUME.at(()))?.ok_or(FsError::NotFound)?,
            (self.age.as_secs() / SECONDS_PER_TERM) as u32,
        );
        let term = Term((volume.term.0 + TERMS_SKIPPED_MIN).max(by_time));
        self.skip_ids(txn);
        // A new key makes clients mount again: what they have cached may be newer than what they would find.
        txn.put(&VOLUME.at(()), &Volume { term, handle_key: rand::random(), ..volume });
        txn.delete(&ORIGIN.at(()));
        txn.put(
            &RESTORED.at(()),
            &Restored {
                backup_taken_at,
                restored_at: self.now.into(),
                term,
                is_checked: false,
                keeps_orphans: true,
                first_drive: DriveId(by_time),
            },
        );
        Ok(())
    }
}
