//! Reads code by its layout: one instruction after another, and how far a function reaches.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use super::ir::{Flow, Instruction, Op, Position};
use super::{Program, start};
use crate::CodeAddress;
use crate::sources::Image;

/// How an instruction lies among its neighbours.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shape {
    pub end: u64,
    pub is_valid: bool,
    pub is_nop: bool,
    pub is_call: bool,
    /// The registers that it may write, a bit for each.
    pub writes: u64,
    /// It stores the link register on the stack, as a prologue does and data seldom seems to.
    pub saves_link: bool,
    /// Whether control can go on to the next instruction.
    pub runs_on: bool,
    /// If these bytes may also be what linkers put between functions, where that would end.
    pub fill_end: Option<u64>,
}

/// The instruction at a module address. Where ARM code may be in either state, it is the shorter.
pub(crate) fn shape(image: Image<'_>, address: u64) -> Shape {
    let (mut shape, program) = (Shape::default(), Program::new(image));
    let unit = program.map_or(1, |program| u64::from(program.isa.alignment));
    shape.end = (address | (unit - 1)).saturating_add(1);
    let Some(program) = program else { return shape };
    shape.fill_end = fill_end(program, address);
    let mut instruction = Instruction::new();
    program.running_at(CodeAddress::Exact(address), &mut |at| {
        if !program.decode(at, &mut instruction) {
            return;
        }
        let is_first = !core::mem::replace(&mut shape.is_valid, true);
        shape.is_nop = instruction.flow == Flow::Padding && (is_first || shape.is_nop);
        shape.writes |= if is_first { instruction.writes() } else { !0 };
        let (sp, lr) = (program.facts.sp, program.facts.lr);
        let is_link = |op| matches!(op, Op::Store(it, to, _) if to.0 == sp && Some(it) == lr);
        shape.saves_link |= instruction.has(is_link);
        shape.runs_on |= instruction.runs_on();
        if is_first || instruction.next.address < shape.end {
            (shape.end, shape.is_call) = (instruction.next.address, instruction.is_call());
        }
    });
    shape
}

/// Where the bytes at an address end, if they are what linkers put between functions: zeros, or a trap such as `int3`
/// or lld's `0xd4` on ARM.
pub(super) fn fill_end(program: Program<'_>, address: u64) -> Option<u64> {
    let (code, unit) = (program.image.code(address), program.isa.alignment.into());
    let length = match (code, program.image.arch().is_x86()) {
        ([0, 0, ..], true) => code.iter().take(4096).take_while(|&&it| it == 0).count(),
        // One zero can also begin an `add`.
        ([0, ..], true) if address % 4 == 3 => 1,
        ([0xcc, ..], true) => 1,
        ([fill @ (0 | 0xd4), ..], false) if code.get(..unit)?.iter().all(|it| it == fill) => unit,
        _ => return None,
    };
    address.checked_add(length as u64)
}

/// The end of the constant at an address, if it is one that ARM code keeps after a function's ways out.
pub(crate) fn literal_end(image: Image<'_>, address: u64) -> Option<u64> {
    let program = Program::new(image).filter(|it| it.isa.mode_after_exit != 0)?;
    let at = program.after_exit(address & !3, only_position(program, address)?);
    let (_, it) = program.instructions(at).next()?;
    (it.flow == Flow::Stop && it.next.address - at.address == 4).then_some(it.next.address)
}

/// The first address in `bounds` that belongs to another function than the one at its start: code that
/// this one calls, or that none of its paths leads to. `None` if the code shows no such place.
pub(crate) fn function_end(image: Image<'_>, bounds: Range<u64>) -> Option<u64> {
    /// How much code is read.
    const MAX_SIZE: usize = 1 << 20;
    let program = Program::new(image)?;
    let size = usize::try_from(bounds.end.checked_sub(bounds.start)?).unwrap_or(MAX_SIZE);
    let mut reach = Reach {
        program,
        start: bounds.start,
        reached: vec![false; size.min(MAX_SIZE).min(image.code(bounds.start).len())],
        first_callee: u64::MAX,
        own_until: 0,
    };
    let mut address = bounds.start;
    reach.flood(only_position(program, address)?)?;
    while let Some(&is_reached) = reach.reached.get((address - bounds.start) as usize) {
        if address >= reach.first_callee {
            return Some(reach.first_callee);
        }
        let shape = (!is_reached).then(|| shape(image, address));
        let Some(shape) = shape.filter(|it| it.fill_end.is_none() && !it.is_nop) else {
            address = shape.map_or(address + 1, |it| it.fill_end.unwrap_or(it.end));
            continue;
        };
        // After a computed jump it may be a case of a switch, and ARM has constants among its code.
        // What a branch passes over may be a handler of exceptions. There, only a direct call shows a function.
        let may_be_own = address < reach.own_until || image.arch() == crate::Arch::Arm;
        let position = only_position(program, address);
        let is_aligned =
            !image.arch().is_x86() || address.is_multiple_of(start::FUNCTION_ALIGNMENT);
        if !may_be_own || position.is_some_and(|at| is_aligned && start::is_called(program, at)) {
            return Some(address);
        }
        if position.and_then(|it| reach.flood(it)).is_none() {
            address = shape.end;
        }
    }
    None
}

/// The position of the instruction at an address, if its mode is certain.
pub(super) fn only_position(program: Program<'_>, address: u64) -> Option<Position> {
    let (mut position, mut count) = (None, 0);
    let found = &mut |at| (position, count) = (Some(at), count + 1);
    program.running_at(CodeAddress::Exact(address), found);
    position.filter(|_| count == 1)
}

/// The bytes that a function's paths run through.
struct Reach<'a> {
    program: Program<'a>,
    start: u64,
    reached: Vec<bool>,
    /// The lowest target of a call after the start.
    first_callee: u64,
    /// Code below this address may be the function's, though no path leads there.
    own_until: u64,
}

impl Reach<'_> {
    /// `None` if a path meets something that is no instruction.
    fn flood(&mut self, from: Position) -> Option<()> {
        let (mut pending, mut instruction) = (vec![from], Instruction::new());
        while let Some(at) = pending.pop() {
            let offset = usize::try_from(at.address.wrapping_sub(self.start)).ok();
            let rest = offset.and_then(|offset| self.reached.get_mut(offset..));
            let Some(rest @ [false, ..]) = rest else {
                continue;
            };
            self.program.decode(at, &mut instruction).then_some(())?;
            let length = (instruction.next.address - at.address) as usize;
            rest.iter_mut().take(length).for_each(|byte| *byte = true);
            pending.extend(instruction.runs_on().then_some(instruction.next));
            match instruction.flow {
                Flow::Jump(to) | Flow::Branch(_, to) => {
                    let is_near = to.address.wrapping_sub(at.address) < start::WINDOWS[1];
                    if is_near && !to.address.is_multiple_of(start::FUNCTION_ALIGNMENT) {
                        self.own_until = self.own_until.max(to.address);
                    }
                    pending.push(to);
                }
                Flow::Call(to) if to.address > instruction.next.address => {
                    self.first_callee = self.first_callee.min(to.address);
                }
                Flow::JumpTo(_) => self.own_until = u64::MAX,
                _ => {}
            }
        }
        Some(())
    }
}
