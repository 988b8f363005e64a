//! From facts to findings and a verdict.

use super::readahead::ADVISED_KIB;
use super::report::{DataProbe, Facts, Finding, Operation, Reach, Report, Severity, Verdict};
use crate::cli::output::{quoted, size};
use crate::cli::watch::figures::{count, latency, percent};

const PROXIED_SHARE_MAX: f64 = 0.05;
const RESENT_SHARE_MAX: f64 = 0.01;
/// The fewest resent segments that count. A few on a quiet machine say nothing.
const RESENT_SEGMENTS_MIN: u64 = 10;
/// The slowest metadata call that passes. It is far above what NVMe and a local network take, even for a commit.
const METADATA_MS_MAX: f64 = 20.0;
const DATA_MS_MAX: f64 = 100.0;
/// The calls in flight, on average, from which a mount keeps jobs waiting. With fewer, none was for most of the time.
const WAITING_CALLS_MIN: f64 = 0.25;
const NCONNECT_MIN: u32 = 4;
const NCONNECT_ADVISED: u32 = 8;
const SERVERS_NAMED_MAX: usize = 5;
/// Mount options that cost a job its speed or its data.
const HARMFUL_OPTIONS: [(&str, &str); 5] = [
    ("soft", "fails a job's I/O when a server restarts"),
    ("softerr", "fails a job's I/O when a server restarts"),
    ("sync", "makes every write wait for the drives"),
    ("noac", "asks the server at every stat"),
    ("lookupcache=none", "asks the server for every name in every path"),
];

struct Diagnosis<'a> {
    facts: &'a Facts,
    findings: Vec<Finding>,
}

