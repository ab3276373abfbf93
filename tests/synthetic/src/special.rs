//! Code, symbols and an entry point for a generated library, made to reach the lookup's special cases.
//!
//! They do not fit the rows, so nothing is known of the true chain. But the fast and the plain walk must agree.

use unspool::{Arch, Function, Role};

use crate::cfi::ROW_BYTES;
use crate::dice::Dice;
use crate::library::TEXT;
use crate::row::Row;

/// A call of four bytes, so that every return address that a thread makes up follows one.
fn call(arch: Arch) -> &'static [u8] {
    match arch {
        Arch::Aarch64 => b"\0\0\x3f\xd6",
        Arch::Arm => b"\x30\xff\x2f\xe1",
        Arch::Riscv64 => b"\xe7\0\x05\0",
        _ => b"\xff\x54\x24\0",
    }
}

/// Signal trampolines, `clone`, prologues, epilogues, and the other code that a quirk looks for.
#[rustfmt::skip]
fn snippets(arch: Arch) -> &'static [&'static [u8]] {
    match arch {
        Arch::X86_64 => &[
            b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05\x90", b"\x0f\x05\x85\xc0\x75\x02\x31\xed\x5f\xc3", b"\x55\x48\x89\xe5",
            b"\x53\x48\x83\xec\x10", b"\x48\x83\xc4\x10\x5b\xc3", b"\x5d\xc3", b"\xc9\xc3", b"\xc3", b"\x48\x89\xdc\x48\x8b\x3c\x24",
            b"\xe8\xf0\xff\xff\xff", b"\x90\x90\x90\xe8\x08\0\0\0", b"\0\0\0\0\0\0\0\0",
        ],
        Arch::X86 => &[
            b"\x58\xb8\x77\0\0\0\xcd\x80\x90", b"\xb8\xad\0\0\0\xcd\x80", b"\x55\x89\xe5", b"\x53\x83\xec\x08",
            b"\x83\xc4\x08\x5b\xc3", b"\xc9\xc3", b"\xc3", b"\x8d\x24\x9c", b"\x90\x90\x90\xe8\x08\0\0\0",
        ],
        Arch::Aarch64 => &[
            b"\x68\x11\x80\xd2\x01\0\0\xd4", b"\x88\x1b\x80\xd2\x01\0\0\xd4", b"\xfd\x7b\xbf\xa9\xfd\x03\0\x91",
            b"\xfd\x7b\xc1\xa8\xc0\x03\x5f\xd6", b"\xc0\x03\x5f\xd6", b"\x04\0\0\x94\x1f\x20\x03\xd5\x04\0\0\x14", b"\x04\0\0\x94",
        ],
        Arch::Arm => &[
            b"\x77\x70\xa0\xe3\0\0\0\xef", b"\xad\x27\0\xdf", b"\x78\x70\xa0\xe3\0\0\0\xef", b"\x10\x40\x2d\xe9",
            b"\x08\xd0\x8d\xe2\x10\x80\xbd\xe8", b"\x1e\xff\x2f\xe1", b"\x04\0\0\xeb",
        ],
        _ => &[
            b"\x93\x08\xb0\x08\x73\0\0\0", b"\x93\x08\xc0\x0d\x73\0\0\0", b"\xef\x02\0\x01", b"\x41\x11\x06\xe4",
            b"\xa2\x60\x41\x01\x82\x80", b"\x82\x80", b"\xef\0\0\x01",
        ],
    }
}

/// What a library has beside its CFI.
#[derive(Clone, Debug, Default)]
pub(crate) struct Extras {
    pub code: Option<Vec<u8>>,
    pub functions: Vec<Function>,
    pub entry_point: Option<u64>,
}

impl Extras {
    /// Extras for functions with these rows, which follow each other from the start of the text.
    pub fn generate(dice: &mut Dice, arch: Arch, bodies: &[Vec<Row>]) -> Self {
        const ROLES: [Role; 4] = [
            Role::Root,
            Role::StackSwitch,
            Role::Fragment,
            Role::NoReturn,
        ];
        let (mut code, mut extras) = (Vec::new(), Self::default());
        for body in bodies {
            let (start, size) = (TEXT + code.len() as u64, body.len() as u64 * ROW_BYTES);
            let mut text = call(arch).repeat(size as usize / 4);
            for _ in 0..dice.below(4) {
                let snippet = dice.pick(snippets(arch));
                let last = text.len() - snippet.len();
                let anywhere = dice.index(last) & !3;
                text[dice.pick(&[0, last, anywhere])..][..snippet.len()].copy_from_slice(snippet);
            }
            code.extend(text);
            // A symbol may also cover only a part of a row.
            let (skip, role) = (dice.pick(&[0, 0, 0, 8]), dice.pick(&ROLES));
            let function = Function::new(start + skip, dice.pick(&[size, size, 0, 20]));
            match dice.below(6) {
                0 => {}
                1 | 2 => extras.functions.push(function.with_role(role)),
                _ => extras.functions.push(function),
            }
            if dice.one_in(6) {
                extras.entry_point = Some(start);
            }
        }
        extras.code = Some(code);
        extras
    }
}
