//! Files and their formats. Nothing here knows who mapped a file, or where to look for one.

mod any;
mod build_id;
pub(crate) mod elf;
pub(crate) mod error;
#[cfg(feature = "foreign")]
mod macho;
pub(crate) mod mapped;
pub(crate) mod open;
#[cfg(feature = "foreign")]
mod pe;
mod symbol;
pub(crate) mod text;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use any::BinaryFile;
pub use build_id::BuildId;
pub use error::Error;
pub use symbol::{Demangle, Symbol};
pub use text::printable;

/// No update in this crate can be left half done, so a panic elsewhere does not spoil the data.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
