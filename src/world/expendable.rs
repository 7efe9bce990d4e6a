//! A second job in a rank's process, whose failure does not end the rank's own.
//!
//! The same rank of each replica of an elastic run makes one such job for each epoch. It has its own coordinator, in
//! its first member, so groups, transports and checks work in it as in any job.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::coordinator::Coordinator;
use super::env::{CpuBackend, RankInfo};
use super::state::{MakeService, WorldState};
use super::wire::Invitation;
use super::{CoordinatorClient, World};
use crate::error::{Result, error};
use crate::net::Token;

/// An expendable job that this rank has yet to join.
pub(crate) struct Expendable {
    state: WorldState,
    /// Where this rank listens.
    ip: IpAddr,
    token: Token,
}

impl Expendable {
    /// This is to be `rank` of `size`. It records its spans with those of `parent`. All ranks are about to come, and
    /// may take `timeout` for that. A host that is silent for half as long fails the job.
    pub fn new(
        parent: &World,
        [rank, size]: [usize; 2],
        (ip, token): (IpAddr, Token),
        timeout: Duration,
        services: &[MakeService],
    ) -> Self {
        let (local_rank, local_size) = (Some(parent.local_rank()), Some(parent.local_size()));
        let mut state = WorldState::new(
            RankInfo { rank, size, local_rank, local_size },
            timeout,
            None,
            services,
        );
        state.client.make_expendable();
        state.inherited_services = parent.state.services.clone();
        Self { state, ip, token }
    }

    pub fn client(&self) -> &Arc<CoordinatorClient> {
        &self.state.client
    }

    /// Starts the coordinator. Rank 0 calls this, and gets the invitation to all ranks.
    pub fn host(&mut self) -> Result<Invitation> {
        let WorldState { place, timeout, .. } = self.state;
        let coordinator =
            Coordinator::start(self.ip, place.size, self.token, timeout, self.state.servers())?;
        Ok(self.state.coordinator.get_mut().insert(Arc::new(coordinator)).invitation())
    }

    /// Returns once all ranks have come. `first_host` is the address at which this rank has reached rank 0.
    pub fn join(mut self, mut invitation: Invitation, first_host: IpAddr) -> Result<World> {
        invitation.direct_to(first_host);
        let joined =
            self.state.connect(&invitation, self.ip, self.token, CpuBackend::without_mpi()?);
        joined
            .and_then(|()| self.state.finish_joining())
            .map_err(|cause| self.state.client.fail(cause))?;
        Ok(World::of(Arc::new(self.state)))
    }
}

impl CoordinatorClient {
    /// Ends an expendable job at once, and with no goodbye, which a frozen rank would hold up.
    pub fn dissolve(&self) {
        self.fail(error!(RankFailed, "the epoch has ended"));
        self.hang_up();
    }
}
