//! A generated binary: functions, their rows and the CFI that describes them.

use unspool::{Arch, Bytes, Module, ModuleHandle, Part};

use crate::abi::Abi;
use crate::cfi::{Format, ROW_BYTES, Section};
use crate::dice::Dice;
use crate::row::{Place, Row, Use};
use crate::special::Extras;

/// Which rules a library uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variety {
    /// What compilers emit for ordinary functions, in an `.eh_frame` with a search table.
    Common,
    /// Also expressions, signal frames, huge frames, registers kept in registers, and every kind of section.
    Everything,
}

const FILE_OFFSET: u64 = 0x1000;
pub const TEXT: u64 = 0x3000;
pub const HEADER: u64 = 0x80_0000;
pub const FRAMES: u64 = 0x90_0000;

/// A generated binary.
#[derive(Clone, Debug)]
pub struct Library {
    pub(crate) abi: Abi,
    /// One row for every `ROW_BYTES` of text. The first is the root's.
    pub(crate) rows: Vec<Row>,
    format: Format,
    pub(crate) frames: Vec<u8>,
    pub(crate) header: Option<Vec<u8>>,
    /// The rows again, by function.
    bodies: Vec<Vec<Row>>,
    extras: Extras,
}

impl Library {
    /// The file offset at which the text is mapped.
    pub const FILE_OFFSET: u64 = FILE_OFFSET;

    /// Makes a root, perhaps a signal trampoline, and `functions` more functions.
    pub fn generate(dice: &mut Dice, arch: Arch, functions: usize, variety: Variety) -> Self {
        let (abi, exotic) = (Abi::of(arch), variety == Variety::Everything);
        let format = match dice.below(if exotic { 5 } else { 1 }) {
            3 => Format::DebugFrame,
            4 => Format::DebugFrame64,
            _ => Format::EhFrame,
        };
        let mut bodies = vec![vec![Row::root(&abi)]];
        // Elsewhere a trampoline is known by its code and not by its CFI.
        if exotic && format == Format::EhFrame && !abi.has_link_register {
            bodies.push(vec![Row::signal_return(&abi)]);
        }
        for _ in 0..functions {
            let uses = [Use::Call, Use::Leaf, Use::Call, Use::Leaf, Use::Call];
            let uses = &uses[..1 + dice.index(uses.len())];
            bodies.push(
                uses.iter()
                    .map(|&usage| Row::generate(dice, &abi, usage, variety))
                    .collect(),
            );
        }
        let has_header = format == Format::EhFrame && !(exotic && dice.one_in(3));
        Self::describing(dice, abi, format, has_header, bodies, |_| true)
    }

    /// A library with an FDE for each of the `bodies` that `is_described` chooses.
    fn describing(
        dice: &mut Dice,
        abi: Abi,
        format: Format,
        has_header: bool,
        bodies: Vec<Vec<Row>>,
        is_described: impl Fn(&mut Dice) -> bool,
    ) -> Self {
        let (mut section, mut rows) = (Section::new(abi, format, FRAMES), Vec::new());
        for body in &bodies {
            if is_described(dice) {
                section.function(dice, TEXT + rows.len() as u64 * ROW_BYTES, body);
            }
            rows.extend_from_slice(body);
        }
        let header = has_header.then(|| section.header(HEADER));
        Self {
            abi,
            rows,
            format,
            frames: section.finish(),
            header,
            bodies,
            extras: Extras::default(),
        }
    }

    /// A copy with code, symbols and an entry point, in which some functions have no FDE, and some have the return
    /// address above the CFA, as aarch64's lazy resolver does.
    pub(crate) fn with_special_cases(&self, dice: &mut Dice) -> ModuleHandle {
        let (abi, mut bodies) = (self.abi, self.bodies.clone());
        for body in bodies.iter_mut().filter(|_| abi.has_link_register) {
            if dice.one_in(4) {
                body.iter_mut()
                    .for_each(|row| row.places = vec![(abi.return_column, Place::Slot(u64::MAX))]);
            }
        }
        let mut copy = Self::describing(
            dice,
            abi,
            self.format,
            self.header.is_some(),
            bodies,
            |dice| !dice.one_in(4),
        );
        copy.extras = Extras::generate(dice, abi.arch, &copy.bodies);
        if dice.one_in(2) {
            return copy.module().into();
        }
        // As an ELF file has them: the symbols and `.debug_frame` in the part that is loaded late.
        let (handle, mut debug) = (ModuleHandle::new(), Module::builder(abi.arch));
        debug = debug.functions(std::mem::take(&mut copy.extras.functions));
        if !copy.has_eh_frame() {
            debug = debug.debug_frame(std::mem::take(&mut copy.frames));
        }
        handle.fill(Part::Main, Some(copy.module()));
        handle.fill(Part::Debug, Some(debug.build()));
        handle
    }

    pub(crate) fn has_eh_frame(&self) -> bool {
        self.format == Format::EhFrame
    }

    /// The size of the text.
    pub fn size(&self) -> u64 {
        (self.rows.len() as u64 + 1) * ROW_BYTES
    }

    /// A new module with this library's sections.
    pub fn module(&self) -> Module {
        let mut builder =
            Module::builder(self.abi.arch).segment(FILE_OFFSET, TEXT, self.size(), true);
        let frames = Bytes::new(self.frames.clone());
        builder = match self.format {
            Format::EhFrame => builder.eh_frame(FRAMES, frames),
            Format::DebugFrame | Format::DebugFrame64 => builder.debug_frame(frames),
        };
        if let Some(header) = &self.header {
            builder = builder.eh_frame_hdr(HEADER, Bytes::new(header.clone()));
        }
        if let Some(code) = &self.extras.code {
            builder = builder.code(TEXT, Bytes::new(code.clone()));
        }
        if let Some(address) = self.extras.entry_point {
            builder = builder.entry_point(address);
        }
        builder.functions(self.extras.functions.clone()).build()
    }

    /// A copy with a few wrong bytes in its CFI, and perhaps with noise for code.
    pub(crate) fn damaged(&self, dice: &mut Dice) -> Self {
        let mut copy = self.clone();
        for _ in 0..=dice.below(4) {
            let bytes = match &mut copy.header {
                Some(header) if dice.one_in(4) => header,
                _ => &mut copy.frames,
            };
            let index = dice.index(bytes.len());
            bytes[index] = dice.below(256) as u8;
        }
        if dice.one_in(2) {
            copy.extras.code = Some(Dice::noise(dice.below(1 << 16), self.size() as usize));
        }
        copy
    }
}
