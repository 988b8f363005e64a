//! `config check`, `status`, `info` and the HTTP pages.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Home, Process, fanfs, http_get, is_empty, until};

#[test]
fn config_check_accepts_a_good_file_and_changes_nothing() {
    let home = Home::new();
    let mds = home.metadata_server("mds");
    for node in [&home.data_server("ds", &mds), &mds] {
        Process::spawn(fanfs().args(["config", "check"]).arg(node.write_config())).succeeds();
        assert!(is_empty(&node.directory));
    }
}

#[test]
fn config_check_shows_what_it_understood_but_no_secret() {
    let home = Home::new();
    let mut mds = home.metadata_server("mds");
    mds.config["mds"]["store"] = json!("postgresql://me:hunter2@127.0.0.1/fanfs");
    mds.config["mds"]["cache"] = json!("0.5 GB");
    let output =
        Process::spawn(fanfs().args(["config", "check", "--json"]).arg(mds.write_config())).succeeds();
    assert!(!output.contains("hunter2") && !output.contains("secret"), "{output}");
    let settings: Value = serde_json::from_str(&output).unwrap();
    let found =
        ["/mds/cache_bytes", "/mds/lease_seconds", "/mds/exports/0/root_squash", "/mds/policies/0", "/ds"];
    assert_eq!(
        json!(found.map(|place| settings.pointer(place).unwrap())),
        json!([512 << 20, 90, true, "{path: /, copies: 1}", null])
    );
}

#[test]
fn config_check_and_serve_name_the_file_the_line_the_cause_and_a_remedy() {
    let home = Home::new();
    let file = home.path("bad.yaml");
    for (last_line, cause, remedy) in [
        ("  laese: 90s", "unknown key \"laese\"", "did you mean `lease`?"),
        ("  store: again", "duplicate key \"store\"", "keep one"),
        ("  policies: [{path: /, stripe: big}]", "\"big\" is not a size", "64MiB"),
        ("  volume: second", "not supported yet", "remove"),
        ("ds: {drives: [absent]}", "does not exist", "mount the drive"),
    ] {
        fs::write(&file, format!("secret_file: secret\nmds:\n  store: store\n{last_line}\n")).unwrap();
        for command in [["config", "check"], ["serve", "--config"]] {
            Process::spawn(fanfs().args(command).arg(&file)).fails_with(&["bad.yaml: line 4", cause, remedy]);
        }
    }
    assert!(!home.path("store").exists());
    Process::spawn(fanfs().args(["config", "check"]).arg(home.path("absent.yaml")))
        .fails_with(&["absent.yaml"]);
}

#[test]
fn status_follows_a_node_down_and_up() {
    let home = Home::new();
    let mds = home.metadata_server("mds");
    let (first, second) = (home.data_server("a", &mds), home.data_server("b", &mds));
    let _running = [mds.start(), first.start()];
    let doomed = second.start();
    let status = mds.await_nodes(&["a:up", "b:up"]);
    assert_eq!((&status["health"], &status["nodes"][0]["used_bytes"]), (&json!("ok"), &json!(0)));

    drop(doomed);
    assert_eq!(mds.await_nodes(&["a:up", "b:down"])["health"], "degraded");
    until("the text says so too", || mds.command(&["status"]).succeeds().contains("degraded"));

    let _again = second.start();
    mds.await_nodes(&["a:up", "b:up"]);
    // A data server's file leads to the cluster too, and so does the environment.
    let answer = Process::spawn(fanfs().args(["status", "--json"]).env("FANFS_CONFIG", first.write_config()));
    assert_eq!(serde_json::from_str::<Value>(&answer.succeeds()).unwrap()["nodes"][1]["name"], "b");
}

#[test]
fn status_without_a_server_says_where_it_looked() {
    let home = Home::new();
    let mds = home.metadata_server("mds");
    mds.command(&["status"]).fails_with(&[&mds.admin.to_string()]);
}

#[test]
fn info_describes_the_root_and_refuses_what_is_not_there() {
    let home = Home::new();
    let mds = home.metadata_server("mds");
    let _running = mds.start();
    let root: Value = serde_json::from_str(&mds.command(&["info", "/", "--json"]).succeeds()).unwrap();
    assert_eq!((&root["kind"], &root["segments"]), (&json!("folder"), &json!([])));
    mds.command(&["info", "/absent", "--json"]).fails_with(&["/absent"]);
}

#[test]
fn every_node_shows_its_byte_counters_before_any_io() {
    let home = Home::new();
    let mds = home.metadata_server("mds");
    let ds = home.data_server("ds", &mds);
    let _running = [mds.start(), ds.start()];
    for (node, route) in [(&mds, "proxied"), (&ds, "direct")] {
        let (code, page) = http_get(node.admin, "/metrics").unwrap();
        assert_eq!(code, 200);
        for op in ["read", "write"] {
            let line = format!("fanfs_io_bytes_total{{op=\"{op}\",route=\"{route}\"}} 0");
            assert!(page.lines().any(|found| found == line), "no {line} in {page}");
        }
        assert_eq!(http_get(node.admin, "/other").unwrap().0, 404);
    }
}
