//! Looking up, listing, making and removing names.

use bytes::Bytes;
use fanfs_xdr::nfs4::*;

use super::attributes::{ENTRY, STAT, mode};
use super::{Client, Compound, Error, Session, Stat};

/// The size of the reply that Linux starts a listing with.
const LISTING_BYTES: u32 = 64 * 1024;

pub(super) fn component(name: &str) -> Bytes {
    Bytes::copy_from_slice(name.as_bytes())
}

pub(super) async fn lookup(
    session: &Session,
    directory: &FileHandle,
    name: &str,
) -> Result<(FileHandle, Stat), Error> {
    let compound =
        Compound::at(directory).then(LookupArgs(component(name))).then(GetFhArgs).then(GetAttrArgs(STAT));
    let mut results = session.call_at(&compound).await?;
    results.take::<LookupArgs>()?;
    Ok((results.take::<GetFhArgs>()?.0, Stat::decode(results.take::<GetAttrArgs>()?.0)?))
}

impl Client {
    pub async fn lookup(&self, directory: &FileHandle, name: &str) -> Result<(FileHandle, Stat), Error> {
        lookup(&self.session, directory, name).await
    }

    pub async fn make_directory(&self, parent: &FileHandle, name: &str) -> Result<FileHandle, Error> {
        let create =
            CreateArgs { kind: CreateType::Directory, name: component(name), attributes: mode(0o755) };
        let compound = Compound::at(parent).then(create).then(GetFhArgs).then(GetAttrArgs(STAT)).cached();
        let mut results = self.session.call_at(&compound).await?;
        results.take::<CreateArgs>()?;
        Ok(results.take::<GetFhArgs>()?.0)
    }

    pub async fn remove(&self, directory: &FileHandle, name: &str) -> Result<(), Error> {
        let compound = Compound::at(directory).then(RemoveArgs(component(name))).cached();
        self.session.call_at(&compound).await?.take::<RemoveArgs>().map(drop)
    }

    /// Shows `visit` each entry's name and attributes.
    pub async fn list(
        &self,
        directory: &FileHandle,
        mut visit: impl FnMut(&[u8], Stat),
    ) -> Result<(), Error> {
        let mut next = ReadDirArgs {
            cookie: 0,
            verifier: Verifier::default(),
            directory_bytes_max: LISTING_BYTES,
            reply_bytes_max: LISTING_BYTES,
            attributes: ENTRY,
        };
        loop {
            let start = next.cookie;
            let mut results = self.session.call_at(&Compound::at(directory).then(next.clone())).await?;
            next.verifier = results.take::<ReadDirArgs>()?.verifier;
            loop {
                match results.get()? {
                    DirectoryItem::Entry(entry) => {
                        next.cookie = entry.cookie;
                        visit(&entry.name, Stat::decode(entry.attributes)?);
                    }
                    DirectoryItem::End { eof: true } => return Ok(()),
                    DirectoryItem::End { .. } if next.cookie != start => break,
                    DirectoryItem::End { .. } => return Err(Error::Protocol("a listing makes no progress")),
                }
            }
        }
    }
}
