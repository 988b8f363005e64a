//! What makes a directory a drive: its identity file and its journal.
//!
//! Formatting prepares the journal under another name, then writes the identity, then renames the journal.
//! A crash therefore leaves either a directory that is still blank, or a drive whose format can be finished.

use std::io;

use anyhow::{Context, bail, ensure};
use fanfs_control::{DriveIdentity, DriveUuid};
use fanfs_layout::{ClusterId, ObjectId};
use serde::{Deserialize, Serialize};

use crate::disk::{Disk, Durability, IfMissing};
use crate::journal::{self, Shape};

const FORMAT: u32 = 2;
/// The oldest format that opens. It is format 2 without bundles.
const FORMAT_MIN: u32 = 1;
pub const IDENTITY: &str = "identity";
const NEW_IDENTITY: &str = "identity.new";
pub const JOURNAL: &str = "journal";
pub const NEW_JOURNAL: &str = "journal.new";
const OBJECTS: &str = "objects";
const SUMS: &str = "sums";
pub const BUNDLES: &str = "bundles";
pub const SPARE: &str = "spare";
const PACK_SUFFIX: &str = ".heads";
const IDENTITY_BYTES_MAX: usize = 4096;

pub const SHARDS: u64 = 256;
/// How many neighbouring ids share a directory, so that a burst of new files dirties few blocks of directories and
/// inodes.
pub const IDS_PER_RUN: u64 = 64;

pub fn shard_of(object: ObjectId) -> u64 {
    object.0 / IDS_PER_RUN % SHARDS
}

pub fn shard_name(shard: u64) -> String {
    format!("{OBJECTS}/{shard:02x}")
}

pub fn object_name(object: ObjectId) -> String {
    format!("{OBJECTS}/{:02x}/{object}", shard_of(object))
}

/// The name of an object's checksum file, for the checksums that are not inline.
pub fn sums_name(object: ObjectId) -> String {
    format!("{SUMS}/{:02x}/{object}", shard_of(object))
}

pub fn pack_directory_name(pack: u64) -> String {
    format!("{SUMS}/{:02x}", pack % SHARDS)
}

pub fn pack_name(pack: u64) -> String {
    format!("{}/{pack:x}{PACK_SUFFIX}", pack_directory_name(pack))
}

/// The number of the pack that has this name in its directory.
pub fn pack_number(name: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_suffix(PACK_SUFFIX)?, 16).ok()
}

pub fn bundle_name(bundle: u64) -> String {
    format!("{BUNDLES}/{bundle:08x}")
}

/// The number of the bundle that has this name in its directory.
pub fn bundle_number(name: &str) -> Option<u64> {
    u64::from_str_radix(name, 16).ok()
}

pub fn directory_names() -> Vec<String> {
    let tree = |top: &'static str| {
        std::iter::once(top.to_owned()).chain((0..SHARDS).map(move |shard| format!("{top}/{shard:02x}")))
    };
    tree(OBJECTS).chain(tree(SUMS)).collect()
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct IdentityFile {
    format: u32,
    cluster: String,
    drive: String,
    journal_bytes: u64,
}

impl IdentityFile {
    fn text(&self) -> serde_json::Result<Vec<u8>> {
        Ok([serde_json::to_vec_pretty(self)?, b"\n".into()].concat())
    }

    fn parse(text: &[u8]) -> Option<(DriveIdentity, Shape)> {
        let file: Self = serde_json::from_slice(text).ok()?;
        let id = |hex: &str| u128::from_str_radix(hex, 16).ok().map(u128::to_be_bytes);
        let identity =
            DriveIdentity { cluster: ClusterId(id(&file.cluster)?), uuid: DriveUuid(id(&file.drive)?) };
        Some((identity, Shape::new(file.journal_bytes, &identity.uuid.0)?))
    }
}

/// Reads a drive's identity, or returns `None` if its directory is blank.
pub async fn read(disk: &impl Disk) -> anyhow::Result<Option<(DriveIdentity, Shape)>> {
    let file = match disk.open(IDENTITY, IfMissing::Fail).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return check_blank(disk).await.map(|()| None);
        }
        file => file.context("cannot open its identity file")?,
    };
    let text = disk.read(&file, 0, IDENTITY_BYTES_MAX).await.context("cannot read its identity file")?;
    if let Ok(Version { format }) = serde_json::from_slice(&text)
        && !(FORMAT_MIN..=FORMAT).contains(&format)
    {
        bail!(
            "it has drive format {format}, and this fanfs knows formats {FORMAT_MIN} to {FORMAT}; run a newer fanfs"
        );
    }
    IdentityFile::parse(&text).map(Some).context("its identity file is damaged")
}

/// Marks a drive of an older format as the present one, so that an older fanfs refuses it by name.
///
/// The text is replaced where it lies. That needs no space, and it fits a sector, which a power cut does not tear.
pub async fn upgrade(disk: &impl Disk) -> io::Result<()> {
    let file = disk.open(IDENTITY, IfMissing::Fail).await?;
    let old = disk.read(&file, 0, IDENTITY_BYTES_MAX).await?;
    let identity: IdentityFile = serde_json::from_slice(&old)?;
    if identity.format < FORMAT {
        let mut text = IdentityFile { format: FORMAT, ..identity }.text()?;
        text.resize(text.len().max(old.len()), b' ');
        disk.write(&file, 0, vec![text.into()], Durability::Cached).await?;
    }
    // Also if a server that was killed has written it.
    disk.sync(&file).await
}

async fn check_blank(disk: &impl Disk) -> anyhow::Result<()> {
    for name in [IDENTITY, JOURNAL, OBJECTS] {
        ensure!(
            !disk.exists(name).await?,
            "it holds `{name}` but has no identity file; restore that file, or empty the directory to start afresh"
        );
    }
    Ok(())
}

pub async fn format(disk: &impl Disk, cluster: ClusterId, journal_bytes: u64) -> anyhow::Result<()> {
    check_blank(disk).await?;
    let uuid: u128 = rand::random();
    let shape = Shape::new(journal_bytes, &uuid.to_be_bytes()).context("no journal can have that size")?;
    let file = disk.open(NEW_JOURNAL, IfMissing::Create).await?;
    if let Err(error) = journal::format(disk, &file, shape).await {
        disk.remove(NEW_JOURNAL).await?;
        return Err(error).context(format!("cannot write a journal of {} MiB", journal_bytes >> 20));
    }
    let text = IdentityFile {
        format: FORMAT,
        cluster: format!("{:032x}", u128::from_be_bytes(cluster.0)),
        drive: format!("{uuid:032x}"),
        journal_bytes,
    }
    .text()?;
    let file = disk.open(NEW_IDENTITY, IfMissing::Create).await?;
    disk.truncate(&file, 0).await?;
    disk.write(&file, 0, vec![text.into()], Durability::Cached).await?;
    disk.sync(&file).await?;
    Ok(disk.rename(NEW_IDENTITY, IDENTITY).await?)
}
