//! LOCK, LOCKT and LOCKU. A denial is an answer, so these are never held back to wait.

use fanfs_xdr::Xdr;
use fanfs_xdr::nfs4::{LockArgs, LockDenied, LockType, Locker, Status, *};

use super::compound::Compound;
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
        let (resolved, client, span) = (self.resolved()?, self.client()?, span(kind, offset, length)?);
        let (Locker::New { open_stateid: stateid, .. } | Locker::Existing { stateid, .. }) = &mut locker;
        *stateid = self.resolve(*stateid)?;
        let waits_on =
            matches!(kind, LockType::ReadWait | LockType::WriteWait).then(|| self.exports.handle(resolved));
        let outcome = self
            .run_past_doubt(|tx, inquiry| {
                tx.inode_for_update(resolved.file)?.file()?;
                tx.state().check_claim(client, reclaim)?;
                let free =
                    match tx.state().check_lock(client, resolved.file, &locker, span, waits_on.as_ref())? {
                        Ok(free) => free,
                        Err(denied) => return Ok(Err(denied)),
                    };
                // The flush before an unlock is no surer than that of `close`.
                if !reclaim {
                    tx.check_certain(resolved.file, Some(client.id), inquiry)?;
                }
                tx.state().add_lock(client, resolved.file, free).map(Ok)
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
        let (file, client, span) = (self.resolved()?.file, self.client()?, span(kind, offset, length)?);
        let denied = self
            .run(|tx| {
                tx.inode(file)?.file()?;
                Ok(tx.state().test_lock(client.id, file, &owner.owner, span)?)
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
        let stateid = self.run(|tx| tx.state().unlock(client, file, stateid, span)).await?;
        Ok(UnlockOk(self.adopt(stateid)))
    }
}
