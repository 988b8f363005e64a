//! Finds the user and the folder behind each charge, and adds charges up.
//!
//! A data server knows only the client's address and the file. The user is whoever asked for that client's layout.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fanfs_control::activity::{JobLoad, Load, NamedLoad, TopReport};
use fanfs_control::usage::{Charge, Source, Usage};
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use fanfs_xdr::nfs4::ClientId;
use hashlink::LruCache;
use tokio::task::yield_now;

use super::sampler::Frame;
use super::{PAGE_FILES, path_text};
use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;

/// About 20 MiB, and a second's worth of small files.
const RETURNED_LAYOUTS_MAX: usize = 1 << 18;
/// In each list of a report.
const ROWS_MAX: usize = 1000;
const JOBS_MAX: usize = 100;
const METADATA_SERVER: &str = "(metadata)";
const UNKNOWN_USER: &str = "(unknown)";
const NO_FILE: &str = "(no file)";
const DELETED: &str = "(deleted)";

/// The users of the layouts that have been returned while somebody watched.
#[derive(Default)]
pub struct ActivityState(Option<LruCache<(IpAddr, FileId), u32>>);

impl MetadataServer {
    /// A small file is closed long before its data server is asked.
    pub(crate) fn before_layout_return(&self, core: &mut Core, from: (ClientId, IpAddr), file: FileId) {
        if !self.sampler.recorder.is_on() {
            core.activity.0 = None;
        } else if let Some(user) = core.state.layout_user(from.0, file) {
            core.activity
                .0
                .get_or_insert_with(|| LruCache::new(RETURNED_LAYOUTS_MAX))
                .insert((from.1, file), user);
        }
    }

