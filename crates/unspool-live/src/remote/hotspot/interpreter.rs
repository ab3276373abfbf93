//! Unwinding an interpreted method's frame (`TemplateInterpreterGenerator::generate_fixed_frame`).
//!
//! ```text
//! rbp + 8   the return address
//! rbp       the caller's rbp
//! rbp - 8   the caller's sp, which is higher than the return address by the room for the locals
//! rbp - 24  the `Method`
//! rbp - 64  the address of the bytecode that was last running; at 56 in JDK 8
//! ```
//!
//! The interpreter is a row of codelets: one for each bytecode, one for each kind of method entry, and
//! some more. rbp is the frame's throughout, but for the instructions that build it and take it down.

use std::collections::BTreeMap;
use std::ops::Range;

use super::structs::{Peer, Structs};
use super::x86::{self, Op, R13, RAX, RBP};

/// A build for debugging has 2 MiB.
const MAX_SIZE: u64 = 8 << 20;
/// One of these is generated last, depending on the version.
const LAST_CODELETS: [&[u8]; 2] = [b"_shouldnotreachhere", b"deoptimization entry points"];

/// What has become of the frame at an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It is at rbp.
    Framed,
    /// rbp is the caller's, unless it `is_pushed`, and then the caller's is at sp.
    Unframed {
        return_address: Place,
        /// The register that has the caller's sp. With `None`, that is sp.
        caller_sp: Option<u16>,
        is_rbp_pushed: bool,
        /// Whether rbx has the `Method`.
        is_entering: bool,
    },
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    AboveSp(u64),
    Register(u16),
}

pub struct Interpreter {
    pub range: Range<u64>,
    /// Each holds from its address to the next.
    states: BTreeMap<u64, State>,
}

impl Interpreter {
    /// `None` until the JVM has generated all of it.
    pub fn read(peer: Peer, structs: &Structs) -> Option<Self> {
        let queue = peer.pointer(structs.offset("AbstractInterpreter::_code")?)?;
        let number = |name| peer.get(queue, structs.field(name)?);
        let start = number("StubQueue::_stub_buffer")?;
        let end = start.checked_add(number("StubQueue::_queue_end")?.min(MAX_SIZE))?;
        let bytes = peer.bytes(start..end)?;
        let size = structs.field("InterpreterCodelet::_size")?;
        let description = structs.field("InterpreterCodelet::_description")?;
        let header_size = structs.size("InterpreterCodelet")? as usize;

        let (mut states, mut offset, mut last_ones) = (BTreeMap::new(), 0, 0);
        while let Some(rest @ [_, ..]) = bytes.get(offset..) {
            let codelet = rest.get(..size.of(rest)? as usize)?;
            let name = peer.string(description.of(codelet)?)?;
            last_ones += usize::from(LAST_CODELETS.contains(&&name[..]));
            // The code is aligned, after zeros. No codelet's begins with a zero.
            let code = codelet.get(header_size.max(1)..)?;
            let skipped = codelet.len() - code.iter().skip_while(|&&byte| byte == 0).count();
            let address = start + (offset + skipped) as u64;
            let is_entry = name.starts_with(b"method entry point");
            states.extend(states_of(&codelet[skipped..], address, is_entry));
            offset += codelet.len();
        }
        (last_ones == LAST_CODELETS.len()).then_some(Self {
            range: start..end,
            states,
        })
    }

    pub fn state(&self, pc: u64) -> State {
        let last = self.states.range(..=pc).next_back();
        last.map_or(State::Unknown, |(_, &state)| state)
    }
}

/// The addresses in a codelet at which the state changes.
fn states_of(code: &[u8], start: u64, is_entry: bool) -> Vec<(u64, State)> {
    let (mut addresses, mut ops, mut pc) = (Vec::new(), Vec::new(), start);
    while let Some((op, next)) = x86::decode(&code[(pc - start) as usize..], pc) {
        addresses.push(pc);
        ops.push(op);
        pc = next;
    }
    let mut states = vec![State::Framed; ops.len()];
    if is_entry {
        mark_entry(&ops, &mut states);
    }
    for index in (0..ops.len()).filter(|&index| ops[index] == Op::Leave) {
        mark_exit(&ops[index + 1..], &mut states[index + 1..]);
    }
    let mut states: Vec<_> = addresses.into_iter().zip(states).collect();
    states.push((pc, State::Unknown));
    states.dedup_by_key(|(_, state)| *state);
    states
}

