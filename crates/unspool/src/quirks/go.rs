//! Go: from a thread's system stack to the stack of the goroutine that it works for.
//!
//! A goroutine's stack is small, so the runtime runs C code, and its own deeper work, on the stack
//! of the thread. These assembly functions switch to it and wait to switch back:
//!
//! ```text
//! systemstack:  g.sched.sp = sp; sp = m.g0.sched.sp; call fn; sp = m.curg.sched.sp; ret
//! asmcgocall:   the same, but pushes g and the depth of its stack before the call
//! morestack:    g.sched = its caller's pc and sp; sp = m.g0.sched.sp; call newstack
//! nanotime1:    m.vdsoSP, m.vdsoPC = its caller's sp and pc; sp = m.g0.sched.sp; call the vdso
//! ```
//!
//! No table says where the old sp went, so without this a walk ends at them with `stack_switch`,
//! even in a core dump. `mcall` is left alone: it gives the goroutine up. The tests are
//! `a_go_core_goes_on_from_the_system_stack` and `gos_clock_has_its_callers`.
//!
//! The fields that are read here have kept their places from Go 1.16 to 1.26, but for those that are
//! searched. Each pointer is checked by one that points back, so another layout gives no caller.

use crate::rule::read_integer;
use crate::sources::go::{GoTable, goroutine_register};
use crate::{Arch, CodeAddress, Frame, Memory, Registers};

// The words of `runtime.g`, by index. From `SAVED_SP` on they are those of `g.sched`.
const STACK_LOW: u64 = 0;
const STACK_HIGH: u64 = 1;
const THREAD: u64 = 6;
const SAVED_SP: u64 = 7;
const SAVED_PC: u64 = 8;
const SAVED_G: u64 = 9;
/// The link register is here since Go 1.25. Before, this was a word that is zero, and it came next.
const SAVED_LR: u64 = 11;

/// The words of `runtime.m` among which `curg` is. The first is `g0`.
const THREAD_WORDS: u64 = 32;
/// `m.vdsoSP` and then `m.vdsoPC` lie beyond those, and within this many.
const VDSO_WORDS: u64 = 192;

/// The functions that call the vdso.
const VDSO_CALLERS: [&[u8]; 5] = [
    b"time.now",
    b"runtime.nanotime1",
    b"runtime.walltime",
    b"runtime.walltime1",
    b"runtime.vgetrandom1",
];

/// A walk that has come to a Go function that writes sp.
pub(crate) struct Switch<'a> {
    pub table: &'a GoTable,
    /// The module address of the instruction that is running.
    pub call: u64,
    /// What makes a module address a runtime address.
    pub bias: u64,
    pub registers: &'a Registers,
    pub memory: &'a dyn Memory,
    /// The frames so far, this one last.
    pub frames: &'a [Frame],
}

