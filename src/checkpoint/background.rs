//! Writing a snapshot while training goes on.
//!
//! The thread that writes has CPU groups and meetings of its own, so it needs nothing from the training thread, not
//! even to commit.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::memory::TensorFile;
use super::peers::Peers;
use super::slices::Snapshot;
use crate::comm::{Group, Origin};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::model::Engine;
use crate::os::process::Process;
use crate::world::{Postponed, World};

/// A save that goes on in the background; see [`Checkpoints::start_save`](super::Checkpoints::start_save).
/// Dropping this does not stop it.
#[must_use = "`wait` tells whether the save has succeeded"]
pub struct Saving {
    step: u64,
    outcome: Arc<Outcome>,
}

/// A failure comes with its copy for the end of the job.
type Outcome = OnceCell<Result<PathBuf, (Error, Postponed)>>;

impl Saving {
    /// The step that is being saved.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// Whether [`wait`](Self::wait) would return at once. Ranks may get different answers, so make no collective
    /// depend on it.
    pub fn is_finished(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Returns the checkpoint's folder once that is durable. The result is the same on every rank, and ranks need
    /// not call this together.
    pub fn wait(self) -> Result<PathBuf> {
        self.outcome.wait().clone().map_err(|(cause, postponed)| {
            postponed.take();
            cause
        })
    }
}

impl fmt::Debug for Saving {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Saving(step {})", self.step)
    }
}

/// What a model keeps for its saves in the background.
#[derive(Default)]
pub(super) struct Background {
    thread: Option<(JoinHandle<Snapshot>, Process)>,
    /// The outcome of the last save in the background, until the next save of any kind.
    outcome: Option<Arc<Outcome>>,
    /// The last snapshot, whose memory the next snapshot takes.
    pub snapshot: Option<Snapshot>,
    /// Each of the model's groups that a save gathers over, with a CPU group of the same ranks.
    cpu_groups: Option<Vec<(Group, Group)>>,
}

/// The latest saves of all of a rank's models.
#[derive(Default)]
struct Latest(Mutex<Vec<Weak<Outcome>>>);

impl Background {
    /// Waits for the save that is under way, which keeps its own deadlines.
    pub fn finish(&mut self) {
        match self.thread.take() {
            Some((thread, process)) if process.is_current() => self.snapshot = thread.join().ok(),
            // A forked child does not have the thread.
            other => std::mem::forget(other),
        }
    }

    /// The last save's failure, unless `wait` has returned it on every rank. All ranks call this.
    pub fn take_failure(&mut self, peers: &Peers) -> Result<Option<Error>> {
        // A save has failed on all ranks or on none.
        let Some(Err((_, postponed))) = self.outcome.take().and_then(|it| it.get().cloned()) else {
            return Ok(None);
        };
        let all = peers.together("look at the last save", Ok(postponed.take()))?;
        Ok(all.into_iter().flatten().next())
    }

    /// Moves the `files` to the groups of the background, and returns the peers there. All ranks call this.
    pub fn connect(&mut self, engine: &Engine, files: &mut [TensorFile]) -> Result<Peers> {
        let (sharding, peers) = (engine.sharding(), Peers::of(engine.sharding()));
        let open = |group: &Group| {
            let name = format!("{} (saves)", group.name());
            let (ranks, purpose) = (group.ranks().into(), format!("make the group {name:?}"));
            let cpu_group =
                Group::open(&peers.world, &Device::CPU, name, ranks, &purpose, Origin::Members);
            cpu_group.map(|cpu_group| (group.clone(), cpu_group))
        };
        let cpu_groups = match &mut self.cpu_groups {
            Some(cpu_groups) => cpu_groups,
            none => {
                let groups = [
                    &sharding.groups.shard,
                    &sharding.groups.optimizer,
                    &sharding.tensor_group,
                    &sharding.pipeline_group,
                ];
                none.insert(groups.into_iter().flatten().map(open).collect::<Result<_>>()?)
            }
        };
        let cpu_group_of = |group: &Option<Group>| {
            cpu_groups
                .iter()
                .find(|(own, _)| Some(own) == group.as_ref())
                .map(|(_, cpu_group)| cpu_group.clone())
        };
        for section in files.iter_mut().flat_map(|file| &mut file.sections) {
            section.slice.group = cpu_group_of(&section.slice.group);
        }
        let world = peers.world.in_background(engine.number());
        let [tensor_group, pipeline_group] =
            [&peers.tensor_group, &peers.pipeline_group].map(cpu_group_of);
        Ok(Peers { world, tensor_group, pipeline_group, ..peers })
    }

    /// Has a new thread call `write`.
    pub fn start(
        &mut self,
        world: &World,
        step: u64,
        mut snapshot: Snapshot,
        write: impl FnOnce(&mut Snapshot) -> Result<PathBuf> + Send + 'static,
    ) -> Result<Saving> {
        let outcome = Arc::new(Outcome::new());
        let (end, in_flight) = (Arc::clone(&outcome), world.in_flight().begin());
        let client = Arc::clone(world.client());
        let work = move || {
            let panicked = |_| Err(client.fail_as_own_fault("panicked in a save"));
            let result =
                catch_unwind(AssertUnwindSafe(|| write(&mut snapshot))).unwrap_or_else(panicked);
            let _ = end.set(result.map_err(|cause| {
                let told_late = cause.reworded(format_args!("step {step} was not saved: {cause}"));
                (cause, in_flight.postpone(told_late))
            }));
            snapshot
        };
        let thread = thread::Builder::new().name("devicemesh-save".into()).spawn(work);
        // The other ranks' threads have started, and would wait for this one.
        let thread =
            thread.map_err(|cause| world.fail(Error::system("start a save's thread", cause)))?;
        self.thread = Some((thread, Process::current()));
        self.outcome = Some(Arc::clone(&outcome));

        let latest = world.resource(|| Ok(Latest::default()))?;
        let mut latest = latest.0.lock();
        latest.retain(|outcome| outcome.strong_count() > 0);
        latest.push(Arc::downgrade(&outcome));
        Ok(Saving { step, outcome })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Waits for the saves of all of this rank's models.
pub(super) fn await_all(world: &World) -> Result<()> {
    let latest = world.resource(|| Ok(Latest::default()))?.0.lock().clone();
    latest.iter().filter_map(Weak::upgrade).for_each(|outcome| _ = outcome.wait());
    Ok(())
}
