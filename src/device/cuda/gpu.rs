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
use super::kernels::KERNELS;
use super::module::Module;
use super::transfer::{Downloads, Uploads};
use super::{OrCannot, Stream, memory};
use crate::device::ScratchCache;
use crate::error::Result;

/// It lives as long as the process, so that all meshes share one stream and views can name it.
pub(crate) struct Gpu {
    pub properties: GpuProperties,
    stream: Arc<CudaStream>,
    /// Its stream is the main one. candle cannot be given a stream, so we take the one that it makes.
    #[cfg(feature = "candle-cuda")]
    pub candle: candle_core::CudaDevice,
    /// One outlives its job, as buffers do, until the next job starts.
    checks: Mutex<Vec<Arc<dyn CollectiveCheck>>>,
    pub(in crate::device) scratch: Mutex<ScratchCache>,
    /// The bytes that the library has allocated.
    pub(in crate::device) allocated: AtomicUsize,
    module: OnceCell<Module>,
    pub(super) uploads: Mutex<Uploads>,
    pub(super) downloads: Mutex<Downloads>,
    /// The pinned memory of dropped readbacks.
    pub(super) idle_readbacks: Mutex<Vec<&'static mut [u8]>>,
    pub(super) blas: OnceCell<Blas>,
}

/// Knows whether what collectives have left on a GPU can be believed. A stream that has ended does
/// not say so: it also ends after an abort, and after ranks made different calls of one size.
pub(crate) trait CollectiveCheck: Send + Sync {
    /// Fails if the job has.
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
        // cudarc's tracking of events stays on, for users' own code. The library passes addresses,
        // which it does not see, so parts of one buffer never wait for each other.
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
            module: OnceCell::new(),
            uploads: Mutex::default(),
            downloads: Mutex::default(),
            idle_readbacks: Mutex::default(),
            blas: OnceCell::new(),
        };
        memory::keep_freed(&gpu)?;
        // Now, because loading a kernel may wait for a collective that is running. Plain collectives need
        // no kernel, so a failure is left for the first launch to meet again and report.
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

    /// A stream whose kernels get their turn before the main stream's, as peers may be waiting.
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
