//! Fine-tunes a Llama-family model from Hugging Face that is written with candle, in `llama.rs`. The flags and the
//! training loop are those of `devicemesh train`.

mod llama;
#[path = "../../src/bin/devicemesh/train/run/mod.rs"]
#[expect(dead_code, reason = "`devicemesh train` uses more of it")]
mod run;

use std::path::{Path, PathBuf};

use clap::Parser;
use devicemesh::candle::candle_core::Tensor;
use devicemesh::candle::{Activations, Trainer};
use devicemesh::checkpoint::Export;
use devicemesh::launch::{self, Exit};
use devicemesh::mesh::Parallelism;
use devicemesh::model::GradientSync;
use devicemesh::train::{Dataset, ModelFolder, Sample};
use devicemesh::{DataParallel, World};

use self::llama::Llama;
use self::run::{Flags, Network, Outcome, Program, Report, Training, Tuning};

/// Fine-tune a Llama-family model on a text
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
#[command(mut_arg("bf16", |flag| flag.help("Compute in bf16, and write --out in it. It needs a GPU")))]
#[command(mut_arg("seq_len", |flag| flag.help("Tokens in a window [default: 128]")))]
struct Args {
    /// A UTF-8 text file
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Replicas x shards. DDP makes replicas of all ranks
    #[arg(long, value_name = "RxS", default_value = "1x2")]
    mesh: Parallelism,
    #[command(flatten)]
    flags: Flags,
}

fn main() -> Exit {
    let args = Args::parse();
    match ModelFolder::open(&args.flags.model).and_then(|it| run::fetch_weights(&it).map(|()| it)) {
        Ok(folder) => launch::run(args.mesh.size(), |world| train(world, &args, &folder)),
        Err(cause) => cause.into(),
    }
}

fn train(world: &World, Args { text, mesh, flags }: &Args, folder: &ModelFolder) -> Outcome {
    flags.expect_outside_out("--checkpoint", flags.checkpoint.as_deref())?;
    if !mesh.is_data_parallel() {
        Err(format!(
            "--mesh takes replicas x shards, such as 2x4, not {mesh}; `devicemesh train` takes any mesh"
        ))?;
    }
    let (mesh, tuning) = (run::make_mesh(world, flags, Some(*mesh))?, &Tuning::default());
    let report = Report::new(&mesh)?;
    run::fetch_auxiliary_files(folder, flags, &report);
    let data = Dataset::open(&mesh, [text], folder, &flags.data_config().all_text())?;
    let (llama, units) = Llama::describe(folder.config().architecture())?;
    let training = Training { mesh: &mesh, flags, tuning, settings: None, folder, data };
    run::with_strategy(&mesh, units, flags, tuning.seed, Finetune { llama, training, report })
}

struct Finetune<'a> {
    llama: Llama,
    training: Training<'a>,
    report: Report,
}

impl Program for Finetune<'_> {
    fn run<Model: DataParallel + Clone + 'static>(self, model: &Model) -> Outcome {
        let Self { llama, training, mut report } = self;
        let Training { flags, folder, .. } = training;
        let export = flags.out.as_ref().map(|out| folder.export(out, flags.dtype())).transpose()?;
        export.iter().try_for_each(|export| export.check(model))?;

        let activations = if flags.recompute { Activations::Recompute } else { Activations::Auto };
        let trainer = Trainer::new(model)?.with_activations(activations);
        let len = training.data.seq_len() - 1;
        let angles = llama.angles(&trainer, len)?;
        let learn = |windows: &[Sample]| {
            let sequences = windows.iter().flat_map(|window| &window.sequences);
            let mut tokens = Vec::from_iter(sequences.flat_map(|it| &it.tokens).copied());
            // A rank with no window must still enter every block. It takes one that counts for nothing.
            tokens.resize(windows.len().max(1) * (len + 1), 0);
            // A tensor, because candle skips the backward of what is multiplied by the number zero.
            let weight = Tensor::new(f32::from(!windows.is_empty()), trainer.device())?;
            let loss = (llama.losses(&trainer, &angles, &tokens, len)?.sum_all()? * weight)?;
            model.count_samples(windows.len() * len)?;
            trainer.backward(&loss)?;
            Ok(loss.to_scalar::<f32>()?.into())
        };
        let out = export.zip(flags.out.as_deref());
        training.run(model, &mut Learner { folder, model, learn, out }, &mut report)?;
        Ok(report.memory()?)
    }
}

struct Learner<'a, Learn> {
    folder: &'a ModelFolder,
    model: &'a dyn DataParallel,
    learn: Learn,
    out: Option<(Export, &'a Path)>,
}

impl<Learn: Fn(&[Sample]) -> Outcome<f64>> Network for Learner<'_, Learn> {
    fn load(&self) -> Outcome {
        Ok(self.folder.weights().load(self.model).map(drop)?)
    }

    fn learn(&self, microbatches: &[Vec<Sample>]) -> Outcome<f64> {
        let learn = |(left, samples): (usize, &Vec<Sample>)| {
            let sync = if left == 0 { GradientSync::Full } else { GradientSync::WithinShard };
            self.model.set_gradient_sync(sync);
            (self.learn)(samples)
        };
        (0..microbatches.len()).rev().zip(microbatches).map(learn).sum()
    }

    fn export(&self, report: &Report) -> Outcome {
        if let Some((export, folder)) = &self.out {
            export.save(self.model)?;
            report.note(format_args!("the tuned model is in {folder:?}"));
        }
        Ok(())
    }
}
