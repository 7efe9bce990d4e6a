//! The command line.

mod bench;
mod run;

use std::io::{self, Write};

use clap::{Parser, Subcommand};
use devicemesh::launch::Exit;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program as the ranks of one job, with torchrun's flags
    Run(run::Args),
    /// Time a collective or a training step, on ranks that it starts itself
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Report the GPUs, libraries and launcher that ranks would find, and how to get what is missing
    Doctor,
}

fn main() -> Exit {
    match Cli::parse().command {
        Command::Run(args) => args.run(),
        Command::Bench(benchmark) => benchmark.run(),
        Command::Doctor => {
            let (report, verdict) = devicemesh::doctor::examine();
            // A reader that has gone away is no fault of the machine's.
            let _ = io::stdout().write_all(report.as_bytes());
            verdict.map_or_else(Exit::from, |()| Exit::SUCCESS)
        }
    }
}
