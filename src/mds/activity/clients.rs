//! Lists clients and what they hold, and evicts one.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, bail};
use fanfs_control::activity::{ClientReport, ClientsReport, HoldingReport, HoldingsReport};
use fanfs_layout::FileId;
use fanfs_xdr::nfs4::ClientId;
use tracing::warn;

use super::path_text;
use crate::error::quoted;
use crate::fs::FileSystem;
use crate::state::Client;

const CANDIDATES_NAMED_MAX: usize = 10;

fn client_reports(fs: &FileSystem) -> Vec<(Arc<Client>, ClientReport)> {
    let (now, mut clients) = (fs.db().now(), fs.state().clients().confirmed());
    clients.sort_by_key(|client| client.id);
    clients.into_iter().map(|client| (client.clone(), client.report(now))).collect()
}

pub fn list_clients(fs: &FileSystem) -> ClientsReport {
    let mut clients: Vec<_> = client_reports(fs).into_iter().map(|(_, report)| report).collect();
    clients.sort_by(|a, b| (&a.name, &a.id).cmp(&(&b.name, &b.id)));
    ClientsReport { clients }
}

/// Finds the one client that `word` names. A client chooses its own name, so an id or an address comes first.
fn find_client(fs: &FileSystem, word: &str) -> anyhow::Result<(Arc<Client>, ClientReport)> {
    let (mut found, mut others): (Vec<_>, Vec<_>) = client_reports(fs)
        .into_iter()
        .partition(|(_, client)| client.id == word || word.parse() == Ok(client.address));
    if found.is_empty() {
        others.retain(|(_, client)| client.name == word);
        found = others;
    }
    if found.len() > 1 {
        let ids: Vec<_> = found.iter().take(CANDIDATES_NAMED_MAX).map(|(_, client)| &client.id[..]).collect();
        bail!("{word:?} names {} clients; give the id of one: {}", found.len(), ids.join(", "));
    }
    found
        .pop()
        .with_context(|| format!("no client has the name, address or id {word:?}; see `fanfs clients`"))
}

pub async fn held_by(fs: &FileSystem, word: &str) -> anyhow::Result<HoldingsReport> {
    let (client, _) = find_client(fs, word)?;
    Ok(describe_holdings(fs, client.files(), Some(client.id)).await)
}

pub async fn holders_of(fs: &FileSystem, path: &[u8]) -> anyhow::Result<HoldingsReport> {
    let inode = fs.named(path).await?;
    inode.file().with_context(|| quoted(path))?;
    Ok(describe_holdings(fs, [inode.id].into(), None).await)
}

/// Lists what `client`, or else everybody, holds of `files`. Locks come first, and what does not fit is counted.
async fn describe_holdings(
    fs: &FileSystem,
    files: BTreeSet<FileId>,
    client: Option<ClientId>,
) -> HoldingsReport {
    let (limit, mut holdings, mut count) = (fs.limits().listed_holdings, Vec::new(), 0);
    let keep_first = |holdings: &mut Vec<HoldingReport>| {
        holdings.sort_by_key(|held| (held.kind, !held.write, held.inode, held.address, held.range));
        holdings.truncate(limit);
    };
    for file in files {
        let part = fs.state().files().peek(file).describe(file, client, limit);
        count += part.holdings.len() + part.omitted;
        holdings.extend(part.holdings);
        if holdings.len() >= 2 * limit {
            keep_first(&mut holdings);
        }
        tokio::task::coop::consume_budget().await;
    }
    keep_first(&mut holdings);
    for held in &mut holdings {
        held.path = path_text(fs, FileId(held.inode), usize::MAX).await;
    }
    HoldingsReport { omitted: count - holdings.len(), holdings }
}

/// Ends a client as if its lease had run out and another needed all that it holds. Gives the client as it was before.
pub async fn evict(fs: &FileSystem, word: &str) -> anyhow::Result<ClientReport> {
    let (client, report) = find_client(fs, word)?;
    if !client.is_expelled() {
        warn!(client = %client.address, name = ?report.name, "an admin evicts a client");
    }
    fs.state().clients().expel(&client);
    fs.await_end_of(client.id).await;
    // Otherwise the client could still reclaim its state after a crash.
    fs.db().commits().flush().await?;
    Ok(report)
}
