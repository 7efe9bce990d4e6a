//! What a process keeps for each GPU that it uses.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use cudarc::driver::{CudaContext, CudaStream};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::cublas::Blas;
use super::driver::{Driver, GpuProperties};
use super::module::Module;
use super::program::KERNELS;
use super::transfer::{Downloads, Uploads};
use super::{OrCannot, Stream, memory};
use crate::device::ScratchCache;
use crate::error::Result;

/// An open GPU. It lives as long as the process, so that all meshes share one main stream and views can
/// refer to it.
pub(crate) struct Gpu {
    pub properties: GpuProperties,
    stream: Arc<CudaStream>,
    /// candle's handle for this GPU. candle cannot be given a stream, so the one that it makes is our main stream.
    #[cfg(feature = "candle-cuda")]
    pub candle: candle_core::CudaDevice,
    /// The check of each job that uses this GPU. Buffers outlive their job, so its check is kept until the
    /// next job starts.
    checks: Mutex<Vec<Arc<dyn CollectiveCheck>>>,
    pub(in crate::device) scratch: Mutex<ScratchCache>,
    /// The bytes that the library has allocated.
    pub(in crate::device) allocated: AtomicUsize,
    pub(in crate::device) most_allocated: AtomicUsize,
    module: OnceCell<Module>,
    pub(super) uploads: Mutex<Uploads>,
    pub(super) downloads: Mutex<Downloads>,
    /// The pinned memory of dropped readbacks.
    pub(super) idle_readbacks: Mutex<Vec<&'static mut [u8]>>,
    pub(super) blas: OnceCell<Blas>,
}

/// Knows whether the results of collectives on a GPU are valid. A stream that has finished does not prove
/// that: it also finishes after an abort, and after ranks made different calls of one size.
pub(crate) trait CollectiveCheck: Send + Sync {
    /// The job's error, if it has failed.
    fn job_status(&self) -> Result<()>;

    /// Starts the check of all collectives whose results were taken.
    fn report(&self);

    /// Waits until those collectives are known to have matched.
    fn confirm(&self) -> Result<()>;
}

impl Gpu {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static GPUS: Mutex<BTreeMap<usize, &'static Gpu>> = Mutex::new(BTreeMap::new());
        let mut gpus = GPUS.lock();
        if let Some(gpu) = gpus.get(&ordinal) {
            return Ok(gpu);
        }
        let properties = Driver::get()?.properties(ordinal)?;
        // cudarc's tracking of events stays on, for users' own code. The library passes raw addresses,
        // which cudarc does not track, so work on different parts of one buffer is never serialised.
        #[cfg(not(feature = "candle-cuda"))]
        let stream = CudaContext::new(ordinal).and_then(|context| context.new_stream());
        #[cfg(feature = "candle-cuda")]
        let (stream, candle) = candle_core::CudaDevice::new_with_stream(ordinal)
            .map(|candle| (Ok(candle.cuda_stream()), candle))
            .map_err(|cause| {
                crate::error::error!(Unavailable, "candle cannot open GPU {ordinal}: {cause}")
            })?;
        let gpu = Self {
            properties,
            stream: stream.or_cannot(format_args!("open GPU {ordinal}"))?,
            #[cfg(feature = "candle-cuda")]
            candle,
            checks: Mutex::default(),
            scratch: Mutex::default(),
            allocated: AtomicUsize::new(0),
            most_allocated: AtomicUsize::new(0),
            module: OnceCell::new(),
            uploads: Mutex::default(),
            downloads: Mutex::default(),
            idle_readbacks: Mutex::default(),
            blas: OnceCell::new(),
        };
        memory::keep_freed(&gpu)?;
        // Kernels are loaded now, because a later load could wait for a running collective. Plain
        // collectives need no kernel, so an error is ignored here. The first launch meets it again, and
        // reports it.
        let _ = gpu.module();
        Ok(gpus.entry(ordinal).or_insert(Box::leak(Box::new(gpu))))
    }

    pub(super) fn module(&self) -> Result<&Module> {
        self.module.get_or_try_init(|| Module::load(self, &KERNELS))
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    /// Makes this the GPU that the calling thread's raw calls go to.
    pub fn bind(&self) -> Result<()> {
        self.context().bind_to_thread().or_cannot(format_args!("use {self}"))
    }

    pub fn main_stream(&'static self) -> Stream<'static> {
        Stream { gpu: self, raw: &self.stream }
    }

    /// A new stream for collectives. Its kernels go ahead of the main stream's, since peers may be waiting
    /// for them.
    pub fn high_priority_stream(&self) -> Result<Arc<CudaStream>> {
        self.context()
            .new_stream_with_priority(-1)
            .or_cannot(format_args!("make a stream on {self}"))
    }

    pub fn add_collective_check(&self, check: Arc<dyn CollectiveCheck>) {
        let mut checks = self.checks.lock();
        checks.retain(|known| Arc::strong_count(known) > 1);
        checks.push(check);
    }

    pub(super) fn checks(&self) -> Vec<Arc<dyn CollectiveCheck>> {
        self.checks.lock().clone()
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Gpu {}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.context().ordinal())
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
