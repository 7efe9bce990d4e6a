//! A program that is loaded on a GPU.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::CString;

use cudarc::driver::result;
use cudarc::driver::sys::CUfunction;

use super::{Gpu, OrCannot, Program};
use crate::error::{Result, error};

/// The kernels of a program, by their names. It is never unloaded.
pub(super) struct Module(HashMap<&'static str, CUfunction>);

// SAFETY: The driver's handles belong to a context, and any thread may use them.
unsafe impl Send for Module {}
// SAFETY: As above, also several threads at once.
unsafe impl Sync for Module {}

impl Module {
    /// Compiles and loads `program`. It looks up each kernel at once, since the driver loads a kernel only
    /// when it is looked up.
    pub fn load(gpu: &Gpu, program: &Program) -> Result<Self> {
        let image = program.compile(gpu.properties.architecture)?;
        gpu.bind()?;
        // SAFETY: The image is the compiler's whole output.
        let module = unsafe { result::module::load_data(image.as_ptr().cast()) }
            .or_cannot(format_args!("load {} on {gpu}", program.name))?;
        let find = |&kernel: &&'static str| {
            let name = CString::new(kernel).unwrap_or_default();
            // SAFETY: The module is loaded.
            let function = unsafe { result::module::get_function(module, name) };
            Ok((kernel, function.or_cannot(format_args!("load the kernel {kernel} on {gpu}"))?))
        };
        program.kernels.iter().map(find).collect::<Result<_>>().map(Self)
    }

    pub fn function(&self, kernel: &str) -> Result<CUfunction> {
        self.0.get(kernel).copied().ok_or_else(|| error!(Invalid, "there is no kernel {kernel}"))
    }
}
