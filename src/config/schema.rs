//! The keys of the file, their defaults, and the rules that span several of them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fanfs_control::{ADDRESSES_PER_NODE_MAX, LOCAL_CLIENTS_MAX};
use fanfs_layout::{NamespacePath, Secret};
use ipnet::IpNet;

use super::document::{Document, Keys, Node, Section};
use super::error::{Fault, quoted};
use super::files::{Directories, Directory};
use super::policies::{self, BUCKET, Buckets, POLICY};
use super::{
    ADMIN_PORT, Access, Config, DS_PORT, DsConfig, Engine, Export, Healing, MDS_PORT, MdsConfig, PostgresUrl,
    Squash, StoreLocation, tiers, units, values,
};

const LEASE_DEFAULT: Duration = Duration::from_secs(90);
/// The lengths that a lease may have, which are those of the kernel's own server.
const LEASE_SECONDS: RangeInclusive<u64> = 10..=3600;
const CACHE_BYTES_DEFAULT: u64 = 2 << 30;
const CACHE_BYTES: RangeInclusive<u64> = 16 << 20..=1 << 40;
const MOVE_RATE_MIN: u64 = 1 << 20;
const PERIOD_MAX: Duration = Duration::from_hours(3650 * 24);
const SCRUB_PERIOD_MIN: Duration = Duration::from_secs(10);
const NOBODY: u32 = 65534;
pub const LOOPBACK: [IpNet; 2] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::LOCALHOST), 128),
];

const TOP: Keys = Keys {
    place: "at the top level",
    known: &["name", "secret_file", "second_secret_file", "admin", "mds", "ds"],
    foreign: &[("hostname", "name")],
};
const MDS: Keys = Keys {
    place: "under `mds`",
    known: &[
        "listen",
        "store",
        "lease",
        "cache",
        "exports",
        "policies",
        "buckets",
        "volume",
        "at",
        "rebuild_after",
        "move_rate",
        "scrub_every",
        "failure_domain",
    ],
    foreign: &[("port", "listen"), ("bind", "listen")],
};
const EXPORT: Keys = Keys {
    place: "in an export",
    known: &[
        "path",
        "clients",
        "access",
        "root_squash",
        "all_squash",
        "anonuid",
        "anongid",
        "secure",
        "manage_gids",
    ],
    foreign: &[
        ("rw", "access: rw"),
        ("ro", "access: ro"),
        ("no_root_squash", "root_squash: false"),
        ("no_all_squash", "all_squash: false"),
        ("insecure", "secure: false"),
    ],
};
const DS: Keys = Keys {
    place: "under `ds`",
    known: &["listen", "advertise", "join", "drives", "engine", "tier", "failure_domain", "local_clients"],
    foreign: &[("port", "listen"), ("bind", "listen"), ("disks", "drives")],
};
pub const SECTIONS: &[&Keys] = &[&TOP, &MDS, &EXPORT, &POLICY, &BUCKET, &DS];

