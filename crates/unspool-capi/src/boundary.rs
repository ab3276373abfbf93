//! What crosses between C and Rust: errors, pointers, and structs of another version.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::slice;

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
    /// Never returned. It keeps the type 32 bits wide, with room for later errors.
    UNSPOOL_ERROR_RESERVED = 0x7fff_ffff,
}

use unspool_status::*;

pub(crate) struct Failure(unspool_status, String);

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

#[cold]
pub(crate) fn failure(status: unspool_status, message: impl Display) -> Failure {
    Failure(status, message.to_string())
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

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of this thread's last failed call. It is valid until the next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn unspool_last_error() -> *const c_char {
    LAST_ERROR
        .try_with(|message| message.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}

/// Runs the body of a C function, so that no panic reaches the caller.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Outcome) -> unspool_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => UNSPOOL_OK,
        Ok(Err(failure)) => remember(failure),
        Err(_) => remember(failure(UNSPOOL_ERROR_INTERNAL, "the library panicked")),
    }
}

#[cold]
fn remember(Failure(status, message): Failure) -> unspool_status {
    let message = CString::new(message.replace('\0', "?")).unwrap_or_default();
    LAST_ERROR.try_with(|last| last.replace(message)).ok();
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

/// Copies a struct that begins with its size. One from a later header is accepted if the fields
/// that this version does not know are zero. A version that adds a field must still accept the
/// struct without it.
#[inline]
pub(crate) unsafe fn sized<T: Copy>(pointer: *const T, name: &str) -> Outcome<T> {
    // SAFETY: the caller gives such a struct, or NULL.
    let size = *required(unsafe { pointer.cast::<usize>().as_ref() }, name)?;
    let Some(excess) = size
        .checked_sub(size_of::<T>())
        .filter(|&excess| excess <= MAX_GROWTH)
    else {
        return Err(failure(
            UNSPOOL_ERROR_ARGUMENT,
            format_args!("`{name}->size` is not its sizeof"),
        ));
    };
    // SAFETY: the struct has `size` bytes, and begins with a whole `T`.
    let (known, unknown) = unsafe {
        (
            pointer.read(),
            slice::from_raw_parts(pointer.add(1).cast::<u8>(), excess),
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
        let message = unsafe { CStr::from_ptr(unspool_last_error()) };
        assert_eq!(message, c"the library panicked");
    }
}
