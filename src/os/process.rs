//! What the C library keeps for the whole process: its environment, and the handlers of a fork and of the exit.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use parking_lot::Mutex;

type ForkHandler = Option<extern "C" fn()>;

unsafe extern "C" {
    static mut environ: *mut *const c_char;
    fn pthread_atfork(before: ForkHandler, in_parent: ForkHandler, in_child: ForkHandler) -> c_int;
}

/// How many forks lie between this process and the one that first asked for a [`Process`].
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made a value. A forked child has a copy of the value, and must leave alone the
/// memory, sockets and locks that the copy shares with its parent.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static COUNTING: Once = Once::new();
        // SAFETY: The handler only adds to an atomic, which is allowed in the child of a fork.
        COUNTING.call_once(|| _ = unsafe { pthread_atfork(None, None, Some(count_fork)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// This is one load, where asking for the process id would be a system call.
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// Has `handler` run when the main thread ends the process with status 0. Only the first call counts.
#[cfg(target_env = "gnu")]
pub fn on_clean_exit(handler: fn()) {
    use std::ffi::c_void;
    use std::sync::OnceLock;

    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    static HANDLER: OnceLock<fn()> = OnceLock::new();
    extern "C" fn run(status: c_int, _argument: *mut c_void) {
        if status == 0 && rustix::thread::gettid() == rustix::process::getpid() {
            let _ = HANDLER.get().map(std::panic::catch_unwind);
        }
    }
    if HANDLER.set(handler).is_ok() {
        // SAFETY: `run` has the type that `on_exit` asks for, and does not use its argument.
        unsafe { on_exit(run, std::ptr::null_mut()) };
    }
}

/// Only glibc tells a handler the exit status.
#[cfg(not(target_env = "gnu"))]
pub fn on_clean_exit(_handler: fn()) {}

/// Sets a variable for this process and its children. Neither text may have a zero byte.
///
/// `setenv` may free the array that another thread's `getenv` is reading. This publishes a copy, and
/// leaves the old array as it is.
pub fn set_variable(name: &str, value: &str) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (prefix, _lock) = (format!("{name}="), ONE_AT_A_TIME.lock());
    let entry = CString::new(format!("{prefix}{value}")).expect("the caller has no zero byte");
    let mut entries = vec![entry.into_raw().cast_const()];
    // SAFETY: `environ` is null, or an array of C strings that ends with null. Changing it in place while
    // other threads run is already unsound, so nothing does. A reader sees one whole array or the other,
    // and neither is ever freed by us.
    unsafe {
        let shared = AtomicPtr::from_ptr(&raw mut environ);
        let mut next = shared.load(Ordering::Acquire);
        while !next.is_null() && !(*next).is_null() {
            if !CStr::from_ptr(*next).to_bytes().starts_with(prefix.as_bytes()) {
                entries.push(*next);
            }
            next = next.add(1);
        }
        entries.push(std::ptr::null());
        shared.store(entries.leak().as_mut_ptr(), Ordering::Release);
    }
}
