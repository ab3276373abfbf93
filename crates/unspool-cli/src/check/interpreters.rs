//! What `check` says of an interpreter whose own functions are not in the stacks. Those are complete all the same.

use std::fmt::Write;

use foldhash::HashMap;
use serde_json::{Value, json};
use unspool_perf::{Region, Sample};

/// The binaries of which it is remembered whether they are interpreters.
const MAX_BINARIES: usize = 1 << 16;

/// The language, the name of its program, and what shows its functions.
#[rustfmt::skip]
const INTERPRETERS: [(&str, &str, &str); 4] = [
    ("Python", "python", "`unspool record` shows them from 3.10 on, where it can use BPF; for perf, run 3.12 or later with -X perf"),
    ("Ruby", "ruby", "rbspy shows them; from 3.3 on, --yjit-perf names those that YJIT has compiled"),
    ("PHP", "php", "phpspy shows them; -d opcache.jit_debug=16 names those that the JIT has compiled"),
    ("Perl", "perl", "Devel::NYTProf shows them"),
];

#[derive(Default)]
pub struct Interpreters {
    /// By the binary's id, its place in [`INTERPRETERS`].
    binaries: HashMap<u64, Option<usize>>,
    /// For each, the samples that are in it, and those of them that show a function of its language.
    counts: [(u64, u64); INTERPRETERS.len()],
    /// The samples that have `[missing Python frames]`.
    pub missing: u64,
}

/// Such as `perl`, `php-fpm8.2` or `libruby-3.1.so`.
fn interpreter_of(path: &[u8]) -> Option<usize> {
    let name = path.rsplit(|&byte| byte == b'/').next()?;
    let name = name.strip_prefix(b"lib").unwrap_or(name);
    INTERPRETERS.iter().position(|(_, program, _)| {
        let rest = name.strip_prefix(program.as_bytes());
        matches!(rest, Some([] | [b'0'..=b'9' | b'.' | b'-' | b' ', ..]))
    })
}

impl Interpreters {
    pub fn add(&mut self, sample: &Sample<'_>) {
        if self.binaries.len() > MAX_BINARIES {
            self.binaries.clear();
        }
        let (mut found, mut is_shown, mut has_missing) = (None, false, false);
        for (_, location) in sample.locations() {
            match location.region() {
                Region::Binary(binary) if found.is_none() => {
                    found = *(self.binaries.entry(binary.id()))
                        .or_insert_with(|| interpreter_of(location.dso()));
                }
                Region::Interpreted(code) if code.name().is_some_and(|it| it.starts_with(b"[")) => {
                    has_missing = true
                }
                Region::Interpreted(_) | Region::Generated { .. } => is_shown = true,
                _ => {}
            }
        }
        self.missing += u64::from(has_missing);
        if let Some((samples, shown)) = found.map(|index| &mut self.counts[index]) {
            *samples += 1;
            *shown += u64::from(is_shown || has_missing);
        }
    }

    /// The language, the samples that lack its functions, and the advice. An interpreter runs none while it starts, so
    /// nothing is said if one sample in ten has them.
    fn hidden(&self) -> impl Iterator<Item = (&str, u64, &str)> {
        let counted = INTERPRETERS.into_iter().zip(self.counts);
        counted
            .filter(|(_, (samples, shown))| shown * 10 < *samples)
            .map(|((language, _, advice), (samples, shown))| (language, samples - shown, advice))
    }

    pub fn write(&self, out: &mut String) -> std::fmt::Result {
        if self.missing != 0 {
            writeln!(
                out,
                "\nPython\n  {} samples have [missing Python frames]",
                self.missing
            )?;
            writeln!(
                out,
                "    they were taken as a call began or ended, or in an interpreter's first milliseconds"
            )?;
        }
        self.hidden().try_for_each(|(language, samples, advice)| {
            writeln!(out, "\nThe {language} interpreter, in {samples} samples")?;
            writeln!(
                out,
                "  its native frames are shown, and the {language} functions that it runs are not"
            )?;
            writeln!(out, "    {advice}")
        })
    }

    pub fn json(&self) -> Value {
        let each = |(language, samples, advice)| json!({"language": language, "samples": samples, "advice": advice});
        self.hidden().map(each).collect()
    }
}
