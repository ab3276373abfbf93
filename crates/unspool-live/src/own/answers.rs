//! The rule or the function at an address: from the cache, or else from the code that lies there now.
//!
//! | The address is in | A cached answer holds while |
//! |---|---|
//! | the program, or a library that came with it | always |
//! | another library | the one there has the same serial number from the loader |
//! | the same where the loader gives none | the same build id is at that address |
//! | one without a build id either | its program headers and the function's FDE are the same |
//! | other code | the bytes that were analysed are the same |
//!
//! In the last two cases those bytes are the answer's *witness*: each walk hashes them again before it uses the answer.
//! Their addresses are cached under a second key.

use std::ops::Range;

use unspool::CodeAddress;
use unspool::internal::{Module, PackedRule};

use super::cache::{CodeId, Key, Kind, hash};
use super::generated::Excerpt;
use super::object::{Object, code_id_at};
use super::scratch::Workspace;
use super::system::{Probed, is_all_readable, is_readable};
use super::{go, loader, registered};

#[derive(Clone, Copy)]
pub(super) enum Question {
    Rule(CodeAddress),
    /// The rule at a return address. If it is new, it is cached as leading to this callee, the likely usual one.
    Caller(u64, PackedRule),
    /// The same for another callee, to which the call may lead by jumps.
    OtherCaller(u64, PackedRule),
    /// The rule at a pc in generated code, once it is known that no wild call has led there.
    Generated(u64),
    /// The start of the function that holds an address, or zero.
    Function(u64),
}

impl Question {
    /// An address inside the instruction.
    #[inline(always)]
    fn address(self) -> u64 {
        match self {
            Self::Rule(address) => address.lookup_address(),
            Self::Caller(address, _) | Self::OtherCaller(address, _) => address.wrapping_sub(1),
            Self::Generated(address) | Self::Function(address) => address,
        }
    }

    #[inline(always)]
    fn key(self) -> Key {
        match self {
            Self::Rule(CodeAddress::Return(address)) | Self::Caller(address, _) => {
                Key::call(address)
            }
            Self::Rule(CodeAddress::Exact(address)) => Key::other(address),
            Self::OtherCaller(address, callee) => {
                Key::other(address ^ callee.function_hash() << 51 | 1 << 63)
            }
            Self::Generated(address) => Key::other(address ^ 1 << 61),
            Self::Function(address) => Key::other(!address),
        }
    }
}

/// The code that one walk has found to be loaded. A thread's own frames keep their code, so that holds until the walk ends.
pub(super) struct Verified {
    /// Indexed by their low bits. The first is [`CodeId::PERMANENT`].
    code_ids: [CodeId; 16],
    /// The pages of witnesses.
    pages: Probed<8>,
}

impl Verified {
    #[inline(always)]
    pub fn new() -> Self {
        Self {
            code_ids: [CodeId::PERMANENT; 16],
            pages: Probed::new(),
        }
    }

    #[inline(always)]
    fn has(&self, code_id: CodeId) -> bool {
        self.code_ids[code_id.0 as usize % 16] == code_id
    }

    /// The answer, if it is in its primary slot and this walk has verified its code. Nearly all are.
    #[inline(always)]
    pub fn at_once(&self, question: Question) -> Option<u64> {
        let (code_id, value) = question.key().first();
        self.has(code_id).then_some(value)
    }

    /// The same in a library that this walk has yet to verify.
    #[inline(always)]
    pub fn in_new_library(&mut self, question: Question) -> Option<u64> {
        let (code_id, value) = question.key().first();
        (code_id.kind() == Some(Kind::Build) && self.is_loaded(code_id, question.address()))
            .then_some(value)
    }

    /// Any cached answer.
    #[inline(never)]
    pub fn cached(&mut self, question: Question) -> Option<u64> {
        let (key, address) = (question.key(), question.address());
        let is_valid = |code_id: CodeId| match code_id.kind() {
            Some(Kind::Build) => self.is_loaded(code_id, address),
            _ => self.has(code_id) || self.is_witnessed(code_id, key, address),
        };
        Some(key.find(is_valid)?.1)
    }

    /// Whether a return address has a verified answer as generated code.
    pub fn is_generated(&self, address: u64) -> bool {
        let is_valid =
            |code_id: CodeId| code_id.kind() == Some(Kind::Generated) && self.has(code_id);
        Key::call(address).find(is_valid).is_some()
    }

    /// Whether the object at an address has this code id.
    #[inline(always)]
    fn is_loaded(&mut self, code_id: CodeId, address: u64) -> bool {
        self.has(code_id) || code_id_at(address) == Some(code_id) && self.add(code_id)
    }

