//! The commands that set the metadata server a task, and show its progress until it ends.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::cluster::{Options, connect};
use super::output::{plain, print};
use crate::control::reports::TaskReport;
use crate::control::{Drives, Handler, Link, Procedure, Progress, Query, QueryReply, Task};
use crate::rpc::Rejection;
use crate::xdr::{Decoder, Encoder};

/// A server at work reports every second.
const SILENCE_MAX: Duration = Duration::from_secs(30);
/// Between lines of progress in a log.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct NodeArguments {
    /// As `fanfs status` names it
    node: String,
    /// Only this drive of the node
    #[arg(long, value_name = "PATH")]
    drive: Option<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Wait until files that nobody is writing are sealed and have the copies that policy asks for
    Wait {
        /// From the root of the namespace, not of this machine
        #[arg(default_value = "/")]
        path: OsString,
        /// Fail after this long, as in `60s`
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        timeout: Option<Duration>,
        #[command(flatten)]
        options: Options,
    },
    /// Move all data off a node, and keep it empty
    Drain(NodeArguments),
    /// Let a drained node take data again
    Undrain(NodeArguments),
    /// Forget a node that is gone for good, and make its copies anew
    Remove {
        #[command(flatten)]
        node: NodeArguments,
        /// Also if it holds the only copy of some data
        #[arg(long)]
        lose_data: bool,
    },
    /// Read every copy back from its drive, and repair the damaged ones
    Scrub(Options),
    /// Check the namespace, the counts of references and the drives, and delete orphans
    Fsck {
        /// After a restore, also delete the orphans, which may hold data from after the backup
        #[arg(long)]
        discard_newer: bool,
        #[command(flatten)]
        options: Options,
    },
}

impl NodeArguments {
    fn task(self, task: impl FnOnce(Drives) -> Task) -> (Task, Options) {
        (task(Drives { node: self.node, path: self.drive }), self.options)
    }
}

struct Display {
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
        let (progress, heard_at, printed_at) = &mut *self.last.lock();
        (*progress, *heard_at) = (arguments.get()?, Instant::now());
        if io::stderr().is_terminal() {
            self.bar.set_length(progress.total.max(1));
            self.bar.set_position(progress.done);
            self.bar.set_message(describe(progress));
        } else if printed_at.elapsed() >= LINE_INTERVAL {
            *printed_at = *heard_at;
            let _ = writeln!(io::stderr(), "{}", describe(progress));
        }
        Ok(Encoder::default())
    }
}

impl Display {
    async fn silence(&self) {
        while self.last.lock().1.elapsed() < SILENCE_MAX {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let limit = if let Command::Wait { timeout, .. } = &command { *timeout } else { None };
    let (task, options) = match command {
        Command::Wait { path, options, .. } => (Task::Wait { path: path.into_vec().into() }, options),
        Command::Drain(node) => node.task(Task::Drain),
        Command::Undrain(node) => node.task(Task::Undrain),
        Command::Remove { node, lose_data } => node.task(|drives| Task::Remove { drives, lose_data }),
        Command::Scrub(options) => (Task::Scrub, options),
        Command::Fsck { discard_newer, options } => (Task::Check { discard_newer }, options),
    };
    let config = options.config.load()?;
    let json = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let bar =
            ProgressBar::no_length().with_style(ProgressStyle::with_template("{wide_bar} {msg} {elapsed}")?);
        let display = Arc::new(Display {
            bar,
            last: Mutex::new((Progress::default(), Instant::now(), Instant::now())),
        });
        let link = connect(&config, display.clone()).await?;
        let query = Query::Task(task);
        let reply = tokio::select! {
            reply = timeout(limit.unwrap_or(Duration::MAX), link.call(&query)) => Some(reply),
            () = display.silence() => None,
        };
        display.bar.finish_and_clear();
        match reply.context("the metadata server has stopped answering")? {
            Err(_) => bail!("timed out while {}; see `fanfs status`", describe(&display.last.lock().0)),
            Ok(reply) => match reply.context("lost the metadata server; run the command again")? {
                QueryReply::Json(json) => Ok(json),
                QueryReply::Failed { reason } => bail!(plain(&reason)),
            },
        }
    })?;
    let report: TaskReport = serde_json::from_slice(&json).context("cannot read the server's report")?;
    match options.json {
        true => print(&format!("{}\n", String::from_utf8_lossy(&json)))?,
        false => print(&report.findings.iter().map(|finding| plain(finding) + "\n").collect::<String>())?,
    }
    ensure!(report.succeeded, "data is still at risk");
    Ok(())
}
