//! The state machine of one object's replicas. It reads no store and no clock, and gives out intents as values.
//!
//! Every current replica holds all that was acknowledged. One that stops being current is fenced, and the object does
//! not change until that fence is in force. So no handle ever reads stale bytes.
//!
//! A write is acknowledged only once every replica has it. So the fence on any one ends the writing, any one's
//! contents will do, and a seal need not wait for those that are out of reach.

use fanfs_control::{Action, Contents, Intent};
use fanfs_layout::{DriveId, Epoch, Timestamp};
use tracing::warn;

use crate::cluster::{ClusterView, Liveness};
use crate::schema::{Answer, Fence, Object, Phase, Replica, ReplicaState};

/// What the state machine has to know of the drives.
pub trait DriveFacts {
    fn liveness(&self, drive: DriveId) -> Liveness;
    fn is_in_force(&self, fence: Fence) -> bool;
}

impl DriveFacts for ClusterView<'_> {
    fn liveness(&self, drive: DriveId) -> Liveness {
        self.liveness(drive)
    }

    fn is_in_force(&self, fence: Fence) -> bool {
        self.is_in_force(fence)
    }
}

/// One change of an object, and the intents that go with it.
pub struct Transition<'o> {
    pub object: &'o mut Object,
    drives: &'o dyn DriveFacts,
    epochs: &'o mut dyn FnMut() -> Epoch,
    now: Timestamp,
    intents: Vec<(DriveId, Intent)>,
}

/// Gives the answers by which a seal can end, the one that decides first. There are none while a replica within reach
/// has yet to answer.
pub fn final_answers(object: &Object, drives: &dyn DriveFacts) -> Vec<(DriveId, Contents)> {
    let mut heard = Vec::new();
    for replica in object.replicas.iter().filter(|_| object.phase == Phase::Sealing) {
        match replica.answer {
            Answer::Awaited(_) if !drives.liveness(replica.drive).is_gone() => return Vec::new(),
            Answer::Heard(contents) => heard.push((replica.drive, contents)),
            Answer::Awaited(_) | Answer::Verified => {}
        }
    }
    heard.sort_by_key(|(_, contents)| contents.length == 0);
    heard
}

/// Gives the drives that can be read from now. For an open object, that is its chain up to the first that cannot.
pub fn serving_replicas(object: &Object, drives: &dyn DriveFacts) -> Vec<DriveId> {
    let serves = |drive| drives.liveness(drive) == Liveness::Serving;
    match object.phase {
        Phase::Open => {
            object.replicas.iter().map(|replica| replica.drive).take_while(|&it| serves(it)).collect()
        }
        Phase::Sealing => Vec::new(),
        Phase::Sealed => object.drives_where(|replica| replica.is_confirmed() && serves(replica.drive)),
    }
}

/// Says whether every drive with the object's acknowledged bytes has failed.
pub fn is_lost(object: &Object, drives: &dyn DriveFacts) -> bool {
    object
        .replicas
        .iter()
        .filter(|replica| replica.has_acknowledged_bytes())
        .all(|replica| drives.liveness(replica.drive) == Liveness::Failed)
}

impl<'o> Transition<'o> {
    pub fn new(
        object: &'o mut Object,
        drives: &'o dyn DriveFacts,
        epochs: &'o mut dyn FnMut() -> Epoch,
        now: Timestamp,
    ) -> Self {
        Self { object, drives, epochs, now, intents: Vec::new() }
    }

    pub fn into_intents(self) -> Vec<(DriveId, Intent)> {
        self.intents
    }

    /// Gives the object a new epoch, by which work that began before sees that it has changed.
    pub fn note_changed(&mut self) {
        self.object.epoch = (self.epochs)();
    }

    fn queue(&mut self, drive: DriveId, action: Action) -> Fence {
        let epoch = (self.epochs)();
        self.intents.push((drive, Intent { epoch, target: self.object.target(drive), action }));
        Fence { drive, epoch }
    }

    /// Queues an intent that must be in force before the object next changes.
    pub fn fence(&mut self, drive: DriveId, action: Action) {
        let fence = self.queue(drive, action);
        self.object.fences.0.retain(|&old| old.drive != drive && !self.drives.is_in_force(old));
        self.object.fences.0.push(fence);
    }

    /// Fences the drive through which the remote copy is read.
    pub fn fence_proxy_drive(&mut self) {
        if let Some(drive) = self.object.proxy_drive() {
            self.fence(drive, Action::Release);
        }
    }

    /// Queues an intent that the replica answers with its contents.
    pub fn ask(&mut self, drive: DriveId, action: Action) -> Fence {
        if let (Action::Truncate { length }, Some(replica)) = (action, self.object.replica_mut(drive)) {
            replica.stored_length = replica.stored_length.min(length);
        }
        let fence = self.queue(drive, action);
        if let Some(replica) = self.object.replica_mut(drive) {
            replica.answer = Answer::Awaited(fence.epoch);
        }
        fence
    }

    pub fn drop_replicas(&mut self, drives: &[DriveId]) {
        for &drive in drives {
            self.fence(drive, Action::Delete);
            self.object.replicas.0.retain(|replica| replica.drive != drive);
        }
    }

    fn demote(&mut self, drive: DriveId, state: ReplicaState) {
        self.fence(drive, Action::Release);
        if let Some(replica) = self.object.replica_mut(drive) {
            *replica = Replica { state, answer: Answer::Verified, cached: None, ..*replica };
        }
    }

