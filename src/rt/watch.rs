//! Tokio's `watch`, which in a simulation wakes its receivers in order. Tokio draws that order from a generator
//! that stable releases cannot seed.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio::sync::watch::error::RecvError;
use tokio::sync::watch::{self, Ref};

use crate::rng;

pub struct Sender<T> {
    inner: watch::Sender<T>,
    /// Where the receivers wait in a simulation. Elsewhere it is `None`.
    queue: Option<Arc<Notify>>,
}

/// The receiving end. In a simulation, a receiver does not notice if the senders go away while it waits. In the servers
/// they outlive it.
pub struct Receiver<T> {
    inner: watch::Receiver<T>,
    queue: Option<Arc<Notify>>,
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), queue: self.queue.clone() }
    }
}

impl<T: Default> Default for Sender<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Sender<T> {
    pub fn new(value: T) -> Self {
        Self { inner: watch::Sender::new(value), queue: rng::is_seeded().then(Arc::default) }
    }

    pub fn borrow(&self) -> Ref<'_, T> {
        self.inner.borrow()
    }

    pub fn subscribe(&self) -> Receiver<T> {
        Receiver { inner: self.inner.subscribe(), queue: self.queue.clone() }
    }

    pub fn receiver_count(&self) -> usize {
        self.inner.receiver_count()
    }

    pub fn send_replace(&self, value: T) -> T {
        let old = self.inner.send_replace(value);
        self.wake_queue();
        old
    }

    pub fn send_modify(&self, modify: impl FnOnce(&mut T)) {
        self.inner.send_modify(modify);
        self.wake_queue();
    }

    pub fn send_if_modified(&self, modify: impl FnOnce(&mut T) -> bool) -> bool {
        let is_modified = self.inner.send_if_modified(modify);
        if is_modified {
            self.wake_queue();
        }
        is_modified
    }

    fn wake_queue(&self) {
        if let Some(queue) = &self.queue {
            queue.notify_waiters();
        }
    }
}

impl<T> Receiver<T> {
    pub async fn changed(&mut self) -> Result<(), RecvError> {
        let Some(queue) = &self.queue else { return self.inner.changed().await };
        loop {
            let sent = queue.notified();
            if self.inner.has_changed()? {
                self.inner.mark_unchanged();
                return Ok(());
            }
            sent.await;
        }
    }

    pub async fn wait_for(&mut self, mut is_wanted: impl FnMut(&T) -> bool) -> Result<Ref<'_, T>, RecvError> {
        if self.queue.is_none() {
            return self.inner.wait_for(is_wanted).await;
        }
        while !is_wanted(&self.inner.borrow_and_update()) {
            self.changed().await?;
        }
        Ok(self.inner.borrow())
    }
}
