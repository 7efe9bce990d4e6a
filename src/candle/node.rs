//! A node of candle's graph whose value is computed already, and whose backward is a closure.

use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, Storage, Tensor, bail,
};
use parking_lot::Mutex;

use super::bridge;

/// A tensor of `storage` that depends on `input`. `backward` gets that tensor and its gradient, and
/// returns the gradient of `input`. It may return `None` only if `input` is a variable or has no history;
/// otherwise candle panics.
///
/// candle calls `backward` only if `input` or `anchor` depends on a variable. So a variable as `anchor`
/// makes sure of the call. `anchor` gets no gradient.
pub(super) fn node(
    [input, anchor]: [&Tensor; 2],
    storage: Storage,
    shape: &[usize],
    backward: impl Fn(&Tensor, &Tensor) -> Result<Option<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    node_of_three([input, anchor, anchor], storage, shape, move |result, gradient| {
        Ok([backward(result, gradient)?, None, None])
    })
}

/// As [`node`], for three inputs, each of which may get a gradient.
pub(super) fn node_of_three(
    [first, second, third]: [&Tensor; 3],
    storage: Storage,
    shape: &[usize],
    backward: impl Fn(&Tensor, &Tensor) -> Result<[Option<Tensor>; 3]> + Send + Sync + 'static,
) -> Result<Tensor> {
    first.apply_op3(
        second,
        third,
        Node { storage: Mutex::new(Some(storage)), shape: shape.into(), backward },
    )
}

/// A copy of a tensor's elements, for a [`node`].
pub(super) fn storage_of(tensor: &Tensor) -> Result<Storage> {
    if bridge::has_kernels(&[tensor]) {
        return bridge::lend([tensor], |[values]| {
            bridge::copy_as(tensor.device(), values, values.dtype())
        });
    }
    let dense = tensor.detach().force_contiguous()?;
    let (storage, layout) = dense.storage_and_layout();
    storage.try_clone(layout)
}

struct Node<F> {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
    backward: F,
}

impl<F: Fn(&Tensor, &Tensor) -> Result<[Option<Tensor>; 3]>> CustomOp3 for Node<F> {
    fn name(&self) -> &'static str {
        "devicemesh"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.shape.clone())),
            _ => bail!("an input is on the cpu, and its result is not"),
        }
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.shape.clone())),
            _ => bail!("an input is on a GPU, and its result is not"),
        }
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        result: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        (self.backward)(&result.detach(), gradient).map(Into::into)
    }
}
