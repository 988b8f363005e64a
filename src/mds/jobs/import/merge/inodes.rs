//! Carrying a decision out: making, linking and unlinking inodes.

use std::sync::Arc;

use fanfs_control::import::{Item, Kind, Scanned, below};
use fanfs_control::{Original, Source};
use fanfs_layout::FileId;
use fanfs_rt::clock;
use fanfs_xdr::Encoder;

use super::{Merge, Place, short_digest};
use crate::error::FsError;
use crate::fs::Tx;
use crate::jobs::import::items::{take_attributes, xattrs_of};
use crate::namespace;
use crate::namespace::{Caller, Changes, Name, NewFile, check_new_name};
use crate::schema::{Body, Device, Inode, NameRecord, Print, Shape, Twin};

impl Merge<'_, '_, '_> {
    /// Runs `change` on the directory, and takes back what that does to its mtime.
    fn in_directory<T>(
        &mut self,
        place: &Place,
        change: impl FnOnce(&mut Tx) -> Result<T, FsError>,
    ) -> Result<T, FsError> {
        let follows_source = self.tx.inode_for_update(place.directory)?.modified == place.modified
            && matches!(self.job.source, Source::Directory(_));
        let outcome = change(self.tx)?;
        if follows_source {
            self.tx.inode_mut(place.directory)?.modified = place.modified;
        }
        Ok(outcome)
    }

    /// Applies the policies to a file that exists, which may change all its objects.
    pub(super) fn review(&mut self, inode: &Inode) -> Result<(), FsError> {
        self.changed_objects += inode.segment_limit();
        self.tx.review(inode.id, false)
    }

    /// Removes a name, and gives the file that has lost it. The caller disposes of that.
    pub(super) fn unlink(&mut self, place: &Place, record: &NameRecord) -> Result<Arc<Inode>, FsError> {
        let (name, ledger) = (Name::new(record.name.clone())?, self.ledger);
        let (file, _) = self.in_directory(place, |tx| {
            namespace::remove(tx, &Caller::default(), place.directory, &name, clock::now())
        })?;
        let inode = self.tx.inode(file)?;
        self.changed_objects += inode.segment_limit();
        match record.shape {
            Shape::Linked if inode.links > 0 => self.tx.put(&ledger.excuse(file), &inode.version),
            Shape::Linked => {
                self.tx.delete(&ledger.excuse(file));
                self.forget_twin(record)?;
            }
            Shape::Directory { origin, .. } => self.tx.delete(&ledger.mount_point(origin)),
            Shape::Single => {}
        }
        Ok(inode)
    }

    /// Checks that the directory's quotas have room for one more name.
    pub(super) fn claim_name(&mut self, place: &Place) -> Result<(), FsError> {
        self.added_names += 1;
        self.tx.fs().quotas().check_names_fit(self.tx, place.directory, self.added_names)
    }

    /// Makes a name, as a further one of `twin` if there is that. It has been claimed, unless `replaced` has just lost it.
    pub(super) fn add(
        &mut self,
        place: &Place,
        scanned: &Scanned,
        print: Print,
        twin: Option<Twin>,
        replaced: Option<&Inode>,
    ) -> Result<NameRecord, FsError> {
        let (item, name) = (&scanned.item, Name::new(scanned.name.clone())?);
        let record =
            |file, baseline, shape| NameRecord { name: scanned.name.clone(), file, print, baseline, shape };
        if let Some(Twin { file, baseline }) = twin {
            self.link(place, &name, file, replaced)?;
            return Ok(record(file, baseline, Shape::Linked));
        }
        let file = self.create(place, &name, &item.kind)?;
        if item.is_directory() {
            return self.take_over_directory(file, scanned);
        }
        take_attributes(self.tx, file, item)?;
        self.take_times(file, item)?;
        if let Kind::File { size } = item.kind {
            self.adopt(place, scanned, file, size)?;
        }
        let baseline = self.tx.inode(file)?.version;
        if item.links < 2 {
            return Ok(record(file, baseline, Shape::Single));
        }
        self.tx.put(&self.ledger.twin(print), &Twin { file, baseline });
        Ok(record(file, baseline, Shape::Linked))
    }

    fn link(
        &mut self,
        place: &Place,
        name: &Name,
        file: FileId,
        replaced: Option<&Inode>,
    ) -> Result<(), FsError> {
        self.in_directory(place, |tx| {
            let (fs, inode) = (tx.fs(), tx.inode_for_update(file)?);
            check_new_name(tx, &Caller::default(), place.directory, name, false)?;
            fs.snapshots().check_not_paused(tx, place.directory)?;
            fs.quotas().check_arrival(tx, &inode, None, place.directory, replaced)?;
            namespace::link(tx, place.directory, name, file, clock::now())
        })?;
        let inode = self.tx.inode(file)?;
        self.tx.put(&self.ledger.excuse(file), &inode.version);
        self.review(&inode)
    }

    /// Makes a bare inode. Unlike [`Tx::create`], it leaves the policies until the file has its attributes.
    fn create(&mut self, place: &Place, name: &Name, kind: &Kind) -> Result<FileId, FsError> {
        let body = match *kind {
            Kind::File { .. } => self.tx.empty_file(None),
            Kind::Directory => Body::empty_directory(place.directory),
            Kind::Block { major, minor } => Body::Block(Device { major, minor }),
            Kind::Character { major, minor } => Body::Character(Device { major, minor }),
            Kind::Symlink(ref target) => Body::Symlink(target.clone()),
            Kind::Socket => Body::Socket,
            Kind::Fifo => Body::Fifo,
        };
        let (root, is_directory) = (Caller::default(), *kind == Kind::Directory);
        self.in_directory(place, |tx| {
            check_new_name(tx, &root, place.directory, name, is_directory)?;
            if is_directory {
                tx.check_depth(place.directory)?;
            }

            let new = NewFile { name, body, attributes: &Changes::default() };
            Ok(namespace::create(tx, &root, place.directory, new, clock::now())?.0)
        })
    }

    /// Gives a new file its placement, and segments whose bytes stay in the source.
    fn adopt(&mut self, place: &Place, scanned: &Scanned, file: FileId, size: u64) -> Result<(), FsError> {
        let body = self.tx.file_mut(file)?;
        body.size = size;
        body.used = scanned.item.accessed.max(scanned.item.modified).min(clock::now());
        self.tx.review(file, true)?;
        let (source, path) = (self.job.source.clone(), below(&place.path, &scanned.name));
        let original = Original { source, path, offset: 0, stamp: self.stamp_to_keep(scanned) };
        self.tx.objects().adopt(file, size, &scanned.holes, &original)?;
        self.changed_objects += self.tx.inode(file)?.segment_limit();
        Ok(())
    }

    fn take_times(&mut self, file: FileId, item: &Item) -> Result<(), FsError> {
        let inode = self.tx.inode_mut(file)?;
        inode.accessed = item.accessed;
        inode.modified = item.modified;
        Ok(())
    }

    /// Makes an empty directory the counterpart of the source's.
    pub fn take_over_directory(
        &mut self,
        directory: FileId,
        scanned: &Scanned,
    ) -> Result<NameRecord, FsError> {
        let item = &scanned.item;
        take_attributes(self.tx, directory, item)?;
        if let Source::Directory(_) = self.job.source {
            self.take_times(directory, item)?;
        }
        Ok(NameRecord {
            name: scanned.name.clone(),
            file: directory,
            print: self.print(scanned),
            baseline: self.attributes_digest(directory)?,
            shape: Shape::Directory { origin: directory, modified: item.modified },
        })
    }

    /// Gives a digest of a directory's attributes. Its version rises with its entries, and so does not tell whether someone
    /// has changed those.
    pub(super) fn attributes_digest(&mut self, directory: FileId) -> Result<u64, FsError> {
        let (inode, mut parts) = (self.tx.inode(directory)?, Encoder::new());
        parts
            .put(&inode.mode)
            .put(&inode.uid)
            .put(&inode.gid)
            .put(&inode.acl)
            .put(&xattrs_of(self.tx, &inode)?);
        Ok(short_digest(parts))
    }
}
