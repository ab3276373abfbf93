//! What symbols say about functions.

/// A function's place in a module. It bounds code analysis, and can mark a root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function {
    /// The module address, with the Thumb bit on ARM.
    pub(crate) address: u64,
    /// Zero if unknown.
    pub(crate) size: u64,
    pub(crate) role: Role,
}

impl Function {
    /// A function at this module address. Its `size` is 0 if unknown. On ARM, bit 0 of the address
    /// says that the code is Thumb, as in a symbol table.
    pub fn new(module_address: u64, size: u64) -> Self {
        Self {
            address: module_address,
            size,
            role: Role::Ordinary,
        }
    }

    /// Gives the function a special meaning for the walk.
    #[must_use]
    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }
}

/// What a function means for a walk that reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Role {
    /// It has a caller on the same stack.
    Ordinary,
    /// It is a part of another function, such as a `.cold` part, and is entered by a jump.
    Fragment,
    /// It never returns. The slot of an import that never returns can be marked so too.
    NoReturn,
    /// Nothing calls it: a program, thread or fiber begins here.
    Root,
    /// It runs its callees on another stack, so its own caller is not above them.
    StackSwitch,
}

/// What a module's functions keep for their callers. It matters only where the code is analysed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CallingConvention {
    /// That of Linux, Android, the BSDs and Apple's systems.
    #[default]
    SystemV,
    /// On x86-64, calls also preserve rsi and rdi. On 32-bit x86, sp is aligned to four bytes only,
    /// and a function may pop its own arguments.
    Windows,
}
