//! Work that transactions leave for a background job.

use std::collections::VecDeque;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The queue itself has no limit: each of its users bounds what it pushes.
pub struct Queue<T> {
    items: Mutex<VecDeque<T>>,
    pushed: Notify,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { items: Mutex::default(), pushed: Notify::new() }
    }
}

impl<T: Send> Queue<T> {
    pub fn push(&self, item: T) {
        self.items.lock().push_back(item);
        self.pushed.notify_one();
    }

    /// Waits for the oldest item.
    pub async fn pop(&self) -> T {
        loop {
            let item = self.items.lock().pop_front();
            match item {
                Some(item) => return item,
                None => self.pushed.notified().await,
            }
        }
    }

    /// Gives the items as they come, without end.
    pub fn stream(&self) -> BoxStream<'_, T> {
        stream::unfold((), move |()| async move { Some((self.pop().await, ())) }).boxed()
    }
}
