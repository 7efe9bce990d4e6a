//! All of a rank's communicators, from their making to their end.
//!
//! No call into NCCL blocks: it may answer "in progress", and its communicator is then polled.
//! Every call is made under one lock, which is not held between polls. So an abort can always get
//! the lock, and no call ever sees a communicator that an abort has freed.
//!
//! NCCL starts a thread for each call on a non-blocking communicator. A blocking communicator would
//! spare that, but any of its calls may wait for a peer to connect, and NCCL allows no abort while
//! a call is being made.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Once, mpsc};
use std::time::Duration;
use std::{fmt, ptr, thread};

use parking_lot::Mutex;

use super::api::{
    Api, Config, Functions, IN_PROGRESS, SUCCESS, ncclComm, ncclComm_t, ncclUniqueId,
};
use crate::clock::Deadline;
use crate::device::cuda::{Gpu, poll};
use crate::error::{Result, error};
use crate::world::CoordinatorClient;

/// How long to wait for an abort. An abort waits for its queued kernels to give up one by one, and
/// its cleaning up may then wait for a peer that never answers. This is less than the 5 s for which
/// our launcher lets a failed job's ranks live.
const ABORT: Duration = Duration::from_secs(3);

pub(super) struct Communicators {
    pub api: &'static Api,
    pub gpu: &'static Gpu,
    pub client: Arc<CoordinatorClient>,
    ranks_on_host: usize,
    /// In the order of their making. `None` once they have been aborted or destroyed.
    live: Mutex<Option<Vec<RawComm>>>,
    aborted: Once,
}

/// A communicator, as its index in [`Communicators`].
#[derive(Clone, Copy)]
pub(super) struct Comm(usize);

#[derive(Clone, Copy)]
struct RawComm(ncclComm_t);

// SAFETY: Any thread may use a communicator, one at a time.
unsafe impl Send for RawComm {}

/// What a call is for, as in "all_reduce (sum) of 4 x f32", and how long it may stay in progress.
#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
    pub what: &'a dyn fmt::Display,
    pub timeout: Duration,
}

impl Communicators {
    pub fn new(
        api: &'static Api,
        gpu: &'static Gpu,
        client: Arc<CoordinatorClient>,
        ranks_on_host: usize,
    ) -> Self {
        Self {
            api,
            gpu,
            client,
            ranks_on_host,
            live: Mutex::new(Some(Vec::new())),
            aborted: Once::new(),
        }
    }

    /// Makes a communicator with the others that have this `id`.
    pub fn join(&self, id: &[c_char], me: usize, size: usize, task: Task<'_>) -> Result<Comm> {
        let internal = id.try_into().map_err(|_| error!(Mismatch, "a peer sent no NCCL id"))?;
        self.gpu.bind()?;
        let (comm, status) = self.with_live(|live| {
            let (mut handle, mut config) = (ptr::null_mut(), Config::NON_BLOCKING);
            let (init, id) = (self.api.functions.ncclCommInitRankConfig, ncclUniqueId { internal });
            // SAFETY: It copies the config, and writes the handle before it returns.
            let status =
                unsafe { init(&raw mut handle, size as c_int, id, me as c_int, &raw mut config) };
            (Self::keep(live, handle), status)
        })?;
        let comm = comm.ok_or_else(|| self.fail(status, task.what))?;
        self.finish(comm, status, task).map(|()| comm)
    }

    /// Makes a communicator of the parent's members that pass this `colour`, in the order of their keys.
    pub fn split(&self, parent: Comm, colour: usize, key: usize, task: Task<'_>) -> Result<Comm> {
        // A thread of NCCL's writes the child's handle here later, perhaps even after we have given
        // up.
        let slot: &'static AtomicPtr<ncclComm> = Box::leak(Box::default());
        self.call(parent, task, |f, parent| {
            // SAFETY: The slot is never freed. With no config, the child has its parent's.
            unsafe {
                (f.ncclCommSplit)(
                    parent,
                    colour as c_int,
                    key as c_int,
                    slot.as_ptr(),
                    ptr::null_mut(),
                )
            }
        })?;
        // A split may answer "success" while its parent is still at work on it.
        self.finish(parent, IN_PROGRESS, task)?;
        poll(|waited| {
            self.wait_on(waited, task).map(|()| !slot.load(Ordering::Acquire).is_null())
        })?;
        let child = self.with_live(|live| Self::keep(live, slot.load(Ordering::Acquire)))?;
        let child = child.expect("the slot was filled");
        self.finish(child, IN_PROGRESS, task).map(|()| child)
    }

    fn keep(live: &mut Vec<RawComm>, handle: ncclComm_t) -> Option<Comm> {
        (!handle.is_null()).then(|| {
            live.push(RawComm(handle));
            Comm(live.len() - 1)
        })
    }

