//! A candle model as the stages of a pipeline.

use candle_core::{Result, Shape, Tensor, Var, bail};

use super::backward::{self, ForwardRecord, UserVariables};
use super::node::{node, storage_of};
use super::trainer::Gradients;
use super::{LOST_GRADIENT, Trainer, bridge};
use crate::device::DType;
use crate::nn::Matrix;
use crate::pipeline::{Pipeline, Stages, Task};

impl Trainer {
    /// Runs forward and backward for all microbatches of a step, as [`Pipeline::learn`] does. A trainer that is
    /// [`evaluating`](Self::evaluating) runs forward alone.
    ///
    /// `stage` computes one task with the blocks that were [assigned](super::Blueprint::assign) to its stage. It gets
    /// the result of the stage before, unless it is the first, and the last returns the loss. `input_shape` says
    /// which shape a task gets, in the trainer's type.
    ///
    /// On the ranks of the last stage it returns that stage's result for each microbatch, and elsewhere nothing.
    pub fn run_pipeline(
        &self,
        pipeline: &Pipeline,
        microbatches: usize,
        input_shape: impl Fn(Task) -> Vec<usize>,
        mut stage: impl FnMut(Task, Option<Tensor>) -> Result<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (last, results) = (pipeline.stages() - 1, Vec::new());
        let mut stages =
            Adapter { trainer: self, last, input_shape: &input_shape, stage: &mut stage, results };
        match self.gradients {
            Gradients::None => pipeline.evaluate(self.model(), &mut stages, microbatches)?,
            _ => pipeline.learn(self.model(), &mut stages, microbatches)?,
        }
        Ok(stages.results)
    }
}

struct Adapter<'a> {
    trainer: &'a Trainer,
    last: usize,
    input_shape: &'a dyn Fn(Task) -> Vec<usize>,
    stage: &'a mut dyn FnMut(Task, Option<Tensor>) -> Result<Tensor>,
    results: Vec<Tensor>,
}

/// The graph of one task.
struct Graph {
    input: Option<Tensor>,
    output: Tensor,
    /// Set aside, or the backward of an earlier microbatch would skip them as unused.
    forwards: Vec<ForwardRecord>,
}

impl Adapter<'_> {
    fn tensor(&self, matrix: &Matrix, shape: &[usize]) -> Result<Tensor> {
        Ok(bridge::tensor(
            bridge::copy_as(self.trainer.device(), matrix.view(), matrix.dtype())?,
            shape,
        ))
    }

    fn run_forward(
        &mut self,
        task: Task,
        input: Option<Matrix>,
    ) -> Result<(Option<Matrix>, Graph)> {
        let mut input =
            input.map(|input| self.tensor(&input, &(self.input_shape)(task))).transpose()?;
        if self.trainer.gradients != Gradients::None {
            input = input.map(|input| Var::from_tensor(&input).map(Var::into_inner)).transpose()?;
        }
        let output = (self.stage)(task, input.clone())?;
        let forwards = self.trainer.open_forwards()?.replace(Vec::new());
        if task.stage == self.last {
            self.results.push(output.detach());
            return Ok((None, Graph { input, output, forwards }));
        }
        let expected = (self.input_shape)(Task { stage: task.stage + 1, ..task });
        if output.dims() != expected {
            bail!(
                "stage {} gave shape {:?}, but the next stage's input has shape {expected:?}",
                task.stage,
                output.dims()
            );
        }
        Ok((Some(as_row(&output)?), Graph { input, output, forwards }))
    }

    fn run_backward(
        &self,
        task: Task,
        graph: Graph,
        d_output: Option<Matrix>,
    ) -> Result<Option<Matrix>> {
        let (Graph { input, output, forwards }, anchor) = (graph, self.trainer.anchor());
        let known = Vec::from_iter(input.iter().chain([anchor]).cloned());
        if let Some(variable) = backward::other_variable(&output.sorted_nodes(), &known) {
            bail!(
                "stage {} depends on a variable of shape {:?}, whose gradient a pipeline would discard; detach it",
                task.stage,
                variable.dims()
            );
        }
        let mut loss = output.clone();
        if let Some(gradient) = d_output {
            let gradient = self.tensor(&gradient, output.dims())?;
            loss = node([&output; 2], storage_of(anchor)?, &[], move |_, _| {
                Ok(Some(gradient.clone()))
            })?;
        }
        self.trainer.open_forwards()?.replace(forwards);
        let gradients = backward::run(self.trainer, &loss, UserVariables::Allowed)?;
        let Some(input) = input else { return Ok(None) };
        match gradients.get(&input) {
            Some(gradient) => as_row(gradient).map(Some),
            None if input.elem_count() == 0 => as_row(&input).map(Some),
            None => bail!(
                "stage {} gives no gradient to the stages before it: {LOST_GRADIENT}",
                task.stage
            ),
        }
    }
}

fn as_row(tensor: &Tensor) -> Result<Matrix> {
    bridge::matrix_as(tensor, [1, tensor.elem_count()])
}

impl Stages for Adapter<'_> {
    type Kept = Graph;

    fn input(&self, task: Task) -> crate::Result<([usize; 2], DType)> {
        let len = Shape::from((self.input_shape)(task)).elem_count();
        Ok(([1, len], self.trainer.engine().param_dtype()))
    }

    fn forward(
        &mut self,
        task: Task,
        input: Option<Matrix>,
    ) -> crate::Result<(Option<Matrix>, Graph)> {
        Ok(self.run_forward(task, input)?)
    }

    fn backward(
        &mut self,
        task: Task,
        graph: Graph,
        d_output: Option<Matrix>,
    ) -> crate::Result<Option<Matrix>> {
        Ok(self.run_backward(task, graph, d_output)?)
    }
}
