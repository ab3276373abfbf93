//! This thread's backtrace, from ordinary code and from a signal handler.
//!
//! | File | Job |
//! |---|---|
//! | `walk` | tries a walk, checks it, and loads what it lacks |
//! | `pool` | lends the unwinders, and keeps the current layout |
//! | `layout`, `object`, `loader` | what is loaded where, and whether it still is |
//! | `thread`, `memory` | what may be read |
//! | `aside`, `machine` | the spare stack, and the assembly |
//! | `named` | a backtrace that can be kept and printed |

mod aside;
mod layout;
mod loader;
mod machine;
mod memory;
#[cfg(feature = "names")]
mod named;
mod object;
mod pool;
mod thread;
mod walk;

use std::cell::UnsafeCell;

use unspool::{Part, Registers, Trace};

#[doc(hidden)]
pub use self::loader::is_loading;
#[cfg(feature = "names")]
pub use self::named::{Backtrace, names_at};

/// Gives `visit` this thread's call chain, up to `max_frames` of it, and why it ends. The first
/// frame is in the function that calls this one.
///
/// It needs no set-up, works on any thread and stack, crosses signal frames, and notices `dlopen`
/// and `dlclose`. It allocates and takes the loader's lock only when it meets something new, so a
/// profiler's signal handler should use [`trace_interrupted`].
///
/// It may be called from an allocator. For an allocation that it makes itself, it returns `None` at
/// once. It also does so if there is no memory for its own stack.
///
/// ```
/// let depth = unspool_live::trace(64, |trace| {
///     assert_eq!(trace.end(), unspool::End::Root);
///     trace.frames().len()
/// });
/// assert!(depth > Some(2));
/// ```
#[inline(always)]
pub fn trace<R>(max_frames: usize, visit: impl FnOnce(Trace<'_>) -> R) -> Option<R> {
    let walked = machine::with_registers_here(
        #[inline(always)]
        |here| walk::from_caller(here, max_frames),
    )?;
    Some(visit(walked.trace()))
}

/// Loads all that [`trace_interrupted`] needs, for every thread. Call it again after a `dlopen`,
/// or when a JIT compiler has mapped more memory: until then a stack ends where it meets that code.
pub fn prepare() {
    if is_loading() {
        return;
    }
    loader::exclusively(|| {
        for object in pool::renew(pool::Renewal::Everything).objects() {
            // SAFETY: the objects of that layout stay until `exclusively` ends.
            unsafe {
                object.load(Part::Main);
                object.load(Part::Debug);
            }
        }
        pool::prepare_handlers();
    });
}

/// Gives `visit` the call chain that a signal interrupted, up to `max_frames` of it and at most
/// 4,096, and why it ends. This is safe in a signal handler on any thread, once [`prepare`] has
/// been called.
///
/// It does not allocate, lock, change `errno` or read memory that could fault. It walks on a stack
/// of its own, and needs 1 KiB of the handler's. A library that was loaded since [`prepare`] ends
/// the chain with `unmapped` or `module_missing`.
///
/// It returns `None` before [`prepare`], or if more handlers are running than there are
/// processors, plus two.
///
/// ```
/// use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
/// static DEPTH: AtomicUsize = AtomicUsize::new(0);
///
/// extern "C" fn handler(_: i32, _: &libc::siginfo_t, context: &unspool_live::Context) {
///     unspool_live::trace_interrupted(context, 64, |trace| DEPTH.store(trace.frames().len(), Relaxed));
/// }
///
/// unspool_live::prepare();
/// unsafe {
///     let mut action: libc::sigaction = std::mem::zeroed();
///     (action.sa_sigaction, action.sa_flags) = (handler as *const () as usize, libc::SA_SIGINFO);
///     libc::sigaction(libc::SIGPROF, &action, std::ptr::null_mut());
///     libc::raise(libc::SIGPROF);
/// }
/// assert!(DEPTH.load(Relaxed) > 2);
/// ```
#[inline]
pub fn trace_interrupted<R>(
    context: &Context,
    max_frames: usize,
    visit: impl FnOnce(Trace<'_>) -> R,
) -> Option<R> {
    let walked = walk::from_handler(context, max_frames)?;
    Some(visit(walked.trace()))
}

/// The state that a signal interrupted. Declare the third argument of an `SA_SIGINFO` handler as
/// a reference to this.
///
/// It has no size, since the kernel's `ucontext_t` is shorter than the C library's.
#[derive(Debug)]
#[repr(C)]
pub struct Context(UnsafeCell<[usize; 0]>);

impl Context {
    fn registers(&self) -> Option<Registers> {
        // SAFETY: safe code cannot make a `Context`, so this is the kernel's, or one that the caller vouches for.
        unsafe {
            unspool_elf::interrupted_registers(std::ptr::with_exposed_provenance(
                self.0.get().addr(),
            ))
        }
    }
}
