//! Finding NVIDIA's shared libraries, and their functions.
//!
//! `cudarc` panics on a missing library or symbol, never tries `libnccl.so.2`, and does not look in
//! Python's wheels, which is where a machine with PyTorch has them. So it loads the driver alone.

#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, iter};

use once_cell::sync::Lazy;

use crate::error::{Result, error};

/// Where to look for a library, and what to say if it is nowhere.
pub(crate) struct Wanted {
    pub name: &'static str,
    /// Holds a path that is used in place of any search.
    pub variable: &'static str,
    /// In order of preference.
    pub files: Vec<String>,
    pub wheel: String,
}

/// A library that stays loaded for the life of the process.
pub(crate) struct Library {
    name: &'static str,
    handle: &'static libloading::Library,
    /// As it was asked for, which may be a bare file name.
    path: PathBuf,
}

impl Wanted {
    /// Tries the variable, then the system's search path, then the wheels of the active Python.
    pub fn load(&self) -> Result<Library> {
        let Self { name, variable, files, wheel } = self;
        if let Some(path) = env::var_os(variable).filter(|path| !path.is_empty()) {
            return Library::open(name, path.as_ref()).map_err(|cause| {
                error!(Unavailable, "{variable} is {path:?}, which cannot be loaded: {cause}")
            });
        }
        let in_wheels = iter::once_with(|| &*WHEELS).flat_map(|folders| {
            files.iter().flat_map(|file| folders.iter().map(move |f| f.join(file)))
        });
        let mut candidates = files.iter().map(PathBuf::from).chain(in_wheels);
        candidates.find_map(|path| Library::open(name, &path).ok()).ok_or_else(|| {
            error!(
                Unavailable,
                "{name} is missing: {} is neither on the library path nor in Python's packages; \
                 run `pip install {wheel}`, or set {variable} to its path",
                files[0]
            )
        })
    }
}

/// The folders `nvidia/*/lib` on the active Python's path.
static WHEELS: Lazy<Vec<PathBuf>> = Lazy::new(|| {
    let python =
        Command::new("python3").args(["-c", r"import sys; print(*sys.path, sep='\n')"]).output();
    let listing = python.map(|output| output.stdout).unwrap_or_default();
    let roots = listing.split(|&byte| byte == b'\n').map(|line| Path::new(OsStr::from_bytes(line)));
    // The current folder, which Python lists as "", is no place to take code from.
    let packages =
        roots.filter(|root| root.is_absolute()).flat_map(|root| fs::read_dir(root.join("nvidia")));
    packages.flatten().flatten().map(|package| package.path().join("lib")).collect()
});

impl Library {
    pub fn open(name: &'static str, path: &Path) -> Result<Self, String> {
        // SAFETY: Loading runs the library's initialisers. It is NVIDIA's, or one that the user named.
        let handle = unsafe { libloading::Library::new(path) }
            .map_err(|error| error.source().unwrap_or(&error).to_string())?;
        Ok(Self { name, handle: Box::leak(Box::new(handle)), path: path.into() })
    }

    /// # Safety
    ///
    /// `F` must be the function's type.
    pub unsafe fn function<F: Copy>(&self, symbol: &str) -> Result<F> {
        let Self { name, handle, path } = self;
        // SAFETY: The caller vouches for the type, and the library is never unloaded.
        let function = unsafe { handle.get::<F>(symbol) };
        function.map(|function| *function).map_err(|_| {
            error!(
                Unavailable,
                "{name} at {path:?} is too old, or is something else: it has no {symbol}"
            )
        })
    }

    /// The file in which the loader found `symbol`.
    pub fn path_of(&self, symbol: &str) -> Result<PathBuf> {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: Any symbol is an address. On success `dladdr` fills `info`, with a C string for a name.
        unsafe {
            Ok(match libc::dladdr(self.function(symbol)?, info.as_mut_ptr()) {
                0 => self.path.clone(),
                _ => OsStr::from_bytes(CStr::from_ptr(info.assume_init().dli_fname).to_bytes())
                    .into(),
            })
        }
    }
}

/// A message from one of the libraries, on one line.
///
/// # Safety
///
/// `text` must be null, or a C string.
pub(crate) unsafe fn message(text: *const c_char) -> String {
    // SAFETY: As the caller promises.
    let text = if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } };
    Vec::from_iter(text.to_string_lossy().split_whitespace()).join(" ")
}

/// Declares a struct of C functions, and `resolve`, which finds them all in a [`Library`]. The
/// signatures must be those of the library's header.
macro_rules! functions {
    ($visibility:vis struct $name:ident { $(fn $function:ident($($parameter:ty),*) -> $result:ty;)+ }) => {
        #[allow(non_snake_case)]
        $visibility struct $name {
            $(pub $function: unsafe extern "C" fn($($parameter),*) -> $result,)+
        }

        impl $name {
            fn resolve(library: &$crate::device::cuda::library::Library) -> $crate::Result<Self> {
                // SAFETY: The signatures are the header's.
                unsafe { Ok(Self { $($function: library.function(stringify!($function))?,)+ }) }
            }
        }
    };
}

pub(crate) use functions;