impl Switch<'_> {
    /// The registers of the function's caller, on the goroutine's stack.
    pub fn caller(&self) -> Option<Registers> {
        let arch = self.registers.arch();
        let (register, function) = (
            goroutine_register(arch)?,
            self.table.function_at(self.call)?,
        );
        if VDSO_CALLERS.contains(&function.name()) {
            return self.vdso_caller(register, function.sp_delta(self.call)?.0.try_into().ok()?);
        }
        // The others are only known to have finished the switch once they make their call.
        if let CodeAddress::Exact(_) = self.frames.last()?.code_address() {
            return None;
        }
        let goroutine = match function.name().strip_prefix(b"runtime.")? {
            b"asmcgocall" => self.pushed_goroutine()?,
            b"systemstack" => self.current_goroutine(register).filter(|&goroutine| {
                let pc = self.word(goroutine, SAVED_PC).unwrap_or(0);
                self.name_at(pc) == b"runtime.systemstack_switch"
            })?,
            b"morestack" if self.is_growing() => {
                return self.resumed(self.current_goroutine(register)?, register);
            }
            _ => return None,
        };
        // Its frame is on the goroutine's stack, and has the size that the table says.
        let sp = self.word(goroutine, SAVED_SP)?;
        let top = sp.checked_add(function.sp_delta(self.call)?.0.try_into().ok()?)?;
        let mut caller = match arch {
            Arch::X86_64 => Registers::new(arch, self.word(top, 0)?, top.checked_add(8)?),
            _ => Registers::new(arch, self.word(sp, 0)?, top),
        };
        caller.set_slot(register, Some(goroutine));
        Some(caller)
    }

    /// The caller that `m.vdsoSP` and `m.vdsoPC` name. `g` stays the same during such a call, so a pair that a signal
    /// handler has inherited is on another `g`'s stack, and is refused.
    fn vdso_caller(&self, register: u8, frame_size: u64) -> Option<Registers> {
        let (arch, goroutine) = (self.registers.arch(), self.registers.slot(register)?);
        let thread = self.word(goroutine, THREAD)?;
        let stack = self.word(goroutine, STACK_LOW)?..self.word(goroutine, STACK_HIGH)?;
        let return_address_depth = if arch == Arch::X86_64 { 8 } else { frame_size };
        let mut caller = (THREAD_WORDS..VDSO_WORDS).find_map(|index| {
            let sp = self.word(thread, index).filter(|sp| stack.contains(sp))?;
            let pc = self.word(thread, index + 1).filter(|&pc| pc != 0)?;
            (self.word(sp.checked_sub(return_address_depth)?, 0)? == pc)
                .then(|| Registers::new(arch, pc, sp))
        })?;
        caller.set_slot(register, Some(goroutine));
        Some(caller)
    }

    /// The goroutine that `asmcgocall` pushed. It pushes none if it was on the system stack already.
    fn pushed_goroutine(&self) -> Option<u64> {
        // The words above sp that hold it and the depth. Older releases leave room for Windows.
        let slots: &[(u64, u64)] = match self.registers.arch() {
            Arch::X86_64 => &[(1, 0), (6, 5)],
            _ => &[(0, 1)],
        };
        slots.iter().find_map(|&(goroutine, depth)| {
            let sp = self.registers.sp();
            let (goroutine, depth) = (self.word(sp, goroutine)?, self.word(sp, depth)?);
            let old_sp = self.word(goroutine, STACK_HIGH)?.checked_sub(depth)?;
            (self.is_saved(goroutine) && self.word(goroutine, SAVED_SP)? == old_sp)
                .then_some(goroutine)
        })
    }

    /// `m.curg`, of the thread on whose system stack the walk is.
    fn current_goroutine(&self, register: u8) -> Option<u64> {
        let thread = self.word(self.registers.slot(register)?, THREAD)?;
        let system = self.word(thread, 0)?;
        let stack = self.word(system, STACK_LOW)?..self.word(system, STACK_HIGH)?;
        if self.word(system, THREAD)? != thread || !stack.contains(&self.registers.sp()) {
            return None;
        }
        let mut fields = (1..THREAD_WORDS).filter_map(|index| self.word(thread, index));
        fields.find(|&field| {
            field != system && self.word(field, THREAD) == Some(thread) && self.is_saved(field)
        })
    }

    /// Whether this is a `g` whose `sched` holds a place on its own stack.
    fn is_saved(&self, goroutine: u64) -> bool {
        let word = |index| self.word(goroutine, index).unwrap_or(0);
        word(SAVED_G) == goroutine && (word(STACK_LOW)..word(STACK_HIGH)).contains(&word(SAVED_SP))
    }

    /// `newstack` also preempts. Once it has called the scheduler, `m.curg` may be another goroutine.
    fn is_growing(&self) -> bool {
        let callees = self.frames.iter().rev().skip(1);
        let mut names = callees.map(|frame| self.name_at(frame.lookup_address()));
        names.next() == Some(b"runtime.newstack") && names.all(|name| name != b"runtime.schedule")
    }

    /// The function that called `morestack` from its prologue.
    fn resumed(&self, goroutine: u64, register: u8) -> Option<Registers> {
        let (arch, word) = (self.registers.arch(), |index| self.word(goroutine, index));
        let mut caller = Registers::new(arch, word(SAVED_PC)?, word(SAVED_SP)?);
        caller.set_slot(register, Some(goroutine));
        if let Some(lr) = arch.facts().lr {
            let saved = word(SAVED_LR).filter(|&lr| lr != 0).or(word(SAVED_LR + 1));
            caller.set_slot(lr, saved);
        }
        Some(caller)
    }

    fn name_at(&self, runtime_address: u64) -> &[u8] {
        let function = self
            .table
            .function_at(runtime_address.wrapping_sub(self.bias));
        function.map_or(&[], |function| function.name())
    }

    fn word(&self, base: u64, index: u64) -> Option<u64> {
        read_integer(self.memory, base.checked_add(8 * index)?, 8)
    }
}
