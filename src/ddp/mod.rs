//! Distributed data parallelism: every rank has the whole model, and gradients are summed in buckets.
//!
//! The *plan* groups a model's units into *buckets*, and cuts backward into *segments* at the same
//! places. When a segment ends, the *reducer* starts the all-reduce of its bucket, or hands the bucket to a
//! *hook*. The sum is made in the background while the next segment computes.

mod buckets;
mod config;
mod hook;
mod join;
mod layout;
mod packing;
mod plan;
mod reducer;
mod times;
mod vote;

use std::fmt;
use std::sync::Arc;

pub use self::config::DdpConfig;
pub use self::hook::{CommHook, Compress, Reduction};
use self::layout::BucketLayout;
pub use self::plan::{Bucket, BucketPlan, Segment};
use self::reducer::BucketReducer;
pub use self::times::BucketTimes;
use crate::comm::Group;
use crate::device::DType;
use crate::error::Result;
use crate::hash::stable_hash;
use crate::mesh::DeviceMesh;
use crate::model::{
    self, DataParallel, Engine, Groups, Keep, Policy, Sealed, Sharding, UnitId, Units,
};

/// A model that is replicated over all ranks of a mesh. Clones are handles to the same model.
///
/// Forward and reading do not communicate. So one rank may evaluate or read alone, and
/// ranks may enter different units, if each ends its backward with
/// [`finish_backward`](DataParallel::finish_backward).
///
/// ```
/// use devicemesh::model::Units;
/// use devicemesh::nn::Linear;
/// use devicemesh::{Ddp, DdpConfig, DeviceMesh};
///
/// let mut units = Units::new();
/// for name in ["first", "second", "third"] {
///     let unit = units.add_unit(name);
///     Linear::new(&mut units, unit, name, 512, 512);
/// }
/// let model = Ddp::new(&DeviceMesh::new("cpu", [1], ["dp"])?, units, DdpConfig::default())?;
/// let buckets = Vec::from_iter(model.plan().buckets().iter().map(|bucket| bucket.params().join(" ")));
/// assert_eq!(buckets, ["third.weight third.bias", "second.weight second.bias first.weight first.bias"]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone)]
pub struct Ddp {
    engine: Engine,
    layout: Arc<BucketLayout>,
    config: DdpConfig,
}

impl Ddp {
    /// Builds this rank's replica. All ranks of the mesh call it, compare models and settings, and
    /// start with the values of its first rank. The dimensions over which the model is split, or has
    /// stages, are left out of the model's [mesh](DataParallel::mesh).
    pub fn new(mesh: &DeviceMesh, units: Units, config: DdpConfig) -> Result<Self> {
        let plan = config.plan(&units)?;
        let mesh = &mesh.slice_or_alone(&model::data_dims(mesh, &units)?)?;
        let agreement = model::agree(mesh, units, config.shared, &config.describe())?;
        // A new one even on a 1-D mesh, so that ranks may run the backwards of two models in either order.
        let group = mesh.flatten(0..mesh.ndim())?.group(0)?.clone();
        tracing::debug!(rank = mesh.rank(), "the plan of DDP's buckets:\n{plan}");

        let replicate = Some(group.clone()).filter(|group| group.size() > 1);
        let sharding = Sharding::new(mesh, &agreement, Groups { replicate, ..Groups::default() });
        let layout = Arc::new(BucketLayout::new(&sharding, group, plan));
        let mut reducer = BucketReducer::new(&layout)?;
        if config.shared.reduce_dtype == DType::BF16 {
            reducer.buckets.hook = Some(Box::new(Compress::bf16()));
        }
        let policy = Policy { prefetch: 0, keep: Keep::TrainableCasts, takes_any_order: true };
        Ok(Self { engine: Engine::new(sharding, &agreement, policy, reducer)?, layout, config })
    }

    /// The model's own group, of all ranks of its mesh.
    pub fn group(&self) -> &Group {
        &self.layout.group
    }

    /// The buckets and segments.
    pub fn plan(&self) -> &BucketPlan {
        &self.layout.plan
    }

    /// The units of each segment, last segment of the model first. Code that differentiates several
    /// units at once should pass one of these to each [`backward`](DataParallel::backward).
    pub fn segments(&self) -> Vec<Vec<UnitId>> {
        let units =
            |segment: &Segment| segment.indices().map(|unit| self.units().unit_id(unit)).collect();
        self.plan().segments().iter().map(units).collect()
    }

    /// The times of each bucket in the last backward that has been waited for, as a step does.
    pub fn bucket_times(&self) -> Result<Vec<BucketTimes>> {
        self.engine.with_reducer(|reducer: &mut BucketReducer, _| {
            reducer.buckets.last.as_ref().map_or(Ok(Vec::new()), |last| last.read())
        })
    }

    /// Has `hook` reduce the buckets from now on. Set it between two steps; ranks compare its type at the
    /// next reduction.
    pub fn set_hook(&self, hook: impl CommHook + 'static) -> Result<()> {
        self.engine.compare_setting(stable_hash(std::any::type_name_of_val(&hook).as_bytes()))?;
        self.engine.with_reducer(|reducer: &mut BucketReducer, _| {
            reducer.buckets.hook = Some(Box::new(hook));
            Ok(())
        })
    }
}

impl Sealed for Ddp {
    fn engine(&self) -> &Engine {
        &self.engine
    }
}

impl DataParallel for Ddp {}

impl fmt::Debug for Ddp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ddp")
            .field("mesh", self.mesh())
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
