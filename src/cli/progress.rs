//! The progress of long work, the metadata server's or the command's own: a bar on a terminal, and lines in a log.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use fanfs_control::{Handler, Link, Procedure, Progress, Query, QueryReply};
use fanfs_rpc::Rejection;
use fanfs_xdr::{Decoder, Encoder};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::cluster::{Options, connect};
use super::output::plain;
use super::runtime;

/// How long a server may be silent. One at work reports every second.
const SILENCE_MAX: Duration = Duration::from_secs(30);
/// The time between lines of progress in a log.
const LINE_INTERVAL: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Display {
    bar: ProgressBar,
    /// The latest news, when it came, and when a line was last printed.
    last: Mutex<(Progress, Instant, Instant)>,
}

fn describe(Progress { activity, done, total }: &Progress) -> String {
    match (u128::from(*done) * 100).checked_div((*total).into()) {
        Some(percent) => format!("{}: {percent}%", plain(activity)),
        None => plain(activity),
    }
}

/// The message for a task that has timed out. The first news comes only after a second.
fn timed_out(last: &Progress) -> String {
    match last.activity.is_empty() {
        true => "timed out before the metadata server had answered".to_owned(),
        false => format!("timed out while {}", describe(last)),
    }
}

impl Handler for Display {
    async fn handle(
        self: Arc<Self>,
        _: Link,
        procedure: Procedure,
        mut arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        if procedure != Procedure::Progress {
            return Err(Rejection::ProcedureUnavailable);
        }
        self.show(arguments.get()?);
        Ok(Encoder::default())
    }
}

impl Display {
    pub fn new() -> anyhow::Result<Self> {
        let bar =
            ProgressBar::no_length().with_style(ProgressStyle::with_template("{wide_bar} {msg} {elapsed}")?);
        Ok(Self { bar, last: Mutex::new((Progress::default(), Instant::now(), Instant::now())) })
    }

    pub fn show(&self, news: Progress) {
        let (progress, heard_at, printed_at) = &mut *self.last.lock();
        *progress = news;
        *heard_at = Instant::now();
        if io::stderr().is_terminal() {
            self.bar.set_message(describe(progress));
            self.bar.set_length(progress.total.max(1));
            self.bar.set_position(progress.done);
        } else if printed_at.elapsed() >= LINE_INTERVAL {
            *printed_at = *heard_at;
            let _ = writeln!(io::stderr(), "{}", describe(progress));
        }
    }

    /// Shows what `news` says, again and again until `work` ends.
    pub async fn during<T>(&self, work: impl Future<Output = T>, news: impl Fn() -> Progress) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            match timeout(POLL_INTERVAL, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) => self.show(news()),
            }
        }
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }

    async fn silence(&self) {
        while self.last.lock().1.elapsed() < SILENCE_MAX {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

impl Options {
    /// Runs a query, shows its progress, and returns its report as JSON.
    pub fn follow(&self, query: &Query, limit: Option<Duration>) -> anyhow::Result<Bytes> {
        let config = self.config.load()?;
        runtime()?.block_on(async {
            let display = Arc::new(Display::new()?);
            let link = connect(&config, display.clone()).await?;
            let reply = tokio::select! {
                reply = timeout(limit.unwrap_or(Duration::MAX), link.call(query)) => Some(reply),
                () = display.silence() => None,
            };
            display.clear();
            match reply.context("the metadata server has stopped answering")? {
                Err(_) => bail!("{}; see `fanfs status`", timed_out(&display.last.lock().0)),
                Ok(reply) => match reply.context("lost the metadata server; run the command again")? {
                    QueryReply::Json(json) => Ok(json),
                    QueryReply::Failed { reason } => bail!(plain(&reason)),
                },
            }
        })
    }
}
