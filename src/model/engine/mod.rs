//! The training engine, which both strategies share.
//!
//! It keeps the weights in a [`Store`], counts uses in a [`Schedule`], and takes the gradients from backward
//! through the norm to the update. A strategy chooses its groups and a [`Policy`], and supplies a [`Reducer`].

mod elastic;
mod passes;
mod step;
mod update;
mod weights;

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use once_cell::sync::OnceCell;
use parking_lot::{Mutex, ReentrantMutex};
use serde::{Deserialize, Serialize};

use self::elastic::Gate;
pub(crate) use self::elastic::Tally;
pub(crate) use self::step::{ScaleOn, StepRequest};
pub(crate) use self::update::Update;
use super::agree::Agreement;
use super::buffers::Buffers;
use super::flags::GradientFlags;
use super::schedule::Schedule;
use super::stats::StepStats;
use super::{GradientSync, Keep, Phase, Progress, Reducer, Sharding, Store, Units};
use crate::comm::{Call, Kind, ModelTag, Turns};
use crate::device::{Buffer, DType};
use crate::error::{Result, error};
use crate::hash::random;
use crate::world::Turn;

/// The ways in which strategies differ, besides their groups and their reducers.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    /// How many units are gathered ahead of their use.
    pub prefetch: usize,
    pub keep: Keep,
    /// Whether ranks may enter different units, in any order. No collective then shows a unit that is left
    /// half done or is ended twice, so the engine refuses both.
    pub takes_any_order: bool,
}

/// What tells a run from others. A checkpoint carries it over to the job that resumes the run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct RunIdentity {
    pub id: u128,
    pub seed: u64,
}

/// Clones are handles to the same model. It has no public method.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    /// What checkpoints keep for the model. It is dropped first, since it waits for a save in the background.
    attachment: OnceCell<Box<dyn Any + Send + Sync>>,
    number: u32,
    turns: Turns,
    sharding: Arc<Sharding>,
    policy: Policy,
    buffers: Buffers,
    /// The gradient of a unit in another rank's stage.
    empty: Buffer,
    run: Mutex<RunIdentity>,
    /// Set when a gradient is left half written, which can happen while a panic unwinds.
    spoiled: Arc<AtomicBool>,
    /// Reentrant, so that a call from within an optimizer or a hook fails, and does not wait for itself.
    state: ReentrantMutex<RefCell<State>>,
}

struct State {
    store: Store,
    schedule: Schedule,
    progress: Progress,
    reducer: Box<dyn Reducer>,
    stats: StepStats,
    /// For each parameter, whether an optimizer has stepped it in the current step.
    stepped: Vec<bool>,
    /// How many optimizers have stepped in the current step.
    optimizers: usize,
    /// Whether an average stands in for the weights.
    is_averaged: bool,
    gate: Gate,
    /// How many of the current step's optimizers have a state, and the most of any step.
    with_state: usize,
    most_with_state: usize,
}

impl Engine {
    pub(crate) fn new(
        sharding: Arc<Sharding>,
        agreement: &Agreement,
        policy: Policy,
        reducer: impl Reducer,
    ) -> Result<Self> {
        let units = &sharding.units;
        let state = State {
            store: Store::new(&sharding, policy.keep)?,
            schedule: Schedule::new(units),
            progress: Progress {
                phase: Phase::Clear,
                flags: GradientFlags::new(units),
                sync: GradientSync::Full,
                tag: ModelTag { model: agreement.number, ..ModelTag::default() },
                shard_reductions: 0,
                replica_reductions: 0,
                backwards: 0,
                link: None,
            },
            reducer: Box::new(reducer),
            stats: StepStats::new(&sharding)?,
            stepped: vec![false; units.params().len()],
            optimizers: 0,
            is_averaged: false,
            gate: Gate::None,
            with_state: 0,
            most_with_state: 0,
        };
        Ok(Self(Arc::new(Shared {
            attachment: OnceCell::new(),
            number: agreement.number,
            turns: Turns::new(sharding.mesh.world(), &sharding.all_ranks, agreement.number)?,
            buffers: Buffers::new(&sharding)?,
            empty: Buffer::zeros(sharding.mesh.device(), DType::F32, 0)?,
            run: Mutex::new(RunIdentity { id: agreement.run, seed: sharding.settings.seed }),
            spoiled: Arc::default(),
            state: ReentrantMutex::new(RefCell::new(state)),
            sharding,
            policy,
        })))
    }

    pub(crate) fn sharding(&self) -> &Sharding {
        &self.0.sharding
    }

    pub(crate) fn units(&self) -> &Arc<Units> {
        &self.0.sharding.units
    }

