//! What crosses between C and Rust: errors, pointers, and structs of another version.

use std::ffi::{CStr, c_char, c_void};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::slice;

use crate::message::Message;

/// How a call went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub enum unspool_status {
    /// It did what it says.
    UNSPOOL_OK = 0,
    /// A pointer is NULL, a number is out of range, or a struct has the wrong `size`.
    UNSPOOL_ERROR_ARGUMENT = 1,
    /// A file could not be read.
    UNSPOOL_ERROR_IO = 2,
    /// A file or a record is damaged, or of another kind.
    UNSPOOL_ERROR_FORMAT = 3,
    /// This version cannot do that, or not on this machine.
    UNSPOOL_ERROR_UNSUPPORTED = 4,
    /// A bug in the library. Do nothing with the handles of this call but free them.
    UNSPOOL_ERROR_INTERNAL = 5,
    /// The process may not be traced.
    UNSPOOL_ERROR_PERMISSION = 6,
    /// There is no memory for this thread's backtrace.
    UNSPOOL_ERROR_UNAVAILABLE = 7,
    /// Never returned. It keeps the type 32 bits wide, with room for later errors.
    UNSPOOL_ERROR_RESERVED = 0x7fff_ffff,
}

use unspool_status::*;

pub(crate) struct Failure(unspool_status, Message);

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

#[cold]
pub(crate) fn failure(status: unspool_status, message: impl Display) -> Failure {
    Failure(status, Message::new(message))
}

impl From<unspool_elf::Error> for Failure {
    fn from(error: unspool_elf::Error) -> Self {
        failure(
            if error.io_error().is_some() {
                UNSPOOL_ERROR_IO
            } else {
                UNSPOOL_ERROR_FORMAT
            },
            error,
        )
    }
}

impl From<unspool_perf::Error> for Failure {
    fn from(error: unspool_perf::Error) -> Self {
        failure(UNSPOOL_ERROR_FORMAT, error)
    }
}

/// Runs the body of a C function, so that no panic reaches the caller.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Outcome) -> unspool_status {
    guard_with(Message::keep, body)
}

/// The same for a function that is safe in a signal handler, even when it fails.
#[inline]
pub(crate) fn guard_in_handler(body: impl FnOnce() -> Outcome) -> unspool_status {
    guard_with(Message::keep_in_handler, body)
}

#[inline]
fn guard_with(keep: fn(Message), body: impl FnOnce() -> Outcome) -> unspool_status {
    let Failure(status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return UNSPOOL_OK,
        Ok(Err(failure)) => failure,
        Err(_) => failure(UNSPOOL_ERROR_INTERNAL, "the library panicked"),
    };
    keep(message);
    status
}

/// A pointer argument, which must not be NULL.
#[inline]
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Outcome<T> {
    pointer.ok_or_else(|| failure(UNSPOOL_ERROR_ARGUMENT, format_args!("`{name}` is NULL")))
}

/// Makes a handle and stores it in `out`, which is NULL if that fails.
pub(crate) unsafe fn create<T>(
    out: *mut *mut T,
    make: impl FnOnce() -> Outcome<T>,
) -> unspool_status {
    guard(|| {
        let out = required(std::ptr::NonNull::new(out), "out")?;
        // SAFETY: the caller gives a place for a pointer.
        let store = |handle| unsafe { out.write(handle) };
        store(std::ptr::null_mut());
        store(Box::into_raw(Box::new(make()?)));
        Ok(())
    })
}

/// Frees a handle that [`create`] made, unless it is NULL.
pub(crate) unsafe fn destroy<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: the handle is a box, and the caller gives it up.
        let handle = unsafe { Box::from_raw(handle) };
        catch_unwind(AssertUnwindSafe(|| drop(handle))).ok();
    }
}

/// `count` items at `pointer`, which may be NULL if there are none.
#[inline]
pub(crate) unsafe fn array<'a, T>(pointer: *const T, count: usize, name: &str) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    required((!pointer.is_null()).then_some(()), name)?;
    // SAFETY: the caller gives that many items.
    Ok(unsafe { slice::from_raw_parts(pointer, count) })
}

#[inline]
pub(crate) unsafe fn bytes<'a>(
    pointer: *const c_void,
    size: usize,
    name: &str,
) -> Outcome<&'a [u8]> {
    // SAFETY: the caller gives that many bytes.
    unsafe { array(pointer.cast(), size, name) }
}

/// The path in a C string, unless that is NULL.
pub(crate) unsafe fn path(pointer: *const c_char) -> Option<PathBuf> {
    // SAFETY: the caller gives a string that ends in a NUL.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })?;
    #[cfg(unix)]
    return Some(
        <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(text.to_bytes()).into(),
    );
    #[cfg(not(unix))]
    return Some(text.to_string_lossy().into_owned().into());
}

/// How much larger a later header's struct can be. A larger `size` was never set.
const MAX_GROWTH: usize = 4096;

/// A struct that the caller makes, and that begins with its size.
///
/// # Safety
///
/// Zero is valid for every field.
pub(crate) unsafe trait Growing: Copy {
    /// Its size in the first header that had it. This never changes, so that programs built with
    /// that header go on working.
    const FIRST_SIZE: usize;
}

/// Implements [`Growing`], given the last field of the struct's first version and that field's type.
macro_rules! growing {
    ($name:ident up to $last:ident: $kind:ty) => {
        // SAFETY: the fields are numbers, flags and raw pointers.
        unsafe impl $crate::boundary::Growing for $name {
            const FIRST_SIZE: usize = std::mem::offset_of!($name, $last) + size_of::<$kind>();
        }
    };
}
pub(crate) use growing;

/// Copies such a struct. One from an earlier header has zero in the fields that it lacks. One from
/// a later header is accepted if the fields that this version does not know are zero.
#[inline]
pub(crate) unsafe fn sized<T: Growing>(pointer: *const T, name: &str) -> Outcome<T> {
    // SAFETY: the caller gives such a struct, or NULL.
    let size = *required(unsafe { pointer.cast::<usize>().as_ref() }, name)?;
    if size == size_of::<T>() {
        // SAFETY: the struct is a whole `T`.
        return Ok(unsafe { pointer.read() });
    }
    if !(T::FIRST_SIZE..=size_of::<T>() + MAX_GROWTH).contains(&size) {
        return Err(failure(
            UNSPOOL_ERROR_ARGUMENT,
            format_args!("`{name}->size` is not its sizeof"),
        ));
    }
    let (mut known, shared) = (
        std::mem::MaybeUninit::<T>::zeroed(),
        size.min(size_of::<T>()),
    );
    // SAFETY: the struct has `size` bytes, which begin as a `T` does, and zero is valid for the rest.
    let (known, unknown) = unsafe {
        let bytes = pointer.cast::<u8>();
        bytes.copy_to_nonoverlapping(known.as_mut_ptr().cast(), shared);
        (
            known.assume_init(),
            slice::from_raw_parts(bytes.add(shared), size - shared),
        )
    };
    if unknown.iter().any(|&byte| byte != 0) {
        return Err(failure(
            UNSPOOL_ERROR_UNSUPPORTED,
            format_args!("`{name}` sets fields of a later version"),
        ));
    }
    Ok(known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(guard(|| panic!("a bug")), UNSPOOL_ERROR_INTERNAL);
        // SAFETY: the message is a C string, and no call fails while it is read.
        let message = unsafe { CStr::from_ptr(crate::unspool_last_error()) };
        assert_eq!(message, c"the library panicked");
    }
}
