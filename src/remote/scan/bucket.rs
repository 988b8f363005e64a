//! Listing a bucket's keys as directories and files.

use std::collections::BTreeSet;

use bytes::Bytes;
use fanfs_control::import::{
    Child, Cursor, Item, Kind, MountIdentity, ScanReply, Scanned, Skipped, SourcePage, below,
};
use fanfs_control::{Bucket, RemoteFault, Source, Stamp};
use fanfs_layout::Timestamp;
use fanfs_xdr::List;
use futures_util::{StreamExt, stream};
use object_store::list::{PaginatedListOptions, PaginatedListResult};
use object_store::path::{self, Path};
use object_store::{Error, ObjectMeta};

use crate::storage_class::ArchivedKeys;
use crate::{Prefix, bucket_fault, in_time};

/// The most keys in a page, which is S3's own limit.
const KEYS_PER_PAGE: usize = 1000;
const PROBES_AT_A_TIME: usize = 16;

/// The prefix that all keys in the directory at `path` begin with.
fn stem(prefix: &Prefix, path: &[u8]) -> Result<String, RemoteFault> {
    let directory = if path.is_empty() { prefix.root.clone() } else { prefix.key(path)? };
    Ok(if directory.as_ref().is_empty() { String::new() } else { format!("{directory}/") })
}

fn empty_page(next: Option<Cursor>) -> SourcePage {
    SourcePage {
        mount_identity: MountIdentity::default(),
        entries: List::default(),
        skipped: List::default(),
        next,
    }
}

async fn has_keys_below(prefix: &Prefix, key: &Path) -> Result<bool, RemoteFault> {
    let options =
        PaginatedListOptions { delimiter: Some("/".into()), max_keys: Some(1), ..Default::default() };
    let stem = format!("{key}/");
    match in_time(0, async { Ok(prefix.store.list_paginated(Some(&stem), options).await) }).await? {
        Err(Error::InvalidPath { .. }) => Ok(true),
        listed => {
            let PaginatedListResult { result, page_token } = listed.map_err(bucket_fault)?;
            let goes_on = page_token.is_some_and(|token| !token.is_empty());
            Ok(goes_on || !result.objects.is_empty() || !result.common_prefixes.is_empty())
        }
    }
}

