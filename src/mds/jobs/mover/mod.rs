//! The mover: compares where an object is with where policy wants it, and copies or drops.
//!
//! Every object that is not as it should be is in an index, by priority, which is kept whenever its record is
//! stored. When a drive's state changes, a [`rescan`] gives the objects that it holds their priorities afresh. All
//! that is in the store, so the work goes on after a restart. [`passes`] go through the index, [`plan`] decides one
//! object's next step, [`job`] takes it, and [`fill`] makes a copy, from data server to data server. Steps that need
//! a bucket or an imported source are taken in passes of their own, so that those hold up nothing else.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fanfs_config::MdsConfig;
use fanfs_control::Bucket;
use fanfs_layout::{DriveId, Epoch, ObjectId, Tier};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use self::pace::Pace;
use self::passes::Lanes;
use crate::fs::FileSystem;
use crate::io::DataPath;
use crate::metrics::Metrics;
use crate::objects::{Claims, Remotes};
use crate::txn::Pager;

mod archive;
mod erase;
mod evict;
mod explain;
mod fill;
mod job;
mod mounts;
mod pace;
mod passes;
mod plan;
mod private_copies;
mod reach;
mod rebalance;
mod relieve;
mod remotes;
mod rescan;
mod scrub;
mod sources;

pub use self::explain::{obstacle_to, pending, placing_obstacle};
pub use self::mounts::{Mounts, is_within, mounts};
pub use self::reach::{has_imports, reachable_copy, with_account};
pub use self::scrub::scrub_bytes;

/// The longest rest between two passes.
const REST_MAX: Duration = Duration::from_secs(60);
/// Work that cannot be done now takes at most one part in this many of the time.
const REST_PER_WORK: u32 = 20;

pub struct Mover {
    fs: Arc<FileSystem>,
    io: Arc<DataPath>,
    metrics: Arc<Metrics>,
    scrub_every: Option<Duration>,
    pace: Mutex<Pace>,
    lanes: Lanes,
    /// The permits for DS tasks on each bucket or source, by its name.
    site_permits: Mutex<BTreeMap<String, Arc<Semaphore>>>,
    /// The uploads that run, each with the epoch of its key.
    uploads: Mutex<BTreeMap<ObjectId, Epoch>>,
    /// The rescans that run or have failed, each with the objects that it has yet to see to.
    rescans: Mutex<BTreeMap<DriveId, Pager<ObjectId>>>,
    obstacles: Mutex<BTreeMap<String, u64>>,
    fruitless_passes: AtomicU64,
}

impl Mover {
    pub fn new(fs: Arc<FileSystem>, io: Arc<DataPath>, metrics: Arc<Metrics>, config: &MdsConfig) -> Self {
        Self {
            fs,
            io,
            metrics,
            scrub_every: config.healing.scrub_every,
            pace: Pace::new(config.healing.move_rate).into(),
            lanes: Lanes::default(),
            site_permits: Mutex::default(),
            uploads: Mutex::default(),
            rescans: Mutex::default(),
            obstacles: Mutex::default(),
            fruitless_passes: AtomicU64::new(0),
        }
    }

    /// Runs for as long as the server does.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(
            biased;
            self.serve_writers(),
            self.make_private_copies(),
            self.make_passes(),
            self.run_remote_lanes(),
            self.erase_keys(),
            self.watch_sources(),
            self.evict_copies(),
            self.scrub_in_background(),
        );
    }

    /// Tells the mover that work which could not be done may be possible now.
    pub fn wake(&self) {
        self.claims().wake_mover();
    }

    pub fn set_buckets(&self, buckets: BTreeMap<Tier, Bucket>) {
        self.remotes().set_buckets(buckets);
        self.wake();
    }

    /// Gives why segments could not be placed in the last pass, and how many.
    pub fn obstacles(&self) -> BTreeMap<String, u64> {
        self.obstacles.lock().clone()
    }

    /// Gives the number of passes since one got anything done.
    pub fn fruitless_passes(&self) -> u64 {
        self.fruitless_passes.load(Ordering::Acquire)
    }

    fn claims(&self) -> &Claims {
        self.fs.objects().claims()
    }

    fn remotes(&self) -> MutexGuard<'_, Remotes> {
        self.fs.objects().remotes()
    }

    fn now(&self) -> Instant {
        self.fs.db().now()
    }
}
