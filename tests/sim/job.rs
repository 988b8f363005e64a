//! An application that works on a few files from several machines, and checks every answer against the model.
//!
//! It does one thing at a time. Before another machine touches the same bytes it either syncs, or closes and opens
//! anew. So each answer has one right value. Files stay open on the other machines meanwhile, with layouts that go stale.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fanfs_mds::harness::SEGMENT_BYTES;
use fanfs_rt::rng::{one_in, pick, within};
use fanfs_xdr::nfs4::{Stability, Status};
use tokio::time::Instant;
use tracing::info;

use super::client::{File, Machine};
use super::model::{Contents, any_range, runs, window_start, windows};

const FILES: usize = 2;

#[derive(Clone, Debug)]
enum Operation {
    /// A write. Without a stability it stays in the page cache.
    Write(Range<u64>, u8, Option<Stability>),
    Read(Range<u64>),
    Sync,
    SyncData,
    Stat,
    Close,
    Truncate(u64),
    Punch(Range<u64>),
    Allocate(Range<u64>),
    /// A clone. It and a copy are from the job's other file.
    Clone,
    Copy(Range<u64>, u64),
    Lock,
    Rename,
    Remove,
}

impl Operation {
    fn any() -> Self {
        match within(0..40) {
            0..4 => Self::Write(any_range(), within(1..=255), None),
            4..10 => Self::Write(any_range(), within(1..=255), Some(Stability::Unstable)),
            10..13 => Self::Write(any_range(), within(1..=255), Some(Stability::FileSync)),
            13..21 => Self::Read(any_range()),
            21 => Self::Sync,
            22..24 => Self::SyncData,
            24..26 => Self::Stat,
            26..29 => Self::Close,
            29..31 => Self::Truncate(pick(&[0, any_range().start, any_range().end])),
            31 => Self::Punch(any_range()),
            32 => Self::Punch(any_range().start..3 * SEGMENT_BYTES),
            33 => Self::Allocate(any_range()),
            34..36 => Self::Clone,
            36 => Self::Copy(any_range(), within(0..3)),
            37 => Self::Lock,
            38 => Self::Rename,
            _ => Self::Remove,
        }
    }
}

struct Subject {
    path: String,
    contents: Contents,
    /// The open file of each machine.
    opens: Vec<Option<Arc<File>>>,
    /// For each machine, whether another has closed the file since that one last opened it.
    is_outdated: Vec<bool>,
    /// The file's last `change` attribute, if it has been written since.
    outdated_change: Option<u64>,
    last_change: Option<u64>,
}

impl Subject {
    async fn open(&mut self, machines: &[Arc<Machine>], machine: usize) -> Arc<File> {
        if self.opens[machine].is_none() {
            self.opens[machine] = Some(machines[machine].open(&self.path).await);
        } else if self.is_outdated[machine] {
            machines[machine].open_to_read(&self.path).await.close().await;
        }
        self.is_outdated[machine] = false;
        self.opens[machine].clone().unwrap()
    }

    async fn flush(&self) {
        for file in self.opens.iter().flatten() {
            file.sync_data().await;
        }
    }

    async fn close_on(&mut self, machine: usize) {
        if let Some(file) = self.opens[machine].take() {
            file.close().await;
            self.is_outdated.fill(true);
        }
    }

    async fn close(&mut self) {
        for machine in 0..self.opens.len() {
            self.close_on(machine).await;
        }
    }

    async fn check_read(&self, file: &File, range: Range<u64>) -> Result<(), Status> {
        let (read, expected) =
            (file.read(range.start, (range.end - range.start) as usize).await?, self.contents.read(&range));
        let path = &self.path;
        assert!(read == expected, "{path} at {range:x?} reads {:?}, not {:?}", runs(&read), runs(expected));
        Ok(())
    }

    async fn check_attributes(&mut self, file: &File) {
        let (change, size) = file.stat().await;
        assert_eq!(size, self.contents.size, "the size of {}", self.path);
        assert!(Some(change) > self.outdated_change.take(), "a write to {} does not show", self.path);
        assert!(Some(change) >= self.last_change.replace(change), "`change` of {} goes back", self.path);
    }
}

pub struct Job {
    machines: Vec<Arc<Machine>>,
    subjects: [Subject; FILES],
}

impl Job {
    pub fn new(number: usize, machines: &[Arc<Machine>]) -> Self {
        let subject = |index| Subject {
            path: format!("/{number}.{index}"),
            contents: Contents::empty(),
            opens: vec![None; machines.len()],
            is_outdated: vec![false; machines.len()],
            outdated_change: None,
            last_change: None,
        };
        Self { machines: machines.to_vec(), subjects: std::array::from_fn(subject) }
    }

