//! A user whose object rots, and who has it repaired as the metadata server would.

use super::*;

impl User<'_> {
    /// Reads the object, or returns `None` if the drive finds damage.
    async fn read_if_sound(&mut self, drive: &TestDrive) -> Option<Vec<u8>> {
        self.with_handle(drive, async |handle| unless_damaged(drive.read_all(handle).await)).await
    }

    pub(super) async fn rot(&mut self, drive: &TestDrive) {
        self.with_handle(drive, async |handle| drive.commit(handle).await).await;
        self.make_stable();
        // After small stable overwrites, a crash could hide the rot until the object's next sync.
        if !drive.table.lock().get(self.handle.object).dirty.range().is_empty() {
            self.intend(drive, Action::Seal).await;
        }
        let at = self.some_range(1).start;
        // A hole has nothing to rot.
        if self.current.get(at).is_none_or(|&byte| byte == 0) {
            return;
        }
        let (name, start) = match drive.find_bundled(self.handle.object).await.unwrap() {
            Some((extent, _)) => {
                (identity::bundle_name(extent.start.bundle()), extent.start.offset() as usize)
            }
            None => (object_name(self.handle.object), 0),
        };
        drive.disk.unwatched().tamper(&name, |bytes| bytes[start + at] ^= 1);
        self.is_rotten = true;
        if self.random.random_bool(0.3) {
            return std::future::pending().await;
        }
        assert_eq!(self.read_if_sound(drive).await, None, "rot is served");
        assert_eq!(drive.scrub(self.handle).await, ObjectState::Lost);
        let beside =
            async |handle| unless_damaged(drive.put(handle, at as u64 ^ 1, b"x", Persistence::Stable).await);
        assert_eq!(self.with_handle(drive, beside).await, None, "rot gets a new checksum");
        self.discard(drive).await;
    }

    /// Checks that a crash has not hidden the rot. Redoing the journal may have healed the object.
    pub(super) async fn check_rot_after_crash(&mut self, drive: &TestDrive) {
        let found = self.read_if_sound(drive).await;
        assert!(found.is_none_or(|found| found == self.current), "a crash has hidden rot");
        self.discard(drive).await;
    }

    async fn discard(&mut self, drive: &TestDrive) {
        let action = if self.random.random() { Action::Delete } else { Action::Truncate { length: 0 } };
        self.intend(drive, action).await;
    }
}

fn unless_damaged<T>(outcome: Result<T, DriveError>) -> Result<Option<T>, DriveError> {
    if matches!(outcome, Err(DriveError::Damaged)) { Ok(None) } else { outcome.map(Some) }
}
