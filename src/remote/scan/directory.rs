//! Listing a directory that this node has mounted. These calls block.

use std::ffi::{CStr, OsStr};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use fanfs_control::acl::nfs4::Names;
use fanfs_control::import::{
    Child, Cursor, GATES_MAX, Gate, Hole, Item, Kind, MountIdentity, Owner, PAGE_ITEMS_MAX, ScanReply,
    Scanned, Skipped, SourcePage, XATTRS_MAX, Xattr,
};
use fanfs_control::{RemoteFault, Stamp};
use fanfs_layout::{AclEntry, Timestamp};
use fanfs_rt::clock;
use fanfs_xdr::List;
use rustix::fs::{
    Access, AtFlags, CWD, FileType, OFlags, RawDir, SeekFrom, Statx, StatxAttributes, StatxFlags,
    StatxTimestamp, accessat, lgetxattr, llistxattr, readlinkat, seek, statx,
};
use rustix::io::Errno;

use super::holes;
use crate::directory::{Directory, again_if_stale};

/// The bytes of extended attributes, ACLs and lists of holes at which a page ends. It is also the most for the
/// attributes of one file.
const XATTR_BYTES_MAX: usize = 1 << 20;
/// The time after which a page ends, on a slow NAS.
const PAGE_TIME_MAX: Duration = Duration::from_secs(2);
/// Two ticks of the coarsest kernel clock. A file that changes again within one keeps its ctime.
const CLOCK_TICKS: Duration = Duration::from_millis(20);
/// Linux's limit both for a value and for the list of names.
const XATTR_BUFFER_BYTES: usize = 64 << 10;
const LISTING_BUFFER_BYTES: usize = 32 << 10;

/// The source's path without symbolic links.
pub fn resolve(root: &[u8], drives: &[String]) -> Result<Bytes, RemoteFault> {
    let given = Path::new(OsStr::from_bytes(root));
    if !given.is_absolute() {
        return Err(RemoteFault::bad(format!("{given:?} is not an absolute path")));
    }
    let root = given.canonicalize().map_err(|error| RemoteFault::bad(format!("{given:?}: {error}")))?;
    for drive in drives {
        let drive = Path::new(drive).canonicalize().unwrap_or_else(|_| drive.into());
        if drive.starts_with(&root) || root.starts_with(&drive) {
            return Err(RemoteFault::bad(format!("{given:?} lies in or around the drive {drive:?}")));
        }
    }
    Ok(root.into_os_string().into_vec().into())
}

pub fn describe_top(top: &Directory) -> Result<Scanned, RemoteFault> {
    Opened::new(top, b"")?.describe(c".")
}

/// The gates of the directories above `root`, whose path has no symbolic link in it.
pub fn gates_above(root: &[u8]) -> Result<List<Gate, GATES_MAX>, RemoteFault> {
    let (mut gates, mut xattrs) = (Vec::new(), XattrReader::new());
    for directory in Path::new(OsStr::from_bytes(root)).ancestors().skip(1) {
        let about = |error: Errno| RemoteFault::from(error).of(format!("{directory:?}"));
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC;
        let mut item =
            item_of(Kind::Directory, &statx(CWD, directory, flags, StatxFlags::BASIC_STATS).map_err(about)?);
        xattrs.read_acl(directory.as_os_str().as_bytes(), &mut item, |_| true).map_err(about)?;
        gates.extend(Gate::of(&item).filter(|gate| !gates.contains(gate)));
    }
    if gates.len() > GATES_MAX {
        return Err(RemoteFault::bad(format!("more than {GATES_MAX} directories above it keep people out")));
    }
    Ok(List(gates))
}

