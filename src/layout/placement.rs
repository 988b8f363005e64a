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

/// SplitMix64's finaliser: neighbouring ids land far apart.
pub fn scatter(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// The item on whose arc the walk from `start` stands after `steps`.
fn walk<T>(items: &[T], weight: impl Fn(&T) -> u128, start: u64, steps: u64) -> Option<&T> {
    let step = u64::MAX.checked_div(items.len() as u64)?;
    let turn = start.wrapping_add(step.wrapping_mul(steps));
    let mut point = (items.iter().map(&weight).sum::<u128>() * u128::from(turn >> 32)) >> 32;
    items.iter().find(|item| point.checked_sub(weight(item)).map(|rest| point = rest).is_none())
}

/// Chooses the drive for one replica. `candidates` must list each node's drives together. Those without room for
/// `wanted_bytes` are used only if no other has it, since most files never fill their last segment. Each `draw` walks
/// from another point, so that the partners of one node's copies are spread over all the others.
pub fn place<Node: Copy + Eq>(
    candidates: &[Candidate<Node>],
    (file, segment): (FileId, SegmentIndex),
    draw: u64,
    wanted_bytes: u64,
) -> Option<DriveId> {
    let roomy: Vec<_> = candidates.iter().copied().filter(|drive| drive.free_bytes >= wanted_bytes).collect();
    let drives = if roomy.is_empty() { candidates } else { &roomy };
    let nodes: Vec<_> = drives.chunk_by(|a, b| a.node == b.node).collect();
    let weight = |drive: &Candidate<Node>| u128::from(drive.free_bytes) + 1;
    let start = if draw == 0 { file.0.wrapping_mul(GOLDEN_TURN) } else { scatter(file.0 ^ scatter(draw)) };
    let steps = u64::from(segment.0);
    let node = walk(&nodes, |node| node.iter().map(weight).sum(), start, steps)?;
    walk(node, weight, scatter(start), steps / nodes.len() as u64).map(|chosen| chosen.drive)
}

#[cfg(test)]
mod tests {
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
                counts[place(drives, (FileId(file), SegmentIndex(segment)), 0, GIB).unwrap().0 as usize] += 1;
            }
        }
        counts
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
        assert_eq!(place::<u8>(&[], (FileId(1), SegmentIndex(0)), 0, GIB), None);
    }
}
