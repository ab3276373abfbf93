//! Takes each kind of code to the table that names it.

use std::path::Path;

use clap::Args;
use foldhash::HashMap;
use unspool::{Frame, Method};
use unspool_elf::Binary;
use unspool_perf::{Kernel, Location, Region};
use unspool_symbols::{SourceFrame, Symbol, demangle};

use crate::input::Lookup;
use crate::tables::Tables;
use crate::text::printable;

/// The bytes of demangled names that are kept, each counting as 64 more than its length.
const MAX_DEMANGLED_BYTES: usize = 8 << 20;

#[derive(Args, Clone, Copy, Default)]
#[command(next_help_heading = "Names")]
pub struct NameOptions {
    /// Add a frame for each inlined call
    #[arg(long, overrides_with = "no_inline")]
    pub inline: bool,
    /// Add no frames for inlined calls (the default)
    #[arg(long)]
    no_inline: bool,
    /// Print C++ and Rust names as they are stored
    #[arg(long, overrides_with = "demangle")]
    no_demangle: bool,
    #[arg(long, hide = true)]
    demangle: bool,
}

/// How much is looked up for an address. Each level opens more files than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Nothing,
    Symbols,
    Lines,
}

/// What is at one address, as printable text.
#[derive(Default)]
pub struct Site {
    pub dso: String,
    pub dso_offset: u64,
    /// How far into its symbol the address lies.
    pub offset: u64,
    /// The functions that were inlined here, innermost first.
    pub inlined: Vec<Function>,
    /// The function whose code it is.
    pub function: Function,
}

impl Site {
    /// The length of all its text.
    pub fn bytes(&self) -> usize {
        let bytes = |function: &Function| {
            function.name.as_ref().map_or(0, String::len)
                + function.source.as_ref().map_or(0, |(file, _)| file.len())
        };
        self.dso.len() + bytes(&self.function) + self.inlined.iter().map(bytes).sum::<usize>()
    }

