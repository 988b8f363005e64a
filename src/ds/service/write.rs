//! WRITE and COMMIT, on this drive and along the chain at once.

use std::sync::Arc;
use std::time::Duration;

use fanfs_control::{Complaint, Purpose, TRANSFER_BYTES_MAX};
use fanfs_layout::{DataHandle, Epoch, Rights};
use fanfs_xdr::nfs3::{CommitArgs, CommitOk, Procedure, Stability, Status, Wcc, WriteArgs, WriteOk};
use fanfs_xdr::{Encoder, Opaque};
use tokio::time::sleep;

use super::redirect::{Redirectable, Served};
use super::{Access, Caller, Nfs3Service};
use crate::disk::Disk;
use crate::drive::{Drive, DriveError, Persistence, Ticket};

/// The pause between tries while a drive is at its limit of open objects, and the metadata server seals some.
const SATURATED_PAUSE: Duration = Duration::from_millis(50);

/// The result of a WRITE: the stability that its bytes have reached on every copy.
pub(super) struct Written(Stability);

impl From<WriteOk> for Written {
    fn from(results: WriteOk) -> Self {
        Self(results.committed)
    }
}

/// The result of a COMMIT: every copy has synced.
pub(super) struct Committed;

impl From<CommitOk> for Committed {
    fn from(_: CommitOk) -> Self {
        Self
    }
}

async fn store<D: Disk>(
    (drive, ticket): (&Drive<D>, Ticket),
    caller: &Caller,
    offset: u64,
    arguments: &WriteArgs,
) -> Result<Persistence, DriveError> {
    let asked =
        if arguments.stable == Stability::Unstable { Persistence::Unstable } else { Persistence::Stable };
    let ticket = Ticket { deadline: Some(caller.deadline), ..ticket };
    loop {
        match drive.write(ticket, offset, arguments.data.clone(), asked).await {
            Err(DriveError::Saturated) => {
                caller.hold(sleep(SATURATED_PAUSE)).await.map_err(|_| DriveError::Late)?
            }
            written => return written,
        }
    }
}

impl<D: Disk> Redirectable<D> for WriteArgs {
    const PROCEDURE: Procedure = Procedure::Write;
    type Results = WriteOk;
    type Outcome = Written;

    fn purpose(&self) -> Purpose {
        Purpose::Write { offset: self.offset, count: self.count }
    }

    fn arguments(&self, handle: Opaque<64>) -> Encoder {
        Encoder::of(&Self { handle, data: self.data.clone(), ..*self })
    }

    async fn run(
        &self,
        service: &Nfs3Service<D>,
        caller: &Caller,
        access: Access<D>,
    ) -> Result<Written, Status> {
        let (drive, ticket) = access.writable()?;
        let is_forwarded = access.handle.rights.contains(Rights::FORWARDED);
        let mut guard = None;
        if is_forwarded || access.handle.forwarded().is_some() {
            let range = self.offset..self.offset + u64::from(self.count);
            guard = Some(caller.hold(service.writing.lock(ticket.object, range)).await?);
            // What this drive refuses, no other should take.
            if access.is_fenced() {
                return Err(Status::Stale);
            }
        }
        let arguments = |handle| Redirectable::<D>::arguments(self, handle);
        let (forwarded, written) = tokio::join!(
            service.hops.forward::<D, WriteOk>((caller, &access), Procedure::Write, arguments),
            store((drive, ticket), caller, self.offset - access.handle.range().start, self),
        );
        drop(guard);
        let persistence = match written {
            Ok(persistence) => persistence,
            Err(error) => return Err(service.status(&access, ticket, error).await),
        };
        let is_stable = forwarded?.is_none_or(|next| next.committed != Stability::Unstable)
            && persistence == Persistence::Stable;
        if is_forwarded {
            drive.metrics().copied_bytes.inc_by(self.count.into());
        }
        Ok(Written(if is_stable { Stability::FileSync } else { Stability::Unstable }))
    }
}

impl<D: Disk> Redirectable<D> for CommitArgs {
    const PROCEDURE: Procedure = Procedure::Commit;
    type Results = CommitOk;
    type Outcome = Committed;

    fn purpose(&self) -> Purpose {
        Purpose::Commit
    }

