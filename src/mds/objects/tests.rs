//! The state machine of replicas against a plain model of the drives, which carry its intents out in their own time.

use std::collections::VecDeque;

use fanfs_control::{Action, Contents, Intent};
use fanfs_layout::{DriveId, Epoch, FileId, ObjectId, SegmentIndex, Settings, Timestamp};
use fanfs_xdr::List;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::replicas::{DriveFacts, Transition, final_answers, serving_replicas};
use crate::cluster::Liveness;
use crate::schema::{Answer, Fence, OBJECTS, Object, ObjectOwner, PINS, Phase, Replica, ReplicaState};
use crate::txn::Db;

const DRIVES: usize = 3;

/// A drive, and its replica of one object. The bytes are a count of the writes that have reached it.
#[derive(Default)]
struct ModelDrive {
    length: u64,
    fenced_below: Epoch,
    owed: VecDeque<Intent>,
    is_away: bool,
}

#[derive(Default)]
struct Model([ModelDrive; DRIVES]);

impl DriveFacts for Model {
    fn liveness(&self, drive: DriveId) -> Liveness {
        if self.0[drive.0 as usize].is_away { Liveness::Away } else { Liveness::Serving }
    }

    fn is_in_force(&self, fence: Fence) -> bool {
        let drive = &self.0[fence.drive.0 as usize];
        drive.is_away || drive.fenced_below >= fence.epoch
    }
}

struct Run {
    object: Object,
    drives: Model,
    epoch: Epoch,
    acknowledged: u64,
    layout: (Epoch, Vec<DriveId>),
}

impl Run {
    fn new() -> Self {
        let (settings, chain) = (Settings::default(), Vec::from_iter((0..DRIVES as u32).map(DriveId)));
        let object = Object {
            id: ObjectId(1),
            owner: ObjectOwner { file: FileId(2), segment: SegmentIndex::FIRST, stripe: settings.stripe },
            references: 1,
            was_shared: false,
            phase: Phase::Open,
            epoch: Epoch::default(),
            length: 0,
            allocated_bytes: 0,
            reserved_length: 0,
            digest: None,
            wanted: settings.placement,
            replicas: chain.iter().map(|&drive| Replica::new(drive, ReplicaState::Current)).collect(),
            remote: None,
            cache_requests: List::default(),
            is_undrained: false,
            fences: List::default(),
            priority: None,
        };
        Self {
            object,
            drives: Model::default(),
            epoch: Epoch::default(),
            acknowledged: 0,
            layout: (Epoch::default(), chain),
        }
    }

    fn change<T>(&mut self, change: impl FnOnce(&mut Transition) -> T) -> T {
        let mut epochs = || {
            self.epoch = self.epoch.next();
            self.epoch
        };
        let mut transition =
            Transition::new(&mut self.object, &self.drives, &mut epochs, Timestamp::default());
        let outcome = change(&mut transition);
        for (drive, intent) in transition.into_intents() {
            self.drives.0[drive.0 as usize].owed.push_back(intent);
        }
        outcome
    }

    /// Appends a byte under the last layout. The write may stop after `reach` members of the chain.
    fn write(&mut self, reach: usize) {
        let (epoch, chain) = &self.layout;
        let length = self.acknowledged + 1;
        for (position, drive) in chain.iter().enumerate() {
            let drive = &mut self.drives.0[drive.0 as usize];
            if position >= reach || drive.is_away || *epoch < drive.fenced_below {
                return;
            }
            drive.length = drive.length.max(length);
        }
        self.acknowledged = length;
    }

    /// Has a drive carry out its oldest intent, and ends a seal that this completes.
    fn apply(&mut self, number: usize) {
        let (id, drive) = (DriveId(number as u32), &mut self.drives.0[number]);
        if let Some(intent) = drive.owed.pop_front() {
            drive.fenced_below = intent.epoch;
            match intent.action {
                Action::Delete => drive.length = 0,
                Action::Truncate { length } => drive.length = drive.length.min(length),
                _ => {}
            }
            let contents = Contents { length: drive.length, ..Contents::default() };
            if self.object.replica(id).is_some_and(|replica| replica.answer == Answer::Awaited(intent.epoch))
            {
                self.change(|it| it.note_answer(id, contents));
            }
        }
        let answers = final_answers(&self.object, &self.drives);
        self.change(|it| it.finish_seal(&answers));
    }

    fn step(&mut self, random: &mut StdRng) {
        let (number, serving) =
            (random.random_range(0..DRIVES), serving_replicas(&self.object, &self.drives));
        match random.random_range(0..10) {
            0 | 1 => self.write(DRIVES),
            2 => self.write(number),
            3 if self.object.phase == Phase::Open => self.change(|it| drop(it.begin_seal(Action::Seal))),
            4 if self.drives.0[number].is_away => {
                // A node gets no new lease before it has caught up.
                while !self.drives.0[number].owed.is_empty() {
                    self.apply(number);
                }
                self.drives.0[number].is_away = false;
            }
            4 => self.drives.0[number].is_away = true,
            5 if self.object.phase != Phase::Open => self.change(|it| it.fall_back()),
            6 if self.object.is_sealed() && !serving.is_empty() => {
                let is_open = self.change(|it| it.reopen(&serving));
                if is_open {
                    self.layout = (self.epoch, serving);
                }
            }
            _ if !self.drives.0[number].is_away => self.apply(number),
            _ => {}
        }
    }
}

#[test]
fn every_replica_that_is_read_has_all_that_was_acknowledged() {
    let mut stand_ins = 0;
    for seed in 0..2000 {
        let (mut run, mut random) = (Run::new(), StdRng::seed_from_u64(seed));
        for _ in 0..60 {
            let divergent = run.object.drives(ReplicaState::Divergent);
            run.step(&mut random);
            stand_ins += run
                .object
                .drives(ReplicaState::Current)
                .iter()
                .filter(|drive| divergent.contains(drive))
                .count();
            for drive in serving_replicas(&run.object, &run.drives) {
                let length = run.drives.0[drive.0 as usize].length;
                assert!(
                    length >= run.acknowledged,
                    "seed {seed}: {length} of {} bytes in {:?}",
                    run.acknowledged,
                    run.object
                );
                assert!(
                    !run.object.is_sealed() || length == run.object.length,
                    "seed {seed}: {length} bytes in {:?}",
                    run.object
                );
            }
        }
    }
    assert!(stand_ins > 0);
}

/// Otherwise `fsck` could miss both the old reference and the new one, and correct a count that is right.
#[test]
fn a_reference_that_only_moves_counts_as_a_change_of_its_object() {
    let (db, object) = (Db::in_memory(None), Run::new().object);
    db.run_at_once(|txn| txn.set_object(object.id, Some(object.clone()))).unwrap();
    db.watch_changes(true);
    db.run_at_once(|txn| {
        txn.object(object.id)?;
        txn.put(&PINS.at(object.id), &object.id);
        txn.set_object(object.id, Some(object.clone()))
    })
    .unwrap();
    assert!(db.has_changed(&OBJECTS.at(object.id)));
}
