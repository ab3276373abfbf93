//! What a call does to its caller: whether it returns, and what it takes off the stack.

use super::ahead::movement;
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

    /// Whether some path from an instruction inside a function may come to a return.
    pub fn may_return(&mut self, program: Program<'_>, at: Position) -> bool {
        self.steps = MAX_STEPS;
        self.inner.clear();
        self.search(program, Path::at(at), 0) != Outcome::Never
    }

    fn nested(&mut self, program: Program<'_>, callee: Position, depth: u8) -> Outcome {
        // An inner callee leaves most of the steps to its caller, whose own code may settle the matter.
        let reserved = if depth == 0 { 0 } else { self.steps / 4 * 3 };
        let mut entry = Path::at(callee);
        match self.inner.iter().find(|it| it.0 == callee.address) {
            Some(&(_, outcome)) => return outcome,
            None if program.never_returns(callee.address) => return Outcome::Never,
            None if depth == MAX_DEPTH => return Outcome::Unknown,
            None => (entry.sp, self.steps) = (Some(0), self.steps - reserved),
        }
        let found = reads_pc(program, callee).unwrap_or_else(|| self.search(program, entry, depth));
        self.inner.try_push((callee.address, found));
        self.steps += reserved;
        found
    }

    /// Looks for a return, by control flow and the depth of the stack.
    fn search(&mut self, program: Program<'_>, first: Path, depth: u8) -> Outcome {
        let (level, mut code) = (usize::from(depth), Reader::new(program));
        self.paths[level].begin(first);
        let mut outcome = Outcome::Never;
        while let Some(mut path) = self.paths[level].next() {
            let (mut slot, mut called) = (SlotFinder::default(), None);
            loop {
                if self.steps == 0 {
                    return Outcome::Unknown;
                }
                self.steps -= 1;
                if called.is_some_and(|call| program.leaves_function(call, path.at.address)) {
                    break;
                }
                if !code.decode(path.at, &mut self.instruction) {
                    outcome = Outcome::Unknown;
                    break;
                }
                let (flow, next) = (self.instruction.flow, self.instruction.next);
                let slot = slot.follow(&self.instruction);
                let never = || slot.is_some_and(|slot| program.never_returns(slot));
                if let Some((_, at)) = self.instruction.guard {
                    self.paths[level].add(Path { at, ..path });
                }
                let moved = movement(program, &self.instruction);
                path.sp = path.sp.and_then(|sp| sp.checked_add(moved?));
                let is_astray = |sp| !path.sure && path.sp.is_some_and(|it| it != sp);
                called = called.filter(|_| matches!(flow, Flow::Padding));
                match flow {
                    Flow::Next | Flow::Padding | Flow::SystemCall(_) => {}
                    Flow::Branch(_, at) => self.paths[level].add(Path { at, ..path }),
                    Flow::Jump(target) if program.never_returns(target.address) => break,
                    Flow::Call(at) if program.is_speculation_trap(next.address) => {
                        path.sp = None;
                        break self.paths[level].add(Path { at, ..path });
                    }
                    Flow::Jump(at) => break self.paths[level].add(Path { at, ..path }),
                    Flow::Return(_, by) if path.sure || by != 0 => return Outcome::Returns(by),
                    Flow::Stop => break,
                    Flow::TailCall | Flow::JumpTo(_) | Flow::CallTo(_) if never() => break,
                    Flow::Return(..) if is_astray(program.facts.entry_cfa()) => break,
                    Flow::TailCall if is_astray(0) => break,
                    Flow::Return(..) => break outcome = Outcome::Unknown,
                    Flow::TailCall | Flow::JumpTo(_) => break outcome = Outcome::Unknown,
                    Flow::CallTo(_) if !path.passes_unknown_call(program) => break,
                    Flow::CallTo(_) => called = Some(path.at.address),
                    Flow::Call(target) => match self.nested(program, target, depth + 1) {
                        Outcome::Never => break,
                        _ if is_just_ahead(program, next, target) => break,
                        Outcome::Unknown if !path.passes_unknown_call(program) => break,
                        Outcome::Returns(1..) => (called, path.sp) = (Some(path.at.address), None),
                        _ => called = Some(path.at.address),
                    },
                }
                path.at = next;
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
        paths.begin(Path::at(callee));
        while written != u64::MAX
            && let Some(Path { mut at, .. }) = paths.next()
        {
            loop {
                *budget = budget.saturating_sub(1);
                let is_read = *budget > 0 && code.decode(at, instruction);
                written |= instruction.writes();
                (instruction.guard).inspect(|&(_, skipped)| paths.add(Path::at(skipped)));
                match instruction.flow {
                    _ if !is_read || paths.overflowed => written = u64::MAX,
                    Flow::Branch(_, to) | Flow::Jump(to) => paths.add(Path::at(to)),
                    Flow::Call(to) => paths.add(Path::at(to)),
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

/// A place to search from.
#[derive(Clone, Copy)]
struct Path {
    at: Position,
    /// Whether every call on the way returns. If one does not, the code after it may be the next function's. That returns
    /// with this function's frame still on the stack, and on x86-64 makes its calls out of alignment.
    sure: bool,
    /// How far sp is above its value at the callee's entry.
    sp: Option<i32>,
}

impl Path {
    fn at(at: Position) -> Self {
        let (sure, sp) = (true, None);
        Self { at, sure, sp }
    }

    /// False if the call shows that the path has left its function. On 32-bit x86 the callee may pop its arguments.
    fn passes_unknown_call(&mut self, program: Program<'_>) -> bool {
        let size = (self.sp).map_or(0, |sp| program.facts.entry_cfa().wrapping_sub(sp));
        let is_misaligned = size % i32::from(program.isa.stack_alignment) != 0;
        (self.sp).take_if(|_| is_misaligned || program.image.arch() == Arch::X86);
        core::mem::replace(&mut self.sure, false) || !is_misaligned
    }
}

/// The paths still to search.
struct Paths {
    starts: FixedVec<Path>,
    taken: u64,
    overflowed: bool,
}

impl Paths {
    fn begin(&mut self, first: Path) {
        self.starts.clear();
        self.starts.push(first);
        (self.taken, self.overflowed) = (0, false);
    }

    fn add(&mut self, new: Path) {
        let covers = |it: &Path| it.sure || !new.sure && (it.sp.is_none() || it.sp == new.sp);
        let is_known = self.starts.iter().any(|it| it.at == new.at && covers(it));
        self.overflowed |= !is_known && !self.starts.try_push(new);
    }

    fn next(&mut self) -> Option<Path> {
        let waiting = (0..self.starts.len()).filter(|index| self.taken >> index & 1 == 0);
        let index = waiting.max_by_key(|&index| self.starts[index].sure)?;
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
