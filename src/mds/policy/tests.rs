//! Random changes to names, owners, tags and rules, against a plain model. The simulation has the tests that
//! need data.

use fanfs_layout::{Destination, Filter, NamespacePath, Patterns, Placement, Rule, Tier};
use fanfs_rt::rng::{one_in, pick, reseed, within};
use fanfs_xdr::List;
use fanfs_xdr::nfs4::*;
use tokio::time::sleep;

use super::lineage::DEPTH_MAX;
use crate::harness::*;
use crate::volume::ROOT;

const NAMES: [&str; 4] = ["a", "b", "c.pt", "d"];
const TAGS: &str = "fanfs.tags";

/// Each condition decides another setting.
fn rules(folder: &str) -> Vec<Rule> {
    let names = Patterns::new(List(vec!["*.pt".into()])).unwrap();
    let when = |filter| Rule { filter, ..Rule::default() };
    vec![
        Rule { path: NamespacePath::parse(folder.as_bytes()).unwrap(), copies: Some(3), ..Rule::default() },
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
    ruled_folder: &'static str,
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

    /// The path of a place, and whether a folder above it is hot.
    fn trace(&self, (folder, name): Place) -> (String, bool) {
        let folder = &self.nodes[folder];
        let (path, is_hot) = folder.newest.map(|above| self.trace(above)).unwrap_or_default();
        (format!("{path}/{name}"), is_hot || folder.is_hot)
    }

    fn wanted(&self, node: &Node, place: Place) -> Placement {
        let (path, is_hot) = self.trace(place);
        Placement {
            copies: if format!("{path}/").starts_with(&format!("{}/", self.ruled_folder)) { 3 } else { 2 },
            min_copies: if path.ends_with(".pt") { 2 } else { 1 },
            destination: Destination::Unset,
            cache: (is_hot || node.is_hot).then(Tier::default),
            writes_locally: node.uid == 7,
        }
    }

    /// The server decides whether a change is allowed.
    async fn change(&mut self, client: &Client) {
        let (node, place) = (self.any(|_| true), (self.any(|node| node.is_directory), pick(&NAMES)));
        let (handle, folder) = (self.nodes[node].handle.clone(), self.nodes[place.0].handle.clone());
        let is_free = client.lookup(&folder, place.1).await.is_err();
        match within(0..10) {
            0 if is_free => self.add(client.mkdir(&folder, place.1).await.unwrap(), true, Some(place)),
            1 | 2 if is_free => {
                let file = client.open(&folder, creating(place.1, BOTH)).await.unwrap();
                client.close(&file).await.unwrap();
                self.add(file.handle, false, Some(place));
            }
            3 | 4 if client.link(&handle, &folder, place.1).await.is_ok() => self.name(node, place),
            5 if client.remove(&folder, place.1).await.is_ok() => self.vacate(place),
            6 | 7 if node > 0 && !self.nodes[node].places.contains(&place) => {
                let old = pick(&self.nodes[node].places);
                if client.rename((&self.nodes[old.0].handle, old.1), (&folder, place.1)).await.is_ok() {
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
        until("the review has ended", || !cluster.server().lock().tables.is_reviewing().unwrap()).await;
        for node in self.nodes.iter().filter(|node| !node.is_directory && !node.places.is_empty()) {
            let path = self.trace(node.places[0]).0;
            let stored = placement(cluster, &path);
            let deciding = node.newest.map_or(node.places.clone(), |newest| vec![newest]);
            assert!(
                deciding.iter().any(|&place| self.wanted(node, place) == stored),
                "{path} has {stored:?}"
            );
        }
    }
}

fn placement(cluster: &Cluster, path: &str) -> Placement {
    let tables = &mut cluster.server().lock().tables;
    let file = tables.resolve(NamespacePath::parse(path.as_bytes()).unwrap().names()).unwrap().unwrap();
    tables.inode(file).unwrap().file().unwrap().placement.clone()
}

fn set_rules(cluster: &mut Cluster, folder: &str) {
    cluster.config.policies = rules(folder);
    cluster.server().transact(|core| core.set_policies(&cluster.config.policies)).0.unwrap();
}

#[test]
fn every_file_wants_what_the_rules_say_whatever_has_happened() {
    for_each_seed(8, async |seed| {
        reseed(seed);
        let mut cluster = Cluster::start().await;
        let client = Client::mount("one").await;
        let mut model = Model { nodes: Vec::new(), ruled_folder: "/a" };
        model.add(client.root().await, true, None);
        set_rules(&mut cluster, model.ruled_folder);
        for _ in 0..300 {
            model.change(&client).await;
            if one_in(40) {
                model.ruled_folder = pick(&["/a", "/b", "/a/d"]);
                set_rules(&mut cluster, model.ruled_folder);
            }
            if one_in(5) {
                model.assert_agrees(&cluster).await;
            }
        }
    });
}

#[tokio::test(start_paused = true)]
async fn the_review_of_a_large_folder_resumes_after_a_restart() {
    let mut cluster = Cluster::start().await;
    let client = Client::mount("one").await;
    let count = 2 * super::WORK_PER_TURN + 1;
    for number in 0..count {
        client.close(&client.create(&number.to_string()).await).await.unwrap();
    }
    set_rules(&mut cluster, "/");
    assert_eq!(cluster.server().transact(|core| core.sweep_folders()).0, Ok(true));
    cluster.restart().await;
    sleep(SECOND).await;
    assert!((0..count).all(|number| placement(&cluster, &number.to_string()).copies == 3));
}

#[tokio::test(start_paused = true)]
async fn too_many_tags_are_refused_and_the_old_ones_stay() {
    let cluster = Cluster::start().await;
    let client = Client::mount("one").await;
    let root = client.root().await;
    tag(&client, &root, "hot").await.unwrap();
    assert_eq!(tag(&client, &root, &"a,".repeat(513)).await, Err(Status::XattrTooBig));
    let core = &mut *cluster.server().lock();
    let root = core.tables.inode(ROOT).unwrap();
    assert_eq!(core.explain_policy(&root).unwrap().unwrap().tags, ["hot"]);
}

#[tokio::test(start_paused = true)]
async fn a_review_does_not_follow_a_path_without_end() {
    let mut cluster = Cluster::start().await;
    let client = Client::mount("one").await;
    set_rules(&mut cluster, "/a");
    let (mut folder, mut path, mut copies) = (client.root().await, String::new(), Vec::new());
    for depth in 1..=DEPTH_MAX {
        (folder, path) = (client.mkdir(&folder, "a").await.unwrap(), path + "/a");
        if depth + 1 >= DEPTH_MAX {
            client.open(&folder, creating("f", BOTH)).await.unwrap();
            copies.push(placement(&cluster, &format!("{path}/f")).copies);
        }
    }
    assert_eq!(copies, [3, Placement::default().copies]);
}
