//! Random changes to two trees, with a plain model as the judge of snapshots, totals and a quota on files.
//!
//! Snapshots are taken while the changes go on. Each must equal one of the states that the model went through during
//! its command, and stay so.

use std::cell::Cell;
use std::collections::BTreeMap;

use fanfs_xdr::nfs4::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::harness::*;
use crate::schema::{LINKED_BYTES, LINKED_FILES, QUOTAS_BY_LINK};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];
/// The directory that has the snapshots and the quota on files, and one beside it.
const TOPS: [&str; 2] = ["/in", "/out"];
const FILES_LIMIT: u64 = 14;

type Place = (usize, &'static str);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Contents {
    /// `None` for a directory.
    data: Option<Vec<u8>>,
    mode: u32,
    xattr: Option<Vec<u8>>,
}

struct Node {
    handle: FileHandle,
    contents: Contents,
    /// Where its bytes count.
    link: Option<Place>,
}

/// By path: what is there, and the first path of the same inode.
type Picture = BTreeMap<String, (Contents, String)>;

fn picture_of<K: PartialEq>(found: BTreeMap<String, (K, Contents)>) -> Picture {
    let first_path = |key: &K| found.iter().find(|(_, (other, _))| other == key).unwrap().0.clone();
    found.iter().map(|(path, (key, contents))| (path.clone(), (contents.clone(), first_path(key)))).collect()
}

struct World {
    random: StdRng,
    client: Client,
    nodes: Vec<Node>,
    names: BTreeMap<Place, usize>,
    refusals: usize,
}

impl World {
    /// With the empty path for `top` itself.
    fn below(&self, top: usize) -> Vec<(String, usize)> {
        let entries = self.names.iter().filter(|((directory, _), _)| *directory == top);
        let lower = entries.flat_map(|((_, name), &node)| {
            self.below(node).into_iter().map(move |(path, node)| (format!("/{name}{path}"), node))
        });
        [(String::new(), top)].into_iter().chain(lower).collect()
    }

    fn picture(&self) -> Picture {
        let found = self.below(0).into_iter();
        picture_of(found.map(|(path, node)| (path, (node, self.nodes[node].contents.clone()))).collect())
    }

    async fn observe(&self, path: &str) -> Picture {
        let (mut found, mut ahead) =
            (BTreeMap::new(), vec![(String::new(), self.client.handle_at(path).await.unwrap())]);
        while let Some((path, handle)) = ahead.pop() {
            let stat = self.client.stat(&handle).await.unwrap();
            let xattr = self.client.at(&handle, GetXattrArgs(bytes("x"))).await.ok().map(|it| it.0.to_vec());
            let mut data = None;
            if stat.kind == FileType::Directory {
                for name in self.client.names(&handle).await {
                    ahead.push((format!("{path}/{name}"), self.client.lookup(&handle, &name).await.unwrap()));
                }
            } else {
                data = Some(self.client.contents(&handle).await.unwrap());
            }
            found.insert(path, (handle, Contents { data, mode: stat.mode, xattr }));
        }
        picture_of(found)
    }

    fn holds(&self, top: usize, node: usize) -> bool {
        self.below(top).iter().any(|&(_, other)| other == node)
    }

    fn totals(&self, top: usize) -> (u64, u64) {
        // The two tops have quotas on bytes, in which a file counts by any of its names.
        let counted = self.nodes.iter().enumerate().filter(|&(index, node)| match top < TOPS.len() {
            true => self.holds(top, index),
            false => node.link.is_some_and(|(directory, _)| self.holds(top, directory)),
        });
        let bytes = counted.map(|(_, node)| node.contents.data.as_ref().map_or(0, Vec::len) as u64).sum();
        (bytes, self.below(top).len() as u64 - 1)
    }

    fn pick(&mut self, is_directory: bool) -> Option<usize> {
        let mut nodes: Vec<_> =
            [0, 1].iter().flat_map(|&top| self.below(top)).map(|(_, node)| node).collect();
        nodes.retain(|&node| self.nodes[node].contents.data.is_none() == is_directory);
        nodes.get(self.random.random_range(0..nodes.len().max(1))).copied()
    }

    fn pick_place(&mut self) -> Place {
        (self.pick(true).unwrap(), NAMES[self.random.random_range(0..NAMES.len())])
    }

