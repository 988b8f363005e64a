//! Our codec and types against implementations that others wrote, the RFCs and damaged input.

mod codec;
mod fuzz;
mod nfs3;
mod nfs4;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(4506), failure_persistence: None, ..Config::default() }
}
