//! Against the harness's clients. Its data server keeps no usage, so the program's tests cover that part.

use std::sync::Arc;

use fanfs_control::activity::*;
use fanfs_control::{Link, NoHandler, Query, QueryReply};
use fanfs_rpc::net::memory::Network;
use fanfs_rpc::{Connection, Credential, NoService, Target};
use fanfs_xdr::nfs4::{LockType, Status};
use fanfs_xdr::{Encoder, nfs3};
use serde_json::{Value, json};

use crate::harness::*;

async fn ask(query: ActivityQuery) -> Result<Value, String> {
    let link = Link::connect(CONTROL_ADDRESS, &secret(), Arc::new(NoHandler)).await.unwrap();
    match link.call(&Query::Activity(query)).await.unwrap() {
        QueryReply::Json(json) => Ok(serde_json::from_slice(&json).unwrap()),
        QueryReply::Failed { reason } => Err(reason),
    }
}

fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[tokio::test(start_paused = true)]
async fn holdings_are_listed_with_locks_first_and_within_a_limit() {
    let (_cluster, a, _b) = (Cluster::start().await, Client::mount("a").await, Client::mount("b").await);
    let directory = a.mkdir(&a.root().await, "d").await.unwrap();
    for index in 0..20 {
        a.create(&format!("f{index}")).await;
    }
    let file = a.open(&directory, creating("locked", BOTH)).await.unwrap();
    a.at(&file.handle, locking(&file, "x", LockType::Read, 5, 10)).await.unwrap();
    a.remove(&a.root().await, "f0").await.unwrap();

    let clients = &ask(ActivityQuery::Clients).await.unwrap()["clients"];
    assert_eq!(
        ["name", "opens", "locks"].map(|it| column(clients, it)),
        [json!(["a", "b"]), json!([21, 0]), json!([1, 0])]
    );
    let held = ask(ActivityQuery::HeldBy("a".into())).await.unwrap();
    let (first, second) = (&held["holdings"][0], &held["holdings"][1]);
    assert_eq!((&first["path"], &first["range"]), (&json!("/d/locked"), &json!([5, 14])));
    assert_eq!((&second["path"], &held["omitted"]), (&Value::Null, &json!(22 - 16)));
    let holders = ask(ActivityQuery::HoldersOf(bytes("d/locked"))).await.unwrap();
    assert_eq!(column(&holders["holdings"], "kind"), json!(["lock", "open"]));
    assert!(ask(ActivityQuery::HoldersOf(bytes("d"))).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn eviction_fences_the_writer_and_frees_its_lock() {
    let (_cluster, a, b) = (Cluster::start().await, Client::mount("a").await, Client::mount("b").await);
    let (held, wanted) = (a.create("file").await, b.create("file").await);
    a.lock(&held, LockType::Write).await.unwrap();
    let segment = a.layout(&held, 0).await.unwrap();
    segment.write(0, b"kept").await.unwrap();

    assert!(ask(ActivityQuery::Evict("c".into())).await.unwrap_err().contains("no client"));
    assert!(ask(ActivityQuery::Evict("127.0.0.100".into())).await.unwrap_err().contains("names 2 clients"));
    assert_eq!(b.lock(&wanted, LockType::Write).await, Err(Status::Denied));
    assert_eq!(ask(ActivityQuery::Evict("a".into())).await.unwrap()["locks"], 1);
    assert_eq!(segment.write(0, b"late").await, Err(nfs3::Status::Stale));
    b.lock(&wanted, LockType::Write).await.unwrap();
    assert_eq!(b.read(&wanted, 0, 9).await.unwrap(), b"kept");
}

#[tokio::test(start_paused = true)]
async fn two_watchers_each_see_all_calls_by_user_and_directory() {
    let (_cluster, root) = (Cluster::start().await, Client::mount("a").await);
    let user = root.as_user(1000);
    let top = user.mkdir(&root.root().await, "sets").await.unwrap();
    let file = user.open(&user.mkdir(&top, "deep").await.unwrap(), creating("f", BOTH)).await.unwrap();
    let work = async {
        tokio::time::sleep(SECOND / 2).await;
        user.write(&file, 0, &[1; 4000]).await.unwrap();
    };
    let sample = |depth| ask(ActivityQuery::Sample { seconds: 2, depth });
    let (shallow, deep, ()) = tokio::join!(sample(1), sample(2), work);
    for (report, directory) in [(shallow.unwrap(), "/sets"), (deep.unwrap(), "/sets/deep")] {
        let report: TopReport = serde_json::from_value(report).unwrap();
        let job = report.jobs.iter().find(|job| job.user == "1000").unwrap();
        assert_eq!((&job.directory[..], &report.hosts[&job.client][..]), (directory, "a"));
        assert_eq!((job.load.write_bytes_per_second * report.seconds).round(), 4000.0);
        assert_eq!(report.silent_servers.len(), 1);
    }
    assert!(ask(ActivityQuery::Sample { seconds: 0, depth: 1 }).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn any_port_of_an_exported_machine_is_briefed_and_no_other_machine() {
    let (_cluster, client) = (Cluster::start().await, Client::mount("a").await);
    client.write(&client.create("f").await, 0, b"12345").await.unwrap();
    let brief = async |source: &str| {
        let stream = Network::current().unwrap().connect_from(source.parse().unwrap(), NFS_ADDRESS).unwrap();
        let (program, version, procedure) = (BRIEFING_PROGRAM, BRIEFING_VERSION, BRIEFING_PROCEDURE);
        let target = Target { program, version, procedure, credential: Credential::None };
        let reply =
            Connection::start(stream, NoService.into(), limits()).call(&target, Encoder::default()).await;
        reply.ok().map(|mut reply| reply.get::<Briefing>().unwrap())
    };
    let briefing = brief("127.0.0.100:40000").await.unwrap();
    assert_eq!((briefing.proxied_bytes, briefing.data_servers[0].address), (5, Some(address(2, 2050))));
    assert_eq!(brief("127.0.0.101:40000").await.unwrap().proxied_bytes, 0);
    assert_eq!(brief("127.0.1.1:700").await, None);
}
