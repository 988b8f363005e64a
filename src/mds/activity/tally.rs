//! Adds charges up, and reports the busiest jobs, clients, users, directories and servers.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fanfs_control::activity::{JobLoad, Load, NamedLoad, TopReport};
use fanfs_control::usage::Usage;
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;

/// Each list of a report has at most this many rows.
const ROWS_MAX: usize = 1000;
const JOBS_MAX: usize = 100;
const UNKNOWN_USER: &str = "(unknown)";

#[derive(Clone, Copy, Default)]
pub struct Sum {
    data: Usage,
    metadata: Usage,
}

impl Sum {
    pub fn of(usage: Usage, is_data: bool) -> Self {
        if is_data {
            Self { data: usage, ..Self::default() }
        } else {
            Self { metadata: usage, ..Self::default() }
        }
    }

    pub fn add(&mut self, other: &Self) {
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
pub struct Job {
    pub client: IpAddr,
    pub user: Option<u32>,
    pub directory: Arc<str>,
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
    pub depth: usize,
    /// Each directory's files are counted under this name.
    pub directories: HashMap<FileId, Arc<str>>,
    pub hosts: HashMap<IpAddr, Option<String>>,
    pub jobs: HashMap<Job, Sum>,
    pub servers: HashMap<String, Sum>,
    pub silent: BTreeSet<String>,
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
        for (job, sum) in &self.jobs {
            sums.entry(key(job)).or_default().add(sum);
        }
        sums
    }

    pub fn report(self, volume: String) -> TopReport {
        let jobs = busiest(self.jobs.iter().map(|(job, &sum)| (job, sum)), JOBS_MAX).into_iter();
        let jobs = jobs.map(|(job, sum)| JobLoad {
            client: job.client.to_string(),
            user: Job::user_name(job.user),
            directory: job.directory.to_string(),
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
            directories: self
                .rows(self.grouped(|job| job.directory.clone()), |directory| directory.to_string()),
            servers: self.rows(self.servers.clone(), |name| name),
            silent_servers: self.silent.into_iter().collect(),
        }
    }
}