    fn arguments(&self, handle: Opaque<64>) -> Encoder {
        Encoder::of(&Self { handle, offset: 0, count: 0 })
    }

    /// Commits the whole object, whatever range is named: Linux always names all of it.
    async fn run(
        &self,
        service: &Nfs3Service<D>,
        caller: &Caller,
        access: Access<D>,
    ) -> Result<Committed, Status> {
        let (drive, ticket) = access.writable()?;
        // Behind a fence, the handle's later writes have gone elsewhere.
        if access.is_fenced() {
            return Err(Status::Stale);
        }
        let arguments = |handle| Redirectable::<D>::arguments(self, handle);
        let (forwarded, committed) = tokio::join!(
            service.hops.forward::<D, CommitOk>((caller, &access), Procedure::Commit, arguments),
            drive.commit(Ticket { deadline: Some(caller.deadline), ..ticket }),
        );
        match committed {
            Ok(()) => forwarded.map(|_| Committed),
            Err(error) => Err(service.status(&access, ticket, error).await),
        }
    }
}

impl<D: Disk> Nfs3Service<D> {
    /// The write verifier. It changes when unstable data may have been lost, and only then: Linux writes the pages
    /// again after `close`.
    fn verifier(&self, lost_at: Epoch) -> [u8; 8] {
        (self.verifier ^ lost_at.0).to_be_bytes()
    }

    pub(super) async fn write(
        self: Arc<Self>,
        caller: Caller,
        arguments: WriteArgs,
    ) -> Result<WriteOk, Status> {
        if self.holds.may_be_overdue() {
            return Err(caller.turn_away());
        }
        let access = self.authorise(&caller, &arguments.handle).await?;
        self.introduce(&caller, &access).await?;
        let access = Access { session: self.session(&caller).await?, ..access };
        let (mut sample, is_direct, range) =
            (access.sample(&caller), access.is_direct(), access.handle.range());
        let WriteArgs { offset, count, .. } = arguments;
        if arguments.data.len() != count as usize || arguments.data.len() > TRANSFER_BYTES_MAX {
            return Err(Status::Inval);
        }
        if !range.contains(&offset) || u64::from(count) > range.end - offset {
            return Err(Status::Access);
        }
        let (count, committed, lost_at) = match self.serve(&arguments, &caller, access).await? {
            Served::Run(Written(committed), lost_at) => (count, committed, lost_at),
            // A count of 0 is the only failure that Linux passes on to the application (`nfs_writeback_result`).
            Served::Failed | Served::Stable(_) => (0, Stability::FileSync, Epoch::default()),
        };
        if is_direct {
            self.metrics.io_bytes.write.inc_by(count.into());
            sample.wrote(count.into());
        }
        Ok(WriteOk { wcc: Wcc::default(), count, committed, verifier: self.verifier(lost_at) })
    }

    pub(super) async fn commit(
        self: Arc<Self>,
        caller: Caller,
        arguments: CommitArgs,
    ) -> Result<CommitOk, Status> {
        let access = self.authorise(&caller, &arguments.handle).await?;
        let (_sample, handle) = (access.sample(&caller), access.handle);
        let lost_at = match self.serve(&arguments, &caller, access).await? {
            Served::Run(Committed, lost_at) | Served::Stable(lost_at) => lost_at,
            Served::Failed => return Err(Status::Io),
        };
        if lost_at != Epoch::default() {
            self.announce_new_verifier(&caller, handle, lost_at).await?;
        }
        Ok(CommitOk { wcc: Wcc::default(), verifier: self.verifier(lost_at) })
    }

    /// Puts the file in doubt before its writer can see that pages are to be written again.
    async fn announce_new_verifier(
        &self,
        caller: &Caller,
        handle: DataHandle,
        lost_at: Epoch,
    ) -> Result<(), Status> {
        let (detour, Some(writer)) = (self.detours.of(&handle), handle.writer) else { return Ok(()) };
        if !detour.is_announced(lost_at) {
            let complaint = Complaint::NewVerifier { file: handle.file, writer, granted_at: handle.epoch };
            caller.hold(self.session(caller).await?.ask(&complaint)).await?.ok_or(Status::Jukebox)?;
            detour.note_announced(lost_at);
        }
        Ok(())
    }
}
