//! `unspool flame`.

use std::hash::BuildHasher;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use foldhash::HashMap;
use foldhash::fast::FixedState;
use inferno::flamegraph::color::{Color, PaletteMap, StrokeColor};
use inferno::flamegraph::{self, Options, TextTruncateDirection};
use unspool::End;

use super::folder::{Folder, Shape, Style};
use super::lines::{Line, Lines};
use super::{Budget, Mark, OneEvent};
use crate::file::{Contents, Output};
use crate::stacks::StackOptions;
use crate::text::printable;

const CUT: Color = Color::new(170, 185, 210);

/// By what a frame's text ends with, its colour and its words in the legend. The rest are warm.
const KINDS: [(&str, Color, &str); 4] = [
    ("_[k]", Color::new(185, 145, 225), "purple: kernel"),
    ("_[j]", Color::new(95, 195, 95), "green: generated"),
    ("_[p]", Color::new(100, 155, 225), "blue: Python"),
    ("_[i]", Color::new(95, 195, 205), "aqua: inlined"),
];
/// The same for a function of which any frame has this mark. These come before the kinds.
const MARKS: [(Mark, Color, &str); 3] = [
    (
        Mark::Stitched,
        Color::new(205, 190, 160),
        "beige: stitched in some samples",
    ),
    (
        Mark::TailCall,
        Color::new(225, 165, 200),
        "pink: left by a tail call in some samples",
    ),
    (
        Mark::FramePointer,
        Color::new(175, 200, 160),
        "pale: found by frame pointer, so a callee may be missing",
    ),
];

/// Stands for the unit in each tooltip until the graph is drawn. No name holds a control character.
const UNIT: &str = " \u{1}";

/// What inferno takes for each frame, drawn or not.
const FRAME_BYTES: usize = 128;

const EXAMPLES: &str = "\
Examples:
  unspool flame -o flame.svg
  unspool flame --inline --stitch --title 'One build' -o build.svg
  unspool flame after.data --diff before.data -o change.svg";

/// Draw a flame graph, with truncated stacks under a frame that names the reason
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flame {
    /// The SVG file, or - for standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    /// The heading [default: the recording's name]
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,
    /// Colour each function by how its own samples have changed since this recording
    #[arg(long, value_name = "OLD")]
    diff: Option<PathBuf>,
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    stacks: StackOptions,
}

impl Flame {
    pub fn run(&self) -> Result<()> {
        let earlier = self.diff.as_ref().map(|old| {
            let mut earlier = self.stacks.clone();
            earlier.input.set_path(old);
            Output::create(&self.output, &earlier.input, Contents::Binary)
                .map(|open| (earlier, open))
        });
        let earlier = earlier.transpose()?;
        let output = Output::create(&self.output, &self.stacks.input, Contents::Binary)?;
        let mut folder = Folder::new(Style::Annotated, self.shape, self.budget);
        // The first handle is closed only now, or the reader of a FIFO would see its end.
        if let Some((earlier, _)) = earlier {
            if let Some(why_empty) = folder.read(&earlier)?? {
                bail!("{why_empty}, so there is nothing to compare with");
            }
            folder.set_aside();
        }
        let outcome = folder.read(&self.stacks)?;
        if let Ok(Some(why_empty)) = outcome {
            bail!("{why_empty}, so there is nothing to draw");
        }
        let event = std::mem::take(&mut folder.event);
        let marked = std::mem::take(&mut folder.marked);
        let lines = folder.into_lines();
        let marks = marks_by_text(&lines, marked);
        if lines.stacks.iter().all(|line| line.period == 0) {
            return outcome.map(drop);
        }
        output.finish_with(self.draw(lines, &marks, &event)?.as_bytes())?;
        outcome.map(drop)
    }

