//! What a launcher tells a rank through its environment.

use std::env;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::error::{Result, error};

/// Set by our own launcher, which wants to hear the first cause of a failure.
pub(crate) const SUPERVISED: &str = "DEVICEMESH_SUPERVISED";

/// The largest job that a rank agrees to join.
pub(crate) const MAX_RANKS: usize = 16_384;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// A year: as good as no deadline, and safe to add to any instant.
pub(super) const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// Whether a launcher started this process.
pub(crate) fn launched() -> bool {
    variable("RANK").or(variable("WORLD_SIZE")).is_some()
}

/// The launcher that started this process and the place that it gave it, in words.
#[cfg(feature = "cli")]
pub(crate) fn describe_launcher() -> Result<String> {
    let Placement { rank, size, local_rank, local_size } = Placement::from_env()?;
    let timeout = timeout()?;
    if !launched() {
        return Ok(format!(
            "none, so a program is one rank or starts its own; timeout {timeout:?}"
        ));
    }
    let name = match () {
        () if supervised() => "devicemesh run",
        () if variable("TORCHELASTIC_RUN_ID").is_some() => "torchrun",
        () => "RANK and WORLD_SIZE",
    };
    if size > 1 {
        Rendezvous::from_env()?;
    }
    Ok(format!(
        "{name}: rank {rank} of {size}, and {local_rank} of {local_size} on this host; timeout {timeout:?}"
    ))
}

/// A rank's place in the job and on its host.
#[derive(Clone, Copy, Debug)]
pub(super) struct Placement {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
}

impl Placement {
    pub fn on_one_host(rank: usize, size: usize) -> Self {
        Self { rank, size, local_rank: rank, local_size: size }
    }

    pub fn from_env() -> Result<Self> {
        if !launched() {
            return Ok(Self::on_one_host(0, 1));
        }
        let size = required("WORLD_SIZE", 1..=MAX_RANKS)?;
        let rank = required("RANK", 0..=size - 1)?;
        let local_size = number("LOCAL_WORLD_SIZE", 1..=size)?.unwrap_or(size);
        let local_rank = number("LOCAL_RANK", 0..=local_size - 1)?.unwrap_or(rank % local_size);
        Ok(Self { rank, size, local_rank, local_size })
    }
}

/// Where the store is, and who runs it.
pub(super) struct Rendezvous {
    pub host: String,
    pub port: u16,
    pub hosted_by_launcher: bool,
}

impl Rendezvous {
    pub fn from_env() -> Result<Self> {
        Ok(Self {
            host: variable("MASTER_ADDR").ok_or_else(|| missing("MASTER_ADDR"))?,
            port: required("MASTER_PORT", 1..=u16::MAX.into())? as u16,
            hosted_by_launcher: variable("TORCHELASTIC_USE_AGENT_STORE")
                .is_some_and(|value| value == "True"),
        })
    }
}

pub(super) fn supervised() -> bool {
    launched() && variable(SUPERVISED).is_some()
}

pub(super) fn timeout() -> Result<Duration> {
    let Some(text) = variable("DEVICEMESH_TIMEOUT") else { return Ok(DEFAULT_TIMEOUT) };
    match text.trim().parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => {
            Ok(Duration::from_secs_f64(seconds.min(MAX_TIMEOUT.as_secs_f64())))
        }
        _ => Err(error!(
            Environment,
            "DEVICEMESH_TIMEOUT is {text:?}, but it must be a positive number of seconds"
        )),
    }
}

fn variable(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

fn number(name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
    let Some(text) = variable(name) else { return Ok(None) };
    match text.trim().parse() {
        Ok(value) if range.contains(&value) => Ok(Some(value)),
        _ => {
            let (low, high) = range.into_inner();
            Err(error!(
                Environment,
                "{name} is {text:?}, but it must be a whole number from {low} to {high}"
            ))
        }
    }
}

fn required(name: &str, range: RangeInclusive<usize>) -> Result<usize> {
    number(name, range)?.ok_or_else(|| missing(name))
}

fn missing(name: &str) -> crate::Error {
    error!(
        Environment,
        "{name} is not set; a launched rank needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. \
         Set all four, or unset RANK and WORLD_SIZE to run without a launcher"
    )
}
