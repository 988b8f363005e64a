//! A small NFSv4.1 and 4.2 client that sends what Linux 6.12 would send, and caches nothing but devices. The kernel
//! case `the_generator_sends_what_linux_does` compares the two.
//!
//! It has two layers. [`Compound`] and [`Session`] send any operations, and suit protocol tests too.
//! [`Client`] and [`File`] offer names and bytes, and follow flexible-files layouts if there are any.
//! It waits and retries where a healthy server may ask for that, but recovers from nothing: after a
//! lost connection or a restart a measurement is void, so these are errors.

mod attributes;
mod callback;
pub mod compound;
mod device;
mod file;
mod layout;
mod namespace;
mod session;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::Context;
use fanfs_xdr::nfs4::*;

pub use self::attributes::Stat;
use self::attributes::{VOLUME, Volume, open_wants};
use self::callback::Callbacks;
pub use self::compound::{Compound, Error};
use self::device::Devices;
pub use self::file::{File, Intent};
pub use self::session::{Session, SessionOptions};

pub struct Options {
    pub server: SocketAddr,
    /// The directory to mount, from the server's root.
    pub path: String,
    /// The number of connections to the server, and to each data server.
    pub connections: usize,
    pub slots: u32,
    pub use_layouts: bool,
}

pub struct Client {
    session: Arc<Session>,
    root: FileHandle,
    volume: Volume,
    /// What an OPEN adds to its access, unless it is for direct I/O.
    open_wants: ShareAccess,
    use_layouts: bool,
    callbacks: Arc<Callbacks>,
    devices: Devices,
    /// Whether a file was closed without returning its layout, which the server then still counts.
    forgot_layouts: AtomicBool,
    direct_bytes: AtomicU64,
}

impl Client {
    pub async fn mount(options: &Options) -> anyhow::Result<Self> {
        let callbacks = Arc::new(Callbacks::default());
        let Options { server, connections, slots, .. } = *options;
        let connect = async |minor_version| {
            let options = SessionOptions { connections, slots, minor_version, ..SessionOptions::new(server) };
            Session::connect(&options, callbacks.clone()).await
        };
        let session = match connect(2).await {
            Err(error) if error.status() == Some(Status::MinorVersionMismatch) => connect(1).await,
            session => session,
        };
        let session = session.with_context(|| format!("cannot start an NFSv4.1 session with {server}"))?;
        let (root, volume, open_wants) = match probe(&session, &options.path).await {
            Ok(found) => found,
            Err(error) => {
                // The first error is the one worth telling.
                session.destroy().await.ok();
                return Err(error).with_context(|| format!("cannot mount {:?}", options.path));
            }
        };
        session.keep_alive(volume.lease);
        Ok(Self {
            use_layouts: options.use_layouts && session.is_metadata_server() && volume.has_flexible_files,
            session,
            root,
            volume,
            open_wants,
            callbacks,
            devices: Devices::new(connections),
            forgot_layouts: AtomicBool::new(false),
            direct_bytes: AtomicU64::new(0),
        })
    }

    pub fn root(&self) -> &FileHandle {
        &self.root
    }

    /// How many calls the server allows in flight.
    pub fn slots(&self) -> u32 {
        self.session.slots()
    }

    /// The payload that has gone straight to and from data servers.
    pub fn direct_bytes(&self) -> u64 {
        self.direct_bytes.load(Ordering::Relaxed)
    }

    /// Unmounts, and leaves no state on the server. All files must be closed.
    pub async fn unmount(self) -> Result<(), Error> {
        if self.forgot_layouts.into_inner() {
            let all = layout::return_arguments(LayoutReturn::All);
            self.session.call_at(&Compound::at(&self.root).then(all)).await?.take::<LayoutReturnArgs>()?;
        }
        self.session.destroy().await
    }
}

async fn probe(session: &Session, path: &str) -> Result<(FileHandle, Volume, ShareAccess), Error> {
    let mut results = session.call(&Compound::new().then(PutRootFhArgs).then(GetFhArgs)).await?;
    results.take::<PutRootFhArgs>()?;
    let mut directory = results.take::<GetFhArgs>()?.0;
    for name in path.split('/').filter(|name| !name.is_empty()) {
        directory = namespace::lookup(session, &directory, name).await?.0;
    }
    let mut results = session.call_at(&Compound::at(&directory).then(GetAttrArgs(VOLUME))).await?;
    let volume = Volume::decode(results.take::<GetAttrArgs>()?.0)?;
    let asking = Compound::at(&directory).then(GetAttrArgs(Bitmap::of(&[Attribute::OpenArguments])));
    let wants = match session.call_at(&asking).await?.take::<GetAttrArgs>() {
        // Some servers refuse an attribute that they have never heard of.
        Err(error) if matches!(error.status(), Some(Status::Inval | Status::AttrNotSupp)) => {
            ShareAccess::empty()
        }
        answer => open_wants(answer?.0)?,
    };
    Ok((directory, volume, wants))
}
