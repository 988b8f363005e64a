//! Sends one drive its intents, in order, for as long as its link lasts.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use fanfs_control::{Apply, DriveReply, Intent, Link, ObjectState};
use fanfs_layout::DriveId;
use tokio::time::sleep;
use tracing::warn;

use crate::error::FsError;
use crate::fs::FileSystem;
use crate::objects::is_answered;
use crate::schema::OBJECTS;
use crate::txn::Retry;

const RETRY_PAUSE_MIN: Duration = Duration::from_millis(200);

const RETRY_PAUSE_MAX: Duration = Duration::from_secs(60);

/// How many answers one transaction takes, which bounds how long it holds up the files' other users.
const ANSWERS_PER_STEP: usize = 16;

pub(super) async fn send_intents(fs: Arc<FileSystem>, drive: DriveId, link: Link) {
    let Some(queued) = fs.cluster().view().intents_queued(drive) else { return };
    let send = async {
        let mut pause = RETRY_PAUSE_MIN;
        loop {
            match send_batch(&fs, drive, &link).await {
                Ok(0) => queued.notified().await,
                Ok(_) => pause = RETRY_PAUSE_MIN,
                Err(cause) => {
                    warn!(drive = drive.0, peer = %link.connection().peer(), "cannot change objects: {cause:#}");
                    sleep(pause).await;
                    pause = RETRY_PAUSE_MAX.min(pause * 2);
                }
            }
        }
    };
    tokio::select! {
        biased;
        () = link.connection().closed() => {}
        () = send => {}
    }
}

async fn send_batch(fs: &FileSystem, drive: DriveId, link: &Link) -> anyhow::Result<usize> {
    let closed = fs.db().epochs().closed().await;
    // The intents must be durable: a drive must not destroy data for an operation that a crash could still undo.
    let batch =
        fs.run(Retry::Never, |tx| tx.cluster().pending_intents(tx, drive, closed)).await.durable().await?;
    if batch.is_empty() {
        return Ok(0);
    }
    let states = match link
        .call(&Apply { drive, intents: batch.iter().cloned().collect() })
        .await
        .context("no answer")?
    {
        DriveReply::Objects(states) if states.len() == batch.len() => states,
        DriveReply::Objects(_) => bail!("the answer has the wrong length"),
        DriveReply::Failed { reason } => bail!("{reason:?}"),
    };
    for (intents, states) in batch.chunks(ANSWERS_PER_STEP).zip(states.chunks(ANSWERS_PER_STEP)) {
        if take_answers(fs, drive, intents, states).await.is_err() {
            // The answers before the one that fails must not be held up by it.
            for (intent, state) in intents.chunks(1).zip(states.chunks(1)) {
                take_answers(fs, drive, intent, state).await?;
            }
        }
    }
    Ok(batch.len())
}

async fn take_answers(
    fs: &FileSystem,
    drive: DriveId,
    intents: &[Intent],
    states: &[ObjectState],
) -> Result<(), FsError> {
    let answered = intents.iter().filter(|intent| is_answered(intent.action));
    let take = fs.attempt(|tx| {
        tx.preload(answered.clone().map(|intent| OBJECTS.at(intent.target.object)))?;
        for (intent, state) in intents.iter().zip(states) {
            tx.objects().note_applied(drive, intent, *state)?;
            tx.cluster().acknowledge(tx, drive, intent.epoch);
        }
        tx.note_progress();
        Ok(())
    });
    take.await
}
