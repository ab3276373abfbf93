//! Where rules come from. Each format is a folder that turns its bytes into [`Row`]s, and decides
//! nothing else: `lookup` weighs one source against another.

#[cfg(feature = "analysis")]
pub(crate) mod code;
mod code_results;
pub(crate) mod dwarf;
pub(crate) mod exidx;
mod function;
pub(crate) mod go;
mod image;
#[cfg(feature = "macho")]
pub(crate) mod macho;
#[cfg(not(feature = "analysis"))]
pub(crate) mod no_code;
#[cfg(feature = "pe")]
pub(crate) mod pe;

use core::ops::Range;

pub(crate) use function::Functions;
pub use function::{CallingConvention, Function, FunctionIndex, Role};
pub(crate) use image::{Binary, Image, Section};
#[cfg(not(feature = "analysis"))]
pub(crate) use no_code as code;

use crate::rule::{CodeAddress, Columns, End, Rule};
use crate::support::storage::Storage;

/// A way to find rules in a binary. All addresses are module addresses.
pub(crate) trait Source {
    /// Whether an entry may span several functions, and describes them only at their calls. Such a
    /// table is searched after all others, those of the debug part too.
    const IS_COARSE: bool = false;

    /// The function that covers an address.
    fn function(&self, image: Image<'_>, address: u64) -> Coverage;

    /// The rule at an address, if the source covers it. A return address keeps its state bits.
    fn row<R: Columns>(
        &self,
        image: Image<'_>,
        scratch: &mut Scratch,
        address: CodeAddress,
    ) -> Option<Row<R>>;

    /// For a coarse table, the rule during the call at an address. Code analysis follows a path from
    /// the pc to that call, and need not go on to a return.
    fn rule_at_call(&self, _image: Image<'_>, _address: u64) -> Option<Rule> {
        None
    }

    /// The section in which the DWARF expressions of its rules lie.
    fn expressions(&self) -> &[u8] {
        &[]
    }
}

/// Whether a source has an entry for an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Coverage {
    Function(Range<u64>),
    /// The addresses around it that have no entry either.
    Gap(Range<u64>),
}

impl Coverage {
    pub fn function(self) -> Option<Range<u64>> {
        match self {
            Self::Function(range) => Some(range),
            Self::Gap(_) => None,
        }
    }

    pub fn range(self) -> Range<u64> {
        let (Self::Function(range) | Self::Gap(range)) = self;
        range
    }
}

/// What a source says of an address.
#[derive(Clone, Debug)]
pub(crate) struct Row<R> {
    /// The rule, or why there is no caller: `BadUnwindInfo` if the entry is damaged.
    pub rule: Result<R, End>,
    /// The addresses at which the source says the same. It may be too small, even empty.
    pub range: Range<u64>,
    /// The addresses that the entry covers.
    pub function: Range<u64>,
    pub validity: Validity,
    /// The DWARF number of the register in which the function was given its return address, if the entry says.
    pub return_column: Option<u16>,
}

impl<R> Row<R> {
    #[inline(always)]
    pub fn map<S>(self, convert: impl FnOnce(R) -> S) -> Row<S> {
        Row {
            rule: self.rule.map(convert),
            range: self.range,
            function: self.function,
            validity: self.validity,
            return_column: self.return_column,
        }
    }
}

/// At which instructions of its range a rule is good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Validity {
    Everywhere,
    /// The format can describe every instruction, but this entry shows no epilogue. It may have been
    /// written for exceptions only, which need a rule at calls.
    NoEpilogue,
    /// The function saves the register that passes an exception to its handler, as only an unwinder does. It may
    /// overwrite its slots with that handler's registers.
    UntilHandler,
    /// At calls. Elsewhere the format implies it, but code often differs, so the code has the last word.
    Presumed,
    /// Only at calls.
    AtCalls,
}

/// The memory that sources work in, since a walk may not allocate. What it has been used for
/// changes no answer.
pub(crate) struct Scratch {
    pub dwarf: dwarf::Decoder,
    /// Absent if code analysis is switched off.
    pub code: Option<code::Scratch>,
}

impl Scratch {
    pub fn new(options: &crate::Options) -> Self {
        Self::new_in(options, &mut Storage::Heap)
    }

    pub fn new_in(options: &crate::Options, storage: &mut Storage) -> Self {
        let reads_code = options.code_analysis && cfg!(feature = "analysis");
        Self {
            dwarf: dwarf::Decoder::new(storage),
            code: reads_code.then(|| code::Scratch::new_in(storage)),
        }
    }
}

/// Declares `Table`, which hands each question on to its format. A `dyn Source` cannot be generic
/// over the columns.
macro_rules! tables {
    ($($(#[$cfg:meta])* $variant:ident($source:ty),)*) => {
        /// The unwind table of a binary, in any format.
        #[derive(Debug)]
        pub(crate) enum Table {
            $($(#[$cfg])* $variant($source),)*
        }

        impl Table {
            #[inline]
            pub fn is_coarse(&self) -> bool {
                match self { $($(#[$cfg])* Self::$variant(_) => <$source>::IS_COARSE,)* }
            }
        }

        impl Source for Table {
            fn function(&self, image: Image<'_>, address: u64) -> Coverage {
                match self { $($(#[$cfg])* Self::$variant(it) => it.function(image, address),)* }
            }

            #[inline(always)]
            fn row<R: Columns>(&self, image: Image<'_>, scratch: &mut Scratch, address: CodeAddress) -> Option<Row<R>> {
                match self { $($(#[$cfg])* Self::$variant(it) => it.row(image, scratch, address),)* }
            }

            fn rule_at_call(&self, image: Image<'_>, address: u64) -> Option<Rule> {
                match self { $($(#[$cfg])* Self::$variant(it) => it.rule_at_call(image, address),)* }
            }

            fn expressions(&self) -> &[u8] {
                match self { $($(#[$cfg])* Self::$variant(it) => it.expressions(),)* }
            }
        }
    };
}

tables! {
    Dwarf(dwarf::Table),
    Exidx(exidx::Table),
    Go(go::GoTable),
    #[cfg(feature = "pe")]
    Pe(pe::FunctionTable),
    #[cfg(feature = "macho")]
    MachO(macho::CompactTable),
}
