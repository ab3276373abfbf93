//! The names of Java methods, from the JVM's `Method` structs.

use std::collections::HashMap;
use std::ops::Range;

use unspool::GeneratedCode;

use super::epoch::Epoch;
use super::structs::{Field, Peer, Structs};

/// Past so many interpreted methods, all are forgotten and read again as needed.
const MAX_METHODS: usize = 1 << 16;
/// A longer name is cut. Java allows 64 KiB for each of its three parts.
const MAX_NAME: usize = 2048;

/// Where the parts of a name lie.
#[derive(Clone, Copy)]
pub struct Layout {
    const_method: Field,
    const_method_size: u64,
    code_size: Field,
    constants: Field,
    name_index: Field,
    signature_index: Field,
    pool_size: u64,
    holder: Field,
    class_name: Field,
    symbol_length: Field,
    symbol_body: u64,
}

impl Layout {
    pub fn of(structs: &Structs) -> Option<Self> {
        Some(Self {
            const_method: structs.field("Method::_constMethod")?,
            const_method_size: structs.size("ConstMethod")?,
            code_size: structs.field("ConstMethod::_code_size")?,
            constants: structs.field("ConstMethod::_constants")?,
            name_index: structs.field("ConstMethod::_name_index")?,
            signature_index: structs.field("ConstMethod::_signature_index")?,
            pool_size: structs.size("ConstantPool")?,
            holder: structs.field("ConstantPool::_pool_holder")?,
            class_name: structs.field("Klass::_name")?,
            symbol_length: structs.field("Symbol::_length")?,
            symbol_body: structs.offset("Symbol::_body")?,
        })
    }

    /// The name of the `Method` at an address, and where its bytecodes lie.
    pub fn read(&self, peer: Peer, method: u64) -> Option<(Vec<u8>, Range<u64>)> {
        let address = peer.get(method, self.const_method)?;
        let code = address.checked_add(self.const_method_size)?;
        let fixed = peer.bytes(address..code)?;
        let pool = self.constants.of(&fixed)?;
        let symbol = |address: u64| {
            let length = peer.get(address, self.symbol_length)? & 0xffff;
            let start = address.checked_add(self.symbol_body)?;
            peer.bytes(start..start.checked_add(length)?)
        };
        let constant = |index: Field| {
            let offset = self.pool_size + 8 * (index.of(&fixed)? & 0xffff);
            symbol(peer.pointer(pool.checked_add(offset)?)?)
        };
        let class = symbol(peer.get(peer.get(pool, self.holder)?, self.class_name)?)?;
        let (name, signature) = (constant(self.name_index)?, constant(self.signature_index)?);
        let end = code.checked_add(self.code_size.of(&fixed)?)?;
        Some((declaration(&class, &name, &signature)?.into(), code..end))
    }
}

/// The methods that have been met in the interpreter.
pub struct Methods {
    layout: Layout,
    pub epoch: Epoch,
    /// By the address of the `Method`.
    known: HashMap<u64, Method>,
}

pub struct Method {
    /// One byte at the address of the `Method`, with its name.
    pub piece: GeneratedCode,
    pub bytecodes: Range<u64>,
    /// A sample from this time on that had its address was running it.
    proven_from: u64,
    /// The start of the last epoch in which a thread is known to have run it. It is not freed in that one.
    live_in: Option<u64>,
}

impl Methods {
    pub fn new(layout: Layout, epoch: Epoch) -> Self {
        Self {
            layout,
            epoch,
            known: HashMap::new(),
        }
    }

