//! Checks a table's entry against the instructions that it describes.
//!
//! One pass is seeded from the entry's first row, and [compares](super::pass) every other row with the symbolic state
//! at its instructions. Another pass is seeded at each case of a switch that the first could not follow.

use alloc::vec::Vec;
use core::ops::Range;

use super::function::{next_unreached, past_run};
use super::ir::{Op, Position};
use super::linear::{only_position, shape};
use super::pass::{Arena, Goal, Pass, Start};
use super::rows::Mark;
use super::{Claims, Finding, MAX_CHECKED, Program, Report, Scratch};
use crate::Arch;
use crate::rule::{Cfa, Columns, Recover, Rule, ShortRule};
use crate::sources::Image;

/// The instructions that may be run for each of an entry's bytes, and for the entry itself.
const STEPS_PER_BYTE: u32 = 8;
const MIN_STEPS: u32 = 20_000;

/// Gives the false rows of an entry by rising address. False if none of its code could be checked.
pub(crate) fn verify(
    scratch: &mut Scratch,
    image: Image<'_>,
    entry: &Range<u64>,
    claims: &mut Claims,
    report: &mut Report,
) -> bool {
    let findings = &mut report.findings;
    let size = entry.end.saturating_sub(entry.start);
    let has_code = size <= MAX_CHECKED && size <= image.code(entry.start).len() as u64;
    findings.clear();
    claims.data.clear();
    let (Some(program), arena) = (Program::new(image).filter(|_| has_code), &mut scratch.0[0])
    else {
        return false;
    };
    let is_checked = check(program, arena, entry, claims, findings).is_some();
    // Assembly may keep its constants inside the entry. They look like code that has false rows.
    if !findings.is_empty() {
        claims.data = constants(program, arena, entry);
        if !claims.data.is_empty() {
            findings.clear();
            check(program, arena, entry, claims, findings);
        }
        let mut end = entry.start;
        let ranges = reached(arena, entry).map(|(_, range)| range);
        let gaps = ranges.chain(Some(entry.end..entry.end));
        let gaps = gaps.map(|range| core::mem::replace(&mut end, range.end)..range.start);
        report.unchecked.extend(gaps.filter(|gap| !gap.is_empty()));
    }
    is_checked
}

/// How many instructions the last [`verify`] checked.
pub(crate) fn instructions_checked(scratch: &Scratch, image: Image<'_>, entry: &Range<u64>) -> u64 {
    let starts = |(_, range): (Mark, Range<u64>)| {
        let next = move |&at: &u64| Some(shape(image, at).end).filter(|&end| end < range.end);
        core::iter::successors(Some(range.start), next)
    };
    reached(&scratch.0[0], entry).flat_map(starts).count() as u64
}

fn check(
    program: Program<'_>,
    arena: &mut Arena,
    entry: &Range<u64>,
    claims: &mut Claims,
    findings: &mut Vec<Finding>,
) -> Option<()> {
    let (facts, image) = (program.facts, program.image);
    let origin = only_position(program, entry.start)?;
    let at_entry = Rule::at_entry(facts).short(facts);
    let first = match claims.is_at_calls || is_filled_later(program, origin, claims.rule(0)?) {
        true => at_entry,
        false => *claims.rule(0)?,
    };
    claims.rows.iter().find(|row| row.1.is_some())?;
    arena.rows.begin(image.id(), origin, Start::Inside);
    arena.seed.seed_from_row(program, 0, &first);
    if claims.rule(0) != Some(&first) {
        // The seed is the ABI's state on entry, so the first row is checked like any other.
        (arena.seed.path.is_after_call, arena.seed.path.watched) = (false, 0);
    }
    arena.seed.path.is_seeded = first != at_entry;
    let steps = MIN_STEPS + STEPS_PER_BYTE * (entry.end - entry.start) as u32;
    let mut pass = Pass::new(program, arena, entry.clone(), steps);
    // ARM has its literals among the cases of a switch.
    let has_data = image.arch() == Arch::Arm || claims.has_tables_among_code || claims.is_at_calls;
    pass.claims = Some(claims);

    let (mut at, mut dispatches, mut is_sure, mut is_false) = (origin, false, true, false);
    loop {
        let seen = pass.run(at, Goal::Rows(Start::Inside));
        (!seen.enters_millicode).then_some(())?;
        if at == origin || !seen.met_data {
            pass.keep();
            (dispatches, is_false) = (dispatches | seen.dispatches, is_false | seen.has_false_row);
            is_sure &= !seen.contradicted && (seen.balanced || !seen.has_doubt);
            let claims = pass.claims.as_deref()?;
            findings.extend(claims.conflicts.iter().filter_map(|&(address, code)| {
                let table = *claims.rule(claims.find(address, 0))?;
                let range = address..shape(image, address).end;
                Some(Finding::new(range, table, code, false))
            }));
            findings
                .extend(false_seed(program, claims, at.address).filter(|_| !seen.has_false_row));
        } else {
            at = past_run(&mut pass, at);
        }
        let next = (dispatches && !has_data).then(|| next_case(&mut pass, at, entry.end));
        let Some(Some(next)) = next else { break };
        at = next;
    }
    if is_false {
        for (mark, range) in reached(arena, entry).filter(|(mark, _)| *mark != Mark::Holds) {
            let code = match mark {
                Mark::Frame(frame) => Some(arena.rows.frame(frame).rule(program)),
                _ => None,
            };
            let mut start = range.start;
            for &(end, table) in &claims.rows[claims.find(start, 0) as usize..] {
                let range = core::mem::replace(&mut start, end)..end.min(range.end);
                if range.is_empty() {
                    break;
                }
                findings.extend(table.map(|table| Finding::new(range, table, code, is_sure)));
            }
        }
    }
    findings.sort_by_key(|finding| finding.range.start);
    findings.dedup_by(|later, earlier| later.range.start < earlier.range.end);
    Some(())
}