    /// A place in a mapping, with no names yet.
    pub fn new(dso: &[u8], dso_offset: u64) -> Self {
        Self {
            dso: printable(dso).into_owned(),
            dso_offset,
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub struct Function {
    pub name: Option<String>,
    pub source: Option<(String, u32)>,
}

/// perf prints the kernel's own chain as it is, and an unwound caller one byte into its call.
#[inline]
pub fn printed_address(frame: &Frame) -> u64 {
    if frame.method() == Method::Recorded {
        frame.address()
    } else {
        frame.lookup_address()
    }
}

pub struct Namer {
    options: NameOptions,
    detail: Detail,
    pub tables: Tables,
    /// By binary and module address, the names that took demangling.
    demangled: HashMap<(u64, u64), String>,
    demangled_bytes: usize,
}

impl Namer {
    pub fn new(
        options: NameOptions,
        detail: Detail,
        lookup: &Lookup,
        kallsyms_path: Option<&Path>,
    ) -> Self {
        Self {
            options,
            detail,
            tables: Tables::new(lookup, kallsyms_path),
            demangled: HashMap::default(),
            demangled_bytes: 0,
        }
    }

    /// Names a frame, with offsets that lead to its [`printed_address`].
    #[inline(never)]
    pub fn frame(&mut self, frame: &Frame, location: &Location<'_>, kernel: &Kernel) -> Site {
        let shift = printed_address(frame).wrapping_sub(frame.lookup_address());
        // perf names a recorded chain's addresses as they are, and the kernel does not say which of them
        // are exact. Inlined calls and lines must still come from the call instruction.
        let has_source = self.options.inline || self.detail == Detail::Lines;
        if !has_source || !matches!(location.region(), Region::Binary(_)) {
            return self.shifted(printed_address(frame), shift, location, kernel);
        }
        let site = self.site(frame.lookup_address(), location, kernel);
        Site {
            offset: site.offset.wrapping_add(shift),
            dso_offset: site.dso_offset.wrapping_add(shift),
            ..site
        }
    }

    /// Names an address of a sample.
    pub fn site(&mut self, address: u64, location: &Location<'_>, kernel: &Kernel) -> Site {
        self.shifted(address, 0, location, kernel)
    }

    /// Names an address that lies `shift` bytes after its location.
    fn shifted(
        &mut self,
        address: u64,
        shift: u64,
        location: &Location<'_>,
        kernel: &Kernel,
    ) -> Site {
        let mut site = Site::new(location.dso(), location.dso_offset().wrapping_add(shift));
        let options = self.options;
        let symbol = match location.region() {
            Region::Binary(binary) => return self.in_binary(binary, site),
            _ if self.detail == Detail::Nothing => None,
            Region::Generated { pid, .. } => {
                self.tables.jit_map(pid).and_then(|map| map.lookup(address))
            }
            Region::Kernel | Region::KernelModule => {
                let symbol = self
                    .tables
                    .kallsyms(kernel)
                    .and_then(|symbols| symbols.lookup(address));
                // A module that was loaded after the recording began has no mapping in it.
                if let Some(module) = symbol
                    .and_then(|symbol| symbol.kernel_module())
                    .filter(|_| site.dso == "[unknown]")
                {
                    site.dso = printable(module).into_owned();
                }
                symbol.filter(|symbol| {
                    matches!(location.region(), Region::Kernel) || is_in_module(symbol, &site.dso)
                })
            }
            Region::KernelSymbol { name, start, .. } => {
                (site.function.name, site.offset) =
                    (Some(options.text(name)), address.wrapping_sub(start));
                None
            }
            _ => None,
        };
        options.set_symbol(&mut site, symbol);
        site
    }

    /// Completes a site that has its dso and its offset in the binary's file.
    pub fn in_binary(&mut self, binary: &Binary, mut site: Site) -> Site {
        let options = self.options;
        if self.detail == Detail::Nothing && !options.inline {
            return site;
        }
        let Some(address) = binary
            .file()
            .and_then(|file| file.module_address_of(site.dso_offset))
        else {
            return site;
        };
        let symbols = self.tables.symbols(binary);
        match symbols.and_then(|symbols| symbols.lookup(address)) {
            Some(symbol) if matches!(symbol.name(), [b'_', b'Z' | b'R', ..]) => {
                if self.demangled_bytes >= MAX_DEMANGLED_BYTES {
                    self.demangled.clear();
                    self.demangled_bytes = 0;
                }
                let name = self
                    .demangled
                    .entry((binary.id(), address - symbol.offset()))
                    .or_insert_with(|| {
                        let name = options.text(symbol.name());
                        self.demangled_bytes += 64 + name.len();
                        name
                    });
                (site.function.name, site.offset) = (Some(name.clone()), symbol.offset());
            }
            symbol => options.set_symbol(&mut site, symbol),
        }
        if self.detail < Detail::Lines && !options.inline {
            return site;
        }
        let sources = self.tables.sources(binary);
        let frames = sources
            .map(|sources| sources.lookup(address))
            .unwrap_or_default();
        let Some((outermost, inlined)) = frames.split_last() else {
            return site;
        };
        // The outermost is the symbol's own function, under whichever name, and gets no second frame.
        if options.inline {
            site.inlined = inlined
                .iter()
                .map(|frame| options.function(frame))
                .collect();
        }
        site.function.source = options
            .function(if options.inline {
                outermost
            } else {
                &frames[0]
            })
            .source;
        site
    }
}

impl NameOptions {
    fn text(self, name: &[u8]) -> String {
        printable(
            if self.no_demangle {
                String::from_utf8_lossy(name)
            } else {
                demangle(name)
            }
            .as_bytes(),
        )
        .into_owned()
    }

    fn set_symbol(self, site: &mut Site, symbol: Option<Symbol<'_>>) {
        if let Some(symbol) = symbol {
            (site.function.name, site.offset) = (Some(self.text(symbol.name())), symbol.offset());
        }
    }

    fn function(self, frame: &SourceFrame) -> Function {
        Function {
            name: frame.name().map(|name| self.text(name)),
            source: frame.file().map(|file| {
                (
                    printable(file.as_bytes()).into_owned(),
                    frame.line().unwrap_or(0),
                )
            }),
        }
    }
}

/// Whether a symbol is of the module that was recorded at its address: `[snd_pcm]` is also
/// `/lib/modules/6.1/snd-pcm.ko`. The symbols may date from before that module was loaded.
fn is_in_module(symbol: &Symbol<'_>, dso: &str) -> bool {
    let stem = crate::text::file_name(dso)
        .trim_start_matches('[')
        .split(['.', ']'])
        .next()
        .unwrap_or_default();
    symbol.kernel_module() == Some(format!("[{}]", stem.replace('-', "_")).as_bytes())
}
