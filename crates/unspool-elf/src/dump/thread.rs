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

/// One thread of a [`CoreDump`](crate::CoreDump).
#[derive(Clone, Debug)]
pub struct Thread {
    id: u32,
    signal: u16,
    registers: Registers,
}

impl Thread {
    /// The thread's id.
    pub fn tid(&self) -> u32 {
        self.id
    }

    /// The signal that caused the dump, if one did.
    pub fn signal(&self) -> Option<u32> {
        (self.signal != 0).then_some(self.signal.into())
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
            registers: Order::of_dump(arch)?.read(word)?,
        })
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
