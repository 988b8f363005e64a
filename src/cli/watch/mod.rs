//! `fanfs doctor`, `fanfs top` and `fanfs clients`.

mod clients;
mod doctor;
mod figures;
mod top;

#[derive(clap::Subcommand)]
pub enum Command {
    /// On a compute node: is this mount healthy, and does it keep jobs waiting?
    Doctor(doctor::Arguments),
    /// Watch throughput, calls and latency by client, user, directory and server
    Top(top::Arguments),
    /// List the clients and their locks and open files, or evict one
    Clients(clients::Arguments),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Top(arguments) => top::run(arguments),
        Command::Clients(arguments) => clients::run(arguments),
    }
}
