//! The program that the tests' replicas run. It has all that a replica can lose: sharded weights, a frozen one, a buffer,
//! two optimizers, an average, a sampler and a value of its own.
//!
//! It talks to its test through the files of one folder.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Termination};
use std::time::Duration;
use std::{env, fs, thread};

use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::data::{Sampler, SamplerConfig};
use devicemesh::elastic::Elastic;
use devicemesh::mesh::Layout;
use devicemesh::model::{BufferId, Init, ParamId, UnitId, Units};
use devicemesh::nn::{Linear, Loss, Matrix};
use devicemesh::optim::{AdamW, AdamWConfig, Ema, Sgd, SgdConfig};
use devicemesh::{
    DataParallel, Ddp, DdpConfig, DeviceMesh, Hsdp, HsdpConfig, Optimizer, World, launch,
};
use rustix::process::{Pid, Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::common::process::{part, this_test_as};
use crate::common::{Outcome, device, on_threads};

/// A power of two, so that the ledger's counts are exact.
const BATCH: usize = 32;
const SAMPLES: usize = 101;
const WIDTH: usize = 24;
const SAVE_EVERY: u64 = 25;

/// The test's side.
pub struct Folder(TempDir);

/// What a replica says at the end.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub steps: u64,
    pub loss: f64,
    /// How often each sample has been trained on.
    pub ledger: Vec<f32>,
    /// The bits of all other weights, and of their average.
    pub weights: Vec<u32>,
    /// Both count the steps: a buffer that each attempt changes, and the program's own value.
    pub counts: [u64; 2],
}

/// A replica's last step as a member.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Status {
    pub step: u64,
    pub members: usize,
}

/// Where in its program a rank is to kill itself.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Moment {
    Sum,
    Vote,
    Healing,
    Save,
}

/// The first of `replicas` to come to the `moment` has this rank die or freeze after the `delay`.
#[derive(Serialize, Deserialize)]
pub struct Trap {
    pub moment: Moment,
    pub replicas: Vec<usize>,
    pub rank: usize,
    pub freezes: bool,
    pub delay: Duration,
}

impl Folder {
    /// In a process that [`program`](Self::program) has started, this trains instead, and never returns.
    pub fn new() -> Self {
        if let Some(folder) = part() {
            let exit = launch::run(1, |world| Rank::new(world, folder.into()).run());
            let report = exit.report();
            std::process::exit(
                [0, 143].into_iter().find(|&it| report == ExitCode::from(it)).map_or(1, i32::from),
            );
        }
        Self(tempfile::tempdir().unwrap())
    }

    /// `quirks` are `ddp`; `hook`, for DDP in bf16; and `rate` and `wide`, which make a replica unlike the others.
    pub fn program(&self, quirks: &str) -> Command {
        let mut command = this_test_as(self.0.path().to_str().unwrap());
        command.env("QUIRKS", quirks);
        command
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn status(&self, replica: usize) -> Status {
        read(&self.path(&format!("status-{replica}"))).unwrap_or_default()
    }

    pub fn signal(&self, [replica, rank]: [usize; 2], signal: Signal) {
        let pid = read(&self.path(&format!("pid-{replica}-{rank}"))).unwrap();
        kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
    }

    pub fn set(&self, trap: &Trap) {
        write(&self.path("trap"), trap);
    }

    pub fn has_trap(&self) -> bool {
        self.path("trap").exists()
    }

    /// Has the run end after its next step.
    pub fn stop(&self) {
        write(&self.path("stop"), &());
    }

    pub fn ending(&self, replica: usize) -> Ending {
        read(&self.path(&format!("ending-{replica}"))).expect("that replica has come to the end")
    }
}

fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn write(path: &Path, value: &impl Serialize) {
    let draft = path.with_added_extension(std::process::id().to_string());
    fs::write(&draft, serde_json::to_vec(value).unwrap())
        .and_then(|()| fs::rename(draft, path))
        .unwrap();
}

fn has_quirk(name: &str) -> bool {
    env::var("QUIRKS").is_ok_and(|all| all.split(' ').any(|it| it == name))
}

struct Network {
    layers: [(UnitId, Linear); 2],
    /// Each sample's gradient is -1 at its own place, and 0 elsewhere.
    ledger: (UnitId, ParamId),
    counter: BufferId,
}

/// All that training changes beside the model.
struct Learner {
    adamw: AdamW,
    sgd: Sgd,
    average: Ema,
    sampler: Sampler,
    steps: u64,
}

impl Network {
    fn describe() -> (Self, Units) {
        let mut units = Units::new();
        let layers = ["first", "second"].map(|name| {
            let unit = units.add_unit(name);
            (unit, Linear::new(&mut units, unit, name, WIDTH, WIDTH))
        });
        let unit = units.add_unit("ledger");
        let ledger = units.add_param(
            unit,
            "ledger",
            [SAMPLES + usize::from(has_quirk("wide"))],
            Init::Constant(0.0),
        );
        let frozen = units.add_param(unit, "frozen", [5], Init::Constant(0.0));
        units.freeze(frozen);
        let counter = units.add_buffer("counter", [1], Init::Constant(0.0));
        (Self { layers, ledger: (unit, ledger), counter }, units)
    }

