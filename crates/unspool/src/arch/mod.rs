//! The architectures, each a small table of facts. The walk exists once.

pub(crate) mod aarch64;
mod arm;
pub(crate) mod bits;
pub mod register;
mod riscv64;
mod x86;
mod x86_64;
pub(crate) mod x86_encoding;

crate::support::named_enum! {
    /// The instruction set of a thread or a module. All are little-endian.
    Arch {
        /// 64-bit x86.
        X86_64 = "x86_64",
        /// 32-bit x86.
        X86 = "x86",
        /// 64-bit ARM.
        Aarch64 = "aarch64",
        /// 32-bit ARM, in ARM or Thumb state.
        Arm = "arm",
        /// 64-bit RISC-V.
        Riscv64 = "riscv64",
    }
}

impl Arch {
    /// Reads a name as [`name`](Self::name), `uname -m` or Debian spells it.
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "x86_64" | "x86-64" | "amd64" => Self::X86_64,
            "x86" | "i386" | "i486" | "i586" | "i686" => Self::X86,
            "aarch64" | "arm64" => Self::Aarch64,
            "arm" | "armhf" | "armel" => Self::Arm,
            "riscv64" => Self::Riscv64,
            // `uname -m` ends in "l" or "b" for the byte order.
            _ if name.starts_with("armv") && name.ends_with('l') => Self::Arm,
            _ => return None,
        })
    }

    /// The size of an address, in bytes.
    pub fn word_size(self) -> usize {
        self.facts().word.into()
    }

    /// Whether it is x86 in either mode.
    #[inline]
    pub(crate) fn is_x86(self) -> bool {
        matches!(self, Self::X86_64 | Self::X86)
    }

    #[inline]
    pub(crate) fn facts(self) -> &'static Facts {
        // In the order of the variants. A `match` becomes an indirect jump.
        const ALL: [&Facts; 5] = [
            &x86_64::FACTS,
            &x86::FACTS,
            &aarch64::FACTS,
            &arm::FACTS,
            &riscv64::FACTS,
        ];
        ALL[self as usize]
    }
}

/// What the walk needs to know of an instruction set. Registers have their DWARF numbers.
pub(crate) struct Facts {
    /// Bytes in an address.
    pub word: u8,
    pub sp: u8,
    /// The one callee-saved register that packed rules track.
    pub fp: u8,
    /// The register in which a call leaves the return address.
    pub lr: Option<u8>,
    /// The register that passes an exception to its handler, or `u8::MAX` where the unwinder's CFI does not show it.
    pub exception: u8,
    /// The number under which CFI can read the pc.
    pub pc: Option<u16>,
    /// Bits of a return address that may hold a signature, unless the caller says otherwise.
    pub signature_bits: u64,
    /// Bits of a return address that give the instruction set and are no part of the address.
    pub state_bits: u64,
    /// Register names, by DWARF number.
    pub names: &'static [&'static str],
    /// Where a frame pointer leads, if the ABI fixes that.
    pub frame_record: Option<FrameRecord>,
    /// Whether a call ends at a module address, which still has its state bits, judged by the code
    /// before that address. True where there is no code to judge by.
    pub follows_call: fn(before: &[u8], address: u64) -> bool,
    /// Where that call went, if it is the usual direct one. Without this, the code analysis decodes it.
    pub call_target: Option<CallTarget>,
}

type CallTarget = fn(before: &[u8], address: u64) -> Option<u64>;

impl Facts {
    /// Whether a call leaves the return address on the stack, and not in a link register.
    #[inline]
    pub fn call_pushes(&self) -> bool {
        self.lr.is_none()
    }

    /// How far the CFA is above sp at a function's first instruction.
    #[inline]
    pub fn entry_cfa(&self) -> i32 {
        if self.call_pushes() {
            self.word.into()
        } else {
            0
        }
    }
}

/// The layout of a frame that keeps a frame pointer.
#[derive(Clone, Copy)]
pub(crate) struct FrameRecord {
    /// The frame pointer. Only on ARM is it not the register that packed rules track.
    pub register: u8,
    /// The CFA, from the frame pointer.
    pub cfa: i32,
    /// The return address's slot, from the CFA.
    pub return_address: i32,
    /// The slot of the caller's frame pointer, from the CFA.
    pub fp: i32,
}
