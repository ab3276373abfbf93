//! The architectures, each a small table of facts. The walk exists once.

mod aarch64;
mod arm;
pub(crate) mod bits;
mod riscv64;
mod signal;
pub(crate) mod thread;
mod x86;
mod x86_64;
pub(crate) mod x86_calls;
mod x86_signal;

use core::fmt;

use crate::CodeAddress;
use crate::module::Image;
use crate::rule::Rule;
pub(crate) use signal::{Stack, follows_trampoline};

/// The instruction set of a thread or a module. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// 64-bit x86.
    X86_64,
    /// 32-bit x86.
    X86,
    /// 64-bit ARM.
    Aarch64,
    /// 32-bit ARM, in ARM or Thumb state.
    Arm,
    /// 64-bit RISC-V.
    Riscv64,
}

impl Arch {
    /// Every architecture, in the order above.
    pub const ALL: &[Self] = &[
        Self::X86_64,
        Self::X86,
        Self::Aarch64,
        Self::Arm,
        Self::Riscv64,
    ];

    /// The architecture's usual name, such as `x86_64`.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::X86 => "x86",
            Self::Aarch64 => "aarch64",
            Self::Arm => "arm",
            Self::Riscv64 => "riscv64",
        }
    }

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

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What the walk needs to know of an architecture. Registers have their DWARF numbers.
pub(crate) struct Facts {
    /// Bytes in an address.
    pub word: u8,
    pub sp: u8,
    /// The one callee-saved register that packed rules track.
    pub fp: u8,
    /// The register in which a call leaves the return address.
    pub lr: Option<u8>,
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
    /// Whether a call ends at this module address, which still has its state bits.
    /// True where the code cannot be read.
    pub follows_call: fn(Image<'_>, u64) -> bool,
    /// Recognises by its code the trampoline that a signal handler returns to, and gives the rule
    /// that recovers the interrupted registers.
    pub signal_trampoline: fn(Image<'_>, CodeAddress) -> Option<Rule>,
    /// Recognises a signal frame by what it holds, for a trampoline whose code cannot be read.
    pub signal_frame: Option<fn(&Stack<'_>) -> Option<Rule>>,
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
