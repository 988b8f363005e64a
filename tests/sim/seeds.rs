//! Random clusters, jobs and faults. Each run follows from its seed.

use std::cell::Cell;
use std::panic::catch_unwind;
use std::time::Duration;

use fanfs_control::Task;
use fanfs_ds::simulated::Tables;
use fanfs_layout::{Destination, Rule, Tier};
use fanfs_mds::harness::{SECOND, bytes};
use fanfs_rt::rng::{one_in, pick, within};
use fanfs_xdr::nfs4::Status;
use futures_util::future::join_all;
use tokio::time::Instant;
use tracing::info;

use super::client::{Machine, Route};
use super::closing::Closer;
use super::cluster::{Cluster, Host, rule};
use super::faults::{Faults, PAUSE_MAX, damage};
use super::job::Job;
use super::tiering::Tiering;
use super::versions::Versions;
use super::{admin, network, simulate, sleep_up_to};

const QUICK_SEEDS: u64 = 16;
/// The longest that a step may be held. It may meet two files in doubt, one after the other.
const HOLD_MAX: Duration = Duration::from_secs(120);
const JOBS: usize = 3;
const SNAPSHOTS_MAX: usize = 4;

#[derive(Debug, Default, PartialEq, Eq)]
struct Tally {
    steps: u64,
    time: Duration,
    network_bytes: u64,
    /// The longest pause during the loss of one node or drive.
    longest_pause: Duration,
}

fn any_cluster(copies: u32) -> Cluster {
    let node_count = copies + within(0..=2);
    let mut cluster = Cluster::new(rule("/", copies, within(1..=copies.min(node_count - 1).max(1))));
    cluster.commit_ms_max = pick(&[1, 5, 50]);
    // Transactions are then run again after other work has come in between.
    cluster.read_delay = pick(&[Duration::ZERO, Duration::from_millis(1)]);
    if one_in(2) {
        cluster.store.set_cache_bytes(0);
    }
    // With none, every empty file is first written through a redirect.
    cluster.limits.empty_files_min = pick(&[0, cluster.limits.empty_files_min]);
    cluster.tables = Tables { closed_max: pick(&[2, 8, 64]), open_max: pick(&[8, 64, 64]) };
    let healing = &mut cluster.config.get_mut().healing;
    healing.rebuild_after = pick(&[1, 8, 300]) * SECOND;
    healing.move_rate = pick(&[256 << 10, 256 << 20]);
    healing.scrub_every = one_in(4).then_some(20 * SECOND);
    info!(
        "{node_count} nodes, {:?}, {:?}, {:?}",
        cluster.tables,
        cluster.config.borrow().policies,
        cluster.config.borrow().healing
    );
    cluster.start(Host::METADATA);
    for _ in 0..node_count {
        cluster.add_node(pick(&[1, 1, 2]), |_| {});
    }
    cluster
}

/// Works in bursts, with rests in which files are sealed and moved.
async fn work(job: &mut Job, faults: &Faults<'_>, is_over: &Cell<bool>) -> Tally {
    let mut tally = Tally::default();
    while !is_over.get() {
        if faults.is_resting.get() {
            job.close_files().await;
            faults.let_rest().await;
        }
        let turn = faults.strict_jobs.read().await;
        let stuck = || faults.machines.iter().map(|it| it.stuck_time()).sum::<Duration>();
        let (began, loss, was_stuck) = (Instant::now(), faults.one_loss_since.get(), stuck());
        let pause = job.step().await;
        drop(turn);
        tally.steps += 1;
        if loss.is_some() && faults.one_loss_since.get() == loss && stuck() == was_stuck {
            tally.longest_pause = tally.longest_pause.max(pause);
            assert!(pause < PAUSE_MAX, "a job paused for {pause:?}");
            assert!(began.elapsed() < HOLD_MAX, "a job was held for {:?}", began.elapsed());
        }
        sleep_up_to(if one_in(40) { 8 * SECOND } else { pick(&[0, 10, 600]) * SECOND / 1000 }).await;
    }
    tally
}

async fn write_and_close(closer: &mut Closer, faults: &Faults<'_>, is_over: &Cell<bool>) {
    while !is_over.get() {
        faults.let_rest().await;
        let (turn, fillings) = (faults.closing_job.read().await, faults.fillings.get());
        if let Err(error) = closer.round().await {
            let met_full_drives = fillings % 2 == 1 || faults.fillings.get() != fillings;
            assert!(met_full_drives && matches!(error, Status::NoSpc | Status::Io), "close gave {error:?}");
        }
        drop(turn);
        sleep_up_to(pick(&[0, 1, 6]) * SECOND).await;
    }
}

