//! The driver, and which of its GPUs is this rank's.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{CUdevice_attribute, CUevent, CUresult};
use once_cell::sync::Lazy;

use super::library::{Library, LibrarySearch, functions};
use crate::device::SHARE_GPU;
use crate::error::{Error, ErrorKind, Result, error};

/// The major versions of CUDA whose libraries can be used, newest first.
const MAJORS: [c_int; 2] = [13, 12];

functions! {
    pub(super) struct Functions {
        fn cuDriverGetVersion(*mut c_int) -> c_int;
        fn cuInit(u32) -> c_int;
        // `cudarc` may ask for a later version of this, which drivers before 12.8 lack.
        fn cuEventElapsedTime(*mut f32, CUevent, CUevent) -> c_int;
    }
}

/// A driver that has started. It may have no GPU.
pub(crate) struct Driver {
    pub path: PathBuf,
    /// The newest CUDA that it runs, as major and minor.
    pub version: [c_int; 2],
    pub gpus: usize,
    pub(super) functions: Functions,
}

/// What can be known of a GPU without making a context on it.
pub(crate) struct GpuProperties {
    pub name: String,
    pub uuid: [u8; 16],
    pub bytes: usize,
    /// The compute capability, as in `sm_90`.
    pub architecture: c_int,
}

impl Driver {
    /// Whether a driver is there at all, working or not.
    pub fn is_installed() -> bool {
        Self::library().is_some()
    }

    /// The library that `cudarc` will load.
    fn library() -> Option<Library> {
        let open = |file| Library::open("the NVIDIA driver", Path::new(file)).ok();
        open("libcuda.so").or_else(|| open("libcuda.so.1"))
    }

    pub fn get() -> Result<&'static Self> {
        static DRIVER: Lazy<Result<Driver>> = Lazy::new(Driver::start);
        DRIVER.as_ref().map_err(Error::clone)
    }

    fn start() -> Result<Self> {
        let library = Self::library().ok_or_else(|| {
            error!(
                Unavailable,
                "the NVIDIA driver is missing: libcuda.so.1 cannot be loaded; on a machine with a GPU, \
                 install the driver, or start the container with `--gpus all`"
            )
        })?;
        let (functions, mut version) = (Functions::resolve(&library)?, 0);
        // SAFETY: The first call writes one integer, and the second takes no pointer.
        let status = unsafe {
            (functions.cuDriverGetVersion)(&raw mut version);
            (functions.cuInit)(0)
        };
        let version @ [major, minor] = [version / 1000, version % 1000 / 10];
        if status != 0 && status != CUresult::CUDA_ERROR_NO_DEVICE as c_int {
            return Err(error!(
                Unavailable,
                "the NVIDIA driver does not start: cuInit gave error {status}; see what `nvidia-smi` says"
            ));
        }
        // Every function that `cudarc` will look up is in a driver this new.
        if major < MAJORS[1] {
            return Err(error!(
                Unavailable,
                "the NVIDIA driver is too old: it runs CUDA {major}.{minor}; install one for CUDA {} or later",
                MAJORS[1]
            ));
        }
        let gpus =
            if status == 0 { result::device::get_count().or_cannot("count GPUs")? } else { 0 };
        Ok(Self { path: library.path, version, gpus: gpus.unsigned_abs() as usize, functions })
    }

    /// The GPU of the rank that has this index on its host.
    pub fn ordinal(&self, local_rank: usize) -> Result<usize> {
        match self.gpus {
            0 => Err(error!(
                Unavailable,
                "the NVIDIA driver shows no GPU; check CUDA_VISIBLE_DEVICES"
            )),
            // CUDA_VISIBLE_DEVICES may show each rank its own GPU. If two have the same, they find out when
            // they make a group.
            1 => Ok(0),
            _ if sharing() => Ok(0),
            gpus if local_rank < gpus => Ok(local_rank),
            gpus => Err(error!(
                Unavailable,
                "this host has more ranks than GPUs: local rank {local_rank} needs its own, but there are \
                 {gpus}; start fewer ranks, or check values with `devicemesh run --share-gpu`"
            )),
        }
    }

    /// A GPU's address as Linux names it, such as `0000:dc:00.0`.
    pub fn pci_address(&self, ordinal: usize) -> Result<String> {
        use CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_PCI_BUS_ID as BUS, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID as SLOT,
            CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID as DOMAIN,
        };
        let find = || {
            let device = result::device::get(ordinal as c_int)?;
            // SAFETY: The driver has just given out `device`.
            let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
            Ok(format!(
                "{:04x}:{:02x}:{:02x}.0",
                attribute(DOMAIN)?,
                attribute(BUS)?,
                attribute(SLOT)?
            ))
        };
        find().or_cannot(format_args!("query GPU {ordinal}"))
    }

    pub fn properties(&self, ordinal: usize) -> Result<GpuProperties> {
        use CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
        };
        let describe = || {
            let device = result::device::get(ordinal as c_int)?;
            // SAFETY: The driver has just given out `device`.
            let (bytes, major, minor) = unsafe {
                let attribute = |attribute| result::device::get_attribute(device, attribute);
                (result::device::total_mem(device)?, attribute(MAJOR)?, attribute(MINOR)?)
            };
            let uuid = bytemuck::cast(result::device::get_uuid(device)?.bytes);
            Ok(GpuProperties {
                name: result::device::get_name(device)?,
                uuid,
                bytes,
                architecture: major * 10 + minor,
            })
        };
        describe().or_cannot(format_args!("query GPU {ordinal}"))
    }
}

/// Whether the launcher has put all ranks on one GPU.
pub(crate) fn sharing() -> bool {
    env::var_os(SHARE_GPU).is_some_and(|value| value == "1")
}

/// The major versions of CUDA that the driver runs, newest first. With no driver, all of them.
pub(crate) fn majors() -> Vec<c_int> {
    let newest = Driver::get().map_or(c_int::MAX, |driver| driver.version[0]);
    MAJORS.into_iter().filter(|&major| major <= newest).collect()
}

/// A library of the CUDA toolkit, in a version that the driver runs.
pub(super) fn toolkit(
    name: &'static str,
    variable: &'static str,
    stem: &str,
    wheel: &str,
) -> LibrarySearch {
    let majors = majors();
    LibrarySearch {
        name,
        variable,
        files: majors.iter().map(|major| format!("{stem}.so.{major}")).collect(),
        wheel: if majors[0] == 12 { format!("{wheel}-cu12") } else { wheel.into() },
    }
}

/// Gives the driver's errors their context.
pub(crate) trait OrCannot<T> {
    /// `action` completes "cannot ...".
    fn or_cannot(self, action: impl fmt::Display) -> Result<T>;
}

impl<T> OrCannot<T> for Result<T, DriverError> {
    fn or_cannot(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| {
            let kind = match error.0 {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
                _ => ErrorKind::System,
            };
            let text = error.error_string().unwrap_or(c"unknown error").to_string_lossy();
            Error::new(kind, format_args!("cannot {action}: {text} ({:?})", error.0))
        })
    }
}
