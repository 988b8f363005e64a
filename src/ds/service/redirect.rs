//! Serving a writer whose handle is out of date.
//!
//! Linux's `close` reports success after a refused WRITE, and any refusal under a write layout cancels the file's other
//! WRITEs. So a writer's handle is a right to its segment, and the object, epoch and chain in it are only a hint. When
//! the hint fails, this server asks where the segment is now, remembers the answer, and passes the call on.

use std::time::Duration;

use fanfs_control::{Directions, Purpose, Redirect, Route};
use fanfs_layout::{DataHandle, Epoch, Rights};
use fanfs_rt::Backoff;
use fanfs_xdr::nfs3::{Procedure, Results, Status};
use fanfs_xdr::{Encoder, Opaque};
use tokio::time::{Instant, sleep};

use super::detours::{Detour, Target};
use super::{Access, Caller, Nfs3Service};
use crate::chain::CHECK_INTERVAL;
use crate::disk::Disk;

/// The shortest pause between tries that fail alike. The metadata server may have yet to hear that a drive is full or
/// has failed.
const RETRY_PAUSE_MIN: Duration = Duration::from_millis(10);
const RETRY_PAUSE_MAX: Duration = Duration::from_millis(500);

/// A READ, WRITE or COMMIT that can be run with any handle to its segment.
pub(super) trait Redirectable<D: Disk>: Sync {
    const PROCEDURE: Procedure;
    /// The call's results, as another server answers it.
    type Results: Results + Send;
    type Outcome: From<Self::Results> + Send;

    fn purpose(&self) -> Purpose;

    fn arguments(&self, handle: Opaque<64>) -> Encoder;

    /// Runs the call with a handle that names one of this node's drives.
    fn run(
        &self,
        service: &Nfs3Service<D>,
        caller: &Caller,
        access: Access<D>,
    ) -> impl Future<Output = Result<Self::Outcome, Status>> + Send;

    /// Waits until the reply may hold what another server has answered.
    fn make_room_for(&self, _results: &Self::Results) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// How a call has ended, other than with a status.
pub(super) enum Served<T> {
    /// The call was run. The epoch is `lost_at`, as in [`Route`].
    Run(T, Epoch),
    /// A COMMIT had nothing left to do.
    Stable(Epoch),
    /// There is no room, no quota or no good copy.
    Failed,
}

/// Whether another route may avoid this status. The other statuses are the call's own fault, or ask the client to
/// repeat it.
fn is_curable(status: Status) -> bool {
    !matches!(status, Status::Jukebox | Status::Access | Status::Inval)
}

impl<D: Disk> Nfs3Service<D> {
    /// Runs a call with its own handle, or if that is a writer's and out of date, wherever the segment is now.
    pub(super) async fn serve<C: Redirectable<D>>(
        &self,
        call: &C,
        caller: &Caller,
        access: Access<D>,
    ) -> Result<Served<C::Outcome>, Status> {
        let handle = access.handle;
        if handle.writer.is_none() || !handle.rights.contains(Rights::CHECKED) && !self.detours.has(&handle) {
            match call.run(self, caller, access).await {
                Err(status) if handle.writer.is_some() && is_curable(status) => {}
                outcome => return outcome.map(|outcome| Served::Run(outcome, Epoch::default())),
            }
        }
        // Boxed, so that its state does not enlarge the future of every call.
        Box::pin(self.redirect(call, caller, handle)).await
    }

    async fn redirect<C: Redirectable<D>>(
        &self,
        call: &C,
        caller: &Caller,
        handle: DataHandle,
    ) -> Result<Served<C::Outcome>, Status> {
        let (detour, purpose) = (self.detours.of(&handle), call.purpose());
        let _guard = match purpose {
            Purpose::Write { offset, count } => {
                let object = handle.object.unwrap_or_default();
                Some(caller.hold(detour.writing.lock(object, offset..offset + u64::from(count))).await?)
            }
            Purpose::Read | Purpose::Commit => None,
        };
        let (mut failed, mut backoff) = (None, Backoff::new(RETRY_PAUSE_MIN, RETRY_PAUSE_MAX));
        loop {
            let target = match caller.hold(self.find_target(&detour, handle, purpose, failed)).await?? {
                Ok(target) => target,
                Err(ending) => return Ok(ending),
            };
            let has_failed_before = failed.is_some();
            match self.follow(call, caller, (handle, &detour), target.handle).await {
                Err(status) if is_curable(status) => failed = Some(target),
                outcome => return outcome.map(|outcome| Served::Run(outcome, target.lost_at)),
            }
            if has_failed_before {
                caller.hold(sleep(backoff.next_pause())).await?;
            }
        }
    }

