//! Reading one variable of the environment.

use std::env;
use std::ops::RangeInclusive;

use crate::error::{Result, error};
use crate::net::TOKEN;

/// The text of the token, if the user or our launcher has set one.
pub(crate) fn token() -> Option<String> {
    setting(TOKEN)
}

pub(super) fn variable(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// A variable's value. An empty variable counts as not set.
pub(crate) fn setting(name: &str) -> Option<String> {
    variable(name).filter(|value| !value.is_empty())
}

pub(super) fn number(name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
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