impl Diagnosis<'_> {
    fn add(&mut self, severity: Severity, check: &'static str, problem: String, fix: impl Into<String>) {
        self.findings.push(Finding { check, severity, problem, fix: fix.into() });
    }

    /// The advice to mount again. The first mount of a server decides its connections and its layout driver.
    fn remount(&self) -> String {
        let Facts { mount, source, nconnect, options, .. } = self.facts;
        let (mount, source, nconnect) = (quoted(mount), quoted(source), NCONNECT_ADVISED.max(*nconnect));
        let is_kept = |option: &&String| *option == "ro" || option.starts_with("port=");
        let kept: String = options.iter().filter(is_kept).map(|option| format!(",{option}")).collect();
        format!("umount {mount} && mount -t nfs -o vers=4.2,nconnect={nconnect}{kept} {source} {mount}")
    }

    fn named(&self, state: Reach) -> Option<String> {
        let names = self.facts.servers(state).take(SERVERS_NAMED_MAX).map(|server| match server.address {
            Some(address) => format!("{} ({address})", server.name),
            None => server.name.clone(),
        });
        let names = names.reduce(|list, name| format!("{list}, {name}"))?;
        Some(match self.facts.servers(state).count().saturating_sub(SERVERS_NAMED_MAX) {
            0 => names,
            more => format!("{names} and {more} more"),
        })
    }

    fn check_servers(&mut self) {
        let facts = self.facts;
        if let Some(error) = &facts.metadata_error {
            let problem = format!("The metadata server does not serve this mount: {error}.");
            let fix =
                "Run `fanfs status` on a server. If all is well there, check the network and the exports.";
            self.add(Severity::Fault, "metadata_server", problem, fix);
        } else if let Some(error) = &facts.briefing_error {
            let problem =
                format!("The data servers were not checked, as the server did not name them: {error}.");
            self.add(Severity::Warning, "briefing", problem, "Check that it is fanfs, of this version.");
        }
        if facts.in_grace {
            let problem = "The metadata server has just started, and holds new opens and locks back.".into();
            self.add(Severity::Warning, "grace", problem, "Wait for one lease at most.");
        }
        if let Some(names) = self.named(Reach::Unreachable) {
            let error =
                facts.servers(Reach::Unreachable).find_map(|server| server.error.clone()).unwrap_or_default();
            let problem = format!("This machine cannot reach data servers that are up: {names}: {error}.");
            let fix =
                "Open those TCP ports to this machine, or set `ds.advertise` to an address that it reaches.";
            self.add(Severity::Fault, "unreachable", problem, fix);
        }
        let fix = "Start them. `fanfs status` says whether data is at risk.";
        if facts.briefing_error.is_none()
            && facts.data_servers.iter().all(|server| server.state == Reach::Down)
        {
            self.add(Severity::Fault, "down", "No data server is up.".into(), fix);
        } else if let Some(names) = self.named(Reach::Down) {
            let problem = format!("Data servers are down, and files with no other copy wait: {names}.");
            self.add(Severity::Warning, "down", problem, fix);
        }
        if let DataProbe::Failed { error } = &facts.data_probe {
            let problem = format!("Writing and reading 1 MiB failed: {error}.");
            self.add(Severity::Fault, "probe", problem, "See `fanfs status`, and the directory's quota.");
        }
    }

    fn check_route(&mut self) {
        let Facts { layout_driver, now, since_mount, .. } = self.facts;
        let high = |share: Option<f64>| share.filter(|&share| share > PROXIED_SHARE_MAX).map(percent);
        if layout_driver.is_none() {
            let problem = "pNFS is off, so all data crosses the metadata server.".into();
            self.add(
                Severity::Fault,
                "pnfs",
                problem,
                format!("modprobe nfs_layout_flexfiles && {}", self.remount()),
            );
        } else if let Some(share) = high(now.proxied_share) {
            let problem = format!("Of the data, {share} crosses the metadata server.");
            let fix = "Make every data server reachable. Linux tries a failed one again after two minutes.";
            self.add(Severity::Fault, "proxied", problem, fix);
        } else if let Some(share) = high(since_mount.proxied_share) {
            let problem = format!("Since the mount, {share} of the data has crossed the metadata server.");
            self.add(
                Severity::Warning,
                "proxied",
                problem,
                "Look in `dmesg` for data servers that did not answer.",
            );
        }
    }

    fn check_network(&mut self) {
        let &Facts { ref now, tcp_segments_sent: sent, tcp_segments_resent: resent, .. } = self.facts;
        if now.retransmissions + now.timeouts > 0 {
            let problem = format!("Calls sent again: {}. Timed out: {}.", now.retransmissions, now.timeouts);
            let fix = "Connections are breaking. Look for restarts in the servers' logs, and for a firewall between.";
            self.add(Severity::Warning, "retransmissions", problem, fix);
        }
        let share = resent as f64 / (sent + resent).max(1) as f64;
        if resent >= RESENT_SEGMENTS_MIN && share > RESENT_SHARE_MAX {
            let problem = format!("This machine had to send {} of its TCP segments again.", percent(share));
            let fix = "Packets are lost. Look for drops in `ip -s link` and on the switch, and compare MTUs.";
            self.add(Severity::Warning, "packet_loss", problem, fix);
        }
        let is_slow = |operation: &&Operation| {
            operation.round_trip_ms > if operation.moves_data() { DATA_MS_MAX } else { METADATA_MS_MAX }
        };
        if let Some(Operation { name, round_trip_ms, .. }) = now.operations.iter().find(is_slow) {
            let problem =
                format!("{name} takes {} from sending to the reply.", latency(Some(*round_trip_ms)));
            let fix = "If `fanfs top` shows as much, it names who loads the servers. If not, the time goes in the network.";
            self.add(Severity::Warning, "latency", problem, fix);
        }
    }

    fn check_tuning(&mut self) {
        let facts = self.facts;
        for (option, harm) in
            HARMFUL_OPTIONS.iter().filter(|(option, _)| facts.options.iter().any(|it| it == option))
        {
            self.add(Severity::Warning, "options", format!("The option `{option}` {harm}."), self.remount());
        }
        if let Some(kib) = facts.readahead_kib.filter(|&kib| kib < ADVISED_KIB / 4) {
            let problem =
                format!("With {} of readahead, a stream waits for each read in turn.", size(kib << 10));
            self.add(
                Severity::Advice,
                "readahead",
                problem,
                format!("sudo fanfs doctor --fix {}", quoted(&facts.mount)),
            );
        }
        if facts.nconnect < NCONNECT_MIN {
            let problem = format!(
                "With nconnect={}, too few cores of each server work for this machine.",
                facts.nconnect
            );
            self.add(Severity::Advice, "nconnect", problem, self.remount());
        }
    }

    fn verdict(&self) -> (Verdict, String) {
        let Facts { now, seconds, busiest, .. } = self.facts;
        if self.findings.iter().any(|finding| finding.severity == Severity::Fault) {
            return (Verdict::Faulty, "Storage has a fault that slows or stops jobs here.".into());
        }
        let in_flight = now.operations.iter().map(Operation::total_ms).sum::<f64>() / 1e3 / seconds;
        match now.operations.first() {
            None if self.facts.servers(Reach::Down).next().is_some() => (
                Verdict::Idle,
                "No call ended meanwhile. Jobs may be waiting for a data server that is down.".into(),
            ),
            None => {
                (Verdict::Idle, "Nothing used the mount meanwhile, so storage keeps no job waiting.".into())
            }
            Some(_) if in_flight < WAITING_CALLS_MIN => {
                let share = percent(in_flight.max(0.01));
                (
                    Verdict::NotStorage,
                    format!("It is not storage: calls were under way for {share} of the time at most."),
                )
            }
            Some(most) => {
                let remedy = match most.moves_data() {
                    true => "More readers or writers at once help, unless the servers or the link are full.",
                    false => "Fewer, larger files or more loader workers help.",
                };
                let who =
                    if busiest.is_some() { "" } else { " `fanfs top` on a server shows who loads them." };
                let (calls, name) = (count(in_flight), &most.name);
                let summary = format!(
                    "Jobs here wait on storage: {calls} calls were under way on average, most of all {name}."
                );
                (Verdict::Waiting, format!("{summary} {remedy}{who}"))
            }
        }
    }
}

