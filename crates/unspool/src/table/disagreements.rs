//! The instructions at which a module's tables are false.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;
use core::{fmt, iter};

use super::RuleTable;
use super::corrections::FalseRow;
use super::layout::{Stride, coverage};
use super::row::write_equations;
use crate::rule::{CodeAddress, ShortRule};
use crate::sources::code::verify::{Finding, verify};
use crate::sources::{Coverage, Image, Scratch, Source, Validity};
use crate::{Arch, Part};

/// An instruction at which a table gives another CFA, return address or frame pointer than the code
/// that leads there has made. It prints as what each of the two says.
#[derive(Clone, Debug)]
pub struct Disagreement {
    arch: Arch,
    function: u64,
    finding: Finding,
}

impl Disagreement {
    /// The module address of the instruction.
    pub fn address(&self) -> u64 {
        self.finding.address
    }

    /// The module address at which the table's entry starts.
    pub fn function(&self) -> u64 {
        self.function
    }

    /// What the table says, as equations.
    pub fn by_table(&self) -> impl fmt::Display {
        Columns(self.arch, self.finding.table)
    }

    /// What the code says. `None` if it has left the CFA in no register.
    pub fn by_code(&self) -> Option<impl fmt::Display> {
        self.finding.code.map(|rule| Columns(self.arch, rule))
    }
}

impl fmt::Display for Disagreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the table has {}, but the code ", self.by_table())?;
        match self.by_code() {
            Some(rule) => write!(f, "has {rule}"),
            None => f.write_str("has changed the register of the CFA"),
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
        let mut address = self.wanted.start;
        iter::from_fn(move || self.check_next(&mut address)).flatten()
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
    fn check_next(&mut self, address: &mut u64) -> Option<Vec<Disagreement>> {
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
        let Coverage::Function(entry) = coverage else {
            return Some(Vec::new());
        };
        let (mut findings, instructions) = check(image, &mut self.scratch, &entry);
        self.functions_checked += u64::from(instructions > 0);
        self.instructions_checked += instructions;
        findings.retain(|finding| (from..self.wanted.end).contains(&finding.address));
        let found = findings.into_iter().map(|finding| Disagreement {
            arch: image.arch(),
            function: entry.start,
            finding,
        });
        Some(found.collect())
    }
}

fn check(image: Image<'_>, scratch: &mut Scratch, entry: &Range<u64>) -> (Vec<Finding>, u64) {
    let known = BTreeMap::new();
    let mut rows = Rows {
        image,
        scratch,
        known,
    };
    verify(image, entry.clone(), &mut |at| rows.at(at))
}

/// The instructions of an entry whose rows are false, by rising address.
pub(super) fn false_rows(
    image: Image<'_>,
    scratch: &mut Scratch,
    entry: &Range<u64>,
) -> impl Iterator<Item = FalseRow> {
    let findings = check(image, scratch, entry).0.into_iter();
    findings.map(
        move |Finding {
                  address,
                  table,
                  code,
              }| FalseRow {
            instruction: address..Stride::at(image, address).end,
            table,
            code,
        },
    )
}

/// The rows of one entry as they are written, before any quirk mends them.
struct Rows<'a> {
    image: Image<'a>,
    scratch: &'a mut Scratch,
    /// By their end.
    known: BTreeMap<u64, (u64, Option<ShortRule>)>,
}

impl Rows<'_> {
    fn at(&mut self, address: u64) -> Option<ShortRule> {
        if self.image.has_compact_table() {
            return self.at_call(address);
        }
        match self.known.range(address.checked_add(1)?..).next() {
            Some((_, &(start, rule))) if start <= address => return rule,
            _ => {}
        }
        let row = self
            .image
            .row::<ShortRule>(self.scratch, CodeAddress::Exact(address))?;
        // A table that claims to hold only at calls is not false elsewhere.
        let rule = row.rule.ok().filter(|_| row.validity != Validity::AtCalls);
        if row.range.contains(&address) {
            self.known.insert(row.range.end, (row.range.start, rule));
        }
        rule
    }

    /// Mach-O's tables claim nothing of an instruction that is no call.
    fn at_call(&mut self, address: u64) -> Option<ShortRule> {
        let image = self.image;
        let after = CodeAddress::Return(Stride::at(image, address).returns_to?);
        let mut tables = image.tables().chain(image.coarse_tables());
        tables
            .find_map(|table| table.row(image, self.scratch, after))?
            .rule
            .ok()
    }
}
