//! Making an epoch's link: an expendable job of this rank and the same rank of each other member.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::guarded::Guarded;
use super::session::Session;
use crate::comm::{Group, Origin};
use crate::device::DeviceKind;
use crate::error::{Error, Result, error};
use crate::mesh::DeviceMesh;
use crate::model::Link;
use crate::net::frame;
use crate::quorum::wire::Key;
use crate::start::CHECKS;
use crate::world::{Expendable, World};

#[derive(Default)]
pub(super) struct Links {
    /// An epoch of one member has a key and no link.
    current: Option<(Key, Option<Link>)>,
    /// The threads that free earlier links.
    freeing: Vec<JoinHandle<()>>,
}

impl Links {
    pub fn key(&self) -> Option<Key> {
        self.current.as_ref().map(|(key, _)| *key)
    }

    pub fn link(&self) -> Option<&Link> {
        self.current.as_ref()?.1.as_ref()
    }

    /// Replaces the link by one in which this rank is at `place` among so many members. An error is that of the link.
    pub fn connect(
        &mut self,
        session: &Session,
        mesh: &DeviceMesh,
        key: Key,
        place: [usize; 2],
    ) -> Result<()> {
        self.dissolve();
        let open = |world: World| {
            let (world, members) =
                (world.with_timeout(mesh.world().timeout()), Vec::from_iter(0..place[1]));
            Group::open(
                &world,
                mesh.device(),
                "replicas".into(),
                members,
                "link the replicas",
                Origin::Members,
            )
            .map(Link)
        };
        let link = (place[1] > 1)
            .then(|| meet(session, mesh.world(), key, place).and_then(open))
            .transpose()?;
        self.current = Some((key, link));
        Ok(())
    }

    pub fn dissolve(&mut self) {
        let Some((_, Some(link))) = self.current.take() else { return };
        link.0.world().client().dissolve();
        self.freeing.retain(|thread| !thread.is_finished());
        // Unmapping a dead replica's memory takes long. A GPU's old communicator must be gone before the next is made.
        if link.0.device().kind() == DeviceKind::Cpu {
            self.freeing.extend(
                thread::Builder::new().name("devicemesh-unlink".into()).spawn(|| drop(link)),
            );
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        self.dissolve();
        self.freeing.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// Members come to an epoch at different times, as after a save. So all dial the first member, which invites them to
/// the job once they have all come. From then on, none has a reason to be slow.
fn meet(session: &Session, own: &World, key: Key, [place, members]: [usize; 2]) -> Result<World> {
    let (shared, patience) = (&session.shared, 2 * session.terms.deadline);
    let mut job =
        Expendable::new(own, [place, members], (session.ip, session.token), patience, CHECKS);
    shared.update(|known| {
        known.link = Some((key, Arc::clone(job.client())));
        known.dissolve_closed_link();
    });
    let lost = |member, cause: io::Error| Error::system("link the replicas", cause).blaming(member);
    if place > 0 {
        let stream =
            shared.dial(key, place, session.token, patience).map_err(|cause| cause.blaming(0))?;
        let host = stream.peer_addr().map_err(|cause| lost(0, cause))?.ip();
        let invitation =
            frame::receive(Guarded::new(stream, shared, key)).map_err(|cause| lost(0, cause))?;
        return job.join(invitation, host);
    }
    let accept = |member| {
        session
            .accept(key, member, own.timeout())?
            .ok_or_else(|| error!(RankFailed, "the epoch has ended"))
    };
    let streams = (1..members).map(accept).collect::<Result<Vec<_>>>()?;
    let invitation = job.host()?;
    for (member, stream) in (1..).zip(&streams) {
        frame::send(stream, &invitation).map_err(|cause| lost(member, cause))?;
    }
    let ip = if session.ip.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { session.ip };
    job.join(invitation, ip)
}
