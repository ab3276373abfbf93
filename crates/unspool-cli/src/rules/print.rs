//! Rows and disagreements as text or JSON, written as they come.

use std::io::{Result, Write};

use foldhash::HashMap;
use serde_json::{Value, json};
use unspool::{Action, Arch, Base, Disagreement, End, Formula, Method, TableRow};

use crate::text::printable;

/// The distinct rows whose text is kept. A large library has a few thousand.
const MAX_TEXTS: usize = 1 << 16;

/// All of a row but its range.
type Key = (Option<Method>, Option<End>, [Option<Formula>; 3]);

pub struct Printer<W> {
    out: W,
    is_json: bool,
    is_first: bool,
    texts: HashMap<Key, String>,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub functions: u64,
    pub instructions: u64,
    pub false_functions: u64,
    pub false_instructions: u64,
}

impl<W: Write> Printer<W> {
    pub fn new(out: W, is_json: bool) -> Self {
        Self {
            out,
            is_json,
            is_first: true,
            texts: HashMap::default(),
        }
    }

    pub fn begin(&mut self, arch: Arch, list: &str) -> Result<()> {
        if self.is_json {
            write!(self.out, "{{\"arch\":\"{}\",\"{list}\":[", arch.name())?;
        }
        Ok(())
    }

    /// Each item of a JSON list has a line of its own.
    fn begin_item(&mut self) -> Result<()> {
        let is_first = std::mem::take(&mut self.is_first);
        self.out.write_all(if is_first { b"\n" } else { b",\n" })
    }

    pub fn row(&mut self, row: &TableRow) -> Result<()> {
        let (start, end, is_json) = (row.range().start, row.range().end, self.is_json);
        if is_json {
            self.begin_item()?;
        }
        let [before, between, after] = match is_json {
            true => [r#"{"start":"0x"#, r#"","end":"0x"#, r#"","#],
            false => ["", "-", " "],
        };
        for (text, number) in [(before, start), (between, end)] {
            self.out.write_all(text.as_bytes())?;
            self.out.write_all(hex(number, &mut [0; 16]))?;
        }
        self.out.write_all(after.as_bytes())?;
        if self.texts.len() >= MAX_TEXTS {
            self.texts.clear();
        }
        let text = self.texts.entry(key(row)).or_insert_with(|| match is_json {
            true => as_json(row).to_string().split_off(1),
            false => format!("{:6} {row}\n", row.method().map_or("-", Method::name)),
        });
        self.out.write_all(text.as_bytes())
    }

    pub fn disagreement(
        &mut self,
        found: &Disagreement,
        name: Option<(String, u64)>,
    ) -> Result<()> {
        let address = found.address();
        let (name, offset) = name.map_or((None, address - found.function()), |(name, offset)| {
            (Some(name), offset)
        });
        if !self.is_json {
            let name = name.unwrap_or_else(|| format!("{:#x}", found.function()));
            return writeln!(
                self.out,
                "{address:x} {}+{offset:#x}: {found}",
                printable(name.as_bytes())
            );
        }
        self.begin_item()?;
        let item = json!({
            "address": format!("{address:#x}"),
            "function": name,
            "offset": offset,
            "cfi": found.by_table().to_string(),
            "code": found.by_code().map(|rule| rule.to_string()),
        });
        write!(self.out, "{item}")
    }

    pub fn end(&mut self, totals: Option<Totals>) -> Result<()> {
        match (totals, self.is_json) {
            (None, false) => {}
            (None, true) => writeln!(self.out, "\n]}}")?,
            (Some(it), false) => writeln!(
                self.out,
                "{} of {} instructions disagree, in {} of {} functions",
                it.false_instructions, it.instructions, it.false_functions, it.functions
            )?,
            (Some(it), true) => writeln!(
                self.out,
                "\n],\"functions_checked\":{},\"instructions_checked\":{}}}",
                it.functions, it.instructions
            )?,
        }
        self.out.flush()
    }
}

/// As `{:x}`, which would take half the time of a large table.
fn hex(number: u64, digits: &mut [u8; 16]) -> &[u8] {
    let count = (number | 1).ilog2() as usize / 4 + 1;
    for (index, digit) in digits[..count].iter_mut().rev().enumerate() {
        *digit = b"0123456789abcdef"[(number >> (4 * index)) as usize & 15];
    }
    &digits[..count]
}

fn key(row: &TableRow) -> Key {
    let (end, formulas) = match row.action() {
        Action::Step(it) => (
            None,
            [
                Some(it.cfa()),
                Some(it.return_address()),
                it.frame_pointer(),
            ],
        ),
        Action::End(end) => (Some(end), [None; 3]),
        _ => (None, [None; 3]),
    };
    (row.method(), end, formulas)
}

fn as_json(row: &TableRow) -> Value {
    let formula = |formula: Formula| {
        let base = match formula.base() {
            Base::Register(number) => json!(number),
            _ => json!("cfa"),
        };
        json!({"base": base, "offset": formula.offset(), "load": formula.is_loaded(), "addend": formula.addend()})
    };
    let method = row.method().map(Method::name);
    match row.action() {
        Action::Step(it) => json!({
            "action": "step",
            "method": method,
            "rule": it.to_string(),
            "cfa": formula(it.cfa()),
            "ra": formula(it.return_address()),
            "fp": it.frame_pointer().map(formula),
        }),
        Action::End(end) => json!({"action": "end", "method": method, "reason": end.name()}),
        _ => json!({"action": "full_walk", "method": method}),
    }
}
