//! `fanfs init`, and the man pages and completions.

mod init;

use std::path::PathBuf;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use super::output::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a new cluster's secret, and a configuration for each of its machines
    Init(init::Arguments),
    /// Print a shell's completions for fanfs
    #[command(after_help = "Example:\n  fanfs completions bash >/etc/bash_completion.d/fanfs")]
    Completions { shell: Shell },
    /// Write a man page for each command
    #[command(after_help = "Example:\n  fanfs man /usr/local/share/man/man1")]
    Man {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let mut program = super::Command::command();
    match command {
        Command::Init(arguments) => init::run(&arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut program, "fanfs", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::Man { directory } => std::fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(program, &directory))
            .with_context(|| format!("cannot write to {directory:?}")),
    }
}
