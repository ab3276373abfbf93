//! The instructions at which a module's tables are false.

use alloc::vec::Vec;
use core::{fmt, iter};

use super::RuleTable;
use super::entry::Entry;
use super::layout::{Stride, coverage, text_from};
use super::row::write_equations;
use crate::rule::ShortRule;
use crate::sources::Coverage;
use crate::{Arch, Part};

/// An instruction at which a table gives another CFA, return address or frame pointer than the code
/// that leads there has made. It prints as what each of the two says.
#[derive(Clone, Debug)]
pub struct Disagreement {
    arch: Arch,
    function: u64,
    address: u64,
    table: ShortRule,
    code: Option<ShortRule>,
}

impl Disagreement {
    /// The module address of the instruction.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The module address at which the table's entry starts.
    pub fn function(&self) -> u64 {
        self.function
    }

    /// What the table says, as equations.
    pub fn by_table(&self) -> impl fmt::Display {
        Columns(self.arch, self.table)
    }

    /// What the code says. `None` if it has lost the CFA or the return address.
    pub fn by_code(&self) -> Option<impl fmt::Display> {
        self.code.map(|rule| Columns(self.arch, rule))
    }
}

impl fmt::Display for Disagreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the table has {}, but the code ", self.by_table())?;
        match self.by_code() {
            Some(rule) => write!(f, "has {rule}"),
            None => f.write_str("has overwritten the CFA's register or the return address"),
        }
    }
}

struct Columns(Arch, ShortRule);

impl fmt::Display for Columns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(arch, rule) = *self;
        write_equations(f, arch, rule.cfa, rule.return_address, rule.fp)
    }
}

impl RuleTable {
    /// The instructions at which the module's unwind tables and its code disagree, by rising address.
    pub fn disagreements(&mut self) -> impl Iterator<Item = Disagreement> {
        let (mut address, mut entry) = (self.wanted.start, Entry::default());
        iter::from_fn(move || self.check_next(&mut entry, &mut address)).flatten()
    }

    /// How many entries of the tables [`disagreements`](Self::disagreements) has checked so far.
    pub fn functions_checked(&self) -> u64 {
        self.functions_checked
    }

    /// How many instructions it has.
    pub fn instructions_checked(&self) -> u64 {
        self.instructions_checked
    }

    /// Checks the entry at `address`, if there is one, and moves past that entry or gap.
    fn check_next(&mut self, entry: &mut Entry, address: &mut u64) -> Option<Vec<Disagreement>> {
        let main = self.handle.get(Part::Main).flatten()?;
        let image = main.with_debug(self.handle.get(Part::Debug).flatten());
        let from = Some(*address).filter(|&from| from < self.wanted.end)?;
        // An entry of `__unwind_info` may span many functions, so the symbols part them.
        let coverage = match image
            .has_compact_table()
            .then(|| image.function_and_range(from))
        {
            Some((Some(_), function)) => Coverage::Function(function),
            Some((None, gap)) => Coverage::Gap(gap),
            None => coverage(image, from),
        };
        *address = coverage.clone().range().end.max(from + 1);
        // A search table that is out of order can give ranges that lie behind. Only code is then crossed byte by byte.
        if *address == from + 1 && image.code(from).is_empty() {
            *address = text_from(main, *address).start.max(*address);
        }
        let Coverage::Function(range) = coverage else {
            return Some(Vec::new());
        };
        entry.begin(range);
        entry.read(image, &mut self.scratch);
        if entry.check(image, self.size) {
            let instructions = entry.instructions_checked(image);
            self.functions_checked += u64::from(instructions > 0);
            self.instructions_checked += instructions;
        }
        let found = entry.report.findings.iter().flat_map(|finding| {
            let next = |&at: &u64| {
                Some(Stride::at(image, at).end).filter(|end| finding.range.contains(end))
            };
            iter::successors(Some(finding.range.start), next).map(|address| Disagreement {
                arch: image.arch(),
                function: entry.range.start,
                address,
                table: finding.table,
                code: finding.code,
            })
        });
        Some(
            found
                .filter(|it| (from..self.wanted.end).contains(&it.address))
                .collect(),
        )
    }
}
