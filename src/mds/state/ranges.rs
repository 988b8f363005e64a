//! The byte ranges that one lock-owner holds, which split and merge as POSIX's do.

use std::fmt::Debug;

use fanfs_xdr::nfs4::{LENGTH_ALL, Status};

use super::SharedMap;

/// Bytes `first` to `last`, locked for writing or only for reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub first: u64,
    pub last: u64,
    pub exclusive: bool,
}

impl Span {
    /// Gives the range of a lock's offset and length (RFC 8881 section 18.10.3).
    pub fn new(offset: u64, length: u64, exclusive: bool) -> Result<Self, Status> {
        let last = match length {
            0 => return Err(Status::Inval),
            LENGTH_ALL => u64::MAX,
            _ => offset.checked_add(length).ok_or(Status::Inval)? - 1,
        };
        Ok(Self { first: offset, last, exclusive })
    }

    pub fn length(self) -> u64 {
        if self.last == u64::MAX { LENGTH_ALL } else { self.last - self.first + 1 }
    }

    pub fn clashes_with(self, other: Self) -> bool {
        (self.exclusive || other.exclusive) && self.first <= other.last && other.first <= self.last
    }
}

/// Disjoint spans, by their first byte.
#[derive(Clone, Default)]
pub struct Ranges(SharedMap<u64, Span>);

impl Ranges {
    pub fn len(&self) -> usize {
        self.0.size()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Span> {
        self.0.values().copied()
    }

    fn overlapping(&self, first: u64, last: u64) -> impl Iterator<Item = Span> {
        self.0.range(..=last).rev().map(|(_, &span)| span).take_while(move |span| span.last >= first)
    }

    pub fn clash(&self, wanted: Span) -> Option<Span> {
        self.overlapping(wanted.first, wanted.last).find(|held| held.clashes_with(wanted))
    }

    pub fn unlock(&mut self, gone: Span) {
        for held in self.overlapping(gone.first, gone.last).collect::<Vec<_>>() {
            self.0.remove_mut(&held.first);
            if held.first < gone.first {
                self.0.insert_mut(held.first, Span { last: gone.first - 1, ..held });
            }
            if held.last > gone.last {
                self.0.insert_mut(gone.last + 1, Span { first: gone.last + 1, ..held });
            }
        }
    }

    pub fn lock(&mut self, mut new: Span) {
        self.unlock(new);
        let neighbours: Vec<_> =
            self.overlapping(new.first.saturating_sub(1), new.last.saturating_add(1)).collect();
        for held in neighbours {
            if held.exclusive == new.exclusive {
                self.0.remove_mut(&held.first);
                (new.first, new.last) = (new.first.min(held.first), new.last.max(held.last));
            }
        }
        self.0.insert_mut(new.first, new);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// The model is one cell for each byte, at either end of the number range.
        #[test]
        fn ranges_match_a_byte_map(
            base in prop_oneof![Just(0), Just(u64::MAX - 15)],
            steps in prop::collection::vec((0..16u64, 0..16u64, any::<Option<bool>>()), 1..24),
        ) {
            let (mut ranges, mut model) = (Ranges::default(), [None; 16]);
            for (a, b, kind) in steps {
                let span = Span { first: base + a.min(b), last: base + a.max(b), exclusive: kind == Some(true) };
                if kind.is_some() { ranges.lock(span) } else { ranges.unlock(span) }
                model[a.min(b) as usize..=a.max(b) as usize].fill(kind);
                for (at, held) in (0..).zip(model) {
                    let probe = |exclusive| ranges.clash(Span { first: base + at, last: base + at, exclusive }).is_some();
                    prop_assert_eq!((probe(true), probe(false)), (held.is_some(), held == Some(true)));
                }
                prop_assert_eq!(ranges.len(), model.chunk_by(|a, b| a == b).filter(|run| run[0].is_some()).count());
            }
        }
    }
}
