//! Unwinding a compiled method's frame.
//!
//! ```text
//! sp + frame_size ->  the caller's frame
//!                     the return address
//!                     the caller's rbp, which is saved even where rbp is then used for data
//!              sp ->  spills and outgoing arguments
//! ```
//!
//! The JVM knows the size, but it holds only at the calls where the JVM itself walks. A sample may be in a
//! prologue, in an epilogue, or in the slow path of a GC barrier, which pushes registers around a call. So
//! the instructions ahead are read until they show how far sp is from its usual place.

use std::ops::Range;

use super::x86::{self, MAX_LENGTH, Op, RBP};

/// A barrier's slow path can save and restore 16 general and 32 vector registers.
const MAX_INSTRUCTIONS: usize = 128;
/// An epilogue that begins among those is followed to its end.
const MAX_EPILOGUE: usize = 8;
/// Of a prologue that bangs a large stack.
const MAX_PROLOGUE_SIZE: u64 = 256;
/// That for 255 arguments.
const MAX_ADAPTER_SIZE: u64 = 16 << 10;
const READ_SIZE: u64 = 1024;

/// What the JVM says of a blob's code.
#[derive(Clone)]
pub struct Shape {
    pub code: Range<u64>,
    /// In bytes, with the return address. It is 0 for code that has no frame, or none of a fixed size.
    pub frame_size: u64,
    /// The end of the prologue.
    pub frame_complete: Option<u64>,
    /// A native method's wrapper does.
    pub keeps_frame_pointer: bool,
    /// Where the interpreter enters a loop. The first tier's compiler puts a second prologue there.
    pub osr_entry: u64,
    /// The start of the out-of-line jumps to other methods, and of the exception handler.
    pub stubs: u64,
}

/// Where the caller's frame lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// So far above sp, and whether its rbp lies under the return address or is still in the register.
    AboveSp {
        offset: u64,
        is_rbp_saved: bool,
    },
    ByFramePointer,
}

impl Shape {
    /// The exit at a call to a Java method or into the VM.
    pub fn usual_exit(&self) -> Option<Exit> {
        self.exit_from_body(0)
    }

    /// The exit where so many bytes have been pushed under the frame.
    fn exit_from_body(&self, pushed: i64) -> Option<Exit> {
        match self.frame_size {
            0 => None,
            _ if self.keeps_frame_pointer => Some(Exit::ByFramePointer),
            size => above_sp(size as i64 + pushed, true),
        }
    }
}

fn above_sp(offset: i64, is_rbp_saved: bool) -> Option<Exit> {
    let offset = u64::try_from(offset).ok().filter(|&offset| offset >= 8)?;
    Some(Exit::AboveSp {
        offset,
        is_rbp_saved,
    })
}

struct Code<'a, R> {
    range: &'a Range<u64>,
    read: R,
    window: (u64, Vec<u8>),
}

impl<'a, R: Fn(Range<u64>) -> Vec<u8>> Code<'a, R> {
    fn new(shape: &'a Shape, read: R) -> Self {
        Self {
            range: &shape.code,
            read,
            window: (0, Vec::new()),
        }
    }

    fn at(&mut self, pc: u64) -> Option<(Op, u64)> {
        let end = |size| self.range.end.min(pc.saturating_add(size));
        let (start, bytes) = &mut self.window;
        if pc < *start || end(MAX_LENGTH) > *start + bytes.len() as u64 {
            (*start, *bytes) = (pc, (self.read)(pc..end(READ_SIZE)));
        }
        x86::decode(bytes.get((pc - *start) as usize..)?, pc)
    }

    /// The address after the first instruction from `pc` on that makes room on the stack.
    fn end_of_prologue(&mut self, mut pc: u64) -> Option<u64> {
        for _ in 0..MAX_INSTRUCTIONS {
            let op;
            (op, pc) = self.at(pc)?;
            if matches!(op, Op::AddToSp(..0)) {
                return Some(pc);
            }
        }
        None
    }
}

