//! Names in the kernel that is running.

use std::path::Path;

use super::{Names, Symbolizer};
use crate::kallsyms::Kallsyms;

impl Symbolizer {
    /// Names a runtime address of the running kernel or its modules, by `/proc/kallsyms` or the
    /// [copy that was given](Self::with_kallsyms).
    pub fn in_kernel(&mut self, address: u64) -> Names {
        let symbols = self.kallsyms.get_or_insert_with(|| {
            let path = self
                .kallsyms_path
                .as_deref()
                .unwrap_or(Path::new("/proc/kallsyms"));
            let reason = match Kallsyms::open(path, None) {
                Ok(symbols) if symbols.functions().any(|(address, _)| address != 0) => {
                    return Some(symbols);
                }
                Ok(_) => "it has no addresses (see kernel.kptr_restrict)".to_owned(),
                Err(error) => error.to_string(),
            };
            let path = path.display();
            self.warnings
                .add(format_args!("no names for the kernel; {path}: {reason}"));
            None
        });
        let symbol = symbols.as_ref().and_then(|symbols| symbols.lookup(address));
        let module = symbol.and_then(|symbol| symbol.module);
        let dso = self.strings.path(module.unwrap_or(b"[kernel.kallsyms]"));
        let mut names = Names::new(dso, address);
        names.set_symbol(symbol.map(|it| it.symbol), &mut self.strings);
        names
    }
}
