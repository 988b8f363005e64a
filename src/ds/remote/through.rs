//! Reading through a handle that names an object's remote copy.
//!
//! The metadata server fences the handle's drive before the object changes. So the caller checks that fence
//! once it has the bytes, and a description is kept until a read by it fails.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::{Describe, Link, RemoteFault, RemoteTrouble};
use fanfs_layout::{Epoch, ObjectId};
use fanfs_rpc::LogLimit;
use fanfs_rt::task;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::permits::Queue;
use super::{Gateway, Remote, name, take};
use crate::drive::Ticket;

/// How long a READ waits for a remote copy: well below the time after which clients and pulling data servers give up on
/// a connection.
const HOLD_FOR: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const DESCRIPTIONS_MAX: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// The object has no remote copy any more.
    Stale,
    /// The copy is bad, and the metadata server has been told.
    Bad,
    /// The bytes have not arrived yet. Ask again.
    Later,
}

struct Description {
    remote: Remote,
    reports: LogLimit,
}

pub struct Descriptions(Mutex<LruCache<(ObjectId, Epoch), Arc<Description>>>);

impl Default for Descriptions {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(DESCRIPTIONS_MAX)))
    }
}

/// What a read found.
pub struct Piece {
    /// The bytes, which are short where the object ends.
    pub data: Bytes,
    /// Pays for `data`, until the reply has room of its own.
    _room: OwnedSemaphorePermit,
}

pub struct Reading<'a> {
    pub gateway: &'a Arc<Gateway>,
    pub link: &'a Link,
    /// Where the call came from.
    pub caller: SocketAddr,
    pub ticket: Ticket,
}

impl Reading<'_> {
    pub async fn object_length(&self) -> Result<u64, Miss> {
        Ok(self.describe(Instant::now() + HOLD_FOR).await?.remote.copy.length)
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Piece, Miss> {
        let (permits, deadline) = (&self.gateway.permits, Instant::now() + HOLD_FOR);
        let _permit = permits.take([Queue::Reads, Queue::ReadsOn(self.caller)]).ok_or(Miss::Later)?;
        let mut described = self.describe(deadline).await?;
        let source = described.remote.lane.source.clone();
        let queues = [Queue::ReadsOf(source.clone()), Queue::ReadsOfOn(source, self.caller)];
        let _permit = permits.take(queues).ok_or(Miss::Later)?;
        loop {
            let attempt = timeout_at(deadline, self.attempt(&described.remote, &range)).await;
            let slow =
                |_| RemoteFault::away("it is slow to answer").of(name(&described.remote.copy.location));
            match attempt.map_err(slow).flatten() {
                Ok(piece) => return Ok(piece),
                Err(fault @ RemoteFault::Away { .. }) => {
                    if described.reports.allows() {
                        task::spawn(self.report(fault));
                        // A reload may have moved the bucket, and the client retries with the same handle for ever.
                        described = self.describe_afresh(Instant::now() + RETRY_AFTER).await?;
                    }
                    sleep_until(deadline.min(Instant::now() + RETRY_AFTER)).await;
                    if Instant::now() >= deadline {
                        return Err(Miss::Later);
                    }
                }
                Err(fault @ (RemoteFault::Bad { .. } | RemoteFault::Refused { .. })) => {
                    // The key may have been erased for a good reason, or a new import may have renewed the stamp.
                    self.gateway.descriptions.0.lock().remove(&self.key());
                    let tried = std::mem::replace(&mut described, self.describe(deadline).await?);
                    if tried.remote.copy == described.remote.copy {
                        timeout_at(deadline, self.report(fault)).await.map_err(|_| Miss::Later)?;
                        return Err(Miss::Bad);
                    }
                }
            }
        }
    }

    async fn attempt(&self, remote: &Remote, range: &Range<u64>) -> Result<Piece, RemoteFault> {
        let object_length = remote.copy.length;
        let range = range.start.min(object_length)..range.end.min(object_length);
        let _room = take(&remote.lane.reply_bytes, range.end - range.start).await;
        Ok(Piece { data: self.gateway.read(remote, range).await?, _room })
    }

    fn key(&self) -> (ObjectId, Epoch) {
        (self.ticket.object, self.ticket.epoch)
    }

    async fn describe(&self, deadline: Instant) -> Result<Arc<Description>, Miss> {
        if let Some(known) = self.gateway.descriptions.0.lock().get(&self.key()) {
            return Ok(known.clone());
        }
        self.describe_afresh(deadline).await
    }

    async fn describe_afresh(&self, deadline: Instant) -> Result<Arc<Description>, Miss> {
        let Ok(Ok(answer)) = timeout_at(deadline, self.link.call(&Describe(self.ticket.object))).await else {
            return Err(Miss::Later);
        };
        let remote = self.gateway.open(answer.ok_or(Miss::Stale)?);
        let (mut descriptions, key) = (self.gateway.descriptions.0.lock(), self.key());
        if let Some(known) = descriptions.get(&key).filter(|known| known.remote.copy == remote.copy) {
            return Ok(known.clone());
        }
        let described = Arc::new(Description { remote, reports: LogLimit::default() });
        descriptions.insert(key, described.clone());
        Ok(described)
    }

    /// Tells the metadata server of a fault. If the link is lost, the client's retry brings the matter up again.
    fn report(&self, fault: RemoteFault) -> impl Future<Output = ()> + use<> {
        let (link, object) = (self.link.clone(), self.ticket.object);
        if self.gateway.complaints.allows() {
            tracing::warn!("cannot read object {object} from {fault}");
        }
        async move { _ = link.call(&RemoteTrouble { object, fault }).await }
    }
}