    fn learner(&self, model: &impl DataParallel) -> Outcome<Learner> {
        let sgd = Sgd::for_params(model, [self.ledger.1], BATCH as f64, SgdConfig::default())?;
        Ok(Learner {
            adamw: AdamW::for_params(model, sgd.other_params(), 0.0, AdamWConfig::default())?,
            sgd,
            average: Ema::new(model, 0.9)?,
            sampler: Sampler::new(model.mesh(), SAMPLES, BATCH, SamplerConfig::default())?,
            steps: 0,
        })
    }

    /// Returns the sum of the samples' losses. `during` runs while the first gradients are on their way.
    fn learn(
        &self,
        model: &impl DataParallel,
        samples: &[usize],
        during: impl Fn(),
    ) -> Outcome<f64> {
        let [x, target] = [0.7, 1.9].map(|pitch: f32| {
            let row = |&sample: &usize| {
                (1..=WIDTH).map(move |at| (pitch * (at * at * (sample + 1)) as f32).sin())
            };
            Matrix::from_slice(
                model.mesh().device(),
                [samples.len(), WIDTH],
                &Vec::from_iter(samples.iter().flat_map(row)),
            )
        });
        let (x, [(first_unit, first), (second_unit, second)]) = (x?, &self.layers);
        let hidden = model.forward(first_unit, |params| first.forward(params, &x))?;
        let loss = Loss::mean_squared_error(
            &model.forward(second_unit, |params| second.forward(params, &hidden))?,
            &target?,
        )?;
        let (value, mut dy) = (loss.value()? * samples.len() as f64, loss.into_gradient());
        dy.scale(samples.len() as f32)?;
        model.count_samples(samples.len())?;

        let mut marks = [0.0; SAMPLES];
        samples.iter().for_each(|&sample| marks[sample] -= 1.0_f32);
        model.backward(self.ledger.0, |_, grads| {
            let mut gradient = grads.add_to(self.ledger.1)?;
            let sum = gradient
                .view()
                .to_vec::<f32>()?
                .into_iter()
                .zip(marks)
                .map(|(sum, mark)| sum + mark);
            gradient.copy_from(&Vec::from_iter(sum))
        })?;
        let dy = model
            .backward(second_unit, |params, grads| second.backward(params, grads, &hidden, &dy))?;
        during();
        model.backward(first_unit, |_, grads| first.backward_params(grads, &x, &dy))?;
        Ok(value)
    }

    fn count(&self, model: &impl DataParallel, change: f32) -> Outcome<f32> {
        let mut counter = model.buffer(self.counter)?;
        let count = counter.view().to_vec::<f32>()?[0] + change;
        Ok(counter.view_mut().copy_from(&[count]).map(|()| count)?)
    }

    fn ending(&self, model: &impl DataParallel, own: &mut Learner, loss: f64) -> Outcome<Ending> {
        let weights = || -> devicemesh::Result<Vec<u32>> {
            let others = model.units().params().iter().filter(|param| param.id() != self.ledger.1);
            let others =
                others.map(|param| model.read(param.id())).collect::<Result<Vec<_>, _>>()?;
            Ok(others.iter().flatten().map(|value| value.to_bits()).collect())
        };
        let weights = [weights()?, own.average.with_average(model, weights)?].concat();
        let (ledger, counts) = (
            model.read(self.ledger.1)?.into_iter().collect(),
            [self.count(model, 0.0)? as u64, own.steps],
        );
        Ok(Ending { steps: own.steps, loss, ledger, weights, counts })
    }
}

impl Learner {
    fn state<'a>(&'a mut self, model: &'a impl DataParallel) -> State<'a> {
        let state = State::of(model)
            .optimizer(&mut self.adamw)
            .optimizer(&mut self.sgd)
            .average(&mut self.average);
        state.sampler(&mut self.sampler).value("steps", &self.steps)
    }

    fn update(&mut self, model: &impl DataParallel) -> Outcome {
        self.steps += 1;
        model.clip_grad_norm(f32::INFINITY)?;
        self.adamw
            .set_lr(if has_quirk("rate") { 0.02 } else { 0.01 } / (self.steps as f64).sqrt())?;
        self.adamw.step(model)?;
        self.sgd.step(model)?;
        Ok(self.average.update(model)?)
    }
}

/// What a plain run of one rank gives.
pub fn undisturbed(steps: u64) -> Ending {
    let run = |world: &World| {
        let ((network, units), mesh) =
            (Network::describe(), DeviceMesh::from_layout(world, "cpu", Layout::new([1])?)?);
        let model = Hsdp::new(&mesh, units, HsdpConfig::default().divide_by_count())?;
        let (mut own, mut loss) = (network.learner(&model)?, 0.0);
        for _ in 0..steps {
            network.count(&model, 1.0)?;
            loss = network.learn(&model, &own.sampler.next_batch().indices, || ())? / BATCH as f64;
            own.update(&model)?;
        }
        network.ending(&model, &mut own, loss)
    };
    on_threads(1, run).remove(0)
}

struct Rank<'a> {
    world: &'a World,
    folder: PathBuf,
    replica: usize,
}

