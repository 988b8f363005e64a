//! What clients hold: sessions, opens, locks, delegations and layouts.
//!
//! None of it is stored, only the names of the clients that hold some. After a restart they reclaim it, in [`grace`].
//! A client that falls silent keeps everything until another needs it.
//!
//! [`Clients`] and their [`sessions`] have short locks of their own, and need no transaction. What is held of one file
//! is a [`FileState`]: a value that is cheap to copy, which a transaction changes under the file's lock as it does an
//! inode. What a change means for the file's data comes out as a [`Consequence`], for the layer above to act on.

mod back_channel;
mod callbacks;
mod census;
mod client;
mod clients;
mod delegations;
mod doubts;
mod file_state;
mod file_writers;
mod files;
mod grace;
mod implementation;
mod layouts;
mod locks;
mod opens;
mod ranges;
mod sessions;
mod slots;
mod writers;

use std::time::Duration;

pub use self::callbacks::{Callback, CallbackCall};
pub use self::client::{Client, Introduction, Principal};
pub use self::clients::{Clients, SERVER_NAME, SweptClients};
pub use self::delegations::{DelegationKind, HolderView, Offer, Use};
pub use self::file_state::{Consequence, FileState, Owner, Serial};
pub use self::files::{ChangedFiles, FileRef, FileStates};
pub use self::grace::Grace;
pub use self::implementation::Fallback;
pub use self::layouts::{Granting, LayoutTerms};
pub use self::opens::Share;
pub use self::ranges::Span;
pub use self::sessions::{CallId, Request, Sequenced, SlotUse};
pub use self::writers::WriterRights;
use crate::cluster::Cluster;
use crate::error::FsError;
use crate::limits::ServerLimits;
use crate::schema::Volume;
use crate::txn::Txn;

/// A map that is mostly empty. Its copy takes constant time, since it shares its nodes with the original.
type SharedMap<K, V> = rpds::RedBlackTreeMapSync<K, V>;
type SharedSet<T> = rpds::RedBlackTreeSetSync<T>;

/// All that clients hold, within one transaction.
pub struct State<'t, 'a> {
    txn: &'t mut Txn<'a>,
    changed: &'t mut ChangedFiles,
    clients: &'a Clients,
    files: &'a FileStates,
    grace: &'a Grace,
    cluster: &'a Cluster,
}

/// The tables of what clients hold.
pub struct StateTables {
    clients: Clients,
    files: FileStates,
    grace: Grace,
}

impl StateTables {
    pub fn load(
        txn: &mut Txn,
        volume: &Volume,
        lease: Duration,
        limits: ServerLimits,
    ) -> Result<Self, FsError> {
        Ok(Self {
            clients: Clients::new(volume.term, lease, limits, txn.now()),
            files: FileStates::default(),
            grace: Grace::begin(txn, volume)?,
        })
    }

    pub fn clients(&self) -> &Clients {
        &self.clients
    }

    pub fn files(&self) -> &FileStates {
        &self.files
    }

    pub fn grace(&self) -> &Grace {
        &self.grace
    }

    pub fn within<'t, 'a>(
        &'a self,
        txn: &'t mut Txn<'a>,
        changed: &'t mut ChangedFiles,
        cluster: &'a Cluster,
    ) -> State<'t, 'a> {
        State { txn, changed, clients: &self.clients, files: &self.files, grace: &self.grace, cluster }
    }
}
