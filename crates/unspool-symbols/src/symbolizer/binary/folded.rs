//! Which name to give code that several functions share.
//!
//! A linker's identical code folding, and compilers' merging of functions, leave several symbols at
//! one address. DWARF gives the lines and inlined calls of just one of them, and the name must be
//! that one's too, or a stack shows one function's helper inlined in another.

use unspool_elf::{BinaryFile, Symbol};

use super::Sources;
use crate::demangle;

/// The symbol of the function that `sources` has `described` at an address, if `chosen` is another's.
pub(super) fn described_symbol<'a>(
    file: &'a BinaryFile,
    sources: &dyn Sources,
    address: u64,
    chosen: &[u8],
    described: &[u8],
) -> Option<Symbol<'a>> {
    if is_name_of(chosen, described) {
        return None;
    }
    let symbol = file.alias_at(address, |name| is_name_of(name, described))?;
    // A C library gives one function several names on purpose, as glibc's `malloc` is also
    // `__libc_malloc`. The chosen one is then as true as the other, and better known.
    let plain = chosen.split(|byte| b".@".contains(byte)).next()?;
    (is_mangled(chosen) || sources.may_define(plain)).then_some(symbol)
}

fn is_mangled(name: &[u8]) -> bool {
    matches!(name, [b'_', b'Z' | b'R', ..])
}

/// DWARF has no suffix for a clone or a version. For a C++ function it may have another variant of
/// a constructor, or the bare name alone.
fn is_name_of(symbol: &[u8], described: &[u8]) -> bool {
    let suffix = symbol.strip_prefix(described);
    matches!(suffix, Some([] | [b'.' | b'@', ..]))
        || is_mangled(symbol)
            && (demangle(symbol).strip_suffix(&*demangle(described))).is_some_and(|scope| {
                scope.is_empty() || scope.ends_with("::") && !is_mangled(described)
            })
}
