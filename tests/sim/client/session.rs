//! Calls to the metadata server. They outlast lost connections and restarts, and never give up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fanfs_mds::harness::{Client, NFS_ADDRESS, Request, Results, SECOND, bytes, claiming, limits};
use fanfs_rpc::{Connection, Credential, Target};
use fanfs_xdr::nfs4::*;
use fanfs_xdr::rpc::AuthSys;
use fanfs_xdr::{List, Opaque};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use super::opens::Phase;
use super::{Machine, locking};
use crate::cluster::LEASE;
use crate::network;

/// The shortest of Linux's pauses after DELAY, GRACE or RECALLCONFLICT.
const PAUSE_MIN: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(15);
const PRIVILEGED_PORT: u16 = 700;

/// The pauses of one call that is told to try again.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(PAUSE_MIN)
    }
}

impl Backoff {
    pub async fn wait(&mut self) {
        sleep(self.0).await;
        self.0 = PAUSE_MAX.min(self.0 * 2);
    }
}

/// The next SEQUENCE of each idle slot. The last is used first, so that low slots are, as by Linux.
struct Session {
    id: SessionId,
    slots: Mutex<Vec<SequenceArgs>>,
    /// The calls that have no reply yet, by slot.
    unanswered: Mutex<BTreeMap<u32, Request>>,
}

#[derive(Default)]
pub struct Link {
    /// The connection, which is bound to the session if there is one.
    connection: Option<Connection>,
    session: Option<Arc<Session>>,
    session_count: u64,
}

/// Sends a request, and returns `None` if the connection is lost.
async fn transmit(connection: &Connection, request: &Request) -> Option<Results> {
    let root = AuthSys { stamp: 0, machine: Opaque::default(), uid: 0, gid: 0, gids: List::default() };
    let (procedure, credential) = (Procedure::Compound as u32, Credential::Sys(root));
    let target = Target { program: PROGRAM, version: VERSION, procedure, credential };
    connection.call(&target, request.encode()).await.ok().map(Results::new)
}

async fn alone<O: Operation>(connection: &Connection, arguments: O) -> Option<O::Ok> {
    transmit(connection, &Request::of(arguments)).await?.take::<O>().ok()
}

impl Machine {
    /// The results that follow SEQUENCE's. `request` is asked again for each try.
    pub(super) async fn call(self: &Arc<Self>, request: impl Fn() -> Request) -> Results {
        let mut pause = Backoff::default();
        loop {
            let results = self.call_once(&request).await;
            if !matches!(results.status, Status::Delay | Status::Grace) {
                return results;
            }
            debug!("{:?} is told {:?}", self.host, results.status);
            pause.wait().await;
        }
    }

    /// Sends a request until it has been run and answered.
    pub(super) async fn call_once(self: &Arc<Self>, request: impl Fn() -> Request) -> Results {
        loop {
            let session = self.connect().await.1;
            match self.send(&session, &request()).await {
                Some(results) if results.status != Status::RetryUncachedRep => return results,
                _ => {}
            }
        }
    }

    /// Sends the same call on the same slot until it is answered. `None` if the session ends first.
    async fn send(self: &Arc<Self>, session: &Arc<Session>, request: &Request) -> Option<Results> {
        let slot = loop {
            let slot = session.slots.lock().pop();
            match slot {
                Some(slot) => break slot,
                None if self.connect().await.1.id != session.id => return None,
                None => sleep(PAUSE_MIN).await,
            }
        };
        let request = Request::of(slot).then_all(request);
        let call = (session.id, slot.slot, slot.sequence);
        self.awaited_calls.lock().insert(call);
        session.unanswered.lock().insert(slot.slot, request.clone());
        loop {
            let (connection, _) = Some(self.connect().await).filter(|(_, now)| now.id == session.id)?;
            let Some(mut results) = transmit(&connection, &request).await else { continue };
            match results.take::<SequenceArgs>() {
                Ok(_) | Err(Status::RetryUncachedRep) => {
                    self.awaited_calls.lock().remove(&call);
                    session.unanswered.lock().remove(&slot.slot);
                    session.slots.lock().push(SequenceArgs { sequence: slot.sequence + 1, ..slot });
                    return Some(results);
                }
                // The first transmission is still being worked on.
                Err(Status::Delay) => sleep(PAUSE_MIN).await,
                Err(Status::BadSession) => connection.close(),
                Err(status) => panic!("SEQUENCE gave {status:?}"),
            }
        }
    }

    pub(super) async fn session_count(&self) -> u64 {
        self.link.lock().await.session_count
    }

