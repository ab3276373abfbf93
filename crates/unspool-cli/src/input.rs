//! The options that say what to read and where its binaries are, and the loop over its samples.

pub mod archive;
pub mod packed;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueHint};
use unspool::{Arch, Options};
use unspool_elf::{Binaries, Search};
use unspool_perf::{Recording, Sample, Session};

use crate::output::{report_problems, warn};
use crate::progress::Progress;

/// The most that `--max-stack` can raise the depth limit to. It sizes the unwinder's buffers.
const MAX_DEPTH: usize = 1 << 16;
const SAMPLES_BETWEEN_UPDATES: u64 = 64;

#[derive(Args, Clone)]
#[command(next_help_heading = "Finding binaries")]
pub struct Lookup {
    /// Look in this directory, by build id and else by file name (repeatable)
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub binaries: Vec<PathBuf>,
    /// perf's build-id cache, or the tarball of `perf archive` [default: ~/.debug]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::AnyPath)]
    buildid_dir: Option<PathBuf>,
    /// Look for the recorded paths under this root
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub symfs: Option<PathBuf>,
    /// Look for separate debug files in this directory (repeatable)
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    debug_dir: Vec<PathBuf>,
    /// Copy binaries into memory, so that one that is overwritten during the run still gives its frames and names
    #[arg(long)]
    copy_files: bool,
}

impl Lookup {
    /// Says which of the given directories are not there. The others may be enough.
    pub fn check_folders(&self) {
        let folders = self
            .binaries
            .iter()
            .chain(self.buildid_dir.iter().filter(|path| !path.exists()))
            .chain(&self.symfs)
            .chain(&self.debug_dir);
        for folder in folders {
            match folder.metadata() {
                Ok(found) if found.is_dir() => {}
                Ok(_) => warn(format_args!("{}: not a directory", folder.display())),
                Err(error) => warn(format_args!("{}: {error}", folder.display())),
            }
        }
    }

