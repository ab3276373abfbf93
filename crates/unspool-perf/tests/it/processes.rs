//! Each sample gets the address space that its process had at that moment.

use unspool::{Arch, End};
use unspool_elf::Binaries;
use unspool_perf::{Region, Session, Warning};

use crate::build::*;

fn run(records: impl FnOnce(&Attr) -> Vec<Vec<u8>>) -> (Vec<Seen>, Session) {
    let event = Attr::dwarf();
    let mut session = session(Arch::X86_64, &event);
    feed(
        &mut session,
        &[event.exec(P, 1, "first"), event.load(P, 1, "/bin/1")],
    );
    (feed(&mut session, &records(&event)), session)
}

#[track_caller]
fn assert_programs(seen: &[Seen], expected: &[(&str, &str)]) {
    assert_eq!(seen.len(), expected.len());
    for (sample, (comm, path)) in seen.iter().zip(expected) {
        assert!(
            sample.comm == *comm && sample.is_in(path, BASE),
            "{sample:?} is not {comm} in {path}"
        );
    }
}

#[test]
fn threads_share_their_mappings_and_a_fork_copies_them() {
    let (thread, child) = ((10, 11), (20, 20));
    let (seen, _) = run(|e| {
        vec![
            e.fork(thread, P, 2),
            e.comm(thread, 3, "worker"),
            e.fork(child, thread, 4),
            e.load(thread, 5, "/bin/2"),
            e.work(P, 6, "/bin/2"),
            e.work(thread, 7, "/bin/2"),
            e.work(child, 8, "/bin/1"),
        ]
    });
    assert_programs(
        &seen,
        &[
            ("first", "/bin/2"),
            ("worker", "/bin/2"),
            ("worker", "/bin/1"),
        ],
    );
}

#[test]
fn a_thread_belongs_to_its_pid_whatever_parent_its_fork_names() {
    let shell = (5, 5);
    let (seen, _) = run(|e| {
        vec![
            e.exec(shell, 2, "sh"),
            e.load(shell, 2, "/bin/5"),
            e.fork((10, 11), shell, 3),
            e.work((10, 11), 4, "/bin/1"),
        ]
    });
    assert_programs(&seen, &[("first", "/bin/1")]);
}

#[test]
fn a_fork_replaces_the_process_that_had_its_id() {
    let other = (5, 5);
    let (seen, _) = run(|e| {
        vec![
            e.fork((10, 11), P, 2),
            e.exec(other, 2, "other"),
            e.load(other, 2, "/bin/5"),
            e.fork(P, other, 3),
            e.work(P, 4, "/bin/5"),
            e.work((10, 11), 5, "/bin/5"),
        ]
    });
    assert_programs(&seen, &[("other", "/bin/5"), (":11", "/bin/5")]);
}

#[test]
fn a_fork_that_perf_made_up_copies_no_mapping() {
    let (seen, _) = run(|e| {
        vec![
            e.task_record(7, VARIANT, (20, 20), P, 0),
            e.work((20, 20), 2, "/bin/1"),
        ]
    });
    assert_eq!(seen[0].end, End::Unmapped);
}

#[test]
fn an_exec_drops_the_mappings_and_a_rename_keeps_them() {
    let (seen, _) = run(|e| {
        vec![
            e.comm(P, 2, "renamed"),
            e.work(P, 3, "/bin/1"),
            e.exec(P, 4, "second"),
            e.work(P, 5, "/bin/1"),
        ]
    });
    assert_programs(&seen[..1], &[("renamed", "/bin/1")]);
    assert_eq!(
        (seen[1].end, &seen[1].dsos[..]),
        (End::Unmapped, &["[unknown]".to_owned()][..])
    );
}

#[test]
fn a_sample_during_an_exec_is_not_walked_in_the_new_program() {
    let (seen, _) = run(|e| {
        let in_kernel = e.sample(&Spec::in_program(P, 4, "/bin/2", BASE).in_kernel());
        let vdso = e.mmap(P, 5, [SP + 0x10_0000, 0x2000, 0], true, "[vdso]");
        vec![
            e.exec(P, 2, "second"),
            e.load(P, 3, "/bin/2"),
            in_kernel.clone(),
            vdso,
            in_kernel,
        ]
    });
    assert_eq!(seen[0].dsos[2..], ["/bin/1"]);
    assert_eq!(seen[1].dsos[2..], ["/bin/2", "/bin/2"]);
}

