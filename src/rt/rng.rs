//! Randomness that can change the order of events: random numbers, and the order of hash maps.
//!
//! On a thread that has called [`reseed`], both follow from the seed. Secrets must not come from here.

use std::cell::{Cell, RefCell};
use std::hash::BuildHasher;

use foldhash::fast::{FoldHasher, SeedableRandomState};
use rand::distr::uniform::{SampleRange, SampleUniform};
use rand::distr::{Distribution, StandardUniform};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub type HashMap<K, V> = std::collections::HashMap<K, V, HashSeed>;
pub type HashSet<T> = std::collections::HashSet<T, HashSeed>;

thread_local! {
    static IS_SEEDED: Cell<bool> = const { Cell::new(false) };
    static SOURCE: RefCell<StdRng> = RefCell::new(StdRng::from_rng(&mut rand::rng()));
}

/// A map's hash seed. It is random, so that clients cannot choose keys that collide, but fixed in a simulation.
#[derive(Clone, Debug)]
pub struct HashSeed(SeedableRandomState);

impl Default for HashSeed {
    #[inline]
    fn default() -> Self {
        Self(if is_seeded() { SeedableRandomState::fixed() } else { SeedableRandomState::random() })
    }
}

impl BuildHasher for HashSeed {
    type Hasher = FoldHasher<'static>;

    #[inline]
    fn build_hasher(&self) -> Self::Hasher {
        self.0.build_hasher()
    }
}

/// Makes this thread a simulation, in which all randomness follows from `seed`.
pub fn reseed(seed: u64) {
    IS_SEEDED.set(true);
    SOURCE.set(StdRng::seed_from_u64(seed));
}

/// Whether this thread runs a simulation.
#[inline]
pub fn is_seeded() -> bool {
    IS_SEEDED.get()
}

pub fn random<T>() -> T
where
    StandardUniform: Distribution<T>,
{
    SOURCE.with_borrow_mut(|source| source.random())
}

pub fn within<T: SampleUniform>(range: impl SampleRange<T>) -> T {
    SOURCE.with_borrow_mut(|source| source.random_range(range))
}

pub fn one_in(count: u32) -> bool {
    within(0..count) == 0
}

pub fn pick<T: Clone>(choices: &[T]) -> T {
    choices[within(0..choices.len())].clone()
}
