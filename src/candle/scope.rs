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

use super::blueprint::{Id, Plan};
use super::node::node;
use super::{Trainer, bridge};
use crate::device::{View, ViewMut, kernels};
use crate::model::{BufferId, DataParallel, Param, ParamId, Params, Write};

pub(super) struct Scope {
    pub trainer: Trainer,
    pub plan: Arc<Plan>,
    lent: Mutex<Option<Params>>,
    notes: Mutex<Notes>,
}

/// The values with which a run found its buffers, so that it can be repeated.
pub(super) type Found = HashMap<String, Tensor>;

#[derive(Default)]
struct Notes {
    /// For each parameter, the nodes that may yet add to its gradient.
    awaited: HashMap<ParamId, usize>,
    written: HashSet<ParamId>,
    ready: HashSet<ParamId>,
    buffers: Vec<(BufferId, Tensor)>,
    found: Found,
    copied_a_matrix: bool,
}

/// A parameter of a scope.
#[derive(Clone)]
pub(super) struct Handle {
    pub scope: Arc<Scope>,
    param: ParamId,
    pub shape: Shape,
}

/// What one of our layers gets from a builder, which need not be ours.
#[derive(Clone)]
pub(super) enum Weight {
    Lent(Handle),
    Owned(Tensor),
}

thread_local! {
    /// `Some` while a handle is wanted. A `VarBuilder` can return nothing but tensors.
    static WANTED: RefCell<Option<Option<Handle>>> = const { RefCell::new(None) };
}

impl Weight {
    pub fn of(builder: &VarBuilder<'_>, shape: (usize, usize), init: Init) -> Result<Self> {
        WANTED.set(Some(None));
        let tensor = builder.get_with_hints(shape, "weight", init);
        WANTED.take().flatten().map_or(tensor.map(Self::Owned), |handle| Ok(Self::Lent(handle)))
    }
}

impl Scope {
    pub fn new(trainer: &Trainer, plan: &Arc<Plan>, lent: Params, found: Found) -> Arc<Self> {
        let (trainer, plan) = (trainer.clone(), Arc::clone(plan));
        let notes = Mutex::new(Notes { found, ..Notes::default() });
        Arc::new(Self { trainer, plan, lent: Mutex::new(Some(lent)), notes })
    }

    pub fn builder(self: &Arc<Self>) -> VarBuilder<'static> {
        let lender = Lender { scope: Arc::clone(self), made: Mutex::default() };
        VarBuilder::from_backend(
            Box::new(lender),
            self.trainer.dtype(),
            self.trainer.device().clone(),
        )
    }

    /// Returns the weights to the strategy, or gives them to this scope again.
    pub fn set_lent(&self, lent: Option<Params>) {
        *self.lent.lock() = lent;
    }

    pub fn copied_a_matrix(&self) -> bool {
        self.notes.lock().copied_a_matrix
    }

    pub fn found(&self) -> Found {
        self.notes.lock().found.clone()
    }

    /// The variables that stand for the buffers.
    pub fn buffers(&self) -> Vec<Tensor> {
        self.notes.lock().buffers.iter().map(|(_, variable)| variable.clone()).collect()
    }

    /// Keeps what the module has done to its buffers.
    pub fn store_buffers(&self) -> Result<()> {
        for (id, values) in &self.notes.lock().buffers {
            bridge::read(values, |values| {
                Ok(self.model().buffer(*id)?.view_mut().copy_from(&values)?)
            })?;
        }
        Ok(())
    }

    /// The block's own trainable parameters that have had no gradient.
    pub fn unwritten(&self) -> Vec<&str> {
        let notes = self.notes.lock();
        let wanting = |param: &&Param| {
            self.plan.entries.contains_key(param.name()) && !notes.written.contains(&param.id())
        };
        self.trainable().filter(wanting).map(Param::name).collect()
    }

    /// Ends the block's backward.
    pub fn finish(&self) -> Result<()> {
        let notes = self.notes.lock();
        let mut rest = self.trainable().map(Param::id).filter(|param| !notes.ready.contains(param));
        Ok(rest.try_for_each(|param| self.model().gradient_ready(param))?)
    }

    fn trainable(&self) -> impl Iterator<Item = &Param> {
        self.plan
            .units
            .iter()
            .rev()
            .flat_map(|unit| self.model().units().trainable_of(unit.index()))
    }

    fn model(&self) -> &dyn DataParallel {
        self.trainer.model()
    }
}

