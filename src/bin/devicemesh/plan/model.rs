//! The elements in each unit of the model that is planned for.

use std::collections::BTreeMap;
use std::path::Path;

use devicemesh::checkpoint::{Checkpoints, Pretrained};

use crate::Result;

pub fn equal_units(params: u64, units: u16) -> Vec<u64> {
    let units = params.min(units.into());
    (0..units).map(|at| (params + at) / units).collect()
}

/// `model.layers.3.mlp.weight` is in the unit `model.layers.3`, and `lm_head.weight` in `lm_head`.
pub fn stored_units(path: &Path) -> Result<Vec<u64>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if !path.exists() {
        Err(format!(
            "{path:?} is missing; --model takes a folder on this machine, and fetches none"
        ))?;
    }
    // One of several files would pass for a small model.
    let numbered = name.split("-of-").skip(1).any(|rest| rest.starts_with(char::is_numeric));
    if path.is_file() && (numbered || name == "config.json") {
        Err(format!("{path:?} is only a part of a model; give its folder"))?;
    }
    let latest = Checkpoints::new(path).latest().ok().flatten();
    let shapes = Pretrained::new(path).shapes();
    let shapes = shapes.or_else(|cause| Pretrained::new(latest.ok_or(cause)?).shapes())?;

    let mut units = BTreeMap::<_, u64>::new();
    for (name, shape) in shapes {
        let parts = Vec::from_iter(name.split('.'));
        let block = parts.iter().position(|part| part.parse::<u64>().is_ok());
        let unit = parts[..=block.unwrap_or(parts.len().saturating_sub(2))].join(".");
        *units.entry(unit).or_default() += shape.iter().product::<usize>() as u64;
    }
    if units.is_empty() {
        Err(format!("{path:?} has no tensors"))?;
    }
    Ok(units.into_values().collect())
}