/// Reads a whole configuration. Relative paths start at `base`. The secret is read last, so that faults in the text
/// show anywhere.
pub fn read(
    text: &str,
    base: &Path,
    read_secret: impl Fn(&Path) -> Result<Secret, Fault>,
) -> Result<(Config, Directories), Fault> {
    let document = Document::parse(text)?;
    let top = document.root().section(&TOP, SECTIONS)?;
    let mds_section = top.get("mds").map(|node| node.section(&MDS, SECTIONS)).transpose()?;
    let ds_section = top.get("ds").map(|node| node.section(&DS, SECTIONS)).transpose()?;
    let mut directories = Directories::default();
    let mut ports = Ports::default();

    let name = match top.optional("name", values::node_name)? {
        Some(name) => name,
        None => host_name()?,
    };
    let own_domain = ds_section.as_ref().map(failure_domain).transpose()?.flatten().unwrap_or(name.clone());
    let mds = mds_section
        .map(|section| read_mds(&section, own_domain, base, &mut directories, &mut ports))
        .transpose()?;
    let admin = top.optional("admin", |text| values::socket_address(text, ADMIN_PORT))?;
    let mds_admin = mds.as_ref().map(|mds| admin.unwrap_or(SocketAddr::new(own_host(mds), ADMIN_PORT)));
    let mds_addresses = mds.as_ref().zip(mds_admin);
    let ds = ds_section
        .map(|section| read_ds(&section, mds_addresses, base, &mut directories, &mut ports))
        .transpose()?;
    let ds_admin = ds.as_ref().map(|ds| admin.unwrap_or(SocketAddr::new(ds.listen.ip(), ADMIN_PORT)));
    let admin = mds_admin.or(ds_admin).ok_or_else(|| {
        document.root().fault("it has no role to run", "add an `mds` section, a `ds` section, or both")
    })?;
    ports.claim("admin", admin, top.line_of("admin"))?;

    let secret =
        top.require("secret_file", "/etc/fanfs/secret")?.parse(|text| read_secret(&base.join(text)))?;
    let secret = match top.optional("second_secret_file", |text| read_secret(&base.join(text)))? {
        Some(second) => secret.also_accepting(&second),
        None => secret,
    };
    Ok((Config { name, secret, admin, mds, ds }, directories))
}

