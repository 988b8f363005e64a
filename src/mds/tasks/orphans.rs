//! The part of `fsck` that compares each drive with the store: copies that are missing, and files that no
//! record names.

use std::collections::BTreeSet;

use fanfs_control::reports::TaskReport;
use fanfs_control::{
    Action, BATCH_MAX, DriveReply, ListObjects, ListReply, ListedObject, ObjectRef, ObjectState, Probe,
};
use fanfs_layout::{DriveId, ObjectId};

use super::Meter;
use crate::MetadataServer;
use crate::cluster::Duty;
use crate::core::Core;
use crate::data::{Object, Replica, Standing};
use crate::error::FsError;
use crate::mover::{OBJECTS_PER_TURN, Rank, Verdict};

#[derive(Default)]
struct Tally {
    missing: u64,
    found_again: u64,
    orphans: u64,
    orphan_bytes: u64,
}

impl Core {
    fn relies_on(&mut self, drive: DriveId) -> Result<bool, FsError> {
        Ok(self.cluster.counts(drive) && self.tables.drive_usage(drive)?.objects > 0)
    }

    fn is_unrecorded(&mut self, drive: DriveId, id: ObjectId) -> Result<bool, FsError> {
        Ok(self.tables.object(id)?.is_none_or(|object| object.replica(drive).is_none()))
    }

    /// A restored store does not know where objects were moved later. Such a copy counts once it is verified.
    fn take_back_orphan(&mut self, drive: DriveId, id: ObjectId) -> Result<bool, FsError> {
        let is_wanted =
            |it: &Object| it.is_sealed() && it.rank == Some(Rank::Lost) && it.replica(drive).is_none();
        let Some(mut object) = self.tables.object(id)?.filter(is_wanted) else { return Ok(false) };
        object
            .replicas
            .0
            .push(Replica { stored_length: object.length, ..Replica::new(drive, Standing::Damaged) });
        self.put_object(&mut object).map(|_| true)
    }
}

impl MetadataServer {
    async fn states_on(&self, drive: DriveId, objects: Vec<ObjectRef>) -> Result<Vec<ObjectState>, FsError> {
        let link = self.transact(|core| core.cluster.link_to(drive, core.now)).0?;
        match link.call(&Probe { drive, objects: objects.into_iter().collect() }).await {
            Ok(DriveReply::Objects(states)) => Ok(states.0),
            _ => Err(FsError::Wait),
        }
    }

    async fn find_missing(&self, drive: DriveId, tally: &mut Tally) -> Result<(), FsError> {
        let mut after = ObjectId::default();
        loop {
            let page = self.in_turn(|core| core.tables.holdings(drive, after, OBJECTS_PER_TURN)).await?;
            let (mut objects, Some(last)) = page else { return Ok(()) };
            objects.retain(|object| object.replica(drive).is_some_and(|replica| replica.is_confirmed()));
            let states =
                self.states_on(drive, objects.iter().map(|object| object.target(drive)).collect()).await?;
            for (object, _) in objects.iter().zip(states).filter(|(_, state)| *state == ObjectState::Lost) {
                tally.missing += u64::from(self.verify(object.id, drive, None).await? == Verdict::Bad);
            }
            after = last;
        }
    }

    async fn collect(
        &self,
        drive: DriveId,
        listed: &[ListedObject],
        delete: bool,
        tally: &mut Tally,
    ) -> Result<(), FsError> {
        let suspects = |core: &mut Core| {
            let mut suspects = Vec::new();
            for &found in listed {
                suspects.extend(core.is_unrecorded(drive, found.object)?.then_some(found));
            }
            Ok((suspects, core.cluster.barrier(drive)))
        };
        let (suspects, queued): (Vec<_>, _) = self.in_turn(suspects).await?;
        if suspects.is_empty() {
            return Ok(());
        }
        // Most are copies whose deletion was on its way.
        self.wait_for(&[queued]).await;
        let target = |found: &ListedObject| ObjectRef { object: found.object, stored_length: 0 };
        let states = self.states_on(drive, suspects.iter().map(target).collect()).await?;
        let mut found_again = Vec::new();
        let collect = |core: &mut Core| {
            let mut fences = Vec::new();
            for (found, _) in suspects.iter().zip(&states).filter(|(_, state)| **state != ObjectState::Absent)
            {
                if core.take_back_orphan(drive, found.object)? {
                    found_again.push(found.object);
                } else if core.is_unrecorded(drive, found.object)? {
                    (tally.orphans, tally.orphan_bytes) =
                        (tally.orphans + 1, tally.orphan_bytes + found.allocated_bytes);
                    fences.extend(
                        delete.then(|| {
                            core.cluster.queue(&mut core.tables, drive, target(found), Action::Delete)
                        }),
                    );
                }
            }
            Ok(fences)
        };
        self.wait_for(&self.durably(collect).await?).await;
        for object in found_again {
            tally.found_again += u64::from(self.verify(object, drive, None).await? == Verdict::Good);
        }
        Ok(())
    }

