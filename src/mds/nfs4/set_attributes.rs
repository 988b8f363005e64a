//! SETATTR, and the decoding of attributes that a client sets.

use std::fmt::Debug;

use bytes::Bytes;
use fanfs_layout::{Permission, Timestamp};
use fanfs_rt::clock;
use fanfs_xdr::Decoder;
use fanfs_xdr::nfs4::{Attribute, Attributes, ModeUmask, SetAttrArgs, SetAttrOk, SetTime, Status, Time};

use super::compound::Compound;
use super::get_attributes::supported;
use crate::fs::Tx;
use crate::namespace::{Changes, NewTime, change_attributes};
use crate::schema::Inode;
use crate::state::{Share, Use};

#[derive(Clone, Debug, Default)]
pub struct Wanted {
    pub changes: Changes,
    pub size: Option<u64>,
    /// The times that a delegation's holder has kept (RFC 9754 section 5).
    delegated_access: Option<Timestamp>,
    delegated_modify: Option<Timestamp>,
}

pub fn id(text: Bytes) -> Result<u32, Status> {
    let digits = str::from_utf8(&text).ok().filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
    digits.and_then(|digits| digits.parse().ok()).ok_or(if text.is_empty() {
        Status::Inval
    } else {
        Status::BadOwner
    })
}

fn mode(bits: u32) -> Result<u32, Status> {
    // Some clients leave the file's type in.
    if bits <= 0o177_777 { Ok(bits & 0o7777) } else { Err(Status::Inval) }
}

fn timestamp(Time { seconds, nanoseconds }: Time) -> Result<Timestamp, Status> {
    if nanoseconds < 1_000_000_000 { Ok(Timestamp { seconds, nanoseconds }) } else { Err(Status::Inval) }
}

fn new_time(time: SetTime) -> Result<NewTime, Status> {
    match time {
        SetTime::Server => Ok(NewTime::Now),
        SetTime::Client(time) => timestamp(time).map(NewTime::At),
    }
}

impl Wanted {
    fn decode(attributes: &Attributes, minor_version: u32) -> Result<Self, Status> {
        if !attributes.mask.is_subset(supported(minor_version)) {
            return Err(Status::AttrNotSupp);
        }
        let (mut wanted, mut values) = (Self::default(), Decoder::new(attributes.values.clone()));
        for attribute in attributes.mask.attributes() {
            let changes = &mut wanted.changes;
            match attribute {
                Attribute::Size => wanted.size = Some(values.get()?),
                Attribute::Acl => changes.acl = Some(super::acl::decode(&values.get()?)?),
                Attribute::Mode => changes.mode = Some(mode(values.get()?)?),
                Attribute::Owner => changes.uid = Some(id(values.get()?)?),
                Attribute::OwnerGroup => changes.gid = Some(id(values.get()?)?),
                Attribute::TimeAccessSet => changes.accessed = Some(new_time(values.get()?)?),
                Attribute::TimeModifySet => changes.modified = Some(new_time(values.get()?)?),
                Attribute::ModeUmask if changes.mode.is_none() => {
                    let given: ModeUmask = values.get()?;
                    (changes.mode, changes.umask) = (Some(mode(given.mode)?), given.umask & 0o777);
                }
                Attribute::TimeDelegAccess => wanted.delegated_access = Some(timestamp(values.get()?)?),
                Attribute::TimeDelegModify => wanted.delegated_modify = Some(timestamp(values.get()?)?),
                _ => return Err(Status::Inval),
            }
        }
        if values.remaining() == 0 { Ok(wanted) } else { Err(Status::BadXdr) }
    }

    fn has_delegated_times(&self) -> bool {
        self.delegated_access.or(self.delegated_modify).is_some()
    }

    /// Decodes the attributes of a file that is about to be made.
    pub fn at_creation(attributes: &Attributes, minor_version: u32) -> Result<Self, Status> {
        Self::decode(attributes, minor_version)
            .and_then(|wanted| if wanted.has_delegated_times() { Err(Status::Inval) } else { Ok(wanted) })
    }
}

impl Compound<'_> {
    pub async fn set_attr(
        &mut self,
        SetAttrArgs { stateid, attributes }: SetAttrArgs,
    ) -> Result<SetAttrOk, Status> {
        let (resolved, client, stateid) =
            (self.resolved()?.writable()?, self.client()?, self.resolve(stateid)?);
        let (file, caller) = (resolved.file, self.caller(resolved));
        let wanted = Wanted::decode(&attributes, self.header.minor_version)?;
        let allowed = |tx: &mut Tx| {
            let inode = tx.inode_for_update(file)?;
            change_attributes(&caller, &mut Inode::clone(&inode), &wanted.changes, inode.changed)?;
            if wanted.changes.acl.is_some() {
                tx.check_room()?;
            }
            if wanted.size.is_some() {
                inode.file()?;
                tx.state().check_io(
                    client,
                    file,
                    stateid,
                    Share::WRITE,
                    caller.check(&inode, Permission::WRITE),
                )?;
            }
            if wanted.has_delegated_times() {
                let kind = tx.file_state(file)?.find_delegation(client, stateid)?;
                if !kind.write && wanted.delegated_modify.is_some() {
                    return Err(Status::OpenMode);
                }
                // The holder of a read delegation must not set off the recall of all the others.
                if wanted.changes == Changes::default() {
                    return Ok(());
                }
            }
            tx.state().clear_delegations(Some(client.id), file, Use::Change)?;
            Ok::<_, Status>(())
        };
        // A holder flushes before it gives a delegation back, so that comes first.
        self.run_past_doubt(|tx, inquiry| {
            allowed(tx)?;
            // Pages that are written again must not land behind a later truncate.
            if wanted.size.is_some() {
                tx.check_certain(file, Some(client.id), inquiry)?;
            }
            Ok(())
        })
        .await?;
        // Writes that came to light later would pass for changes after this one, and undo a `cp -p`.
        if wanted.size != Some(0) {
            self.server.io.refresh(file).await?;
        }
        let fences = self
            .run(|tx| {
                allowed(tx)?;
                let (now, keeps_times) = (clock::now(), tx.file_state(file)?.has_delegated_times());
                let fences = wanted.size.map(|size| tx.truncate(file, size, caller.is_root())).transpose()?;
                let inode = tx.inode_mut(file)?;
                change_attributes(&caller, inode, &wanted.changes, now)?;
                // The holder of a read delegation does not know of the others' reads.
                let accessed =
                    wanted.delegated_access.filter(|&accessed| accessed > inode.accessed || keeps_times);
                inode.accessed = accessed.unwrap_or(inode.accessed);
                // Linux also sends what utimes() set this way, so a time is taken as it is, past or future.
                if let Some(modified) = wanted.delegated_modify.filter(|&modified| modified != inode.modified)
                {
                    inode.note_change(modified.min(now));
                    inode.modified = modified;
                }
                if accessed.is_some() || wanted.changes.accessed.is_some() {
                    tx.fs().policies().access_times().note_set(tx, file);
                }
                if wanted.changes.uid.or(wanted.changes.gid).is_some() {
                    tx.request_review(file);
                }
                Ok(fences.unwrap_or_default())
            })
            .await?;
        self.server.fs.wait_for(&fences).await;
        Ok(SetAttrOk(attributes.mask))
    }
}
