//! Any changes to the memory of a thread that runs CPython, read by any table of offsets: no native frame is lost.
#![no_main]

use unspool_builders::python::{BASE, Image, layout};
use unspool_python::Reader;
use unspool_python::internal::Layout;

type Change = (u16, u16, u8);

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Change>, &[u8])| {
    let (version, changes, table) = input;
    let calls: &[&[&str]] = match version % 4 {
        0 => &[&["a"], &["b"], &["c"]],
        _ => &[&["a", "b"], &["c"], &["d", "e"]],
    };
    let (mut image, mut reader) = (
        Image::new(layout(10 + u32::from(version % 4)), calls),
        Reader::new(),
    );
    image.stack(&mut reader);
    let size = image.bytes.len();
    for (at, value, kind) in changes {
        let at = usize::from(at) % size;
        let word = BASE + (at & !7) as u64;
        match kind % 3 {
            0 => image.bytes[at] = value as u8,
            1 => image.set(word, 0, BASE + u64::from(value & !7)),
            _ => image.set(word, 0, (value as i16 as u64).rotate_left(kind.into())),
        }
    }
    // Each byte is a word of a table, after a start that passes for that of 3.13 or later.
    let start = [
        0x030d_0000 + (u64::from(version >> 6) << 16),
        u64::from(version >> 5 & 1),
    ];
    let words = start
        .into_iter()
        .chain(table.iter().map(|&byte| byte.into()));
    let table: Vec<_> = b"xdebugpy"
        .iter()
        .copied()
        .chain(words.flat_map(u64::to_le_bytes))
        .collect();
    image.layout = Layout::described(&table).unwrap_or(image.layout);
    let stack = image.stack(&mut reader);
    assert!(stack.matches('|').count() >= 4, "{stack}");
});
