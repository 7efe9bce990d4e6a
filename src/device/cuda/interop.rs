//! `cudarc`'s slices as the library's views, and the other way round.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
};

use super::memory::Owner;
use super::nvrtc::Nvrtc;
use super::{Gpu, GpuSlice};
use crate::device::{AsView, AsViewMut, Device, Element, View, ViewMut};
use crate::error::{Error, Result, ensure, error};

impl Device {
    /// The stream on which a GPU's kernels run. The library orders its collectives against it, so
    /// what you launch there needs no events of your own.
    pub fn cuda_stream(&self) -> Result<&Arc<CudaStream>> {
        let gpu = self.gpu().ok_or_else(|| error!(Invalid, "device {self} has no CUDA stream"))?;
        // cudarc does not look in Python's wheels for the compiler, but finds one that is loaded.
        let _ = Nvrtc::get();
        Ok(gpu.main_stream().raw)
    }
}

impl<'a> View<'a> {
    /// The elements of a GPU buffer, for use on its [stream](Device::cuda_stream).
    pub fn as_cuda<T: Element>(self) -> Result<CudaView<'a, T>> {
        self.expect::<T>()?;
        let Some(slice @ GpuSlice { owner: Owner::Library(memory), .. }) = self.gpu_slice() else {
            return Err(not_a_gpu_buffer(self));
        };
        let start = (slice.address - memory.gpu_slice().address) as usize;
        // SAFETY: Any bytes are an `Element`, and views start at whole elements of aligned memory.
        let typed = unsafe { memory.slice.slice(start..start + slice.len).transmute(self.len()) };
        Ok(typed.expect("the slice has these elements"))
    }
}

impl<'a> ViewMut<'a> {
    /// The elements of a GPU buffer, for writing on its [stream](Device::cuda_stream).
    pub fn into_cuda<T: Element>(self) -> Result<CudaViewMut<'a, T>> {
        self.view().as_cuda::<T>()?;
        let len = self.len();
        let (memory, range): (_, Range<usize>) =
            self.into_gpu_memory().expect("`as_cuda` has checked");
        let mut bytes: CudaViewMut<'a, u8> = memory.slice.slice_mut(range);
        // SAFETY: As in `as_cuda`. The typed view refers to `memory`, which is borrowed for `'a`, and
        // not to `bytes`, which is dropped.
        unsafe {
            let typed = bytes.transmute_mut(len).expect("the slice has these elements");
            Ok(std::mem::transmute::<CudaViewMut<'_, T>, CudaViewMut<'a, T>>(typed))
        }
    }
}

fn not_a_gpu_buffer(view: View<'_>) -> Error {
    error!(Invalid, "{view} on {} are not part of a GPU buffer of this library", view.device())
}

fn gpu_slice_of<T>(slice: &impl DevicePtr<T>) -> Result<GpuSlice<'_>> {
    let stream = slice.stream();
    let gpu = Gpu::get(stream.context().ordinal())?;
    ensure!(stream.context() == gpu.context(), "a slice on {gpu} must be of its primary context");
    Ok(GpuSlice {
        gpu,
        address: slice.device_ptr(stream).0,
        len: slice.num_bytes(),
        owner: Owner::User(stream),
    })
}

macro_rules! readable {
    ($($type:ty),+) => {$(
        /// A library call on this slice is ordered as if it ran on the slice's own stream.
        impl<T: Element> AsView for $type {
            fn as_view(&self) -> Result<View<'_>> {
                Ok(View::on_gpu(gpu_slice_of(self)?, T::DTYPE))
            }
        }
    )+};
}

macro_rules! writable {
    ($($type:ty),+) => {$(
        impl<T: Element> AsViewMut for $type {
            fn as_view_mut(&mut self) -> Result<ViewMut<'_>> {
                // cudarc then makes the slice's stream wait for readers on other streams.
                let stream = Arc::clone(self.stream());
                drop(self.device_ptr_mut(&stream));
                Ok(ViewMut::of_user(gpu_slice_of(self)?, T::DTYPE))
            }
        }
    )+};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
