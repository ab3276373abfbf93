//! The walk. The fast path applies packed rules while it can. Any other frame takes a full step, which applies a
//! complete rule to every register.

mod apply;
mod counters;
pub(crate) mod explain;
pub(crate) mod fast;
mod frame_pointer;
pub(crate) mod in_place;
pub(crate) mod memo;
mod other_stack;
mod step;
mod wild_call;

use crate::module::{Places, Wanted};
use crate::{AddressSpace, CodeAddress, End, Frame, Memory, Method, Registers};
pub use counters::Counters;
use explain::Observer;
use fast::{FastPath, Origin, Reached};
use memo::Memo;
use other_stack::Cycles;

/// Why and where a walk stopped.
#[derive(Clone, Copy)]
pub(crate) struct Stop<'a> {
    pub end: End,
    pub address: u64,
    pub wanted: Option<Wanted<'a>>,
}

impl<'a> Stop<'a> {
    fn wanting(wanted: Wanted<'a>, address: u64) -> Self {
        Self {
            wanted: Some(wanted),
            ..Self::new(End::ModuleMissing, address)
        }
    }

    #[inline]
    pub fn new(end: End, address: u64) -> Self {
        Self {
            end,
            address,
            wanted: None,
        }
    }
}

/// A copy of the registers after [`strip_signature`].
pub(crate) fn without_signature(space: &AddressSpace, start: &Registers, memo: &Memo) -> Registers {
    let mut registers = start.clone();
    strip_signature(space, &mut registers, memo);
    registers
}

/// Chooses the pointer authentication mask, and strips the authentication code and ARM's Thumb bit from the pc.
pub(crate) fn strip_signature(space: &AddressSpace, registers: &mut Registers, memo: &Memo) {
    /// The narrowest addresses in use: those of Android's kernels.
    const MIN_ADDRESS_BITS: u32 = 39;
    let pc = registers.pc() & !registers.arch().facts().state_bits;
    if registers.signing() == (true, false) {
        // The code occupies the bits above the kernel's virtual address size, which no mapping has set.
        let bits =
            (u64::BITS - space.end().saturating_sub(1).leading_zeros()).max(MIN_ADDRESS_BITS);
        registers.set_pointer_auth_mask(
            memo.pointer_auth_mask
                .unwrap_or(u64::MAX.unbounded_shl(bits)),
        );
    }
    // A return that fails authentication leaves a signed pc. A pc that is unmapped even when stripped stays as it is.
    let stripped = pc & registers.address_bits();
    registers.set_pc(if stripped == pc || space.lookup(stripped).is_some() {
        stripped
    } else {
        pc
    });
}

/// A walk in progress.
pub(crate) struct Walk<'a, 'w> {
    pub space: &'a dyn Places,
    pub memory: &'w dyn Memory,
    pub memo: &'w mut Memo,
    pub observer: Option<&'w mut dyn Observer>,
    /// The current frame's registers. A return address keeps its state bits.
    pub registers: Registers,
    /// Whether the pc is the running instruction, and not a return address.
    pub exact: bool,
    /// The fast path has run, and it tracks only sp and fp. A restart with full steps could recover other registers.
    pub partial: bool,
    /// A signal frame or a switch has led to another stack.
    pub switched: bool,
    /// The memory is more than a snapshot of one stack.
    pub has_all_memory: bool,
    /// How the current frame was found.
    pub method: Method,
    pub cycles: Cycles,
}

impl<'a, 'w> Walk<'a, 'w> {
    pub fn new(
        space: &'a AddressSpace,
        start: &Registers,
        memory: &'w dyn Memory,
        memo: &'w mut Memo,
    ) -> Self {
        Self::over(space, without_signature(space, start, memo), memory, memo)
    }

    /// The same for `registers` that are [`without_signature`] already.
    #[inline]
    pub fn over(
        space: &'a dyn Places,
        registers: Registers,
        memory: &'w dyn Memory,
        memo: &'w mut Memo,
    ) -> Self {
        Self {
            space,
            memory,
            registers,
            memo,
            observer: None,
            exact: true,
            partial: false,
            switched: false,
            has_all_memory: false,
            method: Method::Sampled,
            cycles: Cycles::NONE,
        }
    }

