//! A module's whole table of rules, for unwinders that cannot call this one: the lookup, run from
//! end to end. Nothing is decided here but where to ask, and how to say the answer.

mod context;
#[cfg(feature = "analysis")]
mod disagreements;
mod entry;
mod layout;
mod row;
mod sweep;

use core::ops::Range;
use core::{fmt, iter};

use context::{Context, Found, Mode};
#[cfg(feature = "analysis")]
pub use disagreements::Disagreement;
use entry::Entry;
pub use row::{Action, Base, Formula, Formulas, TableRow};
use sweep::Sweep;

use crate::lookup::Lookup;
use crate::sources::{Coverage, Scratch};
use crate::support::overlap;
use crate::{Module, ModuleHandle, Options, Part};

/// Every rule of a module, by rising module address, with equal neighbours merged.
///
/// It is meant for unwinders that run elsewhere, such as in eBPF. The rows are those that a walk
/// would use: code without CFI has them too, and CFI that the code shows to be false is replaced. Each is worked out as it is asked for.
///
/// Look a sampled pc up as it is, and a return address minus one. An address in no row is no code.
///
/// ```
/// use unspool::{Arch, Module, Options, RuleTable};
///
/// let code = vec![0x53, 0x5b, 0xc3]; // push rbx; pop rbx; ret
/// let module = Module::builder(Arch::X86_64).code(0x1000, code).build();
/// let mut table = RuleTable::new(module, &Options::new());
/// let rows: Vec<_> = table.rows().map(|row| format!("{:x?} {row}", row.range())).collect();
/// # #[cfg(feature = "code-analysis")]
/// assert_eq!(rows, [
///     "1000..1001 cfa=rsp+8 ra=[cfa-8]",
///     "1001..1002 cfa=rsp+16 ra=[cfa-8]",
///     "1002..1003 cfa=rsp+8 ra=[cfa-8]",
/// ]);
/// ```
pub struct RuleTable {
    handle: ModuleHandle,
    lookup: Lookup,
    scratch: Scratch,
    wanted: Range<u64>,
    sweep: Sweep,
    mode: Mode,
    /// The bytes of code in the module.
    size: u64,
    entry: Entry,
    found: Found,
    functions_checked: u64,
    instructions_checked: u64,
}

impl RuleTable {
    /// The table of a [`Module`], or of a [`ModuleHandle`] with its debug part. A part that has not
    /// been filled counts as absent.
    pub fn new(module: impl Into<ModuleHandle>, options: &Options) -> Self {
        let (given, handle) = (module.into(), ModuleHandle::new());
        for part in [Part::Main, Part::Debug] {
            handle.fill(part, given.get(part).flatten().cloned());
        }
        let size = given.get(Part::Main).flatten().map_or(0, |main| {
            let sizes = main.text().map(|text| text.end.saturating_sub(text.start));
            sizes.fold(0, u64::saturating_add)
        });
        Self {
            mode: if options.code_analysis {
                Mode::Checked
            } else {
                Mode::Unchecked
            },
            size,
            handle,
            lookup: Lookup::for_sweep(options, size),
            scratch: Scratch::new(&Options::new().code_analysis(false)),
            wanted: 0..u64::MAX,
            sweep: Sweep::starting_at(0),
            entry: Entry::default(),
            found: Found::default(),
            functions_checked: 0,
            instructions_checked: 0,
        }
    }

    /// Whether to check CFI against the code, and replace the rows that are false. That is done unless
    /// the options turn code analysis off.
    #[must_use]
    pub fn verified(mut self, on: bool) -> Self {
        self.mode = if on { Mode::Checked } else { Mode::Unchecked };
        self.entry.begin(0..0);
        self
    }

    /// Gives the rows of the CFI alone, as they are written, and reads no code. That is many times as quick, for a
    /// profiler that converts every binary of a host. Code without CFI is then in no row, and false rows stay.
    #[must_use]
    pub fn cfi_only(mut self) -> Self {
        self.lookup = Lookup::new(&Options::new().code_analysis(false));
        self.mode = Mode::CfiOnly;
        self.entry.begin(0..0);
        self
    }

    /// Starts again, and gives only the rows of these module addresses. The first must be that of an
    /// instruction, with no state bits.
    #[must_use]
    pub fn within(mut self, module_addresses: Range<u64>) -> Self {
        self.sweep = Sweep::starting_at(module_addresses.start);
        self.wanted = module_addresses;
        self.found = Found::default();
        self.entry.begin(0..0);
        self
    }

    /// The rows that have not been given yet.
    pub fn rows(&mut self) -> impl Iterator<Item = TableRow> {
        iter::from_fn(|| self.next_row())
    }

    #[inline]
    fn next_row(&mut self) -> Option<TableRow> {
        loop {
            // A new row can take the last byte of the one before, and then join the one before that.
            if self.found.rows.len() < 3 {
                self.find_rows();
            }
            let mut row = self.found.rows.pop_front()?;
            row.range = overlap(&row.range, &self.wanted);
            if !row.range.is_empty() {
                return Some(row);
            }
        }
    }

    fn find_rows(&mut self) {
        /// So many are found at once.
        const BATCH: usize = 64;
        let Some(main) = self.handle.get(Part::Main).flatten() else {
            return;
        };
        let mut context = Context {
            handle: &self.handle,
            main,
            image: main.with_debug(self.handle.get(Part::Debug).flatten()),
            mode: self.mode,
            size: self.size,
            lookup: &mut self.lookup,
            scratch: &mut self.scratch,
            entry: &mut self.entry,
            found: &mut self.found,
        };
        if self.mode != Mode::CfiOnly && self.wanted.end == u64::MAX {
            context.image.functions().list_all();
        }
        while context.found.rows.len() < BATCH {
            // Padding waits for the row after it.
            let padding = context
                .found
                .padding
                .as_ref()
                .filter(|it| it.end == self.sweep.address());
            if padding.map_or(self.sweep.address(), |it| it.start) >= self.wanted.end {
                break;
            }
            self.sweep.advance(&mut context);
        }
    }
}

impl fmt::Debug for RuleTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuleTable")
            .field("wanted", &self.wanted)
            .finish_non_exhaustive()
    }
}

/// Where the function that starts at a module address ends, if its unwind entry, the next one or
/// the code shows that before `limit`. It is for symbols that have no size.
pub fn function_end(module: &Module, start: u64, limit: u64) -> u64 {
    let image = module.image();
    let (entry_end, next_entry) = match layout::coverage(image, start) {
        // Assembly may go on after its entry has ended, as `clone` does.
        Coverage::Function(entry) => match layout::coverage(image, entry.end) {
            Coverage::Function(_) => (entry.end, entry.end),
            Coverage::Gap(gap) => (entry.end, gap.end),
        },
        Coverage::Gap(gap) => (start, gap.end),
    };
    let limit = limit.min(next_entry);
    if entry_end >= limit {
        return limit;
    }
    #[cfg(feature = "analysis")]
    let by_code = crate::sources::code::linear::function_end(image, start..limit);
    #[cfg(not(feature = "analysis"))]
    let by_code = None::<u64>;
    by_code.map_or(limit, |end| end.max(entry_end).min(limit))
}
