//! Raw bytes as PE and Mach-O files.

use std::ops::Range;

use unspool::{AddressSpace, Arch, ModuleHandle, Options, Registers, Snapshot, Unwinder};
use unspool_macho::MachOFile;
use unspool_pe::PeFile;

const LOAD_ADDRESS: u64 = 0x40_0000;
const STACK: u64 = 0x7000;

/// Takes the bytes as a PE file and as a loaded image. Each name must be found by its address, and
/// the fast and the plain walk must agree.
pub fn check_pe(bytes: &[u8]) {
    let files = [
        PeFile::from_bytes(bytes.to_vec()),
        PeFile::from_image(bytes.to_vec()),
    ];
    for file in files.iter().flatten() {
        for symbol in file.symbols().iter().take(64) {
            assert_eq!(
                file.symbol_at(symbol.range().start).unwrap().name(),
                symbol.name()
            );
        }
        let _ = file.guid();
        check_walks(
            file.arch(),
            file.handle(),
            file.code_ranges(LOAD_ADDRESS).collect(),
            bytes,
        );
    }
}

/// Like [`check_pe`], for a Mach-O file and for a `__TEXT` segment.
pub fn check_macho(bytes: &[u8]) {
    let files = MachOFile::all_from_bytes(bytes.to_vec()).unwrap_or_default();
    let segment = MachOFile::from_text_segment(bytes.to_vec(), Vec::new());
    for file in files.iter().take(2).chain(&segment) {
        for symbol in file.symbols().iter().take(64) {
            assert_eq!(
                file.symbol_at(symbol.range().start).unwrap().name(),
                symbol.name()
            );
        }
        check_walks(
            file.arch(),
            file.handle(),
            file.code_ranges(LOAD_ADDRESS).collect(),
            bytes,
        );
    }
}

fn check_walks(arch: Arch, handle: ModuleHandle, ranges: Vec<(Range<u64>, u64)>, bytes: &[u8]) {
    let mut space = AddressSpace::new();
    let mut code = Vec::new();
    for (range, offset) in ranges.into_iter().take(4) {
        space.map(range.clone(), offset, handle.clone());
        let bytes = &bytes[offset as usize..];
        code.extend(
            range
                .zip(bytes)
                .filter(|(_, byte)| **byte != 0)
                .map(|(address, _)| address),
        );
    }
    // Any change to the input picks other places.
    let seed = bytes.iter().fold(0, |sum: usize, &byte| {
        sum.wrapping_mul(31).wrapping_add(byte.into())
    });
    let alignment = if arch == Arch::Aarch64 { 3 } else { 0 };
    let place = |index: usize| {
        Some(code.get((seed % 0x1_0000 + 157 * index).checked_rem(code.len())?)? & !alignment)
    };
    let places: Vec<u64> = (0..64).map_while(place).collect();
    let word = |address: &u64| address.to_le_bytes().into_iter().take(arch.word_size());
    let stack: Vec<u8> = places.iter().flat_map(word).collect();

    let options = Options::new().max_depth(8);
    let mut fast = Unwinder::with_options(options.clone());
    let mut plain = Unwinder::with_options(options.shortcuts(false));
    // Neighbours are sampled too, since an answer is kept for a range of addresses.
    for (&place, &link) in places.iter().zip(places.iter().rev()).take(8) {
        for pc in [0, 1, 2].map(|step| place.wrapping_add(step * (alignment + 1))) {
            let mut registers = Registers::new(arch, pc, STACK);
            for (number, value) in [
                (5, STACK + 32),
                (6, STACK + 32),
                (29, STACK + 32),
                (30, link),
            ] {
                registers.set(number, value);
            }
            let snapshot = Snapshot::new(STACK, &stack);
            let fast = fast.unwind(&space, &registers, snapshot);
            let plain = plain.unwind(&space, &registers, snapshot);
            assert_eq!((fast.frames(), fast.end()), (plain.frames(), plain.end()));
        }
    }
}
