//! Joins the metadata server, keeps the lease, and joins again whenever the link is lost.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use fanfs_control::{
    Advertised, HEARTBEAT_INTERVAL, Heartbeat, Join, JoinReply, LEASE, Lease, Link, LinkError, Renewal,
    Request, locate,
};
use fanfs_layout::{ClusterId, DriveId, HandleKey, Secret, Tier};
use fanfs_rt::Backoff;
use futures_util::future::{join_all, try_join_all};
use ipnet::IpNet;
use tokio::net::lookup_host;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::chain::Hops;
use super::clock::ClusterClock;
use super::control_handler::ControlHandler;
use super::disk::Disk;
use super::drive_slot::DriveSlot;
use super::engine::Workers;
use super::reads::ReadLog;
use super::reconfiguration::Reconfiguration;
use super::remote::Gateway;
use super::session::{Floor, LeaseKeeper, Questions, Session};

const REDIAL_PAUSE_MIN: Duration = Duration::from_millis(100);
const REDIAL_PAUSE_MAX: Duration = Duration::from_millis(500);
/// How long to look for the active metadata server. It is short, so that one that hangs does not keep this node from
/// its successor for a whole lease.
const LOCATE_TIMEOUT: Duration = Duration::from_secs(1);
const WITHHELD_PAUSE: Duration = Duration::from_millis(50);

pub struct Membership<D: Disk> {
    pub name: String,
    pub failure_domain: String,
    pub tier: Tier,
    pub local_clients: Vec<IpNet>,
    pub hops: Arc<Hops>,
    pub gateway: Arc<Gateway>,
    pub secret: Secret,
    pub address: Advertised,
    pub other_addresses: Vec<SocketAddr>,
    pub is_beside_metadata: bool,
    pub targets: Vec<String>,
    pub slots: Vec<DriveSlot<D>>,
    /// Is notified when a drive's condition changes.
    pub changed: Arc<Notify>,
    pub clock: Arc<ClusterClock>,
    pub lease: Arc<LeaseKeeper<D>>,
    /// The handler of the latest link.
    pub handler: Arc<ControlHandler<D>>,
    pub has_joined: bool,
    pub reconfigurations: mpsc::Receiver<Reconfiguration<D>>,
    /// A reconfiguration that is pending until a join has settled whether it stays.
    pub pending: Option<Reconfiguration<D>>,
}

/// How an attempt to join ended.
enum Ending {
    /// The join had succeeded, and the link was lost later.
    Left(String),
    /// No metadata server took the join. Trying again may help.
    Unreachable(String),
    /// The join was refused, and it takes an admin to change that.
    Refused(String),
}

/// Why a link that had joined is of no more use.
enum Parting<D: Disk> {
    Lost(String),
    Reconfiguration(Reconfiguration<D>),
}

impl<D: Disk> Membership<D> {
    /// Keeps the node joined. Returns only if the first join is refused, or a drive cannot be formatted.
    pub async fn run(&mut self, workers: &Workers) -> anyhow::Result<Infallible> {
        let mut backoff = Backoff::new(REDIAL_PAUSE_MIN, REDIAL_PAUSE_MAX);
        let mut last_complaints = HashMap::new();
        loop {
            for target in locate(&self.targets, &self.secret, LOCATE_TIMEOUT).await {
                let complaint = match self.attempt(&target, workers).await? {
                    Ending::Left(reason) => {
                        tracing::warn!("lost the metadata server at {target:?}: {reason}; holding requests");
                        backoff.reset();
                        last_complaints.clear();
                        continue;
                    }
                    Ending::Refused(reason) if !self.has_joined => {
                        return Err(anyhow!("cannot join {target:?}: {reason}"));
                    }
                    Ending::Refused(reason) | Ending::Unreachable(reason) => reason,
                };
                if last_complaints.get(&target) != Some(&complaint) {
                    tracing::warn!("cannot join {target:?} yet: {complaint}; trying on");
                    last_complaints.insert(target, complaint);
                }
            }
            if let Ok(change) = self.reconfigurations.try_recv() {
                change.refuse(anyhow!(
                    "the data server's settings can change only while it has joined a metadata server"
                ));
            }
            sleep(backoff.next_pause()).await;
        }
    }

