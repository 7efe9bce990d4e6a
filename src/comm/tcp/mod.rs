//! The transport between hosts.
//!
//! Two members have one connection, made when they first need it. A collective begins with a *header*
//! from each member to each other, and goes on in *rounds* of sends and receives. Its *routes* have one
//! member of a host act for the others, so that little crosses between hosts.

mod acceptor;
mod collective;
mod connections;
mod routes;
mod transfer;

use self::connections::Connections;
use self::routes::Routes;
use super::active_call::ActiveCall;
use super::call::{Call, Kind};
use super::members::Members;
use super::transport::Transport;
use super::wire_type::with_wire_type;
use crate::device::{DType, Device, Pool};
use crate::error::Result;
use crate::world::{Network, World};

pub(super) struct Tcp {
    connections: Connections,
    routes: Routes,
    transfers: transfer::Pairs,
    scratch: collective::Scratch,
    widened: Pool,
}

impl Tcp {
    pub fn connect(
        world: &World,
        network: Network,
        members: &Members,
        purpose: &str,
    ) -> Result<Self> {
        // In a job on a single host, relaying saves nothing, so each member counts as a host.
        let apart = !world.hosts().contains(&1);
        let hosts =
            members.ranks.iter().map(|&rank| if apart { rank } else { world.hosts()[rank] });
        Ok(Self {
            connections: Connections::new(world, network, members, purpose)?,
            routes: Routes::new(hosts.collect(), members.me),
            transfers: transfer::Pairs::new(members.ranks.len()),
            scratch: collective::Scratch::default(),
            widened: Pool::new(&Device::CPU),
        })
    }
}

impl Transport for Tcp {
    fn run(&mut self, active: &ActiveCall<'_>, call: Call<'_>) -> Result<()> {
        let Self { connections, routes, transfers, scratch, widened } = self;
        if let Kind::Transfer { to, from } = call.kind {
            return transfers.run(connections, active, call, to, from);
        }
        transfers.expect_none_begun(active)?;
        connections.agree(active)?;
        // A partial sum of 16-bit floats must travel as `f32`, at twice the size. That pays only if
        // it replaces at least four terms.
        let widens = matches!(active.signature.dtype, DType::BF16 | DType::F16)
            && call.kind.op().is_some_and(|op| !op.keeps_partial_results(active.signature.dtype))
            && routes.block >= 4;
        let dtype = if widens { DType::F32 } else { active.signature.dtype };
        with_wire_type(Call { wire: widens.then_some(dtype), ..call }, widened, |call| {
            collective::Collective { connections, routes, active, dtype }.run(call, scratch)
        })
    }
}
