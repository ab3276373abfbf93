//! Names for PLT stubs.
//!
//! Linkers differ in the size and order of their stubs, so each is named by the slot of the global
//! offset table that its code jumps through.

use std::collections::HashMap;
use std::ops::Range;

use unspool::Arch;

use super::ElfFile;
use crate::Symbol;

/// Stubs that are named in one file. The largest C++ libraries have some tens of thousands.
const MAX_STUBS: usize = 1 << 20;

pub(super) struct Plt {
    /// In the order of their addresses.
    stubs: Vec<(Range<u64>, Vec<u8>)>,
}

/// How a stub tells which function it stands for.
enum Target {
    Slot(u64),
    /// A place among the PLT's relocations, which a stub for lazy binding passes to the loader.
    Relocation(usize),
}

impl Plt {
    /// `name_at` names the resolver of an indirect function.
    pub fn new<'a>(file: &'a ElfFile, name_at: impl Fn(u64) -> Option<&'a [u8]>) -> Self {
        let imports = || file.imports().take(MAX_STUBS);
        let by_slot: HashMap<_, _> = imports().map(|import| (import.slot(), import)).collect();
        let in_order: Vec<_> = imports().filter(|import| import.is_plt()).collect();
        let mut stubs = Vec::new();
        for (section, found) in stubs_by_section(file) {
            for (index, (start, target)) in found.iter().enumerate() {
                let import = match *target {
                    Target::Slot(slot) => by_slot.get(&slot),
                    Target::Relocation(index) => in_order.get(index),
                };
                let name = import
                    .and_then(|import| import.resolver().map_or(Some(import.name()), &name_at));
                if let Some(name @ [_, ..]) = name {
                    let end = found.get(index + 1).map_or(section.end, |(next, _)| *next);
                    stubs.push((*start..end, name));
                }
            }
        }
        stubs.sort_by_key(|(range, _)| range.start);
        // Many stubs can share one long name; all the copies together stay within the file's size.
        let mut room = file.data().len();
        let fits = |(_, name): &(_, &[u8])| {
            room.checked_sub(name.len())
                .map(|left| room = left)
                .is_some()
        };
        Self {
            stubs: stubs
                .into_iter()
                .take_while(fits)
                .map(|(range, name)| (range, [name, b"@plt"].concat()))
                .collect(),
        }
    }

    pub fn lookup(&self, address: u64) -> Option<Symbol<'_>> {
        let (range, name) = self.stubs[..self
            .stubs
            .partition_point(|(range, _)| range.start <= address)]
            .last()?;
        range
            .contains(&address)
            .then(|| Symbol::new(name, address - range.start))
    }
}

/// Each stub that jumps through a slot, and that slot.
pub(super) fn slots_of_stubs(file: &ElfFile) -> impl Iterator<Item = (u64, u64)> {
    let stubs = stubs_by_section(file).flat_map(|(_, stubs)| stubs);
    stubs.filter_map(|(start, target)| match target {
        Target::Slot(slot) => Some((start, slot)),
        Target::Relocation(_) => None,
    })
}

fn stubs_by_section(file: &ElfFile) -> impl Iterator<Item = (Range<u64>, Vec<(u64, Target)>)> {
    let got = (file.section_range(".got.plt")).or_else(|| file.section_range(".got"));
    let got = got.map_or(0, |got| got.start);
    let names = [".plt", ".plt.sec", ".plt.got", ".iplt"].into_iter();
    names
        .filter_map(|name| file.section_range(name))
        .map(move |section| {
            let code = file.bytes_at(section.start);
            let size = section.end.saturating_sub(section.start) as usize;
            let found = find_stubs(
                file.arch(),
                &code[..code.len().min(size)],
                section.start,
                got,
            );
            (section, found)
        })
}

fn find_stubs(arch: Option<Arch>, code: &[u8], start: u64, got: u64) -> Vec<(u64, Target)> {
    let mut stubs = Vec::new();
    let mut at = 0;
    while at < code.len() && stubs.len() < MAX_STUBS {
        let (rest, address) = (&code[at..], start.wrapping_add(at as u64));
        let (stub, step) = match arch {
            Some(Arch::X86_64) => (x86(rest, address, None), 8),
            Some(Arch::X86) => (x86(rest, address, Some(got)), 8),
            Some(Arch::Aarch64) => (aarch64(rest, address), 4),
            Some(Arch::Arm) => (arm(rest, address), 4),
            Some(Arch::Riscv64) => (riscv64(rest, address), 4),
            _ => break,
        };
        at += stub
            .as_ref()
            .map_or(step, |(_, length)| length.next_multiple_of(step));
        stubs.extend(stub.map(|(target, _)| (address, target)));
    }
    stubs
}