/// The exit at any instruction. Any one path from there shows it, so no conditional branch is taken.
pub fn exit(
    shape: &Shape,
    mut pc: u64,
    is_return: bool,
    read: impl Fn(Range<u64>) -> Vec<u8>,
) -> Option<Exit> {
    let mut code = Code::new(shape, read);
    // The wrappers of `MethodHandle`'s intrinsics only jump.
    if shape.frame_size == 0 {
        return above_sp(8, false).filter(|_| !is_return);
    }
    let size = shape.frame_size as i64;
    let mut complete = shape.frame_complete?;
    if shape.osr_entry > complete && pc.wrapping_sub(shape.osr_entry) < MAX_PROLOGUE_SIZE {
        complete = code.end_of_prologue(shape.osr_entry)?;
    }
    let is_in_prologue = pc < complete;

    // How far sp has risen along the path, and the most that it has. Outside a prologue and an epilogue, it
    // is never above its usual place.
    let (mut risen, mut highest) = (0, 0);
    let (mut saves_rbp, mut restores_rbp, mut has_called) = (false, false, is_return);
    let (mut count, mut limit) = (0, MAX_INSTRUCTIONS);
    while count < limit {
        if is_in_prologue && pc >= complete {
            return above_sp(risen + size, !saves_rbp);
        }
        let Some((op, next)) = code.at(pc) else {
            // Padding or data may follow a call that does not return.
            return shape
                .exit_from_body(highest)
                .filter(|_| has_called && !is_in_prologue);
        };
        (pc, count) = (next, count + 1);
        match op {
            Op::Push(register) => {
                (risen, saves_rbp) = (risen - 8, saves_rbp || register == Some(RBP))
            }
            Op::Pop(register) => (risen, restores_rbp) = (risen + 8, register == Some(RBP)),
            Op::AddToSp(amount) => risen += i64::from(i32::try_from(amount).ok()?),
            Op::StoreRbp => saves_rbp = true,
            Op::Leave | Op::SetSp(_) if shape.keeps_frame_pointer => {
                return Some(Exit::ByFramePointer);
            }
            // An intrinsic that has made room of a size that only it knows.
            Op::Leave | Op::SetSp(_) => return None,
            Op::Call => has_called = true,
            Op::Jump(target) if shape.code.contains(&target) => pc = target,
            // A `switch`.
            Op::JumpIndirectly if !restores_rbp && !is_in_prologue => break,
            // After a call that does not return, the path may have run into a stub that has no frame.
            Op::Return | Op::Jump(_) | Op::JumpIndirectly if has_called && risen < size - 8 => {
                break;
            }
            Op::Return | Op::Jump(_) | Op::JumpIndirectly => {
                return above_sp(risen + 8, restores_rbp);
            }
            Op::Trap => break,
            Op::Other => {}
        }
        if risen > highest {
            (highest, limit) = (
                risen,
                limit.max(count + MAX_EPILOGUE).min(2 * MAX_INSTRUCTIONS),
            );
        }
    }
    shape.exit_from_body(highest).filter(|_| !is_in_prologue)
}

/// An adapter has an entry for each direction, which ends in an indirect jump. Its frame is known until it
/// begins to move the stack, and the checks before that take most of its time.
pub fn adapter_exit(shape: &Shape, pc: u64, read: impl Fn(Range<u64>) -> Vec<u8>) -> Option<Exit> {
    let mut code = Code::new(shape, read);
    let (mut address, mut has_moved) = (shape.code.start, false);
    while address < pc.min(shape.code.start.saturating_add(MAX_ADAPTER_SIZE)) {
        let op;
        (op, address) = code.at(address)?;
        has_moved = match op {
            Op::JumpIndirectly => false,
            Op::Other | Op::Jump(_) | Op::Trap => has_moved,
            _ => true,
        };
    }
    above_sp(8, false).filter(|_| address == pc && !has_moved)
}

#[cfg(all(test, feature = "code-analysis"))]
mod tests {
    use super::*;

    const START: u64 = 0x1000;

