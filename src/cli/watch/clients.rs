//! `fanfs clients`.

use std::time::Duration;

use fanfs_control::Query;
use fanfs_control::activity::{ActivityQuery, ClientReport, ClientsReport, HoldingReport, HoldingsReport};

use crate::cli::cluster::Options;
use crate::cli::output::{headed, plain, size, word};
use crate::cli::path::ClusterPath;

const EXAMPLES: &str = "Examples:
  fanfs clients
  fanfs clients show gpu-07
  fanfs clients holding /checkpoints/run.lock
  fanfs clients evict 10.0.0.7";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct OneClient {
    /// Its host name, address or id, as `fanfs clients` gives them
    client: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List a client's locks, open files and delegations
    #[command(after_help = "Examples:\n  fanfs clients show gpu-07\n  fanfs clients show 10.0.0.7 --json")]
    Show(OneClient),
    /// List who has a file locked or open
    #[command(after_help = "Examples:\n  fanfs clients holding /checkpoints/run.lock")]
    Holding {
        /// From the root of the namespace, or under a mount of it
        path: ClusterPath,
        #[command(flatten)]
        options: Options,
    },
    /// Fence a client's writes and take its locks and open files away. It may connect again
    #[command(after_help = "Examples:\n  fanfs clients evict gpu-07")]
    Evict(OneClient),
}

pub fn run(Arguments { command, options }: Arguments) -> anyhow::Result<()> {
    match command {
        None => options.report(&Query::Activity(ActivityQuery::Clients), render_clients),
        Some(Command::Show(OneClient { client, options })) => {
            options.report(&Query::Activity(ActivityQuery::HeldBy(client)), render_holdings)
        }
        Some(Command::Holding { path, options }) => options
            .report(&Query::Activity(ActivityQuery::HoldersOf(path.resolve(&options)?)), render_holdings),
        Some(Command::Evict(OneClient { client, options })) => {
            options.report(&Query::Activity(ActivityQuery::Evict(client)), render_eviction)
        }
    }
}

fn render_clients(ClientsReport { clients }: &ClientsReport) -> String {
    if clients.is_empty() {
        return "No client has mounted the cluster.\n".into();
    }
    let heading = ["NAME", "ADDRESS", "STATE", "IDLE", "OPENS", "LOCKS", "DELEGATIONS", "PROXIED", "ID"];
    let rows = clients.iter().map(|client| {
        [
            client.name.clone(),
            client.address.to_string(),
            word(client.state),
            humantime::format_duration(Duration::from_secs(client.idle_seconds)).to_string(),
            client.opens.to_string(),
            client.locks.to_string(),
            client.delegations.to_string(),
            size(client.proxied_bytes),
            client.id.clone(),
        ]
    });
    headed(heading, rows)
}

fn holding_row(held: &HoldingReport) -> [String; 6] {
    let range = match held.range {
        None => String::new(),
        Some((0, u64::MAX)) => "all".into(),
        Some((first, u64::MAX)) => format!("{first}-"),
        Some((first, last)) => format!("{first}-{last}"),
    };
    let path = held.path.clone().unwrap_or_else(|| format!("(deleted, inode {})", held.inode));
    let access = if held.write { "write" } else { "read" };
    [held.client.clone(), held.address.to_string(), word(held.kind), access.into(), range, path]
}

fn render_holdings(HoldingsReport { holdings, omitted }: &HoldingsReport) -> String {
    if holdings.is_empty() {
        return "No locks, open files or delegations.\n".into();
    }
    let heading = ["CLIENT", "ADDRESS", "HOLDS", "ACCESS", "BYTES", "PATH"];
    let text = headed(heading, holdings.iter().map(holding_row));
    if *omitted > 0 { format!("{text}and {omitted} more\n") } else { text }
}

fn render_eviction(ClientReport { name, address, opens, locks, delegations, .. }: &ClientReport) -> String {
    format!(
        "Evicted {} ({address}). Opens: {opens}, locks: {locks}, delegations: {delegations}.\n",
        plain(name)
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn holdings_become_a_table() {
        let json = r#"{"omitted": 3, "holdings": [
            {"kind": "lock", "write": true, "range": [5, 18446744073709551615], "inode": 7, "path": "/a\n",
                "client": "gpu-07", "address": "10.0.0.7"},
            {"kind": "open", "write": false, "range": null, "inode": 8, "path": null,
                "client": "gpu-07", "address": "10.0.0.7"}]}"#;
        let expected = r"CLIENT  ADDRESS   HOLDS  ACCESS  BYTES  PATH
gpu-07  10.0.0.7  lock   write   5-     /a\n
gpu-07  10.0.0.7  open   read           (deleted, inode 8)
and 3 more
";
        assert_eq!(super::render_holdings(&serde_json::from_str(json).unwrap()), expected);
    }
}
