//! Checks a table's rows against the instructions that they describe.
//!
//! A row gives the caller's CFA, return address and frame pointer. Those do not change while a
//! function runs, so after each instruction the next row must still give the same three values. They
//! are compared as symbols, along every edge of the function, and each instruction is run once.
//!
//! Where the symbols cannot be compared, as after a call that may not return, the row is believed
//! and the check starts afresh from it. So it can miss a fault, but reports none on a guess.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use super::Program;
use super::ir::{Flow, Instruction, Position};
use super::linear::{only_position, runs_on, skip};
use super::state::State;
use super::value::{Base, Symbol, Value};
use crate::rule::{Cfa, EnteredBy, Recover, Rule, ShortRule};
use crate::sources::Image;
use crate::{Arch, CallingConvention};

/// Larger entries are not checked. The largest functions of interpreters have a few hundred KiB.
const MAX_SIZE: u64 = 4 << 20;

/// A row that is false at an instruction.
#[derive(Clone, Debug)]
pub(crate) struct Finding {
    pub address: u64,
    pub table: ShortRule,
    /// What it should be, unless no register holds the CFA.
    pub code: Option<ShortRule>,
}

/// The false rows of an entry by rising address, and the number of instructions that were checked.
pub(crate) fn verify(
    image: Image<'_>,
    entry: Range<u64>,
    rule_at: &mut dyn FnMut(u64) -> Option<ShortRule>,
) -> (Vec<Finding>, u64) {
    let size = entry.end.saturating_sub(entry.start);
    let has_code = size <= MAX_SIZE && size <= image.code(entry.start).len() as u64;
    let Some(program) = Program::new(image).filter(|_| has_code) else {
        return (Vec::new(), 0);
    };
    let mut check = Check {
        program,
        entry: entry.clone(),
        rule_at,
        is_run: vec![false; size as usize],
        findings: BTreeMap::new(),
        instructions: 0,
        dispatches: false,
        is_at_calls: image.has_compact_table(),
    };
    let has_data = image.arch() == Arch::Arm || image.convention() == CallingConvention::Windows;
    let mut address = entry.start;
    while address < entry.end {
        // Code that no path has reached is a case of a switch, if there is one. ARM has data there too,
        // and MSVC puts the switch's table there.
        let may_run = address == entry.start || check.dispatches && !has_data;
        if check.is_run[(address - entry.start) as usize] {
            address += 1;
            continue;
        }
        let padding = skip(image, address);
        if may_run && (address == entry.start || padding.is_err()) {
            only_position(program, address)
                .into_iter()
                .for_each(|at| check.follow(at));
        }
        address = padding.unwrap_or_else(|end| end);
    }
    (check.findings.into_values().collect(), check.instructions)
}

/// The values that a row gives.
#[derive(Clone, Copy, PartialEq)]
struct Caller {
    cfa: Value,
    return_address: Value,
    fp: Value,
}

/// What is known along one path.
#[derive(Clone)]
struct Path {
    at: Position,
    state: State,
    /// What the first row on the path gave, and every later one must.
    caller: Caller,
    /// The row of the instruction before.
    previous: ShortRule,
    /// It began at a function's first instruction, so no two symbols stand for one value.
    is_from_entry: bool,
    /// Only padding has run since the path began, or since a call that may not have returned.
    is_after_call: bool,
}

/// How a row compares with a path, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Holds,
    Unclear,
    False,
}

struct Check<'a> {
    program: Program<'a>,
    entry: Range<u64>,
    rule_at: &'a mut dyn FnMut(u64) -> Option<ShortRule>,
    /// For each byte, whether its instruction has been run.
    is_run: Vec<bool>,
    findings: BTreeMap<u64, Finding>,
    instructions: u64,
    dispatches: bool,
    /// The table has rows only for calls, and a path runs on through the instructions between.
    is_at_calls: bool,
}

