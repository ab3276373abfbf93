//! The result of a walk.

use crate::{End, Frame, ModuleHandle, Part};

/// A call chain, and why it goes no further. It borrows the [`Unwinder`](crate::Unwinder)'s buffer.
#[derive(Clone, Copy, Debug)]
pub struct Trace<'a> {
    pub(crate) frames: &'a [Frame],
    pub(crate) end: End,
    pub(crate) end_address: u64,
    pub(crate) wanted: Option<(&'a ModuleHandle, Part)>,
}

impl<'a> Trace<'a> {
    /// The frames, from the sampled one outwards. There is always at least that one.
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
