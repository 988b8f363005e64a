//! Our codec and types against implementations that others wrote.

mod codec;
mod nfs3;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(4506), failure_persistence: None, ..Config::default() }
}
