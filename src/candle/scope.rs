//! The weights of one run of a block, and the way of their gradients back to the strategy.
//!
//! # The life of a weight
//!
//! A candle tensor owns its memory, so a stock module gets a *copy*, with a hook for its gradient. A
//! clone that someone keeps is only a stale copy. Our own layers get a *handle*, and look their weight
//! up in the lent unit each time; once that has gone back, they fail.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::Init;
use candle_nn::var_builder::{SimpleBackend, VarBuilder};
use parking_lot::Mutex;

use super::blueprint::{BlockSpec, Source};
use super::node::node;
use super::{Trainer, bridge};
use crate::device::{View, ViewMut, kernels};
use crate::model::{BufferId, DataParallel, Param, ParamId, Params, Write};

pub(super) struct Scope {
    pub trainer: Trainer,
    pub spec: Arc<BlockSpec>,
    lent: Mutex<Option<Params>>,
    state: Mutex<ScopeState>,
}

/// The values with which a run found its buffers, so that it can be repeated.
pub(super) type BufferSnapshot = HashMap<String, Tensor>;

#[derive(Default)]
struct ScopeState {
    /// For each parameter, the nodes that may yet add to its gradient.
    awaited: HashMap<ParamId, usize>,
    written: HashSet<ParamId>,
    ready: HashSet<ParamId>,
    buffers: Vec<(BufferId, Tensor)>,
    found: BufferSnapshot,
    copied_a_matrix: bool,
}

/// A parameter of a scope.
#[derive(Clone)]
pub(super) struct ParamRef {
    pub scope: Arc<Scope>,
    param: ParamId,
    pub shape: Shape,
}

/// What one of our layers gets from a builder, which need not be ours.
#[derive(Clone)]
pub(super) enum Weight {
    Lent(ParamRef),
    Owned(Tensor),
}

thread_local! {
    /// `Some` while a handle is wanted. A `VarBuilder` can return nothing but tensors.
    static WANTED: RefCell<Option<Option<ParamRef>>> = const { RefCell::new(None) };
}

impl Weight {
    pub fn of(builder: &VarBuilder<'_>, shape: (usize, usize), init: Init) -> Result<Self> {
        WANTED.set(Some(None));
        let tensor = builder.get_with_hints(shape, "weight", init);
        WANTED.take().flatten().map_or(tensor.map(Self::Owned), |handle| Ok(Self::Lent(handle)))
    }
}

impl Scope {
    pub fn new(
        trainer: &Trainer,
        spec: &Arc<BlockSpec>,
        lent: Params,
        found: BufferSnapshot,
    ) -> Arc<Self> {
        let (trainer, spec) = (trainer.clone(), Arc::clone(spec));
        let state = Mutex::new(ScopeState { found, ..ScopeState::default() });
        Arc::new(Self { trainer, spec, lent: Mutex::new(Some(lent)), state })
    }

    pub fn builder(self: &Arc<Self>) -> VarBuilder<'static> {
        let backend = ScopeBackend { scope: Arc::clone(self), made: Mutex::default() };
        VarBuilder::from_backend(
            Box::new(backend),
            self.trainer.dtype(),
            self.trainer.device().clone(),
        )
    }

    /// Returns the weights to the strategy, or gives them to this scope again.
    pub fn set_lent(&self, lent: Option<Params>) {
        *self.lent.lock() = lent;
    }

    pub fn copied_a_matrix(&self) -> bool {
        self.state.lock().copied_a_matrix
    }

    pub fn found(&self) -> BufferSnapshot {
        self.state.lock().found.clone()
    }

    /// The variables that stand for the buffers.
    pub fn buffers(&self) -> Vec<Tensor> {
        self.state.lock().buffers.iter().map(|(_, variable)| variable.clone()).collect()
    }

    /// Keeps what the module has done to its buffers.
    pub fn store_buffers(&self) -> Result<()> {
        for (id, values) in &self.state.lock().buffers {
            bridge::read(values, |values| {
                Ok(self.model().buffer(*id)?.view_mut().copy_from(&values)?)
            })?;
        }
        Ok(())
    }

    /// The block's own trainable parameters that have had no gradient.
    pub fn unwritten(&self) -> Vec<&str> {
        let state = self.state.lock();
        let wanting = |param: &&Param| {
            self.spec.tensors.contains_key(param.name()) && !state.written.contains(&param.id())
        };
        self.trainable().filter(wanting).map(Param::name).collect()
    }

    /// Ends the block's backward.
    pub fn finish(&self) -> Result<()> {
        let state = self.state.lock();
        let mut rest = self.trainable().map(Param::id).filter(|param| !state.ready.contains(param));
        Ok(rest.try_for_each(|param| self.model().gradient_ready(param))?)
    }

    fn trainable(&self) -> impl Iterator<Item = &Param> {
        self.spec
            .units
            .iter()
            .rev()
            .flat_map(|unit| self.model().units().trainable_of(unit.index()))
    }

    fn model(&self) -> &dyn DataParallel {
        self.trainer.model()
    }
}

