//! Checks the analysis against the CFI of real binaries, which is hidden from it.

extern crate std;

use std::collections::BTreeMap;
use std::{env, format, fs, println, vec};

use object::{Architecture, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable};
use object::{Relocation, RelocationTarget, SectionKind, SymbolKind};

use super::ir::Flow;
use super::linear::{fill_end, only_position};
use super::{Program, Scratch, registers_in, row};
use crate::rule::{Cfa, EnteredBy, Recover, Rule};
use crate::sources::{self, Source};
use crate::{Arch, CodeAddress, Function, Module, Options, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Agrees,
    /// Both have a rule, from different registers, and nothing in them conflicts.
    Compatible,
    Unknown,
    Disagrees,
}

/// The module of a binary, with or without its CFI and its symbols.
fn module(file: &object::File<'_>, has_cfi: bool, has_symbols: bool) -> Module {
    let mut builder = Module::builder(match file.architecture() {
        Architecture::I386 => Arch::X86,
        Architecture::Aarch64 => Arch::Aarch64,
        Architecture::Arm => Arch::Arm,
        Architecture::Riscv64 => Arch::Riscv64,
        _ => Arch::X86_64,
    });
    for section in file.sections() {
        let (address, bytes) = (section.address(), section.data().unwrap().to_vec());
        builder = match (section.name().unwrap(), section.kind()) {
            (".eh_frame", _) if has_cfi && bytes.len() > 4 => builder.eh_frame(address, bytes),
            (".debug_frame", _) if has_cfi => builder.debug_frame(bytes),
            (_, SectionKind::Text) => builder.code(address, bytes),
            (_, SectionKind::ReadOnlyData) => builder.data(address, bytes),
            _ => builder,
        };
    }
    let symbols = file.symbols().chain(file.dynamic_symbols());
    let symbols = symbols.filter(|it| has_symbols && it.kind() == SymbolKind::Text);
    let functions = symbols.filter(|it| it.is_definition()).map(|it| {
        let is_cold = it.name().unwrap().contains(".cold");
        let role = [Role::Ordinary, Role::Fragment][usize::from(is_cold)];
        Function::new(it.address(), it.size()).with_role(role)
    });
    let never_returns = |(slot, relocation): (u64, Relocation)| {
        const NAMES: &str = "abort exit _exit __stack_chk_fail __assert_fail _Unwind_Resume __cxa_throw __cxa_rethrow";
        let RelocationTarget::Symbol(index) = relocation.target() else {
            return None;
        };
        let symbol = file.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
        let name = symbol.name().ok()?;
        (NAMES.split(' ').any(|it| it == name) || name.contains("__throw_"))
            .then(|| Function::new(slot, 1).with_role(Role::NoReturn))
    };
    let imports = file.dynamic_relocations().into_iter().flatten();
    let functions = functions.chain(imports.filter_map(never_returns));
    builder.functions(functions).build()
}

fn judge(program: Program<'_>, ours: &Rule, cfi: &Rule) -> Verdict {
    let columns = |it: u8| [ours, cfi].map(|rule: &Rule| rule.registers[usize::from(it)]);
    let mut saved = registers_in(program.isa.preserved.into()).map(columns);
    let conflicts =
        |it: [Recover; 2]| matches!(it, [Recover::AtCfa(a), Recover::AtCfa(b)] if a != b);
    let (facts, is_bare) = (program.facts, cfi.cfa == Rule::at_entry(program.facts).cfa);
    match ours.cfa {
        _ if saved.any(conflicts) => Verdict::Disagrees,
        cfa if cfa == cfi.cfa => Verdict::Agrees,
        Cfa::Register { register, .. } if cfi.cfa.offset_from(register).is_some() => {
            Verdict::Disagrees
        }
        // With only the return address on the stack, the frame pointer is still the caller's.
        cfa if is_bare && facts.call_pushes() && cfa.offset_from(facts.fp).is_some() => {
            Verdict::Disagrees
        }
        _ => Verdict::Compatible,
    }
}

/// Analyses every instruction and return address of one function in `every`, and counts the verdicts.
fn compare(path: &str, has_symbols: bool, every: usize) -> BTreeMap<Verdict, usize> {
    let data = fs::read(path).unwrap();
    let file = object::File::parse(&*data).unwrap();
    let (whole, bare) = (module(&file, true, true), module(&file, false, has_symbols));
    let (image, program) = (whole.image(), Program::new(whole.image()).unwrap());
    let table = image.tables().last().expect("the binary has no CFI");
    let at = |address| (address < u64::MAX).then(|| table.function(image, address));
    let entries = core::iter::successors(at(0), |it| at(it.clone().range().end));
    let (mut scratch, mut tables) = (Scratch::new(), sources::Scratch::new(&Options::new()));
    let mut counts = BTreeMap::new();
    for entry in entries.filter_map(|it| it.function()).step_by(every) {
        let (start, mut faults) = (only_position(program, entry.start), BTreeMap::new());
        let all = start.into_iter().flat_map(|at| program.instructions(at));
        let addresses = all
            .take_while(|it| it.0.address < entry.end)
            .flat_map(|(at, it)| {
                let is_code = !matches!(it.flow, Flow::Padding | Flow::Stop)
                    && fill_end(program, at.address).is_none();
                let after = CodeAddress::Return(it.next.address | u64::from(program.state(at)));
                [
                    is_code.then_some(CodeAddress::Exact(at.address)),
                    it.is_call().then_some(after),
                ]
            });
        for address in addresses.flatten() {
            let cfi = image
                .row::<Rule>(&mut tables, address)
                .and_then(|it| it.rule.ok());
            let Some(cfi) = cfi.filter(|it| it.entered_by == EnteredBy::Call) else {
                continue;
            };
            let ours = row::<Rule>(&mut scratch, bare.image(), address).and_then(|it| it.rule.ok());
            let verdict = (ours.as_ref()).map_or(Verdict::Unknown, |it| judge(program, it, &cfi));
            *counts.entry(verdict).or_default() += 1;
            let first = || {
                format!(
                    "{address:x?}: {:?}, not {:?}",
                    ours.map(|it| it.cfa),
                    cfi.cfa
                )
            };
            faults.entry(verdict).or_insert_with(|| (0, first())).0 += 1;
        }
        for (verdict, (count, first)) in faults.split_off(&Verdict::Unknown) {
            println!("{verdict:?} {count} times in {entry:x?}, first at {first}");
        }
    }
    println!("{path}, with symbols {has_symbols}: {counts:?}");
    counts
}

/// `ORACLE_FILE` names another binary, and `ORACLE_EVERY` takes one of its functions in so many.
#[test]
#[ignore = "needs Debian's zlib and OpenSSL"]
fn agrees_with_the_cfi_that_it_does_not_see() {
    let chosen = env::var("ORACLE_FILE").ok();
    let every = env::var("ORACLE_EVERY").map_or(1, |every| every.parse().unwrap());
    let binaries = match &chosen {
        Some(path) => vec![(&**path, every)],
        None => vec![
            ("/usr/lib/x86_64-linux-gnu/libz.so.1", 3),
            ("/usr/lib/x86_64-linux-gnu/libcrypto.so.3", 149),
        ],
    };
    for (path, every) in binaries {
        for counts in [false, true].map(|has_symbols| compare(path, has_symbols, every)) {
            let unknown = counts.get(&Verdict::Unknown).unwrap_or(&0);
            assert_eq!(counts.get(&Verdict::Disagrees), None);
            assert!(unknown * 50 < counts[&Verdict::Agrees]);
        }
    }
}
