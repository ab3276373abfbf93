//! The analysis as a table uses it: by rising address, and in time that is linear in the size of the code.
//!
//! A walk queries one address, and without a symbol searches backwards for its function's start. A sweep reaches each
//! start before the rest of the function, and keeps the rows that it finds there.

use super::analysis::{Answer, Query};
use super::ir::Position;
use super::linear::shape;
use super::pass::{Frame, Start};
use super::rows::Mark;

/// Failed searches are rate-limited by a token bucket that fills with the bytes swept. This is its size, in instructions.
/// OpenSSL's assembly has hundreds of KiB of data among its code, and each search there fails slowly.
const MAX_DEBT: u64 = 50_000;
/// The most instructions executed in one search.
const BUDGET: u32 = 20_000;
/// A second bucket limits all passes, since functions that share their code would take quadratic time. It holds this many
/// instructions beyond what the largest function needs.
const MAX_WORK: u64 = 1_000_000;
const WORK_PER_BYTE: u64 = 16;

#[derive(Default)]
pub(super) struct Sweep {
    /// The highest address that has been asked about.
    address: u64,
    debt: u64,
    /// The trusted function that gave the last answer.
    pub function: Option<usize>,
}

impl Sweep {
    pub fn is_throttled(&self) -> bool {
        self.debt > MAX_DEBT
    }

    pub fn answer(&mut self, query: &mut Query<'_>) -> Option<Answer> {
        let passed = query.address.saturating_sub(self.address);
        // ARM has literals after most functions, so it needs more.
        let allowed = match query.program.image.arch().is_x86() {
            true => passed.div_ceil(2),
            false => passed.saturating_mul(2),
        };
        self.debt = self.debt.saturating_sub(allowed);
        (self.address, self.function) = (self.address + passed, None);
        let arena = &mut *query.arena;
        arena.work = (arena.work).saturating_sub(passed.saturating_mul(WORK_PER_BYTE));
        if arena.work > MAX_WORK + 4 * arena.max_size {
            self.debt = self.debt.max(MAX_DEBT + 1);
            return None;
        }
        if let Some(answer) = query.by_place() {
            return answer;
        }
        let mut answer = query.by_known_start();
        if answer.is_none() && !query.is_final {
            query.budget = BUDGET;
            answer = by_trusted_function(query)
                .or_else(|| (!query.is_final).then(|| self.by_search(query))?);
            // A search that yields rows for the code ahead is not charged to the rate limit.
            let functions = &query.arena.rows.functions;
            let gained = query.row.as_ref().map_or(0, |row| functions[row.0].cost);
            let spent = BUDGET - query.budget;
            self.debt += u64::from(spent.saturating_sub(gained.saturating_mul(4)));
        }
        // Near the entry point and in generated code the answer can differ at each address, so no range is reported.
        let entry = query.program.image.entry_point().unwrap_or(u64::MAX);
        let is_special = query.entry_nearby().is_some() || query.program.image.is_generated();
        (query.row).take_if(|(_, range)| is_special || range.contains(&entry));
        let is_trusted = |&index: &usize| query.arena.rows.functions[index].is_trusted;
        self.function = query.row.as_ref().map(|row| row.0).filter(is_trusted);
        answer
    }

    fn by_search(&self, query: &mut Query<'_>) -> Option<Answer> {
        let program = query.program;
        let origin = Position::new(query.running.address, query.state());
        (self.debt <= 2 * MAX_DEBT || shape(program.image, origin.address).saves_link)
            .then_some(())?;
        // Mostly the next function begins here. A return with the stack in balance proves that.
        let is_pc = query.address == origin.address;
        if is_pc && query.running == origin && program.image.function(origin.address).is_none() {
            let index = query.function(origin, Start::Guess);
            let function = &mut query.arena.rows.functions[index];
            let seen = function.seen;
            if seen.balanced_and_aligned && !(seen.contradicted || seen.met_data) {
                function.is_trusted = true;
                return query.by_row(index);
            }
        }
        (!self.is_throttled()).then_some(())?;
        let answer = query.by_search()?;
        if let (Answer::Frame(frame), None, true) = (&answer, &query.row, is_pc && !query.is_final)
        {
            go_on_from(query, frame);
        }
        Some(answer)
    }
}

fn by_trusted_function(query: &mut Query<'_>) -> Option<Answer> {
    let (rows, image, address) = (&query.arena.rows, query.program.image.id(), query.address);
    let has_row = |&index: &usize| {
        let it = &rows.functions[index];
        let mark = (it.is_trusted && it.image == image).then(|| rows.at(index, address).0);
        matches!(mark, Some(Mark::Frame(_) | Mark::Cloned { .. }))
    };
    let index = (0..rows.functions.len()).rev().find(has_row)?;
    query.by_row(index)
}

/// Seeds a pass from the rule at one instruction, to get the rows of all the code that is reachable from it.
fn go_on_from(query: &mut Query<'_>, frame: &Frame) {
    query.arena.seed.seed_from(query.program, frame);
    let index = query.function(query.running, Start::Inside);
    let function = &mut query.arena.rows.functions[index];
    function.is_trusted = !(function.seen.contradicted || function.seen.met_data);
    query.row = function.is_trusted.then_some((index, 0..0));
}
