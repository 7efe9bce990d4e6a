//! The command line.

mod amounts;
mod bench;
mod coordinator;
mod doctor;
mod import;
mod plan;
mod run;
#[cfg(feature = "train")]
mod tokenize;
mod trace;
#[cfg(feature = "train")]
mod train;

use std::io::{self, Write};

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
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
    /// Say which replicas of an elastic run take part in each step, if they are separate jobs
    Coordinator(coordinator::Args),
    /// Train a language model from Hugging Face on chats, texts or tokens, in full or with LoRA
    #[cfg(feature = "train")]
    Train(Box<train::Args>),
    /// Make a token file for pretraining
    #[cfg(feature = "train")]
    Tokenize(tokenize::Args),
    /// Train a language model from Hugging Face. This build lacks it
    #[cfg(not(feature = "train"))]
    #[command(disable_help_flag = true, alias = "tokenize")]
    Train {
        #[arg(allow_hyphen_values = true, hide = true)]
        _flags: Vec<std::ffi::OsString>,
    },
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
    let matches = match parse() {
        Ok(matches) => matches,
        Err(cause) => return cause.into(),
    };
    let done = match Cli::from_arg_matches(&matches).unwrap_or_else(|cause| cause.exit()).command {
        Command::Run(args) => return args.run(),
        Command::Bench(benchmark) => return benchmark.run(),
        #[cfg(feature = "train")]
        Command::Train(args) => return args.run(train::settings(&Cli::command(), &matches)),
        #[cfg(feature = "train")]
        Command::Tokenize(args) => args.run().and_then(print),
        #[cfg(not(feature = "train"))]
        Command::Train { .. } => {
            Err("this build has no `train`; install devicemesh again with the feature: \
            `cargo install --path . --features train` in its source"
                .into())
        }
        Command::Coordinator(args) => args.run(),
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

/// The arguments, with what a config file of `train` adds to them.
fn parse() -> Result<ArgMatches> {
    let (cli, arguments) = (Cli::command(), Vec::from_iter(std::env::args_os()));
    #[cfg(feature = "train")]
    let arguments = train::with_config(&cli, arguments)?;
    Ok(cli.get_matches_from(arguments))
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
