//! A file as .NET precompiles one for Linux, written by hand.

use unspool::Arch;
use unspool_pe::PeFile;

use super::words;

const IMAGE_BASE: u64 = 0x1_8000_0000;
/// The RVA of the one section, which lies at 0x200 in the file.
const TEXT: u32 = 0x1_0200;
const CODE: u32 = TEXT + 0x600;

fn halves(halves: &[u16]) -> Vec<u8> {
    halves.iter().flat_map(|half| half.to_le_bytes()).collect()
}

/// The type `Lists.Bag` with the methods `Add` and `Map`, and its nested `Cursor` with `Next`.
fn metadata() -> Vec<u8> {
    let strings = b"\0Lists\0Bag\0Cursor\0Add\0Map\0Next\0";
    let [lists, bag, cursor, add, map, next] = [1, 7, 11, 18, 22, 26];
    // A module, two types, three methods, a parameter and a nesting.
    let header = words(&[
        0,
        2,
        1 | 1 << 2 | 1 << 6 | 1 << 8,
        1 << 9,
        0,
        0,
        1,
        2,
        3,
        1,
        1,
    ]);
    let types = [[0, 0, bag, lists, 0, 1, 1], [0, 0, cursor, 0, 0, 1, 3]].concat();
    let methods = [add, map, next]
        .map(|name| [0, 0, 0, 0, name, 0, 1])
        .concat();
    let rows = halves(&[&[0; 5][..], &types, &methods, &[0; 3], &[2, 1]].concat());
    let root = [&b"BSJB"[..], &words(&[0, 0, 4, 0, 2 << 16])].concat();
    let streams = [
        &words(&[88, 0])[..],
        b"#~\0\0",
        &words(&[56, 32]),
        b"#Strings\0\0\0\0",
    ];
    [&root[..], &streams.concat(), strings, &[0], &header, &rows].concat()
}

pub fn assembly() -> Vec<u8> {
    let cli = [&[72, 0, TEXT + 0x200, 0][..], &[0; 12], &[TEXT + 0x80, 0]].concat();
    let native = [
        0x52_5452,
        0,
        0,
        3,
        102,
        TEXT + 0x100,
        48,
        103,
        TEXT + 0x140,
        0,
        109,
        TEXT + 0x180,
        0,
    ];
    let functions = [0, 16, 32, 48]
        .map(|at| [CODE + at, CODE + at + 12, TEXT + 0x1f0])
        .concat();
    // Three elements in one block: left, left, then a fork to elements 0 and 2, each alone in its
    // subtree. They are functions 0 and 1. Every number is doubled.
    let array = [3 << 2, 0, 1, 1, 3 | 3 << 2, 0, 0, 2 << 2, 1 << 1];
    let mut array = array.map(|number: u8| number << 1);
    array[1] = 1;
    // One bucket with two elements: `Bag.Map<int[]>` is function 2, and function 3 is a method of
    // a type in another assembly.
    let own = [0x44, 0x12, 0x04, 2, 1, 0x1d, 0x08, 2 << 2];
    let foreign = [0x40, 0x3f, 1, 0x12, 0x04, 1, 3 << 2];
    let table = [&[0, 2, 6, 0xaa, 3 << 1, 0xbb, 9 << 1][..], &own, &foreign].concat();

    let mut file = vec![0; 0x900];
    let mut put = |at: usize, bytes: &[u8]| file[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, b"MZ");
    put(
        0x3c,
        &words(&[
            0x40,
            0x4550,
            (0x8664 ^ 0x7b79) | 1 << 16,
            0,
            0,
            0,
            240,
            0x20b,
        ]),
    );
    put(0x58 + 24, &IMAGE_BASE.to_le_bytes());
    put(
        0x58 + 108,
        &words(&[16, 0, 0, 0, 0, 0, 0, TEXT + 0x100, 48]),
    );
    put(0x58 + 112 + 14 * 8, &words(&[TEXT, 72]));
    put(
        0x148,
        &words(&[0, 0, 0x700, TEXT, 0x700, 0x200, 0, 0, 0, 0x6000_0020]),
    );
    put(0x200, &words(&cli));
    put(0x280, &words(&native));
    put(0x300, &words(&functions));
    put(0x340, &array);
    put(0x380, &table);
    put(0x3f0, &[1, 0, 0, 0]);
    put(0x400, &metadata());
    file
}

#[test]
fn precompiled_methods_have_the_names_of_the_metadata() {
    let file = PeFile::from_bytes(assembly()).unwrap();
    assert_eq!(file.arch(), Arch::X86_64);
    let name = |offset: u32| {
        let symbol = file.symbol_at(IMAGE_BASE + u64::from(CODE + offset));
        symbol.map_or("", |symbol| str::from_utf8(symbol.name()).unwrap())
    };
    assert_eq!(
        [0, 11, 12, 16, 32, 48].map(name),
        [
            "Lists.Bag::Add",
            "Lists.Bag::Add",
            "",
            "Lists.Bag+Cursor::Next",
            "Lists.Bag::Map",
            ""
        ]
    );
}

#[test]
fn the_fuzzer_starts_from_this_file() {
    let seed = concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/seeds/pe/dotnet");
    let fresh = concat!(env!("CARGO_TARGET_TMPDIR"), "/dotnet");
    std::fs::write(fresh, assembly()).unwrap();
    assert!(
        std::fs::read(seed).unwrap() == assembly(),
        "copy {fresh} to {seed}"
    );
}
