//! The control link's front end: it answers data servers and commands.

mod intent_sender;
mod membership;
mod queries;

use std::sync::Arc;

use fanfs_control::{
    Complaint, Describe, Directions, Handler, Link, Locate, Procedure, Purpose, Redirect, RemoteTrouble,
};
use fanfs_layout::{DataHandle, WriterId};
use fanfs_rpc::Rejection;
use fanfs_xdr::nfs4::ClientId;
use fanfs_xdr::{Decoder, Encoder};
use tokio::time::Instant;

pub use self::queries::Jobs;
use crate::error::FsError;
use crate::fs::{FileSystem, Redirection, Tx};
use crate::io::DataPath;
use crate::jobs::mover::reachable_copy;
use crate::schema::Phase;
use crate::shipping::Shipping;
use crate::state::FileState;

pub struct ControlServer {
    fs: Arc<FileSystem>,
    io: Arc<DataPath>,
    /// There is none on a store in a database.
    shipping: Option<Arc<Shipping>>,
    jobs: Jobs,
}

impl Handler for ControlServer {
    async fn handle(
        self: Arc<Self>,
        link: Link,
        procedure: Procedure,
        mut arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        let failed = |_: FsError| Rejection::SystemError;
        Ok(match procedure {
            Procedure::Join => Encoder::of(&self.join(arguments.get()?, link).await.map_err(failed)?),
            Procedure::Heartbeat => Encoder::of(&self.heartbeat(&arguments.get()?, &link)),
            Procedure::Leave => {
                self.fs.cluster().leave(&link);
                self.fs.db().note_progress();
                Encoder::default()
            }
            Procedure::FindEnd => Encoder::of(&self.io.find_end(&arguments.get()?).await),
            Procedure::Redirect => Encoder::of(&self.redirect(arguments.get()?).await),
            Procedure::Locate => {
                let Locate(drive) = arguments.get()?;
                Encoder::of(
                    &self
                        .fs
                        .cluster()
                        .view()
                        .server_of(drive)
                        .ok()
                        .map(|(_, address)| address.for_client(link.connection().local().ip())),
                )
            }
            Procedure::Complaint => Encoder::of(&self.hear(arguments.get()?, &link).await.map_err(failed)?),
            Procedure::Reads => Encoder::of(&self.jobs.policy.hear_reads(arguments.get()?).await),
            Procedure::Describe => {
                let Describe(id) = arguments.get()?;
                let copy =
                    self.fs.attempt(|tx| tx.find_object(id)?.map_or(Ok(None), |it| reachable_copy(tx, &it)));
                Encoder::of(&copy.await.map_err(failed)?)
            }
            Procedure::RemoteTrouble => {
                let RemoteTrouble { object, fault } = arguments.get()?;
                Encoder::of(&self.jobs.mover.note_read_failed(object, &fault, &link).await.map_err(failed)?)
            }
            Procedure::Export => Encoder::of(&self.jobs.imports.export(arguments.get()?, &link).await),
            Procedure::Query => Encoder::of(&self.jobs.query(arguments.get()?, &link).await),
            _ => return Err(Rejection::ProcedureUnavailable),
        })
    }
}

impl ControlServer {
    pub fn new(fs: Arc<FileSystem>, io: Arc<DataPath>, shipping: Option<Arc<Shipping>>, jobs: Jobs) -> Self {
        Self { fs, io, shipping, jobs }
    }

    pub fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    pub async fn redirect(&self, Redirect { handle, purpose }: Redirect) -> Directions {
        let handle = DataHandle::verify(&handle, self.io.key());
        let Some((handle, writer)) = handle.and_then(|handle| Some((handle, handle.writer?))) else {
            return Directions::Refused;
        };
        if self.fs.state().files().peek(handle.file).has_doubts() {
            // A try that has to wait is rolled back, and the doubt must not end during that wait.
            self.prolong_doubt(&handle, writer, purpose, FileState::note_writing).await;
        }
        match self.fs.commit(|tx| tx.redirect(&handle, writer, purpose)).await {
            Ok(Redirection::Follow { handle, is_reusable, lost_at }) => {
                Directions::Follow(fanfs_control::Route {
                    handle: self.io.position(handle, 0).handle,
                    is_reusable,
                    lost_at,
                })
            }
            Ok(Redirection::Stable { lost_at }) => Directions::Stable { lost_at },
            Ok(Redirection::Failed) => Directions::Failed,
            Ok(Redirection::Refused) => Directions::Refused,
            Err(_) => {
                self.prolong_doubt(&handle, writer, purpose, FileState::note_delayed).await;
                Directions::Later
            }
        }
    }

    /// Has `note` keep the doubt about a redirected writer alive.
    async fn prolong_doubt(
        &self,
        handle: &DataHandle,
        writer: WriterId,
        purpose: Purpose,
        note: fn(&mut FileState, ClientId, Instant),
    ) {
        let change = |state: &mut FileState, now| {
            if let Some(writer) = state.writer_rights(writer) {
                note(state, writer.client, now);
            }
        };
        if purpose != Purpose::Read && self.fs.cluster().is_of_this_term(handle.epoch) {
            let _ = self.fs.change_states([handle.file], change).await;
        }
    }

    /// Acts on a complaint of the node on `link`.
    async fn hear(&self, complaint: Complaint, link: &Link) -> Result<(), FsError> {
        let (fs, node) = (&self.fs, self.fs.cluster().node_on(link));
        let open_object = |tx: &mut Tx, id| {
            Ok::<_, FsError>(tx.find_object(id)?.filter(|object| object.phase == Phase::Open))
        };
        match complaint {
            Complaint::Damaged { object, drive } => {
                fs.commit(|tx| tx.objects().mark_corrupt(object, drive)).await
            }
            Complaint::Unreachable { object, from, to } => {
                let is_between_them = fs.cluster().view().note_unreachable(from, to);
                let Some(id) = object.filter(|_| is_between_them) else { return Ok(()) };
                fs.commit(|tx| match open_object(tx, id)? {
                    Some(object) if object.replica(from).and(object.replica(to)).is_some() => {
                        tx.objects().seal_object(id).map(drop)
                    }
                    _ => Ok(()),
                })
                .await
            }
            Complaint::Stalled { object } => {
                fs.commit(|tx| {
                    if open_object(tx, object)?.is_some() {
                        tx.objects().update(object, |it| it.seal_if_broken())
                    } else {
                        Ok(())
                    }
                })
                .await
            }
            Complaint::NewVerifier { file, writer, granted_at } => {
                fs.commit(|tx| tx.doubt_writer(file, writer, granted_at)).await
            }
            Complaint::Introduction { file, writer, granted_at, from } => {
                fs.commit(|tx| {
                    let (Some(writer), now) = (tx.writer_of(file, writer, granted_at)?, tx.now()) else {
                        return Ok(());
                    };
                    tx.on_commit(move || fs.state().clients().note_alias(from.ip(), writer.address));
                    if let Some(node) = node {
                        tx.file_state_mut(file)?.note_arrival(writer.client, node, now);
                    }
                    Ok(())
                })
                .await
            }
            Complaint::ClientLost(client) => match node {
                Some(node) => fs.note_cut_off(client.ip(), node).await,
                None => Ok(()),
            },
        }
    }
}
