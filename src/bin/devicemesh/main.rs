//! The command line.

mod amounts;
mod bench;
mod doctor;
mod import;
mod plan;
mod run;
mod trace;

use std::io::{self, Write};

use clap::{CommandFactory, Parser, Subcommand};
use devicemesh::launch::Exit;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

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
    /// Estimate memory and traffic on each possible mesh, and recommend one
    Plan(plan::Args),
    /// Turn a checkpoint of torch.distributed.checkpoint into one of devicemesh
    Import(import::Args),
    /// Sum up a trace, and draw one of its steps
    Trace(trace::Args),
    /// Time a collective or a training step, on ranks that it starts itself
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Report the GPUs, libraries and launcher that ranks would find and how to get what is missing, and try NCCL
    Doctor(doctor::Args),
    /// Print a script with which a shell completes these commands
    Completions { shell: clap_complete::Shell },
}

fn main() -> Exit {
    let done = match Cli::parse().command {
        Command::Run(args) => return args.run(),
        Command::Bench(benchmark) => return benchmark.run(),
        Command::Plan(args) => args.run().and_then(print),
        Command::Import(args) => args.run().and_then(print),
        Command::Trace(args) => args.run().and_then(print),
        Command::Doctor(args) => return args.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "devicemesh", &mut script);
            print(script)
        }
    };
    done.map_or_else(Exit::from, |()| Exit::SUCCESS)
}

/// A reader that has gone away is no failure.
fn print(report: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(report.as_ref()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to stdout: {cause}").into())
        }
        _ => Ok(()),
    }
}
