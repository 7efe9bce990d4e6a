//! Checking that all ranks are building the same model.

use super::Units;
use crate::error::{Result, error};
use crate::hash::stable_hash;
use crate::mesh::DeviceMesh;

/// Compares the model and the strategy's `settings` across the mesh. Returns its first rank's seed.
pub(crate) fn agree(mesh: &DeviceMesh, units: &Units, settings: String, seed: u64) -> Result<u64> {
    let (world, members) = (mesh.world(), mesh.members());
    let facts = Vec::from_iter([settings].into_iter().chain(describe(units)));
    let digest = stable_hash(facts.join("\n").as_bytes());
    // Only the first rank's seed counts, and equal notes travel once.
    let note = (digest, if mesh.place() == 0 { seed } else { 0 });
    let notes = world.meet(&members, format_args!("build a model on {mesh:?}"), &note)?;
    let Some(odd) = notes.iter().position(|note| note.0 != notes[0].0) else {
        return Ok(notes[0].1);
    };

    // Whole descriptions travel only now, and only from two ranks.
    let (first, other) = (members[0], members[odd]);
    let mine = if [first, other].contains(&world.rank()) { facts } else { Vec::new() };
    let all = world.meet(&members, "compare models", &mine)?;
    let same = all[0].iter().zip(&all[odd]).take_while(|(a, b)| a == b).count();
    let [ours, theirs] =
        [0, odd].map(|member| all[member].get(same).map_or("nothing more", String::as_str));
    let cause = error!(
        Mismatch,
        "ranks built different models: rank {first} has {ours}, but rank {other} has {theirs}"
    );
    Err(world.fail(cause))
}

fn describe(units: &Units) -> impl Iterator<Item = String> {
    let params = units.params().iter().map(|param| {
        let (name, shape, init) = (param.name(), param.shape(), param.init);
        let unit = &units.units()[param.unit_index()].name;
        let frozen = if param.is_trainable() { "" } else { "frozen " };
        let split = if param.is_split { "split " } else { "" };
        format!("{frozen}{split}parameter {name:?} of shape {shape:?} ({init:?}) in unit {unit:?}")
    });
    let buffers = units
        .buffers()
        .iter()
        .map(|b| format!("buffer {:?} of shape {:?} ({:?})", b.name, b.shape, b.init));
    params.chain(buffers).chain(units.units().iter().map(|unit| format!("unit {:?}", unit.name)))
}
