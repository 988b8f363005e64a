//! Several users work on a drive side by side while it is killed and loses power at random steps,
//! recovery included. Each compares its object with a plain model of what was promised. Now and then one
//! lets a bit rot: that must be found, and nothing else may ever look like damage.

use std::cell::Cell;
use std::ops::Range;

use futures_util::future::{join, join_all};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::disk::memory::lengthen;
use crate::drive::sums::digest_of;

mod rot;

const USERS: usize = 4;
const CRASHES: usize = 24;
/// How many bytes of its objects each user changes.
const WINDOW_BYTES: usize = 3 * JOURNALLED_BYTES_MAX;
/// Where windows begin. The second has the checksum of its first block inline, and the others in the checksum file.
const WINDOW_STARTS: [usize; 2] = [0, INLINE_COVERED_BYTES as usize - JOURNALLED_BYTES_MAX];

/// Plays both a client and the metadata server for one object at a time.
struct User<'a> {
    random: StdRng,
    /// Gives out epochs and object ids.
    counter: &'a Cell<u64>,
    handle: Ticket,
    window_start: usize,
    /// What a read must return while the server lives.
    current: Vec<u8>,
    /// The stable bytes. After a crash each must be as here, or as in one of the unstable writes.
    stable: Vec<u8>,
    /// The offset and bytes of each unstable write, with `None` where a later stable write has covered the byte.
    unstable: Vec<(usize, Vec<Option<u8>>)>,
    unacknowledged: Option<(Ticket, Action)>,
    /// The last intent, which may be sent again at any time.
    last_intent: Option<(Ticket, Action)>,
    may_not_write: Vec<Ticket>,
    may_not_read: Vec<Ticket>,
    marked_not_last: Vec<Ticket>,
    deleted: Vec<ObjectId>,
    is_rotten: bool,
}

fn overwrite(bytes: &mut Vec<u8>, offset: usize, data: &[u8]) {
    lengthen(bytes, offset + data.len());
    bytes[offset..][..data.len()].copy_from_slice(data);
}

fn next(counter: &Cell<u64>) -> u64 {
    counter.update(|count| count + 1);
    counter.get()
}

