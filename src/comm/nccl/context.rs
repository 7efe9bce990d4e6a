//! What a rank's NCCL groups share: the world communicator, the order of launches, the watchdog.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaStream;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::api::Api;
use super::communicators::{Comm, Communicators, Task};
use super::gpu_claim::GpuClaim;
use super::launch_order;
use super::watchdog::Watchdog;
use crate::comm::Origin;
use crate::comm::fingerprints::Fingerprints;
use crate::comm::members::Members;
use crate::device::cuda::{CollectiveCheck, Gpu};
use crate::device::suggest_cpu;
use crate::error::Result;
use crate::world::{InFlight, World};

/// The context lasts as long as the world, and so do its communicators: ranks drop a group at
/// different times, but must end its communicator together.
pub(super) struct NcclContext {
    pub comms: Arc<Communicators>,
    pub watchdog: Watchdog,
    pub fingerprints: Arc<Fingerprints>,
    pub in_flight: Arc<InFlight>,
    /// Held during a launch, so that the launches of all groups have one order.
    pub launching: Mutex<()>,
    /// The stream of all groups, if the user has told NCCL not to order launches across streams.
    shared_stream: Option<Arc<CudaStream>>,
    everyone: OnceCell<Comm>,
    /// The ranks with which this one shares a communicator.
    peers: Mutex<BTreeSet<usize>>,
    timeout: Duration,
}

impl NcclContext {
    pub fn of(world: &World, gpu: &'static Gpu) -> Result<Arc<Self>> {
        world.resource(|| {
            let (client, ordered) = (world.client(), launch_order::request());
            let comms = Arc::new(Communicators::new(
                Api::get().map_err(suggest_cpu)?,
                gpu,
                Arc::clone(client),
                world.local_size(),
            ));
            let shared_stream = (!ordered).then(|| gpu.high_priority_stream()).transpose()?;
            let fingerprints = Fingerprints::of(world);
            // The results of an expendable job are checked by its user, and its failure must spoil no other read.
            if !client.is_expendable() {
                gpu.add_collective_check(Arc::<Fingerprints>::clone(&fingerprints));
            }
            Ok(Self {
                watchdog: Watchdog::start(&comms, &fingerprints)?,
                fingerprints,
                in_flight: Arc::clone(world.in_flight()),
                comms,
                launching: Mutex::default(),
                shared_stream,
                everyone: OnceCell::new(),
                peers: Mutex::default(),
                timeout: world.default_timeout(),
            })
        })
    }

    pub fn stream_for_group(&self) -> Result<Arc<CudaStream>> {
        self.shared_stream.clone().map_or_else(|| self.comms.gpu.high_priority_stream(), Ok)
    }

    pub fn communicator(
        &self,
        world: &World,
        members: &Members,
        purpose: &str,
        origin: Origin,
    ) -> Result<Comm> {
        let what = format!("the making of group {:?}", members.name);
        let task = Task { what: &what, timeout: members.timeout };
        let _order = self.launching.lock();
        match origin {
            Origin::Members => self.join(world, &members.ranks, members.me, purpose, task),
            Origin::World => {
                let (all, purpose) =
                    (Vec::from_iter(0..world.size()), "make the world's communicator");
                let parent = self
                    .everyone
                    .get_or_try_init(|| self.join(world, &all, world.rank(), purpose, task))?;
                self.comms.split(*parent, members.ranks[0], members.me, task)
            }
        }
    }

    fn join(
        &self,
        world: &World,
        ranks: &[usize],
        me: usize,
        purpose: &str,
        task: Task<'_>,
    ) -> Result<Comm> {
        let Communicators { api, gpu, client, .. } = &*self.comms;
        let check_and_draw_id = |claims: Vec<GpuClaim>| {
            GpuClaim::check(ranks.iter().copied().zip(claims)).map_err(suggest_cpu)?;
            api.unique_id()
        };
        let id = world.decide(ranks, purpose, &GpuClaim::at(&gpu.properties), check_and_draw_id)?;
        let id = id.map_err(|cause| client.fail(cause))?;
        self.peers.lock().extend(ranks);
        self.comms.join(&id, me, ranks.len(), task)
    }
}

/// This rank has said goodbye by now, so it has no call under way.
impl Drop for NcclContext {
    fn drop(&mut self) {
        let peers = Vec::from_iter(self.peers.lock().iter().copied());
        // Finalizing may wait for peers with no deadline, so it starts only once all peers have
        // said goodbye.
        let together = self.comms.client.await_goodbyes(&peers, self.timeout);
        self.watchdog.stop();
        if !together || self.comms.close(self.timeout).is_err() {
            self.comms.abort();
        }
    }
}

impl CollectiveCheck for Fingerprints {
    fn job_status(&self) -> Result<()> {
        self.check_job()
    }

    fn report(&self) {
        self.report_used();
    }

    fn confirm(&self) -> Result<()> {
        self.confirm_used()
    }
}
