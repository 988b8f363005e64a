//! Writes to a directory of this machine.
//!
//! Every call is relative to an open directory and follows no symbolic link, so nothing in the target can lead a write
//! out of it. A file is made under another name, synced, and renamed.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use fanfs_control::acl::nfs4::Names;
use fanfs_control::acl::posix::Lists;
use fanfs_control::import::{Gate, Item, Kind, Owner, Xattr};
use fanfs_layout::Timestamp;
use futures_util::{Stream, TryStreamExt};
use rustix::fs::{
    AtFlags, CWD, FileType, FlockOperation, Gid, Mode, OFlags, RenameFlags, ResolveFlags, Stat, Timespec,
    Timestamps, Uid, XattrFlags, chownat, fchmod, fchown, flock, fsetxattr, fstat, fsync, futimens, linkat,
    makedev, mkdirat, mknodat, openat, openat2, readlinkat, renameat, renameat_with, statat, symlinkat,
    unlinkat, utimensat,
};
use rustix::io::Errno;

use super::acl::Holder;
use super::read::Piece;
use super::{Presence, Spot, Target, Warnings};

/// A directory's mode until it is full. A later run knows by it that the directory is its own to finish.
const UNFINISHED: u32 = 0o1700;
const BLOCK_BYTES: usize = 4096;
const WRITES_AT_A_TIME: usize = 4;

pub struct Disk {
    top: Arc<OwnedFd>,
    overwrites: bool,
}

pub struct Directory {
    handle: Arc<OwnedFd>,
    /// Whether the directory may be given other attributes.
    is_own: bool,
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

fn open_directory(parent: impl AsFd, name: &[u8]) -> anyhow::Result<(Directory, bool)> {
    let is_new = match mkdirat(&parent, name, Mode::from_raw_mode(UNFINISHED)) {
        Err(Errno::EXIST) => false,
        made => made.map(|()| true)?,
    };
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let handle = match openat(&parent, name, flags, Mode::empty()) {
        Err(Errno::LOOP | Errno::NOTDIR) => {
            bail!("a file or a symbolic link is there, where a directory should be")
        }
        opened => opened?,
    };
    let is_own = is_new || fstat(&handle)?.st_mode & 0o1777 == UNFINISHED;
    Ok((Directory { handle: Arc::new(handle), is_own }, is_new))
}

impl Disk {
    /// Opens the target. A directory that is there and empty is taken over, unless it is only to hold one file.
    pub fn open(path: &Path, overwrites: bool, is_for_directory: bool) -> anyhow::Result<(Self, Directory)> {
        std::fs::create_dir_all(path.parent().filter(|_| is_for_directory).unwrap_or(path))?;
        let (mut directory, _) = open_directory(CWD, path.as_os_str().as_bytes())?;
        // Two would write the same drafts. Not every file system can lock a directory.
        if is_for_directory
            && flock(&directory.handle, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK)
        {
            bail!("another export is writing there");
        }
        directory.is_own |= std::fs::read_dir(path)?.next().is_none();
        Ok((Self { top: directory.handle.clone(), overwrites }, directory))
    }

