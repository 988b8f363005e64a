//! Finding the primary among a URL's hosts, and running statements on it within a time limit.

use std::error::Error;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fanfs_config::{PostgresUrl, TlsMode};
use foldhash::HashMap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_postgres::config::{SslMode, TargetSessionAttrs};
use tokio_postgres::error::DbError;
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Config, Row, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls;
use crate::StoreError;

pub const RETRY_PAUSE: Duration = Duration::from_millis(100);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// A host that has vanished is given up after this, and probed at the interval.
const TCP_TIMEOUT: Duration = Duration::from_secs(5);
const TCP_PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// The settings of every session, for these reasons:
/// - A repeated commit relies on seeing what its first attempt did.
/// - Statements that were given up must not pile up behind a lock.
/// - A plan made while the table was small would scan all of it for ever. Forbidding that inflates the
///   cost of other plans, which would then be compiled.
/// - The sessions of a machine that has vanished must not use up the database's connections.
/// - Nothing may be acknowledged before it is durable, on the synchronous replicas too.
const SETTINGS: &str = "
    SET default_transaction_isolation = 'read committed';
    SET lock_timeout = '5s';
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4;
    SET client_min_messages = warning;
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') <> 'remote_apply'";

pub type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub struct Fault {
    text: String,
    /// Trying again will not help.
    pub is_lasting: bool,
}

impl Fault {
    pub fn passing(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_lasting: false }
    }

    pub fn lasting(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_lasting: true }
    }

    fn silence(limit: Duration) -> Self {
        Self::passing(format!("no answer within {} s", limit.as_secs()))
    }
}

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        // The classes of SQLSTATE: bad data, a broken constraint, a refused login, no such database or
        // schema, a missing table or right, a limit, and corruption.
        const LASTING: [&str; 8] = ["22", "23", "28", "3D", "3F", "42", "54", "XX"];
        let (text, is_lasting) = match (error.as_db_error(), error.source()) {
            (Some(error), _) => {
                (error.message().into(), LASTING.iter().any(|class| error.code().code().starts_with(class)))
            }
            (None, Some(cause)) => {
                // Such as a missing password, or a certificate that does not verify.
                let io = cause.downcast_ref::<std::io::Error>();
                let is_tls =
                    |io: &std::io::Error| io.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
                (format!("{error}: {cause}"), io.is_none_or(is_tls))
            }
            (None, None) => (error.to_string(), false),
        };
        Self { text: text.replace(char::is_control, " "), is_lasting }
    }
}

impl From<Fault> for StoreError {
    fn from(fault: Fault) -> Self {
        Self::failed("use its database", fault)
    }
}

pub struct Dialer {
    hosts: Vec<(String, Config)>,
    tls: MakeRustlsConnect,
    /// Whether any connection has been made. Until then a refusal is taken for a fault in the configuration. Later it
    /// is waited out.
    has_connected: AtomicBool,
    /// The store's identity and last acknowledged commit, as this process's last lease left them.
    pub last_seen: Mutex<Option<(i64, i64)>>,
}

impl Dialer {
    pub fn new(url: &PostgresUrl) -> anyhow::Result<Self> {
        let mut common = Config::new();
        common
            .user(&url.user)
            .dbname(&url.database)
            .application_name("fanfs")
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            .tcp_user_timeout(TCP_TIMEOUT)
            .keepalives_idle(TCP_PROBE_INTERVAL)
            .keepalives_interval(TCP_PROBE_INTERVAL)
            .ssl_mode(match url.tls {
                TlsMode::Disable => SslMode::Disable,
                TlsMode::Prefer => SslMode::Prefer,
                TlsMode::Require | TlsMode::VerifyFull => SslMode::Require,
            });
        if let Some(password) = url.password.clone().or_else(|| std::env::var("PGPASSWORD").ok()) {
            common.password(password);
        }
        if let Some(options) = &url.options {
            common.options(options);
        }
        let hosts = url.hosts.iter().map(|(host, port)| {
            let mut config = common.clone();
            config.host(host).port(*port);
            (format!("{host} port {port}"), config)
        });
        Ok(Self {
            hosts: hosts.collect(),
            tls: tls::connector(url)?,
            has_connected: AtomicBool::new(false),
            last_seen: Mutex::default(),
        })
    }