pub fn list(top: &Directory, path: &[u8], cursor: &Cursor) -> Result<SourcePage, RemoteFault> {
    let mut opened = Opened::new(top, path)?;
    let (mount_identity, directory) = (opened.mount_identity()?, opened.directory.try_clone()?);
    if let &Cursor::Offset(offset) = cursor {
        seek(&directory, SeekFrom::Start(offset))?;
    }
    let mut page =
        SourcePage { mount_identity, entries: List::default(), skipped: List::default(), next: None };
    let (began, mut xattr_bytes) = (Instant::now(), 0);
    let mut buffer = [MaybeUninit::uninit(); LISTING_BUFFER_BYTES];
    let mut listing = RawDir::new(&directory, &mut buffer);
    while let Some(entry) = listing.next().transpose()? {
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match opened.describe(name) {
            Ok(scanned) => {
                xattr_bytes +=
                    scanned.item.xattrs.iter().map(|it| it.name.len() + it.value.len()).sum::<usize>();
                xattr_bytes += scanned.item.acl.as_ref().map_or(0, |acl| acl.len()) * size_of::<AclEntry>()
                    + scanned.holes.len() * size_of::<Hole>();
                page.entries.0.push(scanned);
            }
            // Deleted since it was listed.
            Err(_) if opened.status(name).is_err_and(|error| error == Errno::NOENT) => {}
            Err(fault) => {
                let name = Bytes::copy_from_slice(name.to_bytes());
                page.skipped.0.push(Skipped { name, reason: fault.to_string() });
            }
        }
        if page.entries.len() + page.skipped.len() == PAGE_ITEMS_MAX
            || xattr_bytes >= XATTR_BYTES_MAX
            || began.elapsed() >= PAGE_TIME_MAX
        {
            page.next = Some(Cursor::Offset(entry.next_entry_cookie()));
            break;
        }
    }
    Ok(page)
}

pub fn lacks(top: &Directory, path: &[u8], children: &[Child]) -> Result<ScanReply, RemoteFault> {
    let opened = Opened::new(top, path)?;
    let is_lacking = |child: &Child| match opened.status(&child.name[..]) {
        Ok(status) => (file_type(&status) == FileType::Directory) != child.is_directory,
        Err(error) => error == Errno::NOENT,
    };
    Ok(ScanReply::Lacking {
        mount_identity: opened.mount_identity()?,
        is_lacking: children.iter().map(is_lacking).collect(),
    })
}

fn file_type(status: &Statx) -> FileType {
    FileType::from_raw_mode(status.stx_mode.into())
}

fn timestamp(time: StatxTimestamp) -> Timestamp {
    Timestamp { seconds: time.tv_sec, nanoseconds: time.tv_nsec.min(999_999_999) }
}

/// The inode's birth time, if known. NFS gives none on Linux 6.12, and some file systems give zero for an old inode.
fn birth(status: &Statx) -> Option<Timestamp> {
    let is_known = status.stx_mask & StatxFlags::BTIME.bits() != 0 && status.stx_btime.tv_sec != 0;
    is_known.then(|| timestamp(status.stx_btime))
}

fn item_of(kind: Kind, status: &Statx) -> Item {
    Item {
        mode: u32::from(status.stx_mode) & 0o7777,
        owner: Owner { uid: status.stx_uid, gid: status.stx_gid },
        links: status.stx_nlink,
        accessed: timestamp(status.stx_atime),
        ..Item::bare(kind, timestamp(status.stx_mtime))
    }
}

fn has_just_changed(status: &Statx) -> bool {
    let Timestamp { seconds, nanoseconds } = timestamp(status.stx_ctime);
    let now = clock::now::<SystemTime>().duration_since(UNIX_EPOCH).unwrap_or_default();
    now.abs_diff(Duration::new(seconds.max(0) as u64, nanoseconds)) < CLOCK_TICKS
}

struct Opened {
    directory: OwnedFd,
    /// The directory's path through `/proc`. Extended attributes are read by path, or from a file that is open, which a
    /// NAS or a device would notice.
    path_in_proc: String,
    xattrs: XattrReader,
}

impl Opened {
    fn new(top: &Directory, path: &[u8]) -> Result<Self, Errno> {
        let directory = again_if_stale(|| top.open_beneath(path, OFlags::RDONLY | OFlags::DIRECTORY))?;
        let path_in_proc = format!("/proc/self/fd/{}/", directory.as_raw_fd());
        Ok(Self { directory, path_in_proc, xattrs: XattrReader::new() })
    }

