//! The back channel. Delegations are declined and locks are polled for, so only recalls of layouts matter.

use std::sync::Arc;
use std::time::Duration;

use fanfs_rpc::{Call, Rejection, Service};
use fanfs_xdr::Encoder;
use fanfs_xdr::nfs4::*;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::Machine;

/// How long Linux's `referring_call_exists` waits for a call's reply.
const REFERRING_TIMEOUT: Duration = Duration::from_millis(500);
const REFERRING_PAUSE: Duration = Duration::from_millis(5);

impl Machine {
    async fn await_replies(&self, referring: &[ReferringCalls]) {
        for ReferringCalls { session, calls } in referring {
            for call in calls.iter() {
                while self.awaited_calls.lock().contains(&(*session, call.slot, call.sequence)) {
                    sleep(REFERRING_PAUSE).await;
                }
            }
        }
    }

    async fn answer_recall(&self, recall: CbLayoutRecallArgs, referring: &[ReferringCalls]) -> Status {
        let LayoutRecall::File { handle, stateid, .. } = recall.what else {
            panic!("a recall names no file")
        };
        *self.recall_count.lock() += 1;
        if timeout(REFERRING_TIMEOUT, self.await_replies(referring)).await.is_err() {
            return Status::Delay;
        }
        let Some(file) = self.open_files.lock().get(&handle).cloned() else {
            return Status::NoMatchingLayout;
        };
        let status = file.layouts.lock().recall(stateid, !referring.is_empty());
        if status == Status::Ok {
            file.return_in_background();
        }
        status
    }
}

impl Service for Machine {
    async fn call(self: Arc<Self>, call: Call) -> Result<Encoder, Rejection> {
        let mut input = call.arguments;
        let CbCompoundArgs { tag, count, .. } = input.get()?;
        assert_eq!(input.get::<CbOpcode>()?, CbOpcode::Sequence);
        let CbSequenceArgs { session, sequence, slot, highest_slot, referring, .. } = input.get()?;
        let (opcode, mut status) = ((count > 1).then(|| input.get::<CbOpcode>()).transpose()?, Status::Ok);
        if opcode == Some(CbOpcode::LayoutRecall) {
            status = self.answer_recall(input.get()?, &referring).await;
            debug!("{:?} answers a recall with {status:?}", self.host);
        }
        let mut reply = Encoder::of(&CompoundReply { status, tag, count });
        let sequenced = CbSequenceOk { session, sequence, slot, highest_slot, target_highest_slot: 0 };
        reply.put(&CbOpcode::Sequence).put(&Status::Ok).put(&sequenced);
        if let Some(opcode) = &opcode {
            reply.put(opcode).put(&status);
        }
        Ok(reply)
    }
}
