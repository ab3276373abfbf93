//! The CFI that was given to libgcc with `__register_frame`, as LLVM's JIT compilers and static programs do.
//!
//! `_Unwind_Find_FDE` would find it, but takes a lock and calls `malloc`. So libgcc's records are read where they lie
//! (`unwind-dw2-fde.h`, `unwind-dw2-btree.h`). Up to GCC 12 they form two lists, and since then a B-tree. Their roots
//! have no symbols, but lie together in the `.bss` that `__deregister_frame_info_bases` refers to.
//!
//! Other threads may be changing them, so each page is tested and each loop is bounded. Nothing is believed but an FDE
//! that covers the address.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use unspool::Memory;
use unspool::internal::Module;

use super::machine::{ARCH, weak};
use super::object::Object;
use super::system::{self, PAGE, Pipe, Probed};

/// How far the roots lie from the first variable that the function uses.
const ROOTS_REACH: u64 = 128;
/// How much of its code is searched for that.
const CODE_REACH: u64 = 512;
/// How many sections are tried by their distance from the code.
const NEAREST: usize = 8;
const MAX_RECORDS: usize = 1 << 18;
const MAX_TREE_DEPTH: usize = 12;
const MAX_SECTION: u64 = 1 << 30;
const MAX_FUNCTION: u64 = 16 << 20;

/// A module with the registered CFI that covers an address, and no code.
pub(super) fn module(address: u64) -> Option<Module<'static>> {
    Some(module_of(section(address)?, address))
}

fn module_of(section: &[u8], address: u64) -> Module<'_> {
    Module::new(ARCH, 0, &[]).with_eh_frame(section, None, address)
}

/// The registered `.eh_frame` that covers an address. It stays for as long as a frame is there.
pub(super) fn section(address: u64) -> Option<&'static [u8]> {
    search(address, true)
}

/// The same if it is among the nearest, which spares a system call for each of the others.
pub(super) fn near_section(address: u64) -> Option<&'static [u8]> {
    search(address, false)
}

fn search(address: u64, tries_all: bool) -> Option<&'static [u8]> {
    let (anchor, mut memory) = (anchor()?, Tested(Probed::new()));
    // CFI mostly lies next to its code. Trying that first spares reading sections that others may be freeing.
    // LLVM gives each module's code and data pages of their own, so a neighbour's CFI may be nearer.
    let mut nearest = [(u64::MAX, 0); NEAREST];
    memory.each_section(anchor, address, &mut |_, start| {
        let mut entry = (start.abs_diff(address), start);
        for place in &mut nearest {
            (*place, entry) = (entry.min(*place), entry.max(*place));
        }
        None
    });
    // A static program registers its own, which stays. Without descriptors, only the tests of pages guard the others.
    let is_programs = |start| Object::program().is_some_and(|program| program.holds(start));
    let mut pipe = None;
    let mut covering = |memory: &mut Tested, start| {
        let pipe = (!is_programs(start))
            .then(|| pipe.get_or_insert_with(Pipe::open).as_ref())
            .flatten();
        pipe.is_none_or(|pipe| may_cover(pipe, start, address).is_some())
            .then_some(())?;
        memory
            .section(start)
            .filter(|it| module_of(it, address).function(address).is_some())
    };
    let mut starts = nearest.iter().map(|it| it.1).filter(|&start| start != 0);
    let mut found = starts.find_map(|start| covering(&mut memory, start));
    if found.is_none() && tries_all && nearest[NEAREST - 1].1 != 0 {
        found = memory.each_section(anchor, address, &mut covering);
    }
    pipe.flatten().inspect(Pipe::close);
    found
}

