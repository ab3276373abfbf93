//! Hard programs on x86-64 and x86, judged at every instruction.

mod generated;

use std::process::Command;

use unspool_tests::stepper::Stepper;
use unspool_tests::{Program, Run, judge, judge_tables};

/// Builds and steps a program. Its files last as long as the folder.
pub fn step(program: &Program, stepper: Stepper) -> (Run, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let path = program.build(folder.path()).unwrap();
    (stepper.run(Command::new(path).env_clear()).unwrap(), folder)
}

fn assert_exact(names: &str, stepper: Stepper) {
    for name in names.split(' ') {
        let programs = if name.contains('.') {
            vec![Program::named(name).unwrap()]
        } else {
            Program::variants(name).unwrap()
        };
        for program in programs {
            let (run, _folder) = step(&program, stepper);
            let score = judge(&run);
            judge_tables(&run).assert_true(&program.name);
            println!("{:22} {score}", program.name);
            score.assert_exact(program.allowed_short(score.total()));
        }
    }
}

macro_rules! exact {
    ($($(#[$attribute:meta])* $test:ident: $names:literal;)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $test() {
            assert_exact($names, Stepper::default());
        }
    )*};
}

exact! {
    a_cfa_may_be_any_expression: "asm_cfa_expr";
    assembly_without_cfi_is_read: "asm_no_cfi";
    a_cfa_in_the_red_zone_gives_no_wrong_frame: "asm_red_zone";
    debug_frame_serves_beside_eh_frame: "debug_frame.1 debug_frame.2 debug_frame.3";
    deep_stacks_are_whole_or_cut: "deep_stack";
    a_reused_address_gets_the_new_rules: "dlclose_reuse";
    realigned_stacks_unwind: "drap_realign.1";
    popped_registers_are_back_in_place: "epilogue_pop.1";
    a_forked_child_has_its_parents_mappings: "fork_no_exec";
    generated_code_needs_a_frame_pointer: "jit_frame";
    a_frame_pointer_left_in_place_is_not_followed: "jit_inherited_fp";
    stale_cfi_gives_way_to_the_code: "stale_cfi";
    false_cfi_leads_to_no_old_return_address: "inline_asm_push.1 inline_asm_push.3 probe_helper row_off";
    lazy_binding_recovers_rbx: "lazy_binding.1";
    longjmp_has_a_rule_for_sp: "longjmp";
    a_return_address_may_be_in_the_next_function: "noreturn_tail";
    plt_stubs_unwind: "plt_stub.1 plt_stub.2";
    remapped_text_keeps_its_bias: "remapped_text";
    signal_frames_are_crossed: "signal_frame";
    the_vdso_unwinds: "vdso";
    vfork_keeps_its_return_address_in_a_register: "vfork";
    a_lost_file_gives_no_wrong_frame: "memfd_lib vanished_file";
    large_frames_unwind: "stack_hole";
    every_shape_of_frame_unwinds: "frame_shapes.1";
    a_thread_ends_at_its_own_root: "thread_start";

    #[ignore = "needs binutils and clang"]
    debug_frame_may_be_compressed_or_64_bit: "debug_frame.4 debug_frame.5 debug_frame.6";
    #[ignore = "needs binutils"]
    debug_frame_may_be_in_the_debug_file: "split_debug";
    #[ignore = "needs binutils"]
    no_search_table_is_needed: "eh_frame_hdr";
    #[ignore = "needs llvm-objcopy"]
    no_section_headers_are_needed: "no_section_headers";
    #[ignore = "needs clang"]
    clangs_frames_unwind: "drap_realign.2 epilogue_pop.2 frame_shapes.2 inline_asm_push.2 no_tables_numeric";
    #[ignore = "needs gcc and clang"]
    retpolines_unwind: "retpoline";
    #[ignore = "needs gcc and clang"]
    handlers_without_cfi_have_their_interpreters_frame: "threaded_code";
    #[ignore = "needs gcc and clang"]
    cold_parts_and_hardened_code_need_no_cfi: "cold_part";
    #[ignore = "needs g++"]
    a_throw_unwinds_until_it_lands: "exceptions";
    #[ignore = "needs lld, mold and gold"]
    every_linkers_layout_gives_the_right_bias: "linker_layout";
    #[ignore = "needs lld and mold"]
    plt_stubs_without_cfi_unwind: "plt_stub.3 plt_stub.4 plt_stub.5 lazy_binding.2";
    #[ignore = "needs a static glibc"]
    static_programs_unwind: "static_link";
    #[ignore = "needs musl-gcc"]
    musl_unwinds_without_cfi: "musl_libc";
    #[ignore = "needs i686-linux-gnu-gcc"]
    x86_programs_unwind: "i386";
}

const THROUGH_LOADER: Stepper = Stepper {
    through_loader: true,
    period: None,
    snapshot_size: 65528,
    max_steps: u64::MAX,
    while_overwritten: false,
};

#[test]
fn the_dynamic_loader_unwinds_to_its_entry() {
    assert_exact("linker_layout.1", THROUGH_LOADER);
}

#[test]
#[ignore = "needs musl-gcc and i686-linux-gnu-gcc"]
fn the_loaders_of_musl_and_x86_unwind_to_their_entries() {
    assert_exact("musl_libc.1 i386.2", THROUGH_LOADER);
}

#[test]
#[ignore = "needs g++ and clang"]
fn a_throw_has_no_wrong_frame_while_its_handler_is_installed() {
    let stepper = Stepper {
        while_overwritten: true,
        ..Stepper::default()
    };
    assert_exact("handler_install", stepper);
}

#[test]
fn the_judge_notices_wrong_and_short_stacks() {
    let (mut run, _folder) = step(
        &Program::named("linker_layout.1").unwrap(),
        Stepper::default(),
    );
    let mut deep = run.events.iter_mut().filter_map(|event| match event {
        unspool_tests::Event::Sample(sample) if sample.callers.len() > 3 => Some(sample),
        _ => None,
    });
    deep.next().unwrap().callers[1] += 1;
    deep.next().unwrap().callers.push(1);
    let score = judge(&run);
    assert_eq!(
        (score.wrong, score.short, score.false_roots),
        (1, 1, 1),
        "{score}"
    );
}

#[test]
fn a_fiber_ends_at_its_entry() {
    let (run, _folder) = step(&Program::named("coroutine.1").unwrap(), Stepper::default());
    // The stepper does not follow the switch, so the fiber's callers lie on top of those of `swapcontext`.
    let main_stack = run.samples().next().unwrap().sp - (1 << 20);
    let (mut unwinder, mut outside, mut checked) = (unspool::Unwinder::new(), None, 0);
    unspool_tests::Replay::each_sample(&run, |replay, sample| {
        let in_program = replay.describe(sample, sample.pc).starts_with("coroutine");
        if in_program && sample.sp < main_stack && checked < 20 {
            let inside = sample.callers.len() - *outside.get_or_insert(sample.callers.len());
            let outcome = replay.unwind(&mut unwinder, sample);
            let found: Vec<u64> = outcome.frames[1..]
                .iter()
                .map(|frame| frame.address())
                .collect();
            assert_eq!(found[..found.len() - 1], sample.callers[..inside]);
            assert_eq!(outcome.end, unspool::End::Root);
            checked += 1;
        }
    });
    assert_eq!(checked, 20);
}
