//! A module's code, with the facts needed to read it.

use core::ops::Range;

use super::ir::{Flow, Instruction, Isa, Position};
use super::pass::{Base, Symbol};
use crate::arch::Facts;
use crate::sources::{Image, Source};
use crate::{Arch, CodeAddress, Role};

#[derive(Clone, Copy)]
pub(crate) struct Program<'a> {
    pub image: Image<'a>,
    pub facts: &'static Facts,
    pub isa: &'static Isa,
}

impl<'a> Program<'a> {
    /// `None` if this build leaves out the architecture's decoder.
    pub fn new(image: Image<'a>) -> Option<Self> {
        #[cfg(feature = "analysis-x86")]
        let is_windows = image.convention() == crate::CallingConvention::Windows;
        let isa = match image.arch() {
            #[cfg(feature = "analysis-x86")]
            Arch::X86_64 if is_windows => &super::isa::x86::WINDOWS_64,
            #[cfg(feature = "analysis-x86")]
            Arch::X86 if is_windows => &super::isa::x86::WINDOWS_32,
            #[cfg(feature = "analysis-x86")]
            Arch::X86_64 => &super::isa::x86::ISA_64,
            #[cfg(feature = "analysis-x86")]
            Arch::X86 => &super::isa::x86::ISA_32,
            #[cfg(feature = "analysis-aarch64")]
            Arch::Aarch64 => &super::isa::aarch64::ISA,
            #[cfg(feature = "analysis-arm")]
            Arch::Arm => &super::isa::arm::ISA,
            #[cfg(feature = "analysis-riscv64")]
            Arch::Riscv64 => &super::isa::riscv64::ISA,
            #[allow(unreachable_patterns)]
            _ => None?,
        };
        Some(Self {
            image,
            facts: image.arch().facts(),
            isa,
        })
    }

    /// Lowers the instruction at a position. False if there is none.
    pub fn decode(self, at: Position, instruction: &mut Instruction) -> bool {
        Reader::new(self).decode(at, instruction)
    }

    /// The instructions from a position on, each with its own, in their order in memory and up to bytes that are none.
    pub fn instructions(self, mut at: Position) -> impl Iterator<Item = (Position, Instruction)> {
        core::iter::from_fn(move || {
            let mut instruction = Instruction::new();
            self.decode(at, &mut instruction).then_some(())?;
            Some((core::mem::replace(&mut at, instruction.next), instruction))
        })
    }

    /// Splits a function's address or a return address from its state bits.
    pub fn position(self, address: u64) -> Position {
        let state_bits = self.facts.state_bits;
        Position::new(address & !state_bits, (address & state_bits) as u32)
    }

    /// The call that ends at a return address.
    pub fn call_before(
        self,
        return_address: Position,
        instruction: &mut Instruction,
    ) -> Option<Position> {
        let mut found = None;
        (self.isa.calls_before)(self.image, return_address, &mut |at| {
            if found.is_none()
                && self.decode(at, instruction)
                && instruction.next.address == return_address.address
                && (instruction.is_call() || matches!(instruction.flow, Flow::SystemCall(_)))
            {
                found = Some(at);
            }
        });
        found
    }

    /// Calls back with the instruction that is running at an address: the call before a return address,
    /// which has its state bits, or the one at a pc in each mode that it may be in.
    pub fn running_at(self, address: CodeAddress, each: &mut dyn FnMut(Position)) {
        let at = self.position(address.address());
        if address.is_exact() {
            let found = &mut |mode| each(Position::new(at.address, mode));
            (self.isa.modes_at)(self.image, at.address, found);
        } else if let Some(call) = self.call_before(at, &mut Instruction::new()) {
            each(call);
        }
    }

    /// The addresses of the symbol that holds an address, if it has a size.
    pub fn symbol(self, address: u64) -> Option<Range<u64>> {
        let function = self.image.function(address).filter(|it| it.size > 0)?;
        let start = self.position(function.address).address;
        Some(start..start.saturating_add(function.size))
    }

