//! Random changes to names, owners, tags and rules, against a plain model. The simulation has the tests that
//! need data.

use fanfs_layout::{Destination, Filter, NamespacePath, Patterns, Placement, Rule, Settings, Tier};
use fanfs_rt::clock;
use fanfs_rt::rng::{one_in, pick, reseed, within};
use fanfs_xdr::List;
use fanfs_xdr::nfs4::*;
use tokio::time::sleep;

use crate::harness::*;
use crate::limits::{ANCESTORS_MAX, PAGE_ROWS};
use crate::namespace::{self, Caller, Changes, Name, NewFile, resolve};
use crate::schema::{Body, REVIEWS, ROOT};

const NAMES: [&str; 4] = ["a", "b", "c.pt", "d"];
const TAGS: &str = "fanfs.tags";

/// Each condition decides another setting.
fn rules(directory: &str) -> Vec<Rule> {
    let names = Patterns::new(List(vec!["*.pt".into()])).unwrap();
    let when = |filter| Rule { filter, ..Rule::default() };
    vec![
        Rule {
            path: NamespacePath::parse(directory.as_bytes()).unwrap(),
            copies: Some(3),
            ..Rule::default()
        },
        Rule { min_copies: Some(2), ..when(Filter { names, ..Filter::default() }) },
        Rule { writes_locally: Some(true), ..when(Filter { owners: List(vec![7]), ..Filter::default() }) },
        Rule {
            cache: Some(Some(Tier::default())),
            ..when(Filter { tags: List(vec!["hot".into()]), ..Filter::default() })
        },
    ]
}

async fn tag(client: &Client, handle: &FileHandle, value: &str) -> Result<(), Status> {
    let arguments = SetXattrArgs { mode: SetXattrMode::Either, name: bytes(TAGS), value: bytes(value) };
    client.at(handle, arguments).await.map(drop)
}

