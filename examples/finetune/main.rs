//! Fine-tunes a Llama-family model from Hugging Face that is written with candle, in `llama.rs`. The flags and the
//! training loop are those of `devicemesh train`.

mod llama;
#[path = "../../src/bin/devicemesh/train/run/mod.rs"]
mod run;

use std::path::PathBuf;

use clap::Parser;
use devicemesh::DataParallel;
use devicemesh::candle::candle_core::Tensor;
use devicemesh::candle::{Activations, Trainer};
use devicemesh::launch::Exit;
use devicemesh::mesh::Shape;

use self::llama::Llama;
use self::run::{Flags, Network, Outcome, Run};

/// Fine-tune a Llama-family model on a text
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
#[command(mut_arg("bf16", |flag| flag.help("Compute in bf16, and write --out in it. It needs a GPU")))]
struct Args {
    /// A UTF-8 text file
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Replicas x shards. DDP makes replicas of all ranks
    #[arg(long, value_name = "RxS", default_value = "1x2")]
    mesh: Shape,
    #[command(flatten)]
    flags: Flags,
}

fn main() -> Exit {
    let Args { text, mesh, flags } = &Args::parse();
    Run { flags, text, mesh: Some(mesh) }.launch(mesh.size(), |_, config| {
        let (llama, units) = Llama::describe(config.architecture())?;
        Ok((Tuning { llama, flags }, units))
    })
}

struct Tuning<'a> {
    llama: Llama,
    flags: &'a Flags,
}

impl Network for Tuning<'_> {
    fn learner<Model: DataParallel + Clone + 'static>(
        &self,
        model: &Model,
    ) -> Outcome<impl Fn(&[&[u32]]) -> Outcome<f64>> {
        let activations =
            if self.flags.recompute { Activations::Recompute } else { Activations::Auto };
        let trainer = Trainer::new(model)?.with_activations(activations);
        let len = self.flags.seq_len - 1;
        let (angles, filler) = (self.llama.angles(&trainer, len)?, vec![0; len + 1]);
        Ok(move |windows: &[&[u32]]| {
            // A rank with no window must still enter every block. It takes one that counts for nothing.
            let tokens = if windows.is_empty() { filler.clone() } else { windows.concat() };
            // A tensor, because candle skips the backward of what is multiplied by the number zero.
            let weight = Tensor::new(f32::from(!windows.is_empty()), trainer.device())?;
            let loss = (self.llama.losses(&trainer, &angles, &tokens, len)?.sum_all()? * weight)?;
            model.count_samples(windows.len() * len)?;
            trainer.backward(&loss)?;
            Ok(loss.to_scalar::<f32>()?.into())
        })
    }
}
