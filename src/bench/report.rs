//! What a run found, as a table or as JSON.

use std::net::SocketAddr;

use clap::ValueEnum;
use serde::Serialize;

use super::workloads::Workload;

#[derive(Serialize)]
pub struct Report {
    pub server: SocketAddr,
    pub connections: usize,
    /// The calls that the server allowed in flight.
    pub slots: u32,
    pub results: Vec<Measurement>,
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
    pub p99_seconds: f64,
    /// The payload that went straight to or from data servers.
    pub direct_bytes: u64,
    pub client_cpu_seconds: f64,
    pub server_cpu_seconds: Option<f64>,
}

impl Workload {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

fn line([workload, depth, rate, unit, p50, p99, client, server, route]: [&str; 9]) -> String {
    let line = format!(
        "{workload:<12}{depth:>6}{rate:>10} {unit:<10}{p50:>10}{p99:>10}{client:>12}{server:>12}  {route}"
    );
    line.trim_end().to_owned()
}

pub fn heading() -> String {
    line(["workload", "depth", "rate", "", "p50 ms", "p99 ms", "own CPU", "server CPU", "layouts"])
}

impl Measurement {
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
            &load(self.client_cpu_seconds),
            &self.server_cpu_seconds.map_or("-".into(), load),
            if self.direct_bytes > 0 { "used" } else { "-" },
        ])
    }
}
