//! Reads what is left of an x86-64 epilogue, in the form that Microsoft's "x64 prolog and epilog"
//! allows: pops, then a return or a tail call.
//!
//! The instruction that frees the fixed part of the frame comes first and has many forms. It need
//! not be known, since the frame is whole until it has run.

/// The most instructions in an epilogue: a pop for each register, and a few more.
const MAX_INSTRUCTIONS: usize = 20;

/// What an instruction does to the stack.
pub(super) enum Step {
    /// Into the register with this number in the instruction encoding.
    Pop(u8),
    Release(u32),
}

/// How an epilogue ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exit {
    /// With the return address at sp: a return, or a tail call through a pointer.
    Return,
    /// With a machine frame at sp.
    Interrupted,
    /// With a jump to this distance from the first byte that was read.
    Jump(i64),
}

/// Reports each step, and gives the end. `None` if `code` is no epilogue, whatever was reported.
pub(super) fn read(code: &[u8], mut report: impl FnMut(Step)) -> Option<Exit> {
    let (mut rest, mut has_begun) = (code, false);
    let jump = |after: &[u8], distance: i32| {
        let length = (code.len() - after.len()) as i64;
        Some(Exit::Jump(length + i64::from(distance)))
    };
    for _ in 0..MAX_INSTRUCTIONS {
        let (rex, instruction) = match rest {
            [rex @ 0x40..=0x4f, after @ ..] => (*rex, after),
            // `rep ret` and `bnd ret`
            [0xf2 | 0xf3, after @ ..] if matches!(after, [0xc2 | 0xc3, ..]) => (0, after),
            _ => (0, rest),
        };
        let step;
        (step, rest) = match (rex, instruction) {
            (_, [pop @ 0x58..=0x5f, after @ ..]) => (Step::Pop(pop & 7 | (rex & 1) << 3), after),
            (0x48, &[0x83, 0xc4, size @ 0..0x80, ref after @ ..]) => {
                (Step::Release(size.into()), after)
            }
            (0x48, &[0x81, 0xc4, a, b, c, d @ 0..0x80, ref after @ ..]) => {
                (Step::Release(u32::from_le_bytes([a, b, c, d])), after)
            }
            // LLVM puts `vzeroupper` between the pops and the return.
            (0, [0xc5, 0xf8, 0x77, after @ ..]) => {
                rest = after;
                continue;
            }
            (_, [0xc2 | 0xc3, ..]) => return Some(Exit::Return),
            (0x48, [0xcf, ..]) => return Some(Exit::Interrupted),
            (_, &[0xeb, distance, ref after @ ..]) => return jump(after, (distance as i8).into()),
            (_, &[0xe9, a, b, c, d, ref after @ ..]) => {
                return jump(after, i32::from_le_bytes([a, b, c, d]));
            }
            // A `switch` jumps through a register too. Compilers mark a tail call with a REX.W
            // prefix that it does not need, unless it goes through an import's slot.
            (_, &[0xff, operand, ..]) if operand >> 3 & 7 == 4 => {
                return (has_begun || rex & 8 != 0 || operand == 0x25).then_some(Exit::Return);
            }
            _ => return None,
        };
        has_begun |= matches!(step, Step::Pop(_));
        report(step);
    }
    None
}
