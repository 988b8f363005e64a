//! Lists clients and what they hold, and evicts one.

use anyhow::{Context, bail};
use fanfs_control::activity::{ClientReport, ClientsReport, HoldingReport, HoldingsReport};
use fanfs_layout::FileId;
use fanfs_xdr::nfs4::ClientId;
use tokio::task::yield_now;

use super::{PAGE_FILES, path_text};
use crate::MetadataServer;
use crate::error::{FsError, quoted};
use crate::state::Listing;

/// With the longest paths, as many as fit one reply.
const HOLDINGS_MAX: usize = if cfg!(test) { 16 } else { 2000 };
const CANDIDATES_NAMED_MAX: usize = 10;

impl MetadataServer {
    fn client_reports(&self) -> Vec<(ClientId, ClientReport)> {
        let core = self.lock();
        core.state.client_reports(core.now)
    }

    pub(super) fn list_clients(&self) -> ClientsReport {
        let mut clients: Vec<_> = self.client_reports().into_iter().map(|(_, report)| report).collect();
        clients.sort_by(|a, b| (&a.name, &a.id).cmp(&(&b.name, &b.id)));
        ClientsReport { clients }
    }

    /// A client chooses its own name, so that cannot hide another's id or address.
    fn find_client(&self, word: &str) -> anyhow::Result<(ClientId, ClientReport)> {
        let (mut found, mut others): (Vec<_>, Vec<_>) = self
            .client_reports()
            .into_iter()
            .partition(|(_, client)| client.id == word || word.parse() == Ok(client.address));
        if found.is_empty() {
            others.retain(|(_, client)| client.name == word);
            found = others;
        }
        if found.len() > 1 {
            let ids: Vec<_> =
                found.iter().take(CANDIDATES_NAMED_MAX).map(|(_, client)| &client.id[..]).collect();
            bail!("{word:?} names {} clients; give the id of one: {}", found.len(), ids.join(", "));
        }
        found
            .pop()
            .with_context(|| format!("no client has the name, address or id {word:?}; see `fanfs clients`"))
    }

    pub(super) async fn held_by(&self, word: &str) -> anyhow::Result<HoldingsReport> {
        let (client, _) = self.find_client(word)?;
        let listing = self.lock().state.held_by(client);
        Ok(self.describe_holdings(listing).await?)
    }

    pub(super) async fn holders_of(&self, path: &[u8]) -> anyhow::Result<HoldingsReport> {
        let inode = self.named(path).await?;
        inode.file().with_context(|| quoted(path))?;
        let listing = self.lock().state.holders_of(inode.id);
        Ok(self.describe_holdings(listing).await?)
    }

    async fn describe_holdings(&self, mut listing: Listing) -> Result<HoldingsReport, FsError> {
        let order = |held: &HoldingReport| (held.kind, !held.write, held.inode, held.address, held.range);
        let (mut holdings, mut count) = (Vec::new(), 0);
        loop {
            let Some(page) = self.lock().state.describe(&mut listing, HOLDINGS_MAX) else { break };
            count += page.holdings.len() + page.omitted;
            holdings.extend(page.holdings);
            holdings.sort_by_key(order);
            holdings.truncate(HOLDINGS_MAX);
            yield_now().await;
        }
        for page in holdings.chunks_mut(PAGE_FILES) {
            self.in_turn(|core| {
                for held in page.iter_mut() {
                    held.path = path_text(&mut core.tables, FileId(held.inode), usize::MAX);
                }
                Ok(())
            })
            .await?;
        }
        Ok(HoldingsReport { omitted: count - holdings.len(), holdings })
    }

    /// The client as it was before.
    pub(super) async fn evict_client(&self, word: &str) -> anyhow::Result<ClientReport> {
        let (client, report) = self.find_client(word)?;
        self.eventually(|core| core.evict_client(client)).await?;
        Ok(report)
    }
}
