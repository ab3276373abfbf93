//! Names for the methods that .NET has precompiled, by the "ReadyToRun File Format" of its runtime.
//!
//! Such a file has neither symbols nor exports, and the runtime leaves these methods out of its perf
//! map. Two tables give each method's entry in `.pdata`, and the assembly's metadata has its name.

mod metadata;
mod reader;

use object::pe::IMAGE_DIRECTORY_ENTRY_COM_DESCRIPTOR;
use unspool::{Arch, Bytes};

use crate::headers::Headers;
use metadata::Metadata;
use reader::Reader;

const RUNTIME_FUNCTIONS: u32 = 102;
const METHOD_ENTRY_POINTS: u32 = 103;
const INSTANCE_ENTRY_POINTS: u32 = 109;

/// The most methods of either table that are named. .NET's core library has 40,000.
const MAX_METHODS: usize = 1 << 20;
/// The most bytes in all their names.
const MAX_NAMES: usize = 64 << 20;

/// The RVA and the name of each method. A generic one has its own name for each instantiation.
pub(crate) fn methods(headers: &Headers) -> Option<Vec<(u32, Bytes)>> {
    let (_, cli) = headers.directory(IMAGE_DIRECTORY_ENTRY_COM_DESCRIPTOR)?;
    let pointed = |mut at: Reader<'_>| headers.bytes_at(at.fixed(4)?, u32::MAX);
    let native = pointed(Reader::new(&cli, 64)).filter(|bytes| bytes.starts_with(b"RTR\0"))?;
    let section = |kind| {
        let count = Reader::new(&native, 12).fixed(4)? as usize;
        let mut entries = native[16..].chunks_exact(12).take(count);
        let entry = entries.find(|entry| Reader::new(entry, 0).fixed(4) == Some(kind))?;
        pointed(Reader::new(entry, 4))
    };
    let (functions, metadata) = (section(RUNTIME_FUNCTIONS)?, pointed(Reader::new(&cli, 8))?);
    let metadata = Metadata::parse(&metadata)?;

    let mut entries = Vec::new();
    if let Some(array) = section(METHOD_ENTRY_POINTS) {
        let rows = (1..=metadata.methods()).take(MAX_METHODS);
        entries.extend(rows.filter_map(|row| Some((row, function(element(&array, row - 1)?)?))));
    }
    if let Some(table) = section(INSTANCE_ENTRY_POINTS) {
        entries.extend(hashed(&table).into_iter().flatten().filter_map(instance));
    }
    let size = if headers.arch == Arch::X86_64 { 12 } else { 8 };
    let mut room = MAX_NAMES;
    let named = entries.into_iter().filter_map(|(row, index)| {
        let rva = Reader::new(&functions, (index as usize).checked_mul(size)?).fixed(4)?;
        Some((rva, metadata.method_name(row)?))
    });
    let named = named.map_while(|(rva, name)| {
        room = room.checked_sub(name.len())?;
        Some((rva, name.into()))
    });
    Some(named.collect())
}

/// The index in `.pdata` that an entry point holds, above one or two bits of flags.
fn function(mut entry: Reader<'_>) -> Option<u32> {
    let bits = entry.unsigned()?;
    Some(bits >> (1 + (bits & 1)))
}

/// An element of a sparse array. Each block of 16 is a binary tree, in which a node says whether its
/// left child follows it, and how far off its right child is.
fn element(array: &[u8], index: u32) -> Option<Reader<'_>> {
    let mut header = Reader::new(array, 0);
    let bits = header.unsigned().filter(|bits| index < bits >> 2)?;
    let width = 1 << (bits & 3).min(2);
    let block = header.ahead(index as usize / 16 * width).fixed(width)?;
    let mut node = header.ahead(block as usize);
    for bit in [8, 4, 2, 1] {
        let mut after = node;
        let value = after.unsigned()?;
        node = match (index & bit != 0, value & 3) {
            (false, 1 | 3) => after,
            (true, 2 | 3) => node.ahead(value as usize >> 2),
            // A subtree with one element has only that element's index.
            (_, 0) if value >> 2 == index & 15 => return Some(after),
            _ => return None,
        };
    }
    Some(node)
}

