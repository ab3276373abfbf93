//! Types and template arguments.

use super::{Part, Reader, words};

/// How a printed type takes a `*`, a `&` or a qualifier.
#[derive(Clone, Copy)]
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
}

impl Shape {
    pub const PLAIN: Self = Self {
        kind: Kind::Plain,
        tail: 0,
    };
}

impl Reader<'_> {
    pub(super) fn read_type(&mut self) -> Option<Shape> {
        self.nested(|reader| {
            if let Some((length, name)) = words::builtin(reader.rest.as_bytes()) {
                reader.take(length)?;
                reader.out.push_str(name);
                return Some(Shape::PLAIN);
            }
            let start = reader.out.len();
            let is_substitution = reader.peek() == b'S' && !reader.rest.starts_with("St");
            let mut shape = if is_substitution {
                reader.substitution()?
            } else {
                reader.compound_type()?
            };
            if is_substitution && reader.peek() == b'I' {
                reader.template_arguments(false)?;
                shape = Shape::PLAIN;
            } else if is_substitution {
                return Some(shape);
            }
            reader.add_substitution(start, shape);
            Some(shape)
        })
    }

    fn compound_type(&mut self) -> Option<Shape> {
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
                if self.peek() == b'F' {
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
            b'A' => {
                self.take(1)?;
                let length = self.take_while(u8::is_ascii_digit);
                self.expect("_")?;
                self.read_type().filter(|element| element.tail == 0)?;
                self.out.extend([" [", length, "]"]);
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
            b'T' => self.template_parameter().filter(|_| self.peek() != b'I'),
            b'N' | b'Z' | b'S' | b'0'..=b'9' => self.name(false).map(|_| Shape::PLAIN),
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
        self.expect("F")?;
        self.read_type().filter(|result| result.tail == 0)?;
        self.out.push(' ');
        let at = self.out.len();
        self.parameters()?;
        self.expect("E")?;
        self.out.push_str(&words::qualifiers(qualifiers));
        Some(Shape {
            kind: Kind::Function,
            tail: self.out.len() - at,
        })
    }

    pub(super) fn parameters(&mut self) -> Option<()> {
        self.out.push('(');
        let mut separator = "";
        if !self.eat("v") {
            while !matches!(self.peek(), 0 | b'E' | b'.') {
                self.out.push_str(std::mem::replace(&mut separator, ", "));
                self.read_type()?;
            }
        }
        self.out.push(')');
        Some(())
    }

    pub(super) fn template_parameter(&mut self) -> Option<Shape> {
        self.expect("T")?;
        let index = self.index(10)?;
        if self.in_lambda {
            self.out.push_str(&format!("auto:{}", index + 1));
            return Some(Shape::PLAIN);
        }
        let argument = self.arguments.get(index)?.clone()?;
        Some(self.repeat(&argument))
    }

    /// With `keep`, it returns each argument for the template parameters that follow.
    pub(super) fn template_arguments(&mut self, keep: bool) -> Option<Vec<Option<Part>>> {
        let class = self.class;
        self.expect("I")?;
        self.out
            .push_str(if self.out.ends_with('<') { " <" } else { "<" });
        let mut kept = Vec::new();
        let ends_in_comma = self.argument_list(keep.then_some(&mut kept))?;
        self.out
            .push_str(if self.out.ends_with('>') && !ends_in_comma {
                " >"
            } else {
                ">"
            });
        self.class = class;
        Some(kept)
    }

    /// Says whether it took back the comma before an empty pack. libiberty then closes with `>>`.
    fn argument_list(&mut self, mut kept: Option<&mut Vec<Option<Part>>>) -> Option<bool> {
        let (mut separator, mut end, mut ends_in_comma) = ("", self.out.len(), false);
        while !self.eat("E") {
            self.out.push_str(std::mem::replace(&mut separator, ", "));
            let start = self.out.len();
            ends_in_comma = false;
            let shape = if self.eat("J") || self.eat("I") {
                ends_in_comma = self.nested(|reader| reader.argument_list(None))?;
                None
            } else if self.eat("L_Z") {
                self.nested(|reader| reader.encoding(true))?;
                self.expect("E").map(|()| Some(Shape::PLAIN))?
            } else if self.eat("XadL_Z") {
                Some(self.nested(Self::address_of)?)
            } else if self.eat("L") {
                Some(self.nested(Self::literal)?)
            } else {
                Some(self.read_type()?)
            };
            if let Some(kept) = &mut kept {
                kept.push(shape.map(|shape| self.save(start, shape)));
            }
            end = if self.out.len() > start {
                self.out.len()
            } else {
                end
            };
        }
        ends_in_comma |= self.out.len() > end;
        self.out.truncate(end);
        Some(ends_in_comma)
    }

    /// libiberty shows the parameters of a function unless its name has a scope and no more.
    fn address_of(&mut self) -> Option<Shape> {
        self.out.push('&');
        let (start, has_scope) = (
            self.out.len(),
            self.peek() == b'N' || self.rest.starts_with("St"),
        );
        let signature = self
            .name(false)
            .filter(|signature| signature.arguments.is_none())?;
        if self.peek() != b'E' {
            let name_end = self.out.len();
            self.parameters()?;
            if has_scope && signature.qualifiers.is_empty() {
                self.out.truncate(name_end);
            } else {
                self.out.insert(start, '(');
                self.out
                    .extend([&words::qualifiers(signature.qualifiers), ")"]);
            }
        }
        self.expect("EE").map(|()| Shape::PLAIN)
    }

    fn literal(&mut self) -> Option<Shape> {
        if self.eat("b0") {
            self.out.push_str("false");
        } else if self.eat("b1") {
            self.out.push_str("true");
        } else {
            let suffix = words::literal_suffix(self.peek());
            if suffix.is_some() {
                self.take(1)?;
            } else {
                self.out.push('(');
                self.read_type()?;
                self.out.push(')');
            }
            let sign = if self.eat("n") { "-" } else { "" };
            let digits =
                Some(self.take_while(u8::is_ascii_digit)).filter(|digits| !digits.is_empty())?;
            self.out.extend([sign, digits, suffix.unwrap_or_default()]);
        }
        self.expect("E").map(|()| Shape::PLAIN)
    }
}
