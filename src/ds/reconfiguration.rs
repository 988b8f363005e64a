//! Changes a running data server's drives, and what it tells the metadata server about itself.
//!
//! Only the metadata server can say whether a drive may serve. So the node joins anew with the change, and if
//! that does not succeed, undoes it and joins as it was. Clients' calls are held meanwhile.

use std::mem::swap;

use anyhow::{anyhow, bail};
use fanfs_layout::Tier;
use ipnet::IpNet;
use tokio::sync::oneshot;

use super::disk::Disk;
use super::drive_slot::DriveSlot;
use super::engine::Workers;
use super::membership::Membership;

pub struct Reconfiguration<D: Disk> {
    pub failure_domain: String,
    pub tier: Tier,
    pub local_clients: Vec<IpNet>,
    /// The paths of all the drives that the node is to have.
    pub paths: Vec<String>,
    /// The slots of the drives that the node lacks so far.
    pub slots: Vec<DriveSlot<D>>,
    pub verdict: oneshot::Sender<anyhow::Result<()>>,
}

impl<D: Disk> Reconfiguration<D> {
    pub fn refuse(self, reason: anyhow::Error) {
        drop(self.slots);
        let _ = self.verdict.send(Err(reason));
    }
}

impl<D: Disk> Membership<D> {
    /// Takes on what `change` holds, and leaves in it what would undo that.
    fn exchange(&mut self, change: &mut Reconfiguration<D>) {
        swap(&mut self.failure_domain, &mut change.failure_domain);
        swap(&mut self.tier, &mut change.tier);
        swap(&mut self.local_clients, &mut change.local_clients);
        let paths = self.slots.iter().map(|slot| slot.path().to_owned()).collect();
        let spare =
            self.slots.extract_if(.., |slot| !change.paths.iter().any(|path| path == slot.path())).collect();
        self.slots.append(&mut change.slots);
        change.paths = paths;
        change.slots = spare;
    }

    /// Makes a reconfiguration pending. This happens between two links, so that nothing can be written to a drive after
    /// it was found empty.
    pub(super) async fn begin_reconfiguration(&mut self, mut change: Reconfiguration<D>) {
        match self.check_spare_drives(&change.paths).await {
            Ok(()) => {
                self.exchange(&mut change);
                self.pending = Some(change);
            }
            Err(reason) => change.refuse(reason),
        }
    }

    /// Refuses to drop a drive that holds objects. A line that was lost in an edit must not take files out of service.
    async fn check_spare_drives(&self, kept: &[String]) -> anyhow::Result<()> {
        for slot in self.slots.iter().filter(|slot| !kept.iter().any(|path| path == slot.path())) {
            let Some(drive) = slot.drive() else { continue };
            // One that cannot be listed has failed, and serves nothing anyway.
            if drive.list(None).await.is_ok_and(|page| !page.objects.is_empty()) {
                bail!(
                    "the drive {:?} still holds data; `fanfs drain {} --drive PATH` empties it",
                    slot.path(),
                    self.name
                );
            }
        }
        Ok(())
    }

    /// Keeps the pending reconfiguration, unless there is an objection. Returns whether one was pending.
    pub(super) fn end_reconfiguration(&mut self, objection: Option<&str>, workers: &Workers) -> bool {
        let Some(mut change) = self.pending.take() else { return false };
        if objection.is_some() {
            self.exchange(&mut change);
        }
        let verdict =
            objection.map_or(Ok(()), |reason| Err(anyhow!("cannot join with these settings: {reason}")));
        // Apart from this task, whose heartbeats must not wait for a sync.
        workers.spawn(async move {
            for slot in change.slots {
                if let Err(error) = slot.stop().await {
                    tracing::warn!("{error:#}");
                }
            }
            let _ = change.verdict.send(verdict);
        });
        true
    }
}
