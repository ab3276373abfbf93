//! Compares our stacks with the plain walk's and with a peer's.

use std::fmt;

use anyhow::{Result, ensure};
use unspool::{Method, Options, Trace};

use crate::contenders::{Contender, Ours};
use crate::workload::Workload;

/// Fails unless every shortcut gives the plain walk's trace, cold and warm.
pub fn check_against_plain_walk(workload: &Workload) -> Result<()> {
    let mut fast = Ours::new(workload, Options::new());
    let mut plain = Ours::new(workload, Options::new().shortcuts(false));
    let keep = |trace: Trace| (trace.frames().to_vec(), trace.end(), trace.end_address());
    let expected: Vec<_> = workload
        .samples
        .iter()
        .map(|sample| plain.trace(sample, keep))
        .collect();
    for (sample, expected) in workload
        .samples
        .iter()
        .zip(&expected)
        .cycle()
        .take(2 * expected.len())
    {
        let found = fast.trace(sample, keep);
        ensure!(
            found == *expected,
            "sample {}: {found:x?} differs from the plain walk's {expected:x?}",
            sample.index
        );
    }
    Ok(())
}

/// How a peer's stacks compare with ours.
#[derive(Clone, Copy, Debug, Default)]
pub struct Agreement {
    /// The same, frame for frame.
    pub same: usize,
    /// The peer's is a prefix of ours.
    pub peer_shorter: usize,
    /// Ours is a prefix of the peer's.
    pub ours_shorter: usize,
    /// They part at or after a frame that has no usable CFI, where the peer guesses.
    pub parted_without_cfi: usize,
    /// They part where both follow CFI: one of the two is wrong.
    pub parted_on_cfi: usize,
    /// The stacks in which the peer finds more than three frames.
    pub deep: usize,
    /// Those of them in which ours is at most one frame shorter.
    pub deep_matched: usize,
}

impl Agreement {
    /// Unwinds every sample with unspool and with `peer`.
    pub fn of(workload: &Workload, peer: &mut dyn Contender) -> Self {
        let (mut ours, mut counts) = (Ours::new(workload, Options::new()), Self::default());
        for sample in &workload.samples {
            let (frames, theirs) = (
                ours.trace(sample, |trace| trace.frames().to_vec()),
                peer.addresses(sample),
            );
            let parted = frames
                .iter()
                .zip(&theirs)
                .position(|(frame, &address)| frame.address() != address);
            *match parted {
                Some(at)
                    if frames[1..=at]
                        .iter()
                        .all(|frame| frame.method() == Method::Cfi) =>
                {
                    &mut counts.parted_on_cfi
                }
                Some(_) => &mut counts.parted_without_cfi,
                None if theirs.len() < frames.len() => &mut counts.peer_shorter,
                None if theirs.len() > frames.len() => &mut counts.ours_shorter,
                None => &mut counts.same,
            } += 1;
            counts.deep += usize::from(theirs.len() > 3);
            counts.deep_matched +=
                usize::from(theirs.len() > 3 && frames.len() + 1 >= theirs.len());
        }
        counts
    }

    /// Whether the stacks agree where the peer can be trusted. A peer errs on CFI too, in epilogues and where the CFA
    /// is in an unusual register, but not in one stack of a hundred.
    pub fn holds(&self) -> bool {
        self.same > 0
            && self.parted_on_cfi * 100 <= self.same + self.peer_shorter + self.ours_shorter
    }
}

impl fmt::Display for Agreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            same,
            peer_shorter,
            ours_shorter,
            parted_without_cfi,
            parted_on_cfi,
            deep,
            deep_matched,
        } = self;
        write!(
            f,
            "{same} same, {peer_shorter} shorter, {ours_shorter} longer, "
        )?;
        write!(
            f,
            "{parted_without_cfi} part without CFI, {parted_on_cfi} part on CFI; "
        )?;
        write!(
            f,
            "ours is at most one frame shorter in {deep_matched} of its {deep} stacks over three frames"
        )
    }
}
