//! Carries out a rank's program. Transfers run on the group's queue, beside the computing.

use std::collections::{HashMap, VecDeque};

use super::Stages;
use super::program::{Action, Purpose};
use super::schedule::{Pass, Schedule, Task};
use crate::comm::{Call, Group, Kind, Pending};
use crate::error::{Result, ensure, error};
use crate::model::{DataParallel, GradientSync, PipelineTask};
use crate::nn::Matrix;
use crate::trace::Span;

pub(super) struct Run<'a, S: Stages> {
    model: &'a dyn DataParallel,
    group: Option<&'a Group>,
    schedule: Schedule,
    stages: &'a mut S,
    kept: HashMap<Task, S::Kept>,
    /// The inputs of coming passes, this rank's or another's.
    inputs: HashMap<(Pass, Task), Pending<Matrix>>,
    sends: VecDeque<Pending<Matrix>>,
}

impl<'a, S: Stages> Run<'a, S> {
    pub fn new(
        model: &'a dyn DataParallel,
        group: Option<&'a Group>,
        schedule: Schedule,
        stages: &'a mut S,
    ) -> Self {
        let (kept, inputs, sends) = Default::default();
        Self { model, group, schedule, stages, kept, inputs, sends }
    }

    pub fn all(mut self, actions: &[Action], purpose: Purpose) -> Result<()> {
        let (model, engine) = (self.model, self.model.engine());
        let result = match (self.group, purpose) {
            (None, Purpose::Training) => return self.accumulate(),
            _ => self.follow(actions, purpose),
        };
        let result = result.and(engine.set_pipeline_task(None)).and_then(|()| {
            if purpose == Purpose::Training {
                engine.finish_pipeline()?;
            }
            let mut sends = std::mem::take(&mut self.sends).into_iter();
            sends.try_for_each(|send| self.wait(send).map(drop))
        });
        match self.group {
            Some(_) => result
                .map_err(|cause| model.mesh().world().abort(format_args!("in its stage, {cause}"))),
            None => result,
        }
    }

    /// With one stage, microbatches take turns and weights are resharded as ever, which needs the least memory.
    fn accumulate(&mut self) -> Result<()> {
        let (model, last) = (self.model, self.schedule.microbatches - 1);
        let sync = model.set_gradient_sync(GradientSync::WithinShard);
        let result = (0..=last).try_for_each(|microbatch| {
            if microbatch == last || sync != GradientSync::Full {
                model.set_gradient_sync(sync);
            }
            let task = Task { stage: 0, microbatch };
            let (_, kept) = self.stages.forward(task, None)?;
            self.stages.backward(task, kept, None).map(drop)
        });
        model.set_gradient_sync(sync);
        result
    }

    fn follow(&mut self, actions: &[Action], purpose: Purpose) -> Result<()> {
        // Ranks with different schedules could wait for each other before any transfer shows the difference.
        let plan = format!(
            "({} microbatches through {} stages)",
            self.schedule.microbatches,
            self.schedule.stages()
        );
        let compared = self.group.map(|group| {
            group.start(Pending::ready(()), move |channel, ()| {
                channel.run(Call::bare(Kind::Barrier).of_unit(&plan))
            })
        });
        let is_forward = |action: &Action| matches!(action, Action::Compute(Pass::Forward, _));
        let last_forward = actions.iter().rposition(is_forward);
        for (at, &action) in actions.iter().enumerate() {
            match action {
                Action::Send(pass, task) => self.send(pass, task)?,
                Action::Receive(pass, task) => self.receive(pass, task)?,
                Action::Compute(pass, task) => {
                    let kind = match (purpose, pass) {
                        (Purpose::Inference, _) => PipelineTask::Evaluate,
                        (_, Pass::Forward) => PipelineTask::Forward,
                        (_, Pass::Backward) => {
                            PipelineTask::Backward { more_forwards: Some(at) < last_forward }
                        }
                    };
                    self.compute(pass, task, kind)?;
                }
            }
        }
        compared.map_or(Ok(()), Pending::wait)
    }

