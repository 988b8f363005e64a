//! The objects in use: each one's lock and open file, in a bounded cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fanfs_layout::ObjectId;
use fanfs_rt::rng::HashMap;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use super::body::Body;
use super::streams::Followers;
use super::sums::Sums;

#[derive(Clone)]
pub enum Checksums<F> {
    Unread,
    Sound(Sums<F>),
    /// The checksums are missing or unreadable, so no byte of the object can be served.
    Damaged,
}

impl<F> Checksums<F> {
    pub fn sound(self) -> Option<Sums<F>> {
        if let Self::Sound(sums) = self { Some(sums) } else { None }
    }
}

pub struct Slot<F> {
    /// The object's lock. It is held to open, change or sync the file, and while journalling that. It gives the file
    /// and the journal one order, and whoever takes it has drained the writes before. Reads go without.
    pub lock: tokio::sync::Mutex<()>,
    pub body: Mutex<Option<Body<F>>>,
    pub sums: Mutex<Checksums<F>>,
    /// The bytes written since the kernel was last told to write the file out.
    pub fresh_bytes: AtomicU64,
    pub followers: Followers,
}

impl<F> Slot<F> {
    /// The object's own file, if that is open.
    pub fn file(&self) -> Option<F>
    where
        F: Clone,
    {
        self.body.lock().as_ref().and_then(Body::own).cloned()
    }

    /// Has the object's next user look for it afresh.
    pub fn close(&self) {
        *self.body.lock() = None;
        *self.sums.lock() = Checksums::Unread;
    }
}

pub struct Descriptors<F> {
    /// The objects' slots. The least recently used comes first.
    slots: LinkedHashMap<ObjectId, Arc<Slot<F>>, foldhash::fast::RandomState>,
    /// Objects with bytes that are neither synced nor journalled. They stay open, as the kernel may forget
    /// a failed write-back once a file is closed.
    unstable: HashMap<ObjectId, Arc<Slot<F>>>,
    capacity: usize,
}

impl<F> Descriptors<F> {
    pub fn new(capacity: usize) -> Self {
        Self { slots: LinkedHashMap::default(), unstable: HashMap::default(), capacity }
    }

    pub fn slot(&mut self, object: ObjectId) -> Arc<Slot<F>> {
        if let Some(slot) = self.slots.to_back(&object) {
            return slot.clone();
        }
        self.make_room();
        let slot = Arc::new(Slot {
            lock: tokio::sync::Mutex::new(()),
            body: Mutex::new(None),
            sums: Mutex::new(Checksums::Unread),
            fresh_bytes: AtomicU64::new(0),
            followers: Followers::default(),
        });
        self.slots.insert(object, slot.clone());
        slot
    }

    /// Closes the least recently used files. A slot that someone holds must stay, or its object would get a second
    /// lock.
    fn make_room(&mut self) {
        for _ in 0..self.slots.len() {
            if self.slots.len() < self.capacity {
                return;
            }
            if let Some((object, slot)) = self.slots.pop_front()
                && Arc::strong_count(&slot) > 1
            {
                self.slots.insert(object, slot);
            }
        }
    }

    pub fn unstable_count(&self) -> usize {
        self.unstable.len()
    }

    pub fn is_unstable(&self, object: ObjectId) -> bool {
        self.unstable.contains_key(&object)
    }

    /// Whether a write to `object` may stay unstable without crowding out the other descriptors.
    pub fn has_room_for_unstable(&self, object: ObjectId) -> bool {
        self.unstable.len() < self.capacity / 2 || self.is_unstable(object)
    }

    pub fn mark_unstable(&mut self, object: ObjectId, slot: &Arc<Slot<F>>) {
        self.unstable.entry(object).or_insert_with(|| slot.clone());
    }

    pub fn mark_stable(&mut self, object: ObjectId) {
        self.unstable.remove(&object);
    }

    /// The files that have had `bytes_min` written to them since they were last taken.
    pub fn take_streams(&self, bytes_min: u64) -> Vec<F>
    where
        F: Clone,
    {
        let streams =
            self.unstable.values().filter(|slot| slot.fresh_bytes.load(Ordering::Relaxed) >= bytes_min);
        let take = |slot: &Arc<Slot<F>>| {
            slot.fresh_bytes.store(0, Ordering::Relaxed);
            slot.file()
        };
        streams.filter_map(take).collect()
    }

    pub fn unstable_objects(&self) -> Vec<ObjectId> {
        self.unstable.keys().copied().collect()
    }
}
