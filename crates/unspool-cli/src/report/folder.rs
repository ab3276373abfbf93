//! Adding up samples by the text of their stacks, for `fold` and `flame`.

use anyhow::Result;
use clap::Args;
use foldhash::{HashMap, HashSet};
use unspool::{End, Frame};
use unspool_perf::Sample;

use super::lines::{Label, Lines, ends_in_number};
use super::{Aggregate, Budget, Interner, Kind, Mark, OneEvent, Tally, Total, read};
use crate::names::{Detail, Function, Site};
use crate::stacks::{Format, Shown, StackOptions};
use crate::text::printable;

/// What an address, or a label besides its text, takes in a table that is growing.
const SITE_BYTES: usize = 96;

#[derive(Args, Clone, Copy, Default)]
pub struct Shape {
    /// Begin each stack with the sampled function, with its callers on top
    #[arg(long)]
    pub reverse: bool,
    /// Where a function calls itself, directly or not, keep only what its deepest call does
    #[arg(long)]
    fold_recursion: bool,
}

/// What the folded stacks show besides function names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    /// Nothing, as from `stackcollapse-perf.pl`.
    Bare,
    /// A frame at the root of each truncated stack, which names the reason.
    Plain,
    /// The same, and a mark on each frame that was found by a frame pointer.
    Marked,
    /// inferno: with the ends, and the annotations by which it tells kinds of frames apart. Frames have no
    /// marks, which would split a function into a tower for each way in which it was found.
    #[cfg_attr(not(feature = "flame"), allow(dead_code))]
    Annotated,
}

pub(super) struct Folder {
    style: Style,
    shape: Shape,
    budget: Budget,
    labels: Interner<Label>,
    /// For `--fold-recursion`: each function by its label without the inlined calls, and its start.
    functions: Interner<(u32, Option<u64>)>,
    /// The function of each frame in the key.
    stack: Vec<u32>,
    /// The functions that stand for all of a binary's functions without a name.
    unnamed: HashSet<u32>,
    tally: Tally,
    /// The totals of an earlier recording, to compare with.
    earlier: Option<HashMap<Box<[u32]>, Total>>,
    /// Scratch: where in the key each function is.
    depths: HashMap<u32, usize>,
    pub event: OneEvent,
    /// The labels whose frames had a mark that [`Style::Annotated`] leaves out, each above it.
    pub marked: HashSet<u32>,
}

impl Folder {
    pub fn new(style: Style, shape: Shape, budget: Budget) -> Self {
        Self {
            style,
            shape,
            budget,
            labels: Interner::default(),
            functions: Interner::default(),
            stack: Vec::new(),
            unnamed: HashSet::default(),
            tally: Tally::default(),
            earlier: None,
            depths: HashMap::default(),
            event: OneEvent::default(),
            marked: HashSet::default(),
        }
    }

    /// Adds a recording's samples, with the outcome of [`read`].
    pub fn read(&mut self, options: &StackOptions) -> Result<Result<Option<String>>> {
        let mut event = std::mem::take(&mut self.event);
        let outcome = read(options, Detail::Symbols, &mut event, self, Self::count);
        self.event = event;
        outcome
    }

    /// Makes what was read so far the basis against which the next recording is compared.
    #[cfg(feature = "flame")]
    pub fn set_aside(&mut self) {
        self.earlier = Some(std::mem::take(&mut self.tally.totals));
    }

    pub fn into_lines(self) -> Lines {
        Lines::new(self.labels.into_values(), self.tally, self.earlier)
    }

    /// Counts the stack whose frames are in the key.
    fn count(&mut self, sample: &Sample<'_>, end: End) -> Result<()> {
        if self.shape.fold_recursion {
            self.tally.key.reverse();
            self.fold_recursion();
            self.tally.key.reverse();
        }
        if self.style != Style::Bare && !matches!(end, End::Root | End::NoUserStack) {
            self.push(&format!("[{end}]"));
        }
        self.push(&printable(sample.comm()));
        if self.shape.reverse {
            self.tally.key.reverse();
        }
        self.tally.count(sample.period());
        self.budget.check(self.tally.bytes)
    }