    /// Tries each address that `target` has now.
    async fn attempt(&mut self, target: &str, workers: &Workers) -> anyhow::Result<Ending> {
        let addresses: Vec<SocketAddr> = match lookup_host(target).await {
            Ok(addresses) => addresses.collect(),
            Err(error) => return Ok(Ending::Unreachable(error.to_string())),
        };
        let mut ending = Ending::Unreachable("the name has no address".into());
        for address in addresses {
            ending = loop {
                let joined = self.join(address, workers).await;
                self.leave().await;
                let objection = match &joined {
                    Ok(None) => continue,
                    Ok(Some(
                        Ending::Left(reason) | Ending::Unreachable(reason) | Ending::Refused(reason),
                    )) => reason.clone(),
                    Err(error) => format!("{error:#}"),
                };
                if !self.end_reconfiguration(Some(&objection), workers)
                    && let Some(ending) = joined?
                {
                    break ending;
                }
            };
            if !matches!(ending, Ending::Unreachable(_)) {
                break;
            }
        }
        Ok(ending)
    }

    /// Ends what the last link began, so that none of it can run after the next link's work.
    pub async fn leave(&self) {
        self.lease.revoke();
        self.handler.finish().await;
    }

    /// Runs one link for its whole life. Returns `None` if the node has changed, and the next link is to follow at
    /// once.
    async fn join(&mut self, address: SocketAddr, workers: &Workers) -> anyhow::Result<Option<Ending>> {
        self.handler = Arc::default();
        let link = match Link::connect(address, &self.secret, self.handler.clone()).await {
            Ok(link) => link,
            Err(error @ (LinkError::WrongSecret | LinkError::Version { .. })) => {
                return Ok(Some(Ending::Refused(error.to_string())));
            }
            Err(error) => return Ok(Some(Ending::Unreachable(error.to_string()))),
        };
        let _close = link.connection().clone().close_on_drop();
        // Not before: a server with a wrong secret must change nothing.
        self.start_drives(workers).await;
        self.handler.set_metadata(self.slots.iter().filter_map(DriveSlot::metadata).collect());
        let join = Join {
            name: self.name.clone(),
            address: self.address,
            other_addresses: self.other_addresses.iter().copied().collect(),
            is_beside_metadata: self.is_beside_metadata,
            failure_domain: self.failure_domain.clone(),
            tier: self.tier.clone(),
            local_clients: self.local_clients.iter().copied().collect(),
            drives: self.slots.iter().map(DriveSlot::joining).collect(),
        };
        let mut reply = call(&link, &join).await;
        // Asking again shows whether `recover` is still there.
        while reply == Ok(JoinReply::Recovering) {
            let _ = timeout(HEARTBEAT_INTERVAL, link.connection().closed()).await;
            reply = call(&link, &join).await;
        }
        let ending = match reply {
            Err(reason) | Ok(JoinReply::Standby { reason }) => Ending::Unreachable(reason),
            Ok(JoinReply::Refused { reason }) => Ending::Refused(reason.replace(char::is_control, " ")),
            Ok(JoinReply::Format { cluster }) if self.slots.iter().any(DriveSlot::is_blank) => {
                link.connection().close();
                try_join_all(
                    self.slots.iter_mut().filter(|slot| slot.is_blank()).map(|slot| slot.format(cluster)),
                )
                .await?;
                self.start_drives(workers).await;
                return Ok(None);
            }
            Ok(JoinReply::Accepted { cluster, floor, epoch, drives: ids }) if self.fits(cluster, &ids) => {
                let drives = ids
                    .iter()
                    .copied()
                    .zip(self.slots.iter().filter_map(DriveSlot::drive).cloned())
                    .collect();
                let write_floors = ids
                    .iter()
                    .copied()
                    .zip(self.slots.iter_mut().map(|slot| slot.note_joined(epoch)))
                    .collect();
                let session = Arc::new(Session {
                    link,
                    questions: Questions::default(),
                    introductions: Default::default(),
                    write_floors,
                    key: HandleKey::new(&self.secret, cluster),
                    floor: Floor::new(floor),
                    recorder: Arc::default(),
                    gateway: self.gateway.clone(),
                    reads: ReadLog::new(self.clock.clone()),
                    drives,
                });
                self.handler.begin(session.clone());
                self.hops.note_joined(session.link.clone());
                tracing::info!("joined the metadata server at {address}");
                self.has_joined = true;
                self.end_reconfiguration(None, workers);
                let parting = tokio::select! {
                    biased;
                    parting = self.keep_lease(session.clone(), &ids) => parting,
                    never = session.reads.report(&session.link) => match never {},
                };
                match parting {
                    Parting::Lost(reason) => Ending::Left(reason),
                    Parting::Reconfiguration(change) => {
                        session.link.connection().close();
                        self.leave().await;
                        self.begin_reconfiguration(change).await;
                        return Ok(None);
                    }
                }
            }
            Ok(_) => Ending::Refused("the answer does not fit this node's drives".into()),
        };
        Ok(Some(ending))
    }

