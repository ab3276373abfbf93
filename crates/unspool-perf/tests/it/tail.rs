//! Recordings whose description of the machine comes last, as with `--tail-synthesize`.

use unspool::End;

use crate::build::*;

/// The samples of a file in which `tail` comes rounds after `records`.
fn samples(e: &Attr, records: Vec<Vec<u8>>, tail: Vec<Vec<u8>>) -> Vec<Seen> {
    let head = vec![e.comm((9, 9), 0, "perf-exec")];
    let records = [head, records, vec![round(), round(), round()], tail].concat();
    let outcome = read(&Container::new(e, records).file());
    assert!(outcome.is_clean());
    outcome.samples
}

#[test]
fn the_kernel_and_the_running_processes_are_known_from_the_first_sample() {
    let e = Attr::dwarf();
    let sample = |time| e.sample(&Spec::in_program(P, time, "/bin/1", BASE).in_kernel());
    let tail = vec![
        e.kernel_mmap([KERNEL_TEXT, 0x1000, KERNEL_TEXT], "[kernel.kallsyms]_text"),
        e.comm(P, 0, "server"),
        e.load(P, 0, "/bin/1"),
        sample(6),
    ];
    for records in [vec![sample(5)], compressed(&[sample(5)], 4096, 81)] {
        let seen = samples(&e, records, tail.clone());
        assert_eq!(seen.len(), 2);
        for sample in seen {
            assert_eq!((&*sample.comm, sample.end), ("server", End::Root));
            assert_eq!(sample.dsos[0], "[kernel.kallsyms]");
        }
    }
}

#[test]
fn what_changed_during_the_recording_is_not_applied_to_earlier_samples() {
    let e = Attr::dwarf();
    let (before, after) = (e.work(P, 1, "/bin/1"), e.work(P, 4, "/bin/2"));
    let load = e.load(P, 3, "/bin/2");
    for records in [
        vec![before.clone(), load.clone(), after.clone()],
        vec![before, e.exec(P, 2, "new"), load, after],
    ] {
        let seen = samples(&e, records, vec![e.load(P, 0, "/bin/2")]);
        assert_eq!(seen[0].end, End::Unmapped);
        assert!(seen[1].is_in("/bin/2", BASE));
    }
}
