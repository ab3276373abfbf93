//! The rows of a whole function: one pass from its start, and one from each piece of it that only a computed jump
//! leads to, such as an interpreter's handlers.

use super::analysis::Query;
use super::ir::{Flow, Instruction, Position, Reg};
use super::pass::{Base, Goal, Observations, Pass, Start, Value};
use super::rows::{Function, Mark};
use super::{Program, linear, registers_in, start};
use crate::Arch;

/// The most instructions run for one function, unless it has so many bytes that they allow more.
const MAX_STEPS: u32 = 250_000;
const STEPS_PER_BYTE: u64 = 2;
/// Past a function's known end, the search for its handlers stops after this many inconclusive pieces in a row.
const MAX_SKIPPED: u32 = 8;

impl Query<'_> {
    /// The index in the arena's rows of the function that is taken to start at `origin`, whether or not it does.
    /// Its cost is charged to the budget. A walk is charged on a cache hit too, so that no answer depends on the cache.
    #[inline(never)] // Its frame must not lie under a second pass's: a signal handler has little stack.
    pub fn function(&mut self, origin: Position, start: Start) -> usize {
        let (program, arena) = (self.program, &mut *self.arena);
        let image = program.image.id();
        let mut known = arena.rows.functions.iter();
        let kept = known.rposition(|it| (it.origin, it.start, it.image) == (origin, start, image));
        let index = kept.unwrap_or_else(|| {
            let index = arena.rows.begin(image, origin, start);
            let bounds = match (program.bounds(origin.address), start) {
                (Some(it), Start::Inside) => it,
                (Some(it), Start::Symbol | Start::Guess) if it.start == origin.address => it,
                _ => 0..0,
            };
            let size = (bounds.end - bounds.start).min(arena.max_size);
            let steps = MAX_STEPS.max((size * STEPS_PER_BYTE) as u32);
            let mut pass = Pass::new(program, arena, bounds, steps);
            let mut seen = pass.run(origin, Goal::Rows(start));
            pass.keep();
            add_frontier(&mut pass, &mut seen);
            // A guessed start whose only returns cannot be explained is probably a handler itself.
            let may_be_entry = start == Start::Guess && (seen.balanced || !seen.unexplained);
            if seen.dispatches && (start == Start::Symbol || may_be_entry) {
                add_handlers(&mut pass, origin, &mut seen);
            }
            let cost = steps - pass.steps;
            let function = &mut arena.rows.functions[index];
            (function.seen, function.cost) = (seen, cost);
            index
        });
        if kept.is_none() || !arena.is_for_sweep {
            self.budget = self.budget.saturating_sub(arena.rows.functions[index].cost);
        }
        index
    }
}

/// Runs further passes from the jump targets that did not fit in the arena, each seeded with the rule at its jump.
fn add_frontier(pass: &mut Pass<'_>, seen: &mut Observations) {
    while let Some(&(at, mark)) = pass.arena.frontier.last() {
        let arena = &mut *pass.arena;
        arena.frontier.truncate(arena.frontier.len() - 1);
        let (Mark::Frame(frame), Mark::Unreached) = (mark, arena.rows.at_last(at.address).0) else {
            continue;
        };
        arena.seed.seed_from(pass.program, arena.rows.frame(frame));
        let found = pass.run(at, Goal::Rows(Start::Inside));
        if !found.contradicted {
            pass.keep();
            seen.add(&found);
        }
    }
}

