//! How many calls may wait for sources. Each takes one of its connection's 512 slots, which all calls share.

use std::net::SocketAddr;
use std::sync::Arc;

use fanfs_control::Source;
use fanfs_rt::rng::HashMap;
use parking_lot::Mutex;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Queue {
    /// All READs. They take about 1 KiB each of the budget for calls.
    Reads,
    ReadsOf(Arc<Source>),
    /// The READs on the connection with this peer.
    ReadsOn(SocketAddr),
    ReadsOfOn(Arc<Source>, SocketAddr),
    Tasks,
    TasksOf(Arc<Source>),
}

impl Queue {
    fn limit(&self) -> usize {
        match self {
            Self::Reads => 32 << 10,
            Self::ReadsOf(_) => 8 << 10,
            Self::ReadsOn(_) => 384,
            Self::ReadsOfOn(..) => 128,
            Self::Tasks => 256,
            Self::TasksOf(_) => 64,
        }
    }
}

#[derive(Default)]
pub struct Permits(Mutex<HashMap<Queue, usize>>);

pub struct Permit<'a>(&'a Permits, [Queue; 2]);

impl Permits {
    /// Takes a permit of both queues, unless one is full.
    pub fn take(&self, queues: [Queue; 2]) -> Option<Permit<'_>> {
        let mut taken = self.0.lock();
        if queues.iter().any(|queue| taken.get(queue) == Some(&queue.limit())) {
            return None;
        }
        for queue in queues.iter() {
            *taken.entry(queue.clone()).or_default() += 1;
        }
        Some(Permit(self, queues))
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut taken = self.0.0.lock();
        for queue in &self.1 {
            match taken.get_mut(queue) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(taken.remove(queue)),
            }
        }
    }
}