/// Whether an FDE of the section at `start` covers an address in any usual encoding of its range. Only such a section is
/// kept in place by a frame there: another may be deregistered and unmapped while it is read.
fn may_cover(pipe: &Pipe, start: u64, address: u64) -> Option<()> {
    const CHUNK: u64 = 512;
    let (mut chunk, mut copied) = ([0; CHUNK as usize], u64::MAX);
    let mut word = |at: u64| {
        let mut bytes = [0; 4];
        for (at, byte) in (at..).zip(&mut bytes) {
            (copied == at / CHUNK || pipe.read(at / CHUNK * CHUNK, &mut chunk)).then_some(())?;
            (copied, *byte) = (at / CHUNK, chunk[(at % CHUNK) as usize]);
        }
        Some(u64::from(u32::from_le_bytes(bytes)))
    };
    let mut entry = start;
    while entry - start < MAX_SECTION {
        let (length, fields) = (word(entry).filter(|&length| length != 0)?, entry + 8);
        if word(entry + 4)? != 0 {
            let [first, second, third] = [word(fields)?, word(fields + 4)?, word(fields + 8)?];
            let (short, long) = (first as i32 as u64, first | second << 32);
            // The start has four bytes or eight, and is absolute or relative to its place. The size follows.
            let ranges = [
                (first, second),
                (fields.wrapping_add(short), second),
                (long, third),
                (fields.wrapping_add(long), third),
            ];
            if ranges
                .iter()
                .any(|&(start, size)| address.wrapping_sub(start) < size.min(MAX_FUNCTION))
            {
                return Some(());
            }
        }
        entry += 4 + length;
    }
    None
}

/// The address of a variable near the roots.
fn anchor() -> Option<u64> {
    /// Zero until it has been looked for, and one if there is none.
    static ANCHOR: AtomicU64 = AtomicU64::new(0);
    if ANCHOR.load(Relaxed) == 0 {
        let function = weak!("__deregister_frame_info_bases");
        let found = Object::at(function).and_then(|(object, _)| {
            let code = function..(function + CODE_REACH).min(object.load_at(function)?.1.end);
            // SAFETY: the code is readable, and we are linked to its object.
            let code = object
                .is_in_file(&code)
                .then(|| unsafe { system::bytes(code) })?;
            references(function, code).find(|&target| object.is_in_bss(target))
        });
        ANCHOR.store(found.unwrap_or(1), Relaxed);
    }
    Some(ANCHOR.load(Relaxed) & !7).filter(|&anchor| anchor != 0)
}

/// The targets of what looks like a `mov` or `lea` of a word relative to rip.
#[cfg(target_arch = "x86_64")]
fn references(start: u64, code: &[u8]) -> impl Iterator<Item = u64> {
    code.windows(7)
        .zip(start + 7..)
        .filter_map(|(bytes, end)| match *bytes {
            [0x48 | 0x4c, 0x8b | 0x8d, operand, a, b, c, d] if operand & 0xc7 == 5 => {
                Some(end.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))
            }
            _ => None,
        })
}

/// The targets of each `add` or `ldr` whose base an `adrp` has set.
#[cfg(target_arch = "aarch64")]
fn references(start: u64, code: &[u8]) -> impl Iterator<Item = u64> {
    let mut pages = [0u64; 32];
    code.as_chunks()
        .0
        .iter()
        .zip((start..).step_by(4))
        .filter_map(move |(&bytes, at)| {
            let word = u32::from_le_bytes(bytes);
            let (base, offset) = (
                pages[(word >> 5 & 31) as usize],
                u64::from(word >> 10 & 0xfff),
            );
            if word & 0x9f00_0000 == 0x9000_0000 {
                let distance = ((word >> 5 << 13 | (word >> 29 & 3) << 11) as i32) >> 11;
                pages[(word & 31) as usize] =
                    system::page_of(at).wrapping_add_signed(i64::from(distance) << 12);
            }
            match word & 0xffc0_0000 {
                0x9100_0000 => Some(base + offset),
                0xf940_0000 => Some(base + 8 * offset),
                _ => None,
            }
        })
}

/// Memory that other threads may be changing.
struct Tested(Probed<64>);

/// Is given the address of a section, and ends the search by giving its bytes.
type Visit<'a> = &'a mut dyn FnMut(&mut Tested, u64) -> Option<&'static [u8]>;

impl Tested {
    fn read<T: Copy>(&mut self, address: u64) -> Option<T> {
        // SAFETY: the bytes are readable, and only integers are read.
        self.0
            .has(address..address.checked_add(size_of::<T>() as u64)?)
            .then(|| unsafe { system::read(address) })
    }

