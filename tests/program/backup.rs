//! What `backup`, `restore` and `recover` report and refuse. `src/cli/tests/backup.rs` checks the data.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use fanfs_testkit::Database;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Home, Node, TIMEOUT, fanfs, is_empty};

#[test]
fn nothing_is_overwritten_and_a_damaged_backup_changes_nothing() {
    let home = Home::new();
    let (mds, fresh) = (home.metadata_server("mds"), home.metadata_server("fresh"));
    let (file, truncated) = (home.path("backup"), home.path("truncated"));
    let (file, truncated) = (file.to_str().unwrap(), truncated.to_str().unwrap());
    mds.command(&["backup", file]).fails_with(&[&mds.admin.to_string(), "no backup was made"]);
    mds.command(&["backup", file, "--offline"]).fails_with(&["is empty"]);

    let running = mds.start();
    mds.command(&["backup", file]).succeeds();
    assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);
    mds.command(&["backup", file]).fails_with(&["exists"]);
    running.stop_with(Signal::TERM);
    // The first finds a store that has never held anything.
    mds.command(&["restore", file]).succeeds();
    mds.command(&["restore", file]).fails_with(&["not empty"]);

    let bytes = fs::read(file).unwrap();
    fs::write(truncated, &bytes[..bytes.len() - 1]).unwrap();
    fresh.command(&["restore", truncated]).fails_with(&["incomplete"]);
    fresh.command(&["restore", file, "--check"]).succeeds();
    assert!(is_empty(&fresh.directory));
    let _still_works = mds.start();
}

#[test]
fn the_reports_of_one_backup_agree() {
    let home = Home::new();
    let (mds, fresh, file) =
        (home.metadata_server("mds"), home.metadata_server("fresh"), home.path("backup"));
    let report = |node: &Node, words: &[&str]| -> Value {
        let words = [words, &[file.to_str().unwrap(), "--json"]].concat();
        serde_json::from_str(&node.command(&words).succeeds()).unwrap()
    };
    let _running = mds.start();
    let mut made = report(&mds, &["backup"]);
    assert_eq!([&made["file"], &made["bytes"]], [&json!(file), &json!(file.metadata().unwrap().len())]);
    let taken_at = humantime::parse_rfc3339(made["taken_at"].as_str().unwrap()).unwrap();
    assert!(taken_at.elapsed().unwrap() < 2 * TIMEOUT);
    assert_eq!(report(&fresh, &["restore", "--check"]), made);
    (made["files"], made["dropped_cuts"]) = (mds.status()["files"].take(), json!(0));
    assert_eq!(report(&fresh, &["restore"]), made);
}

#[test]
fn one_machine_grows_into_a_cluster_and_back() {
    let (home, database) = (Home::new(), Database::new());
    let mut mds = home.metadata_server("mds");
    let ds = home.data_server("ds", &mds);
    let (mut running, _ds) = (mds.start(), ds.start());
    for (name, store) in [("first", database.url()), ("second", "directory".to_owned())] {
        let file = home.path(name);
        let file = file.to_str().unwrap();
        mds.command(&["backup", file, "--offline"]).fails_with(&["no backup was made"]);
        running.stop_with(Signal::TERM);
        mds.command(&["backup", file, "--offline"]).succeeds();
        mds.config["mds"]["store"] = json!(store);
        mds.command(&["restore", file]).succeeds();
        running = mds.start();
        mds.await_nodes(&["ds:up"]);
    }
}

#[test]
fn a_backup_goes_through_a_pipe() {
    let home = Home::new();
    let (mds, fresh) = (home.metadata_server("mds"), home.metadata_server("fresh"));
    let _running = mds.start();
    mds.command(&["backup", "-", "--json"]).fails_with(&["--json"]);
    let run = |node: &Node, command, input: Stdio| {
        let mut program = fanfs();
        program.args([command, "-", "--config"]).arg(node.write_config());
        program.stdin(input).stdout(Stdio::piped()).spawn().unwrap()
    };
    let mut backup = run(&mds, "backup", Stdio::null());
    let restore = run(&fresh, "restore", backup.stdout.take().unwrap().into()).wait_with_output().unwrap();
    assert!(backup.wait().unwrap().success() && restore.status.success());
    assert!(restore.stdout.starts_with(b"Restored 1 file or directory as of"));
}

#[test]
fn a_data_server_s_machine_takes_over_with_the_copy_on_its_own_drive() {
    let home = Home::new();
    let (mds, mut heir) = (home.metadata_server("mds"), home.metadata_server("heir"));
    let ds = home.data_server("ds", &mds);
    let running = (mds.start(), ds.start());
    assert_eq!(mds.status()["metadata_copy"]["node"], "ds");
    mds.command(&["recover"]).fails_with(&["stop the metadata server"]);
    drop(running);
    fs::remove_dir_all(&mds.directory).unwrap();
    mds.command(&["recover", "--timeout", "0s"]).fails_with(&["none has a copy"]);

    heir.admin = mds.admin;
    for (key, value) in [("name", json!("ds")), ("admin", json!(mds.admin)), ("ds", ds.config["ds"].clone())]
    {
        heir.config[key] = value;
    }
    heir.spawn().fails_with(&["fanfs recover"]);
    assert!(heir.command(&["recover"]).succeeds().contains("Mounted clients carry on"));
    let _running = heir.start();
    assert_eq!(heir.await_nodes(&["ds:up"])["metadata_copy"]["state"], "one_domain");
}
