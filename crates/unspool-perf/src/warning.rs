//! What a user should know about the records so far.

use std::fmt;

use unspool_elf::printable;

/// Counts over the records so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub(crate) samples: u64,
    pub(crate) lost_records: u64,
    /// perf repeats `lost_records` here, so the two must not be added.
    pub(crate) lost_samples: u64,
    pub(crate) replaced_mappings: u64,
    pub(crate) late_records: u64,
    pub(crate) skipped_records: u64,
}

impl Stats {
    /// Sample records. One of a `:S` group counts once, however many members it has.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// Records of any type that the kernel dropped, as when a ring buffer was full.
    pub fn lost_records(&self) -> u64 {
        self.lost_records.max(self.lost_samples)
    }

    /// Times that a file was mapped over the code of another, as after `dlclose`.
    pub fn replaced_mappings(&self) -> u64 {
        self.replaced_mappings
    }

    /// Records that came after later ones had been handled.
    pub fn late_records(&self) -> u64 {
        self.late_records
    }

    /// Records that were left out because they are damaged, over a limit or of no known event.
    pub fn skipped_records(&self) -> u64 {
        self.skipped_records
    }
}

/// Something that makes the samples incomplete or less certain. It prints as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// The recording ends early. Every whole sample in it is given.
    Cut,
    /// The samples are whole, but the metadata that follows them is cut short or damaged.
    MetadataLost,
    /// perf was killed before it finished the file. Every whole sample in it is given.
    Unfinished,
    /// The kernel dropped records, which may have held mappings.
    #[non_exhaustive]
    Lost {
        /// How many.
        count: u64,
    },
    /// Records were left out.
    #[non_exhaustive]
    Skipped {
        /// How many.
        count: u64,
        /// What was wrong with the first.
        reason: String,
    },
    /// Records were handled out of time order.
    #[non_exhaustive]
    Late {
        /// How many.
        count: u64,
    },
    /// The recording holds an instruction trace, which is not decoded.
    TraceNotDecoded,
    /// User stacks of an architecture cannot be unwound.
    #[non_exhaustive]
    UnsupportedArch {
        /// Its name.
        name: String,
    },
    /// Neither the recording nor its binaries tell the architecture.
    UnknownArch,
    /// A file was replaced while it was recorded, and only its last build is known.
    #[non_exhaustive]
    Replaced {
        /// Its path.
        path: String,
    },
    /// A jitdump file gave less than all of its code.
    #[non_exhaustive]
    Jitdump {
        /// Its path in the recording.
        path: String,
        /// Why.
        reason: String,
    },
    /// A jitdump file's times cannot be compared with the recording's, so code at an address that was
    /// used more than once is not known.
    #[non_exhaustive]
    JitdumpClock {
        /// Its path in the recording.
        path: String,
    },
    /// Threads were forgotten while they may have been alive, to bound memory.
    #[non_exhaustive]
    ThreadsForgotten {
        /// How many.
        count: u64,
    },
    /// Sleeps were left out of the off-CPU time, as nothing tells when they ended.
    #[non_exhaustive]
    SleepsUnended {
        /// How many.
        count: u64,
    },
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cut => f.write_str("the recording is cut short; the samples after the cut are missing"),
            Self::MetadataLost => f.write_str(
                "the metadata after the samples is cut short or damaged; event names and build ids may be missing",
            ),
            Self::Unfinished => f.write_str(
                "the recording is unfinished (was perf killed?); its last samples, event names and build ids are missing",
            ),
            Self::Lost { count } => write!(
                f,
                "the kernel lost {count} records, so later stacks may lack mappings; record with a lower -F, or give perf a larger -m"
            ),
            Self::Skipped { count, reason } => write!(f, "skipped {count} records; the first was {reason}"),
            Self::Late { count } => write!(f, "{count} records came too late to be put in time order"),
            Self::TraceNotDecoded => f.write_str(
                "the instruction trace (such as Intel PT or CoreSight) is not decoded; only ordinary samples are read",
            ),
            Self::UnsupportedArch { name } => write!(
                f,
                "cannot unwind {}: its samples have only their kernel frames and their sampled frame",
                printable(name.as_bytes())
            ),
            Self::UnknownArch => f.write_str(
                "neither the recording nor its binaries tell the architecture; give it (--arch) to unwind user stacks",
            ),
            Self::Replaced { path } => write!(
                f,
                "{} was replaced during the recording, so its earlier stacks may be wrong; record with --buildid-mmap",
                printable(path.as_bytes())
            ),
            Self::SleepsUnended { count } => write!(
                f,
                "left out {count} sleeps whose end was not recorded; record with --switch-events"
            ),
            Self::Jitdump { path, reason } => write!(
                f,
                "{}: {}; some generated code has no names and needs frame pointers",
                printable(path.as_bytes()),
                printable(reason.as_bytes())
            ),
            Self::JitdumpClock { path } => write!(
                f,
                "{}: its clock is not the recording's, so code at reused addresses is left out; record with -k 1",
                printable(path.as_bytes())
            ),
            Self::ThreadsForgotten { count } => write!(
                f,
                "over the limit on threads, mappings or binaries: forgot the {count} threads that had been idle longest"
            ),
        }
    }
}
