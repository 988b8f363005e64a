//! What the workloads run on: NFS clients of our own, or a mounted directory.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use fanfs_xdr::nfs4::{FileHandle, FileType, Stability, Status};

use super::client::{self, Client, Intent, Stat};
use super::mounted;

#[derive(Clone)]
pub enum Directory<'a> {
    /// A directory on a server. The lanes of a workload are dealt out to the clients.
    Wire(&'a [Client], FileHandle),
    Mounted(Arc<Path>),
}

pub enum File<'a> {
    Wire(client::File<'a>),
    Mounted(mounted::File),
}

fn client_of(clients: &[Client], lane: u64) -> &Client {
    &clients[lane as usize % clients.len()]
}

impl<'a> Directory<'a> {
    pub fn client_count(&self) -> u64 {
        match self {
            Self::Wire(clients, _) => clients.len() as u64,
            Self::Mounted(_) => 1,
        }
    }

    /// The payload that has gone straight to and from data servers, as far as that is known.
    pub fn direct_bytes(&self) -> u64 {
        match self {
            Self::Wire(clients, _) => clients.iter().map(Client::direct_bytes).sum(),
            Self::Mounted(_) => 0,
        }
    }

    pub async fn stat(&self, lane: u64, name: &str) -> anyhow::Result<Stat> {
        Ok(match self {
            Self::Wire(clients, handle) => client_of(clients, lane).lookup(handle, name).await?.1,
            Self::Mounted(path) => mounted::stat(path.join(name)).await?,
        })
    }

    /// Enters a directory, or returns `None` if there is none of this name.
    pub async fn enter(&self, name: &str) -> anyhow::Result<Option<Self>> {
        Ok(match self {
            Self::Wire(clients, handle) => match clients[0].lookup(handle, name).await {
                Err(error) if error.status() == Some(Status::NoEnt) => None,
                found => Some(Self::Wire(clients, found?.0)),
            },
            Self::Mounted(path) => {
                let path = path.join(name);
                path.try_exists()?.then(|| Self::Mounted(path.into()))
            }
        })
    }

    pub async fn enter_or_make(&self, name: &str) -> anyhow::Result<Self> {
        Ok(match (self.enter(name).await?, self) {
            (Some(directory), _) => directory,
            (None, Self::Wire(clients, handle)) => {
                Self::Wire(clients, clients[0].make_directory(handle, name).await?)
            }
            (None, Self::Mounted(path)) => {
                mounted::make_directory(path.join(name)).await?;
                Self::Mounted(path.join(name).into())
            }
        })
    }

    pub async fn remove(&self, lane: u64, name: &str, kind: FileType) -> anyhow::Result<()> {
        match self {
            Self::Wire(clients, handle) => client_of(clients, lane).remove(handle, name).await?,
            Self::Mounted(path) => mounted::remove(path.join(name), kind).await?,
        }
        Ok(())
    }

    /// Shows `visit` each entry's name and attributes.
    pub async fn list(&self, lane: u64, visit: impl FnMut(&[u8], Stat)) -> anyhow::Result<()> {
        match self {
            Self::Wire(clients, handle) => client_of(clients, lane).list(handle, visit).await?,
            Self::Mounted(path) => mounted::list(path.clone(), visit).await?,
        }
        Ok(())
    }

    pub async fn open(&self, lane: u64, name: &str, intent: Intent) -> anyhow::Result<File<'a>> {
        Ok(match self {
            Self::Wire(clients, handle) => {
                File::Wire(client_of(clients, lane).open(handle, name, intent).await?)
            }
            Self::Mounted(path) => File::Mounted(mounted::File::open(path.join(name), intent).await?),
        })
    }
}

impl File<'_> {
    /// The attributes as of the open.
    pub fn stat(&self) -> Stat {
        match self {
            Self::Wire(file) => file.stat,
            Self::Mounted(file) => file.stat,
        }
    }

    /// Reads a range, which may be short. No bytes mean the end of the file.
    pub async fn read(&self, offset: u64, count: u32) -> anyhow::Result<Bytes> {
        Ok(match self {
            Self::Wire(file) => file.read(offset, count).await?,
            Self::Mounted(file) => file.read(offset, count).await?,
        })
    }

    pub async fn write(&self, offset: u64, data: Bytes, stable: Stability) -> anyhow::Result<()> {
        match self {
            Self::Wire(file) => file.write(offset, data, stable).await?,
            Self::Mounted(file) => file.write(offset, data).await?,
        }
        Ok(())
    }

    /// Closes the file. What was written is durable afterwards.
    pub async fn close(self) -> anyhow::Result<()> {
        match self {
            Self::Wire(file) => file.close().await?,
            Self::Mounted(file) => file.close().await?,
        }
        Ok(())
    }
}
