//! The work that no client's call drives: each job is a type with state of its own, and runs on its own tasks.

pub mod import;
pub mod mover;
pub mod policy;
pub mod quota;
pub mod recount;
pub mod snapshot;
pub mod tasks;
pub mod upkeep;
