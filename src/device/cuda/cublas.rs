//! Matrix products on a GPU.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_longlong, c_void};
use std::path::PathBuf;
use std::ptr;

use cudarc::driver::sys::CUstream;
use half::bf16;
use once_cell::sync::Lazy;
use parking_lot::Mutex;

use super::Gpu;
use super::driver::toolkit;
use super::library::{functions, message};
use crate::device::{DType, View, ViewMut};
use crate::error::{Error, ErrorKind, Result, ensure, error};

// As in cublas_api.h and library_types.h.
const STATUS_ALLOC_FAILED: c_int = 3;
const R_32F: c_int = 0;
const R_16BF: c_int = 14;
const COMPUTE_32F: c_int = 68;
const GEMM_DEFAULT: c_int = -1;
const MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;

functions! {
    struct Functions {
        fn cublasGetProperty(c_int, *mut c_int) -> c_int;
        fn cublasGetStatusString(c_int) -> *const c_char;
        fn cublasCreate_v2(*mut *mut c_void) -> c_int;
        fn cublasSetStream_v2(*mut c_void, CUstream) -> c_int;
        fn cublasSetMathMode(*mut c_void, c_int) -> c_int;
        fn cublasGemmEx(
            *mut c_void, c_int, c_int, c_int, c_int, c_int,
            *const f32, u64, c_int, c_int, u64, c_int, c_int,
            *const f32, u64, c_int, c_int, c_int, c_int
        ) -> c_int;
        fn cublasGemmStridedBatchedEx(
            *mut c_void, c_int, c_int, c_int, c_int, c_int,
            *const f32, u64, c_int, c_int, c_longlong, u64, c_int, c_int, c_longlong,
            *const f32, u64, c_int, c_int, c_longlong, c_int, c_int, c_int
        ) -> c_int;
    }
}

pub(crate) struct Cublas {
    pub path: PathBuf,
    pub version: [c_int; 3],
    functions: Functions,
}

/// A GPU's cuBLAS handle, which is tied to its main stream.
pub(super) struct Blas(Mutex<Handle>);

struct Handle(*mut c_void);

// SAFETY: Any thread may use a handle, one at a time.
unsafe impl Send for Handle {}

impl Cublas {
    pub fn get() -> Result<&'static Self> {
        static CUBLAS: Lazy<Result<Cublas>> = Lazy::new(|| {
            let search = toolkit("cuBLAS", "DEVICEMESH_CUBLAS_LIB", "libcublas", "nvidia-cublas");
            search.load(|library| {
                let (functions, mut version) = (Functions::resolve(library)?, [0; 3]);
                for (property, part) in (0..).zip(&mut version) {
                    // SAFETY: It writes one integer.
                    unsafe { (functions.cublasGetProperty)(property, part) };
                }
                Ok(Cublas { path: library.path.clone(), version, functions })
            })
        });
        CUBLAS.as_ref().map_err(Error::clone)
    }

    fn check(&self, status: c_int, gpu: &Gpu) -> Result<()> {
        let kind = match status {
            0 => return Ok(()),
            STATUS_ALLOC_FAILED => ErrorKind::OutOfMemory,
            _ => ErrorKind::System,
        };
        // SAFETY: It returns a static string for any status.
        let cause = unsafe { message((self.functions.cublasGetStatusString)(status)) };
        Err(Error::new(kind, format_args!("cuBLAS cannot multiply on {gpu}: {cause}")))
    }

    fn open(&self, gpu: &'static Gpu) -> Result<Blas> {
        let (mut handle, f) = (ptr::null_mut(), &self.functions);
        // SAFETY: The first call writes a handle, which the others take. The stream never ends.
        unsafe {
            self.check((f.cublasCreate_v2)(&raw mut handle), gpu)?;
            self.check((f.cublasSetStream_v2)(handle, gpu.main_stream().raw.cu_stream()), gpu)?;
            // By default cuBLAS may round partial sums to the type of the result.
            let mode = MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
            self.check((f.cublasSetMathMode)(handle, mode), gpu)?;
        }
        Ok(Blas(Mutex::new(Handle(handle))))
    }
}

/// The sizes of a batch of products of `[rows, inner]` by `[inner, columns]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub batch: usize,
    pub rows: usize,
    pub inner: usize,
    pub columns: usize,
}

