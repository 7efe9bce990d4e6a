//! What a block's module sees while it is built and run: its weights, its buffers and its dropout keys.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::Init;
use candle_nn::var_builder::{SimpleBackend, VarBuilder};
use parking_lot::Mutex;

use super::blueprint::{BlockSpec, Source};
use super::weight::ParamRef;
use super::{Trainer, bridge};
use crate::device::{self, View};
use crate::model::{BufferId, DataParallel, Param, ParamId, Params};

/// The state of one computation of a block. A block that is recomputed gets a second scope.
pub(super) struct Scope {
    pub trainer: Trainer,
    pub spec: Arc<BlockSpec>,
    /// The block's weights, during its forward and its backward.
    lent: Mutex<Option<Params>>,
    state: Mutex<ScopeState>,
}

/// What a block must be given again, besides its inputs and weights, to repeat its result.
#[derive(Clone, Default)]
pub(super) struct Replay {
    /// The buffers' values before the block changed them, by name.
    buffers: HashMap<String, Tensor>,
    /// The key of each dropout mask, in the order of use.
    dropout_keys: Vec<u64>,
}

#[derive(Default)]
struct ScopeState {
    replay: Replay,
    /// How many of the replay's dropout keys this scope has used.
    masks_drawn: usize,
    /// The variables that stand for the buffers.
    buffers: Vec<(BufferId, Tensor)>,
    /// For each parameter, how many nodes have yet to write to its gradient.
    writes_due: HashMap<ParamId, usize>,
    written: HashSet<ParamId>,
    marked_ready: HashSet<ParamId>,
    copies: MatrixCopies,
}

/// Which copies of weight matrices a block's graph holds. Stock modules make them.
#[derive(Clone, Copy, Default)]
pub(super) struct MatrixCopies {
    pub any: bool,
    /// Whether one is an `f32` copy of a matrix that is stored in `bf16`.
    pub widened: bool,
}

thread_local! {
    /// Set by a scope's builder whenever it is asked `contains_tensor`; see [`Scope::behind`].
    static ASKED: RefCell<Option<(Weak<Scope>, String)>> = const { RefCell::new(None) };
}

impl Scope {
    pub fn new(trainer: &Trainer, spec: &Arc<BlockSpec>, replay: Replay) -> Arc<Self> {
        let state = Mutex::new(ScopeState { replay, ..ScopeState::default() });
        Arc::new(Self {
            trainer: trainer.clone(),
            spec: Arc::clone(spec),
            lent: Mutex::default(),
            state,
        })
    }

