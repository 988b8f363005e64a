//! A connection's place in the queue for something that a client's connections use in turn.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};

#[derive(Default)]
pub enum Ticket {
    #[default]
    None,
    /// The ticket is in the queue. Its turn comes whether or not it is polled, so it must be given up once it is not
    /// wanted.
    Waiting(BoxFuture<'static, Result<OwnedSemaphorePermit, AcquireError>>),
    Served {
        _permit: OwnedSemaphorePermit,
    },
}

impl Ticket {
    /// Joins the queue if need be, and says whether it is this one's turn.
    pub fn poll_turn(&mut self, context: &mut Context, queue: &Arc<Semaphore>) -> bool {
        if matches!(self, Self::None) {
            *self = match queue.clone().try_acquire_owned() {
                Ok(permit) => Self::Served { _permit: permit },
                Err(_) => Self::Waiting(queue.clone().acquire_owned().boxed()),
            };
        }
        if let Self::Waiting(turn) = self
            && let Poll::Ready(permit) = turn.poll_unpin(context)
        {
            *self = Self::Served { _permit: permit.expect("queues are never closed") };
        }
        self.is_served()
    }

    pub fn is_served(&self) -> bool {
        matches!(self, Self::Served { .. })
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self, Self::Waiting(_))
    }

    pub fn give_up(&mut self) {
        *self = Self::None;
    }
}
