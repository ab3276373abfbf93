//! Chooses the pass that gives the rule for an address, and validates the function's start if that was guessed.

use core::ops::Range;

use super::ir::{Flow, Op, Position};
use super::pass::{Arena, Frame, Start};
use super::rows::Mark;
use super::{Program, start};
use crate::rule::Recover;
use crate::{Arch, Role};

/// The instructions that may be executed for one address. It is checked between passes, and each has its own limit.
pub(super) const BUDGET: u32 = 400_000;
/// How far from the entry point the code that runs before the first call can lie.
const ENTRY_REACH: u64 = 512;
/// What a scan for a direct call to a function is charged, in instructions of the budget.
const CALL_SEARCH_COST: u32 = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Answer {
    Frame(Frame),
    /// Nothing called this code: a program or a thread began in it.
    Root,
}

/// The search for one address's rule.
pub(super) struct Query<'a> {
    pub program: Program<'a>,
    pub arena: &'a mut Arena,
    pub budget: u32,
    /// The instruction that is running: the one at the pc, or the call before the return address.
    pub running: Position,
    /// The pc, or the last byte of that call.
    pub address: u64,
    /// If the answer is a row of a function: that function, and the row's addresses.
    pub row: Option<(usize, Range<u64>)>,
    /// The answer holds at this instruction, but no pass can go on from it.
    pub is_final: bool,
}

