//! The kernel's counters for NFS mounts and for TCP.
//!
//! The formats are those of `nfs_show_stats` (fs/nfs/super.c) and `rpc_clnt_show_stats` (net/sunrpc/stats.c). The
//! flexfiles driver adds its calls to data servers to the mount's READ, WRITE and COMMIT, and their bytes to its
//! totals, so these cannot tell which way data went. A call is counted only once it has ended.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::PathBuf;

use anyhow::Context;

use crate::cli::mounts::unescape;

/// The index, in `enum nfs_stat_bytecounters`, of what was read from servers. What was written to them follows.
const SERVER_READ_BYTES: usize = 4;
/// The index, in `enum nfs_stat_eventcounters`, of the reads begun with a layout. The writes follow.
const PNFS_READ: usize = 25;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Calls {
    pub calls: u64,
    pub retransmissions: u64,
    pub timeouts: u64,
    /// The time from sending to the reply.
    pub round_trip_ms: u64,
    /// The round trip and the time in this machine's queues.
    pub total_ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MountCounters {
    pub layout_driver: Option<String>,
    pub read_bytes: u64,
    pub write_bytes: u64,
    pub pnfs_calls: u64,
    pub operations: BTreeMap<String, Calls>,
}

impl MountCounters {
    fn take(&mut self, key: &str, value: &str) {
        let numbers: Vec<u64> = value.split_whitespace().map_while(|word| word.parse().ok()).collect();
        let at = |index: usize| numbers.get(index).copied().unwrap_or(0);
        match key {
            "nfsv4" => {
                let driver = value.split(',').find_map(|setting| setting.strip_prefix("pnfs="));
                self.layout_driver = driver.filter(|&driver| driver != "not configured").map(str::to_owned);
            }
            "bytes" => {
                self.read_bytes = at(SERVER_READ_BYTES);
                self.write_bytes = at(SERVER_READ_BYTES + 1);
            }
            "events" => self.pnfs_calls = at(PNFS_READ).saturating_add(at(PNFS_READ + 1)),
            _ if numbers.len() >= 8 && !key.contains(char::is_lowercase) => {
                let (calls, retransmissions) = (at(0), at(1).saturating_sub(at(0)));
                let calls =
                    Calls { calls, retransmissions, timeouts: at(2), round_trip_ms: at(6), total_ms: at(7) };
                self.operations.insert(key.to_owned(), calls);
            }
            _ => {}
        }
    }

    pub fn bytes(&self) -> u64 {
        self.read_bytes.saturating_add(self.write_bytes)
    }

    /// The increase of the counters since `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let operations = self.operations.iter().map(|(name, now)| {
            let then = earlier.operations.get(name).copied().unwrap_or_default();
            let calls = Calls {
                calls: now.calls.saturating_sub(then.calls),
                retransmissions: now.retransmissions.saturating_sub(then.retransmissions),
                timeouts: now.timeouts.saturating_sub(then.timeouts),
                round_trip_ms: now.round_trip_ms.saturating_sub(then.round_trip_ms),
                total_ms: now.total_ms.saturating_sub(then.total_ms),
            };
            (name.clone(), calls)
        });
        Self {
            layout_driver: self.layout_driver.clone(),
            read_bytes: self.read_bytes.saturating_sub(earlier.read_bytes),
            write_bytes: self.write_bytes.saturating_sub(earlier.write_bytes),
            pnfs_calls: self.pnfs_calls.saturating_sub(earlier.pnfs_calls),
            operations: operations.collect(),
        }
    }
}

/// The counters by mount point. Of mounts on top of each other, the last counts.
fn parse_mounts(text: &[u8]) -> HashMap<PathBuf, MountCounters> {
    let (mut mounts, mut current) = (HashMap::new(), None);
    for line in text.split(|&byte| byte == b'\n') {
        if line.starts_with(b"device ") || line.starts_with(b"no device ") {
            let point = line.split(|&byte| byte == b' ').nth(4).map(|point| PathBuf::from(unescape(point)));
            current =
                point.map(|point| mounts.entry(point).insert_entry(MountCounters::default()).into_mut());
        } else if let Some(counters) = &mut current
            && let Some((key, value)) = String::from_utf8_lossy(line).split_once(':')
        {
            counters.take(key.trim(), value);
        }
    }
    mounts
}

pub fn of_mounts() -> anyhow::Result<HashMap<PathBuf, MountCounters>> {
    Ok(parse_mounts(&fs::read("/proc/self/mountstats").context("cannot read /proc/self/mountstats")?))
}