    /// Visits the sections that may cover an address. Each word near the anchor is tried as a list and as a tree.
    fn each_section(
        &mut self,
        anchor: u64,
        address: u64,
        visit: Visit<'_>,
    ) -> Option<&'static [u8]> {
        (anchor - ROOTS_REACH..anchor + ROOTS_REACH)
            .step_by(8)
            .find_map(|place| {
                // A probe that fails is slow, so what cannot be a pointer gets none. The top byte may be a tag.
                let is_pointer = |&root: &u64| root >= PAGE && root & (0xff << 48 | 7) == 0;
                let root = self.read::<u64>(place).filter(is_pointer)?;
                if let Some(record) = self.in_tree(root, address) {
                    return self.visit_record(record, address, visit)?.err();
                }
                let mut record = root;
                for _ in 0..MAX_RECORDS {
                    match self.visit_record(record, address, visit)? {
                        Ok(next) => record = next,
                        Err(found) => return Some(found),
                    }
                }
                None
            })
    }

    /// Visits the sections of a `struct object`. Gives the next of its list, or what was found. `None` if it is none.
    fn visit_record(
        &mut self,
        record: u64,
        address: u64,
        visit: Visit<'_>,
    ) -> Option<Result<u64, &'static [u8]>> {
        const SORTED: u64 = 1;
        const FROM_ARRAY: u64 = 2;
        let [lowest_pc, text_base, data_base, mut source, flags, next] =
            self.read::<[u64; 6]>(record)?;
        // Neither architecture has a use for the bases. The lowest pc is -1 until libgcc has first searched the record.
        (text_base == 0 && data_base == 0 && flags >> 32 == 0 && source != 0).then_some(())?;
        if lowest_pc != u64::MAX && lowest_pc > address {
            return Some(Ok(next));
        }
        if flags & SORTED != 0 {
            source = self.read(source)?;
        }
        let found = match flags & FROM_ARRAY {
            0 => visit(self, source),
            _ => (0..MAX_RECORDS as u64)
                .map_while(|index| {
                    self.read(source.wrapping_add(8 * index))
                        .filter(|&start| start != 0)
                        .map(|start| visit(self, start))
                })
                .flatten()
                .next(),
        };
        Some(found.map_or(Ok(next), Err))
    }

    /// The record for an address, if `node` is a `struct btree_node`: a lock, a count and a kind, and then either pairs
    /// of a highest address and a child, or triples of a start, a size and a record.
    fn in_tree(&mut self, mut node: u64, address: u64) -> Option<u64> {
        for _ in 0..MAX_TREE_DEPTH {
            let entries = node.checked_add(16)?;
            match self.read::<[u32; 2]>(node + 8)?.map(u64::from) {
                [count @ 1..=15, 0] => {
                    let mut pairs =
                        (0..count).map_while(|index| self.read::<[u64; 2]>(entries + 16 * index));
                    node = pairs.find(|&[highest, _]| address <= highest)?[1];
                }
                [count @ 1..=10, 1] => {
                    let mut triples =
                        (0..count).map_while(|index| self.read::<[u64; 3]>(entries + 24 * index));
                    return Some(
                        triples.find(|&[start, size, _]| address.wrapping_sub(start) < size)?[2],
                    );
                }
                _ => return None,
            }
        }
        None
    }

    /// The entries from `start` to the end marker, from the first CIE that they use: a linker shares those of the
    /// start-up files, which come before what a static program registers.
    fn section(&mut self, start: u64) -> Option<&'static [u8]> {
        let (mut first, mut end) = (start, start);
        loop {
            let length = u64::from(self.read::<u32>(end)?);
            if length == 0 {
                // SAFETY: the bytes are readable.
                return self
                    .0
                    .has(first..end)
                    .then(|| unsafe { system::bytes(first..end) });
            }
            first = first.min((end + 4).checked_sub(self.read::<u32>(end + 4)?.into())?);
            end += 4 + length;
            (end - first < MAX_SECTION).then_some(())?;
        }
    }
}
