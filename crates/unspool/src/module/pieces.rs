//! The pieces of generated code in an address space, by address.
//!
//! A profiler keeps a clone of the address space with each sample that waits for its walk, while a
//! JIT compiler goes on adding pieces. So an edit must not copy the whole set, as one of a shared
//! `BTreeMap` would. This is a binary trie whose clones share their nodes. An edit copies one path,
//! which has at most a node for each bit of an address.

use alloc::sync::Arc;
use core::ops::Range;

use super::GeneratedCode;

/// No piece is empty, and none overlaps another.
#[derive(Clone, Debug, Default)]
pub(super) struct Pieces(Option<Node>);

#[derive(Clone, Debug)]
enum Node {
    Leaf(Arc<GeneratedCode>),
    Fork(Arc<Fork>),
}

/// Parts the pieces by the highest bit in which their starts differ.
#[derive(Clone, Debug)]
struct Fork {
    /// The bits that they have in common, then that bit set, then zeros.
    middle: u64,
    /// Those that start below the middle, and the others.
    sides: [Node; 2],
}

impl Pieces {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The piece that holds an address.
    #[inline]
    pub fn get(&self, address: u64) -> Option<&GeneratedCode> {
        let piece = self.0.as_ref()?.nearest(address, false)?;
        (address < piece.range().end).then_some(piece)
    }

    /// The addresses around one that no piece holds, up to the pieces on either side.
    pub fn gap(&self, address: u64) -> Range<u64> {
        let nearest = |is_above| self.0.as_ref()?.nearest(address, is_above);
        nearest(false).map_or(0, |piece| piece.range().end)
            ..nearest(true).map_or(u64::MAX, |piece| piece.range().start)
    }

    /// Adds a piece that overlaps no other.
    pub fn insert(&mut self, piece: GeneratedCode) {
        match &mut self.0 {
            Some(root) => root.insert(piece),
            None => self.0 = Some(Node::Leaf(Arc::new(piece))),
        }
    }

    /// Removes the last piece that overlaps a range, and gives its addresses.
    pub fn remove_last(&mut self, range: &Range<u64>) -> Option<Range<u64>> {
        let root = self.0.as_mut().filter(|_| !range.is_empty())?;
        let found = root.nearest(range.end - 1, false)?.range();
        if found.end <= range.start {
            return None;
        }
        if !root.remove(found.start) {
            self.0 = None;
        }
        Some(found)
    }
}

impl Node {
    /// The last piece that starts at or below an address, or the first that starts above it.
    fn nearest(&self, address: u64, is_above: bool) -> Option<&GeneratedCode> {
        // If the path ends at a piece on the wrong side, the answer is in the last branch that the
        // path left on the right side.
        let (mut node, mut passed) = (self, None);
        loop {
            node = match node {
                Self::Leaf(piece) if (piece.range().start > address) == is_above => {
                    return Some(piece);
                }
                Self::Leaf(_) => passed.take()?,
                Self::Fork(fork) => {
                    let is_high = address >= fork.middle;
                    if is_high != is_above {
                        passed = Some(&fork.sides[usize::from(is_above)]);
                    }
                    &fork.sides[usize::from(is_high)]
                }
            };
        }
    }

    fn insert(&mut self, piece: GeneratedCode) {
        let start = piece.range().start;
        let known = match self {
            Self::Leaf(leaf) => leaf.range().start,
            Self::Fork(fork) if (start ^ fork.middle) >> fork.middle.trailing_zeros() <= 1 => {
                let fork = Arc::make_mut(fork);
                return fork.sides[usize::from(start >= fork.middle)].insert(piece);
            }
            Self::Fork(fork) => fork.middle,
        };
        let bit = (start ^ known).ilog2();
        let mut sides = [self.clone(), Self::Leaf(Arc::new(piece))];
        if start < known {
            sides.reverse();
        }
        let middle = (start >> bit | 1) << bit;
        *self = Self::Fork(Arc::new(Fork { middle, sides }));
    }

    /// Removes a piece that it has. Returns whether any other is left.
    fn remove(&mut self, start: u64) -> bool {
        let Self::Fork(fork) = self else {
            return false;
        };
        let fork = Arc::make_mut(fork);
        let side = usize::from(start >= fork.middle);
        if !fork.sides[side].remove(start) {
            *self = fork.sides[1 - side].clone();
        }
        true
    }
}
