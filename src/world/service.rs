//! How a higher layer uses the coordinator, which need not know what for.
//!
//! A *service* has a client in each rank and a server in the coordinator. They exchange messages of
//! their own over the rank's connection. They also take part in what concerns all ranks: joining,
//! the status poll of a stalled job, and leaving.

use std::any::Any;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::stall_report::Wait;
use crate::error::{Error, Result, error};

/// A service's index in the list of the job's services, which is the same on all ranks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ServiceId(pub(super) usize);

/// The clients of one rank's services, in the order of their ids.
pub(super) type Services = Vec<Arc<dyn ServiceClient>>;

/// The side of a service that each rank has.
pub(crate) trait ServiceClient: Any + Send + Sync {
    /// Makes the coordinator's side. It is called on rank 0 alone.
    fn server(&self) -> Box<dyn ServiceServer>;

    /// Runs on each rank before any rank runs [`after_join`](Self::after_join).
    fn before_join(&self) -> Result<()> {
        Ok(())
    }

    /// Runs once all ranks have joined. The hosts are numbered from 0, which is rank 0's.
    fn after_join(&self, _this_host: usize) -> Result<()> {
        Ok(())
    }

    /// Takes a message from the server, and must not wait. An error fails the job.
    fn receive(&self, _message: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Sends whatever it has held back, because the job has stalled or this rank is about to end.
    fn send_pending(&self) {}

    /// Answers the question of a [`Fault::NeedsAnswers`], if it concerns this rank.
    fn answer(&self, _question: &[u8]) -> Option<Vec<u8>> {
        None
    }

    /// Waits until nothing that this rank has sent can still turn out to be a fault.
    fn settle(&self) -> Result<()> {
        Ok(())
    }

    /// The last chance to send something.
    fn before_goodbye(&self) {}
}

/// The side of a service that runs on the coordinator's thread. No method may wait.
pub(crate) trait ServiceServer: Send {
    fn receive(&mut self, rank: usize, message: &[u8]) -> Response;

    /// `rank` has said goodbye.
    fn rank_left(&mut self, _rank: usize) -> Response {
        Response::default()
    }

    /// Whether it still gets messages once the job has failed.
    fn outlives_failure(&self) -> bool {
        false
    }

    /// Which ranks it knows to wait for which, for the report on a stall.
    fn waits(&self) -> Vec<Wait> {
        Vec::new()
    }

    /// Advice to add to a timeout in which the ranks wait for each other in a circle.
    fn deadlock_advice(&self) -> Option<&'static str> {
        None
    }

    /// The error for the first [`Fault::NeedsAnswers`] that it returned, given each rank's answer.
    fn explain(&self, _answers: &[(usize, &[u8])]) -> Error {
        error!(Mismatch, "the ranks disagree")
    }
}

/// What a server has the coordinator do.
#[derive(Default)]
pub(crate) struct Response {
    /// Each with the rank that is to get it.
    pub messages: Vec<(usize, Vec<u8>)>,
    pub fault: Option<Fault>,
}

/// A reason to fail the job.
pub(crate) enum Fault {
    Known(Error),
    /// To put it into words, the server needs the ranks' answers to this question.
    NeedsAnswers {
        question: Vec<u8>,
    },
}
