//! One term of the metadata server, on threads of its own.
//!
//! A read that misses the cache holds the core's lock until the database answers, and soon every thread of the
//! term waits behind it. Signals, the admin port and a data server in the same process run elsewhere. Ending
//! the threads also ends every task and connection of the term, whatever it was waiting for.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use fanfs_config::MdsConfig;
use fanfs_layout::Secret;
use fanfs_store::{Store, StoreError};
use prometheus::Registry;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::sync::CancellationToken;

use crate::MetadataServer;

/// For blocking work that nobody waits for, such as a look-up of groups.
const END_PATIENCE: Duration = Duration::from_secs(1);

/// Much of a call's work is done under one lock, so further threads would only wait for it. The other
/// cores are left to the store and to a data server.
const THREADS_MAX: usize = 4;

pub struct Threads {
    handle: Handle,
    runtime: Option<Runtime>,
}

#[derive(Clone)]
pub struct Active {
    /// Its lock may be taken only on `threads`.
    pub server: Arc<MetadataServer>,
    pub threads: Handle,
    pub registry: Registry,
    /// Ends the term cleanly. Another follows unless the node is stopping.
    pub end: CancellationToken,
}

impl Threads {
    pub fn start() -> anyhow::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let count = (cores / 2).clamp(1, THREADS_MAX);
        let runtime =
            Builder::new_multi_thread().worker_threads(count).thread_name("metadata").enable_all().build();
        let runtime = runtime.context("cannot start threads")?;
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

    /// The store closes with the last reference to the server, which can take a sync.
    pub async fn end(mut self, active: Option<Active>) {
        let runtime = self.runtime.take();
        let end = move || {
            runtime.into_iter().for_each(|runtime| runtime.shutdown_timeout(END_PATIENCE));
            drop(active);
        };
        // A panic has been printed.
        let _ = tokio::task::spawn_blocking(end).await;
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