/// Rows that agree with each other, but not with the return after them, are all off by the same amount.
fn false_seed(program: Program<'_>, claims: &Claims, seed: u64) -> Option<Finding> {
    let &(exit, at_exit) = claims.conflicts.first().filter(|it| it.0 > seed)?;
    let row = |address| claims.rows.get(claims.find(address, 0) as usize).copied();
    let ((end, table), register) = (row(seed)?, program.facts.sp);
    let size = |rule: Option<ShortRule>| rule?.cfa.offset_from(register);
    let offset = size(table)?.checked_add(size(at_exit)?.checked_sub(size(row(exit)?.1)?)?)?;
    let cfa = Cfa::Register { register, offset };
    let code = Some(ShortRule { cfa, ..table? });
    Some(Finding::new(seed..end.min(exit), table?, code, false))
}

/// Whether an entry's first row has the return address in a register that its code has yet to copy it to. A return
/// column holds for a whole FDE, and glibc's `rawmemchr` on aarch64 names x15.
fn is_filled_later(program: Program<'_>, at: Position, first: &ShortRule) -> bool {
    let (Recover::Register { register, .. }, Some(lr)) = (first.return_address, program.facts.lr)
    else {
        return false;
    };
    let mut first = program.instructions(at).take(16);
    register != lr && first.any(|(_, it)| it.ops().contains(&Op::Move(register, lr, 0)))
}

/// The next unreached instruction that has a row. The pass is seeded from that row.
fn next_case(pass: &mut Pass<'_>, mut from: Position, end: u64) -> Option<Position> {
    loop {
        let at = next_unreached(pass, from, end)?;
        let (claims, rows) = (pass.claims.as_deref()?, &pass.arena.rows);
        let (index, gap) = (claims.find(at.address, 0), rows.at_last(at.address).1);
        let has_data = (claims.data.iter()).any(|data| (gap.start..=at.address).contains(data));
        match claims.rule(index) {
            _ if has_data => from.address = gap.end,
            Some(rule) => {
                pass.arena.seed.seed_from_row(pass.program, index, rule);
                pass.arena.seed.path.cloned = false;
                return Some(at);
            }
            None => from.address = claims.rows.get(index as usize)?.0,
        }
    }
}

/// The ranges of an entry that the last check has run through, with their marks.
fn reached<'a>(
    arena: &'a Arena,
    entry: &'a Range<u64>,
) -> impl Iterator<Item = (Mark, Range<u64>)> {
    let at = |address| (address < entry.end).then(|| arena.rows.at_last(address));
    let all = core::iter::successors(at(entry.start), move |(_, range)| at(range.end));
    all.filter(|(mark, _)| *mark != Mark::Unreached)
}

/// The addresses within an entry that its code computes from the pc.
fn constants(program: Program<'_>, arena: &Arena, entry: &Range<u64>) -> Vec<u64> {
    let mut found = Vec::new();
    for (_, range) in reached(arena, entry) {
        let all = only_position(program, range.start)
            .into_iter()
            .flat_map(|it| program.instructions(it));
        for (at, it) in all.take_while(|(at, _)| at.address < range.end) {
            // A call that reads the pc has the next instruction's address, and `adrp` that of a page.
            let own = [entry.start, at.address, it.next.address];
            found.extend(it.ops().iter().filter_map(|op| match *op {
                Op::Address(_, address) if !own.contains(&address) => Some(address),
                _ => None,
            }));
        }
    }
    found.retain(|address| {
        entry.contains(address) && (program.image.arch().is_x86() || address % 4096 != 0)
    });
    found.sort_unstable();
    found.dedup();
    found
}