#[test]
fn a_recorded_chain_during_an_exec_is_named_from_the_old_program() {
    let (e, spec) = (Attr::chains(), Spec::in_program(P, 4, "/bin/1", BASE));
    let chain = vec![IN_KERNEL, KERNEL_TEXT, IN_USER, spec.ip];
    let in_program = e.sample(&spec);
    let in_kernel = e.sample(&Spec {
        chain,
        ..spec.in_kernel()
    });
    let records = [
        e.load(P, 1, "/bin/1"),
        e.exec(P, 2, "second"),
        e.load(P, 3, "/bin/2"),
        in_kernel.clone(),
        in_program,
        in_kernel,
    ];
    let seen = feed(&mut session(Arch::X86_64, &e), &records);
    assert_eq!(seen[0].dsos[1..], ["/bin/1"]);
    assert_eq!(seen[2].dsos[1..], ["/bin/2"]);
}

#[test]
fn a_sample_before_the_first_mapping_needs_no_architecture() {
    let (e, mut session) = (Attr::dwarf(), bare_session());
    session.add_event(&e.bytes(), &[]).unwrap();
    let work = |time| e.work(P, time, "/bin/1");
    let seen = feed(&mut session, &[work(1), e.load(P, 2, "/bin/1"), work(3)]);
    assert!(seen[0].end == End::Unmapped && seen[1].is_in("/bin/1", BASE));
    assert!(session.warnings().is_empty());
}

#[test]
fn a_process_outlives_its_leader_and_a_thread_can_exec() {
    let thread = (10, 11);
    let (seen, _) = run(|e| {
        let mut records = vec![e.fork(thread, P, 2), e.exit(P, 3)];
        records.extend((100..3000).map(|pid| e.exit((pid, pid), 4)));
        records.extend([
            e.work(thread, 5, "/bin/1"),
            e.exec(P, 6, "second"),
            e.load(P, 7, "/bin/2"),
            e.work(P, 8, "/bin/2"),
        ]);
        records
    });
    assert_programs(&seen, &[("first", "/bin/1"), ("second", "/bin/2")]);
}

#[test]
fn an_exited_task_is_kept_for_a_while_and_then_freed() {
    let (seen, _) = run(|e| {
        let mut records = vec![e.exit(P, 2)];
        records.extend((100..1123).map(|pid| e.exit((pid, pid), 3)));
        records.extend([
            e.work(P, 4, "/bin/1"),
            e.exit((99, 99), 5),
            e.work(P, 6, "/bin/1"),
        ]);
        records
    });
    assert_programs(&seen[..1], &[("first", "/bin/1")]);
    assert_eq!((seen[1].comm.as_str(), seen[1].end), (":10", End::Unmapped));
}

#[test]
fn a_set_uid_exec_lives_on_after_its_exit_record() {
    let (seen, _) = run(|e| {
        let mut records = vec![e.exit(P, 2), e.exec(P, 3, "su"), e.load(P, 3, "/bin/2")];
        records.extend((100..3000).map(|pid| e.exit((pid, pid), 4)));
        records.push(e.work(P, 5, "/bin/2"));
        records
    });
    assert_programs(&seen, &[("su", "/bin/2")]);
}

#[test]
fn another_library_at_the_same_address_replaces_the_first() {
    let (seen, session) = run(|e| {
        let reserve = e.mmap(P, 3, [BASE - 0x1000, 0x8000, 0], false, "/bin/2");
        vec![
            e.work(P, 2, "/bin/1"),
            reserve,
            e.load(P, 4, "/bin/2"),
            e.work(P, 5, "/bin/2"),
        ]
    });
    assert_programs(&seen, &[("first", "/bin/1"), ("first", "/bin/2")]);
    assert_eq!(session.stats().replaced_mappings(), 1);
}

#[test]
fn the_right_part_of_a_split_mapping_keeps_its_file_offsets() {
    let (seen, session) = run(|e| {
        vec![
            e.mmap(P, 2, [BASE + 0x400, 0x400, 0x400], false, "/bin/1"),
            e.work(P, 3, "/bin/1"),
        ]
    });
    assert_programs(&seen, &[("first", "/bin/1")]);
    assert_eq!(session.stats().replaced_mappings(), 0);
    assert_eq!(session.code(10, BASE + CODE)[..5], [0xe8, 0x0b, 0, 0, 0]);
    assert_eq!(session.code(10, BASE + 0x3fc).len(), 4);
    assert!(session.code(10, BASE + 0x400).is_empty());
}

#[test]
fn a_copy_of_a_library_that_is_mapped_as_data_holds_no_code() {
    let copy = BASE + 0x10_0000;
    let (seen, _) = run(|e| {
        vec![
            e.mmap(P, 2, [copy, 0x3000, 0], false, "/bin/1"),
            e.work(P, 3, "/bin/1"),
            e.sample(&Spec::in_program(P, 4, "/bin/1", copy)),
        ]
    });
    assert_programs(&seen[..1], &[("first", "/bin/1")]);
    assert_eq!(seen[1].end, End::Unmapped);
}

