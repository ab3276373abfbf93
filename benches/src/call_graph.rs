//! Samples in a PE or Mach-O library, which cannot run here: chains of its own direct calls, with the stacks that
//! its rules imply.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection};
use unspool::{
    Action, AddressSpace, Arch, Base, Formulas, Options, Registers, RuleTable, Snapshot, TableRow,
};
use unspool_elf::BinaryFile;

use crate::contenders::by_name;
use crate::workload::{Binary, Workload};

const SAMPLES: usize = 2000;
/// How many calls a chain has.
const DEPTHS: std::ops::Range<usize> = 10..30;
/// How many functions a chain may begin in.
const ROOTS: usize = 16;
/// The bytes under the frame pointer, where a rule does not tell.
const LOCALS: u64 = 192;
const STACK_TOP: u64 = 0x7ffe_0000_0000;
const STACK_BYTES: usize = 32 << 10;
const SLIDE: u64 = 0x1_0000_0000;

#[derive(Default)]
struct Function {
    /// The return address and the callee of each call. Those that lead deepest come first.
    calls: Vec<(u64, u64)>,
    /// The most calls that follow each other from here, up to the greatest depth.
    height: usize,
    /// Addresses at which an instruction is known to start.
    instructions: Vec<u64>,
}

struct Library {
    arch: Arch,
    rows: Vec<TableRow>,
    functions: BTreeMap<u64, Function>,
    /// Their starts, in the same order as a function's calls.
    roots: Vec<u64>,
}

/// The workload of a library's file. It fails unless unspool finds nearly all of the chains again.
pub fn workload(path: &Path) -> Result<Workload> {
    let file = BinaryFile::open_all(path)?.pop().context("no binary")?;
    let object = object::File::parse(&**file.data())?;
    let text = object.section_by_name(".text").context("no code")?;
    let (offset, size) = text.file_range().context("no code")?;
    let (start, handle, mut space) = (text.address(), file.handle(), AddressSpace::new());
    space.map(start + SLIDE..start + SLIDE + size, offset, handle.clone());
    let owner = |address: u64| {
        let by_symbol =
            || Some(address - file.symbol_at(address, String::from_utf8_lossy)?.offset());
        let within = address.checked_sub(start).filter(|&it| it < size)?;
        handle.function_start(offset + within).or_else(by_symbol)
    };
    let rows = RuleTable::new(handle.clone(), &Options::new())
        .rows()
        .collect();
    let library = Library::new(file.check()?, start, text.data()?, rows, owner);

    let (mut workload, mut chains, mut dice) =
        (Workload::default(), Vec::new(), fastrand::Rng::with_seed(1));
    let samples = std::iter::repeat_with(|| {
        let chain = library.chain(&mut dice)?;
        Some((library.stack(&chain)?, chain))
    });
    for ((registers, stack), chain) in samples.take(10 * SAMPLES).flatten().take(SAMPLES) {
        let open = |_: &_| Binary::foreign(path.display().to_string(), file.clone());
        workload.push(
            &space,
            1,
            &registers,
            Snapshot::new(registers.sp(), &stack),
            open,
        );
        chains.push(Vec::from_iter(
            chain.iter().rev().map(|address| address + SLIDE),
        ));
    }
    let mut ours = by_name("unspool", &workload)?;
    let found = (workload.samples.iter().zip(chains))
        .filter(|(sample, chain)| ours.addresses(sample) == *chain);
    let found = found.count();
    ensure!(
        found >= SAMPLES / 100 * 99,
        "only {found} of {SAMPLES} chains were found again"
    );
    drop(ours);
    Ok(workload)
}

impl Library {
    fn new(
        arch: Arch,
        start: u64,
        code: &[u8],
        rows: Vec<TableRow>,
        owner: impl Fn(u64) -> Option<u64>,
    ) -> Self {
        let mut functions = BTreeMap::<_, Function>::new();
        let mut row_starts = rows.iter().map(|row| row.range().start).peekable();
        for (at, address) in (0..code.len())
            .zip(start..)
            .step_by(if arch == Arch::Aarch64 { 4 } else { 1 })
        {
            let call = call_at(arch, &code[at..], address).filter(|&(_, to)| owner(to) == Some(to));
            let starts_row = std::iter::from_fn(|| row_starts.next_if(|&it| it <= address)).last()
                == Some(address);
            if (call.is_some() || starts_row || arch == Arch::Aarch64)
                && let Some(function) = owner(address)
            {
                let function = functions.entry(function).or_default();
                function.calls.extend(call);
                function.instructions.push(address);
            }
        }
        let mut heights = BTreeMap::new();
        for _ in 0..DEPTHS.end {
            let height = |it: &Function| {
                it.calls
                    .iter()
                    .filter_map(|(_, to)| heights.get(to))
                    .max()
                    .map_or(0, |it| it + 1)
            };
            heights = functions
                .iter()
                .map(|(&start, it)| (start, height(it)))
                .collect();
        }
        let rank = |start: u64| std::cmp::Reverse(heights.get(&start).copied());
        for (start, function) in &mut functions {
            function.calls.sort_by_key(|&(_, to)| rank(to));
            function.height = heights[start];
        }
        let mut roots = Vec::from_iter(functions.keys().copied());
        roots.sort_by_key(|&start| rank(start));
        Self {
            arch,
            rows,
            functions,
            roots,
        }
    }

