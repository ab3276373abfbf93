//! Memory levels off, and the stacks stay right, over a long run.

use unspool::{Arch, End};

use crate::build::*;
use crate::heap::{self, MB};

/// Runs short processes through a small range of ids, each with a binary of its own, and loses
/// some exits. Gives the most heap in use during each fifth of the run.
fn soak(processes: i32, samples_each: u64) -> [isize; 5] {
    let (e, shell) = (Attr::dwarf(), (1, 1));
    let (mut session, mut peaks) = (session(Arch::X86_64, &e), [0; 5]);
    feed(
        &mut session,
        &[e.exec(shell, 1, "sh"), e.load(shell, 1, "/bin/14")],
    );
    for index in 0..processes {
        let (pid, path) = (2 + index % 3001, format!("/bin/{}-{index}", index % 13));
        let (task, base) = ((pid, pid), BASE + (index as u64 % 7) * 0x1000);
        let seen = feed(
            &mut session,
            &[e.fork(task, shell, 2), e.work(task, 2, "/bin/14")],
        );
        assert!(seen[0].is_in("/bin/14", BASE) && seen[0].comm == "sh");

        feed(
            &mut session,
            &[
                e.exec(task, 2, "tool"),
                e.mmap(task, 2, [base, 0x3000, 0], true, &path),
            ],
        );
        let (sample, mut right) = (e.sample(&Spec::in_program(task, 2, &path, base)), 0);
        for _ in 1..samples_each {
            let each = |sample: &unspool_perf::Sample<'_>| {
                let is_caller =
                    |(frame, location): (unspool::Frame, unspool_perf::Location<'_>)| {
                        frame.address() == base + AFTER_CALL && location.dso() == path.as_bytes()
                    };
                right += u64::from(
                    sample.end() == End::Root && sample.locations().last().is_some_and(is_caller),
                );
            };
            session.feed(&sample, each).unwrap();
        }
        assert_eq!(right, samples_each - 1);
        feed(
            &mut session,
            &[if index % 10 == 0 {
                e.lost(2, 1)
            } else {
                e.exit(task, 2)
            }],
        );
        let peak = &mut peaks[(index * 5 / processes) as usize];
        *peak = heap::held().max(*peak);
    }
    assert_eq!(session.stats().samples(), processes as u64 * samples_each);
    peaks
}

#[test]
#[ignore = "takes several seconds"]
fn memory_levels_off_over_ten_million_samples_from_short_processes() {
    let peaks = soak(100_000, 100);
    println!("peak heap in each fifth: {peaks:?}");
    assert!(
        peaks[4] <= peaks[1] + peaks[1] / 20 && peaks[4] < 100 * MB,
        "{peaks:?}"
    );
}
