//! The types of element that an import reads, and what it stores them as.

use half::{bf16, f16};
use safetensors::Dtype;

use crate::device::DType;

/// An integer above this may have no `f32` of its own.
const MAX_EXACT: f64 = (1 << f32::MANTISSA_DIGITS) as f64;

#[derive(Clone, Copy)]
pub(super) struct Element {
    /// As in `torch.float32`.
    pub name: &'static str,
    /// The class of storage under which `torch.save` writes it. The newer types have none.
    pub storage: Option<&'static str>,
    dtype: Dtype,
    value: fn(&[u8]) -> f64,
}

macro_rules! element {
    ($name:literal, $storage:expr, $dtype:ident, $type:ty) => {
        Element {
            name: $name,
            storage: $storage,
            dtype: Dtype::$dtype,
            value: |bytes| bytemuck::pod_read_unaligned::<$type>(bytes).into(),
        }
    };
    ($name:literal, $storage:expr, $dtype:ident, $type:ty, rounded) => {
        Element {
            value: |bytes| bytemuck::pod_read_unaligned::<$type>(bytes) as f64,
            ..element!($name, $storage, $dtype, f64)
        }
    };
}

const ALL: [Element; 13] = [
    element!("float32", Some("FloatStorage"), F32, f32),
    element!("bfloat16", Some("BFloat16Storage"), BF16, bf16),
    element!("float16", Some("HalfStorage"), F16, f16),
    element!("float64", Some("DoubleStorage"), F64, f64),
    element!("int64", Some("LongStorage"), I64, i64, rounded),
    element!("int32", Some("IntStorage"), I32, i32),
    element!("int16", Some("ShortStorage"), I16, i16),
    element!("int8", Some("CharStorage"), I8, i8),
    element!("uint64", None, U64, u64, rounded),
    element!("uint32", None, U32, u32),
    element!("uint16", None, U16, u16),
    element!("uint8", Some("ByteStorage"), U8, u8),
    element!("bool", Some("BoolStorage"), BOOL, u8),
];

/// A stored type: an element, or the name of a type that cannot be imported.
pub(super) type StoredType = Result<Element, String>;

impl Element {
    pub fn named(name: &str) -> StoredType {
        ALL.into_iter().find(|element| element.name == name).ok_or_else(|| name.into())
    }

    pub fn of_storage(class: &str) -> StoredType {
        ALL.into_iter().find(|element| element.storage == Some(class)).ok_or_else(|| class.into())
    }

    pub fn of_safetensors(dtype: Dtype) -> StoredType {
        ALL.into_iter().find(|element| element.dtype == dtype).ok_or_else(|| dtype.to_string())
    }

    pub fn size(self) -> usize {
        self.dtype.bitsize() / 8
    }

    /// `bytes` has one element.
    pub fn value(self, bytes: &[u8]) -> f64 {
        (self.value)(bytes)
    }

    /// The type that it has in a checkpoint.
    pub fn imported_as(self) -> DType {
        match self.dtype {
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            _ => DType::F32,
        }
    }

    /// Whether its bytes go into a checkpoint as they are.
    pub fn is_kept(self) -> bool {
        matches!(self.dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16)
    }

    /// One element as `f32`. The error is a value that would change by more than a float's rounding.
    pub fn to_f32(self, bytes: &[u8]) -> Result<f32, f64> {
        let value = self.value(bytes);
        let most = if self.dtype == Dtype::F64 { f32::MAX.into() } else { MAX_EXACT };
        if value.is_finite() && value.abs() > most { Err(value) } else { Ok(value as f32) }
    }
}

impl PartialEq for Element {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype
    }
}
