//! A thread's registers at one instant.

use core::fmt;

use crate::arch::register::preserved;
use crate::{Arch, CodeAddress};

/// How many registers the walk tracks: DWARF numbers 0 to 31, then the length of a vector.
pub(crate) const SLOTS: usize = 33;
const VECTOR_LENGTH_SLOT: u8 = 32;
/// The DWARF numbers of that length: aarch64's VG, and RISC-V's `vlenb`.
const VG_NUMBER: u16 = 46;
const VLENB_NUMBER: u16 = 0x1c22;

/// The name of the register with this DWARF number, if it is tracked.
pub(crate) fn name_of(arch: Arch, number: u16) -> Option<&'static str> {
    let facts = arch.facts();
    match slot_of(arch, number) {
        Some(slot) => facts.names.get(usize::from(slot)).copied(),
        None => (facts.pc == Some(number)).then(|| {
            facts
                .names
                .get(usize::from(number))
                .copied()
                .filter(|_| arch != Arch::Aarch64)
                .unwrap_or("pc")
        }),
    }
}

/// Where the register with this DWARF number is tracked, if it is.
#[inline(always)]
pub(crate) fn slot_of(arch: Arch, number: u16) -> Option<u8> {
    match (arch, number) {
        (Arch::Aarch64, VG_NUMBER) | (Arch::Riscv64, VLENB_NUMBER) => Some(VECTOR_LENGTH_SLOT),
        (Arch::Aarch64 | Arch::Riscv64, 0..32)
        | (Arch::X86_64 | Arch::Arm, 0..16)
        | (Arch::X86, 0..8) => Some(number as u8),
        _ => None,
    }
}

/// The registers from which a walk starts, and which of them are known.
///
/// Registers go by their DWARF numbers. The pc, sp, the frame pointer and, where there is one, the
/// link register serve nearly every walk. Give all that you have: assembly may need any of them.
///
/// | Architecture | Numbers | Frame pointer | Link register |
/// |---|---|---|---|
/// | x86-64 | rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp are 0 to 7; r8 to r15 are 8 to 15 | 6 | |
/// | x86 | eax, ecx, edx, ebx, esp, ebp, esi, edi are 0 to 7 | 5 | |
/// | aarch64 | x0 to x30 are 0 to 30; sp is 31; VG is 46 | 29 | 30 |
/// | ARM | r0 to r15 are 0 to 15 | 7 or 11 | 14 |
/// | riscv64 | x1 to x31 are 1 to 31; `vlenb` is 0x1c22 | 8 | 1 |
#[derive(Clone)]
#[repr(C)] // Keeps what every walk reads at the front.
pub struct Registers {
    arch: Arch,
    /// A copy of the architecture's fact, which spares every walk two loads in a row.
    sp_slot: u8,
    /// The signature bits are not the default, which the walk may refine.
    has_mask: bool,
    pc: u64,
    known: u64,
    signature_bits: u64,
    values: [u64; SLOTS],
}

impl Registers {
    /// Registers of which only the program counter and the stack pointer are known.
    #[inline]
    pub fn new(arch: Arch, pc: u64, sp: u64) -> Self {
        let facts = arch.facts();
        let mut registers = Self {
            arch,
            sp_slot: facts.sp,
            has_mask: false,
            pc: 0,
            known: 0,
            signature_bits: facts.signature_bits,
            values: [0; SLOTS],
        };
        registers.set_pc(pc);
        registers.set_slot(facts.sp, Some(sp));
        registers
    }

    /// Sets the register with this DWARF number. One that no walk can need is ignored.
    #[inline]
    pub fn set(&mut self, number: u16, value: u64) {
        if self.arch.facts().pc == Some(number) {
            self.set_pc(value);
        } else if let Some(slot) = slot_of(self.arch, number) {
            self.set_slot(slot, Some(value));
        }
    }

    /// The register with this DWARF number, if it is known.
    #[inline]
    pub fn get(&self, number: u16) -> Option<u64> {
        if self.arch.facts().pc == Some(number) {
            return Some(self.pc);
        }
        self.slot(slot_of(self.arch, number)?)
    }

