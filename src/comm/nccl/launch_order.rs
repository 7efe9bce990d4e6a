//! Having NCCL order launches across communicators, which lets each group have a stream of its own.
//!
//! Kernels of two communicators that start in different orders on two GPUs can deadlock. NCCL prevents
//! that only if `NCCL_LAUNCH_ORDER_IMPLICIT` is set, and before 2.32 no config does the same. torchrun,
//! Slurm and mpirun do not set it, so the library does.

use std::env;

use once_cell::sync::Lazy;

use crate::os::process::set_variable;

const VARIABLE: &str = "NCCL_LAUNCH_ORDER_IMPLICIT";

/// Turns the ordering on, unless the user has set the variable, and says whether it is on. NCCL reads
/// the variable once, so this comes before the first communicator.
pub(super) fn request() -> bool {
    static IS_ON: Lazy<bool> =
        Lazy::new(|| match env::var_os(VARIABLE).filter(|it| !it.is_empty()) {
            Some(value) => value == "1",
            None => {
                set_variable(VARIABLE, "1");
                true
            }
        });
    *IS_ON
}
