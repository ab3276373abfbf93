//! The DWARF numbers of registers, for [`Registers::set`](crate::Registers::set) and
//! [`get`](crate::Registers::get).
//!
//! ```
//! use unspool::register::x86_64::{RBP, RSP};
//! use unspool::{Arch, Registers};
//!
//! let mut registers = Registers::new(Arch::X86_64, 0x40_1000, 0x7000);
//! registers.set(RBP, 0x7040);
//! assert_eq!((registers.get(RSP), registers.get(RBP)), (Some(0x7000), Some(0x7040)));
//! ```

use super::Arch;

/// Numbers the names of one architecture from zero, and then adds those that are given a number.
macro_rules! numbers {
    ($(#[$doc:meta])* $module:ident: $($name:ident)+ $(; $($other:ident = $number:literal),+)?) => {
        $(#[$doc])*
        pub mod $module {
            #[allow(clippy::upper_case_acronyms)]
            enum Order { $($name),+ }
            $(
                #[doc = concat!("`", stringify!($name), "`")]
                pub const $name: u16 = Order::$name as u16;
            )+
            $($(
                #[doc = concat!("`", stringify!($other), "`")]
                pub const $other: u16 = $number;
            )+)?
            #[cfg(test)]
            pub(super) const IN_ORDER: &[&str] = &[$(stringify!($name)),+];
        }
    };
}

numbers! {
    /// x86-64.
    x86_64: RAX RDX RCX RBX RSI RDI RBP RSP R8 R9 R10 R11 R12 R13 R14 R15 RIP
}
numbers! {
    /// 32-bit x86.
    x86: EAX ECX EDX EBX ESP EBP ESI EDI EIP
}
numbers! {
    /// 64-bit ARM. `VG` is the length of an SVE vector, in units of 8 bytes.
    aarch64: X0 X1 X2 X3 X4 X5 X6 X7 X8 X9 X10 X11 X12 X13 X14 X15 X16 X17 X18 X19 X20 X21 X22 X23
        X24 X25 X26 X27 X28 X29 X30 SP; FP = 29, LR = 30, PC = 32, VG = 46
}
numbers! {
    /// 32-bit ARM. The frame pointer is `R7` in Thumb code, and `R11` in ARM code.
    arm: R0 R1 R2 R3 R4 R5 R6 R7 R8 R9 R10 R11 R12 SP LR PC
}
numbers! {
    /// 64-bit RISC-V, by the names of its ABI.
    riscv64: ZERO RA SP GP TP T0 T1 T2 S0 S1 A0 A1 A2 A3 A4 A5 A6 A7 S2 S3 S4 S5 S6 S7 S8 S9 S10 S11
        T3 T4 T5 T6; FP = 8
}

/// The registers that every calling convention of the architecture has a callee preserve, as bits by DWARF number.
#[inline]
pub(crate) fn preserved(arch: Arch) -> u64 {
    const fn span(first: u16, last: u16) -> u64 {
        (2 << last) - (1 << first)
    }
    match arch {
        Arch::X86_64 => 1 << x86_64::RBX | 1 << x86_64::RBP | span(x86_64::R12, x86_64::R15),
        Arch::X86 => 1 << x86::EBX | span(x86::EBP, x86::EDI),
        Arch::Aarch64 => span(aarch64::X19, aarch64::X29),
        Arch::Arm => span(arm::R4, arm::R11),
        Arch::Riscv64 => {
            use riscv64::{GP, S0, S1, S2, S11, TP};
            span(GP, TP) | span(S0, S1) | span(S2, S11)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_numbers_are_gimlis() {
        type Name = fn(gimli::Register) -> Option<&'static str>;
        let all: [(_, Name); 4] = [
            (&x86_64::IN_ORDER[..16], gimli::X86_64::register_name),
            (&x86::IN_ORDER[..8], gimli::X86::register_name),
            (aarch64::IN_ORDER, gimli::AArch64::register_name),
            (&arm::IN_ORDER[..13], gimli::Arm::register_name),
        ];
        for (names, theirs) in all {
            for (number, name) in (0..).zip(names) {
                assert!(
                    theirs(gimli::Register(number))
                        .unwrap()
                        .eq_ignore_ascii_case(name)
                );
            }
        }
        for (number, name) in (0..).zip(riscv64::IN_ORDER) {
            let theirs = gimli::RiscV::name_to_register(&name.to_ascii_lowercase());
            assert_eq!(theirs, Some(gimli::Register(number)));
        }
    }
}
