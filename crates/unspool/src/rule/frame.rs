//! One entry of a call chain.

use core::fmt;
use core::hash::{Hash, Hasher};

use super::{Kind, Method, Packed};

/// An address in code, and how it relates to the instruction that was running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CodeAddress {
    /// The instruction itself: a sampled or interrupted pc, or the start of a trampoline.
    Exact(u64),
    /// The address after a call. It may lie in the next line, or even the next function.
    Return(u64),
}

impl CodeAddress {
    /// The address as it is.
    #[inline]
    pub fn address(self) -> u64 {
        match self {
            Self::Exact(address) | Self::Return(address) => address,
        }
    }

    /// An address inside the instruction that was running: the one to find names and lines by.
    #[inline]
    pub fn lookup_address(self) -> u64 {
        match self {
            Self::Exact(address) => address,
            Self::Return(address) => address.wrapping_sub(1),
        }
    }

    #[inline]
    pub(crate) fn is_exact(self) -> bool {
        matches!(self, Self::Exact(_))
    }

    /// The address with these bits cleared.
    #[inline]
    pub(crate) fn without(self, bits: u64) -> Self {
        self.at(self.address() & !bits)
    }

    /// The same kind of address, at another place.
    #[inline]
    pub(crate) fn at(self, address: u64) -> Self {
        match self {
            Self::Exact(_) => Self::Exact(address),
            Self::Return(_) => Self::Return(address),
        }
    }
}

/// One function's entry in a call chain.
#[derive(Clone, Copy)]
pub struct Frame {
    pub(crate) address: u64,
    /// Zero if unknown.
    pub(crate) sp: u64,
    /// What led here from the callee. It has the method, and where the frame pointer was saved.
    pub(crate) via: Packed,
}

impl Frame {
    /// A frame that was found by other means than a walk.
    #[inline]
    pub fn new(address: CodeAddress, method: Method) -> Self {
        Self::at(address, 0, method)
    }

    /// A frame that no packed rule led to.
    #[inline]
    pub(crate) fn at(address: CodeAddress, sp: u64, method: Method) -> Self {
        let kind = if address.is_exact() {
            Kind::Exact
        } else {
            Kind::Full
        };
        Self {
            address: address.address(),
            sp,
            via: Packed::only(kind, method),
        }
    }

    #[inline]
    pub(crate) fn is_exact(&self) -> bool {
        self.via.is(Kind::Exact)
    }

    /// The runtime address: the pc, or the return address. It has no signature and no Thumb bit.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The runtime address to find names and lines by: the pc, or the return address minus one.
    #[inline]
    pub fn lookup_address(&self) -> u64 {
        self.address.wrapping_sub(u64::from(!self.is_exact()))
    }

    /// The runtime address, with its kind.
    #[inline]
    pub fn code_address(&self) -> CodeAddress {
        if self.is_exact() {
            CodeAddress::Exact(self.address)
        } else {
            CodeAddress::Return(self.address)
        }
    }

    /// How the frame was found.
    #[inline]
    pub fn method(&self) -> Method {
        self.via.method()
    }

    /// The stack pointer in this frame, if a walk found it. For a caller it is the callee's CFA.
    #[inline]
    pub fn stack_pointer(&self) -> Option<u64> {
        (self.sp != 0).then_some(self.sp)
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_exact() {
            "at"
        } else {
            "returning to"
        };
        write!(
            f,
            "Frame({kind} {:#x}, sp {:#x}, {})",
            self.address,
            self.sp,
            self.method()
        )
    }
}

impl PartialEq for Frame {
    fn eq(&self, other: &Self) -> bool {
        (self.code_address(), self.sp, self.method())
            == (other.code_address(), other.sp, other.method())
    }
}

impl Eq for Frame {}

impl Hash for Frame {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.code_address(), self.sp, self.method()).hash(state);
    }
}
