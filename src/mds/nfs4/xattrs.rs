//! GETXATTR, SETXATTR, LISTXATTRS and REMOVEXATTR (RFC 8276 section 8.4).

use fanfs_layout::FileId;
use fanfs_rt::clock;
use fanfs_xdr::nfs4::{Status, *};

use super::compound::Compound;
use crate::error::FsError;
use crate::namespace::{Caller, Expect, XattrName, remove_xattr, set_xattr, xattr, xattr_names};
use crate::schema::XattrEntry;
use crate::state::Use;
use crate::txn::Txn;

/// A listing's cookie, count and end flag.
const LISTING_FRAME_BYTES: usize = 16;

/// The names after `cookie` that fit a reply of `bytes_max`.
fn page(entries: &[XattrEntry], cookie: u64, bytes_max: usize) -> Result<ListXattrsOk, Status> {
    let rest = &entries[entries.partition_point(|entry| entry.cookie.0 <= cookie)..];
    let mut room = bytes_max.checked_sub(LISTING_FRAME_BYTES).ok_or(Status::TooSmall)?;
    let mut page = ListXattrsOk { cookie, names: Default::default(), eof: true };
    for entry in rest {
        let Some(left) = room.checked_sub(4 + entry.name.len().next_multiple_of(4)) else {
            return if page.names.is_empty() {
                Err(Status::TooSmall)
            } else {
                Ok(ListXattrsOk { eof: false, ..page })
            };
        };
        (room, page.cookie) = (left, entry.cookie.0);
        page.names.0.push(entry.name.clone());
    }
    Ok(page)
}

impl Compound<'_> {
    pub async fn get_xattr(&mut self, GetXattrArgs(name): GetXattrArgs) -> Result<GetXattrOk, Status> {
        let (resolved, name) = (self.resolved()?, XattrName::new(name)?);
        if resolved.is_pseudo() {
            return Err(Status::NoXattr);
        }
        let caller = self.caller(resolved);
        self.run(|tx| {
            let inode = tx.inode(resolved.file)?;
            Ok(GetXattrOk(xattr(tx, &caller, &inode, &name)?))
        })
        .await
    }

    pub async fn list_xattrs(&mut self, arguments: ListXattrsArgs) -> Result<ListXattrsOk, Status> {
        let resolved = self.resolved()?;
        let entries = self
            .run(|tx| {
                let inode = tx.inode(resolved.file)?;
                Ok(if resolved.is_pseudo() { Vec::new() } else { xattr_names(tx, &inode)? })
            })
            .await?;
        page(&entries, arguments.cookie, arguments.reply_bytes_max as usize)
    }

    async fn change_xattrs(
        &mut self,
        name: &XattrName,
        change: impl Fn(&mut Txn, &Caller, FileId) -> Result<(), FsError>,
    ) -> Result<ChangeInfo, Status> {
        let (resolved, client) = (self.resolved()?.writable()?, self.client()?);
        let caller = self.caller(resolved);
        self.run_once(|tx| {
            let inode = tx.inode_for_update(resolved.file)?;
            caller.check_write_xattrs(&inode)?;
            tx.state().clear_delegations(Some(client.id), inode.id, Use::Change)?;
            change(tx, &caller, inode.id)?;
            tx.fs().policies().note_xattr_changed(tx, inode.id, name.bytes())?;
            Ok(ChangeInfo { atomic: true, before: inode.version, after: tx.inode(inode.id)?.version })
        })
        .await
    }

    pub async fn set_xattr(&mut self, arguments: SetXattrArgs) -> Result<SetXattrOk, Status> {
        let (name, value) = (XattrName::new(arguments.name)?, arguments.value);
        let expect = match arguments.mode {
            SetXattrMode::Either => Expect::Anything,
            SetXattrMode::Create => Expect::Absent,
            SetXattrMode::Replace => Expect::Present,
        };
        self.change_xattrs(&name, |txn, caller, file| {
            set_xattr(txn, caller, file, &name, &value, expect, clock::now())
        })
        .await
        .map(SetXattrOk)
    }

    pub async fn remove_xattr(
        &mut self,
        RemoveXattrArgs(name): RemoveXattrArgs,
    ) -> Result<RemoveXattrOk, Status> {
        let name = XattrName::new(name)?;
        self.change_xattrs(&name, |txn, caller, file| remove_xattr(txn, caller, file, &name, clock::now()))
            .await
            .map(RemoveXattrOk)
    }
}
