//! How long a call may be held.
//!
//! Linux gives up a call to a data server after 60 s, also on a hard mount, and sends its pages again later. If that
//! call were still run, its bytes could land on newer ones. So a call that cannot begin in time gets JUKEBOX, unrun,
//! and Linux repeats it 5 s later. Calls that lie unread in a socket age too, and two rules see to those.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use fanfs_rpc::{Connection, ConnectionId};
use fanfs_xdr::nfs3::Status;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

const HOLD_TIME_MAX: Duration = Duration::from_secs(20);
/// How long a call may wait behind one that was held for too long. It is short, as the two are equally old.
const BEHIND_HOLD_TIME_MAX: Duration = Duration::from_millis(100);
/// How long unread calls may be overdue: long enough to empty the sockets at both ends, and over before the calls that
/// got JUKEBOX come back.
const DRAIN_TIME: Duration = Duration::from_secs(3);
const PULSE_INTERVAL: Duration = Duration::from_secs(1);
const BACKED_UP_CONNECTIONS_MAX: usize = 32 * 1024;

struct Pulse {
    at: Instant,
    /// The time by which all calls that came while the process was stopped will have been read.
    drained_at: Instant,
}

/// What the server knows of the age of unread calls.
pub struct Holds {
    pulse: Mutex<Pulse>,
    /// The time at which each connection last had a call that was held for too long.
    backed_up: Mutex<LruCache<ConnectionId, Instant>>,
}

impl Default for Holds {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            pulse: Pulse { at: now, drained_at: now }.into(),
            backed_up: LruCache::new(BACKED_UP_CONNECTIONS_MAX).into(),
        }
    }
}

impl Holds {
    /// Notices when the whole process has been stopped, as by SIGSTOP or a paused virtual machine. Runs for as long
    /// as the server does.
    pub async fn keep_pulse(&self) -> Infallible {
        loop {
            {
                let (pulse, now) = (&mut *self.pulse.lock(), Instant::now());
                if now > pulse.at + HOLD_TIME_MAX {
                    pulse.drained_at = now + DRAIN_TIME;
                }
                pulse.at = now;
            }
            sleep(PULSE_INTERVAL).await;
        }
    }

    /// Whether a call that is read now may have come while the process was stopped, long ago.
    pub fn may_be_overdue(&self) -> bool {
        let (pulse, now) = (self.pulse.lock(), Instant::now());
        now > pulse.at + HOLD_TIME_MAX || now < pulse.drained_at
    }
}

/// The sender of one call, who waits only so long.
#[derive(Clone)]
pub struct Caller {
    pub connection: Connection,
    pub deadline: Instant,
    holds: Arc<Holds>,
}

impl Caller {
    pub fn new(connection: &Connection, holds: &Arc<Holds>) -> Self {
        Self {
            connection: connection.clone(),
            deadline: Instant::now() + HOLD_TIME_MAX,
            holds: holds.clone(),
        }
    }

    /// Notes that the call is answered unrun, and gives the status for that.
    pub fn turn_away(&self) -> Status {
        self.holds.backed_up.lock().insert(self.connection.id(), Instant::now());
        Status::Jukebox
    }

    /// Fails if the call must not be run any more. Linux cancels calls by closing their connection.
    pub fn check_waiting(&self) -> Result<(), Status> {
        if self.connection.is_closed() || Instant::now() >= self.deadline {
            Err(self.turn_away())
        } else {
            Ok(())
        }
    }

    /// Waits for `until`, for as long as the call may still be run afterwards.
    pub async fn hold<T>(&self, until: impl Future<Output = T>) -> Result<T, Status> {
        let overdue = async {
            let (now, turned_away_at) =
                (Instant::now(), self.holds.backed_up.lock().peek(&self.connection.id()).copied());
            let is_behind = turned_away_at.is_some_and(|at| now < at + DRAIN_TIME);
            if is_behind && now + BEHIND_HOLD_TIME_MAX < self.deadline {
                // This starts no further drain, or ordinary waits could keep one going for ever.
                sleep(BEHIND_HOLD_TIME_MAX).await;
                return Status::Jukebox;
            }
            sleep_until(self.deadline).await;
            self.turn_away()
        };
        tokio::select! {
            biased;
            outcome = until => self.check_waiting().map(|()| outcome),
            () = self.connection.closed() => Err(Status::Jukebox),
            status = overdue => Err(status),
        }
    }
}
