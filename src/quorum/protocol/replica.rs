//! A replica's side of the protocol.

use super::{Epoch, Id, Order, Outcome, Request, Standing};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Replica {
    pub id: Id,
    pub standing: Standing,
    pub duty: Duty,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Duty {
    Wait,
    Load,
    Heal,
    /// Make the epoch's next step, and vote.
    Train(Epoch),
    /// Too few replicas are left.
    Pause,
}

impl Replica {
    pub fn new(id: Id) -> Self {
        Self { id, standing: Standing::default(), duty: Duty::Wait }
    }

    /// The first request on each connection.
    pub fn hello(&mut self) -> Request {
        self.duty = Duty::Wait;
        Request::Hello(self.standing.clone())
    }

    /// Returns the reply, if the order needs one at once. Serving is left to the caller.
    pub fn hear(&mut self, order: Order) -> Option<Request> {
        match order {
            Order::Found => self.duty = Duty::Load,
            Order::Heal => self.duty = Duty::Heal,
            Order::Serve(_) => {}
            Order::Begin(epoch) => {
                let (number, is_vote_alone) = (epoch.number, epoch.kept_sum.is_some());
                (self.standing.seen, self.standing.vote, self.duty) =
                    (number, None, Duty::Train(epoch));
                return is_vote_alone.then(|| self.vote(number, true)).flatten();
            }
            Order::Commit { outcome, ends_epoch } => {
                match &mut self.duty {
                    Duty::Train(epoch) if !ends_epoch => epoch.base = outcome.clone(),
                    duty => *duty = Duty::Wait,
                }
                (self.standing.committed, self.standing.vote) = (Some(outcome), None);
            }
            Order::Abort => (self.standing.vote, self.duty) = (None, Duty::Wait),
            Order::Pause => self.duty = Duty::Pause,
            Order::Recall => return Some(self.hello()),
            Order::Stale => {
                *self = Self::new(self.id.wrapping_add(1));
                return Some(self.hello());
            }
        }
        None
    }

    /// The founder has the state after `step`.
    pub fn loaded(&mut self, step: u64) -> Option<Request> {
        (self.duty == Duty::Load).then(|| {
            self.standing.committed =
                Some(Outcome { step, sum: 0, epoch: 0, members: vec![self.id] });
            self.duty = Duty::Wait;
            Request::Loaded(step)
        })
    }

    /// Says whether this replica has the whole sum of a step that it made in epoch `number`, unless that has ended.
    pub fn vote(&mut self, number: u64, has_sum: bool) -> Option<Request> {
        let epoch = self.epoch().filter(|epoch| epoch.number == number)?.clone();
        if !has_sum {
            self.duty = Duty::Wait;
            return Some(Request::No { epoch: number });
        }
        let (step, sum) = (epoch.base.step + 1, epoch.kept_sum.unwrap_or(number));
        self.standing.vote = Some(Outcome { step, sum, epoch: number, members: epoch.members });
        self.standing.committed.get_or_insert(epoch.base);
        Some(Request::Yes { epoch: number })
    }

    /// The epoch in which it is to make a step now.
    pub fn epoch(&self) -> Option<&Epoch> {
        match &self.duty {
            Duty::Train(epoch) if self.standing.vote.is_none() => Some(epoch),
            _ => None,
        }
    }
}
