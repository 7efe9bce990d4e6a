//! The flags of `devicemesh train` that the `finetune` example does not have.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::{ArgGroup, value_parser};
use devicemesh::mesh::Parallelism;
use devicemesh::models::{Lora, Staging};
use devicemesh::train::{Adapter, DataConfig};

use super::run::{Flags, Outcome, Tuning};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(group = ArgGroup::new("adapters").multiple(true))]
pub struct Args {
    /// Records in JSON Lines, JSON or Parquet; texts; or token files (.bin)
    #[arg(long, alias = "text", value_name = "FILE", required = true, num_args = 1..)]
    pub data: Vec<PathBuf>,
    /// A TOML file with any of these settings, such as `lr = 2e-4`. Flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check everything but the weights' values, show a sample, estimate the memory, and train nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Sizes such as pp=2,shard=4, with any of pp, replicate, shard, cp and tp; or replicas x shards, such as 2x4; or
    /// auto, for the planner's choice of those two. DDP makes replicas of shards [default: the launcher's ranks, else all GPUs,
    /// else 1x2]
    #[arg(long, value_name = "SIZES")]
    pub mesh: Option<MeshChoice>,
    /// Go on when a replica is lost, and start it again. The replicas are those of --mesh [default: 2]
    #[arg(long)]
    pub elastic: bool,
    /// The stages on each rank of a pipeline. More leave a smaller bubble, and keep more activations
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    interleave: u16,
    #[command(flatten)]
    pub flags: Flags,
    /// As --recompute, for only the first N layers
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "recompute")]
    recompute_layers: usize,
    /// Start from random weights. --model then needs only its config.json, and a tokenizer for data that is not tokens
    #[arg(long, conflicts_with_all = ["lora", "adapter"])]
    pub from_scratch: bool,
    /// Take the tokenizer and the chat template from another model than --model
    #[arg(long, value_name = "ID_OR_FOLDER")]
    tokenizer: Option<PathBuf>,
    /// Draw from the files of --data in these proportions, such as 3,1 [default: by their sizes]
    #[arg(long, value_name = "W,W", num_args = 1.., value_delimiter = ',')]
    weights: Vec<f64>,

    #[command(flatten, next_help_heading = "Optimizing")]
    pub tuning: Tuning,

    /// Train adapters of this rank, over frozen weights. --out is then an adapter for PEFT
    #[arg(long, value_name = "RANK", group = "adapters", help_heading = "LoRA")]
    lora: Option<usize>,
    /// Adapters are scaled by alpha / rank [default: 8]
    #[arg(long, value_name = "X", requires = "adapters", help_heading = "LoRA")]
    lora_alpha: Option<f64>,
    /// Dropout on the adapters' inputs [default: 0]
    #[arg(long, value_name = "P", requires = "adapters", help_heading = "LoRA")]
    lora_dropout: Option<f64>,
    /// The layers that get adapters, or all-linear [default: q_proj,v_proj]
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',', requires = "adapters", help_heading = "LoRA")]
    lora_targets: Vec<String>,
    /// Go on from an adapter of PEFT's, with its rank, alpha, dropout and targets
    #[arg(long, value_name = "DIR", group = "adapters", help_heading = "LoRA")]
    adapter: Option<PathBuf>,
    /// Make --out a whole model, with the adapters added to its weights
    #[arg(long, requires_all = ["adapters", "out"], help_heading = "LoRA")]
    pub merge: bool,

    /// Data, in the same formats, whose loss is measured after the last step
    #[arg(long, value_name = "FILE", num_args = 1.., help_heading = "Watching")]
    pub validate: Vec<PathBuf>,
    /// Also validate after every N steps
    #[arg(long, value_name = "N", requires = "validate", value_parser = value_parser!(u64).range(1..), help_heading = "Watching")]
    pub validate_every: Option<u64>,
    /// A folder for metrics.jsonl, TensorBoard's events and loss.svg
    #[arg(long, value_name = "DIR", help_heading = "Watching")]
    pub metrics: Option<PathBuf>,
    /// What the trained model is to answer, or with data that has no chats, to continue
    #[arg(long, value_name = "TEXT", help_heading = "Watching")]
    pub prompt: Option<String>,
    /// The most tokens in that answer
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u16).range(1..), help_heading = "Watching")]
    pub answer_tokens: u16,
}

