//! A metadata server that answers as a test tells it to.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use fanfs_control::{
    Action, Apply, Describe, DriveReply, DriveReport, FileEnd, Handler, Heartbeat, Intent, Join, JoinReply,
    Lease, Link, ObjectRef, Procedure, RemoteCopy, RemoteTrouble, Renewal,
};
use fanfs_layout::{ClusterId, DriveId, Epoch, ObjectId, Secret, Timestamp};
use fanfs_rpc::Rejection;
use fanfs_rt::clock;
use fanfs_xdr::{Decoder, Encoder, List};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::RwLock;

use super::loopback;

pub const CLUSTER: ClusterId = ClusterId([9; 16]);
pub const FLOOR: Epoch = Epoch(10);

pub fn secret() -> Secret {
    Secret::from_text(&[b's'; 32]).unwrap()
}

#[derive(Default)]
pub struct Script {
    /// Whether the server hangs up on callers.
    pub is_away: bool,
    pub secret: Option<Secret>,
    pub refusal: Option<String>,
    pub withholds_lease: bool,
    /// How far the server's clock is ahead of this machine's.
    pub clock_shift_seconds: i64,
    pub revoked_below: Epoch,
    /// The answers to `FindEnd`. With none left it is `Unknown`.
    pub ends: VecDeque<FileEnd>,
    pub remotes: BTreeMap<ObjectId, RemoteCopy>,

    pub link: Option<Link>,
    pub callers: usize,
    pub joins: Vec<Join>,
    pub heartbeats: usize,
    pub reports: Vec<DriveReport>,
    pub clock_offset_seconds: i64,
    pub end_questions: usize,
    pub troubles: Vec<RemoteTrouble>,
}

pub struct MockMds {
    pub address: SocketAddr,
    script: Mutex<Script>,
    /// No answer leaves while a test holds this for writing.
    pub silence: RwLock<()>,
}

impl MockMds {
    pub async fn start() -> Arc<Self> {
        let listener = loopback().await;
        let mds = Arc::new(Self {
            address: listener.local_addr(),
            script: Mutex::default(),
            silence: RwLock::new(()),
        });
        let handler = mds.clone();
        tokio::spawn(async move {
            loop {
                let stream = listener.accept().await;
                handler.script().callers += 1;
                let secret = handler.script().secret.clone().unwrap_or_else(secret);
                if !handler.script().is_away {
                    let _ = Link::accept(stream, &secret, handler.clone()).await;
                }
            }
        });
        mds
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock()
    }

    pub fn link(&self) -> Link {
        self.script().link.clone().unwrap()
    }

    pub async fn apply(&self, object: u64, epoch: Epoch, action: Action) -> DriveReply {
        let target = ObjectRef { object: ObjectId(object), stored_length: 0 };
        let intents = List(vec![Intent { epoch, target, action }]);
        self.link().call(&Apply { drive: DriveId(0), intents }).await.unwrap()
    }
}

impl Script {
    fn answer(
        &mut self,
        link: Link,
        procedure: Procedure,
        mut arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        match procedure {
            Procedure::Join => {
                let join: Join = arguments.get()?;
                let reply = if let Some(reason) = self.refusal.clone() {
                    JoinReply::Refused { reason }
                } else if join.drives.iter().any(|drive| drive.identity.is_none()) {
                    JoinReply::Format { cluster: CLUSTER }
                } else {
                    let drives = (0..join.drives.len() as u32).map(DriveId).collect();
                    JoinReply::Accepted { cluster: CLUSTER, floor: FLOOR, epoch: FLOOR, drives }
                };
                self.link = Some(link);
                self.joins.push(join);
                Ok(Encoder::of(&reply))
            }
            Procedure::Heartbeat => {
                let Heartbeat { drives, clock_offset_seconds } = arguments.get()?;
                self.reports = drives.0;
                self.clock_offset_seconds = clock_offset_seconds;
                self.heartbeats += 1;
                let now: Timestamp = clock::now();
                Ok(Encoder::of(&Renewal {
                    lease: if self.withholds_lease { Lease::Withheld } else { Lease::Granted },
                    now: Timestamp { seconds: now.seconds + self.clock_shift_seconds, ..now },
                    revoked_below: self.revoked_below,
                }))
            }
            Procedure::FindEnd => {
                self.end_questions += 1;
                Ok(Encoder::of(&self.ends.pop_front().unwrap_or(FileEnd::Unknown)))
            }
            Procedure::Describe => {
                Ok(Encoder::of(&self.remotes.get(&arguments.get::<Describe>()?.0).cloned()))
            }
            Procedure::RemoteTrouble => {
                self.troubles.push(arguments.get()?);
                Ok(Encoder::default())
            }
            _ => Err(Rejection::ProcedureUnavailable),
        }
    }
}

impl Handler for MockMds {
    async fn handle(
        self: Arc<Self>,
        link: Link,
        procedure: Procedure,
        arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        let answer = self.script().answer(link, procedure, arguments);
        drop(self.silence.read().await);
        answer
    }
}
