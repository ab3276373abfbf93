//! A thread of a core dump, from its `NT_PRSTATUS` note and those that follow it.

use object::elf;
use unspool::{Arch, Registers};

use crate::files::elf::layout::{Layout, Note};
use crate::process::registers::Order;

/// The DWARF number of aarch64's vector length, in units of 8 bytes.
const VG: u16 = 46;
/// That of RISC-V's, in bytes.
const VLENB: u16 = 0x1c22;
const NT_RISCV_VECTOR: elf::NoteType = elf::NoteType(0x901);
const NT_ARM_PAC_MASK: elf::NoteType = elf::NoteType(0x406);

/// `SIGILL`, `SIGTRAP`, `SIGBUS`, `SIGFPE` and `SIGSEGV`.
const FAULTS: [u16; 5] = [4, 5, 7, 8, 11];
const SIGSTOP: u16 = 19;
/// Codes from 1 up to this one tell the kind of a fault. It has no address, and those below 1 mean "sent".
const SI_KERNEL: i32 = 0x80;

/// One thread of a [`CoreDump`](crate::CoreDump).
#[derive(Clone, Debug)]
pub struct Thread {
    id: u32,
    signal: u16,
    /// Whether an `NT_SIGINFO` note of this thread describes that signal.
    has_signal_info: bool,
    fault_address: Option<u64>,
    registers: Registers,
}

impl Thread {
    /// The thread's id.
    pub fn tid(&self) -> u32 {
        self.id
    }

    /// The signal that caused the dump, if this is the thread that received it.
    pub fn signal(&self) -> Option<u32> {
        (self.signal != 0).then_some(self.signal.into())
    }

    /// The address at which the thread faulted: that of the data for `SIGSEGV` and `SIGBUS`, and that of the
    /// instruction for `SIGILL`, `SIGFPE` and `SIGTRAP`. `None` if the signal was sent, or the processor gave none.
    pub fn fault_address(&self) -> Option<u64> {
        self.fault_address
    }

    /// The registers at the time of the dump.
    pub fn registers(&self) -> &Registers {
        &self.registers
    }

    /// Reads `struct elf_prstatus` of `linux/elfcore.h`.
    pub(super) fn parse(layout: &Layout, arch: Arch, status: &[u8]) -> Option<Self> {
        let (id_at, registers_at) = if layout.is_64 { (32, 112) } else { (24, 72) };
        let word = |index| layout.words(status.get(registers_at..)?).nth(index);
        Some(Self {
            id: u32::from_le_bytes(*status.get(id_at..)?.first_chunk()?),
            signal: u16::from_le_bytes(*status.get(12..)?.first_chunk()?),
            has_signal_info: false,
            fault_address: None,
            registers: Order::of_dump(arch)?.read(word)?,
        })
    }

    /// Reads `siginfo_t`: the signal, an errno and a code, and then a union that is aligned to a word.
    pub(super) fn add_signal_info(&mut self, layout: &Layout, info: &[u8]) -> Option<()> {
        let int = |at: usize| Some(i32::from_le_bytes(*info.get(at..)?.first_chunk()?));
        let (signal, code) = (int(0)?, int(8)?);
        self.has_signal_info = signal != 0 && signal == i32::from(self.signal);
        if self.has_signal_info && FAULTS.contains(&self.signal) && (1..SI_KERNEL).contains(&code) {
            let union = 12usize.next_multiple_of(layout.word_size());
            self.fault_address = layout.words(info.get(union..)?).next();
        }
        Some(())
    }

    /// Leaves the signal to the thread that received it. The kernel and gdb copy it into every thread's status,
    /// and put that thread first. gdb stops a process with `SIGSTOP` to dump it, which is no news.
    pub(super) fn attribute_signal(threads: &mut [Self]) {
        let described = threads.iter().position(|thread| thread.has_signal_info);
        let receiver = described.or_else(|| threads.iter().position(|thread| thread.signal != 0));
        for (index, thread) in threads.iter_mut().enumerate() {
            if Some(index) != receiver || thread.signal == SIGSTOP {
                (thread.signal, thread.fault_address) = (0, None);
            }
        }
    }

    /// Takes in a note with more of the thread's state (`asm/ptrace.h` of aarch64 and RISC-V).
    pub(super) fn extend(&mut self, note: Note<'_>) -> Option<()> {
        let word = |at: usize| Some(u64::from_le_bytes(*note.data.get(at..)?.first_chunk()?));
        match (self.registers.arch(), note.kind) {
            // `user_pac_mask.insn_mask`
            (Arch::Aarch64, NT_ARM_PAC_MASK) => self.registers.set_pointer_auth_mask(word(8)?),
            // `user_sve_header.vl`, in bytes
            (Arch::Aarch64, elf::NT_ARM_SVE) => self.registers.set(
                VG,
                u64::from(u16::from_le_bytes(*note.data.get(8..)?.first_chunk()?)) / 8,
            ),
            // `__riscv_v_regset_state.vlenb`
            (Arch::Riscv64, NT_RISCV_VECTOR) => self.registers.set(VLENB, word(32)?),
            _ => {}
        }
        Some(())
    }
}
