//! `fanfs bench` against a cluster, as a check of both. No rate is judged.

use serde_json::{Value, json};

use crate::harness::{Home, Process, fanfs};

#[test]
fn every_workload_runs_with_and_without_layouts_and_leaves_nothing_behind() {
    let home = Home::new();
    let mut mds = home.metadata_server("mds");
    mds.config["mds"]["exports"] =
        json!([{"path": "/", "clients": ["127.0.0.0/8"], "access": "rw", "secure": false}]);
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