    async fn connect(self: &Arc<Self>) -> (Connection, Arc<Session>) {
        let link = &mut *self.link.lock().await;
        loop {
            if let Some(ready) =
                link.connection.clone().filter(|it| !it.is_closed()).zip(link.session.clone())
            {
                return ready;
            }
            link.connection = Box::pin(self.reconnect(link)).await;
            if link.connection.is_none() {
                sleep(SECOND / 2).await;
            }
        }
    }

    async fn reconnect(self: &Arc<Self>, link: &mut Link) -> Option<Connection> {
        let stream = network().dial(self.host.at(PRIVILEGED_PORT), NFS_ADDRESS).await.ok()?;
        let connection = Connection::start(stream, self.clone(), limits());
        if let Some(session) = &link.session {
            let bind = BindConnToSessionArgs {
                session: session.id,
                channels: ChannelsAsked::ForeOrBoth,
                rdma: false,
            };
            match transmit(&connection, &Request::of(bind)).await?.status {
                Status::Ok => return Some(connection),
                status => assert_eq!(status, Status::BadSession),
            }
            // Linux sends every call again on a new connection, and has their replies before it replaces the session.
            let unanswered = session.unanswered.lock().clone();
            for request in unanswered.values() {
                assert_eq!(transmit(&connection, request).await?.status, Status::BadSession);
            }
        }
        link.session = None;
        self.awaited_calls.lock().clear();
        link.session_count += 1;
        link.session = self.establish(&connection).await.map(Arc::new);
        if link.session.is_none() {
            connection.close();
        }
        Some(connection).filter(|connection| !connection.is_closed())
    }

    /// Makes a session, and reclaims opens and locks. Layouts are never reclaimed.
    async fn establish(&self, connection: &Connection) -> Option<Session> {
        let identity = ExchangeIdArgs {
            verifier: Verifier::default(),
            owner: Opaque(bytes(&self.host.name())),
            flags: ExchangeIdFlags::USE_PNFS_MDS,
            state_protect: StateProtectArgs::None,
            implementation: None,
        };
        let ExchangeIdOk { client, sequence, flags, .. } = alone(connection, identity).await?;
        let created = alone(connection, Client::session_request(client, sequence)).await?;
        let (session, highest_slot) = (created.session, created.fore.requests_max - 1);
        info!("{:?} has a new session: {flags:?}", self.host);
        let first = |slot| SequenceArgs { session, sequence: 1, slot, highest_slot, cache_this: false };
        let mut slots: Vec<_> = (0..=highest_slot).map(first).collect();
        let mut reclaim = async |request: Request| {
            let mut results = transmit(connection, &Request::of(slots[0]).then_all(&request)).await?;
            results.take::<SequenceArgs>().ok()?;
            slots[0].sequence += 1;
            Some(results)
        };
        let files: Vec<_> = self.open_files.lock().values().cloned().collect();
        for file in files {
            file.layouts.lock().forget();
            file.pages.forget_verifiers();
            let opens = file.opens.lock().clone();
            let mut is_reclaimed = false;
            for open in opens {
                let claim = claiming(Claim::Previous(DelegationType::None), open.access);
                let claim = OpenArgs { owner: open.owner.clone(), ..claim };
                let results = reclaim(Request::at(&file.handle).then(claim)).await?;
                match results.after_handle().and_then(|mut results| results.take::<OpenArgs>()) {
                    Ok(opened) => file.change_open(&open.owner, |open| open.stateid = opened.stateid),
                    // An earlier try got to its end, but lost the last reply.
                    Err(Status::NoGrace) if flags.contains(ExchangeIdFlags::CONFIRMED_R) => continue,
                    Err(Status::Stale) if open.phase == Phase::Closing => continue,
                    Err(status) => panic!("{:?} cannot reclaim an open: {status:?}", self.host),
                }
                is_reclaimed = true;
            }
            if is_reclaimed && file.is_locked() {
                let results = reclaim(Request::at(&file.handle).then(locking(file.stateid(), true))).await?;
                *file.lock.lock() = Some(results.after_handle().unwrap().take::<LockArgs>().unwrap().0);
            }
        }
        reclaim(Request::of(ReclaimCompleteArgs { one_fs: false })).await?;
        Some(Session {
            id: session,
            slots: Vec::from_iter(slots.into_iter().rev()).into(),
            unanswered: Mutex::default(),
        })
    }

    /// Renews the lease. It also connects again as soon as the connection is lost, for the sake of the back channel.
    pub(super) async fn keep_lease(self: Arc<Self>) {
        loop {
            let connection = self.connect().await.0;
            if timeout(LEASE / 3, connection.closed()).await.is_err() {
                self.call(Request::default).await;
            }
        }
    }
}
