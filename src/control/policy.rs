//! Messages and reports about policies.

use fanfs_layout::{DriveId, FileId, ObjectId, RULES_MAX, Rule, Timestamp};
use fanfs_xdr::{List, xdr_struct, xdr_union};
use serde::{Deserialize, Serialize};

pub const READS_PER_REPORT_MAX: usize = 4096;

xdr_union! {
    pub enum PolicyQuery {
        /// Asks what these rules would change. The answer is a [`CheckReport`].
        Check(List<Rule, RULES_MAX>) = 0,
    }
}

xdr_struct! {
    /// What the handle of a client's READ named.
    #[derive(Copy, Hash)]
    pub struct Read {
        pub file: FileId,
        /// The object that was read, or `None` for a hole.
        pub object: Option<ObjectId>,
        pub drive: DriveId,
    }

    #[derive(Copy)]
    pub struct TimedRead {
        pub read: Read,
        /// The time of the last such READ before the report, by the metadata server's clock.
        pub at: Timestamp,
    }

    /// What clients have read on a data server lately.
    pub struct Reads(pub List<TimedRead, READS_PER_REPORT_MAX>);
}

/// What the rules say of a file, or of every file in a directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyReport {
    pub rules: Vec<MatchedRule>,
    pub copies: u32,
    pub min_copies: u32,
    /// The durable tier, or `None` if no rule names one.
    pub tier: Option<String>,
    pub tier_is_bucket: bool,
    pub cache: Option<String>,
    /// How new segments are written: `local` or `durable`.
    pub write: String,
    /// The file's own tags, and those of the directories above it.
    pub tags: Vec<String>,
    pub idle_seconds: Option<u64>,
    /// How long until another rule matches, if the file stays idle.
    pub next_rule_in_seconds: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MatchedRule {
    /// The rule's position in the configuration, from 1.
    pub number: usize,
    pub text: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    pub files: u64,
    /// The bytes of one replica, without holes.
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CheckReport {
    pub examined: Amount,
    /// The files that would change. Each counts once here, though it may count in several `changes`.
    pub changed: Amount,
    pub changes: Vec<Change>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub kind: ChangeKind,
    pub from: String,
    pub to: String,
    #[serde(flatten)]
    pub amount: Amount,
}

/// Which setting changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Tier,
    Copies,
    Cache,
}