impl Check<'_> {
    /// The row at an address, if it is of an ordinary frame and has no expression.
    fn rule(&mut self, address: u64) -> Option<ShortRule> {
        let rule = self
            .entry
            .contains(&address)
            .then(|| (self.rule_at)(address))??;
        let is_expression = |it| matches!(it, Recover::Expression(_) | Recover::AtExpression(_));
        let is_plain = rule.entered_by == EnteredBy::Call
            && rule.sp == Recover::Same
            && !matches!(rule.cfa, Cfa::Expression(_))
            && !is_expression(rule.return_address)
            && !is_expression(rule.fp);
        is_plain.then_some(rule)
    }

    /// A path that begins by believing a row.
    fn believing(&self, at: Position, rule: ShortRule) -> Path {
        let (state, facts) = (State::anywhere(), self.program.facts);
        let at_entry = crate::rule::Columns::short(&Rule::at_entry(facts), facts);
        Path {
            at,
            caller: evaluate(self.program, &state, &rule),
            state,
            previous: rule,
            is_from_entry: at.address == self.entry.start && rule == at_entry,
            // GCC begins a landing pad with a `nop` that never runs, and whose row is the CIE's.
            is_after_call: true,
        }
    }

    fn follow(&mut self, from: Position) {
        let facts = self.program.facts;
        let at_entry = (self.is_at_calls && from.address == self.entry.start)
            .then(|| crate::rule::Columns::short(&Rule::at_entry(facts), facts));
        let Some(rule) = at_entry.or_else(|| self.rule(from.address)) else {
            return;
        };
        let mut pending = vec![self.believing(from, rule)];
        while let Some(mut path) = pending.pop() {
            while self
                .arrive(&mut path)
                .and_then(|()| self.run(&mut path, &mut pending))
                .is_some()
            {}
        }
    }

    /// Judges the row at the end of a path. `None` if there is none to judge.
    fn arrive(&mut self, path: &mut Path) -> Option<()> {
        let Some(rule) = self.rule(path.at.address) else {
            return (self.is_at_calls && self.entry.contains(&path.at.address)).then_some(());
        };
        let verdict = match self.compare(path, &rule) {
            // After a call that does not return comes another part of the function, with its own row.
            _ if path.is_after_call && rule != path.previous => Verdict::Unclear,
            verdict => verdict,
        };
        match verdict {
            Verdict::Holds => {}
            Verdict::Unclear => *path = self.believing(path.at, rule),
            Verdict::False => self.report(path.at.address, rule, locate(self.program, path, &rule)),
        }
        path.previous = rule;
        Some(())
    }

    fn compare(&self, path: &Path, rule: &ShortRule) -> Verdict {
        let (found, wanted, previous) = (
            evaluate(self.program, &path.state, rule),
            path.caller,
            &path.previous,
        );
        // The row still names a register that the code has since given another value.
        let has_outlived = |is_same_column: bool| is_same_column && !path.is_after_call;
        let cfa = match found
            .cfa
            .symbol()
            .zip(wanted.cfa.symbol())
            .and_then(|(a, b)| a.above(b))
        {
            Some(0) => Verdict::Holds,
            Some(_) => return Verdict::False,
            None if has_outlived(rule.cfa == previous.cfa)
                && matches!(rule.cfa, Cfa::Register { .. }) =>
            {
                return Verdict::False;
            }
            None => return Verdict::Unclear,
        };
        let column = |recover: Recover, before: Recover, found: Value, wanted: Value| {
            let slots = || {
                found
                    .symbol()?
                    .loaded_from()?
                    .above(wanted.symbol()?.loaded_from()?)
            };
            match recover {
                _ if found == wanted && found != Value::Unknown => Verdict::Holds,
                Recover::Undefined => Verdict::Holds,
                // `__x86.get_pc_thunk.bp` is called to do just this.
                Recover::Same if found == path.caller.return_address => Verdict::Unclear,
                _ if wanted == Value::Unknown => Verdict::Unclear,
                Recover::Same | Recover::Register { .. } if has_outlived(recover == before) => {
                    Verdict::False
                }
                // A realigning function finds its slots by the frame pointer, even after popping that.
                Recover::AtRegister { .. } => Verdict::Unclear,
                _ if found != Value::Unknown && (path.is_from_entry || slots().is_some()) => {
                    Verdict::False
                }
                _ => Verdict::Unclear,
            }
        };
        let return_address = column(
            rule.return_address,
            previous.return_address,
            found.return_address,
            wanted.return_address,
        );
        cfa.max(return_address)
            .max(column(rule.fp, previous.fp, found.fp, wanted.fp))
    }

    /// Runs one instruction, and moves the path past it. `None` if the path ends there.
    fn run(&mut self, path: &mut Path, pending: &mut Vec<Path>) -> Option<()> {
        let (program, address, mut instruction) =
            (self.program, path.at.address, Instruction::new());
        let bytes = &mut self.is_run[(address - self.entry.start) as usize..];
        (!bytes[0] && program.decode(path.at, &mut instruction)).then_some(())?;
        let length = (instruction.next.address - address) as usize;
        bytes.iter_mut().take(length).for_each(|byte| *byte = true);
        self.instructions += 1;

        if let Some((_, at)) = instruction.guard {
            pending.push(Path { at, ..path.clone() });
        }
        let sp_before = path.state.sp(program);
        path.state.run(program, instruction.ops(), address);
        path.is_after_call &= instruction.flow == Flow::Padding;
        path.at = instruction.next;
        match instruction.flow {
            Flow::Jump(to) => {
                path.at = to;
                return Some(());
            }
            Flow::Branch(condition, at) => {
                let mut taken = Path { at, ..path.clone() };
                taken.state.assume(program, condition);
                pending.push(taken);
                path.state.assume(program, condition.inverse());
            }
            Flow::Call(_) | Flow::CallTo(_) => {
                path.state.enter_call(program);
                path.is_after_call = true;
                // If it does not return, the code after it may have sp elsewhere under the same row.
                if path.previous.cfa.offset_from(program.facts.sp).is_none() {
                    path.state
                        .set(program.facts.sp, Base::computed_at(address).value());
                }
                // No row shows where such code begins, so the paths that branch there go first.
                if self.is_at_calls {
                    pending.insert(0, path.clone());
                    return None;
                }
            }
            Flow::SystemCall(_) => path.is_after_call = true,
            Flow::Return { .. } if self.is_at_calls => {}
            Flow::Return { to, pops } => self.check_return(
                address,
                path,
                path.state.get(to),
                sp_before.filter(|_| pops == 0),
            ),
            Flow::JumpTo(_) => self.dispatches = true,
            _ => {}
        }
        instruction.guard = None;
        runs_on(&instruction).then_some(())
    }

    /// At a return, the frame is gone, whichever row the path began by believing.
    fn check_return(
        &mut self,
        address: u64,
        path: &Path,
        target: Value,
        sp_before: Option<Symbol>,
    ) {
        let program = self.program;
        let (Some(sp), Some(cfa)) = (path.state.sp(program), path.caller.cfa.symbol()) else {
            return;
        };
        // Code that returns to an address which it has stored itself is making a jump.
        let is_callers = target.symbol().and_then(Symbol::loaded_from) == sp_before
            || !program.facts.call_pushes() && target == path.caller.return_address;
        if is_callers
            && let Some(sp_before) = sp_before
            && cfa.above(sp).is_some_and(|left| left != 0)
        {
            let (register, offset) = (program.facts.sp, sp.offset.wrapping_sub(sp_before.offset));
            let code = ShortRule {
                cfa: Cfa::Register { register, offset },
                ..path.previous
            };
            self.report(address, path.previous, Some(code));
        }
    }

    fn report(&mut self, address: u64, table: ShortRule, code: Option<ShortRule>) {
        self.findings.entry(address).or_insert(Finding {
            address,
            table,
            code,
        });
    }
}

