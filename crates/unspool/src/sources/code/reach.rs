//! Whether a call can have led to a piece of code, by jumps alone: to cold parts, and in tail calls.
//!
//! It is a breadth-first search over functions. Each is decoded from start to end, which also finds the cases of its
//! switches and its landing pads. Code with no known bounds, and ARM's with its literal pools, is followed by its jumps.

use core::ops::Range;

use super::ahead::pass_over;
use super::callee::Outcome;
use super::ir::{Flow, Instruction, Op, Position};
use super::{Program, Reach, Reader, Route, row};
use crate::arch::bits::{any_position_of, word};
use crate::rule::{Cfa, ShortRule};
use crate::sources::{Image, Scratch};
use crate::support::storage::{FixedVec, Storage};
use crate::{Arch, CallingConvention, CodeAddress, Role};

/// The most instructions read for one call, by a walk and by a check. What lies beyond is unknown.
const WALK_STEPS: u32 = 16_000;
const CHECK_STEPS: u32 = 300_000;
/// The most computed jumps that are analysed for one call.
const MAX_COMPUTED_JUMPS: usize = 8;
/// The most instructions in a PLT stub.
const STUB_LENGTH: usize = 6;
/// With no symbols or CFI, a jump further than this is taken to leave its function.
const NEAR: u64 = 4096;

/// The memory of a search.
pub(crate) struct Worklist {
    /// Jump targets, each with the bounds of its function. They are empty if unknown.
    waiting: FixedVec<(Position, Route, u64, u64)>,
    /// Sorted: those targets, and the complement of the start of each function that is decoded as a whole.
    seen: FixedVec<u64>,
}

impl Worklist {
    /// For searches that meet at most so many jump targets.
    pub fn new(storage: &mut Storage, targets: usize) -> Self {
        Self {
            waiting: storage.vec(targets),
            seen: storage.vec(2 * targets),
        }
    }
}

/// Searches from the function at `target`, which has its state bits, for a piece of code, known by its start. It gives up at the first
/// path that it cannot follow, and tells no routes apart. `None` if no function is known to start there.
pub(crate) fn quick_reach(
    scratch: &mut Scratch,
    worklist: &mut Worklist,
    image: Image<'_>,
    target: u64,
    is_goal: &dyn Fn(&Range<u64>) -> bool,
) -> Option<Reach> {
    let program = Program::new(image)?;
    let target = program.position(target);
    // The bytes of other x86 instructions can look like a direct call, but hardly like one to a function's start.
    (image.extent(target.address)?.start == target.address)
        .then(|| Search::run(program, scratch, worklist, target, is_goal, true))
}

/// Searches from `target` for the code at `goal`, on every path that can be followed.
pub(crate) fn reach(
    program: Program<'_>,
    scratch: &mut Scratch,
    worklist: &mut Worklist,
    target: Position,
    goal: Option<u64>,
) -> Reach {
    let is_goal = |piece: &Range<u64>| goal.is_some_and(|goal| piece.contains(&goal));
    Search::run(program, scratch, worklist, target, &is_goal, false)
}

struct Search<'a> {
    program: Program<'a>,
    code: Reader<'a>,
    scratch: &'a mut Scratch,
    list: &'a mut Worklist,
    is_goal: &'a dyn Fn(&Range<u64>) -> bool,
    is_for_walk: bool,
    reach: Reach,
    steps: u32,
    /// Indirect jumps at which the CFI has a frame, so probably switches. They are analysed only if all else fails.
    switches: ([u64; MAX_COMPUTED_JUMPS], usize),
}

