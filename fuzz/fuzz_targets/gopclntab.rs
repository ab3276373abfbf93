//! Any changes to a Go program's table of functions and to the variable that leads to it: answers lie
//! within their functions, and the fast and plain walks agree.
#![no_main]

use unspool::{AddressSpace, Arch, Module, Options, Registers, Snapshot, Unwinder};
use unspool_builders::elf::{Image, PT_LOAD, PT_NOTE, READ_WRITE, note};
use unspool_synthetic::{GO_FORMS, GO_TREE, GoSpec, go_table};

/// The words of `moduledata`, and then the table.
fn data(image: &Image, form: u8, quantum: u8) -> Vec<u8> {
    let names = ["runtime.systemstack", "runtime.asyncPreempt", "main.f"];
    let functions = [0, 1, 2].map(|index| GoSpec {
        name: names[index],
        flags: if index == 0 { 2 } else { 0 },
        frames: vec![(0, 0x10), (16, 0x30)],
        lines: vec![(1, 0x40)],
        inlined: vec![(-1, 0x20), (0, 0x20)],
    });
    let mut words = [0; 48];
    words[..2].copy_from_slice(&[GO_TREE + 8 * 48, GO_TREE + 8 * 48 + 72]);
    words[20..23].copy_from_slice(&[0x1000, 0x10c0, 0x1000]);
    [
        image.words(&words),
        go_table(form, quantum, 0x1000, &functions),
    ]
    .concat()
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<(u16, u8)>)| {
    let (kind, changes) = (usize::from(input.0), input.1);
    let (arch, quantum) = [(Arch::X86_64, 1), (Arch::Aarch64, 4)][kind % 2];
    let image = Image::new(arch).segment(PT_NOTE, 4, 0, 0, note("Go", 4, b"id"));
    let mut data = data(&image, GO_FORMS[kind % 3], quantum);
    let size = data.len();
    for &(at, byte) in &changes {
        data[usize::from(at) % size] = byte;
    }
    let bytes = &data[..];
    let file = image
        .segment(PT_LOAD, READ_WRITE, GO_TREE, size as u64, bytes)
        .file();
    let Some(program) = file.go_program() else {
        return assert!(!changes.is_empty());
    };
    let table = program.table().clone();
    let starts = table.functions().take(8).map(|it| it.range().start);
    let addresses: Vec<u64> = starts.flat_map(|at| [at, at.wrapping_add(0x20)]).collect();
    for &address in &addresses {
        let Some(function) = table.function_at(address) else {
            continue;
        };
        assert!(function.range().contains(&address) && !function.name().contains(&0));
        program.calls_at(address).count();
        function.inlined_tree(0);
        table.inlined_call(bytes, function.inlined_at(address).unwrap_or(0));
    }

    let mut space = AddressSpace::new();
    space.map(
        0..1 << 32,
        0,
        Module::builder(arch).go_table(table).build().into(),
    );
    let stack = addresses.iter().cycle().take(64);
    let stack: Vec<_> = stack.flat_map(|word| word.to_le_bytes()).collect();
    let snapshot = Snapshot::new(0x1000, &stack);
    let mut fast = Unwinder::new();
    let mut plain = Unwinder::with_options(Options::new().shortcuts(false));
    for &address in &addresses {
        let mut registers = Registers::new(arch, address, 0x1000);
        for number in [14, 28, 30] {
            registers.set(number, 0x1000);
        }
        plain.unwind_memory(&space, &registers, &snapshot, |_, _| {});
        let fast = fast.unwind(&space, &registers, snapshot);
        let plain = plain.unwind(&space, &registers, snapshot);
        assert_eq!((fast.frames(), fast.end()), (plain.frames(), plain.end()));
    }
});
