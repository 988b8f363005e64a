//! Answers `fanfs export`, which walks the tree and reads from the data servers itself.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, bail};
use bytes::Bytes;

use super::quoted;
use crate::control::import::{Export, ExportReply, Exported, Item, Kind, Listed, Outside, Owner, ReadRoute};
use crate::control::{Link, Sought, Source};
use crate::layout::{DataHandle, FileId, NamespacePath, ObjectId, Rights};
use crate::mds::MetadataServer;
use crate::mds::certainty::Inquiry;
use crate::mds::core::Core;
use crate::mds::data::{Access, Object, Site};
use crate::mds::error::FsError;
use crate::mds::namespace::{AclEntry, Body, Cookie, Device, Effect, Inheritance, Inode, Principal};
use crate::mds::state::Use;
use crate::remote::scan::acl::{self, Rule, Who};

const ENTRIES_PER_PAGE: usize = 256;
const OBJECTS_PER_PAGE: usize = 512;

fn mode_without_acl(inode: &Inode) -> u32 {
    let rule = |entry: AclEntry| {
        let who = match entry.who {
            Principal::Owner => Who::Owner,
            Principal::OwningGroup => Who::OwningGroup,
            Principal::Everyone => Who::Everyone,
            Principal::User(_) | Principal::Group(_) => Who::Named,
        };
        let rule = Rule::of_mask(who, entry.effect == Effect::Allow, entry.permissions.bits());
        (!entry.inheritance.contains(Inheritance::ONLY)).then_some(rule)
    };
    acl::narrowed(inode.mode, &Vec::from_iter(inode.acl_entries().into_iter().filter_map(rule)))
}

fn as_path(source: &Source) -> &Path {
    Path::new(OsStr::from_bytes(source.address()))
}

impl Core {
    fn exported(&mut self, file: FileId) -> Result<Exported, FsError> {
        let inode = self.tables.inode(file)?;
        let kind = match &inode.body {
            Body::File(body) => Kind::File { size: body.size },
            Body::Folder(_) => Kind::Folder,
            &Body::Block(Device { major, minor }) => Kind::Block { major, minor },
            &Body::Character(Device { major, minor }) => Kind::Character { major, minor },
            Body::Symlink(target) => Kind::Symlink(target.clone()),
            Body::Socket => Kind::Socket,
            Body::Fifo => Kind::Fifo,
        };
        let item = Item {
            kind,
            mode: if inode.acl.is_some() { mode_without_acl(&inode) } else { inode.mode },
            has_acl: inode.acl.is_some(),
            owner: Owner { uid: inode.uid, gid: inode.gid },
            links: inode.links,
            accessed: inode.accessed,
            modified: inode.modified,
            xattrs: self.xattrs_of(&inode)?,
        };
        Ok(Exported {
            item,
            version: inode.version,
            may_have_holes: inode.file().is_ok_and(|body| body.allocated_bytes < body.size),
            is_being_written: inode.file().is_ok() && self.state.may_be_written(file),
        })
    }

    fn listed(&mut self, name: Bytes, file: FileId) -> Result<Listed, FsError> {
        Ok(Listed { name, file, is_folder: self.tables.inode(file)?.is_folder() })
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
    pub(in crate::mds) async fn export(&self, request: Export, link: &Link) -> ExportReply {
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
            Export::List { folder, after } => {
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
                let grant = self.durably(grant).await?;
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
        let (names, target) = (parsed.names(), self.lock().with_endpoint(target, None));
        let find = |core: &mut Core| {
            let file = core.tables.resolve(names)?.ok_or(FsError::NotFound)?;
            let top = core.listed(names.last().cloned().unwrap_or_default(), file)?;
            // A single file goes into the target under its name.
            let folder = if top.is_folder { names } else { &names[..names.len() - 1] };
            Ok((core.sources_in_the_way(folder, &target)?, top))
        };
        let (sources, top) = self.durably(find).await.with_context(|| quoted(path))?;
        let needed = |object: &Object| match &object.remote.as_ref()?.site {
            Site::Source(original) => sources.iter().find(|it| it.address() == original.source.address()),
            Site::Bucket { .. } => None,
        };
        let mut next = Some(ObjectId::default()).filter(|_| !sources.is_empty());
        while let Some(after) = next {
            let objects = self.in_turn(|core| core.tables.objects_after(after, OBJECTS_PER_PAGE)).await?;
            if let Some(source) = objects.iter().find_map(needed) {
                bail!("that would write into {}, which imported files are still read from", source.quoted());
            }
            next = objects.last().map(|object| object.id);
        }
        Ok(ExportReply::Begun { top, target })
    }
}