/// The caller passes its sp in r13. The return address is taken off to make room for the locals:
///
/// ```text
/// pop rax; ...; push rax; push rbp; mov rbp, rsp; push r13
/// ```
fn mark_entry(ops: &[Op], states: &mut [State]) {
    let [push_rax, push_rbp, push_r13] = [RAX, RBP, R13].map(|it| Op::Push(Some(it)));
    let enter = [push_rax, push_rbp, Op::Other, push_r13];
    let Some(enter) = ops.windows(4).position(|ops| ops == enter) else {
        return mark_frameless(ops, states);
    };
    let Some(pop) = ops[..enter]
        .iter()
        .rposition(|&op| op == Op::Pop(Some(RAX)))
    else {
        return states[..enter + 4].fill(State::Unknown);
    };
    let entering = |return_address, is_rbp_pushed| State::Unframed {
        return_address,
        caller_sp: Some(R13),
        is_rbp_pushed,
        is_entering: true,
    };
    states[..=pop].fill(entering(Place::AboveSp(0), false));
    states[pop + 1..enter + 2].fill(entering(Place::Register(RAX), false));
    states[enter + 2..enter + 4].fill(entering(Place::Register(RAX), true));
}

/// An intrinsic such as `Math.sin` has an entry that builds no frame. It is straight code, and ends by popping
/// the return address.
fn mark_frameless(ops: &[Op], states: &mut [State]) {
    let mut pushed = Some(0u64);
    for (op, state) in ops.iter().zip(states) {
        *state = pushed.map_or(State::Unknown, |pushed| State::Unframed {
            return_address: Place::AboveSp(pushed),
            caller_sp: Some(R13),
            is_rbp_pushed: false,
            is_entering: false,
        });
        pushed = pushed.and_then(|pushed| match *op {
            Op::Push(_) => pushed.checked_add(8),
            Op::Pop(_) => pushed.checked_sub(8),
            Op::AddToSp(amount) => pushed.checked_add_signed(amount.wrapping_neg()),
            Op::SetSp(_) | Op::Leave | Op::Return | Op::JumpIndirectly => None,
            _ => Some(pushed),
        });
    }
}

/// `ops` follow a `leave`. A plain return is `pop r13; mov rsp, rbx; jmp r13`, with other registers in a
/// native method.
fn mark_exit(ops: &[Op], states: &mut [State]) {
    let is_last = |op: &Op| matches!(op, Op::JumpIndirectly | Op::Return);
    let count = ops.iter().position(is_last).map_or(ops.len(), |it| it + 1);
    states[..count].fill(State::Unknown);
    let plain = |ops: &[Op]| ops.iter().take_while(|&&op| op == Op::Other).count();
    let pop = plain(&ops[..count]);
    if let [
        Op::Pop(Some(address)),
        Op::SetSp(sp @ Some(_)),
        ref rest @ ..,
    ] = ops[pop..count]
    {
        let leaving = |return_address, caller_sp| State::Unframed {
            return_address,
            caller_sp,
            is_rbp_pushed: false,
            is_entering: false,
        };
        states[..=pop].fill(leaving(Place::AboveSp(0), sp));
        states[pop + 1] = leaving(Place::Register(address), sp);
        states[pop + 2..count.min(pop + 3 + plain(rest))]
            .fill(leaving(Place::Register(address), None));
    }
}

#[cfg(all(test, feature = "code-analysis"))]
mod tests {
    use super::*;

    #[test]
    fn the_frame_is_at_rbp_only_between_its_entry_and_its_exit() {
        // nop; pop rax; push 0; push rax; push rbp; mov rbp, rsp; push r13; nop
        // leave; pop rdi; mov rsp, r11; jmp rdi; nop
        let code =
            b"\x90\x58\x6a\x00\x50\x55\x48\x8b\xec\x41\x55\x90\xc9\x5f\x49\x8b\xe3\xff\xe7\x90";
        let unframed = |return_address, caller_sp, is_rbp_pushed, is_entering| State::Unframed {
            return_address,
            caller_sp,
            is_rbp_pushed,
            is_entering,
        };
        assert_eq!(
            states_of(code, 0, true),
            [
                (0, unframed(Place::AboveSp(0), Some(R13), false, true)),
                (2, unframed(Place::Register(RAX), Some(R13), false, true)),
                (6, unframed(Place::Register(RAX), Some(R13), true, true)),
                (11, State::Framed),
                (13, unframed(Place::AboveSp(0), Some(11), false, false)),
                (14, unframed(Place::Register(5), Some(11), false, false)),
                (17, unframed(Place::Register(5), None, false, false)),
                (19, State::Framed),
                (20, State::Unknown),
            ]
        );

        // push rcx; pop rcx; pop rax; jmp rax
        let frameless = |pushed| unframed(Place::AboveSp(pushed), Some(R13), false, false);
        assert_eq!(
            states_of(b"\x51\x59\x58\xff\xe0", 0, true),
            [
                (0, frameless(0)),
                (1, frameless(8)),
                (2, frameless(0)),
                (3, State::Unknown)
            ]
        );
    }
}
