//! Answers `fanfs export`, which walks the tree and reads from the data servers itself.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use fanfs_control::import::{Export, ExportReply, Exported, GATES_MAX, Listed, Outside, ReadRoute};
use fanfs_control::{Link, Sought, Source};
use fanfs_layout::{FileId, NamespacePath};
use fanfs_xdr::List;

use super::Imports;
use super::accounts::completed;
use super::gates::{confine, gates_above};
use super::items::item_of;
use crate::error::{FsError, quoted};
use crate::fs::{Inquiry, Tx};
use crate::namespace::{listing, resolve};
use crate::objects::{Access, Segment, segment, source_usage};
use crate::schema::{Cookie, IMPORTS, INODES, ImportJob};
use crate::state::Use;
use crate::txn::{Retry, Txn};

const ENTRIES_PER_PAGE: usize = 256;

fn as_path(source: &Source) -> &Path {
    Path::new(OsStr::from_bytes(source.address()))
}

fn exported(tx: &mut Tx, file: FileId) -> Result<Exported, FsError> {
    let inode = tx.inode(file)?;
    tx.check_end_is_known(&inode)?;
    Ok(Exported {
        item: item_of(tx, &inode)?,
        version: inode.version,
        may_have_holes: inode.file().is_ok_and(|body| body.allocated_bytes < body.size),
        is_being_written: inode.file().is_ok() && tx.state().may_be_written(file)?,
    })
}

/// Says why the key that holds this part of the file was refused, if it just was.
fn refusal_at(tx: &mut Tx, file: FileId, offset: u64) -> Result<Option<String>, FsError> {
    let inode = tx.inode(file)?;
    let Some(Segment { object, .. }) = segment(tx, &inode, inode.file()?.stripe.segment_at(offset))? else {
        return Ok(None);
    };
    Ok(tx.fs().objects().remotes().refusal(object.id, tx.now()).map(Into::into))
}

fn listed(txn: &mut Txn, name: Bytes, file: FileId) -> Result<Listed, FsError> {
    Ok(Listed { name, file, is_directory: txn.inode(file)?.is_directory() })
}

fn list_page(txn: &mut Txn, directory: FileId, after: Cookie) -> Result<ExportReply, FsError> {
    txn.inode(directory)?;
    let entries = txn.scan(&listing(directory, after), ENTRIES_PER_PAGE)?;
    txn.preload(entries.iter().map(|entry| INODES.at(entry.file)))?;
    let next = entries.get(ENTRIES_PER_PAGE - 1).map(|last| last.cookie.0);
    let entries = entries.into_iter().map(|entry| listed(txn, entry.name, entry.file));
    Ok(ExportReply::Page { entries: entries.collect::<Result<_, FsError>>()?, next })
}

/// Gives the sources of imports, of deleted ones too, that an export of `path` would write into.
fn sources_in_the_way(txn: &mut Txn, path: &[Bytes], target: &Source) -> Result<Vec<Source>, FsError> {
    let mut sources = Vec::new();
    for ImportJob { source, .. } in txn.scan_all(&IMPORTS.all())? {
        let is_reached = match as_path(&source).strip_prefix(as_path(target)) {
            Ok(rest) => {
                let rest = rest.iter().map(|name| Bytes::copy_from_slice(name.as_bytes()));
                resolve(txn, &Vec::from_iter(path.iter().cloned().chain(rest)))?.is_some()
            }
            Err(_) => as_path(target).starts_with(as_path(&source)),
        };
        if is_reached {
            sources.push(source);
        }
    }
    Ok(sources)
}

impl Imports {
    pub async fn export(&self, request: Export, link: &Link) -> ExportReply {
        let reply = tokio::select! {
            biased;
            reply = Box::pin(self.answer_export(request, link)) => reply,
            () = link.connection().closed() => return ExportReply::Again,
        };
        reply.unwrap_or_else(|error| match error.downcast_ref() {
            Some(FsError::Wait) => ExportReply::Again,
            Some(FsError::Stale) => ExportReply::Gone,
            _ => ExportReply::Failed { reason: format!("{error:#}") },
        })
    }

