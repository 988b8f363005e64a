//! Random numbers from one seeded source for each thread, and maps whose order repeats.

use std::cell::RefCell;

use foldhash::fast::FixedState;
use rand::distr::uniform::{SampleRange, SampleUniform};
use rand::distr::{Distribution, StandardUniform};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub type HashMap<K, V> = std::collections::HashMap<K, V, FixedState>;
pub type HashSet<T> = std::collections::HashSet<T, FixedState>;

thread_local! {
    static SOURCE: RefCell<StdRng> = RefCell::new(StdRng::seed_from_u64(rand::random()));
}

pub fn reseed(seed: u64) {
    SOURCE.set(StdRng::seed_from_u64(seed));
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
