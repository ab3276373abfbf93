//! The result of a walk.

use alloc::boxed::Box;

use crate::{End, Frame, ModuleHandle, Part};

/// A call chain, and why it goes no further. It borrows the [`Unwinder`](crate::Unwinder)'s buffer;
/// an [`OwnedTrace`] can be kept.
#[derive(Clone, Copy, Debug)]
pub struct Trace<'a> {
    pub(crate) frames: &'a [Frame],
    pub(crate) end: End,
    pub(crate) end_address: u64,
    pub(crate) wanted: Option<(&'a ModuleHandle, Part)>,
}

impl<'a> Trace<'a> {
    /// A trace of these frames, such as a part of another's.
    #[inline]
    pub fn new(frames: &'a [Frame], end: End, end_address: u64) -> Self {
        Self {
            frames,
            end,
            end_address,
            wanted: None,
        }
    }

    /// The frames, from the sampled one outwards. A walk always gives at least that one.
    #[inline]
    pub fn frames(&self) -> &'a [Frame] {
        self.frames
    }

    /// Why the walk stopped.
    #[inline]
    pub fn end(&self) -> End {
        self.end
    }

    /// The address that the [`End`] concerns.
    #[inline]
    pub fn end_address(&self) -> u64 {
        self.end_address
    }

    /// What the walk needs in order to go on. [`Fill`](ModuleHandle::fill) it, and walk again.
    #[inline]
    pub fn wanted(&self) -> Option<(&'a ModuleHandle, Part)> {
        self.wanted
    }
}

/// A copy of a [`Trace`], to keep, to send to another thread, or to count by in a map.
///
/// ```
/// use unspool::{AddressSpace, Arch, End, OwnedTrace, Registers, Snapshot, Unwinder};
///
/// let (space, registers) = (AddressSpace::new(), Registers::new(Arch::X86_64, 0x1234, 0x7000));
/// let kept = OwnedTrace::from(Unwinder::new().unwind(&space, &registers, Snapshot::new(0x7000, &[])));
/// assert_eq!((kept.frames()[0].address(), kept.end()), (0x1234, End::Unmapped));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OwnedTrace {
    frames: Box<[Frame]>,
    end: End,
    end_address: u64,
}

impl OwnedTrace {
    /// The frames, from the sampled one outwards.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// Why the walk stopped.
    pub fn end(&self) -> End {
        self.end
    }

    /// The address that the [`End`] concerns.
    pub fn end_address(&self) -> u64 {
        self.end_address
    }

    /// The same as a [`Trace`], which [wants](Trace::wanted) nothing.
    pub fn as_trace(&self) -> Trace<'_> {
        Trace::new(&self.frames, self.end, self.end_address)
    }
}

impl From<Trace<'_>> for OwnedTrace {
    fn from(trace: Trace<'_>) -> Self {
        Self {
            frames: trace.frames.into(),
            end: trace.end,
            end_address: trace.end_address,
        }
    }
}
