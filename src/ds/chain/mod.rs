//! Chain replication: each drive of a handle stores a WRITE or COMMIT and passes it on to the next.
//!
//! A call is answered only once every drive has answered it, so any one copy holds all that was acknowledged. A call
//! that cannot be passed on is held. The metadata server ends the wait by fencing the chain, and the node that the
//! client called then takes the call to the new one.

mod hops;
mod ranges;

use std::time::Duration;

use fanfs_control::{Complaint, call_nfs3};
use fanfs_layout::{DataHandle, DriveId};
use fanfs_xdr::nfs3::{Procedure, Reply, Results, Status};
use fanfs_xdr::{Encoder, Opaque};
use tokio::time::{Instant, sleep};

pub use self::hops::Hops;
pub use self::ranges::RangeLocks;
use super::disk::Disk;
use super::service::{Access, Caller};
use super::session::Session;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long a call goes without an answer before it is worth asking whether one can still come.
const SUSPICION_AFTER: Duration = Duration::from_secs(2);
/// How often a call without an answer asks whether its chain has been replaced.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(400);
/// How long a call may take before its connection is ended, as stuck although its peer takes new ones. A peer answers
/// within 20 s.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(30);

impl Hops {
    /// Passes a call on, and returns the next drive's answer, or `None` at the end of the chain. `arguments` gets that
    /// drive's handle.
    pub async fn forward<D: Disk, T: Results>(
        &self,
        (caller, access): (&Caller, &Access<D>),
        procedure: Procedure,
        arguments: impl Fn(Opaque<64>) -> Encoder,
    ) -> Result<Option<T>, Status> {
        let (Some(next), Some(object)) = (access.handle.forwarded(), access.handle.object) else {
            return Ok(None);
        };
        let is_fenced = || async {
            if !access.is_fenced() && self.stalls.is_due(object) {
                access.session.complain(Complaint::Stalled { object }).await;
            }
            access.is_fenced()
        };
        let hop = (access.handle.drive, &next);
        self.pass_on((caller, &access.session), hop, (procedure, arguments), is_fenced).await.map(Some)
    }

    /// Has the node of `next` run a call, which is given up as stale once `is_fenced`.
    ///
    /// When this returns, the call can no longer overtake a later one: it is answered, its connection is
    /// closed, or its handle is fenced.
    pub async fn pass_on<D: Disk, T: Results, F: Future<Output = bool>>(
        &self,
        (caller, session): (&Caller, &Session<D>),
        (from, next): (DriveId, &DataHandle),
        (procedure, arguments): (Procedure, impl Fn(Opaque<64>) -> Encoder),
        is_fenced: impl Fn() -> F,
    ) -> Result<T, Status> {
        let signed = Opaque(next.sign(&session.key));
        let attempts = async {
            let mut suspect_at = Instant::now() + SUSPICION_AFTER;
            loop {
                let answer = self.attempt(next, procedure, arguments(signed.clone())).await;
                if answer.as_ref().is_none_or(|Reply(results)| matches!(results, Err(Status::Stale))) {
                    // Perhaps the drive has moved to another node.
                    self.forget(next.drive);
                }
                if let Some(Reply(results)) = answer {
                    return results;
                }
                if Instant::now() >= suspect_at {
                    session
                        .complain(Complaint::Unreachable { object: next.object, from, to: next.drive })
                        .await;
                    suspect_at = Instant::now() + SUSPICION_AFTER;
                }
                caller.hold(sleep(RETRY_PAUSE)).await?;
            }
        };
        let fenced = async {
            loop {
                sleep(CHECK_INTERVAL).await;
                if Box::pin(is_fenced()).await {
                    return Err(Status::Stale);
                }
            }
        };
        tokio::select! {
            biased;
            results = attempts => results,
            results = fenced => results,
        }
    }

    async fn attempt<T: Results>(
        &self,
        next: &DataHandle,
        procedure: Procedure,
        arguments: Encoder,
    ) -> Option<Reply<T>> {
        let began = Instant::now();
        let connection = self.connection(next.drive, next.followers.iter().count()).await?;
        let silent = async {
            sleep(SUSPICION_AFTER).await;
            while began.elapsed() < ANSWER_TIME_MAX && self.is_alive(connection.peer()).await {
                sleep(SUSPICION_AFTER).await;
            }
        };
        tokio::select! {
            biased;
            results = call_nfs3(&connection, procedure, arguments) => results?.get().ok(),
            () = silent => {
                connection.close();
                None
            }
        }
    }
}
