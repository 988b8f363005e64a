//! GETXATTR, SETXATTR, LISTXATTRS and REMOVEXATTR (RFC 8276 section 8.4).

use fanfs_rt::clock;
use fanfs_xdr::nfs4::*;

use super::compound::Compound;
use crate::error::FsError;
use crate::namespace::{Caller, Expect, Inode, XattrEntry, XattrName};
use crate::state::Use;
use crate::tables::Tables;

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
        let (place, name) = (self.place()?, XattrName::new(name)?);
        if place.is_passage() {
            return Err(Status::NoXattr);
        }
        let caller = self.caller(place);
        self.run(|core| {
            let inode = core.tables.inode(place.file)?;
            Ok(GetXattrOk(core.tables.xattr(&caller, &inode, &name)?))
        })
        .await
    }

    pub async fn list_xattrs(&mut self, arguments: ListXattrsArgs) -> Result<ListXattrsOk, Status> {
        let place = self.place()?;
        let entries = self
            .run(|core| {
                let inode = core.tables.inode(place.file)?;
                Ok(if place.is_passage() { Vec::new() } else { core.tables.xattr_names(&inode)? })
            })
            .await?;
        page(&entries, arguments.cookie, arguments.reply_bytes_max as usize)
    }

    async fn change_xattrs(
        &mut self,
        name: &XattrName,
        change: impl Fn(&mut Tables, &Caller, &mut Inode) -> Result<(), FsError>,
    ) -> Result<ChangeInfo, Status> {
        let (place, client) = (self.place()?.writable()?, self.client()?);
        let caller = self.caller(place);
        self.run(|core| {
            caller.check_write_xattrs(&core.tables.inode(place.file)?)?;
            core.clear_delegations(Some(client), place.file, Use::Change)?;
            let mut inode = core.tables.inode(place.file)?;
            let before = inode.version;
            change(&mut core.tables, &caller, &mut inode)?;
            let after = inode.version;
            core.note_xattr_changed(inode, name.bytes())?;
            Ok(ChangeInfo { atomic: true, before, after })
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
        self.change_xattrs(&name, |tables, caller, inode| {
            tables.set_xattr(caller, inode, (&name, &value), expect, clock::now())
        })
        .await
        .map(SetXattrOk)
    }

    pub async fn remove_xattr(
        &mut self,
        RemoveXattrArgs(name): RemoveXattrArgs,
    ) -> Result<RemoveXattrOk, Status> {
        let name = XattrName::new(name)?;
        self.change_xattrs(&name, |tables, caller, inode| {
            tables.remove_xattr(caller, inode, &name, clock::now())
        })
        .await
        .map(RemoveXattrOk)
    }
}
