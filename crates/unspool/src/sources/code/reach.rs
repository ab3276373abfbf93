//! All the code that can be running while a call to one function is the innermost.

use alloc::collections::{BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::ops::Range;

use crate::rule::Cfa;
use crate::sources::code::callee::Outcome;
use crate::sources::code::ir::{Flow, Instruction, Op, Position};
use crate::sources::code::{Analysis, Program, Scratch, analyze};
use crate::{CodeAddress, Role};

/// The most instructions read for one call target. What lies beyond is unknown.
const MAX_STEPS: u32 = 300_000;
/// The most computed jumps that are analysed for one call target.
const MAX_COMPUTED_JUMPS: u32 = 8;
/// The most instructions in a PLT stub.
const STUB_LENGTH: usize = 6;
/// With no symbols or CFI, a jump further than this is taken to leave its function.
const NEAR: u64 = 4096;

/// How control gets from the call to a piece of code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Route {
    /// It is the function that was called.
    Call,
    /// It is a cold part of that function, or there is no telling.
    Jump,
    TailCall,
}

#[derive(Default)]
pub(crate) struct Reach {
    pieces: Vec<(Range<u64>, Route)>,
    /// The target is a PLT stub.
    pub is_stub: bool,
    /// The target stands in for a call through a register.
    pub is_retpoline: bool,
    /// Some path jumps through the GOT.
    pub imports: bool,
    /// Some path cannot be followed.
    pub open: bool,
    pub has_switch: bool,
}

struct Search<'a> {
    program: Program<'a>,
    scratch: &'a mut Scratch,
    reach: Reach,
    waiting: VecDeque<(Position, Route)>,
    seen: BTreeSet<u64>,
    steps: u32,
    computed_jumps: u32,
}

impl Reach {
    pub fn from(program: Program<'_>, scratch: &mut Scratch, target: Position) -> Self {
        let reach = Self {
            is_stub: stub_end(program, target).is_some(),
            is_retpoline: is_retpoline(program, target),
            ..Self::default()
        };
        let waiting = VecDeque::from([(target, Route::Call)]);
        let mut search = Search {
            program,
            scratch,
            reach,
            waiting,
            seen: BTreeSet::new(),
            steps: MAX_STEPS,
            computed_jumps: 0,
        };
        while let Some((start, route)) = search.waiting.pop_front() {
            search.visit(start, route);
        }
        search.reach
    }

    pub fn find(&self, address: u64) -> Option<Route> {
        self.pieces
            .iter()
            .filter(|(range, _)| range.contains(&address))
            .map(|&(_, route)| route)
            .min()
    }
}

