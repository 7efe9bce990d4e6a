//! Memory on a device, and the few kernels that the library runs on it.
//!
//! A [`Buffer`] owns flat typed memory on a [`Device`]. A [`View`] or [`ViewMut`] borrows such
//! memory from a buffer, a slice or an `ndarray` array, and is what collectives and kernels take.

pub(crate) mod arena;
mod buffer;
mod convert;
mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod dtype;
mod host_memory;
pub(crate) mod kernels;
mod pieces;
mod pool;
mod readback;
mod scratch;
mod stamp;
#[cfg(test)]
mod tests;
pub(crate) mod threads;
mod view;

use std::str::FromStr;
use std::{fmt, fs};

use once_cell::sync::Lazy;
use parking_lot::Mutex;

pub use self::buffer::Buffer;
pub use self::convert::{AsView, AsViewMut};
pub(crate) use self::dtype::with_element;
pub use self::dtype::{DType, Element};
pub(crate) use self::host_memory::HostMemory;
pub(crate) use self::pieces::PIECE;
pub(crate) use self::pool::Pool;
pub(crate) use self::readback::Readback;
pub(crate) use self::scratch::Scratch;
use self::scratch::ScratchCache;
pub(crate) use self::stamp::{Stamp, StampSource};
pub use self::view::{View, ViewMut};
use crate::error::{Error, Result, error};

/// Compiles functions for AVX-512, AVX2 and the baseline, and picks one at run time.
macro_rules! vectorised {
    ($($function:item)+) => {$(
        #[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+fma", "x86_64+avx2+f16c+fma"))]
        $function
    )+};
}

/// If `$view` is on a GPU, returns `$call` with `$stream` as that GPU's main stream.
macro_rules! on_gpu {
    ($view:expr, $stream:ident => $call:expr) => {
        #[cfg(feature = "cuda")]
        if let Some($stream) = $view.gpu_slice().map(|slice| slice.gpu.main_stream()) {
            return $call;
        }
    };
}

pub(crate) use {on_gpu, vectorised};

/// The variable that the launcher sets to `1` when it has put all ranks on one GPU.
pub(crate) const SHARE_GPU: &str = "DEVICEMESH_SHARE_GPU";

/// The GPUs that this process can see, or the reason why it can use none.
pub fn gpu_count() -> Result<usize> {
    #[cfg(feature = "cuda")]
    return cuda::driver::Driver::get().and_then(|driver| driver.ordinal(0).map(|_| driver.gpus));
    #[cfg(not(feature = "cuda"))]
    Err(built_without_cuda())
}

/// The address on the PCI bus of the GPU that a local rank will use, as Linux names it.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub(crate) fn gpu_pci_address(local_rank: usize) -> Result<String> {
    #[cfg(feature = "cuda")]
    return cuda::driver::Driver::get().and_then(|it| it.pci_address(it.ordinal(local_rank)?));
    #[cfg(not(feature = "cuda"))]
    Err(built_without_cuda())
}

#[cfg(not(feature = "cuda"))]
fn built_without_cuda() -> Error {
    error!(Unavailable, "devicemesh was built without its feature `cuda`")
}

/// Adds the advice to use the CPU to an error that says why GPUs cannot be used.
pub(crate) fn suggest_cpu(cause: Error) -> Error {
    Error::new(cause.kind(), format_args!("cannot use device \"cuda\": {cause}; or use \"cpu\""))
}

