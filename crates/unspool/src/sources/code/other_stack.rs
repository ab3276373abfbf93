//! Whether a function moves sp to another stack.
//!
//! Runtimes with stacks of their own switch in a few instructions, such as OCaml's
//! `mov 0x40(%r14), %rsp` before a call to C. Their CFI or frame pointer then leads back to the first
//! stack, which a snapshot does not hold. Compiled code writes sp too, for `alloca` and for alignment,
//! but only with values that it has worked out from sp or kept in its own frame.

use super::Program;
use super::ir::Flow;
use crate::sources::Image;

/// How far into a function the code is read.
const MAX_DISTANCE: u64 = 64 << 10;

/// Whether, between the start of its function and this module address, sp gets a foreign value.
///
/// It reads the instructions in their order in memory, so it is no proof by itself. Ask only of a
/// frame whose caller lies far from it.
pub(crate) fn leaves_stack(image: Image<'_>, address: u64) -> bool {
    let is_near = |start: &u64| address.saturating_sub(*start) <= MAX_DISTANCE;
    let symbol = image.function(address).map(|it| it.address).filter(is_near);
    let start = symbol.or_else(|| Some(image.table_entry(address)?.start).filter(is_near));
    let Some((program, start)) = Program::new(image).zip(start) else {
        return false;
    };
    let (sp, fp) = (1_u64 << program.facts.sp, 1 << program.facts.fp);
    // The registers that hold an address on this stack, or what was read from one.
    let mut local = sp | fp;
    let all = program.instructions(program.position(start));
    for (_, instruction) in all.take_while(|(at, _)| at.address < address) {
        // What is only clobbered may be any arithmetic on its old value.
        for &op in instruction.ops() {
            match local & op.sources() {
                0 if op.writes() == sp => return true,
                0 => local &= !op.writes(),
                _ => local |= op.writes(),
            }
        }
        // What follows an exit is reached by a jump, from where the frame pointer was still one. Across
        // a branch it keeps what it holds: in Wine's system call dispatcher, the other stack.
        if let Flow::Return(..) | Flow::TailCall | Flow::JumpTo(_) = instruction.flow {
            local |= fp;
        }
    }
    false
}
