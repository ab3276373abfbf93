//! Works out a rule from machine code, where CFI is missing or false.
//!
//! Each architecture lowers its instructions to [`ir`], and [`explore`] runs that over symbols,
//! in two ways. From the instruction on to a return, it sees how the frame is taken down. From the
//! function's start to the instruction, it sees how the frame was built. [`analysis`] decides what
//! to believe. Nothing allocates once the [`Scratch`] exists, and all of it runs under one budget.

mod ahead;
mod analysis;
mod blocks;
mod callee;
mod derive;
mod edges;
mod explore;
mod framed;
pub(crate) mod ir;
mod isa;
pub(crate) mod linear;
#[cfg(all(test, feature = "code-analysis"))]
mod oracle;
mod other_stack;
mod program;
pub(crate) mod reach;
mod results;
#[cfg(all(test, feature = "code-analysis"))]
mod risc_tests;
mod start;
mod state;
mod stored;
mod switch;
#[cfg(all(test, feature = "code-analysis"))]
#[rustfmt::skip] // A line of code to a function reads better than a line to an instruction.
mod tests;
mod value;
pub(crate) mod verify;

use super::{Coverage, Image, Row, Source, Validity};
use crate::rule::{CodeAddress, Columns, End, Rule};
use crate::support::storage::{FixedVec, Storage};
pub(crate) use ahead::{call_target, follow_sp, may_return};
use analysis::{BUDGET, Query};
use ir::{Flow, Instruction, Reg};
pub(crate) use other_stack::leaves_stack;
pub(crate) use program::{Program, Reader};
pub(crate) use results::{CallTarget, Run};

/// What the code says of the frame at an address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "a walk may not allocate")]
pub(crate) enum Analysis {
    Rule(Rule),
    /// Nothing called this code: a program or a thread began in it.
    Root,
    Unknown,
}

/// All the memory that an analysis needs. What it has been used for changes no answer.
pub(crate) struct Scratch(FixedVec<explore::Workspace>);

impl Scratch {
    pub fn new() -> Self {
        Self::new_in(&mut Storage::Heap)
    }

    /// It allocates nothing else, and leaves its large tables untouched until an analysis needs them.
    pub fn new_in(storage: &mut Storage) -> Self {
        let workspace = explore::Workspace::new(storage);
        Self(storage.one(workspace))
    }
}

/// The machine code as a source of rules.
#[derive(Clone, Copy)]
pub(crate) enum Code {
    /// With all that the image knows of its functions.
    Analysis,
    /// Only where no symbol could change the answer, because a return is a few plain instructions away.
    WithoutSymbols,
}

impl Source for Code {
    fn function(&self, image: Image<'_>, address: u64) -> Coverage {
        let bounds = Program::new(image).and_then(|program| program.bounds(address));
        bounds.map_or(Coverage::Gap(0..0), Coverage::Function)
    }

    #[inline(never)]
    fn row<R: Columns>(
        &self,
        image: Image<'_>,
        scratch: &mut super::Scratch,
        address: CodeAddress,
    ) -> Option<Row<R>> {
        let scratch = scratch.code.as_mut()?;
        let analysis = match self {
            Self::Analysis => analyze(scratch, image, address),
            Self::WithoutSymbols => ask(scratch, image, address, |query| {
                query.answer_without_symbols()
            }),
        };
        let rule = match analysis {
            Analysis::Rule(rule) => Ok(R::from_rule(rule, image.arch().facts())),
            Analysis::Root => Err(End::Root),
            Analysis::Unknown => Ok(R::from_rule(
                edges::rule(image, address)?,
                image.arch().facts(),
            )),
        };
        // Each address is analysed by itself.
        let (range, function, validity) = (0..0, 0..0, Validity::Everywhere);
        Some(Row {
            rule,
            range,
            function,
            validity,
            return_column: None,
        })
    }
}

/// Works out the rule at a module address. A return address keeps its state bits.
pub(crate) fn analyze(scratch: &mut Scratch, image: Image<'_>, address: CodeAddress) -> Analysis {
    ask(scratch, image, address, |query| query.answer())
}

fn ask(
    scratch: &mut Scratch,
    image: Image<'_>,
    address: CodeAddress,
    question: fn(&mut Query<'_>) -> Analysis,
) -> Analysis {
    let Some(program) = Program::new(image) else {
        return Analysis::Unknown;
    };
    let space = &mut scratch.0[0];
    space.budget = BUDGET;
    space.callees.begin_analysis();
    let stripped = address.without(program.facts.state_bits);
    let mut agreed = None;
    program.running_at(address, &mut |running| {
        let answer = question(&mut Query {
            program,
            space,
            address: stripped,
            running,
        });
        match &agreed {
            None => agreed = Some(answer),
            Some(earlier) if *earlier == answer => {}
            Some(_) => agreed = Some(Analysis::Unknown),
        }
    });
    agreed.unwrap_or(Analysis::Unknown)
}

/// Whether the call before a return address surely did not lead to generated code: it is a direct
/// call to a function that jumps nowhere but within itself.
pub(crate) fn call_stays_in_module(image: Image<'_>, return_address: u64) -> bool {
    /// Larger functions are not read.
    const MAX_SIZE: u64 = 16 << 10;
    let check = || {
        let (program, mut instruction) = (Program::new(image)?, Instruction::new());
        program.call_before(program.position(return_address), &mut instruction)?;
        let Flow::Call(mut at) = instruction.flow else {
            return None;
        };
        let bounds = program
            .bounds(at.address)
            .filter(|bounds| bounds.start == at.address && bounds.end - bounds.start <= MAX_SIZE)?;
        while at.address < bounds.end {
            match program
                .decode(at, &mut instruction)
                .then_some(instruction.flow)?
            {
                Flow::JumpTo(_) | Flow::TailCall => return None,
                Flow::Jump(to) | Flow::Branch(_, to) if !bounds.contains(&to.address) => {
                    return None;
                }
                _ => at = instruction.next,
            }
        }
        Some(())
    };
    check().is_some()
}

/// The registers whose bits are set.
fn registers_in(mut mask: u64) -> impl Iterator<Item = Reg> {
    core::iter::from_fn(move || {
        let register = (mask != 0).then(|| mask.trailing_zeros() as Reg);
        mask &= mask.wrapping_sub(1);
        register
    })
}
