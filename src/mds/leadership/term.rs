//! One term of the metadata server, on threads of its own.
//!
//! Signals, the admin port with its heartbeats, and a data server in the same process run elsewhere, so a busy term does
//! not hold them up. Ending the threads also ends every task and connection of the term, whatever it was waiting for.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use fanfs_config::MdsConfig;
use fanfs_layout::Secret;
use fanfs_store::{LeaderLease, Store, StoreError};
use prometheus::Registry;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::sync::CancellationToken;

use crate::server::MetadataServer;

/// The end of a term waits this long for blocking work that nobody needs, such as a look-up of groups.
const END_TIMEOUT: Duration = Duration::from_secs(1);
/// How many tasks a busy thread runs before it looks for new calls. With tokio's 61, slow calls would keep others unread.
const TASKS_PER_INPUT_POLL: u32 = 16;

pub struct Threads {
    handle: Handle,
    runtime: Option<Runtime>,
}

#[derive(Clone)]
pub struct Active {
    /// The term's server, whose transactions run only on `threads`.
    pub server: Arc<MetadataServer>,
    pub threads: Handle,
    pub registry: Registry,
    /// Ends the term cleanly. Another follows unless the node is stopping.
    pub end: CancellationToken,
}

impl Active {
    pub fn leader_lease(&self) -> &LeaderLease {
        self.server.fs().db().commits().leader_lease()
    }
}

impl Threads {
    pub fn start() -> anyhow::Result<Self> {
        let count = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let mut builder = Builder::new_multi_thread();
        builder
            .worker_threads(count)
            .event_interval(TASKS_PER_INPUT_POLL)
            .thread_name("metadata")
            .enable_all();
        let runtime = builder.build().context("cannot start threads")?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    /// Returns once the new term is durable.
    pub async fn begin_term(
        &self,
        open: impl FnOnce(&Registry) -> Result<Store, StoreError> + Send + 'static,
        config: MdsConfig,
        secret: Secret,
        end: CancellationToken,
    ) -> anyhow::Result<Active> {
        let threads = self.handle.clone();
        let begin = async move {
            let registry = Registry::new();
            let server = MetadataServer::open(open(&registry)?, &config, &secret, &registry).await?;
            Ok(Active { server, threads, registry, end })
        };
        self.handle.spawn(begin).await?
    }

    /// Ends the threads and the term. The store closes with
    /// the last reference to the server, which can take a sync.
    pub async fn end(mut self, active: Option<Active>) {
        let runtime = self.runtime.take();
        let end = move || {
            if let Some(runtime) = runtime {
                runtime.shutdown_timeout(END_TIMEOUT);
            }
            drop(active);
        };
        // A panic has been printed.
        let _ = tokio::task::spawn_blocking(end).await;
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
