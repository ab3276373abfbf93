//! Weighs what explorations find, and answers only when the evidence is enough.

use super::explore::{Goal, Space, Start};
use super::ir::{Instruction, Position};
use super::value::Value;
use super::{Analysis, Program, derive, start};
use crate::rule::{Cfa, Rule};
use crate::{Arch, CodeAddress, Role};

/// The most instructions decoded for one address.
pub(super) const BUDGET: u32 = 400_000;
/// How far from the entry point the code that runs before the first call can lie.
const ENTRY_REACH: u64 = 512;

/// The search for one address's rule.
pub(super) struct Query<'a> {
    pub program: Program<'a>,
    pub space: &'a mut Space,
    /// Without its state bits.
    pub address: CodeAddress,
    /// The instruction that is running: the one at the pc, or the call before the return address.
    pub running: Position,
}

impl<'a> Query<'a> {
    /// The query for a return address, which has its state bits. There is none if no call precedes it.
    pub fn in_call(program: Program<'a>, space: &'a mut Space, address: u64) -> Option<Self> {
        let after = program.position(address);
        let running = program.call_before(after, &mut Instruction::new())?;
        Some(Self {
            program,
            space,
            address: CodeAddress::Return(after.address),
            running,
        })
    }

    pub fn answer(&mut self) -> Analysis {
        if self.is_in_entry_code() {
            return Analysis::Root;
        }
        // A return that no call precedes needs no other evidence, and is the quickest to find.
        let mut unconfirmed = None;
        if let Some(rule) = self.by_returning(false) {
            let sp = self.program.facts.sp;
            if !self.space.findings.doubtful
                && matches!(rule.cfa, Cfa::Register { register, .. } if register == sp)
            {
                return Analysis::Rule(rule);
            }
            unconfirmed = Some(rule);
        }
        self.by_start()
            .or_else(|| {
                unconfirmed
                    .or_else(|| self.by_returning(true))
                    .map(Analysis::Rule)
            })
            .unwrap_or(Analysis::Unknown)
    }

    fn is_in_entry_code(&mut self) -> bool {
        let Some(entry) = self
            .program
            .image
            .entry_point()
            .map(|entry| self.program.position(entry))
        else {
            return false;
        };
        if self.running.address.wrapping_sub(entry.address) > ENTRY_REACH {
            return false;
        }
        let goal = Goal::Reach {
            address: self.address,
            running: self.running,
            start: Start::Entry,
        };
        let findings = self.space.explore(self.program, entry, goal);
        // Older linkers give a library the start of its text, an ordinary function, as its entry point.
        findings.reached.is_some() && !findings.balanced
    }

    /// The rule that the returns agree on.
    fn by_returning(&mut self, past_calls: bool) -> Option<Rule> {
        let findings = self
            .space
            .explore(self.program, self.running, Goal::Return { past_calls });
        let (_, rule) = findings
            .returned
            .as_ref()
            .filter(|_| !findings.contradicted)?;
        rule.clone()
    }

    /// The answer from the function's start, if one can be found that leads here.
    fn by_start(&mut self) -> Option<Analysis> {
        let program = self.program;
        let address = self.running.address;
        match program.image.function(address) {
            Some(function) if function.role == Role::Fragment => return None,
            Some(function) => {
                return self.try_start(program.position(function.address), Start::Symbol);
            }
            None => {}
        }
        let floor = start::floor(program, address);
        let mode = self.running.mode & program.facts.state_bits as u32;
        let mut tried_from = u64::MAX;
        for window in start::WINDOWS {
            let from = floor.max(address.saturating_sub(window) & !3);
            let candidates = start::candidates(
                program,
                self.space,
                Position {
                    address: from,
                    mode,
                },
                from == floor,
                address,
            );
            for candidate in candidates.into_iter().flatten() {
                if candidate.address >= tried_from {
                    continue;
                }
                tried_from = candidate.address;
                let is_symbol = program
                    .role_at(candidate.address)
                    .is_some_and(|role| role != Role::Fragment);
                let answer = self.try_start(
                    candidate,
                    if is_symbol {
                        Start::Symbol
                    } else {
                        Start::Guess
                    },
                );
                if answer.is_some() {
                    return answer;
                }
            }
            if from == floor {
                break;
            }
        }
        None
    }

    fn try_start(&mut self, origin: Position, start: Start) -> Option<Analysis> {
        let program = self.program;
        let findings = self.space.explore(
            program,
            origin,
            Goal::Reach {
                address: self.address,
                running: self.running,
                start,
            },
        );
        let state = findings
            .reached
            .as_ref()
            .filter(|_| !findings.contradicted)?;
        let aligned = !findings.misaligned_call;
        let proven = match start {
            Start::Guess => {
                // An x86-64 call leaves sp out of alignment, which it is nowhere in a function's body.
                let has_prologue = findings.saves
                    || (program.image.arch() == Arch::X86_64
                        && origin.address % start::FUNCTION_ALIGNMENT == 0);
                findings.balanced_and_aligned
                    || (aligned && findings.aligned_call && has_prologue && !findings.unexplained)
            }
            _ => findings.balanced || aligned,
        };
        if !proven && !start::is_called(program, origin) {
            return None;
        }
        if !state.cloned {
            return derive::from_start(program, state).map(Analysis::Rule);
        }
        // After a clone, only the parent's path returns. The ABI has a new thread clear its frame pointer.
        let fp = state.get(program.facts.fp);
        let rule = derive::from_start(program, state);
        let is_parent = self.by_returning(true).is_some();
        Some(match rule {
            Some(rule) if is_parent => Analysis::Rule(rule),
            _ if !is_parent && fp == Value::Constant(0) => Analysis::Root,
            _ => Analysis::Unknown,
        })
    }
}
