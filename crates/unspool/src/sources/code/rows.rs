//! The results of passes: for each function, the ranges of instructions that share a rule. The last few are cached.

use core::ops::Range;

use super::ir::Position;
use super::pass::{Frame, Observations, Start};
use crate::support::storage::{FixedVec, Storage};

/// What a pass says of some instructions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Mark {
    /// No path leads there.
    #[default]
    Unreached,
    /// Paths lead there, but lose the CFA or the return address on the way, or disagree.
    Lost,
    /// They have the frame with this number.
    Frame(u16),
    /// They follow a `clone`, so a new thread may be running them. `is_bare`: the path has no frame, so it is the child's.
    Cloned { is_bare: bool },
    /// The table's row is true.
    Holds,
}

/// Where a range begins, from the function's base, and its mark. It reaches to the next.
type Point = (u32, Mark);

/// One pass, and those that went on from the code that it left out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Function {
    pub image: (u64, u64),
    pub origin: Position,
    pub start: Start,
    pub seen: Observations,
    /// Whether a direct call leads to the origin, once that has been asked.
    pub is_called: Option<bool>,
    /// The instructions that it took to find all this.
    pub cost: u32,
    /// Its start has been validated, so a sweep uses it wherever it has a row.
    pub is_trusted: bool,
    /// The lowest address that can have a row.
    base: u64,
    points: (u32, u32),
    first_frame: u32,
}

/// What is kept of earlier functions. It bounds the memory that a long run touches.
const KEPT_FUNCTIONS: usize = 96;
const KEPT_POINTS: usize = 4096;
const KEPT_FRAMES: usize = 384;

/// All three lists are filled from the front. The last function is the one that is being analysed.
pub(crate) struct Rows {
    pub functions: FixedVec<Function>,
    points: FixedVec<Point>,
    frames: FixedVec<Frame>,
    /// The most points and frames of one function. It is the same for each, whatever else is kept.
    limits: (usize, usize),
}

impl Rows {
    pub fn new(storage: &mut Storage, points: usize, frames: usize) -> Self {
        Self {
            functions: storage.vec(KEPT_FUNCTIONS),
            points: storage.vec(KEPT_POINTS + points),
            frames: storage.vec(KEPT_FRAMES + frames),
            limits: (points, frames),
        }
    }

    /// Adds a function that has no rows yet, and gives its index. This may evict all others and invalidate their indices.
    pub fn begin(&mut self, image: (u64, u64), origin: Position, start: Start) -> usize {
        if self.functions.room() == 0
            || self.points.len() > KEPT_POINTS
            || self.frames.len() > KEPT_FRAMES
        {
            self.functions.clear();
            self.points.clear();
            self.frames.clear();
        }
        let first = self.points.len() as u32;
        self.points.push((0, Mark::Unreached));
        // A function's cold part may lie before it.
        let before = u64::from(start == Start::Symbol) << 31;
        self.functions.push(Function {
            image,
            origin,
            start,
            base: origin.address.saturating_sub(before),
            points: (first, first + 1),
            first_frame: self.frames.len() as u32,
            ..Function::default()
        });
        self.last()
    }

    fn last(&self) -> usize {
        self.functions.len() - 1
    }

    /// [`at`](Self::at) for the function that is being analysed.
    pub fn at_last(&self, address: u64) -> (Mark, Range<u64>) {
        self.at(self.last(), address)
    }

    /// The mark of a frame in the last function.
    pub fn add_frame(&mut self, frame: &Frame) -> Mark {
        /// How many of the latest are searched for an equal one.
        const SEARCHED: usize = 64;
        let first = self.functions[self.last()].first_frame as usize;
        let count = self.frames.len();
        let mut known = (first.max(count.saturating_sub(SEARCHED))..count).rev();
        match known.find(|&index| self.frames[index] == *frame) {
            Some(index) => Mark::Frame(index as u16),
            None if count - first == self.limits.1 => Mark::Lost,
            None => {
                self.frames.push(*frame);
                Mark::Frame(count as u16)
            }
        }
    }

    pub fn frame(&self, number: u16) -> &Frame {
        &self.frames[usize::from(number)]
    }

    /// A function's mark at a module address, and the addresses that share it.
    pub fn at(&self, function: usize, address: u64) -> (Mark, Range<u64>) {
        let Function { base, points, .. } = self.functions[function];
        let Some(offset) = address.checked_sub(base) else {
            return (Mark::Unreached, 0..base);
        };
        let points = &self.points[points.0 as usize..points.1 as usize];
        let after = points.partition_point(|&(start, _)| u64::from(start) <= offset);
        let absolute = |point: &Point| base.saturating_add(point.0.into());
        let (point, end) = (&points[after - 1], points.get(after));
        (point.1, absolute(point)..end.map_or(u64::MAX, absolute))
    }

    /// Gives some addresses of the last function a mark. Where they have another, the frame counts as lost: ARM's
    /// conditional instructions are reached with more than one.
    pub fn paint(&mut self, range: Range<u64>, mark: Mark) {
        let last = self.last();
        let (base, first) = (
            self.functions[last].base,
            self.functions[last].points.0 as usize,
        );
        let offset = |address: u64| u32::try_from(address.checked_sub(base)?).ok();
        let (start, end) = (offset(range.start).zip(offset(range.end))).unwrap_or((0, 0));
        let (count, points) = (self.points.len(), &mut self.points);
        if start >= end || count - first + 2 > self.limits.0 {
            return;
        }
        if points[count - 1].0 <= start {
            // The usual case: it lies after all others.
            if points[count - 1].0 == start {
                points.truncate(count - 1);
            }
            if points.len() == first || points[points.len() - 1].1 != mark {
                points.push((start, mark));
            }
            points.push((end, Mark::Unreached));
        } else {
            let [from, to] = [start, end].map(|offset| {
                let after = first + points[first..].partition_point(|point| point.0 <= offset);
                if points[after - 1].0 == offset {
                    return after - 1;
                }
                points.insert(after, (offset, points[after - 1].1));
                after
            });
            for (_, known) in &mut points[from..to] {
                *known = match *known {
                    Mark::Unreached | Mark::Holds => mark,
                    known if known == mark || mark == Mark::Holds => known,
                    _ => Mark::Lost,
                };
            }
        }
        self.functions[last].points.1 = points.len() as u32;
    }
}
