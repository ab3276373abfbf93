//! The packed rules that unwinders have found in one binary, so that each thread need not find them again.
//!
//! An entry is written once and never replaced, so no reader can see half of one, and nothing waits. The unwinder
//! that came first writes nothing until there is a second: a profiler with one never touches this memory.

use alloc::alloc::{Layout, alloc_zeroed};
use alloc::boxed::Box;
use core::ptr::slice_from_raw_parts_mut;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::rule::Packed;
use crate::support::slots;
use crate::{CodeAddress, Options};

/// The table has a byte for so many of code, within these bounds. Less code gets none.
const CODE_PER_BYTE: usize = 8;
const SIZES: core::ops::RangeInclusive<usize> = 2 << 10..=256 << 10;

/// Keys that no address has.
const FREE: u64 = 0;
const BEING_WRITTEN: u64 = 1;
/// In place of a [`Learner`]'s id.
const MANY: u64 = u64::MAX;

/// Keys and rules.
type Bucket = [(AtomicU64, AtomicU64); 4];

#[derive(Default)]
pub(crate) struct Learnt {
    /// Even buckets are for return addresses. Sampled pcs, which are far more numerous, can fill only the odd ones.
    buckets: Box<[Bucket]>,
    /// The one learner so far, or [`MANY`]. Zero before the first.
    learner: AtomicU64,
}

/// An unwinder's id, and those of its options that affect a rule.
#[derive(Clone, Copy)]
pub(crate) struct Learner {
    id: u64,
    options: u64,
}

impl Learner {
    pub fn new(options: &Options) -> Self {
        static IDS: crate::support::id::Counter = crate::support::id::Counter::new();
        Self {
            id: IDS.next(),
            options: u64::from(options.code_analysis) << 1 | u64::from(options.frame_pointers),
        }
    }
}

/// Where the rule of one address is or would be.
pub(crate) struct Slot<'a> {
    bucket: &'a Bucket,
    key: u64,
}

impl Learnt {
    /// For a binary with so many bytes of code.
    pub fn new(code: usize) -> Self {
        let bytes = Some((code / CODE_PER_BYTE).min(*SIZES.end())).filter(|it| SIZES.contains(it));
        let buckets = bytes.map(slots::count::<Bucket>).and_then(|count| {
            // SAFETY: the size is not zero, zeros are a valid bucket, and the box is given its own layout.
            unsafe {
                // Unlike a loop that writes zeros, this leaves the pages of a large table unmapped.
                let first = alloc_zeroed(Layout::array::<Bucket>(count).ok()?).cast::<Bucket>();
                (!first.is_null()).then(|| Box::from_raw(slice_from_raw_parts_mut(first, count)))
            }
        });
        Self {
            buckets: buckets.unwrap_or_default(),
            ..Self::default()
        }
    }

    /// The slot of a module address, unless this learner is the only one.
    #[inline]
    pub fn slot(&self, learner: Learner, address: CodeAddress) -> Option<Slot<'_>> {
        match self.learner.load(Relaxed) {
            MANY => {}
            only if only == learner.id => return None,
            0 => {
                self.learner.store(learner.id, Relaxed);
                return None;
            }
            _ => self.learner.store(MANY, Relaxed),
        }
        let key = address.address().checked_mul(8)? | 4 | learner.options;
        let index = slots::index(key, self.buckets.len()) & !1 | usize::from(address.is_exact());
        let bucket = self.buckets.get(index)?;
        Some(Slot { bucket, key })
    }
}

impl Slot<'_> {
    #[inline]
    pub fn get(&self) -> Option<Packed> {
        let mut entries = self.bucket.iter();
        let (_, rule) = entries.find(|(key, _)| key.load(Acquire) == self.key)?;
        Some(Packed::from_bits(rule.load(Relaxed)))
    }

    /// Keeps a rule, if there is room. One that is there already can differ only in the checks that it has passed.
    pub fn set(&self, rule: Packed) {
        for (key, kept) in self.bucket {
            let found = key.load(Relaxed);
            if found == self.key {
                return kept.store(rule.bits(), Relaxed);
            }
            if found == FREE
                && key
                    .compare_exchange(FREE, BEING_WRITTEN, Relaxed, Relaxed)
                    .is_ok()
            {
                kept.store(rule.bits(), Relaxed);
                return key.store(self.key, Release);
            }
        }
    }
}
