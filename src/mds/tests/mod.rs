//! The whole server under seeded random requests. The rules one by one are in `ops/tests`.

mod damage;
mod directories;
mod fuzz;
mod interleavings;
mod model;
