//! Writes rows as `.eh_frame`, `.eh_frame_hdr` and `.debug_frame` (DWARF 5, 6.4 and 7.24; LSB 5.0, 10.6).

use crate::abi::Abi;
use crate::dice::Dice;
use crate::row::{Cfa, Place, Row, Use};

/// The bytes of code that each row covers.
pub const ROW_BYTES: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    EhFrame,
    DebugFrame,
    DebugFrame64,
}

#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn fixed(&mut self, value: u64, size: u64) -> &mut Self {
        self.bytes(&value.to_le_bytes()[..size as usize])
    }

    fn unsigned(&mut self, value: impl Into<u64>) -> &mut Self {
        match value.into() {
            value @ 0..0x80 => self.bytes(&[value as u8]),
            value => self.bytes(&[value as u8 | 0x80]).unsigned(value >> 7),
        }
    }

    fn signed(&mut self, value: i64) -> &mut Self {
        match value {
            -0x40..0x40 => self.bytes(&[value as u8 & 0x7f]),
            _ => self.bytes(&[value as u8 | 0x80]).signed(value >> 7),
        }
    }

    fn block(&mut self, write: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let mut block = Self::default();
        write(&mut block);
        self.unsigned(block.0.len() as u64).bytes(&block.0)
    }
}

/// A CFI section under construction, with one CIE for functions and one for signal trampolines.
pub struct Section {
    abi: Abi,
    format: Format,
    address: u64,
    out: Writer,
    cies: [u64; 2],
    /// Each function's address and its FDE's.
    table: Vec<(u64, u64)>,
}

impl Section {
    pub fn new(abi: Abi, format: Format, address: u64) -> Self {
        let mut section = Self {
            abi,
            format,
            address,
            out: Writer::default(),
            cies: [0; 2],
            table: Vec::new(),
        };
        section.cies = [section.cie(false), section.cie(true)];
        section
    }

    fn offset_size(&self) -> u64 {
        if self.format == Format::DebugFrame64 {
            8
        } else {
            4
        }
    }

    fn entry(&mut self, mut body: Writer) {
        body.0
            .resize(body.0.len().next_multiple_of(self.abi.word as usize), 0);
        if self.format == Format::DebugFrame64 {
            self.out.fixed(u64::MAX, 4);
        }
        let size = self.offset_size();
        self.out.fixed(body.0.len() as u64, size).bytes(&body.0);
    }

    fn cie(&mut self, signal: bool) -> u64 {
        let (offset, abi, mut body) = (self.out.0.len() as u64, self.abi, Writer::default());
        let is_eh = self.format == Format::EhFrame;
        body.fixed(if is_eh { 0 } else { u64::MAX }, self.offset_size())
            .bytes(&[1]);
        body.bytes(if is_eh { b"zR" } else { b"" })
            .bytes(if signal { b"S\0" } else { b"\0" });
        body.unsigned(1u8)
            .signed(-(abi.word as i64))
            .bytes(&[abi.return_column as u8]);
        if is_eh {
            body.bytes(&[1, 0x1b]); // DW_EH_PE_pcrel | DW_EH_PE_sdata4
        }
        let entry = self.entry_row();
        body.bytes(&[0x0c])
            .unsigned(abi.sp)
            .unsigned(entry.size * abi.word);
        if !abi.has_link_register {
            body.bytes(&[0x80 | abi.return_column as u8, 1]);
        }
        self.entry(body);
        offset
    }

    /// The state at a function's first instruction, which the CIE describes.
    pub fn entry_row(&self) -> Row {
        let places = match self.abi.has_link_register {
            true => Vec::new(),
            false => vec![(self.abi.return_column, Place::Slot(1))],
        };
        Row {
            usage: Use::Leaf,
            cfa: Cfa::Sp,
            size: places.len() as u64,
            places,
            signed: false,
        }
    }

    /// Adds the FDE of a function. The dice choose among the ways to say the same thing.
    pub fn function(&mut self, dice: &mut Dice, start: u64, rows: &[Row]) {
        let (offset, mut body) = (self.out.0.len() as u64, Writer::default());
        let cie = self.cies[usize::from(rows[0].usage == Use::SignalReturn)];
        let size = rows.len() as u64 * ROW_BYTES;
        if self.format == Format::EhFrame {
            body.fixed(offset + 4 - cie, 4)
                .fixed(start.wrapping_sub(self.address + offset + 8), 4);
            body.fixed(size, 4).bytes(&[0]);
        } else {
            body.fixed(cie, self.offset_size())
                .fixed(start, self.abi.word)
                .fixed(size, self.abi.word);
        }
        let entry = self.entry_row();
        let (mut current, mut remembered) = (&entry, Vec::new());
        for row in rows {
            match dice.below(6) {
                4 if remembered.len() < 3 => {
                    body.bytes(&[0x0a]);
                    remembered.push(current);
                }
                5 if !remembered.is_empty() => {
                    body.bytes(&[0x0b]);
                    current = remembered.pop().unwrap_or(current);
                }
                _ => {}
            }
            self.change(&mut body, dice.below(3), current, row);
            current = row;
            match dice.below(5) {
                width @ 2..=4 => body
                    .bytes(&[width as u8])
                    .fixed(ROW_BYTES, 1 << (width - 2)),
                _ => body.bytes(&[0x40 | ROW_BYTES as u8]),
            };
        }
        self.entry(body);
        self.table.push((start, self.address + offset));
    }

