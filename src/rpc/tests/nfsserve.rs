//! Our client and NFSv3 types against a server that others wrote.

use ::nfsserve::nfs::{fattr3, fileid3, filename3, nfspath3, nfsstat3, sattr3};
use ::nfsserve::tcp::{NFSTcp, NFSTcpListener};
use ::nfsserve::vfs::{NFSFileSystem, ReadDirResult, VFSCapabilities};
use fanfs_xdr::rpc::AuthSys;
use fanfs_xdr::{Opaque, nfs3};

use super::net::SourcePort;
use super::*;

#[tokio::test]
async fn null_and_read() {
    let contents = pattern(0, MIB + 5);
    let file = OneFile(contents.clone());
    let handle = Opaque(file.id_to_fh(2).data.into());
    let server = NFSTcpListener::bind("127.0.0.1:0", file).await.unwrap();
    let address = ([127, 0, 0, 1], server.get_listen_port()).into();
    tokio::spawn(async move { server.handle_forever().await });

    let stream = net::connect(address, SourcePort::Any).await.unwrap();
    let client = Connection::start(stream, Arc::new(NoService), Limits::new(RECORD_BYTES_MAX, MIB));
    let call = async |procedure: nfs3::Procedure, arguments| {
        let identity =
            AuthSys { machine: Opaque("client".into()), gids: (1..4).collect(), ..AuthSys::default() };
        let credential = Credential::Sys(identity);
        let target = Target {
            program: nfs3::PROGRAM,
            version: nfs3::VERSION,
            procedure: procedure as u32,
            credential,
        };
        client.call(&target, arguments).await.unwrap()
    };
    let read = async |handle, offset| {
        let arguments = Encoder::of(&nfs3::ReadArgs { handle, offset, count: MIB as u32 });
        call(nfs3::Procedure::Read, arguments).await.get::<nfs3::Reply<nfs3::ReadOk>>().unwrap().0
    };

    assert_eq!(call(nfs3::Procedure::Null, Encoder::new()).await.remaining(), 0);
    let (head, tail) = tokio::join!(read(handle.clone(), 0), read(handle, MIB as u64));
    let (head, tail) = (head.unwrap(), tail.unwrap());
    assert!(!head.eof && tail.eof && [head.data, tail.data].concat() == contents);
    assert_eq!((tail.count, tail.attributes.unwrap().size), (5, contents.len() as u64));
    assert_eq!(read(Opaque("bad".into()), 0).await, Err(nfs3::Status::BadHandle));
}

struct OneFile(Bytes);

#[async_trait::async_trait]
impl NFSFileSystem for OneFile {
    fn capabilities(&self) -> VFSCapabilities {
        VFSCapabilities::ReadOnly
    }

    fn root_dir(&self) -> fileid3 {
        1
    }

    async fn getattr(&self, fileid: fileid3) -> Result<fattr3, nfsstat3> {
        Ok(fattr3 { fileid, size: self.0.len() as u64, ..fattr3::default() })
    }

    async fn read(&self, _: fileid3, offset: u64, count: u32) -> Result<(Vec<u8>, bool), nfsstat3> {
        let end = self.0.len().min(offset as usize + count as usize);
        Ok((self.0[offset as usize..end].to_vec(), end == self.0.len()))
    }

    async fn lookup(&self, _: fileid3, _: &filename3) -> Result<fileid3, nfsstat3> {
        Err(nfsstat3::NFS3ERR_NOTSUPP)
    }

    async fn setattr(&self, _: fileid3, _: sattr3) -> Result<fattr3, nfsstat3> {
        Err(nfsstat3::NFS3ERR_NOTSUPP)
    }

    async fn write(&self, _: fileid3, _: u64, _: &[u8]) -> Result<fattr3, nfsstat3> {
        Err(nfsstat3::NFS3ERR_NOTSUPP)
    }

    async fn create(&self, _: fileid3, _: &filename3, _: sattr3) -> Result<(fileid3, fattr3), nfsstat3> {
        Err(nfsstat3::NFS3ERR_NOTSUPP)
    }

    async fn create_exclusive(&self, _: fileid3, _: &filename3) -> Result<fileid3, nfsstat3> {
        Err(nfsstat3::NFS3ERR_NOTSUPP)
    }

    async fn mkdir(&self, _: fileid3, _: &filename3) -> Result<(fileid3, fattr3), nfsstat3> {
        Err(nfsstat3::NFS3ERR_NOTSUPP)
    }

    async fn remove(&self, _: fileid3, _: &filename3) -> Result<(), nfsstat3> {
        Err(nfsstat3::NFS3ERR_NOTSUPP)
    }

    async fn rename(&self, _: fileid3, _: &filename3, _: fileid3, _: &filename3) -> Result<(), nfsstat3> {
        Err(nfsstat3::NFS3ERR_NOTSUPP)
    }

    async fn readdir(&self, _: fileid3, _: fileid3, _: usize) -> Result<ReadDirResult, nfsstat3> {
        Err(nfsstat3::NFS3ERR_NOTSUPP)
    }

    async fn symlink(
        &self,
        _: fileid3,
        _: &filename3,
        _: &nfspath3,
        _: &sattr3,
    ) -> Result<(fileid3, fattr3), nfsstat3> {
        Err(nfsstat3::NFS3ERR_NOTSUPP)
    }

    async fn readlink(&self, _: fileid3) -> Result<nfspath3, nfsstat3> {
        Err(nfsstat3::NFS3ERR_NOTSUPP)
    }
}
