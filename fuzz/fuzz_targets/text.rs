//! The text formats: `perf-PID.map`, kallsyms, `/proc/PID/maps` and mangled names. Each gives the
//! same result with CRLF line ends and blank lines as without.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use unspool::Arch;
use unspool_builders::perf::{Attr, feed, session};
use unspool_elf::{Search, parse_maps};
use unspool_perf::Kernel;
use unspool_symbols::{Symbolizer, demangle};

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// A recorded kernel whose `_text` lay at 0x1000, and for which the running one cannot stand in.
static KERNEL: LazyLock<Kernel> = LazyLock::new(|| {
    let event = Attr::dwarf();
    let mut session = session(Arch::X86_64, &event).with_kernel_release("0.1");
    let mapping = event.kernel_mmap([0x1000, 0x1000, 0x1000], "[kernel.kallsyms]_text");
    feed(&mut session, &[mapping]);
    assert!(session.kernel().reference_symbol().is_some());
    session.kernel().clone()
});

/// A symbolizer for which this text is both the perf map of `pid` and the kernel's symbols.
fn reader(pid: u32, text: &[u8]) -> Symbolizer {
    let path = FOLDER.path().join(format!("perf-{pid}.map"));
    // A file system may write a file out at once if it is truncated and filled again.
    fs::remove_file(&path).ok();
    fs::write(&path, text).unwrap();
    (Symbolizer::new().with_search(Search::new().copy_files(true)))
        .with_jit_folders([FOLDER.path().to_owned()])
        .with_kallsyms(path)
}

/// No process has these ids.
const PIDS: [u32; 3] = [1 << 30, 2 << 30, 3 << 30];

fuzz_target!(|data: &[u8]| {
    let lines = || data.split(|&byte| byte == b'\n');
    // The first lines keep either text from being taken for one with CR line ends.
    let join = |end: &[u8]| Vec::from_iter([&b"-"[..], b"-"].into_iter().chain(lines())).join(end);
    let (plain, spaced) = (join(b"\n"), join(b"\r\n\r\n"));
    let number = |word| u64::from_str_radix(str::from_utf8(word).ok()?, 16).ok();
    let numbers = data
        .split(|byte| !byte.is_ascii_hexdigit())
        .filter_map(number);
    let addresses = numbers
        .take(32)
        .flat_map(|at| [at.wrapping_sub(1), at, at.wrapping_add(1)]);

    let mut readers =
        [(PIDS[0], &plain), (PIDS[1], &spaced)].map(|(pid, text)| (pid, reader(pid, text)));
    // Many copies of each line make a file large enough to be searched in place. That is slow, so few inputs do it.
    let size = if data.len() % 127 == 126 {
        140 << 10
    } else {
        0
    };
    let copies = size / data.len().max(1) + 1;
    let large = lines().map(|line| [line, b"\n"].concat().repeat(copies));
    let text = large.collect::<Vec<_>>().concat();
    let mut large = reader(PIDS[2], &text);
    // A text with no `_text` cannot be relocated, and is taken as it is.
    if large.kernel_functions(&KERNEL).is_none() {
        large = reader(PIDS[2], &text);
    }

    for address in addresses {
        let [ours, theirs] = readers.each_mut().map(|(pid, reader)| {
            let generated = reader.in_generated(*pid, address);
            let kernel = (spaced.len() < 128 << 10).then(|| reader.in_kernel(address));
            (
                generated.function().clone(),
                generated.symbol_offset(),
                kernel,
            )
        });
        assert_eq!(ours, theirs);
        let found = large.in_kernel(address);
        assert!(!found.function().name().unwrap_or_default().contains('\n'));
    }
    assert_eq!(parse_maps(&plain).count(), parse_maps(&spaced).count());
    for name in lines() {
        assert!(demangle(name).len() <= 3 * name.len() + (1 << 20));
    }
});
