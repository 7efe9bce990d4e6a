//! The memory of a real model's training state, and the time of its optimizer.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use clap::value_parser;
use devicemesh::checkpoint::{Checkpoints, Pretrained, State};
use devicemesh::launch::{self, Exit};
use devicemesh::mesh::{Layout, Shape};
use devicemesh::model::{Init, Param, ParamId, UnitId, Units};
use devicemesh::optim::{AdamW, AdamWConfig, Muon, MuonConfig};
use devicemesh::{DType, DataParallel, DeviceMesh, Hsdp, HsdpConfig, Optimizer, ReduceOp, World};
use serde::Serialize;

use super::step::mib;
use super::{Common, MAX_REPEATS, Result, combine, median};

#[derive(clap::Args)]
pub struct Args {
    /// A safetensors file, or a model's folder. Tensors whose names share a number, as in layers.7, make a block
    model: PathBuf,
    /// Replicas x shards
    #[arg(long, default_value = "1x2")]
    mesh: Shape,
    /// Step the blocks' matrices with Muon, and only the rest with AdamW
    #[arg(long)]
    muon: bool,
    /// Freeze the model in bf16, and train two matrices of this rank beside each matrix of its blocks
    #[arg(long, value_name = "RANK", value_parser = value_parser!(u16).range(1..))]
    lora: Option<u16>,
    /// Resume from this folder, and save there at the end, without the frozen weights
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Timed steps, after one that is not
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=MAX_REPEATS))]
    steps: u32,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Report {
    mesh: String,
    device: String,
    trainable: usize,
    frozen: usize,
    /// The parameters of the largest unit.
    largest_unit: usize,
    /// The median over the steps, once the gradients are reduced.
    optimizer_ms: f64,
    /// What the model has added to all ranks together.
    total_mib: f64,
}

/// A model's description, with its units in order and the trainable matrices of its blocks.
struct Description {
    units: Units,
    order: Vec<UnitId>,
    matrices: Vec<ParamId>,
}

impl Args {
    pub fn run(self) -> Exit {
        launch::run(self.mesh.size(), |world| {
            let report = self.measure(world)?;
            if world.rank() == 0 {
                writeln!(io::stdout(), "{}", report.show(self.common.json)?)?;
            }
            Ok(())
        })
    }

    fn describe(&self) -> Result<Description> {
        let (mut units, mut blocks, mut matrices) = (Units::new(), BTreeMap::new(), Vec::new());
        for (name, shape) in Pretrained::new(&self.model).shapes()? {
            let number = name.split('.').find_map(|word| word.parse::<usize>().ok());
            let block = number.map_or(name.clone(), |number| format!("block {number}"));
            let unit = *blocks.entry(block).or_insert_with_key(|block| units.add_unit(block));
            let param = units.add_param(unit, &name, &shape, Init::Constant(0.0));
            if self.lora.is_some() {
                units.freeze_as(param, DType::BF16);
            }
            match (&shape[..], number.and(self.lora).map(usize::from)) {
                (&[rows, columns], Some(rank)) => {
                    for (half, shape) in [("A", [rank, columns]), ("B", [rows, rank])] {
                        let (name, init) = (format!("{name}.{half}"), Init::Normal { std: 0.02 });
                        matrices.push(units.add_param(unit, name, shape, init));
                    }
                }
                ([_, _], None) if number.is_some() => matrices.push(param),
                _ => {}
            }
        }
        Ok(Description { units, order: blocks.into_values().collect(), matrices })
    }

