//! Folded stacks in the order of their text, which is far larger than they are and so is not kept.

use std::cmp::Ordering;
use std::io::{self, Write};

use foldhash::HashMap;

use super::{Mark, Tally, Total};

/// The text of one frame, or of several with `;` between them if calls were inlined.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Label {
    pub text: String,
    /// That of the last of them, which follows its mark.
    pub annotation: &'static str,
}

/// Each frame is the number of its label, above two bits for its [`Mark`].
pub struct Line {
    /// From the last frame of the text to the first.
    pub frames: Box<[u32]>,
    pub period: u64,
    /// The period in the recording that this one is compared with.
    pub earlier: u64,
}

pub struct Lines {
    pub labels: Vec<Label>,
    pub stacks: Vec<Line>,
    compares: bool,
    /// About the memory that all this takes.
    #[cfg_attr(not(feature = "flame"), allow(dead_code))]
    bytes: usize,
}

impl Lines {
    pub(super) fn new(
        labels: Vec<Label>,
        tally: Tally,
        earlier: Option<HashMap<Box<[u32]>, Total>>,
    ) -> Self {
        let compares = earlier.is_some();
        let now = tally
            .totals
            .into_iter()
            .map(|(frames, total)| (frames, total.period, 0));
        let earlier = earlier
            .into_iter()
            .flatten()
            .map(|(frames, total)| (frames, 0, total.period));
        let mut stacks: Vec<_> = now
            .chain(earlier)
            .map(|(frames, period, earlier)| Line {
                frames,
                period,
                earlier,
            })
            .collect();
        stacks.sort_unstable_by(|a, b| compare(&labels, &a.frames, &b.frames));
        // Inlined calls and frames of their own can come to the same text.
        stacks.dedup_by(|next, kept| {
            let is_same = compare(&labels, &next.frames, &kept.frames).is_eq();
            if is_same {
                kept.period = kept.period.saturating_add(next.period);
                kept.earlier = kept.earlier.saturating_add(next.earlier);
            }
            is_same
        });
        Self {
            labels,
            stacks,
            compares,
            bytes: tally.bytes,
        }
    }

    pub fn write(&self, mut out: impl Write) -> io::Result<()> {
        for line in &self.stacks {
            let Some((&last, others)) = line.frames.split_first() else {
                continue;
            };
            let mut others = pieces(&self.labels, others).skip(1).peekable();
            let separator = if others.peek().is_some() { ";" } else { "" };
            others.try_for_each(|piece| out.write_all(piece))?;
            let Label { text, annotation } = &self.labels[last as usize >> 2];
            let mark = Mark::of_frame(last).suffix();
            match text.split_at(text.rfind(';').map_or(0, |at| at + 1)) {
                // `stub 12 100` is the form of a line that compares two counts.
                (callers, name)
                    if mark.is_empty() && annotation.is_empty() && ends_in_number(name) =>
                {
                    write!(out, "{separator}{callers}[{name}]")?
                }
                _ => write!(out, "{separator}{text}{mark}{annotation}")?,
            }
            if self.compares {
                write!(out, " {}", line.earlier)?;
            }
            writeln!(out, " {}", line.period)?;
        }
        out.flush()
    }

    /// The text, if there is room for it and for a graph that takes so much for each of its frames.
    #[cfg(feature = "flame")]
    pub(super) fn into_text(
        self,
        budget: super::Budget,
        frame_bytes: usize,
    ) -> anyhow::Result<String> {
        const PERIOD_BYTES: usize = 22;
        let period_bytes = PERIOD_BYTES * (1 + usize::from(self.compares));
        let count_frames = |label: &Label| label.text.split(';').count();
        let frames_in: Vec<_> = self.labels.iter().map(count_frames).collect();
        let (mut text_bytes, mut frames, mut previous) = (0, 0, &[][..]);
        for Line { frames: stack, .. } in &self.stacks {
            text_bytes +=
                period_bytes + pieces(&self.labels, stack).map(<[u8]>::len).sum::<usize>();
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

/// Whether flamegraph.pl or inferno would take the last word for a count, such as `12` or `1.5`.
pub fn ends_in_number(name: &str) -> bool {
    name.rsplit_once(char::is_whitespace)
        .is_some_and(|(_, word)| {
            let (whole, fraction) = word.split_once('.').unwrap_or((word, ""));
            [whole, fraction]
                .concat()
                .bytes()
                .all(|byte| byte.is_ascii_digit())
        })
}

/// The text of a stack, with a `;` before each frame.
fn pieces<'a>(labels: &'a [Label], stack: &'a [u32]) -> impl Iterator<Item = &'a [u8]> {
    let frame = |&frame: &u32| {
        let label = &labels[frame as usize >> 2];
        [
            ";",
            &label.text,
            Mark::of_frame(frame).suffix(),
            label.annotation,
        ]
    };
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
fn compare(labels: &[Label], a: &[u32], b: &[u32]) -> Ordering {
    let (a, b) = without_common_callers(a, b);
    // The first labels that differ nearly always decide, and they compare a word at a time.
    if let (Some(a), Some(b)) = (a.last(), b.last()) {
        let [a, b] = [a, b].map(|&frame| labels[frame as usize >> 2].text.as_bytes());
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

    fn text(labels: &[&str], stacks: &[&[u32]]) -> String {
        let mut tally = Tally::default();
        for stack in stacks {
            tally.key.extend(stack.iter().map(|label| label << 2));
            tally.count(5);
        }
        let label = |text: &&str| Label {
            text: text.to_string(),
            annotation: "",
        };
        let mut text = Vec::new();
        Lines::new(labels.iter().map(label).collect(), tally, None)
            .write(&mut text)
            .unwrap();
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn lines_are_in_the_order_of_their_text_and_equal_ones_are_added() {
        let text = text(&["a", "b", "a;b", "a1"], &[&[1, 0], &[2], &[3], &[0], &[1]]);
        assert_eq!(text, "a 5\na1 5\na;b 10\nb 5\n");
    }

    #[test]
    fn a_last_name_that_ends_in_a_number_is_not_taken_for_a_count() {
        let text = text(&["pool 1", "f;stub 1.5", "v 1.2.3"], &[&[0], &[1, 0], &[2]]);
        assert_eq!(text, "[pool 1] 5\npool 1;f;[stub 1.5] 5\nv 1.2.3 5\n");
    }
}
