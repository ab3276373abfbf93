//! C++ names (Itanium C++ ABI, section 5.1), spelled as libiberty and so perf spell them.
//!
//! cpp_demangle spells literals, empty packs and lambdas otherwise, and builds a tree of the whole
//! name, parameters included. This prints as it reads and stops where the parameters begin. It gives
//! up on expressions and pack expansions, which are left to cpp_demangle.

mod types;
mod words;

use std::ops::Range;

use self::types::Shape;

/// How deeply types and names may nest.
const MAX_NESTING: usize = 128;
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
    substitutions: Vec<Part>,
    /// The template arguments of the function being read. A pack has no single text.
    arguments: Vec<Option<Part>>,
    /// What a constructor would be called.
    class: &'a str,
    nesting: usize,
    in_lambda: bool,
}

/// Text in [`Reader::saved`].
#[derive(Clone)]
struct Part {
    text: Range<usize>,
    shape: Shape,
}

/// What a function's name says of the types that follow it.
#[derive(Default)]
struct Signature<'a> {
    has_return_type: bool,
    qualifiers: &'a str,
    arguments: Option<Vec<Option<Part>>>,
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
        let fits = self.nesting <= MAX_NESTING
            && self.out.len() <= super::MAX_DEMANGLED
            && self.saved.len() <= MAX_SAVED;
        let result = if fits { read(self) } else { None };
        self.nesting -= 1;
        result
    }

    fn save(&mut self, start: usize, shape: Shape) -> Part {
        let at = self.saved.len();
        self.saved.push_str(&self.out[start..]);
        Part {
            text: at..self.saved.len(),
            shape,
        }
    }

    fn add_substitution(&mut self, start: usize, shape: Shape) {
        let part = self.save(start, shape);
        self.substitutions.push(part);
    }

    fn repeat(&mut self, part: &Part) -> Shape {
        self.out.push_str(&self.saved[part.text.clone()]);
        part.shape
    }

    /// A function or a variable. Only one inside another name shows its parameters.
    fn encoding(&mut self, has_parameters: bool) -> Option<()> {
        if let Some(&(code, text)) = words::SPECIAL
            .iter()
            .find(|(code, _)| self.rest.starts_with(code))
        {
            self.eat(code);
            self.out.push_str(text);
            for _ in 0..usize::from(code == "Th") + 2 * usize::from(code == "Tv") {
                self.take_while(|&byte| byte.is_ascii_digit() || byte == b'n');
                self.expect("_")?;
            }
            // A thunk shows the return type of a template, which a local name leaves out.
            let is_template = self.nested(Self::function)?;
            return (!is_template).then_some(());
        }
        if has_parameters {
            self.function().map(drop)
        } else {
            self.name(false).map(drop)
        }
    }

    /// Says whether a return type was left out.
    fn function(&mut self) -> Option<bool> {
        let signature = self.name(true)?;
        if matches!(self.peek(), 0 | b'E' | b'.') {
            return Some(false);
        }
        let outer = signature
            .arguments
            .map(|own| std::mem::replace(&mut self.arguments, own));
        if signature.has_return_type {
            let start = self.out.len();
            self.read_type()?;
            self.out.truncate(start);
        }
        self.parameters()?;
        self.out.push_str(&words::qualifiers(signature.qualifiers));
        self.arguments = outer.unwrap_or_else(|| std::mem::take(&mut self.arguments));
        Some(signature.has_return_type)
    }

    fn name(&mut self, keeps_arguments: bool) -> Option<Signature<'a>> {
        if self.eat("Z") {
            return self.nested(|reader| reader.local_name(keeps_arguments));
        }
        let start = self.out.len();
        let mut signature = Signature::default();
        let is_nested = self.eat("N");
        if is_nested {
            signature.qualifiers = self.take_while(|byte| b"rVKRO".contains(byte));
        }
        let mut is_structor = false;
        loop {
            let (is_first, code) = (self.out.len() == start, self.peek());
            let is_substitution = is_first && code == b'S' && !self.rest.starts_with("St");
            signature.arguments = None;
            match code {
                b'I' if !is_first => {
                    signature.arguments = Some(self.template_arguments(keeps_arguments)?)
                }
                b'T' if is_first => drop(self.template_parameter()?),
                _ if is_substitution => drop(self.substitution()?),
                _ => {
                    let scope = if !is_first {
                        "::"
                    } else if self.eat("St") {
                        "std::"
                    } else {
                        ""
                    };
                    self.out.push_str(scope);
                    is_structor = self.unqualified_name()?;
                }
            }
            if if is_nested {
                self.eat("E")
            } else {
                code == b'I' || self.peek() != b'I'
            } {
                signature.has_return_type = code == b'I' && !is_structor;
                return Some(signature);
            }
            if !is_substitution {
                self.add_substitution(start, Shape::PLAIN);
            }
            // It marks the initializer of a member, which a lambda is scoped by.
            self.eat("M");
            self.nested(|_| Some(()))?;
        }
    }

    fn local_name(&mut self, keeps_arguments: bool) -> Option<Signature<'a>> {
        self.encoding(true)?;
        self.expect("E")?;
        self.out.push_str("::");
        let signature = self.name(keeps_arguments)?;
        self.discriminator()?;
        Some(signature)
    }

    fn discriminator(&mut self) -> Option<()> {
        if self.eat("__") {
            self.index(10)?;
        } else if self.eat("_") {
            self.take_while(u8::is_ascii_digit);
        }
        Some(())
    }

    /// Says whether it is a constructor, a destructor or a conversion, which have no return type.
    fn unqualified_name(&mut self) -> Option<bool> {
        let is_internal = self.eat("L");
        let mut is_structor = false;
        if self.peek().is_ascii_digit() {
            self.class = self.source_name()?;
            self.out.push_str(self.class);
        } else {
            match self.take(2)? {
                code @ ("C1" | "C2" | "C3" | "C4" | "C5" | "D0" | "D1" | "D2" | "D4" | "D5") => {
                    self.out
                        .extend([if code.starts_with('D') { "~" } else { "" }, self.class]);
                    is_structor = true;
                }
                "cv" => {
                    self.out.push_str("operator ");
                    self.read_type()?;
                    is_structor = true;
                }
                "Ul" => {
                    self.out.push_str("{lambda");
                    let outer = std::mem::replace(&mut self.in_lambda, true);
                    self.parameters()?;
                    self.in_lambda = outer;
                    self.expect("E")?;
                    let number = self.index(10)? + 1;
                    self.out.push_str(&format!("#{number}}}"));
                }
                code => self.out.extend(["operator", words::operator(code)?]),
            }
        }
        if is_internal {
            self.discriminator()?;
        }
        while self.eat("B") {
            let tag = self.source_name()?;
            self.out.extend(["[abi:", tag, "]"]);
        }
        Some(is_structor)
    }

    fn source_name(&mut self) -> Option<&'a str> {
        let length = self
            .take_while(u8::is_ascii_digit)
            .parse()
            .ok()
            .filter(|&length| length > 0)?;
        let name = self.take(length)?;
        Some(if name.starts_with("_GLOBAL__N") {
            "(anonymous namespace)"
        } else {
            name
        })
    }

    fn substitution(&mut self) -> Option<Shape> {
        self.expect("S")?;
        if self.peek().is_ascii_lowercase() {
            let (short, full, class) = words::standard(self.take(1)?)?;
            self.out.push_str(if matches!(self.peek(), b'C' | b'D') {
                full
            } else {
                short
            });
            self.class = class;
            return Some(Shape::PLAIN);
        }
        let index = self.index(36)?;
        let part = self.substitutions.get(index)?.clone();
        Some(self.repeat(&part))
    }
}
