//! Where servers start tasks that have no owner, so that a simulation can tell whose they are.

#[cfg(test)]
mod process;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;

#[cfg(test)]
pub use self::process::Process;

pub fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    #[cfg(test)]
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
