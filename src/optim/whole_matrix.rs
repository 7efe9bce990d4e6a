//! Running a [`MatrixRule`]: pieces travel to each matrix's owner, and results travel back.
//!
//! The matrices go in rounds. While the owners transform one round, the pieces of the next arrive and the results of
//! the last leave. All ranks queue their sends and receives in one common order, so none can wait in a circle.

use std::fmt;

use super::owners::{Holder, OwnedMatrix, Owners, holders};
use super::{MatrixPiece, MatrixRule};
use crate::comm::{Call, Group, Kind, Pending};
use crate::device::{DType, View, ViewMut, kernels};
use crate::error::{Result, ensure, error};
use crate::hash::stable_hash;
use crate::model::{
    DataParallel, Optimizer, OptimizerState, Param, ParamId, Shard, Sharding, Update,
};
use crate::nn::Matrix;

/// An optimizer whose [rule](MatrixRule) gets whole matrices. Each is transformed once in a replica, and the work
/// is balanced over its ranks.
pub struct WholeMatrix<R> {
    rule: R,
    /// A hash of the rule's settings.
    settings: u64,
    state: OptimizerState,
    owners: Owners,
}

/// A piece of a matrix on its way to or from this rank, as one row.
type Transfer = Pending<Matrix>;

/// The transfers of one round towards the owners.
#[derive(Default)]
struct Gather<'a> {
    sent: Vec<Transfer>,
    /// The matrix that this rank owns, and its pieces.
    owned: Option<(&'a Param, Vec<(Holder, Transfer)>)>,
}

/// The transfers of one round back from the owners.
#[derive(Default)]
struct Scatter<'a> {
    sent: Vec<Transfer>,
    results: Vec<(&'a Param, Transfer)>,
}

impl<R: MatrixRule> WholeMatrix<R> {
    /// An optimizer for `matrices`, which are parameters with two axes. All ranks of the model call it.
    pub fn new(
        model: &dyn DataParallel,
        matrices: impl IntoIterator<Item = ParamId>,
        lr: f64,
        rule: R,
    ) -> Result<Self> {
        let settings = stable_hash(rule.check()?.as_bytes());
        let state = OptimizerState::for_params(model, matrices, R::NAME, R::SLOTS, lr)?;
        model.units().expect_whole_tensors(R::NAME)?;
        let params = model.units().params().iter();
        let mut matrices = Vec::from_iter(params.filter(|param| state.params.contains(param)));
        for param in &matrices {
            let (name, shape) = (param.name(), param.global_shape());
            ensure!(
                shape.len() == 2,
                "{} takes only matrices, but {name:?} has shape {shape:?}; give it to another optimizer",
                R::NAME
            );
        }
        matrices.retain(|param| model.units().holds(param.unit_index()));
        let owners = Owners::new(model.engine().sharding(), &matrices)?;
        Ok(Self { rule, settings, state, owners })
    }

    /// The model's trainable parameters that are left to other optimizers.
    pub fn other_params(&self) -> Vec<ParamId> {
        self.state.other_params()
    }

    /// The learning rate.
    pub fn lr(&self) -> f64 {
        self.state.lr()
    }

    /// Sets the learning rate of the following steps. Ranks compare it when they step.
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        self.state.set_lr(lr)
    }

    /// The rule.
    pub fn rule(&self) -> &R {
        &self.rule
    }
}

impl<R: MatrixRule> Optimizer for WholeMatrix<R> {
    fn update(&mut self, _: Shard<'_>) -> Result<()> {
        Err(error!(
            Invalid,
            "{} needs whole matrices, so it cannot update one shard; call `step`",
            R::NAME
        ))
    }

    fn state(&mut self) -> Option<&mut OptimizerState> {
        Some(&mut self.state)
    }