    /// Goes from the root, and on meeting a function again drops all since its first call, whatever the
    /// marks and inlined calls of the two frames. Each call that is left is one that was really made.
    fn fold_recursion(&mut self) {
        let (key, mut kept) = (&mut self.tally.key, 0);
        let stack = &mut self.stack;
        stack.reverse();
        self.depths.clear();
        for index in 0..key.len() {
            let (frame, function) = (key[index], stack[index]);
            let first = self.depths.get(&function).copied().filter(|&depth| {
                // Two frames without a name may be any two functions of their binary.
                let is_same = depth + 1 == kept || !self.unnamed.contains(&function);
                depth < kept && stack[depth] == function && is_same
            });
            kept = first.unwrap_or(kept);
            self.depths.insert(function, kept);
            (key[kept], stack[kept]) = (frame, function);
            kept += 1;
        }
        key.truncate(kept);
        stack.clear();
    }

    fn push(&mut self, name: &str) {
        let number = self.number(self.label(name, Kind::Native));
        self.tally.key.push(number << 2);
    }

    fn number(&mut self, label: Label) -> u32 {
        let (known, bytes) = (
            self.labels.numbers.len(),
            SITE_BYTES + label.text.capacity(),
        );
        let number = self.labels.number(label);
        self.tally.bytes += bytes * (self.labels.numbers.len() - known);
        number
    }

    fn label(&self, name: &str, kind: Kind) -> Label {
        let text = frame_text(name);
        let annotation = match self.style {
            Style::Annotated => annotation(&text, kind),
            _ => "",
        };
        Label { text, annotation }
    }
}

impl Aggregate for Folder {
    fn restart(&mut self) {
        self.tally.totals.clear();
        self.marked.clear();
    }
}

impl Format for Folder {
    /// The label, and with `--fold-recursion` the function.
    type Site = (u32, u32);

    fn add_site(&mut self, site: Site, sample: &Sample<'_>, frame: &Frame) -> Self::Site {
        let label = |function: &Function, kind| self.label(&site.label(function), kind);
        let mut labels = vec![label(&site.function, Kind::of(sample, frame))];
        let alone = self.shape.fold_recursion.then(|| labels[0].clone());
        labels.extend(
            site.inlined
                .iter()
                .rev()
                .map(|function| label(function, Kind::Inlined)),
        );
        if self.shape.reverse {
            labels.reverse();
        }
        let joined = labels.into_iter().reduce(|mut before, next| {
            before.text.extend([before.annotation, ";", &next.text]);
            Label {
                text: before.text,
                ..next
            }
        });
        self.tally.bytes += SITE_BYTES;
        let number = self.number(joined.unwrap_or_default());
        let function = alone.map(|label| {
            let label = self.number(label);
            let function = self.functions.number((label, site.start));
            self.unnamed.extend(site.is_anonymous().then_some(function));
            function
        });
        (number, function.unwrap_or(0))
    }

    #[inline]
    fn add_frame(&mut self, shown: Shown, (label, function): Self::Site) {
        if self.shape.fold_recursion {
            self.stack.push(function);
        }
        let mark = match (Mark::of(shown), self.style) {
            (Mark::None, _) | (Mark::FramePointer, Style::Bare | Style::Plain) => Mark::None,
            (mark, Style::Annotated) => {
                self.marked.insert(label << 2 | mark as u32);
                Mark::None
            }
            (mark, _) => mark,
        };
        self.tally.key.push(label << 2 | mark as u32);
    }
}

/// The format has no escapes. `;` separates frames, and a line that begins with `#` is a comment.
fn frame_text(name: &str) -> String {
    match name.trim().replace(';', ":") {
        name if name.is_empty() || name.starts_with('#') => format!("[{name}]"),
        name => name,
    }
}

/// inferno draws a name without one of four endings, and looks up its colour with it. `_[w]` has no
/// meaning here: it guards a name whose own ending would be taken for one of them, or for a count.
fn annotation(text: &str, kind: Kind) -> &'static str {
    match kind {
        Kind::Kernel => "_[k]",
        Kind::Generated => "_[j]",
        Kind::Python => "_[p]",
        Kind::Inlined => "_[i]",
        Kind::Native
            if ends_in_number(text) || matches!(text.as_bytes(), [.., b'_', b'[', _, b']']) =>
        {
            "_[w]"
        }
        Kind::Native => "",
    }
}
