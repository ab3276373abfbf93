//! A walk that its caller advances, one frame at a time.

use core::fmt;

use crate::arch::register::x86_64::{RDI, RSI};
use crate::module::{Place, Wanted};
use crate::walk::{Stop, Walk};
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
    /// The unwinder's buffer, whose first `count` frames have been visited.
    frames: &'a mut [Frame],
    count: usize,
    registers: Registers,
    /// Every frame since the last one that had all its registers was in code of Windows' convention.
    is_windows: bool,
    /// Why the last step failed, if it did.
    stop: Option<Stop<'a>>,
}

impl Unwinder {
    /// A cursor at the instruction that these registers are about to run.
    pub fn cursor<'a>(
        &'a mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        memory: &'a dyn Memory,
    ) -> Cursor<'a> {
        let (walk, frames) = self.over_memory(space, registers, memory);
        Cursor::new(walk, frames)
    }

    /// A cursor in a frame that is making a call. The pc is its return address, and sp is as it will
    /// be after the return, as in a suspended fiber or in another cursor's [`registers`](Cursor::registers).
    pub fn cursor_at_return<'a>(
        &'a mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        memory: &'a dyn Memory,
    ) -> Cursor<'a> {
        let (mut walk, frames) = self.over_memory(space, registers, memory);
        walk.registers
            .set_pc(registers.pc() & walk.registers.address_bits());
        walk.exact = false;
        Cursor::new(walk, frames)
    }
}

impl<'a> Cursor<'a> {
    fn new(walk: Walk<'a, 'a>, frames: &'a mut [Frame]) -> Self {
        frames[0] = walk.frame(Method::Sampled);
        Self {
            registers: walk.registers.clone(),
            walk,
            frames,
            count: 1,
            is_windows: true,
            stop: None,
        }
    }

    /// The current frame.
    pub fn frame(&self) -> Frame {
        self.frames[self.count - 1]
    }

    /// The current frame's registers. In a frame that is making a call, they are the pc, sp, and
    /// those that the ABI has a callee preserve, as far as they could be recovered. In one that a
    /// signal interrupted, they are all that the kernel saved.
    pub fn registers(&self) -> &Registers {
        &self.registers
    }

    /// Moves to the caller, or stays and says why it cannot. If something is
    /// [`wanted`](Self::wanted), fill that and step again.
    pub fn step(&mut self) -> Result<Frame, End> {
        let callee = self.frame().code_address();
        if self.stop.is_none_or(|stop| stop.wanted.is_some()) {
            self.stop = self.walk.push(self.frames, &mut self.count).err();
        }
        if let Some(stop) = self.stop {
            return Err(stop.end);
        }
        let place = self.walk.space.place(self.registers.arch(), callee).ok();
        let convention = place.and_then(Place::site).map(|site| site.main.convention);
        self.is_windows =
            self.walk.exact || self.is_windows && convention == Some(CallingConvention::Windows);
        let all = &self.walk.registers;
        self.registers = all.of_frame(self.frame().code_address());
        if self.is_windows && all.arch() == Arch::X86_64 {
            for number in [RSI, RDI] {
                all.get(number)
                    .inspect(|&value| self.registers.set(number, value));
            }
        }
        Ok(self.frame())
    }

    /// As [`step`](Self::step), but calls `load` to [fill](ModuleHandle::fill) each part that is wanted.
    pub fn step_loading(
        &mut self,
        mut load: impl FnMut(&ModuleHandle, Part),
    ) -> Result<Frame, End> {
        loop {
            let stepped = self.step();
            let Some((handle, part)) = self.wanted() else {
                return stepped;
            };
            load(handle, part);
            if !handle.is_filled(part) {
                return stepped;
            }
        }
    }

    /// What the last step needed in order to go on.
    pub fn wanted(&self) -> Option<(&'a ModuleHandle, Part)> {
        self.stop?.wanted.map(|Wanted(handle, part)| (handle, part))
    }

    /// If the last step failed, the address that its [`End`] concerns.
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
