//! The protocol's rules, one to a test, as a client sees them.

mod delegations;
mod exports;
mod handles;
mod layouts;
mod limits;
mod locks;
mod open;
mod recovery;
mod sessions;
mod sightings;
mod times;
mod writers;

use fanfs_xdr::nfs3;
use fanfs_xdr::nfs4::*;
use tokio::time::{Instant, sleep};

use crate::harness::*;

/// A cluster, two clients and the root directory.
async fn two_clients() -> (Cluster, Client, Client, FileHandle) {
    let (cluster, first, second) =
        (Cluster::start().await, Client::mount("a").await, Client::mount("b").await);
    let root = first.root().await;
    (cluster, first, second, root)
}

async fn lease_runs_out() {
    sleep(LEASE + SECOND).await;
}

/// Sends a call again for as long as the server says to.
async fn patiently<T>(call: impl AsyncFn() -> Result<T, Status>) -> Result<T, Status> {
    let deadline = Instant::now() + 3 * LEASE;
    loop {
        match call().await {
            Err(Status::Delay) if Instant::now() < deadline => sleep(SECOND / 10).await,
            outcome => return outcome,
        }
    }
}