    async fn answer_export(&self, request: Export, link: &Link) -> anyhow::Result<ExportReply> {
        Ok(match request {
            Export::Begin { path, target } => self.begin_export(&path, target).await?,
            Export::List { directory, after } => {
                self.fs.commit(|tx| list_page(tx, directory, Cookie(after))).await?
            }
            Export::Look(file) => ExportReply::Found(self.look_at(file).await?),
            Export::Confine { mut item, gates } => {
                let warning = confine(&self.groups, &mut item, &gates).await?;
                ExportReply::Confined { item, warning }
            }
            Export::FindData { file, offset } => match self.io.seek(file, offset, Sought::Data).await? {
                (Some(start), _) => {
                    let (hole, size) = self.io.seek(file, start, Sought::Hole).await?;
                    ExportReply::Data { start, end: hole.unwrap_or(size) }
                }
                (None, size) => ExportReply::Data { start: size, end: size },
            },
            Export::Grant { file, offset, has_failed } => {
                if has_failed {
                    self.io.investigate(file, offset, 1).await;
                }
                self.grant_read(file, offset, link).await?
            }
        })
    }

    async fn look_at(&self, file: FileId) -> Result<Exported, FsError> {
        // The holder of a write delegation may have bytes that no server has seen, and so may one in doubt.
        let mut inquiry = Inquiry::default();
        let recall = self.fs.run(Retry::Briefly, |tx| {
            if self.fs.state().grace().lasts() {
                return Err(FsError::Wait);
            }
            tx.state().clear_delegations(None, file, Use::Read)?;
            tx.check_certain(file, None, &mut inquiry)
        });
        recall.await.provisional()?;
        self.io.refresh(file).await?;
        self.fs.commit(|tx| exported(tx, file)).await
    }

    async fn grant_read(&self, file: FileId, offset: u64, link: &Link) -> anyhow::Result<ExportReply> {
        let access = Access::Read { client: Some(link.connection().peer().ip()) };
        let grant = self.fs.commit(|tx| tx.grant(file, offset, access)).await;
        if matches!(grant, Err(FsError::Io))
            && let Some(reason) = self.fs.attempt(|tx| refusal_at(tx, file, offset)).await?
        {
            bail!("cannot read {reason}");
        }
        let grant = grant?;
        let routes = grant.routes().iter().map(|route| ReadRoute {
            address: route.address.for_client(link.connection().local().ip()),
            handle: self.io.position(route.handle, offset).handle,
        });
        Ok(ExportReply::Granted { routes: routes.collect(), end: grant.first().handle.range().end })
    }

    async fn begin_export(&self, path: &[u8], target: Outside) -> anyhow::Result<ExportReply> {
        let parsed = NamespacePath::parse(path).ok_or(FsError::BadName).with_context(|| quoted(path))?;
        let (names, target) =
            (parsed.names(), self.fs.attempt(|tx| completed(tx, target.clone(), None)).await?);
        let find = self.fs.commit(|tx| {
            let file = resolve(tx, names)?.ok_or(FsError::NotFound)?;
            let top = listed(tx, names.last().cloned().unwrap_or_default(), file)?;
            // A single file goes into the target under its name.
            let directory = if top.is_directory { names } else { &names[..names.len() - 1] };
            Ok((sources_in_the_way(tx, directory, &target)?, top, gates_above(tx, names)?))
        });
        let (sources, top, gates) = find.await.with_context(|| quoted(path))?;
        ensure!(gates.len() <= GATES_MAX, "more than {GATES_MAX} directories above it keep people out");
        self.mover.index_dependents().await?;
        for source in sources {
            if self.fs.commit(|tx| source_usage(tx, &source)).await?.is_some() {
                bail!(
                    "that would write into {}, which imported files are still read from",
                    quoted(source.address())
                );
            }
        }
        Ok(ExportReply::Begun { top, target, gates: List(gates) })
    }
}
