//! Steps on open files: share reservations, data and locks.

use fanfs_xdr::nfs3;
use fanfs_xdr::nfs4::*;
use rand::RngExt;

use super::tree::{MAY_READ, MAY_WRITE, NodeId, Refusals, refuse_if};
use super::{Actor, World};
use crate::harness::*;

/// All I/O is this close to the start of one of the first segments.
const REACH_BYTES: u64 = 12;
const SEGMENTS: u64 = 4;
const LOCKABLE_BYTES: usize = 6;

/// Each open-owner has one lock-owner, of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OpenKey {
    pub machine: usize,
    pub owner: &'static str,
    pub node: NodeId,
}

#[derive(Debug)]
pub struct Open {
    pub file: File,
    pub access: ShareAccess,
    pub deny: ShareDeny,
    pub lock_stateid: Option<StateId>,
    pub locks: [Option<LockType>; LOCKABLE_BYTES],
}

impl Open {
    pub fn writes(&self) -> bool {
        self.access.contains(ShareAccess::WRITE)
    }

    fn excludes(&self, access: ShareAccess, deny: ShareDeny) -> bool {
        self.access.bits() & deny.bits() != 0 || self.deny.bits() & access.bits() != 0
    }

    fn blocks(&self, byte: usize, wanted: LockType) -> bool {
        self.locks[byte].is_some_and(|held| held == LockType::Write || wanted == LockType::Write)
    }
}

impl World {
    fn rivals(&self, key: OpenKey) -> impl Iterator<Item = (&OpenKey, &Open)> {
        self.opens.iter().filter(move |(other, _)| other.node == key.node && **other != key)
    }

    /// A silent client is never a reason.
    fn check_rivals(&self, key: OpenKey, status: Status, is_in_the_way: impl Fn(&Open) -> bool) -> Refusals {
        refuse_if(
            self.rivals(key).any(|(other, open)| !self.machines[other.machine].silent && is_in_the_way(open)),
            status,
        )
    }

    pub(super) fn assert_no_conflicts(&self) {
        for (&key, open) in &self.opens {
            for (other, rival) in self.rivals(key) {
                let mut locks = open.locks.iter().enumerate();
                let locked = locks.any(|(byte, held)| held.is_some_and(|held| rival.blocks(byte, held)));
                assert!(
                    !locked && !rival.excludes(open.access, open.deny),
                    "{key:?} {open:?} and {other:?} {rival:?}"
                );
            }
            for other in (0..self.machines.len()).filter(|&other| other != key.machine) {
                let broken = |write| write || open.writes() || open.deny.contains(ShareDeny::READ);
                assert!(
                    !self.delegation(other, key.node).is_some_and(broken),
                    "{key:?} and client {other}'s delegation"
                );
            }
        }
        for node in 0..self.tree.nodes.len() {
            let held: Vec<_> =
                (0..self.machines.len()).filter_map(|machine| self.delegation(machine, node)).collect();
            assert!(
                held.len() < 2 || !held.contains(&true),
                "node {node}'s write delegation is not its only one"
            );
        }
    }

    fn check_open(&self, uid: u32, key: OpenKey, access: ShareAccess, deny: ShareDeny) -> Refusals {
        let needs = |bit, permission| if access.contains(bit) { permission } else { 0 };
        let kind = self.tree.nodes[key.node].kind;
        [
            self.check_exist(&[key.node]),
            refuse_if(kind == FileType::Directory, Status::IsDir),
            refuse_if(kind == FileType::Symlink, Status::Symlink),
            self.tree.check_mode(
                uid,
                key.node,
                needs(ShareAccess::READ, MAY_READ) | needs(ShareAccess::WRITE, MAY_WRITE),
            ),
            self.check_rivals(key, Status::ShareDenied, |open| open.excludes(access, deny)),
        ]
        .concat()
    }

