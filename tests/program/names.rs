//! The names that users' scripts, files and dashboards rely on. New ones may come, but none may go.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use fanfs_testkit::Database;
use fanfs_testkit::fields::{DOCTOR, Names, PINNED, add_fields};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Home, Node, Process, TIMEOUT, fanfs, free_address, http_get, until};

/// The commands that run, in this order and again and again, on a cluster with one busy client.
const COMMANDS: &[(&str, &str)] = &[
    ("import", "@source /imported"),
    ("export", "/imported @exported"),
    ("info", "/imported/file"),
    ("source list", ""),
    ("stage", "/imported --to default"),
    ("wait", "/imported"),
    ("unstage", "/imported"),
    ("quota set", "/imported --bytes 1GiB"),
    ("quota list", ""),
    ("du", "/imported"),
    ("quota remove", "/imported"),
    ("snapshot create", "/imported first"),
    ("snapshot list", ""),
    ("snapshot delete", "/imported first"),
    ("policy check", "@new.yaml"),
    ("status", ""),
    ("clients", ""),
    ("top", "--interval 1s"),
    ("scrub", ""),
    ("fsck", ""),
    ("undrain", "ds"),
    ("source retire", "/imported"),
];
const BUSY_CLIENT: &str = "--size 2MiB -w random-read --depth 1 --duration 1h";

fn add_commands(names: &mut Names, words: &[&str]) {
    let help = Process::spawn(fanfs().args(words).arg("-h")).succeeds();
    let section = |title| {
        help.lines().skip_while(move |line| *line != title).skip(1).take_while(|line| !line.is_empty())
    };
    let command = ["fanfs"].iter().chain(words).copied().collect::<Vec<_>>().join(" ");
    names.insert(format!("command {command}"));
    for line in help.lines().filter(|line| line.trim_start().starts_with('-')) {
        let flags = line
            .split_whitespace()
            .take_while(|word| word.starts_with('-'))
            .map(|flag| flag.trim_end_matches([',', '.']));
        names.extend(
            flags
                .filter(|flag| !["-h", "--help"].contains(flag))
                .map(|flag| format!("command {command} {flag}")),
        );
    }
    for name in
        section("Commands:").filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help")
    {
        add_commands(names, &[words, &[name]].concat());
    }
}

/// Adds each section's keys, as the refusal of an unknown one lists them.
pub fn add_keys(names: &mut Names, home: &Home) {
    for (section, text) in [
        ("", "UNKNOWN"),
        ("mds.", "mds: UNKNOWN"),
        ("mds.exports[].", "mds: {store: s, exports: [UNKNOWN]}"),
        ("mds.policies[].", "mds: {store: s, policies: [UNKNOWN]}"),
        ("mds.buckets.*.", "mds: {store: s, buckets: {archive: UNKNOWN}}"),
        ("ds.", "ds: UNKNOWN"),
    ] {
        fs::write(home.path("keys.yaml"), text.replace("UNKNOWN", "{zzzzzzzzzz: 1}")).unwrap();
        let refusal = fanfs().args(["config", "check"]).arg(home.path("keys.yaml")).output().unwrap().stderr;
        let refusal = String::from_utf8(refusal).unwrap();
        let (_, keys) = refusal.split_once("the keys here are ").unwrap_or_else(|| panic!("{refusal}"));
        names.extend(keys.trim().split(", ").map(|key| format!("key {section}{key}")));
    }
}

fn add_metrics(names: &mut Names, page: &str) {
    for line in page.lines().filter(|line| line.starts_with("fanfs_")) {
        let (metric, labels) = line.split_once(['{', ' ']).unwrap();
        names.insert(format!("metric {metric}"));
        let labels = labels.split("\",").filter_map(|pair| pair.split_once("=\""));
        names.extend(labels.map(|(label, _)| format!("metric {metric} {label}")));
    }
}

struct Observer {
    names: Names,
    home: Home,
    mds: Node,
}

impl Observer {
    /// Notes the fields that the command prints. `@` stands for the scratch directory.
    fn run(&mut self, command: &str, arguments: &str) -> Value {
        let place = |word: &str| word.replace('@', self.home.path("").to_str().unwrap());
        let mut program = fanfs();
        program.args(command.split(' ')).args(arguments.split_whitespace().map(place)).arg("--json");
        let output = Process::spawn(program.env("FANFS_CONFIG", self.mds.write_config())).succeeds();
        let report = serde_json::from_str(&output).unwrap_or_else(|_| panic!("{output}"));
        add_fields(&mut self.names, &format!("json {command} "), &report);
        report
    }

    fn start_client(&self) -> Process {
        Process::spawn(fanfs().args(["bench", &self.mds.listen.to_string()]).args(BUSY_CLIENT.split(' ')))
    }

    /// Returns the client's id, once it has a file open for reading.
    fn await_reader(&mut self) -> String {
        let mut reader = None;
        until("a client reads", || {
            let clients = self.run("clients", "");
            let holder = clients["clients"].as_array().unwrap().iter().find(|client| client["layouts"] != 0);
            reader = holder.map(|client| client["id"].as_str().unwrap().to_owned());
            reader.clone().is_some_and(|id| self.run("clients show", &id)["holdings"][0]["write"] == false)
        });
        reader.unwrap()
    }

    /// Has a client be asked for its layouts on a data server that hangs.
    fn cause_a_callback(&mut self, ds: &Process) {
        let _client = self.start_client();
        self.await_reader();
        ds.signal(Signal::STOP);
        until("it has called back", || http_get(self.mds.admin, "/metrics").unwrap().1.contains("callbacks"));
        ds.signal(Signal::CONT);
        self.mds.await_nodes(&["ds:up"]);
    }

