//! The steps of an elastic run, each with its time, for a script that kills replicas meanwhile.

use std::io::{self, Write};
use std::time::SystemTime;

use clap::value_parser;
use devicemesh::checkpoint::State;
use devicemesh::elastic::Elastic;
use devicemesh::launch::{self, Exit};
use devicemesh::nn::Matrix;
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DeviceKind, DeviceMesh, Hsdp, HsdpConfig, Optimizer, World};
use serde_json::json;

use super::Result;
use super::mlp::Sizes;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
    replicas: u16,
    /// The ranks of each replica
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    shards: u16,
    /// Make the same steps in one job that is not elastic
    #[arg(long)]
    plain: bool,
    #[arg(long, default_value_t = 20)]
    steps: u64,
    #[command(flatten)]
    sizes: Sizes,
    /// cpu or cuda
    #[arg(long, default_value = "cpu")]
    device: DeviceKind,
}

impl Args {
    pub fn run(self) -> Exit {
        let [replicas, shards] = [self.replicas, self.shards].map(usize::from);
        match self.plain {
            true => launch::run(replicas * shards, |world| self.train(world, replicas)),
            false => launch::run_elastic(replicas, shards, |world| self.train(world, 1)),
        }
    }

    /// The job has so many `replicas`.
    fn train(&self, world: &World, replicas: usize) -> Result<()> {
        let mesh = DeviceMesh::new(
            self.device,
            [replicas, world.size() / replicas],
            ["replicate", "shard"],
        )?;
        let ((mlp, units), shape) = (self.sizes.describe(), self.sizes.input_shape());
        let model = Hsdp::new(&mesh, units, HsdpConfig::default().divisor(self.replicas.into()))?;
        let mut optimizer = AdamW::new(&model, 1e-4, AdamWConfig::default())?;
        let wave = Vec::from_iter((0..shape[0] * shape[1]).map(|index| (index as f32).sin()));
        let input = Matrix::from_slice(mesh.device(), shape, &wave)?;
        let learn = |rows| {
            input
                .rows(0..rows)
                .and_then(|rows| mlp.forward_and_backward(&model, &rows, &rows)?.0.value())
        };
        let log = |step: u64, members: usize| -> Result<()> {
            let time = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
            let line =
                json!({"step": step, "members": members, "pid": std::process::id(), "time": time});
            Ok(if world.rank() == 0 { writeln!(io::stdout(), "{line}") } else { Ok(()) }?)
        };
        if self.plain {
            return (1..=self.steps).try_for_each(|step| {
                learn(shape[0]).and_then(|_| optimizer.step(&model))?;
                log(step, replicas)
            });
        }

        let mut elastic = Elastic::join(&model, || Result::Ok(0..self.steps))?;
        let batch = vec![(); shape[0] * elastic.replicas()];
        while let Some(attempt) = elastic.begin(State::of(&model).optimizer(&mut optimizer))? {
            let (step, mut is_member) = (attempt.step(), false);
            for part in attempt.microbatches(&batch) {
                is_member = learn(part.len()).map(|_| true)?;
            }
            let Some([ranks]) = attempt.commit([1.0])? else { continue };
            optimizer.step(&model)?;
            if is_member {
                log(step, ranks as usize / world.size())?;
            }
        }
        Ok(elastic.finish()?)
    }
}
