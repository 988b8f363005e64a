//! The operations on client ids, sessions and stateids.

use std::hash::BuildHasher;

use bytes::Bytes;
use fanfs_rpc::Credential;
use fanfs_xdr::Opaque;
use fanfs_xdr::nfs4::{
    BackchannelCtlArgs, CreateSessionArgs, CreateSessionOk, FreeStateIdArgs, SequenceArgs, SequenceOk,
    Status, Time, *,
};

use super::compound::{Compound, SequenceState};
use crate::schema::NOWHERE;
use crate::state::{Clients, Fallback, Introduction, Principal, Request, SERVER_NAME, Sequenced};

/// How much of a request tells it from another. The operations and the file handle come first.
const FINGERPRINT_BYTES: usize = 256;
/// A session id and five numbers.
const SEQUENCE_RESULT_BYTES: usize = 36;

impl Compound<'_> {
    fn principal(&self) -> Principal {
        match &self.call.credential {
            Credential::Sys(user) => Principal(Some(user.uid)),
            Credential::None => Principal(None),
        }
    }

    fn clients(&self) -> &Clients {
        self.server.fs.state().clients()
    }

    /// Tries again for a while if the answer is that another client has to go first.
    async fn outlast_expulsion<T>(&self, attempt: impl Fn() -> Result<T, Status>) -> Result<T, Status> {
        let mut budget = self.server.fs.db().retry_budget();
        loop {
            match attempt() {
                Err(Status::Delay) if budget.wait().await => {}
                outcome => return outcome,
            }
        }
    }

    pub async fn exchange_id(&mut self, arguments: ExchangeIdArgs) -> Result<ExchangeIdOk, Status> {
        let mut allowed = ExchangeIdFlags::all() - ExchangeIdFlags::CONFIRMED_R;
        // Undefined in NFSv4.1; an NFSv4.2 client SHOULD set it (RFC 7862 section 14.1.4).
        allowed.set(ExchangeIdFlags::SUPP_FENCE_OPS, self.header.minor_version > 1);
        if !allowed.contains(arguments.flags) {
            return Err(Status::Inval);
        }
        match arguments.state_protect {
            StateProtectArgs::None => {}
            // Both need RPCSEC_GSS.
            StateProtectArgs::MachineCredential(_) => return Err(Status::Inval),
            StateProtectArgs::Ssv { .. } => return Err(Status::EncrAlgUnsupp),
        }
        let (principal, address) = (self.principal(), self.call.connection.peer().ip());
        let update = arguments.flags.contains(ExchangeIdFlags::UPD_CONFIRMED_REC_A);
        let (asker, fs) = (
            Introduction { owner: &arguments.owner, verifier: arguments.verifier, principal, address },
            &self.server.fs,
        );
        let exchanged =
            self.outlast_expulsion(|| fs.state().clients().exchange_id(asker, update, fs.db().now())).await?;
        if let Some(implementation) = &arguments.implementation {
            exchanged.client.set_fallback(Fallback::of_implementation(&implementation.name));
        }
        let mut flags = ExchangeIdFlags::USE_PNFS_MDS;
        flags.set(ExchangeIdFlags::CONFIRMED_R, exchanged.is_confirmed);
        // Owner and scope stay the same over restarts, or clients would not reclaim.
        let identity = Opaque(Bytes::copy_from_slice(&self.server.fs.volume().cluster.0));
        Ok(ExchangeIdOk {
            client: exchanged.client.id,
            sequence: exchanged.sequence,
            flags,
            state_protect: StateProtectOk::None,
            server_minor_id: 0,
            server_major_id: identity.clone(),
            server_scope: identity,
            implementation: Some(Implementation {
                domain: Bytes::new(),
                name: SERVER_NAME.into(),
                date: Time::default(),
            }),
        })
    }

    pub async fn create_session(&mut self, arguments: CreateSessionArgs) -> Result<CreateSessionOk, Status> {
        let (principal, connection, minor_version) =
            (self.principal(), &self.call.connection, self.header.minor_version);
        self.outlast_expulsion(|| {
            self.clients().create_session(
                &arguments,
                principal,
                connection,
                minor_version,
                self.server.fs.db().now(),
            )
        })
        .await
    }

    pub async fn destroy_session(
        &mut self,
        DestroySessionArgs(session): DestroySessionArgs,
    ) -> Result<(), Status> {
        if self.slot().is_ok_and(|slot| slot.arguments.session == session)
            && self.position + 1 < self.header.count
        {
            return Err(Status::NotOnlyOp);
        }
        self.clients().destroy_session(session, &self.call.connection)?;
        if let Some(refusal) = self.server.refusals.take_miss(session) {
            self.log_refusal(refusal);
        }
        Ok(())
    }

    pub async fn destroy_client_id(
        &mut self,
        DestroyClientIdArgs(client): DestroyClientIdArgs,
    ) -> Result<(), Status> {
        self.clients().destroy(client)?;
        self.server.fs.await_end_of(client).await;
        // The client's record is gone with it, so that no later server waits for it.
        self.server.fs.db().commits().flush().await.map_err(|_| Status::Io)
    }

    pub async fn bind_connection(
        &mut self,
        arguments: BindConnToSessionArgs,
    ) -> Result<BindConnToSessionOk, Status> {
        let channels = match arguments.channels {
            ChannelsAsked::Fore => ChannelsBound::Fore,
            ChannelsAsked::Back => ChannelsBound::Back,
            ChannelsAsked::ForeOrBoth | ChannelsAsked::BackOrBoth => ChannelsBound::Both,
        };
        self.clients().bind_connection(
            arguments.session,
            &self.call.connection,
            channels != ChannelsBound::Fore,
        )?;
        Ok(BindConnToSessionOk { session: arguments.session, channels, rdma: false })
    }

    pub async fn backchannel_ctl(&mut self, arguments: BackchannelCtlArgs) -> Result<(), Status> {
        self.slot()?.redirect_callbacks(&arguments)
    }

    pub async fn sequence(&mut self, arguments: SequenceArgs) -> Result<SequenceOk, Status> {
        self.server.refusals.note_call(&arguments);
        let start = self.input.peek(FINGERPRINT_BYTES);
        let fingerprint =
            foldhash::fast::FixedState::default().hash_one((self.principal().0, self.header.count, start));
        let request = Request {
            bytes: self.call.record_bytes,
            operations: self.header.count,
            fingerprint,
            reply_bytes: self.reply_bytes_with(SEQUENCE_RESULT_BYTES),
        };
        let sequenced =
            self.clients().sequence(arguments, &self.call.connection, request, self.server.fs.db().now());
        if matches!(sequenced, Err(Status::BadSession)) {
            Box::pin(self.note_lost_session(&arguments)).await?;
        }
        let (state, reply) = match sequenced? {
            Sequenced::New(slot, reply) => (SequenceState::In(slot), reply),
            Sequenced::Retry(reply, cached) => {
                (cached.map_or(SequenceState::Forgotten, SequenceState::Replay), reply)
            }
        };
        self.sequence_state = state;
        Ok(reply)
    }

    pub async fn reclaim_complete(&mut self, arguments: ReclaimCompleteArgs) -> Result<(), Status> {
        if arguments.one_fs {
            // That is for a file system that has migrated, which none here does.
            return self.resolved().map(drop);
        }
        let client = self.client()?;
        self.run(|tx| tx.state().complete_reclaim(client)).await?;
        Ok(self.server.fs.end_grace_if_due().await?)
    }

    pub async fn test_stateid(
        &mut self,
        TestStateIdArgs(stateids): TestStateIdArgs,
    ) -> Result<TestStateIdOk, Status> {
        let client = self.client()?;
        let test = |stateid| {
            self.peek_state(client.file_of(stateid).unwrap_or(NOWHERE)).test_stateid(client, stateid)
        };
        Ok(TestStateIdOk(stateids.iter().copied().map(test).collect()))
    }

    pub async fn free_stateid(&mut self, FreeStateIdArgs(stateid): FreeStateIdArgs) -> Result<(), Status> {
        let (client, stateid) = (self.client()?, self.resolve(stateid)?);
        self.change_state(client.file_of(stateid).unwrap_or(NOWHERE), |state, now| {
            state.free_stateid(client, stateid, now)
        })
        .await?;
        // Once it has acknowledged every loss, it may reclaim what it still has.
        self.run(|tx| Ok(tx.state().record(client)?)).await
    }
}