/// Lists up to `count` of the keys that begin with `stem` followed by `start`.
async fn page(
    prefix: &Prefix,
    (stem, start): (&str, &str),
    cursor: Cursor,
    mut count: usize,
) -> Result<SourcePage, RemoteFault> {
    let mut options = PaginatedListOptions { delimiter: Some("/".into()), ..Default::default() };
    match cursor {
        Cursor::Token(token) => options.page_token = Some(token),
        Cursor::AfterKey(key) => options.offset = Some(key),
        Cursor::Start | Cursor::Offset(_) => {}
    }
    let wanted = format!("{stem}{start}");
    let skipped = |key: &str, reason: &str| Skipped {
        name: Bytes::copy_from_slice(key.strip_prefix(stem).unwrap_or(key).as_bytes()),
        reason: reason.to_owned(),
    };
    let listed = loop {
        options.max_keys = Some(count);
        let wanted = Some(wanted.as_str()).filter(|it| !it.is_empty());
        let request = prefix.store.list_paginated(wanted, options.clone());
        let key = match in_time(0, async { Ok(request.await) }).await? {
            Err(Error::InvalidPath {
                source: path::Error::EmptySegment { path } | path::Error::BadSegment { path, .. },
            }) => path,
            listed => break listed.map_err(bucket_fault)?,
        };
        // One such key fails its whole page. Shorter pages close in on it, and the next begins behind it.
        if count == 1 {
            let last = if key.ends_with('/') { format!("{key}{}", char::MAX) } else { key.clone() };
            if options.offset.as_ref() == Some(&last) {
                return Err(RemoteFault::bad(format!("the server cannot list past the key {key:?}")));
            }
            let mut page = empty_page(Some(Cursor::AfterKey(last)));
            page.skipped
                .0
                .push(skipped(&key, "the key has a control character, or an empty, `.` or `..` part"));
            return Ok(page);
        }
        count = count.div_ceil(8);
    };
    if listed.result.objects.len() + listed.result.common_prefixes.len() > KEYS_PER_PAGE {
        return Err(RemoteFault::bad("the server lists more keys than it was asked for"));
    }
    let mut page = empty_page(listed.page_token.filter(|token| !token.is_empty()).map(Cursor::Token));
    let name_of = |key: &Path| {
        let name = key.as_ref().strip_prefix(stem).filter(|name| !name.is_empty());
        name.map(|name| Bytes::copy_from_slice(name.as_bytes()))
    };
    let archived = listed.result.extensions.get::<ArchivedKeys>();
    let directories = BTreeSet::from_iter(&listed.result.common_prefixes);
    let keys = listed.result.objects.iter().map(|object| object.location.to_string());
    let last = keys
        .chain(directories.iter().map(|directory| format!("{directory}/")))
        .max()
        .filter(|_| page.next.is_some());
    for object @ ObjectMeta { location, size, last_modified, .. } in &listed.result.objects {
        // `d-x` sorts between `d` and `d/`, so a page can end between a key and the directory of its name.
        let may_follow = last.as_ref().is_some_and(|last| *last < format!("{location}/"));
        if let Some(name) = name_of(location)
            && (directories.contains(location) || may_follow && has_keys_below(prefix, location).await?)
        {
            // Hadoop and s3fs have marked directories with an empty object of the same name.
            if *size > 0 {
                page.skipped
                    .0
                    .push(Skipped { name, reason: "the key has data, and is also a directory".into() });
            }
            continue;
        }
        let (seconds, nanoseconds) = (last_modified.timestamp(), last_modified.timestamp_subsec_nanos());
        let item = Item::bare(
            Kind::File { size: *size },
            Timestamp { seconds, nanoseconds: nanoseconds % 1_000_000_000 },
        );
        match (name_of(location), crate::stamp_of_object(object)) {
            (Some(name), Some(stamp)) => {
                let class = archived.and_then(|keys| keys.0.get(location.as_ref())).filter(|_| *size > 0);
                let warning = class.map(|class| {
                    format!("it is archived in {class}; reading it fails unless it is restored")
                });
                page.entries.0.push(Scanned { warning, ..Scanned::new(name, item, stamp) });
            }
            (Some(_), None) => page.skipped.0.push(skipped(location.as_ref(), "the server gives it no ETag")),
            // Consoles mark a directory with an empty object of its name.
            (None, _) if *size == 0 => {}
            (None, _) => page.skipped.0.push(skipped(stem, "the key ends with a slash, and has data")),
        }
    }
    for directory in &listed.result.common_prefixes {
        let (item, stamp) = (Item::bare(Kind::Directory, Timestamp::default()), Stamp(Bytes::new()));
        match name_of(directory) {
            Some(name) => page.entries.0.push(Scanned::new(name, item, stamp)),
            None => page.skipped.0.push(skipped("/", "the key begins with a slash")),
        }
    }
    Ok(page)
}

pub async fn check(prefix: &Prefix, mut bucket: Bucket) -> Result<ScanReply, RemoteFault> {
    page(prefix, (&stem(prefix, b"")?, ""), Cursor::Start, 1).await.map_err(|fault| fault.of(&bucket.url))?;
    bucket.url = bucket.url.trim_end_matches('/').to_owned();
    Ok(ScanReply::Checked {
        source: Source::Prefix(bucket),
        top: Item::bare(Kind::Directory, Timestamp::default()),
        warning: None,
    })
}

pub async fn list(prefix: &Prefix, path: &[u8], cursor: Cursor) -> Result<SourcePage, RemoteFault> {
    page(prefix, (&stem(prefix, path)?, ""), cursor, KEYS_PER_PAGE).await
}

/// Finds the keys that the bucket withholds. It ends early if the bucket itself has trouble, which says nothing about
/// any key.
pub async fn probe(prefix: &Prefix, path: &[u8], names: Vec<Bytes>) -> Result<ScanReply, RemoteFault> {
    let try_one = |name: Bytes| async move {
        let read = async { prefix.get(&prefix.key(&below(path, &name))?, 0..1, None).await };
        (read.await.err(), name)
    };
    let (mut answers, mut refused) =
        (stream::iter(names).map(try_one).buffered(PROBES_AT_A_TIME), Vec::new());
    while let Some((fault, name)) = answers.next().await {
        match fault {
            Some(RemoteFault::Refused { reason }) => refused.push(Skipped { name, reason }),
            Some(RemoteFault::Away { .. }) => break,
            _ => {}
        }
    }
    Ok(ScanReply::Refused(List(refused)))
}

