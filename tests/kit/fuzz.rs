//! What the fuzz tests share. All have `fuzz` in their path, and `FANFS_FUZZ=10m` runs each for that long.

use std::any::type_name;
use std::time::Instant;

use fanfs_rt::rng::{one_in, pick, random, reseed, within};
use fanfs_xdr::{Decoder, Xdr, XdrError};
use proptest::test_runner::{Config, RngSeed};

/// The most steps in growing a message: enough to build the largest with a few items in each list.
const STEPS_MAX: usize = 300;
const TEXTS: [&str; 6] = ["10.0.0.1:2049", "10.0.0.0/8", "default", "/a/b", "s3://bucket/prefix", "*.pt"];

/// Runs `test` with seeds from 0: `quick` of them, or as many as fit into `FANFS_FUZZ`. Or with `FANFS_SEED`.
pub fn rounds(quick: u64, mut test: impl FnMut(u64)) {
    struct Announce(u64);
    impl Drop for Announce {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("to run this case alone, set FANFS_SEED={}", self.0);
            }
        }
    }
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let time =
        std::env::var("FANFS_FUZZ").ok().map(|text| humantime::parse_duration(&text).expect("FANFS_FUZZ"));
    let (count, began) = (number("FANFS_SEEDS").unwrap_or(quick), Instant::now());
    let seeds =
        number("FANFS_SEED").map_or(0..if time.is_some() { u64::MAX } else { count }, |seed| seed..seed + 1);
    for seed in seeds.take_while(|&seed| seed < count || time.is_none_or(|time| began.elapsed() < time)) {
        let _announce = Announce(seed);
        reseed(seed);
        test(seed);
    }
}

/// The configuration of a property test within [`rounds`].
pub fn cases(seed: u64) -> Config {
    Config { rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() }
}

/// A copy of `original` with a few flips, extreme numbers, truncations and repeats.
pub fn damaged(original: &[u8]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..within(1..=3) {
        if bytes.is_empty() {
            break;
        }
        let at = within(0..bytes.len());
        let piece = at..bytes.len().min(at + within(1..=16));
        match within(0..8) {
            0..3 => bytes[at] ^= 1 << within(0..8),
            3 => bytes[piece].fill(pick(&[0, 0x7f, 0x80, 0xff])),
            4 => bytes[piece].fill_with(random),
            5 => drop(bytes.drain(piece)),
            6 => {
                let (copy, to) = (bytes[piece].to_vec(), within(0..=bytes.len()));
                bytes.splice(to..to, copy);
            }
            _ => bytes.truncate(at),
        }
    }
    bytes
}

/// Grows a message until it decodes, taking back what is refused. Small words pass as lengths and discriminants.
fn grow<T>(decode: impl Fn(&mut Decoder) -> Result<T, XdrError>) -> Option<Vec<u8>> {
    let (mut message, mut starts) = (Vec::new(), Vec::new());
    for _ in 0..STEPS_MAX {
        match decode(&mut Decoder::new(message.clone().into())) {
            Ok(_) => return Some(message),
            Err(XdrError::Truncated) => {}
            // The fault may lie in a length that came earlier.
            Err(_) => {
                (0..if one_in(4) { 2 } else { 1 }).for_each(|_| message.truncate(starts.pop().unwrap_or(0)))
            }
        }
        starts.push(message.len());
        message.extend(match within(0..16) {
            0 => random::<u32>().to_bytes(),
            1 | 2 => pick(&TEXTS).to_owned().to_bytes(),
            3 => within(0..80u32).to_bytes(),
            4..7 => within(0..10u32).to_bytes(),
            _ => within(0..2u32).to_bytes(),
        });
    }
    None
}

/// Fuzzes a type's decoder. No input may panic, and what decodes has a form no longer than its source, which needs its
/// every byte.
pub fn xdr<T: Xdr>() {
    let name = type_name::<T>();
    let valid =
        (0..200).find_map(|_| grow(T::decode)).unwrap_or_else(|| panic!("no input was a valid {name}"));
    for message in (0..16).map(|_| damaged(&valid)).chain([valid.clone()]) {
        let mut input = Decoder::new(message.clone().into());
        let Ok(value) = input.get::<T>() else { continue };
        let form = value.to_bytes();
        assert!(form.len() <= message.len() - input.remaining(), "{name}");
        assert_eq!(T::from_bytes(form.clone()).unwrap().to_bytes(), form, "{name}");
        if let Some(shorter) = form.len().checked_sub(1) {
            assert!(T::from_bytes(form.slice(..shorter)).is_err(), "{name}");
        }
    }
}
