//! What a run found, as a table or as JSON.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::Serialize;

use super::catalogue::Workload;

pub const UNOFFICIAL: &str = "These workloads are shaped like MLPerf Storage's, and are not official results. Unless --size is \
    several times the servers' memory, they show how fast the servers' caches are.";

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub subject: Subject,
    pub results: Vec<Measurement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Subject {
    Server {
        server: SocketAddr,
        clients: usize,
        connections: usize,
        /// The calls that the server allowed in flight, for each client.
        slots: u32,
    },
    Mount {
        mount: PathBuf,
    },
}

#[derive(Serialize)]
pub struct Measurement {
    pub workload: Workload,
    pub depth: u64,
    pub unit: &'static str,
    pub units: f64,
    pub seconds: f64,
    pub units_per_second: f64,
    pub p50_seconds: f64,
    pub p90_seconds: f64,
    pub p99_seconds: f64,
    pub p999_seconds: f64,
    /// The payload that went straight to or from data servers. Zero through a mount, which does not tell.
    pub direct_bytes: u64,
    pub client_cpu_seconds: f64,
    pub server_cpu_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub feeds: Option<Feeding>,
}

#[derive(Serialize)]
pub struct Feeding {
    pub gpus: f64,
    pub gpu: &'static str,
    pub busy_share: f64,
}

fn line([workload, depth, rate, unit, p50, p99, p999, client, server, route]: [&str; 10]) -> String {
    let line = format!(
        "{workload:<12}{depth:>6}{rate:>10} {unit:<10}{p50:>10}{p99:>10}{p999:>10}{client:>12}{server:>12}  {route}"
    );
    line.trim_end().to_owned()
}

pub fn heading() -> String {
    line([
        "workload",
        "depth",
        "rate",
        "",
        "p50 ms",
        "p99 ms",
        "p99.9 ms",
        "own CPU",
        "server CPU",
        "layouts",
    ])
}

impl Measurement {
    pub fn verdict(&self) -> Option<String> {
        let Feeding { gpus, gpu, busy_share } = self.feeds.as_ref()?;
        let (name, percent) = (self.workload.name(), busy_share * 100.0);
        Some(format!("{name}: enough to keep {gpus:.1} {gpu} GPUs {percent:.0}% busy."))
    }

    pub fn row(&self) -> String {
        let milliseconds = |seconds: f64| format!("{:.2}", seconds * 1e3);
        let load = |cpu_seconds: f64| format!("{:.0}%", cpu_seconds / self.seconds * 100.0);
        line([
            &self.workload.name(),
            &self.depth.to_string(),
            &format!("{:.0}", self.units_per_second),
            &format!("{}/s", self.unit),
            &milliseconds(self.p50_seconds),
            &milliseconds(self.p99_seconds),
            &milliseconds(self.p999_seconds),
            &load(self.client_cpu_seconds),
            &self.server_cpu_seconds.map_or("-".into(), load),
            if self.direct_bytes > 0 { "used" } else { "-" },
        ])
    }
}
