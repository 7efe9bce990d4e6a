//! The command line.

mod bench;
mod run;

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
}

fn main() -> Exit {
    match Cli::parse().command {
        Command::Run(args) => args.run(),
        Command::Bench(benchmark) => benchmark.run(),
    }
}
