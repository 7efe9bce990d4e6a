//! Memory on a device, and the few kernels that the library runs on it.
//!
//! A [`Buffer`] owns flat typed memory on a [`Device`]. A [`View`] or [`ViewMut`] borrows such
//! memory from a buffer, a slice or an `ndarray` array, and is what collectives and kernels take.

pub(crate) mod arena;
mod buffer;
mod convert;
mod cpu;
mod dtype;
pub(crate) mod kernels;
mod pool;
mod scratch;
mod view;

use std::str::FromStr;
use std::{fmt, fs, io};

use once_cell::sync::Lazy;
use parking_lot::Mutex;

pub use self::buffer::Buffer;
pub use self::convert::{AsView, AsViewMut};
pub(crate) use self::dtype::with_element;
pub use self::dtype::{DType, Element};
pub(crate) use self::pool::Pool;
pub(crate) use self::scratch::Scratch;
pub use self::view::{View, ViewMut};
use crate::error::{Error, Result, error};

/// Compiles functions for AVX-512, AVX2 and the baseline, and picks one at run time.
macro_rules! vectorised {
    ($($function:item)+) => {$(
        #[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2+f16c"))]
        $function
    )+};
}

pub(crate) use vectorised;

/// A back end, as users name it: `"cpu"` or `"cuda"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// Host memory, with collectives through shared memory.
    Cpu,
    /// One NVIDIA GPU for each rank.
    Cuda,
}

impl DeviceKind {
    /// The first of CUDA and the CPU that has a device for each of this many ranks on this host.
    pub fn best_for(local_ranks: usize) -> Self {
        let last_rank = local_ranks.saturating_sub(1);
        Device::open(Self::Cuda, last_rank).map_or(Self::Cpu, |device| device.kind())
    }
}

impl AsRef<str> for DeviceKind {
    fn as_ref(&self) -> &str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        }
    }
}

impl FromStr for DeviceKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Cpu, Self::Cuda].into_iter().find(|kind| kind.as_ref() == name);
        known.ok_or_else(|| error!(Invalid, "unknown device {name:?}; use \"cpu\" or \"cuda\""))
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_ref())
    }
}

/// The place where one rank keeps its buffers and computes. A mesh picks one for each rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device(Backend);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Backend {
    Cpu,
}

impl Device {
    /// The host's own memory and processors.
    pub const CPU: Self = Self(Backend::Cpu);

    pub(crate) fn open(kind: DeviceKind, _local_rank: usize) -> Result<Self> {
        match kind {
            DeviceKind::Cpu => Ok(Self::CPU),
            DeviceKind::Cuda => Err(error!(
                Unavailable,
                "device \"cuda\" is not available: this version of devicemesh has no CUDA back end; use \"cpu\""
            )),
        }
    }

    /// Which back end this is.
    pub fn kind(&self) -> DeviceKind {
        match self.0 {
            Backend::Cpu => DeviceKind::Cpu,
        }
    }

    /// The bytes that this process now uses here. On the CPU that is its proportional set size, in
    /// which a page that `n` ranks share counts `1/n` for each.
    pub fn memory_used(&self) -> Result<usize> {
        match self.0 {
            Backend::Cpu => proportional_set_size()
                .map_err(|cause| Error::system("read this process's memory use", cause)),
        }
    }

    fn scratch(&self) -> &'static Mutex<Pool> {
        static HOST: Lazy<Mutex<Pool>> = Lazy::new(|| Mutex::new(Pool::new(&Device::CPU)));
        match self.0 {
            Backend::Cpu => &HOST,
        }
    }
}

fn proportional_set_size() -> io::Result<usize> {
    let maps = fs::read_to_string("/proc/self/smaps")?;
    let kib =
        |line: &str| line.strip_prefix("Pss:")?.strip_suffix("kB")?.trim().parse::<usize>().ok();
    Ok(maps.lines().filter_map(kib).sum::<usize>() << 10)
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind().fmt(f)
    }
}
