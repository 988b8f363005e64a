//! `fanfs bench` against a cluster, as a check of both. No rate is judged.

use serde_json::{Value, json};

use crate::harness::{Home, Node, Process, fanfs};

/// A server that takes any source port, as the generator may lack the right to a privileged one.
fn open_server(home: &Home) -> Node {
    let mut mds = home.metadata_server("mds");
    mds.config["mds"]["exports"] =
        json!([{"path": "/", "clients": ["127.0.0.0/8"], "access": "rw", "secure": false}]);
    mds
}

#[test]
fn every_workload_runs_with_and_without_layouts_and_leaves_nothing_behind() {
    let home = Home::new();
    let mut mds = open_server(&home);
    mds.config["mds"]["policies"] = json!([{"path": "/", "stripe": "2MiB"}]);
    let _servers = (mds.start(), home.data_server("ds", &mds).start());

    for (route, uses_layouts) in [(None, true), (Some("--no-layouts"), false)] {
        let sizes = ["--size", "5MiB", "--small-files", "10", "--files", "300", "--duration", "10ms"];
        let mut bench = fanfs();
        bench.args(["bench", "--json", &mds.listen.to_string()]).args(sizes).args(route);
        let report: Value = serde_json::from_str(&Process::spawn(&mut bench).succeeds()).unwrap();

        let results = report["results"].as_array().unwrap();
        let result = |name: &str| results.iter().find(|result| result["workload"] == name).unwrap();
        for (name, units) in [("write", 5.0), ("small-write", 10.0), ("create", 300.0), ("remove", 300.0)] {
            assert_eq!(result(name)["units"], units, "{name}");
        }
        for name in ["read", "random-read", "small-read", "stat", "list"] {
            assert!(result(name)["units"].as_f64().unwrap() >= 1.0, "{name}");
        }
        assert_eq!(result("write")["direct_bytes"], if uses_layouts { 5 << 20 } else { 0 });
        assert_eq!(mds.status()["files"], 1, "only the root is left");
    }
}

fn bench(target: &str, options: &str) -> Value {
    let mut bench = fanfs();
    bench.args(["bench", "--json", target, "--duration", "10ms"]).args(options.split(' '));
    serde_json::from_str(&Process::spawn(&mut bench).succeeds()).unwrap()
}

#[test]
fn training_workloads_say_how_many_gpus_they_feed_from_files_that_were_kept() {
    let home = Home::new();
    let mds = open_server(&home);
    let _servers = (mds.start(), home.data_server("ds", &mds).start());
    let options =
        "--keep set --size 6MiB --clients 3 --ranks 2 --once --duration 1h -w cosmoflow,retinanet,checkpoint";
    let (first, again) = (bench(&mds.listen.to_string(), options), bench(&mds.listen.to_string(), options));
    for report in [first, again] {
        let [cosmoflow, retinanet, checkpoint] = [0, 1, 2].map(|index| &report["results"][index]);
        assert_eq!((&cosmoflow["direct_bytes"], &retinanet["units"]), (&json!(2 * 2_800_000), &json!(19.0)));
        assert_eq!((&checkpoint["units"], &checkpoint["feeds"]), (&json!(6.0), &Value::Null));
        let fed = retinanet["units_per_second"].as_f64().unwrap() / (505.0 * 0.85);
        assert!((retinanet["feeds"]["gpus"].as_f64().unwrap() / fed - 1.0).abs() < 1e-6);
        assert!(report["note"].as_str().unwrap().contains("not official"));
    }
}

#[test]
fn a_mounted_directory_is_measured_and_left_as_it_was() {
    let directory = tempfile::tempdir().unwrap();
    let report = bench(directory.path().to_str().unwrap(), "--size 3000001 --small-files 5 --files 50");
    assert_eq!(report["results"].as_array().unwrap().len(), 9);
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 0);
}
