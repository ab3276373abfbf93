//! Unwinds the samples of a [`Run`] and compares each stack with the truth.

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::ops::AddAssign;

use unspool::{
    AddressSpace, Arch, Bytes, End, ModuleHandle, Options, Part, Registers, Snapshot, Unwinder,
};
use unspool_elf::ElfFile;
use unspool_synthetic::Outcome;

use crate::run::{Backing, Event, Run, Sample};

/// How many bad stacks of each kind a [`Score`] describes.
const EXAMPLES: usize = 4;

/// How a stack compares with the truth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every frame, and no more.
    Exact,
    /// A true prefix, where the sample holds no more.
    Cut,
    /// A true prefix, where the sample holds more.
    Short,
    /// It has a frame that was never there.
    Wrong,
}

impl Sample {
    /// The registers, as the unwinder takes them.
    pub fn registers(&self) -> Registers {
        let arch = Arch::from_name(&self.arch).expect("a run names a known architecture");
        let mut registers = Registers::new(arch, self.pc, self.sp);
        for &(number, value) in &self.registers {
            registers.set(number, value);
        }
        registers
    }

    /// The stack, as the unwinder takes it.
    pub fn snapshot(&self) -> Snapshot<'_> {
        Snapshot::new(self.sp, &self.stack)
    }

    /// Judges the callers that an unwinder found, innermost first.
    pub fn verdict(&self, callers: &[u64]) -> Verdict {
        match self.callers.strip_prefix(callers) {
            None => Verdict::Wrong,
            Some([]) => Verdict::Exact,
            Some(_) if self.whole => Verdict::Short,
            Some(_) => Verdict::Cut,
        }
    }
}

/// The processes of a run at some moment, and the files behind their mappings.
#[derive(Default)]
pub struct Replay {
    spaces: HashMap<u32, AddressSpace>,
    handles: HashMap<Backing, ModuleHandle>,
    /// By handle id.
    files: HashMap<u64, (Backing, Option<ElfFile>)>,
}

impl Replay {
    /// Calls `visit` for each sample, with the mappings as they were then.
    pub fn each_sample(run: &Run, mut visit: impl FnMut(&Self, &Sample)) {
        let mut replay = Self::default();
        for event in &run.events {
            match event {
                Event::Sample(sample) => visit(&replay, sample),
                Event::Exec { process } => _ = replay.spaces.remove(process),
                Event::Fork { parent, child } => {
                    _ = replay.spaces.insert(*child, replay.spaces[parent].clone())
                }
                Event::Map {
                    process,
                    range,
                    file_offset,
                    backing,
                } => {
                    let handle = replay.handle(backing);
                    let space = replay.spaces.entry(*process).or_default();
                    match backing {
                        Backing::Data => space.unmap(range.clone()),
                        Backing::Generated => space.map_generated(range.clone()),
                        _ => space.map(range.clone(), *file_offset, handle),
                    }
                }
            }
        }
    }

    fn handle(&mut self, backing: &Backing) -> ModuleHandle {
        let loaded = || {
            backing
                .foreign_file()
                .map(|it| it.handle())
                .unwrap_or_default()
        };
        let handle = self.handles.entry(backing.clone()).or_insert_with(loaded);
        self.files.entry(handle.id()).or_insert_with(|| {
            let file = match backing {
                _ if handle.is_filled(Part::Main) => None,
                Backing::File(path) => Some(ElfFile::open(path).expect("a mapped file is ELF")),
                Backing::Image(image) => {
                    Some(ElfFile::from_bytes(Bytes::new(image.clone())).expect("an image is ELF"))
                }
                Backing::Lost | Backing::Generated | Backing::Data => None,
            };
            (backing.clone(), file)
        });
        handle.clone()
    }

    /// The address space of a sample's process.
    pub fn space(&self, sample: &Sample) -> &AddressSpace {
        &self.spaces[&sample.process]
    }

    /// What a handle stands for.
    pub fn backing(&self, handle: &ModuleHandle) -> &Backing {
        &self.files[&handle.id()].0
    }

    /// The file behind a handle, and its debug file. That can only be `PROGRAM.debug`, so that no result depends on
    /// the debug packages of the machine.
    pub fn files(&self, handle: &ModuleHandle) -> (Option<&ElfFile>, Option<ElfFile>) {
        let (backing, file) = &self.files[&handle.id()];
        let debug_file = match backing {
            Backing::File(path) => ElfFile::open(format!("{}.debug", path.display())).ok(),
            _ => None,
        };
        (file.as_ref(), debug_file)
    }

    /// Loads a part of a binary.
    pub fn load(&self, handle: &ModuleHandle, part: Part) {
        let (file, debug_file) = self.files(handle);
        let module = file.and_then(|file| match part {
            Part::Main => file.module(),
            _ => file.debug_module(debug_file.as_ref()),
        });
        handle.fill(part, module);
    }

    /// Unwinds a sample, and loads what the walk asks for.
    pub fn unwind(&self, unwinder: &mut Unwinder, sample: &Sample) -> Outcome {
        let load = |handle: &ModuleHandle, part| self.load(handle, part);
        unwinder
            .unwind_loading(
                self.space(sample),
                &sample.registers(),
                sample.snapshot(),
                load,
            )
            .into()
    }

