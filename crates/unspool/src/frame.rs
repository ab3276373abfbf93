//! One entry of a call chain.

use core::fmt;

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

    /// The same kind of address, at another place.
    #[inline]
    pub(crate) fn at(self, address: u64) -> Self {
        match self {
            Self::Exact(_) => Self::Exact(address),
            Self::Return(_) => Self::Return(address),
        }
    }
}

/// How a frame was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// It is the pc of the register dump.
    Sampled,
    /// From its callee's unwind tables. Exact.
    Cfi,
    /// From the registers that the kernel saved when a signal interrupted it. Exact.
    Signal,
    /// From its callee's machine code. Exact.
    Code,
    /// From its callee's frame pointer. A frame that keeps none may have been skipped.
    FramePointer,
    /// From a chain that the kernel recorded.
    Recorded,
    /// From another sample of the same thread.
    Stitched,
}

impl Method {
    /// The method's name in lower case, such as `frame_pointer`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sampled => "sampled",
            Self::Cfi => "cfi",
            Self::Signal => "signal",
            Self::Code => "code",
            Self::FramePointer => "frame_pointer",
            Self::Recorded => "recorded",
            Self::Stitched => "stitched",
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One function's entry in a call chain.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Frame {
    pub(crate) address: u64,
    /// Zero if unknown.
    pub(crate) sp: u64,
    pub(crate) method: Method,
    pub(crate) exact: bool,
}

impl Frame {
    /// A frame that was found by other means than a walk.
    #[inline]
    pub fn new(address: CodeAddress, method: Method) -> Self {
        Self {
            address: address.address(),
            sp: 0,
            method,
            exact: address.is_exact(),
        }
    }

    /// The runtime address: the pc, or the return address. It has no signature and no Thumb bit.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The runtime address to find names and lines by: the pc, or the return address minus one.
    #[inline]
    pub fn lookup_address(&self) -> u64 {
        self.address.wrapping_sub(u64::from(!self.exact))
    }

    /// The runtime address, with its kind.
    #[inline]
    pub fn code_address(&self) -> CodeAddress {
        if self.exact {
            CodeAddress::Exact(self.address)
        } else {
            CodeAddress::Return(self.address)
        }
    }

    /// How the frame was found.
    #[inline]
    pub fn method(&self) -> Method {
        self.method
    }

    /// The stack pointer in this frame, if a walk found it. For a caller it is the callee's CFA.
    #[inline]
    pub fn stack_pointer(&self) -> Option<u64> {
        (self.sp != 0).then_some(self.sp)
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.exact { "at" } else { "returning to" };
        write!(
            f,
            "Frame({kind} {:#x}, sp {:#x}, {})",
            self.address, self.sp, self.method
        )
    }
}
