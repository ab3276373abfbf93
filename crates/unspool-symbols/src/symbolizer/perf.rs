//! Names for the frames of a perf sample.

use unspool_elf::{Attempt, Symbol};
use unspool_perf::{Kernel, Location, Region, Sample};

use super::{Names, Symbolizer, UNKNOWN};
use crate::kallsyms::search::KernelSearch;
use crate::kallsyms::{Kallsyms, KernelSymbol};

impl Symbolizer {
    /// Names each of a sample's [frames](Sample::frames), in their order.
    pub fn in_sample<'a>(
        &'a mut self,
        sample: &'a Sample<'a>,
    ) -> impl ExactSizeIterator<Item = Names> + 'a {
        sample.locations().map(|(frame, location)| {
            self.at_location(&location, sample.kernel(), frame.lookup_address())
        })
    }

    /// Names a runtime `address` of a sample, whose [location](Sample::locate) and
    /// [kernel](Sample::kernel) are given.
    pub fn at_location(&mut self, location: &Location<'_>, kernel: &Kernel, address: u64) -> Names {
        let offset = location.dso_offset();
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
            Region::Generated {
                pid,
                code,
                perf_map,
                ..
            } => self.name_generated(&mut names, pid, code, perf_map, address),
            Region::Interpreted(code) => _ = self.name_piece(&mut names, code, address),
            Region::Kernel | Region::KernelModule => {
                self.kallsyms_of(kernel);
                let symbols = self.kallsyms.as_ref().and_then(Option::as_ref);
                let symbol = symbols.and_then(|symbols| symbols.lookup(address));
                // A module that was loaded after the recording began has no mapping in it.
                let module = symbol.and_then(|symbol| symbol.module);
                if let Some(module) = module.filter(|_| location.dso() == UNKNOWN) {
                    names.dso = self.strings.path(module);
                }
                let fits = |symbol: &KernelSymbol<'_>| {
                    matches!(region, Region::Kernel) || is_in_module(symbol, &names.dso)
                };
                let symbol = symbol.filter(fits).map(|it| it.symbol);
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

    /// The runtime address and name of each function of a recorded kernel, as
    /// `SampleChecker::set_kernel` takes them. `None` if its symbols cannot be had.
    pub fn kernel_functions<'a>(
        &'a mut self,
        kernel: &Kernel,
    ) -> Option<impl Iterator<Item = (u64, &'a [u8])> + use<'a>> {
        self.kallsyms_of(kernel).map(Kallsyms::functions)
    }

    /// The symbols of a recorded kernel, which are looked for once: a symbolizer serves one kernel.
    fn kallsyms_of(&mut self, kernel: &Kernel) -> Option<&Kallsyms> {
        let find = || {
            let search = KernelSearch {
                path: self.kallsyms_path.as_deref(),
                build_id: kernel.build_id(),
                release: kernel.release(),
                reference: kernel.reference_symbol(),
            };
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
fn is_in_module(symbol: &KernelSymbol<'_>, dso: &str) -> bool {
    let file_name = dso.rsplit('/').next().unwrap_or(dso);
    let stem = file_name.trim_start_matches('[').split(['.', ']']).next();
    let recorded = stem
        .unwrap_or_default()
        .bytes()
        .map(|byte| if byte == b'-' { b'_' } else { byte });
    matches!(symbol.module, Some([b'[', name @ .., b']']) if recorded.eq(name.iter().copied()))
}
