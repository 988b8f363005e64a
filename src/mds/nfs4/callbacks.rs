//! Calling clients back (RFC 8881 section 20).

use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::{FileId, Timestamp};
use fanfs_xdr::nfs4::{Attribute, Bitmap, CbGetAttrOk, CbOpcode, Status};
use fanfs_xdr::{Decoder, Xdr};
use futures_util::{FutureExt, StreamExt};
use tokio::time::sleep;

use super::Nfs4Server;
use crate::state::{Callback, CallbackCall, HolderView, Serial};

const RETRY_PAUSE_MIN: Duration = Duration::from_millis(10);

const RETRY_PAUSE_MAX: Duration = Duration::from_secs(1);

const GETATTR_TIMEOUT: Duration = Duration::from_secs(1);

impl Nfs4Server {
    pub(super) async fn call_back(
        &self,
        CallbackCall { client, opcode, arguments, referring }: CallbackCall,
    ) -> Option<(Status, Decoder)> {
        let answer = client.back_channel()?.call(opcode, &arguments, referring).await;
        self.metrics.count_callback(opcode, answer.as_ref().map(|(status, _)| *status));
        answer
    }

    /// Makes the callbacks that transactions queue, for as long as the server runs.
    pub async fn send_callbacks(self: Arc<Self>) {
        self.fs
            .state()
            .files()
            .callbacks()
            .for_each_concurrent(None, |(file, callback)| self.deliver(file, callback))
            .boxed()
            .await;
    }

    async fn deliver(&self, file: FileId, callback: Callback) {
        match callback {
            Callback::NotifyLock(client, notice) => {
                self.call_back(CallbackCall {
                    client,
                    opcode: CbOpcode::NotifyLock,
                    arguments: notice.to_bytes(),
                    referring: None,
                })
                .await;
            }
            Callback::Recall(serial) => self.recall(file, serial).await,
        }
    }

    async fn recall(&self, file: FileId, serial: Serial) {
        let mut pause = RETRY_PAUSE_MIN;
        loop {
            let Some(call) = self.fs.state().files().peek(file).recall_call(serial) else { return };
            match self.call_back(call).await {
                Some((Status::Ok, _)) => return,
                Some((Status::NoMatchingLayout, _))
                    if self
                        .fs
                        .change_states([file], |state, now| state.release(serial, now))
                        .await
                        .is_ok() =>
                {
                    return;
                }
                // That includes BADHANDLE and BAD_STATEID: a client need not wait for the referring call.
                _ => sleep(pause).await,
            }
            pause = RETRY_PAUSE_MAX.min(pause * 2);
        }
    }

    /// Asks the holder of the file's write delegation. Gives `None` if there is none, or it does not answer.
    pub async fn ask_holder(&self, file: FileId) -> Option<HolderView> {
        let call = self.call_back(self.fs.state().files().peek(file).holder_view_call()?);
        let (Status::Ok, mut results) = tokio::time::timeout(GETATTR_TIMEOUT, call).await.ok()?? else {
            return None;
        };
        let CbGetAttrOk(attributes) = results.get().ok()?;
        let mut values = Decoder::new(attributes.values);
        if !Bitmap::of(&[Attribute::Change, Attribute::Size]).is_subset(attributes.mask) {
            return None;
        }
        let (change, size) = (values.get().ok()?, values.get().ok()?);
        let mut time =
            |attribute| attributes.mask.contains(attribute).then(|| values.get::<Timestamp>().ok()).flatten();
        Some(HolderView {
            change,
            size,
            accessed: time(Attribute::TimeDelegAccess),
            modified: time(Attribute::TimeDelegModify),
        })
    }
}
