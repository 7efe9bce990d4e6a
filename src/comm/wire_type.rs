//! Casting host operands to the type in which a call sends them, and back.

use super::call::Call;
use crate::device::{Buffer, Pool, View, ViewMut, kernels};
use crate::error::Result;

/// Has `run` make a call whose operands are all of the type that it is sent as.
pub(super) fn with_wire_type(
    mut call: Call<'_>,
    pool: &mut Pool,
    run: impl FnOnce(Call<'_>) -> Result<()>,
) -> Result<()> {
    let Some(wire) = call.wire else { return run(call) };
    let (given_input, given_output) = (call.input, call.output.as_ref().map(ViewMut::view));
    let mut room_for = |given: Option<View<'_>>| match given {
        Some(view) if view.dtype() != wire => pool.take(wire, view.len()).map(Some),
        _ => Ok(None),
    };
    let (mut input, mut output) = (room_for(given_input)?, room_for(given_output)?);
    // A call with no input works in place, so its output is what it sends.
    let (sent, given) = match given_input {
        Some(_) => (&mut input, given_input),
        None => (&mut output, given_output),
    };
    if let Some((sent, given)) = sent.as_mut().zip(given) {
        kernels::cast(sent.view_mut(), given, 1.0)?;
    }
    run(Call {
        input: input.as_ref().map(Buffer::view).or(call.input),
        output: output
            .as_mut()
            .map(Buffer::view_mut)
            .or(call.output.as_mut().map(ViewMut::view_mut)),
        ..call
    })?;
    if let Some((given, received)) = call.output.zip(output.as_ref()) {
        kernels::cast(given, received.view(), 1.0)?;
    }
    input.into_iter().chain(output).for_each(|buffer| pool.give_back(buffer));
    Ok(())
}
