//! `unspool rules`.

mod print;

use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueHint};
use unspool::{Arch, ModuleHandle, Options, RuleTable};
use unspool_elf::BinaryFile;
use unspool_symbols::demangle;

use self::print::{Printer, Totals};
use crate::input::Lookup;
use crate::output::{is_closed_pipe, warn};

const EXAMPLES: &str = "\
Examples:
  unspool rules libwork.so                     Every row, also for code that has no CFI
  unspool rules libwork.so --function decode
  unspool rules libwork.so --cfi-only --json
  unspool rules --check libwork.so             Exit with 1 if the CFI and the code disagree";

/// Print a binary's unwind rules, or check its CFI against its code
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Rules {
    /// A program or a shared library: ELF, PE or Mach-O
    #[arg(value_hint = ValueHint::FilePath)]
    file: PathBuf,
    /// Only this function, by its stored or its demangled name
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// List the instructions where the CFI and the code disagree, and exit with 1 if there are any
    #[arg(long)]
    check: bool,
    /// Print only the CFI's rows, as they are written. It reads no code, and is many times as quick
    #[arg(long, conflicts_with = "check")]
    cfi_only: bool,
    /// The architecture to take from a universal Mach-O file: x86_64 or arm64
    #[arg(long, value_name = "NAME", value_parser = |name: &str| Arch::from_name(name).ok_or("no such architecture"))]
    arch: Option<Arch>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    lookup: Lookup,
}

impl Rules {
    pub fn run(&self) -> Result<()> {
        let (file, arch) = self.open()?;
        let path = self.file.display();
        let ranges = match &self.function {
            Some(name) => file.functions(|symbol| is_called(symbol, name)),
            None => std::iter::once(0..u64::MAX).collect(),
        };
        let name = self.function.as_deref().unwrap_or_default();
        ensure!(
            !ranges.is_empty(),
            "{path}: it has no function called {name}"
        );

        let out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        let (mut printer, mut totals) = (Printer::new(out, self.json), Totals::default());
        let printed = if self.check {
            check(&file, arch, &ranges, &mut printer, &mut totals)
        } else {
            list(&file, arch, &ranges, self.cfi_only, &mut printer)
        };
        let printed = printed.context("cannot write to standard output");
        file.warnings().into_iter().for_each(warn);
        // A closed pipe must not turn a failed check into a success.
        if printed.as_ref().err().is_none_or(is_closed_pipe) {
            ensure!(
                totals.false_instructions == 0,
                "{path}: the CFI and the code disagree"
            );
        }
        let subject = self.function.as_deref().unwrap_or("it");
        ensure!(
            !self.check || printed.is_err() || totals.instructions > 0,
            "{path}: nothing was checked, as {subject} has no code with CFI that can be compared"
        );
        printed
    }

    /// The binary, or of a universal one the architecture that is wanted.
    fn open(&self) -> Result<(BinaryFile, Arch)> {
        self.lookup.check_folders();
        // A whole table reads all of the code, so a copy costs little, and cannot be overwritten halfway.
        let search = match self.function {
            None => self.lookup.search().copy_files(true),
            Some(_) => self.lookup.search(),
        };
        let (files, path) = (search.open(&self.file)?, self.file.display());
        let first = files.first().context(format!("{path}: it has no code"))?;
        let arch = self.arch.unwrap_or(first.check()?);
        if self.arch.is_none() && files.iter().any(|file| file.arch() != Some(arch)) {
            warn(format_args!(
                "{path} is a universal binary: taking {arch}, unless --arch names another"
            ));
        }
        let file = files.into_iter().find(|file| file.arch() == Some(arch));
        Ok((
            file.context(format!("{path}: it has no code for {arch}"))?,
            arch,
        ))
    }
}

/// Whether a symbol is that function, or a part, clone or version of it such as `name.cold`.
fn is_called(symbol: &[u8], name: &str) -> bool {
    let is_of = |text: &[u8]| {
        matches!(
            text.strip_prefix(name.as_bytes()),
            Some([] | [b'.' | b'@', ..])
        )
    };
    is_of(symbol) || is_of(demangle(symbol).as_bytes())
}

fn table(handle: &ModuleHandle, range: &Range<u64>) -> RuleTable {
    RuleTable::new(handle.clone(), &Options::new()).within(range.clone())
}

fn list(
    file: &BinaryFile,
    arch: Arch,
    ranges: &[Range<u64>],
    cfi_only: bool,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    let handle = file.handle();
    printer.begin(arch, "rows")?;
    for table in ranges.iter().map(|range| table(&handle, range)) {
        let mut table = if cfi_only { table.cfi_only() } else { table };
        table.rows().try_for_each(|row| printer.row(&row))?;
    }
    printer.end(None)
}

fn check(
    file: &BinaryFile,
    arch: Arch,
    ranges: &[Range<u64>],
    printer: &mut Printer<impl Write>,
    totals: &mut Totals,
) -> io::Result<()> {
    let handle = file.handle();
    printer.begin(arch, "disagreements")?;
    for range in ranges {
        let (mut table, mut last) = (table(&handle, range), None);
        for disagreement in table.disagreements() {
            totals.false_instructions += 1;
            let function = Some(disagreement.function());
            totals.false_functions += u64::from(std::mem::replace(&mut last, function) != function);
            let symbol = file.symbol_at(disagreement.address(), demangle);
            let name = symbol.map(|it| (demangle(it.name()).into_owned(), it.offset()));
            printer.disagreement(&disagreement, name)?;
        }
        totals.functions += table.functions_checked();
        totals.instructions += table.instructions_checked();
    }
    printer.end(Some(*totals))
}