    /// Has every replica seal, truncate or punch. Gives the fences after which no earlier handle is honoured.
    pub fn begin_seal(&mut self, action: Action) -> Vec<Fence> {
        if action != Action::Seal {
            self.drop_replicas(&self.object.drives_where(|replica| !replica.has_acknowledged_bytes()));
            for drive in self.object.drives(ReplicaState::Divergent) {
                self.ask(drive, action);
                if let Some(replica) = self.object.replica_mut(drive) {
                    replica.answer = Answer::Verified;
                }
            }
        }
        if let Action::Truncate { length } = action {
            self.object.length = self.object.length.min(length);
            self.object.reserved_length = self.object.reserved_length.min(length);
        }
        let mut fences: Vec<_> = self
            .object
            .drives(ReplicaState::Current)
            .into_iter()
            .map(|drive| self.ask(drive, action))
            .collect();
        fences.extend(self.object.fences.iter());
        self.object.phase = Phase::Sealing;
        self.note_changed();
        fences
    }

    /// Seals an open object whose chain has lost some of its members, so that the others can go on.
    pub fn seal_if_broken(&mut self) {
        let members: Vec<_> = self.object.replicas.iter().map(|it| self.drives.liveness(it.drive)).collect();
        if members.contains(&Liveness::Serving) && members.iter().any(|it| it.is_gone()) {
            self.begin_seal(Action::Seal);
        }
    }

    /// Takes a replica's answer to its last intent.
    pub fn note_answer(&mut self, drive: DriveId, contents: Contents) {
        if let Some(replica) = self.object.replica_mut(drive) {
            replica.answer = Answer::Heard(contents);
        }
        if self.object.is_sealed() {
            self.verify(drive, contents);
        }
    }

    /// Ends a seal with its [`final_answers`].
    pub fn finish_seal(&mut self, answers: &[(DriveId, Contents)]) {
        let Some((_, decisive)) = answers.first() else { return };
        self.object.phase = Phase::Sealed;
        self.object.length = decisive.length;
        self.object.digest = decisive.digest;
        for &(drive, contents) in answers {
            self.verify(drive, contents);
        }
    }

    /// Compares a replica's final contents with those of its sealed object.
    fn verify(&mut self, drive: DriveId, contents: Contents) {
        let object = &mut *self.object;
        // Imported bytes are first summed by the first drive to fetch them.
        if object.digest.is_none() && object.length == contents.length {
            object.digest = contents.digest;
        }
        let (is_equal, length) = (object.equals(&contents), object.length);
        let is_alone = !object.replicas.iter().any(|other| other.drive != drive && other.is_confirmed());
        let Some(replica) = object.replica_mut(drive) else { return };
        replica.answer = Answer::Verified;
        replica.stored_length = contents.length;
        replica.note_stamp(contents.written_at, self.now);
        match replica.state {
            _ if is_equal => replica.state = ReplicaState::Current,
            // No file's size includes the rest.
            ReplicaState::Current if is_alone && contents.length > length => {
                self.ask(drive, Action::Truncate { length });
            }
            ReplicaState::Current if is_alone => {
                object.length = contents.length;
                object.digest = contents.digest;
                object.reserved_length = object.reserved_length.min(contents.length);
                self.note_changed();
            }
            ReplicaState::Current => self.demote(drive, ReplicaState::Divergent),
            ReplicaState::Divergent | ReplicaState::Damaged | ReplicaState::Arriving => {
                warn!(object = %object.id, drive = drive.0, "a new copy differs from its original");
                self.drop_replicas(&[drive]);
            }
        }
    }

    /// Takes a replica out of use that has been found missing, short or unreadable. Says whether that is news.
    pub fn mark_corrupt(&mut self, drive: DriveId) -> bool {
        match self.object.replica(drive).map(|replica| replica.state) {
            None | Some(ReplicaState::Damaged) => return false,
            Some(ReplicaState::Arriving) => self.drop_replicas(&[drive]),
            Some(ReplicaState::Current | ReplicaState::Divergent) => {
                self.demote(drive, ReplicaState::Damaged)
            }
        }
        if self.object.phase == Phase::Open {
            self.begin_seal(Action::Seal);
        }
        true
    }

    /// Makes a divergent replica the one current one.
    pub fn promote(&mut self, divergent: DriveId) {
        for drive in self.object.drives(ReplicaState::Current) {
            self.demote(drive, ReplicaState::Divergent);
        }
        if let Some(replica) = self.object.replica_mut(divergent) {
            replica.state = ReplicaState::Current;
        }
        let action = if self.object.is_sealed() {
            Action::Truncate { length: self.object.length }
        } else {
            Action::Seal
        };
        self.object.epoch = self.ask(divergent, action).epoch;
    }

    /// Lets a divergent replica take over if no current one is within reach.
    pub fn fall_back(&mut self) {
        let divergent = self
            .object
            .drives(ReplicaState::Divergent)
            .into_iter()
            .find(|&drive| self.drives.liveness(drive) == Liveness::Serving);
        if let Some(divergent) = divergent
            && self
                .object
                .drives(ReplicaState::Current)
                .into_iter()
                .all(|drive| self.drives.liveness(drive).is_gone())
        {
            self.promote(divergent);
        }
    }

    /// Opens a sealed object for writes along `chain`, and says whether it could. The other replicas would go stale,
    /// so they are dropped, and the object stays sealed until all its fences are in force.
    pub fn reopen(&mut self, chain: &[DriveId]) -> bool {
        self.drop_replicas(&self.object.drives_where(|replica| !chain.contains(&replica.drive)));
        for replica in &mut self.object.replicas.0 {
            replica.cached = None;
        }
        let is_fenced = self.object.fences.iter().all(|&fence| self.drives.is_in_force(fence));
        if is_fenced {
            self.object.phase = Phase::Open;
            self.object.fences.0.clear();
        }
        is_fenced
    }
}
