//! The answers to commands. Their field names are the `--json` output, which users' scripts read.

use serde::{Deserialize, Serialize};

/// Puts a count before the words that agree with it, as in "1 file is" and "2 files are".
pub fn counted(count: u64, singular: &str, plural: &str) -> String {
    format!("{count} {}", if count == 1 { singular } else { plural })
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    Degraded,
    #[default]
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Up,
    Down,
    /// The node is up, and being emptied or kept empty.
    Draining,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DriveState {
    Up,
    Full,
    Failed,
    /// The drive's node is down, or runs without it.
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MetadataServerState {
    Active,
    Standby,
    Down,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MetadataServerReport {
    pub name: String,
    /// The server's admin address.
    pub address: String,
    pub state: MetadataServerState,
    /// Which of `policies` and `exports` are not the active server's.
    pub differs_in: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MetadataCopyState {
    /// The copy is up to date, and commits wait for it.
    Current,
    /// The copy is being made, or is catching up.
    Copying,
    /// No drive in another failure domain takes a copy.
    Missing,
    /// The cluster has no other failure domain.
    OneDomain,
}

/// The copy of an embedded store on a data server's drive.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MetadataCopyReport {
    pub state: MetadataCopyState,
    pub node: Option<String>,
    pub drive: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StatusReport {
    pub health: Health,
    /// One sentence for each thing that needs an admin.
    pub warnings: Vec<String>,
    pub clients: u64,
    pub files: u64,
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub nodes: Vec<NodeReport>,
    /// The metadata servers that share a store. The one that answers comes first.
    #[serde(default)]
    pub metadata_servers: Vec<MetadataServerReport>,
    /// The copy of an embedded store, or `None` for a store in a database.
    #[serde(default)]
    pub metadata_copy: Option<MetadataCopyReport>,
    #[serde(default)]
    pub segments: Backlog,
    /// The first of the files with lost segments.
    #[serde(default)]
    pub lost_files: Vec<String>,
    /// The bytes that were written with `write: local`, and are not yet where policy wants them.
    #[serde(default)]
    pub undrained_bytes: u64,
    /// The first of the files with undrained bytes.
    #[serde(default)]
    pub undrained_files: Vec<String>,
    #[serde(default)]
    pub buckets: Vec<BucketReport>,
    /// The imported sources on which something still depends.
    #[serde(default)]
    pub sources: Vec<SourceStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BucketReport {
    pub name: String,
    pub used_bytes: u64,
    pub segments: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SourceStatus {
    /// A directory's path on the data servers, or a URL.
    pub source: String,
    pub bytes_left: u64,
    pub segments_left: u64,
}

/// Segments that are not as their policy asks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backlog {
    /// Segments of which no good replica is left.
    pub lost: u64,
    pub short_of_copies: u64,
    /// Segments that have enough replicas, of which some are to be moved or dropped.
    pub misplaced: u64,
    /// Segments that were written to their writer's node alone, and are not yet where they belong.
    #[serde(default)]
    pub undrained: u64,
    /// Segments that lack a cached copy that policy or `stage` asks for.
    #[serde(default)]
    pub uncached: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TaskReport {
    pub succeeded: bool,
    /// What was done, and what is left for an admin, in sentences.
    pub findings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeReport {
    pub name: String,
    pub state: NodeState,
    pub address: Option<String>,
    #[serde(default)]
    pub failure_domain: String,
    /// The space that file data takes on the node.
    pub used_bytes: u64,
    #[serde(default)]
    pub tier: String,
    /// The part of `used_bytes` that may be evicted.
    #[serde(default)]
    pub cached_bytes: u64,
    /// How far the node's clock is ahead of the metadata server's. It is zero while the node is down.
    #[serde(default)]
    pub clock_offset_seconds: i64,
    pub drives: Vec<DriveStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DriveStatus {
    pub path: String,
    pub state: DriveState,
    #[serde(default)]
    pub draining: bool,
    /// Whether the disk has stalled for seconds in the last two minutes.
    pub slow: bool,
    pub used_bytes: u64,
    pub total_bytes: u64,
    pub free_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InfoReport {
    /// The kind of file: `file`, `folder`, `symlink` or `special`.
    pub kind: String,
    pub size: u64,
    pub stripe: Option<u64>,
    /// The segments below the file's size. Holes have none.
    pub segments: Vec<SegmentReport>,
    #[serde(default)]
    pub policy: Option<super::policy::PolicyReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SegmentReport {
    pub offset: u64,
    pub length: u64,
    pub sealed: bool,
    pub copies: Vec<CopyReport>,
    /// What the mover has yet to do, and what blocks it.
    #[serde(default)]
    pub pending: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopyReport {
    pub node: Option<String>,
    /// The copy's tier or bucket, or `source` for imported data that is still in place.
    pub tier: String,
    /// The drive's path, or the URL or path of a copy that is on no node.
    pub drive: String,
    #[serde(default)]
    pub cached: bool,
}
