//! The one error type. Its text says what was asked, what was found and what to do.

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The result of any call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for code that must tell failures apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, or the order of calls, is wrong. The call did nothing, and the job can go on.
    Invalid,
    /// A launcher's variable is missing or malformed.
    Environment,
    /// The device or feature that was asked for is not to be had here.
    Unavailable,
    /// A buffer does not fit in the device's memory.
    OutOfMemory,
    /// Ranks disagree about a mesh, a model or a collective.
    Mismatch,
    /// A rank died, failed, or left while others needed it.
    RankFailed,
    /// A wait passed its deadline.
    Timeout,
    /// The launcher was told to stop the job.
    Interrupted,
    /// The operating system or a driver refused a call.
    System,
    /// A checkpoint or a file of weights is missing or damaged, or does not fit the model.
    BadFile,
    /// The program's own code failed; see [`Error::other`].
    Other,
    /// The run was pre-empted before its end; see
    /// [`Preemption::unfinished`](crate::checkpoint::Preemption::unfinished).
    Preempted,
}

/// A failure, as a sentence with a [kind](Error::kind).
///
/// It is cheap to clone and travels between ranks, so every survivor of a failed job reports the
/// same first cause. `Debug` prints the sentence too, which is what `main` shows for an `Err`.
///
/// ```
/// let error = devicemesh::DeviceMesh::new("cpu", [2, 4], ["replicate", "shard"]).unwrap_err();
/// assert_eq!(error.kind(), devicemesh::ErrorKind::Invalid);
/// assert!(error.to_string().starts_with("mesh [2, 4] needs 8 ranks, but this job has 1"));
/// ```
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    rank: Option<usize>,
    message: Arc<str>,
}

impl Error {
    /// A failure of your own, to return from a unit's closure, an optimizer or a hook.
    ///
    /// ```
    /// let error = "four".parse::<u32>().map_err(devicemesh::Error::other).unwrap_err();
    /// assert_eq!(error.kind(), devicemesh::ErrorKind::Other);
    /// ```
    pub fn other(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Other, message)
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string().into();
        Self { kind, rank: None, message }
    }

    /// A refusal by the operating system; `action` completes "cannot ...". It names the limits that may
    /// be behind the `cause`.
    pub(crate) fn system(action: impl fmt::Display, cause: impl Into<std::io::Error>) -> Self {
        let cause = crate::os::limits::explain(&cause.into());
        Self::new(ErrorKind::System, format_args!("cannot {action}: {cause}"))
    }

    pub(crate) fn blaming(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The same failure in other words.
    pub(crate) fn reworded(&self, message: impl fmt::Display) -> Self {
        Self { rank: self.rank, ..Self::new(self.kind, message) }
    }

    /// The class of this failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The rank that died, failed or was waited for, if the failure has one.
    pub fn rank(&self) -> Option<usize> {
        self.rank
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`ErrorKind::Invalid`] error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!(Invalid, $($message)+));
        }
    };
}

pub(crate) use {ensure, error};

/// Ranks as messages name them: `rank 2`, or `ranks 0, 1, 4-7`.
pub(crate) struct Ranks<'a>(pub &'a [usize]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&numbered("rank", self.0))
    }
}

/// A noun with ascending numbers, in which runs are shortened.
pub(crate) fn numbered(noun: &str, numbers: &[usize]) -> String {
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [only] => format!("{only}"),
        [first, second] => format!("{first}, {second}"),
        _ => format!("{}-{}", run[0], run[run.len() - 1]),
    });
    format!(
        "{noun}{} {}",
        if numbers.len() == 1 { "" } else { "s" },
        Vec::from_iter(runs).join(", ")
    )
}

/// Says who did what, joining ranks that did the same: `ranks 0, 1 passed A, rank 2 passed B`.
pub(crate) fn who_did_what(deeds: impl IntoIterator<Item = (usize, String)>) -> String {
    let clauses =
        ranks_by_value(deeds).into_iter().map(|(deed, ranks)| format!("{} {deed}", Ranks(&ranks)));
    clauses.collect::<Vec<_>>().join(", ")
}

/// Each distinct value with the ranks that have it, in the order in which the values first appear.
pub(crate) fn ranks_by_value<T: Clone + Eq + Hash>(
    values: impl IntoIterator<Item = (usize, T)>,
) -> Vec<(T, Vec<usize>)> {
    let (mut camps, mut places) = (Vec::new(), HashMap::new());
    for (rank, value) in values {
        let place = *places.entry(value).or_insert_with_key(|value| {
            camps.push((value.clone(), Vec::new()));
            camps.len() - 1
        });
        camps[place].1.push(rank);
    }
    camps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_did_the_same_are_named_together() {
        let deeds = (0..8).map(|rank| (rank, if rank == 2 { "left" } else { "stayed" }.into()));
        assert_eq!(who_did_what(deeds), "ranks 0, 1, 3-7 stayed, rank 2 left");
    }
}