    fn handle(&self, node: usize) -> &FileHandle {
        &self.nodes[node].handle
    }

    /// Whether `count` more names in `directory` were allowed, as the quota demands.
    fn judge<T>(&mut self, outcome: &Result<T, Status>, directory: usize, count: u64) -> bool {
        let fits = count == 0 || !self.holds(0, directory) || self.totals(0).1 + count <= FILES_LIMIT;
        assert_eq!(outcome.as_ref().err(), (!fits).then_some(&Status::DQuot));
        self.refusals += usize::from(!fits);
        fits
    }

    fn add_name(&mut self, place: Place, node: usize) {
        self.names.insert(place, node);
        self.nodes[node].link = Some(place);
    }

    fn remove_name(&mut self, place: Place) {
        let Some(node) = self.names.remove(&place) else { return };
        if self.nodes[node].link == Some(place) {
            self.nodes[node].link = self.names.iter().find(|&(_, &other)| other == node).map(|(&it, _)| it);
        }
    }

    async fn make(&mut self, place @ (directory, name): Place) {
        let data = self.random.random_ratio(2, 3).then(Vec::new);
        let made = match data {
            None => self.client.mkdir(self.handle(directory), name).await,
            Some(_) => match self.client.open(self.handle(directory), creating(name, BOTH)).await {
                Ok(file) => self.client.close(&file).await.map(|()| file.handle),
                Err(status) => Err(status),
            },
        };
        if self.judge(&made, directory, 1) {
            let contents = Contents { mode: if data.is_some() { 0o666 } else { 0o777 }, data, xattr: None };
            self.nodes.push(Node { handle: made.unwrap(), contents, link: None });
            self.add_name(place, self.nodes.len() - 1);
        }
    }

    async fn rename(&mut self, from: Place, node: usize) {
        let to = self.pick_place();
        let is_file = |node: usize| self.nodes[node].contents.data.is_some();
        let victim = self.names.get(&to).copied();
        if self.holds(node, to.0) || victim.is_some_and(|it| it == node || !is_file(it) || !is_file(node)) {
            return;
        }
        let renamed = self.client.rename((self.handle(from.0), from.1), (self.handle(to.0), to.1)).await;
        let added = if self.holds(0, from.0) || victim.is_some() { 0 } else { self.below(node).len() as u64 };
        if self.judge(&renamed, to.0, added) {
            self.remove_name(to);
            self.remove_name(from);
            self.add_name(to, node);
        }
    }

    /// The server may wait for a snapshot's pause, or for a private copy, but not for long.
    async fn change(&mut self, node: usize) {
        let (handle, mut contents) = (self.handle(node).clone(), self.nodes[node].contents.clone());
        let (data, text) = (
            contents.data.as_mut().unwrap(),
            vec![self.random.random::<u8>(); self.random.random_range(1..9)],
        );
        let file = self.client.open(&handle, claiming(Claim::Fh, BOTH)).await.unwrap();
        match self.random.random_range(0..7) {
            0 => {
                contents.mode = 0o600 | self.random.random_range(0..64);
                self.client.chmod(&handle, contents.mode).await.unwrap();
            }
            1 => {
                let (name, value) = (bytes("x"), text.clone().into());
                self.client
                    .at(&handle, SetXattrArgs { mode: SetXattrMode::Either, name, value })
                    .await
                    .unwrap();
                contents.xattr = Some(text);
            }
            2 => {
                data.truncate(self.random.random_range(0..=data.len()));
                self.client.truncate(&file, data.len() as u64).await.unwrap();
            }
            _ => {
                let offset = self.random.random_range(0..=data.len());
                self.client.write(&file, offset as u64, &text).await.unwrap();
                data.splice(offset..data.len().min(offset + text.len()), text);
            }
        }
        self.client.close(&file).await.unwrap();
        self.client.stat(&handle).await.unwrap();
        self.nodes[node].contents = contents;
    }

    async fn step(&mut self) {
        let (place, file) = (self.pick_place(), self.pick(false));
        match (self.random.random_range(0..10), self.names.get(&place).copied(), file) {
            (0..4, _, Some(file)) => self.change(file).await,
            (4, None, Some(file)) => {
                let linked = self.client.link(self.handle(file), self.handle(place.0), place.1).await;
                if self.judge(&linked, place.0, 1) {
                    self.add_name(place, file);
                }
            }
            (_, None, _) => self.make(place).await,
            (..7, Some(node), _) if self.below(node).len() == 1 => {
                self.client.remove(self.handle(place.0), place.1).await.unwrap();
                self.remove_name(place);
            }
            (_, Some(node), _) => self.rename(place, node).await,
        }
    }

