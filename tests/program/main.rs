//! The built program, driven as an admin would, on loopback and without privileges.

mod bench;
mod commands;
mod harness;
mod malformed;
mod startup;
