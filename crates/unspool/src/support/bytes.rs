//! Section contents, shared with whatever owns them.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::ops::{Deref, Range};
use core::panic::{RefUnwindSafe, UnwindSafe};
use core::ptr::NonNull;

/// A cheaply cloned view of bytes that something else owns, such as a mapped file.
#[derive(Clone)]
pub struct Bytes {
    /// Borrowed from the owner once, since a first visit to an address looks at a dozen sections.
    view: NonNull<[u8]>,
    /// None for bytes that are borrowed.
    owner: Option<Arc<dyn Volatile>>,
}

/// The owner of bytes that another process can change, such as a mapped file.
pub trait Volatile: Send + Sync {
    /// Whether what has been read so far may be other than the bytes that were there at first.
    fn has_changed(&self, check: Check) -> bool;
}

/// How hard to look for a change.
#[derive(Clone, Copy, Debug)]
pub enum Check {
    /// With a few loads, as a walk may.
    Memory,
    /// By a system call too, unless one was made in the last few milliseconds.
    Recent,
    /// By a system call too.
    Now,
}

struct Constant<T>(T);

impl<T: Send + Sync> Volatile for Constant<T> {
    fn has_changed(&self, _: Check) -> bool {
        false
    }
}

// SAFETY: the view is a shared slice of bytes, and its owner is `Send + Sync`.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}
impl UnwindSafe for Bytes {}
impl RefUnwindSafe for Bytes {}

impl Bytes {
    /// All the bytes of `owner`, which lives as long as any view of it.
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let owner = Arc::new(Constant(owner));
        Self {
            view: owner.0.as_ref().into(),
            owner: Some(owner),
        }
    }

    #[doc(hidden)]
    pub fn volatile(owner: Arc<impl AsRef<[u8]> + Volatile + 'static>) -> Self {
        Self {
            view: (*owner).as_ref().into(),
            owner: Some(owner),
        }
    }

    /// Whether the file has changed under its mapping. Ask after reading, and then drop the result.
    #[doc(hidden)]
    #[inline]
    pub fn has_changed(&self, check: Check) -> bool {
        (self.owner.as_ref()).is_some_and(|owner| owner.has_changed(check))
    }

    /// A view that allocates nothing.
    ///
    /// # Safety
    ///
    /// Neither it nor any view made from it is used once the borrow has ended.
    #[inline]
    pub(crate) unsafe fn borrowed(bytes: &[u8]) -> Self {
        Self {
            view: bytes.into(),
            owner: None,
        }
    }

    /// A part of these bytes, without a copy. `None` if the range lies outside them.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        Some(Self {
            view: self.get(range)?.into(),
            owner: self.owner.clone(),
        })
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the owner never moves, is only ever shared, and outlives `self`, so the borrow
        // that `new` took is still good. Without an owner, the caller of `borrowed` vouches for it.
        unsafe { self.view.as_ref() }
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self::new(bytes)
    }
}

impl From<&'static [u8]> for Bytes {
    /// This allocates nothing.
    fn from(bytes: &'static [u8]) -> Self {
        // SAFETY: the borrow never ends.
        unsafe { Self::borrowed(bytes) }
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bytes({})", self.len())
    }
}
