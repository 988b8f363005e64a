//! `bitmap4`, as a set of small numbers that needs no allocation.

use std::fmt;

use super::Attribute;
use crate::{Decoder, Encoder, Xdr, XdrError};

/// The most words in a bitmap, with room for attributes that later RFCs may define.
const WORDS_MAX: u32 = 8;
const WORDS_KEPT: u32 = u128::BITS / u32::BITS;

/// A set of numbers below 128: attributes mostly, but also opcodes and kinds of notification.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Bitmap {
    bits: u128,
    overflowed: bool,
}

impl Bitmap {
    pub const EMPTY: Self = Self::from_bits(0);

    /// Makes a bitmap in which bit `n` stands for the number `n`.
    pub const fn from_bits(bits: u128) -> Self {
        Self { bits, overflowed: false }
    }

    pub const fn of(mut attributes: &[Attribute]) -> Self {
        let mut set = Self::EMPTY;
        while let [first, rest @ ..] = attributes {
            set.insert(*first);
            attributes = rest;
        }
        set
    }

    pub const fn contains(self, attribute: Attribute) -> bool {
        self.bits >> attribute as u32 & 1 == 1
    }

    pub const fn insert(&mut self, attribute: Attribute) {
        self.bits |= 1 << attribute as u32;
    }

    pub const fn union(self, other: Self) -> Self {
        Self { bits: self.bits | other.bits, overflowed: self.overflowed || other.overflowed }
    }

    pub const fn intersection(self, other: Self) -> Self {
        Self::from_bits(self.bits & other.bits)
    }

    /// The numbers that `other` lacks. One of 128 or more on the wire stays in the difference, though it cannot be
    /// named.
    pub const fn difference(self, other: Self) -> Self {
        Self { bits: self.bits & !other.bits, overflowed: self.overflowed }
    }

    /// Whether the set is empty. It is not if the wire form held only numbers of 128 or more.
    pub const fn is_empty(self) -> bool {
        self.bits == 0 && !self.overflowed
    }

    pub const fn is_subset(self, other: Self) -> bool {
        self.difference(other).is_empty()
    }

    /// The members below 128, ascending.
    pub fn numbers(self) -> impl Iterator<Item = u32> {
        let mut rest = self.bits;
        std::iter::from_fn(move || {
            let lowest = rest.trailing_zeros();
            rest &= rest.checked_sub(1)?;
            Some(lowest)
        })
    }

    /// The members that are known attributes, in the order of their values on the wire.
    pub fn attributes(self) -> impl Iterator<Item = Attribute> {
        self.numbers().filter_map(Attribute::from_number)
    }
}

impl fmt::Debug for Bitmap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut set = formatter.debug_set();
        set.entries(self.numbers());
        if self.overflowed { set.finish_non_exhaustive() } else { set.finish() }
    }
}

impl Xdr for Bitmap {
    #[inline]
    fn encode(&self, out: &mut Encoder) {
        let words = WORDS_KEPT - self.bits.leading_zeros() / u32::BITS;
        out.put(&words);
        for index in 0..words {
            out.put(&((self.bits >> (index * u32::BITS)) as u32));
        }
    }

    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        let words: u32 = input.get()?;
        if words > WORDS_MAX {
            return Err(XdrError::TooLong { length: words as usize, limit: WORDS_MAX as usize });
        }
        let mut set = Self::EMPTY;
        for index in 0..words {
            let word: u32 = input.get()?;
            if index < WORDS_KEPT {
                set.bits |= u128::from(word) << (index * u32::BITS);
            } else {
                set.overflowed |= word != 0;
            }
        }
        Ok(set)
    }
}
