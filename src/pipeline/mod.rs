//! Pipeline parallelism: each rank of the dimension `"pp"` has some of a model's layers.
//!
//! A model is a chain of *stages*. A step's samples are cut into *microbatches*, and a [`Task`] is one
//! microbatch in one stage. A [`Pipeline`] runs this rank's tasks in the order of a [`Schedule`], and
//! passes activations and their gradients between ranks. The time for which a rank waits for them is
//! the *bubble*. Your [`Stages`] do the computing, and [`balance`] says where to cut the model.

mod balance;
mod program;
mod run;
mod schedule;

use std::sync::Arc;

use parking_lot::Mutex;

pub use self::balance::balance;
use self::program::{Action, Purpose};
use self::run::Run;
pub use self::schedule::{Schedule, Task};
use crate::comm::Group;
use crate::device::DType;
use crate::error::{Result, ensure, error};
use crate::mesh::{DeviceMesh, PP};
use crate::model::{BufferId, DataParallel, UnitId, Units};
use crate::nn::Matrix;

/// The computing of a model's stages, for the microbatches of one step. A rank is asked only for
/// the tasks of its own stages. The first stage reads its input from `self`, and the last leaves its
/// loss there.
pub trait Stages {
    /// What a task's forward keeps for its backward.
    type Kept;

    /// The shape and type of the input of a task that is not in the first stage. It may differ from
    /// task to task. Both the rank that sends this input and the rank that receives it ask.
    fn input(&self, task: Task) -> Result<([usize; 2], DType)>;

    /// Returns the next stage's input, unless this is the last stage. The first has no `input`.
    fn forward(
        &mut self,
        task: Task,
        input: Option<Matrix>,
    ) -> Result<(Option<Matrix>, Self::Kept)>;

    /// Returns the gradient of the input, unless this is the first stage. The last has no `d_output`.
    fn backward(
        &mut self,
        task: Task,
        kept: Self::Kept,
        d_output: Option<Matrix>,
    ) -> Result<Option<Matrix>>;

    /// As [`forward`](Self::forward), when no backward will follow.
    fn evaluate(&mut self, task: Task, input: Option<Matrix>) -> Result<Option<Matrix>> {
        self.forward(task, input).map(|(output, _)| output)
    }
}

/// The stages of a model, over a mesh's dimension `"pp"`. With no such dimension there is one stage.
///
/// Every rank describes the whole model, [assigns](Self::assign) each unit to a stage, and builds a
/// strategy on the whole mesh. A rank then has memory only for its own stages. The gradient norm, the
/// decision to skip a step, `read`, checkpoints and exports cover all stages. Of the samples that ranks
/// [count](DataParallel::count_samples), those of the last stage make the divisor.
///
/// The manual's page on pipelines has a whole program.
#[derive(Clone)]
pub struct Pipeline {
    group: Option<Group>,
    interleave: usize,
    /// This rank's program in the last run.
    last_program: Arc<Mutex<Option<Program>>>,
}

struct Program {
    made_for: (Schedule, Purpose),
    actions: Arc<[Action]>,
}

impl Pipeline {
    /// A pipeline in which each rank has `interleave` stages. With 1 the schedule is plain 1F1B. With more
    /// the bubble is smaller, and a rank holds more activations. It does not communicate.
    pub fn new(mesh: &DeviceMesh, interleave: usize) -> Result<Self> {
        let group = mesh.working_group(PP).cloned();
        Schedule::new(group.as_ref().map_or(1, Group::size), interleave, 1)?;
        let interleave = if group.is_some() { interleave } else { 1 };
        Ok(Self { group, interleave, last_program: Arc::default() })
    }

    /// The number of stages on all ranks together.
    pub fn stages(&self) -> usize {
        self.ranks() * self.interleave
    }

    /// Whether this rank has a stage. Stage s is on rank s mod p of the p ranks.
    pub fn has(&self, stage: usize) -> bool {
        stage < self.stages() && stage % self.ranks() == self.rank()
    }

    /// Puts a unit into a stage. To tie weights, put their unit into two stages: the ranks of both then
    /// hold it, and the library sums its gradients.
    pub fn assign(&self, units: &mut Units, stage: usize, unit: UnitId) {
        if let Some((group, holder)) = self.holder(units, stage) {
            units.hold_unit(unit, group, holder);
        }
    }

    /// Says which stage changes a buffer. The other stages take its values at each step.
    pub fn assign_buffer(&self, units: &mut Units, stage: usize, buffer: BufferId) {
        if let Some((group, holder)) = self.holder(units, stage) {
            units.hold_buffer(buffer, group, holder);
        }
    }

    fn holder(&self, units: &mut Units, stage: usize) -> Option<(&Group, usize)> {
        let stages = self.stages();
        if stage >= stages {
            let last = stages - 1;
            units.note_mistake(error!(
                Invalid,
                "there is no stage {stage}: this pipeline's are 0 to {last}"
            ));
        }
        self.group.as_ref().map(|group| (group, stage % group.size()))
    }

    /// Runs forward and backward for all microbatches of a step. Clip and step afterwards, as ever. All
    /// ranks call it, with the same number of microbatches.
    ///
    /// Under HSDP with several pipeline ranks, each unit is gathered once and reduced once. An error
    /// of `stages` then fails the job, since other ranks wait for this one.
    pub fn learn(
        &self,
        model: &dyn DataParallel,
        stages: &mut impl Stages,
        microbatches: usize,
    ) -> Result<()> {
        self.run(model, stages, microbatches, Purpose::Training)
    }

    /// Runs [`Stages::evaluate`] for all microbatches. All ranks call it, with the same number of them.
    pub fn evaluate(
        &self,
        model: &dyn DataParallel,
        stages: &mut impl Stages,
        microbatches: usize,
    ) -> Result<()> {
        self.run(model, stages, microbatches, Purpose::Inference)
    }

    fn run(
        &self,
        model: &dyn DataParallel,
        stages: &mut impl Stages,
        microbatches: usize,
        purpose: Purpose,
    ) -> Result<()> {
        ensure!(
            model.units().pipeline_group == self.group,
            "the model's units are not assigned to the stages of this pipeline; call `Pipeline::assign` before the \
             strategy is built"
        );
        let schedule = Schedule::new(self.ranks(), self.interleave, microbatches)?;
        let actions = self.program(schedule, purpose);
        Run::new(model, self.group.as_ref(), schedule, stages).all(&actions, purpose)
    }

    fn program(&self, schedule: Schedule, purpose: Purpose) -> Arc<[Action]> {
        let (mut last, made_for) = (self.last_program.lock(), (schedule, purpose));
        last.take_if(|last| last.made_for != made_for);
        let make = || Program {
            made_for,
            actions: program::program(&schedule, purpose, self.rank()).into(),
        };
        Arc::clone(&last.get_or_insert_with(make).actions)
    }

    pub(crate) fn group(&self) -> Option<&Group> {
        self.group.as_ref()
    }

    fn ranks(&self) -> usize {
        self.group.as_ref().map_or(1, Group::size)
    }

    fn rank(&self) -> usize {
        self.group.as_ref().map_or(0, Group::rank)
    }
}

impl std::fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pipeline({} stages on {} ranks)", self.stages(), self.ranks())
    }
}
