//! What was found, as `--json` gives it, and as text.

use std::net::SocketAddr;

use serde::Serialize;

use crate::cli::output::{headed, plain, size, table, word};
use crate::cli::watch::figures::{count, latency, percent, throughput};

const OPERATIONS_SHOWN_MAX: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Reach {
    Reachable,
    /// The data server serves the cluster, but does not answer this machine.
    Unreachable,
    Down,
}

#[derive(Clone, Debug, Serialize)]
pub struct ServerProbe {
    pub name: String,
    pub address: Option<SocketAddr>,
    pub state: Reach,
    pub latency_ms: Option<f64>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "lowercase", tag = "outcome")]
pub enum DataProbe {
    /// The probe was not asked for, is not possible in this directory, or is bound to hang.
    #[default]
    Skipped,
    Done {
        write_ms: f64,
        read_ms: f64,
    },
    Failed {
        error: String,
    },
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Operation {
    pub name: String,
    pub calls: u64,
    /// The mean latency, with the time in this machine's queues.
    pub latency_ms: f64,
    pub round_trip_ms: f64,
}

impl Operation {
    pub fn total_ms(&self) -> f64 {
        self.calls as f64 * self.latency_ms
    }

    pub fn moves_data(&self) -> bool {
        matches!(&self.name[..], "READ" | "READ_PLUS" | "WRITE" | "COMMIT")
    }
}

/// What the mount has done over some time.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Traffic {
    pub read_bytes: u64,
    pub write_bytes: u64,
    /// The share of the bytes that went through the metadata server. It is `None` if there were none, or the server did
    /// not say.
    pub proxied_share: Option<f64>,
    pub retransmissions: u64,
    pub timeouts: u64,
    /// The operations. Those that took the most time come first.
    pub operations: Vec<Operation>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Facts {
    pub mount: String,
    pub source: String,
    pub version: String,
    pub options: Vec<String>,
    pub layout_driver: Option<String>,
    /// Whether any call has been made with a layout.
    pub layouts_used: bool,
    pub nconnect: u32,
    pub readahead_kib: Option<u64>,
    /// The rule that `--fix` has installed.
    pub installed: Option<String>,
    pub metadata_latency_ms: Option<f64>,
    pub metadata_error: Option<String>,
    /// Why the metadata server has not named its data servers.
    pub briefing_error: Option<String>,
    pub in_grace: bool,
    pub data_servers: Vec<ServerProbe>,
    pub data_probe: DataProbe,
    /// How long `now` was watched.
    pub seconds: f64,
    pub now: Traffic,
    pub since_mount: Traffic,
    /// The TCP segments that the whole machine sent while it was watched.
    pub tcp_segments_sent: u64,
    pub tcp_segments_resent: u64,
    /// The jobs with the most of the servers' time, in words. They are known only with the cluster's secret.
    pub busiest: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Fault,
    Warning,
    Advice,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub severity: Severity,
    pub problem: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Faulty,
    Waiting,
    NotStorage,
    Idle,
}

#[derive(Serialize)]
pub struct Report {
    pub verdict: Verdict,
    pub summary: String,
    /// The findings, the gravest first.
    pub findings: Vec<Finding>,
    #[serde(flatten)]
    pub facts: Facts,
}

impl Facts {
    pub fn servers(&self, state: Reach) -> impl Iterator<Item = &ServerProbe> {
        self.data_servers.iter().filter(move |server| server.state == state)
    }

    fn describe_servers(&self) -> String {
        if self.briefing_error.is_some() {
            return "unknown".into();
        }
        let text =
            format!("{} of {} answer", self.servers(Reach::Reachable).count(), self.data_servers.len());
        let answered = self.data_servers.iter().filter_map(|server| Some((server.latency_ms?, &server.name)));
        match answered.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((time, name)) => format!("{text}; the slowest, {name}, in {}", latency(Some(time))),
            None => text,
        }
    }

