//! `drain`, `undrain` and `remove`.

use anyhow::{bail, ensure};
use fanfs_control::Drives;
use fanfs_control::reports::TaskReport;
use fanfs_layout::{DriveId, ObjectId};

use super::Meter;
use crate::MetadataServer;
use crate::cluster::{Duty, Reach};
use crate::core::Core;
use crate::error::FsError;
use crate::mover::OBJECTS_PER_TURN;

impl Core {
    fn objects_on(&mut self, drives: &[DriveId]) -> Result<u64, FsError> {
        drives.iter().map(|&drive| Ok(self.tables.drive_usage(drive)?.objects)).sum()
    }

    /// In one page of a drive's objects, how many have no copy within reach but on `drives`. Also gives the last.
    fn count_last_copies(
        &mut self,
        drives: &[DriveId],
        drive: DriveId,
        after: ObjectId,
    ) -> Result<(u64, Option<ObjectId>), FsError> {
        let ((held, last), mut count) = (self.tables.holdings(drive, after, OBJECTS_PER_TURN)?, 0);
        for object in held.iter().filter(|object| object.sound_site().is_none()) {
            let holders = object.drives_where(|it| {
                it.has_acknowledged_bytes()
                    && (drives.contains(&it.drive)
                        || self.cluster.reach(it.drive, self.now) == Reach::Serving)
            });
            count += u64::from(
                holders.first() == Some(&drive) && holders.iter().all(|holder| drives.contains(holder)),
            );
        }
        Ok((count, last))
    }
}

fn done(finding: String) -> anyhow::Result<TaskReport> {
    Ok(TaskReport { succeeded: true, findings: vec![finding] })
}

impl MetadataServer {
    fn drives_named(&self, named: &Drives) -> anyhow::Result<Vec<DriveId>> {
        let drives = self.lock().cluster.named(named);
        match (&drives[..], &named.path) {
            ([], None) => bail!("there is no node {:?}; `fanfs status` lists them", named.node),
            ([], Some(path)) => {
                bail!("node {:?} has no drive {path:?}; `fanfs status` lists them", named.node)
            }
            _ => Ok(drives),
        }
    }

    async fn change_duties(&self, drives: &[DriveId], change: impl Fn(Duty) -> Duty) -> Result<(), FsError> {
        self.durably(|core| {
            for &drive in drives {
                let old = core.cluster.duty(drive);
                if old != Duty::Removed {
                    core.cluster.set_duty(&mut core.tables, drive, change(old));
                }
            }
            core.mover.wake();
            Ok(())
        })
        .await
    }

    pub(super) async fn drain(&self, named: &Drives, meter: &Meter) -> anyhow::Result<TaskReport> {
        let drives = self.drives_named(named)?;
        // A copy on a node that has just died must not pass for the successor of one here.
        let mut others = self.living_drives().await?;
        others.retain(|drive| !drives.contains(drive));
        self.change_duties(&drives, |_| Duty::Draining).await?;
        let left = self.await_mover((meter, "moving segments"), |core| core.objects_on(&drives)).await?;
        if left == 0 {
            let living = self.living_among(&others).await?;
            for &gone in others.difference(&living) {
                if self.transact(|core| core.tables.drive_usage(gone)).0?.durable_bytes() == 0 {
                    continue;
                }
                let gone = self.lock().cluster.describe(gone);
                let finding = format!(
                    "It is empty, but {gone} has gone away meanwhile, perhaps with some of its data. Run `fanfs wait`."
                );
                return Ok(TaskReport { succeeded: false, findings: vec![finding] });
            }
            let mut finding = "It is empty, and gets no data until `fanfs undrain`.".to_owned();
            meter.set("moving the copy of the metadata", 0, 0);
            if !self.await_copy_off(&drives).await {
                finding += " It still has the copy of the metadata, which no other failure domain can take.";
            }
            return done(finding);
        }
        let findings = vec![
            format!(
                "{left} segments cannot be moved: no other failure domain has room, or no copy can be read."
            ),
            "The drain holds until `fanfs undrain`, and goes on by itself when it can.".into(),
        ];
        Ok(TaskReport { succeeded: false, findings })
    }

    pub(super) async fn undrain(&self, named: &Drives) -> anyhow::Result<TaskReport> {
        let drives = self.drives_named(named)?;
        self.change_duties(&drives, |old| if old == Duty::Draining { Duty::Filling } else { old }).await?;
        done("It takes data again, and gets its share back in the background.".into())
    }

    pub(super) async fn remove(
        &self,
        named: &Drives,
        lose_data: bool,
        meter: &Meter,
    ) -> anyhow::Result<TaskReport> {
        let drives = self.drives_named(named)?;
        let are_gone =
            |core: &Core| drives.iter().all(|&drive| core.cluster.reach(drive, core.now).is_gone());
        let in_service = "it is still in service. Run `fanfs drain`, then stop the node or take the drive out of its configuration";
        // The other copies may be on a node that has died since its last heartbeat.
        let living = self.living_drives().await?;
        ensure!(drives.iter().all(|drive| !living.contains(drive)), in_service);
        let mut last_copies = 0;
        for &drive in &drives {
            let mut after = Some(ObjectId::default());
            while let Some(last) = after {
                let (count, last) = self.in_turn(|core| core.count_last_copies(&drives, drive, last)).await?;
                (last_copies, after) = (last_copies + count, last);
            }
        }
        ensure!(
            lose_data || last_copies == 0,
            "{last_copies} of its segments have no other copy within reach. Bring it back and drain it, or give them up with --lose-data"
        );
        let removed = self.durably(|core| {
            let are_gone = are_gone(core);
            for &drive in drives.iter().filter(|_| are_gone) {
                core.cluster.set_duty(&mut core.tables, drive, Duty::Removed);
            }
            Ok(are_gone)
        });
        ensure!(removed.await?, in_service);
        self.await_mover((meter, "forgetting its copies"), |core| core.objects_on(&drives)).await?;
        self.conclude_repairs(vec!["It is removed.".into()], true, meter).await
    }
}
