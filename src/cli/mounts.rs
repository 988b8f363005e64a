//! This machine's mounts, from `/proc` alone: looking at a mount itself would hang while its server is away.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::Context;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mount {
    pub point: PathBuf,
    /// The device, as `major:minor`. Mounts that share it share their caches, options and statistics.
    pub device: String,
    pub kind: String,
    /// What is mounted: for NFS, `server:/path`. That of a bind mount has the whole path.
    pub source: OsString,
    /// The options of the file system, not of this one mount of it.
    pub options: String,
    /// The id that an NFS server gave its file system, as two hexadecimal numbers.
    pub volume: Option<String>,
}

/// This machine's mounts, in the order of mounting.
#[derive(Default)]
pub struct Mounts(pub Vec<Mount>);

/// Undoes the octal escapes in which the kernel writes white space and backslashes.
pub fn unescape(mut field: &[u8]) -> OsString {
    let mut bytes = Vec::new();
    loop {
        let (byte, rest) = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a & 7) << 6 | (b & 7) << 3 | c & 7, rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(bytes),
        };
        bytes.push(byte);
        field = rest;
    }
}

impl Mount {
    /// Parses a line of `mountinfo`: see proc(5).
    fn parse(line: &[u8], volumes: &str) -> Option<Self> {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
        let (device, point) = (text(fields.get(2)?), unescape(fields.get(4)?).into());
        let mut tail = fields.iter().skip(6).skip_while(|&&field| field != b"-").skip(1);
        let (kind, source, options) = (text(tail.next()?), unescape(tail.next()?), text(tail.next()?));
        let volume = volumes.lines().find_map(|line| {
            let mut columns = line.split_whitespace().skip(3);
            (columns.next()? == device).then_some(columns.next()?.to_owned())
        });
        Some(Self { point, device, kind, source, options, volume })
    }

    /// The value of an option, which is empty for a flag.
    pub fn option(&self, name: &str) -> Option<&str> {
        let mut options =
            self.options.split(',').map(|option| option.split_once('=').unwrap_or((option, "")));
        options.find_map(|(key, value)| (key == name).then_some(value))
    }

    pub fn is_nfs(&self) -> bool {
        matches!(&self.kind[..], "nfs" | "nfs4")
    }

    /// The server's path for `local`, which lies under this mount.
    pub fn remote_path(&self, local: &Path) -> Option<PathBuf> {
        let source = self.source.as_bytes();
        let path = &source[source.windows(2).position(|pair| pair == b":/")? + 1..];
        let below = local.strip_prefix(&self.point).ok()?;
        Some(Path::new(std::ffi::OsStr::from_bytes(path)).components().chain(below.components()).collect())
    }
}

impl Mounts {
    pub fn read() -> anyhow::Result<Self> {
        let table = fs::read("/proc/self/mountinfo").context("cannot read /proc/self/mountinfo")?;
        // A container with a network of its own sees none.
        Ok(Self::parse(&table, &fs::read_to_string("/proc/net/nfsfs/volumes").unwrap_or_default()))
    }

    pub fn parse(table: &[u8], volumes: &str) -> Self {
        Self(table.split(|&byte| byte == b'\n').filter_map(|line| Mount::parse(line, volumes)).collect())
    }

    /// The mount that holds `path`, which is absolute and has no symbolic link.
    pub fn holding(&self, path: &Path) -> Option<&Mount> {
        let above = self.0.iter().filter(|mount| path.starts_with(&mount.point));
        above.max_by_key(|mount| mount.point.as_os_str().len())
    }
}

#[cfg(test)]
mod tests {
    use fanfs_testkit::fuzz::{damaged, rounds};

    use super::*;

    const TABLE: &[u8] = br"24 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw
30 24 0:29 / /data rw - autofs systemd-1 rw
35 30 0:30 / /data rw,relatime shared:7 master:2 - nfs4 192.0.2.1:/ rw,vers=4.2
36 24 0:30 / /my\040sets rw - nfs4 [2001:db8::1]:/sets/a\134b rw,vers=4.2
37 35 0:31 / /data/tmp rw - tmpfs tmp rw
38 24 0:32 / /other rw - nfs4 192.0.2.9:/ rw,vers=4.2
";
    const VOLUMES: &str = "NV SERVER   PORT DEV          FSID                              FSC
v4 c0000201  801 0:30         a4:5c no
v4 c0000209  801 0:32         1:2 no
";

    #[test]
    fn a_path_belongs_to_the_deepest_and_latest_mount() {
        let mounts = Mounts::parse(TABLE, VOLUMES);
        let kind = |path| &mounts.holding(Path::new(path)).unwrap().kind;
        assert_eq!(
            ["/data", "/data/x", "/data/tmp/x", "/database"].map(kind),
            ["nfs4", "nfs4", "tmpfs", "ext4"]
        );
        let mount = mounts.holding(Path::new("/my sets/f")).unwrap();
        assert_eq!(mount.volume.as_deref(), Some("a4:5c"));
        assert_eq!(["vers", "rw", "soft"].map(|name| mount.option(name)), [Some("4.2"), Some(""), None]);
        assert_eq!(mount.remote_path(Path::new("/my sets/f")), Some(r"/sets/a\b/f".into()));
    }

    #[test]
    fn fuzzed_mountinfo_costs_only_the_damaged_lines() {
        let intact = Mounts::parse(TABLE, "").0;
        rounds(500, |_| {
            let table = [&damaged(TABLE)[..], b"\n", TABLE].concat();
            assert!(Mounts::parse(&table, "").0.ends_with(&intact));
            let mounts = Mounts::parse(&table, &String::from_utf8_lossy(&damaged(VOLUMES.as_bytes())));
            for mount in mounts.0.iter().filter(|mount| mount.point.is_absolute()) {
                let local = mount.point.join("a file");
                assert!(mounts.holding(&local).is_some());
                assert!(
                    mount
                        .remote_path(&local)
                        .is_none_or(|path| path.is_absolute() && path.ends_with("a file"))
                );
            }
        });
    }
}
