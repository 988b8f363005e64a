//! Answers `fanfs export`, which walks the tree and reads from the data servers itself.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use fanfs_control::import::{
    Export, ExportReply, Exported, GATES_MAX, Gate, Item, Kind, Listed, Outside, Owner, ReadRoute,
};
use fanfs_control::{Link, Sought, Source};
use fanfs_layout::{DataHandle, FileId, NamespacePath, Rights};
use fanfs_xdr::List;

use super::quoted;
use crate::MetadataServer;
use crate::certainty::Inquiry;
use crate::core::Core;
use crate::data::Access;
use crate::error::FsError;
use crate::namespace::{Body, Cookie, Device, Inode};
use crate::state::Use;
use crate::volume::ROOT;

const ENTRIES_PER_PAGE: usize = 256;

fn as_path(source: &Source) -> &Path {
    Path::new(OsStr::from_bytes(source.address()))
}

impl Inode {
    /// All about it but its extended attributes.
    pub(super) fn as_item(&self) -> Item {
        let kind = match &self.body {
            Body::File(body) => Kind::File { size: body.size },
            Body::Folder(_) => Kind::Directory,
            &Body::Block(Device { major, minor }) => Kind::Block { major, minor },
            &Body::Character(Device { major, minor }) => Kind::Character { major, minor },
            Body::Symlink(target) => Kind::Symlink(target.clone()),
            Body::Socket => Kind::Socket,
            Body::Fifo => Kind::Fifo,
        };
        Item {
            mode: self.mode,
            acl: self.acl.is_some().then(|| List(self.acl_entries())),
            owner: Owner { uid: self.uid, gid: self.gid },
            links: self.links,
            accessed: self.accessed,
            ..Item::bare(kind, self.modified)
        }
    }
}

impl Core {
    /// The gates of the folders above `path`.
    fn gates_above(&mut self, path: &[Bytes]) -> Result<Vec<Gate>, FsError> {
        let (mut gates, mut folder) = (Vec::new(), ROOT);
        for name in path {
            let gate = Gate::of(&self.tables.inode(folder)?.as_item());
            gates.extend(gate.filter(|gate| !gates.contains(gate)));
            folder = self.tables.entry(folder, name)?.ok_or(FsError::NotFound)?.file;
        }
        Ok(gates)
    }

    fn exported(&mut self, file: FileId) -> Result<Exported, FsError> {
        let inode = self.tables.inode(file)?;
        let item = Item { xattrs: self.xattrs_of(&inode)?, ..inode.as_item() };
        Ok(Exported {
            item,
            version: inode.version,
            may_have_holes: inode.file().is_ok_and(|body| body.allocated_bytes < body.size),
            is_being_written: inode.file().is_ok() && self.state.may_be_written(file),
        })
    }

    /// Why the key that holds this part of the file was refused, if it just was.
    fn refusal_at(&mut self, file: FileId, offset: u64) -> Result<Option<String>, FsError> {
        let inode = self.tables.inode(file)?;
        let segment = self.tables.segment(&inode, inode.file()?.stripe.segment_at(offset))?;
        Ok(segment.and_then(|it| self.mover.remotes.refusal(it.object.id, self.now)).map(Into::into))
    }

    fn listed(&mut self, name: Bytes, file: FileId) -> Result<Listed, FsError> {
        Ok(Listed { name, file, is_directory: self.tables.inode(file)?.is_directory() })
    }

    /// The sources of imports, of deleted ones too, that an export of `path` would write into.
    fn sources_in_the_way(&mut self, path: &[Bytes], target: &Source) -> Result<Vec<Source>, FsError> {
        let mut sources = Vec::new();
        for source in self.tables.jobs()?.into_iter().map(|job| job.source) {
            let is_reached = match as_path(&source).strip_prefix(as_path(target)) {
                Ok(rest) => {
                    let rest = rest.iter().map(|name| Bytes::copy_from_slice(name.as_bytes()));
                    self.tables.resolve(&Vec::from_iter(path.iter().cloned().chain(rest)))?.is_some()
                }
                Err(_) => as_path(target).starts_with(as_path(&source)),
            };
            sources.extend(is_reached.then_some(source));
        }
        Ok(sources)
    }
}

