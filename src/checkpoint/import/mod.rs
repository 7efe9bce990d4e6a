//! Turning a checkpoint of `torch.distributed.checkpoint` into one of ours. It is the work of `devicemesh import`,
//! and no part of the stable API.
//!
//! A *source* lists the entries of either layout. The *prefixes* say which of them are the model's and the
//! optimizer's, and a *plan* gives each tensor of the result its name and its rows. Only then is anything written.

mod adamw;
mod archive;
mod distcp;
mod element;
#[cfg(test)]
mod fuzz;
mod output;
mod pickle;
mod plan;
mod prefixes;
mod report;
mod selection;
mod shards;
mod source;
mod target;
mod tensor;
mod tiling;
mod torchtitan;

use std::path::Path;

use self::plan::Plan;
use self::prefixes::Prefixes;
pub use self::report::Report;
use self::source::Source;
use self::target::Target;
use crate::error::{Result, ensure};

/// The settings of an import. With the default, it finds all that it can by itself.
#[derive(Debug, Default)]
pub struct Import {
    /// What comes before the names of the weights.
    pub weights: Option<String>,
    /// What comes before the optimizer's `state` and `param_groups`.
    pub optimizer: Option<String>,
    /// Whether to leave out every optimizer.
    pub weights_only: bool,
    /// Weights and modules to leave out, with their moments.
    pub left_out: Vec<String>,
    /// What to do about torchtitan's names.
    pub names: Names,
    /// Second names, each with the weight that it stands for.
    pub ties: Vec<(String, String)>,
    /// Whether to keep a head that equals the embedding.
    pub untied: bool,
    /// The learning rate of all parameters.
    pub lr: Option<f64>,
    /// The checkpoint's step.
    pub step: Option<u64>,
}

/// What to do about torchtitan's names.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Names {
    /// Finding them is an error, which asks for one of the others.
    #[default]
    Undecided,
    /// They stay, as do the rows.
    Kept,
    /// They become those of `transformers`.
    Llama {
        /// How many query heads a layer has.
        heads: usize,
    },
}

/// How many bytes of tensors have been written.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// So far.
    pub done: u64,
    /// At the end.
    pub total: u64,
}

impl Import {
    /// Makes `to` a folder of checkpoints, whose one checkpoint has what `from` has.
    pub fn run(&self, from: &Path, to: &Path, show: impl FnMut(Progress)) -> Result<Report> {
        if let Some(lr) = self.lr {
            ensure!(
                (0.0..f64::INFINITY).contains(&lr),
                "--lr must be finite and at least 0, not {lr}"
            );
        }
        let target = Target::new(to)?;
        let mut source = Source::open(from)?;
        let prefixes = Prefixes::find(&source, self)?;
        let plan = Plan::new(&mut source, &prefixes, self)?;
        let folder = output::write(&plan, &target, show)?;
        Ok(Report { folder, plan, prefixes, rest: source })
    }

    fn heads(&self) -> Option<usize> {
        let Names::Llama { heads } = self.names else { return None };
        Some(heads)
    }
}