    fn compute(&mut self, pass: Pass, task: Task, kind: PipelineTask) -> Result<()> {
        let input = self.inputs.remove(&(pass, task)).map(|input| self.wait(input)).transpose()?;
        self.model.engine().set_pipeline_task(Some(kind))?;
        let _span = self.group.map(|group| span(group, pass, task));
        let output = match kind {
            PipelineTask::Evaluate => self.stages.evaluate(task, input)?,
            PipelineTask::Forward => {
                let (output, kept) = self.stages.forward(task, input)?;
                self.kept.insert(task, kept);
                output
            }
            PipelineTask::Backward { .. } => {
                let kept = self.kept.remove(&task).expect("a backward follows its forward");
                self.stages.backward(task, kept, input)?
            }
        };
        let Some(next) = self.schedule.after(pass, task) else { return Ok(()) };
        let (shape, dtype) = self.stages.input(boundary(pass, next))?;
        let what = || {
            format!("the {} of microbatch {} in stage {}", pass.name(), task.microbatch, task.stage)
        };
        let output = output
            .ok_or_else(|| error!(Invalid, "{} gave nothing for stage {}", what(), next.stage))?;
        ensure!(
            (output.shape(), output.dtype()) == (shape, dtype),
            "{} gave {output:?}, but `Stages::input` says {shape:?} of {dtype}",
            what()
        );
        self.inputs.insert((pass, next), Pending::ready(output));
        Ok(())
    }

    fn send(&mut self, pass: Pass, task: Task) -> Result<()> {
        while let Some(sent) = self.sends.pop_front_if(|send| send.is_finished()) {
            sent.wait()?;
        }
        let data =
            self.inputs.remove(&(pass, task)).expect("a send follows the pass that makes its data");
        let (to, label) = (self.schedule.rank_of(task), label(pass, task));
        self.sends.push_back(self.transfers().start(data, move |channel, data| {
            channel.run(Call::send(data.view(), to).of_unit(&label))
        }));
        Ok(())
    }

    fn receive(&mut self, pass: Pass, task: Task) -> Result<()> {
        let (group, (shape, dtype)) = (self.transfers(), self.stages.input(boundary(pass, task))?);
        let room = Pending::ready(Matrix::blank(group.device(), dtype, shape)?);
        let from = self.schedule.before(pass, task).map(|task| self.schedule.rank_of(task));
        let label = label(pass, task);
        let data = group.start(room, move |channel, room| {
            channel.run(
                Call::in_place(Kind::Transfer { to: None, from }, room.view_mut()).of_unit(&label),
            )
        });
        self.inputs.insert((pass, task), data);
        Ok(())
    }

    fn wait(&self, transfer: Pending<Matrix>) -> Result<Matrix> {
        self.model.engine().sharding().waits.count_as("bubble", || transfer.wait())
    }

    fn transfers(&self) -> &'a Group {
        self.group.expect("one rank has nobody to send to")
    }
}

/// The task whose input has the shape of what `task` takes in a pass.
fn boundary(pass: Pass, task: Task) -> Task {
    Task { stage: task.stage + usize::from(pass == Pass::Backward), ..task }
}

fn span(group: &Group, pass: Pass, Task { stage, microbatch }: Task) -> Span<'_> {
    let span = tracing::debug_span!("stage", rank = group.world().rank(), ?pass, stage, microbatch);
    let name = || format!("{} {microbatch} in stage {stage}", pass.name());
    Span::on_compute_track(group.world(), span, group.device(), "stage", name)
}

/// The name of a transfer in errors and in the timeline.
fn label(pass: Pass, Task { stage, microbatch }: Task) -> String {
    format!("({} {microbatch} in stage {stage})", pass.name())
}
