//! A core dump of a process that has registered code through GDB's JIT interface.

use unspool::Arch;
use unspool_elf::{Attempt, CoreDump, ElfFile, Finder, Identity};

use crate::elf::{ALLOC_EXECUTE, Image, NOBITS, PROGBITS, PT_LOAD, PT_NOTE, READ_EXECUTE, note};

/// The two functions are here: right after the header of the object that describes them.
pub const INNER: u64 = 64;
pub const OUTER: u64 = INNER + 8;
pub const DESCRIPTOR: u64 = 0x100;
pub const ENTRY: u64 = 0x140;
const STACK: u64 = 0x180;
const OBJECT: u64 = 0x200;
const PROGRAM: u64 = 0x1_0000;

/// The file, with symbols of this type in its first section: a name, a value and a size for each.
fn with_symbols(image: Image, kind: u8, symbols: &[(&str, u64, u64)]) -> Vec<u8> {
    let (mut table, mut names) = (vec![0; 24], vec![0]);
    for &(name, value, size) in symbols {
        table.extend((names.len() as u32).to_le_bytes());
        table.extend([0x10 | kind, 0, 1, 0]);
        table.extend(image.words(&[value, size]));
        names.extend(name.bytes().chain([0]));
    }
    let image = image.section(".strtab", 3, 0, names);
    let mut bytes = image.section(".symtab", 2, 0, table).bytes();
    // `sh_link` of the last section header but one.
    let link = bytes.len() - 2 * 64 + 40;
    bytes[link] = 2;
    bytes
}

/// The process's one mapping with no file, at address 0. It is in `inner`, which `outer` called.
pub fn memory() -> Vec<u8> {
    let mut object = Image::new(Arch::X86_64).section(".text", NOBITS, ALLOC_EXECUTE, [0; 16]);
    object.kind = 1;
    let words = |words: &[u64]| Image::new(Arch::X86_64).words(words);
    let object = with_symbols(object, 2, &[("inner", 0, 8), ("outer", 8, 8)]);
    // `push %rax; call *%rax; pop %rax; ret`
    let code = [0x50, 0xff, 0xd0, 0x58, 0xc3, 0xcc, 0xcc, 0xcc].repeat(2);
    let mut memory = Vec::new();
    for (address, bytes) in [
        (INNER, code),
        (DESCRIPTOR, words(&[1, 0, ENTRY])),
        (ENTRY, words(&[0, 0, OBJECT, object.len() as u64])),
        (STACK, words(&[OUTER + 3])),
        (OBJECT, object),
    ] {
        memory.resize(address as usize, 0);
        memory.extend(bytes);
    }
    memory
}

struct Program;

impl Finder for Program {
    fn find(&self, _: &Identity) -> Result<ElfFile, Vec<Attempt>> {
        // Its code is linked where it is mapped.
        let image = Image::new(Arch::X86_64)
            .segment(PT_LOAD, READ_EXECUTE, PROGRAM + 120, 1, [0xc3])
            .section(".data", PROGBITS, 3, []);
        let bytes = with_symbols(image, 1, &[("__jit_debug_descriptor", DESCRIPTOR, 24)]);
        Ok(ElfFile::from_bytes(bytes).unwrap())
    }
}

pub fn core_with(memory: Vec<u8>) -> CoreDump {
    let mut image = Image::new(Arch::X86_64);
    image.kind = 4;
    let mut registers = [0; 27];
    (registers[16], registers[19]) = (INNER, STACK);
    let thread = note("CORE", 1, &[vec![0; 112], image.words(&registers)].concat());
    let files = image.words(&[1, 4096, PROGRAM, PROGRAM + 4096, 0]);
    let files = note("CORE", 0x4649_4c45, &[&files[..], b"/program\0"].concat());
    let image = image
        .segment(PT_NOTE, 0, 0, 0, [thread, files].concat())
        .segment(PT_LOAD, 7, 0, memory.len() as u64, memory);
    CoreDump::new(image.file(), Program).unwrap()
}
