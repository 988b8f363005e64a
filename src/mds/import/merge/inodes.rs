//! Carrying a decision out: making, linking and unlinking inodes, and giving them the source's attributes.

use bytes::Bytes;
use fanfs_control::import::{Item, Kind, Scanned, XATTRS_MAX, Xattr, below};
use fanfs_control::{Original, Source};
use fanfs_rt::clock;
use fanfs_xdr::{Encoder, List};

use super::{Merge, Place, digest};
use crate::core::Core;
use crate::error::FsError;
use crate::import::ledger::{Print, Record, Shape, Twin};
use crate::namespace::{self, Body, Caller, Changes, Device, Expect, Inode, Name, Unlinked, XattrName};

impl Merge<'_> {
    /// Runs `change` on the folder, and takes back what that does to its mtime.
    fn in_folder<T>(
        &mut self,
        place: &Place,
        change: impl FnOnce(&mut Core, Inode) -> Result<T, FsError>,
    ) -> Result<T, FsError> {
        let folder = self.core.tables.inode(place.folder)?;
        let follows_source =
            folder.modified == place.modified && matches!(self.job.source, Source::Directory(_));
        let outcome = change(self.core, folder)?;
        if follows_source {
            let folder = Inode { modified: place.modified, ..self.core.tables.inode(place.folder)? };
            self.core.tables.put_inode(&folder);
        }
        Ok(outcome)
    }

    pub(super) fn unlink(&mut self, place: &Place, record: &Record) -> Result<Unlinked, FsError> {
        let (name, ledger) = (Name::new(record.name.clone())?, self.ledger());
        let (unlinked, _) = self.in_folder(place, |core, folder| {
            namespace::remove(&mut core.tables, &Caller::default(), folder, &name, clock::now())
        })?;
        let (Unlinked(inode), tables) = (&unlinked, &mut self.core.tables);
        match record.shape {
            Shape::Linked if inode.links > 0 => tables.put(&ledger.excuse_key(inode.id), &inode.version),
            Shape::Linked => {
                tables.delete(&ledger.excuse_key(inode.id));
                self.forget_twin(record)?;
            }
            Shape::Folder { origin, .. } => tables.delete(&ledger.mount_key(origin)),
            Shape::Single => {}
        }
        Ok(unlinked)
    }

    pub(super) fn add(
        &mut self,
        place: &Place,
        scanned: &Scanned,
        print: Print,
        twin: Option<Twin>,
    ) -> Result<Record, FsError> {
        let (Scanned { name, item, holes, .. }, ledger, root) = (scanned, self.ledger(), Caller::default());
        let (checked_name, name, now) = (Name::new(name.clone())?, name.clone(), clock::now());
        if let Some(Twin { file, baseline }) = twin {
            let inode = self.core.tables.inode(file)?;
            self.in_folder(place, |core, folder| {
                namespace::link(&mut core.tables, &root, folder, &checked_name, inode, now)
            })?;
            let version = self.core.tables.inode(file)?.version;
            self.core.tables.put(&ledger.excuse_key(file), &version);
            self.core.review(file)?;
            return Ok(Record { name, file, print, baseline, shape: Shape::Linked });
        }
        let body = match item.kind {
            Kind::File { .. } => Body::empty_file(self.core.policy.defaults(), None),
            Kind::Directory => Body::empty_folder(place.folder),
            Kind::Block { major, minor } => Body::Block(Device { major, minor }),
            Kind::Character { major, minor } => Body::Character(Device { major, minor }),
            Kind::Symlink(ref target) => Body::Symlink(target.clone()),
            Kind::Socket => Body::Socket,
            Kind::Fifo => Body::Fifo,
        };
        let (mut inode, _) = self.in_folder(place, |core, folder| {
            namespace::create(&mut core.tables, &root, folder, &checked_name, body, &Changes::default(), now)
        })?;
        if item.is_directory() {
            return self.take_over_folder(inode, scanned);
        }
        self.set_attributes(&mut inode, item)?;
        (inode.accessed, inode.modified) = (item.accessed, item.modified);
        if let Kind::File { size } = item.kind {
            let body = inode.file_mut()?;
            (body.size, body.used) = (size, item.accessed.max(item.modified).min(now));
            self.core.review_new_file(&mut inode)?;
            let (source, path) = (self.job.source.clone(), below(&place.path, &name));
            let stamp = self.stamp_to_keep(scanned);
            self.core.adopt(&mut inode, size, holes, &Original { source, path, offset: 0, stamp })?;
        }
        self.core.tables.put_inode(&inode);
        let (file, baseline) = (inode.id, inode.version);
        if item.links > 1 {
            self.core.tables.put(&ledger.twin_key(print), &Twin { file, baseline });
        }
        Ok(Record {
            name,
            file,
            print,
            baseline,
            shape: if item.links > 1 { Shape::Linked } else { Shape::Single },
        })
    }

    /// Makes an empty folder the counterpart of the source's.
    pub fn take_over_folder(&mut self, mut inode: Inode, scanned: &Scanned) -> Result<Record, FsError> {
        let item = &scanned.item;
        self.set_attributes(&mut inode, item)?;
        if let Source::Directory(_) = self.job.source {
            (inode.accessed, inode.modified) = (item.accessed, item.modified);
        }
        self.core.tables.put_inode(&inode);
        Ok(Record {
            name: scanned.name.clone(),
            file: inode.id,
            print: self.print(scanned),
            baseline: self.attributes_digest(&inode)?,
            shape: Shape::Folder { origin: inode.id, modified: item.modified },
        })
    }

    pub(super) fn set_attributes(&mut self, inode: &mut Inode, item: &Item) -> Result<(), FsError> {
        let (tables, root, now) = (&mut self.core.tables, Caller::default(), clock::now());
        inode.take_permissions(item)?;
        inode.note_change(now);
        for old in tables.xattr_names(inode)? {
            tables.remove_xattr(&root, inode, &XattrName::new(old.name)?, now)?;
        }
        self.core.set_xattrs(inode, &item.xattrs)
    }

    /// A folder's version rises with its entries, and so does not tell whether someone has changed these.
    pub(super) fn attributes_digest(&mut self, inode: &Inode) -> Result<u64, FsError> {
        let mut parts = Encoder::new();
        parts
            .put(&inode.mode)
            .put(&inode.uid)
            .put(&inode.gid)
            .put(&inode.acl)
            .put(&self.core.xattrs_of(inode)?);
        Ok(u128::from_be_bytes(digest(parts)) as u64)
    }
}

impl Core {
    pub(in crate::import) fn xattrs_of(&mut self, inode: &Inode) -> Result<List<Xattr, XATTRS_MAX>, FsError> {
        let names = self.tables.xattr_names(inode)?.into_iter().map(|entry| entry.name);
        let with_value = |name: Bytes| {
            let value = self.tables.xattr(&Caller::default(), inode, &XattrName::new(name.clone())?)?;
            Ok(Xattr { name, value })
        };
        names.map(with_value).collect()
    }

    pub(in crate::import) fn set_xattrs(
        &mut self,
        inode: &mut Inode,
        xattrs: &[Xattr],
    ) -> Result<(), FsError> {
        xattrs.iter().try_for_each(|Xattr { name, value }| {
            let name = XattrName::new(name.clone())?;
            self.tables.set_xattr(&Caller::default(), inode, (&name, value), Expect::Anything, clock::now())
        })
    }
}
