//! The command line.

mod bench;
mod run;

use std::io::{self, Write};

use clap::{Parser, Subcommand};
use devicemesh::doctor;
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
    Doctor {
        /// Instead, report where the ranks of this host's running jobs are; or of the job with this rank's process
        #[arg(long, value_name = "PID", num_args = 0..=1)]
        job: Option<Option<u32>>,
    },
}

fn main() -> Exit {
    match Cli::parse().command {
        Command::Run(args) => args.run(),
        Command::Bench(benchmark) => benchmark.run(),
        Command::Doctor { job } => {
            let (report, verdict) = job.map_or_else(doctor::examine, doctor::examine_jobs);
            // A reader that has gone away is no fault of the machine's.
            let _ = io::stdout().write_all(report.as_bytes());
            verdict.map_or_else(Exit::from, |()| Exit::SUCCESS)
        }
    }
}
