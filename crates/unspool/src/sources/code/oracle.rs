//! Checks the analysis against the CFI of real binaries, which is hidden from it.

extern crate std;

use std::collections::BTreeMap;
use std::string::String;
use std::vec::Vec;
use std::{env, format, fs, println, vec};

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, RegisterRule, UnwindContext, UnwindSection,
    UnwindTableRow,
};
use object::{
    Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget, SectionKind,
    SymbolKind,
};

use super::ir::{Flow, Instruction, Position};
use super::{Analysis, Program, Scratch, analyze, registers_in};
use crate::rule::{Cfa, Recover, Rule};
use crate::{Arch, Bytes, CodeAddress, Function, Module, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Agrees,
    /// Both have a rule, from different registers, and nothing in them conflicts.
    Compatible,
    Unknown,
    Disagrees,
}

/// The module of a binary with no unwind tables, and with no symbols if `stripped`.
fn without_cfi(file: &object::File<'_>, stripped: bool) -> Module {
    let arch = match file.architecture() {
        object::Architecture::I386 => Arch::X86,
        object::Architecture::Aarch64 => Arch::Aarch64,
        object::Architecture::Riscv64 => Arch::Riscv64,
        _ => Arch::X86_64,
    };
    let mut builder = Module::builder(arch);
    for section in file.sections() {
        let bytes = || Bytes::new(section.data().unwrap().to_vec());
        match section.kind() {
            SectionKind::Text => builder = builder.code(section.address(), bytes()),
            SectionKind::ReadOnlyData => builder = builder.data(section.address(), bytes()),
            _ => {}
        }
    }
    let symbols = file.symbols().chain(file.dynamic_symbols());
    let functions = symbols
        .filter(|symbol| !stripped && symbol.kind() == SymbolKind::Text && symbol.is_definition());
    let functions = functions.map(|symbol| {
        let role = if symbol.name().unwrap().contains(".cold") {
            Role::Fragment
        } else {
            Role::Ordinary
        };
        Function::new(symbol.address(), symbol.size()).with_role(role)
    });
    let imports =
        file.dynamic_relocations()
            .into_iter()
            .flatten()
            .filter_map(|(slot, relocation)| {
                let RelocationTarget::Symbol(index) = relocation.target() else {
                    return None;
                };
                let name = file
                    .dynamic_symbol_table()?
                    .symbol_by_index(index)
                    .ok()?
                    .name()
                    .ok()?;
                let known = [
                    "abort",
                    "exit",
                    "_exit",
                    "__stack_chk_fail",
                    "__assert_fail",
                    "_Unwind_Resume",
                    "__cxa_throw",
                    "__cxa_rethrow",
                ];
                (known.contains(&name) || name.contains("__throw_"))
                    .then(|| Function::new(slot, 1).with_role(Role::NoReturn))
            });
    builder.functions(functions.chain(imports)).build()
}

fn judge(program: Program<'_>, rule: &Rule, row: &UnwindTableRow<usize>) -> Verdict {
    let mut saved = registers_in(program.isa.preserved.into());
    let conflict = saved.any(|register| {
        match (
            rule.registers[usize::from(register)],
            row.register(gimli::Register(register.into())),
        ) {
            (Recover::AtCfa(ours), Some(RegisterRule::Offset(theirs))) => i64::from(ours) != theirs,
            _ => false,
        }
    });
    match (rule.cfa, row.cfa()) {
        _ if conflict => Verdict::Disagrees,
        (
            Cfa::Register { register, offset },
            CfaRule::RegisterAndOffset {
                register: theirs,
                offset: their_offset,
            },
        ) if u16::from(register) == theirs.0 => {
            if i64::from(offset) == *their_offset {
                Verdict::Agrees
            } else {
                Verdict::Disagrees
            }
        }
        // With only the return address on the stack, the frame pointer is still the caller's.
        (
            Cfa::Register { register, .. },
            &CfaRule::RegisterAndOffset {
                register: theirs,
                offset,
            },
        ) if register == program.facts.fp
            && program.facts.call_pushes()
            && (theirs.0, offset) == (program.facts.sp.into(), program.facts.word.into()) =>
        {
            Verdict::Disagrees
        }
        _ => Verdict::Compatible,
    }
}

/// Analyses every instruction and return address of one function in `every`, and counts the verdicts.
fn compare(path: &str, stripped: bool, every: usize) -> BTreeMap<Verdict, usize> {
    let data = fs::read(path).unwrap();
    let file = object::File::parse(&*data).unwrap();
    let module = without_cfi(&file, stripped);
    let image = module.image();
    let program = Program::new(image).unwrap();
    let section = file.section_by_name(".eh_frame").unwrap();
    let mut eh_frame = EhFrame::new(section.data().unwrap(), gimli::LittleEndian);
    eh_frame.set_address_size(program.facts.word);
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let mut fdes = Vec::new();
    let mut entries = eh_frame.entries(&bases);
    while let Some(entry) = entries.next().unwrap() {
        if let CieOrFde::Fde(fde) = entry {
            fdes.push(fde.parse(EhFrame::cie_from_offset).unwrap());
        }
    }

    let mut scratch = Scratch::new();
    let mut context = UnwindContext::new();
    let mut counts = BTreeMap::new();
    for fde in fdes
        .iter()
        .step_by(every)
        .filter(|fde| !fde.is_signal_trampoline())
    {
        let mut instruction = Instruction::new();
        let mut at = Position::at(fde.initial_address());
        let mut faults = BTreeMap::<Verdict, (usize, String)>::new();
        while fde.contains(at.address) && program.decode(at, &mut instruction) {
            let is_call = instruction.is_call();
            let addresses = [
                (!matches!(instruction.flow, Flow::Padding | Flow::Stop)
                    && !image.code(at.address).starts_with(&[0, 0]))
                .then_some(CodeAddress::Exact(at.address)),
                is_call.then_some(CodeAddress::Return(instruction.next.address)),
            ];
            let row = fde.unwind_info_for_address(&eh_frame, &bases, &mut context, at.address);
            let is_root = |row: &&UnwindTableRow<usize>| {
                row.register(fde.cie().return_address_register()) == Some(RegisterRule::Undefined)
            };
            for (address, row) in addresses
                .into_iter()
                .flatten()
                .zip(row.ok().filter(|row| !is_root(row)).into_iter().cycle())
            {
                let (verdict, cfa) = match analyze(&mut scratch, image, address) {
                    Analysis::Rule(rule) => (judge(program, &rule, row), Some(rule.cfa)),
                    Analysis::Root | Analysis::Unknown => (Verdict::Unknown, None),
                };
                *counts.entry(verdict).or_default() += 1;
                if verdict >= Verdict::Unknown {
                    faults
                        .entry(verdict)
                        .or_insert_with(|| {
                            (0, format!("{address:x?}: {cfa:?}, CFI has {:?}", row.cfa()))
                        })
                        .0 += 1;
                }
            }
            at = instruction.next;
        }
        if fde.contains(at.address) {
            println!("Undecoded at {:x}", at.address);
        }
        for (verdict, (count, first)) in faults {
            println!(
                "{verdict:?} {count} times in {:x}, first at {first}",
                fde.initial_address()
            );
        }
    }
    println!("{path}, stripped {stripped}: {counts:?}");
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
        for counts in [true, false].map(|stripped| compare(path, stripped, every)) {
            let unknown = counts.get(&Verdict::Unknown).unwrap_or(&0);
            assert_eq!(counts.get(&Verdict::Disagrees), None);
            assert!(unknown * 50 < counts[&Verdict::Agrees]);
        }
    }
}
