//! `devicemesh run`: torchrun's flags and a few of our own, turned into a [`Job`].

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use devicemesh::launch::torchrun::{FLAGS, Flag, Options};
use devicemesh::launch::{Binding, Exit, Job};

const AFTER_HELP: &str = "Every flag can also be spelled with _ for -. Each of torchrun's can be given as a \
                          variable too, such as PET_NPROC_PER_NODE.";

#[derive(clap::Args)]
#[command(args_override_self = true, infer_long_args = true, after_help = AFTER_HELP)]
#[command(override_usage = "devicemesh run [OPTIONS] <PROGRAM> [ARGS]...")]
pub struct Args {
    /// Put all ranks on one GPU, to check a program's values; it says nothing about speed
    #[arg(long, alias = "share_gpu")]
    share_gpu: bool,

    /// Write a timeline of all ranks to FILE on node 0, for Perfetto or `devicemesh trace`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// Bind each rank to an even share of the cores, or to one NUMA node
    #[arg(long, alias = "bind_to", value_name = "WHAT", conflicts_with = "numa-binding")]
    bind_to: Option<BindTo>,

    /// Make the job elastic: this host's ranks are N replicas, and the others go on while one is started again
    #[arg(long, alias = "replicas_per_node", value_name = "N")]
    replicas_per_node: Option<usize>,

    /// With fewer replicas on all hosts, an elastic job waits [default: 1, or those of the MIN hosts of --nnodes]
    #[arg(long, alias = "min_replicas", value_name = "N")]
    min_replicas: Option<usize>,

    #[command(flatten)]
    torchrun: TorchrunFlags,

    /// The program and its own arguments
    #[arg(required_unless_present = "print-completion", trailing_var_arg = true)]
    #[arg(num_args = 1.., value_names = ["PROGRAM", "ARGS"])]
    command: Vec<OsString>,
}

/// mpirun's names for the bindings that need no GPU.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum BindTo {
    None,
    Core,
    Numa,
}

impl BindTo {
    pub fn binding(self) -> Option<Binding> {
        match self {
            Self::None => None,
            Self::Core => Some(Binding::Cores),
            Self::Numa => Some(Binding::Numa),
        }
    }
}

impl Args {
    pub fn run(self) -> Exit {
        let mut command = self.command.into_iter();
        let job = Job::new(command.next().unwrap_or_default()).args(command);
        let say = |line: String| _ = io::stderr().write_all((line + "\n").as_bytes());
        let announce = |dir: &Path| say(format!("the ranks' logs are in {dir:?}"));
        let mut job = match self.torchrun.0.apply(job, announce) {
            Ok(job) => job,
            Err(cause) => clap::Error::raw(ErrorKind::InvalidValue, format!("{cause}\n")).exit(),
        };
        if let Some(binding) = self.bind_to.and_then(BindTo::binding) {
            job = job.bind(binding);
        }
        if let Some(file) = self.trace {
            job = job.trace(file);
        }
        if self.share_gpu {
            job = job.share_gpu();
        }
        job = self.replicas_per_node.into_iter().fold(job, Job::replicas);
        job = self.min_replicas.into_iter().fold(job, Job::min_replicas);
        let limit = self.torchrun.0.max_restarts();
        job.on_restart(move |cause, restart| say(format!("restart {restart} of {limit}: {cause}")))
            .on_news(move |line| say(line.into()))
            .run()
    }
}

/// The library has the table of these flags, since it reads their variables too.
struct TorchrunFlags(Options);

impl clap::Args for TorchrunFlags {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.iter().map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

fn argument(flag: &Flag) -> Arg {
    let arg = Arg::new(flag.name).long(flag.name).short(flag.short).help(flag.help());
    let arg = arg.help_heading("torchrun's flags").value_parser(value_parser!(OsString));
    // clap takes names that last for ever.
    let arg = arg.aliases(flag.name.contains('-').then(|| &*flag.name.replace('-', "_").leak()));
    match flag.value {
        None => arg.action(ArgAction::Set).num_args(0).default_missing_value("1"),
        Some(value) if flag.name == "local-ranks-filter" => {
            arg.value_name(value).action(ArgAction::Append)
        }
        Some(value) => arg.value_name(value),
    }
}

impl clap::FromArgMatches for TorchrunFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given =
            |flag: &Flag| Some(Vec::from_iter(matches.get_raw(flag.name)?).join(OsStr::new(",")));
        Ok(Self(Options::read(given)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
