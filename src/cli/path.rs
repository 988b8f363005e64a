//! A command's path: from the root of the namespace, or under a mount of the cluster on this machine.
//!
//! What exists in the namespace, or would be made in one of its directories, keeps that meaning wherever the command
//! runs. Only a path that starts with `.` or `..` is looked for on this machine first.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use fanfs_control::Query;
use fanfs_control::activity::{ActivityQuery, PathReport};

use super::cluster::Options;
use super::mounts::{Mount, Mounts};

#[derive(Clone, Debug)]
pub struct ClusterPath(PathBuf);

impl From<OsString> for ClusterPath {
    fn from(path: OsString) -> Self {
        Self(path.into())
    }
}

fn bytes(path: PathBuf) -> Bytes {
    path.into_os_string().into_vec().into()
}

/// The full form of `path`, without symbolic links. It need not exist, but then has no `..` in the part that does not.
pub fn real_path(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let (real, rest) =
        path.ancestors().find_map(|above| above.canonicalize().ok().zip(path.strip_prefix(above).ok()))?;
    let is_plain = rest.components().all(|part| matches!(part, Component::Normal(_)));
    is_plain.then(|| real.components().chain(rest.components()).collect())
}

pub fn from_root(path: &[u8]) -> PathBuf {
    Path::new("/").join(OsStr::from_bytes(path))
}

fn look_up(path: &Path, options: &Options) -> anyhow::Result<PathReport> {
    options.fetch(&Query::Activity(ActivityQuery::Path(bytes(path.into()))))
}

fn translate(mounts: &Mounts, volume: &str, local: &Path) -> Option<PathBuf> {
    mounts.holding(local).filter(|mount| mount.volume.as_deref() == Some(volume))?.remote_path(local)
}

/// The namespace path for a [`real_path`] of this machine, if that lies under a mount of the cluster.
pub fn in_namespace(local: &Path, options: &Options) -> anyhow::Result<Option<PathBuf>> {
    let mounts = Mounts::read().unwrap_or_default();
    if !mounts.holding(local).is_some_and(Mount::is_nfs) {
        return Ok(None);
    }
    Ok(translate(&mounts, &look_up(Path::new("/"), options)?.volume, local))
}

impl ClusterPath {
    /// The path from the root of the namespace. It need not exist.
    pub fn resolve(self, options: &Options) -> anyhow::Result<Bytes> {
        let mounts = Mounts::read().unwrap_or_default();
        if !mounts.0.iter().any(Mount::is_nfs) {
            return Ok(bytes(self.0));
        }
        let report = look_up(&self.0, options)?;
        let translate = |local: &Path| translate(&mounts, &report.volume, local);
        if !self.is_in_namespace(&report) {
            return Ok(bytes(real_path(&self.0).and_then(|local| translate(&local)).unwrap_or(self.0)));
        }
        let own = Path::new("/").join(&self.0);
        let local = std::path::absolute(&self.0).ok().and_then(|local| translate(&local));
        if let Some(other) = local.filter(|other| *other != own && self.0 != Path::new("/")) {
            let _ =
                writeln!(io::stderr(), "fanfs: taking {own:?} of the namespace; the local path is {other:?}");
        }
        Ok(bytes(self.0))
    }

    fn is_in_namespace(&self, report: &PathReport) -> bool {
        let is_local = matches!(self.0.components().next(), Some(Component::CurDir | Component::ParentDir));
        !is_local && (report.missing_names == 0 || report.missing_names == 1 && report.found_names > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_namespace_keeps_what_it_has_or_has_a_directory_for() {
        for (path, found_names, missing_names, expected) in [
            ("/", 0, 0, true),
            ("/data/f", 2, 0, true),
            ("data/f", 2, 0, true),
            ("/data/new", 1, 1, true),
            ("/mnt", 0, 1, false),
            ("/mnt/fanfs/f", 1, 2, false),
            ("./data/f", 2, 0, false),
            (".", 0, 0, false),
        ] {
            let report = PathReport { volume: String::new(), found_names, missing_names };
            assert_eq!(ClusterPath(path.into()).is_in_namespace(&report), expected, "{path}");
        }
    }

    #[test]
    fn links_are_followed_as_far_as_the_path_exists() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        std::fs::create_dir(top.join("mount")).unwrap();
        std::os::unix::fs::symlink("mount", top.join("link")).unwrap();
        assert_eq!(real_path(&top.join("link/new/file")), Some(top.join("mount/new/file")));
        assert_eq!(real_path(&top.join("link/new/../file")), None);
    }
}