impl<'a> Search<'a> {
    fn run(
        program: Program<'a>,
        scratch: &'a mut Scratch,
        list: &'a mut Worklist,
        target: Position,
        is_goal: &'a dyn Fn(&Range<u64>) -> bool,
        is_for_walk: bool,
    ) -> Reach {
        list.waiting.clear();
        list.seen.clear();
        let mut search = Self {
            program,
            code: Reader::new(program),
            scratch,
            list,
            is_goal,
            is_for_walk,
            reach: Reach::default(),
            steps: if is_for_walk { WALK_STEPS } else { CHECK_STEPS },
            switches: Default::default(),
        };
        search.add(target, Route::Call);
        let mut next = 0;
        while !search.is_over()
            && let Some(&(at, route, start, end)) = search.list.waiting.get(next)
        {
            next += 1;
            search.reach.open |= program.is_retpoline(at.address);
            match Some(start..end).filter(|bounds| !bounds.is_empty()) {
                Some(bounds) if program.facts.state_bits == 0 => search.sweep(bounds, route),
                bounds => search.follow(at, bounds, route),
            }
        }
        let (mut reach, (switches, count)) = (search.reach, search.switches);
        if reach.found.is_none() && !reach.open && !(is_for_walk && reach.imports) {
            // With a frame on the stack, it is no tail call.
            let is_switch = |&at: &u64| has_frame(program, search.scratch, at) == Some(true);
            reach.open = !switches[..count].iter().all(is_switch);
        }
        reach
    }

    fn is_over(&self) -> bool {
        self.reach.found.is_some() || self.is_for_walk && (self.reach.open || self.reach.imports)
    }

    /// Whether a key is new.
    fn note(&mut self, key: u64) -> bool {
        let place = self.list.seen.binary_search(&key).err();
        place.map(|at| self.list.seen.insert(at, key)).is_some()
    }

    fn add(&mut self, target: Position, route: Route) {
        let program = self.program;
        let is_full = self.list.waiting.room() == 0 || self.list.seen.room() < 2;
        self.reach.open |= is_full;
        if is_full || !self.note(target.address) {
            return;
        }
        let extent = program.image.extent(target.address);
        let stub = stub_end(program, target).map(|end| target.address..end);
        if stub.as_ref().or(extent.as_ref()).is_some_and(self.is_goal) {
            self.reach.found = Some(route);
        }
        self.reach.imports |= stub.is_some();
        if self.is_for_walk && extent.is_none() && stub.is_none() {
            (self.reach.open, self.reach.unbounded) = (true, Some(target.address));
        }
        let Range { start, end } = extent.unwrap_or(0..0);
        let is_swept = start < end && program.facts.state_bits == 0;
        if stub.is_none() && (!is_swept || self.note(!start)) {
            self.list.waiting.push((target, route, start, end));
            if self.is_for_walk && !self.is_over() && self.has_jump_to_goal(start..end) {
                self.reach.found = Some(route);
            }
        }
    }

    /// Whether an x86 function holds the bytes of a `jmp rel32` to the goal's first instruction. That is the usual
    /// tail call, which other bytes hardly ever spell, and looking for it takes a tenth of the time of decoding.
    fn has_jump_to_goal(&self, bounds: Range<u64>) -> bool {
        let (image, length) = (self.program.image, bounds.end - bounds.start);
        let code = image.code(bounds.start);
        let code = &code[..length.min(self.steps.into()).min(code.len() as u64) as usize];
        let is_goal_at = |target: u64| {
            !bounds.contains(&target)
                && (self.is_goal)(&(target..target))
                && image.extent(target).is_some_and(|it| it.start == target)
        };
        image.arch().is_x86()
            && any_position_of(0xe9, code, |offset| {
                let next = bounds.start + offset as u64 + 5;
                let by = word(&code[offset + 1..]);
                by.is_some_and(|by| is_goal_at(next.wrapping_add_signed((by as i32).into())))
            })
    }

    fn decode(&mut self, at: Position, instruction: &mut Instruction) -> bool {
        self.steps = self.steps.saturating_sub(1);
        let decoded = self.steps > 0 && self.code.decode(at, instruction);
        self.reach.open |= !decoded;
        decoded
    }

