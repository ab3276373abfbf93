//! Folded stacks in the order of their text, which is far larger than they are and so is not kept.

use std::cmp::Ordering;
use std::io::{self, Write};

use super::Tally;

/// What follows a frame's name, by the low bits of its number.
const MARKS: [&str; 4] = ["", " [stitched]", " [tail_call]", ""];

pub struct Lines {
    labels: Vec<String>,
    /// Each from its sampled frame outwards, with its period.
    stacks: Vec<(Box<[u32]>, u64)>,
    #[cfg_attr(not(feature = "flame"), allow(dead_code))]
    bytes: usize,
}

impl Lines {
    pub(super) fn new(labels: Vec<String>, tally: Tally) -> Self {
        let mut stacks: Vec<_> = tally
            .totals
            .into_iter()
            .map(|(stack, total)| (stack, total.period))
            .collect();
        stacks.sort_unstable_by(|a, b| compare(&labels, &a.0, &b.0));
        // Inlined calls and frames of their own can come to the same text.
        stacks.dedup_by(|next, kept| {
            let is_same = compare(&labels, &next.0, &kept.0).is_eq();
            kept.1 = kept.1.saturating_add(if is_same { next.1 } else { 0 });
            is_same
        });
        Self {
            labels,
            stacks,
            bytes: tally.bytes,
        }
    }

    pub fn write(&self, mut out: impl Write) -> io::Result<()> {
        for (stack, period) in &self.stacks {
            pieces(&self.labels, stack)
                .skip(1)
                .try_for_each(|piece| out.write_all(piece))?;
            writeln!(out, " {period}")?;
        }
        out.flush()
    }

    /// The sum of the periods, unless it overflows.
    #[cfg(feature = "flame")]
    pub fn total(&self) -> Option<u64> {
        self.stacks
            .iter()
            .try_fold(0u64, |sum, (_, period)| sum.checked_add(*period))
    }

    /// The text, if there is room for it and for a graph that takes so much for each of its frames.
    #[cfg(feature = "flame")]
    pub(super) fn into_text(
        self,
        budget: super::Budget,
        frame_bytes: usize,
    ) -> anyhow::Result<String> {
        const PERIOD_BYTES: usize = 22;
        let count_frames = |label: &String| label.split(';').count();
        let frames_in: Vec<_> = self.labels.iter().map(count_frames).collect();
        let (mut text_bytes, mut frames, mut previous) = (0, 0, &[][..]);
        for (stack, _) in &self.stacks {
            text_bytes +=
                PERIOD_BYTES + pieces(&self.labels, stack).map(<[u8]>::len).sum::<usize>();
            let new = without_common_callers(stack, previous).0;
            frames += new
                .iter()
                .map(|&frame| frames_in[frame as usize >> 2])
                .sum::<usize>();
            previous = stack;
            budget.check(text_bytes + self.bytes.max(frames * frame_bytes))?;
        }
        let mut text = Vec::with_capacity(text_bytes);
        self.write(&mut text)?;
        Ok(String::from_utf8(text)?)
    }
}

/// The text of a stack, with a `;` before each frame.
fn pieces<'a>(labels: &'a [String], stack: &'a [u32]) -> impl Iterator<Item = &'a [u8]> {
    let frame = |&frame: &u32| [";", &labels[frame as usize >> 2], MARKS[frame as usize & 3]];
    stack.iter().rev().flat_map(frame).map(str::as_bytes)
}

fn without_common_callers<'a>(a: &'a [u32], b: &'a [u32]) -> (&'a [u32], &'a [u32]) {
    let common = a
        .iter()
        .rev()
        .zip(b.iter().rev())
        .take_while(|(a, b)| a == b)
        .count();
    (&a[..a.len() - common], &b[..b.len() - common])
}

/// Compares the texts of two stacks.
fn compare(labels: &[String], a: &[u32], b: &[u32]) -> Ordering {
    let (a, b) = without_common_callers(a, b);
    // The first labels that differ nearly always decide, and they compare a word at a time.
    if let (Some(a), Some(b)) = (a.last(), b.last()) {
        let [a, b] = [a, b].map(|&frame| labels[frame as usize >> 2].as_bytes());
        let length = a.len().min(b.len());
        if let order @ (Ordering::Less | Ordering::Greater) = a[..length].cmp(&b[..length]) {
            return order;
        }
    }
    pieces(labels, a).flatten().cmp(pieces(labels, b).flatten())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_in_the_order_of_their_text_and_equal_ones_are_added() {
        let mut tally = Tally::default();
        for stack in [&[1, 0][..], &[2], &[3], &[0], &[1]] {
            tally.key.extend(stack.iter().map(|label| label << 2));
            tally.count(5);
        }
        let mut text = Vec::new();
        Lines::new(["a", "b", "a;b", "a1"].map(String::from).into(), tally)
            .write(&mut text)
            .unwrap();
        assert_eq!(text, b"a 5\na1 5\na;b 10\nb 5\n");
    }
}
