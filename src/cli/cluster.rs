//! How a command finds the metadata server, asks it and prints its report.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use fanfs_config::{Config, StoreLocation};
use fanfs_control::{Handler, Link, NoHandler, Query, QueryReply, Request, locate};
use fanfs_layout::Secret;
use fanfs_store::lease_holder;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::output::{plain, print};
use super::runtime;

const DEFAULT_CONFIG: &str = "/etc/fanfs/fanfs.yaml";
const LOCATE_TIMEOUT: Duration = Duration::from_secs(4);
const DATABASE_TIMEOUT: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct ConfigFile {
    /// The configuration file of a node of the cluster
    #[arg(long, value_name = "FILE", env = "FANFS_CONFIG", default_value = DEFAULT_CONFIG)]
    config: PathBuf,
}

impl ConfigFile {
    pub fn load(&self) -> anyhow::Result<Config> {
        Ok(Config::load(self.path()?)?)
    }

    pub fn load_to_serve(&self) -> anyhow::Result<Config> {
        Ok(Config::load_to_serve(self.path()?)?)
    }

    fn path(&self) -> anyhow::Result<&Path> {
        if self.config == Path::new(DEFAULT_CONFIG) && matches!(self.config.try_exists(), Ok(false)) {
            bail!(
                "there is no {DEFAULT_CONFIG}; name a node's configuration with --config FILE or FANFS_CONFIG"
            );
        }
        Ok(&self.config)
    }
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub config: ConfigFile,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Options {
    /// Prints the answer to `query`.
    pub fn report<R: DeserializeOwned>(
        &self,
        query: &Query,
        render: impl FnOnce(&R) -> String,
    ) -> anyhow::Result<()> {
        self.show(&self.answer(query)?, render)
    }

    /// Prints a server's report. JSON is passed on as it came, with any fields that only the server knows.
    pub fn show<R: DeserializeOwned>(
        &self,
        json: &[u8],
        render: impl FnOnce(&R) -> String,
    ) -> anyhow::Result<()> {
        print(&if self.json {
            format!("{}\n", String::from_utf8_lossy(json))
        } else {
            render(&decode(json)?)
        })
    }

    pub fn fetch<R: DeserializeOwned>(&self, query: &Query) -> anyhow::Result<R> {
        decode(&self.answer(query)?)
    }

    fn answer(&self, query: &Query) -> anyhow::Result<Bytes> {
        let config = self.config.load()?;
        runtime()?.block_on(async { ask(&addresses(&config).await, &config.secret, query).await })
    }
}

pub fn decode<R: DeserializeOwned>(json: &[u8]) -> anyhow::Result<R> {
    serde_json::from_slice(json).context("cannot read the server's report")
}

/// The admin addresses of the metadata servers, as `host:port`.
async fn addresses(config: &Config) -> Vec<String> {
    let own = config.mds.as_ref().map(|_| reachable(config.admin).to_string());
    let joined = config.ds.iter().flat_map(|ds| &ds.join).filter(|&address| Some(address) != own.as_ref());
    let mut addresses: Vec<_> = own.iter().chain(joined).cloned().collect();
    if let Some(StoreLocation::Postgres(url)) = config.mds.as_ref().map(|mds| &mds.store) {
        // The file's own server may be the one that was lost.
        let holder = timeout(DATABASE_TIMEOUT, lease_holder(url)).await.ok().flatten();
        addresses.extend(holder.filter(|holder| !addresses.contains(holder)));
    }
    addresses
}

fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    address
}

/// Asks the active server or, failing that, each in turn. If none gives a report, the error says what each did.
pub async fn ask(addresses: &[String], secret: &Secret, query: &Query) -> anyhow::Result<Bytes> {
    let mut faults = Vec::new();
    for address in &locate(addresses, secret, LOCATE_TIMEOUT).await {
        let fault = match timeout(ANSWER_TIMEOUT, ask_one(address, secret, query)).await {
            Ok(Ok(QueryReply::Json(json))) => return Ok(json),
            Ok(Ok(QueryReply::Failed { reason })) => {
                faults.push(plain(&reason));
                continue;
            }
            Ok(Err(error)) => error,
            Err(_) => anyhow!("no answer within {} s", ANSWER_TIMEOUT.as_secs()),
        };
        faults.push(format!("cannot ask the metadata server at {}: {fault}", plain(address)));
    }
    faults.dedup();
    bail!(faults.join("; "))
}

