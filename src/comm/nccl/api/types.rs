//! The types of `nccl.h`, with the values that we pass.
//!
//! `cudarc` declares them too, but beside candle its `nccl` feature links to `libnccl.so`, which neither
//! the CUDA toolkit nor NCCL's wheel has.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int};

// Statuses are plain integers, because a newer NCCL may return one that an enum lacks.
pub(in crate::comm::nccl) const SUCCESS: c_int = 0;
pub(super) const UNHANDLED_CUDA_ERROR: c_int = 1;
pub(super) const SYSTEM_ERROR: c_int = 2;
pub(super) const INTERNAL_ERROR: c_int = 3;
pub(in crate::comm::nccl) const IN_PROGRESS: c_int = 7;

/// Only NCCL knows what is inside.
#[repr(C)]
pub(in crate::comm::nccl) struct ncclComm([u8; 0]);

pub(in crate::comm::nccl) type ncclComm_t = *mut ncclComm;

#[repr(C)]
#[derive(Clone, Copy)]
pub(in crate::comm::nccl) struct ncclUniqueId {
    pub internal: [c_char; 128],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(in crate::comm::nccl) enum ncclDataType_t {
    Uint8 = 1,
    Int32 = 2,
    Int64 = 4,
    Float16 = 6,
    Float32 = 7,
    Float64 = 8,
    Bfloat16 = 9,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(in crate::comm::nccl) enum ncclRedOp_t {
    Sum = 0,
    Prod = 1,
    Max = 2,
    Min = 3,
}
