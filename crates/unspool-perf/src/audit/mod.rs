//! Whether a profile can be trusted, and what would improve it.

mod calls;
mod size;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use unspool::{End, Verdict};

pub use self::calls::{ChainFrame, SampleChecker};
use self::size::Sizes;
pub use self::size::SnapshotSize;
use crate::{Location, Sample};

/// The distinct culprits, and the distinct mismatches, that are listed. Later ones are only counted.
const MAX_LISTED: usize = 16_384;
/// The bytes of their paths and names, together.
const MAX_LISTED_BYTES: usize = 64 << 20;

/// A summary of samples: how their stacks ended and where, what size of snapshot they need, and what
/// the machine code says of their calls.
///
/// ```no_run
/// # #[cfg(feature = "file")] {
/// use unspool::{End, Verdict};
/// use unspool_elf::{Binaries, Search};
/// use unspool_perf::{Audit, SampleChecker, Recording, Session};
///
/// let mut recording = Recording::open("perf.data", Session::new(Binaries::new(Search::new())))?;
/// let (mut audit, mut calls) = (Audit::new(), SampleChecker::new());
/// while let Some(sample) = recording.next_sample()? {
///     audit.add(&sample, &mut calls, |_address, _location| None);
/// }
/// println!("{} of {} stacks are complete", audit.ends(End::Root), audit.samples());
/// println!("{} calls are impossible", audit.calls(Verdict::Mismatch));
/// # }
/// # Ok::<(), unspool_perf::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Audit {
    ends: BTreeMap<End, u64>,
    verdicts: BTreeMap<Verdict, u64>,
    culprits: BTreeMap<(End, CodePlace), u64>,
    mismatches: BTreeMap<(CodePlace, CodePlace), Mismatch>,
    listed_bytes: usize,
    sizes: Sizes,
}

/// A place in the code.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CodePlace {
    dso: Box<[u8]>,
    offset: Option<u64>,
    function: Option<String>,
}

impl CodePlace {
    fn bytes(&self) -> usize {
        self.dso.len() + self.function.as_ref().map_or(0, String::len)
    }

    /// The name of its mapping, as [`Location::dso`] gives it.
    pub fn dso(&self) -> &[u8] {
        &self.dso
    }

    /// As [`Location::dso_offset`], or `None` where the place is a whole function.
    pub fn dso_offset(&self) -> Option<u64> {
        self.offset
    }

    /// Its function, if that was named.
    pub fn function(&self) -> Option<&str> {
        self.function.as_deref()
    }
}

/// A call in a stack that the machine code contradicts.
#[derive(Clone, Debug)]
pub struct Mismatch {
    site: CodePlace,
    target: Option<CodePlace>,
    callee: CodePlace,
    count: u64,
    time: Option<u64>,
}

impl Mismatch {
    /// The call instruction, or the return address if no call precedes it.
    pub fn site(&self) -> &CodePlace {
        &self.site
    }

    /// Where the call leads. `None` if there is no call.
    pub fn target(&self) -> Option<&CodePlace> {
        self.target.as_ref()
    }

    /// The function that the stack has in its place.
    pub fn callee(&self) -> &CodePlace {
        &self.callee
    }

    /// How often it was seen.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The time of the first sample that had it.
    pub fn time(&self) -> Option<u64> {
        self.time
    }
}

impl Audit {
    /// A summary of no samples.
    pub fn new() -> Self {
        Self::default()
    }

