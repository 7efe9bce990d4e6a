//! Running a program with the library, on threads.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::half::bf16;
use devicemesh::hsdp::AfterForward;
use devicemesh::mesh::{Layout, Placement};
use devicemesh::model::{BufferId, Init, ParamId, Params, UnitId, Units, Write};
use devicemesh::optim::{AdamW, AdamWConfig, Ema, Sgd, SgdConfig};
use devicemesh::{
    DType, DataParallel, Ddp, DdpConfig, DeviceMesh, Hsdp, HsdpConfig, Optimizer, Result, World,
};

use super::program::*;
use super::reference::Tensors;

/// What a rank saw in each of its calls, or the error with which it aborted the job.
pub type Seen = Result<Vec<Vec<f64>>>;

/// Runs a job in which each rank makes the calls that `calls_of` gives it.
pub fn job<'a>(
    models: &[Model],
    job: &Job,
    calls_of: impl Fn(usize) -> &'a [(usize, Call)] + Sync,
    folder: &Path,
    timeout: Duration,
) -> Vec<Seen> {
    let main = |world: &World| -> Seen {
        let layout = Layout::new([job.replicas, job.shards, job.tensor_ranks])?;
        let mesh = DeviceMesh::from_layout(
            &world.with_timeout(timeout),
            "cpu",
            layout.named(["replicate", "shard", "tp"])?,
        )?;
        let mut trainers = Vec::new();
        for (index, (model, &strategy)) in models.iter().zip(&job.strategies).enumerate() {
            trainers.push(trainer(model, strategy, &mesh, checkpoints(folder, index))?);
        }
        calls_of(world.rank()).iter().map(|&(model, call)| trainers[model](call)).collect()
    };
    let rank = |world: World| main(&world).inspect_err(|cause| _ = world.abort(cause));
    World::on_threads(job.ranks(), rank).unwrap()
}

pub fn checkpoints(folder: &Path, model: usize) -> Checkpoints {
    Checkpoints::new(folder.join(model.to_string()))
}

/// Makes calls on a job of one rank, and returns what it saw.
pub fn alone(model: &Model, checkpoints: &Checkpoints, calls: &[Call]) -> Tensors {
    let main = |world: World| -> Seen {
        let layout = Layout::new([1, 1, 1])?.named(["replicate", "shard", "tp"])?;
        let mesh = DeviceMesh::from_layout(&world, "cpu", layout)?;
        let trainer = trainer(model, Strategy::Ddp { bucket_cap: 1 }, &mesh, checkpoints.clone())?;
        calls.iter().copied().map(trainer).collect()
    };
    World::on_threads(1, main).unwrap().remove(0).unwrap()
}

/// Makes one call of a model, and returns the values that it was lent or given.
type Caller<'a> = Box<dyn FnMut(Call) -> Result<Vec<f64>> + 'a>;

fn trainer<'a>(
    described: &'a Model,
    strategy: Strategy,
    mesh: &DeviceMesh,
    checkpoints: Checkpoints,
) -> Result<Caller<'a>> {
    let (units, ids) = describe(described, mesh)?;
    let data_mesh = mesh.slice(["replicate", "shard"])?;
    match strategy {
        Strategy::Ddp { bucket_cap } => {
            let config = DdpConfig::default().bucket_cap(bucket_cap);
            let config = if described.divides_by_count { config.divide_by_count() } else { config };
            Trainer::caller(Ddp::new(&data_mesh, units, config)?, described, ids, mesh, checkpoints)
        }
        Strategy::Hsdp { shards_optimizer, keeps, prefetch } => {
            let config = HsdpConfig::default()
                .shard_optimizer_over_replicas(shards_optimizer)
                .after_forward(if keeps { AfterForward::Keep } else { AfterForward::Reshard })
                .prefetch(prefetch);
            let config = if described.divides_by_count { config.divide_by_count() } else { config };
            Trainer::caller(
                Hsdp::new(&data_mesh, units, config)?,
                described,
                ids,
                mesh,
                checkpoints,
            )
        }
    }
}

struct Ids {
    blocks: Vec<Vec<UnitId>>,
    params: Vec<ParamId>,
    buffer: Option<BufferId>,
}

