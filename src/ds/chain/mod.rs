//! Chain replication: each drive of a handle stores a WRITE or COMMIT and passes it on to the next.
//!
//! A call is answered only once every drive has answered it, so any one copy holds all that was
//! acknowledged. The verifier combines those of all, so a restart of any has the client write again.
//!
//! A call that cannot be passed on is held, not failed: Linux does not retry a refused WRITE within
//! `close`. The metadata server ends the wait, by recalling the layout and fencing the chain.

mod hops;
mod ranges;

use std::time::Duration;

use tokio::time::{Instant, sleep};

pub use self::hops::Hops;
pub use self::ranges::RangeLocks;
use super::disk::Disk;
use super::service::Access;
use crate::control::{Complaint, call_nfs3};
use crate::layout::DataHandle;
use crate::rpc::Connection;
use crate::xdr::nfs3::{Procedure, Reply, Results, Status};
use crate::xdr::{Encoder, Opaque};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// After this long without an answer it is worth asking whether one can still come.
const SUSPICION_AFTER: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Ends a connection that is stuck although its peer takes new ones.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(30);

pub fn combined(ours: [u8; 8], theirs: [u8; 8]) -> [u8; 8] {
    std::array::from_fn(|at| ours[at] ^ theirs[at])
}

impl Hops {
    /// The next drive's answer, or `None` at the end of the chain. `arguments` gets that drive's handle.
    ///
    /// When this returns, the call can no longer overtake a later one: it is answered, its connection is
    /// closed, or its handle is fenced.
    pub async fn forward<D: Disk, T: Results>(
        &self,
        (caller, access): (&Connection, &Access<D>),
        procedure: Procedure,
        arguments: impl Fn(Opaque<64>) -> Encoder,
    ) -> Result<Option<T>, Status> {
        let (Some(next), Some(object)) = (access.handle.forwarded(), access.handle.object) else {
            return Ok(None);
        };
        let signed = Opaque(next.sign(&access.session.key));
        let mut suspect_at = Instant::now() + SUSPICION_AFTER;
        loop {
            if let Some(Reply(results)) =
                self.attempt(access, &next, procedure, arguments(signed.clone())).await
            {
                if results.as_ref().is_err_and(|&status| status == Status::Stale) {
                    // Perhaps the drive has moved to another node.
                    self.forget(next.drive);
                }
                return results.map(Some);
            }
            self.forget(next.drive);
            if Instant::now() >= suspect_at {
                let complaint = Complaint::Unreachable { object, from: access.handle.drive, to: next.drive };
                access.session.complain(complaint).await;
                suspect_at = Instant::now() + SUSPICION_AFTER;
            }
            if access.is_fenced() || caller.is_closed() {
                return Err(Status::Stale);
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn attempt<D: Disk, T: Results>(
        &self,
        access: &Access<D>,
        next: &DataHandle,
        procedure: Procedure,
        arguments: Encoder,
    ) -> Option<Reply<T>> {
        let began = Instant::now();
        let connection = self.connection(next.drive, next.followers.iter().count()).await?;
        let fenced = async {
            sleep(SUSPICION_AFTER).await;
            while !access.is_fenced() {
                sleep(CHECK_INTERVAL).await;
            }
        };
        let silent = async {
            sleep(SUSPICION_AFTER).await;
            while began.elapsed() < ANSWER_TIME_MAX && self.is_alive(connection.peer()).await {
                sleep(SUSPICION_AFTER).await;
            }
        };
        tokio::select! {
            biased;
            results = call_nfs3(&connection, procedure, arguments) => results?.get().ok(),
            () = fenced => Some(Reply(Err(Status::Stale))),
            () = silent => {
                connection.close();
                None
            }
        }
    }
}
