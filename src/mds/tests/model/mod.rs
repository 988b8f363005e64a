//! Random operations by several clients and users, with a plain file system as the judge.
//!
//! Each step calls the server, and then asks the model whether the answer was right. Two things are the
//! server's to choose, and are observed instead of predicted: which delegations it grants, and when it
//! takes a silent client's state. The model demands that nothing held ever conflicts, that a silent client
//! is in nobody's way, and that it loses its state only to an operation on a file that it holds.

mod failures;
mod files;
mod names;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use fanfs_xdr::nfs4::{FileHandle, FileType, StateId, Status};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use self::files::{Open, OpenKey};
use self::names::Listing;
use self::tree::{NodeId, ROOT, Refusals, Tree, refuse_if};
use crate::harness::{Client, Cluster, Commits, Segment, for_each_seed};

const SEEDS: u64 = 12;
const STEPS: usize = 500;
const NAMES: [&str; 4] = ["a", "b", "c", "d"];
/// 2 and 3 share a group.
const USERS: [u32; 5] = [0, 0, 2, 3, 4];

struct Machine {
    client: Client,
    /// Its lease has run out.
    silent: bool,
    /// The server has dropped it.
    expelled: bool,
    /// Read delegations that the server has taken from it, and that it has yet to free.
    revoked: Vec<StateId>,
    /// By file and segment. They are kept through everything, to run into the fences.
    layouts: BTreeMap<(NodeId, u64), Segment>,
}

/// Who takes a step.
struct Actor {
    machine: usize,
    uid: u32,
    client: Client,
}

struct World {
    random: StdRng,
    cluster: Cluster,
    machines: Vec<Machine>,
    tree: Tree,
    opens: BTreeMap<OpenKey, Open>,
    listing: Option<Listing>,
    /// What has happened, in words.
    seen: BTreeSet<String>,
}