    /// The method at an address that a frame held at some time in `moment`. `None` if it may have been
    /// unloaded since.
    pub fn at(&mut self, peer: Peer, address: u64, moment: &Range<u64>) -> Option<&Method> {
        let since = self.epoch.read_after(peer, moment.end);
        if (self.known.get(&address)).is_none_or(|known| known.live_in != Some(since)) {
            let (name, bytecodes) = self.layout.read(peer, address)?;
            let since = self.epoch.read(peer);
            let same = (self.known.remove(&address))
                .filter(|known| known.bytecodes == bytecodes && known.piece.name() == Some(&name));
            let method = Method {
                piece: GeneratedCode::new(address..address.checked_add(1)?).with_name(name),
                bytecodes,
                proven_from: same.map_or(since, |same| same.proven_from),
                live_in: (since <= moment.start).then_some(since),
            };
            if self.known.len() >= MAX_METHODS {
                self.known.clear();
            }
            self.known.insert(address, method);
        }
        (self.known.get(&address)).filter(|method| method.proven_from <= moment.start)
    }
}

/// As the JVM writes it in a perf map: `void java.util.List.add(int, java.lang.Object)`. `None` if the
/// signature is no method descriptor (JVM specification, 4.3.3).
fn declaration(class: &[u8], name: &[u8], signature: &[u8]) -> Option<String> {
    let signature = text(signature);
    let mut rest = signature.strip_prefix('(')?;
    let mut parameters = Vec::new();
    while !rest.starts_with(')') {
        parameters.push(take_type(&mut rest)?);
    }
    let result = take_type(&mut &rest[1..])?;
    // A hidden class, such as a lambda's, has `+` in its symbol where Java shows `/`.
    let class = text(class).replace('/', ".").replace("+0x", "/0x");
    let whole = format!("{result} {class}.{}({})", text(name), parameters.join(", "));
    Some(whole.chars().take(MAX_NAME).collect())
}

fn take_type(rest: &mut &str) -> Option<String> {
    let element = rest.trim_start_matches('[');
    let brackets = "[]".repeat(rest.len() - element.len());
    let (letter, after) = element.split_at_checked(1)?;
    let name;
    (name, *rest) = match letter {
        "L" => after.split_once(';')?,
        "B" => ("byte", after),
        "C" => ("char", after),
        "D" => ("double", after),
        "F" => ("float", after),
        "I" => ("int", after),
        "J" => ("long", after),
        "S" => ("short", after),
        "V" => ("void", after),
        "Z" => ("boolean", after),
        _ => return None,
    };
    Some(name.replace('/', ".") + &brackets)
}

/// From the JVM's modified UTF-8, which encodes each UTF-16 unit by itself (4.4.7). A name may hold any
/// character, but must stay on one line.
fn text(mut bytes: &[u8]) -> String {
    let units = std::iter::from_fn(|| {
        let bits = |byte: u8, mask: u8| u16::from(byte & mask);
        let (unit, rest) = match *bytes {
            [] => return None,
            [a @ 0xe0..=0xef, b, c, ..] => (bits(a, 15) << 12 | bits(b, 63) << 6 | bits(c, 63), 3),
            [a @ 0xc0..=0xdf, b, ..] => (bits(a, 31) << 6 | bits(b, 63), 2),
            [a, ..] => (if a < 0x80 { a.into() } else { 0xfffd }, 1),
        };
        bytes = &bytes[rest..];
        Some(unit)
    });
    let shown = |it: Result<char, _>| it.ok().filter(|it| !it.is_control()).unwrap_or('\u{fffd}');
    char::decode_utf16(units).map(shown).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_is_named_as_java_declares_it() {
        assert_eq!(
            declaration(
                b"a/B$$Lambda+0x0800",
                b"run",
                b"([[JLjava/util/List;Z)[La/C;"
            )
            .unwrap(),
            "a.C[] a.B$$Lambda/0x0800.run(long[][], java.util.List, boolean)"
        );
        assert_eq!(
            declaration(b"\xc3\x84", b"\xed\xa0\xbd\xed\xb8\x80\n", b"()V").unwrap(),
            "void \u{c4}.\u{1f600}\u{fffd}()"
        );
        for signature in ["", "(", "(I", "()", "(La)V", "(Q)V", "([)V", "(\u{e9})V"] {
            assert_eq!(declaration(b"A", b"b", signature.as_bytes()), None);
        }
    }
}