    /// Reads a file's status from the NAS itself, not from the client's cache of attributes.
    fn status(&self, name: impl rustix::path::Arg + Copy) -> Result<Statx, Errno> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_FORCE_SYNC;
        again_if_stale(|| statx(&self.directory, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME))
    }

    fn mount_identity(&self) -> Result<MountIdentity, Errno> {
        let status = self.status(c".")?;
        Ok(MountIdentity {
            device: u64::from(status.stx_dev_major) << 32 | u64::from(status.stx_dev_minor),
            inode: status.stx_ino,
            is_mount_point: status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
        })
    }

    fn describe(&mut self, name: &CStr) -> Result<Scanned, RemoteFault> {
        let mut status = self.status(name)?;
        if file_type(&status) == FileType::RegularFile && has_just_changed(&status) {
            std::thread::sleep(CLOCK_TICKS);
            status = self.status(name)?;
        }
        let (major, minor) = (status.stx_rdev_major, status.stx_rdev_minor);
        let kind = match file_type(&status) {
            FileType::RegularFile => Kind::File { size: status.stx_size },
            FileType::Directory => Kind::Directory,
            FileType::Symlink => {
                Kind::Symlink(readlinkat(&self.directory, name, Vec::new())?.into_bytes().into())
            }
            FileType::BlockDevice => Kind::Block { major, minor },
            FileType::CharacterDevice => Kind::Character { major, minor },
            FileType::Socket => Kind::Socket,
            FileType::Fifo => Kind::Fifo,
            FileType::Unknown => return Err(RemoteFault::bad("it is of no known kind")),
        };
        let (mut item, mut warning) = (item_of(kind, &status), None);
        if !matches!(item.kind, Kind::Symlink(_)) {
            let path = [self.path_in_proc.as_bytes(), name.to_bytes()].concat();
            warning =
                self.xattrs.read(&path, &mut item).map_err(|fault| fault.of("its extended attributes"))?;
        }
        // Better now than at the first read: a NAS that squashes root shuts the data servers out.
        if item.size() > 0 && (item.acl.is_some() || item.mode & 0o444 != 0o444) {
            let readable = accessat(&self.directory, name, Access::READ_OK, AtFlags::EACCESS);
            readable.map_err(|error| RemoteFault::from(error).of("the data server cannot read it"))?;
        }
        let holes =
            List(if item.size() > 0 { holes::find(&self.directory, name, &status) } else { Vec::new() });
        let name = Bytes::copy_from_slice(name.to_bytes());
        Ok(Scanned { name, item, stamp: Stamp::of_file(&status), born: birth(&status), holes, warning })
    }
}

struct XattrReader {
    buffer: Box<[MaybeUninit<u8>]>,
    principals: Names,
}

fn value_of(path: &[u8], name: &[u8], buffer: &mut [MaybeUninit<u8>]) -> Result<Option<Bytes>, Errno> {
    match lgetxattr(path, name, buffer) {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(None),
        filled => Ok(Some(Bytes::copy_from_slice(filled?.0))),
    }
}

impl XattrReader {
    fn new() -> Self {
        Self { buffer: Box::new_uninit_slice(XATTR_BUFFER_BYTES), principals: Names::default() }
    }

    /// Gives `item` its attributes in `user.` and its ACL, and says what was lost of the ACL.
    fn read(&mut self, path: &[u8], item: &mut Item) -> Result<Option<String>, RemoteFault> {
        let names = match llistxattr(path, &mut self.buffer[..]) {
            Err(Errno::OPNOTSUPP) => return Ok(None),
            filled => filled?.0.to_vec(),
        };
        let (names, mut total_bytes) = (names.split(|&byte| byte == 0), 0);
        for name in names.clone() {
            let Some(short) = name.strip_prefix(b"user.") else { continue };
            let Some(value) = value_of(path, name, &mut self.buffer)? else { continue };
            total_bytes += value.len();
            if item.xattrs.len() == XATTRS_MAX || total_bytes > XATTR_BYTES_MAX {
                return Err(RemoteFault::bad(format!("there are more than {XATTRS_MAX}, or 1 MiB")));
            }
            item.xattrs.0.push(Xattr { name: Bytes::copy_from_slice(short), value });
        }
        item.xattrs.0.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(self.read_acl(path, item, |wanted| names.clone().any(|name| name == wanted))?)
    }

    fn read_acl(
        &mut self,
        path: &[u8],
        item: &mut Item,
        may_have: impl Fn(&[u8]) -> bool,
    ) -> Result<Option<String>, Errno> {
        item.read_acl(&mut self.principals, |name| match may_have(name.as_bytes()) {
            true => value_of(path, name.as_bytes(), &mut self.buffer),
            false => Ok(None),
        })
    }
}
