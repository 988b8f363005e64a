//! The built program, driven as an admin would, on loopback and without privileges.

mod availability;
mod backup;
mod bench;
mod commands;
mod harness;
mod malformed;
mod manual;
mod names;
mod reload;
mod setup;
mod sources;
mod startup;
mod transfer;