    /// Makes a call, and returns once it is no longer in progress: its work is then on its stream.
    pub fn call(
        &self,
        comm: Comm,
        task: Task<'_>,
        call: impl FnOnce(&Functions, ncclComm_t) -> c_int,
    ) -> Result<()> {
        self.gpu.bind()?;
        let status = self.with_live(|live| call(&self.api.functions, live[comm.0].0))?;
        // A call that is still in progress could yet reach its stream and touch its operands, so an
        // error here aborts.
        self.finish(comm, status, task).inspect_err(|_| self.abort())
    }

    fn finish(&self, comm: Comm, mut status: c_int, task: Task<'_>) -> Result<()> {
        poll(|waited| {
            if status == IN_PROGRESS {
                self.wait_on(waited, task)?;
                status = self.with_live(|live| self.status(live[comm.0]))?;
            }
            Ok(status != IN_PROGRESS)
        })?;
        if status == SUCCESS { Ok(()) } else { Err(self.fail(status, task.what)) }
    }

    /// Fails if the job has failed, or if the task's timeout has passed.
    fn wait_on(&self, waited: Duration, Task { what, timeout }: Task<'_>) -> Result<()> {
        self.client.check()?;
        if waited < timeout {
            Ok(())
        } else {
            Err(self.client.give_up(&what.to_string(), &[], timeout))
        }
    }

    /// Fails the job if any communicator has met an error in the background. This makes no call to
    /// the CUDA driver, which could block.
    pub fn check(&self) -> Result<()> {
        let is_error = |status: &c_int| ![SUCCESS, IN_PROGRESS].contains(status);
        let error =
            self.with_live(|live| live.iter().map(|&handle| self.status(handle)).find(is_error))?;
        error.map_or(Ok(()), |status| Err(self.fail(status, &"its communication")))
    }

    fn status(&self, handle: RawComm) -> c_int {
        let mut status = SUCCESS;
        // SAFETY: Handles are used only while they are live. It writes one integer.
        match unsafe { (self.api.functions.ncclCommGetAsyncError)(handle.0, &raw mut status) } {
            SUCCESS => status,
            failure => failure,
        }
    }

    fn fail(&self, status: c_int, what: &dyn fmt::Display) -> crate::Error {
        let cause = self.api.error(status, format_args!("complete {what}"), self.ranks_on_host);
        // Most often a peer has died, and the coordinator is about to say which.
        self.client.fail_unless_explained(self.client.own_fault(format_args!("failed: {cause}")))
    }

    fn with_live<T>(&self, work: impl FnOnce(&mut Vec<RawComm>) -> T) -> Result<T> {
        self.client.check()?;
        let result = self.live.lock().as_mut().map(work);
        result.ok_or_else(|| {
            self.client.check().err().unwrap_or(error!(Invalid, "the job has ended"))
        })
    }

    /// Aborts all communicators, which releases every stream that waits in a collective. The
    /// outputs of those collectives are garbage. A second caller also waits until the abort is
    /// over.
    pub fn abort(&self) {
        self.aborted.call_once(|| {
            let (api, (running, ended)) = (self.api, mpsc::channel::<()>());
            let handles = self.live.lock().take();
            // The aborts run in parallel, because each waits for its kernels, which may be queued
            // behind another communicator's.
            for handle in handles.into_iter().flatten() {
                let running = running.clone();
                // The thread binds no CUDA context, since that could block in the driver. NCCL
                // picks the device itself.
                let abort = move || {
                    let (handle, _running) = (&handle, &running);
                    // SAFETY: The handle has left the list, so this is its last use.
                    unsafe { (api.functions.ncclCommAbort)(handle.0) };
                };
                let thread = thread::Builder::new().name("devicemesh-abort".into());
                if thread.spawn(abort.clone()).is_err() {
                    abort();
                }
            }
            drop(running);
            let _ = Deadline::after(ABORT).receive(&ended);
        });
    }

    /// Finalizes and destroys all communicators. Every member does this, and in the same order,
    /// since each call may wait for the other members.
    pub fn close(&self, timeout: Duration) -> Result<()> {
        let task = Task { what: &"the end of a communicator", timeout };
        for comm in (0..self.with_live(|live| live.len())?).rev().map(Comm) {
            // SAFETY: The handle is live.
            self.call(comm, task, |f, handle| unsafe { (f.ncclCommFinalize)(handle) })?;
        }
        for handle in self.live.lock().take().into_iter().flatten().rev() {
            // SAFETY: The handle has left the list, so this is its last use.
            unsafe { (self.api.functions.ncclCommDestroy)(handle.0) };
        }
        Ok(())
    }
}
