//! Works out rules from machine code, where CFI is missing or false. `docs/architecture.md` introduces it.
//!
//! | Module | Job |
//! |---|---|
//! | [`isa`], [`ir`] | bytes to operations, in one form for every architecture |
//! | [`pass`] | the dataflow pass, which executes those symbolically |
//! | [`function`], [`rows`] | a pass from a function's start, which gives all its rows |
//! | [`to_return`] | a pass from an instruction to a return, where no start is known |
//! | [`verify`] | a pass that compares a table's rows with the code |
//! | [`analysis`], [`sweep`] | which pass to believe: for one address, and for a whole table |
//! | [`callee`], [`start`] | whether a callee returns, and where a function may start |
//! | [`reach`] | the functions to which a call leads by jumps |
//!
//! Nothing allocates once the [`Scratch`] exists, but for the check of a table.

mod ahead;
mod analysis;
mod callee;
mod function;
pub(crate) mod ir;
mod isa;
pub(crate) mod linear;
#[cfg(all(test, feature = "code-analysis"))]
mod oracle;
mod other_stack;
mod pass;
mod program;
pub(crate) mod reach;
#[cfg(all(test, feature = "code-analysis"))]
mod risc_tests;
mod rows;
mod start;
mod sweep;
#[cfg(all(test, feature = "code-analysis"))]
#[rustfmt::skip] // A line of code to a function reads better than a line to an instruction.
mod tests;
mod to_return;
mod verify;

use core::ops::Range;

use super::Image;
pub(crate) use super::code_results::*;
use crate::rule::{CodeAddress, Columns, End, ShortRule};
use crate::support::storage::{FixedVec, Storage};
pub(crate) use ahead::{call_target, follow_sp, may_return};
use analysis::{Answer, BUDGET, Query};
use ir::{Flow, Instruction, Reg};
pub(crate) use other_stack::leaves_stack;
pub(crate) use program::{Program, Reader};
pub(crate) use reach::{Worklist, is_cold_part, quick_reach};
pub(crate) use verify::{instructions_checked, verify};

/// The most jump targets in one pass of a walk, and the range of that for a table.
const WALK_BLOCKS: usize = 1280;
const TABLE_BLOCKS: (u64, u64) = (8 << 10, 256 << 10);

/// All the memory that an analysis needs.
pub(crate) struct Scratch(FixedVec<pass::Arena>, Option<sweep::Sweep>);

impl Scratch {
    #[cfg(test)]
    pub fn new() -> Self {
        Self::new_in(&mut Storage::Heap)
    }

    /// For walks: what it has been used for changes no answer. It allocates nothing else, and leaves its large tables
    /// untouched until a large function needs them.
    pub fn new_in(storage: &mut Storage) -> Self {
        let arena = pass::Arena::new(storage, WALK_BLOCKS);
        Self(storage.one(arena), None)
    }

    /// For one [sweep] by rising address through a module that has so many bytes of code.
    pub fn for_sweep(size: u64) -> Self {
        let blocks = (size / 16).clamp(TABLE_BLOCKS.0, TABLE_BLOCKS.1);
        let mut arena = pass::Arena::new(&mut Storage::Heap, blocks as usize);
        arena.is_for_sweep = true;
        Self(Storage::Heap.one(arena), Some(sweep::Sweep::default()))
    }