    pub fn search(&self) -> Search {
        let search = Search::from_env().copy_files(self.copy_files);
        let search = self.binaries.iter().fold(search, Search::binaries);
        let cache = match self.buildid_dir.as_deref() {
            Some(path) if path.exists() && !path.is_dir() => archive::folder(path),
            folder => folder,
        };
        let search = cache.into_iter().fold(search, Search::buildid_dir);
        let search = self.symfs.iter().fold(search, Search::symfs);
        self.debug_dir.iter().fold(search, Search::debug_dir)
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Unwinding")]
pub struct Walk {
    /// Keep at most this many frames of each stack [default: 4096 user frames]
    #[arg(long, value_name = "N")]
    pub max_stack: Option<usize>,
    /// End a stack instead of following a frame pointer through JIT code
    #[arg(long)]
    no_frame_pointers: bool,
    /// The pointer authentication bits of an aarch64 address, in hexadecimal [default: those above all mappings]
    #[arg(long, value_name = "MASK", value_parser = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16))]
    pointer_auth_mask: Option<u64>,
}

impl Walk {
    pub fn options(&self) -> Options {
        let options = Options::new().frame_pointers(!self.no_frame_pointers);
        let options = self
            .pointer_auth_mask
            .into_iter()
            .fold(options, Options::pointer_auth_mask);
        self.max_stack.map_or(options.clone(), |depth| {
            options.max_depth(depth.clamp(1, MAX_DEPTH))
        })
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Input")]
pub struct Input {
    /// The recording: a file, a directory from --threads or --kcore, or - for standard input
    #[arg(
        short = 'i',
        long = "input",
        value_name = "FILE",
        default_value = "perf.data"
    )]
    path: PathBuf,
    /// The same as -i
    #[arg(value_name = "FILE", conflicts_with = "path")]
    file: Option<PathBuf>,
    /// The recorded machine's architecture, for a recording that has lost its header
    #[arg(long, value_parser = arch_parser())]
    arch: Option<Arch>,
    #[command(flatten)]
    pub lookup: Lookup,
    #[command(flatten)]
    pub walk: Walk,
}

fn arch_parser() -> impl TypedValueParser<Value = Arch> {
    let names = [
        Arch::X86_64,
        Arch::X86,
        Arch::Aarch64,
        Arch::Arm,
        Arch::Riscv64,
    ]
    .map(Arch::name);
    let aliases: [&[&str]; 5] = [
        &["x86-64", "amd64"],
        &["i386", "i686"],
        &["arm64"],
        &["armhf", "armv7l"],
        &["riscv"],
    ];
    let values = names
        .into_iter()
        .zip(aliases)
        .map(|(name, aliases)| clap::builder::PossibleValue::new(name).aliases(aliases));
    PossibleValuesParser::new(values).try_map(move |given| {
        let index = aliases
            .iter()
            .position(|aliases| aliases.contains(&given.as_str()));
        Arch::from_name(index.map_or(&given, |index| names[index])).ok_or("not supported")
    })
}

impl Input {
    pub fn path(&self) -> &Path {
        self.file.as_ref().unwrap_or(&self.path)
    }

    #[cfg(feature = "flame")]
    pub fn set_path(&mut self, path: &Path) {
        self.file = Some(path.to_owned());
    }

    pub fn is_stdin(&self) -> bool {
        self.path().as_os_str() == "-"
    }

    pub fn name(&self) -> String {
        if self.is_stdin() {
            "standard input".to_owned()
        } else {
            self.path().display().to_string()
        }
    }

    pub fn session(&self) -> Session {
        let session =
            Session::new(Binaries::new(self.lookup.search())).with_options(self.walk.options());
        self.arch.into_iter().fold(session, Session::with_arch)
    }

    pub fn open(&self, session: Session) -> Result<Recording> {
        if self.is_stdin() {
            outlast_first_interrupt()?;
        }
        let recording = packed::open(self.path(), &self.name(), |stream| match stream {
            Some(stream) => Ok(Recording::from_reader(stream, &self.name(), session)?),
            None => Ok(Recording::open(self.path(), session)?),
        })?;
        self.lookup.check_folders();
        Ok(recording)
    }

    /// Says what made the stacks incomplete: first the binaries, then the recording itself.
    pub fn report_warnings(&self, recording: &Recording) {
        report_problems(recording.session().binaries());
        for warning in warnings_of(recording) {
            warn(format_args!("{}: {warning}", self.name()));
        }
    }
}

/// A recording's warnings. They end with the options of perf that would have helped, unless we recorded it.
pub fn warnings_of(recording: &Recording) -> Vec<String> {
    let text = |mut text: String| {
        let advice = text
            .rfind("; record with")
            .filter(|_| recording.is_by_unspool());
        text.truncate(advice.unwrap_or(text.len()));
        text
    };
    recording
        .warnings()
        .iter()
        .map(ToString::to_string)
        .map(text)
        .collect()
}

/// Ctrl-C is how `perf record -o - | unspool` is stopped, and it reaches both. perf then closes the
/// pipe, and we finish with what it recorded. A second Ctrl-C ends us too.
fn outlast_first_interrupt() -> io::Result<()> {
    let interrupted = Arc::default();
    signal_hook::flag::register_conditional_default(
        signal_hook::consts::SIGINT,
        Arc::clone(&interrupted),
    )?;
    signal_hook::flag::register(signal_hook::consts::SIGINT, interrupted).map(drop)
}

/// Hands over each sample. The inner error comes after every sample that could be read, so that the caller can
/// still write those. The outer one is that of `each`, or a failed checksum, which puts them all in doubt.
pub fn read_samples(
    recording: &mut Recording,
    mut progress: Progress,
    mut each: impl FnMut(&Sample<'_>) -> Result<()>,
) -> Result<Result<()>> {
    for count in 1u64.. {
        match recording.next_sample() {
            Ok(Some(sample)) => each(&sample)?,
            Ok(None) => break,
            Err(error) if is_corrupt_stream(&error) => return Err(error.into()),
            Err(error) => return Ok(Err(error.into())),
        }
        if count % SAMPLES_BETWEEN_UPDATES == 0 {
            progress.update(recording.progress());
        }
    }
    Ok(Ok(()))
}

fn is_corrupt_stream(error: &unspool_perf::Error) -> bool {
    let cause = error.io_error();
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::InvalidData)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn max_stack_raises_the_depth_only_so_far() {
        let walk = Walk {
            pointer_auth_mask: None,
            max_stack: Some(usize::MAX),
            no_frame_pointers: false,
        };
        assert_eq!(walk.options(), Options::new().max_depth(65_536));
    }
}
