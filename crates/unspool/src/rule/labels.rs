//! How a frame was found, and why a walk stopped.

use crate::support::named_enum;

named_enum! {
    /// How a frame was found.
    Method {
        /// It is the pc of the register dump.
        Sampled = "sampled",
        /// From its callee's unwind tables. Exact.
        Cfi = "cfi",
        /// From the registers that the kernel saved when a signal interrupted it. Exact.
        Signal = "signal",
        /// From its callee's machine code. Exact.
        Code = "code",
        /// From its callee's frame pointer. A frame that keeps none may have been skipped.
        FramePointer = "frame_pointer",
        /// From a chain that the kernel recorded.
        Recorded = "recorded",
        /// From another sample of the same thread.
        Stitched = "stitched",
        /// From an interpreter's own data, such as a Python function. Its address stands for a line, and is no code's.
        Interpreted = "interpreted",
    }
}

named_enum! {
    /// Why a walk stopped. Each reason says which address [`end_address`](crate::Trace::end_address)
    /// gives; where it does not, that is the last frame's.
    #[derive(PartialOrd, Ord)]
    End {
        /// The stack is complete: its last frame is known to have no caller.
        Root = "root",
        /// The next frame lies beyond the copied bytes. The address is the one that could not be read.
        SnapshotExhausted = "snapshot_exhausted",
        /// The next frame is on another stack.
        StackSwitch = "stack_switch",
        /// Neither tables, nor the code, nor a frame pointer lead to the caller for certain.
        NoUnwindInfo = "no_unwind_info",
        /// The CFI is damaged or its result impossible, and the code gave no better answer.
        BadUnwindInfo = "bad_unwind_info",
        /// The last frame's module is absent, or [wanted](crate::Trace::wanted).
        ModuleMissing = "module_missing",
        /// The pc, or the next return address, is not in executable memory. The address is that one.
        Unmapped = "unmapped",
        /// The rule needs a register whose value is not known.
        RegisterMissing = "register_missing",
        /// The next frame would not lie above the last.
        NoProgress = "no_progress",
        /// There are more frames than [`Options::max_depth`](crate::Options::max_depth).
        DepthLimit = "depth_limit",
        /// The sample has no user registers to start from, as in a kernel thread.
        NoUserStack = "no_user_stack",
    }
}
