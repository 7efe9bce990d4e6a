//! `devicemesh plan --seq-len`: the flags and the report of a search over all five dimensions.

use std::path::Path;

use clap::value_parser;
use devicemesh::mesh::Parallelism;
use devicemesh::models::{DecoderConfig, Partition, Staging};

use super::search::{Candidate, Search};
use super::{Job, Unit};
use crate::Result;
use crate::amounts::{grouped, show};

/// The meshes in the table.
const SHOWN: usize = 8;
/// The sequences of a step for each device, unless `--batch` is given.
const USUAL_BATCH: usize = 4;
/// A search of more ranks would take minutes.
const MAX_RANKS: usize = 1 << 17;

#[derive(clap::Args)]
#[group(skip)]
pub struct Flags {
    /// The tokens of a sequence. It then reads the config.json of --model, works out the activations, and searches pp, cp and
    /// tp too
    #[arg(long, value_name = "N", requires = "model", conflicts_with_all = ["activations", "params"], value_parser = value_parser!(u32).range(1..))]
    pub seq_len: Option<u32>,
    /// The sequences of a step [default: 4 for each device]
    #[arg(long, value_name = "N", requires = "seq_len", value_parser = value_parser!(u32).range(1..=1 << 20))]
    batch: Option<u32>,
    /// Layers keep only their input, and compute their activations again in backward
    #[arg(long, requires = "seq_len")]
    recompute: bool,
    /// What a device computes in a second, in TFLOP
    #[arg(long, value_name = "N", default_value_t = 400, requires = "seq_len", value_parser = value_parser!(u32).range(1..))]
    tflops: u32,
}

impl Flags {
    /// The `cluster` has no units yet.
    pub fn run(&self, folder: &Path, cluster: Job, ranks: usize, json: bool) -> Result<String> {
        if ranks > MAX_RANKS {
            Err(format!("--seq-len searches at most {MAX_RANKS} devices, not {ranks}"))?;
        }
        let config = DecoderConfig::open(folder)?;
        let whole =
            Partition::new(config.architecture(), Parallelism::default(), Staging::default())?;
        let units = whole
            .units(0)
            .into_iter()
            .map(|(_, len)| Unit { trained: len as u64, frozen_bytes: 0 });
        let search = Search {
            job: Job { units: units.collect(), ..cluster },
            model: config.architecture(),
            length: self.seq_len.unwrap_or(1) as usize,
            batch: self.batch.map_or(USUAL_BATCH * ranks, |batch| batch as usize),
            recompute: self.recompute,
            speed: f64::from(self.tflops) * 1e12,
        };
        let meshes = search.meshes(ranks);
        let Some(best) = meshes.first() else {
            let (batch, length) = (search.batch, search.length);
            return Err(format!(
                "no mesh of {ranks} devices suits this model with {batch} sequences of {length} tokens; raise --batch"
            ))?;
        };
        if json {
            return meshes.iter().map(|mesh| Ok(serde_json::to_string(mesh)? + "\n")).collect();
        }
        Ok(self.table(&search, &meshes) + &self.advice(&search, best))
    }

    fn table(&self, search: &Search<'_>, meshes: &[Candidate]) -> String {
        let row = |[mesh, memory, activations, bubble, sending, step, note]: [&str; 7]| {
            let row = format!(
                "{mesh:>38} {memory:>13} {activations:>11} {bubble:>6} {sending:>9} {step:>9}  {note}"
            );
            row.trim_end().to_owned() + "\n"
        };
        let rows = meshes.iter().take(SHOWN).map(|it| {
            let [memory, activations] = [it.memory, it.activations].map(show);
            let [sending, step] =
                [it.seconds_communicating, it.seconds].map(|seconds| format!("{seconds:.2} s"));
            let note = if it.fits { "" } else { "does not fit" };
            row([
                &it.mesh,
                &memory,
                &activations,
                &format!("{:.0}%", 100.0 * it.bubble),
                &sending,
                &step,
                note,
            ])
        });
        let [inside, between] = search.job.speeds.map(|speed| speed / 1e9);
        format!(
            "Estimates for {} parameters with AdamW, and steps of {} sequences of {} tokens, one at a time.\n\
             A device computes {} TFLOP/s and sends {inside} GB/s inside its host, and a host sends {between} GB/s to others.\n\
             A step's time counts all sending, of which compute hides some. The best {} of {} meshes:\n\n{}{}\n",
            grouped(search.job.units.iter().map(|unit| unit.trained).sum()),
            search.batch,
            search.length,
            self.tflops,
            SHOWN.min(meshes.len()),
            meshes.len(),
            row(["mesh", "memory a rank", "activations", "bubble", "sending", "step", ""]),
            String::from_iter(rows),
        )
    }

    fn advice(&self, search: &Search<'_>, best: &Candidate) -> String {
        let Candidate { mesh, microbatches, interleave, .. } = best;
        if !best.fits {
            let ways = [(!self.recompute, "--recompute, "), (!search.job.bf16, "--bf16, ")];
            let ways = String::from_iter(ways.into_iter().filter(|way| way.0).map(|way| way.1));
            return format!(
                "No mesh fits in {}. Try {ways}more hosts or a lower --seq-len.\n",
                show(search.job.capacity)
            );
        }
        let optional = [
            (*interleave > 1, format!(" --interleave {interleave}")),
            (self.recompute, " --recompute".into()),
            (search.job.bf16, " --bf16".into()),
        ];
        format!(
            "Of the meshes that fit, {mesh} has the least estimated time. Give `devicemesh train`:\n\n    \
             --mesh {mesh} --seq-len {} --batch {} --accumulate {microbatches}{}\n",
            search.length,
            search.batch,
            String::from_iter(optional.into_iter().filter(|flag| flag.0).map(|flag| flag.1)),
        )
    }
}
