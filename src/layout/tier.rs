//! Where policy wants a file's bytes: how many copies, and on which kind of storage.

use std::fmt;

use fanfs_xdr::{xdr_struct, xdr_union};

/// The most replicas of an object. A handle has room for this many drives.
pub const COPIES_MAX: usize = 4;

xdr_struct! {
    /// The name of a group of nodes, or of a bucket.
    #[derive(Hash, PartialOrd, Ord)]
    pub struct Tier(pub String);

    pub struct Placement {
        pub copies: u32,
        /// The number of replicas that must be within reach, or writes wait. It is never above `copies`.
        pub min_copies: u32,
        pub destination: Destination,
        /// The tier that also gets a copy, which may be evicted.
        pub cache: Option<Tier>,
        /// Whether new segments get one replica, on the writer's node, and the others only once they are sealed.
        pub writes_locally: bool,
    }
}

xdr_union! {
    /// Where the durable copies belong.
    pub enum Destination {
        /// No rule names a tier: the default one, or anywhere if no node has that. Imported data stays where it is.
        Unset = 0,
        Drives(Tier) = 1,
        Bucket(Tier) = 2,
    }
}

impl Tier {
    const DEFAULT: &str = "default";

    pub fn is_default(&self) -> bool {
        self.0 == Self::DEFAULT
    }
}

impl Default for Tier {
    fn default() -> Self {
        Self(Self::DEFAULT.to_owned())
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?}", self.0)
    }
}

impl Default for Placement {
    fn default() -> Self {
        Self { copies: 2, min_copies: 1, destination: Destination::Unset, cache: None, writes_locally: false }
    }
}

impl Placement {
    /// The placement of an object that several files share: it keeps the higher counts, and goes where `latest` says.
    pub fn for_both(&self, latest: &Self) -> Self {
        Self {
            copies: self.copies.max(latest.copies),
            min_copies: self.min_copies.max(latest.min_copies),
            ..latest.clone()
        }
    }
}