fn describe(model: &Model, mesh: &DeviceMesh) -> Result<(Units, Ids)> {
    let (mut units, mut params) = (Units::new(), Vec::new());
    let unit_ids =
        Vec::from_iter((0..model.units).map(|unit| units.add_unit(format!("unit{unit}"))));
    for (index, param) in model.params.iter().enumerate() {
        let init = Init::Uniform { bound: 1.0 };
        let id = units.add_param(unit_ids[param.unit], format!("param{index}"), &param.shape, init);
        match param.role {
            Role::Trained { .. } => {}
            Role::FrozenF32 => units.freeze(id),
            Role::FrozenBf16 => units.freeze_as(id, DType::BF16),
        }
        if let Some((axis, block)) = param.split {
            units.place(id, Placement::split_in_blocks(axis, block), mesh.group("tp")?);
        }
        params.push(id);
    }
    let buffer =
        model.has_buffer.then(|| units.add_buffer("mean", [1], Init::Constant(BUFFER_START)));
    let blocks =
        model.blocks.iter().map(|block| block.iter().map(|&unit| unit_ids[unit]).collect());
    Ok((units, Ids { blocks: blocks.collect(), params, buffer }))
}

enum AnyOptimizer {
    Sgd(Sgd),
    AdamW(AdamW),
}

impl AnyOptimizer {
    fn as_dyn(&mut self) -> &mut dyn Optimizer {
        match self {
            Self::Sgd(optimizer) => optimizer,
            Self::AdamW(optimizer) => optimizer,
        }
    }
}

fn sgd(weight_decay: f64) -> SgdConfig {
    SgdConfig::default().momentum(MOMENTUM).dampening(DAMPENING).weight_decay(weight_decay)
}

fn adamw(weight_decay: f64) -> AdamWConfig {
    AdamWConfig::default().betas(BETAS[0], BETAS[1]).eps(EPS).weight_decay(weight_decay)
}

struct Trainer<'a, M> {
    model: M,
    described: &'a Model,
    ids: Ids,
    optimizers: Vec<AnyOptimizer>,
    average: Option<Ema>,
    checkpoints: Checkpoints,
    rank: usize,
    tensor_ranks: usize,
    /// The weights that each microbatch's forward was lent in each block.
    forwards: BTreeMap<(usize, usize), Tensors>,
}