    fn overview(&self) -> String {
        let (now, ever) = (&self.now, &self.since_mount);
        let pnfs = match &self.layout_driver {
            None => "off",
            Some(_) if self.layouts_used => "in use",
            Some(_) => "on, but no data has used it yet",
        };
        let [proxied_now, proxied_ever] = [now, ever].map(|traffic| traffic.proxied_share.map(percent));
        let [read, write] =
            [now.read_bytes, now.write_bytes].map(|bytes| throughput(bytes as f64 / self.seconds));
        let probe = match &self.data_probe {
            DataProbe::Skipped => "not tried".into(),
            DataProbe::Done { write_ms, read_ms } => {
                format!("written in {}, read in {}", latency(Some(*write_ms)), latency(Some(*read_ms)))
            }
            DataProbe::Failed { error } => error.clone(),
        };
        let proxied = match (proxied_now, proxied_ever) {
            (Some(now), Some(ever)) => format!("{now} of the bytes now, {ever} since the mount"),
            (None, Some(ever)) => format!("{ever} of the bytes since the mount"),
            (_, None) => "unknown".into(),
        };
        let metadata = self.metadata_error.clone();
        let rows = [
            ("mount", format!("{} from {}, NFS {}", self.mount, self.source, self.version)),
            ("pNFS", pnfs.into()),
            ("proxied", proxied),
            (
                "metadata server",
                metadata.unwrap_or_else(|| format!("answers in {}", latency(self.metadata_latency_ms))),
            ),
            ("data servers", self.describe_servers()),
            ("1 MiB probe", probe),
            (
                "retransmitted",
                format!("{} calls now, {} since the mount", now.retransmissions, ever.retransmissions),
            ),
            ("nconnect", self.nconnect.to_string()),
            ("readahead", self.readahead_kib.map_or("unknown".into(), |kib| size(kib << 10))),
            ("throughput", format!("{read} read, {write} written")),
        ];
        table(rows.map(|(title, text)| [title.into(), text]))
    }

    fn latencies(&self) -> String {
        let (period, traffic) = if self.now.operations.is_empty() {
            ("SINCE THE MOUNT", &self.since_mount)
        } else {
            ("NOW", &self.now)
        };
        let all_ms = traffic.operations.iter().map(Operation::total_ms).sum::<f64>().max(1.0);
        let rows = traffic.operations.iter().take(OPERATIONS_SHOWN_MAX).map(|operation| {
            [
                operation.name.clone(),
                if operation.calls < 10 {
                    operation.calls.to_string()
                } else {
                    count(operation.calls as f64)
                },
                latency(Some(operation.latency_ms)),
                latency(Some(operation.round_trip_ms)),
                percent(operation.total_ms() / all_ms),
            ]
        });
        headed([period, "CALLS", "EACH", "ROUND TRIP", "OF THE TIME"], rows)
    }
}

impl Report {
    pub fn render(&self) -> String {
        let mut text = format!("{}\n{}\n", self.facts.overview(), self.facts.latencies());
        text.extend(self.facts.busiest.iter().flatten().map(|job| format!("busy: {job}\n")));
        text.extend(self.facts.installed.iter().map(|rule| format!("installed: {rule}\n")));
        if !text.ends_with("\n\n") {
            text.push('\n');
        }
        text += &format!("verdict: {}\n", plain(&self.summary));
        for Finding { severity, problem, fix, .. } in &self.findings {
            text += &format!("{}: {}\n    fix: {}\n", word(severity), plain(problem), plain(fix));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use fanfs_testkit::fields::{DOCTOR, Names, PINNED, add_fields};

    use super::*;

    #[test]
    fn its_fields_are_the_pinned_ones() {
        let mut found = Names::new();
        for data_probe in
            [DataProbe::Done { write_ms: 1.0, read_ms: 1.0 }, DataProbe::Failed { error: "full".into() }]
        {
            let now = Traffic { operations: vec![Operation::default()], ..Traffic::default() };
            let server = ServerProbe {
                name: "a".into(),
                address: None,
                state: Reach::Down,
                latency_ms: None,
                error: None,
            };
            let facts = Facts {
                data_probe,
                data_servers: vec![server],
                since_mount: now.clone(),
                now,
                ..Facts::default()
            };
            let report = crate::cli::watch::doctor::diagnosis::diagnose(facts);
            add_fields(&mut found, DOCTOR, &serde_json::to_value(report).unwrap());
        }
        let text = std::fs::read_to_string(PINNED).unwrap();
        let pinned: Names = text.lines().filter(|name| name.starts_with(DOCTOR)).map(String::from).collect();
        assert_eq!(Vec::from_iter(pinned.difference(&found)), [""; 0], "users may rely on these");
        assert_eq!(Vec::from_iter(found.difference(&pinned)), [""; 0], "add these to {PINNED}");
    }
}