    pub(crate) fn seed(&self) -> u64 {
        self.run_identity().seed
    }

    pub(crate) fn param_dtype(&self) -> DType {
        self.sharding().settings.param_dtype
    }

    pub(crate) fn buffers(&self) -> &Buffers {
        &self.0.buffers
    }

    /// The model's number in its collectives.
    pub(crate) fn number(&self) -> u32 {
        self.0.number
    }

    /// A value that lives as long as the model. `T` is the same in every call.
    pub(crate) fn attachment<T: Any + Default + Send + Sync>(&self) -> &T {
        let attachment = self.0.attachment.get_or_init(|| Box::new(T::default()));
        attachment.downcast_ref().expect("there is one type of attachment")
    }

    pub(crate) fn run_identity(&self) -> RunIdentity {
        *self.0.run.lock()
    }

    /// How many steps the run has made.
    pub(crate) fn steps(&self) -> Result<u64> {
        self.tag().map(|tag| tag.steps)
    }

    /// Makes this model go on with a run that has made so many steps.
    pub(crate) fn continue_run(&self, run: RunIdentity, steps: u64) -> Result<()> {
        *self.0.run.lock() = run;
        self.with_state(|state| {
            // An update that the device has skipped belongs to the weights that were replaced.
            state.stats.check_last_update()?;
            state.progress.tag.steps = steps;
            Ok(())
        })
    }

    /// Notes that a gradient was left half written.
    pub(crate) fn spoil_gradients(&self) {
        self.0.spoiled.store(true, Ordering::Relaxed);
    }

    /// Has the model's later collectives compare a setting that must be the same on all ranks.
    pub(crate) fn compare_setting(&self, digest: u64) -> Result<()> {
        self.with_state(|state| {
            state.progress.tag = with_setting(state.progress.tag, digest);
            Ok(())
        })
    }

    /// Fails the job unless all ranks have come here for this `purpose`, after the same steps with the same
    /// settings. It goes ahead of a meeting, since a rank that is in a collective would never come to that.
    pub(crate) fn barrier(&self, purpose: &str) -> Result<()> {
        let (sharding, tag) = (self.sharding(), self.tag()?);
        for group in sharding.all_groups() {
            group.run(Call::bare(Kind::Barrier).of_unit(purpose).of_model(tag))?;
        }
        Ok(())
    }

    /// As [`barrier`](Self::barrier), and keeps other threads from saving or loading a model while the result lives.
    pub(crate) fn take_turn(&self, purpose: &str) -> Result<Option<Turn>> {
        // A call that is refused must not have asked for a turn.
        self.tag()?;
        self.0.turns.take(|| self.barrier(purpose))
    }

    /// Lends a strategy its own reducer.
    pub(crate) fn with_reducer<R: Reducer, T>(
        &self,
        call: impl FnOnce(&mut R, &mut Progress) -> Result<T>,
    ) -> Result<T> {
        self.with_state(|State { reducer, progress, .. }| {
            let reducer: &mut dyn Any = &mut **reducer;
            call(reducer.downcast_mut().expect("a strategy knows its reducer"), progress)
        })
    }

    pub(super) fn tag(&self) -> Result<ModelTag> {
        self.with_state(|state| Ok(state.progress.tag))
    }

    fn with_state<T>(&self, call: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let world = self.sharding().mesh.world();
        world.check()?;
        let lock = self.0.state.try_lock_for(world.timeout());
        let lock = lock.ok_or_else(|| error!(Timeout, "the model is busy in another thread"))?;
        let mut state = lock.try_borrow_mut().map_err(|_| {
            error!(
                Invalid,
                "the model cannot be called from within its own optimizer's update or DDP hook; an optimizer \
                 finds the weights in its `Shard`, and a `MatrixRule` gets whole matrices"
            )
        })?;
        if self.0.spoiled.swap(false, Ordering::Relaxed) {
            state.progress.phase = Phase::Spoiled;
        }
        call(&mut state)
    }
}

/// What the adapter for candle asks.
#[cfg(feature = "candle")]
impl Engine {
    /// A number that changes whenever the weights of these units do.
    pub(crate) fn version_of(&self, units: &[super::UnitId]) -> Result<u64> {
        let units = self.units().indices(units)?;
        self.with_state(|state| Ok(units.iter().map(|&unit| state.store.version(unit)).sum()))
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.sharding().groups.shard.is_some()
    }

    pub(crate) fn takes_any_order(&self) -> bool {
        self.0.policy.takes_any_order
    }
}

/// The tag with one more value in its running hash of settings.
fn with_setting(tag: ModelTag, digest: u64) -> ModelTag {
    ModelTag { settings: random(digest, tag.settings.into()) as u32, ..tag }
}