    /// The builder for the block's constructor.
    pub fn builder(self: &Arc<Self>) -> VarBuilder<'static> {
        let backend = ScopeBackend { scope: Arc::clone(self), tensors: Mutex::default() };
        VarBuilder::from_backend(
            Box::new(backend),
            self.trainer.dtype(),
            self.trainer.device().clone(),
        )
    }

    /// The scope that made `builder`, if one did, and the full name that `name` has there.
    ///
    /// A `VarBuilder` hides its backend and returns only tensors. So this asks it a harmless question, and
    /// our backend answers through a thread-local.
    pub fn behind(builder: &VarBuilder<'_>, name: &str) -> Option<(Arc<Self>, String)> {
        ASKED.set(None);
        builder.contains_tensor(name);
        let (scope, full_name) = ASKED.take()?;
        Some((scope.upgrade()?, full_name))
    }

    /// Lets the block's layers read the weights while `compute` runs.
    pub fn with_weights<T>(&self, weights: Params, compute: impl FnOnce() -> T) -> T {
        /// Gives the weights back even after a panic.
        struct GiveBack<'a>(&'a Mutex<Option<Params>>);

        impl Drop for GiveBack<'_> {
            fn drop(&mut self) {
                *self.0.lock() = None;
            }
        }

        *self.lent.lock() = Some(weights);
        let _give_back = GiveBack(&self.lent);
        compute()
    }

    pub fn read<T>(&self, param: ParamId, read: impl FnOnce(View<'_>) -> Result<T>) -> Result<T> {
        let Some(lent) = &*self.lent.lock() else {
            bail!(
                "a layer of block {:?} was used after the block had run; its weights are gone",
                self.spec.name
            )
        };
        read(lent.get(param)?)
    }

    /// The parameter or buffer of this name, which the constructor must have asked the blueprint for.
    pub fn source_of(&self, name: &str, shape: &Shape) -> Result<Source> {
        match self.spec.tensors.get(name) {
            Some(tensor) if tensor.shape == *shape => Ok(tensor.source),
            _ => bail!(
                "the constructor of block {:?} asks for {name:?} of shape {:?}, and did not when the block was added",
                self.spec.name,
                shape.dims()
            ),
        }
    }

    pub fn note_copied_matrix(&self, widened: bool) {
        let copies = &mut self.state.lock().copies;
        copies.any = true;
        copies.widened |= widened;
    }

    pub fn matrix_copies(&self) -> MatrixCopies {
        self.state.lock().copies
    }

    pub fn replay(&self) -> Replay {
        self.state.lock().replay.clone()
    }

    /// The key of the next dropout mask: a new one from `draw`, or the earlier one if the block is recomputed.
    pub fn dropout_key(&self, draw: impl FnOnce() -> Result<u64>) -> Result<u64> {
        let ScopeState { replay, masks_drawn, .. } = &mut *self.state.lock();
        if *masks_drawn == replay.dropout_keys.len() {
            replay.dropout_keys.push(draw()?);
        }
        *masks_drawn += 1;
        Ok(replay.dropout_keys[*masks_drawn - 1])
    }

    /// The variables that stand for the buffers.
    pub fn buffers(&self) -> Vec<Tensor> {
        self.state.lock().buffers.iter().map(|(_, variable)| variable.clone()).collect()
    }

    /// Writes the buffers back to the model, with any changes that the module has made.
    pub fn store_buffers(&self) -> Result<()> {
        for (id, values) in &self.state.lock().buffers {
            bridge::read(values, |values| {
                Ok(self.model().buffer(*id)?.view_mut().copy_from(&values)?)
            })?;
        }
        Ok(())
    }

    /// Counts one more node that will write to a parameter's gradient.
    pub fn expect_write(&self, param: ParamId) {
        *self.state.lock().writes_due.entry(param).or_default() += 1;
    }

    /// Notes that a node has written to a parameter's gradient. In a whole model, the last write marks the
    /// gradient ready, so that its reduction overlaps the rest of backward.
    pub fn note_write(&self, param: ParamId) -> Result<()> {
        let state = &mut *self.state.lock();
        let due = state.writes_due.entry(param).or_default();
        *due = due.saturating_sub(1);
        state.written.insert(param);
        let may_be_early = self.spec.is_whole && self.trainer.engine().takes_any_order();
        if may_be_early && *due == 0 && state.marked_ready.insert(param) {
            self.model().gradient_ready(param)?;
        }
        Ok(())
    }

    /// The names of the block's trainable parameters that have had no gradient.
    pub fn unwritten(&self) -> Vec<&str> {
        let state = self.state.lock();
        let is_unwritten = |param: &&Param| {
            self.spec.tensors.contains_key(param.name()) && !state.written.contains(&param.id())
        };
        self.spec.trainable(self.model()).filter(is_unwritten).map(Param::name).collect()
    }

    /// Marks ready each gradient of the block's units that is not marked yet.
    pub fn finish_backward(&self) -> Result<()> {
        let state = self.state.lock();
        for param in self.spec.trainable(self.model()) {
            if !state.marked_ready.contains(&param.id()) {
                self.model().gradient_ready(param.id())?;
            }
        }
        Ok(())
    }

    /// A copy of a buffer, as a variable. A module's `Var::from_tensor` of it then shares its memory.
    fn buffer(&self, id: BufferId, name: &str, shape: &Shape, dtype: DType) -> Result<Tensor> {
        let state = &mut *self.state.lock();
        if !state.replay.buffers.contains_key(name) {
            let buffer = self.model().buffer(id)?;
            let copy = bridge::copy_as(self.trainer.device(), buffer.view(), device::DType::F32)?;
            state.replay.buffers.insert(name.into(), bridge::tensor(copy, shape.dims()));
        }
        let variable = Var::from_tensor(&state.replay.buffers[name].to_dtype(dtype)?)?.into_inner();
        state.buffers.push((id, variable.clone()));
        Ok(variable)
    }

    fn model(&self) -> &dyn DataParallel {
        self.trainer.model()
    }
}

/// The backend of the builder that a constructor gets from a trainer.
struct ScopeBackend {
    scope: Arc<Scope>,
    /// The tensors handed out so far, so that a tied weight is copied only once. Their hooks own the
    /// scope, so keeping them in the scope would leak it.
    tensors: Mutex<HashMap<String, Tensor>>,
}

impl SimpleBackend for ScopeBackend {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, _: &Device) -> Result<Tensor> {
        let scope = &self.scope;
        let source = scope.source_of(name, &shape)?;
        // Training writes buffers back, so a half-precision copy would round them for good. Evaluation
        // does not, and there stock batch norm needs its statistics in the type of its input.
        let stays_f32 = matches!(source, Source::Buffer(_))
            && matches!(dtype, DType::BF16 | DType::F16)
            && scope.trainer.is_training;
        let dtype = if stays_f32 { DType::F32 } else { dtype };
        let mut tensors = self.tensors.lock();
        if !tensors.contains_key(name) {
            let tensor = match source {
                Source::Param(param) if scope.model().units().param(param)?.is_left_out => {
                    ParamRef::new(Arc::clone(scope), param)?.zeros_in_its_place()?
                }
                Source::Param(param) => {
                    ParamRef::new(Arc::clone(scope), param)?.copy_with_hook()?
                }
                Source::Buffer(id) => scope.buffer(id, name, &shape, dtype)?,
            };
            tensors.insert(name.into(), tensor);
        }
        tensors[name].to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("{name:?} is asked for without its shape, which devicemesh needs")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        ASKED.set(Some((Arc::downgrade(&self.scope), name.into())));
        false
    }
}
