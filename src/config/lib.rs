//! A node's configuration: the checked settings that the rest of the program uses.
//!
//! `document` turns YAML into a tree that remembers its lines, `schema` and `policies` read the keys,
//! `values`, `units` and `tiers` parse what they hold, and `files` checks what they name on disk. Every fault
//! carries its line and a way to mend it. `docs/reference/configuration.md` is the reference for users.

mod document;
mod error;
mod files;
#[cfg(test)]
mod fuzz;
mod policies;
mod postgres;
mod quickstart;
mod schema;
#[cfg(test)]
mod tests;
mod tiers;
mod units;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fanfs_control::Bucket;
use fanfs_layout::{NamespacePath, Rule, Secret, Tier};
use ipnet::IpNet;

pub use self::error::ConfigError;
use self::error::Fault;
use self::files::Directories;
pub use self::postgres::{PostgresUrl, TlsMode};
pub use self::quickstart::{parse_allow, parse_listen, quickstart, random_secret};
pub use self::tiers::parse_tier;
pub use self::units::{parse_duration, size as parse_size};

pub const MDS_PORT: u16 = 2049;
pub const DS_PORT: u16 = 2050;
pub const ADMIN_PORT: u16 = 9049;

#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub secret: Secret,
    pub admin: SocketAddr,
    pub mds: Option<MdsConfig>,
    pub ds: Option<DsConfig>,
}

impl Config {
    /// Reads the file and the secret, and no other path. It is for commands that only talk to a server.
    pub fn load(file: &Path) -> Result<Self, ConfigError> {
        Self::read(file).map(|(config, _)| config).map_err(|fault| fault.in_file(file))
    }

    /// Loads the file, and makes sure that the store and the drives are usable. It is for `serve` and `config check`.
    pub fn load_to_serve(file: &Path) -> Result<Self, ConfigError> {
        Self::read(file)
            .and_then(|(config, directories)| directories.check().map(|()| config))
            .map_err(|fault| fault.in_file(file))
    }

    /// Reads the rules of a file that is not yet in use. It may be meant for another machine, so its secret is not
    /// read.
    pub fn load_policies(file: &Path) -> Result<Vec<Rule>, ConfigError> {
        let read = || {
            let any_secret =
                |_: &Path| Ok(Secret::from_text(&[b'-'; Secret::BYTES_MIN]).expect("long enough"));
            let (config, _) =
                schema::read(&files::read_text(file)?, &files::directory_of(file)?, any_secret)?;
            let no_rules = || Fault::new("it has no `mds` section", "name the metadata server's file");
            Ok(config.mds.ok_or_else(no_rules)?.policies)
        };
        read().map_err(|fault: Fault| fault.in_file(file))
    }

    fn read(file: &Path) -> Result<(Self, Directories), Fault> {
        schema::read(&files::read_text(file)?, &files::directory_of(file)?, files::read_secret)
    }
}

#[derive(Clone, Debug)]
pub struct MdsConfig {
    pub listen: SocketAddr,
    pub store: StoreLocation,
    pub lease: Duration,
    pub exports: Vec<Export>,
    pub policies: Vec<Rule>,
    pub buckets: BTreeMap<Tier, Bucket>,
    pub cache_bytes: u64,
    /// The server's failure domain. An embedded store has its copy in another one.
    pub failure_domain: String,
    pub healing: Healing,
}

/// How the metadata server looks after copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Healing {
    /// How long a node may be away before its copies are made anew.
    pub rebuild_after: Duration,
    /// The bytes a second that each node may spend on moves and scrubbing.
    pub move_rate: u64,
    /// How long one pass of the background scrub takes. `None` turns it off.
    pub scrub_every: Option<Duration>,
}

impl Default for Healing {
    fn default() -> Self {
        Self {
            rebuild_after: Duration::from_mins(5),
            move_rate: 256 << 20,
            scrub_every: Some(Duration::from_hours(30 * 24)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreLocation {
    /// An embedded store in this directory, which may be missing if its parent exists.
    Directory(PathBuf),
    Postgres(Box<PostgresUrl>),
}

impl MdsConfig {
    /// Whether other metadata servers may take this one's place.
    pub fn is_shared(&self) -> bool {
        matches!(self.store, StoreLocation::Postgres(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    pub path: NamespacePath,
    pub clients: Vec<IpNet>,
    pub access: Access,
    pub squash: Squash,
    pub anonuid: u32,
    pub anongid: u32,
    /// Whether only calls from source ports below 1024 are served.
    pub secure: bool,
    /// Whether a user's supplementary groups are looked up on the server.
    pub manage_gids: bool,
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
    /// The addresses that clients are sent to, if they are not to be worked out. Other servers use the first.
    pub advertise: Vec<SocketAddr>,
    /// The metadata servers' admin addresses, each as `host:port`, to be resolved at every try. Never empty.
    pub join: Vec<String>,
    pub drives: Vec<PathBuf>,
    pub engine: Engine,
    pub tier: Tier,
    /// The node's failure domain. `None` stands for its name.
    pub failure_domain: Option<String>,
    /// The clients that run on this node. An empty list stands for the node's own addresses.
    pub local_clients: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// io_uring where the kernel allows it, else threads.
    Auto,
    IoUring,
    Threads,
}

impl Engine {
    pub const NAMED: [(&str, Self); 3] =
        [("auto", Self::Auto), ("io_uring", Self::IoUring), ("threads", Self::Threads)];
}