    /// Does one operation, and says how long it took, apart from the calls that a file in doubt holds up.
    pub async fn step(&mut self) -> Duration {
        if one_in(4) {
            self.subjects.reverse();
        }
        let (operation, machine) = (Operation::any(), within(0..self.machines.len()));
        let (machines, [subject, other]) = (&self.machines, &mut self.subjects);
        info!("{:?} {}: {operation:x?}", machines[machine].host, subject.path);
        let file = subject.open(machines, machine).await;
        if matches!(operation, Operation::Clone | Operation::Copy(..)) {
            other.open(machines, machine).await;
        }
        let (began, may_be_held) =
            (Instant::now(), matches!(operation, Operation::Truncate(_) | Operation::Lock));
        if !matches!(operation, Operation::Write(..) | Operation::Sync | Operation::Close | Operation::Remove)
        {
            subject.flush().await;
        }
        match operation {
            Operation::Write(range, byte, stable) => {
                let data = vec![byte; (range.end - range.start) as usize];
                for rival in subject.opens.iter().flatten().filter(|rival| !Arc::ptr_eq(rival, &file)) {
                    if rival.has_pages_in(range.start, data.len() as u64) {
                        rival.sync_data().await;
                    }
                }
                match stable {
                    Some(stable) => file.write(range.start, &data, stable).await,
                    None => file.buffer(range.start, &data).await,
                }
                subject.contents.write(range.start, &data);
                subject.outdated_change = subject.last_change;
            }
            Operation::Read(range) => subject.check_read(&file, range).await.expect("a read"),
            Operation::Sync => file.sync().await,
            Operation::SyncData => {}
            Operation::Stat => subject.check_attributes(&file).await,
            Operation::Close if one_in(2) => subject.close().await,
            Operation::Close => subject.close_on(machine).await,
            Operation::Truncate(size) => {
                file.truncate(size).await;
                subject.contents.truncate(size);
            }
            Operation::Punch(range) => {
                file.punch(range.start, range.end - range.start).await;
                subject.contents.punch(range);
            }
            Operation::Allocate(range) => {
                file.allocate(range.start, range.end - range.start).await;
                subject.contents.size = subject.contents.size.max(range.end);
            }
            Operation::Clone => {
                other.flush().await;
                file.clone_whole(&*other.open(machines, machine).await).await;
                subject.contents.clone_whole(&other.contents);
            }
            Operation::Copy(range, segment) => {
                other.flush().await;
                let (source, data) = (other.open(machines, machine).await, other.contents.read(&range));
                let offset =
                    window_start(segment) + (range.start - window_start(range.start / SEGMENT_BYTES)) / 2;
                if !data.is_empty() {
                    file.copy(offset, &source, range.start, data.len() as u64).await;
                    subject.contents.write(offset, data);
                }
            }
            Operation::Lock => match subject.opens.iter().flatten().find(|holder| holder.is_locked()) {
                Some(holder) if Arc::ptr_eq(holder, &file) => file.unlock().await,
                Some(_) => assert_eq!(file.try_lock().await, Err(Status::Denied)),
                None => file.try_lock().await.unwrap(),
            },
            Operation::Rename => {
                let new = subject.path.strip_suffix('~').map_or(format!("{}~", subject.path), str::to_owned);
                machines[machine].rename(&subject.path, &new).await;
                subject.path = new;
            }
            Operation::Remove => {
                machines[machine].remove(&subject.path).await;
                subject.close().await;
                subject.contents = Contents::empty();
                subject.outdated_change = None;
                subject.last_change = None;
            }
        }
        if may_be_held { Duration::ZERO } else { began.elapsed() }
    }

    pub async fn close_files(&mut self) {
        for subject in &mut self.subjects {
            subject.close().await;
        }
    }

    /// Closes everything, then opens each file anew and reads all of it. Gives the errors of those reads.
    pub async fn read_back(&mut self) -> Vec<Status> {
        let mut errors = Vec::new();
        for subject in &mut self.subjects {
            subject.close().await;
            let file = subject.open(&self.machines, within(0..self.machines.len())).await;
            subject.flush().await;
            subject.check_attributes(&file).await;
            for window in windows() {
                errors.extend(subject.check_read(&file, window).await.err());
            }
            subject.close().await;
        }
        errors
    }

    /// Removes the files, after `read_back`.
    pub async fn remove_files(&self) {
        for subject in &self.subjects {
            self.machines[0].remove(&subject.path).await;
        }
    }
}