    fn cfa_as_offset(&self, row: &Row) -> Option<(u16, u64)> {
        match row.cfa {
            Cfa::Sp => Some((self.abi.sp, row.size)),
            Cfa::Register(register, distance) => Some((register, distance)),
            Cfa::Computed | Cfa::Stored => None,
        }
    }

    /// Writes the instructions that turn one row into the next, in one of three styles.
    fn change(&self, out: &mut Writer, style: u64, from: &Row, to: &Row) {
        let (abi, word) = (&self.abi, self.abi.word);
        let sp_plus = 0x70 + abi.sp as u8;
        // What is popped was pushed. A slot that the frame never reached is in the red zone.
        for &(_, place) in &to.places {
            if let Place::Popped(slot) = place {
                out.bytes(&[0x0c]).unsigned(abi.sp).unsigned(slot * word);
            }
        }
        match (self.cfa_as_offset(from), self.cfa_as_offset(to)) {
            (Some((old, _)), Some((new, words))) if old == new && style == 0 => {
                out.bytes(&[0x0e]).unsigned(words * word)
            }
            (Some(_), Some((new, words))) if style == 1 => out
                .bytes(&[0x0d])
                .unsigned(new)
                .bytes(&[0x13])
                .signed(-(words as i64)),
            (_, Some((new, words))) if style == 2 => {
                out.bytes(&[0x12]).unsigned(new).signed(-(words as i64))
            }
            (_, Some((new, words))) => out.bytes(&[0x0c]).unsigned(new).unsigned(words * word),
            _ if to.cfa == Cfa::Stored => out
                .bytes(&[0x0f])
                .block(|code| code.bytes(&[sp_plus, 0, 0x06])),
            // breg sp; constu size; lit word; mul; lit1; bra over a neg; plus
            _ => out.bytes(&[0x0f]).block(|code| {
                code.bytes(&[sp_plus, 0, 0x10]).unsigned(to.size);
                code.bytes(&[0x30 + word as u8, 0x1e, 0x31, 0x28, 1, 0, 0x1f, 0x22])
            }),
        };
        if from.signed != to.signed {
            out.bytes(&[0x2d]); // DW_CFA_AARCH64_negate_ra_state
        }
        for register in abi.registers().chain([abi.return_column]) {
            match to.place_of(register) {
                place if place == from.place_of(register) => continue,
                None if style == 0 => out.bytes(&[0xc0 | register as u8]),
                None => out
                    .bytes(&[if style == 1 { 0x06 } else { 0x08 }])
                    .unsigned(register),
                Some(Place::Slot(slot) | Place::Popped(slot)) => match style {
                    0 => out.bytes(&[0x80 | register as u8]).unsigned(slot),
                    1 => out.bytes(&[0x05]).unsigned(register).unsigned(slot),
                    _ => out.bytes(&[0x11]).unsigned(register).signed(slot as i64),
                },
                // The CFA is on the stack already: constu, minus, and for a value also deref.
                Some(Place::ComputedSlot(slot)) => {
                    let (opcode, tail): (u8, &[u8]) = if style == 2 {
                        (0x16, &[0x1c, 0x06])
                    } else {
                        (0x10, &[0x1c])
                    };
                    out.bytes(&[opcode]).unsigned(register);
                    out.block(|code| code.bytes(&[0x10]).unsigned(slot * word).bytes(tail))
                }
                Some(Place::Register(holder)) => {
                    out.bytes(&[0x09]).unsigned(register).unsigned(holder)
                }
                Some(Place::Undefined) => out.bytes(&[0x07]).unsigned(register),
            };
        }
    }

    /// The `.eh_frame_hdr` for a section whose functions were added in order.
    pub fn header(&self, address: u64) -> Vec<u8> {
        let mut out = Writer::default();
        out.bytes(&[1, 0x1b, 0x03, 0x3b])
            .fixed(self.address.wrapping_sub(address + 4), 4);
        out.fixed(self.table.len() as u64, 4);
        for &(function, fde) in &self.table {
            out.fixed(function.wrapping_sub(address), 4)
                .fixed(fde.wrapping_sub(address), 4);
        }
        out.0
    }

    pub fn finish(mut self) -> Vec<u8> {
        if self.format == Format::EhFrame {
            self.out.fixed(0, 4);
        }
        self.out.0
    }
}
