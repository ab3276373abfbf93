//! The programs in `programs/`, and how each is built.
//!
//! A program's header has one `// build:` line per variant, `// partial: K ...` for the variants whose samples cannot
//! hold every answer, and `// excused: N reason` for a number of short stacks that nothing could complete.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The share of short stacks allowed where a variant's samples cannot hold the whole answer.
const PARTIAL_PERCENT: usize = 15;

/// One build of one program.
#[derive(Clone, Debug)]
pub struct Program {
    /// The file's stem and the number of the variant, such as `vfork.1`.
    pub name: String,
    /// The source file.
    pub source: PathBuf,
    /// The shell command that makes `$OUT` from `$SRC`.
    pub command: String,
    /// Whether some stacks may be short, as the samples cannot hold the whole answer.
    pub partial: bool,
    /// How many short stacks are allowed otherwise.
    pub excused: usize,
}

/// The folder that holds the programs.
pub fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("programs")
}

impl Program {
    /// Every variant of the program in `programs/{stem}.c`.
    pub fn variants(stem: &str) -> Result<Vec<Self>> {
        let source = folder().join(format!("{stem}.c"));
        let text = fs::read_to_string(&source).with_context(|| source.display().to_string())?;
        let field = |key: &'static str| text.lines().filter_map(move |line| line.strip_prefix(key));
        let partial: Vec<&str> = field("// partial: ")
            .flat_map(str::split_whitespace)
            .collect();
        let excused = field("// excused: ")
            .filter_map(|line| line.split_whitespace().next()?.parse::<usize>().ok())
            .sum();
        let variants = field("// build: ").zip(1..).map(|(command, number)| Self {
            name: format!("{stem}.{number}"),
            source: source.clone(),
            command: command.to_owned(),
            partial: partial.contains(&number.to_string().as_str()),
            excused,
        });
        Ok(variants.collect())
    }

    /// Every variant that can be stepped on this machine's own architecture.
    pub fn all() -> Result<Vec<Self>> {
        let mut programs = Vec::new();
        for entry in fs::read_dir(folder())? {
            let path = entry?.path();
            if path.extension() == Some("c".as_ref())
                && !fs::read_to_string(&path)?.contains("// no-step: ")
            {
                programs.extend(Self::variants(
                    &path.file_stem().unwrap_or_default().to_string_lossy(),
                )?);
            }
        }
        // With no start-up code, a program has an entry point only on the emulated architectures.
        programs.retain(|program| !program.command.contains("-nostdlib"));
        programs.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(programs)
    }

    /// How many of `samples` stacks may be short.
    pub fn allowed_short(&self, samples: usize) -> usize {
        if self.partial {
            samples * PARTIAL_PERCENT / 100
        } else {
            self.excused
        }
    }

    /// The variant with this name, such as `vfork.1`. Replace its `command` to cross-compile it.
    pub fn named(name: &str) -> Result<Self> {
        let (stem, _) = name.split_once('.').unwrap_or((name, ""));
        let found = Self::variants(stem)?
            .into_iter()
            .find(|variant| variant.name == name);
        found.with_context(|| format!("no program is called {name}"))
    }

    /// Builds the program in `directory` and returns its path.
    pub fn build(&self, directory: &Path) -> Result<PathBuf> {
        let program = directory.join(&self.name);
        let output = Command::new("sh")
            .args(["-c", &self.command])
            .env("SRC", &self.source)
            .env("OUT", &program)
            .output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "`{}` failed: {errors}",
            self.command
        );
        Ok(program)
    }
}