impl World {
    async fn new(seed: u64) -> Self {
        let cluster =
            Cluster::committing(if seed % 3 == 2 { Commits::Periodic } else { Commits::AtOnce }).await;
        let (mut machines, mut tree) = (Vec::new(), Tree::default());
        for name in ["first", "second", "third"] {
            let client = Client::mount(name).await;
            let (revoked, layouts) = Default::default();
            machines.push(Machine { client, silent: false, expelled: false, revoked, layouts });
        }
        tree.add(machines[0].client.root().await, FileType::Directory, 0, 0o1777);
        let (opens, listing, seen) = Default::default();
        Self { random: StdRng::seed_from_u64(seed), cluster, machines, tree, opens, listing, seen }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.random_range(0..choices.len())]
    }

    /// One that `fits`, or else the root. Now and then one that has been deleted.
    fn pick_node(&mut self, fits: impl Fn(FileType) -> bool) -> NodeId {
        let any = self.random.random_ratio(1, 25);
        let wanted = |&node: &NodeId| fits(self.tree.nodes[node].kind) && (any || self.exists(node));
        let nodes: Vec<_> = (0..self.tree.nodes.len()).filter(wanted).collect();
        if nodes.is_empty() { ROOT } else { self.pick(&nodes) }
    }

    fn pick_name(&mut self) -> (NodeId, &'static str) {
        (self.pick_node(|kind| kind == FileType::Directory), self.pick(&NAMES))
    }

    fn handle(&self, node: NodeId) -> FileHandle {
        self.tree.nodes[node].handle.clone()
    }

    /// Whether the machine has the node delegated, and if so, whether for writing.
    fn delegation(&self, machine: usize, node: NodeId) -> Option<bool> {
        self.machines[machine]
            .client
            .memory()
            .delegations
            .get(&self.tree.nodes[node].handle)
            .map(|held| held.write)
    }

    fn holds(&self, machine: usize, node: NodeId) -> bool {
        self.delegation(machine, node).is_some()
            || self.opens.keys().any(|key| (key.machine, key.node) == (machine, node))
    }

    fn exists(&self, node: NodeId) -> bool {
        node == ROOT
            || self.tree.names(node) > 0
            || (0..self.machines.len()).any(|machine| self.holds(machine, node))
    }

    fn check_exist(&self, nodes: &[NodeId]) -> Refusals {
        refuse_if(!nodes.iter().all(|&node| self.exists(node)), Status::Stale)
    }

    fn drop_state_of(&mut self, machine: usize) {
        self.opens.retain(|key, _| key.machine != machine);
        self.machines[machine].client.memory().delegations.clear();
        self.machines[machine].revoked.clear();
    }

    fn note_revocation(&mut self, index: usize, node: NodeId) {
        let (handle, machine) = (self.handle(node), &mut self.machines[index]);
        let Some(held) = machine.client.memory().delegations.get(&handle).copied() else { return };
        if self.cluster.has_revoked(machine.client.id(), held.stateid) {
            assert!(machine.silent && !held.write, "client {index} lost {held:?} for no reason");
            machine.client.memory().delegations.remove(&handle);
            machine.revoked.push(held.stateid);
            self.seen.insert("revocation".to_owned());
        }
    }

    /// Notes which clients and delegations the server has dropped during an operation on `touched`.
    fn note_expulsions(&mut self, touched: &[Option<NodeId>]) {
        for index in 0..self.machines.len() {
            touched.iter().flatten().for_each(|&node| self.note_revocation(index, node));
            let machine = &self.machines[index];
            if !machine.expelled && !self.cluster.knows(machine.client.id()) {
                let stateless = !(0..self.tree.nodes.len()).any(|node| self.holds(index, node));
                let in_the_way = touched.iter().flatten().any(|&node| self.holds(index, node));
                assert!(
                    machine.silent && (stateless || in_the_way),
                    "client {index} was dropped for no reason"
                );
                self.seen.extend(in_the_way.then(|| "expulsion".to_owned()));
                self.machines[index].expelled = true;
                self.drop_state_of(index);
            }
        }
    }

    /// The operation must succeed if nothing speaks against it, and otherwise fail for one of `refusals`.
    #[track_caller]
    fn judge<T: Debug>(
        &mut self,
        what: &str,
        outcome: Result<T, Status>,
        refusals: &[Refusals],
    ) -> Option<T> {
        let refusals = refusals.concat();
        let right = outcome.as_ref().map_or_else(|status| refusals.contains(status), |_| refusals.is_empty());
        assert!(right, "{what} gave {outcome:?}, but the model has {refusals:?} against it");
        self.seen.insert(format!("{what} {:?}", outcome.as_ref().err().unwrap_or(&Status::Ok)));
        outcome.ok()
    }

    /// `actor` has changed `node`, which nobody else may therefore still be caching.
    fn assert_recalled(&self, actor: &Actor, node: NodeId) {
        for other in (0..self.machines.len()).filter(|&other| other != actor.machine) {
            assert_eq!(self.delegation(other, node), None, "client {other} still has node {node} delegated");
        }
    }

    async fn step(&mut self) {
        let awake: Vec<_> = (0..self.machines.len()).filter(|&index| !self.machines[index].silent).collect();
        let (machine, uid) = (self.pick(&awake), self.pick(&USERS));
        let actor = &Actor { machine, uid, client: self.machines[machine].client.as_user(uid) };
        match self.random.random_range(0..200) {
            0..7 => self.make(actor).await,
            7..13 => self.link(actor).await,
            13..27 => self.rename(actor).await,
            27..39 => self.remove(actor).await,
            39..45 => self.chmod(actor).await,
            45..53 => self.list_a_page(actor).await,
            53..57 => self.look_up(actor).await,
            57..72 => {
                let node = self.pick_node(|_| true);
                self.stat(actor, node).await;
            }
            72..106 => self.open(actor).await,
            106..118 => self.close(actor).await,
            118..138 => self.write(actor).await,
            138..145 => self.truncate(actor).await,
            145..160 => self.read(actor).await,
            160..184 => self.lock(actor).await,
            184..190 => self.unlock(actor).await,
            190..194 => self.idle().await,
            194..196 if awake.len() > 1 => self.fall_silent(machine).await,
            194..198 => self.wake_one().await,
            198 => self.reboot(machine).await,
            _ => self.crash().await,
        }
        self.note_expulsions(&[]);
        self.assert_no_conflicts();
        self.listing.iter_mut().for_each(|listing| listing.forget_changed(&self.tree));
    }

    /// Compares everything, removes it, and has every client leave.
    async fn finish(&mut self) {
        for machine in 0..self.machines.len() {
            self.wake(machine).await;
        }
        let actor = &Actor { machine: 0, uid: 0, client: self.machines[0].client.clone() };
        for node in 0..self.tree.nodes.len() {
            self.stat(actor, node).await;
            self.compare_contents(actor, node).await;
        }
        while let Some((directory, name)) = (0..self.tree.nodes.len()).find_map(|directory| {
            let mut names = self.tree.nodes[directory].entries.keys();
            names
                .find(|name| self.tree.check_remove(0, directory, name).is_empty())
                .map(|&name| (directory, name))
        }) {
            actor.client.remove(&self.handle(directory), name).await.unwrap();
            self.tree.bind(directory, name, None);
        }
        for (key, open) in &self.opens {
            self.machines[key.machine].client.close(&open.file).await.unwrap();
        }
        for machine in &self.machines {
            machine.client.unmount().await.unwrap();
        }
        self.cluster.assert_empty().await;
    }
}

#[test]
fn the_server_agrees_with_a_plain_file_system() {
    let (seen, runs) = (Mutex::new(BTreeSet::new()), Mutex::new(0));
    for_each_seed(SEEDS, async |seed| {
        let mut world = World::new(seed).await;
        for _ in 0..STEPS {
            world.step().await;
        }
        world.finish().await;
        seen.lock().append(&mut world.seen);
        *runs.lock() += 1;
    });
    // The steps must stay able to reach the cases that matter. Fewer seeds need not.
    let missed: Vec<_> = [
        "expulsion",
        "revocation",
        "delegation",
        "reclaimed lock",
        "reclaimed delegation",
        "courtesy",
        "fenced layout",
        "listing in pages",
        "read of a file without a name",
        "open ShareDenied",
        "open Access",
        "lock Denied",
        "rename Ok",
        "rename Inval",
        "remove NotEmpty",
        "remove Perm",
        "stat Stale",
    ]
    .into_iter()
    .filter(|case| !seen.lock().contains(*case))
    .collect();
    assert!(missed.is_empty() || *runs.lock() < SEEDS, "no step reached {missed:?}");
}