    /// The exit at each instruction of a method with a frame of 48 bytes, whose prologue has `complete`
    /// instructions. One is its offset, which is negative if rbp is in its register.
    fn exits(instructions: &[&[u8]], complete: usize, osr_entry: usize) -> Vec<i64> {
        let address = |index: usize| START + instructions[..index].concat().len() as u64;
        let (bytes, end) = (instructions.concat(), address(instructions.len()));
        let shape = Shape {
            code: START..end,
            frame_size: 48,
            frame_complete: Some(address(complete)),
            keeps_frame_pointer: false,
            osr_entry: address(osr_entry),
            stubs: end,
        };
        let read = |range: Range<u64>| bytes[(range.start - START) as usize..].to_vec();
        let exits = (0..instructions.len()).map(|index| exit(&shape, address(index), false, read));
        let number = |exit| match exit {
            Some(Exit::AboveSp {
                offset,
                is_rbp_saved,
            }) => offset as i64 * if is_rbp_saved { 1 } else { -1 },
            _ => 0,
        };
        exits.map(number).collect()
    }

    const BANG: &[u8] = b"\x89\x84\x24\x00\xc0\xfe\xff";
    const PUSH_RBP: &[u8] = b"\x55";
    const POP_RBP: &[u8] = b"\x5d";
    const SUB_32: &[u8] = b"\x48\x83\xec\x20";
    const ADD_32: &[u8] = b"\x48\x83\xc4\x20";
    const CALL: &[u8] = b"\xe8\x00\x00\x10\x00";
    const JUMP_OUT: &[u8] = b"\xe9\x00\x00\x10\x00";
    const NOP: &[u8] = b"\x90";
    const RET: &[u8] = b"\xc3";

    #[test]
    fn prologues_and_epilogues_have_their_own_offsets() {
        // The last two are the stub of the poll at a return, which follows a call that does not return.
        let code = [
            BANG, PUSH_RBP, SUB_32, NOP, ADD_32, POP_RBP, RET, CALL, NOP, JUMP_OUT,
        ];
        assert_eq!(exits(&code, 3, 0), [-8, -8, 16, 48, 48, 16, -8, 48, -8, -8]);

        // sub rsp, 40; mov [rsp + 32], rbp
        let code = [
            b"\x48\x83\xec\x28",
            &b"\x48\x89\x6c\x24\x20"[..],
            ADD_32,
            POP_RBP,
            RET,
        ];
        assert_eq!(exits(&code, 2, 0), [-8, -48, 48, 16, -8]);

        let code = [
            PUSH_RBP, SUB_32, CALL, BANG, PUSH_RBP, SUB_32, ADD_32, POP_RBP, RET,
        ];
        assert_eq!(exits(&code, 2, 3), [-8, 16, 48, -8, -8, 16, 48, 16, -8]);
    }

    #[test]
    fn what_a_slow_path_has_pushed_is_counted_even_in_a_loop_that_never_ends() {
        let (push, pop, again): (&[u8], &[u8], &[u8]) = (b"\x50", b"\x58", b"\xeb\xef");
        let code = [PUSH_RBP, SUB_32, push, SUB_32, CALL, ADD_32, pop, again];
        assert_eq!(exits(&code, 2, 0)[2..], [48, 56, 88, 88, 56, 48]);
    }

    #[test]
    fn a_masked_store_that_clears_an_object_is_passed() {
        // kmovw k7, eax; vmovdqu64 [rdi]{k7}, ymm0
        let (mask, store): (&[u8], &[u8]) = (b"\xc5\xf8\x92\xf8", b"\x62\xf1\xfe\x2f\x7f\x07");
        let code = [PUSH_RBP, SUB_32, mask, store, ADD_32, POP_RBP, RET];
        assert_eq!(exits(&code, 2, 0)[2..5], [48, 48, 48]);
    }

    #[test]
    fn there_is_no_exit_where_sp_will_be_loaded() {
        let pop_rsp = b"\x5c";
        assert_eq!(
            exits(
                &[PUSH_RBP, SUB_32, NOP, pop_rsp, ADD_32, POP_RBP, RET],
                2,
                0
            )[2..5],
            [0, 0, 48]
        );
    }
}
