//! The old NAS of the kernel cases: serves a directory read-only over NFSv3, with nfsserve.
//!
//!     nas ADDRESS:PORT DIRECTORY

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use nfsserve::fs_util::metadata_to_fattr3;
use nfsserve::nfs::nfsstat3::{NFS3ERR_IO, NFS3ERR_NOENT, NFS3ERR_ROFS, NFS3ERR_STALE};
use nfsserve::nfs::{fattr3, fileid3, filename3, nfspath3, nfsstat3, sattr3};
use nfsserve::tcp::{NFSTcp, NFSTcpListener};
use nfsserve::vfs::{DirEntry, NFSFileSystem, ReadDirResult, VFSCapabilities};
use parking_lot::Mutex;

type Answer<T> = Result<T, nfsstat3>;

/// An exported directory. A file's id is its inode number.
struct Nas {
    root: fileid3,
    paths: Mutex<HashMap<fileid3, PathBuf>>,
}

impl Nas {
    fn find(&self, path: PathBuf) -> Answer<fattr3> {
        let status = path.symlink_metadata().map_err(|_| NFS3ERR_NOENT)?;
        self.paths.lock().insert(status.ino(), path);
        let (mode, nlink) = (status.mode() & 0o7777, status.nlink() as u32);
        Ok(fattr3 { mode, nlink, ..metadata_to_fattr3(status.ino(), &status) })
    }

    fn path(&self, file: fileid3) -> Answer<PathBuf> {
        let path = self.paths.lock().get(&file).cloned();
        path.filter(|path| path.symlink_metadata().is_ok_and(|status| status.ino() == file))
            .ok_or(NFS3ERR_STALE)
    }
}

#[async_trait::async_trait]
impl NFSFileSystem for Nas {
    fn capabilities(&self) -> VFSCapabilities {
        VFSCapabilities::ReadOnly
    }

    fn root_dir(&self) -> fileid3 {
        self.root
    }

    async fn lookup(&self, directory: fileid3, name: &filename3) -> Answer<fileid3> {
        self.find(self.path(directory)?.join(OsStr::from_bytes(name))).map(|found| found.fileid)
    }

    async fn getattr(&self, file: fileid3) -> Answer<fattr3> {
        self.find(self.path(file)?)
    }

    async fn read(&self, file: fileid3, offset: u64, count: u32) -> Answer<(Vec<u8>, bool)> {
        let mut data = vec![0; count as usize];
        let length = File::open(self.path(file)?).and_then(|file| file.read_at(&mut data, offset));
        data.truncate(length.map_err(|_| NFS3ERR_IO)?);
        let is_end = data.len() < count as usize;
        Ok((data, is_end))
    }

    /// Lists a page. The cookie is the last entry's id, so a page must not end between two names of one file.
    async fn readdir(&self, directory: fileid3, after: fileid3, count: usize) -> Answer<ReadDirResult> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(self.path(directory)?).map_err(|_| NFS3ERR_IO)?.flatten() {
            let attr = self.find(entry.path())?;
            entries.push(DirEntry { fileid: attr.fileid, name: entry.file_name().into_vec().into(), attr });
        }
        entries.retain(|entry| entry.fileid > after);
        entries.sort_by_key(|entry| entry.fileid);
        let end = entries.len() <= count;
        entries.truncate(count);
        Ok(ReadDirResult { entries, end })
    }

    async fn readlink(&self, file: fileid3) -> Answer<nfspath3> {
        Ok(self.path(file)?.read_link().map_err(|_| NFS3ERR_IO)?.into_os_string().into_vec().into())
    }

    async fn setattr(&self, _: fileid3, _: sattr3) -> Answer<fattr3> {
        Err(NFS3ERR_ROFS)
    }

    async fn write(&self, _: fileid3, _: u64, _: &[u8]) -> Answer<fattr3> {
        Err(NFS3ERR_ROFS)
    }

    async fn create(&self, _: fileid3, _: &filename3, _: sattr3) -> Answer<(fileid3, fattr3)> {
        Err(NFS3ERR_ROFS)
    }

    async fn create_exclusive(&self, _: fileid3, _: &filename3) -> Answer<fileid3> {
        Err(NFS3ERR_ROFS)
    }

    async fn mkdir(&self, _: fileid3, _: &filename3) -> Answer<(fileid3, fattr3)> {
        Err(NFS3ERR_ROFS)
    }

    async fn remove(&self, _: fileid3, _: &filename3) -> Answer<()> {
        Err(NFS3ERR_ROFS)
    }

    async fn rename(&self, _: fileid3, _: &filename3, _: fileid3, _: &filename3) -> Answer<()> {
        Err(NFS3ERR_ROFS)
    }

    async fn symlink(
        &self,
        _: fileid3,
        _: &filename3,
        _: &nfspath3,
        _: &sattr3,
    ) -> Answer<(fileid3, fattr3)> {
        Err(NFS3ERR_ROFS)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, address, directory] = &Vec::from_iter(std::env::args())[..] else {
        anyhow::bail!("usage: nas ADDRESS:PORT DIRECTORY");
    };
    let root = fs::metadata(directory)?.ino();
    let nas = Nas { root, paths: Mutex::new([(root, directory.into())].into()) };
    Ok(NFSTcpListener::bind(address, nas).await?.handle_forever().await?)
}
