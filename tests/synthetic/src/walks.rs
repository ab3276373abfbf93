//! Sequences of similar samples from one thread, and what must hold for the walk of each.

use std::rc::Rc;

use unspool::{
    AddressSpace, Arch, End, Frame, Memory, Method, ModuleHandle, Options, Part, Registers,
    Snapshot, Trace, Unwinder,
};

use crate::abi::ARCHES;
use crate::dice::Dice;
use crate::library::{Library, Variety};
use crate::thread::{Process, State};

/// Everything that a trace tells, in a form that can be kept and compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The frames.
    pub frames: Vec<Frame>,
    /// Why the walk stopped.
    pub end: End,
    /// The address that the end concerns.
    pub end_address: u64,
}

impl From<Trace<'_>> for Outcome {
    fn from(trace: Trace) -> Self {
        Self {
            frames: trace.frames().to_vec(),
            end: trace.end(),
            end_address: trace.end_address(),
        }
    }
}

/// Unwinds a sample, and says of each part that the walk wants that there is none.
pub fn walk(unwinder: &mut Unwinder, space: &AddressSpace, state: &State) -> Outcome {
    for _ in 0..100 {
        let trace = unwinder.unwind(space, &state.registers(), state.snapshot());
        match trace.wanted() {
            Some((handle, part)) => handle.fill(part, None),
            None => return trace.into(),
        }
    }
    panic!("the walk keeps asking for modules");
}

/// Runs a thread as the bytes say, on the architecture that they choose, and checks each of its samples:
///
/// - an intact sample gives back the chain that it was built from;
/// - a cut snapshot gives a prefix of it;
/// - whatever the code, the symbols, and the damage to stack, registers, CFI or mappings, the walk ends, and the plain walk, a new unwinder and a
///   used one agree.
///
/// Returns the number of true frames that it checked.
pub fn check_walks(bytes: &[u8]) -> usize {
    let dice = &mut Dice::new(bytes);
    let (arch, variety) = (
        dice.pick(&ARCHES),
        dice.pick(&[Variety::Everything, Variety::Everything, Variety::Common]),
    );
    let max_depth = if dice.one_in(8) {
        1 + dice.index(12)
    } else {
        MAX_DEPTH
    };
    // Small caches collide and evict at every turn.
    let options =
        Options::new()
            .max_depth(max_depth)
            .cache_size(if bytes.len().is_multiple_of(2) {
                0
            } else {
                64 << 10
            });
    let mut checker = Checker {
        used: Unwinder::with_options(options.clone()),
        plain: Unwinder::with_options(options.clone().shortcuts(false)),
        options,
        max_depth,
        new_unwinders: 0,
    };
    let mut process = Process::new(vec![
        library(dice, arch, variety),
        library(dice, arch, variety),
    ]);
    let mut unloaded = process.libraries[1].clone();
    let (mut state, mut frames) = (process.sample(dice), 0);
    while !dice.is_spent() {
        match dice.below(16) {
            0..3 if process.depth() < MAX_DEPTH / 2 => {
                (0..=dice.below(4)).for_each(|_| process.call(dice))
            }
            3 => process.leave(1 + dice.index(3)),
            4 if process.depth() < MAX_DEPTH / 2 => process.interrupt(dice),
            5 | 6 => checker.cut(&process.space, &state, dice),
            7..10 => {
                let damaged = damage(&state, dice);
                checker.cut(&process.space, &damaged, dice);
                checker.agreed(&process.space, &state);
            }
            10 => _ = checker.agreed(&rearranged(&process, dice), &state),
            12 if dice.one_in(4) => checker.special_cases(&process, &state, dice),
            11 => {
                if dice.one_in(3) {
                    let fresh = library(dice, arch, variety);
                    let handle = ModuleHandle::new();
                    unloaded = (Rc::new(fresh), handle.clone());
                    checker.fill_late(&process, &state, &unloaded.0, &handle);
                }
                let loaded = process.libraries[1].clone();
                process.replace(1, std::mem::replace(&mut unloaded, loaded));
                checker.agreed(&process.space, &state);
            }
            _ => {
                state = process.sample(dice);
                frames += checker.exact(&process.space, &state);
            }
        }
    }
    frames
}

const MAX_DEPTH: usize = 200;

/// A new unwinder costs as much as hundreds of walks, so only so many are made for one input.
const MAX_NEW_UNWINDERS: usize = 2;

