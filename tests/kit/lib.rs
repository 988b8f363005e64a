//! What the tests of several crates share.

mod database;
pub mod fields;
pub mod fuzz;

pub use database::Database;