    /// Tries all hosts at once, so that a silent one holds up no other.
    pub async fn connect(&self) -> Result<Connection, Fault> {
        let mut attempts = FuturesUnordered::new();
        for (name, config) in &self.hosts {
            attempts.push(async move { (name, timeout(CONNECT_TIMEOUT, self.connect_to(config)).await) });
        }
        let (mut texts, mut is_lasting) = (Vec::new(), false);
        while let Some((name, outcome)) = attempts.next().await {
            match outcome.unwrap_or_else(|_| Err(Fault::silence(CONNECT_TIMEOUT))) {
                Ok(connection) => {
                    self.has_connected.store(true, Ordering::Relaxed);
                    return Ok(connection);
                }
                Err(fault) => {
                    texts.push(format!("{name}: {fault}"));
                    is_lasting |= fault.is_lasting;
                }
            }
        }
        texts.sort();
        Err(Fault {
            text: texts.join("; "),
            is_lasting: is_lasting && !self.has_connected.load(Ordering::Relaxed),
        })
    }

    async fn connect_to(&self, config: &Config) -> Result<Connection, Fault> {
        let (client, mut socket) = config.connect(self.tls.clone()).await?;
        let (mut driver, is_unreplicated) = (JoinSet::new(), Arc::<AtomicBool>::default());
        let flag = is_unreplicated.clone();
        // Its error reaches the statements that it fails. It yields a notice before it passes on what follows that.
        driver.spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| socket.poll_message(context)).await {
                if matches!(&message, AsyncMessage::Notice(notice) if ends_wait_for_replica(notice)) {
                    flag.store(true, Ordering::Release);
                }
            }
        });
        client.batch_execute(SETTINGS).await?;
        Ok(Connection { client, statements: HashMap::default(), is_unreplicated, _driver: driver })
    }
}

/// Says whether a notice means that the wait for the replica was cancelled. A commit whose wait for the synchronous
/// replica is cancelled succeeds, with a warning. That has no SQLSTATE of its own and its text is translated, so it is
/// known by where it was raised.
fn ends_wait_for_replica(notice: &DbError) -> bool {
    notice.routine() == Some("SyncRepWaitForLSN") || notice.message().contains("synchronous replication")
}

/// A connection must be dropped after any fault, which closes the socket.
pub struct Connection {
    client: Client,
    statements: HashMap<&'static str, Statement>,
    /// A commit has returned that the synchronous replica may lack.
    is_unreplicated: Arc<AtomicBool>,
    _driver: JoinSet<()>,
}

impl Connection {
    /// Runs one statement, which is one transaction.
    pub async fn query(&mut self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>, Fault> {
        let rows = limited(async {
            if !self.statements.contains_key(sql) {
                self.statements.insert(sql, self.client.prepare(sql).await?);
            }
            self.client.query(&self.statements[sql], parameters).await
        })
        .await?;
        self.check_replicated().map(|()| rows)
    }

    /// Runs several statements in one transaction.
    pub async fn script(&self, sql: &str) -> Result<(), Fault> {
        limited(self.client.batch_execute(sql)).await?;
        self.check_replicated()
    }

    fn check_replicated(&self) -> Result<(), Fault> {
        if self.is_unreplicated.load(Ordering::Acquire) {
            return Err(Fault::passing("its wait for the synchronous replica was cancelled"));
        }
        Ok(())
    }
}

async fn limited<T>(work: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T, Fault> {
    Ok(timeout(STATEMENT_TIMEOUT, work).await.map_err(|_| Fault::silence(STATEMENT_TIMEOUT))??)
}
