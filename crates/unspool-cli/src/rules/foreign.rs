//! A PE or Mach-O file whose rules are wanted.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use unspool::{Arch, ModuleHandle};
use unspool_elf::{ForeignFile, map_or_read, open_regular};
use unspool_symbols::demangle;

use super::subject::{Subject, is_called};
use crate::output::warn;

pub struct Foreign {
    file: ForeignFile,
    handle: ModuleHandle,
}

impl Foreign {
    /// `None` if the file is of neither format, or cannot be opened.
    pub fn open(path: &Path, arch: Option<Arch>) -> Result<Option<Self>> {
        let Ok(bytes) = open_regular(path).and_then(|file| map_or_read(&file)) else {
            return Ok(None);
        };
        let files = ForeignFile::all_from_bytes(bytes)?;
        let Some(first) = files.first() else {
            return Ok(None);
        };
        let wanted = arch.unwrap_or(first.arch());
        if arch.is_none() && files.iter().any(|file| file.arch() != wanted) {
            warn(format!(
                "{} is a universal binary: taking {wanted}, unless --arch names another",
                path.display()
            ));
        }
        let file = files.into_iter().find(|file| file.arch() == wanted);
        let file = file.with_context(|| format!("it has no code for {wanted}"))?;
        let handle = file.handle();
        Ok(Some(Self { file, handle }))
    }
}

impl Subject for Foreign {
    fn arch(&self) -> Arch {
        self.file.arch()
    }

    fn handle(&self) -> ModuleHandle {
        self.handle.clone()
    }

    fn name_at(&self, address: u64) -> Option<(String, u64)> {
        let (name, range) = self.file.symbol_at(address)?;
        Some((demangle(name).into_owned(), address - range.start))
    }

    fn ranges_of(&self, name: &str) -> Vec<Range<u64>> {
        let symbols = self.file.symbols().into_iter();
        let called = symbols.filter(|(symbol, _)| is_called(symbol, name));
        called.map(|(_, range)| range).collect()
    }
}
