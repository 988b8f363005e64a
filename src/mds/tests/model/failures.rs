//! Steps in which time passes, clients vanish and return, and the server crashes.

use fanfs_xdr::nfs4::{Claim, DelegationType, FreeStateIdArgs, LockArgs, OpenArgs, Status};
use rand::RngExt;
use tokio::time::sleep;

use super::World;
use crate::harness::{LEASE, SECOND, claiming, locking, owner, until};

impl World {
    /// Perhaps long enough for files to be sealed.
    pub(super) async fn idle(&mut self) {
        sleep(self.random.random_range(1..8) * SECOND).await;
    }

    pub(super) async fn fall_silent(&mut self, machine: usize) {
        self.machines[machine].client.fall_silent();
        self.machines[machine].silent = true;
        sleep(LEASE + 2 * SECOND).await;
    }

    pub(super) async fn wake_one(&mut self) {
        let machine = self.random.random_range(0..self.machines.len());
        self.wake(machine).await;
    }

    pub(super) async fn wake(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        if std::mem::take(&mut machine.silent) {
            let outcome = machine.client.wake().await;
            if std::mem::take(&mut machine.expelled) {
                assert_eq!(outcome, Err(Status::BadSession));
                machine.client.remount().await;
            } else {
                outcome.unwrap();
                for stateid in std::mem::take(&mut machine.revoked) {
                    machine.client.in_session(FreeStateIdArgs(stateid)).await.unwrap();
                }
                self.seen.insert("courtesy".to_owned());
            }
        }
    }

    pub(super) async fn reboot(&mut self, machine: usize) {
        self.machines[machine].client.reboot();
        self.machines[machine].client.remount().await;
        self.drop_state_of(machine);
    }

    /// Perhaps twice, the second time when only one client has reclaimed.
    pub(super) async fn crash(&mut self) {
        let (silent, awake): (Vec<_>, Vec<_>) =
            (0..self.machines.len()).partition(|&index| self.machines[index].silent);
        for machine in silent {
            self.machines[machine].expelled = true;
            self.drop_state_of(machine);
        }
        if self.random.random_ratio(1, 4) {
            self.cluster.restart().await;
            self.reclaim(awake[0]).await;
        }
        self.cluster.restart().await;
        for machine in awake {
            self.reclaim(machine).await;
        }
        self.cluster.grace_ends().await;
        until("no file is in doubt", || self.cluster.count("doubts") == 0).await;
    }

    /// A delegation without an open is given up.
    async fn reclaim(&mut self, machine: usize) {
        let client = self.machines[machine].client.clone();
        let delegations = client.memory().delegations.clone();
        client.establish().await.unwrap();
        for (key, open) in self.opens.iter_mut().filter(|(key, _)| key.machine == machine) {
            let delegation = match delegations.get(&open.file.handle) {
                Some(held) if !held.write => DelegationType::Read,
                Some(_) if open.writes() => DelegationType::Write,
                _ => DelegationType::None,
            };
            let claim = claiming(Claim::Previous(delegation), open.access);
            let arguments = OpenArgs { deny: open.deny, owner: owner(key.owner), ..claim };
            (open.file, open.lock_stateid) = (client.open(&open.file.handle, arguments).await.unwrap(), None);
            self.seen.extend(open.file.delegation.map(|_| "reclaimed delegation".to_owned()));
            for (offset, kind) in (0..).zip(open.locks).filter_map(|(offset, kind)| Some((offset, kind?))) {
                let lock = LockArgs { reclaim: true, ..locking(&open.file, key.owner, kind, offset, 1) };
                open.lock_stateid = Some(client.at(&open.file.handle, lock).await.unwrap().0);
                self.seen.insert("reclaimed lock".to_owned());
            }
        }
        client.complete_reclaim().await;
    }
}
