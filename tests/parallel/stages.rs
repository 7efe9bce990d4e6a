//! A pipeline of a user's own stages.

use devicemesh::ErrorKind::{Invalid, RankFailed};
use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::mesh::Layout;
use devicemesh::model::{BufferId, Init, UnitId, Units};
use devicemesh::nn::{Linear, Loss, Matrix};
use devicemesh::pipeline::{Pipeline, Stages, Task};
use devicemesh::{DType, DataParallel, DeviceMesh, Hsdp, Result, World};
use serde_json::Value;
use tempfile::tempdir;

use super::on_sizes;
use crate::common::{Outcome, assert_error, job_with, on_threads};
use crate::training::support::{descend, hsdp, noise, weights};

const WIDTH: usize = 3;

/// A linear layer in each stage. Microbatch m has m + 1 rows.
struct Chain {
    pipeline: Pipeline,
    model: Hsdp,
    layers: Vec<(UnitId, Linear, BufferId)>,
    /// The last stage's targets are all this.
    target: f32,
    claimed_width: usize,
}

impl Chain {
    fn new(mesh: &DeviceMesh, interleave: usize) -> Result<Self> {
        let (pipeline, mut units) = (Pipeline::new(mesh, interleave)?, Units::new());
        let layers = Vec::from_iter((0..pipeline.stages()).map(|stage| {
            let (name, unit) = (format!("layer{stage}"), units.add_unit(format!("stage{stage}")));
            let rows_seen = units.add_buffer(format!("{name}.rows"), [1], Init::Constant(0.0));
            pipeline.assign(&mut units, stage, unit);
            pipeline.assign_buffer(&mut units, stage, rows_seen);
            (unit, Linear::new(&mut units, unit, &name, WIDTH, WIDTH), rows_seen)
        }));
        Ok(Self { pipeline, model: hsdp(mesh, units)?, layers, target: 1.0, claimed_width: WIDTH })
    }

    fn learn(&mut self, microbatches: usize) -> Result<()> {
        let (pipeline, model) = (self.pipeline.clone(), self.model.clone());
        pipeline.learn(&model, self, microbatches)
    }

    fn matrix(&self, task: Task, value: impl Fn(f32) -> f32) -> Result<Matrix> {
        let values = Vec::from_iter(noise((task.microbatch + 1) * WIDTH, 0).into_iter().map(value));
        Matrix::from_slice(self.model.mesh().device(), [task.microbatch + 1, WIDTH], &values)
    }
}

impl Stages for Chain {
    type Kept = [Matrix; 2];

    fn input(&self, task: Task) -> Result<([usize; 2], DType)> {
        Ok(([task.microbatch + 1, self.claimed_width], DType::F32))
    }

    fn forward(
        &mut self,
        task: Task,
        input: Option<Matrix>,
    ) -> Result<(Option<Matrix>, Self::Kept)> {
        let ((unit, layer, rows_seen), x) =
            (self.layers[task.stage], input.map_or_else(|| self.matrix(task, |it| it), Ok)?);
        let mut buffer = self.model.buffer(rows_seen)?;
        let rows = buffer.view().to_vec::<f32>()?[0] + (x.shape()[0] * (task.stage + 1)) as f32;
        buffer.view_mut().copy_from(&[rows])?;
        let y = self.model.forward(unit, |params| layer.forward(params, &x))?;
        Ok((Some(y.try_clone()?), [x, y]))
    }

    fn backward(
        &mut self,
        task: Task,
        [x, y]: Self::Kept,
        d_output: Option<Matrix>,
    ) -> Result<Option<Matrix>> {
        let ((unit, layer, _), loss) = (
            self.layers[task.stage],
            Loss::mean_squared_error(&y, &self.matrix(task, |_| self.target)?)?,
        );
        let dy = d_output.as_ref().unwrap_or(loss.gradient());
        self.model.backward(unit, |params, grads| layer.backward(params, grads, &x, dy)).map(Some)
    }
}

