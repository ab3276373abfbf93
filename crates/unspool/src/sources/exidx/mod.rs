//! `.ARM.exidx` and `.ARM.extab`, by the Exception Handling ABI for the Arm Architecture (EHABI).
//!
//! An entry describes a function as it is when it calls another. It says nothing of prologues and
//! epilogues, nor where they are, so it may serve only for return addresses.

#[cfg(test)]
mod tests;

use core::ops::Range;

use super::{Coverage, Image, Row, Scratch, Section, Source, Validity};
use crate::arch::bits::{field, signed, word};
use crate::rule::{Cfa, CodeAddress, Columns, Recover, Rule};

const SP: u8 = 13;
const LR: u8 = 14;
const PC: u8 = 15;
/// The second word of an entry whose function has no description.
const CANTUNWIND: u32 = 1;

/// The index, and the section with the entries that are too long for it.
#[derive(Debug)]
pub(crate) struct Table {
    index: Section,
    extab: Option<Section>,
}

impl Table {
    pub fn new(index: Section, extab: Option<Section>) -> Self {
        Self { index, extab }
    }
}

impl Source for Table {
    /// Linkers merge equal entries that follow each other.
    const IS_COARSE: bool = true;

    fn function(&self, _: Image<'_>, address: u64) -> Coverage {
        entry(&self.index, address).map_or(Coverage::Gap(0..0), |entry| {
            Coverage::Function(entry.covers)
        })
    }

    fn row<R: Columns>(
        &self,
        image: Image<'_>,
        _: &mut Scratch,
        address: CodeAddress,
    ) -> Option<Row<R>> {
        let entry = entry(&self.index, image.instruction(address))?;
        Some(Row {
            rule: Ok(R::from_rule(rule(self, &entry)?, image.arch().facts())),
            range: entry.covers.clone(),
            function: entry.covers,
            validity: Validity::AtCalls,
            return_column: None,
        })
    }

    fn rule_at_call(&self, _: Image<'_>, address: u64) -> Option<Rule> {
        rule(self, &entry(&self.index, address)?)
    }
}

/// An entry of the index.
struct IndexEntry {
    covers: Range<u64>,
    /// The second word, and its module address.
    data: u32,
    data_address: u64,
}

/// The address that a 31-bit offset at `place` leads to.
fn prel31(offset: u32, place: u64) -> u64 {
    (place as u32)
        .wrapping_add_signed(signed(offset, 31))
        .into()
}

