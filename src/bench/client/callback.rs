//! The back channel. A recall only marks the layout; the file's next I/O or its close returns it. A
//! delegation goes back with its file's close in any case.

use std::sync::Arc;

use fanfs_rpc::{Call, Rejection, Service};
use fanfs_xdr::nfs4::*;
use fanfs_xdr::{Decoder, Encoder, XdrError};
use foldhash::HashMap;
use parking_lot::Mutex;

use super::layout::Held;
use super::session::CALLBACK_PROGRAM;

#[derive(Default)]
pub struct Callbacks {
    /// The layouts of the open files that may have one.
    pub layouts: Mutex<HashMap<FileHandle, Arc<Mutex<Held>>>>,
}

impl Callbacks {
    /// Answers a CB_COMPOUND. There is no reply cache, as every callback here may run twice.
    fn compound(&self, mut input: Decoder) -> Result<Encoder, XdrError> {
        let head: CbCompoundArgs = input.get()?;
        let mut reply = CompoundReply { status: Status::Ok, tag: head.tag, count: 0 };
        let mut results = Encoder::new();
        while reply.count < head.count && reply.status == Status::Ok {
            let opcode = CbOpcode::from_number(input.get()?).unwrap_or(CbOpcode::Illegal);
            let mut body = Encoder::default();
            reply.count += 1;
            reply.status = match opcode {
                CbOpcode::Sequence => {
                    let CbSequenceArgs { session, sequence, slot, highest_slot, .. } = input.get()?;
                    body.put(&CbSequenceOk {
                        session,
                        sequence,
                        slot,
                        highest_slot,
                        target_highest_slot: highest_slot,
                    });
                    Status::Ok
                }
                CbOpcode::LayoutRecall => self.recall(input.get::<CbLayoutRecallArgs>()?.what),
                CbOpcode::Recall => input.get::<CbRecallArgs>().map(|_| Status::Ok)?,
                // No write is cached here.
                CbOpcode::GetAttr => Status::BadHandle,
                CbOpcode::Illegal => Status::OpIllegal,
                _ => Status::NotSupp,
            };
            results.put(&opcode).put(&reply.status).append(body);
        }
        let mut out = Encoder::of(&reply);
        out.append(results);
        Ok(out)
    }

    /// Answers a recall. A closed file's layout is forgotten, which RFC 8881 section 12.5.5.1 allows.
    fn recall(&self, what: LayoutRecall) -> Status {
        let layouts = self.layouts.lock();
        match what {
            LayoutRecall::File { handle, stateid, .. } => match layouts.get(&handle) {
                Some(held) if held.lock().recall(Some(stateid)) => Status::Ok,
                _ => Status::NoMatchingLayout,
            },
            // As Linux does: DELAY until all are gone.
            LayoutRecall::Fsid(_) | LayoutRecall::All => {
                match layouts.values().filter(|held| held.lock().recall(None)).count() {
                    0 => Status::NoMatchingLayout,
                    _ => Status::Delay,
                }
            }
        }
    }
}

impl Service for Callbacks {
    async fn call(self: Arc<Self>, call: Call) -> Result<Encoder, Rejection> {
        if call.program != CALLBACK_PROGRAM {
            return Err(Rejection::ProgramUnavailable);
        }
        match Procedure::from_number(call.procedure) {
            Some(Procedure::Null) => Ok(Encoder::default()),
            Some(Procedure::Compound) => Ok(self.compound(call.arguments)?),
            None => Err(Rejection::ProcedureUnavailable),
        }
    }
}
