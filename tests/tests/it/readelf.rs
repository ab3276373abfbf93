//! Our reading of every CFI row in the system's libraries, against readelf's.

use std::collections::BTreeMap;
use std::process::Command;

use unspool::{AddressSpace, Arch, End, ModuleHandle, Options, Registers, Snapshot, Unwinder};
use unspool_elf::ElfFile;

const SP: u64 = 0x7000_0000;

/// Each register's rule, in the notation of `Step::rule`. Expressions are left to the stepped programs.
type Rules = BTreeMap<String, String>;

fn readelfs_rules(columns: &[&str], row: &str) -> Rules {
    // A register rule is two words, such as `r5 (rdi)`.
    let is_number = |word: &&str| {
        word.strip_prefix('r')
            .is_some_and(|rest| rest.parse::<u8>().is_ok())
    };
    let cells = row.split_whitespace().filter(|word| !is_number(word));
    let rule = |(&name, cell): (&&str, &str)| {
        let rule = match cell {
            "u" if name == "ra" => "undefined".to_owned(),
            "u" | "s" => return None,
            "exp" | "vexp" => "expression".to_owned(),
            _ => match (cell.strip_prefix('c'), cell.strip_prefix('v')) {
                (Some(offset), _) => format!("[cfa{offset}]"),
                (_, Some(offset)) => format!("cfa{offset}"),
                _ => cell.trim_matches(['(', ')']).to_owned(),
            },
        };
        Some((name.to_lowercase(), rule))
    };
    columns
        .iter()
        .zip(cells)
        .filter(|(name, _)| !name.starts_with("xmm"))
        .filter_map(rule)
        .collect()
}

fn our_rules(equations: &str, expected: &Rules) -> Rules {
    let rule = |(name, rule): (&str, &str)| {
        // Simple expressions have been folded into a register and an offset.
        let is_expression = expected.get(name).is_some_and(|rule| rule == "expression");
        (
            name.to_owned(),
            if is_expression { "expression" } else { rule }.to_owned(),
        )
    };
    let mut rules: Rules = equations
        .split(' ')
        .filter_map(|equation| equation.split_once('='))
        .map(rule)
        .collect();
    // We take a register whose slot an epilogue has left below sp to be back in place, and give it no rule.
    let number = |rule: &str, prefix| {
        rule.strip_prefix(prefix)?
            .trim_end_matches(']')
            .parse::<u64>()
            .ok()
    };
    let frame_size = number(&expected["cfa"], "rsp+").unwrap_or(u64::MAX);
    for (name, rule) in expected {
        if number(rule, "[cfa-").is_some_and(|depth| depth > frame_size) {
            rules.entry(name.clone()).or_insert(rule.clone());
        }
    }
    rules
}

fn assert_same_rows(library: &str) {
    let path = format!("/usr/lib/x86_64-linux-gnu/{library}");
    let dump = Command::new("readelf")
        .args(["--debug-dump=no-follow-links,frames-interp", &path])
        .output()
        .unwrap();
    let dump = String::from_utf8(dump.stdout).unwrap();
    let file = ElfFile::open(&path).unwrap();
    // GNU ld gives a library's code the same addresses as file offsets.
    let mut space = AddressSpace::new();
    space.map(
        0..file.data().len() as u64,
        0,
        ModuleHandle::from(file.module().unwrap()),
    );
    let mut unwinder = Unwinder::with_options(Options::new().code_analysis(false).max_depth(2));
    let (stack, mut rows) = ([0; 64], 0);

    // libc can be run, and the function at an entry point is a root whatever its CFI says.
    let entry_point = u64::from_le_bytes(*file.data()[24..].first_chunk().unwrap());
    let root = format!("pc={entry_point:016x}..");
    for entry in dump
        .split("\n\n")
        .filter(|entry| entry.contains(" FDE ") && !entry.contains(&root))
    {
        let hex = |text: &str| u64::from_str_radix(text, 16).unwrap();
        let mut lines = entry.trim().lines();
        let mut end = hex(lines.next().unwrap().rsplit_once("..").unwrap().1);
        let columns: Vec<&str> = lines
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .skip(1)
            .collect();
        for (start, row) in lines.rev().filter_map(|line| line.split_once(' ')) {
            let (start, expected) = (hex(start), readelfs_rules(&columns, row));
            for pc in [start, end - 1].into_iter().filter(|_| start < end) {
                let mut registers = Registers::new(Arch::X86_64, pc, SP);
                (0..16).for_each(|number| registers.set(number, SP));
                let (trace, steps) =
                    unwinder.explain(&space, &registers, &Snapshot::new(SP, &stack));
                let found = steps.first().map(|step| our_rules(step.rule(), &expected));
                // An undefined return address ends the walk before any rule is applied.
                let found = found.or_else(|| {
                    (trace.end() == End::Root && expected["ra"] == "undefined")
                        .then(|| expected.clone())
                });
                assert_eq!(found.as_ref(), Some(&expected), "{library} at {pc:#x}");
            }
            rows += usize::from(start < end);
            end = end.min(start);
        }
    }
    println!("{library}: {rows} rows");
    assert!(rows > 10_000, "readelf gave only {rows} rows of {library}");
}

#[test]
#[ignore = "needs readelf"]
fn libcs_rows_are_readelfs() {
    assert_same_rows("libc.so.6");
}

#[test]
#[ignore = "needs readelf and libstdc++"]
fn libstdcxxs_rows_are_readelfs() {
    assert_same_rows("libstdc++.so.6");
}

#[test]
#[ignore = "needs readelf and libssl3"]
fn libcryptos_rows_are_readelfs() {
    assert_same_rows("libcrypto.so.3");
}
