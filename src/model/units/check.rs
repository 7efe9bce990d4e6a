//! What makes a description unfit for a strategy.

use std::collections::HashSet;

use super::{NamedBuffer, Unit, Units};
use crate::error::{Result, ensure};
use crate::model::Param;

impl Units {
    /// Reports the first mistake in the description.
    pub(crate) fn check(&self) -> Result<()> {
        self.mistake.clone().map_or(Ok(()), Err)?;
        ensure!(!self.params.is_empty(), "the model has no parameters");
        let (mut units, mut params) = (HashSet::new(), HashSet::new());
        for Unit { name, .. } in &self.units {
            ensure!(
                !name.is_empty(),
                "a unit needs a name, by which ranks tell it from the others"
            );
            ensure!(units.insert(name), "two units are named {name:?}");
        }
        for Param { name, init, .. } in &self.params {
            ensure!(
                params.insert(name),
                "two parameters are named {name:?}; to tie a weight, use its id twice"
            );
            ensure!(init.is_finite(), "parameter {name:?} would start as {init:?}");
        }
        for NamedBuffer { name, init, .. } in &self.buffers {
            ensure!(params.insert(name), "the name of buffer {name:?} is taken");
            ensure!(init.is_finite(), "buffer {name:?} would start as {init:?}");
        }
        self.check_stages()
    }
}