impl<'a> Rank<'a> {
    fn new(world: &'a World, folder: PathBuf) -> Self {
        Self { world, folder, replica: env::var("DEVICEMESH_REPLICA").unwrap().parse().unwrap() }
    }

    fn run(&self) -> Outcome {
        write(
            &self.folder.join(format!("pid-{}-{}", self.replica, self.world.rank())),
            &std::process::id(),
        );
        let ((network, units), mesh) =
            (Network::describe(), DeviceMesh::new(device(), [self.world.size()], ["shard"])?);
        if !has_quirk("ddp") {
            return self.train(
                &network,
                &Hsdp::new(&mesh, units, HsdpConfig::default().divide_by_count())?,
            );
        }
        let config = DdpConfig::default().first_bucket_cap(100).bucket_cap(100).divide_by_count();
        let model = Ddp::new(&mesh, units, config)?;
        if has_quirk("hook") {
            model.set_hook(devicemesh::ddp::Compress::bf16())?;
        }
        self.train(&network, &model)
    }

    fn train(&self, network: &Network, model: &impl DataParallel) -> Outcome {
        let (mut own, mut loss) = (network.learner(model)?, f64::NAN);
        let checkpoints = Checkpoints::new(self.folder.join("checkpoints")).keep(2);
        let mut elastic = Elastic::join(model, || -> Outcome<_> {
            let loaded = checkpoints.resume(own.state(model))?;
            own.steps = loaded.map_or(0, |loaded| loaded.step());
            // Only the founder knows these values.
            let frozen = model.units().params().iter().find(|param| !param.is_trainable()).unwrap();
            model.write(frozen.id(), [7.0_f32; 5].as_slice().into())?;
            Ok(own.steps..u64::MAX)
        })?;
        elastic.save_to(&checkpoints)?;
        self.pass(Moment::Healing);

        let (replicas, mut is_member) = (elastic.replicas(), false);
        while let Some(attempt) = elastic.begin(own.state(model))? {
            own.steps = attempt.value("steps")?.unwrap_or(own.steps);
            let (step, mut losses, mut parts) = (attempt.step(), 0.0, 0);
            assert_eq!(step, own.steps + 1);
            network.count(model, 1.0)?;
            for samples in attempt.microbatches(&own.sampler.next_batch().indices) {
                assert!(
                    samples.len() <= (BATCH / self.world.size()).div_ceil(replicas),
                    "it takes more memory"
                );
                losses += network.learn(model, samples, || self.pass(Moment::Sum))?;
                parts += 1;
                // It leaves the cores to those who catch up.
                thread::sleep(Duration::from_millis(3));
            }
            self.pass(Moment::Vote);
            let is_told_to_stop = self.folder.join("stop").exists();
            let Some([losses, ranks, stop]) =
                attempt.commit([losses, 1.0, is_told_to_stop.into()])?
            else {
                continue;
            };
            own.update(model)?;
            (loss, is_member) = (losses / BATCH as f64, parts > 0);

            let is_first = self.world.rank() == 0;
            if is_member && is_first {
                let status = Status { step, members: ranks as usize / self.world.size() };
                write(&self.folder.join(format!("status-{}", self.replica)), &status);
            }
            elastic.once(|| Outcome::Ok(is_first.then(|| println!("step {step}"))))?;
            if step.is_multiple_of(SAVE_EVERY) {
                elastic.once(|| {
                    self.pass(Moment::Save);
                    checkpoints.save(step, own.state(model))
                })?;
            }
            // A chore may fail, and the program go on.
            if step.is_multiple_of(7) {
                let _ = elastic.once(|| Outcome::<()>::Err("no room".into()));
            }
            if stop > 0.0 {
                break;
            }
        }
        if is_member {
            write(
                &self.folder.join(format!("ending-{}", self.replica)),
                &network.ending(model, &mut own, loss)?,
            );
        }
        Ok(elastic.finish()?)
    }

    /// Springs the trap, if that is set for this rank and this moment.
    fn pass(&self, moment: Moment) {
        let path = self.folder.join("trap");
        let is_ours = |trap: &Trap| {
            (trap.moment, trap.rank) == (moment, self.world.rank())
                && trap.replicas.contains(&self.replica)
        };
        if let Some(Trap { delay, freezes, .. }) =
            read(&path).filter(is_ours).filter(|_| fs::remove_file(&path).is_ok())
        {
            thread::spawn(move || {
                thread::sleep(delay);
                kill_process(getpid(), if freezes { Signal::STOP } else { Signal::KILL })
            });
        }
    }
}
