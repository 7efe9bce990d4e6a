//! The flags that `devicemesh train` and the `finetune` example share.

use std::path::{self, Path, PathBuf};

use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use devicemesh::train::DataConfig;
use devicemesh::{DType, DeviceKind};

use super::{DEFAULT_MODEL, Outcome};

#[derive(clap::Args)]
pub struct Flags {
    /// A folder, or the id of a model on the Hugging Face Hub
    #[arg(
        long,
        value_name = "ID_OR_FOLDER",
        default_value = DEFAULT_MODEL
    )]
    pub model: PathBuf,
    /// Shard the model, or give each rank all of it
    #[arg(long, default_value = "hsdp")]
    pub strategy: Strategy,
    /// Tokens in a window, and the most in a record [default: 128; for records 2048, or the model's limit]
    #[arg(long, value_name = "N", value_parser = from(2))]
    seq_len: Option<usize>,
    /// Samples in a step, over all ranks and microbatches together
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = from(1))]
    pub batch: usize,
    /// Optimizer steps, counting those of a checkpoint that is resumed [default: 20]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    /// The learning rate [default: 0.0001, or that of an imported run]
    #[arg(long, value_name = "X")]
    pub lr: Option<f64>,
    /// Take the samples in order
    #[arg(long)]
    pub no_shuffle: bool,
    /// Take each step's batch in so many parts, which saves memory and gives the same result. They are a pipeline's
    /// microbatches [default: 1; in a pipeline, 4 for each of its ranks]
    #[arg(long, value_name = "N", value_parser = from(1))]
    accumulate: Option<usize>,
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
    /// If the data has changed since the checkpoint, go on with the new data from its start
    #[arg(long, requires = "checkpoint")]
    pub new_data: bool,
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

    /// The most parts of a rank's share of a batch, in a pipeline of `pp` ranks.
    pub fn microbatches(&self, pp: usize) -> usize {
        self.accumulate.unwrap_or(if pp > 1 { 4 * pp } else { 1 })
    }

    pub fn data_config(&self) -> DataConfig {
        self.seq_len.into_iter().fold(DataConfig::default(), DataConfig::seq_len)
    }

    /// Refuses the `folder` of a `flag` if it would fill that of `--out`.
    pub fn expect_outside_out(&self, flag: &str, folder: Option<&Path>) -> Outcome {
        let absolute = |folder: &Path| path::absolute(folder).unwrap_or_default();
        match folder.zip(self.out.as_ref()) {
            Some((folder, out)) if absolute(folder).starts_with(absolute(out)) => {
                Err(format!("{flag} lies in --out, which must stay empty until the end"))?
            }
            _ => Ok(()),
        }
    }
}
