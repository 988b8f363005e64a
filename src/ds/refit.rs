//! Changes a running data server's drives, and what it tells the metadata server about itself.
//!
//! Only the metadata server can say whether a drive may serve. So the node joins anew with the change, and if
//! that does not succeed, undoes it and joins as it was. Clients' calls are held meanwhile.

use std::mem::swap;

use anyhow::{anyhow, bail};
use fanfs_layout::Tier;
use ipnet::IpNet;
use tokio::sync::oneshot;

use super::bay::Bay;
use super::disk::Disk;
use super::engine::Workers;
use super::membership::Membership;

pub struct Refit<D: Disk> {
    pub failure_domain: String,
    pub tier: Tier,
    pub local_clients: Vec<IpNet>,
    /// The paths of all the drives that the node is to have.
    pub paths: Vec<String>,
    /// The slots of the drives that the node lacks so far.
    pub bays: Vec<Bay<D>>,
    pub verdict: oneshot::Sender<anyhow::Result<()>>,
}

impl<D: Disk> Refit<D> {
    pub fn refuse(self, reason: anyhow::Error) {
        drop(self.bays);
        let _ = self.verdict.send(Err(reason));
    }
}

impl<D: Disk> Membership<D> {
    /// Takes on what `refit` holds, and leaves in it what would undo that.
    fn exchange(&mut self, refit: &mut Refit<D>) {
        swap(&mut self.failure_domain, &mut refit.failure_domain);
        swap(&mut self.tier, &mut refit.tier);
        swap(&mut self.local_clients, &mut refit.local_clients);
        let paths = self.bays.iter().map(|bay| bay.path().to_owned()).collect();
        let spare =
            self.bays.extract_if(.., |bay| !refit.paths.iter().any(|path| path == bay.path())).collect();
        self.bays.append(&mut refit.bays);
        refit.paths = paths;
        refit.bays = spare;
    }

    /// Makes a reconfiguration pending. This happens between two links, so that nothing can be written to a drive after
    /// it was found empty.
    pub(super) async fn begin_trial(&mut self, mut refit: Refit<D>) {
        match self.check_spare_drives(&refit.paths).await {
            Ok(()) => {
                self.exchange(&mut refit);
                self.trial = Some(refit);
            }
            Err(reason) => refit.refuse(reason),
        }
    }

    /// Refuses to drop a drive that holds objects. A line that was lost in an edit must not take files out of service.
    async fn check_spare_drives(&self, kept: &[String]) -> anyhow::Result<()> {
        for bay in self.bays.iter().filter(|bay| !kept.iter().any(|path| path == bay.path())) {
            let Some(drive) = bay.drive() else { continue };
            // One that cannot be listed has failed, and serves nothing anyway.
            if drive.list(None).await.is_ok_and(|page| !page.objects.is_empty()) {
                bail!(
                    "the drive {:?} still holds data; `fanfs drain {} --drive PATH` empties it",
                    bay.path(),
                    self.name
                );
            }
        }
        Ok(())
    }

    /// Keeps the pending reconfiguration, unless there is an objection. Returns whether one was pending.
    pub(super) fn end_trial(&mut self, objection: Option<&str>, workers: &Workers) -> bool {
        let Some(mut refit) = self.trial.take() else { return false };
        if objection.is_some() {
            self.exchange(&mut refit);
        }
        let verdict =
            objection.map_or(Ok(()), |reason| Err(anyhow!("cannot join with these settings: {reason}")));
        // Apart from this task, whose heartbeats must not wait for a sync.
        workers.spawn(async move {
            for bay in refit.bays {
                if let Err(error) = bay.stop().await {
                    tracing::warn!("{error:#}");
                }
            }
            let _ = refit.verdict.send(verdict);
        });
        true
    }
}
