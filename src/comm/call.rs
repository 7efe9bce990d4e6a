//! One operation on a group, as a value that can be checked, compared and described.

use serde::{Deserialize, Serialize};

use super::{ModelTag, ReduceOp};
use crate::device::{DType, View, ViewMut};
use crate::error::{Result, ensure};

/// An operation and its settings. Roots and peers are indices into the group, not world ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Kind {
    AllReduce(ReduceOp),
    ReduceScatter(ReduceOp),
    AllGather,
    Broadcast { root: usize },
    Reduce { op: ReduceOp, root: usize },
    Gather { root: usize },
    Scatter { root: usize },
    AllToAll,
    Barrier,
    Transfer { to: Option<usize>, from: Option<usize> },
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllGather => "all_gather",
            Self::Broadcast { .. } => "broadcast",
            Self::Reduce { .. } => "reduce",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::AllToAll => "all_to_all",
            Self::Barrier => "barrier",
            Self::Transfer { from: None, .. } => "send",
            Self::Transfer { to: None, .. } => "recv",
            Self::Transfer { .. } => "send_recv",
        }
    }

    pub(super) fn op(self) -> Option<ReduceOp> {
        match self {
            Self::AllReduce(op) | Self::ReduceScatter(op) | Self::Reduce { op, .. } => Some(op),
            _ => None,
        }
    }

    pub(super) fn is_collective(self) -> bool {
        !matches!(self, Self::Transfer { .. })
    }

    /// The root of a collective, or the peers of a transfer.
    fn peers(self) -> [Option<usize>; 2] {
        match self {
            Self::Broadcast { root }
            | Self::Reduce { root, .. }
            | Self::Gather { root }
            | Self::Scatter { root } => [Some(root), None],
            Self::Transfer { to, from } => [to, from],
            _ => [None, None],
        }
    }
}

/// The peers of a transfer: one if it sends to the member that it receives from, and otherwise up to two.
pub(super) fn distinct_peers(
    to: Option<usize>,
    from: Option<usize>,
) -> impl Iterator<Item = usize> {
    to.into_iter().chain(if from == to { None } else { from })
}

/// An operation with its operands. One that works in place has only an output.
pub(crate) struct Call<'a> {
    pub kind: Kind,
    pub input: Option<View<'a>>,
    pub output: Option<ViewMut<'a>>,
    /// The name of the unit that the data belongs to, or an empty string. Members must agree on it.
    pub unit: &'a str,
    /// The model that makes the call, if one does. The members of a collective must agree on it.
    pub model: Option<ModelTag>,
    /// The 16-bit type in which `f32` operands travel, if any.
    pub wire: Option<DType>,
}

/// What all members must agree on, besides the unit and the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Signature {
    pub kind: Kind,
    pub dtype: DType,
    /// The elements that one member sends to, or gets from, one other.
    pub count: usize,
}

impl<'a> Call<'a> {
    pub fn new(kind: Kind, input: View<'a>, output: ViewMut<'a>) -> Self {
        Self { input: Some(input), output: Some(output), ..Self::bare(kind) }
    }

    pub fn in_place(kind: Kind, data: ViewMut<'a>) -> Self {
        Self { output: Some(data), ..Self::bare(kind) }
    }

    pub fn send(data: View<'a>, to: usize) -> Self {
        Self { input: Some(data), ..Self::bare(Kind::Transfer { to: Some(to), from: None }) }
    }

    pub fn bare(kind: Kind) -> Self {
        Self { kind, input: None, output: None, unit: "", model: None, wire: None }
    }

    pub fn of_unit(self, unit: &'a str) -> Self {
        Self { unit, ..self }
    }

    pub fn of_model(self, tag: ModelTag) -> Self {
        Self { model: Some(tag), ..self }
    }

    /// Has the operands travel as `dtype`. Use it only for a collective that writes all of its
    /// output, in a group of several ranks.
    pub fn sent_as(self, dtype: DType) -> Self {
        Self { wire: (dtype != DType::F32).then_some(dtype), ..self }
    }

