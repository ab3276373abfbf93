//! Finding the fields and the registers in every layout of a sample.

use proptest::prelude::*;
use unspool::{Arch, End, Registers};
use unspool_perf::Warning;

use crate::build::*;
use crate::damage::config;

proptest! {
    #![proptest_config(config(128))]

    #[test]
    fn the_stack_is_found_after_any_fields(fields: u64, read_format in 0..32u64, index: bool, counters: bool, size in 12..20usize) {
        let optional = ADDR | READ | ID | CPU | STREAM_ID | RAW | BRANCH_STACK | IDENTIFIER;
        let branch_type = u64::from(index) << 17 | u64::from(counters) << 19;
        let event = Attr { read_format, branch_type, size: 8 * size, ..Attr::dwarf().with(fields & optional) };
        let present = |bit: u64, value: u64| (read_format & bit != 0).then_some(value);
        let (times, rest) = ([present(1, 11), present(2, 12)], [present(4, event.id), present(16, 0)]);
        let read = match read_format & 8 {
            0 => [&[Some(250)], &times[..], &rest],
            _ => [&[Some(1)], &times[..], &[Some(250), rest[0], rest[1]]],
        };
        let read = read.concat().into_iter().flatten().collect();
        let sample = event.sample(&Spec { read, branches: vec![1; 6], ..Spec::in_program(P, 9, "/bin/4", BASE) });
        let load = event.load(P, 5, "/bin/4");

        let mut session = session(Arch::X86_64, &event);
        prop_assert_eq!([session.time_of(&load), session.time_of(&sample)], [Some(5), Some(9)]);
        let seen = feed(&mut session, &[load, sample]);
        prop_assert!(seen.len() == 1 && seen[0].is_in("/bin/4", BASE) && seen[0].period == 250, "{:?}", seen);
    }
}

#[test]
fn each_event_is_read_by_its_own_layout() {
    let dwarf = Attr::dwarf().with(IDENTIFIER);
    let faults = Attr {
        id: 8,
        config: 2,
        ..Attr::chains().with(IDENTIFIER | CPU | ADDR | RAW)
    };
    let mut session = session(Arch::X86_64, &dwarf);
    assert_eq!(session.add_event(&faults.bytes(), &[8]).unwrap(), 1);
    let load = faults.load(P, 5, "/bin/1");
    assert_eq!(session.time_of(&load), Some(5));
    let seen = feed(
        &mut session,
        &[
            load,
            dwarf.work(P, 6, "/bin/1"),
            faults.work(P, 7, "/bin/1"),
        ],
    );
    assert!(seen[0].is_in("/bin/1", BASE));
    assert_eq!(
        (seen[0].event.as_str(), seen[1].event.as_str(), seen[1].time),
        ("cpu-clock", "page-faults", 7)
    );

    assert!(
        session
            .feed(
                &Attr { id: 9, ..dwarf }.work(P, 8, "/bin/1"),
                |_| unreachable!()
            )
            .is_err()
    );
    assert!(
        matches!(&session.warnings()[..], [Warning::Skipped { count: 1, reason: why, .. }] if why.contains("no known event"))
    );
}

#[test]
fn a_group_gives_one_sample_for_each_member_that_moved() {
    for (inherit, expected) in [
        (0, [(0, 10), (1, 3), (0, 5), (0, 5)].as_slice()),
        (2, &[(0, 10), (1, 3), (0, 5), (0, 20), (1, 3)]),
    ] {
        let mut leader = Attr {
            read_format: 4 | 8 | 16,
            ..Attr::dwarf().with(READ | ID)
        };
        leader.flags |= inherit;
        let mut session = session(Arch::X86_64, &leader);
        session
            .add_event(
                &Attr {
                    id: 8,
                    ..leader.clone()
                }
                .bytes(),
                &[8],
            )
            .unwrap();
        let mut seen = Vec::new();
        for (tid, first, second) in [(10, 10, 3), (10, 15, 3), (11, 20, 3)] {
            let spec = Spec {
                read: vec![2, first, 7, 0, second, 8, 0],
                ..Spec::in_program((10, tid), 1, "/bin/1", BASE)
            };
            session
                .feed(&leader.sample(&spec), |sample| {
                    seen.push((sample.event().index(), sample.period()))
                })
                .unwrap();
        }
        assert_eq!((&seen[..], session.stats().samples()), (expected, 3));
    }
}

#[test]
fn bytes_past_the_copied_size_are_not_part_of_the_stack() {
    let event = Attr::dwarf();
    let mut spec = Spec::in_program(P, 2, "/bin/1", BASE);
    spec.stale = spec.stack.split_off(1);
    let empty = Spec {
        stack: Vec::new(),
        stale: Vec::new(),
        ..spec.clone()
    };
    let mut session = session(Arch::X86_64, &event);
    let seen = feed(
        &mut session,
        &[
            event.load(P, 1, "/bin/1"),
            event.sample(&spec),
            event.sample(&empty),
        ],
    );
    assert!(
        seen.iter()
            .all(|sample| sample.end == End::SnapshotExhausted
                && sample.addresses == [BASE + IN_WORK])
    );

    let mut overlong = event.sample(&spec);
    let copied = overlong.len() - 16;
    overlong[copied] = 32;
    assert!(session.feed(&overlong, |_| unreachable!()).is_err());
}

#[test]
fn fields_of_a_newer_kernel_are_refused() {
    let events = [
        Attr::dwarf().with(1 << 40),
        Attr {
            read_format: 1 << 5,
            ..Attr::dwarf().with(READ)
        },
        Attr {
            branch_type: 1 << 30,
            ..Attr::dwarf().with(BRANCH_STACK)
        },
    ];
    for event in events {
        assert!(
            bare_session()
                .add_event(&event.bytes(), &[])
                .unwrap_err()
                .to_string()
                .contains("unknown bits")
        );
    }
}

