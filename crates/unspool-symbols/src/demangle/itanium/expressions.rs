//! Expressions, which occur in template arguments, `decltype` and constraints.

use super::{Argument, Reader, words};

impl Reader<'_> {
    /// Says whether it needs no parentheses as an operand.
    pub(super) fn expression(&mut self) -> Option<bool> {
        self.nested(|reader| match reader.rest.as_bytes() {
            [b'L', ..] => reader.literal(),
            [b'T', ..] => reader.template_parameter().map(|_| false),
            [b'0'..=b'9', ..] | [b'o', b'n', ..] => reader.unresolved_name(),
            _ => {
                let code = reader.take(2)?;
                reader.operation(code)
            }
        })
    }

    fn operation(&mut self, code: &str) -> Option<bool> {
        match code {
            "sr" => return self.scoped_name(),
            "ad" if self.eat("L_Z") => self.address_of()?,
            "fp" => {
                self.take_while(|byte| b"rVK".contains(byte));
                let number = self.index(10)? + 1;
                self.out.push_str(&format!("{{parm#{number}}}"));
                return Some(true);
            }
            "il" | "tl" => {
                if code == "tl" {
                    self.read_type()?;
                }
                return self.expressions("{", "}").map(|()| true);
            }
            "di" => {
                let member = self.source_name()?;
                self.out.extend([".", member, "="]);
                self.operand()?;
            }
            "cl" => {
                self.operand()?;
                self.expressions("(", ")")?;
            }
            "cv" => {
                self.enclosed("(", Self::read_type, ")")?;
                match self.eat("_") {
                    true => self.expressions("(", ")")?,
                    false => self.operand()?,
                }
            }
            "sc" | "dc" | "rc" | "cc" => {
                self.enclosed(words::cast(code), Self::read_type, ">")?;
                self.enclosed("(", Self::expression, ")")?;
            }
            "st" => self.enclosed("sizeof (", Self::read_type, ")")?,
            "at" => self.enclosed("alignof (", Self::read_type, ")")?,
            "nx" => self.enclosed("noexcept(", Self::expression, ")")?,
            "sz" => self.enclosed("sizeof ", Self::operand, "")?,
            "sZ" => {
                self.expect("T")?;
                let index = self.index(10)?;
                let Argument::Pack(elements) = self.arguments.get(index)? else {
                    return None;
                };
                self.out.push_str(&elements.len().to_string());
            }
            "sp" => self.expansion(|reader| reader.expression().map(drop))?,
            "ix" => {
                self.operand()?;
                self.enclosed("[", Self::expression, "]")?;
            }
            "qu" => {
                self.operand()?;
                self.enclosed("?", Self::operand, " : ")?;
                self.operand()?;
            }
            "ps" | "ng" | "ad" | "de" | "co" | "nt" => {
                self.enclosed(words::operator(code)?, Self::operand, "")?;
            }
            "pp" | "mm" if self.eat("_") => {
                self.enclosed(words::operator(code)?, Self::operand, "")?
            }
            "pp" | "mm" => self.enclosed("", Self::operand, words::operator(code)?)?,
            _ => {
                let operator = if code == "dt" {
                    "."
                } else {
                    words::operator(code)?
                };
                // A bare `>` would close the template's arguments.
                let (open, close) = if code == "gt" { ("(", ")") } else { ("", "") };
                // `new` and `delete` have forms of their own.
                (!operator.starts_with(' ')).then_some(())?;
                self.enclosed(open, Self::operand, operator)?;
                self.enclosed("", Self::operand, close)?;
            }
        }
        Some(false)
    }

    fn operand(&mut self) -> Option<()> {
        let start = self.out.len();
        if !self.expression()? {
            self.out.insert(start, '(');
            self.out.push(')');
        }
        Some(())
    }

    fn expressions(&mut self, open: &str, close: &str) -> Option<()> {
        let read = |reader: &mut Self| reader.list(|reader| reader.expression().map(drop));
        self.enclosed(open, read, close)?;
        self.expect("E")
    }

    /// A constraint says nothing of which function this is, so it is not shown. It may refer to the
    /// parameters of enclosing templates, whose arguments are not at hand.
    pub(super) fn skip_constraint(&mut self) -> Option<()> {
        if self.eat("Q") {
            self.skip(Self::expression)?;
        }
        Some(())
    }

    /// `a::b::name`. GCC before version 11 wrote one scope as a type, with no `E` after it.
    fn scoped_name(&mut self) -> Option<bool> {
        let before = (self.rest, self.out.len(), self.substitutions.len());
        let mut with_scopes = || {
            while self.peek().is_ascii_digit() {
                self.enclosed("", Self::unresolved_name, "::")?;
            }
            self.expect("E")?;
            self.unresolved_name()
        };
        with_scopes().or_else(|| {
            self.rest = before.0;
            self.out.truncate(before.1);
            self.substitutions.truncate(before.2);
            self.enclosed("", Self::read_type, "::")?;
            self.unresolved_name()
        })
    }

    fn unresolved_name(&mut self) -> Option<bool> {
        (self.peek().is_ascii_digit() || self.eat("on")).then_some(())?;
        self.unqualified_name()?;
        let is_template = self.peek() == b'I';
        if is_template {
            self.template_arguments(false)?;
        }
        Some(!is_template)
    }

    /// libiberty shows the parameters of a function unless its name has a scope and no more.
    fn address_of(&mut self) -> Option<()> {
        self.out.push('&');
        let has_scope = self.peek() == b'N' || self.rest.starts_with("St");
        let start = self.out.len();
        let signature = self.name(true)?;
        let is_plain = signature.arguments.is_none() && signature.qualifiers.is_empty();
        let name_end = self.out.len();
        self.signature(signature, Some(start))?;
        if is_plain && (has_scope || self.out.len() == name_end) {
            self.out.truncate(name_end);
        } else {
            self.out.insert(start, '(');
            self.out.push(')');
        }
        self.expect("E")
    }

    pub(super) fn literal(&mut self) -> Option<bool> {
        self.expect("L")?;
        let start = self.out.len();
        let is_name = self.eat("_Z");
        if is_name {
            self.encoding(true)?;
        } else if self.eat("b0") {
            self.out.push_str("false");
        } else if self.eat("b1") {
            self.out.push_str("true");
        } else if self.rest.starts_with("DnE") {
            self.read_type()?;
        } else {
            let (code, suffix) = (self.peek(), words::literal_suffix(self.peek()));
            if suffix.is_some() {
                self.take(1)?;
            } else {
                self.enclosed("(", Self::read_type, ")")?;
            }
            let sign = if self.eat("n") { "-" } else { "" };
            let digits = self.take_while(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            (!digits.is_empty()).then_some(())?;
            // A floating-point number is given by its bits.
            let (open, close) = match code {
                b'f' | b'd' | b'e' | b'g' => ("[", "]"),
                _ => ("", suffix.unwrap_or_default()),
            };
            self.out.extend([sign, open, digits, close]);
        }
        self.expect("E")?;
        Some(is_name && !self.out[start..].ends_with([')', '>']))
    }
}
