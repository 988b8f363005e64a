//! fanfs: a parallel file system for GPU clusters that the stock Linux NFS client mounts.
//!
//! The library exists for the `fanfs` program; the servers are crates of their own.

mod admin;
mod bench;
mod cli;

pub use cli::run;
