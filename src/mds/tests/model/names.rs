//! Steps in the namespace.

use std::collections::BTreeMap;

use fanfs_xdr::nfs4::{CreateType, FileType, ReadLinkArgs, Status};

use super::tree::{MAY_READ, NodeId, Tree, refuse_if};
use super::{Actor, World};
use crate::harness::{bytes, listing, making};

const MODES: [u32; 8] = [0o777, 0o777, 0o1777, 0o770, 0o755, 0o700, 0o666, 0o444];
/// Room for two entries.
const PAGE_BYTES: u32 = 110;

/// A directory that is being listed while other steps change it.
pub struct Listing {
    directory: NodeId,
    cookie: u64,
    /// The entries that have not changed since it began, and how often each was listed.
    steady: BTreeMap<(&'static str, NodeId), usize>,
}

impl Listing {
    pub fn forget_changed(&mut self, tree: &Tree) {
        self.steady.retain(|&(name, node), _| tree.entry(self.directory, name) == Some(node));
    }
}

impl World {
    /// A directory, or a symbolic link to its own first name.
    pub(super) async fn make(&mut self, actor: &Actor) {
        let ((directory, name), kind) =
            (self.pick_name(), self.pick(&[FileType::Directory, FileType::Directory, FileType::Symlink]));
        let wanted =
            if kind == FileType::Symlink { CreateType::Symlink(bytes(name)) } else { CreateType::Directory };
        let outcome = actor.client.follow(&self.handle(directory), making(name, wanted)).await;
        let refusals = [self.check_exist(&[directory]), self.tree.check_add(actor.uid, directory, name)];
        let Some((_, handle)) = self.judge("make", outcome, &refusals) else { return };
        let node = self.tree.add(handle, kind, actor.uid, 0o777);
        self.tree.bind(directory, name, Some(node));
        if kind == FileType::Symlink {
            self.tree.write(node, 0, name.as_bytes());
        }
    }

    pub(super) async fn link(&mut self, actor: &Actor) {
        let (node, (directory, name)) = (self.pick_node(|_| true), self.pick_name());
        let outcome = actor.client.link(&self.handle(node), &self.handle(directory), name).await;
        self.note_expulsions(&[Some(node)]);
        let refusals = [
            self.check_exist(&[node, directory]),
            self.tree.check_add(actor.uid, directory, name),
            refuse_if(self.tree.is_directory(node), Status::IsDir),
            refuse_if(self.tree.links(node) == 0, Status::NoEnt),
        ];
        if self.judge("link", outcome, &refusals).is_some() {
            self.assert_recalled(actor, node);
            self.tree.bind(directory, name, Some(node));
        }
    }

    pub(super) async fn rename(&mut self, actor: &Actor) {
        let ((from, old), (to, new)) = (self.pick_name(), self.pick_name());
        let (moved, replaced) = (self.tree.entry(from, old), self.tree.entry(to, new));
        let outcome = actor.client.rename((&self.handle(from), old), (&self.handle(to), new)).await;
        self.note_expulsions(&[moved, replaced]);
        let refusals =
            [self.check_exist(&[from, to]), self.tree.check_rename(actor.uid, (from, old), (to, new))];
        if self.judge("rename", outcome, &refusals).is_some() && moved != replaced {
            moved.into_iter().chain(replaced).for_each(|node| self.assert_recalled(actor, node));
            self.tree.bind(from, old, None);
            self.tree.bind(to, new, moved);
        }
    }

    pub(super) async fn remove(&mut self, actor: &Actor) {
        let (directory, name) = self.pick_name();
        let (node, outcome) =
            (self.tree.entry(directory, name), actor.client.remove(&self.handle(directory), name).await);
        self.note_expulsions(&[node]);
        let refusals = [self.check_exist(&[directory]), self.tree.check_remove(actor.uid, directory, name)];
        if self.judge("remove", outcome, &refusals).is_some() {
            self.assert_recalled(actor, node.unwrap());
            self.tree.bind(directory, name, None);
        }
    }

    pub(super) async fn chmod(&mut self, actor: &Actor) {
        let (node, mode) = (self.pick_node(|kind| kind != FileType::Symlink), self.pick(&MODES));
        let outcome = actor.client.chmod(&self.handle(node), mode).await;
        self.note_expulsions(&[Some(node)]);
        if self
            .judge("chmod", outcome, &[self.check_exist(&[node]), self.tree.check_owner(actor.uid, node)])
            .is_some()
        {
            self.assert_recalled(actor, node);
            (self.tree.nodes[node].mode, self.tree.nodes[node].changed) = (mode, true);
        }
    }

    pub(super) async fn look_up(&mut self, actor: &Actor) {
        let (directory, name) = self.pick_name();
        let outcome = actor.client.lookup(&self.handle(directory), name).await;
        let refusals = [self.check_exist(&[directory]), self.tree.check_find(actor.uid, directory, name)];
        if let Some(handle) = self.judge("lookup", outcome, &refusals) {
            assert_eq!(Some(handle), self.tree.entry(directory, name).map(|node| self.handle(node)));
        }
    }

    pub(super) async fn stat(&mut self, actor: &Actor, id: NodeId) {
        let outcome = actor.client.stat(&self.handle(id)).await;
        self.note_expulsions(&[Some(id)]);
        let Some(stat) = self.judge("stat", outcome, &[self.check_exist(&[id])]) else { return };
        let (links, node) = (self.tree.links(id) as u32, &mut self.tree.nodes[id]);
        assert_eq!((stat.kind, stat.uid, stat.mode, stat.links), (node.kind, node.uid, node.mode, links));
        assert!(
            node.kind == FileType::Directory || stat.size == node.size,
            "{stat:?} for {} bytes",
            node.size
        );
        match (node.reported.replace(stat.clone()), std::mem::take(&mut node.changed)) {
            (Some(last), true) => {
                assert!(stat.change > last.change && stat.changed > last.changed, "{last:?}, then {stat:?}")
            }
            (Some(last), false) => assert_eq!(stat, last, "nothing has changed the file"),
            (None, _) => {}
        }
        if node.kind == FileType::Symlink {
            let target = actor.client.at(&node.handle, ReadLinkArgs).await.unwrap().0;
            assert_eq!(target, self.tree.read(id, 0, usize::MAX));
        }
    }

    pub(super) async fn list_a_page(&mut self, actor: &Actor) {
        let mut progress = self.listing.take().unwrap_or_else(|| {
            let directory = self.pick_name().0;
            let steady =
                self.tree.nodes[directory].entries.iter().map(|(&name, &node)| ((name, node), 0)).collect();
            Listing { directory, cookie: 0, steady }
        });
        let directory = progress.directory;
        let outcome = actor.client.list(&self.handle(directory), listing(progress.cookie, PAGE_BYTES)).await;
        let refusals = [self.check_exist(&[directory]), self.tree.check_mode(actor.uid, directory, MAY_READ)];
        let Some((entries, ended)) = self.judge("list", outcome, &refusals) else { return };
        self.seen.extend((ended && progress.cookie > 0).then(|| "listing in pages".to_owned()));
        for entry in entries {
            let name = str::from_utf8(&entry.name).unwrap();
            let (&name, &node) =
                self.tree.nodes[directory].entries.get_key_value(name).expect("only entries that exist");
            progress.steady.entry((name, node)).and_modify(|times| *times += 1);
            progress.cookie = entry.cookie;
        }
        assert!(!ended || progress.steady.values().all(|&times| times == 1), "listed {:?}", progress.steady);
        self.listing = Some(progress).filter(|_| !ended);
    }
}