    /// Whether the witness of an answer still gives its code id.
    #[inline(never)]
    fn is_witnessed(&mut self, code_id: CodeId, key: Key, address: u64) -> bool {
        let found = (key.companion()).find(|object| self.is_loaded(object, address));
        let Some((object, bits)) = found else {
            return false;
        };
        let witness = bits >> 16..(bits >> 16) + (bits & 0xffff);
        // SAFETY: the bytes have been probed.
        self.pages.has(witness.clone())
            && unsafe { witness_id(object, witness.start, witness) } == code_id
            && self.add(code_id)
    }

    #[inline(always)]
    fn add(&mut self, code_id: CodeId) -> bool {
        self.code_ids[code_id.0 as usize % 16] = code_id;
        true
    }
}

/// The code id of a witness that begins at `address`, and has the bytes of `copy`. `object` is that of its library, or
/// [`CodeId::PERMANENT`] for generated code.
///
/// # Safety
///
/// As for [`hash`].
#[inline(always)]
unsafe fn witness_id(object: CodeId, address: u64, copy: Range<u64>) -> CodeId {
    let kind = match object {
        CodeId::PERMANENT => Kind::Generated,
        _ => Kind::Function,
    };
    // SAFETY: the caller's promise.
    CodeId::new(kind, unsafe { hash(object.0 ^ address, copy) })
}

/// Computes an answer, and caches it if it can be validated later. `None` if no code lies there.
#[inline(never)]
pub(super) fn compute(question: Question, workspace: &mut Workspace<'_>) -> Option<u64> {
    let (key, address) = (question.key(), question.address());
    // `copy` is where the witness's bytes are readable, as they were analysed.
    let insert_witnessed = |object, witness: Range<u64>, copy: u64, value| {
        let size = witness.end - witness.start;
        if witness.start >> 48 == 0 && (8..1 << 16).contains(&size) {
            key.companion().insert(object, witness.start << 16 | size);
            // SAFETY: see above.
            let code_id = unsafe { witness_id(object, witness.start, copy..copy + size) };
            key.insert(code_id, value);
        }
    };
    if let Some((object, code_id, module)) = binary_at(address) {
        let value = match question {
            Question::Rule(address) => workspace.stepper.packed_rule(&module, address).to_bits(),
            Question::Caller(address, callee) | Question::OtherCaller(address, callee) => {
                workspace.stepper.caller(&module, address, callee).to_bits()
            }
            Question::Generated(_) => return None,
            Question::Function(_) => module.function(address).map_or(0, |it| it.start),
        };
        // With the code at hand again, the answer may be a better one.
        if object.has_protected(address) {
            return Some(value);
        }
        if code_id.kind() == Some(Kind::Build) {
            key.insert(code_id, value);
        } else if let Some(witness) = witness_in(&object, &module, address) {
            insert_witnessed(code_id, witness.clone(), witness.start, value);
        }
        return Some(value);
    }
    let address = match question {
        Question::Function(_) => {
            return Some(registered::module(address)?.function(address)?.start);
        }
        // The full step must first ask whether a wild call has led here.
        Question::Rule(CodeAddress::Exact(_)) => return Some(PackedRule::NONE.to_bits()),
        Question::OtherCaller(..) => return None,
        Question::Rule(address) => address,
        Question::Caller(address, _) => CodeAddress::Return(address),
        Question::Generated(address) => CodeAddress::Exact(address),
    };
    let excerpt = Excerpt::read(address, workspace)?;
    // A library's headers are protected. Once they are readable again, its CFI must answer.
    if loader::find(address.lookup_address()).is_some_and(|it| !is_readable(it.start)) {
        return Some(excerpt.packed_rule.to_bits());
    }
    let (witness, value) = (excerpt.witness(workspace), excerpt.packed_rule.to_bits());
    let copy = excerpt.bytes(witness.clone(), workspace.code).as_ptr();
    let copy = copy.expose_provenance() as u64;
    insert_witnessed(CodeId::PERMANENT, witness, copy, value);
    Some(value)
}

/// The object whose code holds an address, with its code id and its module.
pub(super) fn binary_at(address: u64) -> Option<(Object<'static>, CodeId, Module<'static>)> {
    let (object, code_id) = Object::at(address)?;
    let mut module = object.module(address, registered::section)?;
    if let Some(table) = go::table(&object, address, &module) {
        module = module.with_go_table(table);
    }
    if code_id.kind() == Some(Kind::Build) {
        module = module.with_id(code_id.0);
    }
    Some((object, code_id, module))
}

/// The witness of an answer in an object that has no build id: the function's FDE, or else the code around the address.
fn witness_in(object: &Object<'_>, module: &Module<'_>, address: u64) -> Option<Range<u64>> {
    const REACH: u64 = 2048;
    let (_, segment) = object.load_at(address)?;
    let code = address.saturating_sub(REACH).max(segment.start)..(address + REACH).min(segment.end);
    Some(module.fde(address).unwrap_or(code))
        .filter(|witness| object.is_in_file(witness) && is_all_readable(witness.clone()))
}
