//! The first instructions of a new thread, which it shares with its parent.
//!
//! ```text
//!     mov x8, #220    // clone
//!     svc #0
//!     cmp x0, #0      // parent and child both get here, the child on an empty stack
//!     beq thread_start
//! ```
//!
//! A new thread's first sample lands just there, and the parent's rule would give it a caller that it
//! does not have. Only the registers tell the two apart. Test: `a_thread_ends_at_its_own_root`.

use crate::sources::Image;
use crate::{Arch, CodeAddress, Registers};

/// How far past the system call the paths part.
const SHARED_BYTES: usize = 4;
/// How far before it `vfork` passes its own sp as the new stack.
const SETUP_BYTES: usize = 12;

/// Whether `pc` is just after a `clone` or `clone3` that may give its child another stack.
pub(in crate::quirks) fn is_just_past(image: Image<'_>, pc: u64) -> bool {
    // The number into its register, then the system call; and the copy of sp to the second argument.
    let (calls, same_stack): (&[&[u8]], &[u8]) = match image.arch() {
        Arch::Aarch64 => (
            &[
                b"\x88\x1b\x80\xd2\x01\0\0\xd4",
                b"\x68\x36\x80\xd2\x01\0\0\xd4",
            ],
            b"\xe1\x03\0\x91",
        ),
        Arch::Riscv64 => (
            &[b"\x93\x08\xc0\x0d\x73\0\0\0", b"\x93\x08\x30\x1b\x73\0\0\0"],
            b"\x8a\x85",
        ),
        Arch::Arm => (
            &[
                b"\x4f\xf0\x78\x07\0\xdf",
                b"\x40\xf2\xb3\x17\0\xdf",
                b"\x78\x70\xa0\xe3\0\0\0\xef",
            ],
            b"\x69\x46",
        ),
        Arch::X86_64 => return is_just_past_x86_64(image, pc),
        Arch::X86 => return false,
    };
    let code = image.code_before(pc);
    let ends = (0..=SHARED_BYTES)
        .step_by(2)
        .filter_map(|past| code.get(..code.len().checked_sub(past)?));
    let mut setups = ends.flat_map(|code| calls.iter().filter_map(|call| code.strip_suffix(*call)));
    setups.next().is_some_and(|setup| {
        let mut copies = setup[setup.len().saturating_sub(SETUP_BYTES)..].windows(same_stack.len());
        !copies.any(|bytes| bytes == same_stack)
    })
}

/// After `syscall`, musl and glibc each test the result, and the child then clears ebp.
fn is_just_past_x86_64(image: Image<'_>, pc: u64) -> bool {
    (0..=6).any(|back| {
        match image
            .code(pc.wrapping_sub(back + 2))
            .strip_prefix(b"\x0f\x05")
        {
            Some([0x85, 0xc0, 0x75, _, 0x31, 0xed, 0x5f, ..]) => true,
            Some([0x48, 0x85, 0xc0, 0x7c, _, rest @ ..]) => {
                back <= 5 && rest.starts_with(b"\x74\x01\xc3\x31\xed")
            }
            _ => false,
        }
    })
}

/// Whether the registers after such a call are a child's, on a stack of its own.
pub(in crate::quirks) fn is_child(registers: &Registers) -> bool {
    let result = if registers.arch() == Arch::Riscv64 {
        10
    } else {
        0
    };
    // The second argument survives the call. A fork passes zero there.
    let has_stack = registers.arch() == Arch::X86_64
        || registers.slot(result + 1).is_some_and(|stack| stack != 0);
    registers.slot(result) == Some(0) && has_stack
}

/// Whether the address lies in the code that a `clone` just before branches to when it gives zero, as far
/// as its `exit`. ARM's lies outside the function's symbol, so no analysis from a start leads there.
#[cfg(feature = "analysis")]
pub(in crate::quirks) fn is_in_thread_entry(image: Image<'_>, address: CodeAddress) -> bool {
    use crate::sources::code::Program;
    use crate::sources::code::ir::{Condition, Flow, Instruction, Position};

    /// How far past `clone` that code can lie.
    const REACH: u64 = 48;
    let Some(program) = Program::new(image) else {
        return false;
    };
    let is_reached = |running: Position| {
        let here = running.address;
        let mut before = here.saturating_sub(REACH)..here;
        before.start = before
            .start
            .max(here - image.code_before(here).len() as u64);
        super::has_system_call(image, &before).then_some(())?;
        let address = before.find(|&pc| is_just_past(image, pc))?;
        let mut at = Position {
            address,
            mode: running.mode & program.facts.state_bits as u32,
        };
        let (mut instruction, mut child) = (Instruction::new(), None);
        while at.address < address.saturating_add(REACH) && program.decode(at, &mut instruction) {
            at = match (instruction.flow, child) {
                (Flow::Branch(Condition::Equal, target), None) if target > at => {
                    *child.insert(target)
                }
                (Flow::SystemCall(_), Some(child)) => {
                    return (child.address..=at.address).contains(&here).then_some(());
                }
                (Flow::Next | Flow::Branch(..), None) | (Flow::Next | Flow::CallTo(_), Some(_)) => {
                    instruction.next
                }
                _ => break,
            };
        }
        None
    };
    let mut all = None;
    program.running_at(address, &mut |running| {
        all = Some(all != Some(false) && is_reached(running).is_some())
    });
    all == Some(true)
}

#[cfg(not(feature = "analysis"))]
pub(in crate::quirks) fn is_in_thread_entry(_: Image<'_>, _: CodeAddress) -> bool {
    false
}
