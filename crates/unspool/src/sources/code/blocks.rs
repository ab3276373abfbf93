//! The jump targets of one exploration, each with the state that paths bring to it.

use super::ir::Position;
use super::state::State;
use super::stored::{Store, Stored};
use crate::arch::Facts;
use crate::support::storage::{FixedVec, Storage};

/// The most jump targets in one exploration. Paths to further ones are not followed.
const MAX_BLOCKS: usize = 1024;

/// A run of instructions from a jump target. It goes on past branches, up to the next target.
#[derive(Clone, Copy)]
struct Block {
    position: Position,
    /// The address after the last instruction that has been run.
    end: u64,
    state: u16,
    waiting: bool,
    /// Another block had already run through here when this one was found.
    splits: bool,
}

/// Both lists keep the capacity that they are made with, so nothing here allocates.
pub(super) struct Blocks {
    /// By position.
    blocks: FixedVec<Block>,
    states: FixedVec<Stored>,
    store: Store,
}

impl Blocks {
    pub fn new(storage: &mut Storage) -> Self {
        Self {
            blocks: storage.vec(MAX_BLOCKS),
            states: storage.vec(MAX_BLOCKS),
            store: Store::new(storage),
        }
    }

    pub fn clear(&mut self) {
        self.blocks.clear();
        self.states.clear();
        self.store.clear();
    }

    fn search(&self, position: Position) -> Result<usize, usize> {
        self.blocks
            .binary_search_by_key(&position, |block| block.position)
    }

    /// The address of the first block after `address`.
    pub fn next_after(&self, address: u64) -> u64 {
        let index = self
            .blocks
            .partition_point(|block| block.position.address <= address);
        self.blocks
            .get(index)
            .map_or(u64::MAX, |block| block.position.address)
    }

    pub fn contains(&self, position: Position) -> bool {
        self.search(position).is_ok()
    }

    /// Copies out the state of the block at a position, if there is one, and says whether another block had run through there.
    pub fn load(&self, position: Position, state: &mut State) -> Option<bool> {
        let block = &self.blocks[self.search(position).ok()?];
        self.store
            .load(&self.states[usize::from(block.state)], state);
        Some(block.splits)
    }

    /// Gives a block the state that merging has made of its own, and has it run again.
    pub fn update(&mut self, position: Position, state: &State) {
        if let Ok(index) = self.search(position) {
            let block = &mut self.blocks[index];
            self.store
                .update(&mut self.states[usize::from(block.state)], state);
            block.waiting = true;
        }
    }

    /// Adds a block that waits to be run, if there is room.
    pub fn insert(&mut self, position: Position, state: &State, facts: &Facts) {
        let (Err(index), true) = (self.search(position), self.blocks.len() < MAX_BLOCKS) else {
            return;
        };
        let Some(stored) = self.store.add(state, facts) else {
            return;
        };
        // A block that ran through here must run again, to bring its state to the new one.
        let mut splits = false;
        for earlier in self.blocks[..index].iter_mut().rev().take(4) {
            if earlier.position.address < position.address && position.address < earlier.end {
                (earlier.waiting, splits) = (true, true);
            }
        }
        let block = Block {
            position,
            end: position.address,
            state: self.states.len() as u16,
            waiting: true,
            splits,
        };
        self.blocks.insert(index, block);
        self.states.push(stored);
    }

    pub fn set_end(&mut self, position: Position, end: u64) {
        if let Ok(index) = self.search(position) {
            self.blocks[index].end = end;
        }
    }

    /// Takes the waiting block that is first from `origin` up: in compiled code, most of the paths
    /// to a block have then been seen.
    pub fn take(&mut self, origin: u64, state: &mut State) -> Option<Position> {
        let first = self
            .blocks
            .partition_point(|block| block.position.address < origin);
        let (below, above) = self.blocks.split_at_mut(first);
        let block = above.iter_mut().chain(below).find(|block| block.waiting)?;
        block.waiting = false;
        self.store
            .load(&self.states[usize::from(block.state)], state);
        Some(block.position)
    }
}

/// A short list in place. What does not fit is refused.
pub(super) struct List<T, const N: usize> {
    items: [Option<T>; N],
    count: usize,
}

impl<T: Copy, const N: usize> List<T, N> {
    pub const fn new() -> Self {
        Self {
            items: [None; N],
            count: 0,
        }
    }

    pub fn clear(&mut self) {
        self.count = 0;
    }

    pub fn push(&mut self, item: T) -> bool {
        let Some(free) = self.items.get_mut(self.count) else {
            return false;
        };
        *free = Some(item);
        self.count += 1;
        true
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = T> {
        self.items[..self.count].iter().flatten().copied()
    }
}
