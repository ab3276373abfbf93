//! Which types may cross threads is part of the API. This fails by not compiling.

use std::fmt::Debug;

use unspool_elf::*;

fn shared<T: Debug + Send + Sync>() {}

#[test]
fn the_public_types_can_be_printed_and_cross_threads() {
    shared::<(
        Binaries,
        Binary,
        Problem,
        Attempt,
        Search,
        Identity,
        BuildId,
    )>();
    shared::<(
        ElfFile,
        ElfSymbol<'_>,
        SymbolKind,
        Binding,
        MapsEntry,
        Error,
    )>();
    shared::<(CoreDump, Thread, BinaryFile, Symbol<'_>, GoProgram)>();
}
