//! What a call does to its caller: whether it returns, and what it takes off the stack.

use super::ir::{Flow, Instruction, Op, Position, Reg};
use super::{Program, Reader};
use crate::Arch;
use crate::support::storage::{FixedVec, Storage};

/// How many calls deep the search for a return goes.
const MAX_DEPTH: u8 = 4;
/// The most branch targets followed in one callee.
const MAX_PATHS: usize = 48;
/// The most instructions read for one call, those of the callee's callees included.
const MAX_STEPS: u16 = 1500;
const REMEMBERED: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// The callee has a return, which pops this many bytes of arguments.
    Returns(u16),
    /// It only copies its return address to a register, as 32-bit x86 code does to learn its pc.
    ReadsPc(Reg),
    Never,
    Unknown,
}

/// A module and a callee.
type Key = ((u64, u64), Position);

/// An outcome, the instructions that it took to find, and the last analysis that was charged for them.
type Known = (Key, Outcome, u16, u64);

/// Finds the outcomes of calls, and caches them.
///
/// An outcome depends only on the callee, and is charged to a pass's budget whether or not it was cached. So the
/// cache's contents change how long a pass takes, but never its answer.
pub(super) struct Callees {
    /// Reserved in full, and filled by the first analysis.
    known: FixedVec<Option<Known>>,
    analysis: u64,
    /// The outcomes met on the way to the one being found.
    inner: FixedVec<(u64, Outcome)>,
    /// The registers that the callees of this pass write, for the few of which that was asked.
    written: FixedVec<(u64, u64)>,
    /// The worklist of the search at each depth. On the stack, they would be too large for a signal handler.
    paths: [Paths; MAX_DEPTH as usize],
    instruction: Instruction,
    steps: u16,
}

impl Callees {
    pub fn new(storage: &mut Storage) -> Self {
        Self {
            known: storage.vec(REMEMBERED),
            analysis: 0,
            inner: storage.vec(32),
            written: storage.vec(8),
            paths: core::array::from_fn(|_| Paths {
                starts: storage.vec(MAX_PATHS),
                taken: 0,
                overflowed: false,
            }),
            instruction: Instruction::new(),
            steps: 0,
        }
    }

    pub fn begin_analysis(&mut self) {
        self.analysis += 1;
        self.written.clear();
    }

    /// The outcome of a call to `callee`. What must be read to find it comes out of `budget`.
    pub fn outcome(&mut self, program: Program<'_>, callee: Position, budget: &mut u32) -> Outcome {
        let hash = callee.address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let (index, key) = (hash as usize % REMEMBERED, (program.image.id(), callee));
        let remembered = self.known.filled(|| None)[index].filter(|known| known.0 == key);
        let (_, outcome, cost, paid_by) = remembered.unwrap_or_else(|| {
            self.steps = MAX_STEPS;
            self.inner.clear();
            let outcome = self.nested(program, callee, 0);
            (key, outcome, MAX_STEPS - self.steps, 0)
        });
        if paid_by != self.analysis {
            *budget = budget.saturating_sub(cost.into());
        }
        self.known[index] = Some((key, outcome, cost, self.analysis));
        outcome
    }

    fn nested(&mut self, program: Program<'_>, callee: Position, depth: u8) -> Outcome {
        let outcome = match self.inner.iter().find(|it| it.0 == callee.address) {
            Some(&(_, outcome)) => return outcome,
            None if program.never_returns(callee.address) => return Outcome::Never,
            None if depth == MAX_DEPTH => return Outcome::Unknown,
            None => {
                reads_pc(program, callee).unwrap_or_else(|| self.search(program, callee, depth))
            }
        };
        self.inner.try_push((callee.address, outcome));
        outcome
    }

    /// Looks for a return, by control flow alone.
    fn search(&mut self, program: Program<'_>, callee: Position, depth: u8) -> Outcome {
        let (level, mut code) = (usize::from(depth), Reader::new(program));
        self.paths[level].begin(callee);
        let mut outcome = Outcome::Never;
        while let Some((mut at, mut sure)) = self.paths[level].next() {
            let mut slot = SlotFinder::default();
            let mut called = None;
            loop {
                if self.steps == 0 {
                    return Outcome::Unknown;
                }
                self.steps -= 1;
                if called.is_some_and(|call| program.leaves_function(call, at.address)) {
                    break;
                }
                if !code.decode(at, &mut self.instruction) {
                    outcome = Outcome::Unknown;
                    break;
                }
                let (flow, next) = (self.instruction.flow, self.instruction.next);
                let slot = slot.follow(&self.instruction);
                let never = || slot.is_some_and(|slot| program.never_returns(slot));
                if let Some((_, skipped)) = self.instruction.guard {
                    self.paths[level].add(skipped, sure);
                }
                called = called.filter(|_| matches!(flow, Flow::Padding));
                match flow {
                    Flow::Next | Flow::Padding | Flow::SystemCall(_) => {}
                    Flow::Branch(_, target) => self.paths[level].add(target, sure),
                    Flow::Jump(target) if program.never_returns(target.address) => break,
                    Flow::Call(target) if program.is_speculation_trap(next.address) => {
                        break self.paths[level].add(target, sure);
                    }
                    Flow::Jump(target) => break self.paths[level].add(target, sure),
                    Flow::Return(_, pops) if sure || pops != 0 => return Outcome::Returns(pops),
                    Flow::Stop => break,
                    Flow::TailCall | Flow::JumpTo(_) | Flow::CallTo(_) if never() => break,
                    // After a call that may be noreturn, this return may belong to the next function.
                    Flow::Return(..) => break outcome = Outcome::Unknown,
                    Flow::TailCall | Flow::JumpTo(_) => break outcome = Outcome::Unknown,
                    Flow::CallTo(_) => (called, sure) = (Some(at.address), false),
                    Flow::Call(target) => {
                        match self.nested(program, target, depth + 1) {
                            Outcome::Never => break,
                            _ if is_just_ahead(program, next, target) => break,
                            Outcome::Unknown => sure = false,
                            Outcome::Returns(_) | Outcome::ReadsPc(_) => {}
                        }
                        called = Some(at.address);
                    }
                }
                at = next;
            }
        }
        match self.paths[level].overflowed {
            true => Outcome::Unknown,
            false => outcome,
        }
    }

