//! LOCK, LOCKT and LOCKU. A denial is an answer, so these are never held back to wait.

use fanfs_xdr::Xdr;
use fanfs_xdr::nfs4::*;

use super::compound::Compound;
use crate::core::Core;
use crate::state::Span;

fn span(kind: LockType, offset: u64, length: u64) -> Result<Span, Status> {
    Span::new(offset, length, matches!(kind, LockType::Write | LockType::WriteWait))
}

impl Compound<'_> {
    fn deny(&mut self, denied: &LockDenied) -> Status {
        self.failure_body = Some(denied.to_bytes());
        Status::Denied
    }

    pub async fn lock(
        &mut self,
        LockArgs { kind, reclaim, offset, length, mut locker }: LockArgs,
    ) -> Result<LockOk, Status> {
        let (place, client, span) = (self.place()?, self.client()?, span(kind, offset, length)?);
        let (Locker::New { open_stateid: stateid, .. } | Locker::Existing { stateid, .. }) = &mut locker;
        *stateid = self.resolve(*stateid)?;
        let waits_on =
            matches!(kind, LockType::ReadWait | LockType::WriteWait).then(|| self.exports.handle(place));
        let outcome = self
            .run_past_doubt(|core, inquiry| {
                core.tables.inode(place.file)?.file()?;
                core.state.check_claim(client, reclaim, core.now)?;
                // The flush before an unlock is no surer than that of `close`.
                let check_free = |core: &mut Core| {
                    if reclaim { Ok(()) } else { core.check_certain(place.file, Some(client), inquiry) }
                };
                core.lock((client, place.file), &locker, span, waits_on.as_ref(), check_free)
            })
            .await?;
        match outcome {
            Ok(stateid) => Ok(LockOk(self.adopt(stateid))),
            Err(_) if reclaim => Err(Status::ReclaimConflict),
            Err(denied) => Err(self.deny(&denied)),
        }
    }

    pub async fn lock_test(
        &mut self,
        LockTestArgs { kind, offset, length, owner }: LockTestArgs,
    ) -> Result<(), Status> {
        let (file, client, span) = (self.place()?.file, self.client()?, span(kind, offset, length)?);
        let denied = self
            .run(|core| {
                core.tables.inode(file)?.file()?;
                core.test_lock(client, file, &owner.owner, span)
            })
            .await?;
        denied.map_or(Ok(()), |denied| Err(self.deny(&denied)))
    }

    pub async fn unlock(
        &mut self,
        UnlockArgs { kind, stateid, offset, length, .. }: UnlockArgs,
    ) -> Result<UnlockOk, Status> {
        let (file, client, span) = (self.held_file()?, self.client()?, span(kind, offset, length)?);
        let stateid = self.resolve(stateid)?;
        let stateid = self.run(|core| core.state.unlock(client, file, stateid, span, core.now)).await?;
        Ok(UnlockOk(self.adopt(stateid)))
    }
}