impl Query<'_> {
    pub fn answer(&mut self) -> Option<Answer> {
        if let Some(answer) = self.by_place() {
            return answer;
        }
        match self.by_known_start() {
            None if !self.is_final => self.by_search(),
            // After an indirect jump, every saved register is assumed clobbered. A search to a return may still recover them.
            Some(Answer::Frame(frame)) if frame.fp(self.program) == Recover::Undefined => {
                let found = (self.by_returning(false)).filter(|it| it.1 && it.0.cfa == frame.cfa);
                Some(Answer::Frame(found.map_or(frame, |it| it.0)))
            }
            answer => answer,
        }
    }

    /// The answer, if it needs no symbols.
    pub fn answer_without_symbols(&mut self) -> Option<Answer> {
        if (self.entry_nearby()).is_some_and(|entry| self.is_in_loader_entry(entry)) {
            return Some(Answer::Root);
        }
        self.by_place().is_none().then_some(())?;
        self.by_returning(false).and_then(|it| self.if_plain(it))
    }

    /// The answer in a program's entry code and in RISC-V's millicode, which do not follow the calling convention.
    pub fn by_place(&mut self) -> Option<Option<Answer>> {
        if self.is_in_entry_code() {
            return Some(Some(Answer::Root));
        }
        let is_in_millicode = self.program.image.arch() == Arch::Riscv64
            && super::isa::riscv64::is_in_millicode(self.program, self.running);
        is_in_millicode.then_some(None)
    }

    /// The row of the function that a symbol or a table's entry puts the address in.
    pub fn by_known_start(&mut self) -> Option<Answer> {
        let (program, here) = (self.program, self.running.address);
        let index = match program.image.function(here) {
            Some(function) if function.role == Role::Fragment => return None,
            Some(function) => self.function(program.position(function.address), Start::Symbol),
            // An entry may also be of a cold part, so its start needs proof.
            None => {
                let start = program.image.table_entry(here)?.start;
                self.function(Position::new(start, self.state()), Start::Guess)
            }
        };
        self.by_function(index)
    }

    /// The answer where no known start leads to the address.
    pub fn by_search(&mut self) -> Option<Answer> {
        let image = self.program.image;
        let nearby = self.by_returning(false);
        if let answer @ Some(_) = nearby.and_then(|it| self.if_plain(it)) {
            return answer;
        }
        // Data and dead code lie between a JIT compiler's functions, so a start is hard to guess there.
        let past_calls = image.is_generated().then(|| self.by_returning(true));
        if let Some(Some((frame, true))) = past_calls {
            return Some(Answer::Frame(frame));
        }
        let may_guess = image.function(self.running.address).is_none() && !image.is_excerpt();
        if may_guess && let answer @ Some(_) = self.by_guessed_start() {
            return answer;
        }
        let found = nearby.or_else(|| past_calls.unwrap_or_else(|| self.by_returning(true)));
        found.map(|(frame, _)| Answer::Frame(frame)).or_else(|| {
            let owner = start::owner(self.program, self.running.address, &mut self.budget)?;
            let index = self.function(owner, Start::Symbol);
            self.by_function(index)
        })
    }

    /// A path to a return with no call on it needs no other evidence, if its CFA is an offset from sp.
    fn if_plain(&self, (frame, is_sure): (Frame, bool)) -> Option<Answer> {
        frame.cfa.offset_from(self.program.facts.sp)?;
        is_sure.then_some(Answer::Frame(frame))
    }

    /// The instruction set, as a mode.
    pub fn state(&self) -> u32 {
        self.program.state(self.running)
    }

    fn by_function(&mut self, index: usize) -> Option<Answer> {
        let (program, rows) = (self.program, &mut self.arena.rows);
        // A function that has set up its frame pointer keeps that frame, whatever its callees and its returns do to sp.
        // V8's built-in functions pop their arguments.
        let is_anchored = match rows.at(index, self.address).0 {
            Mark::Frame(frame) => rows.frame(frame).is_by_frame_pointer(program),
            Mark::Cloned { .. } => false,
            _ => return None,
        };
        let function = &mut rows.functions[index];
        if !(is_anchored && function.start == Start::Symbol) {
            (!function.seen.contradicted).then_some(())?;
            if !function.is_proven(program) {
                // A sweep tries many starts among data, and a search for a call to each would be most of its time.
                let (is_sweep, origin) = (self.arena.is_for_sweep, function.origin);
                (!(is_sweep && function.seen.met_data && program.image.arch().is_x86()))
                    .then_some(())?;
                if function.is_called.is_none() || !is_sweep {
                    self.budget = self.budget.saturating_sub(CALL_SEARCH_COST);
                }
                let search = || start::is_called(program, origin);
                function
                    .is_called
                    .get_or_insert_with(search)
                    .then_some(())?;
            }
            function.is_trusted = true;
        }
        self.by_row(index)
    }

    /// The row for the address in a function whose start has been validated.
    pub fn by_row(&mut self, index: usize) -> Option<Answer> {
        match self.arena.rows.at(index, self.address) {
            (Mark::Frame(frame), range) => {
                self.row = Some((index, range));
                Some(Answer::Frame(*self.arena.rows.frame(frame)))
            }
            // After a `clone`, only the parent's path returns.
            (Mark::Cloned { is_bare }, _) => {
                self.is_final = true;
                let of_parent = self.by_returning(true).map(|it| Answer::Frame(it.0));
                of_parent.or(is_bare.then_some(Answer::Root))
            }
            _ => None,
        }
    }

    /// Tries the places where a function may start, from the nearest back to one that is proven.
    fn by_guessed_start(&mut self) -> Option<Answer> {
        let (program, address) = (self.program, self.running.address);
        let floor = start::floor(program, address);
        let mut tried_from = u64::MAX;
        // A thunk that only jumps through a pointer has no return to validate it. It is accepted if the
        // function before it has no indirect jump that could lead there.
        let mut thunk = None;
        // Code that ends in such a jump may also be an interpreter's handler that pushes arguments. So the search
        // continues, and an earlier function whose indirect jump leads there takes precedence.
        let mut found = None;
        // A sweep has already tried the starts that lie further back.
        let windows = if self.arena.is_for_sweep { 1 } else { 3 };
        for window in start::WINDOWS.into_iter().take(windows) {
            let from = floor.max(address.saturating_sub(window) & !3);
            for candidate in start::candidates(self, from, from == floor)
                .into_iter()
                .flatten()
            {
                let origin = candidate.position;
                if origin.address >= tried_from || self.budget == 0 {
                    continue;
                }
                let is_nearest = core::mem::replace(&mut tried_from, origin.address) == u64::MAX;
                let start = match program.role_at(origin.address) {
                    None | Some(Role::Fragment) => Start::Guess,
                    Some(_) => Start::Symbol,
                };
                let index = self.function(origin, start);
                let function = self.arena.rows.functions[index];
                let (answer, seen) = (self.by_function(index), function.seen);
                if self.is_final && found.is_none() || answer.is_some() && seen.dispatches {
                    return answer;
                }
                let is_aligned = origin.address.is_multiple_of(start::FUNCTION_ALIGNMENT);
                if seen.dispatches {
                    thunk = None;
                } else if answer.is_none() && is_nearest && is_aligned && function.is_thunk() {
                    (thunk, self.row) = (self.by_row(index), None);
                }
                if answer.is_some()
                    || candidate.has_prologue && !seen.contradicted && function.is_proven(program)
                {
                    let answer = *found.get_or_insert(answer.or(thunk));
                    if !seen.frameless_jump || self.arena.is_for_sweep {
                        return answer;
                    }
                }
            }
            if from == floor {
                let is_first = tried_from.saturating_sub(floor) <= start::FUNCTION_ALIGNMENT;
                return found.unwrap_or(thunk.filter(|_| is_first));
            }
        }
        found?
    }

    fn is_in_entry_code(&mut self) -> bool {
        let Some(entry) = self.entry_nearby() else {
            return false;
        };
        if self.is_in_loader_entry(entry) {
            return true;
        }
        let index = self.function(entry, Start::Entry);
        let rows = &self.arena.rows;
        // Older linkers give a library the start of its text, an ordinary function, as its entry point.
        rows.at(index, self.address).0 != Mark::Unreached && !rows.functions[index].seen.balanced
    }

    pub fn entry_nearby(&self) -> Option<Position> {
        let entry = self.program.position(self.program.image.entry_point()?);
        (self.running.address.wrapping_sub(entry.address) <= ENTRY_REACH).then_some(entry)
    }

    /// A dynamic loader's entry code runs straight through its calls, saving nothing for a caller,
    /// to a jump to the program.
    fn is_in_loader_entry(&self, entry: Position) -> bool {
        let program = self.program;
        let (mut protected, mut called) = (program.link_mask(), false);
        if program.facts.call_pushes() {
            protected = program.isa.preserved.into();
        }
        for (at, it) in program.instructions(entry) {
            match it.flow {
                _ if at.address - entry.address >= ENTRY_REACH => break,
                _ if it
                    .has(|op| matches!(op, Op::Store(from, ..) if protected >> from & 1 != 0)) =>
                {
                    break;
                }
                Flow::Call(_) => called = true,
                Flow::Next | Flow::Padding | Flow::Branch(..) => {}
                Flow::JumpTo(_) => return called && self.running.address <= at.address,
                _ => break,
            }
            protected &= !it.writes() | program.link_mask();
        }
        false
    }
}
