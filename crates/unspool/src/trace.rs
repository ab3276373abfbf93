//! The result of a walk.

use core::fmt;

use crate::{Frame, ModuleHandle, Part};

/// Why a walk stopped. Each reason says which address [`Trace::end_address`] gives; where it does
/// not, that is the last frame's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum End {
    /// The stack is complete: its last frame is known to have no caller.
    Root,
    /// The next frame lies beyond the copied bytes. The address is the one that could not be read.
    SnapshotExhausted,
    /// The next frame is on another stack.
    StackSwitch,
    /// Neither tables, nor the code, nor a frame pointer lead to the caller for certain.
    NoUnwindInfo,
    /// The CFI is damaged or its result impossible, and the code gave no better answer.
    BadUnwindInfo,
    /// The last frame's module is absent, or [wanted](Trace::wanted).
    ModuleMissing,
    /// The pc, or the next return address, is not in executable memory. The address is that one.
    Unmapped,
    /// The rule needs a register whose value is not known.
    RegisterMissing,
    /// The next frame would not lie above the last.
    NoProgress,
    /// There are more frames than [`Options::max_depth`](crate::Options::max_depth).
    DepthLimit,
    /// The sample has no user registers to start from, as in a kernel thread.
    NoUserStack,
}

impl End {
    /// Every reason.
    pub const ALL: &[Self] = &[
        Self::Root,
        Self::SnapshotExhausted,
        Self::StackSwitch,
        Self::NoUnwindInfo,
        Self::BadUnwindInfo,
        Self::ModuleMissing,
        Self::Unmapped,
        Self::RegisterMissing,
        Self::NoProgress,
        Self::DepthLimit,
        Self::NoUserStack,
    ];

    /// The reason's name in lower case, such as `snapshot_exhausted`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Root => "root",
            Self::SnapshotExhausted => "snapshot_exhausted",
            Self::StackSwitch => "stack_switch",
            Self::NoUnwindInfo => "no_unwind_info",
            Self::BadUnwindInfo => "bad_unwind_info",
            Self::ModuleMissing => "module_missing",
            Self::Unmapped => "unmapped",
            Self::RegisterMissing => "register_missing",
            Self::NoProgress => "no_progress",
            Self::DepthLimit => "depth_limit",
            Self::NoUserStack => "no_user_stack",
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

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
