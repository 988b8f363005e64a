//! The words and rows of a sample, for the live screen and for one that is printed.

use fanfs_control::activity::{JobLoad, Load, NamedLoad, TopReport};
use fanfs_mds::user_name;

use crate::cli::output::{plain, table};
use crate::cli::watch::figures::{count, latency, percent, throughput};

const ROWS_PRINTED_MAX: usize = 10;
const NAMED_SERVERS_MAX: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Group {
    Client,
    User,
    Directory,
    Server,
}

impl Group {
    pub const ALL: [Self; 4] = [Self::Client, Self::User, Self::Directory, Self::Server];

    pub fn rows(self, report: &TopReport) -> &[NamedLoad] {
        match self {
            Self::Client => &report.clients,
            Self::User => &report.users,
            Self::Directory => &report.directories,
            Self::Server => &report.servers,
        }
    }

    /// The label for the row `name`: the host or user name if one is known, or else `name` itself.
    pub fn label(self, report: &TopReport, name: &str) -> String {
        let known = match self {
            Self::Client => report.hosts.get(name).cloned(),
            Self::User => name.parse().ok().and_then(user_name),
            Self::Directory | Self::Server => None,
        };
        plain(known.as_deref().unwrap_or(name))
    }

    pub fn heading(self) -> [String; 8] {
        let title = format!("{self:?}").to_uppercase();
        [&title[..], "READ", "WRITE", "DATA/s", "TAKES", "META/s", "TAKES", "BUSY"].map(String::from)
    }
}

pub fn cells(label: String, load: &Load) -> [String; 8] {
    [
        label,
        throughput(load.read_bytes_per_second),
        throughput(load.write_bytes_per_second),
        count(load.data_calls_per_second),
        latency(load.data_latency_ms),
        count(load.metadata_calls_per_second),
        latency(load.metadata_latency_ms),
        format!("{:.2}", load.busy),
    ]
}

pub fn describe_job(report: &TopReport, JobLoad { client, user, directory, load }: &JobLoad) -> String {
    let share = if report.total.busy > 0.0 { load.busy / report.total.busy } else { 0.0 };
    let (user, client) = (Group::User.label(report, user), Group::Client.label(report, client));
    format!("user {user} on {client} in {}, with {} of the servers' time", plain(directory), percent(share))
}

pub fn headline(report: &TopReport) -> String {
    match report.jobs.first() {
        Some(job) => format!("Busiest: {}", describe_job(report, job)),
        None => "No client has made a call.".into(),
    }
}

pub fn silence(TopReport { silent_servers: silent, .. }: &TopReport) -> Option<String> {
    let names = plain(&silent.get(..NAMED_SERVERS_MAX).unwrap_or(silent).join(", "));
    match silent.len() {
        0 => None,
        1..=NAMED_SERVERS_MAX => Some(format!("No figures from {names}; see `fanfs status`.")),
        all => {
            Some(format!("No figures from {names} and {} more; see `fanfs status`.", all - NAMED_SERVERS_MAX))
        }
    }
}

pub fn render(report: &TopReport) -> String {
    let mut rows = Vec::<[String; 8]>::new();
    for group in Group::ALL {
        let shown = group.rows(report).iter().take(ROWS_PRINTED_MAX);
        rows.extend([Default::default(), group.heading()]);
        rows.extend(shown.map(|row| cells(group.label(report, &row.name), &row.load)));
    }
    rows.extend([Default::default(), cells("total".into(), &report.total)]);
    let notes: String =
        [headline(report)].into_iter().chain(silence(report)).map(|line| line + "\n").collect();
    notes + &table(rows)
}