    pub(super) async fn attribute(&self, frame: &Frame, tally: &mut Tally) {
        tally.time += frame.ended_at - frame.began_at;
        let clients = self.lock().state.clients_by_address();
        let mut servers = vec![(None, Some(&frame.own))];
        servers.extend(frame.data_servers.iter().map(|(name, charges)| (Some(&name[..]), charges.as_ref())));
        for (node, charges) in servers {
            let name = node.unwrap_or(METADATA_SERVER);
            let Some(charges) = charges else {
                tally.silent.insert(name.to_owned());
                continue;
            };
            let mut sum = Sum::default();
            for page in charges.chunks(PAGE_FILES) {
                let _ = self.transact(|core| {
                    for Charge { source, usage } in page {
                        let clients = clients.get(&source.client).map_or(&[][..], |ids| ids);
                        let job = tally.identify(core, source, clients, node.is_some());
                        let part = Sum::of(*usage, node.is_some());
                        tally.jobs.entry(job).or_default().add(&part);
                        sum.add(&part);
                    }
                    Ok::<_, FsError>(())
                });
                yield_now().await;
            }
            tally.servers.entry(name.to_owned()).or_default().add(&sum);
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Sum {
    data: Usage,
    metadata: Usage,
}

impl Sum {
    fn of(usage: Usage, is_data: bool) -> Self {
        if is_data {
            Self { data: usage, ..Self::default() }
        } else {
            Self { metadata: usage, ..Self::default() }
        }
    }

    fn add(&mut self, other: &Self) {
        self.data += other.data;
        self.metadata += other.metadata;
    }

    fn both(&self) -> Usage {
        let mut both = self.data;
        both += self.metadata;
        both
    }

    fn load(&self, time: Duration) -> Load {
        let (both, rate) = (self.both(), |count: u64| count as f64 / time.as_secs_f64());
        let latency =
            |usage: Usage| (usage.calls > 0).then(|| usage.microseconds as f64 / usage.calls as f64 / 1e3);
        Load {
            read_bytes_per_second: rate(both.read_bytes),
            write_bytes_per_second: rate(both.write_bytes),
            data_calls_per_second: rate(self.data.calls),
            data_latency_ms: latency(self.data),
            metadata_calls_per_second: rate(self.metadata.calls),
            metadata_latency_ms: latency(self.metadata),
            busy: rate(both.microseconds) / 1e6,
        }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Job {
    client: IpAddr,
    user: Option<u32>,
    folder: Arc<str>,
}

impl Job {
    fn user_name(user: Option<u32>) -> String {
        user.map_or(UNKNOWN_USER.to_owned(), |uid| uid.to_string())
    }
}

/// One watcher's sums. They grow no further than its frames do.
#[derive(Default)]
pub struct Tally {
    pub time: Duration,
    depth: usize,
    /// The name under which each folder's files are counted.
    folders: HashMap<FileId, Arc<str>>,
    hosts: HashMap<IpAddr, Option<String>>,
    jobs: HashMap<Job, Sum>,
    servers: HashMap<String, Sum>,
    silent: BTreeSet<String>,
}

fn busiest<K: Ord>(sums: impl IntoIterator<Item = (K, Sum)>, count: usize) -> Vec<(K, Sum)> {
    let mut sums: Vec<_> = sums.into_iter().collect();
    let work = |sum: &Sum| (sum.both().microseconds, sum.both().calls);
    sums.sort_unstable_by(|a, b| work(&b.1).cmp(&work(&a.1)).then(a.0.cmp(&b.0)));
    sums.truncate(count);
    sums
}

impl Tally {
    pub fn new(depth: usize) -> Self {
        Self { depth, ..Self::default() }
    }

    fn folder_of(&mut self, core: &mut Core, file: FileId) -> Option<Arc<str>> {
        let inode = core.tables.inode(file).ok()?;
        let folder = if inode.is_directory() { file } else { inode.home?.folder };
        if !self.folders.contains_key(&folder) {
            self.folders.insert(folder, path_text(&mut core.tables, folder, self.depth)?.into());
        }
        self.folders.get(&folder).cloned()
    }

    fn identify(&mut self, core: &mut Core, source: &Source, clients: &[ClientId], is_data: bool) -> Job {
        let Source { client, mut user, file } = *source;
        self.hosts.entry(client).or_insert_with(|| core.state.host_name(*clients.first()?));
        let Some(file) = file else { return Job { client, user, folder: NO_FILE.into() } };
        if is_data {
            let holder = clients.iter().find_map(|&id| core.state.layout_user(id, file));
            user = holder.or_else(|| core.activity.0.as_ref()?.peek(&(client, file)).copied());
        }
        Job { client, user, folder: self.folder_of(core, file).unwrap_or_else(|| DELETED.into()) }
    }

    fn rows<K: Ord>(
        &self,
        sums: impl IntoIterator<Item = (K, Sum)>,
        name: impl Fn(K) -> String,
    ) -> Vec<NamedLoad> {
        let rows = busiest(sums, ROWS_MAX).into_iter();
        rows.map(|(key, sum)| NamedLoad { name: name(key), load: sum.load(self.time) }).collect()
    }

    fn grouped<K: Hash + Eq>(&self, key: impl Fn(&Job) -> K) -> HashMap<K, Sum> {
        let mut sums = HashMap::<K, Sum>::default();
        self.jobs.iter().for_each(|(job, sum)| sums.entry(key(job)).or_default().add(sum));
        sums
    }

    pub fn report(self, volume: String) -> TopReport {
        let jobs = busiest(self.jobs.iter().map(|(job, &sum)| (job, sum)), JOBS_MAX).into_iter();
        let jobs = jobs.map(|(job, sum)| JobLoad {
            client: job.client.to_string(),
            user: Job::user_name(job.user),
            directory: job.folder.to_string(),
            load: sum.load(self.time),
        });
        let clients = self.rows(self.grouped(|job| job.client), |address| address.to_string());
        let host = |row: &NamedLoad| {
            Some((row.name.clone(), self.hosts.get(&row.name.parse::<IpAddr>().ok()?)?.clone()?))
        };
        TopReport {
            volume,
            seconds: self.time.as_secs_f64(),
            total: self.grouped(|_| ()).remove(&()).unwrap_or_default().load(self.time),
            jobs: jobs.collect(),
            hosts: clients.iter().filter_map(host).collect::<BTreeMap<_, _>>(),
            clients,
            users: self.rows(self.grouped(|job| job.user), Job::user_name),
            directories: self.rows(self.grouped(|job| job.folder.clone()), |folder| folder.to_string()),
            servers: self.rows(self.servers.clone(), |name| name),
            silent_servers: self.silent.into_iter().collect(),
        }
    }
}