    fn may_change(&self, directory: &Directory) -> bool {
        directory.is_own || self.overwrites && !Arc::ptr_eq(&directory.handle, &self.top)
    }
}

fn times(item: &Item) -> Timestamps {
    let time = |time: Timestamp| Timespec { tv_sec: time.seconds, tv_nsec: time.nanoseconds.into() };
    Timestamps { last_access: time(item.accessed), last_modification: time(item.modified) }
}

/// Gives the mode to go with the owner and the group that could be set, which gives nobody more than the file did
/// and needs no ACL. Also says whether the group is the file's own, without which its ACL would mean other people.
fn set_owner(
    item: &Item,
    warnings: &mut Warnings,
    change: impl Fn(Option<Uid>, Gid) -> Result<(), Errno>,
) -> (u32, bool) {
    let (Owner { uid, gid }, mode) = (item.owner, item.mode_without_acl());
    let id = |number| Some(number).filter(|&number| number != u32::MAX);
    let attempt =
        |uid: Option<u32>| change(uid.map(Uid::from_raw), Gid::from_raw(id(gid).ok_or(Errno::INVAL)?));
    let Err(error) = id(uid).ok_or(Errno::INVAL).and_then(|uid| attempt(Some(uid))) else {
        return (mode, true);
    };
    warnings.push(format!("cannot give it to {uid}:{gid}: {error}"));
    let (mode, common) = (mode & !0o6000, mode & mode >> 3 & 7);
    if attempt(None).is_ok() { (mode, true) } else { (mode & !0o77 | common << 3 | common, false) }
}

fn set_xattrs(file: impl AsFd, item: &Item) -> Warnings {
    let set = |xattr: &Xattr| {
        let name = [b"user.", &xattr.name[..]].concat();
        let error = fsetxattr(&file, &name[..], &xattr.value, XattrFlags::empty()).err()?;
        Some(format!("cannot set {:?}: {error}", OsStr::from_bytes(&name)))
    };
    item.xattrs.iter().filter_map(set).collect()
}

fn set_attributes(file: impl AsFd, item: &Item) -> anyhow::Result<Warnings> {
    let (mut warnings, holder) = (set_xattrs(&file, item), Holder::Open(file.as_fd()));
    let (mode, has_group) = set_owner(item, &mut warnings, |uid, gid| fchown(&file, uid, Some(gid)));
    holder.clear_acl(item, mode)?;
    fchmod(&file, Mode::from_raw_mode(mode)).context("cannot set its mode")?;
    if has_group {
        warnings.extend(holder.set_acl(item));
    }
    futimens(&file, &times(item)).context("cannot set its times")?;
    Ok(warnings)
}

/// The owner and the permissions of something in the target.
fn describe(kind: Kind, status: &Stat, holder: &Holder) -> anyhow::Result<Item> {
    let (mode, owner) = (status.st_mode & 0o7777, Owner { uid: status.st_uid, gid: status.st_gid });
    let mut item = Item { mode, owner, ..Item::bare(kind, Timestamp::default()) };
    item.read_acl(&mut Names::default(), |name| holder.get(name)).context("cannot read its ACL")?;
    Ok(item)
}

/// Whether a copy in the target may let in someone whom `item` does not. Only root can give it another owner.
fn may_give_more(copy: &Item, item: &Item) -> bool {
    let has_other_permissions = match copy.acl {
        Some(_) => Lists::of(copy).access != Lists::of(item).access,
        None => copy.mode & !item.mode_without_acl() != 0,
    };
    has_other_permissions || copy.owner != item.owner && rustix::process::geteuid().is_root()
}

fn file_type(kind: &Kind) -> (FileType, u64) {
    match *kind {
        Kind::File { .. } => (FileType::RegularFile, 0),
        Kind::Directory => (FileType::Directory, 0),
        Kind::Block { major, minor } => (FileType::BlockDevice, makedev(major, minor)),
        Kind::Character { major, minor } => (FileType::CharacterDevice, makedev(major, minor)),
        Kind::Symlink(_) => (FileType::Symlink, 0),
        Kind::Socket => (FileType::Socket, 0),
        Kind::Fifo => (FileType::Fifo, 0),
    }
}

/// Writes a piece, and leaves a hole wherever a whole block is zero.
fn write_sparsely(file: &File, Piece { offset, data, .. }: &Piece) -> std::io::Result<()> {
    let mut start = 0;
    for (block, at) in data.chunks(BLOCK_BYTES).zip((0..).step_by(BLOCK_BYTES)) {
        if block == &[0; BLOCK_BYTES][..block.len()] {
            file.write_all_at(&data[start..at], offset + start as u64)?;
            start = at + block.len();
        }
    }
    file.write_all_at(&data[start..], offset + start as u64)
}

/// The name under which a file is made. It is removed when dropped, or by the next run if this one is killed.
struct Draft {
    directory: Arc<OwnedFd>,
    name: String,
    final_name: Bytes,
    replaces: bool,
}

impl Draft {
    fn new(Spot { directory, listed, presence }: &Spot<'_, Directory>) -> Arc<Self> {
        Arc::new(Self {
            directory: directory.handle.clone(),
            name: format!(".fanfs-export-{:016x}", xxhash_rust::xxh3::xxh3_64(&listed.name)),
            final_name: listed.name.clone(),
            replaces: *presence == Presence::Different,
        })
    }

