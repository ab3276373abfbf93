//! Tiny x86-64 programs in which `_start` calls `work`. Each has a frame of its own size, so a
//! stack only unwinds with the right one.

use unspool_elf::{Attempt, ElfFile, Finder, Identity};

use super::Out;

pub const CODE: u64 = 0x1000;
pub const AFTER_CALL: u64 = CODE + 5;
const WORK: u64 = CODE + 0x10;
pub const IN_WORK: u64 = WORK + 8;

/// Finds `/bin/N`, whose frame has N words, and `/bin/N-anything`. The build id of twenty Ns
/// finds a build of it whose segment ends in its Nth page after the first.
pub struct Programs;

impl Finder for Programs {
    fn find(&self, identity: &Identity) -> Result<ElfFile, Vec<Attempt>> {
        let file = match identity.build_id().map(|id| id.as_bytes()) {
            Some(&[words @ 1..15, ..]) => Some(program(words, u64::from(words) * 0x1000)),
            _ => frame_words(&String::from_utf8_lossy(identity.path()))
                .map(|words| program(words, CODE)),
        };
        Ok(ElfFile::from_bytes(file.ok_or_else(Vec::new)?).unwrap())
    }
}

pub fn frame_words(path: &str) -> Option<u8> {
    path.strip_prefix("/bin/")?
        .split('-')
        .next()?
        .parse()
        .ok()
        .filter(|&words| words < 15)
}

pub fn program(frame_words: u8, last_page: u64) -> Vec<u8> {
    let size = 8 * frame_words;
    let mut code = vec![0xe8, 0x0b, 0, 0, 0, 0xf4]; // call work; hlt
    code.resize(0x10, 0xcc);
    code.extend([0x48, 0x83, 0xec, size]); // sub $size, %rsp
    code.extend([0x74, 2, 0xff, 0xe0]); // je 1f; jmp *%rax, which may lead to generated code
    code.extend([0x90; 4]);
    code.extend([0x48, 0x83, 0xc4, size, 0xc3]); // add $size, %rsp; ret
    code.resize(0x30, 0xcc);

    // Version 1, no augmentation, factors 1 and -8; the CFA is rsp + 8, with rip below it.
    let cie = Out::default()
        .u32(20)
        .u32(0)
        .raw(&[1, 0, 1, 0x78, 16, 0x0c, 7, 8, 0x90, 1, 0, 0, 0, 0, 0, 0]);
    let fde = |out: Out, start, size, instructions: [u8; 8]| {
        let to_cie = out.bytes.len() as u32 + 4;
        out.u32(28)
            .u32(to_cie)
            .words(&[start, size])
            .raw(&instructions)
    };
    let no_caller = [0x07, 16, 0, 0, 0, 0, 0, 0];
    let with_frame = [0x44, 0x0e, size + 8, 0x4c, 0x0e, 8, 0, 0];
    let eh_frame = fde(fde(cie, CODE, 6, no_caller), WORK, 17, with_frame)
        .words(&[0])
        .bytes;

    let names = b"\0.text\0.eh_frame\0.shstrtab\0\0\0\0\0\0";
    let eh_frame_at = CODE + code.len() as u64;
    let names_at = last_page + 0x100;
    let mut file = Out::default()
        .raw(b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0")
        .u16(3)
        .u16(62)
        .u32(1);
    file = file
        .words(&[CODE, 64, names_at + names.len() as u64])
        .u32(0)
        .u16(64)
        .u16(56)
        .u16(2)
        .u16(64)
        .u16(4)
        .u16(3);
    file = file
        .u32(1)
        .u32(5)
        .words(&[0, 0, 0, names_at, names_at, 0x1000]);
    file = file.u32(4).u32(4).words(&[176, 176, 176, 36, 36, 4]);
    file = file
        .u32(4)
        .u32(20)
        .u32(3)
        .raw(b"GNU\0")
        .raw(&[frame_words; 20]);
    file.bytes.resize(CODE as usize, 0);
    file = file.raw(&code).raw(&eh_frame);
    file.bytes.resize(names_at as usize, 0);
    file = file.raw(names).raw(&[0; 64]);
    for (name, kind, flags, at, size) in [
        (1, 1, 6, CODE, code.len()),
        (7, 1, 2, eh_frame_at, eh_frame.len()),
        (17, 3, 0, names_at, names.len()),
    ] {
        file = file
            .u32(name)
            .u32(kind)
            .words(&[flags, at, at, size as u64, 0, 1, 0]);
    }
    file.bytes
}
