//! Fine-tunes a Llama-family model from Hugging Face. The model is in `llama.rs`, and the loop in `training.rs`.

#[path = "../common/mod.rs"]
mod common;
mod config;
mod download;
mod folder;
mod hub;
mod imported;
mod llama;
#[path = "../common/report.rs"]
mod report;
#[path = "../common/text.rs"]
mod text;
mod training;
mod windows;

use std::error::Error;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use devicemesh::mesh::Shape;
use devicemesh::{DType, Ddp, DdpConfig, DeviceMesh, Hsdp, HsdpConfig, World, launch};

use self::folder::Folder;
use self::llama::Llama;
use self::training::Training;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// Fine-tune a Llama-family model on a text
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    /// A folder, or the id of a model on the Hugging Face Hub
    #[arg(
        long,
        value_name = "ID_OR_FOLDER",
        default_value = "HuggingFaceTB/SmolLM2-135M-Instruct"
    )]
    model: PathBuf,
    /// A UTF-8 text file
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Replicas x shards. DDP makes replicas of all ranks
    #[arg(long, value_name = "RxS", default_value = "1x2")]
    mesh: Shape,
    /// Shard the model, or give each rank all of it
    #[arg(long, default_value = "hsdp")]
    strategy: Strategy,
    /// Tokens in a window
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = from(2))]
    seq_len: usize,
    /// Windows in a step, over all ranks and microbatches together
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = from(1))]
    batch: usize,
    /// Optimizer steps, counting those of a checkpoint that is resumed
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// AdamW's learning rate, which is constant [default: 0.0001, or that of an imported run]
    #[arg(long, value_name = "X")]
    lr: Option<f64>,
    /// Take the windows in order
    #[arg(long)]
    no_shuffle: bool,
    /// Take each step's batch in so many parts, which saves memory and gives the same result
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from(1))]
    accumulate: usize,
    /// Keep no activations inside a layer, and compute them again in backward
    #[arg(long)]
    recompute: bool,
    /// Compute in bf16, and write --out in it. It needs a GPU
    #[arg(long)]
    bf16: bool,
    /// Resume from this folder if it has a checkpoint, such as one of `devicemesh import`, and save there at the end
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Also save after every N steps
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = clap::value_parser!(u64).range(1..))]
    save_every: Option<u64>,
    /// A new folder for the tuned model, with its config and tokenizer
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    device: common::DeviceFlag,
}

#[derive(Clone, Copy, ValueEnum)]
enum Strategy {
    Hsdp,
    Ddp,
}

fn from(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=1 << 20)
}

impl Args {
    fn dtype(&self) -> DType {
        if self.bf16 { DType::BF16 } else { DType::F32 }
    }
}

fn main() -> launch::Exit {
    let args = Args::parse();
    // Before there are ranks, so that none waits for a download.
    match Folder::open(&args.model) {
        Ok(folder) => launch::run(args.mesh.size(), |world| rank(world, &args, &folder)),
        Err(cause) => cause.into(),
    }
}

fn rank(world: &World, args: &Args, folder: &Folder) -> Outcome {
    let names: &[_] = match args.mesh.as_ref() {
        [_] => &["shard"],
        [_, _] => &["replicate", "shard"],
        _ => Err(format!("--mesh takes replicas x shards, such as 2x4, not {}", args.mesh))?,
    };
    let mesh = DeviceMesh::new(args.device.pick(world)?, &args.mesh, names)?;
    let training = Training::prepare(&mesh, args, folder)?;
    let (llama, units) = Llama::describe(folder.config)?;
    match args.strategy {
        Strategy::Hsdp => {
            let config = HsdpConfig::default().param_dtype(args.dtype()).divide_by_count();
            training.run(&llama, &Hsdp::new(&mesh, units, config)?)
        }
        Strategy::Ddp => {
            let config = DdpConfig::default().param_dtype(args.dtype()).divide_by_count();
            training.run(&llama, &Ddp::new(&mesh, units, config)?)
        }
    }
}
