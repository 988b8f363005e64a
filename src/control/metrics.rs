//! The metrics that both roles report.

use prometheus::{IntCounter, Opts, Registry};

/// Client payload that this node has moved.
#[derive(Clone, Debug)]
pub struct IoBytes {
    pub read: IntCounter,
    pub write: IntCounter,
}

/// Registers `fanfs_io_bytes_total` for one `route`: `direct` on a data server, `proxied` on a metadata server.
pub fn io_bytes(registry: &Registry, route: &str) -> IoBytes {
    let counter = |op| {
        let options = Opts::new("fanfs_io_bytes_total", "File data read and written by clients.");
        let counter = IntCounter::with_opts(options.const_label("op", op).const_label("route", route))
            .expect("the name and labels are valid");
        registry.register(Box::new(counter.clone())).expect("each route is registered once");
        counter
    };
    IoBytes { read: counter("read"), write: counter("write") }
}
