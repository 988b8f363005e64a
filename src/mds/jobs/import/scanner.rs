//! Asking a data server about a source.

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use fanfs_control::import::{Question, Scan, ScanReply, Scanned};
use fanfs_control::{Link, Source, Stamp};

use crate::cluster::Member;
use crate::error::quoted;
use crate::fs::FileSystem;

pub const UNEXPECTED: &str = "a data server has given an answer of the wrong kind";

/// A data server, or what stands for one in tests.
pub trait Scanner: Sync {
    fn name(&self) -> &str;

    /// Fails if the server does.
    fn scan(&self, scan: Scan) -> impl Future<Output = anyhow::Result<ScanReply>> + Send;
}

pub struct DataServer {
    pub link: Link,
    pub name: String,
}

impl Scanner for DataServer {
    fn name(&self) -> &str {
        &self.name
    }

    async fn scan(&self, scan: Scan) -> anyhow::Result<ScanReply> {
        let reply = self.link.call(&scan).await;
        reply.with_context(|| format!("lost the data server {:?}; run the command again", self.name))
    }
}

/// Gives a scanner for each node that serves, and waits a little if there is none.
pub async fn data_servers(fs: &FileSystem) -> anyhow::Result<Vec<DataServer>> {
    let mut budget = fs.db().retry_budget();
    loop {
        let server = |member: Member| Some(DataServer { link: member.up?.0, name: member.name });
        let servers = Vec::from_iter(fs.cluster().view().members().filter_map(server));
        if !servers.is_empty() {
            return Ok(servers);
        }
        ensure!(budget.wait().await, "no data server is up");
    }
}

/// Gives the source in its canonical form, and its top directory.
pub async fn check_on(scanner: &impl Scanner, source: &Source) -> anyhow::Result<(Source, Scanned)> {
    match ask(scanner, source, Question::Check).await? {
        ScanReply::Checked { source, top, warning } => {
            Ok((source, Scanned { warning, ..Scanned::new(Bytes::new(), top, Stamp(Bytes::new())) }))
        }
        _ => bail!(UNEXPECTED),
    }
}

/// Asks a question, and fails if the source cannot be read.
pub async fn ask(scanner: &impl Scanner, source: &Source, question: Question) -> anyhow::Result<ScanReply> {
    match scanner.scan(Scan { source: source.clone(), question }).await? {
        ScanReply::Failed { reason } => {
            bail!("the data server {:?} cannot import {}: {reason}", scanner.name(), quoted(source.address()))
        }
        reply => Ok(reply),
    }
}
