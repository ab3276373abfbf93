//! What a user should know about the records so far.

use std::fmt;

/// Counts over the records so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Sample records. One of a `:S` group counts once, however many members it has.
    pub samples: u64,
    /// Records of any type that the kernel dropped because a ring buffer was full.
    pub lost_records: u64,
    /// Samples reported lost. perf repeats `lost_records` here, so do not add the two.
    pub lost_samples: u64,
    /// Times that a file was mapped over the code of another, as after `dlclose`.
    pub replaced_mappings: u64,
    /// Records that came after later ones had been handled.
    pub late_records: u64,
    /// Records that were left out because they are damaged or belong to no known event.
    pub skipped_records: u64,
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
    /// The kernel dropped this many records, which may have held mappings.
    Lost(u64),
    /// This many records were left out, the first for the reason given.
    Skipped(u64, String),
    /// This many records were handled out of time order.
    Late(u64),
    /// The recording holds an instruction trace, which is not decoded.
    TraceNotDecoded,
    /// User stacks of the named architecture cannot be unwound.
    UnsupportedArch(String),
    /// Neither the recording nor its binaries tell the architecture.
    UnknownArch,
    /// The file at this path was replaced while it was recorded, and only its last build is known.
    Replaced(String),
    /// This many threads were forgotten while they may have been alive, to bound memory.
    ThreadsForgotten(u64),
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
            Self::Lost(count) => write!(
                f,
                "the kernel lost {count} records, so later stacks may lack mappings; record with a larger -m"
            ),
            Self::Skipped(count, why) => write!(f, "skipped {count} records; the first was {why}"),
            Self::Late(count) => write!(f, "{count} records came too late to be put in time order"),
            Self::TraceNotDecoded => f.write_str(
                "the instruction trace (such as Intel PT or CoreSight) is not decoded; only ordinary samples are read",
            ),
            Self::UnsupportedArch(name) => write!(
                f,
                "cannot unwind {}: its samples have only their kernel frames and their sampled frame",
                name.escape_debug()
            ),
            Self::UnknownArch => f.write_str(
                "neither the recording nor its binaries tell the architecture; give it (--arch) to unwind user stacks",
            ),
            Self::Replaced(path) => write!(
                f,
                "{} was replaced during the recording, so its earlier stacks may be wrong; record with --buildid-mmap",
                path.escape_debug()
            ),
            Self::ThreadsForgotten(count) => write!(
                f,
                "over the limit on threads or mappings: forgot the {count} threads that had been idle longest"
            ),
        }
    }
}