    fn measure(&self, world: &World) -> Result<Report> {
        let Description { units, order, matrices } = self.describe()?;
        let mesh = DeviceMesh::from_layout(world, self.common.device, Layout::new(&self.mesh)?)?;
        let everyone = mesh.flatten(0..mesh.ndim())?.group(0)?.clone();
        let idle_mib = mib(&everyone)?;
        let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
        Pretrained::new(&self.model).allow_missing().load(&model)?;
        let mut optimizers = self.optimizers(&model, matrices)?;
        let base = self.model.display().to_string();
        let checkpoints =
            self.checkpoint.as_ref().map(|it| Checkpoints::new(it).keep(1).trainable_only(base));
        let loaded = checkpoints
            .as_ref()
            .map(|from| from.resume(state(&model, &mut optimizers)))
            .transpose()?;

        let mut times = Vec::new();
        for _ in 0..=self.steps {
            imitate_passes(&model, &order)?;
            model.clip_grad_norm(1.0)?;
            everyone.barrier()?;
            let start = Instant::now();
            optimizers.iter_mut().try_for_each(|optimizer| optimizer.step(&model))?;
            everyone.barrier()?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
        if let Some(checkpoints) = checkpoints {
            let step = loaded.flatten().map_or(0, |loaded| loaded.step()) + times.len() as u64;
            checkpoints.save(step, state(&model, &mut optimizers))?;
        }
        let count = |is_counted: &dyn Fn(&Param) -> bool| {
            model.units().params().iter().filter(|param| is_counted(param)).map(Param::len).sum()
        };
        Ok(Report {
            mesh: self.mesh.to_string(),
            device: mesh.device().kind().to_string(),
            trainable: count(&Param::is_trainable),
            frozen: count(&|param| !param.is_trainable()),
            largest_unit: order
                .iter()
                .map(|&unit| count(&|it| it.unit() == unit))
                .fold(0, usize::max),
            optimizer_ms: combine(&everyone, ReduceOp::Max, median(times.split_off(1)))?,
            total_mib: combine(&everyone, ReduceOp::Sum, mib(&everyone)? - idle_mib)?,
        })
    }

    fn optimizers(&self, model: &Hsdp, matrices: Vec<ParamId>) -> Result<Vec<Box<dyn Optimizer>>> {
        if !self.muon {
            return Ok(vec![Box::new(AdamW::new(model, 1e-4, AdamWConfig::default())?)]);
        }
        let muon = Muon::new(model, matrices, 1e-3, MuonConfig::default())?;
        let rest = muon.other_params();
        let mut optimizers: Vec<Box<dyn Optimizer>> = vec![Box::new(muon)];
        if !rest.is_empty() {
            optimizers.push(Box::new(AdamW::for_params(
                model,
                rest,
                1e-4,
                AdamWConfig::default(),
            )?));
        }
        Ok(optimizers)
    }
}

fn state<'a>(model: &'a Hsdp, optimizers: &'a mut [Box<dyn Optimizer>]) -> State<'a> {
    optimizers
        .iter_mut()
        .fold(State::of(model), |state, optimizer| state.optimizer(&mut **optimizer))
}

/// Enters the units as a forward and a backward would. Each gradient is a copy of its weights.
pub fn imitate_passes(model: &Hsdp, order: &[UnitId]) -> devicemesh::Result<()> {
    order.iter().try_for_each(|unit| model.forward(unit, |_| Ok(())))?;
    order.iter().rev().try_for_each(|&unit| {
        let params = model.units().params().iter();
        let mut trained = params.filter(|param| param.unit() == unit && param.is_trainable());
        model.backward(unit, |params, grads| {
            trained.try_for_each(|param| {
                grads.overwrite(param.id())?.0.copy_from(&params.get(param.id())?)
            })
        })
    })
}

impl Report {
    fn show(&self, json: bool) -> Result<String> {
        if json {
            return Ok(serde_json::to_string(self)?);
        }
        let Self { mesh, device, trainable, frozen, optimizer_ms, total_mib, .. } = self;
        Ok(format!(
            "{trainable} trainable and {frozen} frozen parameters on a {mesh} {device} mesh\n\
             optimizer  {optimizer_ms:.1} ms\n\
             memory     {total_mib:.1} MiB on all ranks together, with no activations"
        ))
    }
}