fn word(code: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*code.get(at..)?.first_chunk()?))
}

/// The target, and the length of the code that gave it. `got` is what `ebx` holds in 32-bit code.
fn x86(code: &[u8], address: u64, got: Option<u64>) -> Option<(Target, usize)> {
    let mut at = 0;
    loop {
        let signed = || word(code, at + 2).map(|value| i64::from(value as i32));
        let slot = match (code.get(at..)?, got) {
            // endbr, bnd, and mold's move of the index to r11d or ecx.
            ([0xf3, 0x0f, 0x1e, 0xfa | 0xfb, ..], _) if at == 0 => Err(4),
            ([0xf2, 0xff, ..], _) => Err(1),
            ([0x41, 0xbb, ..], None) if at <= 4 => Err(6),
            ([0xb9, ..], Some(_)) if at <= 4 => Err(5),
            ([0x68, ..], _) if at == 4 => {
                // 32-bit code pushes the relocation's offset, not its index.
                let index = word(code, at + 1)? as usize / if got.is_some() { 8 } else { 1 };
                return Some((Target::Relocation(index), at + 5));
            }
            ([0xff, 0x25, ..], None) => Ok(address
                .wrapping_add(at as u64 + 6)
                .wrapping_add_signed(signed()?)),
            ([0xff, 0x25, ..], Some(_)) => Ok(word(code, at + 2)?.into()),
            ([0xff, 0xa3, ..], Some(got)) => Ok(got.wrapping_add_signed(signed()?)),
            _ => return None,
        };
        match slot {
            Ok(slot) => return Some((Target::Slot(slot), at + 6)),
            Err(skipped) => at += skipped,
        }
    }
}

/// `[bti c]; adrp x16, page; ldr x17, [x16, offset]`
fn aarch64(code: &[u8], address: u64) -> Option<(Target, usize)> {
    let at = if word(code, 0)? == 0xd503_245f { 4 } else { 0 };
    let (adrp, ldr) = (word(code, at)?, word(code, at + 4)?);
    if adrp & 0x9f00_001f != 0x9000_0010 || ldr & 0xffc0_03ff != 0xf940_0211 {
        return None;
    }
    let pages = (((adrp >> 5 << 2 | adrp >> 29 & 3) << 11) as i32) >> 11;
    let page =
        (address.wrapping_add(at as u64) & !0xfff).wrapping_add_signed(i64::from(pages) << 12);
    Some((
        Target::Slot(page.wrapping_add(u64::from(ldr >> 10 & 0xfff) * 8)),
        at + 8,
    ))
}

/// `[bx pc; nop]; add ip, pc, #a; add ip, ip, #b` once or twice; `ldr pc, [ip, #c]!`
fn arm(code: &[u8], address: u64) -> Option<(Target, usize)> {
    let mut at = if word(code, 0)? & 0xffff == 0x4778 {
        4
    } else {
        0
    };
    let mut slot = (address as u32).wrapping_add(at as u32 + 8);
    for step in 0..4 {
        let instruction = word(code, at)?;
        at += 4;
        match (instruction >> 12, step) {
            (0xe28fc, 0) | (0xe28cc, 1..) => {
                slot = slot
                    .wrapping_add((instruction & 0xff).rotate_right((instruction >> 8 & 0xf) * 2));
            }
            (0xe5bcf, 1..) => {
                return Some((
                    Target::Slot(slot.wrapping_add(instruction & 0xfff).into()),
                    at,
                ));
            }
            _ => break,
        }
    }
    None
}

/// `auipc t3, high; ld t3, low(t3)`
fn riscv64(code: &[u8], address: u64) -> Option<(Target, usize)> {
    let (auipc, ld) = (word(code, 0)?, word(code, 4)?);
    let distance = i64::from((auipc & !0xfff) as i32) + i64::from(ld as i32 >> 20);
    (auipc & 0xfff == 0xe17 && ld & 0xf_ffff == 0xe_3e03)
        .then(|| (Target::Slot(address.wrapping_add_signed(distance)), 8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_so_many_stubs_are_read() {
        let code = [0xff, 0x25, 0, 0, 0, 0, 0x66, 0x90].repeat((1 << 20) + 9);
        assert_eq!(find_stubs(Some(Arch::X86_64), &code, 0, 0).len(), 1 << 20);
    }
}
