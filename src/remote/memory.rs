//! A bucket in memory that fails as S3 does. It uses only tokio's clock, so a simulation stays exact.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::list::{PaginatedListOptions, PaginatedListResult, PaginatedListStore};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart,
};
use parking_lot::Mutex;

use super::Buckets;

const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Healthy,
    /// Every request takes this long.
    Slow(Duration),
    /// Requests wait until the condition changes.
    Hung,
    Throttling,
    /// The bucket does not exist.
    Absent,
    /// Writes and deletes take effect, and then fail.
    LosingReplies,
    /// Every request is denied, as when a policy has changed.
    Denying,
    /// Writes succeed, with one bit changed.
    Corrupting,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub gets: u64,
    pub bytes_got: u64,
    /// Multipart uploads that were neither completed nor aborted.
    pub open_uploads: u64,
}

/// A bucket in memory. Clones are the same bucket. As an [`ObjectStore`] it is subject to its condition; its own
/// methods are not.
#[derive(Clone, Debug, Default)]
pub struct MemoryBucket {
    pub contents: Arc<InMemory>,
    condition: Arc<Mutex<Condition>>,
    counts: Arc<Mutex<Counts>>,
    /// The keys that are listed but not given out, each with the code of the error.
    pub withheld: Arc<Mutex<BTreeMap<Path, &'static str>>>,
}

impl MemoryBucket {
    /// Buckets in which every name stands for this one.
    pub fn buckets(&self) -> Buckets {
        let bucket = self.clone();
        Buckets::new(move |_, _| Ok(Arc::new(bucket.clone())))
    }

    pub fn set(&self, condition: Condition) {
        *self.condition.lock() = condition;
    }

    pub fn counts(&self) -> Counts {
        *self.counts.lock()
    }

    pub async fn keys(&self) -> Vec<Path> {
        self.contents.list(None).map_ok(|object| object.location).try_collect().await.unwrap()
    }

    pub async fn edit(&self, key: &Path, change: impl FnOnce(&mut Vec<u8>)) {
        let mut data = self.contents.get(key).await.unwrap().bytes().await.unwrap().to_vec();
        change(&mut data);
        self.contents.put(key, data.into()).await.unwrap();
    }

    async fn admit(&self) -> Result<Condition> {
        loop {
            let condition = *self.condition.lock();
            match condition {
                Condition::Hung => tokio::time::sleep(LOOK_AGAIN_AFTER).await,
                Condition::Throttling => return Err(refusal("SlowDown")),
                Condition::Denying => return Err(forbidden("AccessDenied")),
                Condition::Absent => return Err(not_found("NoSuchBucket")),
                Condition::Slow(delay) => {
                    tokio::time::sleep(delay).await;
                    return Ok(condition);
                }
                _ => return Ok(condition),
            }
        }
    }
}

impl From<&MemoryBucket> for Buckets {
    fn from(bucket: &MemoryBucket) -> Self {
        bucket.buckets()
    }
}

impl Condition {
    fn reply<T>(self, outcome: Result<T>) -> Result<T> {
        if self == Self::LosingReplies { Err(refusal("InternalError")) } else { outcome }
    }

    fn carry(self, payload: PutPayload) -> PutPayload {
        if self != Self::Corrupting || payload.content_length() == 0 {
            return payload;
        }
        let mut data = Bytes::from(payload).to_vec();
        let middle = data.len() / 2;
        data[middle] ^= 1;
        data.into()
    }
}

fn refusal(code: &str) -> Error {
    Error::Generic { store: "S3", source: format!("<Code>{code}</Code>").into() }
}

fn forbidden(code: &str) -> Error {
    Error::PermissionDenied { path: String::new(), source: format!("<Code>{code}</Code>").into() }
}

fn not_found(code: &str) -> Error {
    Error::NotFound { path: String::new(), source: format!("<Code>{code}</Code>").into() }
}