    async fn find_orphans(&self, drive: DriveId, delete: bool, tally: &mut Tally) -> Result<(), FsError> {
        let mut cursor = None;
        loop {
            let link = self.transact(|core| core.cluster.link_to(drive, core.now)).0?;
            let Ok(ListReply::Page(page)) = link.call(&ListObjects { drive, cursor }).await else {
                return Err(FsError::Wait);
            };
            for listed in page.objects.chunks(BATCH_MAX) {
                self.collect(drive, listed, delete, tally).await?;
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
        let (mut succeeded, is_restored) = (true, self.durably(|core| core.tables.is_restored()).await?);
        let is_held_back = is_restored && !discard_newer;
        let (mut tally, mut findings, mut is_complete) = (Tally::default(), Vec::new(), true);
        // An orphan may be what an object has had instead since the backup.
        meter.set("checking buckets and sources", 0, 0);
        if is_restored && let Err(error) = self.check_remotes().await {
            error.unless_wait()?;
            (succeeded, is_complete) = (false, false);
            findings.push("A bucket or an imported source is out of reach, and was not checked.".into());
        }
        let drives = self.lock().cluster.drives_with(|duty| duty != Duty::Removed);
        let mut unchecked = BTreeSet::new();
        // For all drives first, since an orphan on one may stand in for what another lacks.
        for (&drive, done) in drives.iter().zip(0..) {
            meter.set("looking for missing copies", done, drives.len() as u64);
            if let Err(error) = self.find_missing(drive, &mut tally).await {
                error.unless_wait()?;
                unchecked.insert(drive);
            }
        }
        // What a restored store expects on a drive that is away may have been moved, and be an orphan elsewhere.
        let delete = may_delete && (!is_restored || discard_newer && is_complete && unchecked.is_empty());
        for (&drive, done) in drives.iter().zip(0..) {
            meter.set("looking for orphans", done, drives.len() as u64);
            if let Err(error) = self.find_orphans(drive, delete, &mut tally).await {
                error.unless_wait()?;
                unchecked.insert(drive);
            }
        }
        for drive in unchecked {
            is_complete = false;
            succeeded &= !self.durably(|core| core.relies_on(drive)).await?;
            let drive = self.lock().cluster.describe(drive);
            findings.push(format!("The {drive} does not serve, and was not checked."));
        }
        match if is_restored { self.find_archived().await } else { Ok(0) } {
            Ok(0) => {}
            Ok(count) => findings.push(format!("{count} lost segments were found in buckets.")),
            Err(error) => {
                error.unless_wait()?;
                is_complete = false;
                findings.push("A bucket does not answer, and was not searched for lost segments.".into());
            }
        }
        let Tally { missing, found_again, orphans, orphan_bytes } = tally;
        findings.extend((missing > 0).then(|| format!("{missing} copies were missing from their drives.")));
        findings.extend(
            (found_again > 0).then(|| format!("{found_again} lost segments were found on other drives.")),
        );
        findings.extend((orphans > 0).then(|| match (delete, is_held_back) {
            (true, _) => format!("Deleted {orphans} orphans of {orphan_bytes} bytes in all."),
            (false, true) => format!(
                "Kept {orphans} orphans of {orphan_bytes} bytes in all, which may hold data from after the backup \
                 that was restored. --discard-newer deletes them."
            ),
            (false, false) => format!("Kept {orphans} orphans of {orphan_bytes} bytes in all, because of the above."),
        }));
        if is_complete {
            self.durably(|core| core.tables.note_checked(discard_newer && delete)).await?;
        }
        Ok(TaskReport { succeeded, findings })
    }
}
