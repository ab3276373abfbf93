//! Template arguments, the parameters that refer to them, and packs.

use std::mem::{replace, take};

use super::types::Shape;
use super::{Argument, Part, Reader};

/// The place that a pack expansion has reached.
#[derive(Clone, Copy, Default)]
pub(super) struct Expansion {
    index: usize,
    /// The length of the pack that its pattern has referred to.
    length: Option<usize>,
}

impl<'a> Reader<'a> {
    pub(super) fn template_parameter(&mut self) -> Option<Shape> {
        self.expect("T")?;
        // The level of an enclosing template, which only constraints give.
        if self.is_skipping && self.eat("L") {
            self.index(10)?;
        }
        let index = self.index(10)?;
        self.is_dependent = true;
        if let Some(declared) = &self.lambda {
            match declared.get(index) {
                Some(prefix) => self.out.push_str(&format!("{prefix}{index}")),
                None => self.out.push_str(&format!("auto:{}", index + 1)),
            }
            return Some(Shape::PLAIN);
        }
        let part = match (self.arguments.get(index), &mut self.expansion) {
            (Some(Argument::One(part)), _) => Some(part),
            (Some(Argument::Pack(elements)), Some(expansion)) => {
                expansion.length = Some(elements.len());
                elements.get(expansion.index)
            }
            _ if self.is_skipping => None,
            _ => return None,
        };
        let Some(part) = part.cloned() else {
            // The text will be dropped, but a name must not look as if it had not begun.
            self.out.push('?');
            return Some(Shape::PLAIN);
        };
        Some(self.repeat(&part))
    }

    /// Reads a pattern once for each element of the pack that it refers to.
    pub(super) fn expansion(&mut self, pattern: fn(&mut Self) -> Option<()>) -> Option<()> {
        let (source, start) = (self.rest, self.out.len());
        let outer = self.expansion.replace(Expansion::default());
        pattern(self)?;
        let length = self.expansion?.length;
        match length {
            Some(0) => self.out.truncate(start),
            Some(_) => {}
            None => {
                self.out.insert(start, '(');
                self.out.push_str(")...");
            }
        }
        for index in 1..length.unwrap_or(0) {
            self.expansion = Some(Expansion { index, length });
            self.out.push_str(", ");
            self.read_again(source, pattern)?;
        }
        self.expansion = outer;
        Some(())
    }

    /// With `keep`, it returns each argument for the template parameters that follow.
    pub(super) fn template_arguments(&mut self, keep: bool) -> Option<Vec<Argument<'a>>> {
        let class = self.class;
        self.expect("I")?;
        let open = if self.out.ends_with('<') { " <" } else { "<" };
        self.out.push_str(open);
        let (kept, ends_in_comma) = self.argument_list(keep)?;
        let needs_space = self.out.ends_with('>') && !ends_in_comma;
        self.out.push_str(if needs_space { " >" } else { ">" });
        self.class = class;
        Some(kept)
    }

    /// Also says whether it took back the comma before an empty pack. libiberty then closes with `>>`.
    fn argument_list(&mut self, keep: bool) -> Option<(Vec<Argument<'a>>, bool)> {
        let (mut kept, mut ends_in_comma) = (Vec::new(), false);
        let took_comma = self.list(|reader| {
            // Clang declares a parameter before its argument, where that tells overloads apart.
            while reader.is_at_declaration() {
                reader.skip(Self::declaration)?;
            }
            let start = reader.out.len();
            ends_in_comma = false;
            if reader.eat("J") || reader.eat("I") {
                let elements;
                (elements, ends_in_comma) = reader.nested(|reader| reader.argument_list(keep))?;
                let parts = elements.into_iter().filter_map(Argument::into_one);
                kept.extend(keep.then(|| Argument::Pack(parts.collect())));
                return Some(());
            }
            let shape = match reader.peek() {
                b'L' => reader.expression().map(|_| Shape::PLAIN)?,
                b'X' => {
                    reader.take(1)?;
                    reader.expression()?;
                    reader.expect("E").map(|()| Shape::PLAIN)?
                }
                _ => reader.read_type()?,
            };
            kept.extend(keep.then(|| Argument::One(reader.save(start, shape))));
            Some(())
        })?;
        self.skip_constraint()?;
        self.expect("E")
            .map(|()| (kept, ends_in_comma || took_comma))
    }

    fn is_at_declaration(&self) -> bool {
        matches!(
            self.rest.as_bytes(),
            [b'T', b'y' | b'k' | b'n' | b't' | b'p', ..]
        )
    }

    /// The declaration of a template parameter. Returns what libiberty begins its name with.
    fn declaration(&mut self) -> Option<&'static str> {
        self.nested(|reader| match reader.take(2)? {
            "Ty" => reader.enclosed("typename", |_| Some(()), "").map(|()| "$T"),
            "Tk" => reader.name(false).map(|_| "$T"),
            "Tn" => reader.read_type().map(|_| "$N"),
            "Tt" => {
                let inner = |reader: &mut Self| reader.list(|it| it.declaration().map(drop));
                reader.enclosed("template<", inner, "> class")?;
                reader.skip_constraint()?;
                reader.expect("E").map(|()| "$TT")
            }
            "Tp" => reader.declaration().inspect(|_| reader.out.push_str("...")),
            _ => None,
        })
    }

    /// `{lambda<typename $T0>($T0, auto:2)#1}`
    pub(super) fn closure(&mut self) -> Option<()> {
        self.out.push_str("{lambda");
        let (outer, is_dependent) = (self.lambda.replace(Vec::new()), self.is_dependent);
        let mut separator = "<";
        while self.is_at_declaration() {
            self.out.push_str(replace(&mut separator, ", "));
            let prefix = self.declaration()?;
            let declared = self.lambda.as_mut()?;
            self.out.push_str(&format!(" {prefix}{}", declared.len()));
            declared.push(prefix);
        }
        if separator != "<" {
            self.out.push('>');
        }
        self.skip_constraint()?;
        let expansion = take(&mut self.expansion);
        self.parameters()?;
        self.skip_constraint()?;
        (self.lambda, self.is_dependent, self.expansion) = (outer, is_dependent, expansion);
        self.expect("E")?;
        let number = self.index(10)? + 1;
        self.out.push_str(&format!("#{number}}}"));
        Some(())
    }
}

impl<'a> Argument<'a> {
    fn into_one(self) -> Option<Part<'a>> {
        match self {
            Self::One(part) => Some(part),
            Self::Pack(_) => None,
        }
    }
}
