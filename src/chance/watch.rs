//! Tokio's `watch`, but waking its receivers in order. Tokio's own draws that order from a generator that
//! stable releases cannot seed.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio::sync::watch::error::RecvError;
use tokio::sync::watch::{self, Ref};

pub struct Sender<T>(watch::Sender<T>, Arc<Notify>);

/// It does not notice if the senders go away while it waits. In the servers they outlive it.
pub struct Receiver<T>(watch::Receiver<T>, Arc<Notify>);

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

impl<T: Default> Default for Sender<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Sender<T> {
    pub fn new(value: T) -> Self {
        Self(watch::Sender::new(value), Arc::default())
    }

    pub fn borrow(&self) -> Ref<'_, T> {
        self.0.borrow()
    }

    pub fn subscribe(&self) -> Receiver<T> {
        Receiver(self.0.subscribe(), self.1.clone())
    }

    pub fn send_replace(&self, value: T) -> T {
        let old = self.0.send_replace(value);
        self.1.notify_waiters();
        old
    }

    pub fn send_modify(&self, modify: impl FnOnce(&mut T)) {
        self.0.send_modify(modify);
        self.1.notify_waiters();
    }

    pub fn send_if_modified(&self, modify: impl FnOnce(&mut T) -> bool) -> bool {
        self.0.send_if_modified(modify).then(|| self.1.notify_waiters()).is_some()
    }
}

impl<T> Receiver<T> {
    pub async fn changed(&mut self) -> Result<(), RecvError> {
        loop {
            let sent = self.1.notified();
            if self.0.has_changed()? {
                self.0.mark_unchanged();
                return Ok(());
            }
            sent.await;
        }
    }

    pub async fn wait_for(&mut self, mut is_wanted: impl FnMut(&T) -> bool) -> Result<Ref<'_, T>, RecvError> {
        while !is_wanted(&self.0.borrow_and_update()) {
            self.changed().await?;
        }
        Ok(self.0.borrow())
    }
}
