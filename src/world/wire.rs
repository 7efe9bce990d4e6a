//! The messages between a rank and the coordinator.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::flight_recorder::RecentCalls;
use super::host::Whereabouts;
use super::rank_list::RankList;
use super::service::ServiceId;
use crate::error::{Error, Result, error};
use crate::net::Token;

/// How to reach the coordinator of this attempt at the job.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub address: SocketAddr,
    /// Further addresses of rank 0's host, to try if the first does not lead to the coordinator.
    pub other_ips: Vec<IpAddr>,
    /// The token that rank 0 has drawn, if the job was given none.
    pub token: Option<Token>,
    /// A number that tells jobs apart, in the names of their debug sockets.
    pub job: u64,
    pub first_rank: Whereabouts,
}

impl Invitation {
    /// For a coordinator that listens on all addresses, on the host whose store was reached at `ip`. If
    /// the host does not have that address, something in between may pass on the store's port alone.
    pub fn direct_to(&mut self, ip: IpAddr) {
        self.address.set_ip(ip);
        if ip.is_loopback() || self.other_ips.contains(&ip) {
            self.other_ips.clear();
        }
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        let others = self.other_ips.iter().map(|&ip| SocketAddr::new(ip, self.address.port()));
        [self.address].into_iter().chain(others).collect()
    }
}

/// A rank's first message.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub rank: usize,
    pub size: usize,
    pub whereabouts: Whereabouts,
}

/// A rank's request to swap notes with some others.
#[derive(Serialize, Deserialize)]
pub(super) struct Meeting {
    pub key: MeetingKey,
    pub note: Vec<u8>,
}

/// What all members of a meeting must ask for.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct MeetingKey {
    pub members: RankList,
    /// Completes "rank 3 tried to ...".
    pub purpose: String,
    pub recipients: Recipients,
    pub context: Context,
}

/// A rank is in at most one meeting of each context. A number names the model that the context belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Context {
    /// The program's own order of calls. Only here is it an error for ranks to be in different meetings.
    Main,
    /// Asking for a [`Turn`](super::Turn).
    Turn(u32),
    Background(u32),
}

/// Which members of a meeting get the notes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Recipients {
    All,
    First,
}

/// The members' notes in order, as runs of equal ones. Most meetings have one or two runs at any size.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Notes(Vec<(usize, Vec<u8>)>);

impl Notes {
    pub fn of(notes: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let mut runs = Vec::new();
        for note in notes {
            match runs.last_mut() {
                Some((len, last)) if *last == note => *len += 1,
                _ => runs.push((1, note)),
            }
        }
        Self(runs)
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().flat_map(|(len, note)| std::iter::repeat_n(note.as_slice(), *len))
    }
}

/// A rank's answer to a status poll.
#[derive(Serialize, Deserialize)]
pub(super) struct Status {
    pub recent_calls: RecentCalls,
    /// The answer to a service's question, if there was one and it concerns this rank.
    pub for_service: Option<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToCoordinator {
    Meet(Meeting),
    Fail(Error),
    Goodbye,
    /// For the server of a service.
    Service(ServiceId, Vec<u8>),
    /// The sender has waited this long in this call, or else in its meeting, and gives up.
    Stuck(Option<String>, Duration),
    /// Asks where all ranks are.
    AskForStallReport,
    Status(Status),
    Ping,
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromCoordinator {
    Met(Context, Notes),
    Failed(Error),
    /// These ranks have said goodbye.
    Left(RankList),
    /// For the client of a service.
    Service(ServiceId, Vec<u8>),
    /// Asks where the rank is, and may bring a service's question.
    StatusPoll {
        question: Option<(ServiceId, Vec<u8>)>,
    },
    Report(String),
    Pong,
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|cause| error!(System, "cannot encode a message: {cause}"))
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| {
        error!(Mismatch, "cannot read a peer's message ({cause}); do all ranks run one program?")
    })
}

#[test]
fn damaged_messages_cause_no_panic_and_take_little_memory() {
    use super::flight_recorder::CallRecord;
    use crate::net::fuzz;

    let (cause, record) = (
        error!(Timeout, "late").blaming(1),
        CallRecord { awaited: vec![1], ..CallRecord::default() },
    );
    fuzz::messages(&[Hello {
        rank: 1,
        size: 2,
        whereabouts: Whereabouts { host: "b".into(), pid: 7 },
    }]);
    let members = RankList::of([0, 1]);
    let (recipients, context) = (Recipients::All, Context::Turn(1));
    let key = MeetingKey { members, purpose: "meet".into(), recipients, context };
    let recent_calls = RecentCalls { open: vec![record.clone()], finished: vec![record; 2] };
    fuzz::messages(&[
        ToCoordinator::Meet(Meeting { key, note: vec![1, 2] }),
        ToCoordinator::Fail(cause.clone()),
        ToCoordinator::Service(ServiceId(1), vec![3, 4]),
        ToCoordinator::Stuck(Some("barrier".into()), Duration::MAX),
        ToCoordinator::Status(Status { recent_calls, for_service: Some(vec![5]) }),
    ]);
    fuzz::messages(&[
        FromCoordinator::Met(context, Notes::of([vec![1], vec![]])),
        FromCoordinator::Failed(cause),
        FromCoordinator::StatusPoll { question: Some((ServiceId(0), vec![6])) },
        FromCoordinator::Left(RankList::of([3])),
    ]);
}