    /// The registers that a callee and its own callees may write. That is all of them, unless every path can be read.
    pub fn writes(&mut self, program: Program<'_>, callee: Position, budget: &mut u32) -> u64 {
        if let Some(&(_, written)) = self.written.iter().find(|it| it.0 == callee.address) {
            return written;
        }
        let (paths, instruction) = (&mut self.paths[0], &mut self.instruction);
        let (mut code, mut written) = (Reader::new(program), 0);
        paths.begin(callee);
        while written != u64::MAX
            && let Some((mut at, _)) = paths.next()
        {
            loop {
                *budget = budget.saturating_sub(1);
                let is_read = *budget > 0 && code.decode(at, instruction);
                written |= instruction.writes();
                (instruction.guard).inspect(|&(_, skipped)| paths.add(skipped, true));
                match instruction.flow {
                    _ if !is_read || paths.overflowed => written = u64::MAX,
                    Flow::Branch(_, to) | Flow::Jump(to) | Flow::Call(to) => paths.add(to, true),
                    Flow::CallTo(_) | Flow::JumpTo(_) | Flow::TailCall => written = u64::MAX,
                    _ => {}
                }
                if written == u64::MAX || !instruction.runs_on() {
                    break;
                }
                at = instruction.next;
            }
        }
        written |= program.link_mask();
        self.written.try_push((callee.address, written));
        written
    }
}

/// `mov (%esp), %reg; ret`
fn reads_pc(program: Program<'_>, callee: Position) -> Option<Outcome> {
    let code = program.image.code(callee.address);
    let (Arch::X86, &[0x8b, modrm, 0x24, 0xc3, ..]) = (program.image.arch(), code) else {
        return None;
    };
    (modrm & 0xc7 == 4).then_some(Outcome::ReadsPc(modrm >> 3))
}

/// Whether only padding lies between `at` and `target`. A call to the function that follows it has nothing to return to.
pub(super) fn is_just_ahead(program: Program<'_>, at: Position, target: Position) -> bool {
    let padding = || {
        (program.instructions(at))
            .take_while(|(at, it)| it.flow == Flow::Padding && at.address < target.address)
    };
    let distance = target.address.wrapping_sub(at.address);
    distance == 0 || distance < 64 && padding().any(|(_, it)| it.next.address == target.address)
}

/// The places still to search from, each with whether every call on the way there returns.
struct Paths {
    starts: FixedVec<(Position, bool)>,
    taken: u64,
    overflowed: bool,
}

impl Paths {
    fn begin(&mut self, first: Position) {
        self.starts.clear();
        self.starts.push((first, true));
        (self.taken, self.overflowed) = (0, false);
    }

    fn add(&mut self, start: Position, sure: bool) {
        let is_known = self.starts.iter().any(|it| it.0 == start && it.1 >= sure);
        self.overflowed |= !is_known && !self.starts.try_push((start, sure));
    }

    fn next(&mut self) -> Option<(Position, bool)> {
        let waiting = (0..self.starts.len()).filter(|index| self.taken >> index & 1 == 0);
        let index = waiting.max_by_key(|&index| self.starts[index].1)?;
        self.taken |= 1 << index;
        Some(self.starts[index])
    }
}

/// Follows the few instructions in which a stub computes the address of its GOT slot and loads it.
#[derive(Default)]
struct SlotFinder {
    address: Option<(Reg, u64)>,
    slot: Option<u64>,
}

impl SlotFinder {
    /// Executes one more instruction, and gives the slot that the last load read.
    fn follow(&mut self, instruction: &Instruction) -> Option<u64> {
        if instruction.clobbers != 0 {
            *self = Self::default();
        }
        for &op in instruction.ops() {
            let from = |register: Reg, offset: i32| {
                let (_, address) = self.address.filter(|&(holder, _)| holder == register)?;
                Some(address.wrapping_add_signed(offset.into()))
            };
            match op {
                Op::Address(to, address) => self.address = Some((to, address)),
                Op::Move(to, base, offset) => self.address = from(base, offset).map(|it| (to, it)),
                Op::Load(_, (base, offset), _) => self.slot = from(base, offset),
                _ => *self = Self::default(),
            }
        }
        self.slot
    }
}
