//! SIGHUP, and a data server's farewell.

use std::fs;

use fanfs_testkit::Database;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Home, Node, Process, fanfs, http_get, until};

/// Has a node reload, and returns what its log says of that.
fn reload(node: &Node, process: &Process) -> String {
    let before = process.log().len();
    node.write_config();
    process.signal(Signal::HUP);
    until("the node has reloaded", || process.log()[before..].contains("reloaded"));
    process.log().split_off(before)
}

#[track_caller]
fn accepts(node: &Node, process: &Process) {
    let verdict = reload(node, process);
    assert!(!verdict.contains("not reloaded") && !verdict.contains("need a restart"), "{verdict}");
    assert!(metrics(node).contains("fanfs_config_current 1"));
}

#[track_caller]
fn refuses(node: &Node, process: &Process, reason: &str) {
    let verdict = reload(node, process);
    assert!(verdict.contains("not reloaded") && verdict.contains(reason), "{verdict}");
    assert!(metrics(node).contains("fanfs_config_current 0"));
}

fn metrics(node: &Node) -> String {
    http_get(node.admin, "/metrics").unwrap().1
}

fn export(access: &str) -> Value {
    json!([{"path": "/", "clients": ["127.0.0.0/8"], "access": access, "secure": false}])
}

/// Writes files, and leaves them.
fn write_files(mds: &Node) -> Process {
    let options = format!("-w small-write --small-files 20 --duration 10ms --keep {}", rand::random::<u32>());
    Process::spawn(fanfs().args(["bench", &mds.listen.to_string()]).args(options.split(' ')))
}

#[test]
fn exports_change_and_a_bad_file_changes_nothing() {
    let home = Home::new();
    let mut mds = home.metadata_server("mds");
    mds.config["mds"]["exports"] = export("ro");
    let (process, _ds) = (mds.start(), home.data_server("ds", &mds).start());
    write_files(&mds).fails_with(&["RoFs"]);

    mds.config["mds"]["exports"] = export("rw");
    mds.config["mds"]["laese"] = json!("20s");
    refuses(&mds, &process, "did you mean `lease`?");
    write_files(&mds).fails_with(&["RoFs"]);

    mds.config["mds"].as_object_mut().unwrap().remove("laese");
    accepts(&mds, &process);
    write_files(&mds).succeeds();

    mds.config["mds"]["lease"] = json!("20s");
    mds.config["mds"]["exports"] = export("ro");
    assert!(reload(&mds, &process).contains("need a restart: mds.lease"));
    write_files(&mds).fails_with(&["RoFs"]);
}

#[test]
fn drives_come_and_go_unless_that_would_put_data_or_the_node_out_of_service() {
    let (home, other_home) = (Home::new(), Home::new());
    let mut mds = home.metadata_server("mds");
    mds.config["mds"]["exports"] = export("rw");
    let mut ds = home.data_server("ds", &mds);
    let (_mds, process) = (mds.start(), ds.start());
    write_files(&mds).succeeds();
    let await_drives = |wanted: usize| {
        until("the drives are up", || {
            let status = mds.status();
            let drives = status["nodes"][0]["drives"].as_array().unwrap();
            status["health"] == "ok" && drives.len() == wanted && drives.iter().all(|it| it["state"] == "up")
        });
    };

    let other = other_home.metadata_server("mds");
    let foreign = other_home.data_server("ds", &other);
    drop((other.start(), foreign.start()));
    fs::create_dir(home.path("new")).unwrap();
    ds.config["ds"]["drives"] = json!(["ds", foreign.directory]);
    refuses(&ds, &process, "belongs to another cluster");
    ds.config["ds"]["drives"] = json!(["new"]);
    refuses(&ds, &process, "still holds data");
    await_drives(1);

    ds.config["ds"]["drives"] = json!(["ds", "new"]);
    ds.config["ds"]["failure_domain"] = json!("rack-3");
    accepts(&ds, &process);
    await_drives(2);
    assert_eq!(mds.status()["nodes"][0]["failure_domain"], "rack-3");

    let old = ds.directory.to_str().unwrap().to_owned();
    mds.command(&["drain", "ds", "--drive", &old]).succeeds();
    ds.config["ds"]["drives"] = json!(["new"]);
    accepts(&ds, &process);
    mds.command(&["remove", "ds", "--drive", &old]).succeeds();
    await_drives(1);
    assert!(!metrics(&ds).contains(&format!("drive_bytes{{drive={old:?}")));
    // Its disk could be unmounted.
    until("the directory is free", || fs::File::open(&old).unwrap().try_lock().is_ok());
    mds.command(&["fsck"]).succeeds();
}

#[test]
fn the_secret_changes_in_three_steps_and_not_in_one() {
    let home = Home::new();
    fs::write(home.path("next"), "the next secret of a cluster under test").unwrap();
    let mut mds = home.metadata_server("mds");
    mds.config["mds"]["exports"] = export("rw");
    let ds = home.data_server("ds", &mds);
    let outsider = home.data_server("outsider", &mds);
    let mut nodes = [mds, ds].map(|node| (node.start(), node));

    nodes[0].1.config["secret_file"] = json!("next");
    refuses(&nodes[0].1, &nodes[0].0, "second_secret_file");
    for (own, second) in [("secret", Some("next")), ("next", Some("secret")), ("next", None)] {
        for index in [0, 1] {
            let (process, node) = &mut nodes[index];
            let keys = node.config.as_object_mut().unwrap();
            keys.insert("secret_file".into(), json!(own));
            keys.remove("second_secret_file");
            keys.extend(second.map(|second| ("second_secret_file".into(), json!(second))));
            accepts(node, process);
            write_files(&nodes[0].1).succeeds();
        }
    }
    outsider.spawn().fails_with(&["wrong secret"]);
    nodes[1].1.await_nodes(&["ds:up"]);
}

#[test]
fn a_standby_takes_over_with_what_it_has_reloaded() {
    let (home, database) = (Home::new(), Database::new());
    let [mut a, mut b] = ["a", "b"].map(|name| home.metadata_server(name));
    for node in [&mut a, &mut b] {
        node.config["mds"]["store"] = json!(database.url());
        node.config["mds"]["exports"] = export("ro");
    }
    let mut ds = home.data_server("ds", &a);
    ds.config["ds"]["join"] = json!([a.admin, b.admin]);
    let (running_a, running_b, _ds) = (a.start(), b.spawn(), ds.start());
    let await_differences = |wanted: Value| {
        until("status compares the two", || ds.status()["metadata_servers"][1]["differs_in"] == wanted);
    };

    a.config["mds"]["exports"] = export("rw");
    accepts(&a, &running_a);
    await_differences(json!(["exports"]));
    b.config["mds"]["exports"] = export("rw");
    accepts(&b, &running_b);
    await_differences(json!([]));

    running_a.stop_with(Signal::TERM);
    until("the standby is active", || b.is_ready());
    b.await_nodes(&["ds:up"]);
    write_files(&b).succeeds();
}

#[test]
fn a_data_server_that_stops_gives_up_its_lease() {
    let home = Home::new();
    let mds = home.metadata_server("mds");
    let process = mds.start();
    home.data_server("ds", &mds).start().stop_with(Signal::TERM);
    until("the metadata server has heard", || process.has_logged("a data server has stopped"));
    mds.await_nodes(&["ds:down"]);
}
