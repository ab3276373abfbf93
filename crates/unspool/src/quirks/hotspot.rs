//! HotSpot, whose compiled methods keep no frame pointer by default, while its interpreter does.
//!
//! In a compiled method that the interpreter called, rbp is still the interpreter's. Following it would
//! leave out the interpreted caller. Test: `a_frame_pointer_left_in_place_is_not_followed`.
//!
//! Compiled methods are crossed by their code, where that is at hand, and then the sp of each must be
//! exact. But an interpreted callee's frame does not end at its caller's sp: the return address is moved
//! down to make room for the locals. The true sp is kept in the frame (`generate_fixed_frame`):
//!
//! ```text
//! push rax        ; the return address, again
//! push rbp
//! mov  rbp, rsp
//! push r13        ; the caller's sp
//! ```
//!
//! Without it, the compiled caller's rule reads the wrong slot. Test:
//! `an_interpreted_method_gives_its_compiled_caller_the_sp_that_it_kept`.

use crate::Arch;
use crate::rule::{CodeAddress, End, Recover, Rule};
use crate::sources::Image;

/// `jmp [r10 + rbx * 8]`, with which each of the interpreter's 300 handlers goes to the next.
const DISPATCH: [u8; 4] = [0x41, 0xff, 0x24, 0xda];
/// `movzx ebx, byte [r13 + n]`, which loads the next bytecode, at most so many bytes earlier.
const FETCH: [u8; 4] = [0x41, 0x0f, 0xb6, 0x5d];
const FETCH_REACH: usize = 48;
/// The longest stretch without a dispatch, that of the method entries, has 9 KiB.
const DISPATCH_REACH: usize = 14 << 10;
/// `push rbp; mov rbp, rsp; push r13`, and how far into a method's entry it can lie.
const ENTER: [u8; 6] = [0x55, 0x48, 0x8b, 0xec, 0x41, 0x55];
const ENTER_REACH: usize = 192;
/// `leave`, then a `pop` of the return address into r13 or rdi. A jump to it follows in so many bytes.
const LEAVE: [&[u8]; 2] = [&[0xc9, 0x41, 0x5d], &[0xc9, 0x5f]];
const LEAVE_REACH: usize = 8;

/// The rule at an address in the x86-64 interpreter, which is known by a dispatch on each side. The
/// code cannot give it, as every path ends in that jump.
pub(crate) fn interpreter_rule(
    image: Image<'_>,
    address: CodeAddress,
) -> Option<Result<Rule, End>> {
    if image.arch() != Arch::X86_64 || !image.is_generated() {
        return None;
    }
    let (before, after) = (
        image.code_before(address.address()),
        image.code(address.address()),
    );
    let before = &before[before.len().saturating_sub(DISPATCH_REACH)..];
    let after = &after[..after.len().min(DISPATCH_REACH)];
    if !has_dispatch(before) || !has_dispatch(after) && !after.starts_with(&DISPATCH) {
        return None;
    }

    // A sample before the frame is built, or after it is gone, has its caller's rbp.
    let behind = |count: usize| &before[before.len().saturating_sub(count)..];
    let ahead = &after[..after.len().min(ENTER_REACH)];
    let is_entering = find(ahead, &ENTER).is_some_and(|at| find(&ahead[..at], &DISPATCH).is_none())
        || [1, 4]
            .iter()
            .any(|&done| before.ends_with(&ENTER[..done]) && after.starts_with(&ENTER[done..]));
    let has_left = LEAVE.iter().any(|leave| {
        find(behind(LEAVE_REACH), leave).is_some()
            || before.ends_with(&leave[..1]) && after.starts_with(&leave[1..])
    });
    if address.is_exact() && (is_entering || has_left) {
        return Some(Err(End::NoUnwindInfo));
    }
    let facts = image.arch().facts();
    let mut rule = Rule::by_frame_pointer(facts)?;
    rule.registers[usize::from(facts.sp)] = Recover::AtCfa(-24);
    Some(Ok(rule))
}

fn find(code: &[u8], pattern: &[u8]) -> Option<usize> {
    code.windows(pattern.len())
        .position(|bytes| bytes == pattern)
}

/// This runs for each address in any generated code, so it first looks for one rare byte, which is quick.
fn has_dispatch(code: &[u8]) -> bool {
    const BLOCK: usize = 64;
    let has_last_byte = |block: &[u8]| {
        block
            .iter()
            .fold(false, |found, &byte| found | (byte == DISPATCH[3]))
    };
    let is_dispatch = |end: usize| {
        code[..end].ends_with(&DISPATCH)
            && find(&code[end.saturating_sub(FETCH_REACH)..end], &FETCH).is_some()
    };
    code.chunks(BLOCK).enumerate().any(|(index, block)| {
        has_last_byte(block) && (1..=block.len()).any(|size| is_dispatch(index * BLOCK + size))
    })
}

/// How many bytes lie between sp and the sp that the frame pointer's owner had when it made a call,
/// if that is the interpreter. They belong to frames that the frame pointer would skip.
///
/// During a call, the interpreter keeps its sp two words under the frame pointer
/// (`interpreter_frame_last_sp_offset`): as an address, or in newer versions in words from there.
///
/// The adapter to a compiled callee (`gen_i2c_adapter`) aligns sp and pushes the return address again. The first copy
/// then lies in the gap, often above an old frame pointer, and looks like a frame. So there is none if both copies are
/// there. Test: `the_gap_that_an_adapter_leaves_holds_no_frame`.
#[inline(always)]
pub(crate) fn bytes_below_call(
    sp: u64,
    fp: u64,
    word: u64,
    read: impl Fn(u64) -> Option<u64>,
) -> u64 {
    /// The words that every interpreter frame has under its frame pointer.
    const FIXED_WORDS: u64 = 8;
    let size = fp.saturating_sub(sp).saturating_sub(FIXED_WORDS * word);
    if size == 0 {
        return 0;
    }
    let noted = read(fp - 2 * word).unwrap_or(0);
    let is_relative = (-4096..0).contains(&(noted as i64));
    let last_sp = if is_relative {
        fp.wrapping_add(noted.wrapping_mul(word))
    } else {
        noted
    };
    let below = last_sp.wrapping_sub(sp);
    let is_own_call = || {
        read(sp.wrapping_sub(word)).is_some_and(|pc| read(last_sp.wrapping_sub(word)) == Some(pc))
    };
    if below <= size && below > 0 && !is_own_call() {
        below
    } else {
        0
    }
}

/// Whether a call returns to the middle of code that pads the stack as it runs. `MacroAssembler::call_VM_leaf_base`
/// calls both with and without a word of padding, as it does not know how the stack is aligned:
///
/// ```text
///     test spl, 15;  je 1f;  sub rsp, 8;  call f;  add rsp, 8;  jmp 2f
/// 1:  call f
/// ```
///
/// The analysis would take one of the two for proof that an earlier call never returns. Test:
/// `a_call_that_aligns_the_stack_at_run_time_does_not_hide_the_return`.
pub(super) fn is_padded_call(image: Image<'_>, return_address: u64) -> bool {
    matches!(
        image.code(return_address),
        [0x48, 0x83, 0xc4, 8, 0xe9 | 0xeb, ..]
    )
}