    fn remove(&self) {
        let _ = unlinkat(&self.directory, &self.name, AtFlags::empty());
    }

    fn publish(&self) -> anyhow::Result<()> {
        let Self { directory, name, final_name, .. } = self;
        if self.replaces {
            return Ok(renameat(directory, name, directory, &final_name[..])?);
        }
        Ok(match renameat_with(directory, name, directory, &final_name[..], RenameFlags::NOREPLACE) {
            // As on NFS.
            Err(Errno::INVAL) => linkat(directory, name, directory, &final_name[..], AtFlags::empty()),
            renamed => renamed,
        }?)
    }

    fn make_special(&self, item: &Item) -> anyhow::Result<Warnings> {
        let (Self { directory, name, .. }, mut warnings) = (self, Warnings::new());
        let make = |mode| {
            self.remove();
            match (&item.kind, file_type(&item.kind)) {
                (Kind::Symlink(target), _) => symlinkat(&target[..], directory, name),
                (_, (kind, device)) => mknodat(directory, name, kind, Mode::from_raw_mode(mode), device),
            }
        };
        let change = |uid, gid| chownat(directory, name, uid, Some(gid), AtFlags::SYMLINK_NOFOLLOW);
        make(item.mode_without_acl())?;
        let (mode, has_group) = set_owner(item, &mut warnings, change);
        if mode != item.mode_without_acl() {
            make(mode)?;
            set_owner(item, &mut Warnings::new(), change);
        }
        if !matches!(item.kind, Kind::Symlink(_)) {
            let holder = Holder::named(directory.as_fd(), name.as_bytes());
            holder.clear_acl(item, mode)?;
            if has_group {
                warnings.extend(holder.set_acl(item));
            }
        }
        utimensat(directory, name, &times(item), AtFlags::SYMLINK_NOFOLLOW)?;
        self.publish().map(|()| warnings)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.remove();
    }
}

fn is_same(directory: &OwnedFd, name: &[u8], status: &Stat, item: &Item) -> anyhow::Result<bool> {
    let (kind, device) = file_type(&item.kind);
    Ok(FileType::from_raw_mode(status.st_mode) == kind
        && match &item.kind {
            &Kind::File { size } => {
                let modified =
                    Timestamp { seconds: status.st_mtime, nanoseconds: status.st_mtime_nsec as u32 };
                (status.st_size as u64, modified) == (size, item.modified)
            }
            Kind::Symlink(target) => readlinkat(directory, name, Vec::new())?.as_bytes() == target,
            _ => status.st_rdev == device,
        })
}

impl Target for Disk {
    type Directory = Directory;
    const IS_FILE_SYSTEM: bool = true;

    async fn enter(&self, parent: &Directory, name: &Bytes) -> anyhow::Result<(Directory, bool)> {
        let (parent, name) = (parent.handle.clone(), name.clone());
        blocking(move || open_directory(parent, &name)).await
    }

    async fn close_gate(&self, directory: &Directory, item: &Item) -> anyhow::Result<Option<Gate>> {
        let Some(gate) = Gate::of(item) else { return Ok(None) };
        let (may_change, handle) = (self.may_change(directory), directory.handle.clone());
        blocking(move || {
            let is_closed =
                gate.is_kept_by(&describe(Kind::Directory, &fstat(&handle)?, &Holder::Open(handle.as_fd()))?)
                    || may_change && fchmod(&handle, Mode::from_raw_mode(UNFINISHED)).is_ok();
            Ok((!is_closed).then_some(gate))
        })
        .await
    }

