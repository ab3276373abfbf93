//! What the short looks at the code give. A build without the analysis has these types too.

/// Where a straight run of instructions stopped, and what it did to sp on the way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Run {
    /// It returned to its caller, with sp this much higher than at first.
    Returned(i32),
    /// It came to the instruction at this module address, with sp this much higher.
    Reached(u64, i32),
    /// The instruction at this module address gives sp a value that is no constant distance from the old.
    /// `is_added` says that it adds a register to sp.
    Lost { address: u64, is_added: bool },
}

/// What the call before a return address says of where it went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallTarget {
    /// The call, or the stub that it entered, took the pc from memory, or has it as its target.
    IsPc,
    /// It took its target from memory that cannot be read.
    Unreadable,
    Other,
}