impl MetadataServer {
    pub(crate) async fn export(&self, request: Export, link: &Link) -> ExportReply {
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
            Export::List { directory: folder, after } => {
                let page = |core: &mut Core| {
                    core.tables.inode(folder)?;
                    let entries = core.tables.list(folder, Cookie(after), ENTRIES_PER_PAGE)?;
                    let next = entries.get(ENTRIES_PER_PAGE - 1).map(|last| last.cookie.0);
                    let entries = entries.into_iter().map(|entry| core.listed(entry.name, entry.file));
                    Ok(ExportReply::Page { entries: entries.collect::<Result<_, FsError>>()?, next })
                };
                self.durably(page).await?
            }
            Export::Look(file) => {
                // The holder of a write delegation may have bytes that no server has seen, and so may one in doubt.
                let mut inquiry = Inquiry::default();
                let recall = |core: &mut Core| match core.state.in_grace() {
                    true => Err(FsError::Wait),
                    false => core
                        .clear_delegations(None, file, Use::Read)
                        .and_then(|()| core.check_certain(file, None, &mut inquiry)),
                };
                self.persist(recall).await.0?;
                self.refresh(file).await?;
                let look = |core: &mut Core| {
                    let inode = core.tables.inode(file)?;
                    core.check_end_is_known(&inode).and_then(|()| core.exported(file))
                };
                ExportReply::Found(self.durably(look).await?)
            }
            Export::Confine { mut item, gates } => {
                let warning = self.confine(&mut item, &gates).await?;
                ExportReply::Confined { item, warning }
            }
            Export::FindData { file, offset } => match self.seek(file, offset, Sought::Data).await? {
                (Some(start), _) => {
                    let (hole, size) = self.seek(file, start, Sought::Hole).await?;
                    ExportReply::Data { start, end: hole.unwrap_or(size) }
                }
                (None, size) => ExportReply::Data { start: size, end: size },
            },
            Export::Grant { file, offset, has_failed } => {
                if has_failed {
                    self.investigate(file, offset, 1).await;
                }
                let grant = |core: &mut Core| {
                    let inode = core.tables.inode(file)?;
                    core.grant(inode, offset, Access::Read { client: Some(link.connection().peer().ip()) })
                };
                let grant = match self.durably(grant).await {
                    Err(FsError::Io)
                        if let Some(reason) = self.transact(|core| core.refusal_at(file, offset)).0? =>
                    {
                        bail!("cannot read {reason}")
                    }
                    grant => grant?,
                };
                let routes = grant.routes().iter().map(|route| ReadRoute {
                    address: route.address.for_client(link.connection().local().ip()),
                    handle: DataHandle { rights: route.handle.rights | Rights::PROXY, ..route.handle }
                        .sign(&self.data_key),
                });
                ExportReply::Granted { routes: routes.collect(), end: grant.first().handle.range().end }
            }
        })
    }

    async fn begin_export(&self, path: &[u8], target: Outside) -> anyhow::Result<ExportReply> {
        let parsed = NamespacePath::parse(path).ok_or(FsError::BadName).with_context(|| quoted(path))?;
        let (names, target) = (parsed.names(), self.transact(|core| core.completed(target.clone(), None)).0?);
        let find = |core: &mut Core| {
            let file = core.tables.resolve(names)?.ok_or(FsError::NotFound)?;
            let top = core.listed(names.last().cloned().unwrap_or_default(), file)?;
            // A single file goes into the target under its name.
            let folder = if top.is_directory { names } else { &names[..names.len() - 1] };
            Ok((core.sources_in_the_way(folder, &target)?, top, core.gates_above(names)?))
        };
        let (sources, top, gates) = self.durably(find).await.with_context(|| quoted(path))?;
        ensure!(gates.len() <= GATES_MAX, "more than {GATES_MAX} folders above it keep people out");
        self.index_dependents().await?;
        for source in sources {
            if self.durably(|core| core.tables.source_usage(&source)).await?.is_some() {
                bail!(
                    "that would write into {}, which imported files are still read from",
                    quoted(source.address())
                );
            }
        }
        Ok(ExportReply::Begun { top, target, gates: List(gates) })
    }
}