    async fn start_drives(&mut self, workers: &Workers) {
        join_all(self.slots.iter_mut().map(|slot| slot.start(workers))).await;
    }

    fn fits(&self, cluster: ClusterId, ids: &[DriveId]) -> bool {
        let belongs =
            |slot: &DriveSlot<D>| slot.drive().is_some_and(|drive| drive.identity().cluster == cluster);
        ids.len() == self.slots.len() && self.slots.iter().all(belongs)
    }

    async fn keep_lease(&mut self, session: Arc<Session<D>>, ids: &[DriveId]) -> Parting<D> {
        loop {
            if self.slots.iter().any(DriveSlot::can_reattach) {
                return Parting::Lost("this node joins anew, with a drive that answers again".into());
            }
            let drives = self.slots.iter().zip(ids).filter_map(|(slot, &id)| slot.report(id)).collect();
            let heartbeat = Heartbeat { drives, clock_offset_seconds: self.clock.own_offset_seconds() };
            // The metadata server counts from later than this, so the lease ends here first.
            let (sent_at, asked) = (Instant::now(), std::time::Instant::now());
            let Renewal { lease, now, revoked_below } = match call(&session.link, &heartbeat).await {
                Ok(renewal) => renewal,
                Err(reason) => return Parting::Lost(reason),
            };
            self.clock.correct(now, asked, std::time::Instant::now());
            session.floor.revoke_below(revoked_below);
            let pause = match lease {
                Lease::Granted => {
                    self.lease.grant(session.clone(), sent_at + LEASE);
                    HEARTBEAT_INTERVAL
                }
                Lease::Withheld => {
                    self.lease.revoke();
                    WITHHELD_PAUSE
                }
            };
            tokio::select! {
                biased;
                () = sleep_until(sent_at + pause) => {}
                () = self.changed.notified() => {}
                () = session.link.connection().closed() => return Parting::Lost("the link was closed".into()),
                Some(change) = self.reconfigurations.recv() => return Parting::Reconfiguration(change),
            }
        }
    }
}

async fn call<R: Request>(link: &Link, request: &R) -> Result<R::Reply, String> {
    match timeout(LEASE, link.call(request)).await {
        Ok(reply) => reply.map_err(|error| error.to_string()),
        Err(_) => Err(format!("no answer within {} s", LEASE.as_secs())),
    }
}
