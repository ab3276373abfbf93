//! Names, lines and inlined calls of Go code, from the table that stripping leaves in place.

use unspool_elf::{ElfFile, GoProgram};

use crate::Symbol;

/// Inlined calls at one address. Damage can make them a circle.
const MAX_INLINED: usize = 512;

pub(crate) struct GoNames {
    file: ElfFile,
    program: GoProgram,
    gofunc: std::cell::OnceCell<Option<u64>>,
}

impl GoNames {
    pub fn new(file: &ElfFile) -> Option<Self> {
        Some(Self {
            program: file.go_program()?,
            file: file.clone(),
            gofunc: std::cell::OnceCell::new(),
        })
    }

    /// The function whose code is at a module address.
    pub fn lookup(&self, address: u64) -> Option<Symbol<'_>> {
        let function = self.program.table().function_at(address)?;
        let offset = address - function.range().start;
        Some(Symbol::new(function.name(), offset)).filter(|symbol| !symbol.name().is_empty())
    }

    /// The name, the file and the line of each function at a module address, innermost first.
    pub fn calls(&self, address: u64) -> impl Iterator<Item = (&[u8], &[u8], u32)> {
        let table = self.program.table();
        let mut next = table.function_at(address).zip(Some(address));
        let calls = std::iter::from_fn(move || {
            let (function, address) = next.take()?;
            let (file, line) = function.position(address)?;
            let call = function.inlined_at(address).and_then(|index| {
                let gofunc = (*self.gofunc.get_or_init(|| self.program.gofunc()))?;
                table.inlined_call(self.file.bytes_at(function.inlined_tree(gofunc)?), index)
            });
            let Some((name, offset)) = call else {
                return Some((function.name(), file, line));
            };
            let call_site = function.range().start.wrapping_add(offset);
            next = Some((function, call_site));
            Some((name, file, line))
        });
        calls.take(MAX_INLINED)
    }
}