    pub(super) async fn open(&mut self, actor: &Actor) {
        let access =
            self.pick(&[ShareAccess::READ, ShareAccess::WRITE, ShareAccess::BOTH, ShareAccess::BOTH]);
        let deny = ShareDeny::from_bits_retain(self.pick(&[0, 0, 0, 0, 0, 0, 0, 1, 2, 3]));
        let asked = access
            | self.pick(&[ShareAccess::empty(), ShareAccess::WANT_ANY_DELEG, ShareAccess::WANT_NO_DELEG]);
        let (name_of_owner, (directory, name)) = (self.pick(&["one", "two"]), self.pick_name());
        let (by_handle, create) = (self.random.random_ratio(1, 2), self.random.random_ratio(3, 4));
        let (at, node, arguments) = if by_handle {
            let node = self.pick_node(|kind| kind == FileType::Regular);
            (node, Some(node), claiming(Claim::Fh, asked))
        } else {
            (
                directory,
                self.tree.entry(directory, name),
                if create { creating(name, asked) } else { opening(name, asked) },
            )
        };
        let outcome = actor
            .client
            .open(&self.handle(at), OpenArgs { deny, owner: owner(name_of_owner), ..arguments })
            .await;
        self.note_expulsions(&[node]);
        let key = |node| OpenKey { machine: actor.machine, owner: name_of_owner, node };
        let refusals = [
            self.check_exist(&[at]),
            match node {
                _ if by_handle => Vec::new(),
                None if create => self.tree.check_add(actor.uid, directory, name),
                _ => self.tree.check_find(actor.uid, directory, name),
            },
            node.map(|node| self.check_open(actor.uid, key(node), access, deny)).unwrap_or_default(),
        ];
        let Some(file) = self.judge("open", outcome, &refusals) else { return };
        let node = node.unwrap_or_else(|| {
            let node = self.tree.add(file.handle.clone(), FileType::Regular, actor.uid, 0o666);
            self.tree.bind(directory, name, Some(node));
            node
        });
        assert_eq!(file.handle, self.handle(node));
        self.seen.extend(file.delegation.map(|_| "delegation".to_owned()));
        let fresh = Open { file: file.clone(), access, deny, lock_stateid: None, locks: Default::default() };
        let open = self.opens.entry(key(node)).or_insert(fresh);
        (open.file, open.access, open.deny) = (file, open.access | access, open.deny | deny);
    }

    fn pick_open(&mut self, actor: &Actor) -> Option<(OpenKey, File)> {
        let own: Vec<_> = self.opens.keys().copied().filter(|key| key.machine == actor.machine).collect();
        let key = (!own.is_empty()).then(|| self.pick(&own))?;
        Some((key, self.opens[&key].file.clone()))
    }

    fn pick_offset(&mut self) -> u64 {
        let start = self.pick(&[0, 0, 0, 1, 1, 2, SEGMENTS - 1]) * SEGMENT_BYTES;
        start.saturating_sub(REACH_BYTES) + self.random.random_range(0..2 * REACH_BYTES)
    }

    fn pick_bytes_to_lock(&mut self) -> std::ops::Range<usize> {
        let first = self.random.random_range(0..LOCKABLE_BYTES);
        first..self.random.random_range(first..LOCKABLE_BYTES) + 1
    }

    fn check_writes(&self, key: OpenKey) -> Refusals {
        refuse_if(!self.opens[&key].writes(), Status::OpenMode)
    }

    pub(super) async fn close(&mut self, actor: &Actor) {
        let Some((key, file)) = self.pick_open(actor) else { return };
        actor.client.close(&file).await.unwrap();
        self.opens.remove(&key);
    }

    async fn write_by_layout(
        &mut self,
        actor: &Actor,
        (node, file): (NodeId, &File),
        offset: u64,
        data: &[u8],
    ) {
        let (layouts, place) = (&mut self.machines[actor.machine].layouts, (node, offset / SEGMENT_BYTES));
        if let Some(cached) = layouts.get(&place) {
            let Err(status) = cached.write(offset, data).await else { return };
            assert_eq!(status, nfs3::Status::Stale);
            self.seen.insert("fenced layout".to_owned());
        }
        let mut segment = actor.client.layout(file, offset).await;
        if segment == Err(Status::RecallConflict) {
            let everything = LayoutReturnArgs { what: LayoutReturn::All, ..returning_layout(file.stateid) };
            actor.client.in_session(everything).await.unwrap();
            segment = actor.client.layout(file, offset).await;
        }
        let segment = segment.unwrap();
        segment.write(offset, data).await.unwrap();
        layouts.insert(place, segment);
    }

