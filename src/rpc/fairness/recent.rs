//! Whether more than one client has done something lately.
//!
//! Every thread asks all the time, so it keeps only two clients, takes no lock and seldom writes.

use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::quality::FixedState;
use tokio::time::Instant;

/// A hash that stands for a client. Two clients with the same tag merely fail to notice each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(u32);

impl Tag {
    const NOBODY: Self = Self(0);

    pub fn of(address: IpAddr) -> Self {
        Self((FixedState::default().hash_one(address) as u32).max(1))
    }
}

#[derive(Debug)]
pub struct Recent {
    origin: Instant,
    kept_ms: u32,
    /// The last two clients, each as its tag above the millisecond at which it was last noted.
    slots: [AtomicU64; 2],
}

impl Recent {
    pub fn new(kept: Duration) -> Self {
        Self { origin: Instant::now(), kept_ms: kept.as_millis() as u32, slots: Default::default() }
    }

    /// Notes `client`, and returns whether another has been noted lately.
    pub fn note(&self, client: Tag) -> bool {
        let now_ms = self.origin.elapsed().as_millis() as u32;
        let seen = self.slots.each_ref().map(|slot| {
            let bits = slot.load(Ordering::Relaxed);
            // Another thread may have read the clock after this one.
            let age_ms = (now_ms.wrapping_sub(bits as u32) as i32).unsigned_abs();
            let tag = Tag((bits >> 32) as u32);
            (tag, if tag == Tag::NOBODY { u32::MAX } else { age_ms })
        });
        let oldest = usize::from(seen[1].1 > seen[0].1);
        let place = seen.iter().position(|&(tag, _)| tag == client).unwrap_or(oldest);
        if seen[place].1 > self.kept_ms / 8 {
            self.slots[place].store(u64::from(client.0) << 32 | u64::from(now_ms), Ordering::Relaxed);
        }
        seen.iter().any(|&(tag, age_ms)| tag != client && age_ms <= self.kept_ms)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEPT_MS: u64 = 80;

    proptest! {
        #[test]
        fn others_are_noticed_while_they_are_recent(steps in prop::collection::vec((1..5u32, 0..60u64), 0..60)) {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
            runtime.unwrap().block_on(async {
                let (recent, mut history) = (Recent::new(Duration::from_millis(KEPT_MS)), Vec::new());
                for (client, pause_ms) in steps {
                    tokio::time::advance(Duration::from_millis(pause_ms)).await;
                    let others = history.iter().filter(|(other, _)| *other != client);
                    let age_ms = others.map(|(_, at): &(_, Instant)| at.elapsed().as_millis() as u64).min();
                    match recent.note(Tag(client)) {
                        true => assert!(age_ms.is_some_and(|age_ms| age_ms <= KEPT_MS)),
                        false => assert!(age_ms.is_none_or(|age_ms| age_ms > KEPT_MS * 3 / 4)),
                    }
                    history.push((client, Instant::now()));
                }
            });
        }
    }
}