fn registers(kernel: Arch, mask: u64, spec: Spec) -> Option<Registers> {
    let event = Attr {
        mask,
        ..Attr::dwarf()
    };
    let mut registers = None;
    session(kernel, &event)
        .feed(&event.sample(&spec), |sample| {
            registers = sample.registers().cloned()
        })
        .unwrap();
    registers
}

/// Checks the pc, sp and each `(DWARF number, perf's number)`.
#[track_caller]
fn assert_layout(
    kernel: Arch,
    abi: u64,
    mask: u64,
    expected: (Arch, u64, u64),
    numbers: impl IntoIterator<Item = (u16, u16)>,
) {
    let registers = registers(
        kernel,
        mask,
        Spec {
            abi,
            mode: USER_MODE,
            ..Spec::default()
        },
    )
    .unwrap();
    assert_eq!(
        (
            registers.arch(),
            registers.pc() - 1000,
            registers.sp() - 1000
        ),
        expected
    );
    for (dwarf, perf) in numbers {
        assert_eq!(
            registers.get(dwarf),
            Some(1000 + u64::from(perf)),
            "DWARF register {dwarf}"
        );
    }
}

#[test]
fn registers_get_their_dwarf_numbers() {
    let same = |numbers: std::ops::Range<u16>| numbers.map(|number| (number, number));
    assert_layout(
        Arch::X86_64,
        2,
        0xff_0fff,
        (Arch::X86_64, 8, 7),
        (0..).zip([0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23]),
    );
    for mask in [0xffff, 0xff_0fff] {
        assert_layout(
            Arch::X86_64,
            1,
            mask,
            (Arch::X86, 8, 7),
            (0..).zip([0, 2, 3, 1, 7, 6, 4, 5]),
        );
    }
    assert_layout(
        Arch::Aarch64,
        2,
        0x4001_ffff_ffff,
        (Arch::Aarch64, 32, 31),
        same(0..32).chain([(46, 46)]),
    );
    for mask in [0xffff, 0x1_ffff_ffff] {
        assert_layout(Arch::Aarch64, 1, mask, (Arch::Arm, 15, 13), same(0..16));
    }
    assert_layout(
        Arch::Riscv64,
        2,
        0xffff_ffff,
        (Arch::Riscv64, 0, 2),
        same(1..32),
    );
}

#[test]
fn a_register_that_was_not_recorded_is_unknown() {
    let spec = Spec::in_program(P, 1, "/bin/1", BASE);
    let few = registers(Arch::X86_64, 0x181, spec.clone()).unwrap();
    assert_eq!(
        (few.get(0), few.get(6), few.pc()),
        (Some(1000), None, BASE + IN_WORK)
    );
    assert_eq!(registers(Arch::X86_64, 0x101, spec.clone()), None);

    let mut ones = spec;
    ones.registers
        .extend([(0, u64::MAX), (1, u64::MAX), (20, u64::MAX)]);
    let read = |spec| {
        registers(Arch::X86_64, 0xff_0fff, spec)
            .map(|registers| [0, 3, 12].map(|number| registers.get(number)))
    };
    assert_eq!(read(ones.clone()), Some([Some(u64::MAX); 3]));
    assert_eq!(read(ones.in_kernel()), Some([Some(u64::MAX), None, None]));
}

#[test]
fn registers_of_an_unknown_form_leave_the_sampled_frame_and_a_warning() {
    let event = Attr::dwarf();
    let mut session = session(Arch::X86_64, &event);
    let seen = feed(
        &mut session,
        &[event.sample(&Spec {
            abi: 6,
            ..Spec::in_program(P, 1, "/bin/1", BASE)
        })],
    );
    assert_eq!(seen[0].addresses, [BASE + IN_WORK]);
    assert!(
        matches!(&session.warnings()[..], [Warning::UnsupportedArch { name, .. }] if name == "register ABI 6")
    );
}

#[test]
fn the_binaries_tell_the_architecture_only_if_the_register_mask_agrees() {
    for (mask, is_known) in [(0xff_0fff, true), (0x1_ffff_ffff, false)] {
        let (event, mut session) = (
            Attr {
                mask,
                ..Attr::dwarf()
            },
            bare_session(),
        );
        session.add_event(&event.bytes(), &[]).unwrap();
        let seen = feed(
            &mut session,
            &[event.load(P, 1, "/bin/1"), event.work(P, 2, "/bin/1")],
        );
        assert_eq!(seen[0].is_in("/bin/1", BASE), is_known);
        assert_eq!(
            session.warnings().contains(&Warning::UnknownArch),
            !is_known
        );
    }
}

#[test]
fn an_event_with_no_name_gets_the_one_that_perf_gives() {
    let (user_only, precise) = (1 << 5 | 1 << 6, 2 << 15);
    for (kind, config, flags, name) in [
        (0, 0, 1 << 20 | user_only | precise, "cycles:uppH"),
        (0, 1, user_only, "instructions:u"),
        (1, 1, 0, "task-clock:HG"),
        (3, 0x1_0002, 1 << 20, "LLC-load-misses"),
        (4, 0xc0, 1 << 20, "raw 0xc0"),
    ] {
        assert_eq!(
            session(
                Arch::X86_64,
                &Attr {
                    kind,
                    config,
                    flags,
                    ..Attr::dwarf()
                }
            )
            .events()[0]
                .name(),
            name
        );
    }
}