    /// The remembered target unless that has just `failed`, or else a new one, or how the call ends without one.
    async fn find_target<T>(
        &self,
        detour: &Detour,
        handle: DataHandle,
        purpose: Purpose,
        failed: Option<Target>,
    ) -> Result<Result<Target, Served<T>>, Status> {
        let session = self.lease.wait().await;
        // A route must not outlive the term of the handle that it was given for, nor the exports that allowed it.
        let is_usable = |known: &Target| {
            Some(*known) != failed
                && !session.floor.refuses(handle.epoch)
                && !session.floor.has_revoked(&handle, known.handle.epoch)
        };
        if let Some(known) = detour.target(purpose).filter(is_usable) {
            return Ok(Ok(known));
        }
        let _asking = detour.asking.lock().await;
        if let Some(known) = detour.target(purpose).filter(is_usable) {
            return Ok(Ok(known));
        }
        loop {
            match self.ask_for_directions(handle, purpose).await {
                Directions::Follow(Route { handle, is_reusable, lost_at }) => {
                    let handle = DataHandle::verify(&handle, &session.key).ok_or(Status::Jukebox)?;
                    if is_reusable {
                        detour.remember(purpose, Target { handle, lost_at });
                    }
                    return Ok(Ok(Target { handle, lost_at }));
                }
                Directions::Stable { lost_at } => return Ok(Err(Served::Stable(lost_at))),
                Directions::Failed => return Ok(Err(Served::Failed)),
                Directions::Refused => return Err(Status::Stale),
                Directions::Later => sleep(RETRY_PAUSE_MIN).await,
            }
        }
    }

    async fn ask_for_directions(&self, handle: DataHandle, purpose: Purpose) -> Directions {
        let session = self.lease.wait().await;
        self.metrics.redirects.inc();
        session
            .ask(&Redirect { handle: handle.sign(&session.key), purpose })
            .await
            .unwrap_or(Directions::Later)
    }

    /// Whether the segment has another chain than `target`, or none. Then `target` is fenced, so a call to it that is
    /// given up cannot land later.
    async fn is_superseded(
        &self,
        (own, detour): (DataHandle, &Detour),
        target: DataHandle,
        purpose: Purpose,
    ) -> bool {
        let mut last_check = detour.last_check.lock().await;
        if let Some((.., answer)) =
            last_check.filter(|&(checked, at, _)| checked == target && at.elapsed() < CHECK_INTERVAL)
        {
            return answer;
        }
        let answer = match self.ask_for_directions(own, purpose).await {
            Directions::Follow(route) => DataHandle::verify(&route.handle, &self.lease.wait().await.key)
                .is_some_and(|new| (new.object, new.drive) != (target.object, target.drive)),
            Directions::Stable { .. } | Directions::Refused => true,
            Directions::Later | Directions::Failed => false,
        };
        *last_check = Some((target, Instant::now(), answer));
        answer
    }

    async fn follow<C: Redirectable<D>>(
        &self,
        call: &C,
        caller: &Caller,
        (own, detour): (DataHandle, &Detour),
        target: DataHandle,
    ) -> Result<C::Outcome, Status> {
        let access = Access { session: self.session(caller).await?, handle: target };
        if access.session.drives.contains_key(&target.drive) {
            return call.run(self, caller, access).await;
        }
        let is_superseded = || self.is_superseded((own, detour), target, call.purpose());
        let arguments = |handle| call.arguments(handle);
        let hop = (own.drive, &target);
        let results: C::Results = self
            .hops
            .pass_on((caller, &access.session), hop, (C::PROCEDURE, arguments), is_superseded)
            .await?;
        call.make_room_for(&results).await;
        Ok(results.into())
    }
}
