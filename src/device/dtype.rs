//! The element types, as values and as Rust types.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DType {
    /// [`f32`]
    F32,
    /// [`f64`]
    F64,
    /// [`bf16`]
    BF16,
    /// [`f16`](struct@f16)
    F16,
    /// [`i32`]
    I32,
    /// [`i64`]
    I64,
    /// [`u8`]
    U8,
}

/// A Rust type that has a [`DType`].
pub trait Element: bytemuck::Pod + fmt::Debug + PartialEq + Send + Sync + Sealed {
    /// This type as a value.
    const DTYPE: DType;
}

pub trait Sealed {}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {
        $(impl Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        })+

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$dtype => stringify!($type)),+ })
            }
        }
    };
}

elements!(f32 => F32, f64 => F64, bf16 => BF16, f16 => F16, i32 => I32, i64 => I64, u8 => U8);

/// Evaluates an expression with `$T` standing for the Rust type of a [`DType`].
#[rustfmt::skip]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F32 => { type $T = f32; $body }
            $crate::DType::F64 => { type $T = f64; $body }
            $crate::DType::BF16 => { type $T = half::bf16; $body }
            $crate::DType::F16 => { type $T = half::f16; $body }
            $crate::DType::I32 => { type $T = i32; $body }
            $crate::DType::I64 => { type $T = i64; $body }
            $crate::DType::U8 => { type $T = u8; $body }
        }
    };
}

pub(crate) use with_element;

impl DType {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    /// The type in which an average of these is summed.
    #[cfg(any(feature = "cuda", feature = "mpi"))]
    pub(crate) fn widened(self) -> Self {
        match self {
            Self::F64 => Self::F64,
            Self::F32 | Self::BF16 | Self::F16 => Self::F32,
            Self::I32 | Self::I64 | Self::U8 => Self::I64,
        }
    }
}