impl Search<'_> {
    fn visit(&mut self, start: Position, route: Route) {
        let program = self.program;
        if let Some(end) = stub_end(program, start) {
            self.reach.imports = true;
            return self.reach.pieces.push((start.address..end, route));
        }
        self.reach.open |= is_retpoline(program, start);
        let bounds = program.bounds(start.address);
        if let Some(bounds) = bounds
            .clone()
            .filter(|bounds| self.seen.insert(!bounds.start))
        {
            self.reach.pieces.push((bounds.clone(), route));
            // Reading straight through finds the cases of switches and the landing pads too.
            if program.facts.state_bits == 0 {
                self.sweep(bounds, route);
            }
        }
        if bounds.is_none() || program.facts.state_bits != 0 {
            self.follow(start, bounds, route);
        }
    }

    fn decode(&mut self, at: Position, instruction: &mut Instruction) -> bool {
        self.steps = self.steps.saturating_sub(1);
        let decoded = self.steps > 0 && self.program.decode(at, instruction);
        self.reach.open |= !decoded;
        decoded
    }

    fn sweep(&mut self, bounds: Range<u64>, route: Route) {
        let mut instruction = Instruction::new();
        let mut at = Position::at(bounds.start);
        let mut runs_on = true;
        while at.address < bounds.end {
            if !self.decode(at, &mut instruction) {
                return;
            }
            self.jumps(at, &instruction, Some(&bounds), route);
            if instruction.flow != Flow::Padding {
                runs_on = matches!(instruction.flow, Flow::Next | Flow::Branch(..));
            }
            at = instruction.next;
        }
        // Assembly may fall from one function into the next.
        if runs_on {
            self.add(at, route.max(Route::Jump));
        }
    }

    fn follow(&mut self, start: Position, bounds: Option<Range<u64>>, route: Route) {
        let program = self.program;
        let mut instruction = Instruction::new();
        let mut at = start;
        while self.decode(at, &mut instruction) {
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
                    let callees = &mut self.scratch.0[0].callees;
                    callees.begin_analysis();
                    !program.leaves_function(call, at.address)
                        && callees.outcome(program, callee, &mut self.steps) != Outcome::Never
                }
                _ => false,
            };
            if !goes_on || self.seen.contains(&at.address) {
                break;
            }
            if program.bounds(at.address) != bounds {
                self.add(at, route.max(Route::Jump));
                break;
            }
        }
        if bounds.is_none() {
            self.reach.pieces.push((start.address..at.address, route));
        }
    }

    /// Takes in where an instruction jumps. What lies in `swept` is read anyway.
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
                let how = self.kind_of_jump(at, target, matches!(instruction.flow, Flow::Jump(_)));
                self.add(target, route.max(how));
            }
            Flow::TailCall => self.reach.imports = true,
            Flow::JumpTo(_) if !self.reach.open => {
                // With a frame on the stack, it is no tail call.
                self.computed_jumps += 1;
                let is_switch = swept.is_some()
                    && self.computed_jumps <= MAX_COMPUTED_JUMPS
                    && has_frame(self.program, self.scratch, at.address);
                self.reach.has_switch = true;
                self.reach.open = !is_switch;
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

    fn add(&mut self, target: Position, route: Route) {
        if self.steps > 0 && self.seen.insert(target.address) {
            self.waiting.push_back((target, route));
        }
    }
}

/// Whether the function that runs at `address` surely has something on the stack.
fn has_frame(program: Program<'_>, scratch: &mut Scratch, address: u64) -> bool {
    let empty = Cfa::Register {
        register: program.facts.sp,
        offset: program.first_cfa().offset,
    };
    matches!(analyze(scratch, program.image, CodeAddress::Exact(address)), Analysis::Rule(rule) if rule.cfa != empty)
}

/// Whether an address may lie in a cold part: nothing shows that what holds it can be called.
pub(crate) fn is_fragment(program: Program<'_>, scratch: &mut Scratch, address: u64) -> bool {
    match (program.image.function(address), program.bounds(address)) {
        (Some(function), _) => function.role == Role::Fragment,
        (None, Some(bounds)) => {
            has_frame(program, scratch, bounds.start)
                || analyze(scratch, program.image, CodeAddress::Exact(bounds.start))
                    == Analysis::Unknown
        }
        (None, None) => true,
    }
}

/// The end of the PLT stub at `start`, if there is one. A function of its own is none.
fn stub_end(program: Program<'_>, start: Position) -> Option<u64> {
    let mut instruction = Instruction::new();
    let mut at = start;
    if program
        .image
        .function(start.address)
        .is_some_and(|function| function.size > 0)
    {
        return None;
    }
    for _ in 0..STUB_LENGTH {
        match program
            .decode(at, &mut instruction)
            .then_some(instruction.flow)?
        {
            Flow::TailCall => return Some(instruction.next.address),
            Flow::Next | Flow::Padding => at = instruction.next,
            // Thumb code enters an ARM stub by a jump that only changes state.
            Flow::Jump(target)
                if target.mode != at.mode && target.address.wrapping_sub(at.address) <= 4 =>
            {
                at = target
            }
            _ => return None,
        }
    }
    None
}

/// A retpoline calls code that overwrites its own return address.
fn is_retpoline(program: Program<'_>, start: Position) -> bool {
    let mut instruction = Instruction::new();
    if !program.decode(start, &mut instruction) || !program.image.arch().is_x86() {
        return false;
    }
    let Flow::Call(inner) = instruction.flow else {
        return false;
    };
    program.decode(inner, &mut instruction)
        && matches!(instruction.ops(), &[Op::Store { base, offset: 0, .. }] if base == program.facts.sp)
}
