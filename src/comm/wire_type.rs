//! Casting host operands to the type in which a call sends them, and back.

use super::call::Call;
use crate::device::{Buffer, Pool, ViewMut, kernels};
use crate::error::Result;

/// Has `run` make a call whose operands are all of the type that it is sent as.
pub(super) fn with_wire_type(
    mut call: Call<'_>,
    pool: &mut Pool,
    run: impl FnOnce(Call<'_>) -> Result<()>,
) -> Result<()> {
    let Some(wire) = call.wire else { return run(call) };
    let given = [call.input, call.output.as_ref().map(ViewMut::view)];
    let [input, output] = given.map(|view| {
        view.filter(|view| view.dtype() != wire).map(|view| pool.take(wire, view.len()))
    });
    let mut narrow = [input.transpose()?, output.transpose()?];
    // A call with no input works in place.
    let source = usize::from(call.input.is_none());
    if let Some((narrow, given)) = narrow[source].as_mut().zip(given[source]) {
        kernels::cast(narrow.view_mut(), given, 1.0)?;
    }
    let [input, output] = &mut narrow;
    run(Call {
        input: input.as_ref().map(Buffer::view).or(call.input),
        output: output
            .as_mut()
            .map(Buffer::view_mut)
            .or(call.output.as_mut().map(ViewMut::view_mut)),
        ..call
    })?;
    if let Some((given, narrow)) = call.output.zip(output.as_ref()) {
        kernels::cast(given, narrow.view(), 1.0)?;
    }
    narrow.into_iter().flatten().for_each(|buffer| pool.give_back(buffer));
    Ok(())
}