    /// Runs the commands that only a store in a directory has.
    fn lose_an_embedded_store(&mut self) {
        let mds = self.home.metadata_server("embedded");
        let (server, _ds) = (mds.start(), self.home.data_server("keeper", &mds).start());
        let config = format!("--config {}", mds.write_config().display());
        self.run("status", &config);
        until("the copy is counted", || {
            add_metrics(&mut self.names, &http_get(mds.admin, "/metrics").unwrap().1);
            self.names.contains("metric fanfs_mds_metadata_copies")
        });
        drop(server);
        fs::remove_dir_all(&mds.directory).unwrap();
        self.run("recover", &config);
    }

    /// Runs the commands that cannot be run twice. This leaves `ds` as the only data server.
    fn use_up_a_client_and_a_node(&mut self, ds: &Node) -> Process {
        let old = self.home.data_server("old", &self.mds).start();
        let _client = self.start_client();
        let id = self.await_reader();
        let held = self.run("clients show", &id);
        self.run("clients holding", held["holdings"][0]["path"].as_str().unwrap());

        let running = ds.start();
        self.run("drain", "old");
        self.run("clients evict", &id);
        drop(old);
        self.mds.await_nodes(&["ds:up", "old:down"]);
        self.run("remove", "old");

        self.run("snapshot create", "/ whole");
        self.run("snapshot clone", "/ whole /clone");
        self.run("backup", "@backup");
        let fresh = self.home.metadata_server("fresh").write_config();
        self.run("restore", &format!("@backup --config {}", fresh.display()));
        running
    }
}

/// Gives each of the two transfers something to warn of.
fn prepare_transfers(home: &Home) {
    for directory in ["source", "source/.zfs", "exported", "exported/own"] {
        fs::create_dir(home.path(directory)).unwrap();
    }
    fs::write(home.path("source/file"), "text").unwrap();
    fs::set_permissions(home.path("exported"), Permissions::from_mode(0o701)).unwrap();
}

/// Collects the names. Some fields and metrics appear only after a while, so it looks again until `is_enough`.
fn observe(mut is_enough: impl FnMut(&Names) -> bool) -> Names {
    let (home, database, mut names) = (Home::new(), Database::new(), Names::new());
    add_commands(&mut names, &[]);
    add_keys(&mut names, &home);

    let mut mds = home.metadata_server("mds");
    mds.config["mds"]["store"] = json!(database.url());
    mds.config["mds"]["exports"] =
        json!([{"path": "/", "clients": ["127.0.0.0/8"], "access": "rw", "secure": false}]);
    mds.config["mds"]["buckets"] =
        json!({"unused": {"url": "s3://bucket", "endpoint": format!("http://{}", free_address())}});
    let (ds, server) = (home.data_server("ds", &mds), mds.start());
    let mut changed = mds.config.clone();
    changed["mds"]["policies"] = json!([{"path": "/", "copies": 2}]);
    changed["ds"] = ds.config["ds"].clone();
    fs::write(home.path("new.yaml"), changed.to_string()).unwrap();
    prepare_transfers(&home);

    let mut observer = Observer { names, home, mds };
    observer.lose_an_embedded_store();
    let running = observer.use_up_a_client_and_a_node(&ds);
    observer.run("config check", "@new.yaml");
    for target in [observer.mds.listen.to_string(), "@".into()] {
        observer.run("bench", &format!("{target} -w retinanet --size 1 --once"));
    }
    observer.cause_a_callback(&running);
    server.signal(Signal::HUP);
    let _client = observer.start_client();
    loop {
        for (command, arguments) in COMMANDS {
            observer.run(command, arguments);
        }
        for node in [&observer.mds, &ds] {
            add_metrics(&mut observer.names, &http_get(node.admin, "/metrics").unwrap().1);
        }
        if is_enough(&observer.names) {
            return observer.names;
        }
    }
}

pub fn pinned() -> Names {
    fs::read_to_string(PINNED).unwrap().lines().map(str::to_owned).collect()
}

#[test]
fn no_pinned_name_has_gone() {
    let (mut pinned, began) = (pinned(), Instant::now());
    pinned.retain(|name| !name.starts_with(DOCTOR));
    let found = observe(|found| pinned.is_subset(found) || began.elapsed() > TIMEOUT);
    assert!(!pinned.is_empty());
    assert_eq!(pinned.difference(&found).collect::<Vec<_>>(), [""; 0], "users may rely on these");
}

#[test]
fn every_command_with_json_has_pinned_fields() {
    let (pinned, mut commands) = (pinned(), Names::new());
    add_commands(&mut commands, &[]);
    let with_json =
        commands.iter().filter_map(|name| name.strip_prefix("command fanfs ")?.strip_suffix(" --json"));
    let is_pinned = |command: &&str| {
        let starts = [".", "[]"].map(|top| format!("json {command} {top}"));
        pinned.iter().any(|name| starts.iter().any(|start| name.starts_with(start)))
    };
    let (covered, left_out): (Vec<_>, Vec<_>) = with_json.partition(is_pinned);
    assert!(!covered.is_empty() && left_out.is_empty(), "observe and pin {left_out:?}");
}

#[test]
#[ignore = "adds this build's names to tests/fixtures/names.txt"]
fn pin_new_names() {
    let mut rounds_left = 0..1;
    let names = &pinned() | &observe(|_| rounds_left.next().is_none());
    fs::write(PINNED, names.iter().map(|name| format!("{name}\n")).collect::<String>()).unwrap();
}
