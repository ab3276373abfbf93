//! The name that perf gives an event that the recording does not name (`evsel__name`).

use crate::wire::attr::{Attr, flag};

const HARDWARE: [&str; 10] = [
    "cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
];
const SOFTWARE: [&str; 11] = [
    "cpu-clock",
    "task-clock",
    "page-faults",
    "context-switches",
    "cpu-migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
    "dummy",
    "bpf-output",
];
const CACHES: [&str; 7] = [
    "L1-dcache",
    "L1-icache",
    "LLC",
    "dTLB",
    "iTLB",
    "branch",
    "node",
];
const CACHE_ACCESSES: [&str; 3] = ["loads", "stores", "prefetches"];
const CACHE_MISSES: [&str; 3] = ["load-misses", "store-misses", "prefetch-misses"];

/// The `type` and `config` in the attributes of a hardware, cache or software event, by a name that perf has
/// for it.
///
/// ```
/// assert_eq!(unspool_perf::internal::generic_event("page-faults"), Some((1, 2)));
/// ```
pub fn generic_event(name: &str) -> Option<(u32, u64)> {
    let name = match name {
        "cpu-cycles" => "cycles",
        "branch-instructions" => "branches",
        "faults" => "page-faults",
        "cs" => "context-switches",
        "migrations" => "cpu-migrations",
        other => other,
    };
    let among = |kind, names: &[&str]| Some((kind, names.iter().position(|it| *it == name)?));
    let cache = || {
        let configs = (0..2).flat_map(|misses| {
            let operations = (0..CACHE_ACCESSES.len()).map(move |it| misses << 16 | it << 8);
            operations.flat_map(|high| (0..CACHES.len()).map(move |cache| high | cache))
        });
        Some((
            3,
            { configs }.find(|&it| cache_name(it).is_some_and(|it| it == name))?,
        ))
    };
    let (kind, config) = among(0, &HARDWARE).or(among(1, &SOFTWARE)).or_else(cache)?;
    Some((kind, config as u64))
}

pub(crate) fn default_name(attr: &Attr) -> String {
    // The upper half of the config names the kind of core on a hybrid machine.
    let config = attr.config as u32 as usize;
    let name = match attr.kind {
        0 => HARDWARE
            .get(config)
            .unwrap_or(&"unknown-hardware")
            .to_string(),
        1 => SOFTWARE
            .get(config)
            .unwrap_or(&"unknown-software")
            .to_string(),
        2 => return "unknown tracepoint".to_owned(),
        3 => cache_name(config).unwrap_or_else(|| "unknown-cache".to_owned()),
        4 => format!("raw {:#x}", attr.config),
        other => return format!("unknown attr type: {other}"),
    };
    match modifiers(attr) {
        letters if letters.is_empty() => name,
        letters => format!("{name}:{letters}"),
    }
}

/// `cycles:P` for `cpu_core/cycles/P` or `cpu_atom/cycles:P/`, if the PMU is that of one kind of
/// core: Intel's, or those of ARM's big.LITTLE, such as `armv8_cortex_a53`.
pub(crate) fn without_core_pmu(name: &str) -> Option<String> {
    let (pmu, rest) = name.split_once('/')?;
    let (terms, modifiers) = rest.rsplit_once('/')?;
    let is_core = ["cpu_", "armv7_", "armv8_", "armv9_", "apple_"]
        .iter()
        .any(|start| pmu.starts_with(start));
    // A number such as `event=0x3c` need not mean the same on two kinds of core.
    let event = terms
        .split(',')
        .next()
        .filter(|event| is_core && !event.contains('='))?;
    Some(match modifiers.trim_start_matches(':') {
        "" => event.to_owned(),
        modifiers => format!("{event}:{modifiers}"),
    })
}

fn cache_name(config: usize) -> Option<String> {
    let operations = [CACHE_ACCESSES, CACHE_MISSES].get(config >> 16).copied()?;
    Some(format!(
        "{}-{}",
        CACHES.get(config & 0xff)?,
        operations.get(config >> 8 & 0xff)?
    ))
}

fn modifiers(attr: &Attr) -> String {
    let included = |flags: &[(u32, char)]| -> String {
        flags
            .iter()
            .filter(|(excluded, _)| !attr.flag(*excluded))
            .map(|(_, letter)| letter)
            .collect()
    };
    let mut letters = included(&[
        (flag::EXCLUDE_KERNEL, 'k'),
        (flag::EXCLUDE_USER, 'u'),
        (flag::EXCLUDE_HV, 'h'),
    ]);
    if letters.len() == 3 {
        letters.clear();
    }
    letters += &"p".repeat(
        usize::from(attr.flag(flag::PRECISE_IP)) + 2 * usize::from(attr.flag(flag::PRECISE_IP + 1)),
    );
    // Whether guests are spelled out depends on the other modifiers (`evsel__add_modifiers`).
    if attr.flag(flag::EXCLUDE_HOST) || attr.flag(flag::EXCLUDE_GUEST) != letters.is_empty() {
        letters += &included(&[(flag::EXCLUDE_HOST, 'H'), (flag::EXCLUDE_GUEST, 'G')]);
    }
    letters
}
