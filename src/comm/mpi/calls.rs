//! The calls into MPI. They use its C interface, because the `mpi` crate's requests panic if they
//! are dropped unfinished, as ours may be.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::ptr;

use mpi::ffi;
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, Equivalence, Group};

use crate::comm::ReduceOp;
use crate::comm::call::Kind;
use crate::device::{Buffer, DType};
use crate::error::{Result, error};

/// A communicator is never freed, because MPI may be finalized before a group's thread drops it.
pub(super) struct Communicator(ManuallyDrop<SimpleCommunicator>);

// SAFETY: it is only a handle, and the job has checked that MPI gives `MPI_THREAD_MULTIPLE`.
unsafe impl Send for Communicator {}

#[derive(Default)]
pub(super) struct Operands {
    pub input: Option<Buffer>,
    pub output: Option<Buffer>,
}

/// A non-blocking call. If it is dropped unfinished its operands are leaked, since MPI may yet use
/// them.
pub(super) struct Request {
    handle: ffi::MPI_Request,
    operands: ManuallyDrop<Operands>,
}

impl Communicator {
    /// Exactly the given `ranks` call this.
    pub fn new(ranks: &[usize]) -> Result<Self> {
        let world = SimpleCommunicator::world();
        let group = world.group().include(&Vec::from_iter(ranks.iter().map(|&rank| rank as c_int)));
        let made = world
            .split_by_subgroup(&group)
            .ok_or_else(|| error!(System, "MPI made no communicator"))?;
        // SAFETY: both handles are valid.
        check(unsafe { ffi::MPI_Comm_set_errhandler(made.as_raw(), ffi::RSMPI_ERRORS_RETURN) })?;
        Ok(Self(ManuallyDrop::new(made)))
    }

    /// Starts a call. A collective takes `count` elements for each member. A transfer must be only
    /// a send or only a receive, and takes its whole operand; with no peer it does nothing. An
    /// average is only summed, and the caller divides.
    pub fn start(&self, kind: Kind, count: usize, mut operands: Operands) -> Result<Request> {
        let (size, me) = (self.0.size() as usize, self.0.rank() as usize);
        let on = |root, blocks| if root == me { blocks } else { 0 };
        let blocks = match kind {
            Kind::AllReduce(_) | Kind::Reduce { .. } => [1, 1],
            Kind::ReduceScatter(_) => [size, 1],
            Kind::AllGather => [1, size],
            Kind::Broadcast { .. } => [0, 1],
            Kind::Gather { root } => [1, on(root, size)],
            Kind::Scatter { root } => [on(root, size), 1],
            Kind::AllToAll => [size, size],
            Kind::Barrier | Kind::Transfer { .. } => [0, 0],
        };
        let dtype =
            operands.output.as_ref().or(operands.input.as_ref()).map_or(DType::U8, Buffer::dtype);
        let place = |buffer: &mut Option<Buffer>, blocks: usize| {
            let bytes = buffer.as_mut().map(|it| it.view_mut().into_host_bytes()).transpose()?;
            let bytes = bytes.unwrap_or_default();
            assert!(bytes.len() >= blocks * count * dtype.size(), "the call has been checked");
            Result::<(*mut c_void, c_int)>::Ok((
                bytes.as_mut_ptr().cast(),
                (bytes.len() / dtype.size()) as c_int,
            ))
        };
        let ((input, sent), (output, wanted)) =
            (place(&mut operands.input, blocks[0])?, place(&mut operands.output, blocks[1])?);
        let (n, of, comm) = (count as c_int, datatype(dtype), self.0.as_raw());
        let operands = ManuallyDrop::new(operands);

        // SAFETY: the two buffers are distinct, and as long as this kind of call needs, as was just
        // asserted. The request owns them, their memory does not move, and it is freed only after MPI has
        // said that the call is complete. The statics are constants of the library.
        unsafe {
            let mut handle = ffi::RSMPI_REQUEST_NULL;
            let request = ptr::from_mut(&mut handle);
            let op = match kind.op() {
                Some(ReduceOp::Product) => ffi::RSMPI_PROD,
                Some(ReduceOp::Min) => ffi::RSMPI_MIN,
                Some(ReduceOp::Max) => ffi::RSMPI_MAX,
                _ => ffi::RSMPI_SUM,
            };
            check(match kind {
                Kind::AllReduce(_) => ffi::MPI_Iallreduce(input, output, n, of, op, comm, request),
                Kind::ReduceScatter(_) => {
                    ffi::MPI_Ireduce_scatter_block(input, output, n, of, op, comm, request)
                }
                Kind::Reduce { root, .. } => {
                    ffi::MPI_Ireduce(input, output, n, of, op, root as c_int, comm, request)
                }
                Kind::AllGather => ffi::MPI_Iallgather(input, n, of, output, n, of, comm, request),
                Kind::Broadcast { root } => {
                    ffi::MPI_Ibcast(output, n, of, root as c_int, comm, request)
                }
                Kind::Gather { root } => {
                    ffi::MPI_Igather(input, n, of, output, n, of, root as c_int, comm, request)
                }
                Kind::Scatter { root } => {
                    ffi::MPI_Iscatter(input, n, of, output, n, of, root as c_int, comm, request)
                }
                Kind::AllToAll => ffi::MPI_Ialltoall(input, n, of, output, n, of, comm, request),
                Kind::Transfer { to: Some(to), .. } => {
                    ffi::MPI_Issend(input, sent, of, to as c_int, 0, comm, request)
                }
                Kind::Transfer { from: Some(from), .. } => {
                    ffi::MPI_Irecv(output, wanted, of, from as c_int, 0, comm, request)
                }
                // For a barrier, the exchange of headers has done the work already.
                Kind::Barrier | Kind::Transfer { .. } => 0,
            })?;
            Ok(Request { handle, operands })
        }
    }
}

impl Request {
    /// Whether the call is so small that a few polls complete it, once the peers have come.
    pub fn is_brief(&self) -> bool {
        self.operands.input.as_ref().is_some_and(|input| input.len() <= 1024)
    }

    /// The operands, once the call is complete.
    pub fn test(&mut self) -> Result<Option<Operands>> {
        let mut complete = 0;
        // SAFETY: the handle is MPI's own, or null once it is complete.
        check(unsafe { ffi::MPI_Test(&mut self.handle, &mut complete, ffi::RSMPI_STATUS_IGNORE) })?;
        Ok((complete != 0).then(|| mem::take(&mut *self.operands)))
    }
}

/// MPI has no 16-bit floats. They are widened for reductions, and otherwise moved as integers.
fn datatype(dtype: DType) -> ffi::MPI_Datatype {
    match dtype {
        DType::F32 => f32::equivalent_datatype(),
        DType::F64 => f64::equivalent_datatype(),
        DType::BF16 | DType::F16 => u16::equivalent_datatype(),
        DType::I32 => i32::equivalent_datatype(),
        DType::I64 => i64::equivalent_datatype(),
        DType::U8 => u8::equivalent_datatype(),
    }
    .as_raw()
}

fn check(code: c_int) -> Result<()> {
    if code == 0 {
        Ok(())
    } else {
        Err(error!(System, "a call of MPI failed with the code {code}"))
    }
}
