//! Metadata servers that share a PostgreSQL store.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use fanfs_testkit::Database;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Home, Node, Process, connect, fanfs, http_get, until};

fn sharing(home: &Home, name: &str, database: &Database) -> Node {
    let mut node = home.metadata_server(name);
    node.config["mds"]["store"] = json!(database.url());
    node
}

/// Waits until `status` lists exactly these, each as `name:state`, and returns that report.
fn await_servers(asker: &Node, wanted: &[&str]) -> Value {
    let mut status = Value::Null;
    until(&format!("the metadata servers are {wanted:?}"), || {
        status = asker.status();
        let brief = |server: &Value| format!("{}:{}", server["name"], server["state"]).replace('"', "");
        status["metadata_servers"].as_array().unwrap().iter().map(brief).eq(wanted.iter().copied())
    });
    status
}

fn metric(node: &Node, name: &str) -> Option<u64> {
    let page = http_get(node.admin, "/metrics")?.1;
    page.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
}

/// Sends a COMPOUND without operations, which needs nothing from the database.
fn send_compound(stream: &mut TcpStream) {
    let words: [u32; 14] = [1 << 31 | 52, 7, 0, 2, 100_003, 4, 1, 0, 0, 0, 0, 0, 2, 0];
    stream.write_all(words.map(u32::to_be_bytes).as_flattened()).unwrap();
}

#[test]
fn a_standby_takes_over_and_the_data_servers_follow() {
    let (home, database) = (Home::new(), Database::new());
    let (a, mut b) = (sharing(&home, "a", &database), sharing(&home, "b", &database));
    b.config["mds"]["policies"] = json!([{"path": "/", "stripe": "8MiB"}]);
    let mut ds = home.data_server("ds", &a);
    ds.config["ds"]["join"] = json!([b.admin, a.admin]);
    let (running_a, running_b, _ds) = (a.start(), b.spawn(), ds.start());

    let status = await_servers(&ds, &["a:active", "b:standby"]);
    assert_eq!(status["metadata_servers"][1]["differs_in"], json!(["policies"]));
    assert!(status["warnings"].to_string().contains("has other policies"), "{status}");
    assert!(!b.is_ready() && connect(b.listen).is_err());
    assert_eq!(metric(&b, "fanfs_mds_active"), Some(0));
    // The standby's own file leads to the active one too.
    await_servers(&b, &["a:active", "b:standby"]);

    drop(running_a);
    until("the standby is active", || b.is_ready());
    b.await_nodes(&["ds:up"]);
    await_servers(&ds, &["b:active", "a:down"]);
    // So does the file of the server that is gone.
    await_servers(&a, &["b:active", "a:down"]);

    let _again = a.spawn();
    await_servers(&ds, &["b:active", "a:standby"]);
    running_b.stop_with(Signal::TERM);
    until("the first is active again", || a.is_ready());
    a.await_nodes(&["ds:up"]);
}

#[test]
fn a_leader_that_wakes_from_a_pause_answers_nobody_and_stands_by() {
    let (home, database) = (Home::new(), Database::new());
    let (a, b) = (sharing(&home, "a", &database), sharing(&home, "b", &database));
    let mut ds = home.data_server("ds", &a);
    ds.config["ds"]["join"] = json!([a.admin, b.admin]);
    let (running_a, running_b, _ds) = (a.start(), b.spawn(), ds.start());
    let mut client = connect(a.listen).unwrap();
    send_compound(&mut client);
    let mut reply = [0; 40];
    client.read_exact(&mut reply).unwrap();
    assert_eq!(reply[..4], (1 << 31 | 36_u32).to_be_bytes());

    running_a.signal(Signal::STOP);
    until("the standby is active", || b.is_ready());
    b.await_nodes(&["ds:up"]);
    send_compound(&mut client);
    running_a.signal(Signal::CONT);
    assert!(!a.is_ready());
    let answer = client.read(&mut reply).map_err(|error| error.kind());
    assert!(matches!(answer, Ok(0) | Err(ErrorKind::ConnectionReset)), "{answer:?}");
    await_servers(&b, &["b:active", "a:standby"]);

    running_b.stop_with(Signal::TERM);
    until("it leads again, in the same process", || a.is_ready());
    a.await_nodes(&["ds:up"]);
}

#[test]
fn a_crash_of_the_database_pauses_a_client_and_fails_none_of_its_calls() {
    let (home, database) = (Home::new(), Database::new());
    let mut mds = sharing(&home, "mds", &database);
    mds.config["mds"]["exports"] =
        json!([{"path": "/", "clients": ["127.0.0.0/8"], "access": "rw", "secure": false}]);
    let ds = home.data_server("ds", &mds);
    database.crash();
    let running = mds.spawn();
    until("it waits for the database", || running.has_logged("waiting for the database"));
    assert_eq!(mds.status()["health"], "down");
    database.start();
    let _ds = ds.start();

    // It keeps no state over a lost connection, and checks all that it reads.
    let work = ["--workloads=small-write,small-read,create,remove", "--small-files=200", "--files=500"];
    let address = mds.listen.to_string();
    let bench = Process::spawn(fanfs().args(["bench", &address, "--duration=10ms", "--depth=4"]).args(work));
    until("the client is at work", || metric(&mds, "fanfs_store_commits_total") > Some(20));
    database.crash();
    until("the leases lapse", || !mds.is_ready() && !ds.is_ready());
    database.start();
    bench.succeeds();
    assert_eq!(mds.await_nodes(&["ds:up"])["files"], 1);

    database.crash();
    running.stop_with(Signal::TERM);
}

#[test]
fn a_mistake_in_the_url_stops_the_server() {
    let (home, database) = (Home::new(), Database::new());
    let mut mds = home.metadata_server("mds");
    mds.config["mds"]["store"] = json!(format!("{}_absent", database.url()));
    mds.spawn().fails_with(&["postgres_absent", "does not exist"]);
}