    fn sweep(&mut self, bounds: Range<u64>, route: Route) {
        let (program, mut instruction) = (self.program, Instruction::new());
        let (mut at, mut previous, mut runs_on) = (Position::at(bounds.start), None, true);
        // MSVC cuts a function into several entries, also after a call. One that never returns has a trap behind it.
        let is_windows = program.image.convention() == CallingConvention::Windows;
        while at.address < bounds.end {
            let before = previous.replace(at);
            if program.image.arch() == Arch::X86_64
                && self.steps > 1
                && let Some((length, by)) = pass_over(self.code.bytes(at.address))
                && bounds.contains(&at.address.wrapping_add_signed(i64::from(length) + by))
            {
                at.address += u64::from(length);
                (self.steps, runs_on) = (self.steps - 1, true);
                continue;
            }
            if self.is_over() || !self.decode(at, &mut instruction) {
                return;
            }
            self.jumps(at, &instruction, Some(&bounds), route);
            runs_on = match instruction.flow {
                Flow::Padding => runs_on,
                Flow::Call(_) | Flow::CallTo(_) => is_windows,
                _ => instruction.runs_on(),
            };
            // `push` and `ret` make a jump, and so does a retpoline.
            self.reach.open |= matches!(instruction.flow, Flow::Return(..) | Flow::JumpTo(_))
                && program.facts.call_pushes()
                && before.is_some_and(|before| stores_to_top(program, before));
            at = instruction.next;
        }
        // Assembly may fall from one function into the next.
        if runs_on && !self.is_over() {
            self.add(at, route.max(Route::Jump));
        }
    }

    fn follow(&mut self, start: Position, bounds: Option<Range<u64>>, route: Route) {
        let (program, mut instruction, mut at) = (self.program, Instruction::new(), start);
        while !self.is_over() && self.decode(at, &mut instruction) {
            self.jumps(at, &instruction, None, route);
            let call = at.address;
            at = instruction.next;
            if let Some((_, skipped)) = instruction.guard {
                self.add(skipped, route);
            }
            let goes_on = match instruction.flow {
                Flow::Next | Flow::Padding | Flow::Branch(..) | Flow::SystemCall(_) => true,
                Flow::CallTo(_) => !program.leaves_function(call, at.address),
                Flow::Call(callee) => {
                    !program.leaves_function(call, at.address) && self.may_return(callee)
                }
                _ => false,
            };
            if !goes_on || self.list.seen.binary_search(&at.address).is_ok() {
                break;
            }
            let is_inside = match &bounds {
                Some(bounds) => bounds.contains(&at.address),
                None => program.image.extent(at.address).is_none(),
            };
            if !is_inside {
                self.add(at, route.max(Route::Jump));
                break;
            }
        }
        if bounds.is_none() && (self.is_goal)(&(start.address..at.address)) {
            self.reach.found = Some(route);
        }
    }

    /// A walk follows only code with known bounds, which end the path anyway.
    fn may_return(&mut self, callee: Position) -> bool {
        let Some(code) = self.scratch.code.as_mut().filter(|_| !self.is_for_walk) else {
            return true;
        };
        let callees = &mut code.0[0].callees;
        callees.begin_analysis();
        callees.outcome(self.program, callee, &mut self.steps) != Outcome::Never
    }

    /// Adds an instruction's jump target to the worklist, unless it lies in `swept`, which is decoded as a whole.
    fn jumps(
        &mut self,
        at: Position,
        instruction: &Instruction,
        swept: Option<&Range<u64>>,
        route: Route,
    ) {
        match instruction.flow {
            Flow::Jump(target) | Flow::Branch(_, target)
                if !swept.is_some_and(|swept| swept.contains(&target.address)) =>
            {
                let is_taken = matches!(instruction.flow, Flow::Jump(_));
                let how = (!self.is_for_walk).then(|| self.kind_of_jump(at, target, is_taken));
                self.add(target, route.max(how.unwrap_or(route)));
            }
            Flow::TailCall => self.reach.imports = true,
            Flow::JumpTo(_) if !self.reach.open => {
                // Only a check analyses a function that has no table.
                let is_switch = swept.is_some()
                    && has_frame_by_table(self.program.image, self.scratch, at.address)
                        .unwrap_or(!self.is_for_walk);
                self.reach.has_switch = true;
                let (switches, count) = &mut self.switches;
                match switches.get_mut(*count).filter(|_| is_switch) {
                    Some(free) => (*free, *count) = (at.address, *count + 1),
                    None => self.reach.open = true,
                }
            }
            _ => {}
        }
    }

