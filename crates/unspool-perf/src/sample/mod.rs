//! One sample, with its stack.

mod detached;
mod stack;

use std::fmt;
use std::ops::RangeInclusive;

use unspool::{AddressSpace, End, Frame, Method, Registers, Snapshot};

pub use self::detached::DetachedSample;
pub(crate) use self::stack::Stack;
use crate::state::image::Image;
use crate::state::interpreted::Interpreted;
use crate::wire::Mode;
use crate::{Event, Kernel, Location, Region};

/// One sample and its unwound stack. It borrows the record and the state of its process.
#[derive(Clone, Copy)]
pub struct Sample<'a> {
    pub(crate) record: &'a [u8],
    pub(crate) stack: &'a Stack,
    pub(crate) event: &'a Event,
    pub(crate) period: u64,
    pub(crate) comm: &'a [u8],
    pub(crate) process_comm: &'a [u8],
    pub(crate) image: &'a Image,
    pub(crate) kernel: &'a Kernel,
    pub(crate) interpreted: &'a Interpreted,
    pub(crate) after_loss: bool,
}

impl<'a> Sample<'a> {
    /// The process, or -1 if it is not known.
    #[inline]
    pub fn pid(&self) -> i32 {
        self.stack.fields.pid
    }

    /// The thread, or -1 if it is not known.
    #[inline]
    pub fn tid(&self) -> i32 {
        self.stack.fields.tid
    }

    /// The processor, if it was recorded.
    #[inline]
    pub fn cpu(&self) -> Option<u32> {
        self.stack.fields.cpu
    }

    /// The time in nanoseconds, if it was recorded.
    #[inline]
    pub fn time(&self) -> Option<u64> {
        self.stack.fields.time
    }

    /// How many events the sample stands for.
    #[inline]
    pub fn period(&self) -> u64 {
        self.period
    }

    /// The sample, if its time is in one of these ranges, which must not overlap. A
    /// [sleep](crate::Session::with_off_cpu) lasts from its time on, and keeps the part of its period that falls in them.
    pub fn within(&self, times: &[RangeInclusive<u64>]) -> Option<Self> {
        let (start, length) = (self.time()?, self.stack.slept.max(1));
        let last = start.saturating_add(length - 1);
        let overlaps = times.iter().filter_map(|range| {
            let overlap = last
                .min(*range.end())
                .checked_sub(start.max(*range.start()));
            Some(u128::from(overlap?) + 1)
        });
        let inside = overlaps.sum::<u128>().min(length.into());
        (inside != 0).then(|| Self {
            period: (u128::from(self.period) * inside / u128::from(length)) as u64,
            ..*self
        })
    }

    /// The event that was counted.
    #[inline]
    pub fn event(&self) -> &'a Event {
        self.event
    }

    /// The thread's name. If no record gave one it is `:TID`, as in perf.
    #[inline]
    pub fn comm(&self) -> &'a [u8] {
        self.comm
    }

    /// The name of the process, which is that of its main thread. If that is not known, it is this thread's.
    #[inline]
    pub fn process_comm(&self) -> &'a [u8] {
        self.process_comm
    }

    /// Whether records were lost before this one. They may have held mappings that it needs.
    #[inline]
    pub fn after_loss(&self) -> bool {
        self.after_loss
    }

    /// The runtime address that the event was charged to, if it was recorded.
    #[inline]
    pub fn ip(&self) -> Option<u64> {
        self.stack.fields.ip
    }

    /// The whole stack from the sampled frame outwards: the kernel's frames, then the user's.
    #[inline]
    pub fn frames(&self) -> &'a [Frame] {
        &self.stack.frames
    }

    /// The first of the [`frames`](Self::frames), as the kernel recorded them.
    #[inline]
    pub fn kernel_frames(&self) -> &'a [Frame] {
        &self.stack.frames[..self.stack.kernel_depth]
    }

    /// The rest of the [`frames`](Self::frames).
    #[inline]
    pub fn user_frames(&self) -> &'a [Frame] {
        &self.stack.frames[self.stack.kernel_depth..]
    }

    /// Why the user frames go no further. It is [`End::NoUserStack`] for every sample that has no
    /// registers and stack to walk, such as one whose whole chain the kernel recorded. A sample that
    /// unspool unwound before it was stored has the end of that walk.
    #[inline]
    pub fn end(&self) -> End {
        self.stack.end
    }

    /// The address that the [`end`](Self::end) concerns, or 0 if there was no walk.
    #[inline]
    pub fn end_address(&self) -> u64 {
        self.stack.end_address
    }

    /// Each frame, with what lies at its [lookup address](Frame::lookup_address).
    pub fn locations(&self) -> impl ExactSizeIterator<Item = (Frame, Location<'a>)> + use<'a> {
        let sample = *self;
        let mut locator = sample.image.locator();
        sample.frames().iter().enumerate().map(
            #[inline(always)]
            move |(depth, &frame)| {
                let (address, is_kernel) =
                    (frame.lookup_address(), depth < sample.stack.kernel_depth);
                match is_kernel || frame.method() == Method::Interpreted {
                    true => (frame, sample.locate_outside_image(address, is_kernel)),
                    false => (frame, locator.locate(address)),
                }
            },
        )
    }

    fn locate_outside_image(&self, address: u64, is_kernel: bool) -> Location<'a> {
        match is_kernel {
            true if self.stack.fields.mode == Mode::Foreign => Location::unknown(address),
            true => self.kernel.locate(address),
            false => self.locate(address),
        }
    }

    /// What lay at a runtime address of the process or the kernel when the sample was taken.
    pub fn locate(&self, address: u64) -> Location<'a> {
        let interpreted = self.interpreted.locate(address);
        let location = interpreted.unwrap_or_else(|| self.image.locator().locate(address));
        let is_frame = || {
            self.kernel_frames()
                .iter()
                .any(|frame| frame.address() == address)
        };
        match location.region {
            Region::Unknown if self.kernel.holds(address) || is_frame() => {
                self.kernel.locate(address)
            }
            _ => location,
        }
    }

    /// The code from a runtime address of the process or the kernel onwards, out of its binary or out of
    /// kcore. It is empty where neither has it.
    pub fn code(&self, address: u64) -> &'a [u8] {
        self.image
            .code(address)
            .unwrap_or_else(|| self.kernel.code(address))
    }

    /// The user registers, if they were recorded and we can unwind their architecture.
    #[inline]
    pub fn registers(&self) -> Option<&'a Registers> {
        self.stack.registers.as_ref()
    }

    /// The copy of the user stack, for a sample that has [`registers`](Self::registers).
    #[inline]
    pub fn snapshot(&self) -> Option<Snapshot<'a>> {
        self.stack.snapshot(self.record)
    }

    /// The executable memory of the process when the sample was taken.
    #[inline]
    pub fn address_space(&self) -> &'a AddressSpace {
        self.image.space()
    }

    /// What is known of the kernel.
    #[inline]
    pub fn kernel(&self) -> &'a Kernel {
        self.kernel
    }

    /// The raw record, for the fields that have no method here.
    #[inline]
    pub fn record(&self) -> &'a [u8] {
        self.record
    }
}

impl fmt::Debug for Sample<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sample")
            .field("tid", &self.tid())
            .field("time", &self.time())
            .field("frames", &self.frames())
            .field("end", &self.end())
            .finish_non_exhaustive()
    }
}
