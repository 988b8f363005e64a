//! NFSv3 data servers, and the cache that keeps their connections.

use std::sync::Arc;

use fanfs_rpc::{Credential, NoService, Target};
use fanfs_xdr::nfs4::*;
use fanfs_xdr::{Encoder, Xdr, nfs3};
use foldhash::HashMap;
use tokio::sync::Mutex;

use super::compound::{Endpoint, IO_BYTES_MAX};
use super::session::RetryBudget;
use super::{Compound, Error, Session};

const ADDRESS_BYTES_MAX: u32 = 4096;

pub struct Device {
    endpoint: Endpoint,
    pub read_bytes_max: u32,
    pub write_bytes_max: u32,
}

impl Device {
    pub async fn call<T: nfs3::Results>(
        &self,
        procedure: nfs3::Procedure,
        credential: &Credential,
        arguments: &impl Xdr,
    ) -> Result<T, Error> {
        let (procedure, credential) = (procedure as u32, credential.clone());
        let target = Target { program: nfs3::PROGRAM, version: nfs3::VERSION, procedure, credential };
        let mut retries = RetryBudget::default();
        loop {
            match self.endpoint.call(&target, Encoder::of(arguments)).await?.get::<nfs3::Reply<T>>()?.0 {
                Ok(reply) => return Ok(reply),
                Err(nfs3::Status::Jukebox) if retries.pause().await => {}
                Err(status) => return Err(Error::DataServer { address: self.endpoint.address, status }),
            }
        }
    }
}

pub struct Devices {
    connections: usize,
    /// The known devices. They are locked while one is fetched, so that it is fetched once.
    known: Mutex<HashMap<DeviceId, Arc<Device>>>,
}

impl Devices {
    pub fn new(connections: usize) -> Self {
        Self { connections, known: Mutex::default() }
    }

    pub async fn get(&self, session: &Session, id: DeviceId) -> Result<Arc<Device>, Error> {
        let mut known = self.known.lock().await;
        if let Some(device) = known.get(&id) {
            return Ok(device.clone());
        }
        let device = Arc::new(Box::pin(self.fetch(session, id)).await?);
        known.insert(id, device.clone());
        Ok(device)
    }

    async fn fetch(&self, session: &Session, device: DeviceId) -> Result<Device, Error> {
        let compound = Compound::new().then(GetDeviceInfoArgs {
            device,
            layout_type: LayoutType::FLEX_FILES,
            reply_bytes_max: ADDRESS_BYTES_MAX,
            notifications: Bitmap::EMPTY,
        });
        let reply = session.call(&compound).await?.take::<GetDeviceInfoArgs>()?;
        let FlexDevice { addresses, versions } = FlexDevice::from_bytes(reply.address.body)?;
        let version = versions.first().filter(|first| first.version == nfs3::VERSION);
        let mut addresses = addresses.iter().filter_map(NetAddress::to_socket_address);
        let (Some(version), Some(first)) = (version, addresses.next()) else {
            return Err(Error::Protocol("a data server does not offer NFSv3 over TCP; try --no-layouts"));
        };
        // Like Linux, this keeps to the first address that answers.
        let connect = |address| Endpoint::connect(address, self.connections, Arc::new(NoService));
        let mut endpoint = connect(first).await;
        while endpoint.is_err()
            && let Some(next) = addresses.next()
        {
            endpoint = connect(next).await;
        }
        Ok(Device {
            endpoint: endpoint?,
            read_bytes_max: version.read_bytes_max.clamp(1, IO_BYTES_MAX),
            write_bytes_max: version.write_bytes_max.clamp(1, IO_BYTES_MAX),
        })
    }
}
