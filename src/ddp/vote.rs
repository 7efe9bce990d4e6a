//! Telling ranks that have run out of data what the others do next.
//!
//! Before each reduction of the buckets, and before each step, all ranks sum a tiny vector in the
//! background. Ranks with data vote in it and never read it. Those that have joined only read it.

use crate::comm::{Call, Group, Kind, ModelTag, Pending, ReduceOp};
use crate::device::{Buffer, DType};
use crate::error::Result;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Next {
    /// Reduce the buckets, after discarding any earlier sums.
    Reduce,
    /// Reduce them, on top of the earlier sums.
    Accumulate,
    Step,
}

const ALL: [Next; 3] = [Next::Reduce, Next::Accumulate, Next::Step];

pub(super) struct JoinVote {
    group: Group,
    /// Gone only once the job has failed.
    votes: Option<Pending<Buffer>>,
}

impl JoinVote {
    pub fn new(group: &Group) -> Result<Self> {
        let votes = Buffer::zeros(group.device(), DType::U8, ALL.len())?;
        Ok(Self { group: group.clone(), votes: Some(Pending::ready(votes)) })
    }

    pub fn announce(&mut self, next: Next, tag: ModelTag) -> Result<()> {
        self.vote(Some(next), tag)
    }

    /// What the ranks with data do next, if there are any.
    pub fn listen(&mut self, tag: ModelTag) -> Result<Option<Next>> {
        self.vote(None, tag)?;
        let votes = self.take()?;
        let counts = votes.to_vec::<u8>();
        self.votes = Some(Pending::ready(votes));
        Ok(ALL.into_iter().zip(counts?).find(|&(_, count)| count > 0).map(|(next, _)| next))
    }

    fn vote(&mut self, vote: Option<Next>, tag: ModelTag) -> Result<()> {
        let mut votes = self.take()?;
        votes.copy_from(&ALL.map(|next| u8::from(Some(next) == vote)))?;
        self.votes = Some(self.group.start(Pending::ready(votes), move |channel, votes| {
            channel.run(
                Call::in_place(Kind::AllReduce(ReduceOp::Max), votes.view_mut())
                    .of_unit("join vote")
                    .of_model(tag),
            )
        }));
        Ok(())
    }

    fn take(&mut self) -> Result<Buffer> {
        match self.votes.take() {
            Some(votes) => votes.wait(),
            None => Err(self.group.world().abort("its join vote was lost")),
        }
    }
}
