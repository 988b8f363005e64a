//! The log, on standard error.

use std::io::{self, IsTerminal, Write};

use tracing_subscriber::EnvFilter;

/// The default filter, on top of which `RUST_LOG` is applied. The storage engine narrates its routine work at the level
/// `info`.
const LOG_FILTER: &str = "info,lsm_tree=warn,tokio_postgres=warn";

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    /// One object to a line
    Json,
}

impl LogFormat {
    pub fn start(self) {
        let asked = std::env::var(EnvFilter::DEFAULT_ENV).unwrap_or_default();
        let log = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::builder().parse_lossy(format!("{LOG_FILTER},{asked}")))
            .with_writer(io::stderr)
            // It would report a closed standard error on standard error, and panic.
            .log_internal_errors(false);
        match self {
            Self::Text => {
                log.with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).init()
            }
            Self::Json => log.json().flatten_event(true).init(),
        }
    }

    /// Prints the error that ends the program.
    pub fn report(self, error: &anyhow::Error) {
        match self {
            Self::Text => _ = writeln!(io::stderr(), "fanfs: {error:#}"),
            Self::Json => tracing::error!("{error:#}"),
        }
    }
}