/// The segments of all of this machine's connections.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TcpCounters {
    pub sent: u64,
    pub resent: u64,
}

impl TcpCounters {
    pub fn read() -> Self {
        fs::read_to_string("/proc/net/snmp").ok().and_then(|text| Self::parse(&text)).unwrap_or_default()
    }

    fn parse(text: &str) -> Option<Self> {
        let mut lines = text.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
        let values: HashMap<_, _> = lines.next()?.zip(lines.next()?).collect();
        let number = |name: &str| values.get(name)?.parse().ok();
        Some(Self { sent: number("OutSegs")?, resent: number("RetransSegs")? })
    }
}

#[cfg(test)]
mod tests {
    use fanfs_rt::rng::pick;
    use fanfs_testkit::fuzz::{damaged, rounds};

    use super::*;

    /// Statistics from Linux 6.12, shortened.
    const MOUNTSTATS: &str = "device systemd-1 mounted on /my\\040data with fstype autofs
device 192.0.2.1:/ mounted on /my\\040data with fstype nfs4 statvers=1.1
\topts:\trw,vers=4.2,rsize=1048576,wsize=1048576,hard,proto=tcp,nconnect=2
\timpl_id:\tname='fanfs 0.1.0',domain='',date='0,0'
\tnfsv4:\tbm0=0xfcffbfff,acl=0x3,sessions,pnfs=LAYOUT_FLEX_FILES,lease_time=20,lease_expired=0
\tevents:\t1 0 0 0 0 0 21 16 0 16 0 2 0 0 5 1 0 3 0 0 16 0 0 0 0 33 16 
\tbytes:\t16777216 16777216 17825792 0 33554432 16777216 4096 16 
\tRPC iostats version: 1.1  p/v: 100003/4 (nfs)
\txprt:\ttcp 0 0 2 0 0 27 27 0 27 0 2 0 0
\tper-op statistics
\t        READ: 33 35 1 5016 33558656 27 216 330 0
\tCREATE_SESSION: 1 1 0 200 124 0 0 2 0

device 192.0.2.9:/ mounted on /plain with fstype nfs4 statvers=1.1
\tnfsv4:\tbm0=0xfcffbfff,acl=0x3,sessions,pnfs=not configured,lease_time=20
no device mounted on /x with fstype tmpfs
";
    const SNMP: &str = "Ip: A\nIp: 1\nTcp: MaxConn OutSegs RetransSegs\nTcp: -1 900 7\n";

    #[test]
    fn mountstats_is_read() {
        let mounts = parse_mounts(MOUNTSTATS.as_bytes());
        let counters = &mounts[&PathBuf::from("/my data")];
        assert_eq!(counters.layout_driver.as_deref(), Some("LAYOUT_FLEX_FILES"));
        assert_eq!(
            (counters.read_bytes, counters.write_bytes, counters.pnfs_calls),
            (32 << 20, 16 << 20, 49)
        );
        assert_eq!(counters.operations.keys().collect::<Vec<_>>(), ["CREATE_SESSION", "READ"]);
        let reads = Calls { calls: 33, retransmissions: 2, timeouts: 1, round_trip_ms: 216, total_ms: 330 };
        assert_eq!(counters.operations["READ"], reads);
        assert_eq!(counters.since(counters).operations["READ"], Calls::default());
        assert_eq!(mounts[&PathBuf::from("/plain")].layout_driver, None);
    }

    #[test]
    fn tcp_counters_are_found_by_name() {
        assert_eq!(TcpCounters::parse(SNMP), Some(TcpCounters { sent: 900, resent: 7 }));
    }

    #[test]
    fn fuzzed_mountstats_cost_only_the_damaged_mounts() {
        let intact = parse_mounts(MOUNTSTATS.as_bytes());
        rounds(200, |_| {
            let text = MOUNTSTATS
                .replace(pick(&[" 16 ", " 16777216 ", " 33 "]), pick(&[" 0 ", " 18446744073709551615 "]));
            let text = damaged(text.as_bytes());
            for counters in parse_mounts(&text).values() {
                assert_eq!(&counters.since(&MountCounters::default()), counters);
                assert!(intact.values().all(|earlier| counters.since(earlier).bytes() <= counters.bytes()));
            }
            let all = parse_mounts(&[&text[..], b"\n", MOUNTSTATS.as_bytes()].concat());
            assert!(intact.iter().all(|(point, counters)| all[point] == *counters));
            TcpCounters::parse(&String::from_utf8_lossy(&damaged(SNMP.as_bytes())));
        });
    }
}