    /// Counts a sample. `name` gives the function at an address, and is called only for truncated stacks and mismatched calls.
    pub fn add(
        &mut self,
        sample: &Sample<'_>,
        calls: &mut SampleChecker,
        mut name: impl FnMut(u64, &Location<'_>) -> Option<String>,
    ) {
        let mut place = |address| {
            let location = sample.locate(address);
            CodePlace {
                dso: location.dso().into(),
                offset: Some(location.dso_offset()),
                function: name(address, &location),
            }
        };
        *self.ends.entry(sample.end()).or_default() += 1;
        self.sizes.add(sample);
        if let Some(last) = sample
            .user_frames()
            .last()
            .filter(|_| !matches!(sample.end(), End::Root | End::NoUserStack))
        {
            let key = (
                sample.end(),
                CodePlace {
                    offset: None,
                    ..place(last.lookup_address())
                },
            );
            if let Some(count) = self.culprits.get_mut(&key) {
                *count += 1;
            } else if self.has_room(self.culprits.len()) {
                self.listed_bytes += key.1.bytes();
                self.culprits.insert(key, 1);
            }
        }
        for (index, pair) in sample.frames().windows(2).enumerate() {
            let Some(call) = calls.check(sample, index + 1) else {
                continue;
            };
            *self.verdicts.entry(call.verdict()).or_default() += 1;
            if call.verdict() != Verdict::Mismatch {
                continue;
            }
            let site = place(call.site().unwrap_or(pair[1].address()));
            let callee = CodePlace {
                offset: None,
                ..place(pair[0].lookup_address())
            };
            let key = (site.clone(), callee.clone());
            if let Some(mismatch) = self.mismatches.get_mut(&key) {
                mismatch.count += 1;
            } else if self.has_room(self.mismatches.len()) {
                let target = call.target().map(&mut place);
                self.listed_bytes += 2 * (site.bytes() + callee.bytes())
                    + target.as_ref().map_or(0, CodePlace::bytes);
                let (count, time) = (1, sample.time());
                self.mismatches.insert(
                    key,
                    Mismatch {
                        site,
                        target,
                        callee,
                        count,
                        time,
                    },
                );
            }
        }
    }

    fn has_room(&self, listed: usize) -> bool {
        listed < MAX_LISTED && self.listed_bytes < MAX_LISTED_BYTES
    }

    /// The samples so far.
    pub fn samples(&self) -> u64 {
        self.ends.values().sum()
    }

    /// The stacks that ended in this way.
    pub fn ends(&self, end: End) -> u64 {
        self.ends.get(&end).copied().unwrap_or(0)
    }

    /// Those of the stacks that ended with [`End::SnapshotExhausted`] that no size of snapshot would
    /// complete: the kernel's copy stopped, or would have, at a page that was never touched.
    pub fn cut_by_untouched_page(&self) -> u64 {
        self.sizes.blocked
    }

    /// The calls that got this verdict.
    pub fn calls(&self, verdict: Verdict) -> u64 {
        self.verdicts.get(&verdict).copied().unwrap_or(0)
    }

    /// The functions in which stacks ended in this way and how many did, the most first.
    pub fn functions_to_blame(&self, end: End) -> Vec<(CodePlace, u64)> {
        self.blame(end, true)
    }

    /// The same by binary.
    pub fn binaries_to_blame(&self, end: End) -> Vec<(CodePlace, u64)> {
        self.blame(end, false)
    }

    fn blame(&self, end: End, by_function: bool) -> Vec<(CodePlace, u64)> {
        let mut counts = BTreeMap::new();
        for ((_, place), count) in self.culprits.iter().filter(|(key, _)| key.0 == end) {
            let place = CodePlace {
                function: place.function.clone().filter(|_| by_function),
                ..place.clone()
            };
            *counts.entry(place).or_default() += count;
        }
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_by_key(|&(_, count)| Reverse(count));
        counts
    }

    /// Each distinct mismatch, the most frequent first.
    pub fn mismatches(&self) -> Vec<&Mismatch> {
        let mut mismatches: Vec<_> = self.mismatches.values().collect();
        mismatches.sort_by_key(|mismatch| Reverse(mismatch.count));
        mismatches
    }

    /// The size of snapshot that completes a share, such as 0.99, of the stacks that reached their
    /// root or that a larger snapshot would have taken further. `None` if there are none.
    pub fn snapshot_size(&self, share: f64) -> Option<SnapshotSize> {
        self.sizes.for_share(share)
    }
}