pub fn diagnose(facts: Facts) -> Report {
    let mut diagnosis = Diagnosis { facts: &facts, findings: Vec::new() };
    diagnosis.check_servers();
    diagnosis.check_route();
    diagnosis.check_network();
    diagnosis.check_tuning();
    let ((verdict, summary), mut findings) = (diagnosis.verdict(), diagnosis.findings);
    findings.sort_by_key(|finding| finding.severity);
    Report { verdict, summary, findings, facts }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::watch::doctor::report::ServerProbe;

    fn server(state: Reach) -> ServerProbe {
        ServerProbe { name: "a\x1b".into(), address: None, state, latency_ms: None, error: None }
    }

    fn calls(name: &str, calls: u64, milliseconds: f64) -> Vec<Operation> {
        vec![Operation { name: name.into(), calls, latency_ms: milliseconds, round_trip_ms: milliseconds }]
    }

    fn diagnosed(change: impl FnOnce(&mut Facts)) -> Report {
        let mut facts = Facts {
            mount: "/my data".into(),
            source: "mds:/".into(),
            layout_driver: Some("LAYOUT_FLEX_FILES".into()),
            nconnect: 8,
            readahead_kib: Some(ADVISED_KIB),
            data_servers: vec![server(Reach::Reachable)],
            seconds: 2.0,
            ..Facts::default()
        };
        change(&mut facts);
        diagnose(facts)
    }

    #[test]
    fn each_fault_has_its_finding_and_its_verdict() {
        use Verdict::*;
        type Change = fn(&mut Facts);
        let cases: [(Change, &[&str], Verdict); 17] = [
            (|_| {}, &[], Idle),
            (|facts| facts.now.operations = calls("READ", 100, 1.0), &[], NotStorage),
            (|facts| facts.now.operations = calls("OPEN", 9000, 1.0), &[], Waiting),
            (|facts| facts.now.operations = calls("OPEN", 90, 50.0), &["latency"], Waiting),
            (|facts| facts.layout_driver = None, &["pnfs"], Faulty),
            (|facts| facts.now.proxied_share = Some(0.3), &["proxied"], Faulty),
            (|facts| facts.since_mount.proxied_share = Some(0.3), &["proxied"], Idle),
            (|facts| facts.data_servers.push(server(Reach::Unreachable)), &["unreachable"], Faulty),
            (|facts| facts.data_servers.push(server(Reach::Down)), &["down"], Idle),
            (|facts| facts.data_servers.clear(), &["down"], Faulty),
            (|facts| facts.metadata_error = Some("no answer".into()), &["metadata_server"], Faulty),
            (|facts| facts.data_probe = DataProbe::Failed { error: "full".into() }, &["probe"], Faulty),
            (|facts| facts.now.retransmissions = 1, &["retransmissions"], Idle),
            (
                |facts| (facts.tcp_segments_sent, facts.tcp_segments_resent) = (900, 40),
                &["packet_loss"],
                Idle,
            ),
            (|facts| (facts.tcp_segments_sent, facts.tcp_segments_resent) = (9, 4), &[], Idle),
            (|facts| facts.options = vec!["soft".into()], &["options"], Idle),
            (
                |facts| (facts.nconnect, facts.readahead_kib) = (1, Some(128)),
                &["readahead", "nconnect"],
                Idle,
            ),
        ];
        for (change, checks, verdict) in cases {
            let report = diagnosed(change);
            let found: Vec<_> = report.findings.iter().map(|finding| finding.check).collect();
            assert_eq!((&found[..], report.verdict), (checks, verdict));
            assert!(!report.render().contains('\x1b'));
        }
    }

    #[test]
    fn a_fix_can_be_pasted_into_a_shell() {
        let report =
            diagnosed(|facts| (facts.nconnect, facts.options) = (1, vec!["ro".into(), "port=7".into()]));
        let expected = "umount '/my data' && mount -t nfs -o vers=4.2,nconnect=8,ro,port=7 mds:/ '/my data'";
        assert_eq!(report.findings[0].fix, expected);
    }
}
