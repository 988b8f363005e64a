//! Copies outside the drives, in buckets and imported sources, and what data servers are asked to do with them.

use std::fmt;

use bytes::Bytes;
use fanfs_layout::ObjectId;
use fanfs_xdr::{Decoder, Encoder, Xdr, XdrError, xdr_struct, xdr_union};

use super::Position;

xdr_struct! {
    #[derive(Hash)]
    pub struct Bucket {
        /// The bucket and a prefix in it, as `s3://bucket/prefix`.
        pub url: String,
        pub endpoint: Option<String>,
        pub account: Account,
    }

    /// A bucket's region, and where its keys are. What this leaves open comes from the `AWS_*` variables of whichever
    /// process calls the bucket. The keys themselves are never sent or stored.
    #[derive(Default, Hash)]
    pub struct Account {
        pub region: Option<String>,
        pub profile: Option<String>,
        /// The file with the keys, by its absolute path on the caller's machine.
        pub credentials_file: Option<String>,
    }

    /// The version of a source's file. It differs between any two versions, and is the same on every data server.
    #[derive(Hash)]
    pub struct Stamp(pub Bytes);

    /// Where an imported object's bytes begin.
    #[derive(Hash)]
    pub struct Original {
        pub source: Source,
        /// The file's path below the source, without a leading slash.
        pub path: Bytes,
        pub offset: u64,
        pub stamp: Stamp,
    }

    #[derive(Hash)]
    pub struct RemoteCopy {
        pub location: Location,
        /// The length of the object.
        pub length: u64,
        pub mount_evidence: MountEvidence,
    }

    /// What tells an imported directory from the bare mount point that is left when it is not mounted.
    #[derive(Default, Hash)]
    pub struct MountEvidence {
        /// The inode number of the source's top. An import by release 0.1 has not noted it.
        pub top_inode: Option<u64>,
        /// The innermost directory around the file that was a mount point, as a path below the source.
        pub mount_point: Option<Bytes>,
    }

    /// Asks where this object's remote copy is, for a READ with a handle to it. The answer is `None` if the object has
    /// no such copy any more.
    pub struct Describe(pub ObjectId);

    /// Reports that a READ of the object's remote copy has failed. It is answered once a client's retry will be told.
    pub struct RemoteTrouble {
        pub object: ObjectId,
        pub fault: RemoteFault,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// A directory, by its absolute path on every data server.
    Directory(Bytes),
    Prefix(Bucket),
}

/// A bucket without an account has an arm of its own, which is the form that is stored.
impl Xdr for Source {
    fn encode(&self, out: &mut Encoder) {
        match self {
            Self::Directory(path) => out.put(&0u32).put(path),
            Self::Prefix(Bucket { url, endpoint, account }) if *account == Account::default() => {
                out.put(&1u32).put(url).put(endpoint)
            }
            Self::Prefix(bucket) => out.put(&2u32).put(bucket),
        };
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        match input.get::<u32>()? {
            0 => input.get().map(Self::Directory),
            1 => Ok(Self::Prefix(Bucket {
                url: input.get()?,
                endpoint: input.get()?,
                account: Account::default(),
            })),
            2 => input.get().map(Self::Prefix),
            value => Err(XdrError::BadValue { name: "Source", value }),
        }
    }
}

xdr_union! {
    #[derive(Hash)]
    pub enum Location {
        /// A key that fanfs wrote, below the bucket's prefix. No key is ever written with other bytes.
        Archived { bucket: Bucket, key: String } = 0,
        Imported(Original) = 1,
    }

    pub enum RemoteFault {
        /// The copy is missing, has changed, or fails its checksums.
        Bad { reason: String } = 0,
        /// The source is slow, throttling, refusing everything or absent. Waiting may help.
        Away { reason: String } = 1,
        /// The bucket answers, but withholds this key until someone restores it or changes a policy.
        Refused { reason: String } = 2,
    }

    /// A data server's task on a remote copy. Each ends within a bounded time, and at once if its link closes.
    pub enum RemoteTask {
        /// Writes an object that this node holds to a bucket. It is done only once that has been verified.
        Upload { source: Position, to: RemoteCopy } = 0,
        /// Copies `length` bytes to the target, from its position on, and makes them stable. They are at most
        /// [`super::PULL_BYTES_MAX`].
        Fetch { target: Position, from: RemoteCopy, length: u64 } = 1,
        /// Checks that the copy is there, and as it was. It reads no data.
        Check(RemoteCopy) = 2,
        /// Deletes a key that fanfs wrote, if it exists.
        Erase { bucket: Bucket, key: String } = 3,
        /// Does what `Check` does, and reads all of a key that fanfs wrote against its checksums.
        Verify(RemoteCopy) = 4,
    }

    pub enum RemoteOutcome {
        Done = 0,
        Remote(RemoteFault) = 1,
        /// The fault is this node's: a fence, or a full, failed or damaged drive.
        Local(super::Outcome) = 2,
    }
}

/// Shows a URL or a path, which may hold control characters.
impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (top, below) = match self {
            Self::Archived { bucket, key } => (bucket.url.as_bytes(), key.as_bytes()),
            Self::Imported(Original { source: Source::Directory(root), path, .. }) => (&root[..], &path[..]),
            Self::Imported(Original { source: Source::Prefix(bucket), path, .. }) => {
                (bucket.url.as_bytes(), &path[..])
            }
        };
        write!(
            out,
            "{}/{}",
            String::from_utf8_lossy(top).trim_end_matches('/'),
            String::from_utf8_lossy(below)
        )
    }
}

impl RemoteCopy {
    /// Describes a copy that is in no imported directory.
    pub fn at(location: Location, length: u64) -> Self {
        Self { location, length, mount_evidence: MountEvidence::default() }
    }
}

impl Bucket {
    /// A bucket that is reached as the `AWS_*` variables say.
    pub fn at(url: impl Into<String>) -> Self {
        Self { url: url.into(), endpoint: None, account: Account::default() }
    }

    pub fn name(&self) -> Option<&str> {
        self.url.split('/').nth(2)
    }

    /// The endpoint in one spelling, whatever its case, its default port or its last slash.
    pub fn server(&self) -> Option<String> {
        let given = self.endpoint.as_deref()?;
        let parsed = url::Url::parse(given);
        Some(parsed.as_ref().map_or(given, |url| url.as_str()).trim_end_matches('/').to_owned())
    }
}

impl Source {
    /// The source as it is stored.
    pub fn without_account(&self) -> Self {
        match self {
            Self::Prefix(bucket) => Self::Prefix(Bucket { account: Account::default(), ..bucket.clone() }),
            directory => directory.clone(),
        }
    }

    /// The path or the URL. One bucket can have several endpoints, so those tell nothing apart.
    pub fn address(&self) -> &[u8] {
        match self {
            Self::Directory(path) => path,
            Self::Prefix(bucket) => bucket.url.as_bytes(),
        }
    }
}
