//! Bounds the accepted connections, so that no host's idle ones can lock anybody out.
//!
//! When a connection arrives and there is no room, the host with the most idle connections gives up the one that
//! has been idle longest. A connection is idle from the moment it is accepted, also in the middle of a record or a
//! handshake, except while its owner marks it busy with a call. Clients dial again when they next need it.
//!
//! A busy connection is never closed. So that one host's calls cannot take all the room either, a part of it is kept
//! for the other hosts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::LogLimit;
use crate::limits::ACCEPTED_MAX;

/// The descriptors that are set aside for the metadata store's files, connections to other servers, the log and the
/// runtimes.
const RESERVED_DESCRIPTORS: usize = 384;
const CONNECTIONS_MIN: usize = 16;
/// The divisor that gives the part of the connection limit which one host must leave to the others.
const OTHER_HOSTS_DIVISOR: usize = 8;
/// The divisor that gives the part of the connection limit which is evicted at once. Eviction is batched because
/// choosing looks at every connection.
const BATCH_DIVISOR: usize = 256;

/// The values of [`Entry::state`] that are no time.
const BUSY: u64 = u64::MAX - 1;
const EVICTED: u64 = u64::MAX;

/// The number of descriptors that this process may have open.
pub fn descriptor_limit() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.and_then(|count| count.try_into().ok()).unwrap_or(usize::MAX)
}

/// How many connections the NFS ports of a process may have together. The drives of a data server take up to two
/// fifths of the descriptors too, and the admin port and pipes a sixteenth each.
fn connections_max(descriptors: usize) -> usize {
    (descriptors.saturating_sub(RESERVED_DESCRIPTORS) / 5 * 2).clamp(CONNECTIONS_MIN, ACCEPTED_MAX)
}

/// The connections that count against one limit.
#[derive(Debug)]
pub(super) struct Admission {
    limit: usize,
    table: Mutex<Table>,
    /// Told when the last evicted connection has closed.
    drained: Notify,
    warnings: LogLimit,
}

#[derive(Debug, Default)]
struct Table {
    hosts: BTreeMap<IpAddr, BTreeMap<u64, Arc<Entry>>>,
    /// The number of entries in `hosts`.
    open: usize,
    /// The number of evicted connections that still have their descriptors.
    closing: usize,
    next_id: u64,
}

#[derive(Debug)]
struct Entry {
    id: u64,
    host: IpAddr,
    /// The time since which the connection is idle, or [`BUSY`] or [`EVICTED`].
    state: AtomicU64,
    reader: AtomicWaker,
}

/// Nanoseconds since the first call. It is the real clock, as only real sockets are admitted.
fn now() -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_nanos() as u64
}

impl Admission {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            table: Mutex::default(),
            drained: Notify::new(),
            warnings: LogLimit::default(),
        })
    }

    /// The limit that listeners share unless they have their own, since they draw on the same descriptors.
    pub fn of_process() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Admission>> =
            LazyLock::new(|| Admission::new(connections_max(descriptor_limit())));
        SHARED.clone()
    }

    /// Makes room for a new connection if need be. Returns `None` if all that could give way are busy.
    pub fn admit(self: &Arc<Self>, host: IpAddr) -> Option<Slot> {
        let table = &mut *self.table.lock();
        let host_limit = self.limit - self.limit / OTHER_HOSTS_DIVISOR;
        let has_room = if table.hosts.get(&host).is_some_and(|entries| entries.len() >= host_limit) {
            self.evict(table, Some(host))
        } else {
            table.open < self.limit || self.evict(table, None)
        };
        if !has_room {
            if self.warnings.allows() {
                tracing::warn!("refusing a connection from {host}: {} are open, and busy", table.open);
            }
            return None;
        }
        let entry =
            Arc::new(Entry { id: table.next_id, host, state: now().into(), reader: AtomicWaker::new() });
        table.hosts.entry(host).or_default().insert(entry.id, entry.clone());
        table.next_id += 1;
        table.open += 1;
        Some(Slot { admission: self.clone(), entry })
    }

    /// Evicts idle connections because the process is out of descriptors. Returns whether there were any.
    pub fn free_descriptors(&self) -> bool {
        self.evict(&mut self.table.lock(), None)
    }

    /// Evicts a batch of idle connections, of any host or of `only` one. Returns whether there were any.
    fn evict(&self, table: &mut Table, only: Option<IpAddr>) -> bool {
        let hosts = table.hosts.iter().filter(|(host, _)| only.is_none_or(|only| only == **host));
        let mut idle: Vec<_> = hosts.map(|(_, entries)| longest_idle_last(entries)).collect();
        let priority = |index: usize, entries: &[(u64, Arc<Entry>)]| {
            entries.last().map(|(since, _)| (entries.len(), Reverse(*since), index))
        };
        let mut queue: BinaryHeap<_> =
            idle.iter().enumerate().filter_map(|(index, entries)| priority(index, entries)).collect();
        let mut count = 0;
        while count < self.limit.div_ceil(BATCH_DIVISOR)
            && let Some((_, _, index)) = queue.pop()
            && let Some((since, entry)) = idle[index].pop()
        {
            queue.extend(priority(index, &idle[index]));
            // A call may have arrived meanwhile.
            if entry.state.compare_exchange(since, EVICTED, Ordering::AcqRel, Ordering::Acquire).is_err() {
                continue;
            }
            if count == 0 && self.warnings.allows() {
                tracing::warn!(
                    "closing idle connections of {} to make room: {} are open, and the limit is {}",
                    entry.host,
                    table.open,
                    self.limit
                );
            }
            table.remove(&entry);
            table.closing += 1;
            entry.reader.wake();
            count += 1;
        }
        count > 0
    }

    /// Returns once every evicted connection has given up its descriptor.
    pub async fn drained(&self) {
        loop {
            let drained = self.drained.notified();
            if self.table.lock().closing == 0 {
                return;
            }
            drained.await;
        }
    }
}

