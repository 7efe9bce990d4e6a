//! Agreeing on the step at which to save and leave.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::background;
use crate::comm::ReduceOp;
use crate::error::{Error, Result, error};
use crate::launch::preemption_signals;
use crate::mesh::DeviceMesh;
use crate::world::World;

/// Turns the SIGTERM that a scheduler sends ahead of pre-emption into an answer that all ranks share.
///
/// Ranks get the signal at different moments, or not at all, and a save needs them all at one step.
///
/// The other signals that the launcher passes on count too, except for Ctrl-C. Those are SIGHUP and
/// SIGQUIT, or what `--signals-to-handle` names.
///
/// ```
/// use devicemesh::{DeviceMesh, checkpoint::Preemption};
///
/// let preemption = Preemption::watch(&DeviceMesh::new("cpu", [1], ["shard"])?)?;
/// assert!(!preemption.is_due()?);
/// signal_hook::low_level::raise(signal_hook::consts::SIGTERM)?;
/// assert!(preemption.is_due()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Preemption {
    signalled: Arc<AtomicBool>,
    /// On the CPU, so that asking never waits for a GPU.
    mesh: DeviceMesh,
}

impl Preemption {
    /// All ranks of `mesh` call it. From then on those signals no longer end this process, and
    /// `devicemesh run` allows the job its timeout to end, in place of 5 seconds.
    pub fn watch(mesh: &DeviceMesh) -> Result<Self> {
        Ok(Self {
            signalled: catch_signals(mesh.world())?,
            mesh: DeviceMesh::subset(mesh.world(), "cpu", mesh.layout().clone())?,
        })
    }

    /// Whether any rank has had the signal. All ranks ask after the same steps, and get the same answer.
    /// Before it says yes, it waits for any save in the background.
    pub fn is_due(&self) -> Result<bool> {
        let mut due = [u8::from(self.signalled.load(Ordering::Relaxed))];
        for group in self.mesh.groups()? {
            group.all_reduce(&mut due, ReduceOp::Max)?;
        }
        if due == [1] {
            background::await_all(self.mesh.world())?;
        }
        Ok(due == [1])
    }

    /// The error for all ranks to return from [`launch::run`](crate::launch::run) once they have saved
    /// `step`, if steps are left. The program then says so, and exits with status 143. With status 0 a
    /// scheduler would take the run for finished, and neither start it again nor hold back what depends on it.
    ///
    /// ```
    /// use devicemesh::{ErrorKind, checkpoint::Preemption};
    ///
    /// let error = Preemption::unfinished(40);
    /// assert_eq!(error.kind(), ErrorKind::Preempted);
    /// assert_eq!(error.to_string(), "the run is unfinished: it was pre-empted after step 40");
    /// ```
    pub fn unfinished(step: u64) -> Error {
        error!(Preempted, "the run is unfinished: it was pre-empted after step {step}")
    }
}

/// Returns a flag that the signals of a pre-emption set, in place of ending this process.
pub(crate) fn catch_signals(world: &World) -> Result<Arc<AtomicBool>> {
    // The launcher hears first, so that it allows the time to every rank that catches a signal.
    world.expect_preemption()?;
    let signalled = Arc::default();
    for signal in preemption_signals() {
        signal_hook::flag::register(signal.as_raw(), Arc::clone(&signalled))
            .map_err(|cause| Error::system("catch the signals of a pre-emption", cause))?;
    }
    Ok(signalled)
}
