//! The names of calls, for fingerprints and for errors. A call that was made before makes no new
//! string.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::comm::call::Signature;
use crate::comm::faults;
use crate::comm::members::Members;

/// The most descriptions that a group keeps. Without a limit, a program whose sizes always change
/// would fill memory with them.
const MAX_KEPT: usize = 1 << 16;

/// The descriptions of a group's calls so far.
#[derive(Default)]
pub(super) struct Descriptions {
    by_unit: HashMap<Signature, HashMap<String, Arc<str>>>,
    kept: usize,
}

/// One call. It reads `all_reduce (sum) of 4 x f32, #7 on group "shard"`.
pub(super) struct CallName {
    pub description: Arc<str>,
    /// Only collectives are numbered.
    pub number: Option<u64>,
    pub group: Arc<Members>,
}

impl Descriptions {
    pub fn get(&mut self, signature: Signature, unit: &str) -> Arc<str> {
        if let Some(known) = self.by_unit.get(&signature).and_then(|units| units.get(unit)) {
            return Arc::clone(known);
        }
        if self.kept == MAX_KEPT {
            *self = Self::default();
        }
        self.kept += 1;
        let description = Arc::from(signature.describe(unit));
        self.by_unit.entry(signature).or_default().insert(unit.into(), Arc::clone(&description));
        description
    }
}

impl fmt::Display for CallName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&faults::describe(&self.description, self.number, &self.group.name))
    }
}
