//! Writes to a bucket: one object to a file, with its attributes in the object's metadata.

use anyhow::bail;
use bytes::Bytes;
use fanfs_control::import::{Gate, Item, Kind, below};
use fanfs_layout::Timestamp;
use fanfs_remote::{Prefix, request};
use futures_util::{Stream, TryStreamExt};
use object_store::list::PaginatedListOptions;
use object_store::path::Path;
use object_store::{Attribute, Attributes, Error, GetOptions, PutMode, PutMultipartOptions, PutOptions};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rustix::fs::FileType;

use super::read::{PIECE_BYTES_MIN, Piece};
use super::{Presence, Spot, Target, Warnings};

/// The most text for extended attributes, as S3 takes 2 KiB of metadata in all.
const XATTRS_TEXT_BYTES_MAX: usize = 1800;
const PARTS_AT_A_TIME: usize = 8;
const ACL_WARNING: &str = "a bucket cannot hold its ACL, and its mode gives nobody more than the ACL did";
const MODIFIED: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("mtime"));

pub struct Objects(Prefix);

fn seconds(Timestamp { seconds, nanoseconds }: Timestamp) -> String {
    let total = i128::from(seconds) * 1_000_000_000 + i128::from(nanoseconds);
    let (sign, total) = (if total < 0 { "-" } else { "" }, total.abs());
    format!("{sign}{}.{:09}", total / 1_000_000_000, total % 1_000_000_000)
}

/// The type and size of an item's object. A symbolic link's object holds its target.
fn type_and_size(item: &Item) -> anyhow::Result<(FileType, u64)> {
    match &item.kind {
        &Kind::File { size } => Ok((FileType::RegularFile, size)),
        Kind::Symlink(target) => Ok((FileType::Symlink, target.len() as u64)),
        _ => bail!("a bucket cannot hold a special file"),
    }
}

fn metadata(item: &Item, warnings: &mut Warnings) -> anyhow::Result<Attributes> {
    let encoded = |bytes| percent_encode(bytes, NON_ALPHANUMERIC);
    let xattrs = item.xattrs.iter().map(|it| format!("user.{}={}", encoded(&it.name), encoded(&it.value)));
    let mut xattrs = Vec::from_iter(xattrs).join("&");
    if xattrs.len() > XATTRS_TEXT_BYTES_MAX {
        warnings.push("its extended attributes do not fit an object's metadata".into());
        xattrs.clear();
    }
    warnings.extend(item.acl.as_ref().map(|_| ACL_WARNING.into()));
    let fields = [
        ("mode", (type_and_size(item)?.0.as_raw_mode() | item.mode_without_acl()).to_string()),
        ("uid", item.owner.uid.to_string()),
        ("gid", item.owner.gid.to_string()),
        ("atime", seconds(item.accessed)),
        ("mtime", seconds(item.modified)),
        ("xattrs", xattrs),
    ];
    let fields = fields.into_iter().filter(|(_, value)| !value.is_empty());
    Ok(fields.map(|(name, value)| (Attribute::Metadata(name.into()), value)).collect())
}

impl Objects {
    /// Opens the target. It fails once if the bucket cannot be reached, and not for every file.
    pub async fn open(prefix: Prefix) -> anyhow::Result<Self> {
        let (stem, options) = (format!("{}/.fanfs-export", prefix.root), PaginatedListOptions::default());
        request(0, prefix.store.list_paginated(Some(&stem), options)).await?;
        Ok(Self(prefix))
    }

    async fn put_in_parts(
        &self,
        key: &Path,
        (attributes, size): (Attributes, u64),
        pieces: impl Stream<Item = anyhow::Result<Piece>>,
    ) -> anyhow::Result<()> {
        let options = PutMultipartOptions { attributes, ..Default::default() };
        let mut upload = request(0, self.0.store.put_multipart_opts(key, options)).await?;
        let send = |Piece { data, memory, .. }| {
            let sent = request((data.len() * PARTS_AT_A_TIME) as u64, upload.put_part(data.into()));
            async move { sent.await.map(|()| drop(memory)) }
        };
        let mut outcome = pieces.try_for_each_concurrent(PARTS_AT_A_TIME, send).await;
        if outcome.is_ok() {
            outcome = request(size, upload.complete()).await.map(drop);
        }
        if outcome.is_err() {
            // The first error is the one to tell.
            let _ = request(0, upload.abort()).await;
        }
        outcome
    }
}

impl Target for Objects {
    /// A directory's path, which is all that a bucket needs of it.
    type Directory = Bytes;
    const IS_FILE_SYSTEM: bool = false;

    async fn enter(&self, parent: &Bytes, name: &Bytes) -> anyhow::Result<(Bytes, bool)> {
        Ok((below(parent, name), false))
    }

    async fn close_gate(&self, _: &Bytes, _: &Item) -> anyhow::Result<Option<Gate>> {
        Ok(None)
    }

    async fn leave(&self, _: Bytes, _: Item, is_empty: bool) -> anyhow::Result<Warnings> {
        Ok(Vec::from_iter(is_empty.then(|| "a bucket cannot hold an empty directory".into())))
    }

    async fn presence(&self, directory: &Bytes, name: &Bytes, item: &Item) -> anyhow::Result<Presence> {
        let (key, (_, size)) = (self.0.key(&below(directory, name))?, type_and_size(item)?);
        let look = async {
            match self.0.store.get_opts(&key, GetOptions { head: true, ..GetOptions::default() }).await {
                Err(Error::NotFound { .. }) => Ok(Presence::Absent),
                found => found.map(|found| {
                    let modified = found.attributes.get(&MODIFIED).map(AsRef::as_ref);
                    let is_same = found.meta.size == size && modified == Some(&seconds(item.modified)[..]);
                    if is_same { Presence::Same } else { Presence::Different }
                }),
            }
        };
        request(0, look).await
    }

    /// Does nothing, as the bucket's policy decides who reads an object.
    async fn tighten(&self, _: &Spot<'_, Bytes>, _: &Item) -> anyhow::Result<Warnings> {
        Ok(Warnings::new())
    }

    async fn put(
        &self,
        spot: &Spot<'_, Bytes>,
        item: &Item,
        pieces: impl Stream<Item = anyhow::Result<Piece>>,
    ) -> anyhow::Result<Warnings> {
        let (key, mut warnings) = (self.0.key(&below(spot.directory, &spot.listed.name))?, Warnings::new());
        let attributes = metadata(item, &mut warnings)?;
        if item.size() > PIECE_BYTES_MIN {
            return self.put_in_parts(&key, (attributes, item.size()), pieces).await.map(|()| warnings);
        }
        let (data, _memory) = match (&item.kind, pieces.try_collect::<Vec<_>>().await?.pop()) {
            (Kind::Symlink(target), _) => (target.clone(), None),
            (_, Some(Piece { data, memory, .. })) => (data.into(), Some(memory)),
            (_, None) => (Bytes::new(), None),
        };
        let mode = if spot.presence == Presence::Absent { PutMode::Create } else { PutMode::Overwrite };
        let options = PutOptions { mode, attributes, ..Default::default() };
        request(PIECE_BYTES_MIN, self.0.store.put_opts(&key, data.into(), options)).await.map(|_| warnings)
    }

    async fn link(&self, _: &Spot<'_, Bytes>, _: Bytes) -> anyhow::Result<()> {
        bail!("a bucket has no hard links")
    }
}
