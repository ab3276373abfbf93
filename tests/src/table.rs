//! A second unwinder, which has nothing but each module's [`RuleTable`], as one in eBPF would.

use std::collections::HashMap;

use unspool::{
    Action, Base, End, Formula, Formulas, Memory, Method, Module, ModuleHandle, Options, Registers,
    RuleTable, TableRow,
};

use crate::{Replay, Run, Sample, Verdict};

/// How the stacks of a run came out.
#[derive(Debug, Default)]
pub struct TableScore {
    /// Whole and true.
    pub exact: usize,
    /// True up to a row that says `full_walk`, or that needs another register of a caller.
    pub handed_over: usize,
    /// True up to where the snapshot or the binaries give out.
    pub cut: usize,
    /// True, but the table gave up, and the full walk goes further.
    pub short: Vec<String>,
    /// With a frame that was never there, or a false root.
    pub wrong: Vec<String>,
}

impl TableScore {
    /// Panics unless every stack is true, and goes as far as the full walk's or is handed over.
    #[track_caller]
    pub fn assert_true(&self, name: &str) {
        let first = |list: &[String]| (list.len(), list.first().cloned());
        let faults = [first(&self.wrong), first(&self.short)];
        println!(
            "{name} by table: {} exact, {} handed over",
            self.exact, self.handed_over
        );
        assert_eq!(faults, [(0, None), (0, None)], "{name}: wrong and short");
        // Lazy binding is most of some programs, and it is handed over.
        assert!(self.exact * 5 > self.handed_over, "{name}");
    }
}

/// Walks each sample by tables alone, and judges it by the truth.
pub fn judge_tables(run: &Run) -> TableScore {
    let (mut score, mut tables) = (TableScore::default(), Tables::default());
    let mut unwinder = unspool::Unwinder::new();
    Replay::each_sample(run, |replay, sample| {
        let (callers, stop) = tables.walk(replay, sample);
        let last = || replay.describe(sample, *callers.last().unwrap_or(&sample.pc));
        let describe = || {
            format!(
                "{} to {}: {stop:?}",
                replay.describe(sample, sample.pc),
                last()
            )
        };
        match (sample.verdict(&callers), stop) {
            (Verdict::Wrong, _)
            | (Verdict::Short | Verdict::Cut, Stop::Row(Action::End(End::Root))) => {
                score.wrong.push(describe());
            }
            (Verdict::Exact, _) => score.exact += 1,
            (_, Stop::Row(Action::FullWalk) | Stop::OtherRegister) => score.handed_over += 1,
            (_, Stop::NoModule | Stop::RedZone) => score.cut += 1,
            _ if replay.unwind(&mut unwinder, sample).frames.len() <= 1 + callers.len() => {
                score.cut += 1
            }
            _ => score.short.push(describe()),
        }
    });
    score
}

#[derive(Clone, Copy, Debug)]
enum Stop {
    Row(Action),
    NoRow,
    NoModule,
    /// The CFA or the return address is in a register that only the sampled frame has, as in `_dl_runtime_resolve`.
    OtherRegister,
    /// The CFA is stored below sp, where eBPF can read and a snapshot has nothing.
    RedZone,
    /// A formula needs memory or a frame pointer that is not at hand.
    NoValue,
}

/// By handle id.
#[derive(Default)]
struct Tables(HashMap<u64, Option<(Module, Vec<TableRow>)>>);

