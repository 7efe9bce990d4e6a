//! Conversions between candle's devices and tensors and the library's.

#[cfg(feature = "candle-cuda")]
use candle_core::backend::BackendDevice;
#[cfg(feature = "candle-cuda")]
use candle_core::cuda::{CudaStorage, CudaStorageSlice};
use candle_core::{CpuStorage, DType as Type, Result, Storage, Tensor, bail};

use crate::device::{AsView, AsViewMut, DType, Device, View, ViewMut};
use crate::nn::raw::{all, convert};
use crate::nn::{Matrix, Tokens};

/// candle's handle for `device`. On a GPU it uses the library's stream.
pub(super) fn device_of(device: &Device) -> Result<candle_core::Device> {
    #[cfg(feature = "candle-cuda")]
    if let Some(gpu) = device.gpu() {
        return Ok(candle_core::Device::Cuda(gpu.candle.clone()));
    }
    if *device != Device::CPU {
        bail!(
            "candle cannot use {device} without the feature candle-cuda; build with that, or use \"cpu\""
        );
    }
    Ok(candle_core::Device::Cpu)
}

pub(super) fn type_of(dtype: DType) -> Type {
    if dtype == DType::BF16 { Type::BF16 } else { Type::F32 }
}

/// Whether the library's kernels can work on these tensors where they lie, and in their type.
pub(super) fn has_kernels(tensors: &[&Tensor]) -> bool {
    let is_ours = |tensor: &&Tensor| match &*tensor.storage_and_layout().0 {
        Storage::Cpu(_) => true,
        #[cfg(feature = "candle-cuda")]
        storage @ Storage::Cuda(_) => view_of(storage)
            .is_ok_and(|view| view.gpu_slice().is_some_and(|slice| slice.user_stream().is_none())),
        _ => false,
    };
    tensors.iter().all(|tensor| matches!(tensor.dtype(), Type::F32 | Type::BF16) && is_ours(tensor))
}

