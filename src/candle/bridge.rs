//! Conversions between candle's devices and tensors and the library's.

use candle_core::{CpuStorage, DType as Type, Result, Storage, Tensor, bail};
use half::bf16;

#[cfg(feature = "candle-cuda")]
use crate::device::{AsView, AsViewMut};
use crate::device::{DType, Device, View, ViewMut, kernels};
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

/// Lends a tensor's elements as `f32`, row-major. They are copied only if their type or layout differs.
pub(super) fn read<T>(tensor: &Tensor, read: impl FnOnce(View<'_>) -> Result<T>) -> Result<T> {
    let tensor = tensor.detach().to_dtype(Type::F32)?.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let range = layout.start_offset()..layout.start_offset() + tensor.elem_count();
    match &*storage {
        Storage::Cpu(storage) => read(storage.as_slice::<f32>()?[range].into()),
        #[cfg(feature = "candle-cuda")]
        Storage::Cuda(storage) => read(storage.as_cuda_slice::<f32>()?.slice(range).as_view()?),
        _ => bail!("devicemesh cannot use a tensor on {:?}", tensor.device()),
    }
}

/// Allocates zeroed storage of `f32` or `bf16`, and has `fill` write to it.
pub(super) fn storage(
    device: &candle_core::Device,
    (dtype, len): (DType, usize),
    fill: impl FnOnce(ViewMut<'_>) -> Result<()>,
) -> Result<Storage> {
    macro_rules! of {
        ($type:ty, $variant:ident) => {
            match device {
                candle_core::Device::Cpu => {
                    let mut values = bytemuck::zeroed_vec::<$type>(len);
                    fill(values.as_mut_slice().into())?;
                    Ok(Storage::Cpu(CpuStorage::$variant(values)))
                }
                #[cfg(feature = "candle-cuda")]
                candle_core::Device::Cuda(device) => {
                    let mut values = device.alloc_zeros::<$type>(len)?;
                    fill(AsViewMut::as_view_mut(&mut values)?)?;
                    Ok(Storage::Cuda(candle_core::CudaStorage::wrap_cuda_slice(
                        values,
                        device.clone(),
                    )))
                }
                _ => bail!("devicemesh cannot make a tensor on {device:?}"),
            }
        };
    }
    if dtype == DType::BF16 { of!(bf16, BF16) } else { of!(f32, F32) }
}

/// Copies `values` into new storage of `dtype`. Both types are `f32` or `bf16`.
pub(super) fn copy_as(
    device: &candle_core::Device,
    values: View<'_>,
    dtype: DType,
) -> Result<Storage> {
    storage(device, (dtype, values.len()), |copy| Ok(convert(copy, values)?))
}

/// Copies elements, and casts them if the types differ.
pub(super) fn convert(to: ViewMut<'_>, from: View<'_>) -> crate::Result<()> {
    if to.dtype() == from.dtype() { kernels::copy(to, from) } else { kernels::cast(to, from, 1.0) }
}

/// A tensor with no history.
pub(super) fn tensor(storage: Storage, shape: &[usize]) -> Tensor {
    Tensor::from_storage(storage, shape, candle_core::op::BackpropOp::none(), false)
}

/// Copies a tensor into a matrix whose columns are the tensor's last dimension.
pub(super) fn matrix(tensor: &Tensor) -> Result<Matrix> {
    let columns = tensor.dim(candle_core::D::Minus1)?;
    read(tensor, |values| {
        let mut matrix = Matrix::blank(&values.device(), [values.len() / columns.max(1), columns])?;
        matrix.view_mut().copy_from(&values)?;
        Ok(matrix)
    })
}

/// Copies token ids by way of the host, where their range is checked.
pub(super) fn tokens(ids: &Tensor, device: &Device) -> Result<Tokens> {
    Ok(Tokens::new(device, ids_on_host(ids)?)?)
}

pub(super) fn ids_on_host(ids: &Tensor) -> Result<Vec<i64>> {
    if !ids.dtype().is_int() {
        bail!("ids must be integers, not {:?}", ids.dtype());
    }
    ids.flatten_all()?.to_dtype(Type::I64)?.to_vec1()
}