/// A back end, as users name it: `"cpu"` or `"cuda"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// Host memory, with collectives through shared memory.
    Cpu,
    /// One NVIDIA GPU for each rank.
    Cuda,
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
///
/// ```
/// use devicemesh::{Device, DeviceKind, DeviceMesh};
///
/// let mesh = DeviceMesh::new("cpu", [1], ["shard"])?;
/// assert_eq!((mesh.device(), mesh.device().kind()), (&Device::CPU, DeviceKind::Cpu));
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device(Backend);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Backend {
    Cpu,
    #[cfg(feature = "cuda")]
    Cuda(&'static cuda::Gpu),
}

impl Device {
    /// The host's own memory and processors.
    pub const CPU: Self = Self(Backend::Cpu);

    /// Opens the device of the rank that has this index on its host.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn open(kind: DeviceKind, local_rank: usize) -> Result<Self> {
        match kind {
            DeviceKind::Cpu => Ok(Self::CPU),
            #[cfg(feature = "cuda")]
            DeviceKind::Cuda => {
                let ordinal =
                    cuda::driver::Driver::get().and_then(|driver| driver.ordinal(local_rank));
                Ok(Self(Backend::Cuda(ordinal.and_then(cuda::Gpu::get).map_err(suggest_cpu)?)))
            }
            #[cfg(not(feature = "cuda"))]
            DeviceKind::Cuda => Err(suggest_cpu(built_without_cuda())),
        }
    }

    /// Which back end this is.
    pub fn kind(&self) -> DeviceKind {
        match self.0 {
            Backend::Cpu => DeviceKind::Cpu,
            #[cfg(feature = "cuda")]
            Backend::Cuda(_) => DeviceKind::Cuda,
        }
    }

    /// The bytes that this process now uses here. On the CPU that is its proportional set size, in
    /// which a page that `n` ranks share counts `1/n` for each. On a GPU it is what the library's
    /// buffers hold, without the driver's and NCCL's own memory.
    pub fn memory_used(&self) -> Result<usize> {
        match self.0 {
            Backend::Cpu => sum_of_sizes("/proc/self/smaps", "Pss:"),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => Ok(gpu.allocated.load(std::sync::atomic::Ordering::Relaxed)),
        }
    }

    /// The most bytes that this process has had here at any moment. On the CPU that is its peak resident size, in
    /// which a page that it shares with other ranks counts in full. On a GPU it is the peak of
    /// [`memory_used`](Self::memory_used).
    pub fn memory_peak(&self) -> Result<usize> {
        match self.0 {
            Backend::Cpu => sum_of_sizes("/proc/self/status", "VmHWM:"),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => Ok(gpu.most_allocated.load(std::sync::atomic::Ordering::Relaxed)),
        }
    }

    /// The bytes that the device has in all. On the CPU that is the host's memory, or the limit of the process's cgroup, which
    /// the ranks of a host share.
    pub fn memory_capacity(&self) -> usize {
        match self.0 {
            Backend::Cpu => {
                let host = rustix::system::sysinfo();
                let memory = host.totalram as u64 * u64::from(host.mem_unit);
                crate::os::cgroup::MemoryLimits::find(memory, 0).lowest().unwrap_or(memory) as usize
            }
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => gpu.properties.bytes,
        }
    }

    /// Gives back the memory that is kept for reuse, as PyTorch's `empty_cache` does: that of dropped
    /// [matrices](crate::nn::Matrix), and on a GPU what the driver's pool holds. It waits for a GPU.
    ///
    /// This is for other processes' sake, since an allocation that fails frees that memory by itself. The next
    /// step is slower. A model keeps its own buffers until it is dropped.
    pub fn release_idle_memory(&self) -> Result<()> {
        self.clear_scratch();
        // First, because this wait can give up behind a stuck collective, and the driver's cannot.
        self.synchronize()?;
        match self.0 {
            Backend::Cpu => Ok(()),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => gpu.trim_memory_pool(),
        }
    }

    /// Waits until a GPU has done all the work that it was given, as is needed to time that work. Reading
    /// values back waits by itself, and on the CPU there is nothing to wait for.
    pub fn synchronize(&self) -> Result<()> {
        match self.0 {
            Backend::Cpu => Ok(()),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => gpu.main_stream().synchronize(),
        }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn gpu(&self) -> Option<&'static cuda::Gpu> {
        match self.0 {
            Backend::Cpu => None,
            Backend::Cuda(gpu) => Some(gpu),
        }
    }

    /// Frees the idle [`Scratch`] buffers, and tells whether there were any.
    fn clear_scratch(&self) -> bool {
        self.scratch().lock().clear()
    }

    fn scratch(&self) -> &'static Mutex<ScratchCache> {
        static HOST: Lazy<Mutex<ScratchCache>> = Lazy::new(Mutex::default);
        match self.0 {
            Backend::Cpu => &HOST,
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => &gpu.scratch,
        }
    }
}

/// The bytes that the lines of a file in `/proc` with this label add up to.
fn sum_of_sizes(file: &str, label: &str) -> Result<usize> {
    let text =
        fs::read(file).map_err(|cause| Error::system("read this process's memory use", cause))?;
    let kib =
        |line: &str| line.strip_prefix(label)?.strip_suffix("kB")?.trim().parse::<usize>().ok();
    Ok(String::from_utf8_lossy(&text).lines().filter_map(kib).sum::<usize>() << 10)
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Backend::Cpu => self.kind().fmt(f),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => gpu.fmt(f),
        }
    }
}
