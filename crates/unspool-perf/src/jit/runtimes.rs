//! What the name of a piece of generated code says about it.

use std::ops::Range;

use unspool::{Arch, Function, Module, ModuleHandle, Role};
use unspool_elf::ElfFile;

/// A trampoline is a few instructions.
const MAX_TRAMPOLINE: u64 = 256;

/// Whether a perf map with this name in it may have others that matter to a walk.
pub fn matters(name: &[u8]) -> bool {
    is_python_trampoline(name) || name.starts_with(b"$global::")
}

/// A module for a piece whose name tells more than its code does. Both are Erlang's.
///
/// Each of its processes has a stack of its own, which begins with a return address into
/// `normal_exit`. Without a root there, a whole stack would end with `no_unwind_info`. The test is
/// `an_erlang_process_has_a_root`.
///
/// And a function's real entry is in a piece of its own, 8 bytes before the end on x86-64: a jump to
/// the next piece, over room for a breakpoint. The frame pointer would skip the caller there.
pub fn module(arch: Arch, name: &[u8], range: &Range<u64>) -> Option<ModuleHandle> {
    let (name, size) = (
        name.strip_prefix(b"$").unwrap_or(name),
        range.end - range.start,
    );
    let function = if name.starts_with(b"erts_beamasm:normal_exit/") {
        Function::new(0, size).with_role(Role::Root)
    } else if name.ends_with(b"-CodeInfoPrologue") && arch == Arch::X86_64 {
        Function::new(size.checked_sub(8)?, 8)
    } else {
        return None;
    };
    let module = Module::generated(arch, 0, Vec::new()).segment(0, 0, size, true);
    Some(module.functions([function]).build().into())
}

/// With `-X perf`, CPython calls each Python function through a trampoline of its own, so that the
/// function's name shows in a native stack. In Python 3.12 on x86-64 it keeps no frame pointer:
///
/// ```text
/// sub $8, %rsp
/// call *%rcx
/// add $8, %rsp
/// ret
/// ```
///
/// A recording lacks those bytes, so a walk would end at the first Python function. But each
/// trampoline is a copy of one that the interpreter exports, and the perf map says where the copies
/// are. The test is `python_trampolines_are_crossed_by_their_template`.
pub fn is_python_trampoline(name: &[u8]) -> bool {
    name.starts_with(b"py::")
}

/// The size of the trampoline that this file makes copies of, and a module for all of them.
pub fn python_trampoline(file: &ElfFile) -> Option<(u64, ModuleHandle)> {
    let address = |name: &[u8]| {
        let mut symbols = file.dynamic_symbols().chain(file.symbols());
        Some(
            symbols
                .find(|symbol| symbol.name() == name)?
                .module_address(),
        )
    };
    let start = address(b"_Py_trampoline_func_start")?;
    let size = address(b"_Py_trampoline_func_end")?.checked_sub(start)?;
    let code = file
        .bytes_at(start)
        .get(..size.min(MAX_TRAMPOLINE) as usize)?;
    let module = Module::generated(file.arch()?, 0, code.to_vec());
    let module = module.functions([Function::new(0, size)]);
    Some((size, module.build().into()))
}
