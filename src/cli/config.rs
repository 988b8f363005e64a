//! `fanfs config`.

use std::path::PathBuf;

use fanfs_config::{Access, Config, DsConfig, Engine, Export, MdsConfig, Squash, StoreLocation};
use serde_json::{Value, json};

use super::output::{plain, print_report};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a file and the paths that it names, without starting or changing anything
    #[command(after_help = "Examples:
  fanfs config check /etc/fanfs/fanfs.yaml
  fanfs config check new.yaml --json | jq .mds.exports")]
    Check {
        /// A node's configuration
        file: PathBuf,
        /// Print the settings as they were understood, with their defaults and without secrets
        #[arg(long)]
        json: bool,
    },
}

pub fn run(Command::Check { file, json }: Command) -> anyhow::Result<()> {
    let Config { name, secret: _, admin, mds, ds } = Config::load_to_serve(&file)?;
    let settings =
        json!({"name": name, "admin": admin, "mds": mds.map(mds_settings), "ds": ds.map(ds_settings)});
    print_report(&settings, json, |_| format!("{}: ok\n", plain(&file.to_string_lossy())))
}

fn texts(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

fn mds_settings(
    MdsConfig { listen, store, lease, exports, policies, buckets, cache_bytes, failure_domain, healing }: MdsConfig,
) -> Value {
    let store = match store {
        StoreLocation::Directory(directory) => directory.display().to_string(),
        StoreLocation::Postgres(url) => format!("{url:?}"),
    };
    let buckets =
        buckets.iter().map(|(name, it)| json!({"name": name.0, "url": it.url, "endpoint": it.endpoint}));
    json!({
        "listen": listen,
        "store": store,
        "lease_seconds": lease.as_secs(),
        "cache_bytes": cache_bytes,
        "failure_domain": failure_domain,
        "rebuild_after_seconds": healing.rebuild_after.as_secs_f64(),
        "move_bytes_per_second": healing.move_rate,
        "scrub_every_seconds": healing.scrub_every.map(|period| period.as_secs_f64()),
        "exports": Value::from_iter(exports.iter().map(export_settings)),
        "policies": texts(&policies),
        "buckets": Value::from_iter(buckets),
    })
}

fn export_settings(
    Export { path, clients, access, squash, anonuid, anongid, secure, manage_gids }: &Export,
) -> Value {
    json!({
        "path": path.to_string(),
        "clients": texts(clients),
        "access": if *access == Access::ReadWrite { "rw" } else { "ro" },
        "root_squash": *squash != Squash::None,
        "all_squash": *squash == Squash::All,
        "anonuid": anonuid,
        "anongid": anongid,
        "secure": secure,
        "manage_gids": manage_gids,
    })
}

fn ds_settings(
    DsConfig { listen, advertise, join, drives, engine, tier, failure_domain, local_clients }: DsConfig,
) -> Value {
    json!({
        "listen": listen,
        "advertise": if advertise.len() > 1 { json!(advertise) } else { json!(advertise.first()) },
        "join": join,
        "drives": Value::from_iter(drives.iter().map(|drive| drive.display().to_string())),
        "engine": Engine::NAMED.iter().find(|(_, named)| *named == engine).map(|(name, _)| name),
        "tier": tier.to_string(),
        "failure_domain": failure_domain,
        "local_clients": texts(&local_clients),
    })
}
