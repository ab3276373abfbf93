//! The chains that the kernel records, and the kernel's own code.

use unspool::{Arch, End, Method};
use unspool_perf::Region;

use crate::build::*;

const KERNEL_FRAMES: [u64; 2] = [KERNEL_TEXT + 0x10, KERNEL_TEXT + 0x20];

fn in_kernel(time: u64, user_chain: &[u64]) -> Spec {
    let mut spec = Spec::in_program(P, time, "/bin/1", BASE).in_kernel();
    spec.chain.extend(user_chain);
    spec
}

#[test]
fn kernel_frames_come_first_and_the_walk_replaces_a_recorded_user_chain() {
    let event = Attr::dwarf();
    let mut session = session(Arch::X86_64, &event);
    feed(&mut session, &[event.load(P, 1, "/bin/1")]);
    for user_chain in [&[][..], &[IN_USER, BASE + IN_WORK, 0xbad]] {
        let mut methods = Vec::new();
        let each = |sample: &unspool_perf::Sample<'_>| {
            assert_eq!(
                Seen::of(sample).addresses,
                [KERNEL_FRAMES, [BASE + IN_WORK, BASE + AFTER_CALL - 1]].concat()
            );
            assert_eq!(
                (sample.kernel_frames().len(), sample.user_frames().len()),
                (2, 2)
            );
            methods.extend(sample.frames().iter().map(|frame| frame.method()));
        };
        session
            .feed(&event.sample(&in_kernel(2, user_chain)), each)
            .unwrap();
        assert_eq!(
            methods,
            [
                Method::Recorded,
                Method::Recorded,
                Method::Sampled,
                Method::Cfi
            ]
        );
    }
}

#[test]
fn a_frame_pointer_chain_is_passed_through() {
    let event = Attr::chains();
    let records = [
        event.load(P, 1, "/bin/1"),
        event.sample(&in_kernel(2, &[IN_USER, BASE + 8, BASE + 0x21])),
    ];
    let seen = feed(&mut session(Arch::X86_64, &event), &records);
    assert_eq!(
        seen[0].addresses,
        [KERNEL_FRAMES, [BASE + 8, BASE + 0x20]].concat()
    );
    assert_eq!(seen[0].dsos, ["[unknown]", "[unknown]", "/bin/1", "/bin/1"]);
}

#[test]
fn a_kernel_thread_has_no_user_stack() {
    let event = Attr::dwarf();
    let seen = feed(
        &mut session(Arch::X86_64, &event),
        &[event.sample(&Spec {
            abi: 0,
            stack: Vec::new(),
            ..in_kernel(1, &[])
        })],
    );
    assert_eq!(
        (&seen[0].addresses[..], seen[0].end),
        (&KERNEL_FRAMES[..], End::NoUserStack)
    );
}

#[test]
fn a_sample_without_a_chain_has_its_own_address() {
    let event = Attr {
        fields: IP | TID,
        ..Attr::chains()
    };
    let seen = feed(
        &mut session(Arch::X86_64, &event),
        &[event.sample(&in_kernel(1, &[])), event.work(P, 2, "/bin/1")],
    );
    assert_eq!(
        [&seen[0].addresses[..], &seen[1].addresses],
        [[KERNEL_TEXT + 0x10], [BASE + IN_WORK]]
    );
    assert_eq!(seen[0].period, 4000);
}

#[test]
fn a_guest_is_not_looked_up_in_the_host() {
    let event = Attr::chains();
    let guest = Spec {
        mode: 5,
        ..Spec::in_program(P, 2, "/bin/1", BASE)
    };
    assert_eq!(
        feed(
            &mut session(Arch::X86_64, &event),
            &[event.load(P, 1, "/bin/1"), event.sample(&guest)]
        )[0]
        .dsos,
        ["[unknown]"]
    );
}

