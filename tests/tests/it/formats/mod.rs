//! PE and Mach-O: programs judged at every instruction, tables written by hand, and the files.

mod compact;
mod dotnet;
mod files;
mod pdata_aarch64;
mod pdata_x86_64;

use unspool::{AddressSpace, End, Method, Module, Options, Registers, Snapshot, Step, Unwinder};
use unspool_bench::contenders::by_name;
use unspool_tests::formats::{self, kept_runs};
use unspool_tests::{Backing, Event, Run, Score, Verdict, judge, peers};

#[track_caller]
fn assert_whole(score: Score, name: &str) {
    let is_whole = score.exact == score.total() && score.unrooted == 0;
    assert!(
        is_whole && score.exact > 400,
        "{name}: {score}\n{}",
        score.examples
    );
}

#[test]
fn the_kept_runs_are_exact() {
    for (path, build) in kept_runs() {
        assert_whole(judge(&Run::load(&path).unwrap()), &build.compiler);
    }
}

#[test]
#[ignore = "needs clang, lld and qemu-user"]
fn every_build_by_clang_is_exact() {
    for build in formats::TARGETS.into_iter().flat_map(formats::matrix) {
        assert_whole(judge(&build.run().unwrap()), &build.compiler);
    }
}

/// framehop reads the tables with pe-unwind-info and macho-unwind-info, so this is a second reading.
#[test]
fn framehop_agrees_where_it_is_right() {
    for name in ["pe-x86_64-gcc", "macho-x86_64-clang", "macho-aarch64-clang"] {
        let run = kept(name);
        let workload = peers::workload(&run);
        let [mut ours, mut theirs] =
            ["unspool", "framehop"].map(|it| by_name(it, &workload).unwrap());
        let mut right = 0;
        for (sample, truth) in workload.samples.iter().zip(run.samples()) {
            let addresses = theirs.addresses(sample);
            let addresses = &addresses[..addresses.len().min(1 + truth.callers.len())];
            if truth.verdict(&addresses[1..]) == Verdict::Exact {
                assert_eq!(ours.addresses(sample), addresses);
                right += 1;
            }
        }
        assert!(right > workload.samples.len() / 2, "{name}: {right}");
    }
}

fn kept(name: &str) -> Run {
    let mut paths = kept_runs().into_iter().map(|(path, _)| path);
    Run::load(
        &paths
            .find(|path| path.file_stem() == Some(name.as_ref()))
            .unwrap(),
    )
    .unwrap()
}

/// The file of a kept run.
fn program(name: &str) -> Vec<u8> {
    match kept(name).events.swap_remove(0) {
        Event::Map {
            backing: Backing::Image(bytes),
            ..
        } => bytes,
        _ => panic!("a run begins with its mappings"),
    }
}

/// Where the modules that are written by hand have their image base, and their code.
const BASE: u64 = 0x1_0000_0000;
const CODE: u64 = BASE + 0x1000;

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The rule that the tables alone give for a sample at this offset in the code, or else the end.
fn rule_at(module: &Module, offset: u64) -> String {
    first_rule(
        module,
        &[],
        Registers::new(module.arch(), CODE + offset, 0x7000),
    )
}

/// The same for a return address, which a leaf function that is sampled leads to.
fn rule_after_call(module: &Module, offset: u64) -> String {
    let mut registers = Registers::new(module.arch(), LEAF, 0x7000);
    registers.set(30, CODE + offset);
    first_rule(module, &(CODE + offset).to_le_bytes(), registers)
}

const LEAF: u64 = 0x5000;

fn first_rule(module: &Module, stack: &[u8], registers: Registers) -> String {
    let mut space = AddressSpace::new();
    space.map(CODE..CODE + 0x100_0000, CODE, module.clone().into());
    let leaf = Module::builder(module.arch()).pdata(0, vec![0xff; 24]);
    space.map(LEAF..LEAF + 4, 0, leaf.build().into());
    let mut unwinder = Unwinder::with_options(Options::new().code_analysis(false));
    let (trace, steps) = unwinder.explain(&space, &registers, &Snapshot::new(0x7000, stack));
    let is_used = |step: &&Step| {
        step.refusal()
            .is_none_or(|why| !why.contains("does not hold at"))
    };
    let mut used = steps.iter().filter(is_used);
    match used.find(|step| step.frame().address() != LEAF) {
        Some(step) if step.method() == Method::Signal => format!("interrupted: {}", step.rule()),
        Some(step) => step.rule().to_owned(),
        None => trace.end().to_string(),
    }
}

fn is_damaged(rule: String) -> bool {
    rule == End::BadUnwindInfo.to_string()
}