    pub(super) async fn write(&mut self, actor: &Actor) {
        let Some((key, file)) = self.pick_open(actor) else { return };
        let (offset, count) = (self.pick_offset(), self.random.random_range(1..=REACH_BYTES));
        let data: Vec<u8> = (0..count).map(|_| self.random.random_range(1..=u8::MAX)).collect();
        if self.opens[&key].writes() && self.random.random_ratio(2, 3) {
            let room = count.min(SEGMENT_BYTES - offset % SEGMENT_BYTES);
            let (head, tail) = data.split_at(room as usize);
            for (offset, part) in [(offset, head), (offset + room, tail)] {
                if !part.is_empty() {
                    self.write_by_layout(actor, (key.node, &file), offset, part).await;
                }
            }
        } else {
            let outcome = actor.client.write(&file, offset, &data).await;
            let Some(()) = self.judge("write", outcome, &[self.check_writes(key)]) else { return };
        }
        self.tree.write(key.node, offset, &data);
    }

    pub(super) async fn truncate(&mut self, actor: &Actor) {
        let Some((key, file)) = self.pick_open(actor) else { return };
        let size = if self.random.random_ratio(1, 4) { 0 } else { self.pick_offset() };
        let outcome = actor.client.truncate(&file, size).await;
        if self.judge("truncate", outcome, &[self.check_writes(key)]).is_some() {
            self.tree.truncate(key.node, size);
        }
    }

    pub(super) async fn read(&mut self, actor: &Actor) {
        let Some((key, file)) = self.pick_open(actor) else { return };
        let (offset, count) = (self.pick_offset().saturating_sub(REACH_BYTES), 3 * REACH_BYTES as usize);
        assert_eq!(
            actor.client.read(&file, offset, count).await,
            Ok(self.tree.read(key.node, offset, count))
        );
        self.seen
            .extend((self.tree.names(key.node) == 0).then(|| "read of a file without a name".to_owned()));
    }

    pub(super) async fn compare_contents(&self, actor: &Actor, node: NodeId) {
        if self.tree.nodes[node].kind == FileType::Regular && self.exists(node) {
            let file = File { handle: self.handle(node), stateid: StateId::READ_BYPASS, delegation: None };
            for offset in (0..SEGMENTS).map(|index| (index * SEGMENT_BYTES).saturating_sub(REACH_BYTES)) {
                let count = 4 * REACH_BYTES as usize;
                assert_eq!(
                    actor.client.read(&file, offset, count).await,
                    Ok(self.tree.read(node, offset, count))
                );
            }
        }
    }

    pub(super) async fn lock(&mut self, actor: &Actor) {
        let Some((key, file)) = self.pick_open(actor) else { return };
        let reads = self.opens[&key].access.contains(ShareAccess::READ);
        let kind = if reads { self.pick(&[LockType::Read, LockType::Write]) } else { LockType::Write };
        let bytes = self.pick_bytes_to_lock();
        let arguments = locking(&file, key.owner, kind, bytes.start as u64, bytes.len() as u64);
        let outcome = actor.client.at(&file.handle, arguments).await;
        self.note_expulsions(&[Some(key.node)]);
        let refusals = [
            if kind == LockType::Write { self.check_writes(key) } else { Vec::new() },
            self.check_rivals(key, Status::Denied, |open| bytes.clone().any(|byte| open.blocks(byte, kind))),
        ];
        if let Some(LockOk(stateid)) = self.judge("lock", outcome, &refusals) {
            let open = self.opens.get_mut(&key).unwrap();
            open.lock_stateid = Some(stateid);
            open.locks[bytes].fill(Some(kind));
        }
    }

    pub(super) async fn unlock(&mut self, actor: &Actor) {
        let Some((key, file)) = self.pick_open(actor) else { return };
        let bytes = self.pick_bytes_to_lock();
        let Some(Open { lock_stateid: Some(stateid), locks, .. }) = self.opens.get_mut(&key) else { return };
        let arguments = unlocking(*stateid, bytes.start as u64, bytes.len() as u64);
        *stateid = actor.client.at(&file.handle, arguments).await.unwrap().0;
        locks[bytes].fill(None);
    }
}