#[test]
fn all_stages_skip_a_step_together_and_share_their_buffers() {
    on_sizes("pp=2,shard=2", |mesh| {
        let mut chain = Chain::new(mesh, 2)?;
        let before = weights(&chain.model)?;
        chain.target = if mesh.rank() == 3 { f32::NAN } else { 1.0 };
        chain.learn(2)?;
        assert!(chain.model.clip_grad_norm(1.0)?.is_nan());
        assert_error(
            descend(&chain.model),
            Invalid,
            r#"the gradient of "layer3.bias" is not finite"#,
        );
        chain.model.zero_grad()?;
        assert_eq!(weights(&chain.model)?, before);

        chain.target = 1.0;
        chain.learn(3)?;
        descend(&chain.model)?;
        assert!(
            weights(&chain.model)?
                .iter()
                .zip(&before)
                .all(|(new, old)| new.is_finite() && new != old)
        );
        for (stage, &(.., rows_seen)) in chain.layers.iter().enumerate() {
            assert_eq!(
                chain.model.buffer(rows_seen)?.view().to_vec::<f32>()?,
                [(9 * (stage + 1)) as f32]
            );
        }
        Ok(())
    });
}

#[test]
fn a_stage_whose_result_has_another_shape_than_it_said_fails_the_job() -> Outcome {
    let results = World::on_threads(2, |world| {
        let mesh = DeviceMesh::from_layout(&world, "cpu", Layout::new([2])?.named(["pp"])?)?;
        Chain { claimed_width: 4, ..Chain::new(&mesh, 1)? }.learn(2)
    })?;
    for result in results {
        assert_error(result, RankFailed, "the forward of microbatch 0 in stage 0 gave Matrix(");
    }
    Ok(())
}

#[test]
fn a_unit_is_gathered_once_and_reduced_once_and_the_timeline_has_stages_and_bubbles() -> Outcome {
    let folder = tempdir()?;
    let path = folder.path().join("trace.json");
    let report = job_with(&[&format!("DEVICEMESH_TRACE={}", path.display())], 4, |world| {
        let mesh =
            DeviceMesh::from_layout(world, "cpu", Layout::new([2, 2])?.named(["pp", "shard"])?)?;
        let mut chain = Chain::new(&mesh, 2)?;
        Ok((0..2).try_for_each(|_| chain.learn(5).and_then(|()| descend(&chain.model)))?)
    });
    report.result?;
    let events: Vec<Value> = serde_json::from_str(&(std::fs::read_to_string(&path)? + "]"))?;
    for stage in 0..4 {
        let on_its_rank = events.iter().filter(|event| event["pid"] == stage % 2 * 2);
        let count = |name: &str, unit: &str| {
            let is_of_unit = |event: &&Value| event["args"]["unit"].as_str().unwrap_or("") == unit;
            on_its_rank.clone().filter(|event| event["name"] == name).filter(is_of_unit).count()
        };
        let unit = format!("stage{stage}");
        assert_eq!([count("all_gather", &unit), count("reduce_scatter", &unit)], [2, 2], "{unit}");
        assert_eq!(count(&format!("backward 4 in stage {stage}"), ""), 2);
        assert!(count("bubble", "") > 0);
    }
    #[cfg(feature = "cli")]
    {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_devicemesh"));
        let picture = folder.path().join("step.svg");
        let ended =
            crate::common::command::run(command.arg("trace").arg(&path).arg("--svg").arg(&picture));
        assert!(ended.stdout.contains("the pipeline's bubble was"), "{ended:?}");
        let picture = std::fs::read_to_string(picture)?;
        assert!(
            picture.contains("forward 4 in stage") && picture.contains(">bubble<"),
            "{picture}"
        );
    }
    Ok(())
}

#[test]
fn a_checkpoint_has_each_buffer_as_its_own_stage_left_it() -> Outcome {
    let folder = tempdir()?;
    on_threads(2, |world| {
        let mesh = DeviceMesh::from_layout(world, "cpu", Layout::new([2])?.named(["pp"])?)?;
        let (mut saved, loaded, series) =
            (Chain::new(&mesh, 2)?, Chain::new(&mesh, 2)?, Checkpoints::new(folder.path()));
        saved.pipeline.clone().evaluate(&saved.model.clone(), &mut saved, 2)?;
        series.start_save(0, State::of(&saved.model))?.wait()?;
        series.resume(State::of(&loaded.model))?;
        for (stage, &(.., rows_seen)) in loaded.layers.iter().enumerate() {
            assert_eq!(
                loaded.model.buffer(rows_seen)?.view().to_vec::<f32>()?,
                [(3 * (stage + 1)) as f32]
            );
        }
        Ok(())
    });
    Ok(())
}
