//! Compiling kernels for the GPU at hand.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr;

use once_cell::sync::Lazy;

use super::driver::toolkit;
use super::library::{Library, functions, message};
use crate::error::{Error, Result, error};

type Handle = *mut c_void;
type Strings = *const *const c_char;

functions! {
    struct Functions {
        fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
        fn nvrtcGetErrorString(c_int) -> *const c_char;
        fn nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
        fn nvrtcCompileProgram(Handle, c_int, Strings) -> c_int;
        fn nvrtcGetProgramLogSize(Handle, *mut usize) -> c_int;
        fn nvrtcGetProgramLog(Handle, *mut u8) -> c_int;
        fn nvrtcGetCUBINSize(Handle, *mut usize) -> c_int;
        fn nvrtcGetCUBIN(Handle, *mut u8) -> c_int;
        fn nvrtcGetPTXSize(Handle, *mut usize) -> c_int;
        fn nvrtcGetPTX(Handle, *mut u8) -> c_int;
        fn nvrtcDestroyProgram(*mut Handle) -> c_int;
    }
}

pub(crate) struct Nvrtc {
    pub path: PathBuf,
    pub version: [c_int; 2],
    functions: Functions,
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static NVRTC: Lazy<Result<Nvrtc>> = Lazy::new(|| {
            let search = toolkit("NVRTC", "DEVICEMESH_NVRTC_LIB", "libnvrtc", "nvidia-cuda-nvrtc");
            search.load(|library| {
                let (functions, mut major, mut minor) = (Functions::resolve(library)?, 0, 0);
                // SAFETY: It writes two integers.
                unsafe { (functions.nvrtcVersion)(&raw mut major, &raw mut minor) };
                let path = library.path.clone();
                // NVRTC loads its builtins by their bare name, which the loader does not find inside a
                // wheel. So we load them first. If they are not here either, compiling reports that.
                let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
                let _ = Library::open("NVRTC", &builtins);
                Ok(Nvrtc { path, version: [major, minor], functions })
            })
        });
        NVRTC.as_ref().map_err(Error::clone)
    }
}

/// Kernels in CUDA C++. They can use what `prelude.cu` defines.
pub(crate) struct Program {
    pub name: &'static str,
    pub source: &'static str,
    /// The names of all its kernels.
    pub kernels: &'static [&'static str],
}

/// What the compiler gives.
#[derive(Clone, Copy)]
pub(super) enum Output {
    Cubin,
    #[cfg_attr(not(test), expect(dead_code, reason = "only tests read the assembly"))]
    Ptx,
}

impl Program {
    /// Makes machine code, and not PTX, which a driver refuses from an NVRTC newer than itself.
    pub fn compile(&self, architecture: c_int) -> Result<Vec<u8>> {
        self.compile_to(Output::Cubin, architecture)
    }

    pub(super) fn compile_to(&self, output: Output, architecture: c_int) -> Result<Vec<u8>> {
        let f = &Nvrtc::get()?.functions;
        let text = |text: &str| CString::new(text).expect("our sources have no NUL");
        let (name, source) =
            (text(self.name), text(&[include_str!("prelude.cu"), self.source].concat()));
        let target = text(&format!("--gpu-architecture=sm_{architecture}"));
        // With no fused multiply-add, the kernels round exactly as those on the CPU do.
        let options = [target.as_ptr(), c"--std=c++17".as_ptr(), c"--fmad=false".as_ptr()];
        let checked = |status| if status == 0 { Ok(()) } else { Err(status) };
        let mut handle = ptr::null_mut();
        // SAFETY: The strings outlive the calls, each output is of the size that NVRTC has just given
        // for it, and the handle is destroyed last. NVRTC answers a null handle with an error.
        unsafe {
            let created = (f.nvrtcCreateProgram)(
                &raw mut handle,
                source.as_ptr(),
                name.as_ptr(),
                0,
                ptr::null(),
                ptr::null(),
            );
            let fetch =
                |size: unsafe extern "C" fn(Handle, *mut usize) -> c_int,
                 copy: unsafe extern "C" fn(Handle, *mut u8) -> c_int| {
                    let mut len = 0;
                    checked(size(handle, &raw mut len))?;
                    let mut bytes = vec![0; len + 1];
                    checked(copy(handle, bytes.as_mut_ptr())).map(|()| bytes)
                };
            let image = checked(created)
                .and_then(|()| {
                    checked((f.nvrtcCompileProgram)(
                        handle,
                        options.len() as c_int,
                        options.as_ptr(),
                    ))
                })
                .and_then(|()| match output {
                    Output::Cubin => fetch(f.nvrtcGetCUBINSize, f.nvrtcGetCUBIN),
                    Output::Ptx => fetch(f.nvrtcGetPTXSize, f.nvrtcGetPTX),
                })
                .map_err(|status| {
                    let log =
                        fetch(f.nvrtcGetProgramLogSize, f.nvrtcGetProgramLog).unwrap_or(vec![0]);
                    let (cause, log) =
                        (message((f.nvrtcGetErrorString)(status)), message(log.as_ptr().cast()));
                    error!(
                        Unavailable,
                        "NVRTC cannot compile {} for sm_{architecture}: {cause}: {log}", self.name
                    )
                });
            (f.nvrtcDestroyProgram)(&raw mut handle);
            image
        }
    }
}
