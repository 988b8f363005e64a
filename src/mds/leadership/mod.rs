//! A node's metadata role: alone on an embedded store, or on a shared one standing by and leading in turn.
//!
//! A successor begins its term only after the old leader's lease has run out, and a leader answers nothing
//! outside its leader lease. So a data server's last lease from the old leader began before the new term did, and
//! [`crate::cluster`] waits it out as it does after a restart.

mod front;
mod metrics;
mod term;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use fanfs_config::{Config, MdsConfig, StoreLocation};
use fanfs_layout::Secret;
use fanfs_rpc::net::{Listener, PortInUse};
use fanfs_store::{Lease, Member, Rival, SharedStore, Store, StoreError};
use futures_util::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use prometheus::Registry;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use self::term::{Active, Threads};

/// How long a stopping leader waits for the database to take changes that nobody has been promised.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Leadership {
    name: String,
    listen: SocketAddr,
    cache_bytes: u64,
    /// The settings. They are locked while a term begins, so that a reload either comes before it or finds it.
    config: tokio::sync::Mutex<MdsConfig>,
    secret: Secret,
    shared: Option<SharedStore>,
    term: Mutex<Option<Active>>,
}

impl Leadership {
    /// Gives the role, and what runs it. An embedded store is open when this returns, and is served on `listener`.
    /// With a shared one there is no listener: the port is opened with each term.
    pub async fn start(
        node: &Config,
        config: &MdsConfig,
        listener: Option<Listener>,
        registry: &Registry,
        stop: CancellationToken,
    ) -> anyhow::Result<(Arc<Self>, BoxFuture<'static, anyhow::Result<()>>)> {
        let shared = match &config.store {
            StoreLocation::Postgres(url) => Some(SharedStore::new(url, member(node, config))?),
            StoreLocation::Directory(_) => None,
        };
        let role = Arc::new(Self {
            name: node.name.clone(),
            listen: config.listen,
            cache_bytes: config.cache_bytes,
            config: config.clone().into(),
            secret: node.secret.clone(),
            shared,
            term: Mutex::default(),
        });
        metrics::register(role.clone(), registry)?;

        let running = if let (StoreLocation::Directory(directory), Some(listener)) = (&config.store, listener)
        {
            let first = role.begin_alone(directory, &stop).await?;
            role.clone().rule(directory.clone(), first, listener, stop).boxed()
        } else {
            role.clone().share(stop).boxed()
        };
        Ok((role, running))
    }

    /// Takes the exports, policies, buckets and failure domain of `new`, for this term if there is one and for all later ones.
    pub async fn reconfigure(&self, new: Option<&MdsConfig>, has_new_secret: bool) {
        let mut config = self.config.lock().await;
        if let Some(MdsConfig { exports, policies, buckets, failure_domain, .. }) = new.cloned() {
            *config = MdsConfig { exports, policies, buckets, failure_domain, ..config.clone() };
        }
        if let Some(shared) = &self.shared {
            shared.announce(digest(&config.policies), digest(&config.exports));
        }
        let Some(Active { server, threads, .. }) = self.term.lock().clone() else { return };
        let config = config.clone();
        let apply = threads.spawn(async move {
            if has_new_secret {
                fanfs_rt::task::spawn(server.clone().renew_layouts());
            }
            server.reconfigure(&config).await
        });
        // If the term has ended instead, the next begins with them.
        if let Ok(Err(error)) = apply.await {
            warn!("the metadata store did not take all of the new settings: {error}");
        }
    }

    /// Returns once the term's threads have ended all their transactions and run another, or there is no term to serve.
    pub async fn roll_call(&self) {
        let Some(active) = self.active() else { return };
        let server = active.server.clone();
        tokio::select! {
            _ = active.threads.spawn(async move { server.fs().attempt(|tx| tx.run_alone()).await }) => {}
            // The term waits for the database then.
            () = active.leader_lease().lapsed() => {}
        }
    }

