//! Listing a source for an import, a page of one folder at a time. Only a probe reads a byte of a file.

mod bucket;
mod folder;
mod holes;

use bytes::Bytes;
use fanfs_control::import::{Question, Scan, ScanReply};
use fanfs_control::{RemoteFault, Source};
use fanfs_xdr::List;

use super::Remotes;

impl Remotes {
    /// Answers a question about a source. `drives` are this node's, by their paths.
    pub async fn scan(&self, Scan { source, question }: Scan, drives: Vec<String>) -> ScanReply {
        let answer = async {
            match (source, question) {
                (Source::Folder(root), Question::Check) => {
                    let top = Bytes::from_static(b"/");
                    let resolve = move |_: &_| Ok(folder::resolve(&root, &drives));
                    let root = self.folders.run(&top, resolve).await??;
                    let top = self.folders.run(&root, folder::describe_top).await?;
                    Ok(ScanReply::Checked {
                        source: Source::Folder(root),
                        top: top.item,
                        warning: top.warning,
                    })
                }
                (Source::Folder(root), Question::List { path, cursor }) => self
                    .folders
                    .run(&root, move |top| folder::list(top, &path, &cursor))
                    .await
                    .map(ScanReply::Page),
                (Source::Folder(root), Question::Lacks { path, children }) => {
                    self.folders.run(&root, move |top| folder::lacks(top, &path, &children)).await
                }
                (Source::Folder(root), Question::Gates) => {
                    let path = root.clone();
                    self.folders.run(&root, move |_| folder::gates_above(&path)).await.map(ScanReply::Gates)
                }
                // The listing has tried each file.
                (Source::Folder(_), Question::Probe { .. }) => Ok(ScanReply::Refused(List::default())),
                (Source::Prefix(name), question) => {
                    let prefix = self.buckets.open(&name)?;
                    match question {
                        Question::Check => bucket::check(&prefix, name).await,
                        Question::List { path, cursor } => {
                            bucket::list(&prefix, &path, cursor).await.map(ScanReply::Page)
                        }
                        Question::Lacks { path, children } => bucket::lacks(&prefix, &path, &children).await,
                        Question::Gates => Ok(ScanReply::Gates(List::default())),
                        Question::Probe { path, names } => bucket::probe(&prefix, &path, names.0).await,
                    }
                }
            }
        };
        answer.await.unwrap_or_else(|fault: RemoteFault| ScanReply::Failed { reason: fault.to_string() })
    }
}
