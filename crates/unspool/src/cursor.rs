//! A walk that its caller advances, one frame at a time.

use core::fmt;

use crate::arch::register::x86_64::{RDI, RSI};
use crate::module::{Place, Wanted};
use crate::rule::{Kind, Packed};
use crate::walk::fast::FastPath;
use crate::walk::{Stop, Walk, strip_signature};
use crate::{
    AddressSpace, Arch, CallingConvention, End, Frame, Memory, Method, ModuleHandle, Part,
    Registers, Unwinder,
};

/// One frame of a stack, with its registers, from which a walk goes on when told to.
///
/// It finds the frames that [`Unwinder::unwind_memory`] finds, and like it neither allocates nor
/// locks. To cross a frame in your own way, as an interpreter's, start another cursor at its caller.
///
/// ```
/// use unspool::register::x86_64::RBX;
/// use unspool::{AddressSpace, Arch, End, Module, Registers, Snapshot, Unwinder};
///
/// let code = vec![
///     0xe8, 1, 0, 0, 0, // 0: call 6
///     0xf4,             // 5: hlt
///     0x53,             // 6: push rbx
///     0x5b,             // 7: pop rbx
///     0xc3,             // 8: ret
/// ];
/// let mut space = AddressSpace::new();
/// space.map(0x1000..0x2000, 0, Module::builder(Arch::X86_64).code(0, code).entry_point(0).build().into());
/// let stack = [42, 0x1005].map(u64::to_le_bytes).concat();
/// let (memory, mut unwinder) = (Snapshot::new(0x7000, &stack), Unwinder::new());
///
/// let mut cursor = unwinder.cursor(&space, &Registers::new(Arch::X86_64, 0x1007, 0x7000), &memory);
/// # #[cfg(feature = "code-analysis")] {
/// assert_eq!(cursor.step().unwrap().address(), 0x1005);
/// assert_eq!(cursor.registers().get(RBX), Some(42));
/// assert_eq!(cursor.step(), Err(End::Root));
/// # }
/// ```
pub struct Cursor<'a> {
    walk: Walk<'a, 'a>,
    space: &'a AddressSpace,
    fast: Option<&'a mut FastPath>,
    /// The current frame's packed rule, once it has been looked up.
    rule: Packed,
    /// The unwinder's buffer, whose first `count` frames have been visited.
    frames: &'a mut [Frame],
    count: usize,
    /// Slots that the walk carries along, but that the ABI does not preserve into this frame. They are hidden between steps.
    hidden: u64,
    /// The first frame whose convention has not been looked at, if all since the last exact one may be Windows'.
    windows_from: Option<usize>,
    /// Why the last step failed, if it did.
    stop: Option<Stop<'a>>,
}

impl Unwinder {
    /// A cursor at the instruction that these registers are about to run.
    #[inline]
    pub fn cursor<'a>(
        &'a mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        memory: &'a dyn Memory,
    ) -> Cursor<'a> {
        Cursor::new(self, space, registers, memory, true)
    }

    /// A cursor in a frame that is making a call. The pc is its return address, and sp is as it will
    /// be after the return, as in a suspended fiber or in another cursor's [`registers`](Cursor::registers).
    #[inline]
    pub fn cursor_at_return<'a>(
        &'a mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        memory: &'a dyn Memory,
    ) -> Cursor<'a> {
        Cursor::new(self, space, registers, memory, false)
    }
}

impl<'a> Cursor<'a> {
    #[inline]
    fn new(
        unwinder: &'a mut Unwinder,
        space: &'a AddressSpace,
        registers: &Registers,
        memory: &'a dyn Memory,
        is_exact: bool,
    ) -> Self {
        let (memo, fast, frames) = unwinder.parts();
        let mut cursor = Self {
            walk: Walk::over(space, registers.clone(), memory, memo),
            space,
            fast,
            rule: Packed::UNCACHED,
            frames,
            count: 1,
            hidden: 0,
            windows_from: Some(0),
            stop: None,
        };
        let walk = &mut cursor.walk;
        strip_signature(space, &mut walk.registers, walk.memo);
        if !is_exact {
            (walk.registers).set_pc(registers.pc() & walk.registers.address_bits());
        }
        (walk.exact, walk.has_all_memory) = (is_exact, true);
        cursor.frames[0] = walk.frame(Method::Sampled);
        cursor
    }

    /// The current frame.
    #[inline]
    pub fn frame(&self) -> Frame {
        self.frames[self.count - 1]
    }

    /// The current frame's registers. In a frame that is making a call, they are the pc, sp, and
    /// those that the ABI has a callee preserve, as far as they could be recovered. In one that a
    /// signal interrupted, they are all that the kernel saved.
    #[inline]
    pub fn registers(&self) -> &Registers {
        &self.walk.registers
    }

