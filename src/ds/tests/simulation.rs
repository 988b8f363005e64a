//! The whole server on disks and a network in memory.

use fanfs_control::{DriveCondition, LEASE, ListObjects, ListReply, Peers};
use fanfs_rpc::net::memory::Network;
use fanfs_xdr::Encoder;
use fanfs_xdr::nfs3::{Procedure, ReadArgs, ReadOk, Stability, WriteArgs, WriteOk};

use super::*;
use crate::disk::memory::Stall;
use crate::simulated::{MemoryDisk, SimulatedServer};

#[tokio::test(start_paused = true)]
async fn a_simulated_server_keeps_a_stable_write_through_a_power_cut_and_a_hang() {
    let _network = Network::install();
    let (mds, disks, peers) = (MockMds::start().await, [MemoryDisk::new(1)], Peers::new(LEASE));
    let address = SocketAddr::from(([127, 0, 0, 2], 2050));
    let (join, drives) = (vec![mds.address.to_string()], vec!["/drive".into()]);
    let ds = DsConfig {
        tier: Default::default(),
        listen: address,
        advertise: Vec::new(),
        join,
        drives,
        engine: Engine::Auto,
        failure_domain: None,
        local_clients: Vec::new(),
    };
    let config = Config { name: "node".into(), secret: secret(), admin: address, mds: None, ds: None };
    let start = async || {
        let server = SimulatedServer::start(&config, &ds, &disks, &Registry::new()).await.unwrap();
        until(|| server.is_ready()).await;
        server
    };
    let signed = || fanfs_xdr::Opaque(signed(handle(1, Rights::WRITE)).data.to_vec().into());

    let server = start().await;
    let (offset, stable) = (SEGMENT_BYTES, Stability::FileSync);
    let write = WriteArgs { handle: signed(), offset, count: 4, stable, data: "kept".into() };
    peers.call::<WriteOk>(address, Procedure::Write, Encoder::of(&write)).await.unwrap().0.unwrap();
    server.cut_power();

    let server = start().await;
    disks[0].state().stall = Stall::Everything;
    until(|| mds.script().reports[0].condition == DriveCondition::Failed).await;
    assert!(server.is_ready());
    disks[0].state().stall = Stall::Nothing;
    until(|| mds.script().reports[0].condition == DriveCondition::Healthy).await;
    let read = Encoder::of(&ReadArgs { handle: signed(), offset, count: 4 });
    assert_eq!(peers.call::<ReadOk>(address, Procedure::Read, read).await.unwrap().0.unwrap().data, "kept");
    let listing = mds.link().call(&ListObjects { drive: DriveId(0), cursor: None }).await.unwrap();
    let ListReply::Page(page) = listing else { panic!("{listing:?}") };
    assert_eq!((page.objects.len(), page.objects[0].object, page.next), (1, ObjectId(1), None));
    server.stop().await.unwrap();
}
