//! Finding NVIDIA's shared libraries, and their functions.
//!
//! `cudarc` panics on a missing library or symbol, never tries `libnccl.so.2`, and does not look in
//! Python's wheels, which is where a machine with PyTorch has the libraries. So `cudarc` loads only the
//! driver.

#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, iter, ptr};

use libloading::os::unix::Library as Handle;
use once_cell::sync::Lazy;

use crate::error::{Result, error};

/// Where to look for a library, and what to say if it is nowhere.
pub(crate) struct LibrarySearch {
    pub name: &'static str,
    /// The environment variable whose path, if it is set, replaces the search.
    pub variable: &'static str,
    /// The library's file names, in order of preference.
    pub files: Vec<String>,
    /// The Python package that has it.
    pub wheel: String,
}

/// A library that stays loaded for the life of the process, unless a search rejects it.
pub(crate) struct Library {
    name: &'static str,
    handle: ManuallyDrop<Handle>,
    /// Where the loader found it.
    pub path: PathBuf,
}

impl LibrarySearch {
    /// Offers libraries to `accept` until it accepts one, and returns its result. If the variable is set,
    /// only its library is tried. Otherwise those on the library path are, and then those in the active
    /// Python's wheels.
    ///
    /// If `accept` fails, it must not have kept any of the library's functions.
    pub fn load<T>(&self, accept: impl Fn(&Library) -> Result<T>) -> Result<T> {
        let Self { name, variable, files, wheel } = self;
        if let Some(path) = env::var_os(variable).filter(|path| !path.is_empty()) {
            let library = Library::open(name, path.as_ref()).map_err(|cause| {
                error!(Unavailable, "{variable} is {path:?}, which cannot be loaded: {cause}")
            })?;
            return library.offer(accept).map_err(|cause| {
                error!(Unavailable, "{cause}; set {variable} to another, or unset it")
            });
        }
        let mut rejections = Vec::new();
        for path in self.candidates() {
            let rejection = match Library::open(name, &path).map(|it| it.offer(&accept)) {
                Ok(Ok(accepted)) => return Ok(accepted),
                Ok(Err(cause)) => cause.to_string(),
                Err(_) if path.is_relative() || !path.exists() => continue,
                Err(cause) => format!("{name} at {path:?} cannot be loaded: {cause}"),
            };
            // The loader's own search may have found a file that comes again by its path.
            if !rejections.contains(&rejection) {
                rejections.push(rejection);
            }
        }
        Err(match &rejections[..] {
            [] => error!(
                Unavailable,
                "{name} is missing: {} is neither on the library path nor in Python's packages; \
                 run `pip install {wheel}`, or set {variable} to its path",
                files[0]
            ),
            _ => error!(
                Unavailable,
                "{}; run `pip install --upgrade {wheel}`, or set {variable} to the path of a newer one",
                rejections.join("; ")
            ),
        })
    }

    /// The paths to try. A bare name yields only the loader's first find, or what is already loaded under
    /// that soname, so whole paths follow. Python is asked last, as that takes time.
    fn candidates(&self) -> impl Iterator<Item = PathBuf> {
        let library_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let listed =
            env::split_paths(&library_path).filter(|folder| folder.is_absolute()).collect();
        let within = move |folders: Vec<PathBuf>| {
            let paths = |file| folders.iter().map(move |folder| folder.join(file));
            Vec::from_iter(self.files.iter().flat_map(paths))
        };
        let folders = iter::once(listed).chain(iter::once_with(|| WHEELS.clone()));
        self.files.iter().map(PathBuf::from).chain(folders.flat_map(within))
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
        let raw = unsafe { Handle::new(path) }
            .map_err(|error| error.source().unwrap_or(&error).to_string())?
            .into_raw();
        // SAFETY: It has just been opened, and has no other owner.
        let (file, handle) = unsafe { (file_of(raw), Handle::from_raw(raw)) };
        Ok(Self { name, handle: ManuallyDrop::new(handle), path: file.unwrap_or(path.into()) })
    }

    /// Unloads the library if `accept` rejects it. The loader would otherwise go on giving it, and the
    /// libraries that came with it, to whoever asks for their sonames: an old cuBLAS would lend its
    /// cuBLASLt to a new one.
    fn offer<T>(self, accept: impl Fn(&Self) -> Result<T>) -> Result<T> {
        accept(&self).inspect_err(|_| drop(ManuallyDrop::into_inner(self.handle)))
    }

    /// # Safety
    ///
    /// `F` must be the function's type.
    pub unsafe fn function<F: Copy>(&self, symbol: &str) -> Result<F> {
        let Self { name, handle, path } = self;
        // SAFETY: The caller vouches for the type, and a library whose functions are kept is never unloaded.
        let function = unsafe { handle.get::<F>(symbol) };
        function.map(|function| *function).map_err(|_| {
            error!(
                Unavailable,
                "{name} at {path:?} is too old, or is something else: it has no {symbol}"
            )
        })
    }
}

/// The start of the loader's `struct link_map`.
#[repr(C)]
struct LinkMap {
    _base: usize,
    file: *const c_char,
}

/// The file in which the loader found a library.
///
/// # Safety
///
/// `handle` must be from `dlopen`, and still open.
unsafe fn file_of(handle: *mut c_void) -> Option<PathBuf> {
    let mut map: *const LinkMap = ptr::null();
    // SAFETY: On success it writes a pointer to the library's entry, whose name is a C string.
    unsafe {
        (libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) == 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr((*map).file).to_bytes()).into())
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
