//! The text formats: `perf-PID.map`, kallsyms, `/proc/PID/maps` and mangled names. Each gives the
//! same result with CRLF line ends and blank lines as without.
#![no_main]

use libfuzzer_sys::fuzz_target;
use unspool_elf::parse_maps;
use unspool_symbols::{JitMap, Kallsyms, demangle};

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

    let maps = [&plain, &spaced].map(|text| JitMap::parse(text.to_vec()));
    let kernels = [&plain, &spaced].map(|text| Kallsyms::parse(text.to_vec()));
    // Many copies of each line make a file large enough to be searched in place. That is slow, so few inputs do it.
    let size = if data.len().is_multiple_of(11) {
        140 << 10
    } else {
        0
    };
    let copies = size / data.len().max(1) + 1;
    let large = lines().map(|line| [line, b"\n"].concat().repeat(copies));
    let mut large = Kallsyms::parse(large.collect::<Vec<_>>().concat());
    let _ = large.relocate("_text", 0x1000);

    for address in addresses {
        assert_eq!(maps[0].lookup(address), maps[1].lookup(address));
        if spaced.len() < 128 << 10 {
            assert_eq!(kernels[0].lookup(address), kernels[1].lookup(address));
        }
        if let Some(symbol) = large.lookup(address) {
            assert!(!symbol.name().contains(&b'\n'));
        }
    }
    assert_eq!(parse_maps(&plain).count(), parse_maps(&spaced).count());
    for name in lines() {
        assert!(demangle(name).len() <= 3 * name.len() + (1 << 20));
    }
});
