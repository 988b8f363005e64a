//! A node's configuration: the checked settings that the rest of the program uses.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use crate::layout::{NamespacePath, Rule, Secret};

#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub secret: Secret,
    pub admin: SocketAddr,
    pub mds: Option<MdsConfig>,
    pub ds: Option<DsConfig>,
}

#[derive(Clone, Debug)]
pub struct MdsConfig {
    pub listen: SocketAddr,
    /// A folder. It may be missing, but its parent exists.
    pub store: PathBuf,
    pub lease: Duration,
    pub exports: Vec<Export>,
    pub policies: Vec<Rule>,
    pub cache_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    pub path: NamespacePath,
    pub clients: Vec<IpNet>,
    pub access: Access,
    pub squash: Squash,
    pub anonuid: u32,
    pub anongid: u32,
    /// Only calls from source ports below 1024 are served.
    pub secure: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ReadOnly,
    ReadWrite,
}

/// Whose calls run as the anonymous user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Squash {
    None,
    Root,
    All,
}

#[derive(Clone, Debug)]
pub struct DsConfig {
    pub listen: SocketAddr,
    pub advertise: Option<SocketAddr>,
    /// Each is `host:port`, to be resolved at every try.
    pub join: Vec<String>,
    pub drives: Vec<PathBuf>,
    pub engine: Engine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// io_uring where the kernel allows it, else threads.
    Auto,
    IoUring,
    Threads,
}
