//! The interface of the tables that give inlined calls and lines.

use unspool_elf::Symbol;

use super::{Function, Strings};

/// What a table of inlined calls and lines is asked.
#[cfg_attr(not(feature = "source"), allow(dead_code))]
pub(crate) struct Lookup<'a> {
    pub module_address: u64,
    /// Without it only the innermost function is needed, for its line.
    pub with_inlined: bool,
    /// Whether the table's own name is needed for the function whose code it is.
    pub with_owner: bool,
    /// The start of the symbol that holds a module address.
    pub symbol_start: &'a dyn Fn(u64) -> Option<u64>,
}

/// A table of inlined calls and lines.
pub(crate) trait Sources: Send {
    /// Adds the functions at an address to `found`, from the innermost to the one whose code it is. That one needs no name
    /// there. Its stored name is returned on request, if the table can differ from the symbols in that.
    fn functions(
        &self,
        lookup: &Lookup<'_>,
        strings: &mut Strings,
        found: &mut Vec<Function>,
    ) -> Option<Symbol<'_>>;

    /// Whether a function of this name may have been written, as against an alias of another.
    fn may_define(&self, _name: &[u8]) -> bool {
        true
    }

    /// Whether a file that it has read besides the binary and its debug file has been overwritten.
    fn has_linked_changed(&self) -> bool {
        false
    }
}