/// All of a function's handlers run in the frame that it has at a computed jump. So that frame is assumed for each
/// piece of code that no path has reached, and accepted if the piece comes to another such jump, to the rest of the
/// function or to a return with the frame intact.
fn add_handlers(pass: &mut Pass<'_>, origin: Position, seen: &mut Observations) {
    let (program, arena) = (pass.program, &mut *pass.arena);
    let Some(at_dispatch) = &arena.at_dispatch else {
        return;
    };
    let (seed, facts) = (&mut arena.seed, program.facts);
    seed.clone_from(at_dispatch);
    // A handler may have changed any register that the function is free to.
    let has_frame_record = seed.has_frame_record(program);
    let is_free = |&register: &Reg| {
        seed.has_slot_with(Base::first(register).value())
            && !(register == facts.fp && has_frame_record)
            && !seed.points_into_frame(program, register)
    };
    let free = registers_in(program.isa.preserved.into()).filter(is_free);
    let mut kept = free.fold(program.kept_by_calls(), |kept, it| kept & !(1 << it));
    if !seed.has_slot_with(Base::RETURN_ADDRESS.value()) {
        kept |= program.link_mask();
    }
    seed.enter_call(program, kept);
    (seed.path.suspect, seed.path.watched) = (None, 0);
    let is_anchored = facts.call_pushes() && has_frame_record;
    if seen.contradicted && !is_anchored || seed.get(facts.sp) == Value::Unknown {
        return;
    }

    let (mut end, limit) = match pass.bounds.is_empty() {
        true => (seen.extent, start::ceiling(program, origin.address)),
        false => (pass.bounds.end, pass.bounds.end),
    };
    let (mut from, mut skipped) = (origin, None::<(Position, u32)>);
    while let Some(at) = next_unreached(pass, from, limit.max(end)) {
        let found = pass.run(at, Goal::Rows(Start::Inside));
        // Within the function, an aligned call will do for code that never comes back.
        let calls =
            found.aligned_call && !found.misaligned_call && program.image.arch() != Arch::X86;
        let is_inside = at.address < end;
        let belongs = match is_inside {
            true => found.intact || calls,
            false => found.balanced || found.intact && found.owns_frame,
        };
        from = past_run(pass, at);
        if belongs && !found.contradicted && !found.met_data {
            pass.keep();
            seen.saves |= pass.arena.seed.has_saved(program);
            seen.add(&found);
            if !is_inside {
                // The inconclusive pieces before this one lie inside the function after all, so try them again.
                (end, from) = (at.address, skipped.take().map_or(from, |(first, _)| first));
            }
        } else if !is_inside {
            let (_, count) = skipped.get_or_insert((at, 0));
            *count += 1;
            if found.contradicted || *count > MAX_SKIPPED {
                break;
            }
        }
    }
}

/// The first instruction from `from` on that has no row in the last function, and is no padding.
pub(super) fn next_unreached(pass: &mut Pass<'_>, from: Position, limit: u64) -> Option<Position> {
    let (program, rows, mut at) = (pass.program, &pass.arena.rows, from);
    let mut instruction = Instruction::new();
    while at.address < limit {
        pass.steps = pass.steps.checked_sub(1)?;
        let end = match (
            rows.at_last(at.address),
            linear::fill_end(program, at.address),
        ) {
            ((Mark::Unreached, gap), Some(end)) => end.min(gap.end),
            ((Mark::Unreached, _), _) => match program.decode(at, &mut instruction) {
                false => at.address + u64::from(program.isa.alignment),
                true if matches!(instruction.flow, Flow::Padding | Flow::Stop) => {
                    instruction.next.address
                }
                true => return Some(at),
            },
            ((_, range), _) => range.end,
        };
        at = program.after_exit(end, at);
    }
    None
}

/// The position after the straight run of instructions that begins at `at`.
pub(super) fn past_run(pass: &mut Pass<'_>, mut at: Position) -> Position {
    let (program, rows, mut instruction) = (pass.program, &pass.arena.rows, Instruction::new());
    let end = rows.at_last(at.address).1.end;
    while at.address < end && pass.steps > 0 && program.decode(at, &mut instruction) {
        (at, pass.steps) = (instruction.next, pass.steps - 1);
        if !instruction.runs_on() {
            break;
        }
    }
    program.after_exit(at.address.min(end), at)
}

impl Observations {
    /// Merges the evidence from a pass over another part of the function.
    fn add(&mut self, more: &Self) {
        self.aligned_call |= more.aligned_call;
        self.balanced |= more.balanced;
        self.balanced_and_aligned |= more.balanced_and_aligned;
        self.dispatches |= more.dispatches;
    }
}

impl Function {
    /// Whether the passes found enough evidence that a function starts at the origin.
    pub fn is_proven(&self, program: Program<'_>) -> bool {
        let seen = &self.seen;
        if self.start != Start::Guess {
            // A JIT compiler may leave it to a helper to build the frame.
            return seen.balanced || !seen.misaligned_call && !program.image.is_generated();
        }
        // An x86-64 call leaves sp out of alignment, which it is nowhere in a function's body.
        let is_aligned = (self.origin.address).is_multiple_of(start::FUNCTION_ALIGNMENT);
        let has_prologue = seen.saves || program.image.arch() == Arch::X86_64 && is_aligned;
        seen.balanced_and_aligned
            || seen.aligned_call
                && has_prologue
                && !(seen.misaligned_call || seen.unexplained || seen.met_data)
    }

    /// Whether the code does nothing but jump through a pointer.
    pub fn is_thunk(&self) -> bool {
        let seen = &self.seen;
        let calls = seen.aligned_call || seen.misaligned_call;
        seen.frameless_jump && !(seen.contradicted || seen.unexplained || seen.met_data || calls)
    }
}