    async fn check_totals(&self, cluster: &Cluster) {
        for (top, top_path) in TOPS.iter().enumerate() {
            for (path, node) in
                self.below(top).into_iter().filter(|it| self.nodes[it.1].contents.data.is_none())
            {
                assert_eq!(
                    cluster.du(&format!("{top_path}{path}")).await,
                    self.totals(node),
                    "{top_path}{path}"
                );
            }
        }
    }

    async fn remove_tree(&self, top: &str) {
        for path in self.observe(top).await.keys().rev().map(|path| format!("{top}{path}")) {
            let (directory, name) = path.rsplit_once('/').unwrap();
            self.client.remove(&self.client.handle_at(directory).await.unwrap(), name).await.unwrap();
        }
    }
}

#[test]
fn snapshots_totals_and_quotas_agree_with_a_model() {
    let (overtaken, refusals) = (Cell::new(0), Cell::new(0));
    for_each_seed(3, async |seed| {
        let mut cluster = Cluster::committing(Commits::Periodic).await;
        let (client, mut nodes) = (Client::mount("client").await, Vec::new());
        for top in TOPS {
            let handle = client.mkdir(&client.root().await, &top[1..]).await.unwrap();
            nodes.push(Node {
                handle,
                contents: Contents { mode: 0o777, ..Contents::default() },
                link: None,
            });
        }
        cluster.set_quota("/in", Some(1 << 40), Some(FILES_LIMIT)).await;
        cluster.set_quota("/out", Some(1 << 40), None).await;
        let mut world =
            World { random: StdRng::seed_from_u64(seed), client, nodes, names: BTreeMap::new(), refusals: 0 };
        let mut taken = Vec::new();
        for name in (0..8).map(|round| format!("v{round}")) {
            for _ in 0..25 {
                world.step().await;
            }
            world.check_totals(&cluster).await;
            let (mut states, is_done) = (vec![world.picture()], Cell::new(false));
            let take = async { (cluster.snapshot(taking("/in", &name)).await.unwrap(), is_done.set(true)).0 };
            let work = async {
                while !is_done.get() {
                    world.step().await;
                    states.push(world.picture());
                }
            };
            let (report, ()) = tokio::join!(biased; take, work);
            let picture = world.observe(&format!("/in/.snapshot/{name}")).await;
            assert!(states.contains(&picture), "{picture:#?} is none of {states:#?}");
            assert_eq!(report.files as usize, picture.len() - 1);
            overtaken.set(overtaken.get() + usize::from(states.last() != Some(&picture)));
            taken.push((name, picture));
            if world.random.random_ratio(1, 3) {
                let (name, _) = taken.swap_remove(world.random.random_range(0..taken.len()));
                cluster.snapshot(deleting("/in", &name)).await.unwrap();
            }
            if world.random.random_ratio(1, 4) {
                cluster.restart().await;
                world.client.remount().await;
                cluster.grace_ends().await;
            }
        }
        world.check_totals(&cluster).await;
        assert_eq!((world.observe("/in").await, cluster.fsck().await), (world.picture(), Vec::new()));
        for (name, picture) in taken {
            assert_eq!(world.observe(&format!("/in/.snapshot/{name}")).await, picture);
            cluster.snapshot(cloning("/in", &name, "/clone")).await.unwrap();
            cluster.snapshot(deleting("/in", &name)).await.unwrap();
            assert_eq!(world.observe("/clone").await, picture);
            world.remove_tree("/clone").await;
        }
        for top in TOPS {
            world.remove_tree(top).await;
        }
        refusals.set(refusals.get() + world.refusals);
        world.client.unmount().await.unwrap();
        cluster.assert_empty().await;
        let server = cluster.server();
        assert_eq!(
            [
                server.row_count(LINKED_BYTES.all()).await,
                server.row_count(LINKED_FILES.all()).await,
                server.row_count(QUOTAS_BY_LINK.all()).await
            ],
            [0; 3]
        );
    });
    assert!(overtaken.get() > 0 && refusals.get() > 0, "no tree changed under its copy, or filled its quota");
}
