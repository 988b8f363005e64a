//! Which drive a new segment goes to.
//!
//! The nodes lie on a circle, each with an arc in proportion to its free space. A file starts at a
//! point of its own and each segment moves on by one equal step, so equal nodes take strict turns
//! and a node with twice the room gets twice the segments.

use super::{DriveId, FileId, SegmentIndex};

/// The golden ratio of a full turn. Files made one after another start this far apart, which spreads any run of
/// them more evenly than chance would.
const GOLDEN_TURN: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy, Debug)]
pub struct Candidate<Node> {
    pub node: Node,
    pub drive: DriveId,
    pub free_bytes: u64,
}

/// Which walk round the circle chooses a drive.
#[derive(Clone, Copy, Debug)]
pub enum Draw {
    /// A walk from a point of its own for each number. That of 0 chooses the heads of chains.
    Apart(u64),
    /// The heads' walk, some nodes further on, for the replica with this position in its chain. The distance holds for
    /// one round, so equal nodes take strict turns at following too. It differs between rounds and files, so that the
    /// partners of one node's copies are spread over all the others. The candidates must include the head.
    Following(u64),
}

impl Draw {
    pub const HEAD: Self = Self::Apart(0);

    pub fn number(self) -> u64 {
        let (Self::Apart(number) | Self::Following(number)) = self;
        number
    }
}

/// SplitMix64's finaliser: neighbouring ids land far apart.
pub fn scatter(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// The item on whose arc the walk from `start` stands after `steps`.
fn walk<T>(
    mut items: impl Iterator<Item = T> + Clone,
    weight: impl Fn(&T) -> u128,
    start: u64,
    steps: u64,
) -> Option<T> {
    let (count, circle) = items.clone().fold((0, 0), |(count, sum), item| (count + 1, sum + weight(&item)));
    let turn = start.wrapping_add(u64::MAX.checked_div(count)?.wrapping_mul(steps));
    let mut point = (circle * u128::from(turn >> 32)) >> 32;
    items.find(|item| point.checked_sub(weight(item)).map(|rest| point = rest).is_none())
}

/// Chooses the drive for one replica. `candidates` must list each node's drives together. Those without room for
/// `wanted_bytes` are used only if no other has it, since most files never fill their last segment.
pub fn place<Node: Copy + Eq>(
    candidates: &[Candidate<Node>],
    (file, segment): (FileId, SegmentIndex),
    draw: Draw,
    wanted_bytes: u64,
) -> Option<DriveId> {
    let has_room = |drive: &Candidate<Node>| drive.free_bytes >= wanted_bytes;
    let bytes_min = if candidates.iter().any(has_room) { wanted_bytes } else { 0 };
    let will_do = |drive: &&Candidate<Node>| drive.free_bytes >= bytes_min;
    let nodes = candidates.chunk_by(|a, b| a.node == b.node).map(|node| node.iter().filter(will_do));
    let nodes = nodes.filter(|drives| drives.clone().next().is_some());
    let (node_count, weight) =
        (nodes.clone().count() as u64, |drive: &&Candidate<Node>| u128::from(drive.free_bytes) + 1);
    let start_of = |number| match number {
        0 => file.0.wrapping_mul(GOLDEN_TURN),
        _ => scatter(file.0 ^ scatter(number)),
    };
    let (own_start, steps) = (start_of(draw.number()), u64::from(segment.0));
    let round = steps.checked_div(node_count)?;
    let (start, steps) = match draw {
        Draw::Apart(_) => (own_start, steps),
        Draw::Following(position) => {
            let distance = scatter(file.0 ^ scatter(round)).wrapping_add(position);
            (start_of(0), steps + 1 + distance.checked_rem(node_count - 1)?)
        }
    };
    let node = walk(nodes, |drives| drives.clone().map(|drive| weight(&drive)).sum(), start, steps)?;
    walk(node, weight, scatter(own_start), round).map(|chosen| chosen.drive)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const GIB: u64 = 1 << 30;

    fn drives(free: &[(u8, u64)]) -> Vec<Candidate<u8>> {
        (0..)
            .zip(free)
            .map(|(id, &(node, free_bytes))| Candidate { node, drive: DriveId(id), free_bytes })
            .collect()
    }

    fn counts(drives: &[Candidate<u8>], files: u64, segments: u32) -> Vec<u32> {
        let mut counts = vec![0; drives.len()];
        for file in 1..=files {
            for segment in 0..segments {
                counts[chosen(drives, file, segment, Draw::HEAD)] += 1;
            }
        }
        counts
    }

    fn chosen(drives: &[Candidate<u8>], file: u64, segment: u32, draw: Draw) -> usize {
        place(drives, (FileId(file), SegmentIndex(segment)), draw, GIB).unwrap().0 as usize
    }

    #[test]
    fn in_each_round_equal_nodes_have_each_position_once_and_their_partners_change() {
        let equal = drives(&[0, 1, 2, 3, 4, 5, 6, 7].map(|node| (node, 100 * GIB)));
        let mut pairs = BTreeSet::new();
        for round in 0..100 {
            let draws = [Draw::HEAD, Draw::Following(1), Draw::Following(2)];
            let chain = |segment| draws.map(|draw| chosen(&equal, 5, segment, draw));
            let chains = Vec::from_iter((8 * round..8 * round + 8).map(chain));
            for position in 0..3 {
                assert_eq!(BTreeSet::from_iter(chains.iter().map(|chain| chain[position])).len(), 8);
            }
            assert!(chains.iter().all(|&chain| BTreeSet::from(chain).len() == 3), "{chains:?}");
            pairs.extend(chains.iter().map(|chain| (chain[0], chain[1])));
        }
        assert_eq!(pairs.len(), 8 * 7);
    }

    #[test]
    fn followers_shares_follow_free_space() {
        let unequal = drives(&[(0, 100 * GIB), (1, 100 * GIB), (2, 100 * GIB), (3, 200 * GIB)]);
        let on_the_largest = (1..=5000).filter(|&file| chosen(&unequal, file, 0, Draw::Following(1)) == 3);
        assert!((1850..2150).contains(&on_the_largest.count()));
    }

    #[test]
    fn one_file_takes_turns_over_equal_nodes_and_their_drives() {
        let equal = drives(&[0, 0, 1, 1, 2, 2].map(|node| (node, 100 * GIB)));
        assert_eq!(counts(&equal, 1, 6), [1; 6]);
    }

    #[test]
    fn shares_follow_free_space() {
        let counts = counts(&drives(&[(0, 100 * GIB), (1, 300 * GIB)]), 4000, 1);
        assert!((900..1100).contains(&counts[0]), "{counts:?}");
    }

    #[test]
    fn a_drive_without_room_for_the_segment_is_the_last_resort() {
        assert_eq!(counts(&drives(&[(0, GIB - 1), (1, GIB)]), 50, 2), [0, 100]);
        assert_eq!(counts(&drives(&[(0, 0)]), 1, 1), [1]);
        assert_eq!(place::<u8>(&[], (FileId(1), SegmentIndex(0)), Draw::HEAD, GIB), None);
    }
}
