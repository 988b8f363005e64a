//! fanfs: a parallel file system for GPU clusters that the stock Linux NFS client mounts.
//!
//! The library exists for the `fanfs` program; `docs/architecture.md` maps its modules.

mod admin;
mod bench;
mod chance;
mod cli;
mod clock;
mod config;
mod control;
mod ds;
#[cfg(test)]
mod fuzz;
mod layout;
mod mds;
mod nss;
mod remote;
mod rpc;
#[cfg(test)]
mod simulation;
mod store;
mod task;
#[cfg(test)]
mod tidy;
mod xdr;

pub use cli::run;
