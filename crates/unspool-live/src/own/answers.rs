//! The rule or the function at an address: from the cache, or else from the code that lies there now.
//!
//! | The address is in | A cached answer holds while |
//! |---|---|
//! | the program, or a library that came with it | always |
//! | another library, with a build id | that id is at that address |
//! | one without | its program headers and the function's FDE are the same |
//! | other code | the bytes that were analysed are the same |

use std::ops::Range;

use unspool::CodeAddress;
use unspool::in_place::{Module, Shortcut};

use super::cache::{CALLS, Kind, OTHERS, Salt, Table, hash};
use super::generated::Excerpt;
use super::object::{Object, salt_at};
use super::registered;
use super::scratch::Tools;
use super::system::{PAGE, is_all_readable, page_of};

#[derive(Clone, Copy)]
pub(super) enum Question {
    Rule(CodeAddress),
    /// The rule at a return address. If it is new, it is cached as leading to this callee, the likely usual one.
    Caller(u64, Shortcut),
    /// The same for another callee, to which the call may lead by jumps.
    OtherCaller(u64, Shortcut),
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
            Self::Function(address) => address,
        }
    }

    #[inline(always)]
    fn key(self) -> u64 {
        match self {
            Self::Rule(address) => address.address(),
            Self::Caller(address, _) => address,
            Self::OtherCaller(address, callee) => address ^ callee.function_hash() << 51 | 1 << 63,
            Self::Function(address) => !address,
        }
    }

    #[inline(always)]
    fn is_at_call(self) -> bool {
        matches!(self, Self::Rule(CodeAddress::Return(_)) | Self::Caller(..))
    }
}

/// What one walk has found to be loaded. The code of a thread's own frames stays, so that holds until the walk ends.
#[derive(Clone)]
pub(super) struct Verified {
    /// Each in the place that its low bits pick. The first is [`Salt::PERMANENT`].
    salts: [Salt; 16],
    /// Readable pages of generated code.
    pages: Range<u64>,
}

impl Verified {
    #[inline(always)]
    pub fn new() -> Self {
        Self {
            salts: [Salt::PERMANENT; 16],
            pages: 0..0,
        }
    }

    #[inline(always)]
    fn has(&self, salt: Salt) -> bool {
        self.salts[salt.0 as usize % 16] == salt
    }

    /// The answer that is cached in its first place, for an object that has been met. Nearly all are.
    #[inline(always)]
    pub fn at_once(&self, question: Question) -> Option<u64> {
        let key = question.key();
        let (salt, value) = if question.is_at_call() {
            CALLS.first(key).read(key)
        } else {
            OTHERS.first(key).read(key)
        };
        self.has(salt).then_some(value)
    }

    /// Any cached answer. `is_sure` is as for [`salt_at`].
    #[inline(always)]
    pub fn cached(&mut self, question: Question, is_sure: bool) -> Option<u64> {
        let (key, is_at_call) = (question.key(), question.is_at_call());
        let entry = |key, way| {
            if is_at_call {
                CALLS.place(key, way).read(key)
            } else {
                OTHERS.place(key, way).read(key)
            }
        };
        let (mut key, mut way) = (key, 0);
        while way < Table::<0>::PLACES {
            let (salt, value) = entry(key, way);
            way += 1;
            let Some(kind) = salt.kind() else { continue };
            // That of a witness is kept changed, as its value is no answer.
            let kept = if kind == Kind::Answer {
                salt
            } else {
                Salt(salt.0 ^ 1 << 63)
            };
            if salt != Salt::GENERATED && !self.has(kept) {
                if key != question.key() || salt_at(question.address(), is_sure) != Some(salt) {
                    continue;
                }
                self.salts[salt.0 as usize % 16] = kept;
            }
            if kind == Kind::Answer {
                return Some(value);
            }
            let witness = value >> 16..(value >> 16) + (value & 0xffff);
            if salt == Salt::GENERATED
                && !(self.pages.start <= witness.start && witness.end <= self.pages.end)
            {
                is_all_readable(witness.clone()).then_some(())?;
                self.pages = page_of(witness.start)..page_of(witness.end - 1) + PAGE;
            }
            // SAFETY: the bytes have been tested, or were in a readable segment of an object with these program headers.
            (key, way) = (unsafe { hash(key, witness) }, 0);
        }
        None
    }
}

/// Works out an answer, and caches it if something can tell how long it holds. `None` if no code lies there.
#[inline(never)]
pub(super) fn learn(question: Question, tools: &mut Tools<'_>) -> Option<u64> {
    let (key, address) = (question.key(), question.address());
    let insert = |key, salt, value| match question.is_at_call() {
        true => CALLS.insert(key, salt, value),
        false => OTHERS.insert(key, salt, value),
    };
    let insert_with_witness = |salt, witness: Range<u64>, hash, value| {
        insert(hash, Salt::PERMANENT, value);
        insert(
            key,
            salt,
            witness.start << 16 | (witness.end - witness.start),
        );
    };
    let fits = |witness: &Range<u64>| {
        witness.start >> 48 == 0 && (8..1 << 16).contains(&(witness.end - witness.start))
    };

    if let Some((object, salt, module)) = binary_at(address) {
        let value = match question {
            Question::Rule(address) => tools.stepper.shortcut(&module, address).to_bits(),
            Question::Caller(address, callee) | Question::OtherCaller(address, callee) => {
                tools.stepper.caller(&module, address, callee).to_bits()
            }
            Question::Function(_) => module
                .function(address)
                .map_or(0, |function| function.start),
        };
        if salt.kind() == Some(Kind::Answer) {
            insert(key, salt, value);
        } else if let Some(witness) = witness_in(&object, &module, address).filter(fits) {
            // SAFETY: it lies in a readable segment.
            insert_with_witness(salt, witness.clone(), unsafe { hash(key, witness) }, value);
        }
        return Some(value);
    }
    match question {
        Question::Function(_) => Some(registered::function(address)?.start),
        // The full step must first ask whether a wild call has led here.
        Question::Rule(CodeAddress::Exact(_)) => Some(Shortcut::NONE.to_bits()),
        Question::OtherCaller(..) => None,
        Question::Rule(CodeAddress::Return(address)) | Question::Caller(address, _) => {
            let excerpt = Excerpt::read(CodeAddress::Return(address), tools)?;
            let (witness, value) = (excerpt.witness.clone(), excerpt.shortcut.to_bits());
            if fits(&witness) {
                insert_with_witness(
                    Salt::GENERATED,
                    witness,
                    excerpt.hash(key, tools.code),
                    value,
                );
            }
            Some(value)
        }
    }
}

/// The object whose code holds an address, with its salt and its module.
pub(super) fn binary_at(address: u64) -> Option<(Object<'static>, Salt, Module<'static>)> {
    let (object, salt) = Object::at(address)?;
    let module = object.module(address, registered::section)?;
    Some((
        object,
        salt,
        if salt.kind() == Some(Kind::Answer) {
            module.with_id(salt.0)
        } else {
            module
        },
    ))
}

/// What stands for a function of an object that has no build id: its FDE, or else the code around the address.
fn witness_in(object: &Object<'_>, module: &Module<'_>, address: u64) -> Option<Range<u64>> {
    const REACH: u64 = 2048;
    let (_, segment) = object.load_at(address)?;
    let code = address.saturating_sub(REACH).max(segment.start)..(address + REACH).min(segment.end);
    Some(module.fde(address).unwrap_or(code))
        .filter(|witness| object.is_in_file(witness) && is_all_readable(witness.clone()))
}