    /// An address as a file name and a file offset.
    pub fn describe(&self, sample: &Sample, address: u64) -> String {
        let Some((mapping, handle)) = self
            .space(sample)
            .lookup(address)
            .and_then(|at| Some((at, at.module()?)))
        else {
            return format!("{address:#x}");
        };
        let name = match self.backing(handle) {
            Backing::File(path) => path.file_name().unwrap_or_default().to_string_lossy(),
            Backing::Image(_) => "image".into(),
            _ => "lost".into(),
        };
        format!("{name}+{:#x}", mapping.file_offset_of(address))
    }
}

/// The verdicts on the samples of a run.
#[derive(Clone, Debug, Default)]
pub struct Score {
    /// Stacks with every frame, and no more.
    pub exact: usize,
    /// True prefixes, where the sample holds no more.
    pub cut: usize,
    /// True prefixes, where the sample holds more.
    pub short: usize,
    /// Stacks with a frame that was never there.
    pub wrong: usize,
    /// Exact stacks whose end is not `root`.
    pub unrooted: usize,
    /// Short and cut stacks whose end is `root`.
    pub false_roots: usize,
    /// The first few bad stacks, one to a line.
    pub examples: String,
}

impl Score {
    /// The number of samples.
    pub fn total(&self) -> usize {
        self.exact + self.cut + self.short + self.wrong
    }

    /// Counts one stack, and returns how many of its kind there now are.
    pub fn count(&mut self, verdict: Verdict) -> usize {
        let count = match verdict {
            Verdict::Exact => &mut self.exact,
            Verdict::Cut => &mut self.cut,
            Verdict::Short => &mut self.short,
            Verdict::Wrong => &mut self.wrong,
        };
        *count += 1;
        *count
    }

    /// Whether some stack is exact, none is wrong, exactly the complete ones end in `root`, and at most
    /// `allowed_short` are short.
    pub fn passes(&self, allowed_short: usize) -> bool {
        self.exact > 0
            && self.wrong + self.false_roots + self.unrooted == 0
            && self.short <= allowed_short
    }

    /// Panics unless the score [passes](Self::passes).
    #[track_caller]
    pub fn assert_exact(&self, allowed_short: usize) {
        assert!(self.passes(allowed_short), "{self}\n{}", self.examples);
    }
}

impl AddAssign for Score {
    fn add_assign(&mut self, other: Self) {
        self.exact += other.exact;
        self.cut += other.cut;
        self.short += other.short;
        self.wrong += other.wrong;
        self.unrooted += other.unrooted;
        self.false_roots += other.false_roots;
        self.examples += &other.examples;
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            short,
            wrong,
            cut,
            unrooted,
            false_roots,
            ..
        } = self;
        let percent = 100.0 * self.exact as f64 / self.total().max(1) as f64;
        write!(
            f,
            "{} samples: {percent:.3}% exact, {short} short, {wrong} wrong, {cut} cut",
            self.total()
        )?;
        match unrooted + false_roots {
            0 => Ok(()),
            _ => write!(
                f,
                " ({unrooted} exact without a root, {false_roots} false roots)"
            ),
        }
    }
}

/// Scores the unwinder on a run.
///
/// # Panics
///
/// If the fast walk and the plain walk differ on any sample.
pub fn judge(run: &Run) -> Score {
    // Two take turns, so that each also uses rules that the other has found.
    let (mut fast, mut plain) = (
        [(); 2].map(|()| Box::new(Unwinder::new())),
        Unwinder::with_options(Options::new().shortcuts(false)),
    );
    let mut score = Score::default();
    Replay::each_sample(run, |replay, sample| {
        fast.swap(0, 1);
        let outcome = replay.unwind(&mut fast[0], sample);
        let place = |address: &u64| replay.describe(sample, *address);
        let by_plain_walk = replay.unwind(&mut plain, sample);
        assert_eq!(
            outcome,
            by_plain_walk,
            "the fast walk (left) and the plain one differ at {}",
            place(&sample.pc)
        );

        let callers: Vec<u64> = outcome.frames[1..]
            .iter()
            .map(|frame| frame.address())
            .collect();
        let (verdict, is_root) = (sample.verdict(&callers), outcome.end == End::Root);
        let count = score.count(verdict);
        score.unrooted += usize::from(verdict == Verdict::Exact && !is_root);
        score.false_roots +=
            usize::from(matches!(verdict, Verdict::Short | Verdict::Cut) && is_root);
        let has_false_end = is_root != (verdict == Verdict::Exact);
        let is_bad = matches!(verdict, Verdict::Short | Verdict::Wrong);
        if is_bad && count <= EXAMPLES
            || has_false_end && score.unrooted + score.false_roots <= EXAMPLES
        {
            let list =
                |addresses: &[u64]| addresses.iter().map(place).collect::<Vec<_>>().join(" ");
            let (pc, found, truth) = (place(&sample.pc), list(&callers), list(&sample.callers));
            _ = writeln!(
                score.examples,
                "{verdict:?} at {pc}: [{found}] ends {}; true [{truth}]",
                outcome.end
            );
        }
    });
    score
}