    async fn leave(&self, directory: Directory, item: Item, _: bool) -> anyhow::Result<Warnings> {
        let (may_change, handle) = (self.may_change(&directory), directory.handle);
        blocking(move || {
            let status = fstat(&handle)?;
            let is_alike = Owner { uid: status.st_uid, gid: status.st_gid } == item.owner
                && [item.mode, item.mode_without_acl()].contains(&(status.st_mode & 0o7777));
            let warnings = if may_change {
                set_attributes(&handle, &item)?
            } else if is_alike {
                futimens(&handle, &times(&item)).context("cannot set its times")?;
                set_xattrs(&handle, &item)
            } else {
                vec!["the directory was there before, and keeps its own owner and mode".into()]
            };
            fsync(&handle).context("cannot sync it").map(|()| warnings)
        })
        .await
    }

    async fn presence(&self, directory: &Directory, name: &Bytes, item: &Item) -> anyhow::Result<Presence> {
        let (directory, name, item) = (directory.handle.clone(), name.clone(), item.clone());
        blocking(move || {
            let status = match statat(&directory, &name[..], AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => return Ok(Presence::Absent),
                status => status?,
            };
            ensure!(FileType::from_raw_mode(status.st_mode) != FileType::Directory, "a directory is there");
            Ok(if is_same(&directory, &name, &status, &item)? { Presence::Same } else { Presence::Different })
        })
        .await
    }

    async fn tighten(&self, spot: &Spot<'_, Directory>, item: &Item) -> anyhow::Result<Warnings> {
        let Kind::File { .. } = item.kind else { return Ok(Warnings::new()) };
        let (directory, name) = (spot.directory.handle.clone(), spot.listed.name.clone());
        let (item, overwrites) = (item.clone(), self.overwrites);
        blocking(move || {
            let status = statat(&directory, &name[..], AtFlags::SYMLINK_NOFOLLOW)?;
            let copy = describe(item.kind.clone(), &status, &Holder::named(directory.as_fd(), &name))?;
            if !may_give_more(&copy, &item) {
                return Ok(Warnings::new());
            } else if !overwrites {
                return Ok(vec!["it is there with other permissions, which --overwrite replaces".into()]);
            }
            let flags =
                OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            let file = openat(&directory, &name[..], flags, Mode::empty())?;
            ensure!(
                is_same(&directory, &name, &fstat(&file)?, &item)?,
                "it has just been replaced in the target"
            );
            let warnings = set_attributes(&file, &item)?;
            fsync(&file).context("cannot sync it").map(|()| warnings)
        })
        .await
    }

    async fn put(
        &self,
        spot: &Spot<'_, Directory>,
        item: &Item,
        pieces: impl Stream<Item = anyhow::Result<Piece>>,
    ) -> anyhow::Result<Warnings> {
        let (draft, item) = (Draft::new(spot), item.clone());
        let Kind::File { size } = item.kind else { return blocking(move || draft.make_special(&item)).await };
        let new = draft.clone();
        let file = blocking(move || {
            new.remove();
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            Ok(Arc::new(File::from(openat(&new.directory, &new.name, flags, Mode::RUSR | Mode::WUSR)?)))
        });
        let file = file.await?;
        let write = |piece| {
            let file = file.clone();
            blocking(move || Ok(write_sparsely(&file, &piece)?))
        };
        pieces.try_for_each_concurrent(WRITES_AT_A_TIME, write).await?;
        blocking(move || {
            file.set_len(size)?;
            let warnings = set_attributes(&file, &item)?;
            file.sync_all()?;
            // NFS would keep a name that is removed while the file is open.
            drop(file);
            draft.publish().map(|()| warnings)
        })
        .await
    }

    async fn link(&self, spot: &Spot<'_, Directory>, first: Bytes) -> anyhow::Result<()> {
        let (draft, top) = (Draft::new(spot), self.top.clone());
        blocking(move || {
            let first = Path::new(".").join(OsStr::from_bytes(&first));
            let (parent, name) =
                first.parent().zip(first.file_name()).context("its first name is not valid")?;
            let (flags, resolve) =
                (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
            let parent = openat2(top, parent, flags, Mode::empty(), resolve)?;
            draft.remove();
            linkat(parent, name, &draft.directory, &draft.name, AtFlags::empty())
                .context("cannot make the hard link")?;
            draft.publish()
        })
        .await
    }
}