    /// Names the bits of a return address that hold its pointer-authentication signature, as
    /// `NT_ARM_PAC_MASK` gives them. Without it, a walk on aarch64 takes every bit that is above all the
    /// mappings, from bit 39 at the lowest.
    pub fn set_pointer_auth_mask(&mut self, mask: u64) {
        (self.signature_bits, self.has_mask) = (mask, true);
    }

    /// Those of them that hold in a frame at this address: all at an exact one, and at a return address those that a
    /// callee preserves. CFI is silent on the others, so a walk carries along values that they did not have.
    #[must_use]
    pub fn of_frame(&self, address: CodeAddress) -> Self {
        let mut registers = self.clone();
        if !address.is_exact() {
            registers.hide_all_but(self.preserved());
        }
        registers
    }

    /// The slots that every calling convention has a callee preserve, as bits.
    #[inline]
    pub(crate) fn preserved(&self) -> u64 {
        preserved(self.arch) | u64::from(self.arch == Arch::Aarch64) << VECTOR_LENGTH_SLOT
    }

    /// Marks all but sp and the `kept` slots as unknown. Gives the slots that [`reveal`](Self::reveal) can bring back.
    #[inline]
    pub(crate) fn hide_all_but(&mut self, kept: u64) -> u64 {
        let hidden = self.known & !(kept | 1 << self.sp_slot);
        self.known ^= hidden;
        hidden
    }

    #[inline]
    pub(crate) fn reveal(&mut self, hidden: u64) {
        self.known |= hidden;
    }

    /// Whether addresses may be signed, and the mask has been given.
    #[inline]
    pub(crate) fn signing(&self) -> (bool, bool) {
        (self.signature_bits != 0, self.has_mask)
    }

    /// The architecture of the thread.
    #[inline]
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// The program counter.
    #[inline]
    pub fn pc(&self) -> u64 {
        self.pc
    }

    /// The stack pointer.
    #[inline]
    pub fn sp(&self) -> u64 {
        self.values[usize::from(self.sp_slot)]
    }

    #[inline]
    pub(crate) fn set_pc(&mut self, pc: u64) {
        self.pc = self.wrap(pc);
    }

    #[inline]
    pub(crate) fn slot(&self, slot: u8) -> Option<u64> {
        let value = *self.values.get(usize::from(slot))?;
        (self.known >> slot & 1 != 0).then_some(value)
    }

    #[inline]
    pub(crate) fn set_slot(&mut self, slot: u8, value: Option<u64>) {
        self.values[usize::from(slot)] = self.wrap(value.unwrap_or(0));
        self.known = self.known & !(1 << slot) | u64::from(value.is_some()) << slot;
    }

    /// Stores a value that fits a register, and leaves it known or unknown.
    #[inline(always)]
    pub(crate) fn overwrite(&mut self, slot: u8, value: u64) {
        self.values[usize::from(slot)] = value;
    }

    /// Moves to a frame whose pc and sp fit a register.
    #[inline(always)]
    pub(crate) fn move_to(&mut self, pc: u64, sp: u64) {
        self.pc = pc;
        self.overwrite(self.sp_slot, sp);
    }

    /// Cuts a value to the width of a register.
    #[inline]
    pub(crate) fn wrap(&self, value: u64) -> u64 {
        value & u64::MAX >> (64 - 8 * self.arch.facts().word)
    }

    /// The bits of a saved return address that are not its signature.
    #[inline]
    pub(crate) fn address_bits(&self) -> u64 {
        !self.signature_bits
    }
}

impl PartialEq for Registers {
    fn eq(&self, other: &Self) -> bool {
        let header = |it: &Self| (it.arch, it.has_mask, it.pc, it.signature_bits);
        header(self) == header(other) && (0..SLOTS as u8).all(|it| self.slot(it) == other.slot(it))
    }
}

impl Eq for Registers {}

impl fmt::Debug for Registers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut list = f.debug_struct(self.arch.name());
        list.field("pc", &format_args!("{:#x}", self.pc));
        for (slot, name) in (0..).zip(self.arch.facts().names) {
            if let Some(value) = self.slot(slot) {
                list.field(name, &format_args!("{value:#x}"));
            }
        }
        list.finish()
    }
}
