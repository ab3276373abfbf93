//! Rules from Go's own table, which gives the size of the frame at every instruction.
//!
//! Go has no callee-saved registers, so that size is all there is to know. The return address is
//! where the call left it, or with a link register at the bottom of the frame.

mod table;

pub use table::{GoFunction, GoTable};

use super::{Coverage, Image, Row, Scratch, Source, Validity};
use crate::arch::Facts;
use crate::rule::{Cfa, Columns, EnteredBy, Recover, Rule};
use crate::{Arch, CodeAddress, End};
use table::Version;

/// `FuncFlagTopFrame` and `FuncFlagSPWrite`.
const IS_TOP: u8 = 1;
const WRITES_SP: u8 = 2;

impl Source for GoTable {
    fn function(&self, _: Image<'_>, address: u64) -> Coverage {
        let all = self.range();
        match self.function_at(address) {
            Some(function) => Coverage::Function(function.range()),
            None if address < all.start => Coverage::Gap(0..all.start),
            None if address >= all.end => Coverage::Gap(all.end..u64::MAX),
            None => Coverage::Gap(address..address + 1),
        }
    }

    fn row<R: Columns>(
        &self,
        image: Image<'_>,
        _: &mut Scratch,
        address: CodeAddress,
    ) -> Option<Row<R>> {
        let (arch, instruction) = (image.arch(), image.instruction(address));
        let function = self.function_at(instruction)?;
        // Go's linker also lists the C functions that it links, with no sizes of frames.
        let (delta, range) = function.sp_delta(instruction)?;
        // What a signal handler returns to. It is known by its code, as the C library's is.
        let name = function.name();
        if name.starts_with(b"runtime.sigreturn") {
            return None;
        }
        let rule = match self.end_at(function.flags(), name) {
            Some(end) => Err(end),
            None => rule(arch, name, delta).ok_or(End::NoUnwindInfo),
        };
        Some(Row {
            rule: rule.map(|rule| R::from_rule(rule, arch.facts())),
            range,
            function: function.range(),
            validity: Validity::Everywhere,
            return_column: None,
        })
    }
}

impl GoTable {
    /// Why a walk goes no further than a function, if it does not.
    fn end_at(&self, flags: u8, name: &[u8]) -> Option<End> {
        match name.strip_prefix(b"runtime.") {
            // Go's own walks stop at its signal handler. Ours go on through the kernel's frame.
            Some(b"sigtramp") => None,
            _ if flags & IS_TOP != 0 => Some(End::Root),
            _ if flags & WRITES_SP != 0 => Some(End::StackSwitch),
            // The flags came with Go 1.17, whose table has the same form as that of 1.16.
            _ if self.version() > Version::Go116 => None,
            Some(b"goexit" | b"mstart" | b"rt0_go") => Some(End::Root),
            Some(
                b"systemstack" | b"mcall" | b"morestack" | b"gogo" | b"jmpdefer" | b"clone"
                | b"asmcgocall" | b"cgocallback" | b"nanotime1" | b"walltime1"
                | b"callCgoSigaction" | b"callCgoMmap" | b"callCgoMunmap" | b"sigfwd",
            ) => Some(End::StackSwitch),
            _ => None,
        }
    }
}

/// The register in which Go code keeps the running goroutine. On x86-64 it does since Go 1.17.
pub(crate) fn goroutine_register(arch: Arch) -> Option<u8> {
    match arch {
        Arch::X86_64 => Some(14),
        Arch::Aarch64 => Some(28),
        _ => None,
    }
}

/// The rule where sp is `delta` below its value at the function's entry.
fn rule(arch: Arch, name: &[u8], delta: i32) -> Option<Rule> {
    let facts = arch.facts();
    let mut rule = frame_rule(facts, delta)?;
    if let Some(register) = goroutine_register(arch) {
        rule.registers[usize::from(register)] = Recover::Same;
    }
    // To preempt a goroutine or to turn a fault into a panic, the signal handler makes it look as if
    // the interrupted instruction had called one of these (`pushCall`). With a link register, it
    // first pushes that, in a slot that keeps sp aligned.
    if let Some(b"asyncPreempt" | b"sigpanic0" | b"sigpanic") = name.strip_prefix(b"runtime.") {
        rule.entered_by = EnteredBy::Signal;
        if let Some(lr) = facts.lr {
            let slot = if arch == Arch::Aarch64 {
                16
            } else {
                facts.word
            };
            rule.registers[usize::from(lr)] = Recover::AtCfa(0);
            rule.registers[usize::from(facts.sp)] = Recover::CfaPlus(slot.into());
        }
    }
    Some(rule)
}

fn frame_rule(facts: &Facts, delta: i32) -> Option<Rule> {
    // It is negative after `asyncPreempt` has popped the handler's slot too.
    let offset = delta
        .checked_add(facts.entry_cfa())
        .filter(|_| delta >= 0)?;
    let mut rule = Rule::at_entry(facts);
    rule.cfa = Cfa::Register {
        register: facts.sp,
        offset,
    };
    if facts.lr.is_some() && delta > 0 {
        rule.return_address = Recover::AtCfa(-delta);
    }
    rule.registers.fill(Recover::Undefined);
    rule.registers[usize::from(facts.sp)] = Recover::Same;
    Some(rule)
}
