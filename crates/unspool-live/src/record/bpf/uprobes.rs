//! Undoing what a tracer's uprobes have done to a thread's registers and stack. See `bpf/uprobes.h`.

use unspool::register::{aarch64, arm, x86, x86_64};
use unspool::{AddressSpace, Arch, Memory, Registers};
use unspool_elf::Binaries;

use super::StackCopy;
use super::layout::{AFTER_BREAKPOINT, ReturnProbe};

const INT3: u8 = 0xcc;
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

impl<'a> StackCopy<'a> {
    /// Whether the snapshot may hold the trampoline's address in place of return addresses.
    pub fn has_return_probes(&self) -> bool {
        self.header.return_probe_count != 0
    }

    /// Makes the registers those that the thread would have without uprobes.
    pub fn undo_uprobes(
        &self,
        registers: &mut Registers,
        space: &AddressSpace,
        binaries: &Binaries,
    ) {
        let (pc_number, sp_number, lr_number) = match registers.arch() {
            Arch::X86_64 => (x86_64::RIP, x86_64::RSP, None),
            Arch::X86 => (x86::EIP, x86::ESP, None),
            Arch::Aarch64 => (aarch64::PC, aarch64::SP, Some(aarch64::LR)),
            _ => (arm::PC, arm::SP, Some(arm::LR)),
        };
        let (pc, sp) = (registers.pc(), registers.sp());
        if self.header.probed_pc != 0 {
            registers.set(pc_number, self.header.probed_pc);
        } else if let Some((pc, sp)) = self.after_trampoline(registers) {
            registers.set(pc_number, pc);
            registers.set(sp_number, sp);
        } else if self.has(AFTER_BREAKPOINT)
            && byte_in_file(pc.wrapping_sub(1), space, binaries).is_some_and(|byte| byte != INT3)
        {
            registers.set(pc_number, pc - 1);
        }
        if let Some(lr) = lr_number
            && registers.get(lr) == Some(self.header.return_trampoline)
            && let Some(probe) = self.return_probes().iter().find(|probe| probe.sp >= sp)
        {
            registers.set(lr, probe.return_address);
        }
    }

    /// If the word that was read at `slot` is the trampoline's address, puts the true return address in its place.
    pub(super) fn restore_return_address(&self, slot: u64, word: &mut [u8]) {
        let trampoline = self.header.return_trampoline.to_le_bytes();
        if !self.has_return_probes() || word.len() < 4 || trampoline.get(..word.len()) != Some(word)
        {
            return;
        }
        // A call on x86 leaves it at the entry's sp. On aarch64 the function stores it somewhere in its own frame.
        let is_its = |probe: &&ReturnProbe| match cfg!(target_arch = "x86_64") {
            true => probe.sp == slot,
            false => probe.sp > slot,
        };
        if let Some(probe) = self.return_probes().iter().find(is_its) {
            word.copy_from_slice(&probe.return_address.to_le_bytes()[..word.len()]);
        }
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
            let (slot, mut word) = (sp.checked_add(*depth)?, [0; 8]);
            (self.read(slot, &mut word)).then(|| (u64::from_le_bytes(word), slot + 8))
        })
    }

    fn return_probes(&self) -> &'a [ReturnProbe] {
        let count = self.header.return_probe_count as usize;
        self.header.return_probes.get(..count).unwrap_or_default()
    }
}

fn byte_in_file(address: u64, space: &AddressSpace, binaries: &Binaries) -> Option<u8> {
    let (binary, offset) = binaries.locate(space, address)?;
    binary.file()?.data().get(offset as usize).copied()
}
