//! Undoing what a tracer's uprobes have done to a thread's registers and stack. See `bpf/uprobes.h`.

use unspool::register::{aarch64, arm, x86, x86_64};
use unspool::{AddressSpace, Arch, Memory, Registers};
use unspool_elf::Binaries;

use super::StackCopy;
use super::layout::{AFTER_BREAKPOINT, CHUNK, ReturnProbe};

const INT3: u8 = 0xcc;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// Since Linux 6.11 x86-64's trampoline is no breakpoint, but these 17 bytes:
///
/// ```text
///  0: push %rax; push %rcx; push %r11; mov $__NR_uretprobe, %rax; syscall
/// 13: pop %r11
/// 15: pop %rcx
/// 16: ret             the system call has put the return address where rax was
/// ```
const TRAMPOLINE_SIZE: u64 = 17;
const TRAMPOLINE_FRAME: u64 = 24;
/// After the system call, each offset with the bytes between sp and the return address.
const TRAMPOLINE_EPILOGUE: [(u64, u64); 3] = [(13, 16), (15, 8), (16, 0)];

/// Since Linux 6.18 a probe on a long nop becomes a call of another trampoline, at the start of a page:
///
/// ```text
///  0: push %rcx; push %r11; push %rax; mov $__NR_uprobe, %rax; syscall; pop %rax; pop %r11; pop %rcx
/// 17: ret             or `ret $128`, where the call has skipped the red zone
/// ```
const CALLED_START: [u8; 4] = [0x51, 0x41, 0x53, 0x50];
/// Each offset in it with the bytes between sp and the return address.
const CALLED_DEPTHS: [(u64, u64); 9] = [
    (0, 0),
    (1, 8),
    (3, 16),
    (4, 24),
    (11, 24),
    (13, 24),
    (14, 16),
    (16, 8),
    (17, 0),
];
const LONGEST_INSTRUCTION: u64 = 15;

impl<'a> StackCopy<'a> {
    /// Whether the snapshot may hold addresses in the kernel's page in place of return addresses.
    pub fn has_probed_returns(&self) -> bool {
        self.header.return_probe_count != 0 || self.header.copied_instruction != 0
    }

    /// Makes the registers those that the thread would have without uprobes.
    pub fn undo_uprobes(&self, registers: &mut Registers) {
        let ((pc_number, sp_number, lr_number), sp) = (numbers(registers.arch()), registers.sp());
        if let Some(pc) = self.original_of(registers.pc()) {
            registers.set(pc_number, pc);
        } else if let Some((pc, sp)) =
            (self.after_trampoline(registers)).or_else(|| self.after_call(registers))
        {
            registers.set(pc_number, pc);
            registers.set(sp_number, sp);
        }
        if let Some(lr) = lr_number
            && registers.get(lr) == Some(self.header.return_trampoline)
            && let Some(probe) = self.return_probes().iter().find(|probe| probe.sp >= sp)
        {
            registers.set(lr, probe.return_address);
        }
    }

    /// If the pc is just after a uprobe's breakpoint, the registers as they were before it. They are the true ones
    /// unless the probed instruction has a single byte, such as a `push`, and the kernel has done its work already.
    pub fn before_breakpoint(
        &self,
        registers: &Registers,
        space: &AddressSpace,
        binaries: &Binaries,
    ) -> Option<Registers> {
        let pc = registers.pc().wrapping_sub(1);
        if !self.has(AFTER_BREAKPOINT) || byte_in_file(pc, space, binaries)? == INT3 {
            return None;
        }
        let mut before = registers.clone();
        before.set(numbers(registers.arch()).0, pc);
        Some(before)
    }

