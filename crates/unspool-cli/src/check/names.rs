//! What `check` says of frames that have no name: in which binaries, and where symbols would come from.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;

use foldhash::HashMap;
use serde_json::{Value, json};
use unspool_perf::{Location, Region, Sample};

use crate::names::Namer;
use crate::stacks::key;
use crate::text::printable;

/// The addresses of which it is remembered whether they have a name.
const MAX_ADDRESSES: usize = 1 << 20;
/// The binaries that are told apart. Frames in later ones are only counted.
const MAX_BINARIES: usize = 16_384;
/// To keep to one screen, the text lists this many.
const LISTED: usize = 5;

#[derive(Default)]
pub struct Unnamed {
    frames: u64,
    unnamed: u64,
    is_named: HashMap<(u64, u64), bool>,
    /// By the mapping's name.
    binaries: BTreeMap<Vec<u8>, Stripped>,
}

struct Stripped {
    frames: u64,
    build_id: Option<String>,
    advice: String,
}

impl Unnamed {
    pub fn add(&mut self, sample: &Sample<'_>, namer: &mut Namer) {
        if self.is_named.len() > MAX_ADDRESSES {
            self.is_named.clear();
        }
        for (frame, location) in sample.locations() {
            self.frames += 1;
            let look_up = || {
                let site = namer.frame(&frame, &location, sample.kernel());
                site.function.name.is_some()
            };
            if *(self.is_named.entry(key(&frame, &location))).or_insert_with(look_up) {
                continue;
            }
            self.unnamed += 1;
            if let Some(binary) = self.binaries.get_mut(location.dso()) {
                binary.frames += 1;
            } else if self.binaries.len() < MAX_BINARIES {
                self.binaries
                    .insert(location.dso().to_vec(), Stripped::of(&location));
            }
        }
    }

    pub fn write(&self, out: &mut String, all: bool) -> std::fmt::Result {
        let (unnamed, frames) = (self.unnamed, self.frames);
        let percent = 100.0 * unnamed as f64 / frames.max(1) as f64;
        writeln!(
            out,
            "\nNames\n  {unnamed} of {frames} frames ({percent:.2}%) have no name"
        )?;
        let binaries = self.by_count();
        let listed = if all { binaries.len() } else { LISTED };
        for (path, binary) in binaries.iter().take(listed) {
            writeln!(out, "{:>11}  in {}", binary.frames, printable(path))?;
            for line in binary.advice.lines() {
                writeln!(out, "{:>11}    {line}", "")?;
            }
        }
        if let rest @ 1.. = binaries.len().saturating_sub(listed) {
            writeln!(out, "{:>11}  and {rest} more binaries (--all)", "")?;
        }
        Ok(())
    }

    pub fn json(&self) -> Value {
        let binaries = self.by_count().into_iter().map(|(path, binary)| {
            json!({
                "binary": String::from_utf8_lossy(path),
                "build_id": binary.build_id,
                "frames": binary.frames,
                "advice": binary.advice.replace('\n', " "),
            })
        });
        json!({"frames": self.frames, "unnamed": self.unnamed, "binaries": Value::from_iter(binaries)})
    }

    fn by_count(&self) -> Vec<(&Vec<u8>, &Stripped)> {
        let mut binaries = Vec::from_iter(&self.binaries);
        binaries.sort_by_key(|(_, binary)| Reverse(binary.frames));
        binaries
    }
}

impl Stripped {
    fn of(location: &Location<'_>) -> Self {
        let build_id = match location.region() {
            Region::Binary(binary) => (binary.contents().and_then(|file| file.build_id()))
                .or(binary.identity().build_id().cloned()),
            _ => None,
        };
        let build_id = build_id.map(|id| id.to_string());
        Self {
            frames: 1,
            advice: advice(location, build_id.as_deref()),
            build_id,
        }
    }
}

fn advice(location: &Location<'_>, build_id: Option<&str>) -> String {
    let binary = match location.region() {
        Region::Binary(binary) => binary,
        Region::Generated { .. } => return "generated code: its runtime must write a perf map or a jitdump file".into(),
        Region::Unknown => return "no mapping was recorded there".into(),
        _ => return "the kernel's symbols come from /proc/kallsyms, which may take root, or from `perf record --kcore`".into(),
    };
    let Some(file) = binary.contents() else {
        if location.dso().starts_with(b"/memfd:") {
            return "a memfd, which is gone with its process".into();
        }
        return "the binary is missing: try --binaries, --symfs or --buildid-dir".into();
    };
    if let Some(debug) = binary.debug_file().and_then(|debug| debug.path()) {
        let debug = printable(debug.as_os_str().as_encoded_bytes());
        return format!("its debug file {debug} has no symbol there either");
    }
    let Some(elf) = file.as_elf() else {
        return "it has no symbol there, and PDB files and dSYM bundles are not read".into();
    };
    if elf.section_range(".debug_info").is_some() {
        return "it has debug information, but no symbol there".into();
    }
    let Some((head, tail)) = build_id.and_then(|id| id.split_at_checked(2)) else {
        return "it has no build id to find debug symbols by: record a build that is not stripped"
            .into();
    };
    let folders = ["/usr/", "/lib", "/bin/", "/sbin/", "[vdso"];
    let path = location.dso();
    let is_packaged = folders.iter().any(|it| path.starts_with(it.as_bytes()))
        && !path.starts_with(b"/usr/local/");
    let source = match is_packaged {
        true => {
            "install its debug symbols (a -dbgsym or -debuginfo package), or set DEBUGINFOD_URLS"
        }
        false => {
            "give --debug-dir a directory with its debug symbols or its unstripped build, or set DEBUGINFOD_URLS"
        }
    };
    format!("{source};\nthey are not at /usr/lib/debug/.build-id/{head}/{tail}.debug")
}
