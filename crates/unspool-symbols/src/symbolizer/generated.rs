//! Names in code that a process generated.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use unspool::{Bytes, GeneratedCode};
use unspool_elf::Symbol;
use unspool_elf::internal::interpreted_dso;
use unspool_elf::internal::perf_map_of_process;

use super::{Detail, Names, Symbolizer, Warnings};
use crate::jit::JitMap;

impl Symbolizer {
    /// Names a runtime address in a process's generated code, by its `perf-PID.map`. The file is
    /// read once: see [`forget_process`](Self::forget_process).
    pub fn in_generated(&mut self, pid: u32, address: u64) -> Names {
        self.in_piece(pid, None, address)
    }

    /// The same, where the piece of code that holds the address may be known.
    pub(super) fn in_piece(
        &mut self,
        pid: u32,
        code: Option<&GeneratedCode>,
        address: u64,
    ) -> Names {
        let mut buffer = [0; 32];
        let mut dso = std::io::Cursor::new(&mut buffer[..]);
        // Any `u32` fits.
        let _ = write!(dso, "/tmp/perf-{pid}.map");
        let length = dso.position() as usize;
        let mut names = match code.and_then(interpreted_dso) {
            Some(file) => self.unnamed(file, 0),
            None => self.unnamed(&buffer[..length], address),
        };
        self.name_generated(&mut names, pid, code, None, address);
        names
    }

    /// Drops a process's `perf-PID.map`, so that it is read again. Call it when the process has
    /// compiled more code, or has ended.
    pub fn forget_process(&mut self, pid: u32) {
        self.jit_maps.forget(&pid);
    }

    /// Names an address by its piece, and says whether that has a name.
    pub(super) fn name_piece(
        &mut self,
        names: &mut Names,
        code: &GeneratedCode,
        address: u64,
    ) -> bool {
        let offset = address.wrapping_sub(code.range().start);
        names.set_symbol(
            code.name().map(|name| Symbol::new(name, offset)),
            &mut self.strings,
        );
        if let Some((file, line)) = code
            .line(address)
            .filter(|_| self.detail != Detail::Symbols)
        {
            (names.function.file, names.function.line) =
                (Some(self.strings.path(file)), Some(line));
        }
        code.name().is_some()
    }

    /// `kept` has the lines of the map that a recording holds. They are of its time, so they come first.
    pub(super) fn name_generated(
        &mut self,
        names: &mut Names,
        pid: u32,
        code: Option<&GeneratedCode>,
        kept: Option<&Bytes>,
        address: u64,
    ) {
        if code.is_some_and(|code| self.name_piece(names, code, address)) {
            return;
        }
        if let Some(kept) = kept {
            let parse = || {
                let map = JitMap::parse(kept.clone());
                let bytes = map.bytes();
                (map, bytes)
            };
            // The map holds the text, so no other can have that address.
            let map = self.kept_maps.get(kept.as_ptr().addr(), parse);
            if let Some(symbol) = map.lookup(address) {
                return names.set_symbol(Some(symbol), &mut self.strings);
            }
        }
        let find = || {
            let map = find_map(pid, &self.jit_folders, &mut self.warnings);
            let bytes = map.as_ref().map_or(0, JitMap::bytes);
            (map, bytes)
        };
        let map = self.jit_maps.get(pid, find).as_ref();
        names.set_symbol(map.and_then(|map| map.lookup(address)), &mut self.strings);
    }
}

fn find_map(pid: u32, folders: &[PathBuf], warnings: &mut Warnings) -> Option<JitMap> {
    let name = format!("perf-{pid}.map");
    let mut paths = folders
        .iter()
        .map(|folder| folder.join(&name))
        .chain(std::iter::once_with(|| perf_map_of_process(pid)).flatten());
    paths.find_map(|path| {
        match JitMap::open(&path) {
            Ok(map) if !map.is_empty() => return Some(map),
            Ok(_) => warnings.add(format_args!(
                "{}: no line has the form START SIZE NAME",
                path.display()
            )),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => warnings.add(format_args!("{}: {error}", path.display())),
        }
        None
    })
}