    pub fn is_ready(&self) -> bool {
        self.active().is_some_and(|active| active.server.is_ready())
    }

    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// Gives the term, while its leader lease is held.
    fn active(&self) -> Option<Active> {
        self.term.lock().clone().filter(|active| active.leader_lease().is_held())
    }

    async fn begin(
        &self,
        threads: &Threads,
        open: impl FnOnce(&Registry) -> Result<Store, StoreError> + Send + 'static,
        stop: &CancellationToken,
    ) -> anyhow::Result<Active> {
        let config = self.config.lock().await;
        let active =
            threads.begin_term(open, config.clone(), self.secret.clone(), stop.child_token()).await?;
        Ok(self.term.lock().insert(active).clone())
    }

    async fn end(&self, threads: Threads) {
        let active = self.term.lock().take();
        threads.end(active).await;
    }

    async fn begin_alone(
        &self,
        directory: &Path,
        stop: &CancellationToken,
    ) -> anyhow::Result<(Threads, Active)> {
        let (threads, directory, cache_bytes) = (Threads::start()?, directory.to_owned(), self.cache_bytes);
        let active = self
            .begin(&threads, move |registry| Store::open(&directory, cache_bytes, registry), stop)
            .await?;
        Ok((threads, active))
    }

    async fn rule(
        self: Arc<Self>,
        directory: PathBuf,
        (mut threads, mut active): (Threads, Active),
        mut listener: Listener,
        stop: CancellationToken,
    ) -> anyhow::Result<()> {
        loop {
            let outcome = serve(active, listener).await;
            self.end(threads).await;
            if outcome.is_err() || stop.is_cancelled() {
                return outcome;
            }
            listener = Listener::bind(self.listen).await?;
            (threads, active) = self.begin_alone(&directory, &stop).await?;
        }
    }

    async fn share(self: Arc<Self>, stop: CancellationToken) -> anyhow::Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        let take_turns = async {
            while let Some(lease) = stop.run_until_cancelled(shared.campaign(Rival::Standby)).await {
                let Err(error) = self.lead(lease?, &stop).await else { continue };
                match error.downcast_ref() {
                    Some(StoreError::Fenced | StoreError::CutOff(_)) => warn!("no longer active: {error:#}"),
                    // A former leader on this machine keeps it for as long as it hangs.
                    _ if error.is::<PortInUse>() => warn!("standing by again: {error:#}"),
                    _ => return Err(error),
                }
            }
            Ok(())
        };
        tokio::select! {
            outcome = take_turns => outcome,
            never = shared.attend() => match never {},
        }
    }

    async fn lead(&self, lease: Lease, stop: &CancellationToken) -> anyhow::Result<()> {
        let threads = Threads::start()?;
        let term = async {
            let listener = Listener::bind_floating(self.listen).await?;
            let active = self.begin(&threads, lease.opener(self.cache_bytes), stop).await?;
            serve(active, listener).await
        };
        let outcome = tokio::select! {
            // First, since it is the cause of whatever else fails then.
            biased;
            cause = lease.leader_lease().ended() => Err(cause.into()),
            outcome = term => outcome,
            () = async { stop.cancelled().await; tokio::time::sleep(STOP_TIMEOUT).await } => Ok(()),
        };
        let outcome = outcome.map_err(|error| lease.leader_lease().ending().map_or(error, Into::into));
        lease.resign();
        self.end(threads).await;
        lease.release().await;
        outcome
    }
}

async fn serve(active: Active, listener: Listener) -> anyhow::Result<()> {
    active.threads.spawn(active.server.run(listener, active.end)).await?
}

fn digest(settings: &impl std::fmt::Debug) -> String {
    blake3::hash(format!("{settings:?}").as_bytes()).to_hex()[..16].to_owned()
}

fn member(node: &Config, config: &MdsConfig) -> Member {
    Member {
        name: node.name.clone(),
        admin: reachable(node.admin),
        policies: digest(&config.policies),
        exports: digest(&config.exports),
    }
}

/// Gives the address at which another machine finds `admin`.
fn reachable(admin: SocketAddr) -> String {
    match admin.ip().is_unspecified() {
        true => format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), admin.port()),
        false => admin.to_string(),
    }
}