impl Tables {
    fn walk(&mut self, replay: &Replay, sample: &Sample) -> (Vec<u64>, Stop) {
        let (mut registers, mut callers) = (sample.registers(), Vec::new());
        let is_arm = registers.arch() == unspool::Arch::Arm;
        let mut address = sample.pc & !u64::from(is_arm);
        // One more than the truth shows that it is wrong.
        while callers.len() <= sample.callers.len() {
            let row = self.row(replay, sample, address);
            let is_signal = row.is_ok_and(|row| row.method() == Some(Method::Signal));
            let caller = row.map(TableRow::action).and_then(|action| match action {
                Action::Step(formulas)
                    if formulas.cfa().is_loaded() && is_below_sp(formulas.cfa(), &registers) =>
                {
                    Err(Stop::RedZone)
                }
                Action::Step(formulas) if needs_other_register(&formulas, &registers) => {
                    Err(Stop::OtherRegister)
                }
                Action::Step(formulas) => step(&formulas, &registers, sample).ok_or(Stop::NoValue),
                _ => Err(Stop::Row(action)),
            });
            registers = match caller {
                Ok(caller) => caller,
                Err(stop) => return (callers, stop),
            };
            // Signatures lie above the 48 bits of an address.
            let pc = registers.pc() & ((1 << 48) - 1) & !u64::from(is_arm);
            callers.push(pc);
            address = pc.wrapping_sub(u64::from(!is_signal));
        }
        (callers, Stop::NoRow)
    }

    fn row(&mut self, replay: &Replay, sample: &Sample, address: u64) -> Result<&TableRow, Stop> {
        let mapping = replay.space(sample).lookup(address).ok_or(Stop::NoModule)?;
        let handle = mapping.module().ok_or(Stop::NoModule)?;
        let table = self
            .0
            .entry(handle.id())
            .or_insert_with(|| read(replay, handle));
        let (module, rows) = table.as_ref().ok_or(Stop::NoModule)?;
        let address = module.module_address_of(mapping.file_offset_of(address));
        let row = address.and_then(|address| {
            let row = rows.get(rows.partition_point(|row| row.range().end <= address));
            row.filter(|row| row.range().contains(&address))
        });
        row.ok_or(Stop::NoRow)
    }
}

fn read(replay: &Replay, handle: &ModuleHandle) -> Option<(Module, Vec<TableRow>)> {
    let (file, debug_file) = replay.files(handle);
    let rows: Vec<_> = RuleTable::new(file?.handle(debug_file.as_ref()), &Options::new())
        .rows()
        .collect();
    for pair in rows.windows(2) {
        let [a, b] = [&pair[0], &pair[1]].map(|row| (row.range(), row.action(), row.method()));
        assert!(
            !a.0.is_empty() && a.0.end <= b.0.start,
            "not sorted: {pair:x?}"
        );
        assert!(
            (a.0.end, a.1, a.2) != (b.0.start, b.1, b.2),
            "not merged: {pair:x?}"
        );
    }
    Some((file?.module()?, rows))
}

fn is_below_sp(formula: Formula, registers: &Registers) -> bool {
    let Base::Register(number) = formula.base() else {
        return false;
    };
    let address = registers
        .get(number)
        .map(|base| base.wrapping_add_signed(formula.offset().into()));
    address.is_some_and(|address| address < registers.sp())
}

fn needs_other_register(formulas: &Formulas, registers: &Registers) -> bool {
    [formulas.cfa(), formulas.return_address()]
        .iter()
        .any(|formula| {
            matches!(formula.base(), Base::Register(number)
            if number != formulas.frame_pointer_number() && registers.get(number).is_none())
        })
}

/// The caller's pc, sp and frame pointer, and no other register.
fn step(formulas: &Formulas, registers: &Registers, sample: &Sample) -> Option<Registers> {
    let arch = registers.arch();
    let value = |formula: Formula, cfa: Option<u64>| {
        let base = match formula.base() {
            Base::Register(number) => registers.get(number),
            _ => cfa,
        };
        let (sum, mut word) = (base?.wrapping_add_signed(formula.offset().into()), [0; 8]);
        if !formula.is_loaded() {
            return Some(sum);
        }
        let is_read = sample.snapshot().read(sum, &mut word[..arch.word_size()]);
        is_read.then(|| u64::from_le_bytes(word).wrapping_add_signed(formula.addend().into()))
    };
    let cfa = value(formulas.cfa(), None);
    let mut caller = Registers::new(arch, value(formulas.return_address(), cfa)?, cfa?);
    if let Some(fp) = formulas.frame_pointer().and_then(|fp| value(fp, cfa)) {
        caller.set(formulas.frame_pointer_number(), fp);
    }
    Some(caller)
}
