//! What a stepper saw of one program: its mappings, its samples and their true stacks.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use unspool_elf::BinaryFile;

/// One execution of a program.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    /// Everything that happened, in order.
    pub events: Vec<Event>,
}

/// One thing that happened during a [`Run`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// A new mapping, which replaces whatever it covers.
    Map {
        /// The process that made it.
        process: u32,
        /// Its runtime addresses.
        range: Range<u64>,
        /// Where in the file it starts.
        file_offset: u64,
        /// What it holds.
        backing: Backing,
    },
    /// `child` starts with a copy of `parent`'s mappings.
    Fork {
        /// The process that forked.
        parent: u32,
        /// The new process.
        child: u32,
    },
    /// The process lost all its mappings.
    Exec {
        /// The process that has a new program.
        process: u32,
    },
    /// The state before one instruction.
    Sample(Sample),
}

/// What a mapping holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Backing {
    /// The code of an ELF file.
    File(PathBuf),
    /// The code of a file that the run carries, in any format: a vdso, or the program of a committed run.
    Image(Vec<u8>),
    /// The code of a file that cannot be had any more.
    Lost,
    /// Executable memory with no file.
    Generated,
    /// Memory that is not executable.
    Data,
}

impl Backing {
    /// The PE or Mach-O file that it is, if any.
    pub fn foreign_file(&self) -> Option<BinaryFile> {
        match self {
            Self::Image(image) => {
                let file = BinaryFile::all_from_bytes(image.clone()).ok()?.pop();
                file.filter(|file| file.as_elf().is_none())
            }
            _ => None,
        }
    }
}

/// The state of a thread before one instruction, and the right answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    /// The thread's process.
    pub process: u32,
    /// The thread.
    pub thread: u32,
    /// The architecture, as `Arch::name` spells it.
    pub arch: String,
    /// The program counter.
    pub pc: u64,
    /// The stack pointer.
    pub sp: u64,
    /// The other registers, by DWARF number.
    pub registers: Vec<(u16, u64)>,
    /// The stack from `sp` up.
    pub stack: Vec<u8>,
    /// The true callers, innermost first: return addresses, and the exact pc where a signal interrupted.
    pub callers: Vec<u64>,
    /// Whether the sample holds the whole answer. If not, a true prefix counts as cut and not as short.
    pub whole: bool,
}

impl Run {
    /// The samples, in order.
    pub fn samples(&self) -> impl Iterator<Item = &Sample> {
        self.events.iter().filter_map(|event| match event {
            Event::Sample(sample) => Some(sample),
            _ => None,
        })
    }

    /// Writes the run, compressed, with the files that it maps inside it.
    pub fn save(&self, path: &Path) -> Result<()> {
        let mut run = self.clone();
        for event in &mut run.events {
            if let Event::Map { backing, .. } = event
                && let Backing::File(file) = backing
            {
                let image = fs::read(&file).with_context(|| file.display().to_string())?;
                *backing = Backing::Image(image);
            }
        }
        let bytes = postcard::to_allocvec(&run).map_err(|error| anyhow!("{error}"))?;
        fs::write(path, miniz_oxide::deflate::compress_to_vec(&bytes, 9))
            .with_context(|| path.display().to_string())
    }

    /// Reads what [`Run::save`] wrote.
    pub fn load(path: &Path) -> Result<Self> {
        let name = path.display();
        let packed = fs::read(path).with_context(|| name.to_string())?;
        let bytes = miniz_oxide::inflate::decompress_to_vec(&packed)
            .map_err(|error| anyhow!("{name}: {error}"))?;
        postcard::from_bytes(&bytes).map_err(|error| anyhow!("{name}: {error}"))
    }
}