#[test]
fn generated_code_is_named_after_the_process_that_mapped_it() {
    for path in [
        "//anon",
        "/dev/zero (deleted)",
        "[heap]",
        "[anon:v8]",
        "/anon_hugepage (deleted)",
    ] {
        let (_, mut session) = run(|e| vec![e.load(P, 2, path), e.fork((20, 20), P, 3)]);
        let mut found = None;
        session
            .feed(&Attr::dwarf().work((20, 20), 4, "/bin/1"), |sample| {
                let location = sample.locate(sample.ip().unwrap());
                found = Some((
                    matches!(location.region(), Region::Generated { pid: 10, .. }),
                    location.dso().to_vec(),
                ));
            })
            .unwrap();
        assert_eq!(found, Some((true, b"/tmp/perf-10.map".to_vec())), "{path}");
    }
}

#[test]
fn samples_after_a_loss_are_flagged_and_the_loss_is_counted_once() {
    let (seen, session) = run(|e| {
        let total = e.sideband(13, 0, e.out().words(&[298]), P, 0);
        vec![
            e.work(P, 2, "/bin/1"),
            e.lost(3, 298),
            e.work(P, 4, "/bin/1"),
            total,
        ]
    });
    assert_eq!([seen[0].after_loss, seen[1].after_loss], [false, true]);
    assert!(matches!(
        session.warnings()[..],
        [Warning::Lost { count: 298, .. }]
    ));
}

#[test]
fn samples_of_unknown_tasks_are_named_as_in_perf() {
    let (seen, _) = run(|e| {
        [(0, 0), (-1, -1), (77, 78), (-1, 10), P]
            .map(|task| e.work(task, 2, "/bin/1"))
            .into()
    });
    let names: Vec<_> = seen.iter().map(|sample| sample.comm.as_str()).collect();
    assert_eq!(names, ["swapper", ":-1", ":78", "first", "first"]);
    assert!(seen[3].is_in("/bin/1", BASE));
}

#[test]
fn a_running_process_starts_from_its_maps_however_they_were_saved() {
    let clean = "555500000000-555500001000 r--p 00000000 00:00 0    /bin/3-π x\n555500001000-555500002000 r-xp 00001000 00:00 0    /bin/3-π x\n";
    for maps in [
        clean.to_owned(),
        clean.replace('\n', "\r\n\r\n"),
        format!("\u{feff}{}", clean.trim_end()),
    ] {
        let (_, mut session) = run(|_| Vec::new());
        session.add_process(30, maps.as_bytes());
        session.add_thread(30, 31, b"live\n");
        assert_programs(
            &feed(&mut session, &[Attr::dwarf().work((30, 31), 2, "/bin/3")]),
            &[("live", "/bin/3-π x")],
        );
    }
}

#[test]
fn a_binary_of_another_machine_is_refused_even_at_a_low_address() {
    let event = Attr {
        mask: 0xffff,
        ..Attr::dwarf()
    };
    let mut session = session(Arch::Arm, &event);
    let spec = Spec {
        abi: 1,
        registers: vec![(13, 0xbeef_0000), (15, 0x1_1018)],
        ..Spec::in_program(P, 2, "/bin/1", 0)
    };
    let seen = feed(
        &mut session,
        &[
            event.mmap(P, 1, [0x1_0000, 0x3000, 0], true, "/bin/1"),
            event.sample(&spec),
        ],
    );
    assert_eq!(seen[0].end, End::ModuleMissing);
    assert!(
        session.binaries().problems()[0]
            .to_string()
            .contains("not arm")
    );
}

#[test]
fn a_session_survives_another_dropping_their_shared_binaries() {
    let (event, binaries) = (Attr::dwarf(), Binaries::new(Programs));
    let mut session = Session::new(binaries.clone()).with_arch(Arch::X86_64);
    session.add_event(&event.bytes(), &[]).unwrap();
    feed(&mut session, &[event.load(P, 1, "/bin/1")]);
    binaries.retain(|_| false);
    assert!(feed(&mut session, &[event.work(P, 2, "/bin/1")])[0].is_in("/bin/1", BASE));
}

#[test]
fn a_cut_stack_is_stitched_from_its_own_thread_and_not_from_an_earlier_one() {
    let e = Attr::dwarf();
    let cut = |task| {
        e.sample(&Spec {
            stack: vec![0],
            ..Spec::in_program(task, 3, "/bin/1", BASE)
        })
    };
    let (thread, whole) = ((10, 11), e.work((10, 11), 2, "/bin/1"));
    let records = [
        e.load(P, 1, "/bin/1"),
        whole.clone(),
        whole,
        cut(thread),
        cut(P),
        e.fork(thread, P, 4),
        cut(thread),
    ];
    for stitches in [true, false] {
        let seen = feed(
            &mut session(Arch::X86_64, &e).with_stitching(stitches),
            &records,
        );
        let whole: Vec<_> = seen
            .iter()
            .map(|sample| sample.is_in("/bin/1", BASE))
            .collect();
        assert_eq!(whole, [true, true, stitches, false, false]);
    }
}
