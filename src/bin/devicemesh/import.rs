//! `devicemesh import`: a checkpoint of PyTorch as one of ours.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use devicemesh::checkpoint::import::{Import, Names, Progress};

use crate::{Result, amounts};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// A folder that torch.distributed.checkpoint has written, with .distcp or .safetensors files
    from: PathBuf,
    /// A new or empty folder, which becomes a folder of checkpoints with this one in it
    to: PathBuf,
    /// What comes before the names of the weights, such as app.model; '' for nothing [default: found]
    #[arg(long, value_name = "PREFIX")]
    weights: Option<String>,
    /// What comes before the optimizer's `state` and `param_groups`, such as app.optim [default: found]
    #[arg(long, value_name = "PREFIX")]
    optimizer: Option<String>,
    /// Leave out the optimizer
    #[arg(long, conflicts_with_all = ["optimizer", "lr"])]
    weights_only: bool,
    /// Leave out this weight or module, named without the prefix. It can be repeated
    #[arg(long, value_name = "NAME")]
    leave_out: Vec<String>,
    /// For torchtitan's Llama, its number of query heads: `num_attention_heads` in config.json
    #[arg(long, value_name = "N")]
    heads: Option<usize>,
    /// Keep torchtitan's names, and its order of rows
    #[arg(long, conflicts_with = "heads")]
    keep_names: bool,
    /// Store two tied weights once, as NAME. It can be repeated [default: lm_head.weight, if it equals the embedding]
    #[arg(long, value_name = "ALIAS=NAME", value_parser = tie)]
    tie: Vec<(String, String)>,
    /// Keep lm_head.weight even if it equals the embedding
    #[arg(long)]
    untied: bool,
    /// The learning rate of all parameters [default: that of their groups]
    #[arg(long, value_name = "X")]
    lr: Option<f64>,
    /// The checkpoint's step [default: torchtitan's, or else the optimizer's highest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..=1 << 40))]
    step: Option<u64>,
}

impl Args {
    pub fn run(self) -> Result<String> {
        let names = match self.heads {
            Some(heads) => Names::Llama { heads },
            None if self.keep_names => Names::Kept,
            None => Names::Undecided,
        };
        let Self { from, to, weights, optimizer, weights_only, untied, lr, step, .. } = self;
        let (left_out, ties) = (self.leave_out, self.tie);
        let import =
            Import { weights, optimizer, weights_only, left_out, names, ties, untied, lr, step };
        let mut meter = Meter { is_terminal: io::stderr().is_terminal(), last: None };
        Ok(import.run(&from, &to, |progress| meter.show(progress))?.to_string())
    }
}

fn tie(text: &str) -> std::result::Result<(String, String), &'static str> {
    let (alias, name) =
        text.split_once('=').ok_or("expected two names, as in head.weight=embedding.weight")?;
    Ok((alias.into(), name.into()))
}

/// Shows progress on stderr: as one line that is redrawn on a terminal, and elsewhere as a line now and then.
struct Meter {
    is_terminal: bool,
    last: Option<Instant>,
}

impl Meter {
    fn show(&mut self, Progress { done, total }: Progress) {
        let (pause, start, end) = match self.is_terminal {
            true => (Duration::from_millis(100), "\r", "\x1b[K"),
            false => (Duration::from_secs(10), "", "\n"),
        };
        if done < total && self.last.is_some_and(|last| last.elapsed() < pause) {
            return;
        }
        self.last = Some(Instant::now());
        let [written, all] = [done, total].map(|bytes| amounts::show(bytes as f64));
        let percent = (100.0 * done as f64 / total as f64).floor();
        // A reader that has gone away is no reason to stop.
        let _ = write!(io::stderr(), "{start}wrote {written} of {all} ({percent}%){end}");
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.is_terminal && self.last.is_some() {
            let _ = writeln!(io::stderr());
        }
    }
}
