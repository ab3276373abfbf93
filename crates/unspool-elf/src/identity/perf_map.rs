//! `perf-PID.map`, in which a JIT compiler names its code (`tools/perf/Documentation/jit-interface.txt`).

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::files::text::hex_field;

/// One line of a perf map: `START SIZE name`, with the numbers in hexadecimal.
///
/// ```
/// let entry = unspool_elf::internal::PerfMapEntry::parse(b"7f00 40 LazyCompile:*fib app.js:3").unwrap();
/// assert_eq!((entry.range(), entry.name()), (0x7f00..0x7f40, &b"LazyCompile:*fib app.js:3"[..]));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PerfMapEntry<'a> {
    range: Range<u64>,
    name: &'a [u8],
}

impl<'a> PerfMapEntry<'a> {
    /// Reads a line. Runtimes and editors differ, so it may have a byte order mark, `0x` or `0X`
    /// before a number, and any spaces and tabs between the fields.
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let (start, rest) = hex_field(line)?;
        let (size, name) = hex_field(rest)?;
        let range = start..start.saturating_add(size);
        Some(Self { range, name })
    }

    /// The runtime addresses of the code.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// Its name.
    pub fn name(&self) -> &'a [u8] {
        self.name
    }
}

/// Where a running process would have its perf map. In a container that is under another root, and
/// named for the process's id there.
pub fn perf_map_of_process(pid: u32) -> Option<PathBuf> {
    let process = Path::new("/proc").join(pid.to_string());
    let status = fs::read(process.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let ids = status
        .lines()
        .find_map(|line| line.strip_prefix("NSpid:"))?;
    let inner: u32 = ids.split_whitespace().last()?.parse().ok()?;
    Some(process.join(format!("root/tmp/perf-{inner}.map")))
}
