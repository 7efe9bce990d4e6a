//! What members that share no memory tell each other ahead of a call's data.

use serde::{Deserialize, Serialize};

use super::ModelTag;
use super::active_call::ActiveCall;
use super::call::{Call, Signature};
use crate::device::ViewMut;
use crate::error::{Result, error};
use crate::hash::stable_hash;

/// The bytes of a unit's name that are kept for messages.
const UNIT_NAME: usize = 96;

/// A header's size is fixed, and the size of the data follows from the receiver's own call. So
/// nothing that a peer sends is ever taken as a length.
pub(super) type Encoded = [u8; 184];
pub(super) const BLANK: Encoded = [0; size_of::<Encoded>()];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Header {
    Collective {
        signature: Signature,
        unit: u64,
        unit_name: String,
        model: Option<ModelTag>,
    },
    /// Whether the sender of this header is sending to its receiver, receiving from it, or both.
    Transfer {
        sends: Option<Signature>,
        receives: Option<Signature>,
    },
}

impl Header {
    pub fn of_collective(ActiveCall { signature, unit, model, .. }: &ActiveCall<'_>) -> Self {
        let unit_name = unit[..unit.floor_char_boundary(UNIT_NAME)].into();
        Self::Collective {
            signature: *signature,
            unit: stable_hash(unit.as_bytes()),
            unit_name,
            model: *model,
        }
    }

    /// The signatures of a transfer's send and of its receive.
    pub fn halves(call: &Call<'_>) -> [Signature; 2] {
        [call.input, call.output.as_ref().map(ViewMut::view)].map(|it| Signature::of(call.kind, it))
    }

    pub fn encode(&self) -> Encoded {
        let mut bytes = BLANK;
        postcard::to_slice(self, &mut bytes).expect("the longest header fits");
        bytes
    }

    pub fn decode(bytes: &Encoded) -> Result<Self> {
        postcard::from_bytes(bytes).map_err(|cause| {
            error!(Mismatch, "cannot read a peer's call ({cause}); do all ranks run one program?")
        })
    }

    /// Fails unless the headers of all members are the same.
    pub fn compare(active: &ActiveCall<'_>, all: &[Encoded]) -> Result<()> {
        let describe = |bytes| match Self::decode(bytes) {
            Ok(Self::Collective { signature, unit_name, model, .. }) => {
                (signature.describe(&unit_name), model)
            }
            _ => ("something else".into(), None),
        };
        let same = all.iter().all(|header| *header == all[0]);
        if same { Ok(()) } else { Err(active.mismatch(all.iter().map(describe))) }
    }
}

#[test]
fn the_longest_header_fits() {
    use super::{Kind, ReduceOp};

    let kind = Kind::Reduce { op: ReduceOp::Max, root: usize::MAX };
    let signature = Signature { kind, dtype: crate::DType::U8, count: usize::MAX };
    let header = Header::Collective {
        signature,
        unit: u64::MAX,
        unit_name: "x".repeat(UNIT_NAME),
        model: Some(ModelTag::LONGEST),
    };
    assert_eq!(Header::decode(&header.encode()), Ok(header));
}

#[test]
fn a_damaged_header_causes_no_panic_and_takes_little_memory() {
    let signature =
        Signature { kind: super::Kind::Broadcast { root: 1 }, dtype: crate::DType::F32, count: 9 };
    let seeds = [
        Header::Collective {
            signature,
            unit: 7,
            unit_name: "layers.3".into(),
            model: Some(ModelTag::default()),
        },
        Header::Transfer { sends: Some(signature), receives: Some(signature) },
    ];
    crate::net::fuzz::parser(
        seeds.map(|seed| postcard::to_stdvec(&seed).unwrap()).into(),
        |bytes| match Header::decode(&std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
        {
            Ok(Header::Collective { signature, unit_name, .. }) => {
                !signature.describe(&unit_name).is_empty()
            }
            other => other.is_ok(),
        },
    );
}