fn entry(index: &Section, address: u64) -> Option<IndexEntry> {
    let (entries, _) = index.bytes.as_chunks::<8>();
    let place = |number: usize| index.address.wrapping_add(8 * number as u64);
    let start = |number: usize| Some(prel31(word(entries.get(number)?)?, place(number)) & !1);
    let (mut low, mut high) = (0, entries.len());
    while low < high {
        let middle = low.midpoint(high);
        if start(middle)? <= address {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    let number = low.checked_sub(1)?;
    Some(IndexEntry {
        covers: start(number)?..start(low).unwrap_or(u64::MAX),
        data: word(&entries[number][4..])?,
        data_address: place(number).wrapping_add(4),
    })
}

fn rule(Table { extab, .. }: &Table, entry: &IndexEntry) -> Option<Rule> {
    let mut table: &[u8] = &[];
    let mut first = entry.data;
    let mut generic = false;
    if entry.data == CANTUNWIND {
        return None;
    } else if entry.data >> 31 == 0 {
        let start = prel31(entry.data, entry.data_address);
        table = extab.as_ref()?.split_at(start)?.1;
        // The generic model begins with a personality routine. All that GCC and LLVM use keep
        // instructions after it, with a count of further words in the top byte.
        generic = word(table)? >> 31 == 0;
        table = table.get(if generic { 4 } else { 0 }..)?;
        (first, table) = (word(table)?, &table[4..]);
    }
    let (skip, further) = match first >> 24 {
        further if generic => (1, further),
        0x80 => (1, 0),
        0x81 | 0x82 => (2, field(first, 16, 8)),
        _ => return None,
    };
    let words = table.get(..4 * further as usize)?;
    // The most significant byte of each word comes first.
    let byte = |at: usize| match at.checked_sub(4) {
        Some(at) => words.get(at ^ 3).copied(),
        None => Some(first.to_be_bytes()[at]),
    };
    run(&mut (skip..).map_while(byte))
}

/// The virtual stack pointer, and what has been popped through it.
struct Machine {
    vsp: Cfa,
    registers: [Recover; 16],
}

impl Machine {
    fn advance(&mut self, by: i32) -> Option<()> {
        let (Cfa::Register { offset, .. } | Cfa::Deref { add: offset, .. }) = &mut self.vsp else {
            return None;
        };
        *offset = offset.checked_add(by)?;
        Some(())
    }

    fn take_vsp_from(&mut self, register: u8) -> Option<()> {
        self.vsp = match self.registers[usize::from(register)] {
            Recover::AtRegister { register, offset } => Cfa::Deref {
                register,
                offset,
                add: 0,
            },
            _ => Cfa::Register {
                register,
                offset: 0,
            },
        };
        Some(())
    }

    #[inline(never)]
    fn pop(&mut self, list: u32) -> Option<()> {
        for number in (0..16).filter(|number| list >> number & 1 == 1) {
            let Cfa::Register { register, offset } = self.vsp else {
                return None;
            };
            self.registers[number] = Recover::AtRegister { register, offset };
            self.advance(4)?;
        }
        if list >> SP & 1 == 1 {
            self.take_vsp_from(SP)
        } else {
            Some(())
        }
    }

    fn finish(mut self) -> Option<Rule> {
        if let Cfa::Register {
            register: base,
            offset: top,
        } = self.vsp
        {
            for recover in &mut self.registers {
                if let Recover::AtRegister { register, offset } = *recover
                    && register == base
                {
                    *recover = Recover::AtCfa(offset.checked_sub(top)?);
                }
            }
        }
        // A call overwrites lr. An entry that restores neither lr nor pc belongs to a function that
        // never returns, or to assembly that has no annotations, and its sp cannot be trusted.
        let saved =
            |number: u8| Some(self.registers[usize::from(number)]).filter(|&r| r != Recover::Same);
        let mut rule = Rule::new(self.vsp, saved(PC).or(saved(LR))?);
        let general = usize::from(SP);
        rule.registers[..general].copy_from_slice(&self.registers[..general]);
        rule.registers[usize::from(LR)] = Recover::Undefined;
        Some(rule)
    }
}

/// Runs frame-unwinding instructions (EHABI, 10.3).
#[inline(never)]
fn run(bytes: &mut dyn Iterator<Item = u8>) -> Option<Rule> {
    let mut machine = Machine {
        vsp: Cfa::Register {
            register: SP,
            offset: 0,
        },
        registers: [Recover::Same; 16],
    };
    while let Some(byte) = bytes.next() {
        let low = |bits: u32| field(byte.into(), 0, bits) as i32;
        // A list of VFP or iWMMXt registers, as a first register and a count less one.
        let doubles = |list: u8| 8 * (i32::from(list & 15) + 1);
        let nonempty = |list: u32| Some(list).filter(|&list| list != 0);
        let mut four_bits = || nonempty(bytes.next()?.into()).filter(|&list| list < 16);
        match byte {
            0x00..=0x3f => machine.advance(4 * low(6) + 4),
            0x40..=0x7f => machine.advance(-4 * low(6) - 4),
            0x80..=0x8f => {
                machine.pop(nonempty((low(4) as u32) << 8 | u32::from(bytes.next()?))? << 4)
            }
            0x9d | 0x9f => None,
            0x90..=0x9e => machine.take_vsp_from(byte & 15),
            0xa0..=0xaf => machine.pop(((2 << low(3)) - 1) << 4 | field(byte.into(), 3, 1) << LR),
            0xb0 => break,
            0xb1 => machine.pop(four_bits()?),
            0xb2 => machine.advance(uleb128(bytes)?.checked_mul(4)?.checked_add(0x204)?),
            // FSTMFDX stores one word more than its registers.
            0xb3 => machine.advance(doubles(bytes.next()?) + 4),
            0xb8..=0xbf => machine.advance(doubles(byte & 7) + 4),
            0xc0..=0xc5 | 0xd0..=0xd7 => machine.advance(doubles(byte & 7)),
            0xc6 | 0xc8 | 0xc9 => machine.advance(doubles(bytes.next()?)),
            0xc7 => machine.advance(4 * four_bits()?.count_ones() as i32),
            _ => None,
        }?;
    }
    machine.finish()
}

/// `None` past 28 bits, which is far more than any frame.
fn uleb128(bytes: &mut dyn Iterator<Item = u8>) -> Option<i32> {
    let mut value = 0;
    for shift in [0, 7, 14, 21] {
        let byte = bytes.next()?;
        value |= i32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
