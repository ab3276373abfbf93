//! The true call stack of one thread, kept from the instructions that it runs and from no unwind data.

use super::tracee::Cpu;

/// The bytes below sp that the kernel skips before it builds a signal frame (x86-64 psABI 3.2.2).
pub const RED_ZONE: u64 = 128;

/// What an instruction can do to the call stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    Call,
    Return,
    IndirectJump,
    SystemCall,
    Other,
}

impl Instruction {
    pub fn classify(code: &[u8], word_size: usize) -> Self {
        let is_prefix = |byte: &&u8| match **byte {
            0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf2 | 0xf3 => true,
            0x40..=0x4f => word_size == 8,
            _ => false,
        };
        match code[code.iter().take_while(is_prefix).count()..] {
            // A retpoline's call is a jump: nothing returns to its `pause; lfence`.
            [0xe8, _, _, _, _, 0xf3, 0x90, 0x0f, 0xae, 0xe8, ..] => Self::Other,
            [0xe8, ..] => Self::Call,
            [0xff, modrm, ..] if modrm >> 3 & 7 == 2 => Self::Call,
            [0xff, modrm, ..] if modrm >> 3 & 7 == 4 => Self::IndirectJump,
            [0xc2 | 0xc3 | 0xcf, ..] => Self::Return,
            [0x0f, 0x05 | 0x34, ..] | [0xcd, 0x80, ..] => Self::SystemCall,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Copy)]
struct Caller {
    address: u64,
    /// Where the return address lies, or the sp that a signal interrupted.
    slot: u64,
    interrupted: bool,
    since_step: u64,
    /// A hash of this address and all those outside it.
    fingerprint: u64,
}

/// The callers of a thread, outermost first.
#[derive(Clone, Default)]
pub struct CallStack(Vec<Caller>);

impl CallStack {
    /// The callers' addresses, innermost first.
    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.0.iter().rev().map(|caller| caller.address)
    }

    pub fn outermost_slot(&self) -> Option<u64> {
        self.0.first().map(|caller| caller.slot)
    }

    pub fn fingerprint(&self) -> u64 {
        self.0.last().map_or(0, |caller| caller.fingerprint)
    }

    fn push(&mut self, address: u64, slot: u64, interrupted: bool, since_step: u64) {
        let fingerprint =
            (self.fingerprint().rotate_left(23) ^ address).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.0.push(Caller {
            address,
            slot,
            interrupted,
            since_step,
            fingerprint,
        });
    }

    /// A signal took the thread from `before` to a handler, which will return to `restorer`.
    pub fn enter_handler(&mut self, before: &Cpu, after: &Cpu, restorer: u64, step: u64) {
        self.push(before.pc(), before.sp(), true, step);
        self.push(restorer, after.sp(), false, step);
    }

    /// Applies one instruction. If it left a function by some other way than its return address, as `longjmp` and a
    /// throw do, gives the step at which that function was entered.
    pub fn follow(
        &mut self,
        instruction: Instruction,
        before: &Cpu,
        after: &Cpu,
        top_of_stack: impl Fn() -> u64,
        step: u64,
    ) -> Option<u64> {
        match instruction {
            Instruction::Call => {
                // A call to the next instruction only fetches the pc.
                let address = top_of_stack();
                if address != after.pc() {
                    self.push(address, after.sp(), false, step);
                }
            }
            Instruction::Return | Instruction::IndirectJump => {
                let innermost = *self.0.last()?;
                // A handler returns to the restorer, under which the interrupted code is still a caller.
                let stays =
                    |caller: &Caller| caller.interrupted && instruction == Instruction::Return;
                while self
                    .0
                    .pop_if(|caller| caller.slot < after.sp() && !stays(caller))
                    .is_some()
                {}
                if innermost.slot < after.sp() && innermost.address != after.pc() {
                    return Some(innermost.since_step);
                }
            }
            Instruction::SystemCall if before.is_sigreturn() => {
                while self.0.pop().is_some_and(|caller| !caller.interrupted) {}
            }
            Instruction::SystemCall | Instruction::Other => {}
        }
        None
    }

    /// Whether `stack` holds every return address. `None` when one has been popped or overwritten ahead of its return,
    /// as in `vfork`: the true stack is then a matter of opinion.
    pub fn held_by(&self, cpu: &Cpu, stack: &[u8]) -> Option<bool> {
        let (mut held, mut same_stack) = (true, true);
        for (index, caller) in self.0.iter().enumerate().rev() {
            let offset = caller.slot.wrapping_sub(cpu.sp()) as usize;
            let saved = stack
                .get(offset..)
                .and_then(|rest| rest.get(..cpu.word_size()));
            let is_restorer = index > 0 && self.0[index - 1].interrupted;
            same_stack &= !caller.interrupted;
            match saved {
                None if caller.slot < cpu.sp() && same_stack && !is_restorer => return None,
                None => held = false,
                Some(bytes)
                    if !caller.interrupted && !caller.address.to_le_bytes().starts_with(bytes) =>
                {
                    return None;
                }
                Some(_) => {}
            }
        }
        Some(held)
    }
}