/// Lends the elements of tensors of `f32` or `bf16`, row-major. They are copied only if they lie in another order.
pub(super) fn lend<const N: usize, T>(
    tensors: [&Tensor; N],
    read: impl FnOnce([View<'_>; N]) -> Result<T>,
) -> Result<T> {
    let dense =
        tensors.iter().map(|tensor| tensor.detach().contiguous()).collect::<Result<Vec<_>>>()?;
    let locked = Vec::from_iter(dense.iter().map(Tensor::storage_and_layout));
    let views = locked.iter().map(|(storage, layout)| {
        // An empty tensor may start past the end of its storage.
        let len = layout.shape().elem_count();
        let start = if len == 0 { 0 } else { layout.start_offset() };
        Ok(view_of(storage)?.slice(start..start + len)?)
    });
    let views = views.collect::<Result<Vec<_>>>()?;
    read(std::array::from_fn(|index| views[index]))
}

/// Lends a tensor's elements as `f32`, row-major. They are copied only if their type or layout differs.
pub(super) fn read<T>(tensor: &Tensor, read: impl FnOnce(View<'_>) -> Result<T>) -> Result<T> {
    lend([&tensor.detach().to_dtype(Type::F32)?], |[values]| read(values))
}

fn view_of(storage: &Storage) -> Result<View<'_>> {
    Ok(match storage {
        Storage::Cpu(CpuStorage::F32(values)) => values.as_view()?,
        Storage::Cpu(CpuStorage::BF16(values)) => values.as_view()?,
        #[cfg(feature = "candle-cuda")]
        Storage::Cuda(CudaStorage { slice: CudaStorageSlice::F32(values), .. }) => {
            AsView::as_view(values)?
        }
        #[cfg(feature = "candle-cuda")]
        Storage::Cuda(CudaStorage { slice: CudaStorageSlice::BF16(values), .. }) => {
            AsView::as_view(values)?
        }
        _ => bail!(
            "devicemesh cannot use a tensor of {:?} on {:?}",
            storage.dtype(),
            storage.device()
        ),
    })
}

fn view_mut_of(storage: &mut Storage) -> Result<ViewMut<'_>> {
    Ok(match storage {
        Storage::Cpu(CpuStorage::F32(values)) => values.as_view_mut()?,
        Storage::Cpu(CpuStorage::BF16(values)) => values.as_view_mut()?,
        #[cfg(feature = "candle-cuda")]
        Storage::Cuda(CudaStorage { slice: CudaStorageSlice::F32(values), .. }) => {
            AsViewMut::as_view_mut(values)?
        }
        #[cfg(feature = "candle-cuda")]
        Storage::Cuda(CudaStorage { slice: CudaStorageSlice::BF16(values), .. }) => {
            AsViewMut::as_view_mut(values)?
        }
        _ => unreachable!("`zeros` makes no other storage"),
    })
}

fn zeros(device: &candle_core::Device, (dtype, len): (DType, usize)) -> Result<Storage> {
    Ok(match (device, dtype) {
        (candle_core::Device::Cpu, DType::BF16) => {
            Storage::Cpu(CpuStorage::BF16(bytemuck::zeroed_vec(len)))
        }
        (candle_core::Device::Cpu, _) => Storage::Cpu(CpuStorage::F32(bytemuck::zeroed_vec(len))),
        #[cfg(feature = "candle-cuda")]
        (candle_core::Device::Cuda(device), _) => {
            Storage::Cuda(device.zeros_impl(&len.into(), type_of(dtype))?)
        }
        _ => bail!("devicemesh cannot make a tensor on {device:?}"),
    })
}

/// Allocates zeroed storages of `f32` or `bf16`, and has `fill` write to them.
pub(super) fn storages<const N: usize>(
    device: &candle_core::Device,
    types_and_lengths: [(DType, usize); N],
    fill: impl FnOnce([ViewMut<'_>; N]) -> Result<()>,
) -> Result<[Storage; N]> {
    let mut storages = all(types_and_lengths.map(|it| Ok(zeros(device, it)?)))?;
    fill(all(storages.each_mut().map(|storage| Ok(view_mut_of(storage)?)))?).map(|()| storages)
}

/// As [`storages`], for one.
pub(super) fn storage(
    device: &candle_core::Device,
    type_and_length: (DType, usize),
    fill: impl FnOnce(ViewMut<'_>) -> Result<()>,
) -> Result<Storage> {
    storages(device, [type_and_length], |[values]| fill(values)).map(|[storage]| storage)
}

/// The type and length of a storage like these elements.
pub(super) fn like(values: View<'_>) -> (DType, usize) {
    (values.dtype(), values.len())
}

/// Copies `values` into new storage of `dtype`. Both types are `f32` or `bf16`.
pub(super) fn copy_as(
    device: &candle_core::Device,
    values: View<'_>,
    dtype: DType,
) -> Result<Storage> {
    storage(device, (dtype, values.len()), |copy| Ok(convert(copy, values)?))
}

/// A tensor with no history.
pub(super) fn tensor(storage: Storage, shape: &[usize]) -> Tensor {
    Tensor::from_storage(storage, shape, candle_core::op::BackpropOp::none(), false)
}

/// Copies a tensor into a matrix whose columns are the tensor's last dimension.
pub(super) fn matrix(tensor: &Tensor) -> Result<Matrix> {
    let columns = tensor.dim(candle_core::D::Minus1)?;
    read(tensor, |values| {
        let mut matrix =
            Matrix::blank(&values.device(), DType::F32, [values.len() / columns.max(1), columns])?;
        matrix.view_mut().copy_from(&values)?;
        Ok(matrix)
    })
}

/// Copies a tensor of `f32` or `bf16` into a matrix of that type, and of this shape.
pub(super) fn matrix_as(tensor: &Tensor, shape: [usize; 2]) -> Result<Matrix> {
    lend([tensor], |[values]| {
        let mut matrix = Matrix::blank(&values.device(), values.dtype(), shape)?;
        matrix.view_mut().copy_from(&values)?;
        Ok(matrix)
    })
}

/// Copies token ids by way of the host, where their range is checked. Ids that are on a GPU make the host wait.
pub(super) fn tokens(ids: &Tensor, device: &Device) -> Result<Tokens> {
    Ok(Tokens::new(device, ids_on_host(ids)?)?)
}

pub(super) fn ids_on_host(ids: &Tensor) -> Result<Vec<i64>> {
    if !ids.dtype().is_int() {
        bail!("ids must be integers, not {:?}", ids.dtype());
    }
    ids.flatten_all()?.to_dtype(Type::I64)?.to_vec1()
}
