//! The last trace on each recently sampled stack.
//!
//! A thread's next sample mostly repeats the outer frames of its last. A walk that reaches one of
//! them checks the rest slot by slot, with loads that do not wait for each other.

use alloc::boxed::Box;
use alloc::vec;
use core::mem;

use super::windows::Context;
use crate::{Frame, slots};

/// How many stacks are remembered, and the most memory that their frames may take.
const STACKS: usize = 8;
const BUDGET: usize = 3 << 18;
/// Stack pointers that agree above this bit are taken for one thread's.
const STACK_BITS: u32 = 20;

/// What is known of the frames in a buffer.
#[derive(Clone, Copy, Default)]
struct Label {
    context: Context,
    /// The bits of a return address that were kept.
    address_bits: u64,
    count: usize,
    /// Whether the last frame is a root.
    complete: bool,
}

#[derive(Clone)]
struct Stack {
    label: Label,
    frames: Box<[Frame]>,
}

/// An earlier trace.
#[derive(Clone, Copy)]
pub(super) struct Prediction<'a> {
    pub frames: &'a [Frame],
    /// Whether a packed rule says that the last frame is a root.
    pub complete: bool,
}

/// The buffers change places with the unwinder's own, so no trace is copied to be remembered.
pub(super) struct History {
    /// A power of two of them.
    stacks: Box<[Stack]>,
    /// Which stack the current walk is on.
    current: usize,
    /// The label of the unwinder's own buffer.
    label: Label,
}

impl History {
    pub fn new(frames: &[Frame]) -> Self {
        let count = 1 << (BUDGET / size_of_val(frames)).clamp(1, STACKS).ilog2();
        let stack = Stack {
            label: Label::default(),
            frames: frames.into(),
        };
        Self {
            stacks: vec![stack; count].into(),
            current: 0,
            label: Label::default(),
        }
    }

    /// Files the last walk's `frames`, and leaves a free buffer there for a walk from `sp`.
    #[inline]
    pub fn begin(
        &mut self,
        context: Context,
        address_bits: u64,
        sp: u64,
        frames: &mut Box<[Frame]>,
    ) {
        let last = &mut self.stacks[self.current];
        mem::swap(&mut last.frames, frames);
        last.label = self.label;
        self.label = Label {
            context,
            address_bits,
            count: 0,
            complete: false,
        };
        let stack = (sp >> STACK_BITS).wrapping_add(context.mixed());
        self.current = slots::index::<STACKS>(stack) & (self.stacks.len() - 1);
    }

    #[inline]
    pub fn finish(&mut self, count: usize, complete: bool) {
        (self.label.count, self.label.complete) = (count, complete);
    }

    /// The last trace on the current stack, if the same mappings were in force.
    #[inline]
    pub fn predicted(&self) -> Prediction<'_> {
        let Stack { label, frames } = &self.stacks[self.current];
        let same =
            label.context == self.label.context && label.address_bits == self.label.address_bits;
        Prediction {
            frames: &frames[..if same { label.count } else { 0 }],
            complete: label.complete,
        }
    }
}
