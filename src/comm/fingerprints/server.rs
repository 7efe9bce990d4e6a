//! The checker as a service of the coordinator: its messages and its faults, as bytes.

use std::collections::HashMap;

use super::checker::{CheckFailure, Checker, CollectiveFault};
use super::messages::{GroupId, ToChecker, Unmatched};
use crate::error::{Error, Result, error};
use crate::world::service::{Fault, Response, ServiceServer};
use crate::world::{Wait, wire};

pub(crate) struct CheckerService {
    checker: Checker,
    job_size: usize,
    /// The first fault for which the ranks have been asked to list their calls.
    unexplained: Option<(GroupId, CollectiveFault)>,
}

impl CheckerService {
    pub fn new(job_size: usize) -> Self {
        Self { checker: Checker::new(job_size), job_size, unexplained: None }
    }

    fn handle(&mut self, rank: usize, message: &[u8]) -> Result<(), CheckFailure> {
        match wire::decode(message).map_err(CheckFailure::Known)? {
            ToChecker::OpenGroup(id, name, ranks) => {
                let ranks = ranks.expand_from(rank, self.job_size).map_err(CheckFailure::Known)?;
                self.checker.open(id, name, ranks);
                Ok(())
            }
            ToChecker::Reports(reports) => self.checker.report(rank, reports),
            ToChecker::Blocked => self.checker.rank_is_blocked(rank),
        }
    }

    fn respond(&mut self, checked: Result<(), CheckFailure>) -> Response {
        let encode = || -> Result<Response> {
            let fault = match checked {
                Ok(()) => None,
                Err(CheckFailure::Known(cause)) => Some(Fault::Known(cause)),
                Err(CheckFailure::InCollectives(group, fault)) => {
                    self.unexplained.get_or_insert((group, fault));
                    Some(Fault::NeedsAnswers { question: wire::encode(&group)? })
                }
            };
            let notices = self.checker.take_notices().into_iter();
            let messages = notices.map(|(rank, notice)| Ok((rank, wire::encode(&notice)?)));
            Ok(Response { messages: messages.collect::<Result<_>>()?, fault })
        };
        encode().unwrap_or_else(|cause| Response {
            messages: Vec::new(),
            fault: Some(Fault::Known(cause)),
        })
    }
}

impl ServiceServer for CheckerService {
    fn receive(&mut self, rank: usize, message: &[u8]) -> Response {
        let checked = self.handle(rank, message);
        self.respond(checked)
    }

    fn rank_left(&mut self, rank: usize) -> Response {
        let checked = self.checker.leave(rank);
        self.respond(checked)
    }

    fn waits(&self) -> Vec<Wait> {
        self.checker.waits()
    }

    fn deadlock_advice(&self) -> Option<&'static str> {
        let advice = "on GPUs, ranks must also call different groups in the same order";
        self.checker.is_in_use().then_some(advice)
    }

    fn explain(&self, answers: &[(usize, &[u8])]) -> Error {
        let Some((group, fault)) = &self.unexplained else {
            return error!(Mismatch, "the ranks' calls differ");
        };
        let decode = |&(rank, answer): &(usize, &[u8])| Some((rank, wire::decode(answer).ok()?));
        let listed = HashMap::<usize, Unmatched>::from_iter(answers.iter().filter_map(decode));
        self.checker.explain(*group, fault, |rank| listed.get(&rank))
    }
}
