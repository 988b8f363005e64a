//! Sends the probes that come together for one drive as one call, which costs both servers less than one for each.
//!
//! No probe waits for another's answer before it is sent, or for any time: a batch leaves as soon as its task has its
//! turn. So one object that is slow to answer holds up only those that came with it.

use std::sync::Arc;

use fanfs_control::{BATCH_MAX, DriveReply, LEASE, Link, ObjectRef, ObjectState, Probe};
use fanfs_layout::DriveId;
use fanfs_rpc::ConnectionId;
use fanfs_rt::rng::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::error::FsError;

struct Asker {
    objects: Vec<ObjectRef>,
    states: oneshot::Sender<Vec<ObjectState>>,
}

/// The askers whose batches have yet to leave. Each is a call that waits, which bounds them.
type Waiting = HashMap<(ConnectionId, DriveId), Vec<Asker>>;

#[derive(Default)]
pub struct Batches(Arc<Mutex<Waiting>>);

enum Failure {
    /// The drive has given an error, for which any one of the objects may be to blame.
    Refused,
    Unanswered,
}

async fn call(link: &Link, drive: DriveId, askers: &[Asker]) -> Result<Vec<ObjectState>, Failure> {
    let probe =
        Probe { drive, objects: askers.iter().flat_map(|asker| asker.objects.iter().copied()).collect() };
    match timeout(LEASE, link.call(&probe)).await {
        Ok(Ok(DriveReply::Objects(states))) if states.len() == probe.objects.len() => Ok(states.0),
        Ok(Ok(_)) => Err(Failure::Refused),
        _ => Err(Failure::Unanswered),
    }
}

async fn send_alone(link: &Link, drive: DriveId, asker: Asker) {
    if let Ok(states) = call(link, drive, std::slice::from_ref(&asker)).await {
        let _ = asker.states.send(states);
    }
}

/// Answers the askers, or drops those for whom there is no answer.
async fn send(link: &Link, drive: DriveId, askers: Vec<Asker>) {
    let fits = askers.iter().map(|asker| asker.objects.len()).sum::<usize>() <= BATCH_MAX;
    let outcome = if fits { call(link, drive, &askers).await } else { Err(Failure::Refused) };
    match outcome {
        Ok(states) => {
            let mut states = states.into_iter();
            for asker in askers {
                // An asker may have given up.
                let _ = asker.states.send(states.by_ref().take(asker.objects.len()).collect());
            }
        }
        Err(Failure::Refused) if askers.len() > 1 => {
            join_all(askers.into_iter().map(|asker| send_alone(link, drive, asker))).await;
        }
        Err(_) => {}
    }
}

impl Batches {
    /// Gives the states of at most [`BATCH_MAX`] objects, from a probe that is sent after this call has begun.
    pub async fn probe(
        &self,
        link: &Link,
        drive: DriveId,
        objects: Vec<ObjectRef>,
    ) -> Result<Vec<ObjectState>, FsError> {
        let ((states, answer), key) = (oneshot::channel(), (link.connection().id(), drive));
        let is_first = {
            let mut waiting = self.0.lock();
            let askers = waiting.entry(key).or_default();
            askers.push(Asker { objects, states });
            askers.len() == 1
        };
        if is_first {
            let (waiting, link) = (self.0.clone(), link.clone());
            fanfs_rt::task::spawn(async move {
                // The calls that have arrived already go first.
                tokio::task::yield_now().await;
                let askers = waiting.lock().remove(&key).unwrap_or_default();
                send(&link, drive, askers).await;
            });
        }
        answer.await.map_err(|_| FsError::Wait)
    }
}