    /// Return addresses from the outermost, and then a pc. As in a profile, a few paths have most of the samples.
    fn chain(&self, dice: &mut fastrand::Rng) -> Option<Vec<u64>> {
        let skewed = |dice: &mut fastrand::Rng, count: usize| {
            (count > 0).then(|| dice.u32(..).leading_zeros() as usize % count)
        };
        let reaches = |start: &u64, depth| {
            self.functions
                .get(start)
                .is_some_and(|it| it.height >= depth)
        };
        let (mut chain, depth) = (Vec::new(), dice.usize(DEPTHS));
        let roots = &self.roots[..self.roots.partition_point(|it| reaches(it, depth))];
        let mut function =
            &self.functions[roots.get(skewed(dice, ROOTS)? * roots.len() / ROOTS)?];
        for left in (0..depth).rev() {
            let deep_enough = function.calls.partition_point(|(_, to)| reaches(to, left));
            let (return_address, callee) = function.calls[skewed(dice, deep_enough)?];
            chain.push(return_address);
            function = &self.functions[&callee];
        }
        chain.push(*dice.choice(&function.instructions)?);
        Some(chain)
    }

    fn formulas(&self, address: u64) -> Option<Formulas> {
        let row = self
            .rows
            .get(self.rows.partition_point(|row| row.range().end <= address))?;
        match row.action() {
            Action::Step(formulas) if row.range().contains(&address) => Some(formulas),
            _ => None,
        }
    }

    /// The registers and a snapshot that ends under the outermost frame. `None` if a rule is not of the usual kind.
    fn stack(&self, chain: &[u64]) -> Option<(Registers, Vec<u8>)> {
        let (sp_number, fp_number, link_number) = match self.arch {
            Arch::Aarch64 => (31, 29, 30),
            _ => (7, 6, u16::MAX),
        };
        let (mut stack, bottom) = (vec![0; STACK_BYTES], STACK_TOP - STACK_BYTES as u64);
        let (mut sp, mut fp, mut link, mut top) = (STACK_TOP, 0, 0, None);
        for (index, &address) in chain.iter().enumerate() {
            let formulas = self.formulas(address - u64::from(index + 1 < chain.len()))?;
            let (cfa, rule) = (sp, Some(formulas.cfa()).filter(|it| !it.is_loaded())?);
            for (formula, value) in [
                (formulas.return_address(), link),
                (formulas.frame_pointer()?, fp),
            ] {
                if formula.is_loaded() {
                    let slot = cfa
                        .checked_add_signed(formula.offset().into())
                        .filter(|_| formula.base() == Base::Cfa)?;
                    *stack
                        .get_mut(slot.checked_sub(bottom)? as usize..)?
                        .first_chunk_mut()? = u64::to_le_bytes(value);
                }
            }
            sp = cfa.checked_add_signed(-i64::from(rule.offset()))?;
            match rule.base() {
                Base::Register(number) if number == sp_number => {}
                Base::Register(number) if number == fp_number => (fp, sp) = (sp, sp - LOCALS),
                _ => return None,
            }
            top.get_or_insert(sp);
            if index + 1 < chain.len() {
                link = address + SLIDE;
            }
        }
        let mut registers = Registers::new(self.arch, chain.last()? + SLIDE, sp);
        registers.set(fp_number, fp);
        registers.set(link_number, link);
        let snapshot = stack.get(sp.checked_sub(bottom)? as usize..(top? - bottom) as usize)?;
        Some((registers, snapshot.to_vec()))
    }
}

/// The return address and the target, if these bytes would be a direct call.
fn call_at(arch: Arch, code: &[u8], address: u64) -> Option<(u64, u64)> {
    match (arch, code) {
        (Arch::Aarch64, &[a, b, c, d @ 0x94..0x98, ..]) => {
            let distance = i32::from_le_bytes([a, b, c, d]) << 6 >> 4;
            Some((address + 4, address.wrapping_add_signed(distance.into())))
        }
        (Arch::X86_64, &[0xe8, a, b, c, d, ..]) => {
            let distance = i32::from_le_bytes([a, b, c, d]);
            Some((
                address + 5,
                (address + 5).wrapping_add_signed(distance.into()),
            ))
        }
        _ => None,
    }
}
