//! `--dry-run`: all the checks that need no weights, a sample, and an estimate of the memory.

use std::fs;

use devicemesh::device::gpu_count;
use devicemesh::model::Param;
use devicemesh::train::{Dataset, Sequence, Tokenizer};
use devicemesh::{DeviceKind, DeviceMesh, World};

use super::flags::MeshChoice;
use super::memory::data_parallel;
use super::prompt::printable;
use super::run::{self, DIMENSIONS, Outcome, Report, Strategy};
use super::{Inputs, Job};
use crate::amounts::{grouped, show};

impl Job<'_> {
    pub fn dry_run(&self, world: &World) -> Outcome {
        let (args, flags) = (self.args, &self.args.flags);
        if let Some(shape) = args.sizes().filter(|shape| ![1, shape.size()].contains(&world.size()))
        {
            Err(format!(
                "--mesh {shape} needs {} ranks, but this job has {}",
                shape.size(),
                world.size()
            ))?;
        }
        let mesh = DeviceMesh::over_hosts("cpu", DIMENSIONS)?;
        let report = Report::new(&mesh)?;
        run::fetch_auxiliary_files(&self.folder, flags, &report);
        let Inputs { data, units, .. } = self.read_inputs(&mesh, &report)?;
        if !args.from_scratch {
            self.folder.check_weights(&units)?;
        }
        if let Some(out) = self.export()?.and(flags.out.as_ref())
            && out.exists()
            && !fs::read_dir(out).is_ok_and(|mut entries| entries.next().is_none())
        {
            Err(format!("cannot export to {out:?}, which is not an empty folder"))?;
        }
        for folder in [&flags.out, &flags.checkpoint, &args.metrics].into_iter().flatten() {
            if let Some(file) =
                folder.ancestors().find(|part| part.exists()).filter(|part| !part.is_dir())
            {
                Err(format!("cannot make the folder {folder:?}: {file:?} is a file"))?;
            }
        }
        let training = self.training(&mesh, data);
        let steps = training.rehearse(&units, &report)?;
        if !report.prints() {
            return Ok(());
        }

        report.note(format_args!("{}", self.first_sample(&training.data)?));
        let steps = steps.map_or(String::new(), |steps| format!("{steps} "));
        let count = |params: &mut dyn Iterator<Item = &Param>| {
            grouped(params.map(|it| it.len() as u64).sum())
        };
        let [trained, all] = [
            count(&mut units.params().iter().filter(|it| it.is_trainable())),
            count(&mut units.params().iter()),
        ];
        report.note(format_args!(
            "{steps}steps of {} samples train {trained} of {all} parameters",
            flags.batch
        ));

        let ranks = if world.size() > 1 { world.size() } else { args.ranks() };
        let has_gpus = gpu_count().is_ok_and(|gpus| gpus >= ranks.min(world.local_size()));
        let device =
            flags.device.unwrap_or(if has_gpus { DeviceKind::Cuda } else { DeviceKind::Cpu });
        let with_shards = |shards| data_parallel(ranks / shards, shards);
        let meshes = match (flags.strategy, &args.mesh) {
            (Strategy::Hsdp, Some(MeshChoice::Sizes(sizes))) => vec![*sizes],
            (_, Some(MeshChoice::Sizes(sizes))) if !sizes.is_data_parallel() => vec![*sizes],
            (Strategy::Ddp, _) => vec![with_shards(1)],
            (_, Some(MeshChoice::Auto)) => {
                (1..=ranks).filter(|&it| ranks.is_multiple_of(it)).map(with_shards).collect()
            }
            (_, None) if args.elastic => vec![with_shards((ranks / super::REPLICAS).max(1))],
            (_, None) => {
                vec![with_shards(if world.size() > 1 { world.local_size() } else { ranks })]
            }
        };
        for mesh in meshes {
            let job = self.describe(&units, &training.data, device, mesh)?;
            let [memory, activations] = [job.memory(self.shards(mesh)), job.activations].map(show);
            report.note(format_args!(
                "on {mesh} a rank needs about {memory}, of which {activations} are activations"
            ));
        }
        Ok(())
    }

    /// The text of the first sample that has a trained token.
    fn first_sample(&self, data: &Dataset) -> Outcome<String> {
        let samples = (0..data.samples()).map(|index| data.sample(index));
        let mut trained =
            samples.filter(|sample| !sample.as_ref().is_ok_and(|it| it.sequences.is_empty()));
        let sample = trained.next().ok_or("no sample has a trained token")??;
        // Token files need no tokenizer.
        let tokenizer = self.folder.tokenizer().ok();
        let mut text = format!("sample {}, with its trained tokens in ⟦ ⟧:", sample.index + 1);
        for sequence in &sample.sequences {
            text += &printable(&format!("\n{}", marked(sequence, tokenizer.as_ref())?));
        }
        Ok(text)
    }
}

fn marked(
    Sequence { tokens, trained, .. }: &Sequence,
    tokenizer: Option<&Tokenizer>,
) -> Outcome<String> {
    let (mut text, mut start) = (String::new(), 0);
    for run in trained.chunk_by(|a, b| a == b) {
        let tokens = &tokens[start..start + run.len()];
        let words = tokenizer.map_or_else(|| Ok(format!("{tokens:?}")), |it| it.decode(tokens))?;
        text += &if run[0] { format!("⟦{words}⟧") } else { words };
        start += run.len();
    }
    Ok(text)
}