    /// Moves to the caller, or stays and says why it cannot. If something is
    /// [`wanted`](Self::wanted), fill that and step again.
    #[inline]
    pub fn step(&mut self) -> Result<Frame, End> {
        self.advance();
        match &self.stop {
            Some(stop) => Err(stop.end),
            None => Ok(self.frame()),
        }
    }

    #[inline(never)]
    fn advance(&mut self) {
        if self.stop.is_some_and(|stop| stop.wanted.is_none()) {
            return;
        }
        self.walk.registers.reveal(self.hidden);
        if self.step_by_packed_rule().is_some() {
            self.stop = None;
        } else if !self.step_in_full() {
            self.walk.registers.hide_all_but(!self.hidden);
            return;
        }
        let kept = if self.walk.exact {
            self.windows_from = Some(self.count - 1);
            u64::MAX
        } else if self.windows_from.is_some() && self.keeps_rsi_and_rdi() {
            self.walk.registers.preserved() | 1 << RSI | 1 << RDI
        } else {
            self.walk.registers.preserved()
        };
        self.hidden = self.walk.registers.hide_all_but(kept);
    }

    #[inline(always)]
    fn step_by_packed_rule(&mut self) -> Option<()> {
        let (walk, fast) = (&mut self.walk, self.fast.as_mut()?);
        let [last, caller, ..] = &mut self.frames[self.count - 1..] else {
            return None;
        };
        walk.is_on_first_stack().then_some(())?;
        *caller = fast.step(walk, self.space, last, &mut self.rule)?;
        self.count += 1;
        Some(())
    }

    /// Returns whether it moved.
    #[inline(never)]
    fn step_in_full(&mut self) -> bool {
        let rule = core::mem::replace(&mut self.rule, Packed::UNCACHED);
        // A step that fails at the depth limit or in a circle has moved the registers already.
        let before = self.walk.registers.clone();
        self.stop = match rule.is(Kind::Root) {
            true => Some(Stop::new(End::Root, self.frame().address())),
            false => self.walk.push(self.frames, &mut self.count).err(),
        };
        if self.stop.is_some() {
            self.walk.registers = before;
        }
        self.stop.is_none()
    }

    /// Whether either is known, and every callee since the last exact frame has Windows' convention for x86-64.
    fn keeps_rsi_and_rdi(&mut self) -> bool {
        let registers = &self.walk.registers;
        if registers.arch() != Arch::X86_64 || registers.get(RSI).or(registers.get(RDI)).is_none() {
            return false;
        }
        let is_windows = |callee: &Frame| {
            let place = Place::of(self.space, Arch::X86_64, callee.code_address());
            let site = place.ok().and_then(Place::site);
            site.is_some_and(|site| site.main.convention == CallingConvention::Windows)
        };
        let callees = &self.frames[..self.count - 1];
        let all_are =
            (self.windows_from).is_some_and(|from| callees[from..].iter().all(is_windows));
        self.windows_from = all_are.then_some(callees.len());
        all_are
    }

    /// As [`step`](Self::step), but calls `load` to [fill](ModuleHandle::fill) each part that is wanted.
    pub fn step_loading(
        &mut self,
        mut load: impl FnMut(&ModuleHandle, Part),
    ) -> Result<Frame, End> {
        loop {
            let stepped = self.step();
            let (Err(_), Some((handle, part))) = (stepped, self.wanted()) else {
                return stepped;
            };
            load(handle, part);
            if !handle.is_filled(part) {
                return stepped;
            }
        }
    }

    /// What its steps have shown beyond the registers, for the C library, which makes a new cursor for each step.
    #[doc(hidden)]
    pub fn history(&self) -> u64 {
        u64::from(self.walk.switched) | u64::from(self.frame().method() == Method::Signal) << 1
    }

    /// Gives a new cursor the [`history`](Self::history) of the one that found its registers.
    #[doc(hidden)]
    pub fn resume(&mut self, history: u64) {
        self.walk.switched = history & 1 != 0;
        if history & 2 != 0 {
            self.frames[0] = self.walk.frame(Method::Signal);
        }
    }

    /// What the last step needed in order to go on.
    #[inline]
    pub fn wanted(&self) -> Option<(&'a ModuleHandle, Part)> {
        self.stop?.wanted.map(|Wanted(handle, part)| (handle, part))
    }

    /// If the last step failed, the address that its [`End`] concerns.
    #[inline]
    pub fn end_address(&self) -> Option<u64> {
        self.stop.map(|stop| stop.address)
    }
}

impl fmt::Debug for Cursor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cursor")
            .field("frame", &self.frame())
            .finish_non_exhaustive()
    }
}
