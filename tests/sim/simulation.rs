//! A whole cluster in one thread: the real servers on a simulated clock, network and disks.
//!
//! [`cluster`] runs the servers and breaks them, and [`client`] behaves as Linux does. [`seeds`] sets [`job`]s and
//! [`faults`] against each other at random, and [`scenarios`] test one rule each. See `docs/internals/testing.md`.

mod admin;
mod client;
mod closing;
mod cluster;
mod faults;
mod job;
mod model;
mod scenarios;
mod seeds;
mod tiering;
mod versions;

use std::fmt;
use std::time::Duration;

use fanfs_mds::harness::SECOND;
use fanfs_rpc::net::memory::Network;
use fanfs_rt::rng;
use fanfs_rt::task::Process;
use tokio::time::{Instant, sleep, timeout};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;

use self::cluster::Host;

/// The most simulated time for a test, which is far beyond what any takes.
const RUN_TIME_MAX: Duration = Duration::from_mins(30);
const HEALING_TIME_MAX: Duration = Duration::from_mins(3);

/// Stamps the log with the simulated time and the host.
struct Stamp(Instant);

impl FormatTime for Stamp {
    fn format_time(&self, out: &mut Writer<'_>) -> fmt::Result {
        let host = Process::current().map(|process| process.host.to_string()).unwrap_or_default();
        write!(out, "{:8.3} {host:11}", self.0.elapsed().as_secs_f64())
    }
}

/// Runs `test` in a world that follows from `seed` alone. `RUST_LOG=info` shows what happens there.
fn simulate<T>(seed: u64, test: impl Future<Output = T>) -> T {
    rng::reseed(seed);
    Process::take_panic();
    let _network = Network::install();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let outcome = runtime.unwrap().block_on(async {
        let _log = EnvFilter::try_from_default_env().ok().map(|filter| {
            let log = tracing_subscriber::fmt().with_env_filter(filter).with_timer(Stamp(Instant::now()));
            tracing::subscriber::set_default(
                log.with_ansi(false).with_target(false).with_test_writer().finish(),
            )
        });
        timeout(RUN_TIME_MAX, Process::on(Host::ADMIN.ip()).adopt(test)).await
    });
    assert!(!Process::take_panic(), "a task has panicked");
    outcome.expect("the test ends")
}

fn network() -> Network {
    Network::current().unwrap()
}

/// Lets time pass until `check` has nothing to complain of.
async fn until<E: fmt::Debug>(mut check: impl FnMut() -> Result<(), E>) {
    let began = Instant::now();
    while let Err(complaint) = check() {
        assert!(began.elapsed() < HEALING_TIME_MAX, "still, after {HEALING_TIME_MAX:?}: {complaint:?}");
        sleep(SECOND / 4).await;
    }
}

async fn sleep_up_to(longest: Duration) {
    sleep(Duration::from_millis(rng::within(0..=longest.as_millis() as u64))).await;
}