impl<'a, M: DataParallel + 'a> Trainer<'a, M> {
    fn caller(
        model: M,
        described: &'a Model,
        ids: Ids,
        mesh: &DeviceMesh,
        checkpoints: Checkpoints,
    ) -> Result<Caller<'a>> {
        let mut optimizers = Vec::new();
        for (index, rule) in described.optimizers.iter().enumerate() {
            let params = described.params.iter().zip(&ids.params);
            let params =
                params.filter(|(param, _)| param.optimizer() == Some(index)).map(|(_, &id)| id);
            optimizers.push(match rule {
                Rule::Sgd => {
                    AnyOptimizer::Sgd(Sgd::for_params(&model, params, LR, sgd(WEIGHT_DECAY))?)
                }
                Rule::AdamW => {
                    AnyOptimizer::AdamW(AdamW::for_params(&model, params, LR, adamw(WEIGHT_DECAY))?)
                }
            });
        }
        let average = described.has_average.then(|| Ema::new(&model, AVERAGE_DECAY)).transpose()?;
        let (rank, tensor_ranks, forwards) = (mesh.rank(), mesh.dim_size("tp")?, BTreeMap::new());
        let mut trainer = Self {
            model,
            described,
            ids,
            optimizers,
            average,
            checkpoints,
            rank,
            tensor_ranks,
            forwards,
        };
        Ok(Box::new(move |call| trainer.call(call)))
    }

    fn call(&mut self, call: Call) -> Result<Vec<f64>> {
        let Self { model, described, ids, .. } = self;
        let evaluate = |block: usize| {
            model.evaluate(&ids.blocks[block], |params| {
                Ok(lent(described, ids, block, params)?.concat())
            })
        };
        let read =
            |&param: &ParamId| Ok(Vec::from_iter(model.read(param)?.into_iter().map(f64::from)));
        match call {
            Call::Forward { batch, block } => return self.forward(batch, block),
            Call::Backward { batch, block } => return self.backward(batch, block),
            Call::Evaluate { block } => return evaluate(block),
            Call::EvaluateAverage { block } => {
                return self.average.as_mut().unwrap().with_average(model, || evaluate(block));
            }
            Call::Read { param } => return read(&ids.params[param]),
            Call::ReadAll => {
                return Ok(ids.params.iter().map(read).collect::<Result<Tensors>>()?.concat());
            }
            Call::Clip(limit) if self.rank % 2 == 1 => {
                return Ok(vec![model.clip_grad_norm_deferred(limit)?.value()?.into()]);
            }
            Call::Clip(limit) => return Ok(vec![model.clip_grad_norm(limit)?.into()]),
            Call::Count { batch } => model.count_samples(samples(
                batch,
                self.rank / self.tensor_ranks,
                model.mesh().size(),
            ))?,
            Call::FinishBackward => model.finish_backward()?,
            Call::Sync(level) => _ = model.set_gradient_sync(level),
            Call::ZeroGrad => model.zero_grad()?,
            Call::SetLr { optimizer, lr } => match &mut self.optimizers[optimizer] {
                AnyOptimizer::Sgd(optimizer) => optimizer.set_lr(lr)?,
                AnyOptimizer::AdamW(optimizer) => optimizer.set_lr(lr)?,
            },
            Call::SetWeightDecay { param, decay } => {
                match described.params[param].optimizer().map(|it| &mut self.optimizers[it]) {
                    Some(AnyOptimizer::Sgd(it)) => it.set_config(ids.params[param], sgd(decay))?,
                    Some(AnyOptimizer::AdamW(it)) => {
                        it.set_config(ids.params[param], adamw(decay))?
                    }
                    None => {}
                }
            }
            Call::Step { optimizer } => self.optimizers[optimizer].as_dyn().step(model)?,
            Call::UpdateAverage => self.average.as_mut().unwrap().update(model)?,
            Call::Write { param, seed } => {
                let values = written(described.params[param].len(), seed, self.rank);
                model.write(ids.params[param], values.as_slice().into())?;
            }
            Call::CheckReplicas => model.check_replicas()?,
            Call::Save { step } => _ = self.checkpoints.clone().save(step, self.state())?,
            Call::Resume => _ = self.checkpoints.clone().resume(self.state())?,
        }
        Ok(Vec::new())
    }

    fn forward(&mut self, batch: usize, block: usize) -> Result<Vec<f64>> {
        let Self { model, described, ids, .. } = self;
        let weights =
            model.forward(&ids.blocks[block], |params| lent(described, ids, block, params))?;
        let mut seen = weights.concat();
        self.forwards.insert((batch, block), weights);
        if let Some(buffer) = ids.buffer {
            let mut buffer = model.buffer(buffer)?;
            let value = &mut buffer.view_mut().into_slice::<f32>()?[0];
            *value = running_mean((*value).into(), batch, self.rank / self.tensor_ranks) as f32;
            seen.push((*value).into());
        }
        Ok(seen)
    }

    fn backward(&self, batch: usize, block: usize) -> Result<Vec<f64>> {
        let Self { model, described, ids, rank, tensor_ranks, .. } = self;
        let (data_rank, tensor_rank) = (rank / tensor_ranks, rank % tensor_ranks);
        model.backward(&ids.blocks[block], |params, grads| {
            let now = lent(described, ids, block, params)?;
            let then = self.forwards.get(&(batch, block)).unwrap_or(&now);
            let activations = [then, &now].map(|lent| described.activation(block, lent));
            for (at, param) in described.params_of(block).into_iter().enumerate() {
                if !described.writes(param, batch, data_rank) {
                    continue;
                }
                let (memory, write) = match batch % 2 {
                    0 => grads.overwrite(ids.params[param])?,
                    _ => (grads.add_to(ids.params[param])?, Write::Add),
                };
                let indices = described.params[param].part(tensor_rank, *tensor_ranks);
                for (local, sum) in memory.into_slice::<f32>()?.iter_mut().enumerate() {
                    let weights = [then[at][local], now[at][local]];
                    let term =
                        gradient([batch, data_rank, param, indices[local]], weights, activations)
                            as f32;
                    *sum = if write == Write::Add { *sum + term } else { term };
                }
            }
            Ok(now.concat())
        })
    }

    fn state(&mut self) -> State<'_> {
        let optimizers = self.optimizers.iter_mut().map(AnyOptimizer::as_dyn);
        let state = optimizers.fold(State::of(&self.model), State::optimizer);
        self.average.iter_mut().fold(state, State::average)
    }
}

fn lent(described: &Model, ids: &Ids, block: usize, params: &Params) -> Result<Tensors> {
    let values = |param: usize| {
        let values = params.get(ids.params[param])?;
        Ok(match described.params[param].role {
            Role::FrozenBf16 => values.as_slice::<bf16>()?.iter().map(|it| it.to_f64()).collect(),
            _ => values.as_slice::<f32>()?.iter().map(|&it| it.into()).collect(),
        })
    };
    described.params_of(block).into_iter().map(values).collect()
}