#[derive(Clone)]
pub enum MeshChoice {
    Auto,
    Sizes(Parallelism),
}

impl FromStr for MeshChoice {
    type Err = devicemesh::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "auto" { Ok(Self::Auto) } else { text.parse().map(Self::Sizes) }
    }
}

impl Args {
    /// Refuses the combinations that the parser cannot.
    pub fn check(&self) -> Outcome {
        self.flags.expect_outside_out("--checkpoint", self.flags.checkpoint.as_deref())?;
        self.flags.expect_outside_out("--metrics", self.metrics.as_deref())?;
        if self.interleave > 1 && self.sizes().is_none_or(|sizes| sizes.pp == 1) {
            Err("--interleave needs a pipeline, such as --mesh pp=2")?;
        }
        if !self.weights.is_empty() && self.tuning.epochs.is_some() && self.flags.steps.is_none() {
            Err("files that are mixed by --weights have no --epochs; give --steps")?;
        }
        Ok(())
    }

    /// Where the tokenizer is, if not with the model. An adapter may have been trained with a template of its own.
    pub fn tokenizer(&self) -> Option<&Path> {
        let with_adapter =
            self.adapter.as_deref().filter(|folder| folder.join("tokenizer.json").exists());
        self.tokenizer.as_deref().or(with_adapter)
    }

    pub fn sizes(&self) -> Option<Parallelism> {
        match self.mesh {
            Some(MeshChoice::Sizes(sizes)) => Some(sizes),
            _ => None,
        }
    }

    /// In an elastic run, each replica is a job.
    pub fn sizes_of_job(&self) -> Option<Parallelism> {
        let mut sizes = self.sizes()?;
        sizes.replicate = if self.elastic { 1 } else { sizes.replicate };
        Some(sizes)
    }

    /// For samples of so many tokens, on average.
    pub fn staging(&self, length: usize) -> Staging {
        let mut staging = Staging::default();
        (staging.interleave, staging.length) = (self.interleave.into(), length);
        staging
    }

    pub fn recomputed_layers(&self) -> usize {
        if self.flags.recompute { usize::MAX } else { self.recompute_layers }
    }

    pub fn data_config(&self) -> DataConfig {
        let config = self.flags.data_config();
        if self.weights.is_empty() { config } else { config.weights(&*self.weights) }
    }

    pub fn adapter(&self) -> Outcome<Option<Adapter>> {
        let with_flags = |mut lora: Lora| {
            lora.rank = self.lora.unwrap_or(lora.rank);
            lora.alpha = self.lora_alpha.unwrap_or(lora.alpha);
            if !self.lora_targets.is_empty() {
                lora.targets = self.lora_targets.clone();
            }
            lora
        };
        let spelled_out = |mut lora: Lora| {
            if lora.targets.iter().any(|target| target == Lora::ALL_LINEAR) {
                lora.targets = Lora::LINEARS.map(String::from).into();
            }
            lora.targets.sort();
            lora
        };
        let adapter = match (&self.adapter, self.lora) {
            (Some(folder), _) => {
                let adapter = Adapter::open(folder)?;
                let own = adapter.lora().clone();
                if spelled_out(with_flags(own.clone())) != spelled_out(own.clone()) {
                    let Lora { rank, alpha, targets, .. } = own;
                    Err(format!(
                        "{folder:?} has the rank {rank}, the alpha {alpha} and the targets {targets:?}; leave out the flags that say otherwise"
                    ))?;
                }
                adapter
            }
            (None, Some(rank)) => Adapter::new(with_flags(Lora::new(rank))),
            (None, None) => return Ok(None),
        };
        Ok(Some(self.lora_dropout.into_iter().fold(adapter, Adapter::with_dropout)))
    }
}
