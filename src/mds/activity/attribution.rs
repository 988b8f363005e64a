//! Finds the user and the directory behind each charge.
//!
//! A data server knows only the client's address and the file. The user is whoever asked for that client's layout.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fanfs_control::usage::{Charge, Source};
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use hashlink::LruCache;
use parking_lot::Mutex;

use super::path_text;
use super::sampler::Frame;
use super::tally::{Job, Sum, Tally};
use crate::fs::FileSystem;

/// How many returned layouts are remembered. They take about 20 MiB, and are a second's worth of small files.
const RETURNED_LAYOUTS_MAX: usize = 1 << 18;
const METADATA_SERVER: &str = "(metadata)";
const NO_FILE: &str = "(no file)";
const DELETED: &str = "(deleted)";

/// The users of the layouts that have been returned while somebody watched.
#[derive(Default)]
pub struct ReturnedLayouts {
    users: Mutex<Option<LruCache<(IpAddr, FileId), u32>>>,
    /// Whether there may be any users. It spares every return the lock while nobody watches.
    has_any: AtomicBool,
}

impl ReturnedLayouts {
    pub fn note(&self, client: IpAddr, file: FileId, user: u32) {
        let mut users = self.users.lock();
        users.get_or_insert_with(|| LruCache::new(RETURNED_LAYOUTS_MAX)).insert((client, file), user);
        self.has_any.store(true, Ordering::Relaxed);
    }

    pub fn clear(&self) {
        if self.has_any.load(Ordering::Relaxed) {
            let mut users = self.users.lock();
            *users = None;
            self.has_any.store(false, Ordering::Relaxed);
        }
    }

    fn user(&self, client: IpAddr, file: FileId) -> Option<u32> {
        self.users.lock().as_ref()?.peek(&(client, file)).copied()
    }
}

/// Adds the charges of `frame` to `tally`.
pub async fn attribute(fs: &FileSystem, returned: &ReturnedLayouts, frame: &Frame, tally: &mut Tally) {
    tally.time += frame.ended_at - frame.began_at;
    let mut clients_by_address = HashMap::<_, Vec<_>>::default();
    for client in fs.state().clients().confirmed() {
        clients_by_address.entry(client.address).or_default().push(client);
    }
    let mut servers = vec![(None, Some(&frame.own))];
    servers.extend(frame.data_servers.iter().map(|(name, charges)| (Some(&name[..]), charges.as_ref())));
    for (node, charges) in servers {
        let (name, is_data) = (node.unwrap_or(METADATA_SERVER), node.is_some());
        let Some(charges) = charges else {
            tally.silent.insert(name.to_owned());
            continue;
        };
        let mut sum = Sum::default();
        for &Charge { source: Source { client, mut user, file }, usage } in charges.iter() {
            let clients = clients_by_address.get(&client).map_or(&[][..], Vec::as_slice);
            tally.hosts.entry(client).or_insert_with(|| Some(clients.first()?.host_name()));
            if let Some(file) = file.filter(|_| is_data) {
                let state = fs.state().files().peek(file);
                user = clients
                    .iter()
                    .find_map(|it| state.layout_user(it.id))
                    .or_else(|| returned.user(client, file));
            }
            let directory = match file {
                Some(file) => directory_of(fs, tally, file).await.unwrap_or_else(|| DELETED.into()),
                None => NO_FILE.into(),
            };
            let part = Sum::of(usage, is_data);
            tally.jobs.entry(Job { client, user, directory }).or_default().add(&part);
            sum.add(&part);
        }
        tally.servers.entry(name.to_owned()).or_default().add(&sum);
    }
}

/// Gives the name under which `file` is counted.
async fn directory_of(fs: &FileSystem, tally: &mut Tally, file: FileId) -> Option<Arc<str>> {
    let inode = fs.attempt(|tx| tx.inode(file)).await.ok()?;
    let directory = if inode.is_directory() { file } else { inode.link.as_ref()?.directory };
    if !tally.directories.contains_key(&directory) {
        let name = path_text(fs, directory, tally.depth).await?;
        tally.directories.insert(directory, name.into());
    }
    tally.directories.get(&directory).cloned()
}