#[test]
fn a_hardware_call_stack_gives_the_user_frames() {
    let event = Attr {
        branch_type: 1 << 11,
        ..Attr::chains().with(BRANCH_STACK)
    };
    let spec = Spec {
        branches: vec![0x200, 0x100, 0, 0x300, 0x1f0, 0],
        ..in_kernel(1, &[])
    };
    assert_eq!(
        feed(&mut session(Arch::X86_64, &event), &[event.sample(&spec)])[0].addresses[2..],
        [0x100, 0x200, 0x300]
    );
}

#[test]
fn a_deferred_chain_joins_the_samples_of_its_thread_and_cookie() {
    let event = Attr::chains();
    let mut session = session(Arch::X86_64, &event);
    let waiting = |tid, time, cookie| {
        event.sample(&Spec {
            task: (10, tid),
            ..in_kernel(time, &[DEFERRED, cookie])
        })
    };
    let records = [
        waiting(10, 1, 41),
        waiting(10, 2, 42),
        waiting(11, 3, 42),
        waiting(12, 4, 42),
        waiting(10, 5, 42),
    ];
    assert_eq!(feed(&mut session, &records), []);

    let mut seen = feed(
        &mut session,
        &[
            event.deferred_chain(P, 6, 42, &[0x100, 0x201]),
            event.exit((10, 12), 7),
        ],
    );
    session.finish(|sample| seen.push(Seen::of(sample)));
    let stacks: Vec<_> = seen
        .iter()
        .map(|sample| (sample.time, &sample.addresses[2..]))
        .collect();
    assert_eq!(
        stacks,
        [
            (1, &[][..]),
            (2, &[0x100, 0x200]),
            (5, &[0x100, 0x200]),
            (4, &[]),
            (3, &[])
        ]
    );
}

#[test]
fn kernel_frames_are_placed_in_the_image_its_modules_and_its_symbols() {
    let (event, module, program) = (Attr::chains(), 0xffff_ffff_c000_0000, 0xffff_ffff_c010_0000);
    let mut session = session(Arch::X86_64, &event);
    let sample = event.sample(&Spec {
        chain: vec![IN_KERNEL, program + 4, module + 9, KERNEL_TEXT + 9],
        ..in_kernel(2, &[])
    });
    let records = [
        event.kernel_mmap(
            [KERNEL_TEXT, 0x100_0000, KERNEL_TEXT],
            "[kernel.kallsyms]_text",
        ),
        event.kernel_mmap([module, 0x1000, 0], "/lib/modules/6.1/snd-pcm.ko.xz"),
        event.kernel_symbol(program, "bpf_prog_1_filter", false),
        sample.clone(),
    ];
    assert_eq!(
        feed(&mut session, &records)[0].dsos,
        ["bpf_prog_1_filter", "[snd_pcm]", "[kernel.kallsyms]"]
    );
    assert_eq!(
        session.kernel().reference_symbol(),
        Some(("_text", KERNEL_TEXT))
    );
    let mut found = false;
    let each = |sample: &unspool_perf::Sample<'_>| {
        found = matches!(sample.locate(program + 8).region(), Region::KernelSymbol { start, .. } if start == program)
            && matches!(sample.locate(KERNEL_TEXT + 0x500).region(), Region::Kernel)
            && matches!(sample.locate(0x500).region(), Region::Unknown);
    };
    session.feed(&sample, each).unwrap();
    assert!(found);
    assert_ne!(
        feed(
            &mut session,
            &[
                event.kernel_symbol(program, "bpf_prog_1_filter", true),
                sample
            ]
        )[0]
        .dsos[0],
        "bpf_prog_1_filter"
    );
}

#[test]
fn hidden_kernel_addresses_give_no_reference() {
    let event = Attr::chains();
    let mut session = session(Arch::X86_64, &event);
    let seen = feed(
        &mut session,
        &[
            event.kernel_mmap([0; 3], "[kernel.kallsyms]_stext"),
            event.sample(&in_kernel(1, &[])),
        ],
    );
    assert_eq!(
        (
            session.kernel().reference_symbol(),
            seen[0].dsos[0].as_str()
        ),
        (None, "[kernel.kallsyms]")
    );
}