/// The default address of the node's other ports. With a shared store, the NFS address may be on another machine.
fn own_host(mds: &MdsConfig) -> IpAddr {
    match mds.listen.ip() {
        host if !mds.is_shared() || host.is_loopback() => host,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

pub fn host_name() -> Result<String, Fault> {
    values::node_name(&rustix::system::uname().nodename().to_string_lossy())
}

/// The address to listen on so that these clients can connect. It is loopback if that is enough.
pub fn host_for(clients: &[IpNet]) -> IpAddr {
    let is_remote = |client: &&IpNet| !LOOPBACK.iter().any(|loopback| loopback.contains(*client));
    let is_ipv6 = |client: &IpNet| client.addr().is_ipv6();
    let remote: Vec<_> = clients.iter().filter(is_remote).copied().collect();
    match remote.as_slice() {
        [] if clients.iter().all(is_ipv6) => Ipv6Addr::LOCALHOST.into(),
        [] => Ipv4Addr::LOCALHOST.into(),
        _ if remote.iter().any(is_ipv6) => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    }
}

fn failure_domain(section: &Section) -> Result<Option<String>, Fault> {
    section.optional("failure_domain", values::node_name)
}

/// Reads the section `mds`. `own_domain` is the node's failure domain, for a section that names none.
fn read_mds(
    section: &Section,
    own_domain: String,
    base: &Path,
    directories: &mut Directories,
    ports: &mut Ports,
) -> Result<MdsConfig, Fault> {
    section.optional("volume", |text| only(text, "root", "a second volume"))?;
    section.optional("at", |text| only(text, "/", "a second volume"))?;
    let exports = match section.get("exports") {
        Some(node) => read_exports(node)?,
        None => vec![Export {
            access: Access::ReadWrite,
            ..default_export(NamespacePath::default(), LOOPBACK.into())
        }],
    };
    let buckets = policies::read_buckets(section)?;
    let policies = policies::read_rules(section, &buckets)?;
    let lease = section.optional("lease", lease)?.unwrap_or(LEASE_DEFAULT);
    let cache_bytes = section.optional("cache", cache_bytes)?.unwrap_or(CACHE_BYTES_DEFAULT);

    let listen =
        section.optional("listen", |text| values::socket_address(text, MDS_PORT))?.unwrap_or_else(|| {
            let clients: Vec<_> = exports.iter().flat_map(|export| &export.clients).copied().collect();
            SocketAddr::new(host_for(&clients), MDS_PORT)
        });
    ports.claim("mds.listen", listen, section.line_of("listen"))?;

    let store = section.require("store", "/var/lib/fanfs")?.parse(|text| store(text, base))?;
    if let StoreLocation::Directory(path) = &store {
        directories.store = Some(Directory { path: path.clone(), line: section.line_of("store") });
    }
    Ok(MdsConfig {
        listen,
        store,
        lease,
        exports,
        policies,
        buckets,
        cache_bytes,
        failure_domain: failure_domain(section)?.unwrap_or(own_domain),
        healing: read_healing(section)?,
    })
}

fn read_healing(section: &Section) -> Result<Healing, Fault> {
    let default = Healing::default();
    let period = |text: &str, min: Duration| {
        Some(units::duration(text)?).filter(|period| (min..=PERIOD_MAX).contains(period)).ok_or_else(|| {
            Fault::new(
                format!("{} is out of range", quoted(text)),
                format!("write from {}s to 3650d", min.as_secs()),
            )
        })
    };
    let scrub_every = |text: &str| match text {
        "never" => Ok(None),
        _ if values::means_off(text) || text == "0" => Err(Fault::new(
            format!("{} is not a duration", quoted(text)),
            "write `never`, in small letters, to turn the scrub off",
        )),
        _ => units::long_duration(text).and_then(|_| period(text, SCRUB_PERIOD_MIN)).map(Some),
    };
    let rebuild_after = |text: &str| {
        if values::means_off(text) {
            let cause = format!("{} is not a duration, and rebuilding cannot be turned off", quoted(text));
            return Err(Fault::new(cause, "write a long time, up to 3650d"));
        }
        period(text, Duration::ZERO)
    };
    let move_rate = |text: &str| {
        let bytes = units::rate(text)?;
        Some(bytes).filter(|&bytes| bytes >= MOVE_RATE_MIN).ok_or_else(|| {
            Fault::new(format!("{} is too slow", quoted(text)), "write 1MiB/s or more, with its unit")
        })
    };
    Ok(Healing {
        rebuild_after: section.optional("rebuild_after", rebuild_after)?.unwrap_or(default.rebuild_after),
        move_rate: section.optional("move_rate", move_rate)?.unwrap_or(default.move_rate),
        scrub_every: section.optional("scrub_every", scrub_every)?.unwrap_or(default.scrub_every),
    })
}

/// Refuses any value but the default, for a key whose other values are not built.
fn only(text: &str, default: &str, feature: &str) -> Result<(), Fault> {
    if text == default {
        return Ok(());
    }
    Err(Fault::new(
        format!("{} needs {feature}, which is not supported yet", quoted(text)),
        format!("write `{default}`, or remove the key"),
    ))
}

fn store(text: &str, base: &Path) -> Result<StoreLocation, Fault> {
    let suggestion = "name a directory, such as /var/lib/fanfs, or write postgresql://USER@HOST/DATABASE";
    // The rest of a URL may hold a password, so no message repeats it.
    match text.split_once("://") {
        Some(("postgresql" | "postgres", rest)) => {
            Ok(StoreLocation::Postgres(PostgresUrl::parse(rest, base)?.into()))
        }
        Some((scheme, _)) => Err(Fault::new(format!("there is no {} store", quoted(scheme)), suggestion)),
        None if text.starts_with("postgres") && text.contains('@') || text.contains("password=") => {
            Err(Fault::new("this is neither a directory nor a URL", suggestion))
        }
        None => Ok(StoreLocation::Directory(local_path(text, base))),
    }
}

fn local_path(text: &str, base: &Path) -> PathBuf {
    base.join(text).components().collect()
}

fn lease(text: &str) -> Result<Duration, Fault> {
    let lease = units::duration(text)?;
    if lease.subsec_nanos() == 0 && LEASE_SECONDS.contains(&lease.as_secs()) {
        return Ok(lease);
    }
    let (shortest, longest) = LEASE_SECONDS.into_inner();
    Err(Fault::new(
        format!("{} is not a possible lease", quoted(text)),
        format!("write whole seconds from {shortest}s to {longest}s"),
    ))
}

fn cache_bytes(text: &str) -> Result<u64, Fault> {
    Some(units::size(text)?).filter(|bytes| CACHE_BYTES.contains(bytes)).ok_or_else(|| {
        Fault::new(
            format!("{} is out of range", quoted(text)),
            "write a size from 16MiB to 1TiB, with its unit",
        )
    })
}

/// An export with the defaults of exports(5).
fn default_export(path: NamespacePath, clients: Vec<IpNet>) -> Export {
    let (access, squash) = (Access::ReadOnly, Squash::Root);
    Export {
        path,
        clients,
        access,
        squash,
        anonuid: NOBODY,
        anongid: NOBODY,
        secure: true,
        manage_gids: false,
    }
}

fn read_exports(list: Node) -> Result<Vec<Export>, Fault> {
    let mut exports: Vec<Export> = Vec::new();
    for node in list.some_items("add an export, or remove the key to export / to this machine only")? {
        let export = read_export(node)?;
        let mut earlier =
            exports.iter().filter(|other| other.path == export.path).flat_map(|other| &other.clients);
        if let Some(client) = earlier.find(|client| export.clients.contains(client)) {
            return Err(
                node.fault(format!("{} is exported to {client} twice", export.path), "keep one of the two")
            );
        }
        exports.push(export);
    }
    Ok(exports)
}

fn read_export(node: Node) -> Result<Export, Fault> {
    let section = node.section(&EXPORT, SECTIONS)?;
    let path = section.require("path", "/")?.parse(values::namespace_path)?;
    let clients = section.require("clients", "[10.0.0.0/16]")?.some_items("add an address or a network")?;
    let clients =
        clients.into_iter().map(|client| client.parse(values::network)).collect::<Result<_, _>>()?;
    let access = |text: &str| values::choice(text, &[("ro", Access::ReadOnly), ("rw", Access::ReadWrite)]);
    let default = default_export(path, clients);
    let root_squash = section.optional("root_squash", values::boolean)?;
    Ok(Export {
        access: section.optional("access", access)?.unwrap_or(default.access),
        squash: match (section.optional("all_squash", values::boolean)?, root_squash) {
            (Some(true), _) => Squash::All,
            (_, Some(false)) => Squash::None,
            _ => default.squash,
        },
        anonuid: section.optional("anonuid", values::id)?.unwrap_or(default.anonuid),
        anongid: section.optional("anongid", values::id)?.unwrap_or(default.anongid),
        secure: section.optional("secure", values::boolean)?.unwrap_or(default.secure),
        manage_gids: section.optional("manage_gids", values::boolean)?.unwrap_or(default.manage_gids),
        ..default
    })
}

/// Reads the section `ds`. `mds` gives the NFS and admin addresses of a metadata server in the same file.
fn read_ds(
    section: &Section,
    mds: Option<(&MdsConfig, SocketAddr)>,
    base: &Path,
    directories: &mut Directories,
    ports: &mut Ports,
) -> Result<DsConfig, Fault> {
    let no_buckets = Buckets::new();
    let buckets = mds.map_or(&no_buckets, |(mds, _)| &mds.buckets);
    let tier = section.optional("tier", |text| tiers::of_drives(text, buckets))?.unwrap_or_default();
    let engine =
        section.optional("engine", |text| values::choice(text, &Engine::NAMED))?.unwrap_or(Engine::Auto);

    let default_host = mds.map_or(Ipv4Addr::UNSPECIFIED.into(), |(mds, _)| own_host(mds));
    let listen = section.optional("listen", |text| values::socket_address(text, DS_PORT))?;
    let listen = listen.unwrap_or(SocketAddr::new(default_host, DS_PORT));
    ports.claim("ds.listen", listen, section.line_of("listen"))?;
    let advertise = advertised_addresses(section, listen)?;

    let join = match (section.get("join"), mds) {
        // Beside a shared store, clients would be sent to the loopback address that it joined from.
        (None, Some((mds, admin))) if admin.ip().is_unspecified() && !mds.is_shared() => {
            vec![SocketAddr::from((Ipv4Addr::LOCALHOST, admin.port())).to_string()]
        }
        (None, Some((_, admin))) if !admin.ip().is_unspecified() => vec![admin.to_string()],
        _ => {
            let peers = section.require("join", "[10.0.0.1:9049]")?;
            let peers = peers.some_items("add the `admin` address of the metadata server")?;
            peers
                .into_iter()
                .map(|peer| peer.parse(|text| values::peer(text, ADMIN_PORT)))
                .collect::<Result<_, _>>()?
        }
    };

    for node in section.require("drives", "[/nvme0]")?.some_items("add a directory for each drive")? {
        directories
            .drives
            .push(Directory { path: node.parse(|text| Ok(local_path(text, base)))?, line: node.line });
    }
    let drives = directories.drives.iter().map(|drive| drive.path.clone()).collect();
    let failure_domain = failure_domain(section)?;
    let local_clients = section.get("local_clients").map(Node::items).unwrap_or_default();
    if let Some(extra) = local_clients.get(LOCAL_CLIENTS_MAX) {
        return Err(extra.fault(format!("there are more than {LOCAL_CLIENTS_MAX}"), "name networks instead"));
    }
    let local_clients =
        local_clients.into_iter().map(|client| client.parse(values::network)).collect::<Result<_, _>>()?;
    Ok(DsConfig { listen, advertise, join, drives, engine, tier, failure_domain, local_clients })
}

fn advertised_addresses(section: &Section, listen: SocketAddr) -> Result<Vec<SocketAddr>, Fault> {
    let mut addresses = Vec::new();
    for item in section.get("advertise").map(Node::items).unwrap_or_default() {
        let address = item.parse(|text| advertised(text, listen.port()))?;
        if addresses.contains(&address) {
            return Err(
                item.fault(format!("{address} is listed twice"), "give each network card's address once")
            );
        } else if addresses.len() == ADDRESSES_PER_NODE_MAX {
            return Err(item.fault(
                format!("there are more than {ADDRESSES_PER_NODE_MAX}"),
                "give one for each network card",
            ));
        } else if !addresses.is_empty() && !listen.ip().is_unspecified() {
            return Err(item.fault(
                format!("the node listens only on {listen}"),
                "to serve on several addresses, set `listen: 0.0.0.0`",
            ));
        }
        addresses.push(address);
        if addresses.len() > 1 && listen.is_ipv4() && addresses.iter().any(SocketAddr::is_ipv6) {
            return Err(
                item.fault("the node listens only on IPv4", "to serve on IPv6 too, set `listen: \"[::]\"`")
            );
        }
    }
    Ok(addresses)
}

fn advertised(text: &str, default_port: u16) -> Result<SocketAddr, Fault> {
    Some(values::socket_address(text, default_port)?)
        .filter(|address| !address.ip().is_unspecified())
        .ok_or_else(|| {
            Fault::new(
                "no client can connect to a wildcard",
                "write the address at which clients reach this node",
            )
        })
}

/// The addresses that the node will listen on.
#[derive(Default)]
struct Ports(Vec<(&'static str, SocketAddr)>);

impl Ports {
    fn claim(&mut self, key: &'static str, address: SocketAddr, line: u64) -> Result<(), Fault> {
        // The IPv6 wildcard takes IPv4 connections too.
        let covers = |a: IpAddr, b: IpAddr| a == b || a.is_unspecified() && (a.is_ipv6() || b.is_ipv4());
        let clashes = |other: SocketAddr| {
            other.port() == address.port()
                && (covers(other.ip(), address.ip()) || covers(address.ip(), other.ip()))
        };
        if let Some((other_key, other)) = self.0.iter().find(|(_, other)| clashes(*other)) {
            let cause = format!("{key} ({address}) and {other_key} ({other}) use the same port");
            let usual =
                format!("{MDS_PORT} for mds.listen, {DS_PORT} for ds.listen and {ADMIN_PORT} for admin");
            return Err(Fault::new(cause, format!("give each its own; the usual ones are {usual}")).at(line));
        }
        self.0.push((key, address));
        Ok(())
    }
}
