//! A simulated process: tasks that run on one host, and are stopped or killed together.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use tokio::task::{AbortHandle, JoinHandle};
use tokio::time::Instant;

/// The most polls without the clock moving. A paused clock stands still while any task can run, so a loop that never
/// waits would hang the test.
const POLLS_PER_INSTANT_MAX: u64 = 1 << 20;

thread_local! {
    static CURRENT: RefCell<Option<Process>> = const { RefCell::new(None) };
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
struct State {
    tasks: Vec<AbortHandle>,
    /// The tasks that would have run, while the process is frozen.
    frozen: Option<Vec<Waker>>,
    is_killed: bool,
    polls: u64,
    counted_at: Option<Instant>,
}

#[derive(Clone)]
pub struct Process {
    pub host: IpAddr,
    state: Arc<Mutex<State>>,
}

/// A guard that lasts for one poll of a task.
struct Turn(Option<Process>);

impl Drop for Turn {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
        HAS_PANICKED.set(HAS_PANICKED.get() || std::thread::panicking());
    }
}

impl Process {
    pub fn on(host: IpAddr) -> Self {
        Self { host, state: Arc::default() }
    }

    pub fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Whether a task of any process on this thread has panicked since the last call. Tokio only prints that.
    pub fn take_panic() -> bool {
        HAS_PANICKED.take()
    }

    /// Runs `work`, and whatever it spawns, as a part of this process.
    pub fn adopt<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let (process, mut work) = (self.clone(), Box::pin(work));
        poll_fn(move |context| {
            let _turn = Turn(CURRENT.replace(Some(process.clone())));
            if process.may_run(context.waker()) { work.as_mut().poll(context) } else { Poll::Pending }
        })
    }

    fn may_run(&self, waker: &Waker) -> bool {
        let state = &mut *self.state.lock();
        state.polls += 1;
        if state.polls.is_multiple_of(POLLS_PER_INSTANT_MAX) {
            let now = Instant::now();
            assert!(state.counted_at.replace(now) != Some(now), "a task on {} spins", self.host);
        }
        if let Some(frozen) = &mut state.frozen {
            frozen.push(waker.clone());
            return false;
        }
        !state.is_killed
    }

    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        let task = tokio::spawn(self.adopt(work));
        let tasks = &mut self.state.lock().tasks;
        if tasks.len() == tasks.capacity() {
            tasks.retain(|task| !task.is_finished());
        }
        tasks.push(task.abort_handle());
        task
    }

    /// Stops the process, as SIGSTOP does.
    pub fn freeze(&self) {
        self.state.lock().frozen.get_or_insert_default();
    }

    pub fn thaw(&self) {
        let frozen = self.state.lock().frozen.take();
        frozen.into_iter().flatten().for_each(Waker::wake);
    }

    /// Kills the process. Its tasks never run again, and are dropped before the clock next moves.
    pub fn kill(&self) {
        let state = &mut *self.state.lock();
        state.is_killed = true;
        state.frozen = None;
        for task in state.tasks.drain(..) {
            task.abort();
        }
    }
}