/// Finds the children that are gone. It lists the range of keys that they span, which for neighbours takes a request or
/// two.
pub async fn lacks(prefix: &Prefix, path: &[u8], children: &[Child]) -> Result<ScanReply, RemoteFault> {
    let stem = stem(prefix, path)?;
    let key = |name: &[u8], is_directory| {
        String::from_utf8_lossy(name).into_owned() + if is_directory { "/" } else { "" }
    };
    let keys: Vec<_> = children.iter().map(|child| key(&child.name, child.is_directory)).collect();
    let found_in = |page: &SourcePage| -> Vec<String> {
        let entries = page.entries.iter().map(|entry| key(&entry.name, entry.item.is_directory()));
        entries.chain(page.skipped.iter().map(|skipped| key(&skipped.name, false))).collect()
    };
    let mut lacking: BTreeSet<_> = keys.iter().cloned().collect();
    if let Some((first, last)) = keys.iter().min().zip(keys.iter().max()) {
        // A listing can begin after a key, but not at one. So the first is looked for by its name.
        let after_first = Some(Cursor::AfterKey(format!("{stem}{first}"))).filter(|_| first != last);
        for (start, mut cursor, end) in
            [(first.trim_end_matches('/'), Some(Cursor::Start), first), ("", after_first, last)]
        {
            while let Some(from) = cursor {
                let page = page(prefix, (&stem, start), from, KEYS_PER_PAGE).await?;
                let found = found_in(&page);
                for key in found.iter() {
                    _ = lacking.remove(key);
                }
                cursor = page.next.filter(|_| found.iter().all(|key| key < end));
            }
        }
    }
    let is_lacking = keys.iter().map(|key| lacking.contains(key)).collect();
    Ok(ScanReply::Lacking { mount_identity: MountIdentity::default(), is_lacking })
}

#[cfg(test)]
mod tests {
    use object_store::ObjectStoreExt;

    use super::*;
    use crate::memory::MemoryBucket;

    #[tokio::test]
    async fn files_and_directories_are_told_apart_wherever_they_sort() {
        let bucket = MemoryBucket::default();
        for key in ["top/a/x", "top/a-b", "top/b", "top/b0/x", "top/c", "topper/d"] {
            bucket.contents.put(&key.into(), "data".into()).await.unwrap();
        }
        let prefix = bucket.buckets().open(&Bucket::at("s3://cold/top")).unwrap();
        let page = list(&prefix, b"", Cursor::Start).await.unwrap();
        let there =
            BTreeSet::from_iter(page.entries.iter().map(|it| (it.name.clone(), it.item.is_directory())));
        let wanted = [("a", true), ("a-b", false), ("b", false), ("b0", true), ("c", false)];
        assert_eq!(there, wanted.map(|(name, is_directory)| (name.into(), is_directory)).into());

        let both = |name| [false, true].map(|is_directory| Child { name: Bytes::from(name), is_directory });
        let all = ["a", "a-b", "b", "b0", "c", "d"].map(both).concat();
        for children in all.windows(1).chain(all.windows(4)) {
            let is_lacking =
                children.iter().map(|it| !there.contains(&(it.name.clone(), it.is_directory))).collect();
            let wanted = ScanReply::Lacking { mount_identity: MountIdentity::default(), is_lacking };
            assert_eq!(lacks(&prefix, b"", children).await, Ok(wanted), "{children:?}");
        }
    }

    #[tokio::test]
    async fn a_key_of_a_directory_name_hides_nothing_wherever_a_page_ends() {
        let bucket = MemoryBucket::default();
        let keys = [("d", ""), ("d-x", ""), ("d/f", "data"), ("e", "data"), ("e/f", "data"), ("z", "")];
        for (key, data) in keys {
            bucket.contents.put(&key.into(), data.into()).await.unwrap();
        }
        let prefix = bucket.buckets().open(&Bucket::at("s3://cold")).unwrap();
        for count in 1..=keys.len() {
            let (mut cursor, mut found, mut skipped) = (Some(Cursor::Start), BTreeSet::new(), Vec::new());
            while let Some(from) = cursor {
                let page = page(&prefix, ("", ""), from, count).await.unwrap();
                found.extend(page.entries.iter().map(|it| (it.name.clone(), it.item.is_directory())));
                skipped.extend(page.skipped.iter().map(|it| it.name.clone()));
                cursor = page.next;
            }
            let wanted = [("d", true), ("d-x", false), ("e", true), ("z", false)];
            assert_eq!(
                found,
                wanted.map(|(name, is_directory)| (name.into(), is_directory)).into(),
                "{count}"
            );
            assert_eq!(skipped, ["e"]);
        }
    }
}
