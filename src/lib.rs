//! fanfs: a parallel file system for GPU clusters that the stock Linux NFS client mounts.
//!
//! The library exists for the `fanfs` program; `docs/architecture.md` maps its modules.

mod admin;
mod bench;
mod cli;
mod clock;
mod config;
mod control;
mod ds;
mod layout;
mod mds;
mod rpc;
mod store;
mod xdr;

pub use cli::run;
