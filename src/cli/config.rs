//! `fanfs config`.

use std::path::PathBuf;

use super::output::{plain, print};
use crate::config::Config;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a file and the paths that it names, without starting or changing anything
    #[command(after_help = "Examples:\n  fanfs config check /etc/fanfs/fanfs.yaml")]
    Check { file: PathBuf },
}

pub fn run(Command::Check { file }: Command) -> anyhow::Result<()> {
    Config::load_to_serve(&file)?;
    print(&format!("{}: ok\n", plain(&file.to_string_lossy())))
}