    /// Walks with full steps only. Gives the number of frames.
    pub fn plain(mut self, frames: &mut [Frame]) -> (usize, Stop<'a>) {
        frames[0] = self.frame(Method::Sampled);
        let mut count = 1;
        loop {
            if let Err(stop) = self.push(frames, &mut count) {
                return (count, stop);
            }
        }
    }

    /// Continues from where the fast path stopped, and returns to it after each full step.
    pub fn resume(
        mut self,
        fast: &mut FastPath,
        origin: Origin<'_>,
        frames: &mut [Frame],
        mut reached: Reached,
    ) -> (usize, Stop<'a>) {
        let start = self.registers.clone();
        let mut count = 1;
        // Up to this many frames, every register is tracked.
        let mut tracked = 0;
        let stop = 'walk: loop {
            if reached.count > 1 {
                let origin = Origin {
                    registers: &self.registers,
                    ..origin
                };
                self.registers =
                    origin.registers_at(&frames[count - 1..][..reached.count], reached.address);
                (self.exact, self.partial) = (false, true);
                count += reached.count - 1;
            }
            loop {
                match self.push(frames, &mut count) {
                    Ok(()) if count > tracked && self.is_on_first_stack() => {
                        break;
                    }
                    Ok(()) => {}
                    Err(stop) if stop.end == End::RegisterMissing && self.partial => {
                        tracked = if tracked == 0 { count } else { usize::MAX };
                        count = 1;
                        self.registers.clone_from(&start);
                        (self.exact, self.partial, self.switched) = (true, false, false);
                        self.cycles = Cycles::NONE;
                    }
                    Err(stop) => break 'walk stop,
                }
            }
            let origin = Origin {
                registers: &self.registers,
                ..origin
            };
            reached = fast.resume(self.memo, &origin, &mut frames[count - 1..]);
            if let Some(end) = reached.end {
                count += reached.count - 1;
                break Stop::new(end, reached.address);
            }
        };
        (count, stop)
    }

    /// Takes one full step, and adds the caller to the frames.
    pub fn push(&mut self, frames: &mut [Frame], count: &mut usize) -> Result<(), Stop<'a>> {
        let (last, here) = (frames[*count - 1], self.stop(End::DepthLimit));
        self.method = last.method();
        if let Some(observer) = &mut self.observer {
            observer.begin(last);
        }
        let method = self.step_across(&frames[..*count])?;
        let frame = self.frame(method);
        if self.cycles.is_closed_by(&frame, &frames[..*count]) {
            return Err(Stop {
                end: End::NoProgress,
                ..here
            });
        }
        *frames.get_mut(*count).ok_or(here)? = frame;
        *count += 1;
        Ok(())
    }

    /// Whether sp has only risen, on the stack where the walk began. Packed rules rely on that.
    #[inline]
    pub fn is_on_first_stack(&self) -> bool {
        !self.switched && !self.cycles.has_fallen()
    }

    /// One full step from the last of the `frames`, also across a runtime's switch of stacks.
    fn step_across(&mut self, frames: &[Frame]) -> Result<Method, Stop<'a>> {
        match self.step() {
            // The link to the other stack may be in a register that the fast path did not track.
            Err(stop) if stop.end == End::StackSwitch && self.has_all_memory && self.partial => {
                Err(self.stop(End::RegisterMissing))
            }
            Err(stop) if stop.end == End::StackSwitch => self.cross(frames).ok_or(stop),
            stepped => stepped,
        }
    }

    #[inline]
    fn address(&self) -> CodeAddress {
        let pc = self.registers.pc();
        if self.exact {
            CodeAddress::Exact(pc)
        } else {
            CodeAddress::Return(pc)
        }
    }

    #[inline]
    pub fn frame(&self, method: Method) -> Frame {
        let address = self.registers.pc() & !self.registers.arch().facts().state_bits;
        Frame::at(self.address().at(address), self.registers.sp(), method)
    }

    /// A stop at the current frame.
    fn stop(&self, end: End) -> Stop<'a> {
        Stop::new(end, self.frame(Method::Sampled).address)
    }
}