impl<'a> User<'a> {
    fn new(seed: u64, window_start: usize, counter: &'a Cell<u64>) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            counter,
            handle: Ticket {
                deadline: None,
                file: FILE,
                object: ObjectId(next(counter)),
                epoch: Epoch(counter.get()),
                stored_length: 0,
                is_reserved: false,
            },
            window_start,
            current: Vec::new(),
            stable: Vec::new(),
            unstable: Vec::new(),
            unacknowledged: None,
            last_intent: None,
            may_not_write: Vec::new(),
            may_not_read: Vec::new(),
            marked_not_last: Vec::new(),
            deleted: Vec::new(),
            is_rotten: false,
        }
    }

    /// Fetches a new handle if, and only if, the drive's floor explains the refusal.
    async fn with_handle<T>(
        &mut self,
        drive: &TestDrive,
        call: impl AsyncFn(Ticket) -> Result<T, DriveError>,
    ) -> T {
        loop {
            match call(self.handle).await {
                Err(DriveError::Fenced) if self.handle.epoch < drive.table.lock().floor() => {
                    self.handle.epoch = Epoch(self.counter.get());
                }
                outcome => return outcome.unwrap(),
            }
        }
    }

    fn make_stable(&mut self) {
        self.stable.clone_from(&self.current);
        self.unstable.clear();
    }

    async fn write(&mut self, drive: &TestDrive, asked: Persistence) {
        let length = self.random.random_range(1..JOURNALLED_BYTES_MAX * 3 / 2);
        let may_be_bundled = self.current.is_empty() && self.random.random_bool(0.8);
        let offset = if may_be_bundled { 0 } else { self.random.random_range(0..WINDOW_BYTES - length) }
            + self.window_start;
        let data = vec![self.random.random_range(1..=u8::MAX); length];
        self.unstable.push((offset, vec![Some(data[0]); length]));
        let write = async |handle| {
            let write = drive.write(handle, offset as u64, data.clone().into(), asked);
            let (written, raced) = join(write, drive.read_all(handle)).await;
            assert!(matches!(raced, Ok(_) | Err(DriveError::Fenced)), "{raced:?}");
            written
        };
        let persistence = self.with_handle(drive, write).await;
        assert!(persistence == Persistence::Stable || asked == Persistence::Unstable);
        overwrite(&mut self.current, offset, &data);
        if persistence == Persistence::Stable {
            overwrite(&mut self.stable, offset, &data);
            self.supersede(offset..offset + length);
        }
    }

    /// Notes that no unstable write may show in this range any more.
    fn supersede(&mut self, range: Range<usize>) {
        for (start, bytes) in &mut self.unstable {
            let [from, to] = [range.start, range.end].map(|at| at.saturating_sub(*start).min(bytes.len()));
            bytes[from..to].fill(None);
        }
    }

    fn some_range(&mut self, length_max: usize) -> Range<usize> {
        let length = self.random.random_range(1..=length_max);
        let start = self.window_start + self.random.random_range(0..=WINDOW_BYTES - length);
        start..start + length
    }

    async fn allocate(&mut self, drive: &TestDrive) {
        let Range { start, end } = self.some_range(WINDOW_BYTES / 2);
        self.unstable.push((self.window_start, vec![None; end - self.window_start]));
        self.with_handle(drive, async |handle| drive.allocate(handle, start as u64..end as u64).await).await;
        lengthen(&mut self.current, end);
    }

    /// Copies within the object, which may end before the source does.
    async fn copy(&mut self, drive: &TestDrive) {
        let (to, source) = (self.some_range(WINDOW_BYTES / 3), self.some_range(1).start);
        if source.abs_diff(to.start) < to.len() {
            return;
        }
        let data: Vec<u8> =
            (source..source + to.len()).map(|at| self.current.get(at).copied().unwrap_or(0)).collect();
        self.unstable.push((to.start, data.iter().copied().map(Some).collect()));
        let range = to.start as u64..to.end as u64;
        self.with_handle(drive, async |handle| {
            drive.copy((handle, range.clone()), (drive, handle, source as u64)).await
        })
        .await;
        overwrite(&mut self.current, to.start, &data);
    }

    async fn intend(&mut self, drive: &TestDrive, action: Action) {
        self.unacknowledged = Some((Ticket { epoch: Epoch(next(self.counter)), ..self.handle }, action));
        let state = self.deliver(drive).await;
        if action != Action::MarkNotLast {
            self.make_stable();
        }
        self.check_state(state.unwrap(), !matches!(action, Action::MarkNotLast | Action::Release));
    }

    fn check_state(&self, state: ObjectState, has_digest: bool) {
        let expected = (self.current.len() as u64, has_digest.then(|| digest_of(&self.current)));
        match state {
            ObjectState::Present(contents) => assert_eq!((contents.length, contents.digest), expected),
            state => assert_eq!((state, self.current.len()), (ObjectState::Absent, 0)),
        }
    }

    async fn deliver(&mut self, drive: &TestDrive) -> Option<ObjectState> {
        let (ticket, action) = self.unacknowledged?;
        let state = drive.order(ticket, action).await;
        self.last_intent = self.unacknowledged.take();
        let old = std::mem::replace(&mut self.handle, ticket);
        let length = match action {
            Action::MarkNotLast => {
                self.marked_not_last.push(old);
                return Some(state);
            }
            Action::Seal | Action::Release => usize::MAX,
            Action::Punch { offset, length } => {
                let range = offset as usize..(offset + length) as usize;
                for bytes in [&mut self.current, &mut self.stable] {
                    for byte in bytes.iter_mut().take(range.end).skip(range.start) {
                        *byte = 0;
                    }
                }
                self.supersede(range);
                usize::MAX
            }
            Action::Truncate { length } => length as usize,
            Action::Delete => 0,
        };
        self.is_rotten &= length > 0;
        self.may_not_write.push(old);
        if action != Action::Seal || state == ObjectState::Absent {
            self.may_not_read.push(old);
        }
        self.current.truncate(length);
        self.stable.truncate(length);
        for (start, bytes) in self.unstable.iter_mut() {
            bytes.truncate(length.saturating_sub(*start));
        }
        self.handle.stored_length =
            if let ObjectState::Present(contents) = state { contents.length } else { 0 };
        if action == Action::Delete {
            self.deleted.push(old.object);
            self.handle.object = ObjectId(next(self.counter));
        }
        Some(state)
    }

    async fn check_after_crash(&mut self, drive: &TestDrive) {
        self.deliver(drive).await;
        if self.is_rotten {
            self.check_rot_after_crash(drive).await;
        }
        let found = self.with_handle(drive, async |handle| drive.read_all(handle).await).await;
        let unstable = self.unstable.iter().filter(|(_, bytes)| !bytes.is_empty());
        let length_max =
            unstable.map(|(start, bytes)| start + bytes.len()).fold(self.stable.len(), usize::max);
        let was_truncated_into_a_gap = found.len() as u64 == self.handle.stored_length;
        assert!(found.len() >= self.stable.len(), "stable bytes are gone");
        assert!(found.len() <= length_max || was_truncated_into_a_gap, "bytes have come back");
        let hole = &found[..found.len().min(self.window_start)];
        assert!(hole == vec![0; hole.len()], "a hole has bytes");
        for (at, &byte) in found.iter().enumerate().skip(self.window_start) {
            let wrote_it = |(start, bytes): &(usize, Vec<Option<u8>>)| {
                at.checked_sub(*start).and_then(|at| bytes.get(at)) == Some(&Some(byte))
            };
            let stable = self.stable.get(at).copied().unwrap_or(0);
            assert!(
                byte == stable || self.unstable.iter().any(wrote_it),
                "byte {at} is {byte}, not {stable}"
            );
        }
        if !self.unstable.is_empty() {
            // Nothing was promised for those writes, not even that they outlive a repeated truncation.
            self.last_intent = None;
        }
        self.current = found;
        self.make_stable();
        self.check_state(drive.scrub(self.handle).await, true);
        self.check_fences(drive).await;
    }

    async fn check_fences(&self, drive: &TestDrive) {
        const LATEST: usize = 3;
        for &old in self.may_not_write.iter().rev().take(LATEST) {
            let written = drive.write(old, 0, vec![0].into(), Persistence::Unstable).await;
            assert!(matches!(written, Err(DriveError::Fenced)), "{written:?}");
        }
        for &old in self.may_not_read.iter().rev().take(LATEST) {
            assert!(matches!(drive.find(old).await, Err(DriveError::Fenced)));
        }
        for &old in self.marked_not_last.iter().rev().take(LATEST) {
            let is_marked_not_last = drive.find(old).await.map(|found| found.is_marked_not_last());
            assert!(
                matches!(is_marked_not_last, Ok(true) | Err(DriveError::Fenced)),
                "{is_marked_not_last:?}"
            );
        }
        for &object in &self.deleted {
            assert_eq!(
                drive.disk.unwatched().contents(&object_name(object)),
                None,
                "a deleted object takes space"
            );
        }
    }

    async fn work(&mut self, drive: &TestDrive) {
        self.check_after_crash(drive).await;
        loop {
            if self.current.is_empty() && self.random.random() {
                self.write(drive, Persistence::Stable).await;
            }
            match self.random.random_range(0..29) {
                0..5 => self.write(drive, Persistence::Stable).await,
                5..9 => self.write(drive, Persistence::Unstable).await,
                9..11 => {
                    self.with_handle(drive, async |handle| drive.commit(handle).await).await;
                    self.make_stable();
                }
                11..13 => self.intend(drive, Action::Seal).await,
                13..15 => {
                    let length = self.some_range(1).start as u64;
                    self.intend(drive, Action::Truncate { length }).await;
                }
                15 | 18 => self.intend(drive, Action::Delete).await,
                16 => self.intend(drive, Action::MarkNotLast).await,
                20..22 => {
                    let range = self.some_range(WINDOW_BYTES / 2);
                    self.intend(
                        drive,
                        Action::Punch { offset: range.start as u64, length: range.len() as u64 },
                    )
                    .await;
                }
                22 => {
                    // Only a sealed object is shared.
                    self.intend(drive, Action::Seal).await;
                    self.intend(drive, Action::Release).await;
                }
                23 => self.allocate(drive).await,
                24..26 => self.copy(drive).await,
                26 => self.check_state(drive.scrub(self.handle).await, true),
                27..29 => self.rot(drive).await,
                17 => {
                    if let Some((ticket, action)) = self.last_intent {
                        let state = drive.order(ticket, action).await;
                        assert_ne!(state, ObjectState::Lost);
                        if matches!(action, Action::Seal | Action::Truncate { .. } | Action::Punch { .. }) {
                            self.check_state(state, true);
                        }
                    }
                }
                _ => {
                    let found = self.with_handle(drive, async |handle| drive.read_all(handle).await).await;
                    assert!(found == self.current, "a read differs from what was written");
                    self.check_fences(drive).await;
                }
            }
        }
    }
}

