//! Users' groups as this machine knows them, for exports with `manage_gids`: AUTH_SYS carries only 16.
//!
//! A directory service may take any time, and a call to it cannot be cancelled. So each lookup has a
//! thread of its own, which fills the cache when it ends and which nothing joins, not even a shutdown.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, bail};
use fanfs_rpc::LogLimit;
use fanfs_rt::nss;
pub use fanfs_rt::nss::user_name;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tracing::warn;

use crate::error::FsError;

/// How long a change of membership may go unnoticed.
const LIFETIME: Duration = Duration::from_secs(60);
/// After this the client is told to try again, while the lookup goes on.
const WAIT_MAX: Duration = Duration::from_secs(2);
/// A command waits this many times as long before it gives up.
const WAITS_MAX: usize = 15;
const CACHED_USERS_MAX: usize = 16_384;
const LOOKUPS_MAX: usize = 64;

/// `None` if the user keeps the groups that the client sent.
pub type Membership = Option<Arc<[u32]>>;

type Source = dyn Fn(u32) -> io::Result<Option<Vec<u32>>> + Send + Sync;

struct Known {
    /// Each user's groups, with their time of expiry.
    cached: LruCache<u32, (Membership, Instant)>,
    in_flight: HashMap<u32, watch::Receiver<Membership>>,
}

struct Shared {
    known: Mutex<Known>,
    source: Box<Source>,
    complaints: LogLimit,
}

pub struct Groups(Arc<Shared>);

impl Shared {
    fn complain(&self, uid: u32, cause: &dyn std::fmt::Display) {
        if self.complaints.allows() {
            warn!(uid, "cannot look up a user's groups: {cause}");
        }
    }

    fn look_up(&self, uid: u32, expiry: Instant) -> Membership {
        let found = (self.source)(uid).inspect_err(|cause| self.complain(uid, cause));
        let mut known = self.known.lock();
        known.in_flight.remove(&uid);
        known.cached.remove(&uid);
        let membership = found.ok()?.map(Arc::from);
        known.cached.insert(uid, (membership.clone(), expiry));
        membership
    }
}

impl Groups {
    pub fn of_this_machine() -> Self {
        Self::new(Box::new(nss::groups_of))
    }

    fn new(source: Box<Source>) -> Self {
        let known = Mutex::new(Known { cached: LruCache::new(CACHED_USERS_MAX), in_flight: HashMap::new() });
        Self(Arc::new(Shared { known, source, complaints: LogLimit::default() }))
    }

    fn start_or_join(&self, known: &mut Known, uid: u32) -> Result<watch::Receiver<Membership>, FsError> {
        if let Some(answer) = known.in_flight.get(&uid) {
            return Ok(answer.clone());
        }
        if known.in_flight.len() >= LOOKUPS_MAX {
            return Err(FsError::Wait);
        }
        let ((sender, answer), shared, expiry) =
            (watch::channel(None), self.0.clone(), Instant::now() + LIFETIME);
        let work = move || drop(sender.send_replace(shared.look_up(uid, expiry)));
        if let Err(cause) = thread::Builder::new().name("groups".into()).spawn(work) {
            self.0.complain(uid, &cause);
            return Err(FsError::Wait);
        }
        known.in_flight.insert(uid, answer.clone());
        Ok(answer)
    }

    pub async fn of(&self, uid: u32) -> Result<Membership, FsError> {
        let mut answer = {
            let mut known = self.0.known.lock();
            match known.cached.get(&uid) {
                Some((membership, expiry)) if Instant::now() < *expiry => return Ok(membership.clone()),
                _ => self.start_or_join(&mut known, uid)?,
            }
        };
        if timeout(WAIT_MAX, answer.changed()).await.is_err() {
            self.0.complain(uid, &"the user database is not answering");
            return Err(FsError::Wait);
        }
        Ok(answer.borrow().clone())
    }

    /// As [`Self::of`], for a decision that lasts: a database that fails is not taken for one that lacks the user.
    pub async fn surely_of(&self, uid: u32) -> anyhow::Result<Membership> {
        for _ in 0..WAITS_MAX {
            if self.of(uid).await.is_ok() {
                // A failure is the one answer that is not kept.
                let kept = self.0.known.lock().cached.get(&uid).map(|(membership, _)| membership.clone());
                return kept
                    .with_context(|| format!("the metadata server cannot look up user {uid}; see its log"));
            }
        }
        bail!("the metadata server's user database does not answer for user {uid}")
    }

    /// Spares a test this machine's database, whose answer a paused clock would not wait for.
    #[cfg(test)]
    pub fn assume(&self, uid: u32, groups: &[u32]) {
        self.0.known.lock().cached.insert(uid, (Some(groups.into()), Instant::now() + 1000 * LIFETIME));
    }
}
