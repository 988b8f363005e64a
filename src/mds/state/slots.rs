//! One slot of a session: it runs each request once, and answers a retry from its cache
//! (RFC 8881 section 2.10.6).

use std::fmt::Debug;

use bytes::Bytes;
use fanfs_xdr::nfs4::Status;

#[derive(Clone, Default)]
enum Progress {
    #[default]
    Unused,
    Running,
    /// The whole reply, if it was kept.
    Done(Option<Bytes>),
}

#[derive(Clone, Default)]
pub struct Slot {
    sequence: u32,
    /// Tells a retry from another request that wrongly has its sequence id.
    fingerprint: u64,
    progress: Progress,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Arrival {
    New,
    Retry(Option<Bytes>),
}

impl Slot {
    pub fn begin(&mut self, sequence: u32, fingerprint: u64) -> Result<Arrival, Status> {
        match (&self.progress, sequence.wrapping_sub(self.sequence)) {
            // Linux moves on to the next id when a signal interrupts a call that is still running here.
            (Progress::Running, 0 | 1) => Err(Status::Delay),
            (Progress::Done(_), 0) if fingerprint != self.fingerprint => Err(Status::SeqFalseRetry),
            (Progress::Done(reply), 0) => Ok(Arrival::Retry(reply.clone())),
            (_, 1) => {
                *self = Self { sequence, fingerprint, progress: Progress::Running };
                Ok(Arrival::New)
            }
            _ => Err(Status::SeqMisordered),
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.progress, Progress::Running)
    }

    pub fn finish(&mut self, reply: Option<Bytes>) {
        self.progress = Progress::Done(reply);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_runs_once_however_often_it_arrives() {
        let mut slot = Slot::default();
        assert_eq!(slot.begin(0, 7), Err(Status::SeqMisordered));
        assert_eq!(slot.begin(1, 7), Ok(Arrival::New));
        assert_eq!(slot.begin(1, 7), Err(Status::Delay), "a retry while the first call still runs");
        assert_eq!(slot.begin(2, 8), Err(Status::Delay));
        slot.finish(Some("reply".into()));
        assert_eq!(slot.begin(1, 7), Ok(Arrival::Retry(Some("reply".into()))));
        assert_eq!(slot.begin(1, 8), Err(Status::SeqFalseRetry));
        assert_eq!(slot.begin(3, 8), Err(Status::SeqMisordered));
        assert_eq!(slot.begin(2, 8), Ok(Arrival::New));
    }

    #[test]
    fn sequence_ids_wrap() {
        let mut slot = Slot { sequence: u32::MAX, fingerprint: 0, progress: Progress::Done(None) };
        assert_eq!(slot.begin(0, 1), Ok(Arrival::New));
    }
}
