//! The flags that `devicemesh train` and the `finetune` example share.

use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use devicemesh::{DType, DeviceKind};

#[derive(clap::Args)]
pub struct Flags {
    /// A folder, or the id of a model on the Hugging Face Hub
    #[arg(
        long,
        value_name = "ID_OR_FOLDER",
        default_value = "HuggingFaceTB/SmolLM2-135M-Instruct"
    )]
    pub model: PathBuf,
    /// Shard the model, or give each rank all of it
    #[arg(long, default_value = "hsdp")]
    pub strategy: Strategy,
    /// Tokens in a window
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = from(2))]
    pub seq_len: usize,
    /// Windows in a step, over all ranks and microbatches together
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = from(1))]
    pub batch: usize,
    /// Optimizer steps, counting those of a checkpoint that is resumed
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..))]
    pub steps: u64,
    /// AdamW's learning rate, which is constant [default: 0.0001, or that of an imported run]
    #[arg(long, value_name = "X")]
    pub lr: Option<f64>,
    /// Take the windows in order
    #[arg(long)]
    pub no_shuffle: bool,
    /// Take each step's batch in so many parts, which saves memory and gives the same result
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from(1))]
    pub accumulate: usize,
    /// Keep no activations inside a layer, and compute them again in backward
    #[arg(long)]
    pub recompute: bool,
    /// Compute in bf16, and write --out in it
    #[arg(long)]
    pub bf16: bool,
    /// Resume from this folder if it has a checkpoint, such as one of `devicemesh import`, and save there at the end
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,
    /// Also save after every N steps
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = clap::value_parser!(u64).range(1..))]
    pub save_every: Option<u64>,
    /// A new folder for the tuned model, with its config and tokenizer
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// cpu or cuda [default: cuda if there is a GPU for every rank]
    #[arg(long)]
    pub device: Option<DeviceKind>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Strategy {
    Hsdp,
    Ddp,
}

fn from(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=1 << 20)
}

impl Flags {
    pub fn dtype(&self) -> DType {
        if self.bf16 { DType::BF16 } else { DType::F32 }
    }
}