/// One host's idle connections, each with the time at which it fell idle. The one idle for longest comes last.
fn longest_idle_last(entries: &BTreeMap<u64, Arc<Entry>>) -> Vec<(u64, Arc<Entry>)> {
    let states = entries.values().map(|entry| (entry.state.load(Ordering::Acquire), entry));
    let mut idle: Vec<_> =
        states.filter(|(state, _)| *state < BUSY).map(|(since, entry)| (since, entry.clone())).collect();
    idle.sort_unstable_by_key(|(since, entry)| Reverse((*since, entry.id)));
    idle
}

impl Table {
    /// Returns whether the entry was still there.
    fn remove(&mut self, entry: &Entry) -> bool {
        let Some(entries) = self.hosts.get_mut(&entry.host) else { return false };
        if entries.remove(&entry.id).is_none() {
            return false;
        }
        if entries.is_empty() {
            self.hosts.remove(&entry.host);
        }
        self.open -= 1;
        true
    }
}

/// A connection's part of the limit. Dropping it gives that back.
#[derive(Debug)]
pub(super) struct Slot {
    admission: Arc<Admission>,
    entry: Arc<Entry>,
}

impl Slot {
    /// Polls for the connection's eviction, and then gives the error for its reader.
    pub fn poll_evicted(&self, context: &Context) -> Poll<io::Error> {
        self.entry.reader.register(context.waker());
        if self.entry.state.load(Ordering::Acquire) == EVICTED {
            Poll::Ready(eviction())
        } else {
            Poll::Pending
        }
    }

    pub fn usage(&self) -> Usage {
        Usage(Some(self.entry.clone()))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let table = &mut *self.admission.table.lock();
        if !table.remove(&self.entry) {
            table.closing -= 1;
            if table.closing == 0 {
                self.admission.drained.notify_waiters();
            }
        }
    }
}

fn eviction() -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, "it was idle, and had to make room for another")
}

/// Tells a listener whether one of its connections has a call in flight. The default is for any other connection.
#[derive(Debug, Default)]
pub struct Usage(Option<Arc<Entry>>);

impl Usage {
    /// Keeps the connection from being evicted. If that is too late it fails, and the call must not begin.
    pub fn mark_busy(&self) -> io::Result<()> {
        let Some(entry) = &self.0 else { return Ok(()) };
        if entry.state.fetch_max(BUSY, Ordering::AcqRel) == EVICTED { Err(eviction()) } else { Ok(()) }
    }

    /// Lets a busy connection be evicted again, as one that is idle from now on.
    pub fn mark_idle(&self) {
        if let Some(entry) = &self.0 {
            let _ = entry.state.compare_exchange(BUSY, now(), Ordering::AcqRel, Ordering::Acquire);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    fn host(number: u8) -> IpAddr {
        [127, 0, 0, number].into()
    }

    fn is_evicted(slot: &Slot) -> bool {
        slot.poll_evicted(&Context::from_waker(Waker::noop())).is_ready()
    }

    #[test]
    fn the_store_keeps_descriptors_beside_connections_and_drives() {
        for descriptors in [1024, 4096, 20_000, 524_288] {
            let taken = connections_max(descriptors) + descriptors / 5 * 2 + descriptors / 8;
            assert!(descriptors - taken >= 200, "{descriptors}");
        }
        assert_eq!([0, 512, usize::MAX].map(connections_max), [CONNECTIONS_MIN, 50, ACCEPTED_MAX]);
    }

    #[test]
    fn a_batch_comes_from_the_hosts_with_the_most_idle_connections() {
        let admission = Admission::new(4 * BATCH_DIVISOR);
        let admit =
            |number, count| Vec::from_iter((0..count).map(|_| admission.admit(host(number)).unwrap()));
        let hosts = [admit(1, 23), admit(2, 500), admit(3, 501), admit(4, 1)];
        let evicted = hosts.each_ref().map(|slots| slots.iter().take_while(|slot| is_evicted(slot)).count());
        assert_eq!(evicted, [0, 2, 2, 0]);
        assert!(hosts[1][0].usage().mark_busy().is_err());
        assert_eq!(admission.table.lock().closing, 4);

        drop(hosts);
        let table = admission.table.lock();
        assert_eq!((table.open, table.closing, table.hosts.len()), (0, 0, 0));
    }

    #[test]
    fn a_lack_of_descriptors_evicts_below_the_limit() {
        let admission = Admission::new(16);
        let [busy, idle] = [1, 1].map(|number| admission.admit(host(number)).unwrap());
        busy.usage().mark_busy().unwrap();
        assert!(admission.free_descriptors());
        assert_eq!((is_evicted(&busy), is_evicted(&idle)), (false, true));
        assert!(!admission.free_descriptors());
    }
}
