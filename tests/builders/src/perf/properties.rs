//! What must hold for any choices, whether proptest or the fuzzer makes them.

use std::collections::HashMap;

use unspool::{Arch, End};

use super::*;

/// Two rounds. The first sample is stored a round before the mapping that it needs.
pub fn two_rounds(e: &Attr) -> Vec<Vec<u8>> {
    let round = e.out().record(68, 0);
    vec![
        e.work(P, 3, "/bin/1"),
        e.work(P, 6, "/bin/2"),
        round.clone(),
        e.load(P, 2, "/bin/1"),
        e.work(P, 4, "/bin/1"),
        e.load(P, 5, "/bin/2"),
        round,
    ]
}

fn recordings() -> [Vec<u8>; 5] {
    let e = Attr {
        read_format: 12,
        ..Attr::dwarf().with(IDENTIFIER | RAW | BRANCH_STACK)
    };
    let other = Attr {
        id: 8,
        ..Attr::chains().with(IDENTIFIER)
    };
    let mut records = two_rounds(&e);
    records.extend([
        e.kernel_mmap([KERNEL_TEXT, 0x1000, KERNEL_TEXT], "[kernel.kallsyms]_text"),
        e.kernel_symbol(KERNEL_TEXT, "bpf", false),
        e.fork((11, 11), P, 7),
        other.sample(&Spec {
            task: P,
            time: 8,
            chain: vec![DEFERRED, 1],
            ..Spec::default()
        }),
        other.deferred_chain(P, 9, 1, &[BASE]),
        e.exec(P, 10, "next"),
        e.lost(11, 1),
        e.exit(P, 12),
    ]);
    let container = |records| {
        let container = Container {
            events: vec![e.clone(), other.clone()],
            ..Container::new(&e, records)
        };
        container
            .names(&["one", "two"])
            .feature(2, build_id(USER_MODE, &[1; 20], "/lib"))
    };
    let (plain, packed) = (
        container(records.clone()),
        container(compressed(&records, 100, 83)),
    );
    let labelled = injected(&plain.file()).unwrap();
    [
        plain.file(),
        plain.pipe(),
        packed.file(),
        packed.pipe(),
        labelled,
    ]
}

fn injected(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut copy = Vec::new();
    stream(bytes).ok()?.inject_stream(&mut copy, drop).ok()?;
    Some(copy)
}

/// The first choice picks a recording, and each three after it change one of its bytes. From 240 up
/// it makes the rest the records themselves.
pub fn check_damaged_recording(choices: &[u8]) {
    let Some((&form, rest)) = choices.split_first() else {
        return;
    };
    static RECORDINGS: std::sync::LazyLock<[Vec<u8>; 5]> = std::sync::LazyLock::new(recordings);
    let mut bytes = RECORDINGS[usize::from(form % 5)].clone();
    if form >= 240 {
        bytes = [&RECORDINGS[1], rest].concat();
    } else {
        for edit in rest.chunks_exact(3) {
            let at = usize::from(u16::from_le_bytes([edit[0], edit[1]])) % bytes.len();
            bytes[at] = [edit[2], edit[2], 0, 0xff][usize::from(form / 5 % 4)];
        }
    }
    check_recording(&bytes);
}

/// Any bytes read the same mapped and piped, and their injected copy has as many samples.
pub fn check_recording(bytes: &[u8]) {
    let outcome = read(bytes);
    if let Some(copy) = injected(bytes) {
        assert_eq!(
            Outcome::of(stream(&copy)).samples.len(),
            outcome.samples.len()
        );
    }
}

/// Each two choices are a fork, an exec, a mapping, an exit or a sample among four processes. The
/// model keeps what each has in four slots of its memory.
pub fn check_history(choices: &[u8]) {
    let e = Attr::dwarf();
    let mut session = session(Arch::X86_64, &e);
    let mut model: HashMap<i32, [Option<String>; 4]> = HashMap::new();
    for step in choices.chunks_exact(2).take(1000) {
        let (pid, other) = (
            100 * i32::from(step[0] / 8 % 4 + 1),
            100 * i32::from(step[1] % 4 + 1),
        );
        let (task, leader) = ((pid, pid + i32::from(step[0] / 32 % 4)), (pid, pid));
        let (slot, path) = (
            usize::from(step[1] % 4),
            format!("/bin/{}", step[1] / 4 % 15),
        );
        let base = BASE + slot as u64 * 0x3000;
        let record = match step[0] % 8 {
            0 if task == leader => {
                model.insert(pid, model.get(&other).cloned().unwrap_or_default());
                e.fork(task, (other, other), 1)
            }
            0 => e.fork(task, (other, other), 1),
            1 => {
                model.remove(&pid);
                e.exec(leader, 1, "name")
            }
            2 => e.exit(task, 1),
            kind @ 3..=5 => {
                model.entry(pid).or_default()[slot] = (kind != 5).then(|| path.clone());
                e.mmap(task, 1, [base, 0x3000, 0], kind != 5, &path)
            }
            _ => {
                let mapped = model.get(&pid).and_then(|slots| slots[slot].as_deref());
                let seen = feed(
                    &mut session,
                    &[e.sample(&Spec::in_program(task, 1, mapped.unwrap_or(&path), base))],
                );
                assert!(
                    mapped.map_or(seen[0].end == End::Unmapped, |path| seen[0]
                        .is_in(path, base)),
                    "{seen:?} is not in {mapped:?}"
                );
                continue;
            }
        };
        feed(&mut session, &[record]);
    }
}