fn library(dice: &mut Dice, arch: Arch, variety: Variety) -> Library {
    let functions = 1 + dice.index(4);
    Library::generate(dice, arch, functions, variety)
}

/// A snapshot behind the trait that core dumps and live processes use.
struct Opaque<'a>(Snapshot<'a>);

impl Memory for Opaque<'_> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        self.0.read(address, bytes)
    }
}

/// A cursor gives the frames of a whole walk, and so does a second one that takes over halfway.
fn check_cursor(unwinder: &mut Unwinder, space: &AddressSpace, state: &State, whole: &Outcome) {
    let memory = state.snapshot();
    let mut cursor = unwinder.cursor(space, &state.registers(), &memory);
    let (middle, mut halfway) = (whole.frames.len() / 2, None);
    for (depth, &frame) in whole.frames.iter().enumerate() {
        let found = if depth == 0 {
            Ok(cursor.frame())
        } else {
            cursor.step()
        };
        assert_eq!(
            (found, Some(cursor.registers().sp())),
            (Ok(frame), frame.stack_pointer())
        );
        if depth == middle && frame.lookup_address() != frame.address() {
            halfway = Some(cursor.registers().clone());
        }
    }
    assert_eq!(
        (cursor.step(), cursor.end_address()),
        (Err(whole.end), Some(whole.end_address))
    );
    if let Some(registers) = halfway {
        let mut cursor = unwinder.cursor_at_return(space, &registers, &memory);
        let rest = &whole.frames[middle + 1..];
        let found: Vec<_> = std::iter::from_fn(|| cursor.step().ok())
            .take(rest.len())
            .collect();
        assert_eq!(found, rest, "a cursor from a return address (left) differs");
    }
}

/// Each frame that a cursor visits, with its registers, and how the walk ends.
fn stepped(
    unwinder: &mut Unwinder,
    space: &AddressSpace,
    state: &State,
) -> (Vec<(Frame, Registers)>, End, Option<u64>) {
    let (memory, mut visited) = (state.snapshot(), Vec::new());
    let mut cursor = unwinder.cursor(space, &state.registers(), &memory);
    loop {
        visited.push((cursor.frame(), cursor.registers().clone()));
        if let Err(end) = cursor.step_loading(|handle, part| handle.fill(part, None)) {
            return (visited, end, cursor.end_address());
        }
    }
}

struct Checker {
    used: Unwinder,
    plain: Unwinder,
    options: Options,
    max_depth: usize,
    new_unwinders: usize,
}

impl Checker {
    fn agreed(&mut self, space: &AddressSpace, state: &State) -> Outcome {
        let fast = walk(&mut self.used, space, state);
        assert_eq!(
            fast,
            walk(&mut self.plain, space, state),
            "the used unwinder (left) and the plain walk differ"
        );
        assert_eq!(
            fast,
            walk(&mut self.used, space, state),
            "a second walk (right) differs from the first"
        );
        assert_eq!(
            stepped(&mut self.used, space, state),
            stepped(&mut self.plain, space, state),
            "the used unwinder's cursor (left) and the plain one differ"
        );
        assert!(
            (1..=self.max_depth).contains(&fast.frames.len()),
            "{fast:?}"
        );
        if fast.frames.len() > 4 && self.new_unwinders < MAX_NEW_UNWINDERS {
            self.new_unwinders += 1;
            let new = walk(
                &mut Unwinder::with_options(self.options.clone()),
                space,
                state,
            );
            assert_eq!(fast, new, "the used unwinder (left) and a new one differ");
        }
        fast
    }

    fn exact(&mut self, space: &AddressSpace, state: &State) -> usize {
        let outcome = self.agreed(space, state);
        let found = outcome
            .frames
            .iter()
            .map(|frame| (frame.code_address(), frame.stack_pointer().unwrap_or(0)));
        let chain = &state.chain[..state.chain.len().min(self.max_depth)];
        assert_eq!(
            found.collect::<Vec<_>>(),
            chain,
            "{:?} ended with {}",
            state.arch,
            outcome.end
        );
        assert_eq!(
            outcome.end,
            if state.chain.len() > self.max_depth {
                End::DepthLimit
            } else {
                End::Root
            }
        );
        let from_tables = |frame: &Frame| matches!(frame.method(), Method::Cfi | Method::Signal);
        assert!(outcome.frames[1..].iter().all(from_tables), "{outcome:?}");
        let through_trait = self.used.unwind_memory(
            space,
            &state.registers(),
            &Opaque(state.snapshot()),
            |_, _| {},
        );
        assert_eq!(
            through_trait.frames(),
            outcome.frames,
            "unwind_memory (left) and unwind differ"
        );
        check_cursor(&mut self.used, space, state, &outcome);
        chain.len()
    }

