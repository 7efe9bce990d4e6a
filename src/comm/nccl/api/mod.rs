//! NCCL's C interface.

#![allow(unsafe_code)]

mod advice;
mod types;

use std::ffi::{c_char, c_int, c_uint};
use std::path::PathBuf;
use std::{fmt, ptr};

use cudarc::driver::sys::CUstream;
use once_cell::sync::Lazy;

pub(super) use self::types::{
    IN_PROGRESS, SUCCESS, ncclComm, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId,
};
use crate::comm::ReduceOp;
use crate::device::DType;
use crate::device::cuda::driver::majors;
use crate::device::cuda::library::{LibrarySearch, functions, message};
use crate::error::{Error, Result, error};

/// NCCL 2.26 is the first that can order launches across communicators, but PyTorch saw its
/// non-blocking mode hang. So 2.27 is required.
const OLDEST: Version = Version(22_700);

// Addresses on the GPU are `u64`s, which are passed as pointers are.
functions! {
    pub(super) struct Functions {
        fn ncclGetErrorString(c_int) -> *const c_char;
        fn ncclGetLastError(ncclComm_t) -> *const c_char;
        fn ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
        fn ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut Config) -> c_int;
        fn ncclCommSplit(ncclComm_t, c_int, c_int, *mut ncclComm_t, *mut Config) -> c_int;
        fn ncclCommGetAsyncError(ncclComm_t, *mut c_int) -> c_int;
        fn ncclCommFinalize(ncclComm_t) -> c_int;
        fn ncclCommDestroy(ncclComm_t) -> c_int;
        fn ncclCommAbort(ncclComm_t) -> c_int;
        fn ncclGroupStart() -> c_int;
        fn ncclGroupEnd() -> c_int;
        fn ncclAllReduce(u64, u64, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int;
        fn ncclReduceScatter(u64, u64, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int;
        fn ncclReduce(u64, u64, usize, ncclDataType_t, ncclRedOp_t, c_int, ncclComm_t, CUstream) -> c_int;
        fn ncclAllGather(u64, u64, usize, ncclDataType_t, ncclComm_t, CUstream) -> c_int;
        fn ncclBroadcast(u64, u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
        fn ncclSend(u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
        fn ncclRecv(u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
    }
}

pub(crate) struct Api {
    pub path: PathBuf,
    pub version: Version,
    pub(super) functions: Functions,
}

/// A version number, as NCCL encodes it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct Version(c_int);

impl Api {
    pub fn get() -> Result<&'static Self> {
        static API: Lazy<Result<Api>> = Lazy::new(Api::load);
        API.as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let wanted = LibrarySearch {
            name: "NCCL",
            variable: "DEVICEMESH_NCCL_LIB",
            files: vec!["libnccl.so.2".into(), "libnccl.so".into()],
            wheel: format!("nvidia-nccl-cu{}", majors()[0]),
        };
        wanted.load(|library| {
            let (path, mut version) = (library.path.clone(), Version(0));
            // SAFETY: This is its type, and it writes one integer.
            unsafe {
                library.function::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion")?(
                    &raw mut version.0,
                )
            };
            if version < OLDEST {
                return Err(error!(
                    Unavailable,
                    "NCCL {version} at {path:?} is too old: {OLDEST} or later is needed"
                ));
            }
            Ok(Self { path, version, functions: Functions::resolve(library)? })
        })
    }

    /// `action` completes "NCCL cannot ...".
    pub(super) fn error(
        &self,
        status: c_int,
        action: impl fmt::Display,
        ranks_on_host: usize,
    ) -> Error {
        // SAFETY: Both return static strings, and the second ignores its argument.
        let (cause, detail) = unsafe {
            let f = &self.functions;
            (
                message((f.ncclGetErrorString)(status)),
                message((f.ncclGetLastError)(ptr::null_mut())),
            )
        };
        let colon = if detail.is_empty() { "" } else { ": " };
        let advice = advice::advice(status, &detail, ranks_on_host);
        let advice = advice.map_or(String::new(), |advice| format!("; {advice}"));
        error!(System, "NCCL cannot {action}: {cause}{colon}{detail}{advice}")
    }

    /// The 128 bytes by which the members of a new communicator find each other.
    pub(super) fn unique_id(&self) -> Result<Vec<c_char>> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: It writes one id.
        match unsafe { (self.functions.ncclGetUniqueId)(&raw mut id) } {
            SUCCESS => Ok(id.internal.into()),
            // Making an id involves no other rank, so advice about several ranks does not apply.
            status => Err(self.error(status, "make an id", 1)),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Before 2.9, the minor version had one digit.
        let major = if self.0 < 10_000 { 1000 } else { 10_000 };
        write!(f, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}

/// `ncclConfig_t` as of 2.28.
#[repr(C)]
#[allow(non_snake_case)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cgaClusterSize: c_int,
    minCTAs: c_int,
    maxCTAs: c_int,
    netName: *const c_char,
    splitShare: c_int,
    trafficClass: c_int,
    commName: *const c_char,
    collnetEnable: c_int,
    CTAPolicy: c_int,
    shrinkShare: c_int,
    nvlsCTAs: c_int,
    nChannelsPerNetPeer: c_int,
    nvlinkCentricSched: c_int,
}

const UNSET: c_int = c_int::MIN;

impl Config {
    /// A blocking call could not be given up when a peer dies.
    pub const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        // The version of this struct's layout. With the library's own version, a newer NCCL would
        // read past the struct's end.
        version: 22_809,
        blocking: 0,
        cgaClusterSize: UNSET,
        minCTAs: UNSET,
        maxCTAs: UNSET,
        netName: ptr::null(),
        splitShare: UNSET,
        trafficClass: UNSET,
        commName: ptr::null(),
        collnetEnable: UNSET,
        CTAPolicy: UNSET,
        shrinkShare: UNSET,
        nvlsCTAs: UNSET,
        nChannelsPerNetPeer: UNSET,
        nvlinkCentricSched: UNSET,
    };
}

pub(super) fn data_type(dtype: DType) -> ncclDataType_t {
    match dtype {
        DType::F32 => ncclDataType_t::Float32,
        DType::F64 => ncclDataType_t::Float64,
        DType::BF16 => ncclDataType_t::Bfloat16,
        DType::F16 => ncclDataType_t::Float16,
        DType::I32 => ncclDataType_t::Int32,
        DType::I64 => ncclDataType_t::Int64,
        DType::U8 => ncclDataType_t::Uint8,
    }
}

pub(super) fn reduction(op: ReduceOp) -> ncclRedOp_t {
    match op {
        // `ncclAvg` multiplies by 1/n rounded to the elements' type, so we divide afterwards.
        ReduceOp::Sum | ReduceOp::Avg => ncclRedOp_t::Sum,
        ReduceOp::Product => ncclRedOp_t::Prod,
        ReduceOp::Min => ncclRedOp_t::Min,
        ReduceOp::Max => ncclRedOp_t::Max,
    }
}

#[cfg(test)]
mod tests;
