//! Where servers start tasks that have no owner, so that a simulation can tell whose they are.

#[cfg(any(test, feature = "sim"))]
mod process;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

#[cfg(any(test, feature = "sim"))]
pub use self::process::Process;

pub fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    #[cfg(any(test, feature = "sim"))]
    if let Some(process) = Process::current() {
        return process.spawn(work);
    }
    tokio::spawn(work)
}

pub fn spawn_on<T: Send + 'static>(
    runtime: &Handle,
    work: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    let _entered = runtime.enter();
    spawn(work)
}