    /// The function or the part of one that holds an address, by its symbol or else its FDE.
    pub fn bounds(self, address: u64) -> Option<Range<u64>> {
        (self.symbol(address)).or_else(|| self.image.table_entry(address))
    }

    /// The role of the function that starts exactly here.
    pub fn role_at(self, address: u64) -> Option<Role> {
        let function = self.image.function(address)?;
        (self.position(function.address).address == address).then_some(function.role)
    }

    /// Whether symbols show that code which runs on from `call` to `address` is in another function.
    pub fn leaves_function(self, call: u64, address: u64) -> bool {
        let coarse = self.image.coarse_tables().next();
        let entry = |address| coarse.map(|table| table.function(self.image, address));
        self.image.next_function(call) <= address
            || self.symbol(call).is_some_and(|it| it.end <= address)
            || entry(call) != entry(address)
    }

    /// The registers that a call leaves as they were.
    pub fn kept_by_calls(self) -> u64 {
        u64::from(self.isa.preserved) | 1 << self.facts.sp
    }

    /// The link register as a mask, which is empty on x86.
    pub fn link_mask(self) -> u64 {
        self.facts.lr.map_or(0, |lr| 1 << lr)
    }

    /// The instruction set at a position, as a mode.
    pub fn state(self, at: Position) -> u32 {
        at.mode & self.facts.state_bits as u32
    }

    /// Whether a jump or a call to an address is known never to come back.
    pub fn never_returns(self, address: u64) -> bool {
        self.role_at(address) == Some(Role::NoReturn)
    }

    /// Whether a call that returns here is a retpoline's: a jump that pushes, followed by a loop that traps speculation.
    pub fn is_speculation_trap(self, address: u64) -> bool {
        const PAUSE_AND_LFENCE: &[u8] = b"\xf3\x90\x0f\xae\xe8";
        self.facts.call_pushes() && self.image.code(address).starts_with(PAUSE_AND_LFENCE)
    }

    /// Whether a retpoline, which jumps to a register or returns, begins at an address.
    pub fn is_retpoline(self, address: u64) -> bool {
        self.image.code(address).first() == Some(&0xe8)
            && self.is_speculation_trap(address.wrapping_add(5))
    }

    /// The position at which code after a jump or a return begins, in the same instruction set as `near`.
    pub fn after_exit(self, address: u64, near: Position) -> Position {
        Position::new(address, self.state(near) | self.isa.mode_after_exit)
    }

    /// sp where the pass began.
    pub(super) fn first_sp(self) -> Symbol {
        Base::first(self.facts.sp).plus(0)
    }

    /// The CFA, if the pass began at a function's start.
    pub(super) fn first_cfa(self) -> Symbol {
        Base::first(self.facts.sp).plus(self.facts.entry_cfa())
    }
}

/// Decodes instructions that lie near each other, without a search for the segment of each.
pub(crate) struct Reader<'a> {
    program: Program<'a>,
    /// The code from this module address to the end of its segment.
    start: u64,
    code: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(program: Program<'a>) -> Self {
        Self {
            program,
            start: 0,
            code: &[],
        }
    }

    /// The code from an address on.
    #[inline(always)]
    pub fn bytes(&mut self, address: u64) -> &'a [u8] {
        if address.wrapping_sub(self.start) >= self.code.len() as u64 {
            (self.start, self.code) = (address, self.program.image.code(address));
        }
        &self.code[address.wrapping_sub(self.start) as usize..]
    }

    /// As [`Program::decode`].
    #[inline(always)]
    pub fn decode(&mut self, at: Position, instruction: &mut Instruction) -> bool {
        let (Program { image, isa, .. }, code) = (self.program, self.bytes(at.address));
        instruction.clear();
        // Zeros stand in for code that was left out, or lie between functions. On x86 and ARM they would decode.
        !code.starts_with(&[0; 4])
            && (isa.decode)(image, code, at, instruction)
            && instruction.next.address > at.address
    }
}
