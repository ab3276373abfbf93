//! Measures stitching: cuts large snapshots, stitches, and compares with the walk of the uncut snapshot.

use std::fmt;

use unspool::{End, Frame, Options, Snapshot, Stitcher, Unwinder};

use crate::contenders::Ours;
use crate::workload::Workload;

/// What stitching made of the stacks that a cut shortened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recovery {
    /// Stacks that reach a root with the whole snapshot and not with the cut one.
    pub lost: usize,
    /// Those that stitching gave back, frame for frame.
    pub recovered: usize,
    /// Stitched stacks that contradict the uncut walk.
    pub wrong: usize,
}

impl Recovery {
    /// Cuts every snapshot to `size` bytes.
    pub fn of(workload: &Workload, size: usize) -> Self {
        let (mut ours, mut counts) = (Ours::new(workload, Options::new()), Self::default());
        let (mut unwinder, mut stitcher) = (Unwinder::new(), Stitcher::new());
        let addresses = |frames: &[Frame]| frames.iter().map(Frame::address).collect::<Vec<_>>();
        for sample in &workload.samples {
            let (truth, is_whole) = ours.trace(sample, |trace| {
                (addresses(trace.frames()), trace.end() == End::Root)
            });
            let (space, whole) = (ours.space(sample), workload.snapshot(sample));
            let snapshot = Snapshot::new(
                whole.address(),
                &whole.bytes()[..size.min(whole.bytes().len())],
            );
            let cut = unwinder.unwind(space, &sample.registers, snapshot);
            let stitched = stitcher.stitch(sample.thread.into(), space, cut);
            counts.lost += usize::from(is_whole && cut.end() != End::Root);
            if stitched.end() != cut.end() {
                let found = addresses(stitched.frames());
                counts.recovered += usize::from(is_whole && found == truth);
                counts.wrong += usize::from(if is_whole {
                    found != truth
                } else {
                    !found.starts_with(&truth)
                });
            }
        }
        counts
    }

    /// The percentage of lost stacks that came back.
    pub fn percent_recovered(&self) -> f64 {
        100.0 * self.recovered as f64 / self.lost.max(1) as f64
    }

    /// The percentage of joins that are wrong.
    pub fn percent_wrong(&self) -> f64 {
        100.0 * self.wrong as f64 / (self.recovered + self.wrong).max(1) as f64
    }
}

impl fmt::Display for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} stacks lost, {:.1}% recovered; ",
            self.lost,
            self.percent_recovered()
        )?;
        write!(
            f,
            "{} wrong joins, {:.2}%",
            self.wrong,
            self.percent_wrong()
        )
    }
}
