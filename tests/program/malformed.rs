//! Bad bytes on a port, or none at all, cost the sender its connections at most. Others go on.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::process::Command;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use socket2::{Domain, Socket, Type};

use crate::harness::{Home, Node, Process, connect, until};

const LAST_FRAGMENT: u32 = 1 << 31;
const NFS_PROGRAM: u32 = 100_003;

// RFC 5531 section 9.
const SUCCESS: u32 = 0;
const PROG_UNAVAIL: u32 = 1;
const PROG_MISMATCH: u32 = 2;
const PROC_UNAVAIL: u32 = 3;

/// Runs `check` on the metadata server and on a data server, with the NFS version of each. A connection
/// made beforehand must still work afterwards.
fn on_both_servers(check: impl Fn(&Node, &Process, u32)) {
    let home = Home::new();
    let mds = home.metadata_server("mds");
    let ds = home.data_server("ds", &mds);
    for (node, process, version) in &[(&mds, mds.start(), 4), (&ds, ds.start(), 3)] {
        let mut bystander = connect(node.listen).unwrap();
        check(node, process, *version);
        assert_eq!(call(&mut bystander, NFS_PROGRAM, *version, 0), SUCCESS);
        mds.await_nodes(&["ds:up"]);
    }
}

/// A call with AUTH_SYS credentials for root.
fn record(program: u32, version: u32, procedure: u32, arguments: &[u32]) -> Vec<u8> {
    let header = [7, 0, 2, program, version, procedure, 1, 20, 0, 0, 0, 0, 0, 0, 0];
    let mark = LAST_FRAGMENT | (4 * (header.len() + arguments.len())) as u32;
    [mark].iter().chain(&header).chain(arguments).flat_map(|word| word.to_be_bytes()).collect()
}

/// Makes a call, and returns the reply's `accept_stat`.
fn call(stream: &mut TcpStream, program: u32, version: u32, procedure: u32) -> u32 {
    stream.write_all(&record(program, version, procedure, &[])).unwrap();
    let mut mark = [0; 4];
    stream.read_exact(&mut mark).unwrap();
    let mut reply = vec![0; (u32::from_be_bytes(mark) & !LAST_FRAGMENT) as usize];
    stream.read_exact(&mut reply).unwrap();
    let words: Vec<_> = reply.as_chunks().0.iter().copied().map(u32::from_be_bytes).collect();
    assert_eq!(words[..5], [7, 1, 0, 0, 0], "an accepted reply with no verifier");
    words[5]
}

fn await_close(mut stream: TcpStream) {
    if let Err(error) = stream.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
}

fn send_and_hang_up(address: SocketAddr, bytes: &[u8]) {
    let mut stream = connect(address).unwrap();
    // The server may close first.
    let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
    await_close(stream);
}

#[test]
fn a_call_for_something_else_gets_an_error_reply() {
    on_both_servers(|node, _, version| {
        let mut stream = connect(node.listen).unwrap();
        assert_eq!(call(&mut stream, 400_122, 1, 0), PROG_UNAVAIL);
        assert_eq!(call(&mut stream, NFS_PROGRAM, 2, 0), PROG_MISMATCH);
        assert_eq!(call(&mut stream, NFS_PROGRAM, version, 99), PROC_UNAVAIL);
    });
}

#[test]
fn garbage_and_truncated_calls_do_no_harm() {
    on_both_servers(|node, _, version| {
        let mut random = StdRng::seed_from_u64(1);
        let procedures: &[u32] = if version == 4 { &[1] } else { &[6, 7, 21] };
        for round in 0..60 {
            // Mostly small words, which pass for lengths and operation numbers.
            let arguments: Vec<_> =
                (0..round).map(|_| random.random::<u32>() >> random.random_range(0..32)).collect();
            let call = record(NFS_PROGRAM, version, procedures[round % procedures.len()], &arguments);
            let noise: Vec<u8> = (0..=round * 20).map(|_| random.random()).collect();
            for bytes in [&call, &call[..random.random_range(0..call.len())], &noise] {
                send_and_hang_up(node.listen, bytes);
                send_and_hang_up(node.admin, bytes);
            }
        }
    });
}

#[test]
fn oversized_and_stalled_records_take_bounded_memory() {
    on_both_servers(|node, process, version| {
        let before = process.peak_resident_bytes();
        let announce = |mark: u32| {
            let mut stream = connect(node.listen).unwrap();
            stream.write_all(&mark.to_be_bytes()).unwrap();
            stream
        };
        await_close(announce(u32::MAX));

        // Fragments that are each small enough, but never end.
        let fragment = [&(1u32 << 16).to_be_bytes()[..], &[0; 1 << 16]].concat();
        let mut endless = connect(node.listen).unwrap();
        let error =
            (0..4096).find_map(|_| endless.write_all(&fragment).err()).expect("256 MiB were accepted");
        assert!(matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset), "{error}");

        let _stalled: Vec<_> = (0..200).map(|_| announce(LAST_FRAGMENT | 1 << 20)).collect();
        assert_eq!(call(&mut connect(node.listen).unwrap(), NFS_PROGRAM, version, 0), SUCCESS);
        let growth = process.peak_resident_bytes().saturating_sub(before);
        assert!(growth < 100 << 20, "memory grew by {growth} bytes");
    });
}

#[test]
fn idle_connections_of_one_host_take_no_port_and_no_descriptor_from_others() {
    const DESCRIPTORS: usize = 200;
    let home = Home::new();
    let mds = home.metadata_server("mds");
    let ds = home.data_server("ds", &mds);
    let processes = [&mds, &ds].map(|node| {
        let mut command = Command::new("prlimit");
        command.arg(format!("--nofile={DESCRIPTORS}")).args([
            env!("CARGO_BIN_EXE_fanfs"),
            "serve",
            "--config",
        ]);
        let process = Process::spawn(command.arg(node.write_config()));
        until("the node is ready", || node.is_ready());
        process
    });
    for (node, version) in [(&mds, 4), (&ds, 3)] {
        let mut bystander = connect(node.listen).unwrap();
        let mut held = Vec::new();
        for address in [node.listen, node.admin] {
            for _ in 0..DESCRIPTORS + 20 {
                let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
                socket.bind(&SocketAddr::from(([127, 0, 0, 9], 0)).into()).unwrap();
                socket.connect(&address.into()).unwrap();
                held.push(socket);
            }
        }
        assert_eq!(call(&mut connect(node.listen).unwrap(), NFS_PROGRAM, version, 0), SUCCESS);
        assert_eq!(call(&mut bystander, NFS_PROGRAM, version, 0), SUCCESS);
        assert!(node.is_ready());
        mds.await_nodes(&["ds:up"]);
    }
    for process in &processes {
        assert!(process.has_logged("closing idle connections of 127.0.0.9"));
        assert!(
            !process.has_logged("Too many open files") && !process.has_logged("lost the metadata server")
        );
    }
}
