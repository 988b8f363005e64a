//! The part of `fsck` that compares each drive with the store: copies that are missing, and files that no
//! record names.

use std::collections::BTreeSet;

use fanfs_control::reports::{TaskReport, counted};
use fanfs_control::{
    Action, BATCH_MAX, DriveReply, Intent, ListObjects, ListReply, ListedObject, Meter, ObjectRef,
    ObjectState, Probe,
};
use fanfs_layout::{DriveId, ObjectId};

use super::Tasks;
use super::visit::find_objects;
use crate::error::FsError;
use crate::fs::{Tx, keeps_orphans, note_checked};
use crate::io::Verification;
use crate::objects::drive_usage;
use crate::schema::{Fence, OBJECTS, Priority, Replica, ReplicaState};
use crate::txn::{Lock, Mode, Pager, Txn};

#[derive(Clone, Copy, Default)]
struct Tally {
    missing: u64,
    found_again: u64,
    orphans: u64,
    orphan_bytes: u64,
}

/// What has become of some files on a drive that no record named.
#[derive(Default)]
struct Collected {
    taken_back: Vec<ObjectId>,
    orphans: Vec<ListedObject>,
    deletions: Vec<Fence>,
}

impl Tally {
    fn findings(&self, has_deleted: bool, is_held_back: bool) -> Vec<String> {
        let (Self { missing, found_again, orphans, orphan_bytes }, mut findings) = (*self, Vec::new());
        if missing > 0 {
            findings.push(format!("{missing} copies were missing from their drives."));
        }
        if found_again > 0 {
            let found = counted(found_again, "lost segment was", "lost segments were");
            findings.push(format!("{found} found on other drives."));
        }
        if orphans > 0 {
            let orphans = format!("{orphans} orphans of {orphan_bytes} bytes in all");
            findings.push(match (has_deleted, is_held_back) {
                (true, _) => format!("Deleted {orphans}."),
                (false, true) => format!(
                    "Kept {orphans}, which may hold data from after the backup that was restored. \
                     --discard-newer deletes them."
                ),
                (false, false) => format!("Kept {orphans}, because of the above."),
            });
        }
        findings
    }
}

fn target_of(listed: &ListedObject) -> ObjectRef {
    ObjectRef { object: listed.object, stored_length: 0 }
}

fn relies_on(tx: &mut Tx, drive: DriveId) -> Result<bool, FsError> {
    Ok(tx.cluster().counts(drive) && drive_usage(tx, drive)?.objects > 0)
}

/// Gives those of the drive's files that no record names.
fn unrecorded(txn: &mut Txn, drive: DriveId, listed: &[ListedObject]) -> Result<Vec<ListedObject>, FsError> {
    txn.preload(listed.iter().map(|found| OBJECTS.at(found.object)))?;
    let mut unrecorded = Vec::new();
    for &found in listed {
        if txn.find_object(found.object)?.is_none_or(|object| object.replica(drive).is_none()) {
            unrecorded.push(found);
        }
    }
    Ok(unrecorded)
}

/// Takes back the suspects whose objects are lost, since a restored store does not know where objects were moved
/// later. Such a copy counts once it is verified. The others that are still unrecorded are orphans.
fn collect(
    tx: &mut Tx,
    drive: DriveId,
    suspects: &[ListedObject],
    delete: bool,
) -> Result<Collected, FsError> {
    for found in suspects {
        tx.lock(Lock::Object(found.object), Mode::Exclusive)?;
    }
    let mut collected = Collected::default();
    for found in unrecorded(tx, drive, suspects)? {
        if tx
            .find_object(found.object)?
            .is_some_and(|it| it.is_sealed() && it.priority == Some(Priority::Lost))
        {
            tx.objects().update(found.object, |it| {
                let replica =
                    Replica { stored_length: it.object.length, ..Replica::new(drive, ReplicaState::Damaged) };
                it.object.replicas.0.push(replica);
            })?;
            collected.taken_back.push(found.object);
            continue;
        }
        collected.orphans.push(found);
        if delete {
            let epoch = tx.next_epoch();
            tx.cluster().queue(
                tx,
                drive,
                &Intent { epoch, target: target_of(&found), action: Action::Delete },
            );
            collected.deletions.push(Fence { drive, epoch });
        }
    }
    Ok(collected)
}

impl Tasks {
    async fn states_on(&self, drive: DriveId, objects: Vec<ObjectRef>) -> Result<Vec<ObjectState>, FsError> {
        let link = self.fs.cluster().view().link_to(drive)?;
        match link.call(&Probe { drive, objects: objects.into_iter().collect() }).await {
            Ok(DriveReply::Objects(states)) => Ok(states.0),
            _ => Err(FsError::Wait),
        }
    }