async fn ask_one(address: &str, secret: &Secret, query: &Query) -> anyhow::Result<QueryReply> {
    let link = connect_to(address, secret, Arc::new(NoHandler)).await?;
    let _closer = link.connection().clone().close_on_drop();
    Ok(link.call(query).await?)
}

async fn connect_to(address: &str, secret: &Secret, handler: Arc<impl Handler>) -> anyhow::Result<Link> {
    let mut fault = anyhow!("the name has no address");
    for address in tokio::net::lookup_host(address).await? {
        match Link::connect(address, secret, handler.clone()).await {
            Ok(link) => return Ok(link),
            Err(error) => fault = error.into(),
        }
    }
    Err(fault)
}

/// Connects to the active server or, failing that, to one that can say why. This is for a command that makes several
/// calls.
pub async fn connect(config: &Config, handler: Arc<impl Handler>) -> anyhow::Result<Link> {
    let addresses = locate(&addresses(config).await, &config.secret, LOCATE_TIMEOUT).await;
    let address = addresses.first().context("the configuration names no metadata server")?;
    let link = connect_to(address, &config.secret, handler).await;
    link.with_context(|| format!("cannot ask the metadata server at {}", plain(address)))
}

pub async fn call<R: Request>(link: &Link, request: &R) -> anyhow::Result<R::Reply> {
    let answer = timeout(ANSWER_TIMEOUT, link.call(request)).await;
    Ok(answer.map_err(|_| anyhow!("no answer within {} s", ANSWER_TIMEOUT.as_secs()))??)
}

#[cfg(test)]
mod tests {
    use fanfs_control::{Handler, Procedure};
    use fanfs_rpc::Rejection;
    use fanfs_rpc::net::Listener;
    use fanfs_xdr::{Decoder, Encoder};
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::admin::{self, Node, NotMetadataServer};

    struct Reporter;

    impl Handler for Reporter {
        async fn handle(self: Arc<Self>, _: Link, _: Procedure, _: Decoder) -> Result<Encoder, Rejection> {
            Ok(Encoder::of(&QueryReply::Json("{}".into())))
        }
    }

    fn secret(letter: u8) -> Secret {
        Secret::from_text(&[letter; Secret::BYTES_MIN]).unwrap()
    }

    async fn start(secret: Secret, handler: impl Handler) -> String {
        let listener = Listener::bind(([127, 0, 0, 1], 0).into()).await.unwrap();
        let address = listener.local_addr().to_string();
        let node = Node { secret, registry: prometheus::Registry::new(), is_ready: Box::new(|| true) };
        tokio::spawn(admin::serve(listener, node, Arc::new(handler), CancellationToken::new()));
        address
    }

    #[tokio::test]
    async fn every_address_is_tried_and_every_fault_named() {
        let addresses = [
            start(secret(b'b'), Reporter).await,
            start(secret(b'a'), NotMetadataServer { name: "gpu-07".into() }).await,
            start(secret(b'a'), Reporter).await,
        ];
        assert_eq!(ask(&addresses, &secret(b'a'), &Query::Status).await.unwrap(), "{}");
        let error = ask(&addresses[..2], &secret(b'a'), &Query::Status).await.unwrap_err().to_string();
        assert!(error.contains(&format!("{}: wrong secret", addresses[0])), "{error}");
        assert!(error.contains("not a metadata server"), "{error}");
    }

    #[test]
    fn a_wildcard_is_reached_on_loopback() {
        for (listen, reached) in
            [("0.0.0.0:9", "127.0.0.1:9"), ("[::]:9", "[::1]:9"), ("10.0.0.1:9", "10.0.0.1:9")]
        {
            assert_eq!(reachable(listen.parse().unwrap()).to_string(), reached);
        }
    }
}
