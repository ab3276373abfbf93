//! Names: of functions, of scopes and of modules.

use super::types::Shape;
use super::{Argument, Reader, words};

/// What a function's name says of the types that follow it.
#[derive(Default)]
pub(super) struct Signature<'a> {
    has_return_type: bool,
    pub qualifiers: &'a str,
    /// Whether its first parameter is C++23's explicit `this`.
    has_object_parameter: bool,
    pub arguments: Option<Vec<Argument<'a>>>,
}

impl<'a> Reader<'a> {
    /// A function or a variable. Only one inside another name shows its types.
    pub(super) fn encoding(&mut self, has_types: bool) -> Option<()> {
        if self.eat("GI") {
            let module = self.module()?;
            self.out.extend(["initializer for module ", &module]);
            return Some(());
        }
        let mut specials = words::SPECIAL.iter();
        let special = specials.find(|(code, _)| self.rest.starts_with(code));
        if let Some(&(code, text)) = special {
            self.eat(code);
            self.out.push_str(text);
            match code {
                "Th" | "Tv" => self.skip_call_offset(code.ends_with('v'))?,
                "Tc" => (0..2).try_for_each(|_| {
                    let is_virtual = self.take(1)? == "v";
                    self.skip_call_offset(is_virtual)
                })?,
                _ => {}
            }
        } else if !has_types {
            return self.name(false).map(drop);
        }
        let start = self.out.len();
        let signature = self.name(true)?;
        self.signature(signature, Some(start))
    }

    fn skip_call_offset(&mut self, is_virtual: bool) -> Option<()> {
        (0..=usize::from(is_virtual)).try_for_each(|_| {
            self.take_while(|&byte| byte.is_ascii_digit() || byte == b'n');
            self.expect("_")
        })
    }

    /// The types after a function's name. Its return type goes to `return_type_at`, if anywhere.
    pub(super) fn signature(
        &mut self,
        signature: Signature<'a>,
        return_type_at: Option<usize>,
    ) -> Option<()> {
        if matches!(self.peek(), 0 | b'E') {
            return Some(());
        }
        // A function's own template parameters make nothing around it dependent.
        let outer = signature.arguments.map(|own| {
            let arguments = std::mem::replace(&mut self.arguments, own);
            (
                arguments,
                self.is_dependent,
                self.lambda.take(),
                self.expansion.take(),
            )
        });
        match return_type_at {
            _ if !signature.has_return_type => {}
            None => self.skip(Self::read_type)?,
            Some(at) => {
                let start = self.out.len();
                self.read_type().filter(Shape::is_whole)?;
                let return_type = self.out.split_off(start) + " ";
                self.out.insert_str(at, &return_type);
            }
        }
        let start = self.out.len();
        self.parameters()?;
        if signature.has_object_parameter {
            self.out.insert_str(start + 1, "this ");
        }
        self.out.push_str(&words::qualifiers(signature.qualifiers));
        self.skip_constraint()?;
        if let Some(outer) = outer {
            (
                self.arguments,
                self.is_dependent,
                self.lambda,
                self.expansion,
            ) = outer;
        }
        Some(())
    }

    pub(super) fn name(&mut self, keeps_arguments: bool) -> Option<Signature<'a>> {
        if self.eat("Z") {
            return self.nested(|reader| reader.local_name(keeps_arguments));
        }
        let start = self.out.len();
        let mut signature = Signature::default();
        let is_nested = self.eat("N");
        if is_nested {
            signature.has_object_parameter = self.eat("H");
            signature.qualifiers = self.take_while(|byte| b"rVKRO".contains(byte));
        }
        let mut is_structor = false;
        loop {
            let (is_first, code) = (self.out.len() == start, self.peek());
            let is_substitution = is_first && self.is_at_substitution();
            signature.arguments = None;
            match code {
                b'I' if !is_first => {
                    signature.arguments = Some(self.template_arguments(keeps_arguments)?)
                }
                b'T' if is_first => drop(self.template_parameter()?),
                b'D' if is_first && !self.rest.starts_with("DC") => drop(self.compound_type()?),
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
                self.add_substitution(start, Shape::PLAIN, None);
            }
            // It marks the initializer of a member, which a lambda is scoped by.
            self.eat("M");
            self.nested(|_| Some(()))?;
        }
    }

    fn local_name(&mut self, keeps_arguments: bool) -> Option<Signature<'a>> {
        let function = self.name(true)?;
        self.signature(function, None)?;
        self.expect("E")?;
        self.out.push_str("::");
        if !self.rest.starts_with("dl") && self.eat("d") {
            let number = self.index(10)? + 1;
            self.out.push_str(&format!("{{default arg#{number}}}::"));
        }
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
    pub(super) fn unqualified_name(&mut self) -> Option<bool> {
        let module = self.module()?;
        let (is_friend, is_internal) = (self.eat("F"), self.eat("L"));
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
                // An inherited constructor, which libiberty names after the base.
                "CI" => {
                    self.take(1)?;
                    self.skip(Self::read_type)?;
                    self.out.push_str(self.class);
                    is_structor = true;
                }
                "Ul" => self.closure()?,
                "Ut" => {
                    let (start, number) = (self.out.len(), self.index(10)? + 1);
                    self.out.push_str(&format!("{{unnamed type#{number}}}"));
                    self.add_substitution(start, Shape::PLAIN, None);
                }
                "li" => {
                    let suffix = self.source_name()?;
                    self.out.extend(["operator\"\" ", suffix]);
                }
                code => self.out.extend(["operator", words::operator(code)?]),
            }
        }
        if is_internal {
            self.discriminator()?;
        }
        if !module.is_empty() {
            self.out.extend(["@", &module]);
        }
        while self.eat("B") {
            let tag = self.source_name()?;
            self.out.extend(["[abi:", tag, "]"]);
        }
        if is_friend {
            self.out.push_str("[friend]");
        }
        Some(is_structor)
    }

    /// The C++20 module that the next name belongs to. Empty if there is none.
    fn module(&mut self) -> Option<String> {
        if !matches!(self.peek(), b'S' | b'W') {
            return Some(String::new());
        }
        let start = self.out.len();
        if self.peek() == b'S' {
            self.substitution()?;
        }
        while self.eat("W") {
            let separator = if self.eat("P") { ":" } else { "." };
            let name = self.source_name()?;
            let separator = if self.out.len() > start {
                separator
            } else {
                ""
            };
            self.out.extend([separator, name]);
            self.nested(|_| Some(()))?;
            self.add_substitution(start, Shape::MODULE, None);
        }
        Some(self.out.split_off(start))
    }

    /// Whether a substitution for a type or a scope comes next. `St` and a module only begin a name.
    pub(super) fn is_at_substitution(&mut self) -> bool {
        let rest = self.rest;
        if !self.eat("S") {
            return false;
        }
        let is_whole = match self.peek() {
            letter @ b'a'..=b'z' => letter != b't',
            _ => (self
                .index(36)
                .and_then(|index| self.substitutions.get(index)))
            .is_none_or(|part| part.shape != Shape::MODULE),
        };
        self.rest = rest;
        is_whole
    }

    pub(super) fn source_name(&mut self) -> Option<&'a str> {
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

    pub(super) fn substitution(&mut self) -> Option<Shape> {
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
        match part.source {
            Some(source) => self.read_again(source, Self::read_type),
            None => Some(self.repeat(&part)),
        }
    }
}