async fn crash_repeatedly(seed: u64) {
    let mut random = StdRng::seed_from_u64(seed);
    let disk = MemoryDisk::new(random.random());
    // The small journal is always near full. The large one leaves much to redo, as checkpoints are rare.
    let journal_bytes = if random.random() { JOURNAL_BYTES } else { 16 * JOURNAL_BYTES };
    format(&disk, ClusterId([1; 16]), journal_bytes).await.unwrap();
    let counter = Cell::new(0);
    let mut users: Vec<_> =
        (0..USERS).map(|user| User::new(random.random(), WINDOW_STARTS[user % 2], &counter)).collect();
    for _ in 0..CRASHES {
        let work = serve_bundling(&disk, async |drive| {
            join_all(users.iter_mut().map(|user| user.work(drive))).await
        });
        let steps_max = [60, 400, 800, 1200][random.random_range(0..4)];
        let run = disk.run_for(random.random_range(0..steps_max), work);
        assert!(run.await.is_none());
        if random.random_bool(0.6) {
            disk.cut_power();
        }
    }
    serve_bundling(&disk, async |drive| {
        for user in &mut users {
            user.check_after_crash(drive).await;
            user.intend(drive, Action::Delete).await;
        }
    })
    .await;
    assert!(disk.are_bundles_empty(), "a deleted object takes space");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        cases: ProptestConfig::default().cases / 4,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_drive_keeps_its_promises_through_crashes(seed: u64) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(crash_repeatedly(seed));
    }
}
