//! The names that users' scripts, files and dashboards rely on. New ones may come, but none may go.

use std::collections::BTreeSet;
use std::fs;
use std::time::Instant;

use serde_json::{Value, json};

use crate::database::Database;
use crate::harness::{Home, PATIENCE, Process, fanfs, http_get};

const PINNED: &str = "tests/fixtures/names.txt";
/// Run with `--json`, in this order and again and again, in the folder of a cluster with one busy client.
const COMMANDS: &[&str] = &[
    "import $HOME/source /imported",
    "export /imported $HOME/exported",
    "info /imported/file",
    "stage /imported --to default",
    "wait /imported",
    "quota set /imported --bytes 1GiB",
    "quota list",
    "du /imported",
    "snapshot create /imported first",
    "snapshot list",
    "snapshot delete /imported first",
    "policy check $HOME/new.yaml",
    "status",
    "clients",
    "top --interval 1s",
    "scrub",
    "fsck",
    "undrain ds",
];

type Names = BTreeSet<String>;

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

/// Each section's keys, as the refusal of an unknown one lists them.
fn add_keys(names: &mut Names, home: &Home) {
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

fn add_fields(names: &mut Names, place: &str, value: &Value) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| add_fields(names, &format!("{place}[]"), item)),
        // Its keys are addresses.
        Value::Object(_) if place.ends_with(".hosts") => {}
        Value::Object(fields) => fields.iter().for_each(|(name, field)| {
            names.insert(format!("{place}.{name}"));
            add_fields(names, &format!("{place}.{name}"), field);
        }),
        _ => {}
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

/// Some fields and metrics appear only after a while, so it looks again until `is_enough`.
fn observe(mut is_enough: impl FnMut(&Names) -> bool) -> Names {
    let (home, database, mut names) = (Home::new(), Database::new(), Names::new());
    add_commands(&mut names, &[]);
    add_keys(&mut names, &home);

    let mut mds = home.metadata_server("mds");
    mds.config["mds"]["store"] = json!(database.url());
    mds.config["mds"]["exports"] =
        json!([{"path": "/", "clients": ["127.0.0.0/8"], "access": "rw", "secure": false}]);
    let ds = home.data_server("ds", &mds);
    let _running = (mds.start(), ds.start());
    let mut changed = mds.config.clone();
    changed["mds"]["policies"] = json!([{"path": "/", "copies": 2}]);
    fs::write(home.path("new.yaml"), changed.to_string()).unwrap();
    fs::create_dir(home.path("source")).unwrap();
    fs::write(home.path("source/file"), "text").unwrap();

    let bench = |options: &str| {
        Process::spawn(
            fanfs().args(["bench", &mds.listen.to_string(), "--size", "2MiB"]).args(options.split(' ')),
        )
    };
    let parse = |output: String| serde_json::from_str(&output).unwrap_or_else(|_| panic!("{output}"));
    add_fields(&mut names, "json bench ", &parse(bench("-w write --duration 10ms --json").succeeds()));
    let _client = bench("-w random-read --depth 1 --duration 1h");
    loop {
        for line in COMMANDS {
            let command: Vec<_> =
                line.split(' ').take_while(|word| word.chars().all(char::is_lowercase)).collect();
            let place = |word: &str| word.replace("$HOME/", home.path("").to_str().unwrap());
            let words: Vec<_> = line.split(' ').chain(["--json"]).map(place).collect();
            let output = mds.command(&words.iter().map(String::as_str).collect::<Vec<_>>()).succeeds();
            add_fields(&mut names, &format!("json {} ", command.join(" ")), &parse(output));
        }
        for node in [&mds, &ds] {
            add_metrics(&mut names, &http_get(node.admin, "/metrics").unwrap().1);
        }
        if is_enough(&names) {
            return names;
        }
    }
}

fn pinned() -> Names {
    fs::read_to_string(PINNED).unwrap().lines().map(str::to_owned).collect()
}

#[test]
fn no_pinned_name_has_gone() {
    let (pinned, began) = (pinned(), Instant::now());
    let found = observe(|found| pinned.is_subset(found) || began.elapsed() > PATIENCE);
    assert!(!pinned.is_empty());
    assert_eq!(pinned.difference(&found).collect::<Vec<_>>(), [""; 0], "users may rely on these");
}

#[test]
#[ignore = "adds this build's names to tests/fixtures/names.txt"]
fn pin_new_names() {
    let mut rounds_left = 0..1;
    let names = &pinned() | &observe(|_| rounds_left.next().is_none());
    fs::write(PINNED, names.iter().map(|name| format!("{name}\n")).collect::<String>()).unwrap();
}
