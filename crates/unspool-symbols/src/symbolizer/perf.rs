//! Names for the frames of a perf sample.

use unspool_elf::Attempt;
use unspool_perf::{Kernel, Location, Region, Sample};

use super::{Names, Symbolizer, UNKNOWN};
use crate::{Kallsyms, KernelSearch, Symbol};

impl Symbolizer {
    /// Names each of a sample's [frames](Sample::frames), in their order.
    pub fn in_sample<'a>(
        &'a mut self,
        sample: &'a Sample<'a>,
    ) -> impl ExactSizeIterator<Item = Names> + 'a {
        sample.locations().map(|(frame, location)| {
            self.at_location(&location, sample.kernel(), frame.lookup_address(), 0)
        })
    }

    /// Names the byte that lies `shift` bytes after a runtime `address` of a sample, whose
    /// `location` is given. `shift` is 0, unless you name a return address as it is, as perf does
    /// in a chain that the kernel recorded.
    #[doc(hidden)]
    pub fn at_location(
        &mut self,
        location: &Location<'_>,
        kernel: &Kernel,
        address: u64,
        shift: u64,
    ) -> Names {
        let (address, offset) = (
            address.wrapping_add(shift),
            location.dso_offset().wrapping_add(shift),
        );
        let dso = self.strings.path(location.dso());
        let region = location.region();
        if let Region::Binary(binary) = region {
            return Names {
                dso,
                ..self.in_binary(binary, offset)
            };
        }
        let mut names = Names::new(dso, offset);
        match region {
            Region::Generated { pid, code, .. } => {
                self.name_generated(&mut names, pid, code, address)
            }
            Region::Kernel | Region::KernelModule => {
                self.kallsyms_of(kernel);
                let symbols = self.kallsyms.as_ref().and_then(Option::as_ref);
                let symbol = symbols.and_then(|symbols| symbols.lookup(address));
                // A module that was loaded after the recording began has no mapping in it.
                let module = symbol.and_then(|symbol| symbol.kernel_module());
                if let Some(module) = module.filter(|_| location.dso() == UNKNOWN) {
                    names.dso = self.strings.path(module);
                }
                let fits = |symbol: &Symbol<'_>| {
                    matches!(region, Region::Kernel) || is_in_module(symbol, &names.dso)
                };
                let symbol = symbol.filter(fits);
                names.set_symbol(symbol, &mut self.strings);
            }
            Region::KernelSymbol { name, start, .. } => {
                let symbol = Symbol::new(name, address.wrapping_sub(start));
                names.set_symbol(Some(symbol), &mut self.strings);
            }
            _ => {}
        }
        names
    }

    /// The symbols of a recorded kernel, which are looked for once: a symbolizer serves one kernel.
    #[doc(hidden)]
    pub fn kallsyms_of(&mut self, kernel: &Kernel) -> Option<&Kallsyms> {
        let find = || {
            let mut search = KernelSearch::new();
            if let Some(path) = &self.kallsyms_path {
                search = search.with_path(path);
            }
            if let Some(id) = kernel.build_id() {
                search = search.with_build_id(id.clone());
            }
            if let Some(release) = kernel.release() {
                search = search.with_release(release);
            }
            if let Some((name, address)) = kernel.reference_symbol() {
                search = search.with_reference_symbol(name, address);
            }
            let explain = |attempts: Vec<Attempt>| {
                let places: Vec<_> = attempts.iter().map(ToString::to_string).collect();
                let id = kernel
                    .build_id()
                    .map_or("no build id".to_owned(), |id| format!("build id {id}"));
                let places = places.join("; ");
                self.warnings.add(format_args!(
                    "no names for the kernel ({id}); tried {places}"
                ));
            };
            search.find(&self.search).map_err(explain).ok()
        };
        self.kallsyms.get_or_insert_with(find).as_ref()
    }
}

/// Whether a symbol is of the module that was recorded at its address: `[snd_pcm]` is also
/// `/lib/modules/6.1/snd-pcm.ko`. The symbols may date from before that module was loaded.
fn is_in_module(symbol: &Symbol<'_>, dso: &str) -> bool {
    let file_name = dso.rsplit('/').next().unwrap_or(dso);
    let stem = file_name.trim_start_matches('[').split(['.', ']']).next();
    let recorded = stem
        .unwrap_or_default()
        .bytes()
        .map(|byte| if byte == b'-' { b'_' } else { byte });
    matches!(symbol.kernel_module(), Some([b'[', name @ .., b']']) if recorded.eq(name.iter().copied()))
}
