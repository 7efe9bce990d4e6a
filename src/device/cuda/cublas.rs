//! Matrix products on a GPU.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr;

use cudarc::driver::sys::CUstream;
use once_cell::sync::Lazy;
use parking_lot::Mutex;

use super::Gpu;
use super::driver::toolkit;
use super::library::{functions, message};
use crate::device::{View, ViewMut};
use crate::error::{Error, ErrorKind, Result, error};

const ALLOC_FAILED: c_int = 3;

functions! {
    struct Functions {
        fn cublasGetProperty(c_int, *mut c_int) -> c_int;
        fn cublasGetStatusString(c_int) -> *const c_char;
        fn cublasCreate_v2(*mut *mut c_void) -> c_int;
        fn cublasSetStream_v2(*mut c_void, CUstream) -> c_int;
        fn cublasSgemm_v2(
            *mut c_void, c_int, c_int, c_int, c_int, c_int,
            *const f32, u64, c_int, u64, c_int, *const f32, u64, c_int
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
        if status == 0 {
            return Ok(());
        }
        let kind = if status == ALLOC_FAILED { ErrorKind::OutOfMemory } else { ErrorKind::System };
        // SAFETY: It returns a static string for any status.
        let cause = unsafe { message((self.functions.cublasGetStatusString)(status)) };
        Err(Error::new(kind, format_args!("cuBLAS cannot multiply on {gpu}: {cause}")))
    }

    fn open(&self, gpu: &'static Gpu) -> Result<Blas> {
        let mut handle = ptr::null_mut();
        // SAFETY: The first call writes a handle, which the second takes with a stream that never ends.
        unsafe {
            self.check((self.functions.cublasCreate_v2)(&raw mut handle), gpu)?;
            self.check(
                (self.functions.cublasSetStream_v2)(handle, gpu.main_stream().raw.cu_stream()),
                gpu,
            )?;
        }
        Ok(Blas(Mutex::new(Handle(handle))))
    }
}

impl Gpu {
    /// `product = kept * product + left * right`, all row-major unless marked as transposed. It is in
    /// full `f32`, since cuBLAS uses TF32 only when asked to.
    pub fn multiply(
        &'static self,
        (product, kept): (ViewMut<'_>, f32),
        [(left, left_transposed), (right, right_transposed)]: [(View<'_>, bool); 2],
        sizes @ [rows, inner, columns]: [usize; 3],
    ) -> Result<()> {
        let lens =
            [(rows, columns), (rows, inner), (inner, columns)].map(|(m, n)| m.checked_mul(n));
        assert_eq!(lens, [product.len(), left.len(), right.len()].map(Some));
        let [Ok(rows), Ok(inner), Ok(columns)] = sizes.map(c_int::try_from) else {
            return Err(error!(Invalid, "cuBLAS multiplies no sizes as large as {sizes:?}"));
        };
        let [c, a, b] =
            [product.view(), left, right].map(|view| self.main_stream().address::<f32>(view));
        let (c, a, b, cublas) = (c?, a?, b?, Cublas::get()?);
        let lda = if left_transposed { rows } else { inner }.max(1);
        let ldb = if right_transposed { inner } else { columns }.max(1);
        self.bind()?;
        let handle = self.blas.get_or_try_init(|| cublas.open(self))?.0.lock();
        // cuBLAS reads by columns, so it sees each matrix transposed, and computes Cᵀ = Bᵀ Aᵀ.
        // SAFETY: Each operand holds exactly its matrix, as asserted, and is freed in stream order.
        #[rustfmt::skip]
        let status = unsafe {
            (cublas.functions.cublasSgemm_v2)(
                handle.0, right_transposed.into(), left_transposed.into(), columns, rows, inner,
                &1.0, b, ldb, a, lda, &kept, c, columns.max(1),
            )
        };
        cublas.check(status, self)
    }
}