    fn cut(&mut self, space: &AddressSpace, state: &State, dice: &mut Dice) {
        let whole = self.agreed(space, state);
        let mut short = state.clone();
        short.stack.truncate(dice.index(state.stack.len()));
        let cut = self.agreed(space, &short);
        assert!(
            whole.frames.starts_with(&cut.frames),
            "cutting changed a frame:\n{whole:?}\n{cut:?}"
        );
        assert!(
            cut.end != End::Root || cut == whole,
            "cutting made a root:\n{whole:?}\n{cut:?}"
        );
    }

    /// Gives the libraries code, symbols and entry points, and walks from every instruction of one of them.
    fn special_cases(&mut self, process: &Process, state: &State, dice: &mut Dice) {
        let noise = Dice::noise(dice.below(1 << 16), 400);
        let (mut space, dice) = (process.space.clone(), &mut Dice::new(&noise));
        for (index, (library, _)) in process.libraries.iter().enumerate() {
            let base = process.base(index);
            space.map(
                base..base + library.size(),
                Library::FILE_OFFSET,
                library.with_special_cases(dice),
            );
        }
        let (mut state, index) = (state.clone(), dice.index(process.libraries.len()));
        // What `clone` gives a new thread, in the registers of every architecture.
        if dice.one_in(2) {
            state
                .values
                .extend([(0, 0), (1, state.sp), (10, 0), (11, state.sp)]);
        }
        let step = if process.abi.has_link_register { 4 } else { 1 };
        for offset in (0..process.libraries[index].0.size()).step_by(step) {
            state.pc = process.base(index) + offset;
            self.agreed(&space, &state);
        }
    }

    /// Walks while `handle` is empty, then fills it: what the first walk cached must not hide the module.
    fn fill_late(
        &mut self,
        process: &Process,
        state: &State,
        library: &Library,
        handle: &ModuleHandle,
    ) {
        let (mut space, base) = (process.space.clone(), process.base(1));
        space.map(
            base..base + library.size(),
            Library::FILE_OFFSET,
            handle.clone(),
        );
        self.used
            .unwind(&space, &state.registers(), state.snapshot());
        handle.fill(Part::Main, Some(library.module()));
        self.agreed(&space, state);
    }
}

/// The sample with one word or register changed, most often to something that looks right.
fn damage(state: &State, dice: &mut Dice) -> State {
    let (mut copy, word) = (state.clone(), state.arch.word_size() as u64);
    let (address, sp) = dice.pick(&state.chain);
    let nudge = dice.pick(&[
        0,
        0,
        0,
        1,
        word,
        16,
        word.wrapping_neg(),
        16u64.wrapping_neg(),
    ]);
    let value = dice
        .pick(&[address.address(), address.address(), sp, sp, 0, u64::MAX])
        .wrapping_add(nudge);
    let value = value & u64::MAX >> (64 - 8 * word);
    match dice.below(8) {
        0 => copy.pc = value,
        1 => copy.sp = value,
        2 => copy.values[dice.index(state.values.len())].1 = value,
        3 => _ = copy.values.remove(dice.index(state.values.len())),
        _ => {
            let offset = (dice.pick(&state.chain).1 - state.sp)
                .saturating_sub(word * (1 + dice.below(6))) as usize;
            copy.stack[offset..][..word as usize]
                .copy_from_slice(&value.to_le_bytes()[..word as usize]);
        }
    }
    copy
}

/// A fork of the address space in which part of one library has become something else.
fn rearranged(process: &Process, dice: &mut Dice) -> AddressSpace {
    let (mut space, index) = (process.space.clone(), dice.index(process.libraries.len()));
    let ((library, _), base) = (&process.libraries[index], process.base(index));
    let start = base + dice.below(library.size());
    let part = start..start + dice.below(library.size());
    match dice.below(8) {
        0 => space.unmap(part),
        1 | 2 => space.map_generated(part),
        3 => space.map(part, Library::FILE_OFFSET, ModuleHandle::new()),
        4 => space.map(
            part,
            Library::FILE_OFFSET + dice.below(64),
            process.libraries[dice.index(2)].1.clone(),
        ),
        _ => space.map(
            base..base + library.size(),
            Library::FILE_OFFSET,
            library.damaged(dice).module().into(),
        ),
    }
    space
}