type Place = (usize, &'static str);

struct Node {
    handle: FileHandle,
    is_directory: bool,
    uid: u32,
    is_hot: bool,
    places: Vec<Place>,
    /// The name that decides, unless that has been removed. Then any may.
    newest: Option<Place>,
}

struct Model {
    nodes: Vec<Node>,
    ruled_directory: &'static str,
}

impl Model {
    fn add(&mut self, handle: FileHandle, is_directory: bool, newest: Option<Place>) {
        self.nodes.push(Node {
            handle,
            is_directory,
            uid: 0,
            is_hot: false,
            places: Vec::from_iter(newest),
            newest,
        });
    }

    fn any(&self, is_wanted: impl Fn(&Node) -> bool) -> usize {
        let alive = |&index: &usize| {
            index == 0 || !self.nodes[index].places.is_empty() && is_wanted(&self.nodes[index])
        };
        pick(&(0..self.nodes.len()).filter(alive).collect::<Vec<_>>())
    }

    fn vacate(&mut self, place: Place) {
        for node in &mut self.nodes {
            node.places.retain(|own| *own != place);
            node.newest.take_if(|newest| *newest == place);
        }
    }

    fn name(&mut self, node: usize, place: Place) {
        self.nodes[node].places.push(place);
        self.nodes[node].newest = Some(place);
    }

    /// Gives the path of a place, and whether a directory above it is hot.
    fn trace(&self, (directory, name): Place) -> (String, bool) {
        let directory = &self.nodes[directory];
        let (path, is_hot) = directory.newest.map(|above| self.trace(above)).unwrap_or_default();
        (format!("{path}/{name}"), is_hot || directory.is_hot)
    }

    fn wanted(&self, node: &Node, place: Place) -> Placement {
        let (path, is_hot) = self.trace(place);
        Placement {
            copies: if format!("{path}/").starts_with(&format!("{}/", self.ruled_directory)) { 3 } else { 2 },
            min_copies: if path.ends_with(".pt") { 2 } else { 1 },
            destination: Destination::Unset,
            cache: (is_hot || node.is_hot).then(Tier::default),
            writes_locally: node.uid == 7,
        }
    }

    /// The server decides whether a change is allowed.
    async fn change(&mut self, client: &Client) {
        let (node, place) = (self.any(|_| true), (self.any(|node| node.is_directory), pick(&NAMES)));
        let (handle, directory) = (self.nodes[node].handle.clone(), self.nodes[place.0].handle.clone());
        let is_free = client.lookup(&directory, place.1).await.is_err();
        match within(0..10) {
            0 if is_free => self.add(client.mkdir(&directory, place.1).await.unwrap(), true, Some(place)),
            1 | 2 if is_free => {
                let file = client.open(&directory, creating(place.1, BOTH)).await.unwrap();
                client.close(&file).await.unwrap();
                self.add(file.handle, false, Some(place));
            }
            3 | 4 if client.link(&handle, &directory, place.1).await.is_ok() => self.name(node, place),
            5 if client.remove(&directory, place.1).await.is_ok() => self.vacate(place),
            6 | 7 if node > 0 && !self.nodes[node].places.contains(&place) => {
                let old = pick(&self.nodes[node].places);
                if client.rename((&self.nodes[old.0].handle, old.1), (&directory, place.1)).await.is_ok() {
                    self.vacate(old);
                    self.vacate(place);
                    self.name(node, place);
                }
            }
            8 => {
                self.nodes[node].uid = pick(&[0, 7]);
                let attributes = attribute(Attribute::Owner, self.nodes[node].uid.to_string());
                client.at(&handle, SetAttrArgs { stateid: StateId::ANONYMOUS, attributes }).await.unwrap();
            }
            9 if self.nodes[node].is_hot => {
                client.at(&handle, RemoveXattrArgs(bytes(TAGS))).await.unwrap();
                self.nodes[node].is_hot = false;
            }
            9 => {
                let value = pick(&["big,hot", "hot", "hotter"]);
                tag(client, &handle, value).await.unwrap();
                self.nodes[node].is_hot = value != "hotter";
            }
            _ => {}
        }
    }

    async fn assert_agrees(&self, cluster: &Cluster) {
        review_ends(cluster).await;
        for node in self.nodes.iter().filter(|node| !node.is_directory && !node.places.is_empty()) {
            let path = self.trace(node.places[0]).0;
            let stored = placement(cluster, &path).await;
            let deciding = node.newest.map_or(node.places.clone(), |newest| vec![newest]);
            assert!(
                deciding.iter().any(|&place| self.wanted(node, place) == stored),
                "{path} has {stored:?}"
            );
        }
    }
}

async fn review_ends(cluster: &Cluster) {
    until("the review has ended", || cluster.fs().policies().pending_sweep().is_none()).await;
}

async fn placement(cluster: &Cluster, path: &str) -> Placement {
    let path = NamespacePath::parse(path.as_bytes()).unwrap();
    let file = cluster.transact(|tx| resolve(tx, path.names())).await.unwrap();
    cluster.transact(|tx| Ok(tx.inode(file)?.file()?.placement.clone())).await
}

async fn set_rules(cluster: &mut Cluster, directory: &str) {
    cluster.config.policies = rules(directory);
    cluster.transact(|tx| tx.fs().policies().set_rules(tx, &cluster.config.policies)).await;
}

#[test]
fn every_file_wants_what_the_rules_say_whatever_has_happened() {
    for_each_seed(8, async |seed| {
        reseed(seed);
        let mut cluster = Cluster::start().await;
        let client = Client::mount("one").await;
        let mut model = Model { nodes: Vec::new(), ruled_directory: "/a" };
        model.add(client.root().await, true, None);
        set_rules(&mut cluster, model.ruled_directory).await;
        for _ in 0..300 {
            model.change(&client).await;
            if one_in(40) {
                model.ruled_directory = pick(&["/a", "/b", "/a/d"]);
                set_rules(&mut cluster, model.ruled_directory).await;
            }
            if one_in(5) {
                model.assert_agrees(&cluster).await;
            }
        }
    });
}

#[tokio::test(start_paused = true)]
async fn the_review_of_a_large_directory_resumes_after_a_restart() {
    let mut cluster = Cluster::committing(Commits::Periodic).await;
    let client = Client::mount("one").await;
    let count = 2 * PAGE_ROWS + 1;
    for number in 0..count {
        client.close(&client.create(&number.to_string()).await).await.unwrap();
    }
    set_rules(&mut cluster, "/").await;
    // The second page is reviewed once the first is durable, and the crash comes before the third.
    while cluster.fs().attempt(|tx| tx.get(&REVIEWS.at(ROOT))).await.unwrap().unwrap().after.0
        < 2 * PAGE_ROWS as u64
    {
        sleep(SECOND / 100).await;
    }
    cluster.restart().await;
    sleep(SECOND).await;
    for number in 0..count {
        assert_eq!(placement(&cluster, &number.to_string()).await.copies, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn too_many_tags_are_refused_and_the_old_ones_stay() {
    let cluster = Cluster::start().await;
    let client = Client::mount("one").await;
    let root = client.root().await;
    tag(&client, &root, "hot").await.unwrap();
    assert_eq!(tag(&client, &root, &"a,".repeat(513)).await, Err(Status::XattrTooBig));
    let explain = cluster.transact(|tx| {
        let root = tx.inode(ROOT)?;
        tx.fs().policies().in_force().explain(tx, &root)
    });
    assert_eq!(explain.await.unwrap().tags, ["hot"]);
}

#[tokio::test(start_paused = true)]
async fn a_review_does_not_follow_a_path_without_end() {
    let mut cluster = Cluster::start().await;
    // A client gets this deep only by moving directories.
    let make = async |directory, name: &str, body: Body| {
        let (caller, name) = (Caller { uid: 0, gid: 0, groups: Vec::new() }, Name::new(bytes(name)).unwrap());
        let attributes = Changes::default();
        let new = || NewFile { name: &name, body: body.clone(), attributes: &attributes };
        cluster.transact(|tx| namespace::create(tx, &caller, directory, new(), clock::now())).await.0
    };
    let (mut directory, mut files) = (ROOT, Vec::new());
    for depth in 1..=ANCESTORS_MAX {
        directory = make(directory, "a", Body::empty_directory(directory)).await;
        if depth + 1 >= ANCESTORS_MAX {
            files.push(make(directory, "f", Body::empty_file(Settings::default(), None)).await);
        }
    }
    set_rules(&mut cluster, "/a").await;
    review_ends(&cluster).await;
    let mut copies = Vec::new();
    for file in files {
        copies.push(cluster.transact(|tx| Ok(tx.inode(file)?.file()?.placement.copies)).await);
    }
    assert_eq!(copies, [3, Placement::default().copies]);
}
