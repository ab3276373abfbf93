//! The interface of the tables that give inlined calls and lines.

use super::{Function, Strings};

/// A table of inlined calls and lines.
pub(crate) trait Sources: Send {
    /// Adds the functions at a module address to `found`, from the innermost to the one whose code it is. That one is
    /// named by its symbol, and needs no name here. Without `with_inlined` only the innermost is needed, for its line.
    fn functions(
        &self,
        module_address: u64,
        with_inlined: bool,
        strings: &mut Strings,
        found: &mut Vec<Function>,
    );

    /// The stored name of the function whose code it is, if the table can differ from the symbols in that.
    fn owner(&self, _module_address: u64) -> Option<&[u8]> {
        None
    }

    /// Whether a function of this name may have been written, as against an alias of another.
    fn may_define(&self, _name: &[u8]) -> bool {
        true
    }

    /// Whether a file that it has read besides the binary and its debug file has been overwritten.
    fn has_linked_changed(&self) -> bool {
        false
    }
}
