//! Which lines of a snapshot its walk will read.
//!
//! A snapshot is new to the processor's cache, and a walk would wait for one line after another. But a sample
//! mostly has its return addresses where the last one with the same sp had them. If its sp is new, it still shares
//! its outer frames with the last sample on the same stack.

use alloc::boxed::Box;

use crate::Frame;
use crate::support::{prefetch, slots};

/// How many lines are fetched from the top of a snapshot whose sp is new.
const TOP_LINES: usize = 12;
/// Stack pointers that agree above this bit are taken for one thread's.
const STACK_BITS: u32 = 20;
const STACKS: usize = 32;
/// Lines are fetched so many at a time, which takes fewer instructions than an exact count.
const GROUP: usize = 4;

/// The innermost frames of one trace.
#[derive(Clone, Copy, Default)]
#[repr(C, align(128))]
struct Hint {
    /// The low bits of the sampled sp.
    sp: u32,
    count: u32,
    /// The distances from there to return addresses, in fours.
    slots: [[u16; GROUP]; 15],
}

impl Hint {
    #[inline(always)]
    fn groups(&self) -> &[[u16; GROUP]] {
        &self.slots[..(self.count as usize).div_ceil(GROUP).min(self.slots.len())]
    }
}

pub(super) struct Hints {
    by_sp: Box<[Hint]>,
    /// The last sampled sp on each stack.
    latest: [u64; STACKS],
}

impl Hints {
    pub fn new(bytes: usize) -> Self {
        Self {
            by_sp: slots::within(bytes, Hint::default()),
            latest: [0; STACKS],
        }
    }

    #[inline(always)]
    fn get(&self, sp: u64) -> Option<&Hint> {
        let hint = self.by_sp.get(slots::index(sp, self.by_sp.len()))?;
        (hint.sp == sp as u32).then_some(hint)
    }

    /// Starts loading lines of the snapshot that is at `bytes` and was copied from `sp`.
    #[inline(always)]
    pub fn prefetch(&self, sp: u64, bytes: *const u8) {
        let Some(hint) = self.get(sp) else {
            return self.prefetch_at_new_sp(sp, bytes);
        };
        for group in hint.groups() {
            group
                .iter()
                .for_each(|&slot| prefetch::line(bytes.wrapping_add(4 * usize::from(slot))));
        }
    }

    /// Whether that has fetched all that an earlier walk from this `sp` read.
    #[inline(always)]
    pub fn covers(&self, sp: u64) -> bool {
        self.get(sp)
            .is_some_and(|hint| hint.count as usize <= hint.slots.as_flattened().len())
    }

    #[inline(never)]
    fn prefetch_at_new_sp(&self, sp: u64, bytes: *const u8) {
        prefetch::lines::<TOP_LINES>(bytes);
        let earlier = self.latest[slots::index(sp >> STACK_BITS, STACKS)];
        let groups = self.get(earlier).map_or(&[][..], Hint::groups);
        let moved = earlier.wrapping_sub(sp) as isize;
        if moved.unsigned_abs() >> STACK_BITS == 0 {
            for &slot in groups.as_flattened() {
                prefetch::line(bytes.wrapping_offset((moved + 4 * slot as isize).max(0)));
            }
        }
    }

    /// Notes where a sample with this `sp` had its `callers`.
    #[inline(always)]
    pub fn note(&mut self, sp: u64, callers: &[Frame]) {
        self.latest[slots::index(sp >> STACK_BITS, STACKS)] = sp;
        if let Some(hint) = self.by_sp.get_mut(slots::index(sp, self.by_sp.len()))
            && (hint.sp, hint.count) != (sp as u32, callers.len() as u32)
        {
            (hint.sp, hint.count) = (sp as u32, callers.len() as u32);
            if let Some(last) = hint.slots.get_mut(callers.len() / GROUP) {
                *last = [0; GROUP];
            }
            for (slot, frame) in hint.slots.as_flattened_mut().iter_mut().zip(callers) {
                // The byte under a frame's sp is in the return address, or near it.
                *slot = (frame.sp.wrapping_add(!sp) / 4) as u16;
            }
        }
    }
}