    fn draw(
        &self,
        lines: Lines,
        marks: &HashMap<String, Mark>,
        event: &OneEvent,
    ) -> Result<String> {
        let name = self.stacks.input.name();
        let sum = |period: fn(&Line) -> u64| {
            let sum = lines
                .stacks
                .iter()
                .map(period)
                .try_fold(0, u64::checked_add);
            // inferno subtracts them as signed numbers.
            sum.filter(|&sum| self.diff.is_none() || sum < 1 << 63)
                .with_context(|| {
                    format!("{name}: damaged: its periods add up to more than 64 bits")
                })
        };
        let (now, before) = (sum(|line| line.period)?, sum(|line| line.earlier)?);
        let gone = sum(|line| if line.period == 0 { line.earlier } else { 0 })?;
        let text = lines.into_text(self.budget, FRAME_BYTES)?;

        let mut palette = PaletteMap::default();
        let subtitle = if self.diff.is_some() {
            let [now, before, gone] = [now, before, gone].map(|period| event.amount(period));
            format!(
                "red: more, blue: less. {now}, from {before}, of which {gone} in stacks that are gone"
            )
        } else {
            colour(&text, marks, &mut palette).join("; ")
        };
        let mut options = Options::default();
        options.title = printable(self.title.as_ref().unwrap_or(&name).as_bytes()).into_owned();
        options.subtitle = Some(subtitle).filter(|text| !text.is_empty());
        options.count_name = UNIT.trim_start().to_owned();
        options.deterministic = true;
        options.text_truncate_direction = TextTruncateDirection::Right;
        if self.diff.is_some() {
            // All that has not changed is white, and neighbours would run together.
            options.stroke_color = StrokeColor::Color(Color::new(215, 215, 215));
        }
        options.palette_map = Some(&mut palette);

        let mut svg = Vec::new();
        flamegraph::from_lines(&mut options, text.lines(), &mut svg)
            .context("cannot draw the flame graph")?;
        Ok(with_amounts(&String::from_utf8(svg)?, event))
    }
}

/// The least certain mark of each function that has one, by its text in the folded stacks.
fn marks_by_text(lines: &Lines, marked: impl IntoIterator<Item = u32>) -> HashMap<String, Mark> {
    let mut marks = HashMap::default();
    for frame in marked {
        let (label, mark) = (&lines.labels[frame as usize >> 2], Mark::of_frame(frame));
        for text in [&label.text, label.annotation].concat().split(';') {
            let kept = marks.entry(text.to_owned()).or_insert(mark);
            *kept = mark.min(*kept);
        }
    }
    marks
}

/// Gives a colour to each frame that is not a plain function, and returns the legend.
fn colour(
    text: &str,
    marks: &HashMap<String, Mark>,
    palette: &mut PaletteMap,
) -> Vec<&'static str> {
    for end in End::ALL {
        palette.insert(format!("[{end}]"), CUT);
    }
    let mut legend = Vec::new();
    let stacks = text
        .lines()
        .filter_map(|line| Some(line.rsplit_once(' ')?.0));
    for frame in stacks.flat_map(|stack| stack.split(';')) {
        let mark = marks.get(frame);
        if mark.is_none() && !frame.ends_with(']') || palette.get(frame).is_some() {
            continue;
        }
        let kind = KINDS.iter().find(|(ending, ..)| frame.ends_with(ending));
        let (base, words) = match (MARKS.iter().find(|(it, ..)| Some(it) == mark), kind) {
            (Some(&(_, base, words)), _) | (_, Some(&(_, base, words))) => (base, words),
            _ => continue,
        };
        // Neighbours of one kind need different shades.
        let shade = (FixedState::default().hash_one(frame) % 30) as u8;
        palette.insert(
            frame,
            Color::new(base.r + shade, base.g + shade, base.b + shade),
        );
        if !legend.contains(&words) {
            legend.push(words);
        }
    }
    legend.sort_unstable();
    legend
}

/// inferno's tooltips read `name (2,004,008 UNIT, 0.58%)`, with one unit for all and no fractions.
fn with_amounts(svg: &str, event: &OneEvent) -> String {
    let mut out = String::with_capacity(svg.len());
    let name = event
        .label
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    for piece in svg.split_inclusive(UNIT) {
        let Some((before, count)) = piece
            .strip_suffix(UNIT)
            .and_then(|piece| piece.rsplit_once('('))
        else {
            out.push_str(piece);
            continue;
        };
        let amount = match count.replace(',', "").parse() {
            Ok(period) if event.is_time => event.amount(period),
            _ => format!("{count} {name}"),
        };
        out.extend([before, "(", &amount]);
    }
    out
}
