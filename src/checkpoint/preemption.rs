//! Agreeing on the step at which to save and leave.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::SIGTERM;

use super::background;
use crate::comm::ReduceOp;
use crate::error::{Error, Result};
use crate::mesh::DeviceMesh;

/// Turns the SIGTERM that a scheduler sends ahead of pre-emption into an answer that all ranks share.
///
/// Ranks get the signal at different moments, or not at all, and a save needs them all at one step.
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
    /// All ranks of `mesh` call it. From then on SIGTERM no longer ends this process, and
    /// `devicemesh run` allows the job its timeout to end, in place of 5 seconds.
    pub fn watch(mesh: &DeviceMesh) -> Result<Self> {
        let signalled = Arc::default();
        signal_hook::flag::register(SIGTERM, Arc::clone(&signalled))
            .map_err(|cause| Error::system("catch SIGTERM", cause))?;
        mesh.world().expect_preemption()?;
        Ok(Self {
            signalled,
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
}