fn evaluate(program: Program<'_>, state: &State, rule: &ShortRule) -> Caller {
    let load =
        |register, offset| state.load(program, (register, offset), program.facts.word, false);
    let cfa = match rule.cfa {
        Cfa::Register { register, offset } => state.get(register).plus(offset.into()),
        Cfa::Deref {
            register,
            offset,
            add,
        } => load(register, offset).plus(add.into()),
        Cfa::Expression(_) => Value::Unknown,
    };
    let value = |recover| match recover {
        Recover::Same => state.get(program.facts.fp),
        Recover::AtCfa(offset) => contents(state, cfa.plus(offset.into())),
        Recover::CfaPlus(offset) => cfa.plus(offset.into()),
        Recover::Register { register, offset } => state.get(register).plus(offset.into()),
        Recover::AtRegister { register, offset } => load(register, offset),
        Recover::Undefined | Recover::Expression(_) | Recover::AtExpression(_) => Value::Unknown,
    };
    Caller {
        cfa,
        return_address: value(rule.return_address),
        fp: value(rule.fp),
    }
}

fn contents(state: &State, address: Value) -> Value {
    let stored = state
        .slots()
        .iter()
        .find(|slot| Some(slot.address) == address.symbol());
    let first = || Some(address.symbol()?.first_contents()?.value());
    stored
        .map(|slot| slot.value)
        .or_else(first)
        .unwrap_or(Value::Unknown)
}

/// The row that would be true, and as like `table` as it can be.
fn locate(program: Program<'_>, path: &Path, table: &ShortRule) -> Option<ShortRule> {
    let (state, facts, cfa) = (&path.state, program.facts, path.caller.cfa.symbol()?);
    let named = match table.cfa {
        Cfa::Register { register, .. } => register,
        _ => facts.sp,
    };
    let mut registers = [named, facts.sp, facts.fp].into_iter().chain(0..32);
    let (register, offset) =
        registers.find_map(|it| Some((it, cfa.above(state.get(it).symbol()?)?)))?;
    let find = |value: Value| {
        let stored = state.slots().iter().filter(|slot| slot.value == value);
        let untouched = value.symbol().and_then(Symbol::loaded_from);
        let mut slots = stored.map(|slot| slot.address).chain(untouched);
        let slot = slots.find_map(|slot| slot.above(cfa)).map(Recover::AtCfa);
        let holder = || {
            (0..32)
                .find(|&it| state.get(it) == value)
                .map(Recover::in_register)
        };
        slot.or_else(holder)
            .filter(|_| value != Value::Unknown)
            .unwrap_or(Recover::Undefined)
    };
    let is_fp_in_place = state.get(facts.fp) == path.caller.fp;
    Some(ShortRule {
        cfa: Cfa::Register { register, offset },
        return_address: find(path.caller.return_address),
        fp: if is_fp_in_place {
            Recover::Same
        } else {
            find(path.caller.fp)
        },
        ..*table
    })
}