    /// If the word that was read at `slot` is an address in the kernel's page, puts the true one in its place.
    pub(super) fn restore_return_address(&self, slot: u64, word: &mut [u8]) {
        if !self.has_probed_returns() || !matches!(word.len(), 4 | 8) {
            return;
        }
        let found = word
            .iter()
            .rfold(0, |high, &byte| high << 8 | u64::from(byte));
        // A call on x86 leaves it at the entry's sp. On aarch64 the function stores it somewhere in its own frame.
        let is_its = |probe: &&ReturnProbe| match cfg!(target_arch = "x86_64") {
            true => probe.sp == slot,
            false => probe.sp > slot,
        };
        let restored = match found == self.header.return_trampoline {
            true => self
                .return_probes()
                .iter()
                .find(is_its)
                .map(|probe| probe.return_address),
            // The copy of a probed call pushes its own end.
            false => self.original_of(found),
        };
        if let Some(address) = restored {
            word.copy_from_slice(&address.to_le_bytes()[..word.len()]);
        }
    }

    /// For an address in the copy of a probed instruction, or just after it, the same place in the program.
    fn original_of(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.header.copied_instruction)?;
        (self.header.copied_instruction != 0 && offset <= LONGEST_INSTRUCTION)
            .then(|| self.header.probed_instruction.wrapping_add(offset))
    }

    /// In the trampoline that a probe calls, gives the pc and sp with which the program will go on.
    fn after_call(&self, registers: &Registers) -> Option<(u64, u64)> {
        let (pc, offset) = (registers.pc(), registers.pc() % CHUNK);
        let (_, depth) = CALLED_DEPTHS.iter().find(|it| it.0 == offset)?;
        let excerpt = self.excerpts().first().filter(|it| it.address == pc)?;
        let code = excerpt
            .bytes
            .get((pc - offset).checked_sub(excerpt.start)? as usize..)?;
        let is_it = code.starts_with(&CALLED_START) && code.get(11..13)? == SYSCALL;
        let popped = match code.get(17..20).filter(|_| is_it)? {
            [0xc3, ..] => 0,
            &[0xc2, low, high] => u16::from_le_bytes([low, high]),
            _ => return None,
        };
        let (pc, sp) = self.pop(registers.sp().checked_add(*depth)?)?;
        Some((pc, sp.checked_add(popped.into())?))
    }

    /// The word in a slot, and the address of the next.
    fn pop(&self, slot: u64) -> Option<(u64, u64)> {
        let mut word = [0; 8];
        (self.read(slot, &mut word)).then(|| (u64::from_le_bytes(word), slot + 8))
    }

    /// In the trampoline, the probed function has returned. Gives the pc and sp with which its caller will go on.
    fn after_trampoline(&self, registers: &Registers) -> Option<(u64, u64)> {
        let offset = registers.pc().checked_sub(self.header.return_trampoline)?;
        if self.header.return_trampoline == 0 || offset >= TRAMPOLINE_SIZE {
            return None;
        }
        let (sp, popped) = match registers.arch() {
            arch @ (Arch::X86_64 | Arch::X86) => (registers.sp(), arch.word_size() as u64),
            _ => (registers.sp(), 0),
        };
        let pending = self.return_probes().iter().find_map(|probe| {
            let caller_sp = probe.sp.wrapping_add(popped);
            (caller_sp.wrapping_sub(sp) <= TRAMPOLINE_FRAME.min(8 * offset))
                .then_some((probe.return_address, caller_sp))
        });
        pending.or_else(|| {
            let (_, depth) = TRAMPOLINE_EPILOGUE.iter().find(|it| it.0 == offset)?;
            self.pop(sp.checked_add(*depth)?)
        })
    }

    fn return_probes(&self) -> &'a [ReturnProbe] {
        let count = self.header.return_probe_count as usize;
        self.header.return_probes.get(..count).unwrap_or_default()
    }
}

/// The DWARF numbers of the pc, sp and the link register.
fn numbers(arch: Arch) -> (u16, u16, Option<u16>) {
    match arch {
        Arch::X86_64 => (x86_64::RIP, x86_64::RSP, None),
        Arch::X86 => (x86::EIP, x86::ESP, None),
        Arch::Aarch64 => (aarch64::PC, aarch64::SP, Some(aarch64::LR)),
        _ => (arm::PC, arm::SP, Some(arm::LR)),
    }
}

fn byte_in_file(address: u64, space: &AddressSpace, binaries: &Binaries) -> Option<u8> {
    let (binary, offset) = binaries.locate(space, address)?;
    binary.file()?.data().get(offset as usize).copied()
}
