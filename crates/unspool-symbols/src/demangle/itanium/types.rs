//! Types.

use super::{Reader, words};

/// How a printed type takes a `*`, a `&` or a qualifier.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    kind: Kind,
    /// How many bytes follow the place where they go, as `)(int)` does in `void (*)(int)`.
    tail: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    Const,
    Function,
    Array,
    Reference,
    RvalueReference,
    /// No type, but the name of a module.
    Module,
}

impl Shape {
    pub const PLAIN: Self = Self {
        kind: Kind::Plain,
        tail: 0,
    };
    pub const MODULE: Self = Self {
        kind: Kind::Module,
        tail: 0,
    };

    /// Whether all of it comes before the name that it declares.
    pub fn is_whole(&self) -> bool {
        self.tail == 0
    }
}

impl Reader<'_> {
    pub(super) fn read_type(&mut self) -> Option<Shape> {
        self.nested(|reader| {
            if let Some((length, name)) = words::builtin(reader.rest.as_bytes()) {
                reader.take(length)?;
                reader.out.push_str(name);
                return Some(Shape::PLAIN);
            }
            let (start, source) = (reader.out.len(), reader.rest);
            let outer = std::mem::take(&mut reader.is_dependent);
            let mut is_new = !reader.is_at_substitution();
            let mut shape = if is_new {
                reader.compound_type()?
            } else {
                reader.substitution()?
            };
            // A substitution or a parameter can be a template.
            if (!is_new || source.starts_with('T')) && reader.peek() == b'I' {
                if is_new {
                    reader.add_substitution(start, shape, None);
                }
                reader.template_arguments(false)?;
                (shape, is_new) = (Shape::PLAIN, true);
            }
            if is_new {
                let source = &source[..source.len() - reader.rest.len()];
                reader.add_substitution(start, shape, reader.is_dependent.then_some(source));
            }
            reader.is_dependent |= outer;
            Some(shape)
        })
    }

    pub(super) fn compound_type(&mut self) -> Option<Shape> {
        let start = self.out.len();
        match self.peek() {
            b'P' | b'R' | b'O' => {
                let (code, inner) = (self.take(1)?, self.read_type()?);
                // A reference to a reference is one reference.
                Some(match (code, inner.kind) {
                    ("P", _) => self.declare(inner, "*", Kind::Plain),
                    (_, Kind::Reference) | ("O", Kind::RvalueReference) => inner,
                    (_, Kind::RvalueReference) => {
                        self.out.remove(self.out.len() - inner.tail - 1);
                        Shape {
                            kind: Kind::Reference,
                            ..inner
                        }
                    }
                    ("R", _) => self.declare(inner, "&", Kind::Reference),
                    _ => self.declare(inner, "&&", Kind::RvalueReference),
                })
            }
            b'r' | b'V' | b'K' => {
                let codes = self.take_while(|byte| b"rVK".contains(byte));
                if self.peek() == b'F' || self.rest.starts_with("Do") {
                    return self.function_type(codes);
                }
                let inner = self.read_type()?;
                match inner.kind {
                    Kind::Const if codes == "K" => Some(inner),
                    Kind::Function => None,
                    Kind::Array => {
                        self.out
                            .insert_str(self.out.len() - inner.tail - 1, &words::qualifiers(codes));
                        Some(inner)
                    }
                    _ => Some(self.declare(
                        inner,
                        &words::qualifiers(codes),
                        if codes == "K" {
                            Kind::Const
                        } else {
                            Kind::Plain
                        },
                    )),
                }
            }
            b'F' => self.function_type(""),
            b'D' if self.rest.starts_with("Do") => self.function_type(""),
            b'D' => self.extended_type().map(|()| Shape::PLAIN),
            b'C' => {
                self.take(1)?;
                self.enclosed("", Self::read_type, " _Complex")
                    .map(|()| Shape::PLAIN)
            }
            // A vendor's own type, such as an SVE vector.
            b'u' => {
                self.take(1)?;
                let name = self.source_name()?;
                self.out.push_str(name);
                (self.peek() != b'I').then_some(Shape::PLAIN)
            }
            b'A' => {
                self.take(1)?;
                match self.peek() {
                    b'0'..=b'9' | b'_' => {
                        let digits = self.take_while(u8::is_ascii_digit);
                        self.out.push_str(digits);
                    }
                    _ => drop(self.expression()?),
                }
                let length = self.out.split_off(start);
                self.expect("_")?;
                self.read_type().filter(Shape::is_whole)?;
                self.out.extend([" [", &length, "]"]);
                Some(Shape {
                    kind: Kind::Array,
                    tail: length.len() + 2,
                })
            }
            b'M' => {
                self.take(1)?;
                self.read_type()?;
                let class = self.out.split_off(start);
                let member = self.read_type()?;
                let space = if matches!(member.kind, Kind::Function | Kind::Array) {
                    ""
                } else {
                    " "
                };
                Some(self.declare(member, &format!("{space}{class}::*"), Kind::Plain))
            }
            b'T' => self.template_parameter(),
            b'N' | b'Z' | b'S' | b'W' | b'0'..=b'9' => self.name(false).map(|_| Shape::PLAIN),
            _ => None,
        }
    }

    fn extended_type(&mut self) -> Option<()> {
        match self.take(2)? {
            "Dp" => self.expansion(|reader| reader.read_type().map(drop)),
            "Dt" | "DT" => {
                self.enclosed("decltype (", Self::expression, ")")?;
                self.expect("E")
            }
            "Dv" => {
                let length = self.take_while(u8::is_ascii_digit);
                self.expect("_")?;
                self.enclosed("", Self::read_type, &format!(" __vector({length})"))
            }
            code @ ("DB" | "DU") => {
                let bits = self.take_while(u8::is_ascii_digit);
                let sign = if code == "DU" { "unsigned " } else { "" };
                self.out.extend([sign, "_BitInt(", bits, ")"]);
                self.expect("_")
            }
            _ => None,
        }
    }

    fn declare(&mut self, inner: Shape, text: &str, kind: Kind) -> Shape {
        let at = self.out.len() - inner.tail;
        let (open, close) = match inner.kind {
            Kind::Function => ("(", ")"),
            Kind::Array => ("(", ") "),
            _ => ("", ""),
        };
        [close, text, open]
            .iter()
            .for_each(|piece| self.out.insert_str(at, piece));
        Shape {
            kind,
            tail: inner.tail + close.len(),
        }
    }

    fn function_type(&mut self, qualifiers: &str) -> Option<Shape> {
        let exceptions = if self.eat("Do") { " noexcept" } else { "" };
        self.expect("F")?;
        self.read_type().filter(Shape::is_whole)?;
        self.out.push(' ');
        let at = self.out.len();
        self.parameters()?;
        let reference = self.take_while(|byte| b"RO".contains(byte));
        self.expect("E")?;
        self.out.push_str(exceptions);
        self.out
            .extend([qualifiers, reference].map(words::qualifiers));
        Some(Shape {
            kind: Kind::Function,
            tail: self.out.len() - at,
        })
    }

    pub(super) fn parameters(&mut self) -> Option<()> {
        self.eat("v");
        self.enclosed(
            "(",
            |reader| reader.list(|it| it.read_type().map(drop)),
            ")",
        )
    }
}