async fn run() -> Tally {
    let (began, copies, delay_ms_max) = (Instant::now(), pick(&[1, 2, 2, 2, 3, 3]), pick(&[0, 2, 20]));
    network().set_delay_ms_max(delay_ms_max);
    let cluster = any_cluster(copies);
    let (plain, tiering) = (
        cluster.config.borrow().policies.clone(),
        pick(&[Tiering::None, Tiering::None, Tiering::Durable, Tiering::Durable, Tiering::Local]),
    );
    if tiering != Tiering::None {
        cluster.add_gpu_node(Host::client(0));
        cluster.set_policies(tiering.any_rules(&plain[0]));
    }
    let routes = [Route::Layouts, pick(&[Route::Layouts, Route::Layouts, Route::Proxy])];
    let machines: Vec<_> =
        (0..).zip(routes).map(|(it, route)| Machine::mount(Host::client(it), route)).collect();
    let mut jobs: Vec<_> = (0..JOBS).map(|number| Job::new(number, &machines)).collect();

    let (mut closer, copies) = (Closer::new(&machines).await, copies as usize);
    let faults = Faults {
        cluster: &cluster,
        machines: &machines,
        copies,
        delay_ms_max,
        tiering,
        one_loss_since: Default::default(),
        strict_jobs: Default::default(),
        closing_job: Default::default(),
        fillings: Default::default(),
        is_resting: Default::default(),
    };
    let is_over = Cell::new(false);
    let versions = if one_in(3) { Some(Versions::new(pick(&machines)).await) } else { None };
    let snapshots = async {
        let mut taken = Vec::new();
        for number in 0..SNAPSHOTS_MAX {
            let Some(versions) = versions.as_ref().filter(|_| !is_over.get()) else { break };
            sleep_up_to(8 * SECOND).await;
            let _turn = faults.strict_jobs.read().await;
            taken.extend(versions.take(&format!("v{number}")).await);
        }
        taken
    };
    let trouble = async {
        sleep_up_to(3 * SECOND).await;
        // The hold on files in doubt would hide this, at the price of long waits.
        assert!(machines.iter().all(|it| it.refusal_count() == 0), "a healthy cluster has refused a writer");
        for _ in 0..within(1..=3) {
            faults.episode().await;
        }
        is_over.set(true);
    };
    let working = join_all(jobs.iter_mut().map(|job| work(job, &faults, &is_over)));
    let closing = write_and_close(&mut closer, &faults, &is_over);
    let ((), tallies, taken, ()) = tokio::join!(biased; trouble, working, snapshots, closing);
    closer.remove_files().await;
    if let Some(versions) = versions {
        versions.check_and_remove(taken).await;
    }

    for job in &mut jobs {
        assert_eq!(job.read_back().await, []);
    }
    join_all(machines.iter().map(|machine| machine.sync_all())).await;
    // Either everything comes back to the drives, or it is removed wherever it is.
    let comes_back = tiering == Tiering::None || one_in(2);
    if comes_back {
        // By name, since a shared segment moves only when the placement of one of its files changes.
        let destination = (tiering != Tiering::None).then(|| Destination::Drives(Tier::default()));
        cluster.set_policies(vec![Rule { destination, ..plain[0].clone() }]);
        admin::run(Task::Unstage { path: bytes("/") }).await;
        cluster.assert_sound(copies).await;
    } else {
        admin::run(admin::wait("/")).await;
        cluster.until_serving().await;
        let findings = admin::run(admin::FSCK).await;
        assert!(findings.ends_with("found 0 faults."), "{findings}");
    }
    for job in jobs.iter_mut().filter(|_| tiering != Tiering::None) {
        assert_eq!(job.read_back().await, []);
    }
    if comes_back && one_in(4) {
        // With no good copy left, the only wrong answer is wrong bytes.
        for holders in cluster.objects().values() {
            holders.iter().filter(|_| !one_in(4)).for_each(|(_, replica)| damage(replica));
        }
        for job in &mut jobs {
            assert!(job.read_back().await.iter().all(|&error| error == Status::Io));
        }
    }
    for job in &jobs {
        job.remove_files().await;
    }
    cluster.assert_empty().await;
    Tally {
        steps: tallies.iter().map(|tally| tally.steps).sum(),
        time: began.elapsed(),
        network_bytes: network().delivered_bytes(|_, _| true),
        longest_pause: tallies.iter().map(|tally| tally.longest_pause).max().unwrap(),
    }
}

/// `FANFS_SEED=17` runs that seed, `FANFS_SEEDS=1000` that many, and both together that many from there.
#[test]
fn the_promises_hold_under_random_faults() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first = number("FANFS_SEED");
    let count = number("FANFS_SEEDS").unwrap_or(if first.is_some() { 1 } else { QUICK_SEEDS });
    let (mut total, mut failed) = (Tally::default(), Vec::new());
    for seed in (first.unwrap_or(0)..).take(count as usize) {
        let Ok(tally) = catch_unwind(|| simulate(seed, run())) else {
            eprintln!("to run this case alone, set FANFS_SEED={seed}");
            failed.push(seed);
            continue;
        };
        total = Tally {
            steps: total.steps + tally.steps,
            time: total.time + tally.time,
            network_bytes: total.network_bytes + tally.network_bytes,
            longest_pause: total.longest_pause.max(tally.longest_pause),
        };
    }
    println!("{count} seeds: {total:?}");
    assert!(failed.is_empty(), "{} seeds failed: {failed:?}", failed.len());
}

#[test]
fn a_seed_replays_exactly() {
    for seed in [1, 2] {
        assert_eq!(simulate(seed, run()), simulate(seed, run()));
    }
}
