//! `fanfs init`: a directory for each machine of a new cluster, to be copied to its /etc/fanfs.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use fanfs_config::{ADMIN_PORT, Config, DS_PORT, MDS_PORT, random_secret};
use ipnet::IpNet;
use serde_json::Value;

use crate::cli::output::{plain, print, quoted};

/// The mode of the new files. The package's /etc/fanfs passes its group on to new files, so a plain copy is readable by
/// the service alone. It is set whatever the umask. Until then, the directory's own mode keeps others out.
const FILE_MODE: u32 = 0o640;

#[derive(clap::Args)]
#[command(after_help = "Example, with three machines of which the first also keeps the metadata:\n  \
    fanfs init cluster --mds 10.0.0.1 --ds 10.0.0.1,10.0.0.2,10.0.0.3 --drive /nvme0,/nvme1 --allow 10.0.0.0/16")]
pub struct Arguments {
    /// A directory to make. It must not exist
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// The metadata server's address
    #[arg(long, value_name = "IP", value_parser = parse_host)]
    mds: IpAddr,
    /// The data servers' addresses. The metadata server's may be one of them
    #[arg(long, value_name = "IP,...", required = true, value_delimiter = ',', value_parser = parse_host)]
    ds: Vec<IpAddr>,
    /// A directory on each drive of a data server
    #[arg(long, value_name = "PATH,...", required = true, value_delimiter = ',', value_parser = parse_drive)]
    drive: Vec<String>,
    /// Clients that may mount, such as 10.0.0.0/16
    #[arg(long, value_name = "CIDR,...", required = true, value_delimiter = ',', value_parser = fanfs_config::parse_allow)]
    allow: Vec<IpNet>,
    /// Where the metadata is kept: a directory on a fast disk, or a PostgreSQL URL
    #[arg(long, value_name = "PATH|URL", default_value = "/var/lib/fanfs/store")]
    store: String,
}

fn parse_host(text: &str) -> Result<IpAddr, &'static str> {
    let host = text.trim().parse().ok().filter(|host: &IpAddr| !host.is_unspecified());
    host.ok_or("write the IP address at which clients reach the machine, without a port")
}

fn parse_drive(text: &str) -> Result<String, &'static str> {
    if text.starts_with('/') { Ok(text.to_owned()) } else { Err("write the full path, such as /nvme0") }
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let Arguments { directory, ds, drive, store, .. } = arguments;
    ensure!(ds.iter().collect::<BTreeSet<_>>().len() == ds.len(), "--ds names a machine twice");
    ensure!(
        drive.iter().map(Path::new).collect::<BTreeSet<_>>().len() == drive.len(),
        "--drive names a directory twice"
    );
    ensure!(store.starts_with('/') || store.contains("://"), "--store takes a full path or a URL");
    match DirBuilder::new().mode(0o700).create(directory) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            bail!("{directory:?} exists, and may hold a cluster's secret; name a new directory")
        }
        made => made.with_context(|| format!("cannot make {directory:?}"))?,
    }
    arguments.write().inspect_err(|_| drop(fs::remove_dir_all(directory)))?;
    print(&arguments.next_steps())
}

/// Writes a list as JSON, which is YAML too whatever the text holds.
fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| Value::from(item.to_string()).to_string()).collect();
    format!("[{}]", items.join(", "))
}

impl Arguments {
    fn hosts(&self) -> impl Iterator<Item = IpAddr> {
        [self.mds].into_iter().chain(self.ds.iter().copied().filter(|&host| host != self.mds))
    }

    fn write(&self) -> anyhow::Result<()> {
        let secret = random_secret();
        for host in self.hosts() {
            let directory = self.directory.join(host.to_string());
            let write = |name, text: &str| {
                let mut file = File::create_new(directory.join(name))?;
                file.set_permissions(Permissions::from_mode(FILE_MODE))?;
                file.write_all(text.as_bytes()).and_then(|()| file.sync_all())
            };
            fs::create_dir(&directory)
                .and_then(|()| write("secret", &secret))
                .and_then(|()| write("fanfs.yaml", &self.configuration(host)))
                .with_context(|| format!("cannot write to {directory:?}"))?;
            Config::load(&directory.join("fanfs.yaml"))?;
        }
        Ok(())
    }

    fn configuration(&self, host: IpAddr) -> String {
        let mut text = format!(
            "# Written by `fanfs init`. After an edit: systemctl reload fanfs
# `fanfs config check FILE` finds faults; docs/reference/configuration.md lists every key.

secret_file: secret  # The same text on every node.
admin: \"{}\"  # Joins, commands, /metrics and /ready.
",
            SocketAddr::new(host, ADMIN_PORT)
        );
        if host == self.mds {
            text += &self.metadata_section();
        }
        if self.ds.contains(&host) {
            text += &format!(
                "
ds:
  listen: \"{}\"  # Clients and other data servers read and write here.
  join: {}
  drives: {}
",
                SocketAddr::new(host, DS_PORT),
                list([SocketAddr::new(self.mds, ADMIN_PORT)]),
                list(&self.drive),
            );
        }
        text
    }

    fn metadata_section(&self) -> String {
        let own = IpNet::from(self.mds);
        let others: BTreeSet<_> = self.allow.iter().filter(|&&clients| clients != own).collect();
        let export = match others.is_empty() {
            true => String::new(),
            false => format!("    - {{path: /, clients: {}, access: rw}}\n", list(others)),
        };
        format!(
            "
mds:
  listen: \"{}\"  # What clients mount.
  store: {}
  exports:
{export}    # Root stays root on this machine alone, to make directories and give them to users.
    - {{path: /, clients: {}, access: rw, root_squash: false}}
  policies:
    - {{path: /, copies: {}}}  # Each copy needs a machine of its own.
",
            SocketAddr::new(self.mds, MDS_PORT),
            Value::from(self.store.as_str()),
            list([own]),
            self.ds.len().min(2),
        )
    }

    fn next_steps(&self) -> String {
        let directory = plain(&quoted(&self.directory.to_string_lossy()));
        let bracketed = |host: IpAddr| if host.is_ipv6() { format!("[{host}]") } else { host.to_string() };
        let copy = |host| format!("  scp -p {directory}/{host}/* root@{}:/etc/fanfs/\n", bracketed(host));
        let warning = if self.ds.len() == 1 { "With one data server, files have one copy.\n" } else { "" };
        format!(
            "{warning}With the package installed on each machine, copy its files there:
{}On each data server, with its drives mounted:
  chown fanfs: {}
On each machine, in any order:
  systemctl enable --now fanfs
On a client:
  mount -t nfs -o vers=4.2 {}:/ /mnt
",
            self.hosts().map(copy).collect::<String>(),
            plain(&Vec::from_iter(self.drive.iter().map(|drive| quoted(drive))).join(" ")),
            bracketed(self.mds),
        )
    }
}
