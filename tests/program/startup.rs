//! Starting, stopping, and refusing to start.

use std::fs;
use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Home, Process, fanfs, free_address, http_get, is_empty, until};

#[test]
fn a_data_server_may_start_first_and_outlives_the_metadata_server() {
    let home = Home::new();
    let mds = home.metadata_server("mds");
    let ds = home.data_server("ds", &mds);
    let _ds = ds.spawn();
    until("the data server answers", || http_get(ds.admin, "/ready").is_some());
    assert_eq!(http_get(ds.admin, "/ready").unwrap().0, 503);

    for _ in 0..2 {
        let running = mds.start();
        until("the data server is ready", || ds.is_ready());
        mds.await_nodes(&["ds:up"]);
        drop(running);
        until("its lease lapses", || !ds.is_ready());
    }
}

#[test]
fn both_roles_in_one_process_stop_cleanly_on_a_signal() {
    let home = Home::new();
    let mut node = home.metadata_server("both");
    fs::create_dir(home.path("drive")).unwrap();
    node.config["ds"] = json!({"listen": free_address(), "drives": ["drive"]});
    for signal in [Signal::TERM, Signal::INT] {
        let running = node.start();
        node.await_nodes(&["both:up"]);
        running.stop_with(signal);
    }
}

#[test]
fn a_data_server_that_never_joined_stops_cleanly() {
    let home = Home::new();
    let ds = home.data_server("ds", &home.metadata_server("mds"));
    let running = ds.spawn();
    until("the data server answers", || http_get(ds.admin, "/ready").is_some());
    running.stop_with(Signal::TERM);
}

#[test]
fn a_port_in_use_is_named_and_nothing_is_written() {
    let home = Home::new();
    let (first, second) = (home.metadata_server("first"), home.metadata_server("second"));
    let ds = home.data_server("ds", &first);
    let attempts = [(&first, first.listen), (&second, second.admin), (&ds, ds.listen)]
        .map(|(node, address)| (TcpListener::bind(address).unwrap(), node.spawn(), node));
    for (holder, process, node) in attempts {
        process.fails_with(&[&holder.local_addr().unwrap().to_string(), "in use"]);
        assert!(is_empty(&node.directory));
    }
}

#[test]
fn a_quickstart_whose_port_is_in_use_leaves_no_directory() {
    let home = Home::new();
    let (address, directory) = (free_address(), home.path("volume"));
    let _holder = TcpListener::bind(address).unwrap();
    Process::spawn(fanfs().arg("serve").arg(&directory).args(["--listen", &address.to_string()]))
        .fails_with(&["in use"]);
    assert!(!directory.exists());
}

#[test]
fn a_directory_that_another_server_holds_is_refused() {
    let home = Home::new();
    let mds = home.metadata_server("held-store");
    let ds = home.data_server("held-drive", &mds);
    let _running = [mds.start(), ds.start()];

    let (mut second_mds, mut second_ds) = (home.metadata_server("mds"), home.data_server("ds", &mds));
    second_mds.config["mds"]["store"] = json!(mds.directory);
    second_ds.config["ds"]["drives"] = json!([ds.directory]);
    for (process, directory) in [(second_mds.spawn(), "held-store"), (second_ds.spawn(), "held-drive")] {
        process.fails_with(&[directory, "another"]);
    }
    mds.await_nodes(&["held-drive:up"]);
}

#[test]
fn a_wrong_secret_neither_joins_nor_commands() {
    let home = Home::new();
    let mds = home.metadata_server("mds");
    let _running = mds.start();
    let mut ds = home.data_server("ds", &mds);
    fs::write(home.path("other"), "the secret of some other cluster entirely").unwrap();
    ds.config["secret_file"] = json!("other");

    ds.spawn().fails_with(&["wrong secret"]);
    ds.command(&["status"]).fails_with(&["wrong secret"]);
    assert!(is_empty(&ds.directory));
    assert_eq!(mds.status()["nodes"], json!([]));
}

#[test]
fn an_unmounted_drive_is_refused_and_not_formatted() {
    let home = Home::new();
    let mds = home.metadata_server("mds");
    let ds = home.data_server("nvme0", &mds);
    let _running = mds.start();
    ds.start().stop_with(Signal::TERM);

    fs::rename(&ds.directory, home.path("unmounted")).unwrap();
    fs::create_dir(&ds.directory).unwrap();
    ds.spawn().fails_with(&["nvme0", " mount"]);
    assert!(is_empty(&ds.directory));

    fs::rename(home.path("unmounted"), &ds.directory).unwrap();
    let _again = ds.start();
    mds.await_nodes(&["nvme0:up"]);
}

#[test]
fn a_drive_of_another_cluster_is_refused() {
    let home = Home::new();
    let (mds, stranger) = (home.metadata_server("mds"), home.metadata_server("stranger"));
    let mut ds = home.data_server("nvme0", &mds);
    let _running = [mds.start(), stranger.start()];
    ds.start().stop_with(Signal::TERM);

    ds.config["ds"]["join"] = json!([stranger.admin]);
    ds.spawn().fails_with(&["nvme0"]);
    ds.config["ds"]["join"] = json!([mds.admin]);
    ds.start().stop_with(Signal::TERM);
}
