//! What a [`Symbolizer`](crate::Symbolizer) says of one address.

mod sources;
mod strings;

use std::sync::Arc;

use unspool_elf::Symbol;

pub(crate) use self::sources::{Lookup, Sources};
pub(crate) use self::strings::Strings;

/// The functions at one address, and the mapping that holds it.
///
/// The text comes from files, and may hold control characters, which
/// [`printable`](unspool_elf::printable) escapes. Bytes that are not UTF-8 are replaced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names {
    pub(crate) dso: Arc<str>,
    pub(crate) dso_offset: u64,
    pub(crate) symbol_offset: u64,
    pub(crate) inlined: Option<Arc<[Function]>>,
    pub(crate) function: Function,
}

/// One function at an address, and the line that it had reached.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Function {
    pub(crate) name: Option<Arc<str>>,
    pub(crate) file: Option<Arc<str>>,
    pub(crate) line: Option<u32>,
}

impl Names {
    pub(crate) fn new(dso: Arc<str>, dso_offset: u64) -> Self {
        Self {
            dso,
            dso_offset,
            symbol_offset: 0,
            inlined: None,
            function: Function::default(),
        }
    }

    pub(crate) fn set_symbol(&mut self, symbol: Option<Symbol<'_>>, strings: &mut Strings) {
        if let Some(symbol) = symbol {
            self.function.name = Some(strings.name(symbol.name()));
            self.symbol_offset = symbol.offset();
        }
    }

    /// The same without the symbol's version, as in `__libc_start_main@@GLIBC_2.34`. `@plt` stays.
    #[must_use]
    pub fn without_version(mut self) -> Self {
        let parts = self.function.name().and_then(|name| name.split_once('@'));
        if let Some((name, _)) = parts.filter(|&(_, suffix)| suffix != "plt") {
            self.function.name = Some(name.into());
        }
        self
    }

    /// The function whose code it is.
    pub fn function(&self) -> &Function {
        &self.function
    }

    /// The functions that were inlined at the address, innermost first.
    pub fn inlined(&self) -> &[Function] {
        self.inlined.as_deref().unwrap_or_default()
    }

    /// The [`inlined`](Self::inlined) functions and then the [`function`](Self::function): the
    /// order of a call chain.
    pub fn functions(&self) -> impl DoubleEndedIterator<Item = &Function> {
        self.inlined().iter().chain([&self.function])
    }

    /// How far into the function's symbol the address lies, or 0 if it has no name.
    pub fn symbol_offset(&self) -> u64 {
        self.symbol_offset
    }

    /// The mapping as perf prints it: a path, `[kernel.kallsyms]`, `[unknown]` and so on.
    pub fn dso(&self) -> &str {
        &self.dso
    }

    /// In a binary, the offset in its file. Elsewhere it is what perf prints: mostly the runtime
    /// address.
    pub fn dso_offset(&self) -> u64 {
        self.dso_offset
    }
}

impl Function {
    /// Its name.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The path of the source file.
    pub fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }

    /// The line, counted from 1.
    pub fn line(&self) -> Option<u32> {
        self.line
    }
}
