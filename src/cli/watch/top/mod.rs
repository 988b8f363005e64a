//! `fanfs top`.

mod screen;
pub mod text;

use std::io::{self, IsTerminal};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use fanfs_config::{Config, parse_duration};
use fanfs_control::activity::{ActivityQuery, DIRECTORY_DEPTH_MAX, SAMPLE_SECONDS_MAX, TopReport};
use fanfs_control::{NoHandler, Query, QueryReply};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};

use self::screen::Screen;
use crate::cli::cluster::{Options, call, connect, decode};
use crate::cli::output::plain;
use crate::cli::runtime;

const KEY_POLL_INTERVAL: Duration = Duration::from_millis(100);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
const EXAMPLES: &str = "Examples:
  fanfs top
  fanfs top --depth 2                 /home/ada and /home/bo apart, not /home
  fanfs top --once --interval 10s
  fanfs top --json | jq '.jobs[0]'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print one sample and end, as with --json or without a terminal
    #[arg(long)]
    once: bool,
    /// The length of a sample, from 1s to 20s
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_seconds)]
    interval: u32,
    /// Add files up by this many directories of their paths
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(DIRECTORY_DEPTH_MAX)))]
    depth: u32,
    #[command(flatten)]
    options: Options,
}

pub fn parse_seconds(text: &str) -> anyhow::Result<u32> {
    let time = parse_duration(text)?;
    let fits = (1..=u64::from(SAMPLE_SECONDS_MAX)).contains(&time.as_secs()) && time.subsec_nanos() == 0;
    ensure!(fits, "give whole seconds, from 1s to {SAMPLE_SECONDS_MAX}s");
    Ok(time.as_secs() as u32)
}

pub fn run(Arguments { once, interval, depth, options }: Arguments) -> anyhow::Result<()> {
    let query = Query::Activity(ActivityQuery::Sample { seconds: interval, depth });
    if once || options.json || !io::stdout().is_terminal() || !io::stdin().is_terminal() {
        return options.report(&query, text::render);
    }
    let (config, (sender, samples)) = (options.config.load()?, mpsc::sync_channel(1));
    let runtime = runtime()?;
    std::thread::spawn(move || {
        while let Err(error) = runtime.block_on(feed(&config, &query, &sender))
            && sender.send(Err(error)).is_ok()
        {
            std::thread::sleep(RECONNECT_PAUSE);
        }
    });
    // If the cluster cannot be asked at all, that is an error like any other command's.
    let first = samples.recv()??;
    let outcome =
        ratatui::try_init().map_err(Into::into).and_then(|terminal| show(terminal, first, &samples));
    ratatui::restore();
    outcome
}

type Sample = anyhow::Result<TopReport>;

/// Passes samples on until the link fails or nobody listens.
async fn feed(config: &Config, query: &Query, samples: &mpsc::SyncSender<Sample>) -> anyhow::Result<()> {
    let link = connect(config, Arc::new(NoHandler)).await?;
    let _closer = link.connection().clone().close_on_drop();
    loop {
        let report = match call(&link, query).await.context("lost the metadata server")? {
            QueryReply::Json(json) => decode(&json)?,
            QueryReply::Failed { reason } => bail!(plain(&reason)),
        };
        if samples.send(Ok(report)).is_err() {
            return Ok(());
        }
    }
}

fn show(
    mut terminal: DefaultTerminal,
    first: TopReport,
    samples: &mpsc::Receiver<Sample>,
) -> anyhow::Result<()> {
    let mut screen = Screen::default();
    screen.take(Ok(first));
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        loop {
            if let Ok(sample) = samples.try_recv() {
                break screen.take(sample);
            }
            if event::poll(KEY_POLL_INTERVAL)? {
                match event::read()? {
                    Event::Key(key) if screen.press(key).is_break() => return Ok(()),
                    _ => break,
                }
            }
        }
    }
}
