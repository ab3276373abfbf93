//! LuaJIT 2.1 on x86-64, whose traces run inside the interpreter's frame and never return.
//!
//! The interpreter jumps to a trace, and that jumps to another or back, so the code analysis finds no way to a
//! caller. But every trace has one form (`asm_head_root`, `asm_head_side` and `asm_tail_fixup`):
//!
//! ```text
//! ...                          ; a side trace takes over its parent's registers, and its spill slots
//! add  rsp, -0x30              ; more spill slots, if it needs them
//! mov  dword [r14 - 0xec8], 7  ; the mark: its number goes to `vmstate`
//! ...                          ; sp does not move here
//! add  rsp, 0x120              ; frees all the slots, if it has any and is no loop
//! jmp  ...
//! ```
//!
//! A loop has no parent, so its first `add` gives all its slots. Tests: `luajit.rs`, and
//! `luajits_traces_have_their_callers`.

use crate::Arch;
use crate::register::x86_64::{R12, R13, R14, R15, RBP, RBX, RSP};
use crate::rule::{Cfa, CodeAddress, Recover, Rule};
use crate::sources::Image;
use crate::sources::code::linear::shape;

/// The interpreter's frame as `BC_JLOOP` hands it to a trace, and where it keeps its caller's registers.
const FRAME: i32 = 96;
const SAVED: [(u16, i32); 6] = [
    (RBP, -16),
    (RBX, -24),
    (R15, -32),
    (R14, -40),
    (R12, -80),
    (R13, -88),
];

const MARK_SIZE: usize = 11;
/// How far before its mark a trace can start, and how far after it end.
const HEAD_REACH: usize = 512;
const BODY_REACH: usize = 16 << 10;
/// Traces fill an area from its end downwards, and that end is a multiple of this.
const AREA: u64 = 64 << 10;

/// The rule at an address in a trace.
pub(crate) fn trace_rule(image: Image<'_>, address: CodeAddress) -> Option<Rule> {
    if image.arch() != Arch::X86_64 || !image.is_generated() {
        return None;
    }
    let pc = address.address();
    let slots = slots_in_head(image, pc).or_else(|| {
        let before = image.code_before(pc);
        let before = &before[before.len().saturating_sub(BODY_REACH)..];
        let distance = before.len() - marks(before).next_back()?;
        slots_in_body(image, pc - distance as u64, pc)
    })?;
    let cfa = Cfa::Register {
        register: RSP as u8,
        offset: FRAME.checked_add(slots).filter(|_| slots >= 0)?,
    };
    let mut rule = Rule::new(cfa, Recover::AtCfa(-8));
    for (register, offset) in SAVED {
        rule.registers[usize::from(register)] = Recover::AtCfa(offset);
    }
    Some(rule)
}

/// Whether the instruction at an address is the interpreter's jump to a trace, and `moved` is all that `BC_JLOOP` takes from
/// sp before it. The interpreter has one row of CFI, which leaves that out and is true until then.
pub(super) fn enters_trace(image: Image<'_>, address: u64, moved: i32) -> bool {
    // sub rsp, 16; mov [rsp + 16], r12; mov [rsp + 8], r13
    const ENTRY: &[u8] = b"\x48\x83\xec\x10\x4c\x89\x64\x24\x10\x4c\x89\x6c\x24\x08";
    moved == -16 && image.code_before(address).ends_with(ENTRY)
}

/// The bytes of spill slots at a pc that runs on to a mark.
fn slots_in_head(image: Image<'_>, pc: u64) -> Option<i32> {
    let code = image.code(pc);
    let mark = pc.checked_add(marks(&code[..code.len().min(HEAD_REACH)]).next()? as u64)?;
    let (mut at, mut moved) = (pc, 0_i32);
    while at < mark {
        let step = Step::at(image, at).filter(|step| !step.is_jump)?;
        (at, moved) = (step.end, moved.checked_add(step.moves_sp)?);
    }
    (at == mark).then_some(())?;
    slots_in_body(image, mark, mark)?.checked_add(moved)
}

/// The same at a pc in the trace that has this mark. The trace ends with the last jump before the next mark.
fn slots_in_body(image: Image<'_>, mark: u64, pc: u64) -> Option<i32> {
    let (mut at, mut end, mut is_met, mut is_past_jump) = (mark, mark, false, false);
    loop {
        (at - mark < BODY_REACH as u64).then_some(())?;
        let step = Step::at(image, at)?;
        is_met |= at == pc;
        if step.moves_sp > 0 {
            let is_at_jump = step.end == pc && Step::at(image, pc)?.is_jump;
            return is_met.then_some(step.moves_sp).or(is_at_jump.then_some(0));
        }
        is_past_jump = step.is_jump || is_past_jump && step.is_nop;
        at = step.end;
        if step.is_jump {
            end = at;
        }
        if is_mark(image.code(at)) || is_past_jump && at.is_multiple_of(AREA) {
            break;
        }
    }
    let before = image.code_before(mark);
    let first_add =
        (4..=8).find_map(|size| sp_addend(before.get(before.len().checked_sub(size)?..)?));
    (is_met && pc < end).then_some(first_add.unwrap_or(0).checked_neg()?)
}

/// An instruction that a trace can have.
struct Step {
    end: u64,
    moves_sp: i32,
    is_jump: bool,
    is_nop: bool,
}

impl Step {
    fn at(image: Image<'_>, address: u64) -> Option<Self> {
        let shape = Some(shape(image, address)).filter(|shape| shape.is_valid)?;
        let moves_sp = match shape.writes >> RSP & 1 {
            0 => 0,
            _ => sp_addend(image.code(address).get(..(shape.end - address) as usize)?)?,
        };
        Some(Self {
            end: shape.end,
            moves_sp,
            is_jump: !shape.runs_on,
            is_nop: shape.is_nop,
        })
    }
}

/// What this instruction adds to sp, by `add` or by `lea`.
fn sp_addend(instruction: &[u8]) -> Option<i32> {
    match *instruction {
        [0x48, 0x83, 0xc4, a] | [0x48, 0x8d, 0x64, 0x24, a] => Some(a.cast_signed().into()),
        [0x48, 0x81, 0xc4, a, b, c, d] | [0x48, 0x8d, 0xa4, 0x24, a, b, c, d] => {
            Some(i32::from_le_bytes([a, b, c, d]))
        }
        _ => None,
    }
}

/// r14 points into LuaJIT's own state, in which `vmstate` lies 3 to 4 KiB lower, by version. A trace's number has 16 bits.
fn is_mark(code: &[u8]) -> bool {
    matches!(
        code,
        [0x41, 0xc7, 0x86, _, 0xf0..=0xf3, 0xff, 0xff, _, _, 0, 0, ..]
    )
}

/// The offsets of the marks in some code. This runs for each address in any generated code, so it first looks
/// through a block at a time for two of their bytes, which is quick.
fn marks(code: &[u8]) -> impl DoubleEndedIterator<Item = usize> {
    const BLOCK: usize = 256;
    let starts = (code.len() + 1).saturating_sub(MARK_SIZE);
    (0..starts)
        .step_by(BLOCK)
        .map(move |start| start..starts.min(start + BLOCK))
        .filter(|block| {
            let pairs = code[block.start + 1..=block.end]
                .iter()
                .zip(&code[block.start + 2..]);
            pairs.fold(false, |found, (&a, &b)| found | (a == 0xc7) & (b == 0x86))
        })
        .flatten()
        .filter(|&at| is_mark(&code[at..]))
}
