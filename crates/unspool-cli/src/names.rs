//! The options for names, and names as printable text.

use std::borrow::Cow;
use std::path::Path;

use clap::Args;
use unspool::{AddressSpace, Frame, Method, Part};
use unspool_elf::{Binaries, Binary};
use unspool_perf::{Kernel, Location, Region, SampleChecker};
use unspool_symbols::{Names, Symbolizer};

use crate::input::Lookup;
use crate::output::warn;
use crate::text::{file_name, printable};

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
    /// Name a function that has no symbol by its start, as [libz.so+0x3a40]. The reports always do
    #[arg(long)]
    pub split_unnamed: bool,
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
    /// With `--split-unnamed`, that function's module address in its binary. Overloads, instances of a
    /// template and static functions share their names, and only this tells them apart.
    pub start: Option<u64>,
    /// Whether that has no symbol, and its name was made from its start address.
    pub is_named_by_start: bool,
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

    /// From the innermost to the one whose code it is.
    pub fn functions(&self) -> impl DoubleEndedIterator<Item = &Function> {
        self.inlined.iter().chain([&self.function])
    }

    /// What the reports call one of its functions. Without a name, that is its binary.
    pub fn label<'a>(&'a self, function: &'a Function) -> Cow<'a, str> {
        match &function.name {
            Some(name) => name.into(),
            None if self.dso.starts_with('[') => (&self.dso).into(),
            None => format!("[{}]", file_name(&self.dso)).into(),
        }
    }

    /// Whether its label is shared by all the functions of its binary that have no name.
    pub fn is_anonymous(&self) -> bool {
        self.function.name.is_none()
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

#[derive(Clone, Default)]
pub struct Function {
    pub name: Option<String>,
    pub source: Option<(String, u32)>,
}

/// A function by its binary and its start, as `[libz.so.1+0x3a40]`.
fn address_name(dso: &str, start: u64) -> String {
    format!("[{}+{start:#x}]", file_name(dso))
}

/// Tells one of several functions of a name from the others. With no start, it names their inlined calls.
pub fn instance_name(name: &str, dso: &str, start: Option<u64>) -> String {
    match start {
        Some(start) => format!("{name} {}", address_name(dso, start)),
        None => format!("{name} (inlined)"),
    }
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

/// A [`Symbolizer`] with the command's options, whose warnings are printed as they arise.
pub struct Namer {
    symbolizer: Symbolizer,
    detail: Detail,
    inline: bool,
    split_unnamed: bool,
}

impl Namer {
    pub fn new(
        options: NameOptions,
        detail: Detail,
        lookup: &Lookup,
        kallsyms_path: Option<&Path>,
    ) -> Self {
        let temporary = lookup
            .symfs
            .as_deref()
            .unwrap_or(Path::new("/"))
            .join("tmp");
        let symbolizer = Symbolizer::new()
            .with_detail(match detail {
                _ if options.inline => unspool_symbols::Detail::Inlined,
                Detail::Lines => unspool_symbols::Detail::Lines,
                _ => unspool_symbols::Detail::Symbols,
            })
            .with_demangling(!options.no_demangle)
            .with_search(lookup.search())
            .with_jit_folders(lookup.binaries.iter().cloned().chain([temporary]));
        Self {
            symbolizer: kallsyms_path
                .into_iter()
                .fold(symbolizer, Symbolizer::with_kallsyms),
            detail,
            inline: options.inline,
            split_unnamed: options.split_unnamed,
        }
    }

    /// Names a frame, with offsets that lead to its [`printed_address`].
    #[inline(never)]
    pub fn frame(&mut self, frame: &Frame, location: &Location<'_>, kernel: &Kernel) -> Site {
        let shift = printed_address(frame).wrapping_sub(frame.lookup_address());
        // perf names a recorded chain's addresses as they are, and the kernel does not say which of them
        // are exact. Inlined calls and lines must still come from the call instruction.
        let has_source = self.inline || self.detail == Detail::Lines;
        let region = location.region();
        let may_have_lines = matches!(
            region,
            Region::Binary(_) | Region::Generated { code: Some(_), .. } | Region::Interpreted(_)
        );
        if !has_source || !may_have_lines {
            return self.shifted(frame.lookup_address(), shift, location, kernel);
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

    /// Names the byte that lies `shift` bytes after an address and its location.
    fn shifted(
        &mut self,
        address: u64,
        shift: u64,
        location: &Location<'_>,
        kernel: &Kernel,
    ) -> Site {
        let may_be_inlined = self.inline && matches!(location.region(), Region::Binary(_));
        if self.detail == Detail::Nothing && !may_be_inlined {
            return Site::new(location.dso(), location.dso_offset().wrapping_add(shift));
        }
        let (location, address) = (location.advanced(shift), address.wrapping_add(shift));
        let names = self.symbolizer.at_location(&location, kernel, address);
        let site = self.printable(&names);
        match location.region() {
            Region::Binary(binary) => self.with_start(site, binary),
            _ => site,
        }
    }

    /// Names the byte at this offset in a binary's file.
    pub fn in_binary(&mut self, binary: &Binary, file_offset: u64) -> Site {
        if self.detail == Detail::Nothing && !self.inline {
            return Site::new(binary.identity().path(), file_offset);
        }
        let names = self.symbolizer.in_binary(binary, file_offset);
        let site = self.printable(&names);
        self.with_start(site, binary)
    }

    /// If asked to, finds the function's start. One that has no symbol is named by that of its unwind entry.
    fn with_start(&self, mut site: Site, binary: &Binary) -> Site {
        if !self.split_unnamed {
            return site;
        }
        let Some(address) = binary.module_address_of(site.dso_offset) else {
            return site;
        };
        if site.function.name.is_some() {
            site.start = Some(address.wrapping_sub(site.offset));
            return site;
        }
        let start = [Part::Main, Part::Debug].into_iter().find_map(|part| {
            binary.load(part);
            binary.handle().function_start(site.dso_offset)
        });
        if let Some(start) = start {
            site.function.name = Some(address_name(&site.dso, start));
            site.start = Some(start);
            site.offset = address.wrapping_sub(start);
            site.is_named_by_start = true;
        }
        site
    }

    /// Names an address in a process's generated code.
    pub fn in_generated(
        &mut self,
        binaries: &Binaries,
        space: &AddressSpace,
        pid: u32,
        address: u64,
    ) -> Site {
        let names = self
            .symbolizer
            .in_space(binaries, space, Some(pid), address);
        self.printable(&names)
    }

    /// A checker of calls, in the kernel too if the recording has its code.
    pub fn checker(&mut self, kernel: &Kernel) -> SampleChecker {
        let mut calls = SampleChecker::new();
        if let Some(kcore) = kernel.kcore()
            && let Some(functions) = self.symbolizer.kernel_functions(kernel)
        {
            calls.set_kernel(kcore, functions);
        }
        self.symbolizer.take_warnings().into_iter().for_each(warn);
        calls
    }

    fn printable(&mut self, names: &Names) -> Site {
        self.symbolizer.take_warnings().into_iter().for_each(warn);
        let text = |text: &str| printable(text.as_bytes()).into_owned();
        let function = |function: &unspool_symbols::Function| Function {
            name: function.name().map(text),
            source: function
                .file()
                .map(|file| (text(file), function.line().unwrap_or(0))),
        };
        Site {
            dso: text(names.dso()),
            dso_offset: names.dso_offset(),
            offset: names.symbol_offset(),
            inlined: names.inlined().iter().map(function).collect(),
            function: function(names.function()),
            start: None,
            is_named_by_start: false,
        }
    }
}