/// Where a batch of row-major matrices lies in some memory, in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strides {
    /// The start of the first matrix.
    pub offset: usize,
    /// From one stored row to the next.
    pub row: usize,
    /// From one matrix to the next.
    pub matrix: usize,
}

/// One side of a batch of products.
#[derive(Clone, Copy)]
pub(crate) struct Factors<'a> {
    pub values: View<'a>,
    pub strides: Strides,
    /// Whether the product takes the transpose of each stored matrix.
    pub transposed: bool,
}

/// An operand as cuBLAS takes it.
struct Operand {
    address: u64,
    data_type: c_int,
    leading: c_int,
    stride: c_longlong,
}

impl Gpu {
    /// `product = kept * product + left * right` for each matrix of a batch. The factors are both `f32` or both bf16,
    /// and the product has their type or `f32`. Sums are in full `f32`, since cuBLAS uses TF32 only when asked to.
    /// No size may be zero.
    pub fn multiply(
        &'static self,
        (product, strides, kept): (ViewMut<'_>, Strides, f32),
        [left, right]: [Factors<'_>; 2],
        sizes @ Sizes { batch, rows, inner, columns }: Sizes,
    ) -> Result<()> {
        let dtype = left.values.dtype();
        ensure!(
            right.values.dtype() == dtype && [dtype, DType::F32].contains(&product.dtype()),
            "cannot multiply {} by {} into {}",
            left.values,
            right.values,
            product.view()
        );
        assert!(batch == 1 || strides.matrix >= rows * strides.row, "the products overlap");
        let stored = |factors: Factors<'_>, [rows, columns]: [usize; 2]| {
            let shape = if factors.transposed { [columns, rows] } else { [rows, columns] };
            self.operand(factors.values, factors.strides, batch, shape)
        };
        let (a, b) = (stored(left, [rows, inner])?, stored(right, [inner, columns])?);
        let c = self.operand(product.view(), strides, batch, [rows, columns])?;
        let [Ok(batch), Ok(rows), Ok(inner), Ok(columns)] =
            [batch, rows, inner, columns].map(c_int::try_from)
        else {
            return Err(error!(Invalid, "cuBLAS multiplies no sizes as large as {sizes:?}"));
        };
        let cublas = Cublas::get()?;
        self.bind()?;
        let handle = self.blas.get_or_try_init(|| cublas.open(self))?.0.lock();
        // cuBLAS reads by columns, so it sees each matrix transposed, and computes Cᵀ = Bᵀ Aᵀ.
        // SAFETY: Each operand's memory holds its matrices, as `operand` asserts, and is freed in stream order.
        #[rustfmt::skip]
        let status = unsafe {
            if batch == 1 {
                (cublas.functions.cublasGemmEx)(
                    handle.0, right.transposed.into(), left.transposed.into(), columns, rows, inner,
                    &1.0, b.address, b.data_type, b.leading, a.address, a.data_type, a.leading,
                    &kept, c.address, c.data_type, c.leading, COMPUTE_32F, GEMM_DEFAULT,
                )
            } else {
                (cublas.functions.cublasGemmStridedBatchedEx)(
                    handle.0, right.transposed.into(), left.transposed.into(), columns, rows, inner,
                    &1.0, b.address, b.data_type, b.leading, b.stride, a.address, a.data_type, a.leading, a.stride,
                    &kept, c.address, c.data_type, c.leading, c.stride, batch, COMPUTE_32F, GEMM_DEFAULT,
                )
            }
        };
        cublas.check(status, self)
    }

    fn operand(
        &'static self,
        values: View<'_>,
        strides: Strides,
        batch: usize,
        [rows, columns]: [usize; 2],
    ) -> Result<Operand> {
        assert!(batch > 0 && rows > 0 && (1..=strides.row).contains(&columns));
        let len = (batch - 1) * strides.matrix + (rows - 1) * strides.row + columns;
        let (values, stream) =
            (values.slice(strides.offset..strides.offset + len)?, self.main_stream());
        let (address, data_type) = match values.dtype() {
            DType::BF16 => (stream.address::<bf16>(values)?, R_16BF),
            _ => (stream.address::<f32>(values)?, R_32F),
        };
        let leading = c_int::try_from(strides.row)
            .map_err(|_| error!(Invalid, "cuBLAS takes no rows of {} elements", strides.row))?;
        Ok(Operand { address, data_type, leading, stride: strides.matrix as c_longlong })
    }
}