impl ParamRef {
    pub fn read<T>(&self, read: impl FnOnce(View<'_>) -> Result<T>) -> Result<T> {
        let Some(lent) = &*self.scope.lent.lock() else {
            bail!(
                "a layer of block {:?} was used after the block had run; its weights are gone",
                self.scope.spec.name
            )
        };
        read(lent.get(self.param)?)
    }

    /// A copy with no history.
    pub fn copy(&self) -> Result<Tensor> {
        let storage = self.read(|values| bridge::copy_of(self.scope.trainer.device(), values))?;
        Ok(bridge::tensor(storage, self.shape.dims()))
    }

    /// Announces a node that will [add to the gradient](Self::write), if one is wanted. That node needs
    /// the variable that is returned.
    pub fn register_use(&self) -> Result<Option<&Tensor>> {
        let wanted = !self.scope.trainer.evaluates
            && self.scope.model().units().param(self.param)?.is_trainable();
        *self.scope.state.lock().awaited.entry(self.param).or_default() += usize::from(wanted);
        Ok(wanted.then(|| self.scope.trainer.anchor()))
    }

    pub fn write(&self, write: impl FnOnce(ViewMut<'_>, Write) -> Result<()>) -> Result<()> {
        let (scope, model) = (&*self.scope, self.scope.model());
        scope.trainer.expect_in_backward_of(scope)?;
        let mut gradient = model.gradient(self.param)?;
        let (memory, mode) = gradient.overwrite()?;
        write(memory, mode)?;
        drop(gradient);

        let state = &mut *scope.state.lock();
        let awaited = state.awaited.entry(self.param).or_default();
        *awaited = awaited.saturating_sub(1);
        state.written.insert(self.param);
        let leaves_early = scope.spec.is_whole && model.engine().takes_any_order();
        if leaves_early && *awaited == 0 && state.ready.insert(self.param) {
            model.gradient_ready(self.param)?;
        }
        Ok(())
    }

    pub fn add(&self, gradient: &Tensor) -> Result<()> {
        let add = |sum: ViewMut<'_>, mode, term: View<'_>| {
            if mode == Write::Fill { kernels::copy(sum, term) } else { kernels::add(sum, term) }
        };
        bridge::read(gradient, |term| self.write(|sum, mode| Ok(add(sum, mode, term)?)))
    }

    /// A copy whose gradient comes back here.
    fn hooked(self) -> Result<Tensor> {
        self.scope.state.lock().copied_a_matrix |= self.shape.rank() > 1;
        let Some(anchor) = self.register_use()?.cloned() else { return self.copy() };
        let (storage, shape) =
            (self.read(|values| bridge::copy_of(anchor.device(), values))?, self.shape.clone());
        node([&anchor; 2], storage, shape.dims(), move |_, gradient| {
            self.add(gradient).map(|()| None)
        })
    }
}

/// What is behind the builder that a constructor gets.
struct ScopeBackend {
    scope: Arc<Scope>,
    /// A tied weight is copied once. These refer to the scope, so it cannot hold them.
    made: Mutex<HashMap<String, Tensor>>,
}

impl SimpleBackend for ScopeBackend {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let scope = &self.scope;
        let Some(entry) = scope.spec.tensors.get(name).filter(|entry| entry.shape == shape) else {
            bail!(
                "the constructor of block {:?} asks for {name:?} of shape {:?}, and did not at first",
                scope.spec.name,
                shape.dims()
            )
        };
        let handle = |param| ParamRef { scope: Arc::clone(scope), param, shape: shape.clone() };
        if let (Source::Param(param), true) = (entry.source, WANTED.with_borrow(Option::is_some)) {
            WANTED.set(Some(Some(handle(param))));
            return Ok(scope.trainer.anchor().detach());
        }
        let mut made = self.made.lock();
        if !made.contains_key(name) {
            let tensor = match entry.source {
                Source::Param(param) => handle(param).hooked()?,
                Source::Buffer(id) => {
                    let now = bridge::copy_of(device, scope.model().buffer(id)?.view())?;
                    let state = &mut *scope.state.lock();
                    let values =
                        state.found.entry(name.into()).or_insert(bridge::tensor(now, shape.dims()));
                    // A module that makes a `Var` of this shares its memory.
                    let variable = Var::from_tensor(&values.to_dtype(dtype)?)?.into_inner();
                    state.buffers.push((id, variable.clone()));
                    variable
                }
            };
            made.insert(name.into(), tensor);
        }
        made[name].to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("{name:?} is asked for without its shape, which devicemesh needs")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}