    pub(super) fn operands(&self) -> impl Iterator<Item = View<'_>> {
        [self.input, self.output.as_ref().map(ViewMut::view)].into_iter().flatten()
    }

    /// The bytes of the larger operand, as it travels.
    pub(super) fn bytes(&self) -> usize {
        self.operands()
            .map(|view| view.len() * self.wire.unwrap_or(view.dtype()).size())
            .max()
            .unwrap_or(0)
    }

    /// Checks the operands of member `me` in a group of `size`. Unless that member is the root, it
    /// also drops the operands that only the root uses.
    pub(super) fn check(&mut self, me: usize, size: usize) -> Result<Signature> {
        let (kind, name) = (self.kind, self.kind.name());
        for peer in kind.peers().into_iter().flatten() {
            ensure!(
                peer < size,
                "{name} names member {peer}, but the group's members are 0 to {}",
                size - 1
            );
        }
        match kind {
            Kind::Gather { root } if root != me => self.output = None,
            Kind::Scatter { root } if root != me => self.input = None,
            Kind::Transfer { to, from } => {
                let paired = (to == Some(me)) == (from == Some(me));
                ensure!(paired, "{name} with this rank itself (member {me}) would wait for ever");
            }
            _ => {}
        }

        let output = self.output.as_ref().map(ViewMut::view);
        if let (Some(input), Some(output)) = (self.input, output) {
            let (fits, rule) = match kind {
                Kind::AllGather | Kind::Gather { .. } => (
                    input.len().checked_mul(size) == Some(output.len()),
                    "an output of one input per member",
                ),
                Kind::ReduceScatter(_) | Kind::Scatter { .. } => (
                    output.len().checked_mul(size) == Some(input.len()),
                    "an input of one output per member",
                ),
                Kind::AllToAll => (
                    input.len() == output.len() && input.len() % size == 0,
                    "equal lengths that the members can share",
                ),
                Kind::Transfer { to, .. } if to != Some(me) => {
                    return Ok(Signature::of(kind, Some(input)));
                }
                _ => (input.len() == output.len(), "equal lengths"),
            };
            ensure!(
                fits && (input.dtype() == output.dtype() || self.wire.is_some()),
                "{name} over {size} members needs {rule}, of one type, but the input is {input} and the output is {output}"
            );
        }
        let mut signature = match kind {
            Kind::ReduceScatter(_) | Kind::Scatter { .. } => Signature::of(kind, output),
            _ => Signature::of(kind, self.input.or(output)),
        };
        if kind == Kind::AllToAll || kind == Kind::AllGather && self.input.is_none() {
            let len = signature.count;
            ensure!(
                len % size == 0,
                "{name} over {size} members cannot cut {len} elements into equal slices"
            );
            signature.count /= size;
        }
        Ok(Signature { dtype: self.wire.unwrap_or(signature.dtype), ..signature })
    }
}

impl Signature {
    pub fn of(kind: Kind, data: Option<View<'_>>) -> Self {
        let (dtype, count) = data.map_or((DType::U8, 0), |data| (data.dtype(), data.len()));
        Self { kind, dtype, count }
    }

    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// For example `all_reduce (sum) of 1024 x f32 for unit "head"`.
    pub fn describe(&self, unit: &str) -> String {
        let Self { kind, dtype, count } = *self;
        let details = match kind {
            Kind::AllReduce(op) => format!(" ({op}) of {count} x {dtype}"),
            Kind::ReduceScatter(op) => format!(" ({op}) of {count} x {dtype} a rank"),
            Kind::Reduce { op, root } => format!(" ({op}, root {root}) of {count} x {dtype}"),
            Kind::Broadcast { root } => format!(" (root {root}) of {count} x {dtype}"),
            Kind::Gather { root } | Kind::Scatter { root } => {
                format!(" (root {root}) of {count} x {dtype} a rank")
            }
            Kind::AllGather | Kind::AllToAll => format!(" of {count} x {dtype} a rank"),
            Kind::Transfer { .. } => format!(" of {count} x {dtype}"),
            Kind::Barrier => String::new(),
        };
        let unit = if unit.is_empty() { String::new() } else { format!(" for unit {unit:?}") };
        format!("{}{details}{unit}", kind.name())
    }
}