    fn kind_of_jump(&self, from: Position, to: Position, always: bool) -> Route {
        let program = self.program;
        let there = program.bounds(to.address);
        match program.role_at(to.address) {
            _ if there.is_some() && there == program.bounds(from.address) => Route::Call,
            Some(Role::Fragment) => Route::Jump,
            Some(_) => Route::TailCall,
            None if stub_end(program, to).is_some() => Route::TailCall,
            None => match there {
                Some(there) if always && there.start == to.address => Route::TailCall,
                None if from.address.abs_diff(to.address) < NEAR => Route::Call,
                _ => Route::Jump,
            },
        }
    }
}

/// Whether the function that runs at `address` has a frame set up there, by code analysis.
fn has_frame(program: Program<'_>, scratch: &mut Scratch, address: u64) -> Option<bool> {
    let address = CodeAddress::Exact(address);
    let row = row::<ShortRule>(scratch.code.as_mut()?, program.image, address)?;
    Some(row.rule.is_ok_and(|it| is_framed(program.image, it.cfa)))
}

fn has_frame_by_table(image: Image<'_>, scratch: &mut Scratch, address: u64) -> Option<bool> {
    let row = image.row::<ShortRule>(scratch, CodeAddress::Exact(address))?;
    Some(is_framed(image, row.rule.ok()?.cfa))
}

fn is_framed(image: Image<'_>, cfa: Cfa) -> bool {
    let facts = image.arch().facts();
    cfa.offset_from(facts.sp) != Some(facts.entry_cfa())
}

/// Whether an address lies in a cold part, by its symbol or because its table begins with a frame. A jump table or
/// an exception may be the only way there.
pub(crate) fn is_cold_part(scratch: &mut Scratch, image: Image<'_>, address: u64) -> bool {
    let is_framed = |it: Range<u64>| has_frame_by_table(image, scratch, it.start) == Some(true);
    (image.function(address)).is_some_and(|it| it.role == Role::Fragment)
        || image.table_entry(address).is_some_and(is_framed)
}

/// Whether it may lie in a cold part: neither a symbol nor a frameless first instruction shows a function's start.
pub(crate) fn may_be_cold_part(program: Program<'_>, scratch: &mut Scratch, address: u64) -> bool {
    let is_bare = |it: Range<u64>| has_frame(program, scratch, it.start) == Some(false);
    program.image.function(address).is_none() && !program.bounds(address).is_some_and(is_bare)
}

/// The end of the PLT stub at `start`, if there is one. A function of its own is none.
pub(crate) fn stub_end(program: Program<'_>, start: Position) -> Option<u64> {
    let (mut at, mut instruction) = (start, Instruction::new());
    program.symbol(start.address).is_none().then_some(())?;
    for _ in 0..STUB_LENGTH {
        program.decode(at, &mut instruction).then_some(())?;
        match instruction.flow {
            Flow::TailCall => return Some(instruction.next.address),
            Flow::Next | Flow::Padding => at = instruction.next,
            // Thumb code enters an ARM stub by a jump that only changes state.
            Flow::Jump(to) if to.mode != at.mode && to.address.wrapping_sub(at.address) <= 4 => {
                at = to
            }
            _ => return None,
        }
    }
    None
}

/// Whether an instruction pushes a word, or overwrites the one on top of the stack.
fn stores_to_top(program: Program<'_>, at: Position) -> bool {
    let (mut instruction, sp) = (Instruction::new(), program.facts.sp);
    let is_top = |op| matches!(op, Op::Store(_, (base, -8..=0), _) if base == sp);
    program.decode(at, &mut instruction) && instruction.has(is_top)
}
