//! A thread for one flush or compaction at a time, which the committer starts and looks after.

use std::thread::JoinHandle;

use super::Fault;

/// Dropping a worker waits for its job.
pub struct Worker {
    name: &'static str,
    job: Option<JoinHandle<Result<bool, Fault>>>,
}

impl Worker {
    pub fn new(name: &'static str) -> Self {
        Self { name, job: None }
    }

    pub fn is_idle(&self) -> bool {
        self.job.is_none()
    }

    /// Starts a job, which says whether it has changed the tables. The worker must be idle.
    pub fn start(&mut self, job: impl FnOnce() -> Result<bool, Fault> + Send + 'static) -> Result<(), Fault> {
        assert!(self.is_idle(), "a worker has one job at a time");
        let thread = std::thread::Builder::new().name(self.name.into()).spawn(job);
        self.job = Some(thread.map_err(|error| Fault::Background(Box::new(error.into())))?);
        Ok(())
    }

    /// As [`Self::wait`], but gives false at once while the job runs.
    pub fn poll(&mut self) -> Result<bool, Fault> {
        if self.job.as_ref().is_some_and(JoinHandle::is_finished) { self.wait() } else { Ok(false) }
    }

    /// Waits for the job, if there is one, and gives its outcome.
    pub fn wait(&mut self) -> Result<bool, Fault> {
        match self.job.take().map(JoinHandle::join) {
            None => Ok(false),
            Some(Ok(outcome)) => outcome.map_err(|fault| Fault::Background(Box::new(fault))),
            Some(Err(panic)) => std::panic::resume_unwind(panic),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Err(fault) = self.wait() {
            tracing::warn!(%fault, "the metadata store will repeat that after its next start");
        }
    }
}