    fn step(&mut self, model: &dyn DataParallel) -> Result<()> {
        let (mut request, sharding) = (self.state.request(model)?, model.engine().sharding());
        request.settings ^= self.settings;
        let Self { rule, state, owners, .. } = self;
        model.engine().step(&request, |update| {
            let result = Step { rule, state, owners, sharding, update }.run();
            // The other members would wait for this rank's pieces.
            result.map_err(|cause| match &owners.group {
                Some(group) => group.world().abort(format_args!("{} failed: {cause}", R::NAME)),
                None => cause,
            })
        })
    }
}

struct Step<'a, 'u, R> {
    rule: &'a mut R,
    state: &'a mut OptimizerState,
    owners: &'a Owners,
    sharding: &'a Sharding,
    update: &'a mut Update<'u>,
}

impl<'a, R: MatrixRule> Step<'a, '_, R> {
    fn run(mut self) -> Result<()> {
        // Transfers carry no tag, so two models that look alike could otherwise be mixed.
        if let Some(group) = &self.owners.group {
            let barrier = Call::bare(Kind::Barrier).of_unit("(matrices)").of_model(self.update.tag);
            self.sharding.waits.count(|| group.run(barrier))?;
        }
        self.follow_other_stages()?;
        let mut gather = self.start_gather(0)?;
        let mut scatter = Scatter::default();
        for round in 0..self.owners.rounds.len() {
            let next_gather = self.start_gather(round + 1)?;
            let result = self.transform(std::mem::replace(&mut gather, next_gather))?;
            let next_scatter = self.start_scatter(round, result)?;
            self.apply(std::mem::replace(&mut scatter, next_scatter))?;
        }
        self.apply(scatter)
    }

    /// Counts the steps of other stages' matrices, and gives them empty slots, so that all ranks save alike.
    fn follow_other_stages(&mut self) -> Result<()> {
        let units = &self.sharding.units;
        for param in units.params().iter().filter(|param| !units.holds(param.unit_index())) {
            if self.state.params.contains(param) && self.update.was_used(param) {
                self.state.count_step(param.id())?;
                self.with_piece(param, |_, _| Ok(()))?;
            }
        }
        Ok(())
    }

    /// The matrices of a round that have a gradient, each with its owner.
    fn matrices(&self, round: usize) -> Vec<(&'a Param, usize)> {
        let params = self.sharding.units.params();
        let all = self.owners.rounds.get(round).into_iter().flatten();
        let all = all.map(|&OwnedMatrix { param, owner }| (&params[param.index()], owner));
        all.filter(|(param, _)| self.update.was_used(param)).collect()
    }

    fn start_gather(&mut self, round: usize) -> Result<Gather<'a>> {
        let (me, mut gather) = (self.owners.me(), Gather::default());
        for (param, owner) in self.matrices(round) {
            self.state.count_step(param.id())?;
            let updated = self.sharding.updated(param.flat).range;
            let mut input = self.row(param.within(&updated).len())?;
            self.with_piece(param, |rule, piece| rule.prepare(piece, input.view_mut()))?;

            let (mut input, mut pieces) = (Some(input), Vec::new());
            for holder in holders(self.sharding, param, owner)?.into_iter().filter(|it| it.sends) {
                match (input.take_if(|_| holder.member == me), owner == me) {
                    (Some(input), true) => pieces.push((holder, Pending::ready(input))),
                    (Some(input), false) => gather.sent.push(self.group().start_send(input, owner)),
                    (None, true) => {
                        let piece = self.row(holder.elements.len())?;
                        let piece = self.group().start_recv(piece, holder.member);
                        pieces.push((holder, piece));
                    }
                    (None, false) => {}
                }
            }
            if owner == me {
                gather.owned = Some((param, pieces));
            }
        }
        Ok(gather)
    }

    /// The result for the matrix that this rank owns in a round, if there is one.
    fn transform(&mut self, Gather { sent, owned }: Gather<'_>) -> Result<Option<Matrix>> {
        let mut result = None;
        if let Some((param, pieces)) = owned {
            let shape = [param.global_shape()[0], param.global_shape()[1]];
            let mut matrix = Matrix::blank(self.sharding.mesh.device(), DType::F32, shape)?;
            for (holder, piece) in pieces {
                let piece = self.sharding.wait(piece)?;
                for (in_piece, in_matrix) in holder.runs() {
                    kernels::copy(
                        matrix.view_mut().slice(in_matrix)?,
                        piece.view().slice(in_piece)?,
                    )?;
                }
            }
            let matrix = self.rule.transform(param, matrix)?;
            let name = param.name();
            ensure!(
                matrix.shape() == shape,
                "it made {matrix:?} of {name:?}, which has shape {shape:?}"
            );
            result = Some(matrix);
        }
        self.wait_for(sent).map(|()| result)
    }

    fn start_scatter(&mut self, round: usize, result: Option<Matrix>) -> Result<Scatter<'a>> {
        let (me, mut scatter) = (self.owners.me(), Scatter::default());
        for (param, owner) in self.matrices(round) {
            for holder in holders(self.sharding, param, owner)? {
                if let Some(result) = result.as_ref().filter(|_| owner == me) {
                    let piece = self.piece_of(result.view(), &holder)?;
                    match holder.member == me {
                        true => scatter.results.push((param, Pending::ready(piece))),
                        false => scatter.sent.push(self.group().start_send(piece, holder.member)),
                    }
                } else if holder.member == me {
                    let piece = self.row(holder.elements.len())?;
                    scatter.results.push((param, self.group().start_recv(piece, owner)));
                }
            }
        }
        Ok(scatter)
    }

    fn apply(&mut self, Scatter { sent, results }: Scatter<'_>) -> Result<()> {
        for (param, result) in results {
            let result = self.sharding.wait(result)?;
            self.with_piece(param, |rule, piece| rule.apply(piece, result.view()))?;
        }
        self.wait_for(sent)
    }

    fn with_piece(
        &mut self,
        param: &Param,
        mut call: impl FnMut(&mut R, MatrixPiece<'_>) -> Result<()>,
    ) -> Result<()> {
        let (lr, step) = (self.state.lr(), self.state.steps()[param.index()]);
        self.update.shard_with(param, &mut |shard| {
            let (range, offset) = (shard.pieces[0].range.clone(), shard.pieces[0].offset);
            let slots = self.state.slots(&shard, R::SLOTS.len())?.iter_mut();
            let slots = slots.map(|slot| slot.view_mut().slice(range.clone()));
            let piece = MatrixPiece {
                param,
                offset,
                slots: slots.collect::<Result<Vec<ViewMut<'_>>>>()?,
                weights: shard.weights.slice(range.clone())?,
                gradient: shard.gradient.slice(range)?,
                gradient_scale: shard.gradient_scale,
                lr,
                step,
            };
            call(self.rule, piece)
        })
    }

    fn piece_of(&self, matrix: View<'_>, holder: &Holder) -> Result<Matrix> {
        let mut piece = self.row(holder.elements.len())?;
        for (in_piece, in_matrix) in holder.runs() {
            kernels::copy(piece.view_mut().slice(in_piece)?, matrix.slice(in_matrix)?)?;
        }
        Ok(piece)
    }

    fn row(&self, len: usize) -> Result<Matrix> {
        Matrix::blank(self.sharding.mesh.device(), DType::F32, [1, len])
    }

    fn wait_for(&self, sent: Vec<Transfer>) -> Result<()> {
        sent.into_iter().try_for_each(|transfer| self.sharding.wait(transfer).map(drop))
    }

    fn group(&self) -> &'a Group {
        self.owners.group.as_ref().expect("a rank that is alone has nobody to send to")
    }
}

impl<R> fmt::Debug for WholeMatrix<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WholeMatrix").field("state", &self.state).finish_non_exhaustive()
    }
}
