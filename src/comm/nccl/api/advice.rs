//! The usual causes of errors whose text does not name them.

use std::ffi::c_int;

use super::types::{INTERNAL_ERROR, SYSTEM_ERROR, UNHANDLED_CUDA_ERROR};
use crate::comm::FreeShm;
use crate::device::cuda::driver::{Driver, sharing};

/// `detail` is the text of NCCL's last warning.
pub(super) fn advice(status: c_int, detail: &str, ranks_on_host: usize) -> Option<String> {
    match status {
        // Some versions report a failure of their proxy thread as an internal error.
        SYSTEM_ERROR | INTERNAL_ERROR => full_shm(detail),
        UNHANDLED_CUDA_ERROR if ranks_on_host > 1 => hidden_gpus(ranks_on_host),
        _ => None,
    }
}

/// The ranks that failed have freed their space by now, so `/dev/shm` may no longer look full.
/// NCCL's own text is therefore a sign too.
fn full_shm(detail: &str) -> Option<String> {
    let free = FreeShm::measure().ok()?;
    let named = detail.contains("/dev/shm") && detail.contains("No space left");
    (named || free.require(2).is_err()).then(|| free.advice())
}

fn hidden_gpus(ranks_on_host: usize) -> Option<String> {
    (Driver::get().ok()?.gpus == 1 && !sharing()).then(|| {
        format!(
            "this rank sees one GPU, but its host has {ranks_on_host} ranks, and NCCL cannot reach a GPU \
             that a cgroup hides; under Slurm, use `--gpus-per-node` in place of `--gpus-per-task`, or add \
             `--gpu-bind=none`"
        )
    })
}
