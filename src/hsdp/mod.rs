//! Hybrid sharded data parallelism: shard within a group, and replicate across groups.
//!
//! A unit's parameters lie flat, padded with zeros and cut into equal slices, one for each rank of the
//! shard group. To compute, the group all-gathers them. Their gradient is reduce-scattered over the
//! same group, and each slice is then all-reduced with the same slice of the other replicas.

mod config;
mod dims;
mod recycler;
mod reducer;

use std::fmt;

pub use self::config::{AfterForward, HsdpConfig};
use self::dims::Dims;
use self::reducer::ShardReducer;
use crate::error::Result;
use crate::mesh::{DeviceMesh, Dim};
use crate::model::{self, DataParallel, Engine, Keep, Policy, Sealed, Sharding, Units};

/// A model whose parameters, gradients and optimizer state are sharded over one dimension of a mesh
/// and replicated over the other. Clones are handles to the same model.
///
/// ```
/// use devicemesh::model::{Init, Units};
/// use devicemesh::optim::{Sgd, SgdConfig};
/// use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Optimizer};
///
/// let mut units = Units::new();
/// let unit = units.add_unit("point");
/// let point = units.add_param(unit, "point", [2], Init::Constant(0.0));
///
/// let mesh = DeviceMesh::new("cpu", [1, 1], ["replicate", "shard"])?;
/// let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
/// let mut optimizer = Sgd::new(&model, 1.0, SgdConfig::default())?;
/// model.backward(unit, |_, grads| {
///     let mut gradient = grads.add_to_array::<ndarray::Ix1>(point)?;
///     gradient += &ndarray::array![3.0, 4.0];
///     Ok(())
/// })?;
/// assert_eq!(model.clip_grad_norm(f32::INFINITY)?, 5.0);
/// optimizer.step(&model)?;
/// assert_eq!(model.read(point)?, ndarray::array![-3.0, -4.0].into_dyn());
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone)]
pub struct Hsdp {
    engine: Engine,
    config: HsdpConfig,
}

impl Hsdp {
    /// Builds this rank's shard of the model. All ranks of the mesh call it, and compare models.
    ///
    /// On a 2-D mesh the first dimension replicates and the second shards, unless their names say plainly the
    /// opposite, as `"shard"` or `"dp_shard"` for the first would. Names that only hint at it, as `"fsdp"` does,
    /// earn a warning through `tracing`. A 1-D mesh only shards, which is plain FSDP.
    ///
    /// The mesh may have further dimensions. One over which the model [spreads its tokens](crate::nn::ContextParallel) shards too.
    /// Those over which the model is split, or
    /// has stages, are left out of the model's [mesh](DataParallel::mesh).
    pub fn new(mesh: &DeviceMesh, units: Units, config: HsdpConfig) -> Result<Self> {
        Self::on(&Dims::new(mesh, &units, None)?, units, config)
    }

    /// As [`new`](Self::new), with no guess: `dim` shards, and the other dimension replicates.
    pub fn sharded_over(
        mesh: &DeviceMesh,
        dim: impl Dim,
        units: Units,
        config: HsdpConfig,
    ) -> Result<Self> {
        Self::on(&Dims::new(mesh, &units, Some(mesh.layout().dim_index(dim)?))?, units, config)
    }

    fn on(dims: &Dims, units: Units, config: HsdpConfig) -> Result<Self> {
        let (mesh, sharded) = (&dims.mesh, Vec::from_iter(dims.shard.iter().map(usize::to_string)));
        let strategy =
            format!("{}, sharded over dimension {}", config.describe(), sharded.join(" and "));
        let agreement = model::agree(mesh, units, config.shared, &strategy)?;
        let groups = dims.groups(config.shard_optimizer_over_replicas)?;
        let sharding = Sharding::new(mesh, &agreement, groups);
        let keep = match config.after_forward {
            AfterForward::Reshard => Keep::Nothing,
            AfterForward::Keep => Keep::UntilBackward,
        };
        let policy = Policy { prefetch: config.prefetch, keep, takes_any_order: false };
        let reducer = ShardReducer::new(&sharding);
        Ok(Self { engine: Engine::new(sharding, &agreement, policy, reducer)?, config })
    }
}

impl Sealed for Hsdp {
    fn engine(&self) -> &Engine {
        &self.engine
    }
}

impl DataParallel for Hsdp {}

impl fmt::Debug for Hsdp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hsdp")
            .field("mesh", self.mesh())
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
