//! The files and directories that a configuration consists of or names. Nothing here changes them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fanfs_layout::Secret;
use rustix::fs::{Access, AtFlags, CWD};

use super::error::Fault;

const FILE_BYTES_MAX: u64 = 1 << 20;

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    Ok(bytes)
}

pub fn directory_of(file: &Path) -> Result<PathBuf, Fault> {
    let mut path = std::path::absolute(file)
        .map_err(|error| Fault::new(format!("cannot tell where it is: {error}"), "give its full path"))?;
    path.pop();
    Ok(path)
}

pub fn read_text(file: &Path) -> Result<String, Fault> {
    let bytes = read_bounded(file).map_err(|error| {
        let suggestion = match error.kind() {
            io::ErrorKind::PermissionDenied => "run as a user who may read it",
            _ => "give the path of a node's YAML file; `fanfs serve DIR` writes one as DIR/fanfs.yaml",
        };
        Fault::new(format!("cannot read the configuration: {error}"), suggestion)
    })?;
    // It follows a byte order mark: YAML allows UTF-16 after one, and Windows PowerShell writes it.
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        let line = text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count() + 1;
        let fault =
            Fault::new(format!("the text is not valid {}", encoding.name()), "save the file as UTF-8");
        return Err(fault.at(line as u64));
    }
    Ok(text.into_owned())
}

pub fn read_secret(path: &Path) -> Result<Secret, Fault> {
    let make = "copy it from another node, or for a new cluster make one: \
                (umask 077; head -c 32 /dev/urandom | base64 >FILE)";
    let text = read_bounded(path).map_err(|error| {
        let denied = error.kind() == io::ErrorKind::PermissionDenied;
        Fault::new(
            format!("cannot read {path:?}: {error}"),
            if denied { "run as a user who may read it" } else { make },
        )
    })?;
    Secret::from_text(&text).ok_or_else(|| {
        Fault::new(format!("{path:?} is too short: a secret has {} bytes or more", Secret::BYTES_MIN), make)
    })
}

/// A directory, and the line that names it.
pub struct Directory {
    pub path: PathBuf,
    pub line: u64,
}

/// The directories that the servers will write to.
#[derive(Default)]
pub struct Directories {
    pub store: Option<Directory>,
    pub drives: Vec<Directory>,
}

impl Directories {
    pub fn check(&self) -> Result<(), Fault> {
        if let Some(store) = &self.store {
            check_store(&store.path).map_err(|fault| fault.under("store").at(store.line))?;
        }
        for (index, drive) in self.drives.iter().enumerate() {
            self.check_drive(&drive.path, &self.drives[..index])
                .map_err(|fault| fault.under("drives").at(drive.line))?;
        }
        Ok(())
    }

    fn check_drive(&self, path: &Path, earlier: &[Directory]) -> Result<(), Fault> {
        check_directory(path, "mount the drive there, or create the directory if the drive is new")?;
        if self.store.as_ref().is_some_and(|store| lies_in(path, &store.path)) {
            return Err(Fault::new(
                format!("{path:?} is, or lies in, the store"),
                "give each a directory of its own",
            ));
        }
        for Directory { path: other, .. } in earlier {
            let cause = match (lies_in(path, other), lies_in(other, path)) {
                (true, true) => format!("{path:?} and {other:?} are the same drive"),
                (false, false) => continue,
                _ => format!("of {path:?} and {other:?}, one lies in the other"),
            };
            return Err(Fault::new(cause, "list each drive once, by a directory of its own"));
        }
        Ok(())
    }
}

/// Checks that a store can be made or opened at `path`. The store makes its own directory but no parent, whose absence
/// may mean a disk that is not mounted.
fn check_store(path: &Path) -> Result<(), Fault> {
    let missing = path.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
    let directory = path.parent().filter(|_| missing).unwrap_or(path);
    check_directory(directory, "create that directory, or mount the disk that holds it")
}

fn check_directory(path: &Path, if_missing: &str) -> Result<(), Fault> {
    let unusable = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => Fault::new(format!("{path:?} does not exist"), if_missing),
        _ => Fault::new(
            format!("cannot write to {path:?}: {error}"),
            "name a directory that the user who runs fanfs may write to",
        ),
    };
    if !fs::metadata(path).map_err(unusable)?.is_dir() {
        return Err(Fault::new(
            format!("{path:?} is not a directory"),
            "name a directory; a raw device must first get a file system and be mounted",
        ));
    }
    let rights = Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK;
    rustix::fs::accessat(CWD, path, rights, AtFlags::empty()).map_err(|error| unusable(error.into()))
}

/// Whether `inner` is `outer` or below it on the same file system, seen through links and bind mounts.
fn lies_in(inner: &Path, outer: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|status| (status.dev(), status.ino()));
    let (Ok(inner), Some(outer)) = (inner.canonicalize(), identity(outer)) else { return false };
    inner
        .ancestors()
        .filter_map(identity)
        .take_while(|(device, _)| *device == outer.0)
        .any(|directory| directory == outer)
}