    async fn find_missing(&self, drive: DriveId, tally: &mut Tally) -> Result<(), FsError> {
        let mut pager = Pager::on_drive(self.fs.db(), drive);
        while let Some(ids) = self.fs.next_records(&mut pager).await? {
            let mut objects = self.fs.commit(|tx| find_objects(tx, &ids)).await?;
            objects.retain(|object| object.replica(drive).is_some_and(|replica| replica.is_confirmed()));
            let states =
                self.states_on(drive, objects.iter().map(|object| object.target(drive)).collect()).await?;
            for (object, state) in objects.iter().zip(states) {
                if state == ObjectState::Lost
                    && self.io.verify(object.id, drive, None).await? == Verification::Bad
                {
                    tally.missing += 1;
                }
            }
        }
        Ok(())
    }

    async fn check_listed(
        &self,
        drive: DriveId,
        listed: &[ListedObject],
        delete: bool,
        tally: &mut Tally,
    ) -> Result<(), FsError> {
        let suspects = self.fs.commit(|tx| unrecorded(tx, drive, listed)).await?;
        if suspects.is_empty() {
            return Ok(());
        }
        // Most are copies whose deletion was on its way.
        let queued = self.fs.cluster().view().barrier(self.fs.db(), drive);
        self.fs.wait_for(&[queued]).await;
        let states = self.states_on(drive, suspects.iter().map(target_of).collect()).await?;
        let present = suspects.into_iter().zip(states).filter(|(_, state)| *state != ObjectState::Absent);
        let suspects = Vec::from_iter(present.map(|(found, _)| found));
        let collected = self.fs.commit(|tx| collect(tx, drive, &suspects, delete)).await?;
        tally.orphans += collected.orphans.len() as u64;
        tally.orphan_bytes += collected.orphans.iter().map(|orphan| orphan.allocated_bytes).sum::<u64>();
        self.fs.wait_for(&collected.deletions).await;
        for object in collected.taken_back {
            if self.io.verify(object, drive, None).await? == Verification::Good {
                tally.found_again += 1;
            }
        }
        Ok(())
    }

    async fn find_orphans(&self, drive: DriveId, delete: bool, tally: &mut Tally) -> Result<(), FsError> {
        let mut cursor = None;
        loop {
            let link = self.fs.cluster().view().link_to(drive)?;
            let Ok(ListReply::Page(page)) = link.call(&ListObjects { drive, cursor }).await else {
                return Err(FsError::Wait);
            };
            for listed in page.objects.chunks(BATCH_MAX) {
                self.check_listed(drive, listed, delete, tally).await?;
            }
            let Some(next) = page.next else { return Ok(()) };
            cursor = Some(next);
        }
    }

    pub(super) async fn check_drives(
        &self,
        may_delete: bool,
        discard_newer: bool,
        meter: &Meter,
    ) -> Result<TaskReport, FsError> {
        let is_restored = self.fs.commit(|tx| keeps_orphans(tx)).await?;
        let (mut tally, mut findings) = (Tally::default(), Vec::new());
        let (mut succeeded, mut is_complete) = (true, true);
        // An orphan may be what an object has had instead since the backup.
        meter.set("checking buckets and sources", 0, 0);
        if is_restored && let Err(error) = self.mover.check_remotes().await {
            error.unless_wait()?;
            succeeded = false;
            is_complete = false;
            findings.push("A bucket or an imported source is out of reach, and was not checked.".into());
        }
        let (drives, mut unchecked) = (self.drives_in_use(), BTreeSet::new());
        // All drives come first, since an orphan on one may stand in for what another lacks.
        for (done, &drive) in drives.iter().enumerate() {
            meter.set("looking for missing copies", done as u64, drives.len() as u64);
            if let Err(error) = self.find_missing(drive, &mut tally).await {
                error.unless_wait()?;
                unchecked.insert(drive);
            }
        }
        // What a restored store expects on a drive that is away may have been moved, and be an orphan elsewhere.
        let delete = may_delete && (!is_restored || discard_newer && is_complete && unchecked.is_empty());
        for (done, &drive) in drives.iter().enumerate() {
            meter.set("looking for orphans", done as u64, drives.len() as u64);
            if let Err(error) = self.find_orphans(drive, delete, &mut tally).await {
                error.unless_wait()?;
                unchecked.insert(drive);
            }
        }
        for drive in unchecked {
            is_complete = false;
            succeeded &= !self.fs.commit(|tx| relies_on(tx, drive)).await?;
            let drive = self.fs.cluster().view().describe(drive);
            findings.push(format!("The {drive} does not serve, and was not checked."));
        }
        match if is_restored { self.mover.find_archived().await } else { Ok(0) } {
            Ok(0) => {}
            Ok(count) => findings.push(format!(
                "{} found in buckets.",
                counted(count, "lost segment was", "lost segments were")
            )),
            Err(error) => {
                error.unless_wait()?;
                is_complete = false;
                findings.push("A bucket does not answer, and was not searched for lost segments.".into());
            }
        }
        findings.extend(tally.findings(delete, is_restored && !discard_newer));
        if is_complete {
            self.fs.commit(|tx| note_checked(tx, discard_newer && delete)).await?;
        }
        Ok(TaskReport { succeeded, findings })
    }
}
