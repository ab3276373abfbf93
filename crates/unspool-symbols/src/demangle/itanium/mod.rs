//! C++ names (Itanium C++ ABI, section 5.1), spelled as libiberty and so perf spell them.
//!
//! cpp_demangle spells literals, empty packs and lambdas otherwise, lacks much of C++20, and builds
//! a tree of the whole name, parameters included. This prints as it reads and stops where the
//! parameters begin. What it gives up on, such as a function that returns an array, is left to
//! cpp_demangle. docs/names.md has the comparison.

mod expressions;
mod names;
mod templates;
mod types;
mod words;

use std::ops::Range;

use self::templates::Expansion;
use self::types::Shape;

/// How deeply types and names may nest.
const MAX_NESTING: usize = 128;
/// The types and names that are read for one symbol, counting those that are read again.
const MAX_STEPS: usize = 1 << 18;
/// The text of all the parts that a name may refer back to.
const MAX_SAVED: usize = 16 * super::MAX_DEMANGLED;

pub(super) fn demangle(mangled: &str) -> Option<String> {
    let rest = mangled.strip_prefix("_Z")?;
    let mut reader = Reader {
        rest,
        out: String::with_capacity(2 * rest.len()),
        ..Reader::default()
    };
    reader.encoding(false)?;
    Some(reader.out)
}

#[derive(Default)]
struct Reader<'a> {
    rest: &'a str,
    out: String,
    saved: String,
    substitutions: Vec<Part<'a>>,
    /// The template arguments of the function being read.
    arguments: Vec<Argument<'a>>,
    /// What a constructor would be called.
    class: &'a str,
    nesting: usize,
    steps: usize,
    /// In a lambda's signature, what the names of its declared template parameters begin with.
    lambda: Option<Vec<&'static str>>,
    expansion: Option<Expansion>,
    /// Whether the type being read has referred to a template parameter.
    is_dependent: bool,
    /// Whether what is being read has been read before, and so adds no substitutions.
    is_rereading: bool,
    /// Whether what is being read will not be shown.
    is_skipping: bool,
}

/// Text in [`Reader::saved`].
#[derive(Clone)]
struct Part<'a> {
    text: Range<usize>,
    shape: Shape,
    /// The mangling of a type that refers to template parameters. Compilers use it again for other
    /// arguments, so it is read anew each time.
    source: Option<&'a str>,
}

enum Argument<'a> {
    One(Part<'a>),
    Pack(Vec<Part<'a>>),
}

impl<'a> Reader<'a> {
    fn peek(&self) -> u8 {
        self.rest.bytes().next().unwrap_or(0)
    }

    fn eat(&mut self, code: &str) -> bool {
        self.rest
            .strip_prefix(code)
            .map(|rest| self.rest = rest)
            .is_some()
    }

    fn expect(&mut self, code: &str) -> Option<()> {
        self.eat(code).then_some(())
    }

    fn take(&mut self, length: usize) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_at_checked(length)?;
        Some(taken)
    }

    fn take_while(&mut self, test: impl Fn(&u8) -> bool) -> &'a str {
        self.take(self.rest.bytes().take_while(test).count())
            .unwrap_or_default()
    }

    /// `_` is 0, and a number before it counts from 1.
    fn index(&mut self, radix: u32) -> Option<usize> {
        let digits = self.take_while(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase());
        self.expect("_")?;
        if digits.is_empty() {
            Some(0)
        } else {
            Some(usize::from(u16::from_str_radix(digits, radix).ok()?) + 1)
        }
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.nesting += 1;
        self.steps += 1;
        let fits = self.nesting <= MAX_NESTING
            && self.steps <= MAX_STEPS
            && self.out.len() <= super::MAX_DEMANGLED
            && self.saved.len() <= MAX_SAVED;
        let result = if fits { read(self) } else { None };
        self.nesting -= 1;
        result
    }

    fn enclosed<T>(
        &mut self,
        open: &str,
        read: impl FnOnce(&mut Self) -> Option<T>,
        close: &str,
    ) -> Option<()> {
        self.out.push_str(open);
        read(self)?;
        self.out.push_str(close);
        Some(())
    }

    /// Reads something that is not shown, but that later substitutions may refer to.
    fn skip<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<()> {
        let (start, outer) = (
            self.out.len(),
            std::mem::replace(&mut self.is_skipping, true),
        );
        read(self)?;
        self.is_skipping = outer;
        self.out.truncate(start);
        Some(())
    }

    fn read_again<T>(&mut self, source: &'a str, read: fn(&mut Self) -> Option<T>) -> Option<T> {
        let outer = (self.rest, self.is_rereading);
        (self.rest, self.is_rereading) = (source, true);
        let result = read(self);
        (self.rest, self.is_rereading) = outer;
        result
    }

    /// Reads items with commas between them, up to the end of their list. Says whether it took
    /// back a last comma, which only empty packs followed.
    fn list(&mut self, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<bool> {
        let (mut separator, mut end) = ("", self.out.len());
        let is_end = |rest: &[u8]| matches!(rest, [] | [b'E' | b'Q', ..] | [b'R' | b'O', b'E', ..]);
        while !is_end(self.rest.as_bytes()) {
            self.out.push_str(std::mem::replace(&mut separator, ", "));
            let start = self.out.len();
            item(self)?;
            if self.out.len() > start {
                end = self.out.len();
            }
        }
        let took_comma = self.out.len() > end;
        self.out.truncate(end);
        Some(took_comma)
    }

    fn save(&mut self, start: usize, shape: Shape) -> Part<'a> {
        let at = self.saved.len();
        self.saved.push_str(&self.out[start..]);
        Part {
            text: at..self.saved.len(),
            shape,
            source: None,
        }
    }

    fn add_substitution(&mut self, start: usize, shape: Shape, source: Option<&'a str>) {
        if !self.is_rereading {
            let part = self.save(start, shape);
            self.substitutions.push(Part { source, ..part });
        }
    }

    fn repeat(&mut self, part: &Part<'a>) -> Shape {
        self.out.push_str(&self.saved[part.text.clone()]);
        part.shape
    }
}
