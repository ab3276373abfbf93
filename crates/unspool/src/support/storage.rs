//! Where the scratch memory of a lookup lives: on the heap, or in bytes that were given, for a walk
//! that may not call the allocator even once.

use alloc::vec::Vec;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

/// A source of [`FixedVec`]s.
pub(crate) enum Storage {
    Heap,
    /// The bytes that are still free.
    Given(&'static mut [MaybeUninit<u8>]),
}

impl Storage {
    /// An empty vector. Its memory is not touched until it is filled, so a large one costs nothing until then.
    ///
    /// It panics if too few bytes were given. A test makes sure that `Stepper::STORAGE` is enough.
    pub fn vec<T>(&mut self, capacity: usize) -> FixedVec<T> {
        let (start, heap_capacity) = match self {
            Self::Heap => {
                let mut vec = ManuallyDrop::new(Vec::<T>::with_capacity(capacity));
                (vec.as_mut_ptr(), vec.capacity())
            }
            Self::Given(free) => {
                let padding = free.as_ptr().addr().wrapping_neg() % align_of::<T>();
                let (taken, rest) =
                    core::mem::take(free)[padding..].split_at_mut(capacity * size_of::<T>());
                *free = rest;
                (taken.as_mut_ptr().cast(), 0)
            }
        };
        FixedVec {
            start: NonNull::new(start).expect("neither a vector nor a slice is at null"),
            length: 0,
            capacity,
            heap_capacity,
        }
    }

    /// A vector of one value, in place of a box.
    pub fn one<T>(&mut self, value: T) -> FixedVec<T> {
        let mut vec = self.vec(1);
        vec.push(value);
        vec
    }
}

/// A vector that never grows. To add to a full one is a bug, and panics.
pub(crate) struct FixedVec<T> {
    /// Room for `capacity` items that nothing else uses, of which the first `length` are initialised.
    start: NonNull<T>,
    length: usize,
    capacity: usize,
    /// That of the `Vec` whose memory this is, or zero.
    heap_capacity: usize,
}

// SAFETY: it owns its items, as a `Vec` does.
unsafe impl<T: Send> Send for FixedVec<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for FixedVec<T> {}

impl<T> FixedVec<T> {
    #[inline]
    pub fn push(&mut self, item: T) {
        assert!(self.length < self.capacity);
        // SAFETY: that place is within the capacity.
        unsafe { self.start.add(self.length).write(item) };
        self.length += 1;
    }

    /// False if it is full.
    #[cfg(feature = "analysis")]
    pub fn try_push(&mut self, item: T) -> bool {
        (self.length < self.capacity)
            .then(|| self.push(item))
            .is_some()
    }

    #[inline]
    pub fn extend(&mut self, items: impl IntoIterator<Item = T>) {
        items.into_iter().for_each(|item| self.push(item));
    }

    /// The whole capacity as a slice. The first call fills it with `value`.
    #[inline]
    pub fn filled(&mut self, value: impl Fn() -> T) -> &mut [T] {
        while self.length < self.capacity {
            self.push(value());
        }
        self
    }
}

impl<T: Copy> FixedVec<T> {
    #[inline]
    pub fn insert(&mut self, index: usize, item: T) {
        let length = self.length;
        self.push(item);
        self.copy_within(index..length, index + 1);
        self[index] = item;
    }

    #[inline]
    pub fn clear(&mut self) {
        self.length = 0;
    }

    #[inline]
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    /// How many more items fit.
    #[inline]
    pub fn room(&self) -> usize {
        self.capacity - self.length
    }
}

impl<T> Deref for FixedVec<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: so many items are initialised.
        unsafe { core::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }
}

impl<T> DerefMut for FixedVec<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: so many items are initialised, and only this vector refers to them.
        unsafe { core::slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }
}

impl<T> Drop for FixedVec<T> {
    fn drop(&mut self) {
        // SAFETY: the items are not used again. The parts are those of a `Vec`, or of an empty one, which frees nothing.
        unsafe {
            core::ptr::drop_in_place::<[T]>(&mut **self);
            drop(Vec::from_raw_parts(
                self.start.as_ptr(),
                0,
                self.heap_capacity,
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vectors_in_given_bytes_are_aligned_and_apart() {
        let bytes = alloc::vec![MaybeUninit::uninit(); 64].leak();
        for mut storage in [Storage::Given(bytes), Storage::Heap] {
            let (mut small, mut large) = (storage.vec::<u8>(3), storage.vec::<u64>(4));
            large.extend([1, 3]);
            large.insert(1, 2);
            assert_eq!(small.filled(|| 7), [7; 3]);
            assert_eq!(large.filled(|| 9), [1, 2, 3, 9]);
            assert!(large.as_ptr().is_aligned());
        }
    }
}