impl Handle {
    pub fn read<T>(&self, read: impl FnOnce(View<'_>) -> Result<T>) -> Result<T> {
        let Some(lent) = &*self.scope.lent.lock() else {
            bail!(
                "a layer of block {:?} was used after the block had run; its weights are gone",
                self.scope.plan.name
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
    pub fn announce(&self) -> Result<Option<&Tensor>> {
        let wanted = !self.scope.trainer.evaluates
            && self.scope.model().units().param(self.param)?.is_trainable();
        *self.scope.notes.lock().awaited.entry(self.param).or_default() += usize::from(wanted);
        Ok(wanted.then(|| self.scope.trainer.anchor()))
    }

    pub fn write(&self, write: impl FnOnce(ViewMut<'_>, Write) -> Result<()>) -> Result<()> {
        let (scope, model) = (&*self.scope, self.scope.model());
        scope.trainer.expect_in_backward_of(scope)?;
        let mut gradient = model.gradient(self.param)?;
        let (memory, mode) = gradient.overwrite()?;
        write(memory, mode)?;
        drop(gradient);

        let notes = &mut *scope.notes.lock();
        let awaited = notes.awaited.entry(self.param).or_default();
        *awaited = awaited.saturating_sub(1);
        notes.written.insert(self.param);
        let leaves_early = scope.plan.is_whole && model.engine().takes_any_order();
        if leaves_early && *awaited == 0 && notes.ready.insert(self.param) {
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
        self.scope.notes.lock().copied_a_matrix |= self.shape.rank() > 1;
        let Some(anchor) = self.announce()?.cloned() else { return self.copy() };
        let (storage, shape) =
            (self.read(|values| bridge::copy_of(anchor.device(), values))?, self.shape.clone());
        node([&anchor; 2], storage, shape.dims(), move |_, gradient| {
            self.add(gradient).map(|()| None)
        })
    }
}

/// What is behind the builder that a constructor gets.
struct Lender {
    scope: Arc<Scope>,
    /// A tied weight is copied once. These refer to the scope, so it cannot hold them.
    made: Mutex<HashMap<String, Tensor>>,
}

impl SimpleBackend for Lender {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let scope = &self.scope;
        let Some(entry) = scope.plan.entries.get(name).filter(|entry| entry.shape == shape) else {
            bail!(
                "the constructor of block {:?} asks for {name:?} of shape {:?}, and did not at first",
                scope.plan.name,
                shape.dims()
            )
        };
        let handle = |param| Handle { scope: Arc::clone(scope), param, shape: shape.clone() };
        if let (Id::Param(param), true) = (entry.id, WANTED.with_borrow(Option::is_some)) {
            WANTED.set(Some(Some(handle(param))));
            return Ok(scope.trainer.anchor().detach());
        }
        let mut made = self.made.lock();
        if !made.contains_key(name) {
            let tensor = match entry.id {
                Id::Param(param) => handle(param).hooked()?,
                Id::Buffer(id) => {
                    let now = bridge::copy_of(device, scope.model().buffer(id)?.view())?;
                    let notes = &mut *scope.notes.lock();
                    let values =
                        notes.found.entry(name.into()).or_insert(bridge::tensor(now, shape.dims()));
                    // A module that makes a `Var` of this shares its memory.
                    let variable = Var::from_tensor(&values.to_dtype(dtype)?)?.into_inner();
                    notes.buffers.push((id, variable.clone()));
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