/// Every element of a hash table. After the buckets' bounds come a byte of each hash, and an offset.
fn hashed(table: &[u8]) -> Option<impl Iterator<Item = Reader<'_>>> {
    let mut header = Reader::new(table, 0);
    let bits = header.fixed(1).filter(|bits| bits >> 2 < 28)?;
    let (buckets, width) = (1 << (bits >> 2), 1 << (bits & 3).min(2));
    let bound =
        |bucket: usize| Some(header.ahead(header.ahead(bucket * width).fixed(width)? as usize));
    let (mut next, end) = (bound(0)?, bound(buckets)?);
    let elements = std::iter::from_fn(move || {
        next.fixed(1).filter(|_| next.position() < end.position())?;
        let from = next.position();
        Some(Reader::new(
            table,
            from.checked_add_signed(next.signed()? as isize)?,
        ))
    });
    Some(elements.take(MAX_METHODS))
}

/// The method's row and its index in `.pdata`, from a signature that is followed by an entry point.
/// `None` for a method of another assembly, whose name is not in this file.
fn instance(mut signature: Reader<'_>) -> Option<(u32, u32)> {
    const INSTANTIATED: u32 = 0x04;
    const CONSTRAINED: u32 = 0x20;
    const HAS_OWNER: u32 = 0x40;
    /// A slot or a member reference in place of a row, or another module.
    const FOREIGN: u32 = 0x08 | 0x10 | 0x80;
    let flags = signature
        .compressed()
        .filter(|flags| flags & FOREIGN == 0)?;
    if flags & HAS_OWNER != 0 {
        // The owner may be a generic type, whose definition comes first.
        let mut owner = signature;
        let kinds = (owner.fixed(1)?, owner.fixed(1)?);
        (!matches!(kinds, (OTHER_MODULE, _) | (GENERIC, OTHER_MODULE))).then_some(())?;
        skip_types(&mut signature, 1, 0)?;
    }
    let row = signature.compressed()?;
    let arguments = if flags & INSTANTIATED != 0 {
        signature.compressed()?
    } else {
        0
    };
    skip_types(
        &mut signature,
        arguments + u32::from(flags & CONSTRAINED != 0),
        0,
    )?;
    Some((row, function(signature)?))
}

const GENERIC: u32 = 0x15;
const OTHER_MODULE: u32 = 0x3f;

/// Passes over types, as ECMA-335 II.23.2.12 encodes them and ReadyToRun extends that.
fn skip_types(signature: &mut Reader<'_>, count: u32, depth: u8) -> Option<()> {
    const MAX_DEPTH: u8 = 32;
    const MAX_LENGTH: usize = 1024;
    let start = signature.position();
    let inner = |signature: &mut Reader<'_>, count| skip_types(signature, count, depth + 1);
    for _ in 0..count {
        (depth < MAX_DEPTH && signature.position() - start < MAX_LENGTH).then_some(())?;
        match signature.fixed(1)? {
            // The primitive types, and `__Canon`, which stands for every reference type.
            0x01..=0x0e | 0x16 | 0x18 | 0x19 | 0x1c | 0x3e => {}
            // A named type or a type variable.
            0x11..=0x13 | 0x1e | 0x3b => _ = signature.compressed()?,
            // A pointer, a reference, a vector, or a value in its native layout.
            0x0f | 0x10 | 0x1d | 0x3d => inner(signature, 1)?,
            GENERIC => {
                inner(signature, 1)?;
                let arguments = signature.compressed()?;
                inner(signature, arguments)?;
            }
            OTHER_MODULE => {
                signature.compressed()?;
                inner(signature, 1)?;
            }
            _ => return None,
        }
    }
    Some(())
}
