//! The steps that have led to a valid caller, and so may be taken again [without a probe](super::stack).
//!
//! A step is identified by its code address and its *reach*: the distance from sp to the return address. A wrong step can
//! find a stale but valid return address by chance, so two rules keep it from being recorded:
//!
//! - A step by an offset from sp that has once failed is never recorded. Wrong CFI nearly always fails some time.
//! - For a step through a frame pointer, only the first reach at an address is recorded, and only if its walk ends well.
//!   So a frame whose size varies, as by `alloca`, is usually probed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};

use unspool::internal::Step;

use super::cache::K;

/// The reaches, with one place to every 8 bytes of code. That of a step that has failed is odd.
static REACHES: [AtomicU16; 1 << 15] = [const { AtomicU16::new(0) }; 1 << 15];
/// The steps through a pointer again, as those are slow to prove. Each word holds two: 16 bits of a hash, and the reach.
static POINTERS: [AtomicU64; 1 << 13] = [const { AtomicU64::new(0) }; 1 << 13];

#[inline(always)]
fn place(address: u64) -> &'static AtomicU16 {
    &REACHES[(address / 8) as usize % REACHES.len()]
}

/// The word of [`POINTERS`] for an address, the address's hash, and the reach that goes with that.
fn pointer_at(address: u64) -> (&'static AtomicU64, u16, Option<u16>) {
    let hash = address.wrapping_mul(K);
    let (word, tag) = (&POINTERS[(hash >> 51) as usize], (hash >> 32) as u16 | 1);
    let pair = word.load(Relaxed);
    let entry = [pair, pair >> 32]
        .into_iter()
        .find(|entry| (entry >> 16) as u16 == tag);
    (word, tag, entry.map(|entry| entry as u16))
}

#[inline(always)]
pub(super) fn reach(address: u64) -> u16 {
    place(address).load(Relaxed)
}

/// Whether a step is proven, unless another has taken its place.
#[inline(always)]
pub(super) fn is_at_hand(step: Step) -> bool {
    u64::from(reach(step.address)) == step.reach()
}

#[inline(always)]
pub(super) fn contains(step: Step) -> bool {
    is_at_hand(step) || step.is_by_pointer() && restore(step)
}

#[cold]
fn restore(step: Step) -> bool {
    let reach = pointer_at(step.address)
        .2
        .filter(|&reach| u64::from(reach) == step.reach());
    reach
        .inspect(|&reach| place(step.address).store(reach, Relaxed))
        .is_some()
}

#[cold]
pub(super) fn insert(step: Step) {
    let Ok(new) = u16::try_from(step.reach()) else {
        return;
    };
    if !step.is_by_pointer() && reach(step.address) != new | 1 {
        place(step.address).store(new, Relaxed);
    } else if let (true, (word, tag, None)) = (step.is_by_pointer(), pointer_at(step.address)) {
        word.store(
            word.load(Relaxed) << 32 | u64::from(tag) << 16 | u64::from(new),
            Relaxed,
        );
    }
}

/// Notes that a step from sp has led to no caller.
#[cold]
pub(super) fn refute(step: Step) {
    place(step.address).store(step.reach() as u16 | 1, Relaxed);
}
