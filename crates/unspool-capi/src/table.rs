//! A module's whole table of rules, for an unwinder that runs elsewhere, such as in eBPF.

use unspool::{Action, Base, Formula, RuleTable, TableRow};

use crate::boundary::{create, destroy, failure, guard, required};
use crate::options::settings;
use crate::trace::{end_number, method_number};
use crate::{unspool_module, unspool_options, unspool_status};

/// The rows of a module that have not been read yet.
#[derive(Debug)]
pub struct unspool_table(Option<RuleTable>);

/// What an unwinder is to do at the addresses of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub enum unspool_action {
    /// Only `unspool_unwind` can go on from here. Treat a value that you do not know likewise.
    UNSPOOL_ACTION_FULL_WALK = 0,
    /// Go to the caller that the row's formulas give.
    UNSPOOL_ACTION_STEP = 1,
    /// Stop, for the reason in the row's `end`.
    UNSPOOL_ACTION_END = 2,
}

/// What a formula starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub enum unspool_base {
    /// Nothing: the value is lost.
    UNSPOOL_BASE_NONE = 0,
    /// The value of the row's `cfa`.
    UNSPOOL_BASE_CFA = 1,
    /// A register, as it is in the frame being left.
    UNSPOOL_BASE_REGISTER = 2,
}

/// `base + offset` or, if it is loaded, `*(base + offset) + addend`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct unspool_formula {
    /// An `unspool_base`.
    pub base: u8,
    /// Whether a word is read.
    pub is_loaded: bool,
    /// The DWARF number of the register, if that is the base.
    pub number: u16,
    /// What is added to the base.
    pub offset: i32,
    /// What is added to the word that was read.
    pub addend: i32,
}

/// What holds over a range of module addresses. Look a sampled pc up as it is, and a return address
/// minus one.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct unspool_row {
    /// The first module address.
    pub start: u64,
    /// The module address after the last.
    pub limit: u64,
    /// The caller's sp.
    pub cfa: unspool_formula,
    /// The caller's pc. It may have a signature on aarch64, and the Thumb bit on ARM.
    pub return_address: unspool_formula,
    /// The caller's frame pointer.
    pub frame_pointer: unspool_formula,
    /// An `unspool_action`.
    pub action: u8,
    /// An `unspool_end`, if the action is to stop.
    pub end: u8,
    /// The `unspool_method` that the row rests on. Zero if there is none.
    pub method: u8,
    /// The DWARF number of the register that counts as the frame pointer, if the action is to step.
    pub frame_pointer_number: u8,
}

/// Starts on the table of a module: its rows by rising address, with equal neighbours merged. Code
/// without CFI has rows too. The module may be freed first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_table_new(
    module: *const unspool_module,
    options: *const unspool_options,
    out: *mut *mut unspool_table,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            let handle = required(module.as_ref(), "module")?.handle.clone();
            Ok(unspool_table(Some(RuleTable::new(
                handle,
                &settings(options)?.0,
            ))))
        })
    }
}

/// Says whether to check CFI against the code, and replace the rows that are false, as is done by
/// default. It holds for the rows not yet worked out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_table_verify(
    table: *mut unspool_table,
    on: bool,
) -> unspool_status {
    guard(|| {
        // SAFETY: the header's rules.
        let table = required(unsafe { table.as_mut() }, "table")?;
        table.0 = table.0.take().map(|rows| rows.verified(on));
        Ok(())
    })
}

/// Has the table give the rows of the CFI alone, as they are written. It reads no code, and is many
/// times as quick. Code without CFI is then in no row, and false rows stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_table_cfi_only(table: *mut unspool_table) -> unspool_status {
    guard(|| {
        // SAFETY: the header's rules.
        let table = required(unsafe { table.as_mut() }, "table")?;
        table.0 = table.0.take().map(RuleTable::cfi_only);
        Ok(())
    })
}

/// Works out the next rows, up to `capacity`, and stores how many in `count`. That is less than
/// `capacity` only at the end of the table. `row_size` is `sizeof(unspool_row)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_table_read(
    table: *mut unspool_table,
    rows: *mut unspool_row,
    row_size: usize,
    capacity: usize,
    count: *mut usize,
) -> unspool_status {
    guard(|| {
        // SAFETY: the header's rules.
        let (table, count) = unsafe { (table.as_mut(), count.as_mut()) };
        let (table, count) = (required(table, "table")?, required(count, "count")?);
        *count = 0;
        required((!rows.is_null()).then_some(()), "rows")?;
        if row_size < size_of::<unspool_row>() {
            let message = "`row_size` is not sizeof(unspool_row)";
            return Err(failure(unspool_status::UNSPOOL_ERROR_ARGUMENT, message));
        }
        for row in table.0.iter_mut().flat_map(RuleTable::rows).take(capacity) {
            // SAFETY: the caller gives room for `capacity` rows of `row_size` bytes, each of which
            // begins as this version's does.
            unsafe {
                let place = rows.byte_add(*count * row_size);
                place.cast::<u8>().write_bytes(0, row_size);
                place.write_unaligned(row_of(&row));
            }
            *count += 1;
        }
        Ok(())
    })
}

/// Frees a table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_table_free(table: *mut unspool_table) {
    // SAFETY: the header's rules.
    unsafe { destroy(table) }
}

fn row_of(row: &TableRow) -> unspool_row {
    let mut out = unspool_row {
        start: row.range().start,
        limit: row.range().end,
        method: row.method().map_or(0, method_number),
        ..unspool_row::default()
    };
    match row.action() {
        Action::Step(formulas) => {
            out.action = unspool_action::UNSPOOL_ACTION_STEP as u8;
            out.cfa = formula_of(formulas.cfa());
            out.return_address = formula_of(formulas.return_address());
            out.frame_pointer = formulas.frame_pointer().map(formula_of).unwrap_or_default();
            out.frame_pointer_number = formulas.frame_pointer_number() as u8;
        }
        Action::End(end) => {
            (out.action, out.end) = (unspool_action::UNSPOOL_ACTION_END as u8, end_number(end));
        }
        _ => {}
    }
    out
}

fn formula_of(formula: Formula) -> unspool_formula {
    let (base, number) = match formula.base() {
        Base::Cfa => (unspool_base::UNSPOOL_BASE_CFA, 0),
        Base::Register(number) => (unspool_base::UNSPOOL_BASE_REGISTER, number),
        _ => (unspool_base::UNSPOOL_BASE_NONE, 0),
    };
    unspool_formula {
        base: base as u8,
        is_loaded: formula.is_loaded(),
        number,
        offset: formula.offset(),
        addend: formula.addend(),
    }
}
