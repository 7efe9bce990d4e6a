//! Runs that outlive the loss of a replica, and end as if nothing had happened.
//!
//! Each *replica* is a job of its own, with a whole copy of the model and the optimizer. A *coordinator* outside all
//! ranks says which replicas are the *members* of a step. They share out one global batch, sum their gradients over a
//! *link*, and vote. The step is *committed* on all of them, or is made again by those that are left. A replica that
//! comes back is *healed* from another's memory, and catches up by applying the gradients of the steps since.
//!
//! ```standalone_crate
//! use devicemesh::checkpoint::State;
//! use devicemesh::data::{Sampler, SamplerConfig};
//! use devicemesh::elastic::Elastic;
//! use devicemesh::model::{Init, Units};
//! use devicemesh::optim::{Sgd, SgdConfig};
//! use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Optimizer, launch};
//!
//! fn main() -> launch::Exit {
//!     // Three replicas of two ranks each fit a point to the mean of the numbers below 12.
//!     launch::run_elastic(3, 2, |world| {
//!         let (mesh, mut units) = (DeviceMesh::new("cpu", [world.size()], ["shard"])?, Units::new());
//!         let unit = units.add_unit("point");
//!         let point = units.add_param(unit, "point", [1], Init::Constant(0.0));
//!         let model = Hsdp::new(&mesh, units, HsdpConfig::default().divide_by_count())?;
//!         let mut optimizer = Sgd::new(&model, 0.5, SgdConfig::default())?;
//!         let mut sampler = Sampler::new(&mesh, 12, 12, SamplerConfig::default())?;
//!
//!         let mut elastic = Elastic::join(&model, || Ok::<_, devicemesh::Error>(0..20))?;
//!         while let Some(attempt) = elastic.begin(State::of(&model).optimizer(&mut optimizer).sampler(&mut sampler))? {
//!             for samples in attempt.microbatches(&sampler.next_batch().indices) {
//!                 model.count_samples(samples.len())?;
//!                 model.backward(unit, |params, grads| {
//!                     let at = params.array::<ndarray::Ix1>(point)?[0];
//!                     grads.add_to_array::<ndarray::Ix1>(point)?[0] += samples.iter().map(|&x| at - x as f32).sum::<f32>();
//!                     Ok(())
//!                 })?;
//!             }
//!             if attempt.commit([])?.is_some() {
//!                 optimizer.step(&model)?;
//!             }
//!         }
//!         elastic.once(|| model.read(point).map(|mean| assert!((mean[0] - 5.5).abs() < 1e-4)))?;
//!         Ok(elastic.finish()?)
//!     })
//! }
//! ```

mod attempt;
mod begin;
mod chores;
mod connection;
mod guarded;
mod healing;
mod link;
mod parcel;
mod ranks;
mod serving;
mod session;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use self::attempt::Attempt;
use self::attempt::Rewind;
use self::healing::Healing;
use self::link::Links;
use self::ranks::Ranks;
use self::serving::Serving;
use self::session::{Session, Task};
use crate::checkpoint::{self, Checkpoints};
use crate::clock::Deadline;
use crate::error::{Error, Result};
use crate::model::{DataParallel, Engine};
#[doc(hidden)]
pub use crate::quorum::Coordinator;
use crate::quorum::protocol::Id;
use crate::quorum::wire::Chore;

/// One rank's part in an elastic run. All ranks of a replica make each call; the [module](self) has an example.
pub struct Elastic {
    engine: Engine,
    ranks: Ranks,
    links: Links,
    session: Session,
    state: Held,
    /// The steps that this replica's state has made, and those that the run is to make.
    steps: Range<u64>,
    /// The replicas that this one heals.
    serving: Vec<Serving>,
    /// What undoes the last attempt, unless that was committed.
    rewind: Option<Rewind>,
    /// The program's own values that came with the state, until the next attempt takes them.
    values: BTreeMap<String, String>,
    last_chore: Chore,
    /// Whether this replica has failed at that chore. If the program goes on, the others may too.
    has_failed_chore: bool,
    /// How many steps this replica has been a member of.
    commits: u64,
    rescue: Option<Rescue>,
}

/// What a replica has of the run's state.
enum Held {
    Nothing,
    /// An earlier state, and the steps since are arriving.
    Copy(Healing),
    /// All of it, unless the coordinator has since had the replica take another id.
    Current(Id),
}

/// Where the state goes if the run cannot go on.
struct Rescue {
    checkpoints: Checkpoints,
    is_preempted: Arc<AtomicBool>,
    /// The step at which this replica last saved there, or took over the state.
    saved: Option<u64>,
}

impl Elastic {
    /// Joins the run whose coordinator `DEVICEMESH_COORDINATOR` names. With none, this job is the only replica.
    ///
    /// `found` runs on one replica, if the run is new. It loads the first weights or a checkpoint, and returns the steps
    /// that are done and the steps that the run is to have: `0..1000`, or `300..1000` after a resume. All other replicas
    /// get that state in their first [`begin`](Self::begin).
    ///
    /// The model needs all ranks of the job, and a config with `divide_by_count` or a `divisor`.
    pub fn join<E: From<Error>>(
        model: &dyn DataParallel,
        found: impl FnOnce() -> Result<Range<u64>, E>,
    ) -> Result<Self, E> {
        let (engine, world) = (model.engine().clone(), model.mesh().world());
        engine.make_elastic()?;
        let ranks = Ranks::new(world)?;
        let session = Session::start(&ranks)?;
        let (links, serving, rewind, values, last_chore, rescue) = Default::default();
        let (state, steps) = (Held::Nothing, 0..0);
        let mut elastic = Self {
            engine,
            ranks,
            links,
            session,
            state,
            steps,
            serving,
            rewind,
            values,
            last_chore,
            has_failed_chore: false,
            commits: 0,
            rescue,
        };

        let deadline = Deadline::after(world.timeout());
        let briefing = loop {
            match elastic.briefing(&deadline)? {
                briefing if matches!(briefing.task, Task::Wait) => {}
                briefing => break briefing,
            }
        };
        if let Task::Load = briefing.task {
            (elastic.steps, elastic.state) = (found()?, Held::Current(briefing.id));
            elastic.session.loaded(elastic.steps.start);
        }
        checkpoint::set_guard(&elastic.engine, elastic.session.guard(world.timeout()));
        Ok(elastic)
    }

    /// Has [`begin`](Self::begin) save its state here when too few replicas are left, and when a scheduler's signal
    /// comes, as [`Preemption`](crate::checkpoint::Preemption) describes. A replica that gets the signal then leaves the
    /// run with the error that says so, and any others go on.
    pub fn save_to(&mut self, checkpoints: &Checkpoints) -> Result<()> {
        let is_preempted = checkpoint::catch_signals(self.ranks.world())?;
        let saved = matches!(self.state, Held::Current(_)).then_some(self.steps.start);
        self.rescue = Some(Rescue { checkpoints: checkpoints.clone(), is_preempted, saved });
        Ok(())
    }

    /// How many replicas the run has at full strength.
    pub fn replicas(&self) -> usize {
        self.session.terms.replicas
    }
}

impl fmt::Debug for Elastic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Elastic").field("steps", &self.steps).finish_non_exhaustive()
    }
}
