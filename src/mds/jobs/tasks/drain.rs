//! `drain`, `undrain` and `remove`.

use anyhow::{bail, ensure};
use fanfs_control::reports::{TaskReport, counted};
use fanfs_control::{Drives, Meter};
use fanfs_layout::DriveId;

use super::visit::find_objects;
use super::{Tasks, success};
use crate::cluster::ClusterView;
use crate::error::FsError;
use crate::fs::Tx;
use crate::objects::drive_usage;
use crate::schema::{AdminState, DRIVE_USAGE, Object};
use crate::txn::{Pager, Txn};

const IN_SERVICE: &str = "it is still in service. Run `fanfs drain`, then stop the node or take the drive out of its configuration";

fn count_replicas(txn: &mut Txn, drives: &[DriveId]) -> Result<u64, FsError> {
    txn.preload(drives.iter().map(|&drive| DRIVE_USAGE.at(drive)))?;
    drives.iter().map(|&drive| Ok(drive_usage(txn, drive)?.objects)).sum()
}

/// Says whether the object has no copy within reach but on `drives`, of which `drive` holds the first.
fn is_last_copy(object: &Object, drive: DriveId, drives: &[DriveId], cluster: &ClusterView) -> bool {
    let holders = object.drives_where(|it| {
        it.has_acknowledged_bytes() && (drives.contains(&it.drive) || cluster.serves(it.drive))
    });
    object.sound_site().is_none()
        && holders.first() == Some(&drive)
        && holders.iter().all(|holder| drives.contains(holder))
}

/// Changes the state of those of `drives` that have not been removed.
fn change_states(
    tx: &mut Tx,
    drives: &[DriveId],
    change: impl Fn(AdminState) -> AdminState,
) -> Result<(), FsError> {
    tx.run_alone()?;
    let cluster = tx.cluster();
    tx.fs().cluster().edit(tx, |edit| {
        for &drive in drives {
            let old = cluster.admin_state(drive);
            if old != AdminState::Removed {
                edit.set_admin_state(drive, change(old));
            }
        }
    })
}

impl Tasks {
    fn drives_named(&self, named: &Drives) -> anyhow::Result<Vec<DriveId>> {
        let drives = self.fs.cluster().view().named(named);
        match (&drives[..], &named.path) {
            ([], None) => bail!("there is no node {:?}; `fanfs status` lists them", named.node),
            ([], Some(path)) => {
                bail!("node {:?} has no drive {path:?}; `fanfs status` lists them", named.node)
            }
            _ => Ok(drives),
        }
    }

    pub(super) async fn drain(&self, named: &Drives, meter: &Meter) -> anyhow::Result<TaskReport> {
        let drives = self.drives_named(named)?;
        // A copy on a node that has just died must not pass for the successor of one here.
        let mut others = self.living_drives().await;
        others.retain(|drive| !drives.contains(drive));
        self.fs.commit(|tx| change_states(tx, &drives, |_| AdminState::Draining)).await?;
        let left = self.await_mover(meter, "moving segments", |txn| count_replicas(txn, &drives)).await?;
        if left > 0 {
            let left = counted(left, "segment", "segments");
            let findings = vec![
                format!("{left} cannot be moved: no other failure domain has room, or no copy can be read."),
                "The drain holds until `fanfs undrain`, and goes on by itself when it can.".into(),
            ];
            return Ok(TaskReport { succeeded: false, findings });
        }
        let living = self.living_among(&others).await;
        for &gone in others.difference(&living) {
            if self.fs.attempt(|tx| drive_usage(tx, gone)).await?.durable_bytes() > 0 {
                let gone = self.fs.cluster().view().describe(gone);
                let finding = format!(
                    "It is empty, but {gone} has gone away meanwhile, perhaps with some of its data. Run `fanfs wait`."
                );
                return Ok(TaskReport { succeeded: false, findings: vec![finding] });
            }
        }
        let mut finding = "It is empty, and gets no data until `fanfs undrain`.".to_owned();
        meter.set("moving the copy of the metadata", 0, 0);
        if let Some(shipping) = &self.shipping
            && !shipping.await_copy_off(&drives).await
        {
            finding += " It still has the copy of the metadata, which no other failure domain can take.";
        }
        Ok(success(finding))
    }

    pub(super) async fn undrain(&self, named: &Drives) -> anyhow::Result<TaskReport> {
        let drives = self.drives_named(named)?;
        let refill = |old| if old == AdminState::Draining { AdminState::Filling } else { old };
        self.fs.commit(|tx| change_states(tx, &drives, refill)).await?;
        self.wake_mover();
        Ok(success("It takes data again, and gets its share back in the background.".into()))
    }

    /// Counts the objects that have no copy within reach but on `drives`.
    async fn count_last_copies(&self, drives: &[DriveId]) -> Result<usize, FsError> {
        let mut count = 0;
        for &drive in drives {
            let mut pager = Pager::on_drive(self.fs.db(), drive);
            while let Some(ids) = self.fs.next_records(&mut pager).await? {
                let objects = self.fs.commit(|tx| find_objects(tx, &ids)).await?;
                let cluster = self.fs.cluster().view();
                count +=
                    objects.iter().filter(|object| is_last_copy(object, drive, drives, &cluster)).count();
            }
        }
        Ok(count)
    }

    pub(super) async fn remove(
        &self,
        named: &Drives,
        lose_data: bool,
        meter: &Meter,
    ) -> anyhow::Result<TaskReport> {
        let drives = self.drives_named(named)?;
        // The other copies may be on a node that has died since its last heartbeat.
        let living = self.living_drives().await;
        ensure!(drives.iter().all(|drive| !living.contains(drive)), IN_SERVICE);
        let last_copies = self.count_last_copies(&drives).await?;
        ensure!(
            lose_data || last_copies == 0,
            "{last_copies} of its segments have no other copy within reach. Bring it back and drain it, or give them up with --lose-data"
        );
        let removed = self.fs.commit(|tx| {
            tx.run_alone()?;
            let are_gone = drives.iter().all(|&drive| tx.cluster().liveness(drive).is_gone());
            if are_gone {
                change_states(tx, &drives, |_| AdminState::Removed)?;
            }
            Ok(are_gone)
        });
        ensure!(removed.await?, IN_SERVICE);
        self.await_mover(meter, "forgetting its copies", |txn| count_replicas(txn, &drives)).await?;
        self.conclude_repairs(vec!["It is removed.".into()], true, meter).await
    }
}