    /// Gives what is known of the call or the jump that ends at an address in generated code.
    pub fn set_quirk(&mut self, quirk: fn(Image<'_>, u64) -> TransferQuirk) {
        self.0[0].quirk = quirk;
    }

    /// Whether a sweep has lately failed so often that it no longer searches for each address.
    pub fn is_throttled(&self) -> bool {
        self.1.as_ref().is_some_and(sweep::Sweep::is_throttled)
    }
}

/// Works out the rule at a module address. A return address keeps its state bits. The only end is a root: a program or
/// a thread began in this code.
pub(crate) fn row<R: Columns>(
    scratch: &mut Scratch,
    image: Image<'_>,
    at: CodeAddress,
) -> Option<CodeRow<R>> {
    let program = Program::new(image)?;
    ask(scratch, program, at, true).map(|(answer, pcs)| row_of(program, &answer, pcs))
}

/// Only where no symbol could change the answer, because a return is a few plain instructions away. A sweep has the
/// symbols anyway, and gets none.
pub(crate) fn row_without_symbols<R: Columns>(
    scratch: &mut Scratch,
    image: Image<'_>,
    at: CodeAddress,
) -> Option<CodeRow<R>> {
    let program = Program::new(image).filter(|_| scratch.1.is_none())?;
    ask(scratch, program, at, false).map(|(answer, pcs)| row_of(program, &answer, pcs))
}

/// In a sweep, the row at an address of the function that gave the last answer.
pub(crate) fn following_row(
    scratch: &Scratch,
    image: Image<'_>,
    at: u64,
) -> Option<CodeRow<ShortRule>> {
    let (program, rows) = (Program::new(image)?, &scratch.0[0].rows);
    let (rows::Mark::Frame(frame), pcs) = rows.at(scratch.1.as_ref()?.function?, at) else {
        return None;
    };
    let has_entry = image.entry_point().is_some_and(|it| pcs.contains(&it));
    (!has_entry).then(|| row_of(program, &Answer::Frame(*rows.frame(frame)), pcs))
}

#[inline(always)]
fn row_of<R: Columns>(program: Program<'_>, answer: &Answer, pcs: Range<u64>) -> CodeRow<R> {
    let (rule, inputs, pcs) = match answer {
        Answer::Frame(frame) => (Ok(frame.rule(program)), frame.inputs.into(), pcs),
        Answer::Root => (Err(End::Root), u64::MAX, 0..0),
    };
    let holds_at_calls = inputs & !program.kept_by_calls() == 0;
    CodeRow {
        rule,
        pcs,
        holds_at_calls,
    }
}

/// The answer, and in a sweep the pcs that share it.
#[inline(never)]
fn ask(
    scratch: &mut Scratch,
    program: Program<'_>,
    address: CodeAddress,
    has_symbols: bool,
) -> Option<(Answer, Range<u64>)> {
    let (image, Scratch(arena, sweep)) = (program.image, scratch);
    let (mut agreed, mut pcs) = (None, 0..0);
    program.running_at(address, &mut |running| {
        let (arena, address) = (&mut arena[0], image.instruction(address));
        let mut query = Query {
            program,
            arena,
            budget: BUDGET,
            running,
            address,
            row: None,
            is_final: false,
        };
        let answer = match sweep {
            Some(sweep) => sweep.answer(&mut query),
            None if has_symbols => query.answer(),
            None => query.answer_without_symbols(),
        };
        pcs = query.row.map_or(0..0, |(_, range)| range);
        // ARM code may be in either of two states, which must then agree.
        agreed = Some(answer.filter(|_| agreed.is_none_or(|earlier| earlier == answer)));
    });
    Some((agreed??, if sweep.is_some() { pcs } else { 0..0 }))
}

/// The target of the direct call before a return address. Both have their state bits.
pub(crate) fn direct_call(image: Image<'_>, return_address: u64) -> Option<u64> {
    let (program, mut instruction) = (Program::new(image)?, Instruction::new());
    program.call_before(program.position(return_address), &mut instruction)?;
    match instruction.flow {
        Flow::Call(to) => Some(to.address | u64::from(program.state(to))),
        _ => None,
    }
}

/// The registers whose bits are set.
#[inline(always)]
fn registers_in(mut mask: u64) -> impl Iterator<Item = Reg> {
    core::iter::from_fn(move || {
        let register = core::num::NonZero::new(mask)?.trailing_zeros();
        mask &= mask - 1;
        Some(register as Reg)
    })
}
