//! The recalls and notices (RFC 8881 section 20) that a transaction leaves to be sent after its commit.

use std::sync::Arc;

use bytes::Bytes;
use fanfs_xdr::Xdr;
use fanfs_xdr::nfs4::{Attribute, Bitmap, CbGetAttrArgs, CbNotifyLockArgs, CbOpcode, CbRecallArgs};

use super::client::Client;
use super::file_state::{FileState, Holding, Serial};
use super::sessions::CallId;

#[derive(Clone)]
pub enum Callback {
    /// The recall of a delegation or a layout, which is repeated until the client agrees or the entry is gone.
    Recall(Serial),
    /// The hint that a lock may be free. The client also polls.
    NotifyLock(Arc<Client>, CbNotifyLockArgs),
}

/// One call to a client.
pub struct CallbackCall {
    pub client: Arc<Client>,
    pub opcode: CbOpcode,
    pub arguments: Bytes,
    /// The call that granted what this one is about.
    pub referring: Option<CallId>,
}

impl FileState {
    /// Gives `None` once there is nothing left to recall.
    pub fn recall_call(&self, serial: Serial) -> Option<CallbackCall> {
        let entry = self.entries.get(&serial)?;
        let (opcode, arguments, granted_by) = match &entry.holding {
            Holding::Delegation(delegation) => {
                let arguments = CbRecallArgs {
                    stateid: self.stateid(serial),
                    truncate: false,
                    handle: delegation.handle.clone(),
                };
                (CbOpcode::Recall, arguments.to_bytes(), delegation.granted_by)
            }
            Holding::Layout(layout) => {
                (CbOpcode::LayoutRecall, layout.recall_arguments()?.to_bytes(), layout.granted_by)
            }
            _ => return None,
        };
        Some(CallbackCall { client: entry.client.clone(), opcode, arguments, referring: Some(granted_by) })
    }

    /// Gives the call that asks the holder of the write delegation for the file's attributes.
    pub fn holder_view_call(&self) -> Option<CallbackCall> {
        let (_, serial, delegation) = self.write_delegation()?;
        let all =
            [Attribute::Change, Attribute::Size, Attribute::TimeDelegAccess, Attribute::TimeDelegModify];
        let attributes = Bitmap::of(if delegation.kind.times { &all } else { &all[..2] });
        let arguments = CbGetAttrArgs { handle: delegation.handle.clone(), attributes }.to_bytes();
        Some(CallbackCall {
            client: self.entries.get(&serial)?.client.clone(),
            opcode: CbOpcode::GetAttr,
            arguments,
            referring: None,
        })
    }
}
