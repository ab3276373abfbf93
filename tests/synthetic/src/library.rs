//! A generated binary: functions, their rows and the CFI that describes them.

use unspool::{Arch, Bytes, Module};

use crate::abi::Abi;
use crate::cfi::{Format, ROW_BYTES, Section};
use crate::dice::Dice;
use crate::row::{Row, Use};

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
    code: Option<Vec<u8>>,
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
        let (mut section, mut rows) = (Section::new(abi, format, FRAMES), Vec::new());
        for body in bodies {
            section.function(dice, TEXT + rows.len() as u64 * ROW_BYTES, &body);
            rows.extend(body);
        }
        let has_header = format == Format::EhFrame && !(exotic && dice.one_in(3));
        let header = has_header.then(|| section.header(HEADER));
        Self {
            abi,
            rows,
            format,
            frames: section.finish(),
            header,
            code: None,
        }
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
        if let Some(code) = &self.code {
            builder = builder.code(TEXT, Bytes::new(code.clone()));
        }
        builder.build()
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
            copy.code = Some(Dice::noise(dice.below(1 << 16), self.size() as usize));
        }
        copy
    }
}