impl fmt::Display for MemoryBucket {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("MemoryBucket")
    }
}

#[async_trait]
impl ObjectStore for MemoryBucket {
    async fn put_opts(&self, key: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let condition = self.admit().await?;
        condition.reply(self.contents.put_opts(key, condition.carry(payload), options).await)
    }

    async fn put_multipart_opts(
        &self,
        key: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.admit().await?;
        self.counts.lock().open_uploads += 1;
        Ok(Box::new(Upload {
            bucket: self.clone(),
            parts: self.contents.put_multipart(key).await?,
            is_open: true,
        }))
    }

    async fn get_opts(&self, key: &Path, options: GetOptions) -> Result<GetResult> {
        self.admit().await?;
        self.counts.lock().gets += 1;
        if let Some(code) = self.withheld.lock().get(key) {
            return Err(forbidden(code));
        }
        let answer = self.contents.get_opts(key, options).await.map_err(|error| match error {
            Error::NotFound { .. } => not_found("NoSuchKey"),
            Error::Generic { .. } => refusal("InvalidRange"),
            other => other,
        })?;
        self.counts.lock().bytes_got += answer.range.end - answer.range.start;
        Ok(answer)
    }

    fn delete_stream(&self, keys: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let bucket = self.clone();
        let delete = move |key: Path| {
            let bucket = bucket.clone();
            async move { bucket.admit().await?.reply(bucket.contents.delete(&key).await).map(|()| key) }
        };
        keys.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (bucket, prefix) = (self.clone(), prefix.cloned());
        let listing = async move { bucket.admit().await.map(|_| bucket.contents.list(prefix.as_ref())) };
        stream::once(listing).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.admit().await?;
        self.contents.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.admit().await?.reply(self.contents.copy_opts(from, to, options).await)
    }
}

#[async_trait]
impl PaginatedListStore for MemoryBucket {
    /// Lists a page, always with the delimiter `/`.
    async fn list_paginated(
        &self,
        prefix: Option<&str>,
        options: PaginatedListOptions,
    ) -> Result<PaginatedListResult> {
        let prefix = prefix.unwrap_or_default();
        let directory = prefix.rsplit_once('/').map(|(directory, _)| Path::parse(directory)).transpose()?;
        let mut result = self.list_with_delimiter(directory.as_ref()).await?;
        let after = options.page_token.or(options.offset).unwrap_or_default();
        let directories = result.common_prefixes.iter().map(|directory| format!("{directory}/"));
        let mut keys: Vec<_> =
            directories.chain(result.objects.iter().map(|it| it.location.to_string())).collect();
        keys.retain(|key| key.starts_with(prefix) && *key > after);
        keys.sort();
        let rest = keys.split_off(keys.len().min(options.max_keys.unwrap_or(1000)));
        result.common_prefixes.retain(|directory| keys.contains(&format!("{directory}/")));
        result.objects.retain(|object| keys.contains(&object.location.to_string()));
        Ok(PaginatedListResult { result, page_token: keys.pop().filter(|_| !rest.is_empty()) })
    }
}

#[derive(Debug)]
struct Upload {
    bucket: MemoryBucket,
    parts: Box<dyn MultipartUpload>,
    is_open: bool,
}

impl Upload {
    fn close(&mut self) {
        self.bucket.counts.lock().open_uploads -= u64::from(std::mem::take(&mut self.is_open));
    }
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, payload: PutPayload) -> UploadPart {
        let bucket = self.bucket.clone();
        let stored = self.parts.put_part(bucket.condition.lock().carry(payload));
        Box::pin(async move { bucket.admit().await?.reply(stored.await) })
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let condition = self.bucket.admit().await?;
        self.close();
        condition.reply(self.parts.complete().await)
    }

    async fn abort(&mut self) -> Result<()> {
        let condition = self.bucket.admit().await?;
        self.close();
        condition.reply(self.parts.abort().await)
    }
}
